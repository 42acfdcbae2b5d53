"""Layers as people write them, each through a batch x out x in tensor. `fuse` is raced on them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / math.sqrt(shape[-1]))


class _OneWeight(nn.Module):
    def __init__(self, in_features: int, out_features: int):
        super().__init__()
        self.weight = _parameter(out_features, in_features)


class Tutorial(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = (self.weight.unsqueeze(0) * input.unsqueeze(1)).sum(dim=-1)
        return output if self.bias is None else output + self.bias.unsqueeze(0)


class L1(_OneWeight):
    def forward(self, x: Tensor) -> Tensor:
        return (x[:, None] - self.weight).abs().sum(-1)


class MaxPlus(_OneWeight):
    def forward(self, x: Tensor) -> Tensor:
        return (x[:, None] + self.weight).amax(-1)


class LogSumExp(_OneWeight):
    def forward(self, x: Tensor) -> Tensor:
        return (x[:, None] + self.weight).logsumexp(-1)


class RBF(nn.Module):
    def __init__(self, in_features: int, out_features: int):
        super().__init__()
        self.centres, self.log_widths = (_parameter(out_features, in_features) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x[:, None] - self.centres) / self.log_widths.exp()
        return torch.exp(-scaled.square().mean(-1))


class FourierKAN(nn.Module):
    def __init__(self, in_features: int, out_features: int, grid: int = 5):
        super().__init__()
        self.grid, self.coefficients = grid, _parameter(2, out_features, in_features, grid)

    def forward(self, x: Tensor) -> Tensor:
        angles = x[:, None, :, None] * torch.arange(1, self.grid + 1, device=x.device)
        y = (torch.cos(angles) * self.coefficients[0:1]).sum((-2, -1))
        return y + (torch.sin(angles) * self.coefficients[1:2]).sum((-2, -1))


class AdditiveAttention(nn.Module):
    """Each row is a query, and is scored against learned keys."""

    def __init__(self, in_features: int, out_features: int):
        super().__init__()
        self.keys, self.score = _parameter(out_features, in_features), nn.Linear(in_features, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.score(torch.tanh(x.unsqueeze(1) + self.keys.unsqueeze(0))).squeeze(-1)


class _NegativeDistance(torch.autograd.Function):
    """(filters, features), (features, places) -> (filters, places), with AdderNet's surrogate gradients."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, filters: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(filters, columns)
        return -(filters.unsqueeze(2) - columns.unsqueeze(0)).abs().sum(1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (filters, columns), grad = ctx.saved_tensors, grads[0].unsqueeze(1)
        difference = columns.unsqueeze(0) - filters.unsqueeze(2)
        return (difference * grad).sum(2), (-difference.clamp(-1, 1) * grad).sum(0)


class AdderConv(nn.Module):
    """A 3 x 3 AdderNet convolution. A row is an 8 x 8 map, and so is each 64 of its outputs."""

    def __init__(self, in_features: int, out_features: int):
        super().__init__()
        if in_features % 64 or out_features % 64:
            raise ValueError("both widths must be multiples of 64")
        self.filters = _parameter(out_features // 64, in_features // 64 * 9)

    def forward(self, x: Tensor) -> Tensor:
        columns = functional.unfold(x.reshape(len(x), -1, 8, 8), 3, padding=1).permute(1, 2, 0).flatten(1)
        y = _NegativeDistance.apply(self.filters, columns)
        return y.view(len(self.filters), 64, len(x)).permute(2, 0, 1).flatten(1)
