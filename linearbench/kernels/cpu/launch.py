"""Compile the CPU kernels on first use, and run them on torch's threads and torch's buffers."""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from linearbench.kernels import FIRST_PROCESS
from linearbench.kernels.cpu.kernel import (
    COUNTER_STRIDE,
    Arguments,
    Kernel,
    build_reduce,
    build_thin_sum,
    build_transpose,
)
from linearbench.kernels.cpu.vectors import machine_code
from linearbench.kernels.lowering import Steps
from linearbench.kernels.program import WEIGHT, X, Y

_PANEL_DEPTH = 1024  # 256 KB of packed b with AVX-512: a part of any recent L2 cache
_SCRATCH_BYTES = 8 << 20  # for all threads together
_WORK_PER_THREAD = 1 << 16  # elements; with fewer, waking a thread costs more than it saves
_THIN = 16  # rows or columns
_SHALLOW = 64  # depth
_OWN_MAPPING_BYTES = 32 << 20  # from here on, malloc maps fresh pages for each block


class _Code(NamedTuple):
    function: Callable[[Any], None]
    engine: Any  # owns the machine code


def run(
    steps: Steps,
    constants: Sequence[float],
    operands: Sequence[Tensor],
    bias: Tensor | None,
    axes: str,
    reduce: str,
    out: Tensor,
    winners: Tensor | None,
) -> None:
    """Fill `out`, which lies on `axes`, from contiguous (x, weight) or (x, weight, grad_y)."""
    if axes == Y:
        roles, (a, b), c = "ab", operands, out
    elif axes == X:
        roles, (c, b, a) = "cba", operands
    else:
        assert axes == WEIGHT
        roles, (b, c, a) = "bca", operands
        a = _transposed(a)
    problem = steps, roles, out.itemsize, reduce, winners is not None, axes == Y
    code, threads, scratch_size, sizes = _plan(problem, *out.shape, a.shape[1], torch.get_num_threads())
    scratch = out.new_empty(scratch_size) if scratch_size else None
    if out.nbytes >= _OWN_MAPPING_BYTES:
        _use_huge_pages(out)
    pointers = [0 if t is None else t.data_ptr() for t in (a, b, c, bias, out, winners, scratch)]
    _launch(code, threads, (*pointers, *sizes), constants)


@lru_cache(maxsize=1024)
def _plan(
    problem: tuple[Any, ...], rows: int, columns: int, depth: int, threads: int
) -> tuple[_Code, int, int, tuple[int, ...]]:
    """The code, its threads, its scratch elements and the sizes that end its `Arguments`."""
    kernel = Kernel(*problem)
    threads = max(1, min(threads, (rows + 4) * columns * depth // _WORK_PER_THREAD))
    if kernel.transposed_b and kernel.reduce == "sum" and min(rows, columns) <= _THIN:
        sizes = rows, columns, depth, 16, _round_up(-(-columns // (4 * threads)), 16), depth
        return _compiled(build_thin_sum, kernel), threads, 0, sizes
    width = kernel.panel_width
    if depth <= _SHALLOW and rows >= 4 * 48 * threads:
        # Writing the output is most of the work, so each task keeps to its own pages.
        task_rows, task_columns = 48, columns
    else:
        # Rows are split only if panels are too few to share out evenly: each split packs b again.
        splits = 1 if threads == 1 else max(1, min(-(-6 * threads * width // columns), rows // 96))
        task_rows, task_columns = _round_up(-(-rows // splits), 12), width
    deepest = min(_PANEL_DEPTH if rows > 16 else 128, _SCRATCH_BYTES // (threads * width * kernel.itemsize))
    block_depth = _round_up(-(-depth // -(-depth // deepest)), 16)
    sizes = rows, columns, depth, task_rows, task_columns, block_depth
    return _compiled(build_reduce, kernel), threads, threads * block_depth * width, sizes


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _transposed(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    if rows == 1:
        return matrix.view(columns, 1)
    out = matrix.new_empty(columns, rows)
    arguments = Arguments(*[0] * len(Arguments._fields))._replace(
        a=matrix.data_ptr(), out=out.data_ptr(), rows=rows, columns=columns, task_rows=rows, task_columns=32
    )
    threads = max(1, min(torch.get_num_threads(), 2 * rows * columns // _WORK_PER_THREAD))
    _launch(_compiled(build_transpose, matrix.itemsize), threads, arguments[3:], ())
    return out


def _use_huge_pages(tensor: Tensor) -> None:
    """Faulting a fresh 64 MB output in 4 KB at a time takes longer than computing it."""
    if sys.platform == "linux":
        start = _round_up(tensor.data_ptr(), mmap.PAGESIZE)
        length = ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


@lru_cache(maxsize=256)
def _compiled(build: Callable[[Any], ir.Module], kernel: Any) -> _Code:
    address, engine = machine_code(build(kernel), "kernel")
    return _Code(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)


def _launch(code: _Code, threads: int, arguments: Sequence[int], constants: Sequence[float]) -> None:
    """`arguments` are those from `a` on."""
    counters = (ctypes.c_int64 * (threads * COUNTER_STRIDE))()
    head = 0, threads, ctypes.addressof(counters)
    packed = struct.pack(f"{len(Arguments._fields)}q{len(constants)}d", *head, *arguments, *constants)
    shared = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
    if threads == 1:
        code.function(shared)
    elif os.getpid() == FIRST_PROCESS and (parallel := _openmp()):
        # Always torch's whole team: for a team of another size, OpenMP ends and remakes threads.
        parallel(code.function, shared, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(code.function, [shared] * threads))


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
