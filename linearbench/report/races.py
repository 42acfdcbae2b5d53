"""The `kernels` preset's summary: each kernel against the fastest of its peers, point by point."""

import math
import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from matplotlib.lines import Line2D

from linearbench.report import style
from linearbench.report.plots import Plot, machine_label
from linearbench.report.quantities import MODE_TITLES, times
from linearbench.report.text import mode_name
from linearbench.results.record import Record, Row
from linearbench.results.table import speed

HEADER = ("op", "mode", "against", "speed-up, geometric mean", "lowest", "at", "points lost")
_POINT: dict[str, Any] = {"marker": "o", "color": "#0072B2", "alpha": 0.55, "linestyle": ""}
_MEAN: dict[str, Any] = {
    "marker": "|",
    "color": "#D55E00",
    "markersize": 13,
    "markeredgewidth": 2.2,
    "linestyle": "",
}


class Race(NamedTuple):
    op: str
    mode: str
    against_linear: bool  # and not against the fastest peer
    rows: list[Row]  # a peer's, whose ratio is our speed-up over it

    @property
    def speed_ups(self) -> list[float]:
        return [row.ratio for row in self.rows if row.ratio]

    @property
    def title(self) -> str:
        return f"{self.op}, against nn.Linear" if self.against_linear else self.op


def is_race(record: Record) -> bool:
    return record.options.get("preset") == "kernels" and len({race.op for race in races(record)}) > 1


def races(record: Record) -> list[Race]:
    points: dict[tuple[str, str, bool], dict[object, Row]] = defaultdict(dict)
    for row in record.rows:
        case = row.case
        if case.layer == case.reference or not row.ratio:
            continue
        op = "product" if case.reference == "fused" else re.sub(r"(.*)_module", r"fuse(\1)", case.reference)
        op += f", {case.dtype}" if op == "product" or case.dtype != "float32" else ""
        op += "" if case.device == "cpu" else f", {case.device}"
        for against_linear in (True, False) if case.layer == "linear" else (False,):
            own, point = points[op, case.mode, against_linear], (case.setting, case.batch)
            own[point] = min(own.get(point, row), row, key=lambda row: row.ratio or math.inf)
    ops = list(dict.fromkeys(op for op, _, _ in points))
    order = sorted(points, key=lambda key: (ops.index(key[0]), not key[2]))
    # Where nn.Linear is the only peer, one line says it all.
    has_others = {
        op for (op, _, _), own in points.items() if any(r.case.layer != "linear" for r in own.values())
    }
    return [Race(*key, list(points[key].values())) for key in order if key[2] or key[0] in has_others]


def table_rows(record: Record) -> list[list[str]]:
    rows = []
    for race in races(record):
        worst = min(race.rows, key=lambda row: row.ratio or math.inf).case
        peers = ", ".join(sorted({row.case.layer for row in race.rows}))
        peers = peers if race.against_linear else f"the fastest: {peers}"
        figures = (speed(1 / gain) for gain in (geometric_mean(race.speed_ups), min(race.speed_ups)))
        where = f"{worst.batch} × {worst.in_features} → {worst.out_features}"
        lost = f"{sum(speed_up < 1 for speed_up in race.speed_ups)} of {len(race.rows)}"
        rows.append([race.op, mode_name(race.mode), peers, *figures, where, lost])
    return rows


def draw(record: Record, path: Path) -> Plot:
    found = races(record)
    titles, modes = (list(dict.fromkeys(getattr(race, name) for race in found)) for name in ("title", "mode"))
    plot = Plot(path, "The fused kernels against the fastest peer at each point")
    with style.figure(path, (9.5, 1.8 + 0.27 * len(titles))) as figure:
        (panels,) = figure.subplots(1, len(modes), sharex=True, sharey=True, squeeze=False)
        for race in found:
            panel, height = panels[modes.index(race.mode)], titles.index(race.title)
            panel.plot(race.speed_ups, [height] * len(race.rows), **_POINT)
            panel.plot(geometric_mean(race.speed_ups), height, **_MEAN)
        for panel, mode in zip(panels, modes, strict=True):
            panel.set(xscale="log", title=MODE_TITLES[mode], xlabel="times as fast as the peer")
            panel.axvline(1, color="black", linewidth=0.8)
        style.log_ticks(panels[0].xaxis, times, most=9)
        panels[0].set_yticks(range(len(titles)), titles)
        panels[0].set_ylim(len(titles) - 0.5, -0.5)
        figure.suptitle(f"{plot.title}\n{machine_label(record, found[0].rows[0].case.device)}", fontsize=10)
        marks = {"one shape and batch size": _POINT, "geometric mean": _MEAN}
        style.legend(figure, [Line2D([], [], label=label, **look) for label, look in marks.items()])
    return plot
