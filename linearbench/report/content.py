"""What a report says, apart from whether it is set as HTML or as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from linearbench.report import agreement_text
from linearbench.report.advice import advise, costs
from linearbench.report.error_plot import draw_errors
from linearbench.report.kernels_plot import draw_races
from linearbench.report.plots import Plot, draw_run
from linearbench.report.summary import by_setting, incomplete, remarks
from linearbench.results import verdicts
from linearbench.results.record import Record, Row, ceiling_key
from linearbench.results.table import factor, seconds, size


@dataclass(frozen=True)
class Cell:
    text: str
    key: float | None = None  # what it sorts by, if it is a figure


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass
class RunContent:
    label: str
    record: Record
    warning: str
    remarks: list[str]
    answers: list[Table]
    plots: list[Plot]
    figures: list[Table]
    agreement: list[Table] = field(default_factory=list)
    findings: str = ""


def describe(record: Record, label: str, plot_folder: Path, order: Sequence[str]) -> RunContent:
    settings = by_setting(record.rows)
    is_race = (
        record.options.get("preset") == "kernels" and len({setting.reference for setting in settings}) > 1
    )
    content = RunContent(
        label,
        record,
        incomplete(record) if record.pending else "",
        remarks(record)[bool(record.pending) :],
        [
            _text_table(str(setting), ("mode", "batch", "use", f"speed against {setting.reference}"), answers)
            for setting, rows in settings.items()
            if (answers := [(a.mode.replace("_", " + "), a.batches, a.choice, a.gain) for a in advise(rows)])
        ]
        + [
            _text_table(
                f"{setting}: layers that compute something else, so that only their cost is shown",
                ("layer", "mode", "batch", "time", "time over nn.Linear's", "peak"),
                own,
            )
            for setting, rows in settings.items()
            if (own := costs(rows))
        ],
        [draw_races(record, plot_folder / "kernels.png")]
        if is_race
        else draw_run(record, plot_folder, order),
        [
            _figures(f"{setting}, against {setting.reference}", rows, record)
            for setting, rows in settings.items()
        ],
        [_checks(record)],
    )
    if (record.folder / verdicts.FILE_NAME).is_file():
        found, layers = verdicts.load(record.folder / verdicts.FILE_NAME)
        content.agreement.append(
            _text_table("The full check", agreement_text.HEADER, agreement_text.rows(found))
        )
        content.findings = agreement_text.explain(found)
        content.plots += draw_errors(
            found, list(dict.fromkeys([*order, *layers])), plot_folder / "error_by_width.png"
        )
    return content


def environments(runs: Sequence[RunContent]) -> Table:
    facts = [{"started": run.record.started, **run.record.environment} for run in runs]
    keys = dict.fromkeys(key for own in facts for key, value in own.items() if value is not None)
    rows = [[key, *("" if own.get(key) is None else str(own[key]) for own in facts)] for key in keys]
    return _text_table("", ("", *(run.label for run in runs)), rows)


def _text_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    return Table(caption, header, [[Cell(text) for text in row] for row in rows])


def _figures(caption: str, rows: Sequence[Row], record: Record) -> Table:
    header = (
        "layer",
        "mode",
        "batch",
        "time",
        "ratio",
        "95% interval",
        "peak",
        "saved",
        "GFLOP/s",
        "of ceiling",
        "back end or status",
    )
    ceiling = record.ceilings.get(ceiling_key(rows[0].case))
    # A case may beat the product that was timed for the ceiling, and is then the best that was seen.
    ceiling = ceiling and max(ceiling, *(row.gflops or 0 for row in rows))
    body = []
    for row in rows:
        case, share = row.case, row.gflops / ceiling if row.gflops and ceiling else None
        paired = row.ratio and case.layer != case.reference
        interval = (
            f"{factor(row.ratio_low)} to {factor(row.ratio_high)}" + " (noisy)" * row.noisy if paired else ""
        )
        state = row.backend if row.status == "ok" else row.status
        body.append(
            [
                *(Cell(case.layer), Cell(case.mode), Cell(str(case.batch), case.batch)),
                *(
                    Cell(seconds(row.time_s), row.time_s),
                    Cell(factor(row.ratio), row.ratio),
                    Cell(interval, row.ratio_low),
                ),
                *(Cell(size(amount), amount) for amount in (row.peak_bytes, row.saved_bytes)),
                Cell(
                    f"{row.gflops:.3g}"
                    if row.gflops and row.gflops < 999
                    else f"{row.gflops:.0f}"
                    if row.gflops
                    else "",
                    row.gflops,
                ),
                Cell("" if share is None else f"{share:.0%}" if share >= 0.01 else "<1%", share),
                Cell(f"{state}: {row.detail}" if row.detail else state),
            ]
        )
    return Table(caption + (f"; ceiling {ceiling:.0f} GFLOP/s" if ceiling else ""), header, body)


def _checks(record: Record) -> Table:
    layers = defaultdict(list)
    for row in record.rows:
        layers[row.case.layer].append(row)
    body = []
    for layer, rows in layers.items():
        counts = Counter(row.status for row in rows)
        passed = "consistent (formula not checked)" if any(row.checked_against for row in rows) else "agrees"
        verdict = "disagrees" if counts["wrong"] else passed if counts["ok"] else "not checked"
        worst = max((row.error_over_bound for row in rows if row.error_over_bound is not None), default=None)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        body.append((layer, verdict, tally, "" if worst is None else f"{worst:.2g}"))
    return _text_table(
        "Each case, checked on its own shape", ("layer", "verdict", "cases", "error / bound"), body
    )
