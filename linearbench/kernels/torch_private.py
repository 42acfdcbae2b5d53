"""Every private name of torch that we use. `tests/test_torch_private.py` fails when one moves."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx, nn
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_torch_func
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode  # the documented home of dispatch modes
from torch.utils._python_dispatch import _disable_current_modes as outside_dispatch_modes

__all__ = ["TorchDispatchMode", "outside_dispatch_modes", "outside_torch_func"]

# torch.func forbids it.
may_hook_saved = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
# As torch.compiler.disable, which would take a second to import. Where a compiled function falls back to
# Python, torch.compile goes on with each function that it calls, and ours handle raw addresses.
never_compiled = torch._disable_dynamo
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
_has_transforms = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_profiling = torch.autograd._profiler_enabled


def is_transformed() -> bool:
    """Whether torch.func or forward-mode autograd is at work."""
    return _has_transforms() or forward_ad._current_level >= 0


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a tracer, a dispatch mode or the profiler expects to see each operator."""
    return bool(_dispatch_modes()) or _is_jit_tracing() or _is_profiling()


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made a node of autograd's graph."""
    return node._forward_cls


def decompositions(also: list[Any]) -> dict[Any, Any]:
    """How torch writes its other operators in core ATen, and how it writes `also` in simpler ones."""
    return {**core_aten_decompositions(), **get_decompositions(also)}


def is_tracing_error(error: Exception) -> bool:
    """Whether torch.compile found that the code raises, which it words in its own way."""
    return isinstance(error, importlib.import_module("torch._dynamo.exc").TorchRuntimeError)


def is_compiled_step(step: Any) -> bool:
    """Whether a node of autograd's graph is the backward pass of a compiled graph."""
    return type(step).__name__ == "CompiledFunctionBackward"


def size_hint(size: Any) -> int:
    """What a size was in the call that is being compiled; 0 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0


def size_formula(size: Any) -> tuple[list[str], Callable[..., int]]:
    """The symbols that a size depends on, and a function of their values."""
    if isinstance(size, int):
        return [], lambda: size
    expression = size.node.expr
    symbols = sorted(expression.free_symbols, key=str)
    return list(map(str, symbols)), lambda *values: int(expression.subs(zip(symbols, values, strict=True)))


def is_compiler_signal(error: Exception) -> bool:
    """Whether torch.compile raised it for itself, as when it must trace again."""
    return isinstance(error, importlib.import_module("torch._dynamo.exc").TorchDynamoException)


def with_both_passes(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    change: Callable[[fx.GraphModule, int | None], None],
    table: dict[Any, Any],
) -> Callable[..., Any]:
    """torch.compile's graph as ATen calls, which `change` may rewrite, and torch then runs.

    For training the graph has the backward pass too, and `change` is told how many outputs are the forward's.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._functorch.partitioners import default_partition
    from torch._guards import TracingContext

    def as_it_is(graph: fx.GraphModule, _: Any) -> Any:
        return make_boxed_func(graph.forward)

    def infer(graph: fx.GraphModule, examples: Any) -> Any:
        change(graph, None)
        return as_it_is(graph, examples)

    def partition(graph: fx.GraphModule, examples: Any, **options: Any) -> Any:
        change(graph, options["num_fwd_outputs"])
        return default_partition(graph, examples, **options)

    def forward(graph: fx.GraphModule, examples: Any) -> Any:
        # We write over no saved tensor, so the backward pass may run twice.
        metadata: Any = TracingContext.get().fw_metadata
        metadata.bw_donated_idxs = []
        return as_it_is(graph, examples)

    compilers: dict[str, Any] = {"fw_compiler": forward, "bw_compiler": as_it_is, "inference_compiler": infer}
    return aot_autograd(**compilers, partition_fn=partition, decompositions=table)(module, inputs)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before and after this module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def compiler_settings(**settings: Any) -> AbstractContextManager[Any]:
    """Change settings of torch.compile's tracer for the length of a `with` block."""
    return importlib.import_module("torch._dynamo").config.patch(**settings)


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def changes_arguments(operator: Any) -> bool:
    """Whether an ATen operator works in place, or writes to an `out` argument."""
    return bool(operator._schema.is_mutable)


def packed_product(
    weight: torch.Tensor, rows: int
) -> Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]:
    """(x, bias) -> x Wᵀ + b by oneDNN, on a reordered copy of the weight."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x, bias: product(x, packed, bias, "none", [], "")
