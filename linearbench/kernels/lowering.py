"""A program's ATen calls, spelled in the few primitives that every kernel language has."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from linearbench.kernels.program import nodes

# (primitive, arguments...), where an argument is the index of an earlier step. Leaves hold a value:
# ("operand", position), ("constant", position), ("literal", number). The last step is the result.
Steps = tuple[tuple[Any, ...], ...]

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LOGICAL = (*COMPARISONS, "and", "or")


class _Value:
    """A step under construction. Numbers and truth values convert to each other as in torch."""

    def __init__(self, steps: list[tuple[Any, ...]], *step: Any):
        self.steps, self.is_truth, self.index = steps, step[0] in _LOGICAL, len(steps)
        steps.append(step)

    def number(self, value: Any) -> "_Value":
        if not isinstance(value, _Value):
            return _Value(self.steps, "literal", float(value))
        return value.where(1, 0) if value.is_truth else value

    def truth(self) -> "_Value":
        return self if self.is_truth else self.apply("ne", 0)

    def apply(self, primitive: str, *others: Any) -> "_Value":
        return _Value(self.steps, primitive, *(self.number(item).index for item in (self, *others)))

    def logical(self, primitive: str, other: "_Value") -> "_Value":
        return _Value(self.steps, primitive, self.truth().index, other.truth().index)

    def where(self, yes: Any, no: Any) -> "_Value":
        return _Value(self.steps, "where", self.truth().index, self.number(yes).index, self.number(no).index)

    def __add__(self, other: Any) -> "_Value":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "_Value":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "_Value":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "_Value":
        return self.apply("div", other)


def _extreme(comparison: str) -> Callable[..., _Value]:
    """maximum or minimum; a NaN on either side wins. One instruction if `b` is a constant."""

    def extreme(a: _Value, other: Any) -> _Value:
        b = a.number(other)
        return b.apply("ne", b).where(b, b.apply(comparison, a).where(b, a))

    return extreme


_maximum, _minimum = _extreme("gt"), _extreme("lt")


def _clamp(a: _Value, min: Any = None, max: Any = None) -> _Value:
    a = a if min is None else _maximum(a, min)
    return a if max is None else _minimum(a, max)


def _power(a: _Value, exponent: Any) -> _Value:
    if exponent == 0:
        return a.number(1)
    if exponent in (1, 2, 3, 4):
        return a if exponent == 1 else _power(a, exponent - 1) * a
    if exponent in (-1, -2, -3, -0.5):
        return a.number(1) / _power(a, -exponent)
    if exponent == 0.5:
        return a.apply("sqrt")
    raise NotImplementedError("pow with this exponent")


def _scaled(a: _Value, alpha: Any) -> _Value:
    return a if alpha == 1 else a * alpha


def _add(a: _Value, b: Any, alpha: Any = 1) -> _Value:
    if a.is_truth and getattr(b, "is_truth", False):
        return a.logical("or", b)
    return a + _scaled(a.number(b), alpha)


def _divide(a: _Value, b: Any, rounding_mode: str | None = None) -> _Value:
    if rounding_mode:
        raise NotImplementedError("div with rounding")
    return a / b


def _on_truths(rule: Callable[..., _Value]) -> Callable[..., _Value]:
    def checked(*arguments: Any) -> _Value:
        if not all(getattr(argument, "is_truth", False) for argument in arguments):
            raise NotImplementedError("bitwise operation on integers")
        return rule(*arguments)

    return checked


def _mapped(primitive: str) -> Callable[..., _Value]:
    return lambda a, *others: a.apply(primitive, *others)


_RULES: dict[str, Callable[..., _Value]] = {
    **{name: _mapped(name) for name in (*COMPARISONS, "mul", "neg", "abs", "sqrt", "floor", "exp")},
    "sign": _mapped("sign"),
    "sgn": _mapped("sign"),
    "add": _add,
    "sub": lambda a, b, alpha=1: a - _scaled(a.number(b), alpha),
    "rsub": lambda a, b, alpha=1: a.number(b) - _scaled(a, alpha),
    "div": _divide,
    "reciprocal": lambda a: _power(a, -1),
    "rsqrt": lambda a: _power(a, -0.5),
    "pow": _power,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "hardtanh": lambda a, low=-1, high=1: _clamp(a, low, high),
    "relu": lambda a: _maximum(a, 0),
    "leaky_relu": lambda a, slope=0.01: a.apply("gt", 0).where(a, a * slope),
    "sigmoid": lambda a: a.number(1) / (a.apply("neg").apply("exp") + 1),
    "where": lambda condition, a, b: condition.where(a, b),
    "masked_fill": lambda a, condition, value: condition.where(value, a),
    "isnan": lambda a: a.apply("ne", a),
    "logical_and": lambda a, b: a.logical("and", b),
    "logical_or": lambda a, b: a.logical("or", b),
    "logical_not": lambda a: a.apply("eq", 0),
    "bitwise_and": _on_truths(lambda a, b: a.logical("and", b)),
    "bitwise_or": _on_truths(lambda a, b: a.logical("or", b)),
    "bitwise_not": _on_truths(lambda a: a.apply("eq", 0)),
    "threshold_backward": lambda g, a, threshold: a.apply("le", threshold).where(0, g),
    "leaky_relu_backward": lambda g, a, slope, is_result: a.apply("gt", 0).where(g, g * slope),
    "sigmoid_backward": lambda g, y: g * (y.number(1) - y) * y,
    "hardtanh_backward": lambda g, a, low, high: (
        a.apply("le", low).logical("or", a.apply("ge", high)).where(0, g)
    ),
}


@lru_cache(maxsize=256)
def lower(text: str, dtype: torch.dtype) -> Steps | str:
    """The program as primitive steps, or the reason why the kernels cannot take it."""
    steps: list[tuple[Any, ...]] = []
    values: list[_Value] = []
    zero = _Value(steps, "literal", 0.0)

    def resolve(argument: Any) -> Any:
        match argument:
            case {"node": index}:
                return values[index]
            case {"constant": index}:
                return _Value(steps, "constant", index)
            case {"dtype": name}:
                return getattr(torch, name)
        return argument

    try:
        for name, arguments, keywords in nodes(text):
            args, name = [resolve(argument) for argument in arguments], name.partition(".")[0]
            if name == "operand":
                values.append(_Value(steps, "operand", args[0]))
            elif name in ("scalar", "cast") and args[1] == torch.bool:
                is_truth = getattr(args[0], "is_truth", False)
                values.append(args[0] if is_truth else zero.number(args[0]).truth())
            elif name == "scalar" or (name == "cast" and (args[1] == dtype or args[0].is_truth)):
                values.append(zero.number(args[0]))
            elif name in _RULES:
                first = args[0] if isinstance(args[0], _Value) else zero.number(args[0])
                values.append(_RULES[name](first, *args[1:], **{k: resolve(v) for k, v in keywords.items()}))
            else:
                raise NotImplementedError(name)
    except NotImplementedError as error:
        return f"the kernels have no {error}"
    return tuple(steps[: zero.number(values[-1]).index + 1])


def identity(reduce: str) -> float:
    return {"sum": 0.0, "max": -math.inf, "min": math.inf}[reduce]
