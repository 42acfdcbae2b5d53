"""Which layer to use at which batch size."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from linearbench.results.record import Row
from linearbench.results.table import factor

_CLEAR_LEAD = 1.05


@dataclass(frozen=True)
class Advice:
    """For a run of neighbouring batch sizes with the same leaders."""

    mode: str
    batches: str
    choice: str
    gain: str


def advise(rows: Sequence[Row]) -> list[Advice]:
    """From the rows of one setting."""
    timed: dict[str, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.ratio:
            timed[row.case.mode][row.case.batch].append(row)
    advice = []
    for mode, batches in timed.items():
        fields = [_leaders(batches[batch]) for batch in sorted(batches)]
        for names, group in itertools.groupby(
            fields, lambda leaders: sorted(row.case.layer for row in leaders)
        ):
            best = [leaders[0] for leaders in group]
            gains = sorted(1 / (row.ratio or 1) for row in best)
            choice = names[0] if len(names) == 1 else f"no clear winner: {', '.join(names)}"
            sizes = _span(str(best[0].case.batch), str(best[-1].case.batch))
            advice.append(Advice(mode, sizes, choice, _span(factor(gains[0]), factor(gains[-1]))))
    return advice


def _leaders(rows: list[Row]) -> list[Row]:
    """The fastest, then all that it does not beat by 5% with intervals that are apart."""
    best, *others = sorted(rows, key=lambda row: row.ratio or 0)
    ratio, high = best.ratio or 0, best.ratio_high or 0
    return [
        best,
        *(row for row in others if (row.ratio_low or 0) <= high or (row.ratio or 0) < ratio * _CLEAR_LEAD),
    ]


def _span(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"
