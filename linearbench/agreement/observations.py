"""Facts about a layer that are reported but fail nothing."""

from dataclasses import replace
from typing import Any

import torch

from linearbench.agreement.calls import call
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.probes import OUTPUT, Shape

WIDTHS = (4, 16, 64, 256, 1024, 4096, 16384, 65536)


def repeatability(exam: Examiner) -> tuple[bool, bool]:
    """Whether a call repeats bit for bit, and whether a row's output is the same in any batch."""
    shape = exam.standard.fitted(Shape(4 if exam.subject.example else 32, 576, 128))
    layer, probe = exam.build(shape, training=exam.is_linear), replace(exam.normal(shape), seed=None)
    exam.load(layer, probe)

    def results(rows: int) -> dict[str, Any]:
        return call(layer, probe.rows(slice(rows)), exam.traits.differentiable)

    first, *again = (results(shape.batch) for _ in range(3))
    repeats = all(
        value is None or torch.equal(value, other[name]) for other in again for name, value in first.items()
    )
    smaller = (rows for rows in (1, 2, 7, 16) if rows < shape.batch)
    return repeats, all(torch.equal(results(rows)[OUTPUT], first[OUTPUT][:rows]) for rows in smaller)


def cancels_near_a_weight(exam: Examiner) -> bool:
    """Whether float32 is far further from float64 there than the rounding of its operands can explain."""
    shape = exam.standard.fitted(Shape(33, 8, 40))
    for probe in exam.filled.near(shape)[:4] if exam.filled and not exam.traits.eval.random else ():
        nudged = probe.map(lambda tensor: tensor * (1 + 2**-22 * torch.randn_like(tensor)))
        right, moved = (
            exam.standard.oracle.expect(p, [OUTPUT], False).current[OUTPUT].value for p in (probe, nudged)
        )
        exam.load(layer := exam.build(shape, training=False), probe)
        error = call(layer, probe, grad=False)[OUTPUT] - right  # type: ignore[operator]
        if error.norm() > max(100 * (moved - right).norm(), right.norm() / 100):
            return True
    return False


def error_by_width(exam: Examiner) -> list[tuple[int, float, float]]:
    """(width, worst output error, its bound), both over the sum of the terms' magnitudes.

    Another reference's terms are hidden, so its largest output stands in for that sum.
    """
    points: list[tuple[int, float, float]] = []
    for width in WIDTHS if exam.is_linear or exam.subject.has_one_weight else WIDTHS[:5]:
        shape = exam.standard.fitted(Shape(4, width, 8))
        if points and points[-1][0] == shape.in_features:
            continue
        layer, probe = exam.build(shape, training=False), exam.normal(shape)
        exam.load(layer, probe)
        actual, expectations = (
            call(layer, probe, grad=False)[OUTPUT],
            exam.standard.oracle.expect(probe, [OUTPUT], False),
        )
        expected = expectations.whole()[OUTPUT]
        assert actual is not None and expected.tolerance is not None
        scale = expected.value.abs().max() if expected.scale is None else expected.scale
        error, bound = (actual - expected.value).abs() / scale, expected.tolerance / scale
        points.append(
            (
                shape.in_features,
                error.max().item(),
                (bound.min() if exam.is_linear else bound.median()).item(),
            )
        )
    return points
