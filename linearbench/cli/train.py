from argparse import Namespace
from pathlib import Path
from typing import Any

from linearbench.errors import UsageError
from linearbench.report.text import plain_table
from linearbench.results.curves import FILE_NAMES, Curve, write_curves
from linearbench.results.folder import claimed, make_room
from linearbench.results.table import seconds, size
from linearbench.running import isolation
from linearbench.running.progress import Progress, progress

_DEFAULT_FOLDER = Path("results/training")


def main(arguments: Namespace) -> int:
    folder = arguments.out or _DEFAULT_FOLDER
    curves: dict[str, Curve] = {}
    facts: dict[str, Any] = {}
    with claimed(folder):
        try:
            with progress() as bar:
                _collect(arguments, folder, curves, facts, bar)
        finally:
            if curves:
                write_curves(folder, list(curves.values()), facts)
        print(_table(list(curves.values())))
        written = [folder / "training.csv", folder / "training.json"]
        if any(curve.accuracies for curve in curves.values()):
            from linearbench.report.training_plot import draw_training

            hardware = facts["environment"]["processor" if facts["device"] == "cpu" else "gpu"]
            title = f"The reference CNN on {facts['data']}, {facts['dtype']}\n"
            title += f"{hardware}, torch {facts['environment']['torch']}"
            written.append(
                draw_training(list(curves.values()), facts["layers"], title, folder / "training.png")
            )
    print("\nWrote:", *written, sep="\n  ")
    return 0 if all(curve.status == "ok" for curve in curves.values()) else 1


def _collect(
    arguments: Namespace, folder: Path, curves: dict[str, Curve], facts: dict[str, Any], bar: Progress
) -> None:
    while True:
        current = None
        try:
            for kind, news in isolation.messages(
                "linearbench.cli.workers:train", arguments, set(curves), timeout=arguments.timeout
            ):
                if kind == "facts" and not facts:
                    facts |= news
                    if aside := make_room(folder, FILE_NAMES, default=_DEFAULT_FOLDER):
                        bar.say(f"The previous run is now in {aside}")
                elif kind == "curve":
                    current = curves[news.layer] = news
                    write_curves(folder, list(curves.values()), facts)
                elif kind == "step" and current:
                    current.losses.append(news[0])
                    bar.show(
                        f"{current.layer} step {len(current.losses)} of {facts['steps']}, loss {news[0]:.3f}",
                        news[1],
                    )
            return
        except isolation.WorkerLost as lost:
            if current is None:
                raise UsageError(f"training stopped before it began: {lost}") from lost
            current.status = str(lost)


def _table(curves: list[Curve]) -> str:
    first = curves[0].losses
    header = (
        "layer",
        "steps",
        "last loss",
        "test accuracy",
        "step",
        "data",
        "peak",
        f"first 50 losses against {curves[0].layer}",
    )
    rows = [
        [
            *(
                curve.layer,
                str(len(curve.losses)),
                f"{curve.losses[-1]:.4f}",
                f"{curve.accuracies[-1][1]:.2%}",
            ),
            *(seconds(curve.step_s), f"{curve.data_share:.1%}", size(curve.peak_bytes)),
            f"within {max(gaps):.1e}"
            if curve is not curves[0]
            and (gaps := [abs(a - b) for a, b in zip(first[:50], curve.losses, strict=False)])
            else "",
        ]
        for curve in curves
        if curve.accuracies
    ]
    failures = [f"{curve.layer} failed: {curve.status}" for curve in curves if curve.status != "ok"]
    return "\n".join([plain_table(header, rows)] * bool(rows) + failures)
