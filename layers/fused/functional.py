"""The public functions."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from linearbench.kernels import derivatives, dispatch, named, torch_private
from linearbench.kernels.expression import HALF_TYPES, computed_in
from linearbench.kernels.formula import Op
from linearbench.kernels.ops import NAMED_OPS, term_of
from linearbench.kernels.problem import Reduction
from linearbench.layers.base import check_operands
from linearbench.layers.fused.batches import Folding

_REDUCTIONS = {reduction.value: reduction for reduction in Reduction}


@overload
def broadcast_reduce(
    x: Tensor,
    weight: Tensor,
    op: str | Op,
    reduce: str = ...,
    *,
    bias: Tensor | None = ...,
    return_indices: Literal[False] = ...,
) -> Tensor: ...
@overload
def broadcast_reduce(
    x: Tensor,
    weight: Tensor,
    op: str | Op,
    reduce: str = ...,
    *,
    bias: Tensor | None = ...,
    return_indices: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def broadcast_reduce(
    x: Tensor,
    weight: Tensor,
    op: str | Op,
    reduce: str = "sum",
    *,
    bias: Tensor | None = None,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """y[..., j] = reduce over k of op(x[..., k], weight[j, k]), plus bias[j].

    Args:
        x: (..., in).
        weight: (out, in), or (..., out, in), whose leading dimensions broadcast as in `x @ weight.mT`.
        op: an elementwise torch function of two tensors, or "product", "l1", "sqdist" or "add".
        reduce: "sum", "max", "min" or "logsumexp". The gradient of a max or min goes to its first winner.
        bias: (out,).
        return_indices: for a max or min, also return each winner's k.

    Example:
        >>> distances, nearest_feature = broadcast_reduce(x, weight, "l1", "min", return_indices=True)
    """
    check_op(op, reduce)
    if return_indices and reduce not in ("max", "min"):
        raise ValueError(f"return_indices needs reduce to be max or min, got {reduce!r}")
    if x.dtype != weight.dtype and x.dtype in HALF_TYPES and torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)  # an earlier layer's output; the plain expression promotes it too
    check_operands(x, weight, bias, batched=True)
    if not x.is_floating_point():
        raise RuntimeError(f"expected floating-point operands, got {x.dtype}")
    if bias is not None and bias.shape != weight.shape[-2:-1]:
        raise RuntimeError(f"expected a bias of shape ({weight.shape[-2]},), got {tuple(bias.shape)}")
    if reduce in ("max", "min") and weight.shape[-1] == 0:
        raise RuntimeError(f"cannot take the {reduce} over 0 input features")
    if x.dim() == weight.dim() == 2:
        y, *winners = fused(x, weight, bias, op, reduce, return_indices)
    else:
        folding = Folding(x.shape, weight.shape)
        y, *winners = map(
            folding.unfolded, fused(*folding.folded(x, weight, bias), op, reduce, return_indices)
        )
    return (y, winners[0].long()) if return_indices else y


def execution_path(x: Tensor, weight: Tensor, op: str | Op) -> dict[str, str]:
    """How `broadcast_reduce` runs a sum's "forward", "grad_input" and "grad_weight".

    Each is "cpu kernel", "cuda kernel" or "tiles: " and the reason.
    """
    check_op(op, "sum")
    with torch.enable_grad():
        term = term_of(op, weight.shape[-1], computed_in(x.dtype))
    programs = {
        "forward": term.program(Reduction.SUM, False, False),
        "grad_input": term.total(Reduction.SUM).pullback((True, False)).program,
        "grad_weight": term.total(Reduction.SUM).pullback((False, True)).program,
    }
    return {
        name: dispatch.path(program, x.device, [x.dtype] * len(program.inputs))
        for name, program in programs.items()
    }


def check_op(op: str | Op, reduce: str) -> None:
    if not (op in NAMED_OPS if isinstance(op, str) else callable(op)):
        raise ValueError(f"op must be a function of two tensors or one of {', '.join(NAMED_OPS)}, got {op!r}")
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be sum, max, min or logsumexp, got {reduce!r}")


def fused(
    x: Tensor, weight: Tensor, bias: Tensor | None, op: str | Op, reduce: str, with_winners: bool = False
) -> Sequence[Tensor]:
    """([batch,] rows, in), ([batch,] out, in), (out,) -> y and perhaps winners, on checked operands."""
    if x.numel() == 0 or weight.numel() == 0:
        return _plain(x, weight, bias, op, reduce)
    if reduce != "logsumexp":
        return _reduced(x, weight, bias, op, reduce, with_winners)
    y = _reduced(x, weight, None, op, reduce, False)[0]
    return [(y if bias is None else y + bias).to(x.dtype)]


def _reduced(
    x: Tensor, weight: Tensor, bias: Tensor | None, op: str | Op, reduce: str, with_winners: bool
) -> Sequence[Tensor]:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        if torch.onnx.is_in_onnx_export():  # no runtime has our operators
            return _plain(x, weight, bias, op, reduce)
        if isinstance(op, str) and not torch_private.is_transformed():
            return named.reduce(x, weight, bias, op, reduce)
    # Under torch.compile, a graph break: a graph would not notice when the op's values change.
    return _eager(x, weight, bias, op, reduce, with_winners)


@torch_private.never_compiled
def _eager(
    x: Tensor, weight: Tensor, bias: Tensor | None, op: str | Op, reduce: str, with_winners: bool
) -> Sequence[Tensor]:
    term = term_of(op, int(x.shape[-1]), computed_in(x.dtype))  # jit.trace gives sizes as tensors
    return derivatives.reduce(x, weight, bias, term, _REDUCTIONS[reduce], with_winners)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, op: str | Op, reduce: str) -> Sequence[Tensor]:
    if (op, reduce, weight.dim()) == ("product", "sum", 2):
        return [torch.nn.functional.linear(x, weight, bias)]
    function = NAMED_OPS[op] if isinstance(op, str) else op
    values = function(x.unsqueeze(-2), weight if weight.dim() == 2 else weight.unsqueeze(-3)).to(x.dtype)
    found = getattr(values.expand(*x.shape[:-1], *weight.shape[-2:]), reduce)(-1)
    y, *winners = found if reduce in ("max", "min") else [found]
    return [y if bias is None else y + bias, *winners]
