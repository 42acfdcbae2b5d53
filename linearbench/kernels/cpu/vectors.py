"""Loops, SIMD vectors and strided memory, over llvmlite's IR builder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir

Value = Any  # an llvmlite value
INT, INT32, INT16, TRUTH = (ir.IntType(bits) for bits in (64, 32, 16, 1))
POINTER = ir.PointerType()
# A bfloat16 is its bits: LLVM's own conversions flush subnormals on some processors.
ELEMENTS = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.float16: ir.HalfType(),
    torch.bfloat16: INT16,
    torch.int64: INT,
    torch.int32: INT32,
    torch.bool: TRUTH,
}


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
        return self if other == 0 else self._binary(self.builder.add, other)

    def __sub__(self, other: "Index | int") -> "Index":
        return self._binary(self.builder.sub, other)

    def __mul__(self, other: "Index | int") -> "Index":
        return self if other == 1 else self._binary(self.builder.mul, other)

    def __floordiv__(self, other: "Index | int") -> "Index":
        return self._binary(self.builder.udiv, other)

    def __mod__(self, other: "Index | int") -> "Index":
        return self._binary(self.builder.urem, other)

    def __lt__(self, other: "Index | int") -> Value:
        return self.builder.icmp_signed("<", self.value, Index(self.builder, other).value)

    def __gt__(self, other: "Index | int") -> Value:
        return self.builder.icmp_signed(">", self.value, Index(self.builder, other).value)

    def at_most(self, other: "Index | int") -> "Index":
        return self._binary(lambda a, b: self.builder.select(self < other, a, b), other)


class Emitter(ir.IRBuilder):
    """Builds `void kernel(int64 *arguments)` on vectors of `lanes` elements. An address is an `Index`."""

    def __init__(self, lanes: int):
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), "kernel")
        super().__init__(function.append_basic_block())
        self.lanes = lanes

    def index(self, value: Index | int | Value) -> Index:
        return Index(self, value)

    def slot(self, position: Index | int) -> Value:
        return self.gep(self.function.args[0], [self.index(position).value], source_etype=INT)

    def variable(self, initial: Value) -> Value:
        cell = self._on_the_stack(initial.type)
        self.store(initial, cell)
        return cell

    def buffer(self, dtype: torch.dtype, vectors: int) -> Index:
        return self.index(self.ptrtoint(self._on_the_stack(ir.ArrayType(self.vector(dtype), vectors)), INT))

    def _on_the_stack(self, kind: Any) -> Value:
        with self.goto_entry_block():
            self.position_at_start(self.block)
            return self.alloca(kind)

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

    def intrinsic(self, name: str, result: Any, *args: Value) -> Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        declared = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(declared, args)

    def vector(self, dtype: torch.dtype) -> Any:
        return ir.VectorType(ELEMENTS[dtype], self.lanes)

    def splat(self, value: Value) -> Value:
        first = self.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, INT32(0))
        return self.shuffle_vector(first, first, self.vector(torch.int32)(None))

    def literal(self, number: float, dtype: torch.dtype) -> Value:
        return self.splat(ELEMENTS[dtype](number))

    def picked(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Lanes are numbered through `first`, and on through `second`."""
        return self.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def first_lanes(self, count: Index, lanes: int | None = None) -> Value:
        lanes = lanes or self.lanes
        limit = self.splat(self.trunc(count.at_most(lanes).value, INT32))
        numbers = ir.VectorType(INT32, lanes)(list(range(lanes)))
        return self.icmp_signed("<", numbers, self.picked(limit, limit, [0] * lanes))

    def pointer(self, address: Index) -> Value:
        return self.inttoptr(address.value, POINTER)

    def read(self, address: Index, kind: Any, mask: Value = None) -> Value:
        """A scalar or a vector from memory. Lanes outside `mask` are not touched, and read as zero."""
        if mask is None:
            return self.load(self.pointer(address), typ=kind, align=1)
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        return self.intrinsic(name, kind, self.pointer(address), INT32(1), mask, kind(None))

    def write(self, value: Value, address: Index, mask: Value = None) -> None:
        if mask is None:
            self.store(value, self.pointer(address), align=1)
        else:
            name = f"llvm.masked.store.{suffix(value.type)}.p0"
            self.intrinsic(name, ir.VoidType(), value, self.pointer(address), INT32(1), mask)

    def spread(self, address: Index, step: Index) -> Value:
        """An address for each lane."""
        offsets = self.mul(self.vector(torch.int64)(list(range(self.lanes))), self.splat(step.value))
        return self.add(self.splat(address.value), offsets)

    def gather(self, addresses: Value, dtype: torch.dtype, mask: Value) -> Value:
        kind = self.vector(dtype)
        name = f"llvm.masked.gather.{suffix(kind)}.v{self.lanes}p0"
        return self.intrinsic(name, kind, *self._lane_by_lane(addresses, mask), kind(None))

    def scatter(self, value: Value, addresses: Value, mask: Value) -> None:
        name = f"llvm.masked.scatter.{suffix(value.type)}.v{self.lanes}p0"
        self.intrinsic(name, ir.VoidType(), value, *self._lane_by_lane(addresses, mask))

    def _lane_by_lane(self, addresses: Value, mask: Value) -> tuple[Value, Value, Value]:
        pointers = self.inttoptr(addresses, ir.VectorType(POINTER, self.lanes))
        return pointers, INT32(1), self.literal(True, torch.bool) if mask is None else mask

    def prefetch(self, address: Index) -> None:
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), self.pointer(address), INT32(0), INT32(3), INT32(1))

    def interleaved(self, first: Value, second: Value, start: int = 0, count: int | None = None) -> Value:
        lanes = [start + lane // 2 + lane % 2 * self.lanes for lane in range(count or self.lanes)]
        return self.picked(first, second, lanes)

    def transposed(self, rows: Sequence[Value]) -> Sequence[Value]:
        """A square block, by log2(lanes) rounds of interleaving its two halves."""
        half = self.lanes // 2
        for _ in range(half.bit_length()):
            rows = [
                self.interleaved(rows[i], rows[i + half], start) for i in range(half) for start in (0, half)
            ]
        return rows

    def across_lanes(
        self,
        states: Sequence[Sequence[Value]],
        merge: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """A state whose lane n merges all the lanes of states[n]. A state is one or more vectors."""
        for level in range(self.lanes.bit_length() - 1):
            bit = 1 << level
            own = [lane + self.lanes * bool(lane & bit) for lane in range(self.lanes)]
            merged = []
            for position in range(0, len(states), 2):
                pairs = list(zip(states[position], states[min(position + 1, len(states) - 1)], strict=True))
                halves = (
                    [self.picked(a, b, order) for a, b in pairs] for order in (own, [n ^ bit for n in own])
                )
                merged.append(merge(*halves))
            states = merged
        return states[0]


def suffix(kind: Any) -> str:
    """How a vector type appears in an intrinsic's name."""
    return f"v{kind.count}{kind.element.intrinsic_name}"
