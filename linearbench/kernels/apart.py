"""Run a trace clear of the caller's autocast, torch.func and fake tensors, but with its variables."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from linearbench.kernels import torch_private

T = TypeVar("T")


def is_plain(tensor: Tensor) -> bool:
    """Whether neither torch.func nor forward-mode autograd is following this tensor."""
    unwrapped = torch.func.debug_unwrap(tensor, recurse=False)
    return unwrapped is tensor and torch.autograd.forward_ad.unpack_dual(tensor).tangent is None


def apart(function: Callable[..., T], *args: Any) -> T:
    """On this thread, whose locals an op may read, unless it is in a mode that cannot be left."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        return on_a_new_thread(function, *args)
    with (
        torch_private.outside_torch_func(),
        torch_private.outside_dispatch_modes() if torch_private.is_watched() else nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False) if torch.is_anomaly_enabled() else nullcontext(),
        torch.autocast("cpu", enabled=False),
        # In place of the hooks of activation checkpointing.
        saved_tensors_hooks(_same, _same) if torch_private.may_hook_saved() else nullcontext(),
    ):
        return function(*args)


def on_a_new_thread(function: Callable[..., T], *args: Any) -> T:
    outcome = Future[T]()

    def work() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor, which takes no work once the main thread has ended.
    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="linearbench-trace").start()
    return outcome.result()


def _same(tensor: Tensor) -> Tensor:
    return tensor.detach()
