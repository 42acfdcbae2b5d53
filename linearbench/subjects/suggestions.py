"""Find a SPEC that works, for the message about one that does not."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from linearbench.subjects import specs
from linearbench.subjects.construction import Maker
from linearbench.subjects.inputs import Example
from linearbench.subjects.subject import Subject

_WIDTHS = (64, 128)
_GUESSES = (4, 1, 0.5)


def advice(
    spec: str | None, maker: Maker, works: Callable[[Maker], bool], runs: Callable[[Subject], bool]
) -> str:
    """One sentence. `works` tries a maker as the user's was tried."""
    for candidate in _variants(maker):
        arguments, shape = candidate.arguments, None
        if candidate.arguments == maker.arguments or not works(candidate):
            if not (shape := input_shape(candidate, _WIDTHS, runs)):
                continue
            if candidate.takes_widths:
                arguments = candidate.with_widths(_WIDTHS)
        if spec is None:
            built = "" if maker.is_instance else f"a layer built with {str(arguments) or '()'} and "
            return f"This works: {built}example_input=torch.randn{shape or (8, _WIDTHS[0])}"
        option = f" --input-shape {','.join(map(str, shape))}" if shape else ""
        return f"This works: --layer {shlex.quote(f'{specs.bare(spec)}{arguments}')}{option}"
    if spec is None:
        return "Give a class or function of (in_features, out_features), or a built module and example_input"
    return (
        "A SPEC takes keywords, as in 'loralib:Linear(r=4)', or every argument and an input, "
        "as in 'torch.nn:Conv2d(64, 128, 1)' --input-shape 8,64,32,32"
    )


def input_shape(
    maker: Maker, widths: tuple[int, int], runs: Callable[[Subject], bool]
) -> tuple[int, ...] | None:
    """A shape of input that the layer takes, with a width that its arguments or parameters suggest."""
    try:
        with torch.no_grad():
            sizes = [
                size for parameter in list(maker.make(widths).parameters())[:2] for size in parameter.shape
            ]
    except (Exception, SystemExit):
        return None
    given = [*maker.arguments.positional, *maker.arguments.keywords.values()]
    likely = [
        *widths[: maker.takes_widths],
        *(size for size in given if type(size) is int),
        *sizes,
        widths[0],
    ]
    for width in [size for size in dict.fromkeys(likely) if 0 < size <= 1 << 16][:5]:
        for shape in (8, width), (8, width, 16, 16), (8, width, 16), (8, 16, width), (8, width, 8, 8, 8):
            if runs(Subject("", maker, widths, Example(shape))):
                return shape
    return None


def _variants(maker: Maker) -> Iterator[Maker]:
    """The maker itself; with values for arguments that are missing; without unknown ones; with no widths."""
    yield maker
    if maker.is_instance:
        return
    positional, keywords = maker.arguments
    kinds = {parameter.kind.name for parameter in maker.parameters.values()}
    known = {k: value for k, value in keywords.items() if k in maker.parameters or "VAR_KEYWORD" in kinds}
    for takes_widths in (True, False) if maker.takes_widths else (False,):
        names = [name for name, own in maker.parameters.items() if "VAR" not in own.kind.name]
        filled = (maker.width_names or names[:2]) if takes_widths else names[: len(positional)]
        missing = [
            name
            for name in names
            if name not in (*filled, *known)
            and maker.parameters[name].default is maker.parameters[name].empty
        ]
        guesses = _GUESSES if takes_widths or positional else (_WIDTHS[0],)
        for guess in guesses if missing else guesses[:1]:
            with suppress(TypeError):
                arguments = specs.Arguments(positional, known | dict.fromkeys(missing, guess))
                yield replace(maker, arguments=arguments, takes_widths=takes_widths)
