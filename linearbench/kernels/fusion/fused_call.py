"""What stands in the graph for some reductions of one cube: a program, and where tensors lie on its axes."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from linearbench.kernels import dispatch
from linearbench.kernels.expression import (
    CUBE,
    HALF_TYPES,
    Axes,
    Axis,
    Expr,
    computed_in,
    node,
    operand,
    rewritten,
)
from linearbench.kernels.fusion.axes import Assignment
from linearbench.kernels.fusion.lazy import Factors, Leaf, Size
from linearbench.kernels.fusion.reducing import Reducing
from linearbench.kernels.lowering import Reduced, reduced
from linearbench.kernels.problem import Reduction
from linearbench.kernels.program import Output, program_of

_EXACT_COUNT = 1 << 24  # in float32
_REDUCE_REST: dict[Reduction, Callable[..., Tensor]] = {
    Reduction.SUM: torch.sum,
    Reduction.MAX: torch.amax,
    Reduction.MIN: torch.amin,
}

Change = Callable[[Tensor], Tensor]


class _Wanted(NamedTuple):
    """A tensor that the graph expects, and the program's output that it is made from."""

    output: int
    factors: Factors  # of that output, in the order in which it is stored
    reduction: Reduction
    reduced: frozenset[int]
    dims: tuple[Factors, ...]
    dtype: torch.dtype


class _Plan(NamedTuple):
    copies: list[tuple[int, Change]]
    stages: list[dispatch.Stage]
    numbers: list[float]
    endings: list[tuple[int, Change]]


class FusedCall:
    def __init__(
        self, group: Sequence[Reducing], assignment: Assignment, example_of: Callable[[Leaf], Tensor]
    ):
        self.leaves = list(dict.fromkeys(leaf for own in group for leaf in own.value.leaves))
        self._on_axis, self._averaged = assignment.factors, list[frozenset[int]]()
        self._wanted: list[_Wanted] = []
        outputs: list[Output] = []
        for reducing, over in zip(group, assignment.over, strict=True):
            outputs.append(self._output(reducing, over, sum(1 + own.with_winners for own in outputs)))
        # The last input is never read. It gives every axis its size.
        self.program = program_of([*map(self._axes, self.leaves), CUBE], outputs, ())
        tensors = list(map(example_of, self.leaves))
        self.device = max(tensors, key=Tensor.dim).device
        self._given = [(own.dtype, own.device) for own in tensors]
        self._planned = lru_cache(maxsize=256)(self._plan)

    def __call__(self, sizes: Sequence[int], *tensors: Tensor) -> list[Tensor]:
        """`sizes` are the factors', and `tensors` the leaves'."""
        plan = self._planned(tuple(sizes), torch.get_num_threads(), *map(Tensor.stride, tensors))
        inputs = [*tensors, tensors[0]]
        for position, copy in plan.copies:
            inputs[position] = copy(inputs[position])
        outputs = dispatch.execute(self.program, plan.stages, inputs, plan.numbers, self.device)
        return [ending(outputs[position]) for position, ending in plan.endings]

    def path(self) -> str:
        return dispatch.path(self.program, self.device, [_readable(dtype) for dtype, _ in self._given])

    def _axes(self, leaf: Leaf) -> Axes:
        return tuple(axis for axis in CUBE if leaf.factors.intersection(self._on_axis[axis]))

    def _output(self, reducing: Reducing, over: Axis, position: int) -> Output:
        def as_operand(expr: Expr) -> Expr:
            if expr.op != "leaf":
                return expr
            return operand(self.leaves.index(expr.detail), expr.dtype, self._axes(expr.detail))

        examples = reducing.call.meta["val"]
        examples = [examples] if isinstance(examples, Tensor) else list(examples)
        dtype = reducing.value.expr.dtype if reducing.gives_only_winners else examples[0].dtype
        term = _term(rewritten(reducing.value.expr, as_operand), reducing, dtype)
        kept = tuple(sorted((axis for axis in CUBE if axis != over), key=self._on_axis.__getitem__))
        value = reduced(term, Reduced(reducing.reduction, over), kept)
        if reducing.name == "mean":
            value /= node("number", value.dtype, detail=len(self._averaged))
            self._averaged.append(reducing.factors)
        factors = tuple(factor for axis in (Axis.BATCH, *kept) for factor in self._on_axis[axis])
        if dtype in HALF_TYPES and reducing.factors.isdisjoint(factors):
            value = value.to(dtype)

        dims = tuple(tuple(f for f in dim if f not in reducing.factors) for dim in reducing.value.dims)
        if examples[0].dim() < len(dims):
            dims = tuple(dim for n, dim in enumerate(dims) if n not in reducing.dims)
        first = position + reducing.gives_only_winners
        for n, example in enumerate(examples):
            self._wanted.append(
                _Wanted(first + n, factors, reducing.reduction, reducing.factors, dims, example.dtype)
            )
        return Output(value, kept, with_winners=reducing.with_winners)

    def _plan(self, sizes: tuple[int, ...], threads: int, *strides: tuple[int, ...]) -> _Plan:
        inputs = [self._input(position, own, sizes) for position, own in enumerate(strides)]
        copies = [(position, copy) for position, (_, copy) in enumerate(inputs) if copy]
        sizer = tuple(_length(factors, sizes) for factors in self._on_axis), (0,) * len(Axis), torch.float32
        layouts = (*(layout for layout, _ in inputs), sizer)
        numbers = [float(_length(factors, sizes)) for factors in self._averaged]
        stages = dispatch.planned(self.program, layouts, len(numbers), self.device, threads)
        return _Plan(copies, stages, numbers, [(own.output, _ending(own, sizes)) for own in self._wanted])

    def _input(
        self, position: int, strides: Sequence[int], sizes: Sequence[int]
    ) -> tuple[dispatch.Layout, Change | None]:
        """How the program reads a leaf, and how that is copied first if it cannot be read as it is."""
        leaf, (dtype, device) = self.leaves[position], self._given[position]
        groups = [self._on_axis[axis] for axis in (Axis.BATCH, *self._axes(leaf))]
        shape, steps = tuple(_length(group, sizes) for group in groups), _factor_strides(leaf, strides, sizes)
        merged = [step for group in groups if (step := _merged(group, steps, sizes)) is not None]
        if len(merged) == len(groups) and (dtype, device) == (_readable(dtype), self.device):
            return (shape, tuple(merged), dtype), None
        is_batched = not leaf.factors.isdisjoint(groups[0])
        factors = [factor for group in groups[not is_batched :] for factor in group]
        view = [sizes[factor] for factor in factors], [steps.get(factor, 0) for factor in factors]
        dense = [math.prod(shape[n + 1 :]) if n or is_batched else 0 for n in range(len(shape))]
        return (shape, tuple(dense), _readable(dtype)), partial(_copied, view, self.device, _readable(dtype))


def _readable(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bool else dtype


def _length(factors: Iterable[int], sizes: Sequence[Size]) -> Size:
    return math.prod(sizes[factor] for factor in factors)


def _term(value: Expr, reducing: Reducing, dtype: torch.dtype) -> Expr:
    if value.dtype == torch.bool and not dtype.is_floating_point:  # a count
        length = _length(reducing.factors, reducing.value.sizes)
        is_short = isinstance(length, int) and length <= _EXACT_COUNT
        return value.to(torch.float32 if is_short else torch.float64)
    is_rounded = dtype in HALF_TYPES and value.op == "cast" and value.args[0].dtype == dtype
    if is_rounded and reducing.reduction == Reduction.SUM:
        value = value.args[0].args[0]  # the sum is rounded anyway, so its terms need not be
    return value.to(computed_in(dtype))


def _factor_strides(leaf: Leaf, strides: Sequence[int], sizes: Sequence[int]) -> dict[int, int]:
    return {
        factor: stride * _length(dim[n + 1 :], sizes)
        for dim, stride in zip(leaf.dims, strides, strict=True)
        for n, factor in enumerate(dim)
    }


def _merged(factors: Factors, steps: dict[int, int], sizes: Sequence[int]) -> int | None:
    """The one stride that runs through these factors, if there is one."""
    own = [(steps.get(factor, 0), sizes[factor]) for factor in factors if sizes[factor] > 1]
    is_even = all(outer == inner * size for (outer, _), (inner, size) in itertools.pairwise(own))
    return (own[-1][0] if own else 0) if is_even else None


def _copied(
    view: tuple[list[int], list[int]], device: torch.device, dtype: torch.dtype, tensor: Tensor
) -> Tensor:
    return tensor.as_strided(*view).to(device, dtype).contiguous()


def _ending(wanted: _Wanted, sizes: Sequence[int]) -> Change:
    shape = [_length(dim, sizes) for dim in wanted.dims]
    rest = [n for n, factor in enumerate(wanted.factors) if factor in wanted.reduced]
    kept = [factor for factor in wanted.factors if factor not in wanted.reduced]
    order = sorted(range(len(kept)), key=kept.__getitem__)

    def ending(output: Tensor) -> Tensor:
        if rest or kept != sorted(kept):
            output = output.view([sizes[factor] for factor in wanted.factors])
            output = _REDUCE_REST[wanted.reduction](output, rest) if rest else output
            output = output.permute(order).clone(memory_format=torch.contiguous_format)
        # Not a view, which autograd would not let the caller change in place.
        return (output if output.dtype == wanted.dtype else output.to(wanted.dtype)).resize_(shape)

    return ending
