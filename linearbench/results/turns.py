"""Two versions that were timed in turns: which rounds count, and when there are enough of them."""

from collections.abc import Sequence

from linearbench.results import statistics
from linearbench.results.record import Visit
from linearbench.results.statistics import Ratio

CONFIDENCE = 0.999  # a gate has many cases, and each is looked at after every visit
_STALL_S = 0.001  # a thread that loses its core waits for several times this
_FEWEST_VISITS = 8
_BUDGETS = 10  # what a case may take while its verdict is open; twice that if few visits were undisturbed


def undisturbed(visits: Sequence[Visit]) -> list[Visit]:
    """Without the rounds in which another process held a core. There a call takes a time slice or two.

    A round is judged by the sum of its sides, which favours neither. Stalls that only one side has are
    that side's own doing, and stay.
    """
    sides = [[block for visit in visits for block in visit[side]] for side in (0, 1)]
    fewer, more = sorted(map(_stalled_share, sides))
    limit = _limit(min(map(sum, zip(*sides, strict=True))))
    rounds = ([pair for pair in zip(*visit, strict=True) if sum(pair) <= limit] for visit in visits)
    kept = [([new for new, _ in own], [old for _, old in own]) for own in rounds if own]
    return list(visits) if more > 2 * fewer + 0.25 else kept


def ratio(visits: Sequence[Visit]) -> Ratio | None:
    """The new version's time over the old one's, unless too few visits were undisturbed."""
    kept = undisturbed(visits) if statistics.are_paired(visits) else []
    return statistics.ratio(kept, CONFIDENCE) if len(kept) > statistics.FEWEST_VISITS else None


def is_contended(handover_s: float | None) -> bool:
    return (handover_s or 0) > _STALL_S


def may_all_be_stalled(visits: Sequence[Visit], handover_s: float | None) -> bool:
    """Then two equal times may be two equal waits."""
    return is_contended(handover_s) and 2 * statistics.reference_time(undisturbed(visits)) > (handover_s or 0)


def is_firm(visits: Sequence[Visit], handover_s: float | None) -> bool:
    """Whether enough visits are known to be undisturbed for the estimate itself to be trusted."""
    return len(undisturbed(visits)) >= _FEWEST_VISITS and not may_all_be_stalled(visits, handover_s)


def is_decided(
    visits: Sequence[Visit], handover_s: float | None, spent_s: float, budget_s: float, threshold: float
) -> bool:
    """Whether to stop sampling: it is clear on which side of the threshold the ratio lies, or time is up."""
    kept = undisturbed(visits)
    budgets = _BUDGETS if len(kept) >= statistics.ENOUGH_VISITS else 2 * _BUDGETS
    is_spent = spent_s >= budgets * budget_s and len(visits) >= statistics.ENOUGH_VISITS
    if is_spent or len(visits) >= _BUDGETS * statistics.MOST_VISITS:
        return True
    if len(kept) < _FEWEST_VISITS:
        return False
    (_, low, high), limit = statistics.ratio(kept, CONFIDENCE), 1 + threshold
    is_no_slower = high <= limit and (low >= 1 / limit or high < 1 / limit or spent_s >= budget_s)
    return low > limit or (is_no_slower and not may_all_be_stalled(visits, handover_s))


def _stalled_share(blocks: Sequence[float]) -> float:
    limit = _limit(min(blocks))
    return sum(block > limit for block in blocks) / len(blocks)


def _limit(fastest_s: float) -> float:
    return fastest_s + max(_STALL_S, fastest_s / 2)
