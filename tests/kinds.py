"""Honest layers of the kinds that people bring, as their authors would write them."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def randn(*size, scale=1.0):
    return nn.Parameter(torch.randn(size) * scale)


def straight_through(x, value):
    return x + (value - x).detach()


class LoRA(nn.Module):
    def __init__(self, in_features, out_features, r=4, dropout=0.1):
        super().__init__()
        self.base = nn.Linear(in_features, out_features).requires_grad_(False)
        self.a, self.b = randn(r, in_features, scale=in_features**-0.5), randn(out_features, r, scale=0)
        self.dropout, self.scaling = nn.Dropout(dropout), 8 / r

    def forward(self, x):
        return self.base(x) + self.dropout(x) @ self.a.T @ self.b.T * self.scaling


class MergedLoRA(LoRA):
    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.base.weight.data += self.b @ self.a * self.scaling * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.base(x) if self.merged else super().forward(x)


def LowRank(in_features, out_features, rank=3):
    return nn.Sequential(nn.Linear(in_features, rank, bias=False), nn.Linear(rank, out_features))


class BlockDiagonal(nn.Module):
    def __init__(self, in_features, out_features, blocks=4):
        super().__init__()
        assert in_features % blocks == 0 and out_features % blocks == 0
        self.weight, self.bias = (
            randn(blocks, out_features // blocks, in_features // blocks),
            randn(out_features),
        )

    def forward(self, x):
        parts = x.unflatten(-1, (len(self.weight), -1))
        return torch.einsum("...bi,boi->...bo", parts, self.weight).flatten(-2) + self.bias


class Noisy(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.mu, self.bias = randn(out_features, in_features, scale=0.1), randn(out_features)
        self.sigma = nn.Parameter(torch.full((out_features, in_features), 0.017))
        self.register_buffer("noise", torch.empty(out_features, in_features))

    def forward(self, x):
        if not self.training:
            return F.linear(x, self.mu, self.bias)
        return F.linear(x, self.mu + self.sigma * self.noise.normal_().clone(), self.bias)


class KAN(nn.Module):
    """B-splines on a fixed grid, beside a linear map of SiLU."""

    def __init__(self, in_features, out_features, cells=5, order=3):
        super().__init__()
        self.order = order
        self.register_buffer("knots", torch.arange(-order, cells + order + 1) * (2 / cells) - 1)
        self.base = randn(out_features, in_features, scale=in_features**-0.5)
        self.splines = randn(out_features, in_features, cells + order, scale=0.1)

    def forward(self, x):
        t, u = self.knots, x.unsqueeze(-1)
        basis = ((u >= t[:-1]) & (u < t[1:])).to(x.dtype)
        for k in range(1, self.order + 1):
            rising = (u - t[: -k - 1]) / (t[k:-1] - t[: -k - 1])
            falling = (t[k + 1 :] - u) / (t[k + 1 :] - t[1:-k])
            basis = rising * basis[..., :-1] + falling * basis[..., 1:]
        return F.linear(F.silu(x), self.base) + F.linear(basis.flatten(-2), self.splines.flatten(1))


class RBF(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.centres, self.widths = randn(out_features, in_features), nn.Parameter(torch.ones(out_features))

    def forward(self, x):
        return torch.exp(-(x.unsqueeze(-2) - self.centres).square().mean(-1) / self.widths.square())


def MLP(in_features, out_features):
    return nn.Sequential(
        nn.Linear(in_features, 2 * in_features), nn.ReLU(), nn.Linear(2 * in_features, out_features)
    )


class Gated(nn.Module):
    def __init__(self, in_features, out_features, hidden=24):
        super().__init__()
        self.gate, self.up = (nn.Linear(in_features, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, out_features, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def WeightNorm(in_features, out_features):
    return nn.utils.parametrizations.weight_norm(nn.Linear(in_features, out_features))


class BitLinear(nn.Linear):
    def forward(self, x):
        x = F.rms_norm(x, x.shape[-1:])
        step, size = x.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127, self.weight.abs().mean()
        weight = straight_through(self.weight, (self.weight / size).round().clamp(-1, 1) * size)
        return F.linear(straight_through(x, (x / step).round() * step), weight, self.bias)


class Equalised(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight / math.sqrt(self.in_features), self.bias)


class Masked(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.register_buffer("mask", torch.rand(out_features, in_features) < 0.5)

    def forward(self, x):
        return F.linear(x, self.weight * self.mask, self.bias)


class DynamicInt8(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.register_buffer(
            "weight", torch.randint(-127, 128, (out_features, in_features), dtype=torch.int8)
        )
        self.register_buffer("scale", torch.rand(out_features) / 127)

    @torch.no_grad()
    def forward(self, x):
        step = x.abs().max() / 127
        return ((x / step).round().int() @ self.weight.int().T) * (step * self.scale)


class FakeQuantised(nn.Linear):
    def __init__(self, in_features, out_features):
        if in_features % 256:
            raise ValueError("in_features must be a multiple of 256")
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x):
        groups = self.weight.view(-1, 256)
        step = groups.abs().amax(1, keepdim=True) / 7
        return F.linear(x, straight_through(groups, (groups / step).round() * step).view_as(self.weight))


class Adder(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, columns):
        ctx.save_for_backward(weight, columns)
        return -(weight[:, :, None] - columns).abs().sum(1)

    @staticmethod
    def backward(ctx, grad):
        weight, columns = ctx.saved_tensors
        gap = columns - weight[:, :, None]
        of_weight = (gap * grad[:, None]).sum(2)
        of_weight = of_weight / of_weight.norm().clamp(min=1e-12) * math.sqrt(weight.numel()) / 5
        return of_weight, (-gap.clamp(-1, 1) * grad[:, None]).sum(0)


class AdderConv(nn.Module):
    def __init__(self, in_channels, out_channels, kernel_size=3):
        super().__init__()
        self.weight = randn(out_channels, in_channels, kernel_size, kernel_size)

    def forward(self, x):
        size = self.weight.shape[-1]
        columns = F.unfold(x, size, padding=size // 2).transpose(0, 1).flatten(1)
        y = Adder.apply(self.weight.flatten(1), columns)
        return y.view(-1, len(x), *x.shape[2:]).transpose(0, 1).contiguous()


class Factorisation(nn.Module):
    """Non-negative, by multiplicative updates at each position of a feature map."""

    def __init__(self, in_channels, out_channels, steps=5):
        super().__init__()
        self.atoms, self.steps = nn.Parameter(torch.rand(out_channels, in_channels)), steps

    def forward(self, x):
        x, atoms = x.abs(), self.atoms / self.atoms.sum(1, keepdim=True)
        x = x / x.sum(1, keepdim=True)
        h = x.new_full((len(x), len(atoms), *x.shape[2:]), 1 / len(atoms))
        for _ in range(self.steps):
            h = h * torch.einsum("bixy,oi->boxy", x / torch.einsum("boxy,oi->bixy", h, atoms), atoms)
        return h


class Cosine(nn.Linear):
    def forward(self, x):
        return F.linear(F.normalize(x, dim=-1), F.normalize(self.weight, dim=-1), self.bias)


class Maxout(nn.Module):
    def __init__(self, in_features, out_features, pieces=3):
        super().__init__()
        self.pieces, self.linear = pieces, nn.Linear(in_features, out_features * pieces)

    def forward(self, x):
        return self.linear(x).unflatten(-1, (-1, self.pieces)).max(-1).values


class Conv1D(nn.Module):
    """Hugging Face's order of arguments and layout."""

    def __init__(self, nf, nx):
        super().__init__()
        self.weight, self.bias = randn(nx, nf, scale=0.02), randn(nf, scale=0)

    def forward(self, x):
        return torch.addmm(self.bias, x.reshape(-1, x.shape[-1]), self.weight).view(
            *x.shape[:-1], len(self.bias)
        )


def Normalised(in_features, out_features):
    return nn.Sequential(nn.Linear(in_features, out_features), nn.BatchNorm1d(out_features), nn.GELU())


def Spectral(in_features, out_features):
    return nn.utils.parametrizations.spectral_norm(nn.Linear(in_features, out_features))


class Scaled(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.weight, self.scale = randn(out_features, in_features), nn.Parameter(torch.ones(out_features))

    def forward(self, x):
        return x @ self.weight.T * self.scale


class Float32Only(Gated):
    def forward(self, x):
        if x.dtype != torch.float32:
            raise NotImplementedError("no kernel for this dtype")
        return super().forward(x)


class Bayesian(Noisy):
    def forward(self, x):
        return F.linear(x, self.mu + self.sigma * torch.randn_like(self.mu), self.bias)


class Highway(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.map, self.gate = nn.Linear(in_features, out_features), nn.Linear(in_features, out_features)

    def forward(self, x):
        return torch.lerp(x, self.map(x).tanh(), self.gate(x).sigmoid())


class ActNorm(nn.Module):
    """Its shift comes from the first batch."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear, self.shift = nn.Linear(in_features, out_features), randn(out_features, scale=0)
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        y = self.linear(x)
        if not self.ready:
            self.shift.data, self.ready = -y.detach().reshape(-1, y.shape[-1]).mean(0), ~self.ready
        return y + self.shift


class MaxNorm(Gated):
    def forward(self, x):
        self.down.weight.data = self.down.weight.data.renorm(2, 0, 0.25)
        return super().forward(x)


class OwnGenerator(Gated):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.random = np.random.default_rng()

    def forward(self, x):
        return super().forward(x + self.training * x.new_tensor(self.random.normal(0, 0.1, x.shape)))


def Scripted(in_features, out_features):
    return torch.jit.script(LowRank(in_features, out_features))


SELF, SURROGATE = {"reference": "self"}, {"reference": "self", "surrogate_gradients": True}
MAPS = {"example_input": (4, 6, 7, 7)}

# With the options that a user would give.
TWENTY = {
    **{
        kind: {}
        for kind in (LoRA, MergedLoRA, LowRank, BlockDiagonal, Noisy, KAN, RBF, MLP, Gated, WeightNorm)
    },
    **{BitLinear: SURROGATE, Equalised: SELF, Masked: SELF, DynamicInt8: {}, FakeQuantised: SURROGATE},
    **{AdderConv: SURROGATE | MAPS, Factorisation: SELF | MAPS, Cosine: SELF, Maxout: {}, Conv1D: {}},
}
KINDS = (
    TWENTY
    | {Spectral: SELF}
    | {kind: {} for kind in (Normalised, Scaled, Float32Only, Bayesian, Highway, ActNorm)}
)
KINDS |= {kind: {} for kind in (MaxNorm, OwnGenerator, Scripted, nn.LayerNorm)}
