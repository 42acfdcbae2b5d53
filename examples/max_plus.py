"""A max-plus (tropical, or dilation) layer: y[j] = max over k of x[k] + w[j, k]."""

import torch
from torch import nn

from linearbench.layers import BroadcastReduce


class MaxPlus(BroadcastReduce):
    def __init__(self, in_features: int, out_features: int, bias: bool = True):
        super().__init__(in_features, out_features, bias, op="add", reduce="max")


class PlainMaxPlus(nn.Linear):
    """The same through a batch x out x in tensor, to check `MaxPlus` against."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = (x.unsqueeze(-2) + self.weight).max(-1).values
        return y if self.bias is None else y + self.bias
