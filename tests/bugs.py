"""Bugs in how a layer is built, saved, differentiated or wrapped, and bugs in layers with several parameters.

Each has the options that a user would give, and the property and outcome that `check` must report.
"""

import math
from typing import NamedTuple

import kinds
import torch
from torch import nn
from torch.nn import functional as F

BUGS = {}


class Bug(NamedTuple):
    layer: object
    options: dict
    property: str
    outcome: str


def bug(property, outcome="fail", **options):
    def register(layer):
        BUGS[layer.__name__] = Bug(layer, options, property, outcome)
        return layer

    return register


def rows(x):
    return x.reshape(-1, x.shape[-1])


class Product(torch.autograd.Function):
    """Right, but with no custom_bwd and no vmap rule."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return F.linear(x, w).clone()

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w, rows(grad).T @ rows(x)


class DetachedCopy(Product):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x.detach().clone(), w)
        return F.linear(x, w).clone()


class ReturnsAView(Product):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return (rows(x) @ w.T).view(*x.shape[:-1], len(w))


@torch.library.custom_op("zoo::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return F.linear(x, w).clone()


product.register_fake(lambda x, w: x.new_empty(len(x), len(w)))
product.register_autograd(
    Product.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def through(function, name, property, outcome):
    """One layer with a single weight, and one with three."""

    class One(nn.Linear):
        def forward(self, x):
            y = function(x, self.weight)
            return y if self.bias is None else y + self.bias

    class Several(kinds.Gated):
        def forward(self, x):
            return function(F.silu(self.gate(x)) * self.up(x), self.down.weight)

    def unbiased(in_features, out_features):
        return One(in_features, out_features, bias=False)

    BUGS[name] = Bug(unbiased if function == ReturnsAView.apply else One, {}, property, outcome)
    BUGS[f"{name}Gated"] = Bug(Several, {}, property, outcome)


through(Product.apply, "NoCustomBwd", "autocast", "limited")
through(Product.apply, "NoVmapRule", "torch.func", "limited")
through(DetachedCopy.apply, "DetachedCopy", "second derivatives", "fail")
through(ReturnsAView.apply, "ReturnsAView", "in-place on the output", "limited")
through(product, "WrongFake", "torch.compile", "limited")


@bug("uninitialised")
class Empty(nn.Linear):
    def reset_parameters(self):
        if self.bias is not None:
            nn.init.zeros_(self.bias)


@bug("uninitialised")
class EmptyAdapter(kinds.LoRA):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.b = nn.Parameter(torch.Tensor(out_features, 4))


@bug("unregistered")
class CastBias(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.weight = kinds.randn(out_features, in_features)
        self.bias = nn.Parameter(torch.zeros(out_features, dtype=torch.float64)).to(torch.float32)

    def forward(self, x):
        return x @ self.weight.T + self.bias


@bug("unregistered")
class PlainScale(kinds.Gated):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.scale = torch.ones(out_features, requires_grad=True)

    def forward(self, x):
        return super().forward(x) * self.scale


@bug("unregistered")
class PlainList(kinds.Gated):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.extras = [nn.Linear(in_features, out_features)]

    def forward(self, x):
        return super().forward(x) + self.extras[0](x)


@bug("cast", "limited")
class LooseMask(kinds.Gated):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.mask = torch.ones(out_features, out_features).tril()

    def forward(self, x):
        return super().forward(x) @ self.mask


@bug("cast")
class LooseView(nn.Linear):
    """Its view for inference follows the weight until a cast gives that new storage."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.transposed = self.weight.data.T

    def forward(self, x):
        change = x @ (self.transposed.to(x.dtype) - self.weight.T).detach()
        return super().forward(x) + change


@bug("state_dict")
class UnsavedWiring(kinds.Gated):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.register_buffer("order", torch.randperm(in_features), persistent=False)

    def forward(self, x):
        return super().forward(x[..., self.order])


def guessed(weight, x):
    return weight if len(weight) == x.shape[-1] else weight.T


@bug("odd sizes")
class GuessesInEval(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight if self.training else guessed(self.weight, x).T, self.bias)


@bug("odd sizes")
class AdapterGuessesInEval(kinds.LoRA):
    def forward(self, x):
        if self.training:
            return super().forward(x)
        return x @ guessed(self.base.weight + self.b @ self.a * self.scaling, x) + self.base.bias


class PlainMaxPlus(nn.Linear):
    def forward(self, x):
        return (x.unsqueeze(-2) + self.weight).max(-1).values + (0 if self.bias is None else self.bias)


@bug("repeated calls", reference=PlainMaxPlus)
class ArgmaxOnTheModule(nn.Linear):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, module):
            ctx.module = module
            y, module.winners = (x.unsqueeze(-2) + w).max(-1)
            return y

        @staticmethod
        def backward(ctx, grad):
            spread = F.one_hot(ctx.module.winners, ctx.module.in_features) * grad.unsqueeze(-1)
            return spread.sum(-2), spread.reshape(-1, *spread.shape[-2:]).sum(0), None

    def forward(self, x):
        return self.Function.apply(x, self.weight, self) + (0 if self.bias is None else self.bias)


class Distance(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.weight = kinds.randn(out_features, in_features)

    def forward(self, x):
        return (x.unsqueeze(-2) - self.weight).square().sum(-1)


@bug("input near a weight", reference=Distance)
class ExpandedDistance(Distance):
    def forward(self, x):
        return x.square().sum(-1, keepdim=True) - 2 * x @ self.weight.T + self.weight.square().sum(-1)


@bug("input near a weight", reference=Distance)
class DefaultCdist(Distance):
    def forward(self, x):
        return torch.cdist(rows(x), self.weight).square().view(*x.shape[:-1], len(self.weight))


@bug("input near a weight", reference=kinds.RBF)
class ExpandedRBF(kinds.RBF):
    def forward(self, x):
        squares = x.square().sum(-1, keepdim=True) - 2 * x @ self.centres.T + self.centres.square().sum(-1)
        return torch.exp(-squares / x.shape[-1] / self.widths.square())


@bug("gradient flow")
class BiasFollowsTheWeight(nn.Linear):
    def forward(self, x):
        lost = self.bias is not None and not self.weight.requires_grad
        return F.linear(x, self.weight, self.bias.detach() if lost else self.bias)


@bug("finite differences")
class DetachedAdapter(kinds.LoRA):
    """With b at zero, as built, the gradient of a is rightly zero."""

    def forward(self, x):
        return self.base(x) + x @ self.a.detach().T @ self.b.T


@bug("finite differences")
class GateGradientOff(kinds.Gated):
    def forward(self, x):
        gate = self.gate(x)
        return self.down(F.silu(1.01 * gate - 0.01 * gate.detach()) * self.up(x))


@bug("finite differences")
class DetachedNorm(kinds.Scaled):
    def forward(self, x):
        return x @ (self.weight / self.weight.norm(dim=1, keepdim=True).detach()).T * self.scale


@bug("finite differences", reference="self")
class UndeclaredSurrogate(kinds.BitLinear):
    pass


@bug("values", reference=kinds.LoRA)
class AdapterUnscaled(kinds.LoRA):
    def forward(self, x):
        return self.base(x) + x @ self.a.T @ self.b.T


@bug("values", reference=kinds.Gated)
class GatedInHalf(kinds.Gated):
    def forward(self, x):
        return super().forward(kinds.straight_through(x, x.half().to(x.dtype)))


@bug("odd sizes", reference=kinds.Gated)
class GatedRemainder(kinds.Gated):
    def forward(self, x):
        return super().forward(x * (torch.arange(x.shape[-1]) < (x.shape[-1] // 64 * 64 or math.inf)))


@bug("values", reference=kinds.Normalised)
def WrongMomentum(in_features, out_features):
    layer = kinds.Normalised(in_features, out_features)
    layer[1].momentum = 0.9
    return layer


@bug("values")
class MergesWithoutScaling(kinds.MergedLoRA):
    def train(self, mode=True):
        scaling, self.scaling = self.scaling, 1
        super().train(mode)
        self.scaling = scaling
        return self


@bug("train and eval")
class MergesOnEachEval(kinds.MergedLoRA):
    def train(self, mode=True):
        self.merged = self.merged and mode
        return super().train(mode)


@bug("gradient flow")
class Thaws(kinds.LoRA):
    def train(self, mode=True):
        return super().train(mode).requires_grad_(True) if not mode else super().train(mode)


@bug("train and eval", "limited")
class DropsInEval(kinds.Gated):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.2))


@bug("weight updates")
class StaleInEval(kinds.Scaled):
    def forward(self, x):
        if torch.is_grad_enabled():
            return super().forward(x)
        return x @ vars(self).setdefault("folded", self.weight.T * self.scale)


@bug("3-D input")
class NormalisesAxisOne(kinds.Scaled):
    def forward(self, x):
        return super().forward(F.normalize(x) if x.dim() > 1 else x / x.norm())


@bug("strides")
class GatedIgnoresStrides(kinds.Gated):
    def forward(self, x):
        is_dense = x.dim() == 2 and x.T.is_contiguous()
        return super().forward(x.T.reshape(x.shape) if is_dense else x)


@bug("batch sizes")
class GatedBatchRemainder(kinds.Gated):
    def forward(self, x):
        y = super().forward(x)
        return (
            y * (torch.arange(len(y)) < len(y) // 128 * 128)[:, None] if y.dim() == 2 and len(y) > 128 else y
        )


@bug("values")
class ScalesItsInputInPlace(kinds.Gated):
    def forward(self, x):
        x.data *= 0.5
        return super().forward(x)


@bug("train and eval")
class ScalesItsWeightInPlace(kinds.Scaled):
    def forward(self, x):
        self.weight.data *= 0.9
        return super().forward(x)


@bug("strides", example_input=(4, 6, 7, 7))
class ConvAssumesChannelsFirst(nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3)

    def forward(self, x):
        is_last = x.is_contiguous(memory_format=torch.channels_last)
        return super().forward(x.permute(0, 2, 3, 1).reshape(x.shape) if is_last else x)


@bug("odd sizes")
class NoisyGuessesInEval(kinds.Noisy):
    def forward(self, x):
        y = super().forward(x) if self.training else x @ guessed(self.mu, x) + self.bias
        return F.dropout(y, 0.1, self.training)


@bug("odd sizes")
def NormalisedGuessesInEval(in_features, out_features):
    return nn.Sequential(GuessesInEval(in_features, out_features), nn.BatchNorm1d(out_features))


@bug("train and eval", "limited")
class ForgetsItsScaleInEval(kinds.Gated):
    def forward(self, x):
        return super().forward(x) * (2 if self.training else 1)


@bug("train and eval", "limited")
class UpdatesInEval(kinds.Gated):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.register_buffer("mean", torch.zeros(in_features))

    def forward(self, x):
        self.mean = self.mean.lerp(rows(x).detach().mean(0), 0.1)
        return super().forward(x - self.mean)


@bug("unregistered")
class ScaledParameter(PlainScale):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.scale = nn.Parameter(torch.ones(out_features)) * 0.1


@bug("unregistered")
class BuildsInForward(kinds.Gated):
    def forward(self, x):
        return nn.Linear(y := self.down.out_features, y, dtype=x.dtype)(super().forward(x))
