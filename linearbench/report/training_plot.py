"""Loss, test accuracy, step time and peak memory of a training run."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.ticker import MaxNLocator

from linearbench.report import style
from linearbench.results.curves import Curve
from linearbench.results.table import seconds, size


def draw_training(curves: Sequence[Curve], order: Sequence[str], title: str, path: Path) -> Path:
    curves = [curve for curve in curves if curve.accuracies]
    with style.figure(path, (9.6, 6.0)) as figure:
        (loss, accuracy), (time, memory) = figure.subplots(2, 2, height_ratios=(1.5, 1))
        window = max(1, max(len(curve.losses) for curve in curves) // 60)
        for position, curve in enumerate(curves):
            look, starts = style.look(curve.layer, order), range(0, len(curve.losses), window)
            steps = [min(start + window, len(curve.losses)) for start in starts]
            means = [fmean(curve.losses[start : start + window]) for start in starts]
            # The curves coincide, so each puts its markers at other steps.
            loss.plot(steps, means, markevery=(position * 2 % len(steps), 2 * len(curves)), **look)
            accuracy.plot(
                [step for step, _ in curve.accuracies], [100 * a for _, a in curve.accuracies], **look
            )
            for axes, value, unit in ((time, curve.step_s, seconds), (memory, curve.peak_bytes, size)):
                axes.bar_label(axes.barh(position, value, 0.7, color=look["color"]), [unit(value)], padding=3)
        loss.set(
            title="Training loss" + f" (mean of {window} steps)" * (window > 1), xlabel="step", yscale="log"
        )
        style.log_ticks(loss.yaxis, lambda value: f"{value:g}")
        accuracy.set(title="Test accuracy (%)", xlabel="step", xlim=loss.get_xlim())
        loss.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        accuracy.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        for axes, name, unit in (
            (time, "Median step time", seconds),
            (memory, "Peak memory of a step", size),
        ):
            axes.set(title=name, xlim=(0, axes.get_xlim()[1] * 1.15))
            axes.set_yticks(range(len(curves)), [curve.layer for curve in curves])
            axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.xaxis.set_major_formatter(lambda value, _, unit=unit: unit(value) if value else "0")
            axes.invert_yaxis()
            axes.grid(visible=False)
        figure.suptitle(title, fontsize=10)
        style.legend(figure, style.handles([curve.layer for curve in curves], order))
    return path
