"""The one plot of the `kernels` preset."""

import itertools
import math
from pathlib import Path

from linearbench.report import style
from linearbench.report.lines import draw_line, mark_missing, missing_handle
from linearbench.report.plots import Plot, machine_label
from linearbench.report.quantities import MODE_TITLES, SPEED, Quantity, band_of, times
from linearbench.results.record import Record, Row


def draw_races(record: Record, path: Path) -> Plot:
    """For a run with several references: each one's speed-up over the fastest of its peers."""
    rows = [row for row in record.rows if row.case.layer != row.case.reference]
    references, modes = (
        list(dict.fromkeys(getattr(row.case, name) for row in rows)) for name in ("reference", "mode")
    )
    settings = list(dict.fromkeys(str(row.case.setting) for row in rows))
    order = [""] * 6 + settings  # past the formulations' colours
    lead = Quantity("", "", "", lambda row: band_of(row.ratio_low, row.ratio, row.ratio_high), times)
    plot = Plot(path, "The fused kernels against the fastest peer at each point")
    shown: list[Row] = []
    with style.figure(path, (max(6.5, 2.3 * len(references)), 1.2 + 2.1 * len(modes))) as figure:
        grid = figure.subplots(len(modes), len(references), sharex="col", sharey=True, squeeze=False)
        for (i, mode), (j, reference) in itertools.product(enumerate(modes), enumerate(references)):
            fastest: dict[tuple[str, int], Row] = {}
            for row in sorted(rows, key=lambda row: -(row.ratio or math.inf)):
                if (row.case.mode, row.case.reference) == (mode, reference):
                    fastest[str(row.case.setting), row.case.batch] = row
            shown += fastest.values()
            for slot, setting in enumerate(settings):
                own = [row for (name, _), row in fastest.items() if name == setting]
                draw_line(grid[i, j], own, lead, style.look(setting, order))
                mark_missing(grid[i, j], own, style.look(setting, order), 0.04 + 0.04 * slot)
            grid[i, j].axhline(1, color="black", linewidth=0.8)
            grid[0, j].set_title("product" if reference == "fused" else reference)
            grid[i, 0].set_ylabel(MODE_TITLES[mode])
            grid[-1, j].set_xlabel("batch size")
            style.count_ticks(grid[i, j].xaxis, (batch for _, batch in fastest))
        style.log_ticks(grid[0, 0].yaxis, times)
        figure.supylabel(SPEED.axis, fontsize=9)
        figure.suptitle(f"{plot.title}\n{machine_label(record, rows[0].case.device)}", fontsize=10)
        style.legend(figure, style.handles(settings, order) + missing_handle(shown))
    return plot
