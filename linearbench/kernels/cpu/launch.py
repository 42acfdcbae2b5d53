"""Compile the CPU kernels on first use, and run them on torch's threads and torch's buffers."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linearbench.kernels import FIRST_PROCESS, tiles
from linearbench.kernels.cpu import frame, host, instructions
from linearbench.kernels.cpu.kernel import build
from linearbench.kernels.cpu.planning import Schedule, schedule
from linearbench.kernels.cpu.schedule import Kernel
from linearbench.kernels.cpu.vectors import ELEMENTS
from linearbench.kernels.expression import FLOATS, Axis, node, walk
from linearbench.kernels.functions import expanded
from linearbench.kernels.problem import Launch, Problem, Reduction, Result

_OWN_MAPPING_BYTES = 32 << 20  # from here on, malloc maps fresh pages for each block


class _Code(NamedTuple):
    function: Callable[[Any], None]
    engine: Any  # owns the machine code


def lacks(dtype: torch.dtype) -> bool:
    return dtype not in ELEMENTS or (dtype == torch.float16 and not host.processor().converts_float16)


def prepare(problem: Problem, numbers: int) -> list[tuple[Problem, Launch]]:
    """One kernel for all the results, if they share enough work. Otherwise one for each."""
    threads, processor = torch.get_num_threads(), host.processor()

    def planned(results: tuple[Result, ...]) -> tuple[Problem, Schedule | None]:
        part = replace(problem, results=results)
        return part, schedule(
            replace(part, results=_expanded(results, processor.has_avx512)), processor, threads
        )

    plans = [planned((result,)) for result in problem.results]
    if len(plans) > 1 and all(result.reduction == Reduction.SUM for result in problem.results):
        _, joint = planned(problem.results)
        if joint and joint.cycles < 0.8 * sum(own.cycles for _, own in plans if own):
            plans = [(problem, joint)]
    return [(part, _Launch(part, own, numbers)) for part, own in plans if own]


@lru_cache(maxsize=256)
def _expanded(results: tuple[Result, ...], has_avx512: bool) -> tuple[Result, ...]:
    nodes = walk(expr for result in results for expr in result.expressions)
    one_width = (
        len(
            {expr.dtype for expr in nodes if expr.dtype in FLOATS and expr.args and expr.op != "cast"}
            | {results[0].terms[0].dtype}
        )
        == 1
    )
    known = instructions.AVX512 if has_avx512 and one_width else instructions.PORTABLE
    return tuple(result.mapped(partial(expanded, instructions=known)) for result in results)


class _Launch:
    def __init__(self, problem: Problem, plan: Schedule, numbers: int):
        self._problem, self._threads, self._buffer_bytes = (
            problem,
            plan.blocking.threads,
            plan.blocking.thread_bytes,
        )
        kernel, self._depth = plan.kernel, plan.kernel.roles.depth
        self._pieces = -(-problem.sizes[self._depth] // plan.blocking.task_depth)
        if self._pieces > 1:
            results = tuple(own for result in kernel.results for own in self._unfinished(result))
            outputs = [
                (own, source)
                for source, result in enumerate(kernel.results)
                for own in self._unfinished(result)
            ]
            storages = kernel.arrays[len(problem.operands) :]
            arrays = [
                storages[source]._replace(dtype=problem.outputs(own)[0].dtype) for own, source in outputs
            ]
            kernel = replace(
                kernel, results=results, arrays=(*kernel.arrays[: len(problem.operands)], *arrays)
            )
        arrays = [
            *problem.operands,
            *(array for result in kernel.results for array in problem.outputs(result)),
        ]
        self._packing, self._fixed = frame.layout(plan.blocking, problem.sizes, arrays, numbers)
        self._frame_type = ctypes.c_int64 * (self._packing.size // 8)
        self._code = _compiled(kernel, numbers)
        self._has_large_output = any(
            a.strides[Axis.BATCH] * problem.sizes[Axis.BATCH] * a.dtype.itemsize >= _OWN_MAPPING_BYTES
            for a in arrays[len(problem.operands) :]
        )

    def __call__(
        self, operands: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        if self._has_large_output:
            for output in outputs:
                _use_huge_pages(output)
        in_range = (self._run if self._pieces == 1 else self._run_in_pieces)(operands, outputs, numbers)
        if not in_range:
            tiles.prepare(self._problem)(operands, outputs, numbers)

    def _run(self, operands: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[float]) -> bool:
        shared, threads = self._frame_type(), self._threads
        buffers = (
            operands[0].new_empty(threads * self._buffer_bytes, dtype=torch.uint8)
            if self._buffer_bytes
            else None
        )
        addresses = map(Tensor.data_ptr, (*operands, *outputs))
        self._packing.pack_into(
            shared, 0, self._fixed, 0 if buffers is None else buffers.data_ptr(), *addresses, *numbers
        )
        if threads == 1:
            self._code.function(shared)
        elif os.getpid() == FIRST_PROCESS and (parallel := _openmp()):
            # Always torch's whole team: for a team of another size, OpenMP ends and remakes threads.
            parallel(self._code.function, shared, torch.get_num_threads(), 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._code.function, [shared] * threads))
        return not shared[frame.OUT_OF_RANGE]

    def _unfinished(self, result: Result) -> Iterator[Result]:
        """Where the reduction is split, the kernel gives each term's bare totals."""
        if result.over != self._depth:
            yield result
            return
        for term in result.terms:
            yield replace(
                result,
                terms=(term,),
                finish=node("total", term.dtype, detail=0, axes=result.axes),
                stored_as=None,
            )

    def _run_in_pieces(
        self, operands: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[float]
    ) -> bool:
        problem, targets, pieces = self._problem, [], {}
        for result, output in zip(problem.results, outputs, strict=True):
            if result.over == self._depth:
                shape = (
                    problem.sizes[Axis.BATCH],
                    self._pieces,
                    *(problem.sizes[axis] for axis in result.axes),
                )
                pieces[result] = output, [output.new_empty(shape, dtype=term.dtype) for term in result.terms]
            targets += pieces[result][1] if result in pieces else [output]
        in_range = self._run(operands, targets, numbers)
        for result, (output, totals) in pieces.items():
            tiles.finish(problem, result, operands, [total.sum(1) for total in totals], output, numbers)
        return in_range


def _use_huge_pages(tensor: Tensor) -> None:
    """Faulting a fresh 64 MB output in 4 KB at a time takes longer than computing it."""
    if sys.platform == "linux" and tensor.nbytes >= _OWN_MAPPING_BYTES:
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


@lru_cache(maxsize=256)
def _compiled(kernel: Kernel, numbers: int) -> _Code:
    address, engine = host.machine_code(build(kernel, numbers), "kernel")
    return _Code(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)


@cache
def _openmp() -> Any:
    """The entry to the OpenMP pool that torch has loaded, which does not survive a fork.

    A pool of our own would fight torch's threads, which spin for a while after each operator.
    """
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None
    if parallel:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel
