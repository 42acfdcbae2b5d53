"""Rounding error against width, with the bound that the check applies."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.lines import Line2D

from linearbench.report import style
from linearbench.report.plots import Plot
from linearbench.results.case import SELF
from linearbench.results.verdicts import Verdict


def draw_errors(verdicts: Sequence[Verdict], order: Sequence[str], path: Path) -> list[Plot]:
    # In float64 a layer equals its copy, which leaves nothing to draw.
    verdicts = [v for v in verdicts if v.error_by_width and (v.reference, v.dtype) != (SELF, "float64")]
    is_linear = all(verdict.reference == "linear" for verdict in verdicts)
    panels = list(dict.fromkeys((verdict.dtype, verdict.device) for verdict in verdicts))
    if not panels:
        return []
    plot = Plot(path.with_suffix(".png"), "Output error against float64, on normal random data")
    columns = min(4, len(panels))
    rows = -(-len(panels) // columns)
    with style.figure(plot.path, (max(6.5, 2.6 * columns), 0.9 + 2.6 * rows)) as figure:
        for position, panel in enumerate(panels):
            axes = figure.add_subplot(
                rows, columns, position + 1, title=", ".join(panel), xscale="log", yscale="log"
            )
            for verdict in (verdict for verdict in verdicts if (verdict.dtype, verdict.device) == panel):
                widths, errors, bounds = zip(*verdict.error_by_width, strict=True)
                look = style.look(verdict.layer, order)
                axes.plot(widths, [error or float("nan") for error in errors], **look)  # a log axis has no 0
                axes.plot(widths, bounds, "--", color="#555555" if is_linear else look["color"])
            axes.set_xlabel("in_features")
            style.count_ticks(axes.xaxis, widths[1::2] or widths)
            style.log_ticks(axes.yaxis, lambda value: f"{value:.0e}".replace("e-0", "e-").replace("e+00", ""))
        figure.supylabel("worst error / (|W| |x| + |b|)" if is_linear else "worst relative error", fontsize=9)
        figure.suptitle(f"{plot.title}\n(equal errors overlap, and zero is not drawn)", fontsize=10)
        bound = Line2D([], [], color="#555555", linestyle="--", label="bound")
        style.legend(
            figure, [*style.handles(dict.fromkeys(verdict.layer for verdict in verdicts), order), bound]
        )
    return [plot]
