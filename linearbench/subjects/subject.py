"""A layer that we know how to build and call."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from linearbench.layers import fuse
from linearbench.subjects import inputs, specs
from linearbench.subjects.construction import Maker, cast
from linearbench.subjects.inputs import Example
from linearbench.subjects.layer import BIAS, WEIGHT, Layer, Slot
from linearbench.subjects.state import is_plain, named_state


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    maker: Maker
    widths: tuple[int, int]  # an (in, out) at which it works
    example: Example | None = None  # if there is one, the widths are fixed
    # Its weight and bias, if these are all the parameters that it has.
    linear_slots: Mapping[str, Slot] = field(default_factory=dict)
    slots: Mapping[str, Slot] | None = None  # None: every tensor under its own name
    multiple: int = 1  # of which both widths must be one
    square: bool = False
    device: str = "cpu"  # where it is known to run, and in which dtype as it comes
    dtype: torch.dtype = torch.float32
    positive: bool = False  # its input must be
    primed: bool = False  # a first call completes it, as with lazy modules
    first_output: bool = False
    has_rows: bool = True  # it maps rows of `in` features to as many rows of `out`
    on_channels: bool = False
    is_fused: bool = False
    spec: str | None = None  # as the user typed it

    @property
    def has_one_weight(self) -> bool:
        return WEIGHT in self.linear_slots

    @property
    def has_bias(self) -> bool:
        return BIAS in self.linear_slots

    @property
    def bias_is_optional(self) -> bool:
        return not self.has_bias or "bias" in self.maker.options

    def build(
        self, in_features: int, out_features: int, bias: bool | None, device: str, dtype: torch.dtype
    ) -> Layer:
        """In training mode. A `bias` of None leaves that to the layer's default."""
        # Its author may have mixed dtypes on purpose, and a cast would undo that.
        as_it_comes = dtype == self.dtype and not self.has_one_weight
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": None if as_it_comes else dtype}
        module = self.maker.make((in_features, out_features), **options)
        if device != "cpu" or self.maker.is_instance:
            module.to(device)
        if not as_it_comes:
            cast(module, dtype)
        module.train()
        if self.primed:
            with torch.no_grad():
                module(self.input(3, in_features, device, dtype))
        return self.around(fuse(module) if self.is_fused else module)

    def around(self, module: nn.Module) -> Layer:
        own = {name: Slot(name) for name, tensor in named_state(module).items() if is_plain(tensor)}
        slots = own if self.slots is None else self.slots
        return Layer(module, slots, self.first_output, self.on_channels, self.maker.home)

    def input(
        self, batch: int, width: int, device: str, dtype: torch.dtype, random: torch.Generator | None = None
    ) -> Tensor:
        if self.example:
            x = self.example.draw(batch, random, self.positive)
        else:
            x = inputs.draw((batch, width), random, self.positive)
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    def fused(self) -> "Subject":
        return replace(self, name=specs.fused_label(self.name), is_fused=True)

    def on(self, example: Example, widths: tuple[int, int]) -> "Subject":
        """One of our formulations on another layer's input, as a user would put it in that layer's place."""
        return replace(self, example=example, widths=widths, on_channels=example.axis == 1)

    def fitted(self, in_features: int, out_features: int) -> tuple[int, int]:
        """The nearest widths that it takes."""
        if self.example:
            return self.widths
        first, second = (-(-width // self.multiple) * self.multiple for width in (in_features, out_features))
        return first, first if self.square else second
