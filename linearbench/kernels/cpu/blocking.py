"""Cut a problem into blocks that fit the caches, and into tasks for the threads."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from linearbench.kernels.cpu.schedule import Blocking, Kernel, Schedule, pieces_of, rounded_up
from linearbench.kernels.cpu.terms import terms_of
from linearbench.kernels.cpu.tiling import STREAMED_ROWS, Draft
from linearbench.kernels.expression import Axis
from linearbench.kernels.problem import Problem, Reduction

# Cycles.
_PER_THREAD = 12_000  # with less to do, waking a thread costs more than it saves
_NEW_TASK, _NEW_OUTPUT_ROW = 200, 40
_SMALLEST_TASK = 4000
_JOINING = 200_000  # the pieces of a split sum, in torch

# Bytes.
_HELD_ROW = 4096  # so that a tile's rows stay in the L1 cache
_SWEPT_BLOCK = 512 << 10  # a part of a recent L2 cache
_ALL_BUFFERS = 8 << 20  # for all threads together
_SPLIT_TOTALS = 4 << 20
_CACHE_LINE = 64

_FEWEST_ROWS = 128  # in a task, for staging its swept block to pay
_TASKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # along one axis


class _Extents(NamedTuple):
    held: int
    swept: int
    depth: int


def blocked(problem: Problem, draft: Draft, threads: int) -> Schedule | None:
    """None if the buffers would be too large."""
    kernel, batch = draft.kernel, problem.sizes[Axis.BATCH]
    sizes = _Extents(*(problem.sizes[axis] for axis in kernel.roles[:3]))
    threads = _worth_waking(threads, batch * draft.cycles)
    block = _largest_block(draft, sizes, _ALL_BUFFERS // threads)
    if kernel.beside_tile and block.held < sizes.held:
        return None

    counts = [count for count in _TASKS if count <= 8 * threads] if threads > 1 else [1]
    totals = batch * sizes.held * sizes.swept * len(kernel.results[0].terms) * kernel.dtype.itemsize
    may_split = kernel.results[0].reduction == Reduction.SUM and threads * totals <= _SPLIT_TOTALS
    cuts = itertools.product(
        [1] if kernel.beside_tile else [pieces_of(sizes.held, block.held) * count for count in counts],
        [pieces_of(sizes.swept, block.swept) * count for count in counts],
        (1, threads) if may_split else (1,),
    )
    multiples = kernel.tile[0], kernel.width, 2 * kernel.lanes
    tasks = {_Extents(*map(_even_piece, sizes, cut, multiples)) for cut in cuts}
    cycles, task = min((_cycles(draft, batch, sizes, own, threads), own) for own in tasks)

    passes = min(sizes.swept, task.swept) // kernel.width  # over each held tile
    prefetches = (
        pieces_of(kernel.tile[0], passes) if kernel.roles.is_dot and passes > 1 else int(draft.streams)
    )
    kernel = replace(
        kernel,
        is_ragged=kernel.is_ragged or (not kernel.roles.is_dot and sizes.swept % kernel.width > 0),
        has_tail=kernel.has_tail or sizes.depth % kernel.step > 0,
        in_blocks=min(task.depth, sizes.depth) > block.depth,
        prefetches=prefetches,
    )
    return Schedule(kernel, _with_buffers(kernel, task, block.depth, threads), cycles)


def at_winners(problem: Problem, kernel: Kernel, threads: int) -> Schedule | None:
    """For `winners`, whose task is a few whole rows of its result."""
    held, features, depth = (problem.sizes[axis] for axis in kernel.roles[:3])
    cycles = problem.sizes[Axis.BATCH] * held * (2 * depth + features / 4)
    threads, pitch = _worth_waking(threads, cycles), rounded_up(features, 16) + 16
    height = rounded_up(
        pieces_of(_SMALLEST_TASK, depth + pitch), kernel.lanes if kernel.roles.held == Axis.OUTPUT else 1
    )
    one_term = height * pitch * kernel.dtype.itemsize
    all_terms = one_term * len(kernel.results[0].terms)
    if threads * all_terms > _ALL_BUFFERS:
        return None
    return Schedule(
        kernel, Blocking(threads, height, features, depth, depth, pitch, one_term, 0, all_terms), cycles
    )


def _worth_waking(threads: int, cycles: float) -> int:
    return max(1, min(threads, int(cycles / _PER_THREAD)))


def _largest_block(draft: Draft, sizes: _Extents, thread_bytes: int) -> _Extents:
    kernel, width = draft.kernel, draft.kernel.width
    terms, itemsize = terms_of(kernel.results, kernel.roles), kernel.staged_dtype.itemsize
    room = min(_SWEPT_BLOCK, thread_bytes // 2) // (
        itemsize * max(1, len(terms.swept.parts) + terms.totals_beside)
    )
    if draft.streams:
        depth = STREAMED_ROWS
    else:
        # Rows that are used only once are best read from end to end.
        is_used_once = kernel.roles.is_dot and sizes.swept <= 2 * width and not kernel.staged_held
        deepest = room // width if is_used_once else min(room // width, _HELD_ROW // itemsize)
        depth = _even_piece(sizes.depth, pieces_of(sizes.depth, max(1, deepest)), max(2, kernel.step))
    swept = max(1, room // depth // width) * width
    if sizes.depth <= depth:
        return _Extents(sizes.held, swept, depth)
    waiting = thread_bytes // 2 if kernel.beside_tile else min(thread_bytes // 2, 2 * _SWEPT_BLOCK)
    cells = waiting // (terms.totals_in_tile * kernel.dtype.itemsize)
    rows = sizes.held if kernel.beside_tile else min(sizes.held, _FEWEST_ROWS)
    swept = min(swept, max(1, cells // rows // width) * width)
    return _Extents(max(kernel.tile[0], cells // min(swept, rounded_up(sizes.swept, width))), swept, depth)


def _cycles(draft: Draft, batch: int, sizes: _Extents, task: _Extents, threads: int) -> float:
    counts = _Extents(*map(pieces_of, sizes, task))
    share = math.prod(min(1, piece / size) for piece, size in zip(task, sizes, strict=True))
    whole = draft.in_tiles + draft.per_held_pass * counts.swept + draft.per_swept_pass * counts.held
    whole += _NEW_OUTPUT_ROW * sizes.held * (counts.swept - 1)
    # Another process may slow a thread down, and small tasks let the others take over.
    rounds = pieces_of(batch * math.prod(counts), threads) + 0.2 * (threads > 1)
    joining = _JOINING + counts.depth * batch * sizes.held * sizes.swept if counts.depth > 1 else 0
    return rounds * (share * whole + _NEW_TASK) + joining


def _with_buffers(kernel: Kernel, task: _Extents, depth: int, threads: int) -> Blocking:
    (height, across), itemsize = kernel.tile, kernel.staged_dtype.itemsize
    terms = terms_of(kernel.results, kernel.roles)
    pitch = rounded_up(depth, 2 * kernel.lanes) + 2 * kernel.lanes  # rows that do not share cache sets
    held_bytes = rounded_up(kernel.staged_rows * pitch * itemsize, _CACHE_LINE)
    swept_bytes = rounded_up(task.swept * (pitch if kernel.roles.is_dot else depth) * itemsize, _CACHE_LINE)
    # A dot product's totals fill at least half of their vectors.
    per_tile = pieces_of(height * across, kernel.lanes // 2) if kernel.roles.is_dot else height * across
    tiles = (task.held // height) * (task.swept // kernel.width)
    waiting = tiles * per_tile * terms.totals_in_tile if kernel.in_blocks else 0
    thread_bytes = (
        len(kernel.staged_held) * held_bytes
        + (len(kernel.staged_swept) + terms.totals_beside) * swept_bytes
        + rounded_up(waiting * kernel.lanes * kernel.dtype.itemsize, _CACHE_LINE)
    )
    return Blocking(threads, *task, depth, pitch, held_bytes, swept_bytes, thread_bytes)


def _even_piece(size: int, count: int, multiple: int) -> int:
    return rounded_up(pieces_of(size, count), multiple)
