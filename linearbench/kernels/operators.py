"""The `torch.library` operator that runs a program, for tracers, dispatch modes and the profiler to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from linearbench.kernels import dispatch, torch_private
from linearbench.kernels.program import Program, from_text

LIBRARY = torch.library.Library("linearbench", "DEF")
LIBRARY.define("run(Tensor[] inputs, str program, float[] numbers) -> Tensor[]")
# The vmap behind `is_grads_batched` loops over any operator that has no lists of tensors.
_INPUTS = ", ".join(f"Tensor? input{n}=None" for n in range(16))
LIBRARY.define(f"run_one(str program, float[] numbers, int output, {_INPUTS}) -> Tensor")
_PLAIN = (Tensor, torch.nn.Parameter)


def run(program: Program, inputs: Sequence[Tensor], numbers: Sequence[float] = ()) -> list[Tensor]:
    """Without autograd. The dispatcher would double a small call's time, so it is used only if needed."""
    if can_skip_dispatcher(inputs):
        return dispatch.run(program, inputs, numbers)
    text, floats = program.text, list(map(float, numbers))
    if any(map(torch_private.is_batched_gradient, inputs)):
        return [torch.ops.linearbench.run_one(text, floats, n, *inputs) for n in range(len(program.outputs))]
    return torch.ops.linearbench.run.default(list(inputs), text, floats)


def can_skip_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing is watching, and each tensor's values are simply those at its address."""
    try:
        for tensor in tensors:
            if type(tensor) not in _PLAIN or not tensor.data_ptr() or tensor.is_neg():
                return False
    except RuntimeError:  # it has no storage
        return False
    return not torch_private.is_watched()


def _run_one(program: str, numbers: Sequence[float], output: int, *inputs: Tensor | None) -> Tensor:
    return _run([tensor for tensor in inputs if tensor is not None], program, numbers)[output]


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


LIBRARY.impl("run_one", _run_one, "CompositeExplicitAutograd")
LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("linearbench::run", _fake, lib=LIBRARY)
torch.library.register_autograd("linearbench::run", _no_backward, lib=LIBRARY)
