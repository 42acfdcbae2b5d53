"""Compare results with what an oracle expects."""

from dataclasses import dataclass

import torch
from torch import Tensor

from linearbench.agreement.calls import Results
from linearbench.agreement.oracles import Expected
from linearbench.agreement.probes import Probe


@dataclass(frozen=True)
class Evidence:
    probe: Probe
    quantity: str
    actual: Tensor  # in float64
    expected: Expected
    wrong: Tensor  # a mask


class Mismatch(Exception):
    """A silently wrong result."""

    def __init__(self, message: str, evidence: Evidence | None = None, cause: str = ""):
        super().__init__(message)
        self.evidence, self.cause = evidence, cause


def judge(probe: Probe, results: Results, expectations: dict[str, Expected]) -> float:
    """The worst error as a share of its bound. Raises `Mismatch` if that is more than 1."""
    worst = 0.0
    for name, expected in expectations.items():
        if name not in results:
            continue
        result, value = results[name], expected.value
        if result is None:
            raise Mismatch(f"{name} is missing", cause="the output is cut off from autograd's graph")
        if not isinstance(result, Tensor):
            raise Mismatch(f"{name} is a {type(result).__name__}, expected a tensor")
        for what, found, wanted in (
            ("shape", tuple(result.shape), tuple(value.shape)),
            ("dtype", result.dtype, probe.x.dtype),
            ("device", result.device, value.device),
        ):
            if found != wanted:
                raise Mismatch(f"{name} has {what} {found}, expected {wanted}")
        actual = result.detach().double()
        if torch.equal(actual, value):
            continue
        error = (actual - value).abs_()
        excess = error if expected.tolerance is None else error.div_(expected.tolerance)
        if expected.tolerance is not None and (largest := excess.max().item()) <= 1:
            worst = max(worst, largest)
            continue
        same = (actual == value) | (actual.isnan() & value.isnan())
        excess = excess.nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
        wrong = excess > (0 if expected.tolerance is None else 1)
        if wrong.any():
            raise _mismatch(Evidence(probe, name, actual, expected, wrong), excess)
    return worst


def _mismatch(evidence: Evidence, excess: Tensor) -> Mismatch:
    index = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    actual, expected, tolerance = (
        evidence.actual[index],
        evidence.expected.value[index],
        evidence.expected.tolerance,
    )
    digits = 17 if evidence.probe.x.dtype == torch.float64 else 9
    allowed = "exactly" if tolerance is None or not expected.isfinite() else f"within {tolerance[index]:.2g}"
    return Mismatch(
        f"{evidence.quantity}{list(index)} is {actual:.{digits}g}, expected {expected:.{digits}g} {allowed} "
        f"({int(evidence.wrong.sum()):,} of {excess.numel():,} elements are wrong)",
        evidence,
    )
