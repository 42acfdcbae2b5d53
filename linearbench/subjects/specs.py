"""A SPEC is a key of `FORMULATIONS`, `package.module:Name` or `path/to/file.py:Name`."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from linearbench.privacy import shareable_path


def split(spec: str) -> tuple[str, str]:
    """(module or file, attribute); the first is empty for a key."""
    source, _, attribute = spec.strip().rpartition(":")
    return source, attribute


def is_file(source: str) -> bool:
    return source.lower().endswith(".py") or "/" in source or "\\" in source


def several(text: str) -> list[str]:
    """The SPECs in a list with commas or semicolons, which a file's name may hold too."""
    pieces, found = re.split("([,;])", text), []
    while pieces:
        runs = ("".join(pieces[:count]) for count in range(len(pieces), 1, -2))
        spec = next((run for run in runs if _names_a_file(run)), pieces[0])
        pieces = pieces[len(re.split("([,;])", spec)) + 1 :]
        found.append(spec.strip())
    return [spec for spec in found if spec]


def _names_a_file(spec: str) -> bool:
    source, attribute = split(spec)
    return not re.search("[,;]", attribute) and Path(source).expanduser().is_file()


def names(specs: Iterable[str]) -> dict[str, str]:
    """The name of each in results: `Name`, with as much of its place as tells it from a namesake.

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


def shareable(spec: str) -> str:
    """The SPEC without the user's folders: relative to the current one, or else the file name."""
    source, attribute = split(spec)
    return f"{shareable_path(Path(source))}:{attribute}" if is_file(source) else spec


def _place(spec: str) -> tuple[Path | str, str]:
    source, attribute = split(spec)
    return Path(source).expanduser().resolve() if is_file(source) else source, attribute


def _parts(spec: str) -> tuple[str, ...]:
    source, attribute = split(shareable(spec))
    if is_file(split(spec)[0]):
        return *Path(source).with_suffix("").parts, attribute
    return *filter(None, source.split(".")), attribute
