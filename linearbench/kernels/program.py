"""Expressions with reductions in them, cut into steps that a back end can run at any size."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from linearbench.kernels.expression import Axes, Axis, Expr, node, operand, rewritten, walk, where
from linearbench.kernels.problem import Reduction, Result


class Output(NamedTuple):
    value: Expr
    axes: Axes
    stored_as: int | None = None
    with_winners: bool = False


@dataclass(frozen=True, eq=False)
class Program:
    """Its tensors are the inputs, and then those that each step's results add."""

    inputs: tuple[Axes, ...]
    steps: tuple[tuple[Result, ...], ...]
    outputs: tuple[int, ...]  # positions among the tensors
    constants: tuple[float, ...]  # the values of the numbers that follow the caller's

    @cached_property
    def text(self) -> str:
        """As JSON, which is how an exported graph stores it."""
        nodes = walk(expr for step in self.steps for result in step for expr in result.expressions)
        positions = {expr: position for position, expr in enumerate(nodes)}

        def encoded(item: Expr | Result) -> Any:
            return positions[item] if isinstance(item, Expr) else vars(item)

        rows = [[n.op, str(n.dtype).removeprefix("torch."), n.args, n.detail, sorted(n.axes)] for n in nodes]
        return json.dumps([rows, self.inputs, self.steps, self.outputs, self.constants], default=encoded)


@lru_cache(maxsize=256)
def from_text(text: str) -> Program:
    rows, inputs, steps, outputs, constants = json.loads(text)
    nodes: list[Expr] = []
    for op, dtype, args, detail, axes in rows:
        nodes.append(node(op, getattr(torch, dtype), tuple(nodes[i] for i in args), detail, map(Axis, axes)))

    def decoded(axes: list[int], over: int | None, reduction: str, terms: list[Any], **rest: Any) -> Result:
        axis = None if over is None else Axis(over)
        numbered = Result(tuple(map(Axis, axes)), **rest, terms=tuple(terms), over=axis)
        return replace(numbered, reduction=Reduction(reduction)).mapped(nodes.__getitem__)  # type: ignore[arg-type]

    return Program(
        tuple(tuple(map(Axis, axes)) for axes in inputs),
        tuple(tuple(decoded(**result) for result in step) for step in steps),
        tuple(outputs),
        tuple(constants),
    )


def program_of(inputs: Sequence[Axes], outputs: Sequence[Output], constants: Sequence[float]) -> Program:
    """An output is one result if it can be. Otherwise its innermost reductions are stored first."""
    pending, places = dict(enumerate(outputs)), dict[int, range]()
    steps, count = [], len(inputs)
    while pending:
        step: list[Result] = []
        stored: dict[Expr, Expr] = {}
        for index, output in list(pending.items()):
            reductions = _reductions(output.value)
            innermost = [own for own in reductions if _reductions(own) == [own]]
            kinds = {(own.detail, own.axes) for own in reductions}
            if innermost == reductions and len(kinds) <= 1 and all(k[1] == set(output.axes) for k in kinds):
                step.append(_result(pending.pop(index)))
                places[index] = range(count, count + 1 + output.with_winners)
                count = places[index].stop
                continue
            for own in innermost:
                if own not in stored:
                    step.append(_result(Output(own, tuple(sorted(own.axes)))))
                    stored[own], count = operand(count, own.dtype, own.axes), count + 1
        steps.append(tuple(step))
        for index, output in pending.items():
            pending[index] = output._replace(value=_substituted(output.value, stored))
    order = tuple(position for index in sorted(places) for position in places[index])
    return Program(tuple(inputs), tuple(steps), order, tuple(constants))


def _reductions(root: Expr) -> list[Expr]:
    return [expr for expr in walk([root]) if expr.op == "reduce"]


def _substituted(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    return rewritten(root, lambda expr: replacements.get(expr, expr))


def _result(output: Output) -> Result:
    reductions = _reductions(output.value)
    if not reductions:
        return Result(output.axes, output.value, stored_as=output.stored_as)
    how = reductions[0].detail
    terms: dict[Expr, int] = {}
    totals = {}
    for own in reductions:
        factor, term = _factored(own.args[0]) if how.reduction == Reduction.SUM else (1, own.args[0])
        total = node("total", term.dtype, detail=terms.setdefault(term, len(terms)), axes=own.axes)
        totals[own] = total * factor
    return Result(
        output.axes,
        _substituted(output.value, totals),
        tuple(terms),
        how.over,
        how.reduction,
        output.stored_as,
        output.with_winners,
        how.only_at,
    )


def _factored(term: Expr) -> tuple[float, Expr]:
    """A product's signs and small whole factors, which can wait until after the sum, and the rest."""
    if term.op == "literal" and 1 <= abs(term.detail) < math.inf:
        return term.detail, term.like(1)
    if term.op == "neg":
        factor, rest = _factored(term.args[0])
        return -factor, rest
    if term.op == "where" and term.args[1].is_literal(0):  # as in the derivative of relu
        factor, rest = _factored(term.args[2])
        return factor, where(term.args[0], 0, rest)
    if term.op == "mul" and term.args[0] is not term.args[1]:
        (first, left), (second, right) = map(_factored, term.args)
        return first * second, left * right
    return 1, term
