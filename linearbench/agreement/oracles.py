"""The right values of x W' + b, and how far rounding alone can take an honest layer from them."""

import math
from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor

from linearbench.agreement.judging import Expectations, Expected
from linearbench.agreement.probes import GRAD_BIAS, GRAD_INPUT, GRAD_WEIGHT, OUTPUT, Probe


class Oracle(Protocol):
    @property
    def is_linear(self) -> bool: ...

    def expect(self, probe: Probe, wanted: Collection[str], training: bool = True) -> Expectations: ...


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


class LinearOracle:
    """`axis` is where the features lie: last, or 1 for a feature map."""

    is_linear = True

    def __init__(self, tf32: bool = False, axis: int = -1):
        self._tf32, self._axis = tf32, axis

    def expect(self, probe: Probe, wanted: Collection[str], training: bool = True) -> Expectations:
        wide, dtype = probe.map(Tensor.double), probe.dtype
        wanted = [name for name in wanted if name in (OUTPUT, GRAD_INPUT, GRAD_WEIGHT, GRAD_BIAS)]
        if probe.exact and not (self._tf32 and dtype == torch.float32):
            return Expectations([{name: Expected(self._value(wide, name), None) for name in wanted}])
        outputs, width = probe.weight.shape
        terms = {OUTPUT: width, GRAD_INPUT: outputs}
        magnitudes, expected = wide.map(Tensor.abs), {}
        for name in wanted:
            scale = self._value(magnitudes, name)
            tolerance = _tolerance(scale, terms.get(name, probe.x.numel() // width), dtype, self._tf32)
            expected[name] = Expected(self._value(wide, name), tolerance, scale)
        return Expectations([expected])

    def _value(self, probe: Probe, name: str) -> Tensor:
        x, grad = probe.x.movedim(self._axis, -1), probe.grad.movedim(self._axis, -1)
        if name == OUTPUT:
            return (x @ probe.weight.T + (0 if probe.bias is None else probe.bias)).movedim(-1, self._axis)
        if name == GRAD_INPUT:
            return (grad @ probe.weight).movedim(-1, self._axis)
        grad = grad.reshape(-1, len(probe.weight))
        return grad.sum(0) if name == GRAD_BIAS else grad.T @ x.reshape(-1, x.shape[-1])
