"""An op, as the programs of its reductions and of their derivatives. Autograd finds the derivatives."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from linearbench.kernels import torch_private
from linearbench.kernels.apart import apart, on_a_new_thread
from linearbench.kernels.expression import CUBE, WEIGHT, Axes, Axis, Expr, X, Y, node, operand, walk, where
from linearbench.kernels.fingerprint import fingerprint
from linearbench.kernels.lowering import Lowering, Reduced, reduced
from linearbench.kernels.problem import Reduction
from linearbench.kernels.program import Output, Program, program_of
from linearbench.kernels.recording import Boundary, Earlier, Entries, Input, Recording, traced

Op = Callable[[Tensor, Tensor], Tensor]

NAMED_OPS: dict[str, Op] = {
    "product": lambda x, w: x * w,
    "l1": lambda x, w: (x - w).abs(),
    "sqdist": lambda x, w: (x - w).square(),
    "add": lambda x, w: x + w,
}


class StandIn(NamedTuple):
    tensor: Tensor
    axes: Axes


class _Calls(NamedTuple):
    """All that a program depends on."""

    entries: Entries
    sizes: tuple[int, ...]  # of the stand-ins, along the cube's axes
    inputs: tuple[Axes, ...]
    outputs: tuple[Earlier, ...]
    only_at: int | None


class Formula:
    """A function of tensors, held as autograd's graph on stand-ins, with the values that the op read."""

    def __init__(
        self,
        recording: Recording,
        inputs: Sequence[StandIn],
        outputs: Sequence[StandIn],
        only_at: int | None = None,
        stored_as: Sequence[int] = (),
    ):
        self.inputs, self._outputs, self._recording = inputs, outputs, recording
        self._only_at, self._stored_as = only_at, tuple(stored_as)
        self._pullbacks: dict[tuple[bool, ...], Formula] = {}

    @property
    def numbers(self) -> list[float]:
        return self._recording.numbers

    @cached_property
    def program(self) -> Program:
        """Of a pullback: each output has the axes and the dtype of the input that it is the gradient of."""
        return _pullback_program(self.calls, self._stored_as)

    @cached_property
    def calls(self) -> _Calls:
        x, weight = (own.tensor for own in self.inputs[:2])
        outputs = tuple(self._recording.source(own.tensor) for own in self._outputs)
        axes = tuple(own.axes for own in self.inputs)
        return _Calls(tuple(self._recording.entries), (len(x), *weight.shape), axes, outputs, self._only_at)

    def pullback(self, wanted: tuple[bool, ...]) -> "Formula":
        """(inputs, a gradient for each output) -> the gradients of the `wanted` inputs."""
        if wanted not in self._pullbacks:
            self._pullbacks[wanted] = apart(self._differentiate, [i for i, flag in enumerate(wanted) if flag])
        return self._pullbacks[wanted]

    def require_no_own_jvp(self) -> None:
        for function in (own for output in self._outputs for own in _own_functions(output.tensor)):
            if function.jvp is not torch.autograd.Function.jvp:
                raise ValueError(
                    f"forward-mode derivatives come from the op's backward, so {function.__name__}.jvp would "
                    "be passed over: use reverse mode, or remove it"
                )

    def _differentiate(self, positions: list[int]) -> "Formula":
        recording = self._recording.continued()
        incoming = [StandIn(recording.stand_in(t.shape, t.dtype), axes) for t, axes in self._outputs]
        pairs = zip(self._outputs, incoming, strict=True)
        live = [(y.tensor, grad.tensor) for y, grad in pairs if y.tensor.requires_grad]
        sources = [self.inputs[position] for position in positions]
        with recording:
            grads: Sequence[Tensor | None] = [None] * len(sources)
            if live:
                ys, gs = zip(*live, strict=True)
                grads = torch.autograd.grad(
                    ys, [s.tensor for s in sources], gs, create_graph=True, allow_unused=True
                )
            outputs = [
                StandIn(torch.zeros_like(source.tensor) if grad is None else grad, source.axes)
                for grad, source in zip(grads, sources, strict=True)
            ]
        return Formula(recording, [*self.inputs, *incoming], outputs, self._only_at, positions)


class Term:
    """op(x.unsqueeze(-2), weight), as it was when it was called."""

    def __init__(self, op: Op, sizes: Sequence[int], dtype: torch.dtype, differentiable: bool):
        (rows, outputs, width), recording = sizes, Recording(differentiable)
        x, weight = recording.stand_in((rows, 1, width), dtype), recording.stand_in((outputs, width), dtype)
        with recording:
            with Boundary(recording):
                value = op(x, weight)
            if not isinstance(value, Tensor) or value.shape not in (x.shape, weight.shape, tuple(sizes)):
                raise ValueError("op must be elementwise: it must return a tensor of its arguments' shape")
            if value.is_complex():
                raise ValueError("op must return real numbers")
            self._value = value.to(dtype).expand(sizes)
        self._recording, self.numbers = recording, recording.numbers
        self.cube = Formula(recording, [StandIn(x, X), StandIn(weight, WEIGHT)], [StandIn(self._value, CUBE)])
        self.is_repeatable = not recording.drew_random
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._totals: dict[Reduction, Formula] = {}

    def program(self, reduction: Reduction, with_bias: bool, with_winners: bool) -> Program:
        """(x, weight, bias if there is one) -> (y, winners if they are asked for)."""
        if (key := (reduction, with_bias, with_winners)) not in self._programs:
            self._programs[key] = _forward_program(self.cube.calls, *key)
        return self._programs[key]

    def total(self, reduction: Reduction) -> Formula:
        """A sum with the reduction's derivatives in x and weight, which are its first two inputs.

        For a log-sum-exp, the third is y. For a max or min, the winners follow, and then 0, 1, 2, ...
        for the features.
        """
        if reduction not in self._totals:
            self._totals[reduction] = apart(self._total, reduction)
        return self._totals[reduction]

    def _total(self, reduction: Reduction) -> Formula:
        recording, value, inputs = self._recording.continued(), self._value, list(self.cube.inputs)
        column, only_at = (*value.shape[:2], 1), None
        if reduction == Reduction.LOGSUMEXP:
            inputs.append(StandIn(recording.stand_in(column, value.dtype), Y))
        elif reduction.has_winner:
            inputs.append(StandIn(recording.stand_in(column, torch.int32), Y))
            inputs.append(StandIn(recording.stand_in(value.shape[2:], torch.int32), (Axis.FEATURE,)))
            # Torch's derivatives give nothing where no gradient comes in. A user's may.
            only_at = None if _own_functions(value) else 2
        with recording:
            if reduction == Reduction.LOGSUMEXP:
                value = (value - inputs[2].tensor).exp()
            elif reduction.has_winner and only_at is None:
                value = torch.where(inputs[2].tensor == inputs[3].tensor, value, 0)
            total = value.sum(-1)
        return Formula(recording, inputs, [StandIn(total, Y)], only_at)


def term_of(op: str | Op, width: int, dtype: torch.dtype) -> Term:
    """The op is called on stand-ins again, unless nothing that it reads can have changed."""
    if isinstance(op, str):
        return _named(op, dtype)
    identity = fingerprint(op)
    if identity is None:
        return apart(_vetted, op, width, dtype, torch.is_grad_enabled() or torch_private.is_transformed())
    slot = _slot(identity, width, dtype)
    if not slot or not slot[0].is_repeatable:
        slot[:] = [apart(_vetted, op, width, dtype, True)]
    return slot[0]


@lru_cache(maxsize=256)
def _slot(*key: Any) -> list[Term]:
    return []


@cache
def _named(name: str, dtype: torch.dtype) -> Term:
    return apart(Term, NAMED_OPS[name], (2, 3, 4), dtype, True)


def _vetted(op: Op, width: int, dtype: torch.dtype, differentiable: bool) -> Term:
    # Each axis has a size of its own, by which `Lowering` knows it.
    rows, outputs, *other = (size for size in (2, 3, 4, 5, 6) if size != width)
    call = partial(Term, op, dtype=dtype, differentiable=differentiable)
    term = call((rows, outputs, max(width, 1)))
    # Once for each op: the stand-ins' sizes are not the operands', so it must not depend on them.
    if not (vetted := _slot(getattr(op, "__code__", None), term.cube.calls)):
        resized, again = call((*other[:2], max(width, 1))), call((rows, outputs, max(width, 1)))
        if _meaning(resized) != _meaning(term) == _meaning(again):
            raise ValueError("op must be elementwise: it may read shape[-1], but no other size")
        vetted.append(term)
    return term


def _meaning(term: Term) -> tuple[str, str]:
    return term.program(Reduction.SUM, False, False).text, repr(term.numbers)


def _own_functions(value: Tensor) -> list[Any]:
    """The `autograd.Function`s that it comes from."""
    pending, seen = [value.grad_fn], set()
    while pending:
        if (step := pending.pop()) and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return [torch_private.function_of(step) for step in seen if isinstance(step, BackwardCFunction)]


@lru_cache(maxsize=256)
def _lowered(calls: _Calls) -> tuple[list[Expr], list[float]]:
    """The outputs' expressions, and the constants in them."""
    leaves: list[Expr] = []
    numbers = 0
    for entry in calls.entries:
        if isinstance(entry, Input) and entry.is_number:
            leaves.append(node("number", entry.dtype, detail=numbers))
            numbers += 1
        elif isinstance(entry, Input):
            position = len(leaves) - numbers
            leaves.append(operand(position, entry.dtype, calls.inputs[position]))
    lowering = Lowering(dict(zip(calls.sizes, CUBE, strict=True)), numbers, calls.only_at)
    return lowering.outputs(on_a_new_thread(traced, calls.entries, calls.outputs), leaves), lowering.constants


@lru_cache(maxsize=256)
def _forward_program(calls: _Calls, reduction: Reduction, with_bias: bool, with_winners: bool) -> Program:
    (value,), constants = _lowered(calls)
    if any(expr.op == "reduce" for expr in walk([value])):
        raise ValueError("op must be elementwise, but it sums")
    if reduction == Reduction.LOGSUMEXP:
        peak = reduced(value, Reduced(Reduction.MAX, Axis.FEATURE), Y)
        peak = where(abs(peak).eq(torch.inf), 0, peak)
        total = reduced((value - peak).apply("exp"), Reduced(Reduction.SUM, Axis.FEATURE), Y)
        # Not rounded to a half type: the derivatives are worked out from it.
        return program_of((X, WEIGHT), [Output(total.apply("log") + peak, Y)], constants)
    y, inputs = reduced(value, Reduced(reduction, Axis.FEATURE), Y), [X, WEIGHT, (Axis.OUTPUT,)]
    y = y + operand(2, y.dtype, inputs[2]) if with_bias else y
    return program_of(inputs[: 2 + with_bias], [Output(y, Y, 0, with_winners)], constants)


@lru_cache(maxsize=256)
def _pullback_program(calls: _Calls, positions: tuple[int, ...]) -> Program:
    values, constants = _lowered(calls)
    outputs = [Output(value, calls.inputs[at], at) for value, at in zip(values, positions, strict=True)]
    return program_of(calls.inputs, outputs, constants)
