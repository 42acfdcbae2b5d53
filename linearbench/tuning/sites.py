"""Time the formulations on one kind of call to a Linear."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from linearbench.agreement.at_shape import ShapeCheck
from linearbench.agreement.choosing import standard_for
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Mismatch
from linearbench.agreement.probes import Shape
from linearbench.measure import machine
from linearbench.measure.steps import Step, layer_step
from linearbench.results import statistics
from linearbench.results.statistics import Ratio
from linearbench.running.schedule import paired_visits
from linearbench.subjects.discovery import subject
from linearbench.subjects.layer import WEIGHT, Layer

_BUDGET_S = 0.3  # for one formulation
_LARGEST_BROADCAST = 1 << 18  # products; past this it only loses, by more and more, and can fill memory
_COLD_BYTES = 128 << 20  # more than a processor's caches


class Site(NamedTuple):
    """One kind of call to a Linear."""

    input_shape: tuple[int, ...]
    strides: tuple[int, ...]
    out_features: int
    bias: bool
    device: str
    dtype: torch.dtype
    gradients: tuple[bool, bool]  # whether the input and the parameters need one

    @property
    def shape(self) -> Shape:
        return Shape(math.prod(self.input_shape[:-1]), self.input_shape[-1], self.out_features)


class Timing(NamedTuple):
    ratio: Ratio
    stock_s: float  # one call of the layer as it is


def race(site: Site, stock_key: str, keys: Sequence[str], model_bytes: int) -> dict[str, Timing]:
    """Each formulation beside the stock one. A winner that fails the check on this shape is left out."""
    shape, timings = site.shape, {}
    keys = [
        k for k in keys if k != stock_key and (k != "broadcast" or math.prod(shape) <= _LARGEST_BROADCAST)
    ]
    with torch.random.fork_rng([] if site.device == "cpu" else [site.device]), machine.settings(site.device):
        extent = 1 + sum(
            (size - 1) * stride for size, stride in zip(site.input_shape, site.strides, strict=True)
        )
        x = torch.randn(extent).to(site.device, site.dtype).as_strided(site.input_shape, site.strides)
        grad = torch.randn(*site.input_shape[:-1], shape.out_features).to(x)
        stock = subject(stock_key).build(*shape[1:], site.bias, site.device, site.dtype)
        # In a large model a weight has left the caches before its next use, so copies take turns.
        weight = stock.tensors[WEIGHT].data
        copies = min(64, min(model_bytes, _COLD_BYTES) // weight.nbytes)
        weights = itertools.cycle([weight, *(weight.clone() for _ in range(copies - 1))])

        def step(layer: Layer) -> Step:
            layer.module.requires_grad_(site.gradients[1])
            plain = layer_step(
                layer, x, grad, "forward_backward" if any(site.gradients) else "forward", site.gradients[0]
            )
            own = layer.tensors[WEIGHT]
            return replace(plain, prepare=lambda: setattr(own, "data", next(weights)))

        check = None
        for key in keys:
            layer = subject(key).build(*shape[1:], site.bias, site.device, site.dtype)
            visits = paired_visits(lambda: (step(layer), step(stock)), _BUDGET_S)  # noqa: B023
            timing = Timing(statistics.ratio(visits), statistics.reference_time(visits))
            if timing.ratio.high < 1:
                standard = standard_for(subject(stock_key), None)
                exam = Examiner(
                    standard if site.bias else standard.without_bias(), site.device, site.dtype, 0
                )
                check = check or ShapeCheck(exam, shape, any(site.gradients))
                layer.tensors[WEIGHT].data = torch.empty_like(weight)
                try:
                    check.run(layer)
                except Mismatch:
                    continue
            timings[key] = timing
    return timings
