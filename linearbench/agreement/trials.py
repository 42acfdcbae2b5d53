"""The trials, property by property and from small to large."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from linearbench.agreement import sequences
from linearbench.agreement.examiner import Examiner, Limited
from linearbench.agreement.probes import Shape

PLAIN = "values"
SMALL, MEDIUM = Shape(3, 5, 4), Shape(18, 36, 21)

_TILES = (
    *((1, 1, 1), (1, 7, 3), (5, 1, 2), (2, 3, 1), (4, 4, 4), (2, 2, 2), (8, 8, 8), (7, 9, 11), (16, 16, 16)),
    *((17, 15, 33), (33, 17, 15), (15, 33, 17), (32, 64, 32), (31, 63, 65), (65, 129, 63), (64, 64, 64)),
    *((1, 576, 1024), (1, 577, 129), (127, 31, 257), (257, 67, 35), (9, 259, 131), (128, 256, 128)),
)
_WIDEST = ((8209, 5, 3), (2, 8209, 3), (2, 5, 8209), (2, 2053, 515))
_LARGE = (
    *((1031, 13, 7), (3, 1031, 7), (3, 13, 1031), (4096, 8, 8), (4, 4096, 8), (4, 8, 4096)),
    (1031, 131, 67),
    *_WIDEST,
)
_HUGE = ((66000, 3, 2), (2, 66000, 3), (2, 3, 66000))  # past 16-bit indices and CUDA's grid limit
_LARGEST = (Shape(260, 520, 260), Shape(33, 576, 1024))


@dataclass(frozen=True)
class Trial:
    topic: str
    name: str
    run: Callable[[Examiner], None]
    # Raising here is a failure, since the input is plain. Anywhere else it is a limit.
    plain: bool = False

    @property
    def id(self) -> str:
        return f"{self.topic}/{self.name}"


def trials(seed: int, is_linear: bool) -> Iterator[Trial]:
    """Shapes are written batch x in x out."""

    def each(
        topic: str, run: Callable[..., None], shapes: Iterable[Sequence[int]], plain: bool = False
    ) -> Iterator[Trial]:
        for shape in map(Shape._make, shapes):
            yield Trial(topic, str(shape), partial(run, shape=shape), plain)

    draw = random.Random(seed).randint
    drawn = [(draw(1, 70), draw(1, 150), draw(1, 150)) for _ in range(8)]
    both = (SMALL, MEDIUM)
    yield from each(PLAIN, _values, both, plain=True)
    yield from each("precision", _precision, (*both, (64, 64, 64), (3, 1031, 5), (1031, 5, 3)), plain=True)
    yield from each("odd sizes", _values, (*_TILES, *drawn), plain=True)
    # Another reference is run five times in float64 for each probe, and is often a broadcast.
    yield from each("large sizes", _large, (*_LARGE, *_LARGEST) if is_linear else _LARGE, plain=True)
    yield from each("large sizes", partial(_large, grad=False), _HUGE, plain=True)
    yield from each("signs and zeros", _signs, both, plain=True)
    yield from each("magnitudes", _magnitudes, both, plain=True)
    yield from each("NaN and inf", _non_finite, both)
    for name, layout in _LAYOUTS.items():
        for shape in both:
            yield Trial("strides", f"{name} {shape}", partial(_strided, shape=shape, layout=layout))
    yield Trial("1-D input", "4 -> 3", partial(_leading, leading=(), width=4, outputs=3))
    yield Trial("1-D input", "4 -> 4", partial(_leading, leading=(), width=4, outputs=4))
    # Sizes that coincide let a wrong broadcast go through.
    for leading in ((2, 3), (2, 1), (1, 4), (3, 3), (4, 4), (2, 5), (2, 3, 4), (1, 1, 1), (3, 2, 1, 5)):
        topic = "3-D input" if len(leading) == 2 else "4-D and 5-D input"
        yield Trial(
            topic, "x".join(map(str, leading)), partial(_leading, leading=leading, width=4, outputs=3)
        )
    yield Trial(
        "3-D input", "2x3, transposed", partial(_leading, leading=(3, 2), width=4, outputs=3, swapped=True)
    )
    yield Trial("empty batch", "0", partial(_leading, leading=(0,), width=4, outputs=3))
    yield from each("no bias", _no_bias, both)
    yield from _sequence_trials()
    for name, change in _REFUSED.items() if is_linear else ():
        yield Trial("refusals", name, partial(_refusal, what=name, change=change))


def _sequence_trials() -> Iterator[Trial]:
    for training, grad in ((True, True), (True, False), (False, True), (False, False)):
        setting = f"{'train' if training else 'eval'}{'' if grad else ', no_grad'}"
        options: dict[str, Any] = {"shape": MEDIUM, "training": training, "grad": grad}
        yield Trial("repeated calls", setting, partial(sequences.new_inputs, **options), plain=True)
        for how in sequences.UPDATES:
            yield Trial("weight updates", f"{how}, {setting}", partial(sequences.update, how=how, **options))
    for topic, run, plain in (
        ("repeated calls", sequences.many_calls, True),
        ("repeated calls", sequences.overlapping_calls, True),
        ("gradient flow", sequences.accumulation, True),
        ("gradient flow", sequences.frozen, True),
        ("train and eval", sequences.mode_switches, True),
        ("train and eval", sequences.inference_mode, False),
    ):
        yield Trial(topic, run.__name__.replace("_", " "), partial(run, shape=MEDIUM), plain)


def _values(exam: Examiner, shape: Shape) -> None:
    exam.fresh(shape, exam.sharp(shape), exam.probes.normal(shape))
    exam.fresh(shape, exam.sharp(shape), grad=False)


def _large(exam: Examiner, shape: Shape, grad: bool = True) -> None:
    probe = exam.sharp(shape)
    exam.fresh(shape, probe, grad=grad)
    if grad:
        exam.fresh(shape, probe, grad=False)
    if grad and exam.oracle.is_linear:  # a large product may be sent down a less precise path
        for single in ("weight", "x"):
            # The backward pass of a Python loop takes seconds on the very widest.
            exam.fresh(shape, exam.probes.significand(shape, single, spread=False), grad=shape not in _WIDEST)


def _precision(exam: Examiner, shape: Shape) -> None:
    for single in ("weight", "x", "grad", "bias") if exam.oracle.is_linear else ():
        exam.fresh(shape, exam.probes.significand(shape, single, spread=False))
    exam.fresh(shape, exam.sharp(shape), exam.sharp(shape), exam.probes.normal(shape))


def _signs(exam: Examiner, shape: Shape) -> None:
    probe = exam.probes.normal(shape)
    positive = probe.map(Tensor.abs)
    exam.fresh(shape, positive, positive.map(Tensor.neg), replace(positive, x=-positive.x))
    sparse = replace(
        probe, x=probe.x.relu(), weight=probe.weight * (probe.weight > 0), grad=probe.grad.relu()
    )
    sparse.x[-1] = sparse.weight[0] = sparse.grad[0] = 0
    if exam.oracle.is_linear:  # for another op, zeros and equal values are ties with no one right gradient
        exam.fresh(shape, sparse, probe.map(torch.zeros_like), probe.map(lambda t: torch.full_like(t, 0.1)))
    exam.fresh(shape, sparse, grad=False)


def _magnitudes(exam: Examiner, shape: Shape) -> None:
    for scale in (1e-3, 30) if exam.dtype == torch.float16 else (1e-6, 1e4, 1e-15, 1e15):
        probe, unit = exam.probes.normal(shape, scale), exam.probes.normal(shape)
        exam.fresh(
            shape, probe, replace(unit, weight=unit.weight * scale), replace(unit, grad=unit.grad * scale)
        )
    for single in ("weight", "x", "grad", "bias") if exam.oracle.is_linear else ():
        exam.fresh(shape, exam.probes.significand(shape, single, spread=True))


def _non_finite(exam: Examiner, shape: Shape) -> None:
    """One bad value reaches every result that it is part of, and no other."""
    for value in (torch.nan, torch.inf, -torch.inf):
        for operand in ("x", "weight", "bias", "grad"):
            for position in (0, -1):
                probe = exam.sharp(shape)
                getattr(probe, operand).view(-1)[position] = value
                exam.fresh(shape, probe, grad=exam.oracle.is_linear)


def _padded(tensor: Tensor, rows: int, columns: int, step: int = 1) -> Tensor:
    """The same values inside a larger buffer of NaN."""
    buffer = tensor.new_full((len(tensor) + rows, tensor.shape[1] * step + columns), torch.nan)
    return buffer[rows:, columns::step].copy_(tensor)


_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": lambda t: t.T.contiguous().T,
    "offset": lambda t: _padded(t, 1, 0),
    "padded rows": lambda t: _padded(t, 0, 3),
    "every other column": lambda t: _padded(t, 0, 0, 2),
    "expanded row": lambda t: t[:1].expand_as(t),
    "expanded scalar": lambda t: t[:1, :1].expand_as(t),  # what `y.sum().backward()` sends
}


def _strided(exam: Examiner, shape: Shape, layout: Callable[[Tensor], Tensor]) -> None:
    for operand in ("x", "grad"):
        probe = exam.new_rows(exam.sharp(shape), shape)
        changed: dict[str, Any] = {operand: layout(getattr(probe, operand))}
        exam.fresh(shape, replace(probe, **changed))


def _leading(
    exam: Examiner, leading: tuple[int, ...], width: int, outputs: int, swapped: bool = False
) -> None:
    rows = torch.Size(leading).numel()
    shape = Shape(max(rows, 1), width, outputs)
    flat = exam.sharp(shape)
    probe = replace(
        flat, x=flat.x[:rows].view(*leading, width), grad=flat.grad[:rows].view(*leading, outputs)
    )
    if swapped:  # as after a transpose of time and batch
        probe = replace(probe, x=probe.x.transpose(0, 1), grad=probe.grad.transpose(0, 1))
    exam.fresh(shape, probe)


def _no_bias(exam: Examiner, shape: Shape) -> None:
    if not exam.subject.bias_is_optional:
        raise Limited("it takes no bias argument")
    probe, layer = replace(exam.sharp(shape), bias=None), exam.build(shape, bias=False)
    with torch.no_grad():  # a bias that should not be there stays as it is
        layer.weight.copy_(layer.stored(probe.weight))
    exam.verify(layer, probe, load=False)


_REFUSED: dict[str, Callable[[Tensor], Tensor]] = {
    "input of width 1": lambda x: x[:, :1],
    "input of twice the width": lambda x: x.repeat(1, 2),
    "input one feature short": lambda x: x[:, 1:],
    "input of another dtype": lambda x: x.float() if x.dtype == torch.float64 else x.double(),
}


def _refusal(exam: Examiner, what: str, change: Callable[[Tensor], Tensor]) -> None:
    layer, x = exam.build(SMALL), change(exam.sharp(SMALL).x).contiguous()
    try:
        with torch.no_grad():
            layer.module(x)
    except Exception:
        return
    raise Limited(f"it accepts {what}, which nn.Linear refuses")
