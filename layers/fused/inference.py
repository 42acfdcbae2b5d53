"""The shortest way from `FusedLinear` to its kernel. Python's checks take longer than a small product."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from linearbench.kernels import dispatch, operators, torch_private
from linearbench.kernels.expression import FLOATS, computed_in
from linearbench.kernels.ops import term_of
from linearbench.kernels.problem import Launch, Reduction


@torch_private.never_compiled
def inferred(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """x Wᵀ + b, for plain CPU tensors that nothing differentiates. Otherwise None."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    if not operators.can_skip_dispatcher(operands) or torch_private.is_transformed():
        return None
    is_recording = torch.is_grad_enabled()
    for operand in operands:
        if not (operand.is_cpu and operand.is_contiguous()) or (is_recording and operand.requires_grad):
            return None
    if torch.is_autocast_enabled("cpu"):
        return None
    of_bias = () if bias is None else (bias.shape, bias.dtype)
    if found := _product(torch.get_num_threads(), x.shape, x.dtype, weight.shape, weight.dtype, *of_bias):
        launch, shape = found
        y = x.new_empty(*shape)
        launch(operands, (y,), ())
        return y
    return None


@lru_cache(maxsize=1024)
def _product(
    threads: int,
    x_shape: torch.Size,
    dtype: torch.dtype,
    weight_shape: torch.Size,
    weight_dtype: torch.dtype,
    bias_shape: torch.Size | None = None,
    bias_dtype: torch.dtype | None = None,
) -> tuple[Launch, tuple[int, ...]] | None:
    """The kernel and its output's shape; None for operands that need a closer look."""
    fits = (
        len(weight_shape) == 2 and x_shape[-1:] == weight_shape[1:] and bias_shape in (None, weight_shape[:1])
    )
    if not fits or {weight_dtype, bias_dtype or dtype} != {dtype} or computed_in(dtype) not in FLOATS:
        return None
    (outputs, width), rows = weight_shape, math.prod(x_shape[:-1])
    layouts: list[dispatch.Layout] = [
        ((rows, width), (width, 1), dtype),
        ((outputs, width), (width, 1), dtype),
    ]
    layouts += [] if bias_shape is None else [((outputs,), (1,), dtype)]
    program = term_of("product", width, computed_in(dtype)).program(
        Reduction.SUM, bias_shape is not None, False
    )
    (stage,) = dispatch.planned(program, tuple(layouts), 0, torch.device("cpu"), threads)
    return (
        (stage.launch, (*x_shape[:-1], outputs))
        if dispatch.path(program, torch.device("cpu"), [dtype] * len(layouts)) == "cpu kernel"
        else None
    )
