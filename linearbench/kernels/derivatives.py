"""Autograd, forward-mode and vmap rules. A derivative of a sum of terms is a sum of terms."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linearbench.kernels import operators, tiles  # noqa: F401  (registers the operators)
from linearbench.kernels.apart import is_plain
from linearbench.kernels.program import WEIGHT, X, Y, evaluate, reads
from linearbench.kernels.tracing import NAMED_OPS, Term, trace


class Reduce(torch.autograd.Function):
    """The forward pass: (y, winners)."""

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor]:
        x, weight, bias, term, reduce = args
        return torch.ops.linearbench.reduce.default(x, weight, bias, *term.program, reduce, reduce != "sum")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        x, weight, _, ctx.term, ctx.reduce = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, output[1])
        ctx.save_for_forward(x, weight, output[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, winners), grad = ctx.saved_tensors, grads[0]
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grad is None:
            return tuple(results)
        grad = grad.contiguous()
        summed = _summer(x, weight, grad)
        for index, axes in enumerate((X, WEIGHT)):
            if ctx.needs_input_grad[index] and ctx.reduce == "sum":
                results[index] = summed(ctx.term.partial(index, Y), axes, x, weight, grad)
            elif ctx.needs_input_grad[index]:
                results[index] = _to_winners(ctx.term.partial(index, Y), index, x, weight, grad, winners)
        if ctx.needs_input_grad[2]:
            results[2] = grad.sum(0)
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, None]:
        x, weight, winners = ctx.saved_tensors
        total = x.new_zeros(len(x), len(weight))
        for index, (tangent, axes) in enumerate(zip(tangents, (X, WEIGHT), strict=False)):
            if tangent is None:
                continue
            term = ctx.term.partial(index, axes)
            if ctx.reduce == "sum":
                total = total + Sum.apply(term, Y, x, weight, tangent)
            else:
                picked = [
                    _pick(t, own, winners.long()) for t, own in ((x, X), (weight, WEIGHT), (tangent, axes))
                ]
                total = total + Pointwise.apply(term, *picked)
        return (total if tangents[2] is None else total + tangents[2]), None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        if in_dims[0] is None or in_dims[1:3] != (None, None):
            results = [Reduce.apply(*sample) for sample in _samples(info, in_dims, args)]
            return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0, 0)
        x = args[0].movedim(in_dims[0], 0)  # only x is mapped, so its samples are just more rows
        y, winners = Reduce.apply(x.flatten(0, 1), *args[1:])
        if args[-1] == "sum":
            return (y.unflatten(0, x.shape[:2]), winners), (0, None)
        return (y.unflatten(0, x.shape[:2]), winners.unflatten(0, x.shape[:2])), (0, 0)


# `apply` would work this out again on each call, which is a tenth of a small one.
Reduce.forward.__signature__ = inspect.signature(Reduce.forward)  # type: ignore[attr-defined]


class Sum(torch.autograd.Function):
    """A derivative of any order: (term, out_axes, *operands) -> the term summed to `out_axes`."""

    @staticmethod
    def forward(*args: Any) -> Tensor:
        term, out_axes, *operands = args
        if term.axes == (X, WEIGHT, Y):
            return torch.ops.linearbench.gradient.default(*operands, *term.program, out_axes)
        return tiles.summed(term.program, operands, term.axes, out_axes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.term, ctx.out_axes, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        operands = (*ctx.saved_tensors, grads[0])
        summed = _summer(*operands)
        results = [
            summed(ctx.term.partial(index, ctx.out_axes), axes, *operands) if needed else None
            for index, (axes, needed) in enumerate(zip(ctx.term.axes, ctx.needs_input_grad[2:], strict=True))
        ]
        return None, None, *results

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        return sum(
            Sum.apply(ctx.term.partial(index, axes), ctx.out_axes, *ctx.saved_tensors, tangent)
            for index, (axes, tangent) in enumerate(zip(ctx.term.axes, tangents[2:], strict=True))
            if tangent is not None
        )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        return torch.stack([Sum.apply(*sample) for sample in _samples(info, in_dims, args)]), 0


class Pointwise(torch.autograd.Function):
    """(term, *operands) -> the term on operands of one shape, with the op's own derivatives.

    A program has no `detach` and no custom backward, so autograd must not go through it.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return _on_elements(*args).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.term, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            Pointwise.apply(ctx.term.partial(index, Y), *ctx.saved_tensors, grads[0]) if needed else None
            for index, needed in enumerate(ctx.needs_input_grad[1:])
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        shape = ctx.saved_tensors[-1].shape
        return sum(
            Pointwise.apply(ctx.term.partial(index, Y), *ctx.saved_tensors, tangent.expand(shape))
            for index, tangent in enumerate(tangents[1:])
            if tangent is not None
        )


def _on_elements(term: Term, *operands: Tensor) -> Tensor:
    return evaluate(term.program, operands).expand(operands[-1].shape)


def _is_followed(*operands: Tensor) -> bool:
    """Whether anything will differentiate what is made from these."""
    return torch.is_grad_enabled() or not all(map(is_plain, operands))


def _summer(*operands: Tensor) -> Callable[..., Tensor]:
    """`Sum`, without autograd's overhead if nothing will differentiate the result."""
    return Sum.apply if _is_followed(*operands) else Sum.forward


def _samples(info: Any, in_dims: tuple[int | None, ...], args: tuple[Any, ...]) -> list[list[Any]]:
    pairs = list(zip(args, in_dims, strict=True))
    return [
        [arg if dim is None else arg.select(dim, i) for arg, dim in pairs] for i in range(info.batch_size)
    ]


def _pick(matrix: Tensor, axes: str, winners: Tensor) -> Tensor:
    """Each output's winning element of an operand, (batch, out)."""
    return matrix.gather(1, winners) if axes == X else matrix.gather(1, winners.T).T


def _to_winners(term: Term, index: int, x: Tensor, weight: Tensor, grad: Tensor, winners: Tensor) -> Tensor:
    """The gradient of a max or min in x (index 0) or weight (1), a block of outputs at a time."""
    zero = grad.new_zeros(()) + x.new_zeros(()) + weight.new_zeros(())  # batched if any of them is
    out = zero.new_zeros((x, weight)[index].shape)
    step = max(1, tiles.tile_elements(term.program, x) // (2 * max(1, len(x))))
    followed = _is_followed(x, weight, grad)
    for start in range(0, len(weight), step):
        count = min(step, len(weight) - start)
        where = winners.narrow(1, start, count).long()
        parts = enumerate(((x, X), (weight.narrow(0, start, count), WEIGHT)))
        picked = [_pick(*part, where) if followed or reads(term.program, i) else zero for i, part in parts]
        operands = *picked, grad.narrow(1, start, count)
        values = (Pointwise.apply if followed else _on_elements)(term, *operands)
        if index == 0:
            out.scatter_add_(1, where, values)
        else:
            out.narrow(0, start, count).scatter_add_(1, where.T, values.T)
    return out


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, op, _, reduce, track = inputs
    differentiable = op in NAMED_OPS and (track or reduce == "sum")
    term = trace(op, 0, x.dtype) if differentiable else None
    Reduce.setup_context(ctx, (x, weight, bias, term, reduce), output)


def _operator_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.term is None:
        raise RuntimeError("this broadcast_reduce was exported for inference only, without its derivatives")
    return Reduce.backward(ctx, *grads)


# torch.compile and torch.export see the operator, since they cannot trace a Function with a jvp.
torch.library.register_autograd("linearbench::reduce", _operator_backward, setup_context=_setup_operator)
