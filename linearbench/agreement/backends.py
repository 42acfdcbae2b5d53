"""Tell a wrong layer from an honest one on an inexact convolution library."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # the documented home of dispatch modes

from linearbench.agreement.judging import Mismatch
from linearbench.measure.memory import usage
from linearbench.measure.steps import Step


class _WideConvolutions(TorchDispatchMode):
    """Runs each convolution in float64 and rounds its result once; all else is left as it is."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
            return func(*args, **(kwargs or {}))
        self.calls.append(lambda: func(*args))
        wide = func(*(arg.double() if isinstance(arg, Tensor) else arg for arg in args))
        if isinstance(wide, Tensor):
            return wide.to(args[0].dtype)
        return tuple(None if result is None else result.to(args[0].dtype) for result in wide)


def inexact_backend(attempt: Callable[[], object], device: str) -> str | None:
    """The library to blame, if an attempt that failed passes once its convolutions are exact."""
    try:
        with _WideConvolutions() as mode:
            attempt()
    except (Mismatch, RuntimeError):
        return None
    if not mode.calls:
        return None
    return usage(Step(lambda _: [convolve() for convolve in mode.calls], device=device)).backend
