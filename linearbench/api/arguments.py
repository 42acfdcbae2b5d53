"""Python's arguments as the command's options, through the command's own parsers."""

from argparse import ArgumentTypeError
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from linearbench.errors import UsageError, WrongType
from linearbench.layers import FORMULATIONS
from linearbench.measure import machine, precision, values
from linearbench.measure.options import FLAGS, Options
from linearbench.results.case import ITEMSIZES
from linearbench.subjects import specs
from linearbench.subjects.homes import callers_imports_kept
from linearbench.subjects.inputs import Example

_FIELDS = {"device": "devices", "dtype": "dtypes"}  # of `Options`, where the argument's name is another


@contextmanager
def caller_unchanged() -> Iterator[None]:
    """Also against a layer's file, which may set any of these as it loads."""
    with callers_imports_kept(), precision.flags_kept(), machine.apart():
        yield


def options(
    layers: Sequence[object], reference: object, example_input: Any, **given: Any
) -> tuple[Options, Tensor | None]:
    """Also gives the example, if it is a tensor. None leaves an option as the command has it."""
    parsed = {
        _FIELDS.get(name, name): _parsed(name, value) for name, value in given.items() if value is not None
    }
    known: dict[int, specs.Spec] = {}  # an object that is given twice is one layer
    chosen = [known.setdefault(id(layer), _spec(layer)) for layer in layers]
    if reference is not None:
        own = known.get(id(reference)) or _spec(reference)
        parsed["reference"] = values.reference(own) if isinstance(own, str) else own
    found = Options(layers=tuple(chosen), **parsed)
    if example_input is None:
        return found, None
    example = Example.of(example_input)
    return replace(found, input_shape=example.shape), example.values


def own_dtype(layers: Sequence[object]) -> list[str] | None:
    """That in which built modules are timed, unless the caller names one: theirs, if they have just one."""
    modules = [layer for layer in layers if isinstance(layer, nn.Module)]
    found = {str(tensor.dtype).removeprefix("torch.") for own in modules for tensor in own.parameters()}
    return list(found) if len(found) == 1 and found <= ITEMSIZES.keys() else None


def flattened(layers: Iterable[Any]) -> list[Any]:
    return [one for layer in layers for one in (layer if type(layer) in (list, tuple) else [layer])]


def _spec(layer: object) -> specs.Spec:
    key = next((key for key, cls in FORMULATIONS.items() if cls is layer), None)
    return key or specs.of(layer.strip() if isinstance(layer, str) else layer)


def _parsed(name: str, value: Any) -> Any:
    flag = FLAGS[_FIELDS.get(name, name)][1]
    if flag.get("action") == "store_true":
        return bool(value)
    if isinstance(value, Mapping):
        raise WrongType(f"{name}: expected a value or a list of values, got a {type(value).__name__}")
    try:
        if flag.get("nargs"):
            return values.flat([flag["type"](text) for text in _texts(name, value) or [""]])
        return flag["type"](str(value))
    except ArgumentTypeError as error:
        raise UsageError(f"{name}: {error}") from None


def _texts(name: str, value: Any) -> list[str]:
    """One value or several, each as it would be typed."""
    items = _as_list(value)
    if name == "shapes":
        pairs = [items] if items and all(isinstance(item, Integral) for item in items) else items
        return ["x".join(map(str, _as_list(pair))) for pair in pairs]
    return [str(item) for item in items]


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
