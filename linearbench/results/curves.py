"""What a training run records."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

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
    write_csv(folder / ".training.tmp", ("layer", "step", "loss"), rows).replace(folder / "training.csv")
    entries = [{key: value for key, value in asdict(curve).items() if key != "losses"} for curve in curves]
    (folder / ".training.tmp").write_text(
        json.dumps({"version": VERSION, **facts, "curves": entries}, indent=1) + "\n"
    )
    (folder / ".training.tmp").replace(folder / "training.json")
