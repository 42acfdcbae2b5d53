from argparse import Namespace
from pathlib import Path
from typing import Any

from linearbench.measure.options import Options, given
from linearbench.report.text import plain_table
from linearbench.results.curves import FILE_NAMES, Curve, write_curves
from linearbench.results.folder import claimed, make_room
from linearbench.results.table import seconds, size
from linearbench.running import progress
from linearbench.running.supervisor import supervise
from linearbench.training.job import Facts, TrainJob

_DEFAULT_FOLDER = Path("results/training")


def main(arguments: Namespace) -> int:
    folder = arguments.out or _DEFAULT_FOLDER
    job = TrainJob(
        Options(**given(arguments)),
        arguments.data,
        arguments.dataset,
        arguments.epochs,
        arguments.max_steps,
        arguments.device,
        arguments.dtype,
    )
    with claimed(folder):
        _train(job, folder, arguments.timeout)
        assert job.facts
        curves, facts = list(job.curves.values()), job.facts
        print(_table(curves))
        written = [folder / "training.csv", folder / "training.json"]
        if any(curve.accuracies for curve in curves):
            from linearbench.report.training_plot import draw_training

            hardware = facts.environment["processor" if facts.device == "cpu" else "gpu"]
            title = f"The reference CNN on {facts.data}, {facts.dtype}\n"
            title += f"{hardware}, torch {facts.environment['torch']}"
            written.append(draw_training(curves, facts.layers, title, folder / "training.png"))
    print("\nWrote:", *written, sep="\n  ")
    return 0 if all(curve.status == "ok" for curve in curves) else 1


def _train(job: TrainJob, folder: Path, timeout: float) -> None:
    """The curves are stored at each test of the accuracy, and however it ends."""
    has_room = False

    def store() -> None:
        if has_room and job.facts and job.curves:
            write_curves(folder, list(job.curves.values()), job.facts._asdict())

    def hear(news: Any) -> None:
        nonlocal has_room
        if isinstance(news, Facts):
            if aside := make_room(folder, FILE_NAMES, default=_DEFAULT_FOLDER):
                show(f"The previous run is now in {aside}")
            has_room = True
        elif isinstance(news, Curve):
            store()
        show(news)

    try:
        with progress.shown() as show:
            supervise(hear, job, timeout)
    finally:
        store()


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
