"""Choose a kernel's tile, and what it stages, by a rough count of cycles. A vector instruction takes one."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from linearbench.kernels.cpu.host import Processor
from linearbench.kernels.cpu.schedule import Kernel, pieces_of
from linearbench.kernels.cpu.terms import Side, terms_of
from linearbench.kernels.expression import Axis, Expr

_GATHER, _SCATTER, _TRANSPOSE, _FROM_MEMORY = 40, 90, 8, 4  # a vector
_NEW_TILE, _NEW_ROW = 20, 4
_ACROSS_LANES = 6  # to add up one total of a dot product
_LATENCY = 8  # the fewest instructions in a step that keep the processor busy
_OVERLAPPED_STEPS = 16  # a tile with no more runs beside the next
_PER_LOAD, _PER_STEP, _JUMBLED = 0.2, 2, 12
_CONVERTING = {torch.float16: 1, torch.bfloat16: 2}

_MASK_REGISTERS = 8
_LONGEST_STEP = 160  # instructions: a long term has enough to do in a small tile, which compiles sooner
_FAR_APART = 512  # bytes from row to row, from which the rows of a block push each other out of the cache
_PAGE, _CACHES = 4096, 24 << 20  # bytes
_FEW_ROWS = 4  # with no more, a product waits for memory
EXACT_ROWS = 8  # a tile for more rows serves a range of them
STREAMED_ROWS = 16  # so many can still be read in place


class Draft(NamedTuple):
    kernel: Kernel
    streams: bool  # the swept block is read in place, a few long rows at a time
    # Cycles.
    in_tiles: float
    per_held_pass: float
    per_swept_pass: float

    @property
    def cycles(self) -> float:
        return self.in_tiles + self.per_held_pass + self.per_swept_pass

    def for_any_size(self) -> "Draft":
        kernel = self.kernel
        return self._replace(
            kernel=replace(kernel, is_ragged=not kernel.roles.is_dot, has_tail=kernel.step > 1)
        )

    def scaled(self, factor: float) -> "Draft":
        """For `factor` times as many rows."""
        held, swept = (1 if axis == Axis.ROW else factor for axis in self.kernel.roles[1::-1])
        return Draft(
            self.kernel,
            self.streams,
            self.in_tiles * factor,
            self.per_held_pass * held,
            self.per_swept_pass * swept,
        )


class _Reading(NamedTuple):
    """One way to read a side, and its cycles."""

    staged: tuple[Expr, ...]
    along: Axis | None  # the vectors that it is staged in
    per_use: float
    per_pass: float


class Tiling:
    def __init__(self, kernel: Kernel, sizes: tuple[int, ...], processor: Processor):
        """`kernel` has its roles, but no tile yet."""
        self._kernel, self._sizes, self._processor, self._roles = kernel, sizes, processor, kernel.roles
        self._terms = terms_of(kernel.results, kernel.roles)
        self._held, self._swept, self._depth = (sizes[axis] for axis in kernel.roles[:3])
        self._itemsize = kernel.staged_dtype.itemsize

    def best(self, tiles: Iterable[tuple[int, int]] = ()) -> Draft | None:
        readings = itertools.product(
            self._readings(self._terms.held, self._roles.held),
            self._readings(self._terms.swept, self._roles.swept),
        )
        options = [
            (in_tiles + held.per_pass + swept.per_pass, in_tiles, tile, held, swept)
            for (held, swept), tile in itertools.product(readings, tiles or self._tiles())
            if (in_tiles := self._cycles(*tile, held, swept)) is not None
        ]
        if not options:
            return None
        _, in_tiles, tile, held, swept = min(options, key=lambda option: option[0])
        kernel = replace(self._kernel, tile=tile, staged_held=held.staged, staged_swept=swept.staged)
        kernel = replace(kernel, stages_down=held.along == self._roles.held)
        return Draft(kernel, self._streams(swept), in_tiles, held.per_pass, swept.per_pass)

    def _tiles(self) -> Iterator[tuple[int, int]]:
        terms, is_dot = self._terms, self._roles.is_dot
        spare = len(terms.held.parts) + (1 if terms.work == 1 else 3 if terms.work < 6 else 8)
        yield 1, 1
        for height, across in itertools.product((1, 2, 3, 4, 6, 8), (1, 2, 3, 4)):
            cells = height * across
            if (
                cells * terms.registers + across * len(terms.swept.parts) + spare <= self._processor.registers
                and (cells <= 4 or cells * terms.work <= _LONGEST_STEP)
                and (cells <= _MASK_REGISTERS or not terms.uses_masks)
                and height <= self._held
                and not (is_dot and (across > self._swept or max(height, across) > self._kernel.lanes))
            ):
                yield height, across

    def _cycles(self, height: int, across: int, held: _Reading, swept: _Reading) -> float | None:
        """In all the tiles. None if this tile cannot read its operands that way."""
        terms, roles, cells = self._terms, self._roles, height * across
        down = self._pieces(roles.held, height)
        if self._streams(swept) and (down > 1 or terms.totals_beside):
            return None
        work = terms.work + sum(map(self._loading, terms.other_operands))
        busy = cells * work + height * held.per_use + across * swept.per_use
        if swept.staged and not roles.is_dot and self._is_wide():
            busy += 2 * across * _FROM_MEMORY / down  # it is fetched a short piece of each row at a time
        # A vector that straddles two cache lines counts twice, and so does one from the L2 cache.
        straddles = roles.is_dot and self._depth * self._itemsize % self._processor.vector_bytes > 0
        loads = height * len(terms.held.parts) * (1 + straddles) + 2 * across * len(terms.swept.parts)
        steps = self._pieces(roles.depth, self._kernel.step)
        step = max(busy, loads, _LATENCY if steps > _OVERLAPPED_STEPS else 0) + _PER_LOAD * loads + _PER_STEP
        step += _JUMBLED * (
            self._jumbled(height, self._held, self._swept) + self._jumbled(across, self._swept, self._held)
        )
        tiles = down * self._pieces(roles.swept, across * (1 if roles.is_dot else self._kernel.lanes))
        return tiles * (steps * step + cells * self._finishing() + _NEW_TILE)

    def _jumbled(self, count: int, size: int, other_size: int) -> int:
        """How many short rows a tile takes at once from main memory, which gives them best one by one."""
        row = self._depth * self._itemsize
        is_streamed = self._roles.is_dot and other_size <= _FEW_ROWS and size * row > _CACHES
        return count if is_streamed and count > 1 and row < _PAGE // 2 else 0

    def _pieces(self, axis: Axis, step: int) -> float:
        if axis == Axis.ROW and self._sizes[axis] > EXACT_ROWS:  # on average, half of the last is wasted
            return (self._sizes[axis] + (step - 1) / 2) / step
        return pieces_of(self._sizes[axis], step)

    def _streams(self, swept: _Reading) -> bool:
        in_place = bool(self._terms.swept.parts) and not (self._roles.is_dot or swept.staged)
        return in_place and self._is_wide()

    def _is_wide(self) -> bool:
        return self._swept * self._itemsize > _FAR_APART and self._depth > STREAMED_ROWS

    def _readings(self, side: Side, axis: Axis) -> Iterator[_Reading]:
        roles, size = self._roles, self._sizes[axis]
        vectors = size * self._depth * self._itemsize / self._processor.vector_bytes
        fetching = len(side.operands) * vectors * _FROM_MEMORY
        is_broadcast = axis == roles.held and not roles.is_dot
        directions = (roles.depth, axis) if is_broadcast else (roles.lanes,)
        for along in directions if side.parts else ():
            length, rows = (self._depth, size) if along == roles.depth else (size, self._depth)
            per_vector = 3 + side.work + sum(self._staging(expr, along) for expr in side.operands)
            staging = rows * (pieces_of(length, self._kernel.lanes) * per_vector + _NEW_ROW)
            yield _Reading(side.parts, along, 0, fetching + staging)

        is_contiguous = all(
            directions[0] in self._kernel.arrays[expr.detail].contiguous for expr in side.operands
        )
        if not self._kernel.in_pairs:
            # One element from each of many pages is slow, though it takes no instruction.
            is_far = size * self._itemsize > _FAR_APART and self._depth > 8
            is_scattered = is_broadcast and is_far and not is_contiguous
            per_use = side.work + sum(map(self._loading, side.operands)) + is_scattered
            yield _Reading((), None, per_use, fetching)
        elif is_contiguous and (roles.is_dot or is_broadcast):
            yield _Reading((), None, 0, fetching)

    def _loading(self, operand: Expr, along: Axis | None = None) -> int:
        storage, lanes = self._kernel.arrays[operand.detail], along or self._roles.lanes
        return _CONVERTING.get(storage.dtype, 0) + _GATHER * (lanes in operand.axes - storage.contiguous)

    def _staging(self, operand: Expr, along: Axis) -> int:
        contiguous = self._kernel.arrays[operand.detail].contiguous
        is_turned = along not in contiguous and operand.axes & contiguous
        return _TRANSPOSE if is_turned else self._loading(operand, along)

    def _finishing(self) -> int:
        """The cycles to finish one cell."""
        if self._roles.is_dot:
            return self._terms.totals_in_tile**2 * _ACROSS_LANES
        results, sizes = self._kernel.results, self._sizes
        scattered = [own for own in results if own.axes[-1] != self._roles.swept and sizes[own.axes[-1]] > 1]
        narrowing = 6 * (self._kernel.arrays[-1].dtype == torch.bfloat16 and not self._kernel.in_pairs)
        scattering = _SCATTER * sum(1 + own.with_winners for own in scattered)
        return 2 * self._terms.totals_in_tile + narrowing + scattering
