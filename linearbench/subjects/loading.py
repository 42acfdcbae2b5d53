"""Import what a SPEC names."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import reduce
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.subjects import specs
from linearbench.subjects.homes import Home, home_of, package_root
from linearbench.subjects.sources import digest


def load(spec: str) -> Callable[..., Any]:
    source, attribute = specs.split(spec)
    if not source and attribute in FORMULATIONS:
        return FORMULATIONS[attribute]
    if not source or not attribute or specs.is_file(attribute):
        keys = ", ".join(FORMULATIONS)
        raise UsageError(
            f"unknown layer {spec!r}: give one of {keys}, or file.py:Name, or package.module:Name"
        )
    module = _import(source, home(spec))
    try:
        found: Any = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        own = [
            k
            for k, v in vars(module).items()
            if callable(v) and getattr(v, "__module__", "") == module.__name__
        ]
        raise UsageError(f"{source} has no {attribute}; it defines {', '.join(own) or 'nothing'}") from None
    if not callable(found):
        raise UsageError(f"{specs.bare(spec)} is a {type(found).__name__}, not a class or a factory")
    return found


def source_digest(spec: specs.Spec) -> str | None:
    """Tells whether a user's file has changed between the two halves of a resumed run."""
    source = specs.split(spec)[0] if isinstance(spec, str) else ""
    path = Path(source).expanduser()
    return digest(path.read_bytes()) if specs.is_file(source) and path.is_file() else None


def home(spec: str) -> Home | None:
    """None for one of our own layers, which run anywhere."""
    source, _ = specs.split(spec)
    if specs.is_file(source):
        return home_of(Path(source).expanduser().resolve())
    return home_of(None) if source and not source.startswith("linearbench.") else None


def _import(source: str, own: Home | None) -> ModuleType:
    path = Path(source).expanduser().resolve()
    if specs.is_file(source) and not path.is_file():
        raise UsageError(f"there is no file {source}")
    if own:
        own.enter()
    arguments, sys.argv = sys.argv, sys.argv[:1]  # a script may parse them as it loads
    try:
        return _import_file(path) if specs.is_file(source) else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {source}: {one_line(error)}") from error
    finally:
        sys.argv = arguments


def _import_file(path: Path) -> ModuleType:
    """Under a name of its own, so that it can be called `layers.py`, or the same as another file."""
    package = ".".join(path.parent.relative_to(package_root(path)).parts)
    name = f"{package}._{digest(bytes(path) + path.read_bytes())}".lstrip(".")
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not the loader's cached bytecode, which misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
