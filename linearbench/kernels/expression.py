"""The typed, elementwise expression that the CPU, Triton and tile paths share."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any
from weakref import WeakValueDictionary

import torch


class Axis(IntEnum):
    """As in y[batch, row, output] = sum of op(x[batch, row, feature], w[batch, output, feature])."""

    BATCH = 0
    ROW = 1
    OUTPUT = 2
    FEATURE = 3


Axes = tuple[Axis, ...]
X, WEIGHT, Y = (Axis.ROW, Axis.FEATURE), (Axis.OUTPUT, Axis.FEATURE), (Axis.ROW, Axis.OUTPUT)
CUBE = (Axis.ROW, Axis.OUTPUT, Axis.FEATURE)
FLOATS = (torch.float32, torch.float64)
HALF_TYPES = (torch.float16, torch.bfloat16)
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One value for each point of `axes`. Made by `node`, so that equal expressions are one object.

    `op` is the name of an ATen function whose arguments all have one dtype, a helper of `functions`, or:

    | op      | value                                          | detail                  |
    | operand | an element of a tensor, converted to `dtype`   | the tensor's position   |
    | number  | given with each call, so it needs no new code  | its position            |
    | literal | built into the code                            | the value               |
    | total   | a term's reduction, in a `Result.finish`       | the term's position     |
    | cast    | its argument, converted to `dtype`             |                         |
    | aten    | any other elementwise call; only tiles run it  | the call, as JSON       |
    """

    op: str
    dtype: torch.dtype
    args: tuple["Expr", ...]
    detail: Any
    axes: frozenset[Axis]

    def apply(self, op: str, *others: "Expr | float", detail: Any = None) -> "Expr":
        dtype = torch.bool if op in (*COMPARISONS, "differs") else self.dtype
        return node(op, dtype, (self, *map(self.like, others)), detail)

    def like(self, value: "Expr | float") -> "Expr":
        return value if isinstance(value, Expr) else literal(value, self.dtype)

    def to(self, dtype: torch.dtype) -> "Expr":
        return self if dtype == self.dtype else node("cast", dtype, (self,))

    def is_literal(self, value: float) -> bool:
        return self.op == "literal" and self.detail == value

    def eq(self, other: "Expr | float") -> "Expr":
        return self.apply("eq", other)

    def ne(self, other: "Expr | float") -> "Expr":
        return self.apply("ne", other)

    def __lt__(self, other: "Expr | float") -> "Expr":
        return self.apply("lt", other)

    def __gt__(self, other: "Expr | float") -> "Expr":
        return self.apply("gt", other)

    def __add__(self, other: "Expr | float") -> "Expr":
        return self.apply("add", other)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return self.apply("sub", other)

    def __mul__(self, other: "Expr | float") -> "Expr":
        factor = self.like(other)
        return self if factor.is_literal(1) else factor if self.is_literal(1) else self.apply("mul", factor)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return self.apply("div", other)

    def __neg__(self) -> "Expr":
        return self.args[0] if self.op == "neg" else self.apply("neg")

    def __abs__(self) -> "Expr":
        return self.apply("abs")

    def __and__(self, other: "Expr | int") -> "Expr":
        return self.apply("bitwise_and", other)

    def __or__(self, other: "Expr | int") -> "Expr":
        return self.apply("bitwise_or", other)

    def __xor__(self, other: "Expr | int") -> "Expr":
        return self.apply("bitwise_xor", other)


_MADE = WeakValueDictionary[Any, Expr]()


def node(
    op: str,
    dtype: torch.dtype,
    args: tuple[Expr, ...] = (),
    detail: Any = None,
    axes: Iterable[Axis] | None = None,
) -> Expr:
    """Unless `axes` is given, it lies on all its arguments' axes."""
    own = frozenset(axis for arg in args for axis in arg.axes) if axes is None else frozenset(axes)
    # By repr, since 0.0 == -0.0 and nan != nan.
    return _MADE.setdefault((op, dtype, args, repr(detail), own), Expr(op, dtype, args, detail, own))


def literal(value: float, dtype: torch.dtype) -> Expr:
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return node("literal", dtype, detail=kind(value))


def operand(position: int, dtype: torch.dtype, axes: Iterable[Axis]) -> Expr:
    return node("operand", dtype, detail=position, axes=axes)


def where(condition: Expr, yes: Expr | float, no: Expr | float) -> Expr:
    """`yes` or `no` must be an expression, to give the dtype."""
    typed = yes if isinstance(yes, Expr) else no
    assert isinstance(typed, Expr)
    return node("where", typed.dtype, (condition, typed.like(yes), typed.like(no)))


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Each node once, after its arguments. What lies under a `known` node is left out."""
    order: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        expr = pending[-1]
        if missing := [arg for arg in expr.args if arg not in order and expr not in known]:
            pending += missing[::-1]
        else:
            order[pending.pop()] = None
    return list(order)


def rewritten(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, leaves first."""
    done: dict[Expr, Expr] = {}
    for old in walk([root]):
        args = tuple(done[arg] for arg in old.args)
        axes = old.axes if old.op == "reduce" else None
        done[old] = rule(old if args == old.args else node(old.op, old.dtype, args, old.detail, axes))
    return done[root]
