"""What a report says, apart from whether it is set as HTML or as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from linearbench.report import agreement_text, answer, cliffs, glossary, races
from linearbench.report.advice import advise, costs
from linearbench.report.blocks import Table
from linearbench.report.error_plot import draw_errors
from linearbench.report.plots import Plot, draw_run
from linearbench.report.summary import incomplete, remarks
from linearbench.report.text import Rows, counted, mode_name
from linearbench.results import verdicts
from linearbench.results.record import FAILED, Record, Row, by_setting, ceiling_key
from linearbench.results.table import seconds, size, speed

_LONG = 15  # rows; a longer table is folded away


class Figure(str):
    """A cell that sorts by a number."""

    key: float | None

    def __new__(cls, text: str, key: float | None) -> "Figure":
        cell = super().__new__(cls, text)
        cell.key = key
        return cell


@dataclass
class RunContent:
    label: str
    record: Record
    warning: str
    answer: list[str]
    remarks: list[str]
    keys: Table
    advice: list[Table]
    cliffs: list[str]
    plots: list[Plot]
    figures: list[Table]
    agreement: list[Table]
    findings: str = ""


def describe(record: Record, label: str, plot_folder: Path, order: Sequence[str]) -> RunContent:
    settings = by_setting(record.rows)
    is_race = races.is_race(record)
    content = RunContent(
        label=label,
        record=record,
        warning=incomplete(record) if record.pending else "",
        answer=answer.sentences(record),
        remarks=remarks(record),
        keys=Table("", ("name", "what it computes"), list(glossary.lines(record).items())),
        advice=_advice(record),
        cliffs=cliffs.sentences(record.rows),
        plots=[races.draw(record, plot_folder / "kernels.png")]
        if is_race
        else draw_run(record, plot_folder, order),
        figures=[_figures(rows, record) for rows in settings.values()],
        agreement=[_checks(record)],
    )
    if is_race:
        content.advice.insert(
            0, Table("Each kernel against its peers", races.HEADER, races.table_rows(record))
        )
    if record.folder and (record.folder / verdicts.FILE_NAME).is_file():
        found, layers = verdicts.load(record.folder / verdicts.FILE_NAME)
        content.agreement.append(_table("The full check", agreement_text.HEADER, agreement_text.rows(found)))
        content.findings = agreement_text.explain(found)
        content.plots += draw_errors(
            found, list(dict.fromkeys([*order, *layers])), plot_folder / "error_by_width.png"
        )
    return content


def environments(runs: Sequence[RunContent]) -> Table:
    facts = [{"started": run.record.started, **run.record.environment} for run in runs]
    keys = dict.fromkeys(key for own in facts for key, value in own.items() if value is not None)
    rows = [[key, *("" if own.get(key) is None else str(own[key]) for own in facts)] for key in keys]
    return _table("Versions, hardware and settings", ("", *(run.label for run in runs)), rows)


def _table(caption: str, header: Sequence[str], rows: Rows, folded: bool = False) -> Table:
    folded = folded or len(rows) > _LONG
    return Table(
        f"{caption} ({counted(len(rows), 'row')})" if folded else caption, header, rows, folded=folded
    )


def _advice(record: Record) -> list[Table]:
    """The first few are shown, and the rest are folded away."""
    found: list[tuple[str, Sequence[str], Rows]] = []
    for setting, rows in by_setting(record.rows).items():
        against = f"speed against {setting.reference}"
        if choices := [(mode_name(a.mode), a.batches, a.choice, a.gain) for a in advise(rows)]:
            found.append((str(setting), ("mode", "batch", "use", against), choices))
        if own := costs(rows):
            caption = f"{setting}: layers that compute something else, so that only their cost is shown"
            found.append((caption, ("layer", "mode", "batch", "time", against, "peak"), own))
    return [_table(*table, folded=position >= 3) for position, table in enumerate(found)]


def _figures(rows: Sequence[Row], record: Record) -> Table:
    header = (
        *("layer", "mode", "batch", "time", "speed", "95% interval", "peak", "saved", "page faults"),
        *("GFLOP/s", "of ceiling", "back end or status"),
    )
    setting, ceiling = rows[0].case.setting, record.ceilings.get(ceiling_key(rows[0].case))
    # A case may beat the product that was timed for the ceiling, and is then the best that was seen.
    ceiling = ceiling and max(ceiling, *(row.gflops or 0 for row in rows))
    caption = f"{setting}, against {setting.reference}" + (
        f"; ceiling {ceiling:.0f} GFLOP/s" if ceiling else ""
    )
    return _table(caption, header, [_cells(row, ceiling) for row in rows], folded=len(record.rows) > _LONG)


def _cells(row: Row, ceiling: float | None) -> list[str]:
    case, rate = row.case, row.gflops
    share = rate / ceiling if rate and ceiling else None
    is_paired = row.ratio and case.layer != case.reference
    interval = f"{speed(row.ratio_high)} to {speed(row.ratio_low)}" + " (noisy)" * row.noisy
    state = row.backend if row.status == "ok" else row.status
    return [
        case.layer,
        case.mode,
        Figure(str(case.batch), case.batch),
        Figure(seconds(row.time_s), row.time_s),
        Figure(speed(row.ratio), row.ratio and 1 / row.ratio),
        Figure(interval if is_paired else "", row.ratio_high and 1 / row.ratio_high),
        *(Figure(size(amount), amount) for amount in (row.peak_bytes, row.saved_bytes)),
        Figure("" if row.page_faults is None else f"{row.page_faults:,}", row.page_faults),
        Figure("" if not rate else f"{rate:.3g}" if rate < 999 else f"{rate:.0f}", rate),
        Figure("" if share is None else f"{share:.0%}" if share >= 0.01 else "<1%", share),
        f"{state}: {row.detail}" if row.detail else state,
    ]


def _checks(record: Record) -> Table:
    layers = defaultdict(list)
    for row in record.rows:
        layers[row.case.layer].append(row)
    body = []
    for layer, rows in layers.items():
        counts = Counter(row.status for row in rows)
        passed = "consistent (formula not checked)" if any(row.checked_against for row in rows) else "agrees"
        verdict = passed if counts["ok"] else "not checked"
        if any(counts[status] for status in FAILED):
            verdict = "disagrees" if counts["wrong"] else "does not always run"
        worst = max((row.error_over_bound for row in rows if row.error_over_bound is not None), default=None)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        body.append((layer, verdict, tally, "" if worst is None else f"{worst:.2g}"))
    return _table("Each case, checked on its own shape", ("layer", "verdict", "cases", "error / bound"), body)
