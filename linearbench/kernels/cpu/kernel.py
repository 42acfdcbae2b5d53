"""The loops of a CPU kernel. `schedule` explains the roles of the axes."""

from collections.abc import Sequence

import torch
from llvmlite import ir

from linearbench.kernels.cpu import winners
from linearbench.kernels.cpu.ending import Ending
from linearbench.kernels.cpu.frame import Frame, Place, Span, View, strided
from linearbench.kernels.cpu.schedule import STAGED_TILES, Kernel
from linearbench.kernels.cpu.tile import Corner, Tile
from linearbench.kernels.cpu.values import Cell, Evaluator, Values
from linearbench.kernels.cpu.vectors import Emitter, Index
from linearbench.kernels.expression import Axis, Expr, Y
from linearbench.kernels.problem import Result


def build(kernel: Kernel, numbers: int) -> ir.Module:
    e = Emitter(kernel.lanes)
    frame = Frame(e, kernel, numbers)
    evaluator = Evaluator(e, frame, [expr for result in kernel.results for expr in result.expressions])
    with frame.tasks() as (batch, output, spans):
        evaluator.views = {leaf: frame.view(leaf.detail, leaf.axes, batch) for leaf in evaluator.operands}
        position = len(kernel.arrays) - sum(1 + result.with_winners for result in kernel.results)
        targets: dict[Result, list[View]] = {}
        for result in kernel.results:
            own = output if result in kernel.in_tile else batch
            targets[result] = [
                frame.view(position + n, frozenset(result.axes), own) for n in range(1 + result.with_winners)
            ]
            position += len(targets[result])
        if result.only_at is None:
            _Task(kernel, evaluator, spans, targets).emit()
        else:
            winners.emit_task(
                kernel, evaluator, spans, frame.view(result.only_at, frozenset(Y), batch), *targets[result]
            )
    evaluator.report_range()
    e.ret_void()
    return e.module


class _Task:
    def __init__(
        self, kernel: Kernel, evaluator: Evaluator, spans: dict[Axis, Span], targets: dict[Result, list[View]]
    ):
        self._kernel, self._evaluator, self._spans, self._targets = kernel, evaluator, spans, targets
        self._e, self._sizes, self._blocking = evaluator.e, evaluator.frame.sizes, evaluator.frame.blocking
        self._free = evaluator.frame.buffers
        self._held = {expr: self._buffer(self._blocking.held_bytes) for expr in kernel.staged_held}
        self._swept = {expr: self._buffer(self._blocking.swept_bytes) for expr in kernel.staged_swept}
        terms = [(result, term) for result in kernel.beside_tile for term in result.terms]
        self._beside = {pair: self._buffer(self._blocking.swept_bytes) for pair in terms}

    def emit(self) -> None:
        e, kernel, (held, swept, depth, _), spans = self._e, self._kernel, self._kernel.roles, self._spans
        height, step = kernel.tile[0], self._blocking.block_depth
        with e.loop(*spans[depth], step) as start:
            deep = Span(start, (start + step).at_most(spans[depth].stop))
            self._stage_swept(deep)
            waiting = e.variable(self._free.value)
            with e.loop(*spans[held], STAGED_TILES * height) as first:
                rows = Span(first, (first + STAGED_TILES * height).at_most(spans[held].stop))
                staged = self._stage_held(rows, deep)
                with e.loop(*rows, height) as row, e.loop(*spans[swept], kernel.width) as column:
                    staged |= {expr: self._for_tile(base, column, deep) for expr, base in self._swept.items()}
                    beside = [self._for_tile(base, column, deep) for base in self._beside.values()]
                    tile = Tile(
                        kernel, self._evaluator, Corner(row, column, spans[swept].start), staged, beside
                    )
                    ending = Ending(kernel, self._evaluator, tile, tile.over(deep))
                    ending.emit(self._targets, deep, spans[depth], waiting)
            for result in kernel.beside_tile:
                totals = [self._in_panels(self._beside[result, term], deep) for term in result.terms]
                block = {swept: spans[swept], depth: deep}
                self._evaluator.finish(result, totals, block, swept, self._targets[result][0])

    def _buffer(self, size: Index | int) -> Index:
        base, self._free = self._free, self._free + size
        return base

    def _stage_held(self, rows: Span, deep: Span) -> dict[Expr, View]:
        kernel, (held, _, depth, _) = self._kernel, self._kernel.roles
        first = rows.start.at_most(self._sizes[held] - kernel.tile[0])
        block = {held: Span(first, rows.stop), depth: deep}
        if not kernel.stages_down:
            views = {expr: self._in_rows(base, held, first, deep) for expr, base in self._held.items()}
            self._stage(views, block, depth)
            return views
        strides = {depth: kernel.staged_rows, held: 1 + kernel.in_pairs}
        origin = {held: first, depth: deep.start}
        views = {
            expr: strided(base, kernel.staged_dtype, strides, origin) for expr, base in self._held.items()
        }
        self._stage(views, block, held, 1 + kernel.in_pairs)
        return views

    def _stage_swept(self, deep: Span) -> None:
        e, kernel, (_, swept, depth, lanes) = self._e, self._kernel, self._kernel.roles
        start, stop = self._spans[swept]
        if kernel.roles.is_dot:
            views = {expr: self._for_tile(base, start, deep) for expr, base in self._swept.items()}
            self._stage(views, {swept: Span(self._first_column(), stop), depth: deep}, lanes)
            return
        padded = (stop - start + kernel.width - 1) // kernel.width * kernel.width
        views = {expr: self._in_panels(base, deep) for expr, base in self._swept.items()}
        self._stage(views, {swept: Span(start, start + padded), depth: deep}, lanes, 1 + kernel.in_pairs)
        for base in self._beside.values():
            with e.loop(0, padded * self._blocking.block_depth, e.lanes) as offset:
                e.write(e.literal(0, kernel.dtype), base + offset * kernel.dtype.itemsize)

    def _stage(
        self, views: dict[Expr, View], spans: dict[Axis, Span], lanes: Axis, rows_at_once: int = 1
    ) -> None:
        e = self._e

        def sink(cells: Sequence[Cell], values: Values) -> None:
            for expr, view in views.items():
                rows = [values.at(expr, cell) for cell in cells]
                if self._kernel.in_pairs:  # they were bfloat16s, so nothing needs rounding
                    bits = (
                        e.lshr(e.bitcast(row, e.vector(torch.int32)), e.literal(16, torch.int32))
                        for row in rows
                    )
                    rows = [e.trunc(row, e.vector(torch.bfloat16)) for row in bits]
                vector = rows[0] if len(rows) == 1 else e.interleaved(rows[0], rows[1], 0, 2 * e.lanes)
                e.write(vector, view.address(cells[0].place))

        if views:
            self._evaluator.sweep(list(views), spans, lanes, sink, rows_at_once=rows_at_once)

    def _first_column(self) -> Index:
        swept = self._kernel.roles.swept
        return self._spans[swept].start.at_most(self._sizes[swept] - self._kernel.width)

    def _in_rows(self, base: Index, axis: Axis, first: Index, deep: Span) -> View:
        depth = self._kernel.roles.depth
        strides = {axis: self._blocking.pitch, depth: 1}
        return strided(base, self._kernel.staged_dtype, strides, {axis: first, depth: deep.start})

    def _for_tile(self, base: Index, column: Index, deep: Span) -> View:
        """A swept buffer, as the tile at `column` sees it. A panel is a tile's columns, step by step."""
        kernel, (_, swept, depth, _) = self._kernel, self._kernel.roles
        if kernel.roles.is_dot:
            return self._in_rows(base, swept, self._first_column(), deep)
        panel = (
            (column - self._spans[swept].start) * self._blocking.block_depth * kernel.staged_dtype.itemsize
        )
        strides = {depth: kernel.width, swept: 1 + kernel.in_pairs}
        return strided(base + panel, kernel.staged_dtype, strides, {swept: column, depth: deep.start})

    def _in_panels(self, base: Index, deep: Span) -> View:
        swept, width = self._kernel.roles.swept, self._kernel.width

        def address(place: Place) -> Index:
            column = place[swept] - (place[swept] - self._spans[swept].start) % width
            return self._for_tile(base, column, deep).address(place)

        return View(self._kernel.staged_dtype, {swept: 1}, address)
