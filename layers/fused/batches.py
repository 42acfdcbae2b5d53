"""Leading dimensions, broadcast as by `matmul` and folded into the kernels' batch, row and output axes."""

import math
from collections.abc import Sequence

from torch import Tensor


class Folding:
    """A dimension that only x has counts as more rows, and one that only the weight has as more outputs.

    So nothing is expanded, and a gradient is never larger than its operand.
    """

    def __init__(self, x_shape: Sequence[int], weight_shape: Sequence[int]):
        rank = max(len(x_shape), len(weight_shape))
        self._x, self._weight = ([1] * (rank - len(shape)) + list(shape) for shape in (x_shape, weight_shape))
        self._is_one_row, self._rank = len(x_shape) == 1, rank
        pairs = list(enumerate(zip(self._x[:-2], self._weight[:-2], strict=True)))
        if any(mine != theirs and 1 not in (mine, theirs) for _, (mine, theirs) in pairs):
            raise RuntimeError(
                f"the leading dimensions of input {tuple(x_shape)} and weight {tuple(weight_shape)} "
                "do not broadcast"
            )
        self._of_x = [dim for dim, (_, theirs) in pairs if theirs == 1]
        self._of_weight = [dim for dim, (mine, theirs) in pairs if mine == 1 and theirs != 1]
        self._shared = [dim for dim, (mine, theirs) in pairs if mine != 1 and theirs != 1]

    def folded(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        if bias is not None and self._of_weight:
            bias = bias.repeat(math.prod(self._weight[dim] for dim in self._of_weight))
        return self._fold(x, self._x, self._of_x), self._fold(weight, self._weight, self._of_weight), bias

    def unfolded(self, y: Tensor) -> Tensor:
        of_x, of_weight = [*self._shared, *self._of_x], self._of_weight
        sizes = [
            *(self._x[d] for d in of_x),
            self._x[-2],
            *(self._weight[d] for d in of_weight),
            self._weight[-2],
        ]
        order = [*of_x, self._rank - 2, *of_weight, self._rank - 1]
        y = y.view(sizes).permute([order.index(dim) for dim in range(self._rank)]).contiguous()
        return y.squeeze(-2) if self._is_one_row else y

    def _fold(self, tensor: Tensor, shape: list[int], own: list[int]) -> Tensor:
        batch = [math.prod(shape[dim] for dim in self._shared)] if self._shared else []
        folded = *batch, math.prod(shape[dim] for dim in own) * shape[-2], shape[-1]
        if not self._shared:
            return tensor.reshape(folded)
        others = [dim for dim in range(self._rank) if dim not in self._shared]
        return tensor.reshape(shape).permute(*self._shared, *others).reshape(folded)
