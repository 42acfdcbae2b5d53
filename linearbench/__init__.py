"""Do the forms of PyTorch's fully connected layer agree, and what does each cost?

`check`, `run`, `compare` and `tune` do what the commands of those names do, and `load` opens a stored run.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from linearbench import layers
    from linearbench.api.checking import assert_agrees, check
    from linearbench.api.comparing import compare
    from linearbench.api.measuring import run
    from linearbench.api.results import load
    from linearbench.api.tuning import tune

    __version__: str

__all__ = ["assert_agrees", "check", "compare", "layers", "load", "run", "tune"]

_HOMES = {
    "assert_agrees": "checking",
    "check": "checking",
    "compare": "comparing",
    "load": "results",
    "run": "measuring",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import linearbench` and work on stored runs never load torch."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("linearbench")
    if name == "layers":
        return importlib.import_module("linearbench.layers")
    if name not in _HOMES:
        raise AttributeError(f"module 'linearbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"linearbench.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
