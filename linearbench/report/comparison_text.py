"""A comparison, short enough for a pull-request comment."""

from collections import Counter
from collections.abc import Callable, Sequence

from linearbench.report import agreement_text
from linearbench.report.blocks import Block, Heading, Table, Verbatim, as_markdown
from linearbench.report.summary import incomplete
from linearbench.report.text import counted
from linearbench.results import turns
from linearbench.results.comparison import NEW, Change, Memory, Outcome, Speed, environment_changes
from linearbench.results.record import FAILED, Record, Row
from linearbench.results.table import seconds, size, speed

_ROWS_SHOWN = 40  # in each of two tables; GitHub takes 65,536 characters


def markdown(outcome: Outcome, every_row: bool = False) -> str:
    return as_markdown(report(outcome, every_row))


def report(outcome: Outcome, every_row: bool = False) -> list[Block]:
    changes = outcome.changes
    notable = [c for c in changes if c.regressed or c.speed == Speed.FASTER or c.memory == Memory.LESS]
    notable.sort(key=lambda change: (not change.regressed, -(change.interval or (0, 1e9))[1]))
    shown = {change.case for change in notable}
    others = sorted(
        (change for change in changes if change.case not in shown),
        key=lambda change: (not change.hidden_by_drift, change.speed != Speed.INCONCLUSIVE),
    )
    tally = Counter(word for c in changes for word in (c.speed, c.memory * (c.memory != Memory.SAME)) if word)
    limit = len(changes) if every_row else _ROWS_SHOWN
    counts = ", ".join(f"{count} {word}" for word, count in tally.items()) or "none was finished"
    how = "on their times in turns" if outcome.versions else "on the ratio to the reference"
    return [
        Heading(f"linearbench: {_headline(outcome)}"),
        *(["Old: {}. New: {}.".format(*outcome.versions)] if outcome.versions else []),
        f"{counted(len(changes), 'case')}: {counts}. "
        f"Judged {how} and on memory, with a minimum effect of {100 * outcome.threshold:g}%.",
        *_table("", notable, outcome, limit),
        *(_of_runs(changes, *outcome.runs) if outcome.runs else _of_versions(outcome)),
        *_table(counted(len(others), "other case" if notable else "case"), others, outcome, limit),
    ]


def _headline(outcome: Outcome) -> str:
    count = sum(change.regressed for change in outcome.changes)
    words = [counted(count, "regression")] * bool(count)
    words += ["the new version fails its check"] * outcome.new_fails + ["interrupted"] * outcome.interrupted
    if words:
        return ", and ".join(words)
    if hidden := sum(change.hidden_by_drift for change in outcome.changes):
        return f"no regression is proven, and {counted(hidden, 'change')} may be the machine's"
    is_compared = any(change.memory for change in outcome.changes)
    return "no regression" if is_compared else "no regression, but no case could be compared"


def _of_runs(changes: Sequence[Change], old: Record, new: Record) -> list[Block]:
    blocks: list[Block] = [
        f"{name}: {incomplete(run)}" for name, run in (("Old", old), ("New", new)) if run.pending
    ]
    if any(change.speed == Speed.INCONCLUSIVE for change in changes):
        blocks.append(
            "Each interval is widened by how far identical runs differ, which is most for short calls. "
            "To settle a case, time the two versions in turns: linearbench compare OLD_SPEC NEW_SPEC."
        )
    if any(change.speed == Speed.OTHER_MODE for change in changes):
        blocks.append(
            "One run is from linearbench 0.1, which timed the forward mode in training mode and not in eval, "
            "so those cases are not judged. Measure the old code again to judge them."
        )
    if differences := environment_changes(old, new):
        rows = [(key, str(before)[:200], str(after)[:200]) for key, (before, after) in differences.items()]
        blocks.append(Table("", ("environment", "old", "new"), rows, left=3))
    return blocks


def _of_versions(outcome: Outcome) -> list[Block]:
    blocks: list[Block] = []
    if any(change.speed == Speed.INCONCLUSIVE for change in outcome.changes):
        blocks.append(
            "An inconclusive case is near the minimum effect, or noisy. A larger --budget narrows it."
        )
    rows = [row for change in outcome.changes for row in (change.old, change.new) if row]
    if any(turns.is_contended(row.handover_s) for row in rows):
        blocks.append(
            "Other processes held the cores, so the rounds that they stalled were left out. "
            "With --threads 1, far fewer are."
        )
    first_failures = {row.case.layer: row for row in reversed(rows) if row.status in FAILED}
    blocks += [f"{row.case.name}: {row.status}: {row.detail}" for row in first_failures.values()]
    if outcome.verdicts:
        blocks.append(
            Table(
                "", agreement_text.HEADER[:5], [row[:5] for row in agreement_text.rows(outcome.verdicts)], 4
            )
        )
    if findings := agreement_text.explain([verdict for verdict in outcome.verdicts if verdict.layer == NEW]):
        blocks.append(Verbatim(findings[:20_000]))
    return blocks


def _table(caption: str, changes: Sequence[Change], outcome: Outcome, limit: int) -> list[Block]:
    """One with a caption is folded away."""
    against = ("speed against the reference",) * (not outcome.versions)
    change = f"change in time ({100 * turns.CONFIDENCE if outcome.versions else 95:g}% interval)"
    header = "case", "verdict", change, *against, "time", "peak", "saved"
    rows = [_row(change, bool(outcome.versions)) for change in changes[:limit]]
    table: list[Block] = [Table(caption, header, rows, left=2, folded=bool(caption))] if rows else []
    return table + [f"{len(changes) - limit:,} more are left out; --all lists them."] * (len(changes) > limit)


def _row(change: Change, in_turns: bool) -> list[str]:
    def both(show: Callable[[Row], str]) -> str:
        before, after = (show(row) if row else "" for row in (change.old, change.new))
        return before if before == after else f"{before or 'none'} → {after or 'none'}"

    verdict = ", ".join(word for word in (change.speed, change.memory.replace(Memory.SAME, "")) if word)
    if change.new and change.new.status != "ok":
        verdict += f" ({change.new.status})"
    low, value, high = (f"{v - 1:+.1%}" if v < 100 else "far more" for v in change.interval or (0, 0, 0))
    shift = f"{value} ({low} to {high})" if change.interval else ""
    figures = (
        lambda r: speed(r.ratio),
        lambda r: seconds(r.time_s),
        lambda r: size(r.peak_bytes),
        lambda r: size(r.saved_bytes),
    )
    name = change.case.name.removeprefix(f"{NEW}-" * in_turns)
    return [name[-150:], verdict, shift, *map(both, figures[in_turns:])]
