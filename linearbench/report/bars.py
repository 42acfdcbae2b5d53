"""One batch size, where a line would be a dot: a bar for each layer, and a panel for each mode."""

from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from linearbench.report import style
from linearbench.report.quantities import MODE_TITLES, SPEED, Quantity
from linearbench.results.case import MODES
from linearbench.results.record import Row
from linearbench.results.table import speed

_LINEAR_SPAN = 30  # past this, the short bars would vanish on a linear axis


def height(rows: Sequence[Row]) -> float:
    return 1.45 + 0.33 * len({row.case.layer for row in rows})


def draw(figure: Figure | SubFigure, rows: Sequence[Row], quantity: Quantity, order: Sequence[str]) -> None:
    modes = [mode for mode in MODES if any(row.case.mode == mode for row in rows)]
    layers = sorted({row.case.layer for row in rows}, key=order.index)
    bands = [band for row in rows if (band := quantity.band(row))]
    least, most = min(band[1] for band in bands), max(band[1] for band in bands)
    is_log = quantity is not SPEED and most > _LINEAR_SPAN * least
    start, end = (least / 3, most * (most / least) ** 0.33) if is_log else (0, 1.38 * most)
    panels = figure.subplots(1, len(modes), sharex=True, sharey=True, squeeze=False)[0]
    for axes, mode in zip(panels, modes, strict=True):
        axes.set(title=MODE_TITLES[mode], xscale="log" if is_log else "linear", xlim=(start, end))
        axes.grid(axis="y", visible=False)
        axes.set_axisbelow(True)
        for row in (row for row in rows if row.case.mode == mode):
            _bar(axes, row, layers.index(row.case.layer), quantity, order, most)
        if quantity is SPEED:
            axes.axvline(1, color="black", linewidth=0.8, zorder=0.9)
    panels[0].set_yticks(range(len(layers)), [style.short(layer) for layer in layers])
    panels[0].set_ylim(len(layers) - 0.4, -0.6)
    if is_log:
        style.log_ticks(panels[0].xaxis, quantity.unit, is_short=True, most=4)
    else:
        panels[0].xaxis.set_major_locator(ticker.MaxNLocator(4))
        panels[0].xaxis.set_major_formatter(lambda value, _: quantity.unit(value) if value else "0")
    figure.supxlabel(quantity.axis.replace("band", "whiskers") + ", log scale" * is_log, fontsize=9)


def _bar(axes: Axes, row: Row, place: int, quantity: Quantity, order: Sequence[str], most: float) -> None:
    start = axes.get_xlim()[0]
    label, at = row.status.replace("_", " ") if row.status != "ok" else "no figure", start
    if band := quantity.band(row):
        low, value, high = band
        axes.barh(place, value - start, 0.7, start, color=style.look(row.case.layer, order)["color"])
        at = min(high, 1.1 * most)  # one noisy interval must not push its label off the panel
        axes.hlines(place, low, at, color="#888888", linewidth=1.2)
        label = speed(row.ratio) if quantity is SPEED else quantity.unit(value)
    ground = {"facecolor": "white", "edgecolor": "none", "pad": 0.8}
    axes.annotate(label, (at, place), (4, 0), textcoords="offset points", va="center", bbox=ground)
