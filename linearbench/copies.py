"""Look at a user's model without changing it: run a copy, and keep the random state."""

import copy
import copyreg
import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

_ATOMS = (type, CodeType, BuiltinFunctionType, str, bytes, int, float, type(None))
_CONTAINERS = (dict, list, tuple, set, MethodType, nn.Module)


def private_copy(value: T) -> T:
    """A deep copy that can be run, trained and changed with no effect on the original.

    It goes further than `copy.deepcopy`. A tensor in an autograd graph is copied out of it, a lambda
    or hook that refers to a part of `value` refers to that part's copy, and what cannot be copied,
    such as a lock or an open file, is shared.
    """
    parts = list(_parts(value))
    functions = [part for part in parts if isinstance(part, FunctionType)]
    memo: dict[int, Any] = {id(part): part for part in parts if not _can_be_copied(part)}
    memo |= {id(function): _blank(function) for function in functions}
    with torch.inference_mode(False), _TensorCopies():
        result = copy.deepcopy(value, memo)
        for part in parts:
            if type(part) is nn.Parameter and id(part) in memo:  # deepcopy drops its attributes
                vars(memo[id(part)]).update(copy.deepcopy(vars(part), memo))
        for function in functions:
            _rebind(function, memo)
    for part in parts:
        if isinstance(part, torch.jit.ScriptModule) and id(part) in memo:
            detach_parameters(memo[id(part)])
    return result


def detach_parameters(copied: nn.Module) -> None:
    """A deep copy of a scripted module holds clones, whose gradients would flow into the original."""
    for parameter in copied.parameters():
        if not parameter.is_leaf:
            parameter.detach_().requires_grad_()


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Put back the generators of torch, NumPy and Python, however the block ends."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def reseed(seed: int, module: nn.Module | None = None) -> None:
    """Seed the generators that `random_state_kept` puts back, and any that a module of ours keeps."""
    for own in (
        (value for part in module.modules() for value in vars(part).values()) if module is not None else ()
    ):
        if type(own) is torch.Generator:
            own.manual_seed(seed)
        elif isinstance(own, np.random.Generator):
            own.bit_generator.state = type(own.bit_generator)(seed).state
        elif isinstance(own, np.random.RandomState | random.Random):
            own.seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class _TensorCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor, memo = args
        if _is_small_slice(tensor):  # deepcopy would take the whole data set that it was cut from
            return with_same_strides(tensor.detach()).requires_grad_(tensor.requires_grad)
        if tensor.is_leaf:
            return func(tensor, memo)
        return copy.deepcopy(tensor.detach(), memo).requires_grad_()


def with_same_strides(tensor: Tensor) -> Tensor:
    """A copy with the same layout. `clone` would close the gaps and spell out an expanded axis."""
    run = tensor.as_strided((_extent(tensor),), (1,))
    return run.clone().as_strided(tensor.shape, tensor.stride())


def _extent(tensor: Tensor) -> int:
    """How many elements of storage lie between a tensor's first and last."""
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(steps) if tensor.numel() else 0


def _is_small_slice(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return tensor.untyped_storage().nbytes() > max(1 << 24, 1000 * _extent(tensor))


def _parts(value: Any) -> Iterator[Any]:
    """Each object that copying `value` may meet, once."""
    seen, pending = set(), [value]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, _ATOMS):
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, FunctionType):
            pending += [part for part in _captured(item) if _is_function(part)]
        elif isinstance(item, Tensor):
            pending += vars(item).values()
        elif _can_be_copied(item):
            pending += gc.get_referents(item)


def _can_be_copied(item: Any) -> bool:
    if isinstance(item, _CONTAINERS) or hasattr(type(item), "__deepcopy__"):
        return True
    try:
        return type(item) in copyreg.dispatch_table or bool(item.__reduce_ex__(4))
    except Exception:
        return False


def _is_function(item: Any) -> bool:
    return isinstance(item, FunctionType | MethodType | partial)


def _captured(function: FunctionType) -> list[Any]:
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not set yet
            found.append(cell.cell_contents)
    return found


def _blank(function: FunctionType) -> FunctionType:
    """The same code, with variables of its own that `_rebind` fills in once all else is copied."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    sees_a_model = any(isinstance(item, nn.Module) for item in named)  # as a hook in a notebook may
    scope = dict(function.__globals__) if sees_a_model else function.__globals__
    blank = FunctionType(function.__code__, scope, function.__name__, None, cells)
    vars(blank).update(vars(function))
    return blank


def _rebind(function: FunctionType, memo: dict[int, Any]) -> None:
    def counterpart(item: Any) -> Any:
        return copy.deepcopy(item, memo) if _is_function(item) else memo.get(id(item), item)

    blank = memo[id(function)]
    for own, cell in zip(blank.__closure__ or (), function.__closure__ or (), strict=True):
        with suppress(ValueError):
            own.cell_contents = counterpart(cell.cell_contents)
    blank.__defaults__ = tuple(map(counterpart, function.__defaults__ or ()))
    blank.__kwdefaults__ = {name: counterpart(item) for name, item in (function.__kwdefaults__ or {}).items()}
    if blank.__globals__ is not function.__globals__:
        blank.__globals__.update(
            {name: memo.get(id(item), item) for name, item in function.__globals__.items()}
        )


def with_own_code(function: Any, name: str = "") -> Any:
    """torch.compile keeps and counts graphs by a function's code, and recalls changing sizes by its name."""
    code = function.__code__
    return FunctionType(code.replace(co_name=name or code.co_name), function.__globals__)
