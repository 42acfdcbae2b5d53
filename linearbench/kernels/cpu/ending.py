"""What becomes of a tile's totals: they wait for the next block of `depth`, or are finished and written."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from linearbench.kernels.cpu.frame import Span, View
from linearbench.kernels.cpu.instructions import flushed_to_bfloat16
from linearbench.kernels.cpu.schedule import Kernel
from linearbench.kernels.cpu.tile import Tile
from linearbench.kernels.cpu.totals import State
from linearbench.kernels.cpu.values import Cell, Evaluator, Values
from linearbench.kernels.cpu.vectors import Value
from linearbench.kernels.expression import Expr, walk
from linearbench.kernels.problem import Result


class _Group(NamedTuple):
    """Vectors of totals, and the cells that lie in them, each from some lane on."""

    states: list[State]  # by reducer
    cells: list[tuple[Cell, int]]


class Ending:
    def __init__(self, kernel: Kernel, evaluator: Evaluator, tile: Tile, totals: list[list[State]]):
        self._kernel, self._evaluator, self._e, self._tile = kernel, evaluator, evaluator.e, tile
        if kernel.roles.is_dot:
            self._lanes = kernel.results[0].axes[-1]
            self._groups = self._across_lanes(totals)
        else:
            self._lanes = kernel.roles.lanes
            self._groups = [_Group(own, [(cell, 0)]) for own, cell in zip(totals, tile.cells, strict=True)]

    def emit(self, targets: dict[Result, list[View]], block: Span, task: Span, waiting: Value) -> None:
        """`waiting` is a variable: the address where this tile's totals wait. It is moved on to the next."""
        e = self._e
        if not self._kernel.in_blocks:
            self._write(targets)
            return
        variables = [[[*map(e.variable, state)] for state in group.states] for group in self._groups]
        addresses, address = {}, e.index(e.load(waiting))
        for variable in (variable for group in variables for state in group for variable in state):
            addresses[variable], address = address, address + e.lanes * self._kernel.dtype.itemsize
        e.store(address.value, waiting)

        with e.if_then(block.start > task.start):
            for group in variables:
                for reducer, state in zip(self._tile.reducers, group, strict=True):
                    later = [*map(e.load, state)]
                    earlier = [
                        e.read(addresses[own], now.type) for own, now in zip(state, later, strict=True)
                    ]
                    for variable, vector in zip(state, reducer.merged(earlier, later), strict=True):
                        e.store(vector, variable)
        with e.if_else(block.stop < task.stop) as (waits, ends):
            with waits:
                for variable, address in addresses.items():
                    e.write(e.load(variable), address)
            with ends:
                for own, group in zip(self._groups, variables, strict=True):
                    own.states[:] = [[*map(e.load, state)] for state in group]
                self._write(targets)

    def _across_lanes(self, totals: list[list[State]]) -> list[_Group]:
        """Each total is still spread over a vector. Gather them in runs along the output's last axis."""
        e, (height, across) = self._e, self._kernel.tile
        if self._lanes == self._kernel.roles.held:
            runs = [range(column, height * across, across) for column in range(across)]
        else:
            runs = [range(row * across, (row + 1) * across) for row in range(height)]
        length, groups = len(runs[0]), []
        mask = e.vector(torch.bool)([lane < length for lane in range(e.lanes)])
        for first in range(0, len(runs), e.lanes // length):
            chosen = runs[first : first + e.lanes // length]
            states = [
                e.across_lanes([totals[cell][n] for run in chosen for cell in run], reducer.merged)
                for n, reducer in enumerate(self._tile.reducers)
            ]
            cells = [(Cell(self._tile.cells[run[0]].place, mask), n * length) for n, run in enumerate(chosen)]
            groups.append(_Group(states, cells))
        return groups

    def _write(self, targets: dict[Result, list[View]]) -> None:
        for result in self._kernel.in_tile:
            self._write_result(result, *targets[result])

    def _write_result(self, result: Result, target: View, winners: View | None = None) -> None:
        e, evaluator = self._e, self._evaluator
        positions = [n for n, reducer in enumerate(self._tile.reducers) if reducer.result is result]
        totals = [expr for expr in walk([result.finish]) if expr.op == "total"]
        states: Sequence[State] = ()

        def fetch(expr: Expr, cell: Cell) -> Value:
            if expr.op == "total":
                return states[expr.detail][0]
            return evaluator.load(evaluator.views[expr], cell, self._lanes, expr.dtype)

        values = Values(evaluator, fetch, [*totals, *evaluator.views])
        for group in self._groups:
            for cell, first in group.cells:
                rotation = [(first + lane) % e.lanes for lane in range(e.lanes)]
                states = [[e.picked(own, own, rotation) for own in group.states[n]] for n in positions]
                values.evaluate([result.finish], [cell])
                value, dtype = values.at(result.finish, cell), result.finish.dtype
                if self._kernel.in_pairs and (dtype, target.dtype) == (torch.float32, torch.bfloat16):
                    value, dtype = flushed_to_bfloat16(e, value), torch.bfloat16
                evaluator.store(value, dtype, target, cell, self._lanes)
                if winners:
                    evaluator.store(states[0][1], torch.int32, winners, cell, self._lanes)
