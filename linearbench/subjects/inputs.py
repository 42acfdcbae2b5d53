"""The input of a layer that is built as written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from linearbench.errors import UsageError

MOST_ELEMENTS = 1 << 28


@dataclass(frozen=True, eq=False)
class Example:
    shape: tuple[int, ...]  # the batch comes first
    values: Tensor | None = None  # the user's own, if they gave a tensor
    axis: int = -1  # where the features lie
    has_rows: bool = True  # input and output differ on that axis alone

    @classmethod
    def of(cls, given: Any) -> "Example":
        """From a tensor or a shape."""
        if isinstance(given, list | tuple) and len(given) == 1 and isinstance(given[0], Tensor):
            given = given[0]
        is_shape = isinstance(given, Sequence) and all(type(size) is int for size in given)
        if not (is_shape or isinstance(given, Tensor)):
            raise UsageError(f"example_input must be one tensor or a shape, not a {type(given).__name__}")
        shape = tuple(given if is_shape else given.shape)
        if len(shape) < 2 or min(shape) < 1:
            raise UsageError(f"the input needs a batch and features, as in 8,64 or 8,64,32,32; got {shape}")
        if math.prod(shape) > MOST_ELEMENTS:
            raise UsageError(f"an input of shape {shape} has more than {MOST_ELEMENTS:,} elements")
        return cls(shape, None if is_shape else given.detach().to("cpu", copy=True))

    @property
    def holds_indices(self) -> bool:
        return self.values is not None and not self.values.is_floating_point()

    @property
    def is_positive(self) -> bool:
        return self.values is not None and bool(
            self.values.min() >= 0 and self.values.max() > self.values.min()
        )

    def draw(self, batch: int, random: torch.Generator | None = None, positive: bool = False) -> Tensor:
        """Numbers are drawn afresh. Indices are taken from the example, since only they are known to fit."""
        if self.values is None or not self.holds_indices:
            return draw((batch, *self.shape[1:]), random, positive)
        picks = torch.randint(self.values.numel(), (batch, *self.shape[1:]), generator=random)
        return self.values.flatten()[picks]

    def resized(self, axis: int, size: int) -> "Example":
        shape = list(self.shape)
        shape[axis] = size
        return replace(self, shape=tuple(shape))

    def located(self, output_shape: Sequence[int], runs: Callable[["Example"], bool]) -> "Example":
        """With the axis that holds the features: the last, or the channels of a feature map."""

        def keeps_rows(axis: int) -> bool:
            same_rank = len(output_shape) == len(self.shape)
            return same_rank and self.resized(axis, output_shape[axis]).shape == tuple(output_shape)

        def is_free(axis: int) -> bool:
            return runs(self.resized(axis, 2 * self.shape[axis]))

        axis = -1
        if len(self.shape) > 2 and (not keeps_rows(-1) or (keeps_rows(1) and not is_free(1) and is_free(-1))):
            axis = 1
        return replace(self, axis=axis, has_rows=keeps_rows(axis) and not self.holds_indices)


def draw(shape: Sequence[int], random: torch.Generator | None = None, positive: bool = False) -> Tensor:
    """Plain input, in float64."""
    if positive:
        return torch.rand(shape, generator=random, dtype=torch.float64).mul_(0.9).add_(0.05)
    return torch.randn(shape, generator=random, dtype=torch.float64)
