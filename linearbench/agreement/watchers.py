"""Dispatch modes that watch or change the operators that a layer runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linearbench.kernels.torch_private import TorchDispatchMode, changes_arguments
from linearbench.subjects.state import is_real


def operator_name(func: Any) -> str:
    """The same for each overload, and for the form that works in place."""
    return func.overloadpacket.__name__.removesuffix("_")


def each_real(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply it to each floating-point tensor in an operator's arguments or results."""
    if isinstance(value, list | tuple):
        parts = [each_real(change, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return change(value) if isinstance(value, Tensor) and is_real(value) else value


class Census(TorchDispatchMode):
    """Which operators ran, and how many elements they wrote. A solver writes each again for every row."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.dtypes: set[torch.dtype] = set()
        self.elements = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.names.add(operator_name(func))
        if isinstance(result, Tensor) and not func.is_view:
            self.dtypes.add(result.dtype)
            is_solver = operator_name(func).lstrip("_").startswith("linalg") and "norm" not in operator_name(
                func
            )
            self.elements += result.numel() * (max(result.shape, default=1) if is_solver else 1)
        return result


class Poison(TorchDispatchMode):
    """Fills the memory of `torch.empty` and its kin with NaN."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if operator_name(func).removeprefix("new_").startswith("empty"):
            each_real(lambda tensor: tensor.fill_(torch.nan), result)
        return result


class MeanDraws(TorchDispatchMode):
    """Gives each of torch's usual random draws its mean, under which dropout changes nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = operator_name(func), func(*args, **(kwargs or {}))
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(result[1])
        means = {
            "randn": lambda: 0,
            "randn_like": lambda: 0,
            "normal": lambda: (args[1:] or [0])[0] if changes_arguments(func) else args[0],
            "bernoulli": lambda: args[1] if args[1:] else 0.5 if changes_arguments(func) else args[0],
        }
        return result.copy_(torch.as_tensor(means[name](), dtype=result.dtype)) if name in means else result


class Float64(TorchDispatchMode):
    """Computes everything in float64, whatever casts the layer asks for, as autograd assumes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or changes_arguments(func):
            return func(*args, **kwargs)
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs = kwargs | {"dtype": torch.float64}
        return each_real(Tensor.double, func(*each_real(Tensor.double, args), **kwargs))
