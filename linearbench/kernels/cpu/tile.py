"""The innermost work: a tile of totals in registers, over one block of `depth`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from linearbench.kernels.cpu.frame import Span, View
from linearbench.kernels.cpu.schedule import Kernel
from linearbench.kernels.cpu.totals import Reducer, State, reducers
from linearbench.kernels.cpu.values import Cell, Evaluator, Values
from linearbench.kernels.cpu.vectors import INT32, Index, Value
from linearbench.kernels.expression import Expr, walk

_SIDE_BY_SIDE = 8  # cells that are evaluated together, if the terms are long


class Corner(NamedTuple):
    row: Index
    column: Index
    first_column: Index  # of the task


class Tile:
    """At an edge it moves back to overlap the tile before, except along its vectors, which are masked."""

    def __init__(
        self,
        kernel: Kernel,
        evaluator: Evaluator,
        corner: Corner,
        staged: dict[Expr, View],
        beside: Sequence[View],
    ):
        self._kernel, self._evaluator, self._corner, self._staged = kernel, evaluator, corner, staged
        self._e, self._roles = evaluator.e, kernel.roles
        self.cells = self._cells()
        self.reducers = reducers(evaluator, kernel, kernel.in_tile)
        self._beside = dict(zip(reducers(evaluator, kernel, kernel.beside_tile), beside, strict=True))
        self._needs = [part for reducer in (*self.reducers, *self._beside) for part in reducer.needs()]
        self._values = Values(evaluator, self._fetch, [*evaluator.views, *staged])
        self._totals = [[[*map(self._e.variable, own.start())] for own in self.reducers] for _ in self.cells]
        self._running: dict[tuple[Reducer, Index, Index], Value] = {}  # totals beside the tile

    def over(self, deep: Span) -> list[list[State]]:
        """Emit the loop. The totals are by cell, and then by reducer."""
        e, (start, stop), step = self._e, deep, self._kernel.step
        fixed = [expr for expr in walk(self._needs, self._staged) if self._roles.depth not in expr.axes]
        self._values.evaluate(fixed, self.cells)
        # Counted as a vector, since a broadcast at each step is slower.
        offsets = e.vector(torch.int32)([lane * self._roles.is_dot for lane in range(e.lanes)])
        positions = e.variable(e.add(e.splat(e.trunc(start.value, INT32)), offsets))
        whole = stop - (stop - start) % step if self._kernel.has_tail else stop
        with e.loop(start, whole, step) as position:
            self._prefetch(position)
            self._step(position, e.load(positions), None)
            e.store(e.add(e.load(positions), e.literal(step, torch.int32)), positions)
        if self._kernel.has_tail:
            with e.if_then(whole < stop):
                self._step(whole, e.load(positions), e.first_lanes(stop - whole, step))
        return [[[*map(e.load, variables)] for variables in own] for own in self._totals]

    def _cells(self) -> list[Cell]:
        (height, across), (held, swept, _, _) = self._kernel.tile, self._roles
        sizes, (row, column, _) = self._evaluator.frame.sizes, self._corner
        row = row.at_most(sizes[held] - height)
        column = column.at_most(sizes[swept] - across) if self._roles.is_dot else column
        rows = [row + n for n in range(height)]
        columns = [column + n * (self._kernel.width // across) for n in range(across)]
        masks = [
            self._e.first_lanes(sizes[swept] - own) if self._kernel.is_ragged else None for own in columns
        ]
        return [Cell({held: r, swept: c}, mask) for r in rows for c, mask in zip(columns, masks, strict=True)]

    def _fetch(self, expr: Expr, cell: Cell) -> Value:
        view = self._staged.get(expr) or self._evaluator.views[expr]
        if expr in self._staged and not self._roles.is_dot:
            cell = Cell(cell.place)  # the buffers are padded
        if self._kernel.in_pairs:
            return self._evaluator.load_pairs(view, cell, self._roles.lanes)
        return self._evaluator.load(view, cell, self._roles.lanes, expr.dtype)

    def _prefetch(self, position: Index) -> None:
        """What is read in place comes from far away, so each tile asks for a share of what comes next."""
        kernel, (held, swept, depth, _), (height, across) = self._kernel, self._roles, self._kernel.tile
        if not kernel.prefetches:
            return
        if self._roles.is_dot:
            share = (self._corner.column - self._corner.first_column) // kernel.width * kernel.prefetches
            first = self._corner.row + height + share.at_most(height - kernel.prefetches)
            places = [{held: first + n, depth: position} for n in range(kernel.prefetches)]
        else:
            ahead = position + self._evaluator.frame.blocking.block_depth
            places = [{swept: cell.place[swept], depth: ahead} for cell in self.cells[:across]]
        for expr in walk(self._needs, self._staged):
            if expr.op == "operand" and expr.axes == places[0].keys() and expr not in self._staged:
                for place in places:
                    self._e.prefetch(self._evaluator.views[expr].address(place))

    def _step(self, position: Index, positions: Value, tail: Value) -> None:
        e, kernel, across = self._e, self._kernel, self._kernel.tile[1]
        cells = [
            Cell(own.place | {self._roles.depth: position}, tail if kernel.step > 1 else own.mask)
            for own in self.cells
        ]
        is_long = len(walk(self._needs, self._staged)) > _SIDE_BY_SIDE
        together = across * max(1, _SIDE_BY_SIDE // across) if is_long else across
        for number, cell in enumerate(cells):
            if number % together == 0:
                self._values.evaluate(self._needs, cells[number : number + together])
            for reducer, variables in zip(self.reducers, self._totals[number], strict=True):
                old = [*map(e.load, variables)]
                new = reducer.with_term(old, partial(self._values.at, cell=cell), positions)
                for variable, before, after in zip(variables, old, new, strict=True):
                    # Missing pairs are read as zeros, which add nothing.
                    e.store(
                        e.select(tail, after, before) if tail and not kernel.in_pairs else after, variable
                    )
            self._add_beside(cell, is_last_row=number >= len(cells) - across)

    def _add_beside(self, cell: Cell, is_last_row: bool) -> None:
        e = self._e
        for reducer, view in self._beside.items():
            column = reducer, cell.place[self._roles.swept], cell.place[self._roles.depth]
            if column not in self._running:
                self._running[column] = e.read(view.address(cell.place), e.vector(view.dtype))
            (total,) = reducer.with_term([self._running[column]], partial(self._values.at, cell=cell), None)
            if is_last_row:
                e.write(total, view.address(cell.place))
            else:  # if the tile has moved back, the one before has counted this row
                is_new = e.splat(cell.place[self._roles.held] > self._corner.row - 1)
                self._running[column] = e.select(is_new, total, self._running[column])
