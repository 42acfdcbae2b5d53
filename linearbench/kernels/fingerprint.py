"""Tell when an op is certain to do what it did last time, so that its trace can be reused."""

import builtins
import dis
import math
from collections.abc import Hashable
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch

_STATELESS = (torch, torch.nn.functional, math, abs, float, int, min, max, None)
_SIDE_DOORS = ("IMPORT_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "MAKE_FUNCTION")


def fingerprint(op: Any) -> Hashable | None:
    """The op's code and every value that it can read; None if one of them could change unseen."""
    if type(op) is BuiltinFunctionType and getattr(torch, op.__name__, None) is op:
        return op
    if type(op) is not FunctionType or (names := _global_names(op.__code__)) is None:
        return None
    values = [op.__globals__.get(name, getattr(builtins, name, None)) for name in names]
    try:
        values += [cell.cell_contents for cell in op.__closure__ or ()]
    except ValueError:  # a variable that has no value yet
        return None
    values += [*(op.__defaults__ or ()), *(op.__kwdefaults__ or {}).values()]
    if all(type(v) in (bool, int, float, str) or any(v is known for known in _STATELESS) for v in values):
        # By repr, since 0.0 == -0.0 and 1 == True.
        return op.__code__, *(repr(v) if isinstance(v, int | float) else v for v in values)
    return None


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    instructions = list(dis.get_instructions(code))
    if any(instruction.opname in _SIDE_DOORS for instruction in instructions):
        return None
    return tuple(instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL")
