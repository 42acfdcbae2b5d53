"""Notice when code that a layer imported changes between the parts of one run."""

import hashlib
import sys
from pathlib import Path

from linearbench.errors import UsageError

# Their versions are part of the environment, and torch imports them by the thousand.
VERSIONED = {"linearbench", "llvmlite", "mpmath", "numpy", "sympy", "torch", "triton"}


class Sources:
    """Digests of the modules that are imported from now on.

    Each is stored as "NAME:CONTENT", both hashed, since a module's name may be that of a private folder.
    """

    def __init__(self) -> None:
        self._seen = {id(module): module for module in sys.modules.values()}
        self._files: dict[str, str] = {}  # by digest

    def look(self) -> None:
        """Call this soon after users' code has run, before an edit can come between."""
        for name, module in list(sys.modules.items()):
            if id(module) in self._seen:
                continue
            self._seen[id(module)], package = module, name.partition(".")[0]
            file = getattr(module, "__dict__", {}).get("__file__")
            if file and package not in VERSIONED and not _is_standard(package, file) and Path(file).is_file():
                self._files[f"{digest(name.encode())}:{digest(Path(file).read_bytes())}"] = Path(file).name

    def additions(self, recorded: set[str]) -> list[str]:
        """The digests that a record lacks. Raises if it has other ones for the same module."""
        self.look()
        added = sorted(self._files.keys() - recorded)
        earlier = {entry.partition(":")[0] for entry in recorded - self._files.keys()}
        for entry in added:
            if entry.partition(":")[0] in earlier:
                raise SourceChanged(f"cannot resume, since {self._files[entry]} has changed")
        return added


class SourceChanged(UsageError):
    """It is no fault of the layer that was running, so it ends the run."""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _is_standard(package: str, file: str) -> bool:
    return package in sys.stdlib_module_names and file.startswith(sys.base_prefix)
