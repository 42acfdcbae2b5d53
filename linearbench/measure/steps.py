"""One call of a module in one mode, split into the part that is timed and the part that is not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linearbench.subjects.subject import Layer


@dataclass(frozen=True)
class Step:
    run: Callable[[Any], Any]  # is given what `prepare` returned
    prepare: Callable[[], Any] = lambda: None
    device: str = "cpu"
    needs_grad: bool = False


def step(forward: Callable[[], Tensor], wrt: Sequence[Tensor], grad: Tensor, mode: str) -> Step:
    """`autograd.grad` returns the gradients, so nothing is accumulated into `.grad`."""
    device = str(grad.device)
    if mode == "forward":
        return Step(lambda _: forward(), device=device)
    if mode == "backward":
        return Step(lambda y: torch.autograd.grad(y, wrt, grad), forward, device, needs_grad=True)
    return Step(lambda _: torch.autograd.grad(forward(), wrt, grad), device=device, needs_grad=True)


def layer_step(layer: Layer, x: Tensor, grad: Tensor, mode: str, input_grad: bool = True) -> Step:
    """With the input, weight and bias gradients, unless the mode is "forward"."""
    x, module = x.detach().requires_grad_(mode != "forward" and input_grad), layer.module
    return step(lambda: module(x), [t for t in (x, *layer.parameters) if t.requires_grad], grad, mode)


def share_weights(weight: Tensor, bias: Tensor | None, *layers: Layer) -> None:
    """Put one fresh copy of the parameters under every layer whose layout allows it.

    Where a buffer happens to lie in the caches is worth several percent. Sharing it gives both
    sides of a pair the same luck, and a fresh copy for each visit puts that luck in the interval.
    """
    fresh = weight.clone() if weight.nbytes < 32 << 20 else weight
    fresh_bias = None if bias is None else bias.clone()
    for layer in layers:
        stored = layer.stored(fresh)
        same = stored.stride() == layer.weight.stride()
        layer.weight.data = stored if same else torch.empty_like(layer.weight).copy_(stored)
        if layer.bias is not None and fresh_bias is not None:
            layer.bias.data = fresh_bias.view_as(layer.bias)
