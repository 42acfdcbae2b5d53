"""The `torch.library` operator that runs a program, for tracers, dispatch modes and the profiler to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from linearbench.kernels import dispatch, torch_private
from linearbench.kernels.program import Program, from_text

LIBRARY = torch.library.Library("linearbench", "DEF")
LIBRARY.define("run(Tensor[] inputs, str program, float[] numbers) -> Tensor[]")
_PLAIN = (Tensor, torch.nn.Parameter)


def run(program: Program, inputs: Sequence[Tensor], numbers: Sequence[float] = ()) -> list[Tensor]:
    """Without autograd. The dispatcher would double a small call's time, so it is used only if needed."""
    if not torch_private.is_watched() and all(map(is_in_memory, inputs)):
        return dispatch.run(program, inputs, numbers)
    return torch.ops.linearbench.run.default(list(inputs), program.text, list(map(float, numbers)))


def is_in_memory(tensor: Tensor) -> bool:
    """Whether its values are simply those at its address."""
    return (
        type(tensor) in _PLAIN
        and torch_private.has_storage(tensor)
        and tensor.data_ptr() != 0
        and not tensor.is_neg()
    )


def _run(inputs: Sequence[Tensor], program: str, numbers: Sequence[float]) -> list[Tensor]:
    if len(devices := {str(tensor.device) for tensor in inputs}) > 1:
        raise RuntimeError(f"expected tensors on one device, got {' and '.join(sorted(devices))}")
    if any(tensor.numel() and not tensor.data_ptr() for tensor in inputs):
        raise RuntimeError("expected tensors with data, but the storage of one has been freed")
    return dispatch.run(from_text(program), inputs, numbers)


def _fake(inputs: Sequence[Tensor], program: str, numbers: Sequence[float]) -> list[Tensor]:
    return dispatch.empty_outputs(from_text(program), inputs)


def _no_backward(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("this broadcast_reduce was exported for inference only, without its derivatives")


LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("linearbench::run", _fake, lib=LIBRARY)
torch.library.register_autograd("linearbench::run", _no_backward, lib=LIBRARY)
