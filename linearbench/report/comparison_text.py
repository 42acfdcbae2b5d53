"""A comparison as Markdown that fits a pull-request comment."""

from collections import Counter
from collections.abc import Callable, Sequence

from linearbench.report.summary import incomplete
from linearbench.report.text import counted, escape, markdown_table
from linearbench.results.comparison import Change, environment_changes
from linearbench.results.record import Record, Row
from linearbench.results.table import factor, seconds, size

_ROWS_SHOWN = 40  # in each of two tables; GitHub takes 65,536 characters
_HEADER = ("case", "verdict", "change in ratio (95% interval)", "ratio", "time", "peak", "saved")


def comparison_markdown(
    old: Record, new: Record, changes: Sequence[Change], threshold: float, every_row: bool
) -> str:
    regressions = [change for change in changes if change.regressed]
    notable = [c for c in changes if not c.regressed and (c.speed == "faster" or c.memory == "less memory")]
    others = [c for c in changes if not c.regressed and c.speed != "faster" and c.memory != "less memory"]
    others.sort(key=lambda change: change.speed != "inconclusive")
    regressions.sort(key=lambda change: -(change.interval or (0, 1e9))[1])
    tally = Counter(
        word for c in changes for word in (c.speed, c.memory if c.memory != "same" else "") if word
    )
    limit = len(changes) if every_row else _ROWS_SHOWN
    parts = [
        f"### linearbench: {counted(len(regressions), 'regression') if regressions else 'no regression'}",
        f"{counted(len(changes), 'case')}: {', '.join(f'{count} {word}' for word, count in tally.items())}. "
        f"Judged on the ratio to the reference and on memory, with a minimum effect of {100 * threshold:g}%.",
        *(
            f"**{name}:** {escape(incomplete(run))}"
            for name, run in (("Old", old), ("New", new))
            if run.pending
        ),
    ]
    if tally["other mode"]:
        parts.append(
            "One run is from linearbench 0.1, which timed `forward` in training mode and not in eval, "
            "so those cases are not judged. Measure the old code again to judge them."
        )
    if regressions or notable:
        parts.append(_table(regressions + notable, limit))
    if differences := environment_changes(old, new):
        rows = [(key, str(before)[:200], str(after)[:200]) for key, (before, after) in differences.items()]
        parts.append(markdown_table(("environment", "old", "new"), rows))
    if others:
        summary = f"<details><summary>{counted(len(others), 'other case')}</summary>"
        parts += [summary, _table(others, limit), "</details>"]
    return "\n\n".join(parts)


def _table(changes: Sequence[Change], limit: int) -> str:
    rest = (
        f"\n\n{len(changes) - limit:,} more are left out; `--all` lists them." if len(changes) > limit else ""
    )
    return markdown_table(_HEADER, [_row(change) for change in changes[:limit]]) + rest


def _row(change: Change) -> list[str]:
    def both(show: Callable[[Row], str]) -> str:
        before, after = (show(row) if row else "" for row in (change.old, change.new))
        return before if before == after else f"{before or 'none'} → {after or 'none'}"

    verdict = ", ".join(word for word in (change.speed, change.memory.replace("same", "")) if word)
    if change.new and change.new.status != "ok":
        verdict += f" ({change.new.status})"
    shift = (
        "{1:+.1%} ({0:+.1%} to {2:+.1%})".format(*(v - 1 for v in change.interval)) if change.interval else ""
    )
    figures = (
        lambda r: factor(r.ratio),
        lambda r: seconds(r.time_s),
        lambda r: size(r.peak_bytes),
        lambda r: size(r.saved_bytes),
    )
    return [change.case.name[-150:], verdict, shift, *map(both, figures)]
