"""Run a trace clear of the caller's autocast, torch.func and fake tensors, but with its variables."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

T = TypeVar("T")


def is_plain(tensor: Tensor) -> bool:
    """Whether neither torch.func nor forward-mode autograd is following this tensor."""
    unwrapped = torch.func.debug_unwrap(tensor, recurse=False)
    return unwrapped is tensor and torch.autograd.forward_ad.unpack_dual(tensor).tangent is None


def apart(function: Callable[..., T], *args: Any) -> T:
    """On this thread, whose locals an op may read, unless it is in a mode that cannot be left."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        if _records_plainly():
            with saved_tensors_hooks(_same, _same):  # in place of those of activation checkpointing
                return function(*args)
    return on_a_new_thread(function, *args)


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


def _records_plainly() -> bool:
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    try:
        probe = torch.ones(1).requires_grad_().neg()
    except RuntimeError:  # under torch.func
        return False
    return type(probe) is Tensor and probe.is_cpu and probe.requires_grad and is_plain(probe)


def _same(tensor: Tensor) -> Tensor:
    return tensor.detach()
