"""The CPU kernel: out[i, j] = reduce over k of f(a[i, k], b[k, j], c[i, j]).

The forward pass and both gradients have this form. Threads share out panels of
columns. A panel of b is packed so that it stays in the L2 cache, and a tile of outputs stays in
vector registers while k runs.
"""

from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from linearbench.kernels.cpu.vectors import INT, INT32, Emitter, Index, Value, register_file
from linearbench.kernels.lowering import Steps, identity

# The int64 slots that a kernel is called with; the op's constants follow them as doubles.
Arguments = namedtuple(
    "Arguments",
    "thread threads counters a b c bias out winners scratch rows columns depth "
    "task_rows task_columns block_depth",
)


COUNTER_STRIDE = 16  # int64s, so that each thread's counter has a cache line to itself


@dataclass(frozen=True)
class Kernel:
    steps: Steps
    roles: str  # which of a, b and c each of the op's operands is
    itemsize: int
    reduce: str
    winners: bool
    transposed_b: bool  # b is stored as [j, k]

    @property
    def tile(self) -> tuple[int, int]:
        """Rows and vectors of outputs that fit in the registers, beside what the op needs."""
        vectors = register_file()[1] // 8
        arithmetic = sum(step[0] not in ("operand", "constant", "literal") for step in self.steps)
        reads_c = "c" in self.roles and ("operand", self.roles.index("c")) in self.steps
        if self.winners or arithmetic > 12:
            return 2, vectors
        return (3 if reads_c else 6 if arithmetic == 1 else 4), vectors

    @property
    def ends_in_product(self) -> bool:
        return self.steps[-1][0] == "mul"

    @property
    def panel_width(self) -> int:
        return self.tile[1] * register_file()[0] // self.itemsize


def build_reduce(kernel: Kernel) -> ir.Module:
    e = Emitter("kernel", kernel.itemsize)
    p = _arguments(e)
    width, (tile_rows, tile_vectors) = kernel.panel_width, kernel.tile
    panel = p.scratch + p.thread * p.block_depth * (width * kernel.itemsize)

    with _blocks(e, p) as (first_row, last_row, first_column, last_column):  # noqa: SIM117
        with e.loop(first_column, last_column, width) as j, e.loop(0, p.depth, p.block_depth) as k:
            columns, depth = (p.columns - j).at_most(width), (p.depth - k).at_most(p.block_depth)
            if kernel.transposed_b:
                source = p.b + (j * p.depth + k) * kernel.itemsize
                _transpose(e, source, p.depth, panel, e.index(width), columns, depth)
            else:
                with e.loop(0, depth) as row:
                    for lane in range(0, width, e.lanes):
                        offset = (k + row) * p.columns + j + lane
                        e.prefetch(p.b, offset + p.columns * 16)
                        e.write(e.read(p.b, offset, e.first_lanes(columns - lane)), panel, row * width + lane)
            # Whole tiles first, then smaller ones for the columns and rows that are left.
            lane_cell = e.variable(INT(0))
            for vectors in sorted({tile_vectors, 2, 1}, reverse=True):
                span = vectors * e.lanes
                with e.repeat(lambda: columns - e.index(e.load(lane_cell)) > span - e.lanes):  # noqa: B023
                    offset = e.index(e.load(lane_cell))
                    packed = panel + offset * kernel.itemsize
                    for i, rows in _row_tiles(e, first_row, last_row, tile_rows):
                        _tile(e, kernel, p, packed, (i, j + offset, k), (rows, vectors, depth))
                    e.store((offset + span).value, lane_cell)
    e.ret_void()
    return e.module


def build_thin_sum(kernel: Kernel) -> ir.Module:
    """The forward sum for few rows or columns, where packing would not pay: vectors run along k."""
    e = Emitter("kernel", kernel.itemsize)
    p, constants = _arguments(e), _constants(e, kernel)
    group = min(4, e.lanes)
    with _blocks(e, p) as (first_row, last_row, first_column, last_column):  # noqa: SIM117
        with e.loop(first_column, last_column, group) as j:
            columns = [(j + n).at_most(p.columns - 1) for n in range(group)]  # the last one may repeat
            for i, rows in _row_tiles(e, first_row, last_row, kernel.tile[1]):
                totals = {(r, n): e.variable(e.literal(0)) for r in range(rows) for n in range(group)}
                whole = p.depth - p.depth % e.lanes
                for start, stop, ragged in ((0, whole, False), (whole, p.depth, True)):
                    with e.loop(start, stop, e.lanes) as k:
                        mask = e.first_lanes(p.depth - k) if ragged else None
                        a = [e.read(p.a, (i + r) * p.depth + k, mask) for r in range(rows)]
                        b = [e.read(p.b, column * p.depth + k, mask) for column in columns]
                        for (r, n), total in totals.items():
                            value = e.evaluate(kernel.steps, (a[r], b[n]), constants)
                            value = e.select(mask, value, e.literal(0)) if ragged else value
                            e.store(e.fadd(e.load(total), value, flags=["contract"]), total)
                mask = e.first_lanes((p.columns - j).at_most(group))
                bias = e.read(p.bias, j, e.and_(mask, e.splat(p.bias > 0)))
                for r in range(rows):
                    sums = e.lane_sums([e.load(totals[r, n]) for n in range(group)])
                    e.write(e.fadd(sums, bias), p.out, (i + r) * p.columns + j, mask)
    e.ret_void()
    return e.module


def build_transpose(itemsize: int) -> ir.Module:
    """out[j, i] = a[i, j], several times as fast as torch's copy."""
    e = Emitter("kernel", itemsize)
    p = _arguments(e)
    with _blocks(e, p) as (_, _, j, last_column):
        source, target = p.a + j * itemsize, p.out + j * p.rows * itemsize
        _transpose(e, source, p.columns, target, p.rows, p.rows, last_column - j)
    e.ret_void()
    return e.module


def _arguments(e: Emitter) -> Arguments:
    shared = (e.index(e.load(e.slot(i), typ=INT)) for i in range(1, len(Arguments._fields)))
    return Arguments(_take(e, e.slot(0)), *shared)  # threads number themselves as they arrive


def _take(e: Emitter, counter: Value) -> Index:
    return e.index(e.atomic_rmw("add", counter, INT(1), "monotonic"))


@contextmanager
def _blocks(e: Emitter, p: Arguments) -> Iterator[tuple[Index, Index, Index, Index]]:
    """Loop over blocks of rows and columns: this thread's own share, then what others have left.

    A thread that gets the same share in each call finds it in its own cache, which is up to three
    times as fast as drawing every block from one counter.
    """
    across = (p.columns + p.task_columns - 1) // p.task_columns
    count = across * ((p.rows + p.task_rows - 1) // p.task_rows)
    turns = p.threads * (p.threads - p.thread).at_most(1)  # none for a thread that is not needed
    with e.loop(p.thread, p.thread + turns) as turn:
        owner = turn % p.threads
        counter = e.address(p.counters, owner * COUNTER_STRIDE, INT)
        first, end = count * owner // p.threads, count * (owner + 1) // p.threads
        task = e.variable(first.value)

        def takes_one() -> Value:
            e.store((first + _take(e, counter)).value, task)
            return e.index(e.load(task)) < end

        with e.repeat(takes_one):
            number = e.index(e.load(task))
            i, j = number // across * p.task_rows, number % across * p.task_columns
            yield i, (i + p.task_rows).at_most(p.rows), j, (j + p.task_columns).at_most(p.columns)


def _row_tiles(e: Emitter, start: Index, stop: Index, tallest: int) -> Iterator[tuple[Index, int]]:
    """Emit one loop for each height of tile, yielding its first row and its height."""
    for rows in sorted({tallest, min(tallest, 2), 1}, reverse=True):
        end = stop - (stop - start) % rows
        with e.loop(start, end, rows) as i:
            yield i, rows
        start = end


def _transpose(
    e: Emitter,
    source: Index,
    source_stride: Index,
    target: Index,
    target_stride: Index,
    rows: Index,
    columns: Index,
) -> None:
    with e.loop(0, rows, e.lanes) as i, e.loop(0, columns, e.lanes) as j:
        whole = e.and_(rows - i > e.lanes - 1, columns - j > e.lanes - 1)
        with e.if_else(whole) as branches:
            for branch, ragged in zip(branches, (False, True), strict=True):
                with branch:
                    # At an edge, the last row is read again and the last column's copy is rewritten.
                    block = []
                    for lane in range(e.lanes):
                        row = (i + lane).at_most(rows - 1) if ragged else i + lane
                        mask = e.first_lanes(columns - j) if ragged else None
                        block.append(e.read(source, row * source_stride + j, mask))
                    for lane, vector in reversed(list(enumerate(e.transposed(block)))):
                        column = (j + lane).at_most(columns - 1) if ragged else j + lane
                        mask = e.first_lanes(rows - i) if ragged else None
                        e.write(vector, target, column * target_stride + i, mask)


def _tile(
    e: Emitter,
    kernel: Kernel,
    p: Arguments,
    panel: Index,
    corner: tuple[Index, Index, Index],
    size: tuple[int, int, Index],
) -> None:
    (i, j, k), (rows, vectors, depth) = corner, size
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    masks = [None] * (vectors - 1) + [e.first_lanes(p.columns - j - (vectors - 1) * e.lanes)]
    offsets = {(r, v): (i + r) * p.columns + j + v * e.lanes for r, v in cells}
    constants = _constants(e, kernel)
    c = {(r, v): e.read(p.c, offsets[r, v], masks[v]) if "c" in kernel.roles else None for r, v in cells}

    totals = {cell: e.variable(e.literal(identity(kernel.reduce))) for cell in cells}
    winners = {cell: e.variable(e.integers(None)) for cell in cells}
    if kernel.reduce == "sum":
        for offset in offsets.values():
            e.prefetch(p.out, offset)
    else:
        with e.if_then(k > 0):
            for r, v in cells:
                e.store(e.read(p.out, offsets[r, v], masks[v]), totals[r, v])
                if kernel.winners:
                    e.store(e.read(p.winners, offsets[r, v], masks[v], e.integers), winners[r, v])

    # A 1 that the compiler cannot see through puts the additions on the multipliers, which are idle.
    one = e.splat(e.sitofp(p.threads.at_most(1).value, e.scalar))
    positions = e.variable(e.splat(e.trunc(k.value, INT32)))  # counted as a vector: a broadcast is slower
    with e.loop(0, depth) as step:
        b = [e.read(panel, step * kernel.panel_width + v * e.lanes) for v in range(vectors)]
        position = e.load(positions)
        e.store(e.add(position, e.integers([1] * e.lanes)), positions)
        for r in range(rows):
            a = e.splat(e.load(e.address(p.a, (i + r) * p.depth + k + step), typ=e.scalar))
            for v in range(vectors):
                operands = [{"a": a, "b": b[v], "c": c[r, v]}[role] for role in kernel.roles]
                value, total = e.evaluate(kernel.steps, operands, constants), e.load(totals[r, v])
                if kernel.reduce == "sum":
                    product = value if kernel.ends_in_product else e.fmul(value, one, flags=["contract"])
                    e.store(e.fadd(total, product, flags=["contract"]), totals[r, v])
                elif not kernel.winners:
                    keeps = e.fcmp_ordered(">" if kernel.reduce == "max" else "<", total, value)
                    is_number = e.fcmp_ordered("==", total, total)
                    e.store(e.select(is_number, e.select(keeps, total, value), total), totals[r, v])
                else:
                    # As torch.max: the first NaN wins, or else the first of the best.
                    beats = e.fcmp_unordered(">" if kernel.reduce == "max" else "<", value, total)
                    wins = e.and_(e.fcmp_ordered("==", total, total), beats)
                    e.store(e.select(wins, value, total), totals[r, v])
                    e.store(e.select(wins, position, e.load(winners[r, v])), winners[r, v])

    if kernel.reduce == "sum":
        with e.if_then(k > 0):
            for r, v in cells:
                e.store(e.fadd(e.load(totals[r, v]), e.read(p.out, offsets[r, v], masks[v])), totals[r, v])
    with e.if_then(e.and_(p.bias > 0, k + depth > p.depth - 1)):
        for r, v in cells:
            e.store(e.fadd(e.load(totals[r, v]), e.read(p.bias, j + v * e.lanes, masks[v])), totals[r, v])
    for r, v in cells:
        e.write(e.load(totals[r, v]), p.out, offsets[r, v], masks[v])
        if kernel.winners:
            e.write(e.load(winners[r, v]), p.winners, offsets[r, v], masks[v])


def _constants(e: Emitter, kernel: Kernel) -> list[Value]:
    count = 1 + max((step[1] for step in kernel.steps if step[0] == "constant"), default=-1)
    doubles = [e.load(e.slot(len(Arguments._fields) + i), typ=ir.DoubleType()) for i in range(count)]
    return [e.splat(value if e.itemsize == 8 else e.fptrunc(value, e.scalar)) for value in doubles]
