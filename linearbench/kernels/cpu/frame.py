"""A kernel's arguments: how Python packs them, and how generated code reads them and shares out tasks."""

import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from llvmlite import ir

from linearbench.kernels.cpu.instructions import converted
from linearbench.kernels.cpu.schedule import Blocking, Kernel
from linearbench.kernels.cpu.vectors import INT, Emitter, Index, Value
from linearbench.kernels.expression import Axis
from linearbench.kernels.problem import Array

# The int64 slots are: these two, the `Blocking`, the sizes, each array's strides, the address of the buffers,
# each array's address, the numbers as doubles, and a counter for each thread.
_ARRIVALS, OUT_OF_RANGE, _FIRST_FIXED = range(3)
_COUNTER_STRIDE = 16  # so that each counter has a cache line to itself

Place = dict[Axis, Index]


class Span(NamedTuple):
    start: Index
    stop: Index


class View(NamedTuple):
    """A tensor or a buffer, in generated code."""

    dtype: torch.dtype
    strides: Mapping[Axis, Index | int]  # the int 1 if it is known to be contiguous
    address: Callable[[Place], Index]


def strided(base: Index, dtype: torch.dtype, strides: Mapping[Axis, Index | int], origin: Place) -> View:
    def address(place: Place) -> Index:
        offsets = (place[axis] * stride for axis, stride in strides.items())
        return sum((offset * dtype.itemsize for offset in offsets), base)

    for axis in origin.keys() & strides.keys():
        base -= origin[axis] * strides[axis] * dtype.itemsize
    return View(dtype, strides, address)


def layout(
    blocking: Blocking, sizes: tuple[int, ...], arrays: list[Array], numbers: int
) -> tuple[struct.Struct, bytes]:
    """How to pack (these bytes, the addresses, the numbers)."""
    fixed = [0] * _FIRST_FIXED + [
        *blocking,
        *sizes,
        *(stride for array in arrays for stride in array.strides),
    ]
    counters = 8 * _COUNTER_STRIDE * (blocking.threads - 1) + 8
    packing = struct.Struct(f"{8 * len(fixed)}s{1 + len(arrays)}Q{numbers}d{counters}x")
    return packing, struct.pack(f"{len(fixed)}q", *fixed)


class Frame:
    def __init__(self, e: Emitter, kernel: Kernel, numbers: int):
        self._e, self._kernel, self._next = e, kernel, _FIRST_FIXED
        self.blocking = Blocking(*self._take(len(Blocking._fields)))  # type: ignore[arg-type]
        self.sizes = dict(zip(Axis, self._take(len(Axis)), strict=True))
        self._strides = [self._take(len(Axis)) for _ in kernel.arrays]
        buffers, *self._addresses = self._take(1 + len(kernel.arrays))
        self._first_number, self._first_counter = self._next, self._next + numbers
        self._thread = self._count(e.slot(_ARRIVALS))  # threads number themselves as they arrive
        self.buffers = buffers + self._thread * self.blocking.thread_bytes

    def number(self, position: int, dtype: torch.dtype) -> Value:
        double = self._e.load(self._e.slot(self._first_number + position), typ=ir.DoubleType())
        return converted(self._e, self._e.splat(double), torch.float64, dtype)

    def view(self, position: int, axes: frozenset[Axis], batch: Index) -> View:
        storage, strides = self._kernel.arrays[position], self._strides[position]
        base = self._addresses[position] + batch * strides[Axis.BATCH] * storage.dtype.itemsize
        own = {axis: 1 if axis in storage.contiguous else strides[axis] for axis in sorted(axes)}
        return strided(base, storage.dtype, own, {})

    @contextmanager
    def tasks(self) -> Iterator[tuple[Index, Index, dict[Axis, Span]]]:
        """Loop over this thread's own share of the tasks, and then over what others have left.

        A thread that gets the same share in each call finds it in its own cache, which is up to three
        times as fast as drawing every task from one counter. It gives the task's batch, the number of its
        output, and its spans.
        """
        e, roles, blocking, threads = (
            self._e,
            self._kernel.roles,
            self.blocking,
            self._e.index(self.blocking.threads),
        )
        steps = {
            roles.swept: blocking.task_swept,
            roles.held: blocking.task_held,
            roles.depth: blocking.task_depth,
        }
        counts = {axis: (self.sizes[axis] + step - 1) // step for axis, step in steps.items()}
        count = self.sizes[Axis.BATCH] * counts[roles.swept] * counts[roles.held] * counts[roles.depth]
        turns = threads * (threads - self._thread).at_most(1)  # none for a thread that is not needed
        with e.loop(self._thread, self._thread + turns) as turn:
            owner = turn % threads
            counter = e.slot(owner * _COUNTER_STRIDE + self._first_counter)
            first, end = count * owner // threads, count * (owner + 1) // threads
            task = e.variable(first.value)

            def takes_one() -> Value:
                e.store((first + self._count(counter)).value, task)
                return e.index(e.load(task)) < end

            with e.repeat(takes_one):
                rest, spans = e.index(e.load(task)), {}
                for axis, step in steps.items():
                    output, start, rest = rest, rest % counts[axis] * step, rest // counts[axis]
                    spans[axis] = Span(start, (start + step).at_most(self.sizes[axis]))
                yield rest, output, spans

    def _take(self, count: int) -> list[Index]:
        self._next += count
        return [
            self._e.index(self._e.load(self._e.slot(i), typ=INT))
            for i in range(self._next - count, self._next)
        ]

    def _count(self, counter: Value) -> Index:
        return self._e.index(self._e.atomic_rmw("add", counter, INT(1), "monotonic"))
