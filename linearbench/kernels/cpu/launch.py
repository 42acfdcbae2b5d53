"""Compile the CPU kernels on first use, and run them on torch's threads and torch's buffers."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linearbench.kernels import FIRST_PROCESS, tiles
from linearbench.kernels.cpu import frame, host, instructions, pieces
from linearbench.kernels.cpu.kernel import build
from linearbench.kernels.cpu.planning import schedule
from linearbench.kernels.cpu.schedule import Kernel, Schedule, pieces_of
from linearbench.kernels.cpu.vectors import ELEMENTS
from linearbench.kernels.expression import CUBE, FLOATS, Axis, walk
from linearbench.kernels.functions import DEFINITIONS, expanded
from linearbench.kernels.problem import Launch, Problem, Reduction, Result

_CPU = torch.device("cpu")
_WORTH_JOINING = 0.8
_LARGE_BYTES = 4 << 20  # NumPy asks for huge pages from here on, too


class _Code(NamedTuple):
    function: Callable[[Any], None]
    engine: Any  # owns the machine code


def lacks(dtype: torch.dtype) -> bool:
    return dtype not in ELEMENTS or (dtype == torch.float16 and not host.processor().converts_float16)


def prepare(problem: Problem, numbers: int) -> list[tuple[Problem, Launch]]:
    """One kernel for all the results, if they share enough work. Otherwise one for each."""
    parts = [replace(problem, results=(result,)) for result in problem.results]
    plans = [_planned(part) for part in parts]
    if _share_work(problem.results):
        joint = _planned(problem)
        if joint and joint.cycles < _WORTH_JOINING * sum(plan.cycles for plan in plans if plan):
            parts, plans = [problem], [joint]
    return [(part, _launch(part, plan, numbers)) for part, plan in zip(parts, plans, strict=True)]


def _share_work(results: Sequence[Result]) -> bool:
    if len({term.dtype for result in results for term in result.terms}) > 1:
        return False
    sums = [(result.over, term) for result in results for term in result.terms]
    if (
        len(results) == 1
        or len(set(sums)) < len(sums)
        or any(own.reduction != Reduction.SUM for own in results)
    ):
        return False
    return any(
        len(expr.axes) == len(CUBE) for expr in set.intersection(*({*walk(own.terms)} for own in results))
    )


def _planned(problem: Problem) -> Schedule | None:
    results = _expanded(problem.results, host.processor().has_avx512)
    return schedule(replace(problem, results=results), host.processor(), torch.get_num_threads())


@lru_cache(maxsize=256)
def _expanded(results: tuple[Result, ...], has_avx512: bool) -> tuple[Result, ...]:
    """AVX-512's own instructions take only vectors that are exactly one register wide."""
    nodes = walk(expr for result in results for expr in result.expressions)
    widths = {expr.dtype for expr in nodes if expr.dtype in FLOATS and expr.op in DEFINITIONS}
    fits = has_avx512 and widths <= {results[0].terms[0].dtype}
    known = instructions.AVX512 if fits else instructions.PORTABLE
    return tuple(result.mapped(partial(expanded, instructions=known)) for result in results)


def _launch(problem: Problem, plan: Schedule | None, numbers: int) -> Launch:
    if plan is None:
        return tiles.prepare(problem)
    depth = plan.kernel.roles.depth
    if (count := pieces_of(problem.sizes[depth], plan.blocking.task_depth)) == 1:
        return _Launch(problem, plan, numbers).run
    kernel = pieces.unfinished(plan.kernel, len(problem.operands))
    return pieces.joined(problem, depth, count, _Launch(problem, plan._replace(kernel=kernel), numbers).run)


class _Launch:
    def __init__(self, problem: Problem, plan: Schedule, numbers: int):
        outputs = [array for result in plan.kernel.results for array in problem.outputs(result)]
        packing, self._fixed = frame.layout(
            plan.blocking, problem.sizes, [*problem.operands, *outputs], numbers
        )
        self._pack, self._new_frame = packing.pack_into, ctypes.c_int64 * (packing.size // 8)
        self._function, self._engine = _compiled(plan.kernel, numbers)
        self._threads, self._buffer_bytes = (
            plan.blocking.threads,
            plan.blocking.threads * plan.blocking.thread_bytes,
        )
        elements = max(array.strides[Axis.BATCH] for array in outputs) * problem.sizes[Axis.BATCH]
        self._has_large_output = elements * plan.kernel.dtype.itemsize >= _LARGE_BYTES

    def run(self, operands: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[float]) -> bool:
        if self._has_large_output:
            for output in outputs:
                _use_huge_pages(output)
        shared, address = self._new_frame(), 0
        if self._buffer_bytes:
            buffers = torch.empty(self._buffer_bytes, dtype=torch.uint8, device=_CPU)
            address = buffers.data_ptr()
        self._pack(shared, 0, self._fixed, address, *map(Tensor.data_ptr, (*operands, *outputs)), *numbers)
        if self._threads == 1:
            self._function(shared)
        elif os.getpid() == FIRST_PROCESS and (parallel := _openmp()):
            # Always torch's whole team: for a team of another size, OpenMP ends and remakes threads.
            parallel(self._function, shared, torch.get_num_threads(), 0)
        else:
            with ThreadPoolExecutor(self._threads) as pool:
                list(pool.map(self._function, [shared] * self._threads))
        return not shared[frame.OUT_OF_RANGE]


def _use_huge_pages(tensor: Tensor) -> None:
    """Faulting a large, fresh output in 4 KB at a time takes longer than computing it."""
    if sys.platform == "linux" and tensor.nbytes >= _LARGE_BYTES:
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE)
        _process().madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


@lru_cache(maxsize=256)
def _compiled(kernel: Kernel, numbers: int) -> _Code:
    address, engine = host.machine_code(build(kernel, numbers), "kernel")
    return _Code(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _openmp() -> Any:
    """The entry to the OpenMP pool that torch has loaded, which does not survive a fork.

    A pool of our own would fight torch's threads, which spin for a while after each operator.
    """
    parallel = getattr(_process(), "GOMP_parallel", None) if sys.platform == "linux" else None
    if parallel:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel
