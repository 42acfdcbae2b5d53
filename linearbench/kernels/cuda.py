"""The Triton back end: a kernel for each result, written out from its expressions."""

import hashlib
import linecache
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from linearbench.kernels import tiles
from linearbench.kernels.expression import COMPARISONS, Axis, Expr, walk
from linearbench.kernels.functions import expanded
from linearbench.kernels.problem import Launch, Problem, Reduction, Result

BLOCK = 64

TYPES = {torch.bool: "int1", torch.int32: "int32", torch.int64: "int64"}
TYPES |= {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}
_INSTRUCTIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in COMPARISONS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "ceil", "sqrt", "sin", "cos")},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "fma": "tl.fma({0}, {1}, {2})",
    "where": "tl.where({0}, {1}, {2})",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "~{0}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "cast": "{0}.to({dtype})",
    "bitcast": "{0}.to({dtype}, bitcast=True)",
}


def lacks(dtype: torch.dtype) -> bool:
    return dtype not in TYPES


def prepare(problem: Problem, numbers: int) -> list[tuple[Problem, Launch]]:
    parts = [replace(problem, results=(result,)) for result in problem.results]
    return [
        (part, partial(_run, part) if part.results[0].only_at is None else tiles.prepare(part))
        for part in parts
    ]


def _run(
    problem: Problem, operands: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[float]
) -> bool:
    (result,) = problem.results
    assert result.over is not None
    sizes = [problem.sizes[axis] for axis in (*result.axes, result.over)]
    grid = (problem.sizes[Axis.BATCH] * triton.cdiv(sizes[0], BLOCK) * triton.cdiv(sizes[1], BLOCK),)
    read = [value for n in _positions(result) for value in (operands[n], *problem.operands[n].strides)]
    values = outputs[0].new_tensor(numbers, dtype=torch.float64) if numbers else outputs[0]
    with torch.cuda.device(outputs[0].device) if outputs[0].is_cuda else nullcontext():
        # Without fusion, inner products round as in the plain expression, so ties fall the same way.
        kernel(result)[grid](outputs[0], outputs[-1], values, *sizes, *read, enable_fp_fusion=False)
    return True


@lru_cache(maxsize=256)
def kernel(result: Result) -> Any:
    """A Triton function of (out, winners, numbers, 3 sizes, and each operand with its strides)."""
    parameters = [f"p{n}, " + ", ".join(f"s{n}_{int(axis)}" for axis in Axis) for n in _positions(result)]
    body = "".join(
        f"    {line}\n" for line in _body(result.mapped(partial(expanded, instructions=_INSTRUCTIONS)))
    )
    name = "reduce_" + hashlib.sha256(body.encode()).hexdigest()[:16]
    source = f"def {name}(out, winners, numbers, height, width, depth, {', '.join(parameters)}):\n{body}"
    # Triton reads a function's source through `inspect`, which looks here.
    linecache.cache[f"<{name}>"] = (0, None, source.splitlines(keepends=True), f"<{name}>")
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    return triton.jit(namespace[name])


def _positions(result: Result) -> list[int]:
    return sorted({expr.detail for expr in walk(result.expressions) if expr.op == "operand"})


def _body(result: Result) -> list[str]:
    nodes, block = walk(result.expressions), f"({BLOCK}, {BLOCK})"
    names = {expr: f"total{expr.detail}" if expr.op == "total" else f"v{n}" for n, expr in enumerate(nodes)}
    in_loop = [expr for expr in walk(result.terms) if result.over in expr.axes]
    before = [expr for expr in walk(result.terms) if expr not in in_loop]
    after = [expr for expr in walk([result.finish]) if expr not in before and expr.op != "total"]

    def assigned(exprs: Sequence[Expr]) -> list[str]:
        return [
            f"{names[expr]} = {_source(expr, [names[arg] for arg in expr.args], result)}" for expr in exprs
        ]

    step = assigned(in_loop)
    for n, term in enumerate(result.terms):
        step += _update(f"total{n}", names[term], result.reduction)
    return [
        f"across, down = tl.cdiv(width, {BLOCK}), tl.cdiv(height, {BLOCK})",
        "task = tl.program_id(0).to(tl.int64)",
        "batch = task // (across * down)",
        f"i = task // across % down * {BLOCK} + tl.arange(0, {BLOCK})[:, None]",
        f"j = task % across * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
        # Past an edge, the last row or column is read again.
        "row, column = tl.minimum(i, height - 1), tl.minimum(j, width - 1)",
        *(
            f"total{n} = tl.full({block}, float('{result.reduction.identity}'), tl.{TYPES[term.dtype]})"
            for n, term in enumerate(result.terms)
        ),
        f"winner = tl.zeros({block}, tl.int32)",
        *assigned(before),
        "k = 0",
        "while k < depth:",  # Triton 3.5's interpreter cannot run `range(depth)` beside NumPy 2.4
        *(f"    {line}" for line in (*step, "k += 1")),
        *assigned(after),
        "place, inside = (batch * height + i) * width + j, (i < height) & (j < width)",
        f"tl.store(out + place, {names[result.finish]}.to(out.dtype.element_ty), mask=inside)",
        *["tl.store(winners + place, winner, mask=inside)"] * result.with_winners,
    ]


def _update(total: str, value: str, reduction: Reduction) -> list[str]:
    if reduction == Reduction.SUM:
        return [f"{total} += {value}"]
    beats = f"{value} {'>' if reduction == Reduction.MAX else '<'} {total}"
    return [
        f"wins = ({total} == {total}) & (({beats}) | ({value} != {value}))",
        f"{total} = tl.where(wins, {value}, {total})",
        "winner = tl.where(wins, k, winner)",
    ]


def _source(expr: Expr, args: Sequence[str], result: Result) -> str:
    dtype = f"tl.{TYPES[expr.dtype]}"
    if expr.op == "literal":
        value = f"float('{expr.detail}')" if expr.dtype.is_floating_point else int(expr.detail)
        return f"tl.full((1, 1), {value}, {dtype})"
    if expr.op == "number":
        return f"tl.load(numbers + tl.full((1, 1), {expr.detail}, tl.int32)).to({dtype})"
    if expr.op == "operand":
        indices = {Axis.BATCH: "batch", result.axes[0]: "row", result.axes[1]: "column"}
        indices[result.over or Axis.FEATURE] = "tl.full((1, 1), k, tl.int64)"
        offset = " + ".join(
            f"{indices[a]} * s{expr.detail}_{int(a)}" for a in (Axis.BATCH, *sorted(expr.axes))
        )
        return f"tl.load(p{expr.detail} + {offset}).to({dtype})"
    if expr.op == "cast" and expr.dtype == torch.bool:
        return f"{args[0]} != 0"
    return _INSTRUCTIONS[expr.op].format(*args, dtype=dtype)
