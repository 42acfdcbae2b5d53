"""The short table that ends a run."""

from collections import defaultdict

from linearbench.report import answer, cliffs, glossary
from linearbench.report.blocks import Block, Table
from linearbench.report.text import counted
from linearbench.results.case import ITEMSIZES, Setting
from linearbench.results.record import Record, Row, by_setting
from linearbench.results.table import seconds, size, speed

_BATCHES_SHOWN = 3
_SMALLEST_CUBE = 8


def summary(record: Record) -> list[Block]:
    blocks: list[Block] = [incomplete(record)] if record.pending else []
    settings, is_noisy = by_setting(record.rows), False
    for setting, rows in settings.items():
        batches = sorted({row.case.batch for row in rows})
        if len(batches) > _BATCHES_SHOWN or len(settings) > 3:
            middle = batches[len(batches) // 2]
            shown = [middle] if len(settings) > 3 else [batches[0], middle, batches[-1]]
            rows = [row for row in rows if row.case.batch in shown]
        blocks.append(_table(setting, rows))
        is_noisy |= any(row.noisy for row in rows)
    if is_noisy:
        blocks.append("~ marks a noisy speed: its 95% interval is wider than ±10%.")
    return [*blocks, *answer.sentences(record), *cliffs.sentences(record.rows)[:3], *remarks(record)]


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
    return lines + _cubes(record)


def _cubes(record: Record) -> list[str]:
    """For each of the user's layers whose memory has room for a batch x out x in tensor."""
    if record.options.get("fuse") or record.options.get("preset") == "kernels":
        return []
    largest: dict[str, Row] = {}
    for row in sorted(record.rows, key=lambda row: row.peak_bytes or 0):
        case = row.case
        cube = case.rows * case.in_features * case.out_features * ITEMSIZES[case.dtype]
        # With few rows or narrow layers, gradients and copies alone are that large.
        is_telling = min(case.rows, case.in_features, case.out_features) >= _SMALLEST_CUBE
        if is_telling and case.layer not in glossary.FORMULATIONS and (row.peak_bytes or 0) >= cube:
            largest[case.layer] = row
    return [
        f"{layer} seems to store a batch × out × in tensor: it needs {size(row.peak_bytes)} "
        f"at batch {row.case.batch}. linearbench.layers.fuse(module) runs such code without one, "
        "and --fuse measures that."
        for layer, row in largest.items()
    ]


def incomplete(record: Record) -> str:
    unfinished = f"{record.pending} of {len(record.rows)} cases are unfinished"
    return f"This run is incomplete: {unfinished}.{' --resume finishes it.' if record.can_resume else ''}"


def _table(setting: Setting, rows: list[Row]) -> Table:
    modes = list(dict.fromkeys(row.case.mode for row in rows))
    cells: dict[tuple[int, str], dict[str, list[str]]] = defaultdict(dict)
    for row in rows:
        time = seconds(row.time_s) if row.time_s or row.status == "ok" else row.status
        figures = [time, "~" * row.noisy + speed(row.ratio), size(row.peak_bytes)]
        cells[row.case.batch, row.case.layer][row.case.mode] = figures
    header = ["batch", "layer", *(cell for mode in modes for cell in (mode, "speed", "peak"))]
    body = [
        [str(batch), layer, *(cell for mode in modes for cell in found.get(mode, ["", "", ""]))]
        for (batch, layer), found in cells.items()
    ]
    caption = f"{setting}: time of a call, times as fast as {setting.reference}, peak memory"
    return Table(caption, header, body, left=2)
