"""Build any layer at any shape, and see its parameters as `nn.Linear`'s."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from linearbench.errors import UsageError, one_line
from linearbench.subjects import specs
from linearbench.subjects.loading import load

# Never square, so that out x in shows from in x out. The later ones are for layers that need whole tiles.
_PROBE_SHAPES = ((36, 20), (256, 128), (576, 1024))


@dataclass(frozen=True)
class Layer:
    """A built module, with its weight and bias wherever and however it stores them."""

    module: nn.Module
    weight: Tensor
    bias: Tensor | None
    shape: tuple[int, int]  # out, in
    transposed: bool

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def stored(self, weight: Tensor) -> Tensor:
        """An out x in matrix in this layer's own layout."""
        return (weight.T if self.transposed else weight).reshape(self.weight.shape)

    def matrix(self, stored: Tensor) -> Tensor:
        """A tensor in this layer's own layout as an out x in matrix."""
        return stored.reshape(self.shape[::-1]).T if self.transposed else stored.reshape(self.shape)

    @torch.no_grad()
    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight.copy_(self.stored(weight))
        if self.bias is not None:
            self.bias.copy_(torch.zeros(()) if bias is None else bias.reshape(self.bias.shape))


@dataclass(frozen=True)
class Subject:
    """A class or factory whose parameters have been matched."""

    name: str
    factory: Callable[..., Any]
    weight_name: str
    bias_name: str | None
    transposed: bool
    shape: tuple[int, int]  # an (in, out) at which it builds

    def build(
        self, in_features: int, out_features: int, bias: bool, device: str, dtype: torch.dtype
    ) -> Layer:
        module = _construct(self.factory, in_features, out_features, bias, device, dtype)
        parameters = dict(module.named_parameters())
        found = parameters.get(self.bias_name or "")
        return Layer(
            module, parameters[self.weight_name], found, (out_features, in_features), self.transposed
        )

    @property
    def bias_is_optional(self) -> bool:
        return self.bias_name is None or "bias" in _keywords(self.factory)


def subject(layer: str | Callable[..., Any], name: str | None = None) -> Subject:
    """From a SPEC, a class or a factory."""
    factory = load(layer) if isinstance(layer, str) else layer
    name = name or (specs.split(layer)[1] if isinstance(layer, str) else getattr(layer, "__name__", "layer"))
    if isinstance(factory, nn.Module):
        raise UsageError(
            f"{name} is a built layer: give its class, or a function of (in_features, out_features)"
        )
    errors = []
    for shape in _PROBE_SHAPES:
        try:
            with torch.random.fork_rng([]):
                module = _construct(factory, *shape, True, None, None)
        except Exception as error:
            errors.append(one_line(error))
        else:
            return Subject(name, factory, *_match(name, module, *shape), shape)
    raise UsageError(f"cannot build {name}(in_features, out_features): {errors[0]}")


def _keywords(factory: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(factory).parameters.values()
    names = {parameter.name for parameter in parameters}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        # **kwargs may go on to nn.Linear, or to something that takes no such argument.
        passes_on = isinstance(factory, type) and issubclass(factory, nn.Linear)
        return names | {"bias"} if passes_on else names
    return names


def _construct(
    factory: Callable[..., Any], in_features: int, out_features: int, bias: bool, device: Any, dtype: Any
) -> nn.Module:
    accepted = _keywords(factory)
    offered = {"bias": bias, "device": device, "dtype": dtype}
    options = {key: value for key, value in offered.items() if key in accepted and value is not None}
    # Hugging Face's Conv1D is declared as (nf, nx): outputs first.
    sizes = {"nx": in_features, "nf": out_features} if {"nx", "nf"} <= accepted else {}
    module = factory(**sizes, **options) if sizes else factory(in_features, out_features, **options)
    if not isinstance(module, nn.Module):
        raise TypeError(f"it gives a {type(module).__name__}, not an nn.Module")
    return module.to(device=device, dtype=dtype)


def _match(name: str, module: nn.Module, in_features: int, out_features: int) -> tuple[str, str | None, bool]:
    """The weight's name, the bias's name, and whether the weight is stored in x out."""
    parameters = dict(module.named_parameters())
    if any(nn.parameter.is_lazy(parameter) for parameter in parameters.values()):
        raise UsageError(f"cannot match the parameters of {name}: they are lazy, and have no shape yet")
    weights = [key for key, value in parameters.items() if value.numel() == in_features * out_features]
    biases = [key for key, value in parameters.items() if value.numel() == out_features]
    if len(weights) == 1 and len(biases) <= 1 and len(parameters) == 1 + len(biases):
        sizes = [size for size in parameters[weights[0]].shape if size != 1]
        if out_features in (sizes[0], sizes[-1]):
            return weights[0], next(iter(biases), None), sizes[0] != out_features
    found = ", ".join(f"{key} {tuple(value.shape)}" for key, value in parameters.items()) or "none"
    raise UsageError(
        f"cannot match the parameters of {name}({in_features}, {out_features}): expected one weight "
        f"({out_features} x {in_features}, its transpose or a conv kernel) and at most one bias, "
        f"found {found}"
    )
