"""Do the forms of PyTorch's fully connected layer agree, and what does each cost?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from linearbench.agreement.check import assert_agrees
    from linearbench.tuning.search import tune

__all__ = ["assert_agrees", "tune"]

_HOMES = {"assert_agrees": "linearbench.agreement.check", "tune": "linearbench.tuning.search"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `report`, `compare` and `--help` never load torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'linearbench' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
