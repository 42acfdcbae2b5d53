"""What the terms of a problem ask of a kernel whose axes have given roles."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch

from linearbench.kernels.cpu.schedule import Roles
from linearbench.kernels.expression import Expr, walk
from linearbench.kernels.problem import Result

_INSTRUCTIONS = {"bitcast": 0, "div": 4, "sqrt": 4}  # in time; any other op counts as one


class Side(NamedTuple):
    """The largest parts of the terms that lie on `depth` and on only one of the tile's axes."""

    parts: tuple[Expr, ...]
    operands: tuple[Expr, ...]
    work: int


class Terms(NamedTuple):
    work: int  # instructions, for one cell at one step
    registers: int  # that one cell keeps
    uses_masks: bool
    held: Side
    swept: Side
    other_operands: tuple[Expr, ...]
    totals_in_tile: int  # vectors, for one cell
    totals_beside: int


@lru_cache(maxsize=256)
def terms_of(results: tuple[Result, ...], roles: Roles) -> Terms:
    roots = [term for result in results for term in result.terms]
    inner: list[Expr] = []
    fixed: set[Expr] = set()
    sides: dict[object, dict[Expr, None]] = {roles.held: {}, roles.swept: {}}
    # A term's last product is a part of its sum.
    pending = [part for root in roots for part in (root.args if root.op == "mul" else [root])]
    while pending:
        expr = pending.pop()
        spanned = expr.axes & sides.keys()
        if roles.depth not in expr.axes:
            fixed.add(expr)
        elif len(spanned) == 1 and expr.dtype == roots[0].dtype:
            sides[min(spanned)][expr] = None
        elif expr not in inner:
            inner.append(expr)
            pending += expr.args

    held, swept = (Side(tuple(parts), _operands(walk(parts)), _work(walk(parts))) for parts in sides.values())
    reducing = sum(len(own.terms) * (1 + own.reduction.has_winner) + 2 * own.with_winners for own in results)
    in_tile = sum(len(own.terms) + own.with_winners for own in results if own.over == roles.depth)
    return Terms(
        work=reducing + _work(inner),
        registers=in_tile + sum(len(expr.axes) == 2 for expr in fixed),
        uses_masks=results[0].with_winners or any(e.dtype == torch.bool and len(e.axes) == 3 for e in inner),
        held=held,
        swept=swept,
        other_operands=_operands(inner),
        totals_in_tile=in_tile,
        totals_beside=sum(len(own.terms) for own in results if own.over == roles.held),
    )


def _operands(nodes: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(expr for expr in nodes if expr.op == "operand")


def _work(nodes: Iterable[Expr]) -> int:
    return sum(_INSTRUCTIONS.get(expr.op, 1) for expr in nodes if expr.args)
