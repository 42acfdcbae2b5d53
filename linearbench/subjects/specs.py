"""A SPEC is a key of `FORMULATIONS`, `package.module:Name` or `path/to/file.py:Name`.

`Name(ARGUMENTS)` gives it Python literals, which are parsed and never run.
"""

import ast
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from linearbench.errors import UsageError, WrongType
from linearbench.privacy import shareable_path, without_folders


class Arguments(NamedTuple):
    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    def __str__(self) -> str:
        words = [*map(repr, self.positional), *(f"{key}={value!r}" for key, value in self.keywords.items())]
        return f"({', '.join(words)})" if words else ""


@dataclass(frozen=True, eq=False)
class Named:
    """A layer whose label is not read from a SPEC: a Python object, or one of two versions."""

    source: str | Callable[..., Any]
    name: str


Spec = str | Named


def fused_label(name: str) -> str:
    return f"fuse({name})"


def of(layer: object) -> Spec:
    """From a SPEC, a class, a factory or a module."""
    if isinstance(layer, str | Named):
        return layer
    if not callable(layer):
        raise WrongType(f"expected a SPEC, a class, a factory or a module, got a {type(layer).__name__}")
    if isinstance(layer, partial):
        literals = {
            key: value for key, value in layer.keywords.items() if isinstance(value, int | float | str)
        }
        return Named(layer, _own_name(layer.func) + without_folders(str(Arguments((), literals))))
    return Named(layer, _own_name(layer))


def _own_name(source: object) -> str:
    return getattr(source, "__name__", type(source).__name__).strip("<>")


def bare(spec: str) -> str:
    """The SPEC without its arguments."""
    spec = spec.strip()
    named = re.match(r"(.*?:\s*[\w.]+)\s*\((?![^=]*\.py:)", spec) or re.match(r"(\w+)\((?!.*\.py:)", spec)
    return named[1] if named else spec


def split(spec: str) -> tuple[str, str]:
    """(module or file, attribute); the first is empty for a key."""
    source, _, attribute = bare(spec).rpartition(":")
    return source, attribute.strip()


def arguments(spec: str) -> Arguments:
    text = spec.strip().removeprefix(bare(spec)).strip() or "()"
    try:
        call = ast.parse(f"layer{text}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        call = None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise UsageError(f"cannot read the arguments in {spec!r}: write them as in 'my.py:Name(64, r=4)'")

    def literal(node: ast.expr, name: str | None = "") -> Any:
        try:
            if name is not None:  # None: **keywords
                return ast.literal_eval(node)
        except (ValueError, TypeError):
            pass
        raise UsageError(
            f"{ast.unparse(node)} in {split(spec)[1]}(...) is not a literal: give numbers, quoted text, "
            "True, False, None, tuples, lists or dicts, or else name a function that builds the layer"
        )

    keywords = {str(keyword.arg): literal(keyword.value, keyword.arg) for keyword in call.keywords}
    if len(keywords) < len(call.keywords):
        raise UsageError(f"an argument is given twice in {spec!r}")
    return Arguments(tuple(map(literal, call.args)), keywords)


def is_file(source: str) -> bool:
    return source.lower().endswith(".py") or "/" in source or "\\" in source


def several(text: str) -> list[str]:
    """The SPECs in a list with commas or semicolons, which a file's name may hold too."""
    pieces, found = _pieces(text), []
    while pieces:
        counts = range(len(pieces), 1, -2)
        count = next((count for count in counts if _names_a_file("".join(pieces[:count]))), 1)
        found.append("".join(pieces[:count]).strip())
        pieces = pieces[count + 1 :]
    return [spec for spec in found if spec]


def _pieces(text: str) -> list[str]:
    """The text between separators, and the separators. One inside parentheses separates nothing."""
    pieces, depth = [""], 0
    while text:
        quoted = re.match(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*\"""", text) if depth else None
        token = quoted[0] if quoted else text[0]
        text, depth = text[len(token) :], max(0, depth + (token == "(") - (token == ")"))
        if token in ",;" and not depth:
            pieces += [token, ""]
        else:
            pieces[-1] += token
    return pieces


def _names_a_file(spec: str) -> bool:
    source, attribute = split(spec)
    is_one = not re.search("[,;]", attribute) and len(_pieces(spec.strip().removeprefix(bare(spec)))) == 1
    return is_one and os.path.isfile(os.path.expanduser(source))  # noqa: PTH111, PTH113 (Path raises if too long)


def names(specs: Iterable[Spec]) -> dict[Spec, str]:
    """The label of each in results: `Name(ARGUMENTS)`, with as much of its place as tells it from a namesake.

    Folders outside the current one are never used, so namesakes there are numbered.
    """
    places = {spec: _place(spec) for spec in specs}
    parts = {place: _parts(spec) for spec, place in places.items()}
    labels, used = {}, Counter[str]()
    for place, own in parts.items():
        others = set(parts.values()) - {own}
        tails = (own[-count:] for count in range(1, len(own) + 1))
        label = ".".join(next((tail for tail in tails if all(o[-len(tail) :] != tail for o in others)), own))
        used[label] += 1
        labels[place] = label if used[label] == 1 else f"{label} #{used[label]}"
    return {spec: labels[place] for spec, place in places.items()}


def shareable(spec: Spec) -> str:
    """The SPEC without the user's folders: relative to the current one, or else the file name."""
    if isinstance(spec, Named):
        return shareable(spec.source) if isinstance(spec.source, str) else spec.name
    source, attribute = split(spec)
    head = f"{shareable_path(Path(source))}:{attribute}" if is_file(source) else bare(spec)
    return head + without_folders(str(arguments(spec)))


def _place(spec: Spec) -> Hashable:
    """Equal for two ways to name one layer."""
    if isinstance(spec, Named):
        return id(spec.source), spec.name
    source, attribute = split(spec)
    return Path(source).expanduser().resolve() if is_file(source) else source, attribute, str(arguments(spec))


def _parts(spec: Spec) -> tuple[str, ...]:
    if isinstance(spec, Named):
        return (spec.name,)
    source, attribute = split(shareable(spec))
    name = attribute + without_folders(str(arguments(spec)))
    if is_file(split(spec)[0]):
        return *Path(source).with_suffix("").parts, name
    return *filter(None, source.split(".")), name
