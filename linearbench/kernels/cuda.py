"""The Triton kernel: out[i, j] = reduce over k of f(a[i, k], b[k, j], c[i, j]), as on the CPU."""

import hashlib
import linecache
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from linearbench.kernels.lowering import COMPARISONS, Steps, identity
from linearbench.kernels.program import X, Y

BLOCK = 64

_PRIMITIVES = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in COMPARISONS.items()},
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{name: f"tl.{name}({{}})" for name in ("abs", "sqrt", "floor", "exp")},
    "sign": "({0} > 0).to(a.dtype) - ({0} < 0).to(a.dtype)",
    "where": "tl.where({}, {}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
}


@triton.jit
def reduce_kernel(  # type: ignore[no-untyped-def]
    a_ptr, b_ptr, c_ptr, constants, out_ptr, winners_ptr, rows, columns, depth, a_i, a_k, b_k, b_j,
    TERM: tl.constexpr, REDUCE: tl.constexpr, START: tl.constexpr, TRACK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(columns, BLOCK)
    i = (tl.program_id(0) // across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (i < rows) & (j < columns)
    c = tl.load(c_ptr + i * columns + j, mask=inside, other=0)
    total = tl.full((BLOCK, BLOCK), START, c.dtype)
    winner = tl.zeros((BLOCK, BLOCK), tl.int32)
    a_next, b_next = a_ptr + i * a_i, b_ptr + j * b_j
    k = 0
    while k < depth:  # Triton 3.5's interpreter cannot run `range(depth)` beside NumPy 2.4
        a = tl.load(a_next, mask=i < rows, other=0)
        b = tl.load(b_next, mask=j < columns, other=0)
        a_next, b_next = a_next + a_k, b_next + b_k
        value = TERM(a, b, c, constants)
        if REDUCE == "sum":
            total += value
        else:
            beats = value > total if REDUCE == "max" else value < total
            wins = (total == total) & (beats | (value != value))
            total = tl.where(wins, value, total)
            winner = tl.where(wins, k, winner)
        k += 1
    tl.store(out_ptr + i * columns + j, total, mask=inside)
    if TRACK:
        tl.store(winners_ptr + i * columns + j, winner, mask=inside)


def run(
    steps: Steps,
    constants: Sequence[float],
    operands: Sequence[Tensor],
    bias: Tensor | None,
    axes: str,
    reduce: str,
    out: Tensor,
    winners: Tensor | None,
) -> None:
    """Fill `out`, which lies on `axes`, from contiguous (x, weight) or (x, weight, grad_y)."""
    x, weight = operands[:2]
    if axes == Y:  # both are copied so that a warp's loads at one k are neighbours
        roles, a, b, c = "ab", x.T.contiguous().T, weight.T.contiguous(), out
    elif axes == X:
        roles, a, b, c = "cba", operands[2].T.contiguous().T, weight, x
    else:
        roles, a, b, c = "bca", operands[2].T, x, weight
    rows, columns = out.shape
    grid = (triton.cdiv(rows, BLOCK) * triton.cdiv(columns, BLOCK),)
    values = out.new_tensor(constants) if constants else out
    with torch.cuda.device(out.device) if out.is_cuda else nullcontext():
        reduce_kernel[grid](
            *(a, b, c, values, out, out if winners is None else winners),
            *(rows, columns, a.shape[1], *a.stride(), *b.stride()),
            *(term_function(steps, roles), reduce, identity(reduce), winners is not None, BLOCK),
        )
    if bias is not None:
        out.add_(bias)


@lru_cache(maxsize=256)
def term_function(steps: Steps, roles: str) -> Any:
    """The steps as a Triton function of (a, b, c, constants)."""
    lines = []
    for index, (name, *args) in enumerate(steps):
        if name == "operand":
            expression = roles[args[0]]
        elif name == "constant":
            expression = f"tl.load(constants + {args[0]})"
        elif name == "literal":
            expression = f"tl.full((1, 1), float('{args[0]}'), a.dtype)"
        else:
            expression = _PRIMITIVES[name].format(*(f"v{arg}" for arg in args))
        lines.append(f"    v{index} = {expression}\n")
    name = "term_" + hashlib.sha256("".join(lines).encode()).hexdigest()[:16]
    lines = [f"def {name}(a, b, c, constants):\n", *lines, f"    return v{len(steps) - 1}\n"]
    # Triton reads a function's source through `inspect`, which looks here.
    linecache.cache[f"<{name}>"] = (0, None, lines, f"<{name}>")
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile("".join(lines), f"<{name}>", "exec"), namespace)
    return triton.jit(namespace[name])
