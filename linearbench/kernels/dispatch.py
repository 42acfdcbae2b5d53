"""Run a program on tensors: each step becomes problems, and each problem goes to a kernel or to tiles."""

import importlib
import importlib.util
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linearbench.kernels import tiles
from linearbench.kernels.expression import CUBE, FLOATS, Axes, Axis, walk
from linearbench.kernels.problem import Array, Launch, Problem, Result
from linearbench.kernels.program import Program

Layout = tuple[Sequence[int], Sequence[int], torch.dtype]  # shape, strides and dtype


class Stage(NamedTuple):
    """A problem on the first few of a program's tensors, which adds more."""

    problem: Problem
    launch: Launch
    outputs: list[tuple[tuple[int, ...], torch.dtype]]


def run(program: Program, inputs: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    """An input has a dimension for each of its axes, perhaps after a batch dimension."""
    device, layouts = inputs[0].device, tuple([(t.shape, t.stride(), t.dtype) for t in inputs])
    stages = planned(program, layouts, len(numbers), device, torch.get_num_threads())
    return execute(program, stages, inputs, numbers, device)


def execute(
    program: Program,
    stages: Sequence[Stage],
    inputs: Sequence[Tensor],
    numbers: Sequence[float],
    device: torch.device,
) -> list[Tensor]:
    """Only an input's address counts: it is read with the layout that the stages were planned for."""
    tensors = list(inputs)
    numbers = (*numbers, *program.constants)
    for problem, launch, outputs in stages:
        made = [torch.empty(size=shape, dtype=dtype, device=device) for shape, dtype in outputs]
        operands = tensors[: len(problem.operands)]
        if not launch(operands, made, numbers):
            tiles.prepare(problem)(operands, made, numbers)
        tensors += made
    return [tensors[position] for position in program.outputs]


def empty_outputs(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """As `run` would make them. Sizes may be symbols."""
    sizes, tensors = _sizes(program, [t.shape for t in inputs]), list(inputs)
    for result in (result for step in program.steps for result in step):
        dtype = result.finish.dtype if result.stored_as is None else inputs[result.stored_as].dtype
        shape = [sizes[axis] for axis in (Axis.BATCH, *result.axes) if axis in sizes]
        tensors += [
            inputs[0].new_empty(shape, dtype=own) for own in (dtype, *[torch.int32] * result.with_winners)
        ]
    return [tensors[position] for position in program.outputs]


def path(program: Program, device: torch.device, stored: Sequence[torch.dtype]) -> str:
    """Where the program's work on all three axes runs: "cpu kernel", "cuda kernel" or "tiles: " and why."""
    results = [result for step in program.steps for result in step]
    dtypes = [*stored, *(result.finish.dtype for result in results)]
    reason = next(
        filter(None, (_why_tiled(own, device, dtypes) for own in results if _spans_cube(own))), None
    )
    return f"tiles: {reason}" if reason else f"{device.type} kernel"


def _spans_cube(result: Result) -> bool:
    return {*result.axes, result.over} == set(CUBE)


def _why_tiled(result: Result, device: torch.device, stored: Sequence[torch.dtype]) -> str | None:
    """Why no kernel can give this result; None if one can."""
    if (backend := _backend(device.type)) is None:
        return f"there are no kernels for {device.type} here"
    for expr in walk(result.expressions):
        if expr.op == "aten":
            return f"the kernels have no {json.loads(expr.detail)[0].split('.')[1]} for {expr.dtype}"
        dtype = stored[expr.detail] if expr.op == "operand" else expr.dtype
        if backend.lacks(dtype) or (expr.op == "operand" and dtype == torch.bool):
            return f"the kernels do not take {dtype}"
    if {term.dtype for term in result.terms} not in ({dtype} for dtype in FLOATS):
        return "the kernels add up only float32 or float64"
    return None


@lru_cache(maxsize=1024)
def planned(
    program: Program, layouts: tuple[Layout, ...], numbers: int, device: torch.device, threads: int
) -> list[Stage]:
    known = _sizes(program, [shape for shape, _, _ in layouts])
    sizes = tuple(known.get(axis, 1) for axis in Axis)
    arrays = [_array(axes, *layout) for axes, layout in zip(program.inputs, layouts, strict=True)]
    stages = []
    for step in program.steps:
        problem = Problem(sizes, tuple(arrays), step)
        for part, launch in _launches(problem, numbers + len(program.constants), device):
            made = [(result.axes, array) for result in part.results for array in part.outputs(result)]
            shapes = [
                (tuple(known[a] for a in (Axis.BATCH, *axes) if a in known), own.dtype) for axes, own in made
            ]
            stages.append(Stage(part, launch, shapes))
            arrays += [array for _, array in made]
    return stages


def _launches(problem: Problem, numbers: int, device: torch.device) -> list[tuple[Problem, Launch]]:
    """Parts of the problem, with its results in their order."""
    if 0 in problem.sizes:
        return [(problem, _fill_with_zeros)]
    stored = [array.dtype for array in problem.operands]
    if all(_spans_cube(result) and not _why_tiled(result, device, stored) for result in problem.results):
        return _backend(device.type).prepare(problem, numbers)
    if len(problem.results) == 1:
        return [(problem, tiles.prepare(problem))]
    parts = (replace(problem, results=(result,)) for result in problem.results)
    return [launch for part in parts for launch in _launches(part, numbers, device)]


def _fill_with_zeros(operands: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[float]) -> bool:
    for output in outputs:
        output.zero_()
    return True


def _sizes(program: Program, shapes: Sequence[Sequence[int]]) -> dict[Axis, int]:
    """The kernels trust their sizes, and a traced graph calls them with no layer in front."""
    sizes: dict[Axis, int] = {}
    for axes, shape in zip(program.inputs, shapes, strict=True):
        named = (Axis.BATCH, *axes) if len(shape) > len(axes) else axes
        if len(named) != len(shape) or any(
            sizes.setdefault(a, n) != n for a, n in zip(named, shape, strict=True)
        ):
            wanted = ", ".join(f"({', '.join(axis.name.lower() for axis in own)})" for own in program.inputs)
            raise RuntimeError(
                f"expected tensors of shapes {wanted}, got {', '.join(str(tuple(s)) for s in shapes)}"
            )
    return sizes


def _array(axes: Axes, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Array:
    own = dict(zip(reversed((Axis.BATCH, *axes)), reversed(strides), strict=False))
    return Array(dtype, tuple(own.get(axis, 0) for axis in Axis))


@cache
def _backend(device: str) -> Any:
    """Imported on first use: LLVM and Triton are slow to load."""
    if device == "cpu":
        return importlib.import_module("linearbench.kernels.cpu.launch")
    if device == "cuda" and importlib.util.find_spec("triton"):
        return importlib.import_module("linearbench.kernels.cuda")
    return None
