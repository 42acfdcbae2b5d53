"""AdderNet's layer: minus the L1 distance, trained with surrogate gradients."""

import torch
from torch import nn

from linearbench.layers import BroadcastReduce


class NegativeDistance(torch.autograd.Function):
    """-|x - w|, elementwise. The sign in its true gradient gives way to the difference itself."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return -(x - w).abs()

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * (w - x).clamp(-1, 1), grad * (x - w)


class Adder(BroadcastReduce):
    def __init__(self, in_features: int, out_features: int, bias: bool = True):
        super().__init__(in_features, out_features, bias, op=NegativeDistance.apply)


class PlainAdder(nn.Linear):
    """The same through a batch x out x in tensor, to check `Adder` against."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = NegativeDistance.apply(x.unsqueeze(-2), self.weight).sum(-1)
        return y if self.bias is None else y + self.bias
