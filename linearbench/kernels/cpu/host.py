"""This processor, and machine code for it."""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir


class Processor(NamedTuple):
    vector_bytes: int
    registers: int
    has_avx512: bool = False
    has_bfloat16_dot: bool = False
    converts_float16: bool = True


@cache
def processor() -> Processor:
    features = binding.get_host_cpu_features()
    if features.get("avx512f"):
        return Processor(64, 32, True, features.get("avx512bf16", False))
    if features.get("sse2"):
        return Processor(32 if features.get("avx") else 16, 16, converts_float16=features.get("f16c", False))
    return Processor(16, 32)


def machine_code(module: ir.Module, name: str) -> tuple[int, Any]:
    """The address of a compiled function, and the engine that must outlive its calls."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    # A context of its own, so that its types and constants are freed with the engine.
    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine.get_function_address(name), engine
