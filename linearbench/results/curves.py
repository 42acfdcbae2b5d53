"""What a training run records."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from linearbench.results.ownership import scratch
from linearbench.results.table import write_csv

VERSION = 1
FILE_NAMES = ("training.csv", "training.json", "training.png", "training.svg")


@dataclass
class Curve:
    layer: str
    status: str = "pending"  # "ok", or why it stopped
    losses: list[float] = field(default_factory=list)
    accuracies: list[tuple[int, float]] = field(default_factory=list)  # (steps so far, share right)
    step_s: float = 0.0  # the median, data handling included
    data_share: float = 0.0
    peak_bytes: int = 0


def write_curves(folder: Path, curves: Sequence[Curve], facts: dict[str, Any]) -> None:
    """The losses go in the CSV file, and all else in the JSON file. Each is replaced atomically."""
    rows = ((curve.layer, step, loss) for curve in curves for step, loss in enumerate(curve.losses, 1))
    entries = [{key: value for key, value in asdict(curve).items() if key != "losses"} for curve in curves]
    with scratch(folder) as draft:
        write_csv(draft / "training.csv", ("layer", "step", "loss"), rows)
        document = {"version": VERSION, **facts, "curves": entries}
        (draft / "training.json").write_text(json.dumps(document, indent=1) + "\n")
        for path in list(draft.iterdir()):
            path.replace(folder / path.name)
