"""The operator that torch.compile and torch.export get for a named op. They cannot trace a jvp."""

from typing import Any

import torch
from torch import Tensor

from linearbench.kernels import operators, torch_private
from linearbench.kernels.derivatives import Reduce
from linearbench.kernels.expression import computed_in
from linearbench.kernels.ops import term_of
from linearbench.kernels.problem import Reduction

operators.LIBRARY.define(
    "reduce(Tensor x, Tensor weight, Tensor? bias, str op, str reduce, bool with_winners) -> (Tensor, Tensor)"
)


def reduce(x: Tensor, weight: Tensor, bias: Tensor | None, op: str, reduce: str) -> tuple[Tensor, ...]:
    """(y, winners for a max or min)."""
    has_winner = reduce in ("max", "min")
    return torch.ops.linearbench.reduce(x, weight, bias, op, reduce, has_winner)[: 1 + has_winner]


def _arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, op: str, reduce: str, with_winners: bool
) -> Any:
    return x, weight, bias, term_of(op, 0, computed_in(x.dtype)), Reduction(reduce), with_winners


@torch_private.never_compiled
def _run(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor]:
    operators.require_no_tangents()
    if any(other is not None and other.dtype != x.dtype for other in (weight, bias)):
        raise RuntimeError("expected tensors of the same dtype")
    with torch.no_grad():
        y, *winners = Reduce.forward(*_arguments(x, weight, bias, *settings))
    return y, winners[0] if winners else x.new_empty(0, dtype=torch.int32)


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, op: str, reduce: str, with_winners: bool) -> Any:
    shape = *x.shape[:-1], weight.shape[-2]
    y = x.new_empty(shape, dtype=computed_in(x.dtype) if reduce == Reduction.LOGSUMEXP else x.dtype)
    return y, x.new_empty(shape if with_winners else (0,), dtype=torch.int32)


def _context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    Reduce.setup_context(ctx, _arguments(*inputs), output)


operators.LIBRARY.impl("reduce", _run, "CompositeExplicitAutograd")
torch.library.register_fake("linearbench::reduce", _fake, lib=operators.LIBRARY)
torch.library.register_autograd(
    "linearbench::reduce", Reduce.backward, setup_context=_context, lib=operators.LIBRARY
)
