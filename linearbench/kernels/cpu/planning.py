"""Try each way to give the axes their roles, and take the schedule that should be quickest."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

import torch

from linearbench.kernels.cpu import blocking
from linearbench.kernels.cpu.host import Processor
from linearbench.kernels.cpu.schedule import Kernel, Roles, Schedule, Storage
from linearbench.kernels.cpu.tiling import EXACT_ROWS, Draft, Tiling
from linearbench.kernels.expression import CUBE, Axis
from linearbench.kernels.problem import Problem, Reduction, Result

_TINY, _ANY_TINY = 1024, (1, 16, 16, 16)  # the most elements in an operand, and sizes that stand for all such
_WORTH_BLOCKING = 1.5  # times the cycles of the best draft


def schedule(problem: Problem, processor: Processor, threads: int) -> Schedule | None:
    """None if one kernel cannot give all these results."""
    results, first = problem.results, problem.results[0]
    arrays = [*problem.operands, *(array for result in results for array in problem.outputs(result))]
    is_tiny = _is_tiny(problem.sizes)
    ones = {axis for axis in CUBE if problem.sizes[axis] == 1 and not is_tiny}
    storages = tuple(
        Storage(array.dtype, frozenset(axis for axis in CUBE if array.strides[axis] == 1 or axis in ones))
        for array in arrays
    )
    if first.only_at is not None:
        if len(results) > 1 or first.over not in (Axis.ROW, Axis.OUTPUT):
            return None
        roles = Roles(first.axes[0], Axis.FEATURE, first.over, Axis.FEATURE)
        return blocking.at_winners(
            problem, Kernel(results, storages, roles, _lanes(first, processor)), threads
        )

    _, rows, outputs, features = problem.sizes
    sizes = _ANY_TINY if is_tiny else (1, _typical(rows), outputs, features)
    scale = rows / sizes[Axis.ROW] if not is_tiny else math.prod(problem.sizes[1:]) / math.prod(sizes)
    drafts = _drafts(results, storages, sizes, processor)
    found = [blocking.blocked(problem, draft.scaled(scale), threads) for draft in drafts]
    return min(filter(None, found), key=lambda own: own.cycles, default=None)


def _is_tiny(sizes: tuple[int, ...]) -> bool:
    """Then Python takes longer than any kernel, and compiling one for the shape would never pay."""
    return all(sizes[Axis.BATCH] * sizes[a] * sizes[b] <= _TINY for a, b in itertools.combinations(CUBE, 2))


def _typical(rows: int) -> int:
    """One size for each octave, so that a changing batch size needs few kernels and little planning."""
    return rows if rows <= EXACT_ROWS else 3 << (rows - 1).bit_length() - 2


@lru_cache(maxsize=1024)
def _drafts(
    results: tuple[Result, ...], storages: tuple[Storage, ...], sizes: tuple[int, ...], processor: Processor
) -> list[Draft]:
    pairings = (
        (True, False) if processor.has_bfloat16_dot and _is_bfloat16_product(results, storages) else (False,)
    )
    kernels = [
        Kernel(results, storages, roles, _lanes(results[0], processor), in_pairs=in_pairs)
        for roles, in_pairs in itertools.product(_roles({result.over for result in results}), pairings)
    ]
    tiles = [(1, 1)] if sizes == _ANY_TINY else []
    drafts = [draft for kernel in kernels if (draft := Tiling(kernel, sizes, processor).best(tiles))]
    if tiles and drafts:
        return [min(drafts, key=lambda own: own.cycles).for_any_size()]
    return [draft for draft in drafts if draft.cycles <= _WORTH_BLOCKING * min(own.cycles for own in drafts)]


def _lanes(result: Result, processor: Processor) -> int:
    return processor.vector_bytes // result.terms[0].dtype.itemsize


def _roles(reduced: set[Axis | None]) -> Iterator[Roles]:
    for held, swept, depth in itertools.permutations(CUBE):
        if reduced in ({depth}, {depth, held}):
            yield Roles(held, swept, depth, lanes=swept)
        if reduced == {depth}:
            yield Roles(held, swept, depth, lanes=depth)


def _is_bfloat16_product(results: tuple[Result, ...], storages: tuple[Storage, ...]) -> bool:
    result, *others = results
    if others or len(result.terms) > 1 or result.reduction != Reduction.SUM or result.terms[0].op != "mul":
        return False
    factors = result.terms[0].args
    if not all(own.op == "operand" and storages[own.detail].dtype == torch.bfloat16 for own in factors):
        return False
    return {own.axes for own in factors} == {frozenset((axis, result.over)) for axis in result.axes}
