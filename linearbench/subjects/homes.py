"""Give each layer its own neighbours, though two versions of a project use the same module names.

One process has one `sys.path` and one `sys.modules`. So a layer's home is entered before its code runs,
and modules that came from another home are parked until that one is entered again.
"""

import importlib
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from linearbench.subjects.checkouts import counterparts
from linearbench.subjects.sources import VERSIONED

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


@dataclass(eq=False)
class Home:
    folders: list[str]  # searched before `sys.path`
    package: str = ""  # the layer's own, which here takes the place of an installed copy
    _origins: dict[str, str | None] = field(default_factory=dict)

    def enter(self) -> None:
        """Costs nothing if it is the current one."""
        if _process.current is not self:
            _process.switch(self)

    def origin(self, name: str) -> str | None:
        """Where `import name` finds it from here. This home must be the current one."""
        if name not in self._origins:
            found = (finder.find_spec(name, None) for finder in sys.meta_path)
            self._origins[name] = _origin(next(filter(None, found), None))
        return self._origins[name]

    def modules(self) -> list[ModuleType]:
        """Those that have been imported from its folders."""
        if not self.folders:
            return []
        self.enter()
        loaded = [module for module in list(sys.modules.values()) if _file(module)]
        return [module for module in loaded if _file(module).startswith(tuple(self.folders))]

    def adopt(self, folders: list[str]) -> None:
        self.folders[:0] = folders
        self.look_again()

    def look_again(self) -> None:
        self._origins.clear()


CALLER = Home([])  # of a layer that is given as an object


def home_of(file: Path | None) -> Home:
    """A file's home, or with None that of a `package.module:Name`."""
    folders, package = [Path.cwd()], ""
    if file:
        searched = [Path(entry).resolve() for entry in ("", *_process.callers_path())]
        own = counterparts(file, (folder for folder in searched if not str(folder).startswith(_INSTALLED)))
        folders[:0] = [file.parent, root := package_root(file), *own]
        package = file.relative_to(root).parts[0] if root != file.parent else ""
    key = tuple(dict.fromkeys(map(str, folders)))
    _process.offer(key)
    return _process.homes.setdefault(key, Home(list(key), package))


def package_root(file: Path) -> Path:
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    return root


@contextmanager
def callers_imports_kept() -> Iterator[None]:
    """Put back `sys.path` and the caller's modules. Layers' files that were edited are read again."""
    CALLER.enter()
    _process.forget_if_edited()
    before, writes_none = dict(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # cached bytecode would miss an edit made within the same second
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_none
        CALLER.enter()
        sys.modules.update({name: before[name] for name in before if _top(name) in _process.names})
        _process.remember(before)


class _Process:
    def __init__(self) -> None:
        self.current = CALLER
        self.homes: dict[tuple[str, ...], Home] = {}
        self.names: set[str] = set()  # the top-level ones that any home offers
        self._folders: set[str] = set()
        self._path = list[str]()  # the caller's
        self._parked: dict[str, dict[str, ModuleType]] = {}  # a package with its parts, by origin
        self._imported: list[tuple[str, ModuleType, tuple[int, int] | None]] = []

    def offer(self, folders: tuple[str, ...]) -> None:
        self._folders.update(folders)
        self.names.update(module.name for module in pkgutil.iter_modules(folders))
        self.names.update(path.name for folder in folders for path in Path(folder).glob("*/"))
        self.names -= {*VERSIONED, *sys.stdlib_module_names, "__main__"}

    def callers_path(self) -> list[str]:
        return list(sys.path) if self.current is CALLER else self._path

    def switch(self, home: Home) -> None:
        self._path = self.callers_path()
        # A layer's file may put a folder of its project on the path itself, and a library one of its own.
        added = [entry for entry in sys.path if entry not in (*self._path, *self.current.folders)]
        self._path += [entry for entry in added if str(entry).startswith(_INSTALLED)]
        if own := [entry for entry in dict.fromkeys(added) if entry not in self._path]:
            self.current.adopt(own)
            self.offer(tuple(str(Path(entry).resolve()) for entry in own))
        loaded = {name: _loaded_origin(name) for name in self.names if name in sys.modules}
        self.current, sys.path[:] = home, [*home.folders, *self._path]
        for name, origin in loaded.items():
            if origin and origin != home.origin(name) and self._gives_way(name, origin, home):
                family = [each for each in sys.modules if each == name or each.startswith(f"{name}.")]
                self._parked[origin] = {each: sys.modules.pop(each) for each in family}
        for origin, modules in list(self._parked.items()):
            if (name := _top(next(iter(modules)))) not in sys.modules and home.origin(name) == origin:
                sys.modules.update(self._parked.pop(origin))

    def remember(self, before: dict[str, ModuleType]) -> None:
        known = {id(module) for module in (*before.values(), *(module for _, module, _ in self._imported))}
        for modules in dict(sys.modules), *self._parked.values():
            for name, module in modules.items():
                if id(module) not in known and self._is_in_a_home(_file(module)):
                    self._imported.append((name, module, _stamp(module)))

    def forget_if_edited(self) -> None:
        importlib.invalidate_caches()
        for home in CALLER, *self.homes.values():
            home.look_again()
        if any(stamp != _stamp(module) for _, module, stamp in self._imported):
            for name, module, _ in self._imported:
                if sys.modules.get(name) is module:
                    del sys.modules[name]
            self._imported, self._parked = [], {}

    def _gives_way(self, name: str, origin: str, home: Home) -> bool:
        """A library that is loaded stays, whatever a layer's neighbours are called."""
        if origin.startswith(_INSTALLED):
            return name == home.package
        return home.origin(name) is not None or self._is_in_a_home(origin)

    def _is_in_a_home(self, file: str) -> bool:
        is_ours = Path(file).is_relative_to(Path(__file__).parents[1])
        return not (is_ours or file.startswith(_INSTALLED)) and any(
            str(folder) in self._folders for folder in Path(file).parents
        )


_process = _Process()


def _origin(spec: ModuleSpec | None) -> str | None:
    """A module's file, or the first folder of a package with no __init__.py."""
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return _resolved(place) if place else None


def _loaded_origin(name: str) -> str | None:
    return _origin(getattr(sys.modules[name], "__spec__", None))


@cache
def _resolved(place: str) -> str:
    return place if place.startswith(_INSTALLED) else str(Path(place).resolve())


def _file(module: ModuleType) -> str:
    return getattr(module, "__dict__", {}).get("__file__") or ""


def _stamp(module: ModuleType) -> tuple[int, int] | None:
    path = Path(_file(module))
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None


def _top(name: str) -> str:
    return name.partition(".")[0]
