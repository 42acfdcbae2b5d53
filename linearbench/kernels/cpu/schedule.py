"""How a problem is laid over the registers, the caches and the threads.

A kernel gives each axis a role. A tile of totals stays in registers while `depth`, the reduced axis,
runs. A few positions of `held` stay in the L1 cache while the tile moves along `swept`, a block of which
stays in the L2 cache. Vectors run along `swept`, or else along `depth`, as in a dot product.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from linearbench.kernels.expression import Axis, Expr
from linearbench.kernels.problem import Result

STAGED_TILES = 8  # along `held`, staged at a time


class Storage(NamedTuple):
    dtype: torch.dtype
    contiguous: frozenset[Axis]


class Roles(NamedTuple):
    held: Axis
    swept: Axis
    depth: Axis
    lanes: Axis

    @property
    def is_dot(self) -> bool:
        return self.lanes == self.depth


@dataclass(frozen=True)
class Kernel:
    """All that the machine code depends on. Sizes and strides come with each call."""

    results: tuple[Result, ...]  # one that reduces `held` is added up in a buffer, beside the tile
    arrays: tuple[Storage, ...]  # the operands, and then the outputs
    roles: Roles
    lanes: int
    tile: tuple[int, int] = (1, 1)  # vectors along `held` and `swept`
    # These parts of the terms are worked out once, into buffers that are laid out for the tile.
    staged_held: tuple[Expr, ...] = ()
    staged_swept: tuple[Expr, ...] = ()
    stages_down: bool = False  # `staged_held` is laid out along `held`, as its operands are, and not `depth`
    in_pairs: bool = False  # a product of bfloat16s, two steps of `depth` at a time
    is_ragged: bool = False  # the last vectors along `swept` are not full
    has_tail: bool = False  # the last step of `depth` is not full
    in_blocks: bool = False  # `depth` takes several blocks, and totals wait in a buffer between them
    prefetches: int = 0  # rows of the next held tile, at each step

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].terms[0].dtype

    @property
    def staged_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.in_pairs else self.dtype

    @property
    def width(self) -> int:
        """The positions of `swept` in a tile."""
        return self.tile[1] * (1 if self.roles.is_dot else self.lanes)

    @property
    def staged_rows(self) -> int:
        """The positions of `held` that a buffer has room for."""
        return rounded_up(STAGED_TILES * self.tile[0], self.lanes)

    @property
    def step(self) -> int:
        """The positions of `depth` that are taken at once."""
        return (self.lanes if self.roles.is_dot else 1) * (1 + self.in_pairs)

    @cached_property
    def in_tile(self) -> list[Result]:
        return [result for result in self.results if result.over == self.roles.depth]

    @cached_property
    def beside_tile(self) -> list[Result]:
        return [result for result in self.results if result.over == self.roles.held]


class Blocking(NamedTuple):
    """The numbers that a kernel is called with. A task is one piece of each axis."""

    threads: int
    task_held: int
    task_swept: int
    task_depth: int  # if this splits `depth`, each piece's totals go to an output of their own
    block_depth: int
    pitch: int  # elements from one row of a staged buffer to the next
    held_bytes: int  # of one buffer
    swept_bytes: int
    thread_bytes: int  # all of a thread's buffers


class Schedule(NamedTuple):
    kernel: Kernel
    blocking: Blocking
    cycles: float  # a rough estimate


def pieces_of(size: int, step: int) -> int:
    return -(-size // step)


def rounded_up(size: int, multiple: int) -> int:
    return pieces_of(size, multiple) * multiple
