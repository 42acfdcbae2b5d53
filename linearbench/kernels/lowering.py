"""A graph of core ATen calls, as expressions. torch has already decomposed everything else."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from linearbench.kernels.expression import COMPARISONS, FLOATS, Axis, Expr, literal, node, where
from linearbench.kernels.problem import Reduction

aten = torch.ops.aten
_LITERALS = (0, 1, -1, 2, 0.5)  # worth compiling in; any other number may be about to change
_LARGEST_UNROLLED_POWER = 16
_SAME_VALUES = {"alias", "clone", "detach", "lift_fresh_copy", "expand", "permute", "squeeze", "unsqueeze"}
_SAME_VALUES |= {"_to_copy", "convert_element_type", "scalar_tensor"}  # in another dtype


class Reduced(NamedTuple):
    """The detail of a "reduce" node. `program` cuts an expression at these, so no back end sees one."""

    reduction: Reduction
    over: Axis
    only_at: int | None = None


def reduced(term: Expr, how: Reduced, kept: Sequence[Axis]) -> Expr:
    return node("reduce", term.dtype, (term,), how, kept)


class Lowering:
    """Reads a graph that was traced with a different size for each axis, so that a size names its axis."""

    def __init__(self, axis_of_size: dict[int, Axis], first_number: int, only_at: int | None):
        self._axis_of_size, self._first_number, self._only_at = axis_of_size, first_number, only_at
        self._values: dict[fx.Node, Expr] = {}
        self.constants: list[float] = []  # the values of the numbers from `first_number` on

    def outputs(self, graph: fx.Graph, inputs: Sequence[Expr]) -> list[Expr]:
        self._values |= zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        for call in graph.nodes:
            if call.op == "call_function":
                self._axes(call)
                self._values[call] = self._call(call)
        return [self._values[output] for output in graph.output_node().args[0]]  # type: ignore[index, union-attr]

    def _call(self, call: fx.Node) -> Expr:
        name, dtype, args = _name(call), _example(call).dtype, call.args
        if name in _SAME_VALUES or (name in ("view", "slice") and self._keeps_axes(call)):
            return self._argument(args[0], dtype)
        if name in ("copy", "full", "full_like", "fill"):
            return self._argument(args[1], dtype)
        if name in ("empty", "empty_permuted", "empty_strided"):  # about to be filled
            return literal(0, dtype)
        if name == "index_put" and _fills_a_mask(call):
            return where(
                self._argument(call.all_input_nodes[1], torch.bool),
                *(self._argument(args[n], dtype) for n in (2, 0)),
            )
        if name == "sum":
            return self._sum(call)
        if torch.Tag.pointwise not in call.target.tags and name not in _FLOAT_RULES:  # type: ignore[union-attr]
            raise _not_elementwise(call)
        return self._special_case(call) or self._by_rule(call) or self._opaque(call)

    def _special_case(self, call: fx.Node) -> Expr | None:
        """A small power is a few products. Its derivative's factor is compiled in, and can leave a sum."""
        dtype = _example(call).dtype
        if dtype not in FLOATS or not isinstance(number := call.args[-1], int | float):
            return None
        if call.target is aten.pow.Tensor_Scalar:
            return _unrolled_power(self._argument(call.args[0], dtype), number)
        if call.target is aten.mul.Scalar and number in range(_LARGEST_UNROLLED_POWER + 1):
            return self._argument(call.args[0], dtype) * number
        return None

    def _by_rule(self, call: fx.Node) -> Expr | None:
        name, dtype = _name(call), _computed_in(call)
        rule = _RULES_BY_DTYPE.get(dtype, {}).get(name)
        if rule is None or call.kwargs.keys() - {"alpha"}:
            return None
        types = [torch.bool if name == "where" else dtype, *[dtype] * (len(call.args) - 1)]
        pairs = zip(call.args, types, strict=True)
        args = [None if arg is None else self._argument(arg, own) for arg, own in pairs]
        return rule(*args, **{key: self._argument(value, dtype) for key, value in call.kwargs.items()})

    def _argument(self, value: Any, dtype: torch.dtype) -> Expr:
        if isinstance(value, fx.Node):
            if value.op == "get_attr":  # a number that a decomposition made a tensor of
                return self._argument(getattr(value.graph.owning_module, str(value.target)).item(), dtype)
            return self._values[value].to(dtype)
        if value in _LITERALS or not math.isfinite(value) or float(value) != value:
            return literal(value, dtype)
        if value not in self.constants:
            self.constants.append(value)
        return node("number", dtype, detail=self._first_number + self.constants.index(value))

    def _sum(self, call: fx.Node) -> Expr:
        source, dims = call.all_input_nodes[0], call.args[1] if len(call.args) > 1 else None
        shape, kept = _example(source).shape, self._axes(source)
        kept += [Axis.FEATURE] * (1 in self._axis_of_size)  # a single feature does not show in a shape
        total = self._argument(source, _example(call).dtype)
        for size in (shape[dim] for dim in dims or range(len(shape))):  # type: ignore[index, union-attr]
            if size > 1:
                only_at = self._only_at if len(kept) == 3 else None
                kept.remove(self._axis_of_size[size])
                total = reduced(total, Reduced(Reduction.SUM, self._axis_of_size[size], only_at), kept)
        return total

    def _opaque(self, call: fx.Node) -> Expr:
        """The same call, with each argument's dtype and whether it has dimensions, as promotion needs."""
        sources = call.all_input_nodes

        def encoded(source: fx.Node) -> dict[str, Any]:
            return {"argument": sources.index(source), "scalar": _example(source).dim() == 0}

        text = json.dumps([str(call.target), *fx.map_arg((call.args, call.kwargs), encoded)])
        args = tuple(self._argument(source, _example(source).dtype) for source in sources)
        return node("aten", _example(call).dtype, args, text)

    def _axes(self, call: fx.Node) -> list[Axis]:
        if not isinstance(call.meta.get("val"), Tensor):
            raise _not_elementwise(call)
        sizes = [size for size in _example(call).shape if size != 1]
        if len(set(sizes)) < len(sizes) or not set(sizes) <= self._axis_of_size.keys():
            raise _not_elementwise(call)
        return [self._axis_of_size[size] for size in sizes]

    def _keeps_axes(self, call: fx.Node) -> bool:
        source = call.all_input_nodes[0]
        return self._axes(call) == self._axes(source) and _example(call).dtype == _example(source).dtype


def _name(call: fx.Node) -> str:
    return call.target.overloadpacket.__name__  # type: ignore[union-attr]


def _example(call: fx.Node) -> Tensor:
    return call.meta["val"]


def _not_elementwise(call: fx.Node) -> ValueError:
    return ValueError(f"op must be elementwise, but it calls {call.target}")


def _fills_a_mask(call: fx.Node) -> bool:
    """Whether it is `tensor[mask] = number`."""
    examples: Any = fx.map_arg(call.args, _example)
    tensor, indices, value, *accumulates = examples
    is_one_mask = [getattr(index, "dtype", None) for index in indices] == [torch.bool]
    return is_one_mask and indices[0].shape == tensor.shape and value.numel() == 1 and not any(accumulates)


def _computed_in(call: fx.Node) -> torch.dtype:
    """The dtype that torch converts the arguments to."""
    examples = [_example(arg) if isinstance(arg, fx.Node) else arg for arg in call.args]
    if _name(call) in COMPARISONS:
        return torch.result_type(*examples)  # type: ignore[arg-type]
    if _name(call) in ("isnan", "isinf"):
        return _example(call.all_input_nodes[0]).dtype
    return _example(call).dtype


def _unrolled_power(x: Expr, exponent: float) -> Expr | None:
    if exponent in (0.5, -0.5):
        return x.apply("sqrt") if exponent > 0 else x.like(1) / x.apply("sqrt")
    if abs(exponent) > _LARGEST_UNROLLED_POWER or exponent % 1:
        return None
    if exponent < 0:  # the reciprocal first, so that nothing overflows on the way
        return _unrolled_power(x.like(1) / x, -exponent)
    power = x.like(1)
    for bit in f"{int(exponent):b}":
        power = power * power * (x if bit == "1" else 1)
    return power


def _add(a: Expr, b: Expr, alpha: Expr | float = 1) -> Expr:
    return a | (b & alpha) if a.dtype == torch.bool else a + b * alpha  # type: ignore[operator]


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def _shrink_backward(grad: Expr, x: Expr, edge: Expr) -> Expr:
    """torch has no decomposition of it."""
    return where(abs(x).apply("le", edge), 0, grad)


def _applies(op: str) -> Callable[..., Expr]:
    return lambda first, *others: first.apply(op, *others)


_BITWISE = ("and", "or", "xor", "not")
_RULES: dict[str, Callable[..., Expr]] = {
    **{name: _applies(name) for name in (*COMPARISONS, "abs", "sign", "maximum", "minimum")},
    **{f"{kind}_{name}": _applies(f"bitwise_{name}") for kind in ("bitwise", "logical") for name in _BITWISE},
    "add": _add,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "mul": lambda a, b: a & b if a.dtype == torch.bool else a * b,
    "neg": lambda x: -x,
    "where": where,
    "clamp": _clamp,
    "relu": lambda x: x.apply("maximum", 0),
    "isnan": lambda x: x.ne(x),
}
_ON_TRUTHS = {"add", "mul", "where", "eq", "ne", *(name for name in _RULES if name.endswith(_BITWISE))}
_FLOAT_RULES: dict[str, Callable[..., Expr]] = {
    **{
        name: _applies(name) for name in ("div", "sqrt", "floor", "ceil", "round", "trunc", "copysign", "pow")
    },
    **{name: _applies(name) for name in ("exp", "exp2", "expm1", "sigmoid", "tanh", "cosh", "sinh", "erf")},
    **{name: _applies(name) for name in ("log", "log2", "log10", "log1p", "sin", "cos", "tan")},
    "reciprocal": lambda x: x.like(1) / x,
    "rsqrt": lambda x: x.like(1) / x.apply("sqrt"),
    "softshrink_backward": _shrink_backward,
    "hardshrink_backward": _shrink_backward,
    "isinf": lambda x: abs(x).eq(math.inf),
}
_RULES_BY_DTYPE = {
    torch.bool: {name: _RULES[name] for name in _ON_TRUTHS},
    **dict.fromkeys((torch.int32, torch.int64), _RULES),
    **dict.fromkeys(FLOATS, _RULES | _FLOAT_RULES),
}
