"""What a back end is asked to do. A forward pass and a gradient are both a `Problem`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

from linearbench.kernels.expression import Axes, Axis, Expr


class Reduction(StrEnum):
    SUM = "sum"
    MAX = "max"
    MIN = "min"
    LOGSUMEXP = "logsumexp"  # no back end sees it: it is a MAX, and then a SUM

    @property
    def has_winner(self) -> bool:
        """As in `torch.max`, the first NaN wins, or else the first of the best."""
        return self in (Reduction.MAX, Reduction.MIN)

    @property
    def identity(self) -> float:
        return {Reduction.SUM: 0.0, Reduction.MIN: math.inf}.get(self, -math.inf)


@dataclass(frozen=True)
class Result:
    """A tensor on `axes`: each of `terms` is reduced over one axis, and `finish` combines their totals."""

    axes: Axes
    finish: Expr
    terms: tuple[Expr, ...] = ()  # each is accumulated in its own dtype
    over: Axis | None = None
    reduction: Reduction = Reduction.SUM
    stored_as: int | None = None  # an operand, whose dtype it takes in place of that of `finish`
    with_winners: bool = False  # a second tensor follows, with the int32 position of each winner
    # An operand on the row and output axes. It names the one feature at which the terms are not zero.
    only_at: int | None = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.terms, self.finish

    def mapped(self, change: Callable[[Expr], Expr]) -> "Result":
        return replace(self, terms=tuple(map(change, self.terms)), finish=change(self.finish))


class Array(NamedTuple):
    """How a tensor is stored."""

    dtype: torch.dtype
    strides: tuple[int, ...]  # by axis; 0 where it is broadcast


@dataclass(frozen=True)
class Problem:
    sizes: tuple[int, ...]  # by axis; none is 0
    operands: tuple[Array, ...]
    results: tuple[Result, ...]

    def outputs(self, result: Result) -> list[Array]:
        """The tensors that hold a result. They are contiguous, with the batch axis first."""
        strides, step = [0] * len(Axis), 1
        for axis in reversed((Axis.BATCH, *result.axes)):
            strides[axis], step = step, step * self.sizes[axis]
        dtype = result.finish.dtype if result.stored_as is None else self.operands[result.stored_as].dtype
        return [Array(own, tuple(strides)) for own in (dtype, *[torch.int32] * result.with_winners)]


# What a back end makes of a problem: (operands, outputs to fill, numbers) -> whether it has filled them.
# It has not if it met a value that is past the range of one of its functions.
Launch = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[float]], bool]
