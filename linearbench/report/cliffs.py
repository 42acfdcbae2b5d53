"""Where page faults, and not arithmetic, explain a layer's time."""

from collections import defaultdict
from collections.abc import Sequence

from linearbench.report.text import mode_name, span
from linearbench.results.record import Row
from linearbench.results.table import seconds

WHY = (
    "A page fault is the system handing a process a fresh page of memory. malloc gives a large block back "
    "as soon as it is freed (with glibc, any of 32 MiB or more), so a call that makes such a tensor pays for "
    "every page of it again. That cost is the allocator's. To measure it, the case was also timed while "
    "malloc kept its pages."
)
_LEAST_SHARE = 0.25  # of a call's time


def sentences(rows: Sequence[Row]) -> list[str]:
    """One for each layer and setting, at its steepest cliff."""
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.case.batch):
        if row.time_s:
            lines[row.case.layer, row.case.setting].append(row)
    return [text for own in lines.values() if (text := _of_layer(own))]


def _share(row: Row) -> float:
    return 1 - row.kept_pages_s / row.time_s if row.kept_pages_s and row.time_s else 0.0


def _of_layer(rows: Sequence[Row]) -> str:
    if not (costly := [row for row in rows if _share(row) >= _LEAST_SHARE]):
        return ""

    def before(row: Row) -> Row | None:
        """The next smaller batch, if it has far fewer faults."""
        smaller = [own for own in rows if own.case.mode == row.case.mode and own.case.batch < row.case.batch]
        return (
            smaller[-1] if smaller and 20 * (smaller[-1].page_faults or 0) < (row.page_faults or 0) else None
        )

    def steepness(row: Row) -> float:
        low = before(row)
        return (row.time_s or 0) / (low.time_s or 1) * low.case.batch / row.case.batch if low else 0

    row = max(costly, key=steepness)
    case, faults = row.case, f"{row.page_faults:,} page faults"
    if (low := before(row)) and steepness(row) > 1.5:
        growth = f"{(row.time_s or 0) / (low.time_s or 1):,.0f} times as long"
        text = f"from batch {low.case.batch} to {case.batch} a call takes {growth}, "
        text += f"since it then has {faults} and not {low.page_faults or 0:,}"
    else:
        text = f"at batch {case.batch} a call has {faults}"
    shares = sorted(map(_share, costly))
    others = f" In {len(shares)} such cases its share is {span(f'{shares[0]:.0%}', f'{shares[-1]:.0%}')}."
    return (
        f"{case.layer} ({case.setting}), {mode_name(case.mode)}: {text}. When malloc keeps its pages, "
        f"{seconds(row.time_s)} falls to {seconds(row.kept_pages_s)}, so {_share(row):.0%} of that time is "
        f"the allocator's.{others * (len(shares) > 1)}"
    )
