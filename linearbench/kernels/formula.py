"""An op, as the programs of its reductions and of their derivatives. Autograd finds the derivatives."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from linearbench.kernels import torch_private
from linearbench.kernels.apart import apart, on_a_new_thread
from linearbench.kernels.expression import CUBE, WEIGHT, Axes, Axis, Expr, X, Y, node, operand, walk, where
from linearbench.kernels.lowering import Lowering, Reduced, reduced
from linearbench.kernels.problem import Reduction
from linearbench.kernels.program import Output, Program, program_of
from linearbench.kernels.recording import Boundary, Earlier, Entries, Input, Recording, traced

Op = Callable[[Tensor, Tensor], Tensor]

_WINNERS = 2  # their place among the inputs of a max's or min's total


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
    default_dtype: torch.dtype  # of a boolean times a float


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
        entries, sizes = tuple(self._recording.entries), (len(x), *weight.shape)
        return _Calls(entries, sizes, axes, outputs, self._only_at, torch.get_default_dtype())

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
        # As edges, not tensors, with which `grad` would take the boundary down while it runs.
        live = [(get_gradient_edge(y.tensor), grad.tensor) for y, grad in pairs if y.tensor.requires_grad]
        sources = [self.inputs[position] for position in positions]
        edges = [get_gradient_edge(source.tensor) for source in sources]
        with recording, Boundary(recording, in_backward=True):
            grads: Sequence[Tensor | None] = [None] * len(sources)
            if live:
                ends, given = zip(*live, strict=True)
                grads = torch.autograd.grad(ends, edges, given, create_graph=True, allow_unused=True)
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
            with Boundary(recording), torch.set_grad_enabled(differentiable):
                value = op(x, weight)
            if not isinstance(value, Tensor) or value.shape not in (x.shape, weight.shape, tuple(sizes)):
                raise ValueError("op must be elementwise: it must return a tensor of its arguments' shape")
            if value.is_complex():
                raise ValueError("op must return real numbers")
            self._value = value.to(dtype).expand(sizes)
        self._recording, self.numbers = recording, recording.numbers
        self.cube = Formula(recording, [StandIn(x, X), StandIn(weight, WEIGHT)], [StandIn(self._value, CUBE)])
        self.is_repeatable = not recording.drew_random
        self.has_own_backward = recording.has_hooks or bool(_own_functions(self._value))
        self.backward_fault = ""
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._totals: dict[Reduction, Formula] = {}

    def __repr__(self) -> str:
        """jit.trace compares two traces by their text."""
        return f"Term({self.program(Reduction.SUM, False, False).text})"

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
        if self.backward_fault:
            raise ValueError(self.backward_fault)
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
            only_at = None if self.has_own_backward else _WINNERS
        with recording:
            if reduction == Reduction.LOGSUMEXP:
                value = (value - inputs[-1].tensor).exp()
            elif reduction.has_winner and only_at is None:
                value = torch.where(inputs[_WINNERS].tensor == inputs[-1].tensor, value, 0)
            total = value.sum(-1)
        return Formula(recording, inputs, [StandIn(total, Y)], only_at)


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
