"""The innermost work: a tile of totals in registers, over one block of `depth`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from linearbench.kernels.cpu.frame import Span, View
from linearbench.kernels.cpu.instructions import converted
from linearbench.kernels.cpu.schedule import Kernel
from linearbench.kernels.cpu.totals import Reducer, State
from linearbench.kernels.cpu.values import Cell, Evaluator, Values
from linearbench.kernels.cpu.vectors import INT32, Index, Value
from linearbench.kernels.expression import Axis, Expr, walk
from linearbench.kernels.problem import Result

_SIDE_BY_SIDE = 8  # cells that are evaluated together


class Block(NamedTuple):
    deep: Span
    task_deep: Span
    task_columns: Span
    waiting: Value  # a variable: where the next tile's totals wait for the next block


class _Group(NamedTuple):
    """Totals that are stored together, and the cells in which they then lie, each from some lane on."""

    states: list[State]  # by reducer
    cells: list[tuple[Cell, int]]


def totals_of(result: Result) -> dict[Expr, Expr]:
    """The term of each "total" in a result's finish."""
    return {leaf: result.terms[leaf.detail] for leaf in walk([result.finish]) if leaf.op == "total"}


class Tile:
    """At an edge it moves back to overlap the tile before, except along its vectors, which are masked."""

    def __init__(self, kernel: Kernel, evaluator: Evaluator, targets: dict[Result, list[View]], block: Block):
        self._kernel, self._evaluator, self._targets, self._block = kernel, evaluator, targets, block
        self._e, self._sizes, self._roles = evaluator.e, evaluator.frame.sizes, kernel.roles
        threads = self._e.index(evaluator.frame.blocking.threads)
        one = converted(self._e, self._e.splat(threads.at_most(1).value), torch.int64, kernel.dtype)
        self._in_tile, self._beside_tile = (
            [
                Reducer(self._e, result, term, one, kernel.in_pairs)
                for result in results
                for term in result.terms
            ]
            for results in (kernel.in_tile, kernel.beside_tile)
        )
        self._needs = [part for reducer in (*self._in_tile, *self._beside_tile) for part in reducer.needs()]

    def emit(
        self, row: Index, column: Index, staged: dict[Expr, View], beside: dict[tuple[Result, Expr], View]
    ) -> None:
        e, kernel, (held, swept, depth, _) = self._e, self._kernel, self._roles
        self._staged, self._beside, self._column = staged, beside, column
        self._cells = self._cells_at(row, column)
        # A row that the tile before has counted must not go into a sum beside the tile again.
        self._is_new = (
            [e.splat(cell.place[held] > row - 1) for cell in self._cells[:: kernel.tile[1]]] if beside else []
        )
        self._totals = [[[*map(e.variable, own.start())] for own in self._in_tile] for _ in self._cells]
        fetched = [*self._evaluator.views, *staged]
        self._values = Values(self._evaluator, self._fetch, fetched)
        self._values.evaluate([n for n in walk(self._needs, staged) if depth not in n.axes], self._cells)

        start, stop = self._block.deep
        step = (e.lanes if self._roles.is_dot else 1) * (1 + kernel.in_pairs)
        lane_numbers = e.vector(torch.int32)([lane * self._roles.is_dot for lane in range(e.lanes)])
        # Counted as a vector, since a broadcast at each step is slower.
        self._position = e.variable(e.add(e.splat(e.trunc(start.value, INT32)), lane_numbers))
        whole = stop - (stop - start) % step if kernel.is_ragged and self._roles.is_dot else stop
        with e.loop(start, whole, step) as position:
            self._prefetch(position)
            self._step(position, None)
            e.store(e.add(e.load(self._position), e.literal(step, torch.int32)), self._position)
        if whole is not stop:
            with e.if_then(whole < stop):
                self._step(whole, e.first_lanes(stop - whole, step))
        self._finish()

    def _cells_at(self, row: Index, column: Index) -> list[Cell]:
        e, (height, across), (held, swept, _, _) = self._e, self._kernel.tile, self._roles
        first = row.at_most(self._sizes[held] - height)
        if self._roles.is_dot:
            column = column.at_most(self._sizes[swept] - across)
        columns = [column + n * (self._kernel.width // across) for n in range(across)]
        masked = self._kernel.is_ragged and not self._roles.is_dot
        masks = [e.first_lanes(self._sizes[swept] - start) if masked else None for start in columns]
        rows = [first + n for n in range(height)]
        return [Cell({held: r, swept: c}, mask) for r in rows for c, mask in zip(columns, masks, strict=True)]

    def _fetch(self, expr: Expr, cell: Cell) -> Value:
        view = self._staged.get(expr) or self._evaluator.views[expr]
        if expr in self._staged and not self._roles.is_dot:
            cell = Cell(cell.place)  # a panel is padded
        if self._kernel.in_pairs:
            return self._evaluator.load_pairs(view, cell, self._roles.lanes)
        return self._evaluator.load(view, cell, self._roles.lanes, expr.dtype)

    def _prefetch(self, position: Index) -> None:
        """What is read in place comes from far away, so each tile asks for a share of what comes next."""
        e, kernel, (held, swept, depth, _) = self._e, self._kernel, self._roles
        if not kernel.prefetches:
            return
        if self._roles.is_dot:
            share = (self._column - self._block.task_columns.start) // kernel.width * kernel.prefetches
            first = (
                self._cells[0].place[held]
                + kernel.tile[0]
                + share.at_most(kernel.tile[0] - kernel.prefetches)
            )
            axes, places = (
                {held, depth},
                [{held: first + n, depth: position} for n in range(kernel.prefetches)],
            )
        else:
            ahead = position + self._evaluator.frame.blocking.block_depth
            axes, places = (
                {swept, depth},
                [cell.place | {depth: ahead} for cell in self._cells[: kernel.tile[1]]],
            )
        for leaf in walk(self._needs, self._staged):
            if leaf.op == "operand" and leaf.axes == axes and leaf not in self._staged:
                for place in places:
                    e.prefetch(self._evaluator.views[leaf].address(place))

    def _step(self, position: Index, tail: Value) -> None:
        e, across = self._e, self._kernel.tile[1]
        cells = [Cell(own.place | {self._roles.depth: position}, tail or own.mask) for own in self._cells]
        beside = {
            (reducer, n): [self._evaluator.load(view, Cell(cells[n].place), self._roles.lanes, view.dtype)]
            for reducer, view in zip(self._beside_tile, self._beside.values(), strict=True)
            for n in range(across)
        }
        together = (
            across * max(1, _SIDE_BY_SIDE // across) if len(walk(self._needs, self._staged)) > 8 else across
        )
        for number, cell in enumerate(cells):
            if number % together == 0:
                self._values.evaluate(self._needs, cells[number : number + together])
            value_of = partial(self._values.at, cell=cell)
            for reducer, variables in zip(self._in_tile, self._totals[number], strict=True):
                old = [*map(e.load, variables)]
                new = reducer.with_term(old, value_of, e.load(self._position))
                for variable, before, after in zip(variables, old, new, strict=True):
                    # Missing pairs are read as zeros, which add nothing.
                    e.store(
                        after if tail is None or self._kernel.in_pairs else e.select(tail, after, before),
                        variable,
                    )
            for reducer in self._beside_tile:
                (before,) = beside[reducer, number % across]
                (after,) = reducer.with_term([before], value_of, None)
                is_last_row = number >= len(cells) - across
                beside[reducer, number % across] = [
                    after if is_last_row else e.select(self._is_new[number // across], after, before)
                ]
        for (reducer, n), (total,) in beside.items():
            e.write(total, self._beside[reducer.result, reducer.term].address(cells[n].place))

    def _finish(self) -> None:
        e, block = self._e, self._block
        states = [[[*map(e.load, variables)] for variables in own] for own in self._totals]
        if self._roles.is_dot:
            lanes, groups = self._across_lanes(states)
        else:
            lanes = self._roles.lanes
            groups = [_Group(own, [(cell, 0)]) for own, cell in zip(states, self._cells, strict=True)]
        if not self._kernel.in_blocks:
            self._write(groups, lanes)
            return
        address = e.index(e.load(block.waiting))
        kept = [(group.states, n, reducer) for group in groups for n, reducer in enumerate(self._in_tile)]
        places: list[list[tuple[Value, Index]]] = []
        for own, n, _ in kept:
            places.append([])
            for vector in own[n]:
                places[-1].append((e.variable(vector), address))
                address += e.lanes * self._kernel.dtype.itemsize
        e.store(address.value, block.waiting)
        with e.if_then(block.deep.start > block.task_deep.start):
            for (own, n, reducer), slots in zip(kept, places, strict=True):
                earlier = [e.read(at, vector.type) for vector, (_, at) in zip(own[n], slots, strict=True)]
                for vector, (variable, _) in zip(reducer.merged(earlier, own[n]), slots, strict=True):
                    e.store(vector, variable)
        for (own, n, _), slots in zip(kept, places, strict=True):
            own[n] = [e.load(variable) for variable, _ in slots]
        with e.if_else(block.deep.stop < block.task_deep.stop) as (waits, ends):
            with waits:
                for variable, at in (slot for slots in places for slot in slots):
                    e.write(e.load(variable), at)
            with ends:
                self._write(groups, lanes)

    def _across_lanes(self, states: list[list[State]]) -> tuple[Axis, list[_Group]]:
        """Each total is still spread over a vector. Gather them in runs along the output's last axis."""
        e, (height, across), lanes = self._e, self._kernel.tile, self._kernel.results[0].axes[-1]
        runs = [range(row * across, (row + 1) * across) for row in range(height)]
        if lanes == self._roles.held:
            runs = [range(column, height * across, across) for column in range(across)]
        length, groups = len(runs[0]), []
        mask = e.vector(torch.bool)([lane < length for lane in range(e.lanes)])
        for first in range(0, len(runs), e.lanes // length):
            chosen = runs[first : first + e.lanes // length]
            members = [states[number] for run in chosen for number in run]
            merged = [
                e.across_lanes([own[n] for own in members], r.merged) for n, r in enumerate(self._in_tile)
            ]
            groups.append(
                _Group(
                    merged,
                    [(Cell(self._cells[run[0]].place, mask), n * length) for n, run in enumerate(chosen)],
                )
            )
        return lanes, groups

    def _write(self, groups: Sequence[_Group], lanes: Axis) -> None:
        e, evaluator = self._e, self._evaluator
        states: dict[tuple[Result, Expr], State] = {}
        for result in self._kernel.in_tile:
            terms = totals_of(result)

            def fetch(
                expr: Expr, cell: Cell, result: Result = result, terms: dict[Expr, Expr] = terms
            ) -> Value:
                if expr in terms:
                    return states[result, terms[expr]][0]
                return evaluator.load(evaluator.views[expr], cell, lanes, expr.dtype)

            values = Values(evaluator, fetch, [*terms, *evaluator.views])
            for group in groups:
                for cell, first in group.cells:
                    order = [(first + lane) % e.lanes for lane in range(e.lanes)]
                    for reducer, state in zip(self._in_tile, group.states, strict=True):
                        states[reducer.result, reducer.term] = [
                            e.picked(v, v, order) if first else v for v in state
                        ]
                    values.evaluate([result.finish], [cell])
                    target, *winners = self._targets[result]
                    evaluator.store(values.at(result.finish, cell), result.finish.dtype, target, cell, lanes)
                    for view in winners:
                        evaluator.store(states[result, result.terms[0]][1], torch.int32, view, cell, lanes)
