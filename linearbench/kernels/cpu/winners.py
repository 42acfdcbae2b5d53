"""The kernel for a max's or min's gradient, where each output has a term at one feature only."""

import torch

from linearbench.kernels.cpu.frame import Span, View, strided
from linearbench.kernels.cpu.instructions import converted
from linearbench.kernels.cpu.schedule import Kernel
from linearbench.kernels.cpu.values import Cell, Evaluator, Values
from linearbench.kernels.cpu.vectors import ELEMENTS, INT, INT32, Index, Value
from linearbench.kernels.expression import Axis, Expr


def emit_task(
    kernel: Kernel, evaluator: Evaluator, spans: dict[Axis, Span], winners: View, target: View
) -> None:
    """Terms are worked out in vectors along the outputs, and added one by one to a few rows of totals."""
    e, blocking, (result,), kept = evaluator.e, evaluator.frame.blocking, kernel.results, kernel.roles.held
    with e.loop(0, blocking.thread_bytes, e.lanes * kernel.dtype.itemsize) as offset:
        e.write(e.literal(0, kernel.dtype), evaluator.frame.buffers + offset)
    strides, origin = {kept: blocking.pitch, Axis.FEATURE: 1}, {kept: spans[kept].start}
    bases = [evaluator.frame.buffers + blocking.held_bytes * n for n in range(len(result.terms))]
    totals = [strided(base, kernel.dtype, strides, origin) for base in bases]

    with e.loop(*spans[Axis.ROW]) as row, e.loop(*spans[Axis.OUTPUT], e.lanes) as output:
        count = (spans[Axis.OUTPUT].stop - output).at_most(e.lanes)
        cell = Cell({Axis.ROW: row, Axis.OUTPUT: output, Axis.FEATURE: e.index(0)}, e.first_lanes(count))
        features = evaluator.load(winners, cell, Axis.OUTPUT, torch.int32)
        values = Values(
            evaluator, lambda expr, _: _at_winners(evaluator, expr, cell, features), evaluator.views
        )
        values.evaluate(result.terms, [cell])
        stored_features = _stored(evaluator, features, torch.int32)
        stored_terms = [_stored(evaluator, values.at(term, cell), kernel.dtype) for term in result.terms]
        with e.loop(0, count) as lane:
            feature = e.index(e.zext(e.read(stored_features + lane * torch.int32.itemsize, INT32), INT))
            place, kind = (
                {Axis.ROW: row, Axis.OUTPUT: output + lane, Axis.FEATURE: feature},
                ELEMENTS[kernel.dtype],
            )
            for total, terms in zip(totals, stored_terms, strict=True):
                term = e.read(terms + lane * kernel.dtype.itemsize, kind)
                e.write(e.fadd(e.read(total.address(place), kind), term), total.address(place))

    evaluator.finish(result, totals, {axis: spans[axis] for axis in result.axes}, Axis.FEATURE, target)


def _stored(evaluator: Evaluator, vector: Value, dtype: torch.dtype) -> Index:
    """On the stack, where its lanes can be read one by one."""
    address = evaluator.e.buffer(dtype, 1)
    evaluator.e.write(vector, address)
    return address


def _at_winners(evaluator: Evaluator, expr: Expr, cell: Cell, features: Value) -> Value:
    e, view = evaluator.e, evaluator.views[expr]
    if Axis.FEATURE not in expr.axes:
        return evaluator.load(view, cell, Axis.OUTPUT, expr.dtype)
    feature_step, output_step = (
        e.index(view.strides.get(a, 0)) * view.dtype.itemsize for a in (Axis.FEATURE, Axis.OUTPUT)
    )
    offsets = e.mul(e.zext(features, e.vector(torch.int64)), e.splat(feature_step.value))
    addresses = e.add(e.spread(view.address(cell.place), output_step), offsets)
    return converted(e, e.gather(addresses, view.dtype, cell.mask), view.dtype, expr.dtype)
