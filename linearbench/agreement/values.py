"""Trials of single calls: sizes, kinds of data, layouts and ranks."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from linearbench.agreement.calls import call
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Limited, Mismatch, NoReference
from linearbench.agreement.probes import OUTPUT, Probes, Shape

_SINGLES = ("weight", "x", "grad", "bias")


def plain(exam: Examiner, shape: Shape) -> None:
    """With the whole bound, for the verdict's figure."""
    exam.whole_bound = not (exam.standard.is_self and exam.dtype == torch.float64)  # where the error is 0
    exam.everywhere(shape, exam.sharp(shape))
    exam.whole_bound = False
    exam.fresh(shape, *([exam.normal(shape)] if exam.is_linear else exam.integers(shape)))


def usual(exam: Examiner, shape: Shape, thorough: bool = True) -> None:
    exam.everywhere(shape, exam.sharp(shape), thorough=thorough)
    exam.fresh(shape, *([exam.normal(shape)] if exam.is_linear else exam.integers(shape)))


def large(exam: Examiner, shape: Shape, grad: bool = True, widest: bool = False) -> None:
    for probe in exam.integers(shape) or [exam.sharp(shape)]:
        exam.everywhere(shape, probe, grad, thorough=False)
    if grad and exam.standard.takes_integers:
        exam.fresh(shape, exam.normal(shape))
    for single in ("weight", "x") if grad and exam.is_linear else ():
        # A large product may be sent down a less precise path.
        # The backward pass of a Python loop takes seconds on the very widest.
        exam.fresh(shape, exam.draw(Probes.significand, shape, single, False), grad=not widest)


def some_rows(exam: Examiner, shape: Shape, rows: list[int]) -> None:
    """A row gives the same in any batch and at any place in it."""
    for training in True, False:
        if (habits := exam.traits.habits(training)).row_wise:
            exam.verify_rows(
                exam.build(shape, training), exam.normal(shape), rows, training and habits.additive
            )


def precision(exam: Examiner, shape: Shape) -> None:
    for single in _SINGLES if exam.is_linear else ():
        exam.fresh(shape, exam.draw(Probes.significand, shape, single, False))
    exam.fresh(shape, *(exam.sharp(shape) for _ in range(2 * exam.is_linear)), exam.normal(shape))


def signs(exam: Examiner, shape: Shape) -> None:
    probe = exam.normal(shape)
    positive = probe.map(Tensor.abs)
    exam.fresh(shape, positive, positive.map(Tensor.neg), replace(positive, x=-positive.x))
    sparse = probe.map(Tensor.relu) if exam.subject.has_one_weight else replace(probe, x=probe.x.relu())
    sparse.x[-1] = 0
    if exam.is_linear:  # for another op, zeros and equal values are ties with no one right gradient
        sparse.weight[0] = sparse.grad[0] = 0
        exam.fresh(shape, sparse, probe.map(torch.zeros_like), probe.map(lambda t: torch.full_like(t, 0.1)))
    exam.fresh(shape, sparse, grad=False)


def magnitudes(exam: Examiner, shape: Shape, scale: float) -> None:
    probe, unit = exam.normal(shape, scale), exam.normal(shape)
    weights = [unit.having(weight=unit.weight * scale)] if exam.subject.has_one_weight else []
    # Where a function saturates, its gradient has no right digit.
    exam.fresh(shape, probe, *weights, grad=exam.is_linear or scale < 1)
    exam.fresh(shape, replace(unit, grad=unit.grad * scale))


def exponents(exam: Examiner, shape: Shape) -> None:
    for single in _SINGLES:
        exam.fresh(shape, exam.draw(Probes.significand, shape, single, True))


def near_a_weight(exam: Examiner, shape: Shape) -> None:
    if not exam.filled or not (probes := exam.filled.near(shape)):
        raise NoReference("no parameter has rows like the input's")
    try:
        exam.fresh(shape, *probes[:4], grad=False)
    except Mismatch as mismatch:
        raise Mismatch(str(mismatch)) from None  # the property's own cause fits better than a diagnosis


def non_finite(exam: Examiner, shape: Shape) -> None:
    """One bad value reaches every result that it is part of, and no other."""
    probe = exam.sharp(shape)
    one_weight = exam.subject.has_one_weight
    for value in (torch.nan, torch.inf, -torch.inf) if one_weight else (torch.nan,):
        for operand in list(probe.operands)[: None if exam.is_linear else -1] if one_weight else ["x"]:
            for position in (0, -1):
                spoilt = probe.operands[operand].clone()
                spoilt.view(-1)[position] = value
                exam.fresh(shape, probe.having(**{operand: spoilt}), grad=exam.is_linear)


def _padded(tensor: Tensor, rows: int, columns: int, step: int = 1) -> Tensor:
    """The same values inside a larger buffer of NaN."""
    sizes = len(tensor) + rows, *tensor.shape[1:-1], tensor.shape[-1] * step + columns
    buffer = tensor.new_full(sizes, torch.nan if tensor.is_floating_point() else 0)
    return buffer[rows:, ..., columns::step].copy_(tensor)


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "channels last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "offset": lambda t: _padded(t, 1, 0),
    "padded rows": lambda t: _padded(t, 0, 3),
    "every other column": lambda t: _padded(t, 0, 0, 2),
    "expanded row": lambda t: t[:1].expand_as(t),
    "expanded scalar": lambda t: t.flatten()[0].expand_as(t),  # what `y.sum().backward()` sends
}


def strided(exam: Examiner, shape: Shape, layout: str) -> None:
    # Equal inputs are ties, or have no variance, for all but a product.
    repeats_input = layout == "expanded scalar" or (
        layout == "expanded row" and not exam.traits.train.row_wise
    )
    for operand in ("grad",) if repeats_input and not exam.is_linear else ("x", "grad"):
        probe = exam.new_rows(exam.sharp(shape), shape)
        if probe.operands[operand].dim() > 1:
            probe = probe.having(**{operand: LAYOUTS[layout](probe.operands[operand])})
            if operand == "x":
                exam.everywhere(shape, probe)
            else:
                exam.fresh(shape, probe)


def leading_dimensions(exam: Examiner, shape: Shape, leading: tuple[int, ...], swapped: bool = False) -> None:
    rows = torch.Size(leading).numel()
    flat = exam.sharp(shape._replace(batch=max(rows, 1)))
    x, grad = (t[:rows].view(*leading, *t.shape[1:]) for t in (flat.x, flat.grad))
    if swapped:  # as after a transpose of time and batch
        x, grad = x.transpose(0, 1), grad.transpose(0, 1)
    probe = replace(flat, x=x, grad=grad)
    if exam.standard.is_self and not leading:
        output = call(exam.build(shape, False), probe, grad=False)[OUTPUT]
        if output is not None and output.shape == (1, *grad.shape):
            raise Limited("it gives a batch of one for 1-D input")
    exam.everywhere(shape, probe)


def no_bias(exam: Examiner, shape: Shape) -> None:
    if "bias" in exam.subject.maker.arguments.keywords:
        raise NoReference("the SPEC has chosen")
    if not exam.subject.bias_is_optional:
        raise Limited("it takes no bias argument")
    unbiased = Examiner(exam.standard.without_bias(), exam.device, exam.dtype, exam.seed)
    unbiased.everywhere(shape, unbiased.sharp(shape).having(bias=None))  # a bias that is there stays as built


REFUSED: dict[str, Callable[[Tensor], Tensor]] = {
    "input of width 1": lambda x: x[:, :1],
    "input of twice the width": lambda x: x.repeat(1, 2),
    "input one feature short": lambda x: x[:, 1:],
    "input of another dtype": lambda x: x.float() if x.dtype == torch.float64 else x.double(),
}


def refusal(exam: Examiner, shape: Shape, what: str) -> None:
    layer, x = exam.build(shape), REFUSED[what](exam.sharp(shape).x).contiguous()
    try:
        with torch.no_grad():
            layer(x)
    except Exception:
        return
    raise Limited(f"it accepts {what}, which nn.Linear refuses")
