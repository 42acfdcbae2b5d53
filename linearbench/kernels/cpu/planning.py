"""Choose a problem's schedule, by a rough count of the cycles that each would take."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from linearbench.kernels.cpu.host import Processor
from linearbench.kernels.cpu.schedule import STAGED_TILES, Blocking, Kernel, Roles, Storage
from linearbench.kernels.expression import CUBE, HALF_TYPES, Axis, Expr, walk
from linearbench.kernels.problem import Problem, Reduction, Result

# Cycles, of which a vector instruction takes one.
_GATHER, _SCATTER, _TRANSPOSE, _DIVISION, _FROM_MEMORY = 40, 70, 6, 4, 4
_LATENCY = 8  # the fewest instructions in a step that keep the processor busy
_WAKING = 5000  # a thread
_JOINING = 100_000  # the pieces of a split reduction, in torch

# Bytes.
_SWEPT_BLOCK = 384 << 10  # a part of any recent L2 cache
_WAITING_TOTALS = 256 << 10
_ALL_BUFFERS = 8 << 20  # for all threads together
_SPLIT_TOTALS = 4 << 20
_DOT_ROW, _PANEL_DEPTH, _IN_PLACE_DEPTH = 4096, 384, 16
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


class Schedule(NamedTuple):
    kernel: Kernel
    blocking: Blocking
    cycles: float


class _Side(NamedTuple):
    """The parts of the terms that lie on `depth` and on only one of the tile's axes."""

    parts: tuple[Expr, ...]
    leaves: tuple[Expr, ...]
    work: int


class _Terms(NamedTuple):
    work: int  # instructions for one cell at one step
    registers: int  # that one cell keeps
    held: _Side
    swept: _Side
    in_cube: tuple[Expr, ...]  # operands on all three axes


class _Draft(NamedTuple):
    roles: Roles
    tile: tuple[int, int]
    stages_held: bool
    stages_swept: bool
    in_tiles: float  # cycles
    per_held_pass: float
    per_swept_pass: float


def schedule(problem: Problem, processor: Processor, threads: int) -> Schedule | None:
    """None if one kernel cannot give all these results."""
    return _Planner(problem, processor).best(threads)


class _Planner:
    def __init__(self, problem: Problem, processor: Processor):
        self._problem, self._sizes, self._processor = problem, problem.sizes, processor
        self._dtype = problem.results[0].terms[0].dtype
        self._lanes = processor.vector_bytes // self._dtype.itemsize
        arrays = [
            *problem.operands,
            *(array for result in problem.results for array in problem.outputs(result)),
        ]
        self._arrays = tuple(
            Storage(array.dtype, frozenset(a for a in CUBE if array.strides[a] == 1 or self._sizes[a] == 1))
            for array in arrays
        )
        self._in_pairs = processor.has_bfloat16_dot and self._is_bfloat16_product()
        self._itemsize = 2 if self._in_pairs else self._dtype.itemsize

    def best(self, threads: int) -> Schedule | None:
        by_roles = (min(self._drafts(roles), key=self._alone, default=None) for roles in self._roles())
        found = (self._blocked(draft, threads) for draft in by_roles if draft)
        return min(filter(None, found), key=lambda own: own.cycles, default=None)

    def _is_bfloat16_product(self) -> bool:
        (result, *others), arrays = self._problem.results, self._arrays
        if (
            others
            or len(result.terms) > 1
            or result.reduction != Reduction.SUM
            or result.terms[0].op != "mul"
        ):
            return False
        factors = result.terms[0].args
        stored = all(own.op == "operand" and arrays[own.detail].dtype == torch.bfloat16 for own in factors)
        return stored and {own.axes for own in factors} == {
            frozenset((axis, result.over)) for axis in result.axes
        }

    def _roles(self) -> Iterator[Roles]:
        reduced = {result.over for result in self._problem.results}
        for held, swept, depth in itertools.permutations(CUBE):
            if reduced in ({depth}, {depth, held}):
                yield Roles(held, swept, depth, swept)
            if reduced == {depth}:
                yield Roles(held, swept, depth, depth)

    def _drafts(self, roles: Roles) -> Iterator[_Draft]:
        terms, (held, swept, depth) = (
            _terms(self._problem.results, roles),
            (self._sizes[a] for a in roles[:3]),
        )
        per_step = (self._lanes if roles.is_dot else 1) * (1 + self._in_pairs)
        steps, stores = _pieces(depth, per_step), self._stores(roles)
        ways = [self._ways(terms.held, roles, roles.held), self._ways(terms.swept, roles, roles.swept)]
        work = terms.work + sum(self._loading(leaf, roles.lanes) for leaf in terms.in_cube)
        for height, across in self._tiles(roles, terms):
            down = _pieces(held, height)
            tiles = down * _pieces(swept, across * (1 if roles.is_dot else self._lanes))
            for (stages_held, per_row, staging_held), (
                stages_swept,
                per_column,
                staging_swept,
            ) in itertools.product(*ways):
                # In place, the rows of a wide block would push each other out of the cache.
                is_wide = swept * self._itemsize > 512 and depth > _IN_PLACE_DEPTH
                if terms.swept.parts and not (stages_swept or roles.is_dot) and is_wide and down > 2:
                    continue
                cells, loads = (
                    height * across,
                    height * len(terms.held.parts) + 2 * across * len(terms.swept.parts),
                )
                step = (
                    max(cells * work + height * per_row + across * per_column, _LATENCY, loads)
                    + 0.1 * loads
                    + 0.5
                )
                in_tiles = tiles * (steps * step + cells * stores + 20)
                yield _Draft(
                    roles, (height, across), stages_held, stages_swept, in_tiles, staging_held, staging_swept
                )

    def _tiles(self, roles: Roles, terms: _Terms) -> Iterator[tuple[int, int]]:
        held, swept = self._sizes[roles.held], self._sizes[roles.swept]
        spare = 1 if terms.work == 1 else 3 if terms.work < 6 else 8
        for height, across in itertools.product((1, 2, 3, 4, 6, 8), (1, 2, 3, 4)):
            cells = height * across
            registers = (
                cells * terms.registers + across * len(terms.swept.parts) + len(terms.held.parts) + spare
            )
            # A long term has enough to do in a small tile, which compiles sooner.
            fits = registers <= self._processor.registers and (cells <= 4 or cells * terms.work <= 160)
            inside = height <= held and (
                not roles.is_dot or (across <= swept and max(height, across) <= self._lanes)
            )
            if cells == 1 or (fits and inside):
                yield height, across

    def _ways(self, side: _Side, roles: Roles, axis: Axis) -> list[tuple[bool, float, float]]:
        """(whether it is staged, cycles for each use in the tile, cycles for each pass over it)."""
        size, depth = self._sizes[axis], self._sizes[roles.depth]
        is_broadcast = axis == roles.held and not roles.is_dot
        along = roles.depth if is_broadcast else roles.lanes
        vectors = (
            _pieces(depth, self._lanes) * size if along == roles.depth else _pieces(size, self._lanes) * depth
        )
        reading = (
            len(side.leaves) * size * depth * self._itemsize / self._processor.vector_bytes * _FROM_MEMORY
        )
        contiguous = all(along in self._arrays[leaf.detail].contiguous for leaf in side.leaves)
        ways = []
        if side.parts:
            staging = 3 + side.work + sum(self._staging(leaf, along) for leaf in side.leaves)
            ways.append(
                (True, 0.0, reading + vectors * staging + 10 * (size if along == roles.depth else depth))
            )
        if not self._in_pairs:
            loading = sum(self._loading(leaf, roles.lanes) for leaf in side.leaves)
            # One element from each of many pages is slow, though it needs no instruction.
            ways.append(
                (False, side.work + loading + (is_broadcast and not contiguous and depth > 32), reading)
            )
        elif contiguous and (roles.is_dot or (is_broadcast and depth % 2 == 0)):
            ways.append((False, 0.0, reading))
        return ways

    def _loading(self, leaf: Expr, lanes: Axis) -> int:
        storage = self._arrays[leaf.detail]
        converting = (storage.dtype in HALF_TYPES) * (1 if storage.dtype == torch.float16 else 2)
        return converting + _GATHER * (lanes in leaf.axes and lanes not in storage.contiguous)

    def _staging(self, leaf: Expr, lanes: Axis) -> int:
        contiguous = self._arrays[leaf.detail].contiguous
        return (
            _TRANSPOSE if lanes not in contiguous and leaf.axes & contiguous else self._loading(leaf, lanes)
        )

    def _stores(self, roles: Roles) -> float:
        """The cycles to finish one cell."""
        results = [result for result in self._problem.results if result.over == roles.depth]
        if roles.is_dot:
            return sum(len(own.terms) * (12 if own.with_winners else 5) for own in results)
        contiguous = [
            roles.swept == own.axes[-1] or self._sizes[own.axes[-1]] == 1 for own in self._problem.results
        ]
        return 2 * len(results) + _SCATTER * contiguous.count(False)

    def _alone(self, draft: _Draft) -> float:
        return draft.in_tiles + draft.per_held_pass + draft.per_swept_pass

    def _blocked(self, draft: _Draft, threads: int) -> Schedule | None:
        roles, results, (height, across) = draft.roles, self._problem.results, draft.tile
        terms, batch = _terms(results, roles), self._sizes[Axis.BATCH]
        held, swept, depth = (self._sizes[axis] for axis in roles[:3])
        width, grain = across * (1 if roles.is_dot else self._lanes), 2 * self._lanes
        threads = max(1, min(threads, int(batch * self._alone(draft) / _WAKING)))
        in_tile = sum(len(own.terms) + own.with_winners for own in results if own.over == roles.depth)
        beside = sum(len(own.terms) for own in results if own.over == roles.held)
        share = min(1.0, _ALL_BUFFERS / (threads * 2 * (_SWEPT_BLOCK + _WAITING_TOTALS)))
        room = int(share * _SWEPT_BLOCK) // (self._itemsize * max(1, len(terms.swept.parts) + beside))

        streams = (
            bool(terms.swept.parts)
            and not (roles.is_dot or draft.stages_swept)
            and swept * self._itemsize > 512
        )
        if roles.is_dot:
            deepest = min(
                room // width,
                room if swept <= 2 * width and not draft.stages_held else _DOT_ROW // self._itemsize,
            )
        else:
            deepest = (
                _IN_PLACE_DEPTH if streams else min(room // width, _PANEL_DEPTH * 4 // min(4, self._itemsize))
            )
        block_depth = _even_piece(
            depth, _pieces(depth, max(deepest, grain * (not streams))), 16 if streams else grain
        )
        widest = max(width, room // min(block_depth, depth) // width * width)
        tallest = held
        if depth > block_depth:
            waiting = (
                share
                * (_ALL_BUFFERS // (2 * threads) if beside else _WAITING_TOTALS)
                / (in_tile * self._dtype.itemsize)
            )
            widest = max(
                width, min(widest, int(waiting / min(held, held if beside else 128)) // width * width)
            )
            tallest = max(height, int(waiting / min(widest, swept)))
        if beside and tallest < held:
            return None

        def with_pieces(down: int, side: int, deep: int) -> tuple[float, int, int, int]:
            steps = (
                _even_piece(held, down, height),
                _even_piece(swept, side, width),
                _even_piece(depth, deep, grain),
            )
            down, side, deep = _pieces(held, steps[0]), _pieces(swept, steps[1]), _pieces(depth, steps[2])
            largest = math.prod(
                min(1, step / size) for step, size in zip(steps, (held, swept, depth), strict=True)
            )
            task = largest * (draft.in_tiles + draft.per_held_pass * side + draft.per_swept_pass * down) + 200
            # Another process may slow a thread down, and small tasks let the rest take over.
            rounds = _pieces(batch * down * side * deep, threads) + 0.2 * (threads > 1)
            return (rounds * task + (deep > 1) * (_JOINING + deep * batch * held * swept), *steps)

        counts = [count for count in _COUNTS if count <= 8 * threads] if threads > 1 else [1]
        splits = (
            results[0].reduction == Reduction.SUM
            and batch * held * swept * in_tile * threads * 8 <= _SPLIT_TOTALS
        )
        downs = [1] if beside else [_pieces(held, tallest) * count for count in counts]
        sides = [_pieces(swept, widest) * count for count in counts]
        options = itertools.product(downs, sides, (1, threads) if splits else (1,))
        cycles, task_held, task_swept, task_depth = min(itertools.starmap(with_pieces, options))

        in_blocks, pitch = (
            task_depth > block_depth and depth > block_depth,
            _round_up(block_depth, grain) + grain,
        )
        block_depth = block_depth if roles.is_dot else min(block_depth, _round_up(depth, 2))
        held_bytes = _round_up(STAGED_TILES * height * pitch * self._itemsize, 64)
        swept_bytes = _round_up(task_swept * (pitch if roles.is_dot else block_depth) * self._itemsize, 64)
        staged_held, staged_swept = (
            terms.held.parts * draft.stages_held,
            terms.swept.parts * draft.stages_swept,
        )
        # A dot product's totals fill only a part of their vectors.
        per_tile = _pieces(height * across, self._lanes // 2) if roles.is_dot else height * across
        waiting_vectors = in_blocks * in_tile * per_tile * (task_held // height) * (task_swept // width)
        thread_bytes = len(staged_held) * held_bytes + (len(staged_swept) + beside) * swept_bytes
        thread_bytes += _round_up(waiting_vectors * self._processor.vector_bytes, 64)
        blocking = Blocking(
            threads,
            task_held,
            task_swept,
            task_depth,
            block_depth,
            pitch,
            held_bytes,
            swept_bytes,
            thread_bytes,
        )
        step = self._lanes * (1 + self._in_pairs)
        prefetches = (
            _pieces(height, min(swept, task_swept) // width)
            if roles.is_dot
            else streams and depth > block_depth
        )
        is_ragged = bool(depth % step if roles.is_dot else swept % width)
        kernel = Kernel(
            results,
            self._arrays,
            roles,
            self._lanes,
            draft.tile,
            staged_held,
            staged_swept,
            self._in_pairs,
            is_ragged,
            in_blocks,
            int(prefetches),
        )
        return Schedule(kernel, blocking, cycles)


@lru_cache(maxsize=256)
def _terms(results: tuple[Result, ...], roles: Roles) -> _Terms:
    roots = [term for result in results for term in result.terms]
    inner, fixed, sides = (
        dict[Expr, None](),
        dict[Expr, None](),
        {roles.held: dict[Expr, None](), roles.swept: dict[Expr, None]()},
    )
    # A term's last product is part of its sum.
    pending = [part for root in roots for part in (root.args if root.op in ("mul", "where") else [root])]
    while pending:
        expr = pending.pop()
        spanned = expr.axes & sides.keys()
        if roles.depth not in expr.axes:
            fixed[expr] = None
        elif len(spanned) == 1 and expr.dtype == roots[0].dtype:
            sides[next(iter(spanned))][expr] = None
        elif expr not in inner:
            inner[expr] = None
            pending += expr.args
    adding = sum(
        len(own.terms) * (4 if own.with_winners else 2 if own.reduction.has_winner else 1) for own in results
    )
    totals = sum(len(own.terms) + own.with_winners for own in results if own.over == roles.depth)
    registers = totals + sum(len(expr.axes) == 2 for expr in fixed)
    held, swept = (_Side(tuple(parts), _leaves(walk(parts)), _work(walk(parts))) for parts in sides.values())
    return _Terms(adding + _work(list(inner)), registers, held, swept, _leaves(list(inner)))


def _leaves(nodes: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(expr for expr in nodes if expr.op == "operand")


def _work(nodes: Sequence[Expr]) -> int:
    return sum(_DIVISION if n.op in ("div", "sqrt") else 1 for n in nodes if n.args and n.op != "bitcast")


def _pieces(size: int, step: int) -> int:
    return -(-size // step)


def _round_up(size: int, multiple: int) -> int:
    return _pieces(size, multiple) * multiple


def _even_piece(size: int, count: int, multiple: int) -> int:
    return _round_up(_pieces(size, count), multiple)
