"""A built module, and its parameters and buffers under the names that probes use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from linearbench.subjects.homes import Home
from linearbench.subjects.state import State, named_state

WEIGHT, BIAS = "weight", "bias"  # a one-weight layer's, as nn.Linear holds them


class Slot(NamedTuple):
    """Where a module keeps one tensor of a probe's state."""

    name: str
    transposed: bool = False

    def stored(self, value: Tensor, shape: torch.Size) -> Tensor:
        """A probe's tensor in the module's layout."""
        return (value.reshape(_rows(value.shape), -1).T if self.transposed else value).reshape(shape)

    def probed(self, stored: Tensor, shape: torch.Size) -> Tensor:
        """The module's tensor in the probe's layout."""
        return (stored.reshape(-1, _rows(shape)).T if self.transposed else stored).reshape(shape)


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    slots: Mapping[str, Slot]
    first_output: bool = False  # it returns several things, and the first tensor counts
    on_channels: bool = False  # it takes rows and is given a feature map, so the channels are moved last
    home: Home | None = None

    def enter(self) -> None:
        """Before a call, in which the layer may import its neighbours."""
        if self.home:
            self.home.enter()

    def __call__(self, x: Tensor) -> Any:
        if self.on_channels:
            return self.module(x.movedim(1, -1)).movedim(-1, 1)
        return self.output(self.module(x))

    def output(self, returned: Any) -> Any:
        return first_tensor(returned) if self.first_output else returned

    @property
    def tensors(self) -> State:
        """Looked up each time, since a call may put a new tensor in a buffer's place."""
        own = named_state(self.module)
        return {name: own[slot.name] for name, slot in self.slots.items() if slot.name in own}

    @property
    def trainable(self) -> State:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor], *, unnoticed: bool = False) -> None:
        """Write in place; if `unnoticed`, through `.data`, which leaves the version counter alone."""
        for name, tensor in self.tensors.items():
            if name not in state:
                continue
            if tensor.numel() == state[name].numel():
                (tensor.data if unnoticed else tensor).copy_(
                    self.slots[name].stored(state[name], tensor.shape)
                )
            else:  # a buffer that takes its size from the first call
                tensor.data = state[name].to(tensor, copy=True)

    def snapshot(self, like: Mapping[str, Tensor]) -> State:
        """Copies of the tensors that `like` names, in its layout."""
        own = self.tensors
        return {
            name: (
                self.slots[name].probed(own[name], value.shape)
                if own[name].numel() == value.numel()
                else own[name]
            )
            .detach()
            .clone()
            for name, value in like.items()
            if name in own
        }


def first_tensor(returned: Any) -> Any:
    parts = returned.values() if isinstance(returned, Mapping) else returned
    if isinstance(returned, Mapping | tuple | list):
        return next((found for part in parts if isinstance(found := first_tensor(part), Tensor)), returned)
    return returned


def _rows(shape: torch.Size) -> int:
    return next((size for size in shape if size != 1), 1)
