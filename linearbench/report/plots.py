"""Time, speed and memory over batch size, with a panel for each mode."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from linearbench.report import style
from linearbench.report.summary import by_setting
from linearbench.results.case import MODES, Setting
from linearbench.results.record import SKIPPED, Record, Row
from linearbench.results.table import seconds, size

Band = tuple[float, float, float]  # low, value, high
MODE_TITLES = dict(zip(MODES, ("Forward", "Backward alone", "Forward and backward"), strict=True))


class Quantity(NamedTuple):
    name: str
    title: str
    axis: str
    band: Callable[[Row], Band | None]
    unit: Callable[[float], str]


class Plot(NamedTuple):
    path: Path  # the PNG; an SVG lies beside it
    title: str


def band_of(low: float | None, value: float | None, high: float | None) -> Band | None:
    return (low, value, high) if low and value and high else None


def _speed(row: Row) -> Band | None:
    band = band_of(row.ratio_low, row.ratio, row.ratio_high)
    return band and (1 / band[2], 1 / band[1], 1 / band[0])


def times(value: float) -> str:
    return f"{value:g}×"


TIME = Quantity(
    "time",
    "Time",
    "time per call (band: quartiles)",
    lambda r: band_of(r.time_low_s, r.time_s, r.time_high_s),
    seconds,
)
SPEED = Quantity("speed", "Speed against {}", "times as fast (band: 95% interval)", _speed, times)
MEMORY = Quantity(
    "memory", "Peak memory", "peak above what was live before", lambda r: band_of(*[r.peak_bytes] * 3), size
)


def draw_run(record: Record, folder: Path, order: Sequence[str]) -> list[Plot]:
    settings = by_setting(record.rows)
    return [
        _draw(record, setting, rows, quantity, folder, order)
        for setting, rows in settings.items()
        for quantity in (SPEED, TIME, MEMORY)
        if any(row.status == "ok" and quantity.band(row) for row in rows)
        and not (quantity is SPEED and _is_alone(rows))
    ]


def _is_alone(rows: list[Row]) -> bool:
    """Whether these are of a layer that nn.Linear cannot stand beside."""
    return any(row.checked_against and row.case.layer == row.case.reference for row in rows)


def _draw(
    record: Record, setting: Setting, rows: list[Row], quantity: Quantity, folder: Path, order: Sequence[str]
) -> Plot:
    modes = [mode for mode in MODES if any(row.case.mode == mode for row in rows)]
    layers = sorted({row.case.layer for row in rows}, key=order.index)
    shape = f"{setting.in_features}x{setting.out_features}"
    shape += f"_on_{'x'.join(map(str, setting.input_shape))}" if setting.input_shape else ""
    shape += f"_layer{order.index(setting.reference)}" if _is_alone(rows) else ""
    stem = re.sub(r"\W", "", f"{quantity.name}_{shape}_{setting.dtype}_{setting.device}_t{setting.threads}")
    reference = "nn.Linear" if setting.reference == "linear" else setting.reference
    plot = Plot(folder / f"{stem}.png", f"{quantity.title.format(reference)}: {setting}")
    # A layer that is a hundred times slower would flatten all the differences that matter.
    split = _gap(rows) if quantity is SPEED else set()
    missing = [layer for layer in layers if any(r.case.layer == layer and r.status != "ok" for r in rows)]
    heights = [2.5, *[1.0] * bool(split), *[0.08 + 0.11 * len(missing)] * bool(missing)]
    with style.figure(plot.path, (max(6.5, 3.2 * len(modes)), 1.3 + sum(heights))) as figure:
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
                    height = (missing.index(layer) + 1) / (len(missing) + 1)
                    mark_missing(grid[-1, column], own, style.look(layer, order), height)
                    grid[-1, column].set(yticks=[], facecolor="#f4f4f4")
        for axes in grid[: 1 + bool(split), 0]:
            _widen(axes)
            style.log_ticks(axes.yaxis, quantity.unit, short=axes is not grid[0, 0])
        style.count_ticks(grid[0, 0].xaxis, (row.case.batch for row in rows))
        figure.supylabel(quantity.axis, fontsize=9)
        figure.suptitle(f"{plot.title}\n{machine_label(record, setting.device)}", fontsize=10)
        style.legend(figure, style.handles(layers, order) + missing_handle(rows))
    return plot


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
    bands = [(quantity.band(row) if row.status == "ok" else None) or (math.nan,) * 3 for row in rows]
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
    batches = [row.case.batch for row in rows if row.status != "ok"]
    axes.plot(
        batches, [height] * len(batches), "x", color=look["color"], transform=axes.get_xaxis_transform()
    )


def _widen(axes: Axes) -> None:
    low, high = axes.get_ylim()
    if high / low < 2.5:
        axes.set_ylim(math.sqrt(low * high / 2.5), math.sqrt(low * high * 2.5))


def missing_handle(rows: Sequence[Row]) -> list[Line2D]:
    statuses = sorted({"skipped" if row.status in SKIPPED else row.status for row in rows} - {"ok"})
    return (
        [Line2D([], [], color="#555555", marker="x", linestyle="", label=" or ".join(statuses))]
        if statuses
        else []
    )


def machine_label(record: Record, device: str) -> str:
    hardware = record.environment.get("processor" if device == "cpu" else "gpu")
    return f"{hardware}, torch {record.environment.get('torch')}"
