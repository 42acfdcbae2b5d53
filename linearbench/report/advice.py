"""Which layer to use at which batch size."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from linearbench.report.text import mode_name, span
from linearbench.results.case import MODES
from linearbench.results.record import Row
from linearbench.results.table import seconds, size, speed

CLEAR_LEAD = 1.05


@dataclass(frozen=True)
class Advice:
    """For a run of neighbouring batch sizes with the same leaders."""

    mode: str
    batches: str
    choice: str
    gain: str


def advise(rows: Sequence[Row]) -> list[Advice]:
    """From the rows of one setting. Only layers that compute what the reference does can stand in for it."""
    timed: dict[str, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    alike = [row for row in rows if not row.checked_against and row.status != "wrong"]
    if len(alike) < len(rows) and all(row.case.layer == row.case.reference for row in alike):
        return []
    for row in alike:
        if row.ratio:
            timed[row.case.mode][row.case.batch].append(row)
    advice = []
    for mode, batches in timed.items():
        fields = [_leaders(batches[batch]) for batch in sorted(batches)]
        for names, group in itertools.groupby(
            fields, lambda leaders: sorted(row.case.layer for row in leaders)
        ):
            best = [leaders[0] for leaders in group]
            ratios = sorted(row.ratio or 1 for row in best)
            choice = names[0] if len(names) == 1 else f"no clear winner: {', '.join(names)}"
            sizes = span(str(best[0].case.batch), str(best[-1].case.batch))
            advice.append(Advice(mode, sizes, choice, span(speed(ratios[-1]), speed(ratios[0]))))
    return advice


def costs(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    """For each layer that computes something else, and each mode: batches, time, speed and peak memory."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.case.batch):
        if row.checked_against and row.time_s:
            groups[row.case.layer, row.case.mode].append(row)
    found = []
    for (layer, mode), (first, *rest) in sorted(
        groups.items(), key=lambda item: (item[0][0], MODES.index(item[0][1]))
    ):
        ends = [
            (
                str(row.case.batch),
                seconds(row.time_s),
                speed(row.ratio) * (layer != row.case.reference),
                size(row.peak_bytes),
            )
            for row in (first, rest[-1] if rest else first)
        ]
        found.append((layer, mode_name(mode), *map(span, *ends)))
    return found


def _leaders(rows: list[Row]) -> list[Row]:
    """The fastest, then all that it does not beat by 5% with intervals that are apart."""
    best, *others = sorted(rows, key=lambda row: row.ratio or 0)
    ratio, high = best.ratio or 0, best.ratio_high or 0
    return [
        best,
        *(row for row in others if (row.ratio_low or 0) <= high or (row.ratio or 0) < ratio * CLEAR_LEAD),
    ]
