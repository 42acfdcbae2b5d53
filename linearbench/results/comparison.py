"""Two runs, case by case."""

import math
from dataclasses import dataclass

from linearbench.errors import UsageError
from linearbench.results.case import Case
from linearbench.results.record import FAILED, Record, Row

REGRESSIONS = ("slower", "more memory", "missing", "failing")
_MEMORY_SLACK = 1024  # bytes; one more scalar or an empty tensor is no regression


@dataclass(frozen=True)
class Change:
    case: Case
    old: Row | None
    new: Row | None
    # "faster", "same", "slower", "inconclusive" or "reference"; else "missing", "failing", "new", "no figure"
    # or "other mode"
    speed: str
    memory: str = ""  # "less memory", "same" or "more memory"
    interval: tuple[float, float, float] | None = None  # new ratio over old: low, value, high

    @property
    def regressed(self) -> bool:
        return self.speed in REGRESSIONS or self.memory in REGRESSIONS


def compare(old: Record, new: Record, threshold: float) -> list[Change]:
    before, after = ({row.case: row for row in record.rows} for record in (old, new))
    if not before.keys() & after.keys():
        unlike = [
            f for f in Case._fields if not {getattr(c, f) for c in before} & {getattr(c, f) for c in after}
        ]
        reason = f": they differ in {', '.join(unlike)}" if unlike else ""
        raise UsageError(f"{old.folder} and {new.folder} share no case{reason}")
    changes = [_change(case, before.get(case), after.get(case), threshold) for case in before | after]
    if (old.version == 1) == (new.version == 1):
        return changes
    # Format 1 timed `forward` in training mode, and later ones time it in eval, which may be other work.
    return [
        Change(c.case, c.old, c.new, "other mode") if c.case.mode == "forward" and c.memory else c
        for c in changes
    ]


def environment_changes(old: Record, new: Record) -> dict[str, tuple[object, object]]:
    pairs = {
        key: (old.environment.get(key), new.environment.get(key)) for key in old.environment | new.environment
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _change(case: Case, old: Row | None, new: Row | None, threshold: float) -> Change:
    if new is None:
        return Change(case, old, new, "missing")
    if new.status in FAILED and (old is None or old.status not in FAILED):
        return Change(case, old, new, "failing")
    if old is None or old.status != "ok":
        return Change(case, old, new, "new" if new.status == "ok" else "no figure")
    if new.status != "ok" or (old.ratio and not new.ratio):
        return Change(case, old, new, "failing" if new.status == "out_of_memory" else "missing")
    memory = _memory(old, new, threshold)
    if case.layer == case.reference:
        return Change(case, old, new, "reference", memory)
    if not (
        old.ratio and old.ratio_low and old.ratio_high and new.ratio and new.ratio_low and new.ratio_high
    ):
        return Change(case, old, new, "inconclusive", memory)
    # The runs are independent, so the half-widths of their log intervals add in quadrature.
    margin = (
        math.hypot(math.log(old.ratio_high / old.ratio_low), math.log(new.ratio_high / new.ratio_low)) / 2
    )
    value, limit = new.ratio / old.ratio, 1 + threshold
    low, high = value * math.exp(-margin), value * math.exp(margin)
    if low > limit or high < 1 / limit:
        speed = "slower" if low > limit else "faster"
    else:
        speed = "same" if low >= 1 / limit and high <= limit else "inconclusive"
    return Change(case, old, new, speed, memory, (low, value, high))


def _memory(old: Row, new: Row, threshold: float) -> str:
    def grew(a: Row, b: Row) -> bool:
        pairs = (a.peak_bytes, b.peak_bytes), (a.saved_bytes, b.saved_bytes)
        return any((after or 0) > (before or 0) * (1 + threshold) + _MEMORY_SLACK for before, after in pairs)

    return "more memory" if grew(old, new) else "less memory" if grew(new, old) else "same"
