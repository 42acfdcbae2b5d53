"""torch keeps one operator of each name in a process, and lets a second definition replace the first."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from linearbench.errors import UsageError
from linearbench.subjects.homes import Home


def require_own_operators(homes: Iterable[Home | None]) -> None:
    """Raises if two layers' files define one custom operator, since both would then run the later one."""
    own = [home for home in homes if home]
    holders: dict[Any, set[str]] = defaultdict(set)
    for module in [module for home in dict.fromkeys(own) for module in home.modules()] * (len(own) > 1):
        for value in list(vars(module).values()):
            if type(value) is torch.library.CustomOpDef:
                holders[value].add(str(module.__file__))
    for one, other in itertools.combinations(holders, 2):
        # One file may be run twice: as the layer's own, and as a part of its package.
        if repr(one) == repr(other) and holders[one].isdisjoint(holders[other]):
            raise UsageError(
                f"two layers define the custom operator {repr(one).partition('(')[2].rstrip(')>')}, and a "
                "process holds only one: rename one, or measure each with `run` and compare the folders"
            )
