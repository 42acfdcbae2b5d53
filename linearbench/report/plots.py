"""Time, speed and memory for each setting of a run, as files or as one figure."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure, SubFigure

from linearbench.errors import UsageError
from linearbench.report import bars, lines, style
from linearbench.report.quantities import QUANTITIES, SPEED, Quantity
from linearbench.results.record import Record, Row, by_setting


class Plot(NamedTuple):
    path: Path  # the PNG; an SVG lies beside it
    title: str


def draw_run(record: Record, folder: Path, order: Sequence[str]) -> list[Plot]:
    plots = []
    for rows in by_setting(record.rows).values():
        for quantity in (quantity for quantity in QUANTITIES.values() if _has_figures(rows, quantity)):
            plots.append(Plot(folder / f"{_stem(rows, quantity, order)}.png", _title(rows, quantity)))
            with style.figure(plots[-1].path, _size(rows, quantity)) as drawing:
                _draw(drawing, record, rows, quantity, order)
    return plots


def figure(record: Record, name: str) -> Figure:
    """One quantity, with the settings one below another."""
    if not (quantity := QUANTITIES.get(str(name).strip().lower())):
        raise UsageError(f"expected one of {', '.join(QUANTITIES)}, got {name!r}")
    if not (groups := [rows for rows in by_setting(record.rows).values() if _has_figures(rows, quantity)]):
        raise UsageError(f"no case of this run has a figure for {quantity.name}")
    widths, heights = zip(*(_size(rows, quantity) for rows in groups), strict=True)
    with style.canvas((max(widths), sum(heights))) as whole:
        grid = whole.add_gridspec(len(groups), height_ratios=heights)
        for position, rows in enumerate(groups):
            part = whole.add_subfigure(grid[position]) if len(groups) > 1 else whole
            _draw(part, record, rows, quantity, record.layers)
        whole.draw_without_rendering()  # ticks are made when it is first drawn, in the style of that moment
    return whole


def machine_label(record: Record, device: str) -> str:
    hardware = record.environment.get("processor" if device == "cpu" else "gpu")
    return f"{hardware}, torch {record.environment.get('torch')}"


def _draw(
    drawing: Figure | SubFigure, record: Record, rows: list[Row], quantity: Quantity, order: Sequence[str]
) -> None:
    (bars if _has_one_batch(rows) else lines).draw(drawing, rows, quantity, order)
    drawing.suptitle(f"{_title(rows, quantity)}\n{machine_label(record, rows[0].case.device)}", fontsize=10)


def _size(rows: list[Row], quantity: Quantity) -> tuple[float, float]:
    width = max(6.5, 3.2 * len({row.case.mode for row in rows}), 0.078 * len(_title(rows, quantity)))
    return width, bars.height(rows) if _has_one_batch(rows) else lines.height(rows, quantity)


def _title(rows: list[Row], quantity: Quantity) -> str:
    case = rows[0].case
    reference = "nn.Linear" if case.reference == "linear" else style.short(case.reference)
    return (
        f"{quantity.title.format(reference)}: {case.setting}{f', batch {case.batch}' * _has_one_batch(rows)}"
    )


def _stem(rows: list[Row], quantity: Quantity, order: Sequence[str]) -> str:
    case = rows[0].case
    shape = f"{case.in_features}x{case.out_features}"
    shape += f"_on_{'x'.join(map(str, case.input_shape))}" if case.input_shape else ""
    shape += f"_layer{order.index(case.reference)}" if _is_alone(rows) else ""
    return re.sub(r"\W", "", f"{quantity.name}_{shape}_{case.dtype}_{case.device}_t{case.threads}")


def _has_figures(rows: list[Row], quantity: Quantity) -> bool:
    return any(map(quantity.band, rows)) and not (quantity is SPEED and _is_alone(rows))


def _has_one_batch(rows: list[Row]) -> bool:
    return len({row.case.batch for row in rows}) == 1


def _is_alone(rows: list[Row]) -> bool:
    """Whether these are of a layer that nn.Linear cannot stand beside."""
    return any(row.checked_against and row.case.layer == row.case.reference for row in rows)
