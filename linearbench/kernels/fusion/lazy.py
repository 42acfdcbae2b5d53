"""A tensor that is never stored: an expression in real tensors, and where each one's dimensions lie in it.

Its dimensions are made of factors, none of size 1. A view only regroups them, or splits one.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from linearbench.kernels.expression import Expr, node, rewritten, walk

Size = Any  # an int or a SymInt
Factors = tuple[int, ...]  # positions among a lazy value's factors


class Leaf(NamedTuple):
    """The detail of a "leaf" node."""

    name: str  # of the graph's node that gives the tensor
    dims: tuple[Factors, ...]

    @property
    def factors(self) -> frozenset[int]:
        return frozenset(itertools.chain(*self.dims))


class Misfit(Exception):
    """Two shapes have no factors in common, as (6, 4) and (4, 6)."""


@dataclass(frozen=True, eq=False)
class Lazy:
    expr: Expr
    sizes: tuple[Size, ...]  # of the factors
    dims: tuple[Factors, ...]
    is_computed: bool = False  # and not just a view of a real tensor

    @staticmethod
    def of(expr: Expr, shape: Sequence[Size]) -> "Lazy":
        sizes = [size for size in shape if not is_one(size)]
        return Lazy(expr, tuple(sizes), _grouped(sizes, shape))

    @staticmethod
    def of_tensor(name: str, shape: Sequence[Size], dtype: torch.dtype) -> "Lazy":
        dims = _grouped([size for size in shape if not is_one(size)], shape)
        return Lazy.of(node("leaf", dtype, detail=Leaf(name, dims)), shape)

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return [expr.detail for expr in walk([self.expr]) if expr.op == "leaf"]

    @property
    def shape(self) -> list[Size]:
        return [math.prod(self.sizes[factor] for factor in dim) for dim in self.dims]

    @property
    def is_cube(self) -> bool:
        return bool(self.leaves) and all(len(leaf.factors) < len(self.sizes) for leaf in self.leaves)

    @property
    def broadcasts(self) -> bool:
        """Whether it repeats more than a single number."""
        return self.is_cube or any(0 < len(leaf.factors) < len(self.sizes) for leaf in self.leaves)

    def reshaped(self, shape: Sequence[Size]) -> "Lazy":
        sizes = _refined(self.sizes, shape)
        return self._moved(_grouped(sizes, self.sizes), sizes, _grouped(sizes, shape))

    def permuted(self, order: Sequence[int]) -> "Lazy":
        old = [factor for dim in order for factor in self.dims[dim]]
        dims = tuple(tuple(map(old.index, self.dims[dim])) for dim in order)
        return self._moved([(old.index(f),) for f in range(len(old))], [self.sizes[f] for f in old], dims)

    def _moved(self, targets: Sequence[Factors], sizes: Sequence[Size], dims: tuple[Factors, ...]) -> "Lazy":
        """Each factor becomes its `targets`."""

        def moved(expr: Expr) -> Expr:
            if expr.op != "leaf":
                return expr
            own = tuple(tuple(new for old in dim for new in targets[old]) for dim in expr.detail.dims)
            return node("leaf", expr.dtype, detail=expr.detail._replace(dims=own))

        return replace(self, expr=rewritten(self.expr, moved), sizes=tuple(sizes), dims=dims)


def broadcast(values: Sequence[Lazy], shape: Sequence[Size]) -> list[Lazy]:
    """All with that shape, and with the same factors."""
    padded = [replace(value, dims=((),) * (len(shape) - len(value.dims)) + value.dims) for value in values]
    sizes: list[Size] = []
    targets: list[list[Factors]] = [[] for _ in values]
    for dim, size in enumerate(shape):
        own = [[value.sizes[factor] for factor in value.dims[dim]] for value in padded]
        common = functools.reduce(_refined, filter(None, own), [] if is_one(size) else [size])
        for found, factors in zip(targets, own, strict=True):
            found += [tuple(len(sizes) + n for n in group) for group in _grouped(common, factors)]
        sizes += common
    dims = _grouped(sizes, shape)
    return [value._moved(own, sizes, dims) for value, own in zip(padded, targets, strict=True)]


def is_one(size: Size) -> bool:
    return statically_known_true(size == 1)


def _refined(first: Sequence[Size], second: Sequence[Size]) -> list[Size]:
    """The fewest factors that can be grouped into either shape."""
    left, right = ([size for size in sizes if not is_one(size)] for sizes in (first, second))
    found = []
    while left and right:
        if not statically_known_true(right[0] % left[0] == 0):
            left, right = right, left
        if not statically_known_true(right[0] % left[0] == 0):
            raise Misfit
        found.append(left.pop(0))
        rest = right.pop(0) // found[-1]
        right[:0] = [] if is_one(rest) else [rest]
    if left or right:
        raise Misfit
    return found


def _grouped(sizes: Sequence[Size], shape: Sequence[Size]) -> tuple[Factors, ...]:
    """Which of the factors make up each dimension."""
    dims, start = [], 0
    for size in shape:
        stops = (
            n
            for n in range(start, len(sizes) + 1)
            if statically_known_true(math.prod(sizes[start:n]) == size)
        )
        if (stop := next(stops, None)) is None:
            raise Misfit
        dims.append(tuple(range(start, stop)))
        start = stop
    return tuple(dims)
