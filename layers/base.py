"""What makes a formulation a drop-in for `nn.Linear`: shapes, dtypes, autocast and errors."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from linearbench.kernels.expression import HALF_TYPES

RowFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Formulation(nn.Linear):
    """`nn.Linear` with its arithmetic left to `compute`.

    Input (..., in_features), output (..., out_features).
    """

    @staticmethod
    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """(batch, in), (out, in), (out,) -> (batch, out). No size is zero."""
        raise NotImplementedError

    @staticmethod
    def widens(x: Tensor) -> bool:
        """Whether half-precision operands must go to float32 for their sums to be right."""
        return True

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a Tensor, not {type(input).__name__}")
        weight, bias = self.weight, self.bias
        if (y := self._at_once(input, weight, bias)) is not None:
            return y
        device = input.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self._linear(input, weight, bias)
        dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            cast_bias = None if bias is None else _autocast(bias, dtype)
            return self._linear(_autocast(input, dtype), _autocast(weight, dtype), cast_bias)

    def _at_once(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """The result, where a formulation has a way to it that needs none of the checks."""
        return None

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        check_operands(x, weight, bias)
        if bias is not None and bias.shape != weight.shape[:1]:
            bias = bias.expand(weight.shape[0])  # raises unless it is one number
        # Convolutions refuse empty tensors, and there is no arithmetic to do on them.
        compute = self.compute if x.numel() and weight.numel() else _empty_sum
        return on_rows(compute, x, weight, bias, widen=x.dtype in HALF_TYPES and self.widens(x))


class ConvFormulation(Formulation):
    """A formulation that runs on `conv2d`."""

    @staticmethod
    def widens(x: Tensor) -> bool:
        # torch's own CPU convolution adds up the weight gradient in the half type.
        return x.is_cpu and torch.is_grad_enabled()


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, *, batched: bool = False) -> None:
    """Raise where `nn.Linear` does; broadcasting and reshaping would let these through."""
    if weight.dim() < 2 or (weight.dim() > 2 and not batched):
        raise RuntimeError(f"expected weight of shape (out, in), got {tuple(weight.shape)}")
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise RuntimeError(f"expected input of shape (..., {weight.shape[-1]}), got {tuple(x.shape)}")
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and (other.dtype != x.dtype or other.device != x.device):
            raise RuntimeError(
                f"input and {name} must have the same dtype and device, "
                f"got {x.dtype} on {x.device} and {other.dtype} on {other.device}"
            )


def on_rows(compute: RowFunction, x: Tensor, weight: Tensor, bias: Tensor | None, *, widen: bool) -> Tensor:
    """Apply a function of 2-D input to any leading dimensions, in float32 if `widen`."""
    flat = x.dim() == 2
    rows = x if flat else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if widen:
        y = compute(rows.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
    else:
        y = compute(rows, weight, bias)
    # Callers of nn.Linear may `.view` its output.
    return y.contiguous() if flat else y.contiguous().view(*x.shape[:-1], weight.shape[0])


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _empty_sum(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = (x.unsqueeze(1) * weight).sum(-1)
    return y if bias is None else y + bias
