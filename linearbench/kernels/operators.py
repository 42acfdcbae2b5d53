"""The `torch.library` operator that runs a program, for tracers, dispatch modes and the profiler to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from linearbench.kernels import dispatch, torch_private
from linearbench.kernels.program import Program, from_text

LIBRARY = torch.library.Library("linearbench", "DEF")
LIBRARY.define("run(Tensor[] inputs, str program, float[] numbers, bool was_transformed) -> Tensor[]")
_PLAIN = (Tensor, torch.nn.Parameter)


def run(program: Program, inputs: Sequence[Tensor], numbers: Sequence[float] = ()) -> list[Tensor]:
    """Without autograd. The dispatcher would double a small call's time, so it is used only if needed."""
    if can_skip_dispatcher(inputs):
        return dispatch.run(program, inputs, numbers)
    floats = list(map(float, numbers))
    return torch.ops.linearbench.run.default(
        list(inputs), program.text, floats, torch_private.is_transformed()
    )


def can_skip_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing is watching, and each tensor's values are simply those at its address."""
    try:
        for tensor in tensors:
            if type(tensor) not in _PLAIN or not tensor.data_ptr() or tensor.is_neg():
                return False
    except RuntimeError:  # it has no storage
        return False
    return not torch_private.is_watched()


def require_no_tangents() -> None:
    """torch would take an operator's tangents to be zero."""
    if torch_private.is_in_forward_mode():
        raise RuntimeError(
            "forward-mode derivatives need broadcast_reduce itself, and not a traced graph of it"
        )


@torch_private.never_compiled
def _run(
    inputs: Sequence[Tensor], program: str, numbers: Sequence[float], was_transformed: bool
) -> list[Tensor]:
    if not was_transformed:  # then this call was stored in a graph, with no rule for tangents around it
        require_no_tangents()
    if len(devices := {str(tensor.device) for tensor in inputs}) > 1:
        raise RuntimeError(f"expected tensors on one device, got {' and '.join(sorted(devices))}")
    if any(tensor.numel() and not tensor.data_ptr() for tensor in inputs):
        raise RuntimeError("expected tensors with data, but the storage of one has been freed")
    return dispatch.run(from_text(program), inputs, numbers)


def _fake(inputs: Sequence[Tensor], program: str, *_: Any) -> list[Tensor]:
    return dispatch.empty_outputs(from_text(program), inputs)


def _no_backward(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("this broadcast_reduce was exported for inference only, without its derivatives")


LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("linearbench::run", _fake, lib=LIBRARY)
torch.library.register_autograd("linearbench::run", _no_backward, lib=LIBRARY)
