"""Loops and SIMD vectors over llvmlite's IR builder, and machine code for this processor."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding, ir

from linearbench.kernels.lowering import COMPARISONS, Steps

Value = Any  # an llvmlite value
INT, INT32 = ir.IntType(64), ir.IntType(32)
POINTER = ir.PointerType()


@cache
def register_file() -> tuple[int, int]:
    """The bytes in a vector register, and how many there are."""
    features = binding.get_host_cpu_features()
    if features.get("avx512f"):
        return 64, 32
    if features.get("avx"):
        return 32, 16
    return 16, 16 if features.get("sse2") else 32


def machine_code(module: ir.Module, name: str) -> tuple[int, Any]:
    """The address of a compiled function, and the engine that must outlive its calls."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=3, jit=True
    )
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine.get_function_address(name), engine


class Index:
    """A 64-bit integer in generated code, with Python's operators."""

    def __init__(self, builder: ir.IRBuilder, value: "Index | int | Value"):
        self.builder = builder
        self.value: Value = value.value if isinstance(value, Index) else value
        if isinstance(value, int):
            self.value = INT(value)

    def _binary(self, emit: Callable[..., Value], other: "Index | int") -> "Index":
        return Index(self.builder, emit(self.value, Index(self.builder, other).value))

    def __add__(self, other: "Index | int") -> "Index":
        return self._binary(self.builder.add, other)

    def __sub__(self, other: "Index | int") -> "Index":
        return self._binary(self.builder.sub, other)

    def __mul__(self, other: "Index | int") -> "Index":
        return self._binary(self.builder.mul, other)

    def __floordiv__(self, other: "Index | int") -> "Index":
        return self._binary(self.builder.sdiv, other)

    def __mod__(self, other: "Index | int") -> "Index":
        return self._binary(self.builder.srem, other)

    def __lt__(self, other: "Index | int") -> Value:
        return self.builder.icmp_signed("<", self.value, Index(self.builder, other).value)

    def __gt__(self, other: "Index | int") -> Value:
        return self.builder.icmp_signed(">", self.value, Index(self.builder, other).value)

    def at_most(self, other: "Index | int") -> "Index":
        return self._binary(lambda a, b: self.builder.select(self < other, a, b), other)


class Emitter(ir.IRBuilder):
    """Builds `void name(int64 *arguments)` on vectors of one float type."""

    def __init__(self, name: str, itemsize: int):
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), name)
        super().__init__(function.append_basic_block())
        self.itemsize, self.lanes = itemsize, register_file()[0] // itemsize
        self.scalar = ir.FloatType() if itemsize == 4 else ir.DoubleType()
        self.vector = ir.VectorType(self.scalar, self.lanes)
        self.integers = ir.VectorType(INT32, self.lanes)

    def index(self, value: Index | int | Value) -> Index:
        return Index(self, value)

    def slot(self, position: int) -> Value:
        return self.gep(self.function.args[0], [INT(position)], source_etype=INT)

    def variable(self, initial: Value) -> Value:
        with self.goto_entry_block():
            self.position_at_start(self.block)
            cell = self.alloca(initial.type)
        self.store(initial, cell)
        return cell

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        self.cbranch(condition(), body, end)
        self.position_at_end(body)
        yield
        self.branch(head)
        self.position_at_end(end)

    @contextmanager
    def loop(self, start: Index | int, stop: Index | int, step: Index | int = 1) -> Iterator[Index]:
        counter = self.variable(self.index(start).value)
        with self.repeat(lambda: self.index(self.load(counter)) < stop):
            position = self.index(self.load(counter))
            yield position
            self.store((position + step).value, counter)

    def address(self, base: Index, offset: Index | int, element: Any = None) -> Value:
        pointer = self.inttoptr(base.value, POINTER)
        return self.gep(pointer, [self.index(offset).value], source_etype=element or self.scalar)

    def intrinsic(self, name: str, result: Any, *args: Value) -> Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        declared = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(declared, args)

    def splat(self, value: Value) -> Value:
        vector = ir.VectorType(value.type, self.lanes)(ir.Undefined)
        first = self.insert_element(vector, value, INT32(0))
        return self.shuffle_vector(first, vector, self.integers([0] * self.lanes))

    def literal(self, number: float) -> Value:
        return self.splat(self.scalar(number))

    def first_lanes(self, count: Index) -> Value:
        limit = self.splat(self.trunc(count.at_most(self.lanes).value, INT32))
        return self.icmp_signed("<", self.integers(list(range(self.lanes))), limit)

    def read(self, base: Index, offset: Index | int, mask: Value = None, kind: Any = None) -> Value:
        """A vector from memory; lanes outside `mask` are not touched and read as zero."""
        kind = kind or self.vector
        pointer = self.address(base, offset, kind.element)
        if mask is None:
            return self.load(pointer, typ=kind, align=4)
        name = f"llvm.masked.load.v{self.lanes}{kind.element.intrinsic_name}.p0"
        return self.intrinsic(name, kind, pointer, INT32(4), mask, kind(None))

    def write(self, value: Value, base: Index, offset: Index | int, mask: Value = None) -> None:
        pointer = self.address(base, offset, value.type.element)
        if mask is None:
            self.store(value, pointer, align=4)
        else:
            name = f"llvm.masked.store.v{self.lanes}{value.type.element.intrinsic_name}.p0"
            self.intrinsic(name, ir.VoidType(), value, pointer, INT32(4), mask)

    def prefetch(self, base: Index, offset: Index) -> None:
        pointer = self.address(base, offset)
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))

    def transposed(self, rows: Sequence[Value]) -> Sequence[Value]:
        """A square block, by log2(lanes) rounds of interleaving its two halves."""
        half = self.lanes // 2
        low = [lane // 2 + lane % 2 * self.lanes for lane in range(self.lanes)]
        orders = self.integers(low), self.integers([lane + half for lane in low])
        for _ in range(half.bit_length()):
            rows = [self.shuffle_vector(rows[i], rows[i + half], o) for i in range(half) for o in orders]
        return rows

    def lane_sums(self, vectors: Sequence[Value]) -> Value:
        """A vector whose lane n is the sum of the lanes of vectors[n]."""
        evens = list(range(0, 2 * self.lanes, 2))
        orders = self.integers(evens), self.integers([lane + 1 for lane in evens])
        for _ in range(self.lanes.bit_length() - 1):
            pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
            vectors = [self.fadd(*(self.shuffle_vector(a, b, order) for order in orders)) for a, b in pairs]
        return vectors[0]

    def math(self, name: str, *args: Value) -> Value:
        return self.intrinsic(f"llvm.{name}.v{self.lanes}{self.scalar.intrinsic_name}", self.vector, *args)

    def exp(self, x: Value) -> Value:
        """2^n e^r with |r| <= ln(2)/2, by Taylor's series. LLVM's own would call libm lane by lane."""
        bits, bias, limit, degree = (23, 127, 105, 7) if self.itemsize == 4 else (52, 1023, 750, 13)
        for comparison, edge in ((">", self.literal(limit)), ("<", self.literal(-limit))):
            x = self.select(self.fcmp_ordered(comparison, x, edge), edge, x)
        # Adding this rounds to a whole number and leaves it in the significand's low bits.
        shift = self.literal(1.5 * 2**bits)
        shifted = self.math("fmuladd", x, self.literal(1 / math.log(2)), shift)
        n = self.fsub(shifted, shift)
        for part in (0.693359375, -2.1219444005469058e-4):  # ln(2), the first part exact times n
            x = self.math("fmuladd", n, self.literal(-part), x)
        result = self.literal(1 / math.factorial(degree))
        for power in reversed(range(degree)):
            result = self.math("fmuladd", result, x, self.literal(1 / math.factorial(power)))
        whole = ir.VectorType(ir.IntType(8 * self.itemsize), self.lanes)
        exponent = self.sub(self.bitcast(shifted, whole), self.bitcast(shift, whole))
        # In two factors, so that subnormal and infinite results come out right.
        half = self.ashr(exponent, whole([1] * self.lanes))
        for factor in (half, self.sub(exponent, half)):
            scale = self.shl(self.add(factor, whole([bias] * self.lanes)), whole([bits] * self.lanes))
            result = self.fmul(result, self.bitcast(scale, self.vector))
        return result

    def evaluate(self, steps: Steps, operands: Sequence[Value], constants: Sequence[Value]) -> Value:
        zero, one = self.literal(0), self.literal(1)
        primitives: dict[str, Callable[..., Value]] = {
            "add": self.fadd,
            "sub": self.fsub,
            # Only the last may fuse, with the sum: inner ones round as the plain expression does.
            "mul": lambda a, b: self.fmul(a, b, flags=["contract"] * (len(values) == len(steps) - 1)),
            "div": self.fdiv,
            "neg": self.fneg,
            "abs": lambda a: self.math("fabs", a),
            "sqrt": lambda a: self.math("sqrt", a),
            "floor": lambda a: self.math("floor", a),
            "exp": self.exp,
            "sign": lambda a: self.select(
                self.fcmp_ordered("!=", a, zero), self.math("copysign", one, a), zero
            ),
            "where": self.select,
            "and": self.and_,
            "or": self.or_,
        }
        values: list[Value] = []
        for name, *args in steps:
            if name in ("operand", "constant"):
                values.append((operands if name == "operand" else constants)[args[0]])
            elif name == "literal":
                values.append(self.literal(args[0]))
            elif name in COMPARISONS:
                compare = self.fcmp_unordered if name == "ne" else self.fcmp_ordered
                values.append(compare(COMPARISONS[name], *(values[i] for i in args)))
            else:
                values.append(primitives[name](*(values[i] for i in args)))
        return values[-1]
