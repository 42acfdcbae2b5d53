from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from linearbench.errors import UsageError
from linearbench.report.summary import incomplete
from linearbench.results import record as records


def main(arguments: Namespace) -> int:
    from linearbench.report.pages import write_report  # Matplotlib takes a while, and `run` imports this file

    runs = [records.load(folder) for folder in dict.fromkeys(arguments.folders)]
    homes = [run.folder for run in runs if run.folder]
    folder = arguments.out or (homes[0] if len(runs) == 1 else Path("results/report"))
    if (folder / records.FILE_NAME).exists() and [folder.resolve()] != [home.resolve() for home in homes]:
        raise UsageError(f"{folder} holds a run with a report of its own: choose another --out")
    for run in runs:
        if run.pending:
            print(f"{run.folder}: {incomplete(run)}")
    announce(write_report(runs, folder), folder)
    return 0


def announce(written: Sequence[Path], folder: Path) -> None:
    plots = [path for path in written if path.suffix == ".png"]
    if plots:
        more = [f"and {len(plots) - 6} more in {folder / 'plots'}"] if len(plots) > 6 else []
        print("Plots, each also as SVG:", *plots[:6], *more, sep="\n  ")
    print("Report and results:", *written[len(plots) :], sep="\n  ")
