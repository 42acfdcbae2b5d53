"""Any problem on any device, in plain torch, one bounded tile at a time."""

import itertools
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from linearbench.kernels.expression import Axis, Expr, walk
from linearbench.kernels.problem import Array, Launch, Problem, Reduction, Result

_BYTES = 8 << 20  # for all of an expression's values in one tile

Tile = dict[Axis, range]


def prepare(problem: Problem) -> Launch:
    return partial(_run, problem)


def finish(
    problem: Problem,
    result: Result,
    operands: Sequence[Tensor],
    totals: Sequence[Tensor],
    output: Tensor,
    numbers: Sequence[float],
) -> None:
    """Fill a small output from totals that are laid out as it is."""
    views = [_on_all_axes(t, array, problem) for t, array in zip(operands, problem.operands, strict=True)]
    target, *totals = (_on_all_axes(t, problem.outputs(result)[0], problem) for t in (output, *totals))
    target.copy_(_evaluated([result.finish], views, numbers, totals)[0])


def _run(
    problem: Problem, operands: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[float]
) -> bool:
    views = [_on_all_axes(t, array, problem) for t, array in zip(operands, problem.operands, strict=True)]
    remaining = iter(outputs)
    for result in problem.results:
        targets = [_on_all_axes(next(remaining), array, problem) for array in problem.outputs(result)]
        steps = _tile_sizes(problem, result)
        for tile in _tiles(problem, (Axis.BATCH, *result.axes), steps):
            totals, winners = list[Tensor](), list[Tensor]()
            if result.over is not None:
                pieces = (tile | piece for piece in _tiles(problem, [result.over], steps))
                reducer = _summed if result.reduction == Reduction.SUM else _best
                totals, winners = reducer(result, pieces, views, numbers)
            (value,) = _evaluated([result.finish], [_part(view, tile) for view in views], numbers, totals)
            for target, part in zip(targets, (value, *winners), strict=False):
                _part(target, tile).copy_(part)
    return True


def _summed(
    result: Result, pieces: Iterator[Tile], views: Sequence[Tensor], numbers: Sequence[float]
) -> tuple[list[Tensor], list[Tensor]]:
    assert result.over is not None
    totals: list[Tensor] = []
    for piece in pieces:
        parts, shape = [_part(view, piece) for view in views], _shape(piece)
        kept = [1 if axis == result.over else size for axis, size in enumerate(shape)]
        totals = totals or [views[0].new_zeros(kept, dtype=term.dtype) for term in result.terms]
        if result.only_at is None:
            for total, value in zip(totals, _evaluated(result.terms, parts, numbers), strict=True):
                total += value.expand(shape).sum(result.over, keepdim=True)
            continue
        winners = parts[result.only_at].long().expand(*shape[:-1], 1)
        used = {
            expr.detail for expr in walk(result.terms) if expr.op == "operand" and Axis.FEATURE in expr.axes
        }
        picked = [
            part.expand(shape).gather(-1, winners) if i in used else part for i, part in enumerate(parts)
        ]
        for total, value in zip(totals, _evaluated(result.terms, picked, numbers), strict=True):
            if result.over == Axis.FEATURE:
                total += value
            else:
                spread = (t.expand(winners.shape).transpose(result.over, -1) for t in (winners, value))
                total.scatter_add_(-1, *spread)
    return totals, []


def _best(
    result: Result, pieces: Iterator[Tile], views: Sequence[Tensor], numbers: Sequence[float]
) -> tuple[list[Tensor], list[Tensor]]:
    assert result.over is not None
    (whole,) = pieces
    values = _evaluated(result.terms, [_part(view, whole) for view in views], numbers)
    pick = torch.max if result.reduction == Reduction.MAX else torch.min
    found = [pick(value.expand(_shape(whole)), result.over, keepdim=True) for value in values]
    return [own.values for own in found], [found[0].indices]


def _evaluated(
    roots: Sequence[Expr], operands: Sequence[Tensor], numbers: Sequence[float], totals: Sequence[Tensor] = ()
) -> list[Tensor]:
    values: dict[Expr, Tensor] = {}
    for expr in walk(roots):
        args = [values[arg] for arg in expr.args]
        if expr.op in ("operand", "total"):
            value = (operands if expr.op == "operand" else totals)[expr.detail]
        elif expr.op in ("number", "literal"):
            number = numbers[expr.detail] if expr.op == "number" else expr.detail
            value = torch.tensor(
                [number], dtype=torch.int64 if isinstance(number, int) else torch.float64, device="cpu"
            )
        elif expr.op == "aten":
            value = _opaque_call(expr.detail, args)
        else:
            value = args[0] if expr.op == "cast" else getattr(torch, expr.op)(*args)
        values[expr] = value.to(expr.dtype).to(operands[0].device)
    return [values[root] for root in roots]


def _opaque_call(text: str, values: Sequence[Tensor]) -> Tensor:
    def decoded(item: dict[str, Any]) -> Any:
        if "argument" not in item:
            return item
        value = values[item["argument"]]
        return value.reshape(()) if item["scalar"] and value.numel() == 1 else value

    name, args, kwargs = json.loads(text, object_hook=decoded)
    namespace, packet, overload = name.split(".")
    return torch.atleast_1d(
        getattr(getattr(getattr(torch.ops, namespace), packet), overload)(*args, **kwargs)
    )


def _tile_sizes(problem: Problem, result: Result) -> dict[Axis, int]:
    """Halve the longest side until a tile fits."""
    steps = {axis: problem.sizes[axis] for axis in Axis if axis in (Axis.BATCH, *result.axes, result.over)}
    nodes = walk(result.expressions)
    room = _BYTES // sum((8, *(expr.dtype.itemsize for expr in nodes)))
    whole = (
        Axis.FEATURE if result.only_at is not None else result.over if result.reduction.has_winner else None
    )
    free = [axis for axis in steps if axis != whole]

    def elements() -> int:
        if result.only_at is None:
            return torch.Size(steps.values()).numel()
        kept = torch.Size(steps[axis] for axis in (Axis.BATCH, *result.axes)).numel()
        return max(kept, torch.Size(steps[axis] for axis in free).numel())

    while elements() > room and steps[longest := max(free, key=steps.__getitem__)] > 1:
        steps[longest] = -(-steps[longest] // 2)
    return steps


def _tiles(problem: Problem, axes: Sequence[Axis], steps: dict[Axis, int]) -> Iterator[Tile]:
    wholes = {axis: range(problem.sizes[axis]) for axis in axes}
    spans = [[whole[i : i + steps[axis]] for i in whole[:: steps[axis]]] for axis, whole in wholes.items()]
    return (dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*spans))


def _shape(tile: Tile) -> list[int]:
    return [len(tile[axis]) if axis in tile else 1 for axis in Axis]


def _on_all_axes(tensor: Tensor, array: Array, problem: Problem) -> Tensor:
    shape = [size if stride else 1 for size, stride in zip(problem.sizes, array.strides, strict=True)]
    return tensor.detach().as_strided(shape, array.strides)


def _part(view: Tensor, tile: Tile) -> Tensor:
    for axis, span in tile.items():
        if view.shape[axis] > len(span):
            view = view.narrow(axis, span.start, len(span))
    return view
