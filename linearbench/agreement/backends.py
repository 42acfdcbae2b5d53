"""Tell a wrong layer from an honest one on an inexact convolution library."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linearbench.agreement.judging import Mismatch
from linearbench.kernels.torch_private import TorchDispatchMode
from linearbench.measure.memory import CONV_BACKENDS, usage
from linearbench.measure.steps import Step


class _WideConvolutions(TorchDispatchMode):
    """Runs each convolution in float64 and rounds its result once; all else is left as it is."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_one = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.startswith(("conv1d", "conv2d", "conv3d", "conv_transpose")):
            with self:  # in inference mode these arrive before they are lowered to `convolution`
                return func.decompose(*args, **(kwargs or {}))
        if func not in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
            return func(*args, **(kwargs or {}))
        self.saw_one = True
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
    failures = []

    def fail_again(_: None) -> None:
        try:
            attempt()
        except Mismatch as mismatch:
            failures.append(mismatch)

    backends = usage(Step(fail_again, device=device, needs_grad=True)).backend if mode.saw_one else ""
    if not failures:  # no convolution, or a layer that is wrong only now and then
        return None
    return " or ".join(name for name in CONV_BACKENDS.values() if name in backends) or "torch's convolution"
