"""Any program on any device, in plain torch, one bounded tile at a time."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from linearbench.kernels.program import WEIGHT, Program, X, Y, evaluate, nodes

_AXES = "bok"


def summed(program: Program, operands: Sequence[Tensor], axes: Sequence[str], out_axes: str) -> Tensor:
    """The program's values, summed over the axis that `out_axes` lacks."""
    sizes = _sizes(operands, axes)
    dim = next(dim for dim, axis in enumerate(_AXES) if axis not in out_axes)
    # Made from every operand, so that it is batched if any of them is.
    zero = torch.stack([operand.new_zeros(()) for operand in operands]).sum()
    out = zero.new_zeros([sizes[axis] for axis in out_axes])
    for tile, values in _tiles(program, operands, axes):
        _part(out, out_axes, tile).add_(values.sum(dim))
    return out


def extreme(program: Program, x: Tensor, weight: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """The largest or smallest value over k, and where it is."""
    out = x.new_empty(len(x), len(weight))
    winners = torch.empty_like(out, dtype=torch.int32)
    for tile, values in _tiles(program, (x, weight), (X, WEIGHT)):
        best, where = values.max(2) if reduce == "max" else values.min(2)
        _part(out, Y, tile).copy_(best)
        _part(winners, Y, tile).copy_(where)
    return out, winners


def tile_elements(program: Program, like: Tensor) -> int:
    """Each call in the program holds one tile; together they stay under 8 MB."""
    return max(1, (8 << 20) // (like.element_size() * (len(nodes(program.text)) + 2)))


def _tiles(
    program: Program, operands: Sequence[Tensor], axes: Sequence[str]
) -> Iterator[tuple[dict[str, range], Tensor]]:
    sizes = _sizes(operands, axes)
    room = max(1, tile_elements(program, operands[0]) // max(1, sizes["k"]))
    outputs = max(1, min(sizes["o"], max(room // max(1, sizes["b"]), int(room**0.5))))
    steps = {"b": room // outputs, "o": outputs, "k": max(1, sizes["k"])}
    ranges = [[range(sizes[a])[i : i + steps[a]] for i in range(0, sizes[a], steps[a])] for a in _AXES]
    for spans in itertools.product(*ranges):
        tile = dict(zip(_AXES, spans, strict=True))
        parts = [
            _part(operand, own, tile).unsqueeze(next(d for d, a in enumerate(_AXES) if a not in own))
            for operand, own in zip(operands, axes, strict=True)
        ]
        yield tile, evaluate(program, parts).expand([len(span) for span in spans])


def _part(matrix: Tensor, axes: str, tile: dict[str, range]) -> Tensor:
    rows, columns = tile[axes[0]], tile[axes[1]]
    return matrix.narrow(0, rows.start, len(rows)).narrow(1, columns.start, len(columns))


def _sizes(operands: Sequence[Tensor], axes: Sequence[str]) -> dict[str, int]:
    pairs = zip(operands, axes, strict=True)
    return {axis: size for operand, own in pairs for axis, size in zip(own, operand.shape, strict=True)}
