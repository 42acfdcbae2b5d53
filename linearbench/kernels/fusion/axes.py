"""Lay a cube's factors, of which there may be any number, on a problem's four axes."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from linearbench.kernels import torch_private
from linearbench.kernels.expression import CUBE, Axis
from linearbench.kernels.fusion.lazy import Factors, Size

_MOST_KINDS = 6  # of factors; each assignment of them is tried
_PER_BATCH = 2000  # a problem's start costs about as much as copying so many elements


class Demand(NamedTuple):
    """What one reduction asks of the axes."""

    leaves: frozenset[frozenset[int]]  # the factors of each tensor that it reads
    reduced: frozenset[int]
    is_whole: bool  # it must be done in one go, since it gives its winners


class Assignment(NamedTuple):
    factors: tuple[Factors, ...]  # by axis
    over: tuple[Axis, ...]  # by demand: the axis that its kernel reduces. torch reduces what is left.


def assigned(sizes: Sequence[Size], demands: Sequence[Demand]) -> Assignment | None:
    """The one that stores least: a tensor with only some of an axis's factors is expanded to them all."""
    changing = next((factor for factor, size in enumerate(sizes) if not isinstance(size, int)), 0)
    return _assigned(tuple(map(torch_private.size_hint, sizes)), changing, tuple(demands))


@lru_cache(maxsize=1024)
def _assigned(sizes: tuple[int, ...], changing: int, demands: tuple[Demand, ...]) -> Assignment | None:
    leaves = {leaf for demand in demands for leaf in demand.leaves}
    sets = [*leaves, *(demand.reduced for demand in demands)]
    kinds = [tuple(factor in own for own in sets) for factor in range(len(sizes))]
    distinct = list(dict.fromkeys(kinds))
    if len(distinct) > _MOST_KINDS:
        return None

    def elements(factors: frozenset[int]) -> int:
        return math.prod(sizes[factor] for factor in factors)

    options = []
    for choice in itertools.product((*CUBE, Axis.BATCH), repeat=len(distinct)):
        groups = [
            frozenset(f for f, kind in enumerate(kinds) if choice[distinct.index(kind)] == a) for a in Axis
        ]
        candidates = [[axis for axis in CUBE if _can_reduce(groups[axis], demand)] for demand in demands]
        if not all(candidates):
            continue
        # Results that reduce the same axes can share a kernel.
        forced = [own[0] for own in candidates if len(own) == 1]
        over = tuple(
            max(own, key=lambda axis: (axis in forced, elements(groups[axis]))) for own in candidates
        )
        spans = [(leaf, frozenset().union(*(group for group in groups if group & leaf))) for leaf in leaves]
        stored = sum(elements(span) for leaf, span in spans if span != leaf)
        stored += sum(math.prod(sizes) // elements(groups[axis]) for axis in over)
        cost = stored + min(_PER_BATCH, math.prod(sizes) // 64 + 1) * elements(groups[Axis.BATCH])
        # The kernels expect the rows to change in number.
        options.append(
            (
                (cost, changing not in groups[Axis.ROW]),
                Assignment(tuple(tuple(sorted(g)) for g in groups), over),
            )
        )
    return min(options, key=lambda option: option[0])[1] if options else None


def _can_reduce(group: frozenset[int], demand: Demand) -> bool:
    return group == demand.reduced if demand.is_whole else bool(group) and group <= demand.reduced
