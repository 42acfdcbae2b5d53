from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from linearbench.errors import UsageError
from linearbench.report.summary import incomplete
from linearbench.results import record as records


def main(arguments: Namespace) -> int:
    runs = [records.load(folder) for folder in dict.fromkeys(arguments.folders)]
    folder = arguments.out or (runs[0].folder if len(runs) == 1 else Path("results/report"))
    if (folder / records.FILE_NAME).exists() and [folder.resolve()] != [run.folder.resolve() for run in runs]:
        raise UsageError(f"{folder} holds a run with a report of its own: choose another --out")
    for run in runs:
        if run.pending:
            print(f"{run.folder}: {incomplete(run)}")
    publish(runs, folder)
    return 0


def publish(runs: Sequence[records.Record], folder: Path) -> None:
    from linearbench.report.pages import write_report  # Matplotlib takes a while, and the run may be refused

    written = write_report(runs, folder)
    plots = [path for path in written if path.suffix == ".png"]
    if plots:
        more = [f"and {len(plots) - 6} more in {folder / 'plots'}"] if len(plots) > 6 else []
        print("Plots, each also as SVG:", *plots[:6], *more, sep="\n  ")
    print("Report and results:", *written[len(plots) :], sep="\n  ")
