"""A quantity over batch size: a line for each layer, and a panel for each mode."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from linearbench.report import style
from linearbench.report.quantities import MODE_TITLES, SPEED, Quantity
from linearbench.results.case import MODES
from linearbench.results.record import SKIPPED, Row


def height(rows: list[Row], quantity: Quantity) -> float:
    return 1.3 + sum(_strips(rows, quantity)[2])


def draw(figure: Figure | SubFigure, rows: list[Row], quantity: Quantity, order: Sequence[str]) -> None:
    modes = [mode for mode in MODES if any(row.case.mode == mode for row in rows)]
    layers = sorted({row.case.layer for row in rows}, key=order.index)
    split, missing, heights = _strips(rows, quantity)
    grid = figure.subplots(
        len(heights), len(modes), sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )
    for column, mode in enumerate(modes):
        grid[0, column].set_title(MODE_TITLES[mode])
        grid[-1, column].set_xlabel("batch size")
        for layer in layers:
            own = [row for row in rows if (row.case.mode, row.case.layer) == (mode, layer)]
            draw_line(grid[int(layer in split), column], own, quantity, style.look(layer, order))
            if layer in missing:  # in a strip of their own, where no one takes them for values
                level = (missing.index(layer) + 1) / (len(missing) + 1)
                mark_missing(grid[-1, column], own, style.look(layer, order), level)
                grid[-1, column].set(yticks=[], facecolor="#f4f4f4")
    for axes in grid[: 1 + bool(split), 0]:
        _widen(axes)
        style.log_ticks(axes.yaxis, quantity.unit, is_short=axes is not grid[0, 0])
    style.count_ticks(grid[0, 0].xaxis, (row.case.batch for row in rows))
    figure.supylabel(quantity.axis, fontsize=9)
    style.legend(figure, style.handles(layers, order) + missing_handle(rows))


def _strips(rows: list[Row], quantity: Quantity) -> tuple[set[str], list[str], list[float]]:
    """The layers that are drawn apart, those with cases that have no figure, and the strips' heights."""
    # A layer that is a hundred times slower would flatten all the differences that matter.
    split = _gap(rows) if quantity is SPEED else set()
    if not any(row.ratio and row.case.layer not in {*split, row.case.reference} for row in rows):
        split = set()  # there are none
    missing = list(dict.fromkeys(row.case.layer for row in rows if _is_missing(row)))
    return split, missing, [2.5, *[1.0] * bool(split), *[0.08 + 0.11 * len(missing)] * bool(missing)]


def _is_missing(row: Row) -> bool:
    return row.status != "ok" and not row.time_s


def _gap(rows: list[Row]) -> set[str]:
    """The layers that are mostly over ten times as slow as the reference."""
    timed = [row for row in rows if row.ratio]
    layers = {row.case.layer for row in timed}
    return {
        name
        for name in layers
        if sum(1 if (r.ratio or 0) > 10 else -1 for r in timed if r.case.layer == name) > 0
    }


def draw_line(axes: Axes, rows: list[Row], quantity: Quantity, look: dict[str, Any]) -> None:
    axes.set(xscale="log", yscale="log")
    rows = sorted(rows, key=lambda row: row.case.batch)
    batches = [row.case.batch for row in rows]
    bands = [quantity.band(row) or (math.nan,) * 3 for row in rows]
    if any(not math.isnan(band[1]) for band in bands):
        low, value, high = zip(*bands, strict=True)
        axes.plot(batches, value, **look)
        # The axes follow the lines, not the bands: one noisy interval must not squash the rest.
        limits = axes.dataLim.frozen()
        if len(rows) > 1:
            axes.fill_between(batches, low, high, color=look["color"], alpha=0.18, linewidth=0)
        else:
            axes.vlines(batches, low, high, color=look["color"], alpha=0.4)
        axes.dataLim.set(limits)


def mark_missing(axes: Axes, rows: list[Row], look: dict[str, Any], height: float) -> None:
    batches = [row.case.batch for row in rows if _is_missing(row)]
    axes.plot(
        batches, [height] * len(batches), "x", color=look["color"], transform=axes.get_xaxis_transform()
    )


def _widen(axes: Axes) -> None:
    low, high = axes.get_ylim()
    if high / low < 2.5:
        axes.set_ylim(math.sqrt(low * high / 2.5), math.sqrt(low * high * 2.5))


def missing_handle(rows: Sequence[Row]) -> list[Line2D]:
    statuses = sorted(
        {"skipped" if row.status in SKIPPED else row.status for row in rows if _is_missing(row)}
    )
    return (
        [Line2D([], [], color="#555555", marker="x", linestyle="", label=" or ".join(statuses))]
        if statuses
        else []
    )
