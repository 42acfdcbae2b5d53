"""Expressions, evaluated on vectors that come from tensors and buffers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from linearbench.kernels.cpu.frame import OUT_OF_RANGE, Frame, Place, Span, View, strided
from linearbench.kernels.cpu.instructions import converted, instruction
from linearbench.kernels.cpu.vectors import ELEMENTS, INT, INT32, TRUTH, Emitter, Index, Value
from linearbench.kernels.expression import Axis, Expr, walk
from linearbench.kernels.problem import Result

_ROWS_AHEAD = 8  # to prefetch, while staging


class Cell(NamedTuple):
    """Where one vector starts, and which of its lanes exist."""

    place: Place
    mask: Value = None


class Evaluator:
    """What the whole kernel shares."""

    def __init__(self, e: Emitter, frame: Frame, expressions: Sequence[Expr]):
        self.e, self.frame = e, frame
        self.views: dict[Expr, View] = {}  # of the operands, for the task at hand
        nodes = walk(expressions)
        self.operands = [expr for expr in nodes if expr.op == "operand"]
        self.numbers = {expr: frame.number(expr.detail, expr.dtype) for expr in nodes if expr.op == "number"}
        self.peaks = {expr: e.variable(e.literal(0, expr.dtype)) for expr in nodes if expr.op == "bounded"}

    def report_range(self) -> None:
        """Tell the caller if a value was past what its function can reduce exactly."""
        e = self.e
        for expr, peak in self.peaks.items():
            beyond = e.fcmp_ordered(">", e.load(peak), e.literal(expr.detail, expr.dtype))
            with e.if_then(e.intrinsic(f"llvm.vector.reduce.or.v{e.lanes}i1", TRUTH, beyond)):
                e.store(INT(1), e.slot(OUT_OF_RANGE))

    def load(self, view: View, cell: Cell, lanes: Axis, dtype: torch.dtype) -> Value:
        e, address, stride = self.e, view.address(cell.place), view.strides.get(lanes)
        if stride is None:
            value = e.splat(e.read(address, ELEMENTS[view.dtype]))
        elif stride == 1:
            value = e.read(address, e.vector(view.dtype), cell.mask)
        else:
            value = e.gather(e.spread(address, e.index(stride) * view.dtype.itemsize), view.dtype, cell.mask)
        return converted(e, value, view.dtype, dtype)

    def load_pairs(self, view: View, cell: Cell, lanes: Axis) -> Value:
        """Two bfloat16s in each lane, as they are stored."""
        e, address = self.e, view.address(cell.place)
        if lanes not in view.strides and cell.mask:  # the last of an odd number
            return e.splat(e.zext(e.read(address, ELEMENTS[torch.bfloat16]), INT32))
        if lanes not in view.strides:
            return e.splat(e.read(address, ELEMENTS[torch.float32]))
        return e.read(address, ir.VectorType(ELEMENTS[torch.bfloat16], 2 * e.lanes), cell.mask)

    def store(self, value: Value, dtype: torch.dtype, view: View, cell: Cell, lanes: Axis) -> None:
        e, address, stride = self.e, view.address(cell.place), view.strides[lanes]
        value = converted(e, value, dtype, view.dtype)
        if stride == 1:
            e.write(value, address, cell.mask)
        else:
            e.scatter(value, e.spread(address, e.index(stride) * view.dtype.itemsize), cell.mask)

    def finish(
        self, result: Result, totals: Sequence[View], spans: dict[Axis, Span], lanes: Axis, target: View
    ) -> None:
        """Write a block of a result, whose totals are in buffers."""

        def sink(cells: Sequence[Cell], values: Values) -> None:
            self.store(values.at(result.finish, cells[0]), result.finish.dtype, target, cells[0], lanes)

        buffers = {leaf: totals[leaf.detail] for leaf in walk([result.finish]) if leaf.op == "total"}
        self.sweep([result.finish], spans, lanes, sink, buffers)

    def sweep(
        self,
        roots: Sequence[Expr],
        spans: dict[Axis, Span],
        lanes: Axis,
        sink: Callable[[Sequence[Cell], "Values"], None],
        buffers: Mapping[Expr, View] | None = None,
        rows_at_once: int = 1,
    ) -> None:
        """Evaluate over a block of two axes, with vectors along `lanes`, and give each to `sink`."""
        e, (across,) = self.e, spans.keys() - {lanes}
        sources = {**self.views, **(buffers or {})}
        views = {expr: sources[expr] for expr in walk(roots) if expr in sources}
        crosswise = [
            expr for expr, v in views.items() if v.strides.get(lanes, 1) != 1 and v.strides.get(across) == 1
        ]

        def visit(row: Index, start: Index) -> None:
            inside = e.first_lanes(self.frame.sizes[lanes] - start)
            cells = [Cell({across: row, lanes: start}, inside)]
            for later in range(1, rows_at_once):
                mask = e.and_(inside, e.splat(row + later < spans[across].stop))
                cells.append(Cell({across: row + later, lanes: start}, mask))
            values = Values(self, lambda expr, cell: self.load(views[expr], cell, lanes, expr.dtype), views)
            values.evaluate(roots, cells)
            sink(cells, values)

        if not crosswise:
            with e.loop(*spans[across], rows_at_once) as row, e.loop(*spans[lanes], e.lanes) as start:
                for view in (
                    view for expr, view in views.items() if expr.op == "operand" and len(view.strides) == 2
                ):
                    for later in range(rows_at_once):
                        e.prefetch(view.address({across: row + (_ROWS_AHEAD + later), lanes: start}))
                visit(row, start)
            return
        with e.loop(*spans[lanes], e.lanes) as start, e.loop(*spans[across], e.lanes) as first_row:
            for expr in crosswise:
                views[expr] = self._turned(views[expr], expr.dtype, {across: first_row, lanes: start}, lanes)
            with e.loop(first_row, (first_row + e.lanes).at_most(spans[across].stop), rows_at_once) as row:
                visit(row, start)

    def _turned(self, view: View, dtype: torch.dtype, corner: Place, lanes: Axis) -> View:
        """A transposed copy of a square block, which is ten times as fast as gathering its vectors."""
        e, (across,) = self.e, corner.keys() - {lanes}
        mask, last = e.first_lanes(self.frame.sizes[across] - corner[across]), self.frame.sizes[lanes] - 1
        places = [corner | {lanes: (corner[lanes] + lane).at_most(last)} for lane in range(e.lanes)]
        block = e.buffer(dtype, e.lanes)
        for row, vector in enumerate(
            e.transposed([self.load(view, Cell(at, mask), across, dtype) for at in places])
        ):
            e.write(vector, block + row * e.lanes * dtype.itemsize)
        return strided(block, dtype, {across: e.lanes, lanes: 1}, corner)


class Values:
    """The vectors of expressions at cells. Cells that agree on an expression's axes share its vector."""

    def __init__(self, evaluator: Evaluator, fetch: Callable[[Expr, Cell], Value], fetched: Iterable[Expr]):
        self._evaluator, self._fetch, self._fetched = evaluator, fetch, set(fetched)
        self._vectors: dict[tuple[object, ...], Value] = {}

    def at(self, expr: Expr, cell: Cell) -> Value:
        return self._vectors[_key(expr, cell)]

    def evaluate(self, roots: Iterable[Expr], cells: Sequence[Cell]) -> None:
        """Step by step for all the cells, so that the processor always has independent work in sight."""
        for expr in walk(roots, self._fetched):
            for cell in cells:
                if (key := _key(expr, cell)) not in self._vectors:
                    self._vectors[key] = self._vector(expr, cell)

    def _vector(self, expr: Expr, cell: Cell) -> Value:
        e = self._evaluator.e
        if expr in self._fetched:
            return self._fetch(expr, cell)
        if expr.op == "literal":
            return e.literal(expr.detail, expr.dtype)
        if expr.op == "number":
            return self._evaluator.numbers[expr]
        args = [self.at(arg, cell) for arg in expr.args]
        if expr.op != "bounded":
            return instruction(e, expr, args)
        peak, size = e.load(self._evaluator.peaks[expr]), instruction(e, abs(expr), args)
        larger = e.select(e.fcmp_ordered(">", size, peak), size, peak)
        e.store(
            larger if cell.mask is None else e.select(cell.mask, larger, peak), self._evaluator.peaks[expr]
        )
        return args[0]


def _key(expr: Expr, cell: Cell) -> tuple[object, ...]:
    return expr, *[index for axis, index in cell.place.items() if axis in expr.axes]
