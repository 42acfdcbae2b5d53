"""One elementwise ATen call, as an expression in those of its arguments. torch decomposes it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from linearbench.kernels.apart import on_a_new_thread
from linearbench.kernels.expression import Axis, Expr, computed_in, literal, operand, rewritten, walk
from linearbench.kernels.lowering import Lowering
from linearbench.kernels.recording import Call, Earlier, Exact, Input, traced


def applied(call: fx.Node, arguments: Sequence[Expr]) -> Expr | None:
    """`arguments` are those of `call.all_input_nodes`. None if the call is not elementwise."""
    sources = call.all_input_nodes
    examples = [source.meta["val"] for source in sources]
    inputs = [
        Input((2,) if getattr(own, "ndim", 0) else (), arg.dtype, False)
        for own, arg in zip(examples, arguments, strict=True)
    ]

    def encoded(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(encoded, value))
        return Earlier(sources.index(value)) if isinstance(value, fx.Node) else Exact(value, repr(value))

    # A size that is a symbol comes as a tensor, which takes another overload.
    function: Any = call.target
    function = function if all(isinstance(own, Tensor) for own in examples) else function.overloadpacket
    keywords = tuple((name, encoded(value)) for name, value in call.kwargs.items())
    template = _template((*inputs, Call(function, encoded(call.args), keywords)), torch.get_default_dtype())
    if template is None:
        return None
    value = rewritten(template, lambda expr: arguments[expr.detail] if expr.op == "operand" else expr)
    is_exact = template.op in ("neg", "abs", "sign") and template.args[0].op == "operand"
    return value if is_exact else rounded(value, call.meta["val"].dtype)


def rounded(value: Expr, dtype: torch.dtype) -> Expr:
    """A half type is held in float32, with the value that torch would have stored."""
    return value.to(dtype).to(computed_in(dtype))


@lru_cache(maxsize=1024)
def _template(entries: tuple[Any, ...], default_dtype: torch.dtype) -> Expr | None:
    """A call that reads a size, as the backward of a mean does, is not elementwise."""
    *inputs, call = entries
    found = _traced(inputs, call, 2)
    return found if found is _traced(inputs, call, 3) else None


def _traced(inputs: Sequence[Input], call: Call, length: int) -> Expr | None:
    entries = (*(own._replace(shape=(length,) * len(own.shape)) for own in inputs), call)
    operands = [operand(position, own.dtype, ()) for position, own in enumerate(inputs)]
    lowering = Lowering({length: Axis.FEATURE}, 0, None)
    try:
        (value,) = lowering.outputs(on_a_new_thread(traced, entries, [Earlier(len(inputs))]), operands)
    except (ValueError, RuntimeError, IndexError, TypeError):  # it needs more dimensions, or is refused
        return None
    if any(expr.op == "reduce" for expr in walk([value])):
        return None
    return rewritten(
        value, lambda e: literal(lowering.constants[e.detail], e.dtype) if e.op == "number" else e
    )
