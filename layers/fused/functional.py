"""The public functions."""

from functools import partial

import torch
from torch import Tensor

from linearbench.kernels.apart import is_plain
from linearbench.kernels.derivatives import Reduce
from linearbench.kernels.operators import why_tiled
from linearbench.kernels.program import Y
from linearbench.kernels.tracing import NAMED_OPS, Op, trace
from linearbench.layers.base import HALF_TYPES, check_operands, on_rows


def broadcast_reduce(
    x: Tensor, weight: Tensor, op: str | Op, reduce: str = "sum", *, bias: Tensor | None = None
) -> Tensor:
    """y[..., j] = reduce over k of op(x[..., k], weight[j, k]), plus bias[j].

    `op` is an elementwise torch function of two tensors, or "product", "l1", "sqdist" or "add".
    `reduce` is "sum", "max" or "min"; for the last two the gradient goes to the first winner.
    """
    check_op(op, reduce)
    if x.dtype != weight.dtype and x.dtype in HALF_TYPES and torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)  # an earlier layer's output; the plain expression promotes it too
    check_operands(x, weight, bias)
    if not x.is_floating_point():
        raise RuntimeError(f"expected floating-point operands, got {x.dtype}")
    if reduce != "sum" and weight.shape[1] == 0:
        raise RuntimeError(f"cannot take the {reduce} over 0 input features")
    return on_rows(partial(fused, op=op, reduce=reduce), x, weight, bias, widen=x.dtype in HALF_TYPES)


def execution_path(x: Tensor, weight: Tensor, op: str | Op) -> dict[str, str]:
    """How `broadcast_reduce` runs a sum's "forward", "grad_input" and "grad_weight".

    Each is "cpu kernel", "cuda kernel" or "tiles: " and the reason.
    """
    check_op(op, "sum")
    like = x.new_empty(0, dtype=torch.float32 if x.dtype in HALF_TYPES else x.dtype)
    with torch.enable_grad():
        term = trace(op, weight.shape[1], like.dtype)
    terms = {"forward": term, "grad_input": term.partial(0, Y), "grad_weight": term.partial(1, Y)}
    reasons = {name: why_tiled(term.program, like) for name, term in terms.items()}
    return {name: f"tiles: {why}" if why else f"{x.device.type} kernel" for name, why in reasons.items()}


def check_op(op: str | Op, reduce: str) -> None:
    if not (op in NAMED_OPS if isinstance(op, str) else callable(op)):
        raise ValueError(f"op must be a function of two tensors or one of {', '.join(NAMED_OPS)}, got {op!r}")
    if reduce not in ("sum", "max", "min"):
        raise ValueError(f"reduce must be sum, max or min, got {reduce!r}")


def fused(x: Tensor, weight: Tensor, bias: Tensor | None, op: str | Op, reduce: str) -> Tensor:
    """(batch, in), (out, in), (out,) -> (batch, out), on operands that have been checked."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        if torch.onnx.is_in_onnx_export():  # no runtime has our operators
            return _plain(x, weight, bias, op, reduce)
        if isinstance(op, str):
            return torch.ops.linearbench.reduce(x, weight, bias, op, [], reduce, reduce != "sum")[0]
        if torch.compiler.is_dynamo_compiling():
            # A graph break: a compiled graph would not notice when the op's values change.
            return torch.compiler.disable(_eager)(x, weight, bias, op, reduce)
    return _eager(x, weight, bias, op, reduce)


def _eager(x: Tensor, weight: Tensor, bias: Tensor | None, op: str | Op, reduce: str) -> Tensor:
    operands = (x, weight) if bias is None else (x, weight, bias)
    recorded = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    if recorded or not all(map(is_plain, operands)):
        with torch.enable_grad():
            term = trace(op, weight.shape[1], x.dtype)
        return Reduce.apply(x, weight, bias, term, reduce)[0]
    program = trace(op, weight.shape[1], x.dtype).program
    return torch.ops.linearbench.reduce.default(x, weight, bias, *program, reduce, False)[0]


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, op: str | Op, reduce: str) -> Tensor:
    if (op, reduce) == ("product", "sum"):
        return torch.nn.functional.linear(x, weight, bias)
    values = (NAMED_OPS[op] if isinstance(op, str) else op)(x.unsqueeze(-2), weight).to(x.dtype)
    y = values.sum(-1) if reduce == "sum" else values.amax(-1) if reduce == "max" else values.amin(-1)
    return y if bias is None else y + bias
