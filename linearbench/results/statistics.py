"""From timed blocks to a time, a ratio and the ratio's 95% interval."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, median, quantiles, stdev
from typing import Any, NamedTuple

from scipy.special import stdtrit

from linearbench.results.record import Visit

FEWEST_VISITS, ENOUGH_VISITS, MOST_VISITS = 3, 12, 20
TIGHT, NOISY = 0.0075, 0.10  # half-widths of an interval


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return math.sqrt(self.high / self.low) - 1


def ratio(visits: Sequence[Visit], confidence: float = 0.95) -> Ratio:
    """The layer's time over the reference's, from at least two visits.

    Blocks of one visit share buffers and a moment's load, so a visit counts as one observation.
    The estimate is their 20% trimmed mean, with Tukey and McLaughlin's interval.
    """
    logs = sorted(median(math.log(a / b) for a, b in zip(*visit, strict=True)) for visit in visits)
    kept = _trimmed(logs)
    cut = (len(logs) - len(kept)) // 2
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = stdev(winsorized) * math.sqrt(
        len(logs) * (len(logs) - 1) / (len(kept) * (len(kept) - 1) * len(logs))
    )
    centre, margin = fmean(kept), float(stdtrit(len(kept) - 1, (1 + confidence) / 2)) * error
    return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def times(visits: Sequence[Visit]) -> tuple[float, float, float]:
    """The lower quartile, median and upper quartile of the layer's blocks."""
    blocks = [block for layer, _ in visits for block in layer]
    low, middle, high = quantiles(blocks, method="inclusive") if len(blocks) > 1 else blocks * 3
    return low, middle, high


def figures(visits: Sequence[Visit], is_reference: bool) -> dict[str, Any]:
    """Those of a row's time and ratio that these visits give."""
    found = dict(zip(("time_low_s", "time_s", "time_high_s"), times(visits), strict=True)) if visits else {}
    is_noisy = False
    if visits and (is_reference or (len(visits) > 1 and are_paired(visits))):
        own = Ratio(1.0, 1.0, 1.0) if is_reference else ratio(visits)
        found |= {"ratio": own.value, "ratio_low": own.low, "ratio_high": own.high}
        is_noisy = own.half_width > NOISY
    return {name: float(f"{value:.5g}") for name, value in found.items()} | {"noisy": is_noisy}


def typical(seconds: Sequence[float]) -> float:
    """Their geometric mean, trimmed as a ratio's visits are."""
    return float(f"{geometric_mean(_trimmed(seconds)):.4g}")


def _trimmed(values: Sequence[float]) -> list[float]:
    """In order, without the lowest and the highest fifth."""
    cut = len(values) // 5
    return sorted(values)[cut : len(values) - cut]


def are_paired(visits: Sequence[Visit]) -> bool:
    return bool(visits) and all(reference for _, reference in visits)


def reference_time(visits: Sequence[Visit]) -> float:
    """The median of the reference's blocks."""
    return median(block for _, reference in visits for block in reference)


def is_settled(visits: Sequence[Visit], spent_s: float, budget_s: float) -> bool:
    """Whether to stop sampling: the interval is tight, or the budget is spent."""
    if len(visits) >= MOST_VISITS or (len(visits) >= FEWEST_VISITS and spent_s >= budget_s):
        return True
    # Only every fourth visit, since each look is a chance to stop on a lucky interval.
    looks = len(visits) >= ENOUGH_VISITS and len(visits) % 4 == 0
    return looks and are_paired(visits) and ratio(visits).half_width <= TIGHT
