"""Call a class or factory with the arguments that it asks for."""

import inspect
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from linearbench.copies import private_copy
from linearbench.privacy import without_folders
from linearbench.subjects.homes import Home
from linearbench.subjects.specs import Arguments
from linearbench.subjects.state import is_plain, named_state

# Names under which the widths are not always the first two arguments, or in that order.
_WIDTH_NAMES = (
    *((f"in_{noun}", f"out_{noun}") for noun in ("features", "channels", "dim", "size")),
    *((f"input_{noun}", f"output_{noun}") for noun in ("features", "dim", "size")),
    *(("dim_in", "dim_out"), ("dim", "dim_out"), ("dim", "out_dim"), ("d_in", "d_out"), ("nx", "nf")),
)
_NO_WIDTH = re.compile("eps|mult|ratio|factor|expan|heads|groups|rank|kernel|device|dtype")
_CASTS = {torch.float64: "double", torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "half"}


@dataclass(eq=False)
class Maker:
    source: Callable[..., Any]  # a class, a factory, or a built module to copy
    arguments: Arguments
    takes_widths: bool
    home: Home | None = None
    _shares_tensors: bool | None = field(default=None, init=False)

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        try:
            return {} if self.is_instance else dict(inspect.signature(self.source).parameters)
        except (TypeError, ValueError):  # a builtin
            return {"args": inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)}

    @property
    def is_instance(self) -> bool:
        return isinstance(self.source, nn.Module)

    @property
    def summary(self) -> str:
        """The first line of its own docstring, unless torch wrote that: those begin in reStructuredText."""
        source = type(self.source) if self.is_instance else getattr(self.source, "func", self.source)
        is_torchs = getattr(source, "__module__", "").startswith("torch.")
        lines = ("" if is_torchs else str(source.__doc__ or "")).strip().splitlines()
        line = lines[0][:200] if lines else ""
        return without_folders(line) if re.search(r"[/\\]\S+[/\\]", line) else line  # a lone / divides

    @cached_property
    def options(self) -> set[str]:
        """Which of bias, device and dtype are ours to choose."""
        names = set(self.parameters)
        # **kwargs may go on to nn.Linear, or to something that takes no such argument.
        has_rest = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        if has_rest and isinstance(self.source, type) and issubclass(self.source, nn.Linear):
            names.add("bias")
        return (
            ({"bias", "device", "dtype"} & names) - set(self.arguments.keywords)
            if self.takes_widths
            else set()
        )

    @cached_property
    def width_names(self) -> tuple[str, ...]:
        by_keyword = {name for name, own in self.parameters.items() if own.kind is not own.POSITIONAL_ONLY}
        return next((pair for pair in _WIDTH_NAMES if set(pair) <= by_keyword), ())

    @cached_property
    def width_count(self) -> int:
        """A normalisation takes one width and an activation none. Their next argument is something else."""
        kinds = inspect.Parameter
        if self.width_names or self.is_instance:
            return 2
        for count, own in enumerate([*self.parameters.values(), None, None][:2]):
            if own and own.kind is kinds.VAR_POSITIONAL:
                break
            if (
                not own
                or own.kind in (kinds.KEYWORD_ONLY, kinds.VAR_KEYWORD)
                or own.name in self.arguments.keywords
            ):
                return count
            is_number = own.default is None or type(own.default) is int
            if own.default is not own.empty and (not is_number or _NO_WIDTH.search(own.name)):
                return count
        return 2

    def with_widths(self, widths: tuple[int, int]) -> Arguments:
        """The arguments that build it as written."""
        named = dict(zip(self.width_names, widths, strict=False))
        if given := named.keys() & self.arguments.keywords:
            raise TypeError(f"{min(given)} is given already")
        return Arguments(() if named else widths[: self.width_count], named | self.arguments.keywords)

    def make(self, widths: tuple[int, int], **offered: Any) -> nn.Module:
        """An `offered` option is left out if it is None, or if the source does not take it."""
        if self.home:
            self.home.enter()
        if isinstance(self.source, nn.Module):
            return private_copy(self.source)
        module = self._call(widths, offered)
        if self._shares_tensors is None:  # as when a factory wraps the user's trained layer
            self._shares_tensors = bool(_addresses(module) & _addresses(self._call(widths, offered)))
        return private_copy(module) if self._shares_tensors else module

    def _call(self, widths: tuple[int, int], offered: dict[str, Any]) -> nn.Module:
        arguments = self.with_widths(widths) if self.takes_widths else self.arguments
        positional, keywords = deepcopy(arguments)  # a constructor may change a list
        keywords |= {
            key: value for key, value in offered.items() if key in self.options and value is not None
        }
        module = self.source(*positional, **keywords)
        if not isinstance(module, nn.Module):
            raise TypeError(f"it gives a {type(module).__name__}, not an nn.Module")
        return module


def cast(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Not `module.to(dtype)`, which would make complex parameters real."""
    getattr(module, _CASTS[dtype])()
    for tensor in named_state(module).values():
        if tensor.is_complex() and dtype.itemsize > 2:
            tensor.data = tensor.data.to(dtype.to_complex())
    return module


def _addresses(module: nn.Module) -> set[int]:
    return {tensor.data_ptr() for tensor in named_state(module).values() if is_plain(tensor)} - {0}
