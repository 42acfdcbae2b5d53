"""Compare results with what an oracle expects."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from linearbench.agreement.probes import OUTPUT, Probe

Results = dict[str, Tensor | None]


@dataclass(frozen=True)
class Expected:
    value: Tensor
    tolerance: Tensor | None  # None: exactly. NaN: the element is not judged at all
    scale: Tensor | None = None  # the sum of the terms' magnitudes


class Expectations:
    """Right values, in steps of ever wider tolerance. A step is only worked out when it is needed."""

    def __init__(self, steps: Iterable[dict[str, Expected]], any_non_finite: bool = False):
        self._steps = iter(steps)
        self.current = next(self._steps)
        self.is_whole = isinstance(steps, list)
        self.any_non_finite = any_non_finite  # whether NaN and inf may stand for each other

    def widen(self) -> bool:
        before, self.current = self.current, next(self._steps, self.current)
        self.is_whole = self.current is before
        return not self.is_whole

    def whole(self) -> dict[str, Expected]:
        while self.widen():
            pass
        return self.current


@dataclass(frozen=True)
class Evidence:
    probe: Probe
    quantity: str
    actual: Tensor  # in float64
    expected: Expected
    wrong: Tensor  # a mask


class _Fault(Exception):
    def __init__(self, message: str, cause: str = "", cure: str = ""):
        super().__init__(message)
        self.cause, self.cure = cause, cure


class Mismatch(_Fault):
    """A silently wrong result."""

    def __init__(self, message: str, evidence: Evidence | None = None, cause: str = "", cure: str = ""):
        super().__init__(message, cause, cure)
        self.evidence = evidence


class Limited(_Fault):
    """The layer takes less, or more, than it should, but gives no wrong value."""


class Inexact(_Fault):
    """A wrong result that is torch's fault, not the layer's."""


class NoReference(Exception):
    """The reference gives no usable answer on this input, so there is nothing to agree with."""


def judge(probe: Probe, results: Results, expectations: Expectations) -> float:
    """The worst error as a share of its bound, or 0 if only a part of that was needed.

    Raises `Mismatch` if it is more than 1.
    """
    actuals = {
        name: _comparable(probe, name, results[name], expected.value)
        for name, expected in expectations.current.items()
        if name in results
    }
    worst = 0.0
    for name, actual in actuals.items():
        if torch.equal(actual, expectations.current[name].value):
            continue
        while (largest := (excess := _excess(actual, name, expectations)).max().item()) > 1:
            if not expectations.widen():
                break
        if largest > 1:
            raise _mismatch(Evidence(probe, name, actual, expectations.current[name], excess > 1), excess)
        worst = max(worst, largest * expectations.is_whole)
    return worst


def real_float64(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _comparable(probe: Probe, name: str, result: object, value: Tensor) -> Tensor:
    if result is None and name != OUTPUT:
        if not value.nan_to_num().any():
            return torch.zeros_like(value)
        raise Mismatch(
            f"{name} is missing",
            cause="it is cut off from autograd's graph",
            cure="look for .detach(), .data or no_grad on its path, or for a backward that returns None",
        )
    if not isinstance(result, Tensor):
        raise Mismatch(f"{name} is a {type(result).__name__}, expected a tensor")
    actual = real_float64(result)
    facts = [("shape", tuple(actual.shape), tuple(value.shape)), ("device", result.device, value.device)]
    if name == OUTPUT and not probe.coarser:
        facts.append(("dtype", result.dtype, probe.grad.dtype))
    for what, found, wanted in facts:
        if found != wanted:
            raise Mismatch(f"{name} has {what} {found}, expected {wanted}")
    return actual


def _excess(actual: Tensor, name: str, expectations: Expectations) -> Tensor:
    """Each element's error over its tolerance. Where there is none, the worst error counts most."""
    value, tolerance = expectations.current[name].value, expectations.current[name].tolerance
    error = (actual - value).abs_()
    excess = error.add_(2) if tolerance is None else error.div_(tolerance)
    if tolerance is not None and excess.max() <= 1:
        return excess
    same = (actual == value) | (actual.isnan() & value.isnan())
    if expectations.any_non_finite and tolerance is not None:
        same |= (~actual.isfinite() & ~value.isfinite()) | (tolerance.isnan() & value.isfinite())
    return excess.nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _mismatch(evidence: Evidence, excess: Tensor) -> Mismatch:
    index = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    actual, expected = evidence.actual[index], evidence.expected.value[index]
    tolerance = evidence.expected.tolerance
    digits = 17 if evidence.probe.dtype == torch.float64 else 9
    allowed = "exactly" if tolerance is None or not expected.isfinite() else f"within {tolerance[index]:.2g}"
    return Mismatch(
        f"{evidence.quantity}{list(index)} is {actual:.{digits}g}, expected {expected:.{digits}g} {allowed} "
        f"({int(evidence.wrong.sum()):,} of {excess.numel():,} elements are wrong)",
        evidence,
    )
