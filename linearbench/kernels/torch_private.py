"""Every private name of torch that we use. `tests/test_torch_private.py` fails when one moves."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode  # the documented home of dispatch modes

__all__ = [
    "TorchDispatchMode",
    "changes_arguments",
    "compiler_settings",
    "forward_hooks",
    "is_compiler_loaded",
]


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before and after this module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def compiler_settings(**settings: Any) -> AbstractContextManager[Any]:
    """Change settings of torch.compile's tracer for the length of a `with` block."""
    return importlib.import_module("torch._dynamo").config.patch(**settings)


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def changes_arguments(operator: Any) -> bool:
    """Whether an ATen operator works in place, or writes to an `out` argument."""
    return bool(operator._schema.is_mutable)
