"""The look that all plots share."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from linearbench.results.ownership import PNG_METADATA, seal

# Okabe and Ito's colour-blind-safe set without its yellow, then darker ones for users' layers.
_COLOURS = (
    "#000000",
    "#D55E00",
    "#0072B2",
    "#56B4E9",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#332288",
    "#999933",
    "#777777",
    "#882255",
    "#44AA99",
    "#663300",
)
_MARKERS = "os^vDP*p<h>"
_RC: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e3e3e3",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4.5,
    "savefig.dpi": 200,
    "svg.hashsalt": "linearbench",  # the same record gives the same file
    "text.parse_math": False,  # a $ in a layer's name is text
}


def look(layer: str, order: Sequence[str]) -> dict[str, Any]:
    position = order.index(layer)
    marker = _MARKERS[position % len(_MARKERS)]
    return {
        "color": _COLOURS[
            position and 1 + (position - 1) % (len(_COLOURS) - 1)
        ],  # black is nn.Linear's alone
        "marker": marker,
        "markersize": 7 if marker == "*" else 4.5,
    }


def handles(layers: Iterable[str], order: Sequence[str]) -> list[Line2D]:
    return [Line2D([], [], label=short(layer), **look(layer, order)) for layer in layers]


def short(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:26]}…{name[-13:]}"


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has chosen a back end."""
        self.savefig(image := io.BytesIO(), format="png", dpi=100)
        return image.getvalue()


@contextmanager
def canvas(size: tuple[float, float]) -> Iterator[Figure]:
    """Draw inside this block, in our style whatever the caller's is."""
    # `rc_context` would not put the back end back, and a Figure without pyplot needs none.
    defaults = {
        key: matplotlib.rcParamsDefault[key] for key in matplotlib.rcParamsDefault if key != "backend"
    }
    with matplotlib.rc_context(defaults | _RC):
        yield _Figure(size, layout="constrained")


@contextmanager
def figure(path: Path, size: tuple[float, float]) -> Iterator[Figure]:
    """A canvas that is then saved as `path`, and as an SVG beside it."""
    with canvas(size) as drawing:
        yield drawing
        path.parent.mkdir(parents=True, exist_ok=True)
        drawing.savefig(path.with_suffix(".png"), metadata=PNG_METADATA)
        drawing.set_layout_engine("none")
        drawing.savefig(path.with_suffix(".svg"), metadata={"Date": None})
        seal(path.with_suffix(".svg"))


def legend(drawing: Figure | SubFigure, entries: list[Line2D]) -> None:
    labels = [str(entry.get_label()) for entry in entries]
    fitting = max(
        1, int(drawing.bbox.width / drawing.figure.dpi / (0.55 + 0.062 * sum(map(len, labels)) / len(labels)))
    )
    rows = -(-len(entries) // fitting)
    drawing.legend(
        entries, labels, loc="outside lower center", ncols=-(-len(entries) // rows), columnspacing=1.3
    )


def log_ticks(axis: Axis, unit: Callable[[float], str], is_short: bool = False, most: int = 15) -> None:
    """Label a log axis in real units, at 1-2-5 if it spans too little for decades alone."""
    low, high = axis.get_view_interval()
    span = (high / low) ** (2 if is_short else 1)
    steps = (1,) if span > 400 else (1, 2, 5) if span > 6 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=most))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: unit(value)))
    axis.set_minor_locator(ticker.NullLocator())


def count_ticks(axis: Axis, counts: Iterable[int]) -> None:
    """Label the measured counts, leaving out those that would run into each other."""
    every = sorted(set(counts))
    shown = every[:1]
    for count in every[1:]:
        if count / shown[-1] > (every[-1] / every[0]) ** 0.13:
            shown.append(count)
    axis.set_ticks(shown, [str(count) if count < 10**5 else f"{count:.3g}" for count in shown])
    axis.set_minor_locator(ticker.NullLocator())
