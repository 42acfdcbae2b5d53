"""The `torch.library` operators: each runs a program on a kernel if it can, or else in tiles."""

import importlib
import importlib.util
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from linearbench.kernels import tiles
from linearbench.kernels.lowering import lower
from linearbench.kernels.program import WEIGHT, Program, X, Y
from linearbench.kernels.tracing import NAMED_OPS, trace

# `op` is a program's text, or the name of a built-in op.
_library = torch.library.Library("linearbench", "DEF")
_library.define(
    "reduce(Tensor x, Tensor weight, Tensor? bias, str op, float[] constants, str reduce, bool track)"
    " -> (Tensor, Tensor)"
)
_library.define(
    "gradient(Tensor x, Tensor weight, Tensor grad, str op, float[] constants, str axes) -> Tensor"
)


def why_tiled(program: Program, x: Tensor) -> str | None:
    """Why no kernel can run this program on this input; None if one can."""
    if x.dtype not in (torch.float32, torch.float64):
        return f"the kernels do not take {x.dtype}"
    if _backend("cpu" if x.is_cpu else x.device.type) is None:
        return f"there are no kernels for {x.device.type} here"
    steps = lower(program.text, x.dtype)
    return steps if isinstance(steps, str) else None


def _reduce(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    op: str,
    constants: Sequence[float],
    reduce: str,
    track: bool,
) -> tuple[Tensor, Tensor]:
    """The output and, if `track`, the winning k of each of its elements."""
    _check(x, weight, bias, weight.shape[:1])
    program = trace(op, 0, x.dtype).program if op in NAMED_OPS else Program(op, tuple(constants))
    if x.numel() and weight.numel() and not why_tiled(program, x):
        y, winners = _empty_results(x, weight, bias, op, constants, reduce, track)
        _run(program, (x, weight), bias, Y, reduce, y, winners if track else None)
        return y, winners
    winners = x.new_empty(0, dtype=torch.int32)
    if reduce == "sum":
        y = tiles.summed(program, (x, weight), (X, WEIGHT), Y)
    else:
        y, found = tiles.extreme(program, x, weight, reduce)
        winners = found if track else winners
    return (y if bias is None else y.add_(bias)), winners


def _gradient(
    x: Tensor, weight: Tensor, grad: Tensor, op: str, constants: Sequence[float], axes: str
) -> Tensor:
    _check(x, weight, grad, (x.shape[0], weight.shape[0]))
    program = Program(op, tuple(constants))
    if not (x.numel() and weight.numel()) or why_tiled(program, x):
        return tiles.summed(program, (x, weight, grad), (X, WEIGHT, Y), axes)
    out = _empty_gradient(x, weight, grad, op, constants, axes)
    _run(program, (x, weight, grad), None, axes, "sum", out, None)
    return out


def _check(x: Tensor, weight: Tensor, third: Tensor | None, shape: tuple[int, ...]) -> None:
    """A traced graph calls the operators with no layer in front, and the kernels trust their sizes."""
    if x.dim() != 2 or (third is not None and third.shape != shape):
        found = ", ".join(str(tuple(t.shape)) for t in (x, weight, third) if t is not None)
        raise RuntimeError(f"expected 2-D input and a bias or gradient of shape {tuple(shape)}, got {found}")
    if x.shape[1] != weight.shape[1] or any(t is not None and t.dtype != x.dtype for t in (weight, third)):
        raise RuntimeError("expected operands of one width and dtype")


def _run(program: Program, operands: Sequence[Tensor], bias: Tensor | None, *task: Any) -> None:
    x = operands[0]
    dense = [operand.contiguous() for operand in operands]
    dense_bias = None if bias is None else bias.contiguous()
    backend = _backend("cpu" if x.is_cpu else x.device.type)
    backend.run(lower(program.text, x.dtype), program.constants, dense, dense_bias, *task)


@cache
def _backend(device: str) -> Any:
    """Imported on first use: LLVM and Triton are slow to load."""
    if device == "cpu" or (device == "cuda" and importlib.util.find_spec("triton")):
        return importlib.import_module("linearbench.kernels." + ("cpu.launch" if device == "cpu" else device))
    return None


def _empty_results(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    op: str,
    constants: Sequence[float],
    reduce: str,
    track: bool,
) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], weight.shape[0]
    return x.new_empty(shape), x.new_empty(shape if track else (0,), dtype=torch.int32)


def _empty_gradient(
    x: Tensor, weight: Tensor, grad: Tensor, op: str, constants: Sequence[float], axes: str
) -> Tensor:
    return x.new_empty((x if axes == X else weight).shape)


for _name, _real, _fake in (("reduce", _reduce, _empty_results), ("gradient", _gradient, _empty_gradient)):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"linearbench::{_name}", _fake, lib=_library)
