"""Calls that reduce a cube on their way, written out in sums, maxima and elementwise calls.

Only those on a cube are written out. On a stored tensor, torch's own kernel is quicker.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from linearbench.kernels.expression import computed_in
from linearbench.kernels.fusion.calls import meta_like
from linearbench.kernels.fusion.sizes import size_node

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)  # a loss's reduction


def add_call(anchor: fx.Node, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with anchor.graph.inserting_before(anchor):
        call = anchor.graph.call_function(function, args, kwargs)
    examples, keywords = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
    tensors = (own.meta.get("val") for own in anchor.graph.nodes)
    with next(own for own in tensors if hasattr(own, "fake_mode")).fake_mode:
        call.meta = meta_like(anchor, function(*examples, **keywords))
    return call


def written_out(call: fx.Node) -> fx.Node | None:
    """The last of the calls that can stand for this one; None if it is no such composite."""
    writer = _WRITERS.get(call.target)
    return writer(_Writer(call), *call.args, **call.kwargs) if writer else None


class _Writer:
    def __init__(self, call: fx.Node):
        self._call, self.function, self.dtype = call, call.target, call.meta["val"].dtype

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return add_call(self._call, function, *args, **kwargs)

    def divided(self, x: fx.Node, size: Any) -> fx.Node:
        return self(aten.div.Tensor, x, size_node(self._call, size))

    def widened(self, x: fx.Node) -> fx.Node:
        return self._to(x, computed_in(self.dtype))

    def narrowed(self, x: fx.Node) -> fx.Node:
        return self._to(x, self.dtype)

    def _to(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if x.meta["val"].dtype == dtype else self(aten._to_copy.default, x, dtype=dtype)


def _logsumexp(emit: _Writer, x: fx.Node, dims: list[int], keepdim: bool = False) -> fx.Node:
    x = emit.widened(x)
    peak = emit(aten.amax.default, x, dims, True)
    peak = emit(aten.nan_to_num.default, peak, math.nan, 0.0, 0.0)
    total = emit(aten.sum.dim_IntList, emit(aten.exp.default, emit(aten.sub.Tensor, x, peak)), dims, True)
    y = emit(aten.add.Tensor, emit(aten.log.default, total), peak)
    return emit.narrowed(y if keepdim else emit(aten.squeeze.dims, y, dims))


def _norm(
    emit: _Writer,
    x: fx.Node,
    order: float | None = 2,
    dims: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> fx.Node | None:
    order, dims = 2 if order is None else order, dims or []
    if order == 0:
        return None
    size = emit.widened(x) if order == 2 else emit(aten.abs.default, emit.widened(x))
    if math.isinf(order):
        return emit.narrowed(emit(aten.amax.default if order > 0 else aten.amin.default, size, dims, keepdim))
    total = emit(aten.sum.dim_IntList, emit(aten.pow.Tensor_Scalar, size, order), dims, keepdim)
    return emit.narrowed(total if order == 1 else emit(aten.pow.Tensor_Scalar, total, 1 / order))


def _variance(
    emit: _Writer, x: fx.Node, dims: Any = None, correction: Any = None, keepdim: bool = False
) -> fx.Node | None:
    lost = 1 if correction is None else correction
    if lost not in (0, 1):
        return None
    x, shape = emit.widened(x), x.meta["val"].shape
    centred = emit(aten.sub.Tensor, x, emit(aten.mean.dim, x, dims, True))
    total = emit(aten.sum.dim_IntList, emit(aten.pow.Tensor_Scalar, centred, 2), dims, keepdim)
    variance = emit.divided(total, math.prod(shape[dim] for dim in dims or range(len(shape))) - int(lost))
    return emit.narrowed(
        emit(aten.sqrt.default, variance) if emit.function is aten.std.correction else variance
    )


def _loss(
    emit: _Writer, x: fx.Node, target: fx.Node, reduction: int = _MEAN, *settings: Any
) -> fx.Node | None:
    if reduction == _NONE:
        return None
    each = emit(emit.function, x, target, _NONE, *settings)
    return emit(aten.mean.default if reduction == _MEAN else aten.sum.default, each)


def _loss_backward(
    emit: _Writer, grad: fx.Node, x: fx.Node, target: fx.Node, reduction: int, *settings: Any
) -> fx.Node | None:
    if reduction != _MEAN:
        return None
    return emit(emit.function, emit.divided(grad, x.meta["val"].numel()), x, target, _SUM, *settings)


def _shifted(emit: _Writer, x: fx.Node, dim: int) -> tuple[fx.Node, fx.Node, fx.Node]:
    """x less its largest, the exponential of that, and its sum."""
    x = emit.widened(x)
    shifted = emit(aten.sub.Tensor, x, emit(aten.amax.default, x, [dim], True))
    powers = emit(aten.exp.default, shifted)
    return shifted, powers, emit(aten.sum.dim_IntList, powers, [dim], True)


def _softmax(emit: _Writer, x: fx.Node, dim: int, *_: Any) -> fx.Node:
    powers, total = _shifted(emit, x, dim)[1:]
    return emit.narrowed(emit(aten.mul.Tensor, powers, emit(aten.reciprocal.default, total)))


def _log_softmax(emit: _Writer, x: fx.Node, dim: int, *_: Any) -> fx.Node:
    shifted, _powers, total = _shifted(emit, x, dim)
    return emit.narrowed(emit(aten.sub.Tensor, shifted, emit(aten.log.default, total)))


def _softmax_backward(emit: _Writer, grad: fx.Node, y: fx.Node, dim: int, *_: Any) -> fx.Node:
    grad, y = emit.widened(grad), emit.widened(y)
    mean = emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, grad, y), [dim], True)
    return emit.narrowed(emit(aten.mul.Tensor, y, emit(aten.sub.Tensor, grad, mean)))


def _log_softmax_backward(emit: _Writer, grad: fx.Node, y: fx.Node, dim: int, *_: Any) -> fx.Node:
    grad, y = emit.widened(grad), emit.widened(y)
    shares = emit(aten.mul.Tensor, emit(aten.exp.default, y), emit(aten.sum.dim_IntList, grad, [dim], True))
    return emit.narrowed(emit(aten.sub.Tensor, grad, shares))


def _product(emit: _Writer, first: fx.Node, second: fx.Node) -> fx.Node:
    if second.meta["val"].dim() > 1:
        first, second = emit(aten.unsqueeze.default, first, -1), emit(aten.unsqueeze.default, second, -3)
    terms = emit(aten.mul.Tensor, emit.widened(first), emit.widened(second))
    return emit.narrowed(emit(aten.sum.dim_IntList, terms, [-2 if second.meta["val"].dim() > 1 else -1]))


def _biased_product(emit: _Writer, bias: fx.Node, first: fx.Node, second: fx.Node) -> fx.Node:
    return emit(aten.add.Tensor, _product(emit, first, second), bias)


_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss")
REDUCING: dict[Any, Callable[..., fx.Node | None]] = {
    aten.logsumexp.default: _logsumexp,
    aten.linalg_vector_norm.default: _norm,
    aten.norm.ScalarOpt_dim: _norm,
}
ON_CUBES: dict[Any, Callable[..., fx.Node | None]] = {
    **dict.fromkeys((aten.var.correction, aten.std.correction), _variance),
    **{getattr(aten, name).default: _loss for name in _LOSSES},
    **{getattr(aten, f"{name}_backward").default: _loss_backward for name in _LOSSES},
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
}
PRODUCTS: dict[Any, Callable[..., fx.Node]] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.mv.default: _product,
    aten.addmm.default: _biased_product,
}
_WRITERS = REDUCING | ON_CUBES | PRODUCTS
