"""Two runs or two versions of a layer, case by case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from linearbench.errors import UsageError
from linearbench.results import drift, turns
from linearbench.results.case import Case
from linearbench.results.record import FAILED, Record, Row
from linearbench.results.verdicts import Verdict

OLD, NEW = "old", "new"  # the labels of two versions that are timed in turns
_MEMORY_SLACK = 1024  # bytes; one more scalar or an empty tensor is no regression

Interval = tuple[float, float, float]  # low, value, high


class Speed(StrEnum):
    FASTER = "faster"
    SAME = "same"
    SLOWER = "slower"
    INCONCLUSIVE = "inconclusive"
    # With these there are no two times to compare.
    REFERENCE = "reference"
    MISSING = "missing"
    FAILING = "failing"
    NEW = "new"
    NO_FIGURE = "no figure"
    OTHER_MODE = "other mode"


class Memory(StrEnum):
    LESS = "less memory"
    SAME = "same"
    MORE = "more memory"
    UNKNOWN = ""


@dataclass(frozen=True)
class Change:
    case: Case
    old: Row | None
    new: Row | None
    speed: Speed
    memory: Memory = Memory.UNKNOWN
    interval: Interval | None = None  # of the new time over the old
    hidden_by_drift: bool = False  # the runs' own intervals alone would call it slower or faster

    @property
    def regressed(self) -> bool:
        return self.speed in (Speed.SLOWER, Speed.MISSING, Speed.FAILING) or self.memory == Memory.MORE


@dataclass(frozen=True)
class Outcome:
    changes: list[Change]
    threshold: float
    versions: tuple[str, str] | None = None  # their SPECs, if two layers were timed in turns
    verdicts: Sequence[Verdict] = ()
    interrupted: bool = False
    runs: tuple[Record, Record] | None = None  # if two stored runs were compared

    @property
    def new_fails(self) -> bool:
        """Whether a new version is wrong or raises, even where the old one does too."""
        rows = [change.new for change in self.changes if change.new and self.versions]
        failures = [v for v in self.verdicts if v.layer == NEW and not v.passes(strict=False)]
        return bool(failures) or any(row.status in FAILED for row in rows)


def of_runs(old: Record, new: Record, threshold: float) -> Outcome:
    before, after = ({row.case: row for row in record.rows} for record in (old, new))
    if not before.keys() & after.keys():
        unlike = [
            f for f in Case._fields if not {getattr(c, f) for c in before} & {getattr(c, f) for c in after}
        ]
        reason = f": they differ in {', '.join(unlike)}" if unlike else ""
        names = f"{old.folder} and {new.folder}" if old.folder and new.folder else "the two runs"
        raise UsageError(f"{names} share no case{reason}")
    changes = [_between_runs(case, before.get(case), after.get(case), threshold) for case in before | after]
    if (old.version == 1) != (new.version == 1):
        # Format 1 timed `forward` in training mode, and later ones time it in eval, which may be other work.
        changes = [
            Change(c.case, c.old, c.new, Speed.OTHER_MODE) if c.case.mode == "forward" and c.memory else c
            for c in changes
        ]
    return Outcome(changes, threshold, runs=(old, new))


def between_versions(record: Record, threshold: float) -> list[Change]:
    """From one run in which `NEW` was timed beside `OLD`. An unfinished case is left out."""
    rows, changes = {row.case: row for row in record.rows}, []
    for new in (row for row in record.rows if row.case.layer == NEW and row.status != "pending"):
        old = rows[new.case._replace(layer=OLD)]
        if lack := _lack(old, new):
            changes.append(Change(new.case, old, new, lack))
        else:
            changes.append(_in_turns(old, new, threshold))
    return changes


def environment_changes(old: Record, new: Record) -> dict[str, tuple[object, object]]:
    pairs = {
        key: (old.environment.get(key), new.environment.get(key)) for key in old.environment | new.environment
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _in_turns(old: Row, new: Row, threshold: float) -> Change:
    memory = _memory(old, new, threshold)
    if not (ratio := turns.ratio(new.visits)):
        return Change(new.case, old, new, Speed.INCONCLUSIVE, memory)
    (value, low, high), limit = ratio, 1 + threshold
    # Sampling went on while the interval held the threshold, so a firm estimate now says on which side it is.
    clear = 1 if turns.is_firm(new.visits, new.handover_s) else limit
    if value > limit and low > clear:
        speed = Speed.SLOWER
    elif value < 1 / limit and high < 1 / clear:
        speed = Speed.FASTER
    elif turns.may_all_be_stalled(new.visits, new.handover_s):
        speed = Speed.INCONCLUSIVE
    else:
        speed = Speed.SAME if high <= limit else Speed.INCONCLUSIVE
    return Change(new.case, old, new, speed, memory, (low, value, high))


def _between_runs(case: Case, old: Row | None, new: Row | None, threshold: float) -> Change:
    if lack := _lack(old, new):
        return Change(case, old, new, lack)
    assert old and new
    if old.ratio and not new.ratio:
        return Change(case, old, new, Speed.MISSING)
    memory = _memory(old, new, threshold)
    if case.layer == case.reference:
        return Change(case, old, new, Speed.REFERENCE, memory)
    if not ((before := _interval(old)) and (after := _interval(new)) and old.time_s and new.time_s):
        return Change(case, old, new, Speed.INCONCLUSIVE, memory)
    # The runs are independent, so the half-widths of their log intervals add in quadrature.
    margin = math.hypot(*(math.log(high / low) for low, _, high in (before, after))) / 2
    narrow, wide = (
        (after[1] / before[1] * math.exp(-own), after[1] / before[1], after[1] / before[1] * math.exp(own))
        for own in (margin, margin + drift.allowance(old, new))
    )
    speed = _speed(wide, threshold)
    is_hidden = speed == Speed.INCONCLUSIVE and _speed(narrow, threshold) in (Speed.SLOWER, Speed.FASTER)
    return Change(case, old, new, speed, memory, wide, is_hidden)


def _lack(old: Row | None, new: Row | None) -> Speed | None:
    """Why one side has no figures."""
    if new is None:
        return Speed.MISSING
    if new.status in FAILED and (old is None or old.status not in FAILED):
        return Speed.FAILING
    if old is None or old.status != "ok":
        return Speed.NEW if new.status == "ok" else Speed.NO_FIGURE
    if new.status != "ok":
        return Speed.FAILING if new.status == "out_of_memory" else Speed.MISSING
    return None


def _interval(row: Row) -> Interval | None:
    return (
        (row.ratio_low, row.ratio, row.ratio_high) if row.ratio_low and row.ratio and row.ratio_high else None
    )


def _speed(interval: Interval, threshold: float) -> Speed:
    (low, _, high), limit = interval, 1 + threshold
    if low > limit or high < 1 / limit:
        return Speed.SLOWER if low > limit else Speed.FASTER
    return Speed.SAME if low >= 1 / limit and high <= limit else Speed.INCONCLUSIVE


def _memory(old: Row, new: Row, threshold: float) -> Memory:
    def grew(a: Row, b: Row) -> bool:
        pairs = (a.peak_bytes, b.peak_bytes), (a.saved_bytes, b.saved_bytes)
        return any((after or 0) > (before or 0) * (1 + threshold) + _MEMORY_SLACK for before, after in pairs)

    return Memory.MORE if grew(old, new) else Memory.LESS if grew(new, old) else Memory.SAME
