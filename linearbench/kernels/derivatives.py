"""Autograd, forward-mode and vmap rules. The derivative of a program is another program."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from linearbench.kernels import operators, torch_private
from linearbench.kernels.expression import computed_in
from linearbench.kernels.formula import Formula, Term
from linearbench.kernels.problem import Reduction
from linearbench.kernels.program import Program

_BAND_ELEMENTS = 1 << 19


def reduce(
    x: Tensor, weight: Tensor, bias: Tensor | None, term: Term, reduction: Reduction, with_winners: bool
) -> Sequence[Tensor]:
    """(y, winners if they are asked for or needed), for operands that are both 2-D or both 3-D.

    A log-sum-exp takes no bias, and its y has the dtype that it is computed in.
    """
    if torch_private.is_transformed():
        return Reduce.apply(x, weight, bias, term, reduction, reduction.has_winner)
    if torch.compiler.is_exporting():  # which keeps no Function's backward
        return Reduce.forward(x, weight, bias, term, reduction, with_winners)
    needs_grad = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    if (needs_grad and torch.is_grad_enabled()) or torch.jit.is_tracing():  # which checks again without grad
        return _PlainReduce.apply(x, weight, bias, term, reduction, reduction.has_winner)
    return Reduce.forward(x, weight, bias, term, reduction, with_winners)


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        x, weight, bias, term, reduction, with_winners = args
        program = term.program(reduction, bias is not None, with_winners)
        if reduction == Reduction.LOGSUMEXP:
            return (_in_bands(program, x, weight, term.numbers),)
        return tuple(operators.run(program, (x, weight) if bias is None else (x, weight, bias), term.numbers))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        x, weight, _, ctx.term, ctx.reduction, *_ = inputs
        known = {Reduction.SUM: (), Reduction.LOGSUMEXP: output[:1]}.get(ctx.reduction, output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, *known)
        ctx.save_for_forward(x, weight, *known)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grads[0] is not None:
            inputs, grad = _inputs_of_total(ctx), grads[0].contiguous()
            wanted = (*ctx.needs_input_grad[:2], *[False] * (len(inputs) - 2))
            results[:2] = _pulled(ctx.term.total(ctx.reduction), inputs, [grad], wanted)[:2]
            if ctx.needs_input_grad[2]:
                results[2] = grad.sum(0) if grad.dim() == 2 else grad.sum((0, 1))
        return tuple(results)

    @staticmethod
    @torch_private.never_compiled
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        (x, weight, *known), reduction = (inputs := _inputs_of_total(ctx)), ctx.reduction
        dtype = computed_in(x.dtype) if reduction == Reduction.LOGSUMEXP else x.dtype
        y = x.new_zeros((), dtype=dtype).expand(*x.shape[:-1], weight.shape[-2])
        (tangent,) = _pushed(ctx.term.total(reduction), inputs, [y], [*tangents[:2], *[None] * len(known)])
        return (tangent if tangents[2] is None else tangent + tangents[2]), *[None] * reduction.has_winner

    @staticmethod
    @torch_private.never_compiled
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        x, weight, bias, *settings = args
        if in_dims[1] is None and in_dims[0] is not None:  # the samples are just more rows
            x = x.movedim(in_dims[0], -3)
            flat = Reduce.apply(
                x.flatten(-3, -2), weight, None if in_dims[2] is not None else bias, *settings
            )
            y, *winners = (part.unflatten(-2, x.shape[-3:-1]).movedim(-3, 0) for part in flat)
        else:
            batches, leading = _as_batches(info, in_dims[:2], (x, weight), (2, 2))
            flat = Reduce.apply(*batches, None if in_dims[2] is not None else bias, *settings)
            y, *winners = (part.unflatten(0, leading) for part in flat)
        if in_dims[2] is not None:
            y = y + bias.movedim(in_dims[2], 0).reshape(info.batch_size, *[1] * (y.dim() - 2), -1)
        return (y, *winners), 0


class _PlainReduce(torch.autograd.Function):
    """The same in the older style, which torch.func does not take, and whose `apply` is much quicker."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        output = Reduce.forward(*args)
        Reduce.setup_context(ctx, args, output)
        return output

    backward = Reduce.backward


class _Derivative(torch.autograd.Function):
    """(formula, *inputs) -> its outputs: a derivative of any order."""

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        formula, *inputs = args
        return tuple(operators.run(formula.program, inputs, formula.numbers))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.formula, *tensors = inputs
        ctx.outputs = [(own.shape, own.dtype) for own in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_pulled(ctx.formula, ctx.saved_tensors, grads, ctx.needs_input_grad[1:])

    @staticmethod
    @torch_private.never_compiled
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        inputs = ctx.saved_tensors
        outputs = [inputs[0].new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.outputs]
        real = [t if own.is_floating_point() else None for t, own in zip(tangents[1:], inputs, strict=True)]
        return tuple(_pushed(ctx.formula, inputs, outputs, real))

    @staticmethod
    @torch_private.never_compiled
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
        formula, *inputs = args
        batches, leading = _as_batches(info, in_dims[1:], inputs, [len(own.axes) for own in formula.inputs])
        return tuple(part.unflatten(0, leading) for part in _Derivative.apply(formula, *batches)), 0


def _in_bands(program: Program, x: Tensor, weight: Tensor, numbers: Sequence[float]) -> Tensor:
    """A log-sum-exp first stores each output's largest term, so it takes a few rows at a time."""
    shape = *x.shape[:-1], weight.shape[-2]
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or math.prod(shape) <= _BAND_ELEMENTS:
        return operators.run(program, (x, weight), numbers)[0]
    y, rows = (
        x.new_empty(shape, dtype=computed_in(x.dtype)),
        max(1, _BAND_ELEMENTS * shape[-2] // math.prod(shape)),
    )
    for band, part in zip(x.split(rows, -2), y.split(rows, -2), strict=True):
        part.copy_(operators.run(program, (band, weight), numbers)[0])
    return y


def _inputs_of_total(ctx: Any) -> list[Tensor]:
    x, weight, *known = ctx.saved_tensors
    features = (
        [torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)] if ctx.reduction.has_winner else []
    )
    return [x, weight, *known, *features]


def _pulled(
    formula: Formula, inputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: tuple[bool, ...]
) -> list[Any]:
    """A gradient for each `wanted` input, and None for the others."""
    if not any(wanted):
        return [None] * len(wanted)
    if any(map(torch_private.is_batched_gradient, grads)):
        run: Callable[..., Sequence[Tensor]] = _sample_by_sample
    else:
        run = (
            _Derivative.apply
            if torch.is_grad_enabled() or torch_private.is_transformed()
            else _Derivative.forward
        )
    found = iter(run(formula.pullback(wanted), *inputs, *grads))
    return [next(found) if flag else None for flag in wanted]


def _pushed(
    formula: Formula, inputs: Sequence[Tensor], zeros: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """The outputs' tangents. The pullback is linear in its gradients, and this is its transpose."""
    given = [tangent for tangent in tangents if tangent is not None]
    if not given:
        return [zero.clone() for zero in zeros]
    formula.require_no_own_jvp()
    pullback = formula.pullback(tuple(tangent is not None for tangent in tangents))
    wanted = (False,) * len(inputs) + (True,) * len(zeros)
    return _pulled(pullback, [*inputs, *zeros], given, wanted)[len(inputs) :]


def _as_batches(
    info: Any, in_dims: Sequence[int | None], tensors: Sequence[Tensor], ranks: Sequence[int]
) -> tuple[list[Tensor], tuple[int, ...]]:
    """The tensors with vmap's dimension in their batch axis, and the sizes that it has been made from."""
    moved = [t[None] if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, in_dims, strict=True)]
    leading = (info.batch_size, *moved[0].shape[1 : -ranks[0]])
    batches = []
    for tensor, rank in zip(moved, ranks, strict=True):
        tensor = tensor.unsqueeze(1) if tensor.dim() < len(leading) + rank else tensor
        batches.append(tensor.expand(*leading, *tensor.shape[-rank:]).flatten(0, len(leading) - 1))
    return batches, leading


# The vmap behind `is_grads_batched` loses a Function's graph, but loops over any operator on single tensors.
_FORMULAS = WeakValueDictionary[int, Formula]()
_INPUTS = ", ".join(f"Tensor? input{n}=None" for n in range(16))
operators.LIBRARY.define(f"derivative(int formula, int output, {_INPUTS}) -> Tensor")


def _sample_by_sample(formula: Formula, *inputs: Tensor) -> list[Tensor]:
    _FORMULAS[id(formula)] = formula
    return [
        torch.ops.linearbench.derivative(id(formula), n, *inputs) for n in range(len(formula.program.outputs))
    ]


def _one_sample(formula: int, output: int, *inputs: Tensor | None) -> Tensor:
    return _Derivative.apply(_FORMULAS[formula], *(tensor for tensor in inputs if tensor is not None))[output]


operators.LIBRARY.impl("derivative", _one_sample, "CompositeImplicitAutograd")
