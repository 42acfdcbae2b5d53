"""One call of a module in one mode, split into the part that is timed and the part that is not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from linearbench.subjects.layer import Layer
from linearbench.subjects.state import State, is_plain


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
    gradients = partial(torch.autograd.grad, inputs=wrt, grad_outputs=grad, allow_unused=True)
    if mode == "backward":
        return Step(gradients, forward, device, needs_grad=True)
    return Step(lambda _: gradients(forward()), device=device, needs_grad=True)


def layer_step(layer: Layer, x: Tensor, grad: Tensor, mode: str, input_grad: bool = True) -> Step:
    """With the gradients of the input and of every trainable parameter, unless the mode is "forward"."""
    x = x.detach().requires_grad_(mode != "forward" and input_grad and x.is_floating_point())
    wrt = [tensor for tensor in (x, *layer.module.parameters()) if tensor.requires_grad]
    call = layer if layer.first_output or layer.on_channels else layer.module
    plain = step(partial(call, x), wrt, grad, mode)

    def prepare() -> Any:
        layer.enter()
        return plain.prepare()

    return replace(plain, prepare=prepare)


def share_weights(state: State, *layers: Layer) -> None:
    """Put one fresh copy of the parameters under every layer whose layout allows it.

    Where a buffer happens to lie in the caches is worth several percent. Sharing it gives both
    sides of a pair the same luck, and a fresh copy for each visit puts that luck in the interval.
    """
    fresh = {name: value.clone() if value.nbytes < 32 << 20 else value for name, value in state.items()}
    for layer in layers:
        for name, own in layer.tensors.items():
            if name in fresh:
                stored = layer.slots[name].stored(fresh[name], own.shape)
                own.data = stored if stored.stride() == own.stride() else torch.empty_like(own).copy_(stored)


def share_equal_parameters(layer: Layer, other: Layer) -> None:
    """The same for two versions of a layer with any state. Neither may write to its parameters in a call."""
    theirs = dict(other.module.named_parameters())
    for name, own in layer.module.named_parameters():
        twin = theirs.get(name)
        if twin is None or not (is_plain(own) and is_plain(twin)):
            continue
        if (own.dtype, own.stride()) == (twin.dtype, twin.stride()) and torch.equal(own, twin):
            own.data = twin.data
