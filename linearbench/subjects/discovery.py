"""From a SPEC, a class, a factory or a module to a `Subject`, by trying what it takes."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from linearbench.copies import random_state_kept, reseed
from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.results.case import SELF
from linearbench.subjects import specs, suggestions
from linearbench.subjects.construction import Maker
from linearbench.subjects.homes import CALLER
from linearbench.subjects.inputs import Example
from linearbench.subjects.layer import BIAS, WEIGHT, Slot, first_tensor
from linearbench.subjects.linear_form import with_linear_slots
from linearbench.subjects.loading import home, load
from linearbench.subjects.state import is_real
from linearbench.subjects.subject import Subject

Given = specs.Spec | Callable[..., Any]

# Never square, so that out x in shows from in x out. The later ones are for layers that need whole tiles.
_WIDTHS = ((36, 20), (256, 128), (576, 1024), (768, 256))
_MULTIPLES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 128, 256, 512)
_FAILURES = (Exception, SystemExit)


@random_state_kept()
@torch.inference_mode(False)
def subject(
    layer: Given, name: str | None = None, example: Example | None = None, out_features: int | None = None
) -> Subject:
    """With an `example`, a layer that takes widths gets its width, and `out_features` or twice as many."""
    name = name or specs.names([layer := specs.of(layer)])[layer]
    given = layer.source if isinstance(layer, specs.Named) else layer
    if isinstance(given, str):
        source, arguments, own_home = load(given), specs.arguments(given), home(given)
    else:
        source, arguments, own_home = given, specs.Arguments((), {}), CALLER
    maker = Maker(source, arguments, not (arguments.positional or isinstance(source, nn.Module)), own_home)
    blank = Subject(name, maker, _WIDTHS[0], spec=given if isinstance(given, str) else None)
    if source in FORMULATIONS.values() and not example and not str(arguments):
        slots = {WEIGHT: Slot(WEIGHT), BIAS: Slot(BIAS)}
        return replace(blank, linear_slots=slots, slots=slots)
    reseed(0)
    with warnings.catch_warnings(action="ignore"):
        try:
            if example := example or _own_rows(blank):
                return _with_input(blank, example, out_features)
            if not maker.takes_widths:
                maker.make(blank.widths)
                raise _Refusal("is built as written, so it needs an input")
            return _with_any_widths(blank)
        except _FAILURES as error:
            raise UsageError(_explain(blank, example, error)) from error.__cause__ or error


def pair(
    layer: Given, reference: Given | None, names: tuple[str | None, str | None], example: Example | None
) -> tuple[Subject, Subject | str | None]:
    """The layer, and its reference on the same input and widths. SELF and None stay as they are."""
    own = subject(layer, names[0], example)
    if reference is None or reference == SELF:
        return own, reference
    if isinstance(reference, str) and reference in FORMULATIONS:
        other = subject(reference, names[1])
        return own, other.on(own.example, own.widths) if own.example else other
    other = subject(reference, names[1], example := example or own.example, own.widths[1])
    if other.example and (other.widths != own.widths or not example):
        own = subject(layer, names[0], example or other.example, other.widths[1])
    return own, other


def called(subject: Subject) -> Subject:
    """With what only a call shows, or a `UsageError` if no call works.

    A layer with one weight has not been called yet, since holding it to nn.Linear needs none of that.
    """
    if subject.example or not subject.has_one_weight:
        return subject
    with random_state_kept(), warnings.catch_warnings(action="ignore"):
        try:
            return _with_constraints(subject)
        except _FAILURES as error:
            raise UsageError(_explain(subject, None, error)) from error


def smaller_example(*subjects: Subject) -> Example | None:
    """An input with fewer positions that they all take, on which most trials can be quick."""
    if not (given := subjects[0].example):
        return None
    positions = [axis for axis in range(1, len(given.shape)) if axis != given.axis % len(given.shape)]
    for sizes in (7, 6, 5), (8, 8, 8), (16, 16, 16):  # unequal if possible, so that swapped axes show
        example = given
        for axis, size in zip(positions, itertools.cycle(sizes)):
            example = example.resized(axis, min(size, given.shape[axis]))
        if example.shape != given.shape and all(runs(replace(each, example=example)) for each in subjects):
            return example
    return None


class _Refusal(Exception):
    """Its text follows the layer's name."""


def _own_rows(blank: Subject) -> Example | None:
    """A batch of rows that a built module takes, if it shows its width."""
    if not isinstance(module := blank.maker.source, nn.Module):
        return None
    tensors = [tensor for tensor in list(module.parameters())[:4] if not is_lazy(tensor)]
    widths = [getattr(module, "in_features", None), *(size for t in tensors for size in t.shape[::-1])]
    for example in (Example((8, width)) for width in dict.fromkeys(widths) if type(width) is int and width):
        with suppress(*_FAILURES):
            if _takes_batches(_tried(replace(blank, example=example))[0]):
                return example
    return None


def _with_any_widths(blank: Subject) -> Subject:
    for widths in _WIDTHS:
        with suppress(*_FAILURES):
            found = with_linear_slots(replace(blank, widths=widths), blank.maker.make(widths, bias=True))
            break
    else:
        found = blank
    if not found.has_one_weight:
        return _with_constraints(blank)
    # A conv kernel may mean a layer for feature maps, which `run` must not try case by case.
    if any(parameter.dim() > 2 for parameter in found.maker.make(found.widths).parameters()):
        _with_constraints(found)
    return replace(
        found, multiple=next((m for m in _MULTIPLES if _builds(found.maker, _odd_multiples(m))), 1)
    )


def _odd_multiples(multiple: int, square: bool = False) -> tuple[int, int]:
    """Widths that meet no larger factor by luck."""
    first, second = (multiple * (-(-width // multiple) | 1) for width in (37, 21))
    return (first, first) if square else (first + 2 * multiple * (first == second), second)


def _builds(maker: Maker, widths: tuple[int, int]) -> bool:
    with suppress(*_FAILURES):
        return maker.make(widths, bias=True) is not None
    return False


def _with_constraints(blank: Subject) -> Subject:
    """At the first widths that work."""
    errors: list[BaseException] = []
    for square, multiple in itertools.product((False, True)[blank.maker.width_count < 2 :], _MULTIPLES):
        widths = _odd_multiples(multiple, square)
        try:
            found, output = _tried(replace(blank, widths=widths, multiple=multiple, square=square))
        except _FAILURES as error:
            errors.append(error)
            continue
        found = replace(found, has_rows=output.shape == (3, widths[1]))
        # Blocks that do not divide a width may lose outputs without an error.
        if found.has_rows or output.dim() != 2 or not 0 < widths[1] - output.shape[1] < widths[1] // 2:
            return found if found.has_one_weight or not found.primed else with_linear_slots(found)
        errors.append(_Refusal(f"gives {output.shape[1]} outputs where {widths[1]} were asked for"))
    raise next((error for error in errors if isinstance(error, _Refusal)), errors[0])


def _with_input(blank: Subject, example: Example, out_features: int | None) -> Subject:
    def candidates() -> Iterator[Subject]:
        for axis in ((-1, 1) if len(example.shape) > 2 else (-1,)) if blank.maker.takes_widths else ():
            yield replace(blank, widths=(example.shape[axis], out_features or 2 * example.shape[axis]))
        yield replace(blank, maker=replace(blank.maker, takes_widths=False))

    errors = []
    for candidate in candidates():
        try:
            found, output = _tried(replace(candidate, example=example, positive=example.is_positive))
            break
        except _FAILURES as error:
            errors.append(error)
    else:
        raise next((error for error in errors if isinstance(error, _Refusal)), errors[0])
    located = example.resized(0, 3).located(output.shape, lambda other: runs(replace(found, example=other)))
    out_width = output.shape[located.axis] if output.dim() > 1 else 1
    maker = found.maker
    if maker.takes_widths:  # from now on it is built with these, whatever widths its output shows
        arguments = maker.with_widths(found.widths)
        maker = replace(maker, arguments=arguments, takes_widths=False)
    found = replace(
        found,
        maker=maker,
        widths=(example.shape[located.axis], out_width),
        example=located.resized(0, example.shape[0]),
        has_rows=located.has_rows,
    )
    return with_linear_slots(found) if found.has_rows and not found.first_output else found


def _tried(blank: Subject) -> tuple[Subject, Tensor]:
    """Build and call it. A layer that builds but does not run raises `_Refusal`."""
    module = blank.maker.make(blank.widths)
    own = [parameter.dtype for parameter in module.parameters() if is_real(parameter)]
    lazy = any(map(is_lazy, itertools.chain(module.parameters(), module.buffers())))
    dtypes = dict.fromkeys([*(own if len(set(own)) == 1 else ()), torch.float32, *own])
    errors = []
    for device, dtype in itertools.product(("cpu", "cuda")[: 1 + torch.cuda.is_available()], dtypes):
        found = replace(blank, device=device, dtype=dtype, primed=lazy)
        for attempt in found, replace(found, positive=True):
            try:
                returned = _call(attempt)
                if not isinstance(output := first_tensor(returned), Tensor) or not output.is_floating_point():
                    kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
                    raise TypeError(f"it returns {kind}, not a floating-point tensor")
            except _FAILURES as error:
                errors.append(error)
                continue
            if attempt is found and not output.isfinite().all():
                with suppress(*_FAILURES):
                    finite = first_tensor(_call(replace(found, positive=True))).isfinite().all()
                    attempt = replace(found, positive=bool(finite))
            return replace(attempt, first_output=returned is not output), output
    shape = blank.example.shape if blank.example else f"(batch, {blank.widths[0]})"
    raise _Refusal(f"cannot be called on input of shape {shape}: {one_line(errors[0])}") from errors[0]


def _call(subject: Subject, batch: int = 3) -> Any:
    place = subject.device, subject.dtype
    return subject.build(*subject.widths, None, *place)(subject.input(batch, subject.widths[0], *place))


def runs(subject: Subject, batch: int = 3) -> bool:
    try:
        _call(subject, batch)
    except _FAILURES:
        return False
    return True


def _takes_batches(subject: Subject) -> bool:
    """A convolution would take a batch of three for the colours of one image."""
    return runs(subject) and runs(subject, 5)


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, _Refusal) else f"cannot be built: {one_line(error)}"


def _explain(blank: Subject, example: Example | None, error: BaseException) -> str:
    def works(maker: Maker) -> bool:
        with suppress(*_FAILURES):
            attempt = replace(blank, maker=maker)
            return bool(
                _with_input(attempt, example, None)
                if example
                else maker.takes_widths and _with_constraints(attempt)
            )
        return False

    name = blank.name
    if blank.maker.takes_widths and not example and not isinstance(error, _Refusal):
        name += ", given in_features and out_features,"
    advice = suggestions.advice(blank.spec, blank.maker, works, _takes_batches)
    return f"{name} {_cause(error).rstrip('.')}. {advice}"
