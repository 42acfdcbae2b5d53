"""A SPEC is a key of `FORMULATIONS`, `package.module:Name` or `path/to/file.py:Name`."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path


def split(spec: str) -> tuple[str, str]:
    """(module or file, attribute); the first is empty for a key."""
    source, _, attribute = spec.strip().rpartition(":")
    return source, attribute


def is_file(source: str) -> bool:
    return source.lower().endswith(".py") or "/" in source or "\\" in source


def names(specs: Iterable[str]) -> dict[str, str]:
    """The name of each in results: `Name`, with as much of its place as tells it from a namesake."""
    parts = {spec: _parts(spec) for spec in specs}
    result = {}
    for spec, own in parts.items():
        for count in range(1, len(own) + 1):
            if Counter(other[-count:] for other in set(parts.values()))[own[-count:]] == 1:
                break
        result[spec] = ".".join(own[-count:])
    return result


def shareable(spec: str) -> str:
    """The SPEC without the user's folders: relative to the current one, or else the file name."""
    source, attribute = split(spec)
    if not is_file(source):
        return spec
    path, here = Path(source).expanduser().resolve(), Path.cwd().resolve()
    return f"{path.relative_to(here).as_posix() if path.is_relative_to(here) else path.name}:{attribute}"


def _parts(spec: str) -> tuple[str, ...]:
    source, attribute = split(spec)
    if is_file(source):
        return *Path(source).expanduser().resolve().with_suffix("").parts, attribute
    return *filter(None, source.split(".")), attribute
