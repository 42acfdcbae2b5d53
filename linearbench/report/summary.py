"""The short table that ends a run."""

from collections import defaultdict
from collections.abc import Iterable

from linearbench.report.text import counted, plain_table
from linearbench.results.case import Setting
from linearbench.results.record import Record, Row
from linearbench.results.table import factor, seconds, size

_BATCHES_SHOWN = 3


def by_setting(rows: Iterable[Row]) -> dict[Setting, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.case.setting].append(row)
    return dict(groups)


def summary(record: Record) -> str:
    parts = []
    settings = by_setting(record.rows)
    for setting, rows in settings.items():
        batches = sorted({row.case.batch for row in rows})
        if len(batches) > _BATCHES_SHOWN or len(settings) > 3:
            shown = (
                [batches[len(batches) // 2]]
                if len(settings) > 3
                else [batches[0], batches[len(batches) // 2], batches[-1]]
            )
            rows = [row for row in rows if row.case.batch in shown]
        parts.append(f"{setting}: time, ratio to {setting.reference}, peak memory\n{_table(rows)}")
    if any("~" in part for part in parts):
        parts.append("~ marks a noisy ratio: its 95% interval is wider than ±10%.")
    return "\n\n".join([*parts, *filter(None, ["\n".join(remarks(record))])])


def remarks(record: Record) -> list[str]:
    """What the figures leave out, one line for each layer and status."""
    groups = defaultdict(list)
    for row in record.rows:
        if row.detail:
            groups[row.case.layer, row.status].append(row)
    lines = [
        f"{layer}: {'a note on' if status == 'ok' else status + ' in'} {counted(len(rows), 'case')}, such as "
        f"{rows[0].case.setting}, batch {rows[0].case.batch}, {rows[0].case.mode}: {rows[0].detail}"
        for (layer, status), rows in groups.items()
    ]
    if own := list(dict.fromkeys(row.case.layer for row in record.rows if row.checked_against)):
        lines.append(
            f"{', '.join(own)}: checked against a copy of itself, so its formula was not checked. "
            "Only its cost is shown, since no other layer here can replace it."
        )
    return ([incomplete(record)] if record.pending else []) + lines


def incomplete(record: Record) -> str:
    unfinished = f"{record.pending} of {len(record.rows)} cases are unfinished"
    return f"This run is incomplete: {unfinished}. --resume finishes it."


def _table(rows: list[Row]) -> str:
    modes = list(dict.fromkeys(row.case.mode for row in rows))
    cells: dict[tuple[int, str], dict[str, list[str]]] = defaultdict(dict)
    for row in rows:
        figures = [seconds(row.time_s), "~" * row.noisy + factor(row.ratio), size(row.peak_bytes)]
        cells[row.case.batch, row.case.layer][row.case.mode] = (
            figures if row.status == "ok" else [row.status, "", ""]
        )
    header = ["batch", "layer", *(cell for mode in modes for cell in (mode, "ratio", "peak"))]
    body = [
        [str(batch), layer, *(cell for mode in modes for cell in found.get(mode, ["", "", ""]))]
        for (batch, layer), found in cells.items()
    ]
    return plain_table(header, body, left=2)
