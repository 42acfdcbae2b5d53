"""Predict what a case needs from the same layer at smaller batches, before it is tried."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from linearbench.measure import machine
from linearbench.results.case import Case
from linearbench.results.table import seconds, size

# Probes, their float64 results and bounds, and the comparison, for each element of an operand.
_CHECK_BYTES = 96
_SAFE_PRODUCTS = 1 << 28  # even broadcast, this many take about a second


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


class Forecast:
    def __init__(self, max_call_s: float):
        self._max_call_s = max_call_s
        self._seen: dict[Case, dict[int, Cost]] = defaultdict(dict)

    def learn(self, case: Case, cost: Cost) -> None:
        self._seen[case._replace(batch=0)][case.batch] = cost

    def objection(
        self, case: Case, probe: Callable[[Case], Cost], state: float = 0
    ) -> tuple[str, str] | None:
        """A status and what the case would need, or None if it can run. May `probe` smaller batches.

        `state` is how many elements the check works on besides the rows, if that is more than one weight.
        """
        free = 0.9 * machine.free_bytes(case.device)
        rows = case.rows * (case.in_features + case.out_features)
        elements = max(state, case.in_features * case.out_features) + rows
        if (base := _CHECK_BYTES * elements) > free:
            return "skipped_memory", f"needs about {size(base)} to check, and {size(free)} is free"
        seen = self._seen[case._replace(batch=0)]
        safe = min(_SAFE_PRODUCTS, (free - base) / 32)  # four broadcast tensors in float64
        while True:
            batches = sorted(batch for batch in seen if batch < case.batch)
            if not batches and (case.products <= safe or case.batch == 1):
                return None
            if batches:
                cost, is_firm = _extrapolate({batch: seen[batch] for batch in batches[-2:]}, case.batch)
                if (needed := base / 2 + cost.peak_bytes) > free and is_firm:
                    return "skipped_memory", f"needs about {size(needed)}, and {size(free)} is free"
                # Times are noisy, so they count only from a batch that is itself fairly slow.
                is_near = seen[batches[-1]].seconds > self._max_call_s / 5
                if cost.seconds > self._max_call_s and is_firm and is_near:
                    limit = seconds(self._max_call_s)
                    return (
                        "skipped_time",
                        f"needs about {seconds(cost.seconds)} a call; --max-call is {limit}",
                    )
                if needed <= free and cost.seconds <= self._max_call_s:
                    return None
            first = max(1, min(case.batch // 4, int(safe * case.batch / case.products) // 4))
            batch = 4 * batches[-1] if batches else first
            if batch >= case.batch:
                batch = 2 * batches[-1]
            if batch >= case.batch:
                return None
            self.learn(smaller := case._replace(batch=batch), probe(smaller))


def _extrapolate(points: dict[int, Cost], batch: int) -> tuple[Cost, bool]:
    """A line through two points is firm. One point only gives an upper limit."""
    (low, at_low), (high, at_high) = min(points.items()), max(points.items())
    ceilings = [value * batch / high for value in at_high]
    if low == high:
        return Cost(*ceilings), False
    lines = [b + max(0, b - a) * (batch - high) / (high - low) for a, b in zip(at_low, at_high, strict=True)]
    return Cost(*map(min, lines, ceilings)), True
