"""From the op that a user names or gives to its `Term`, calling it no more often than is needed."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import torch

from linearbench.kernels import torch_private
from linearbench.kernels.apart import apart
from linearbench.kernels.fingerprint import fingerprint
from linearbench.kernels.formula import Op, Term
from linearbench.kernels.problem import Reduction

NAMED_OPS: dict[str, Op] = {
    "product": lambda x, w: x * w,
    "l1": lambda x, w: (x - w).abs(),
    "sqdist": lambda x, w: (x - w).square(),
    "add": lambda x, w: x + w,
}
_READS_SIZES = "op must be elementwise: it may read shape[-1], but no other size"


@dataclass
class _Known:
    """What has been found out about an op so far."""

    term: Term | None = None
    backward_fault: str | None = None  # None until it has been vetted


def term_of(op: str | Op, width: int, dtype: torch.dtype) -> Term:
    """The op is called on stand-ins again, unless nothing that it reads can have changed."""
    if isinstance(op, str):
        return _named(op, dtype)
    differentiable = torch.is_grad_enabled() or torch_private.is_transformed()
    if (identity := fingerprint(op)) is None:
        return apart(_vetted, op, width, dtype, differentiable)
    known = _known(identity, width, dtype, differentiable, torch.get_default_dtype())
    if known.term is None or not known.term.is_repeatable:
        known.term = apart(_vetted, op, width, dtype, differentiable)
    return known.term


@lru_cache(maxsize=512)
def _known(*key: Hashable) -> _Known:
    return _Known()


@cache
def _named(name: str, dtype: torch.dtype) -> Term:
    return apart(Term, NAMED_OPS[name], (2, 3, 4), dtype, True)


def _vetted(op: Op, width: int, dtype: torch.dtype, differentiable: bool) -> Term:
    """The stand-ins' sizes are not the operands', so the op must not depend on them."""
    # Each axis has a size of its own, by which `Lowering` knows it.
    sizes, width = [size for size in (2, 3, 4, 5, 6) if size != width], max(width, 1)
    call = partial(Term, op, dtype=dtype, differentiable=differentiable)
    term = call((*sizes[:2], width))
    known = _known(getattr(op, "__code__", None), term.cube.calls, differentiable)
    if known.backward_fault is None:
        resized, again = call((*sizes[2:4], width)), call((*sizes[:2], width))
        # One that draws numbers differs from itself, and then a difference shows nothing.
        if _forward(again) == _forward(term) != _forward(resized):
            raise ValueError(_READS_SIZES)
        known.backward_fault = ""
        if term.has_own_backward:
            with suppress(Exception):  # it is raised again if a backward is ever asked for
                is_sized = _backward(again) == _backward(call((*sizes[:2], width))) != _backward(resized)
                known.backward_fault = _READS_SIZES if is_sized else ""
    term.backward_fault = known.backward_fault
    return term


def _forward(term: Term) -> tuple[str, str]:
    return term.program(Reduction.SUM, False, False).text, repr(term.numbers)


def _backward(term: Term) -> tuple[str, str]:
    pullback = term.total(Reduction.SUM).pullback((True, True))
    return pullback.program.text, repr(pullback.numbers)
