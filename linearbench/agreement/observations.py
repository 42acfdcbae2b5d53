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
    shape = Shape(32, 576, 128)
    layer, probe = exam.build(shape), exam.probes.normal(shape)
    layer.load(probe.weight, probe.bias)

    def results(rows: int) -> dict[str, Any]:
        return call(layer, replace(probe, x=probe.x[:rows], grad=probe.grad[:rows]))

    first, *again = (results(shape.batch) for _ in range(3))
    repeats = all(torch.equal(value, other[name]) for other in again for name, value in first.items())
    return repeats, all(torch.equal(results(rows)[OUTPUT], first[OUTPUT][:rows]) for rows in (1, 2, 7, 16))


def error_by_width(exam: Examiner) -> list[tuple[int, float, float]]:
    """(width, worst output error, its bound), both over the sum of the terms' magnitudes."""
    points = []
    for width in WIDTHS:
        shape = Shape(4, width, 8)
        layer, probe = exam.build(shape), exam.probes.normal(shape)
        probe = probe if exam.bias else replace(probe, bias=None)
        layer.load(probe.weight, probe.bias)
        actual, expected = call(layer, probe, grad=False)[OUTPUT], exam.oracle.expect(probe, [OUTPUT])[OUTPUT]
        assert actual is not None and expected.scale is not None and expected.tolerance is not None
        error, bound = (actual - expected.value).abs() / expected.scale, expected.tolerance / expected.scale
        points.append((width, error.max().item(), bound.min().item()))
    return points
