"""Option values as people type them. Each parser raises with a message fit for one line."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from linearbench.measure.presets import PRESETS
from linearbench.results.case import ITEMSIZES, MODES, SELF
from linearbench.subjects import specs

_DTYPES = {"fp64": "float64", "f64": "float64", "double": "float64", "fp32": "float32", "f32": "float32"}
_DTYPES |= {"float": "float32", "bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16"}
_MODES = {"fwd": "forward", "bwd": "backward", "both": "forward_backward"}


def integer(low: int, high: int = 10**12) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (value.is_integer() and low <= value <= high):
            raise ArgumentTypeError(f"expected a whole number from {low} to {high:,}, got {text!r}")
        return int(value)

    return parse


positive, seed, threads = integer(1), integer(0, 2**32 - 1), integer(1, 1024)


def seconds(text: str) -> float:
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e-?\d+)?)\s*(s|ms|)\s*", text)
    if not match or not 0 < float(match[1]) <= 1e6:
        raise ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def percentage(text: str) -> float:
    if match := re.fullmatch(r"\s*(\d*\.?\d+)\s*(%?)\s*", text):
        value = float(match[1])
        if match[2] or value > 1 or value == 0:
            return value / 100
        raise ArgumentTypeError(f"{text!r} could mean {value:g}% or {100 * value:g}%: add the % sign")
    raise ArgumentTypeError(f"expected a percentage such as 10% or 2.5%, got {text!r}")


def shape(text: str) -> tuple[int, int]:
    parts = re.split(r"[x×*]|->|→", text.lower())
    if len(parts) != 2 or not all(part.strip().isdecimal() for part in parts):
        raise ArgumentTypeError(f"expected IN x OUT such as 576x1024, got {text!r}")
    return positive(parts[0]), positive(parts[1])


def dimensions(text: str) -> tuple[int, ...]:
    return tuple(positive(part) for part in re.split(r"\s*[,x×\s]\s*", text.lower().strip("()[] ,")))


def reference(text: str) -> str:
    return SELF if text.strip().lower() == SELF else text.strip()


def dtype(text: str) -> str:
    return _choice(text.strip().lower().removeprefix("torch."), _DTYPES, list(ITEMSIZES))


def mode(text: str) -> str:
    return _choice(re.sub("[-+]", "_", text.strip().lower()), _MODES, MODES)


def preset(text: str) -> str:
    return _choice(text.strip().lower(), {}, list(PRESETS))


def device(text: str) -> str:
    name = text.strip().lower()
    return (
        name
        if re.fullmatch(r"cuda:[1-9]\d*", name)
        else _choice(name, {"gpu": "cuda", "cuda:0": "cuda"}, ("cpu", "cuda"))
    )


def path(text: str) -> Path:
    if not text.strip():
        raise ArgumentTypeError("expected a path, got nothing")
    return Path(text).expanduser()


def several(parse: Callable[[str], Any]) -> dict[str, Any]:
    """Keywords for an option that takes `a,b`, `a, b` or `a b`, and may be repeated."""

    def parse_list(text: str) -> list[Any]:
        if parse is positive and re.search(r"\d,0\d\d\b", text):
            raise ArgumentTypeError(f"commas separate values, so write {text!r} without thousands separators")
        if parse is str.strip:
            items = specs.several(text[1:-1] if re.fullmatch(r"\[.*\]", text) else text)
        else:
            items = re.split("[,;]" if parse is shape else r"[,;\s]", text.strip("[] "))
        if not "".join(items).strip():
            raise ArgumentTypeError("expected a value, got nothing")
        return [parse(item) for item in items if item.strip()]

    return {"type": parse_list, "action": "extend", "nargs": "+"}


def flat(lists: Sequence[Sequence[Any]] | None) -> tuple[Any, ...]:
    """The values of a `several` option, each once."""
    return tuple(dict.fromkeys(value for values in lists or () for value in values))


def _choice(name: str, aliases: dict[str, str], choices: Sequence[str]) -> str:
    if aliases.get(name, name) not in choices:
        raise ArgumentTypeError(f"expected one of {', '.join(choices)}, got {name!r}")
    return aliases.get(name, name)
