"""The right values in float64, and how far rounding alone can take an honest layer from them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from linearbench.agreement.calls import call
from linearbench.agreement.probes import GRAD_BIAS, GRAD_INPUT, GRAD_WEIGHT, OUTPUT, Probe, Probes, Shape
from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.subjects.subject import Subject


@dataclass(frozen=True)
class Expected:
    value: Tensor
    tolerance: Tensor | None  # None: exactly
    scale: Tensor | None = None  # the sum of the terms' magnitudes


class NoReference(Exception):
    """The reference gives no usable answer on this input, so there is nothing to agree with."""


class Oracle(Protocol):
    is_linear: bool

    def expect(self, probe: Probe, wanted: Collection[str], training: bool = True) -> dict[str, Expected]: ...


def relative_bound(terms: int, dtype: torch.dtype, tf32: bool = False) -> float:
    """The worst rounding error of a sum of products in any order, over the sum of their magnitudes."""
    unit = torch.finfo(dtype).eps / 2
    accumulated = (terms + 2) * min(unit, 2.0**-24)  # half types must accumulate in float32
    gamma = accumulated / (1 - accumulated) if accumulated < 0.5 else math.expm1(accumulated)
    if dtype == torch.float64:
        return 2 * gamma  # the oracle rounds as much as the layer
    if dtype == torch.float32:
        return gamma + tf32 * 2.0**-9  # each factor may be cut to 10 bits
    return gamma + 3 * unit  # the product, the sum and the sum with the bias may each be rounded


def _tolerance(scale: Tensor, terms: int, dtype: torch.dtype, tf32: bool = False) -> Tensor:
    info = torch.finfo(dtype)
    return (scale * relative_bound(terms, dtype, tf32)).add_((terms + 2) * info.tiny * info.eps / 2)


def _terms(probe: Probe) -> dict[str, int]:
    outputs, width = probe.weight.shape
    rows = math.prod(probe.x.shape[:-1])
    return {OUTPUT: width, GRAD_INPUT: outputs, GRAD_WEIGHT: rows, GRAD_BIAS: rows}


class LinearOracle:
    """x W' + b."""

    is_linear = True

    def __init__(self, tf32: bool = False):
        self._tf32 = tf32

    def expect(self, probe: Probe, wanted: Collection[str], training: bool = True) -> dict[str, Expected]:
        wide, dtype = probe.map(Tensor.double), probe.x.dtype
        if probe.exact and not (self._tf32 and dtype == torch.float32):
            return {name: Expected(self._value(wide, name), None) for name in wanted}
        magnitudes, terms = wide.map(Tensor.abs), _terms(probe)
        scales = {name: self._value(magnitudes, name) for name in wanted}
        return {
            name: Expected(self._value(wide, name), _tolerance(scale, terms[name], dtype, self._tf32), scale)
            for name, scale in scales.items()
        }

    @staticmethod
    def _value(probe: Probe, name: str) -> Tensor:
        if name == OUTPUT:
            return probe.x @ probe.weight.T + (0 if probe.bias is None else probe.bias)
        if name == GRAD_INPUT:
            return probe.grad @ probe.weight
        grad = probe.grad.reshape(-1, len(probe.weight))
        return grad.sum(0) if name == GRAD_BIAS else grad.T @ probe.x.reshape(-1, probe.x.shape[-1])


class ModuleOracle:
    """Any reference layer, run in float64.

    Its terms are hidden, so their size is estimated from how the result moves when every operand
    is nudged. An element that jumps, as at a tie in a max, is not judged.
    """

    is_linear = False

    def __init__(self, reference: Subject):
        self._build = lru_cache(maxsize=1)(reference.build)

    def expect(self, probe: Probe, wanted: Collection[str], training: bool = True) -> dict[str, Expected]:
        wide, dtype, grad = probe.map(Tensor.double), probe.x.dtype, set(wanted) != {OUTPUT}
        values = self._values(wide, grad, training)
        if probe.x.dim() != 2:
            self._require_row_wise(wide, values[OUTPUT], training)
        nudge = max(2.0**-40, 4 * torch.finfo(dtype).eps)
        moves = {name: torch.zeros_like(values[name]) for name in wanted if name in values}
        for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
            moved = self._values(_nudged(wide, seed, sign * nudge), grad, training)
            for name, move in moves.items():
                torch.maximum(move, (moved[name] - values[name]).abs_().nan_to_num_(0, 0), out=move)
        terms = _terms(probe)
        return {
            name: _estimate(values[name], move, nudge, terms[name], probe) for name, move in moves.items()
        }

    def _values(self, probe: Probe, grad: bool, training: bool) -> dict[str, Tensor]:
        outputs, width = probe.weight.shape
        try:
            layer = self._build(width, outputs, probe.bias is not None, str(probe.x.device), torch.float64)
            layer.module.train(training)
            layer.load(probe.weight, probe.bias)
            results = call(layer, replace(probe, x=probe.x.clone()), grad)
        except Exception as error:
            raise NoReference(one_line(error)) from error
        if getattr(results[OUTPUT], "shape", None) != probe.grad.shape:
            raise NoReference(f"its output is not of shape {tuple(probe.grad.shape)}")
        return {name: value.double() for name, value in results.items() if value is not None}

    def _require_row_wise(self, probe: Probe, output: Tensor, training: bool) -> None:
        """A plain form written for 2-D input may broadcast nonsense from more dimensions."""
        rows = replace(
            probe, x=probe.x.reshape(-1, probe.x.shape[-1]), grad=probe.grad.reshape(-1, output.shape[-1])
        )
        if not torch.allclose(
            self._values(rows, False, training)[OUTPUT].view_as(output), output, equal_nan=True
        ):
            raise NoReference("it does not treat leading dimensions as rows")


def _nudged(probe: Probe, seed: int, size: float) -> Probe:
    random = torch.Generator(probe.x.device).manual_seed(seed)
    return probe.map(lambda t: t + size * t * torch.randn(t.shape, generator=random, device=t.device))


def _estimate(value: Tensor, move: Tensor, nudge: float, terms: int, probe: Probe) -> Expected:
    if not value.numel():
        return Expected(value, None)
    dtype, magnitude = probe.x.dtype, value.abs().nan_to_num(0, 0)
    # One element's move can be small by chance, so the upper quartile of all is added to each.
    typical = move.flatten().kthvalue(math.ceil(0.75 * move.numel()))[0]
    scale = magnitude + math.sqrt(terms) * (move + typical) / nudge
    tolerance = 2 * _tolerance(scale, terms, dtype)
    if probe.exact and dtype.itemsize > 2 and torch.equal(value, value.round()):
        # Whole numbers, small enough to be summed exactly: the layer must come to the same one.
        tolerance = tolerance.minimum(0.25 + 4 * torch.finfo(dtype).eps * scale)
    jumped = move > 1000 * nudge * (magnitude + magnitude.mean())
    if probe.exact:
        # Integers tie in crowds, and a nudge does not show every member of one.
        jumped = jumped.any().expand_as(jumped)
    return Expected(
        value, (tolerance + 2 * move * (move > 30 * typical)).masked_fill(jumped, math.inf), scale
    )


def oracle_for(reference: Subject, tf32: bool = False) -> Oracle:
    """The exact rules if the reference computes x W' + b, whatever its class; else the general ones."""
    linear, general = LinearOracle(tf32), ModuleOracle(reference)
    if reference.factory in FORMULATIONS.values():
        return linear
    probes, shape = Probes(torch.float64, "cpu", 0), Shape(8, *reference.shape)
    for probe in (probes.integers(shape), probes.significand(shape, "x", spread=False)):
        probe = probe if reference.bias_name else replace(probe, bias=None)
        try:
            found = general.expect(probe, probe.judged)
        except NoReference as error:
            raise UsageError(
                f"the reference {reference.name} must run on 2-D float64 input: {error}"
            ) from error
        wanted = linear.expect(probe, found)
        if not all(torch.equal(found[name].value, wanted[name].value) for name in found):
            return general
    return linear
