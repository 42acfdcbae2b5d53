"""A layer as you might write it. Check it with: linearbench check --layer examples/my_layer.py:MyLayer"""

import torch
from torch import nn


class MyLayer(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(in_features, out_features) / in_features**0.5)
        self.offset = nn.Parameter(torch.zeros(out_features)) if bias else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x @ self.kernel
        return y if self.offset is None else y + self.offset


class Tiled(MyLayer):
    """With a bug to find: it sums whole tiles of four features, and forgets what is left over."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        whole = max(4, len(self.kernel) // 4 * 4)
        y = x[..., :whole] @ self.kernel[:whole]
        return y if self.offset is None else y + self.offset
