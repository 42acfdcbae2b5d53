"""What `train` is to do, and its curves so far."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from linearbench.measure.options import Options
from linearbench.results.curves import Curve
from linearbench.running.supervisor import Casualty


class Facts(NamedTuple):
    """The head of `training.json`."""

    data: str
    steps: int
    dtype: str
    device: str
    layers: list[str]
    environment: dict[str, Any]


class Loss(NamedTuple):
    layer: str
    value: float


@dataclass
class TrainJob:
    options: Options
    data: Path | None
    dataset: str | None
    epochs: int | None
    max_steps: int | None
    device: str
    dtype: str
    worker: str = "linearbench.training.worker:work"
    settles_malloc: bool = False
    facts: Facts | None = None
    curves: dict[str, Curve] = field(default_factory=dict)

    def note(self, news: Any) -> None:
        if isinstance(news, Facts):
            self.facts = news
        elif isinstance(news, Curve):
            self.curves[news.layer] = news
        elif isinstance(news, Loss):
            self.curves[news.layer].losses.append(news.value)
        elif isinstance(news, Casualty):
            layer = news.activity.layer
            self.curves.setdefault(layer, Curve(layer)).status = news.detail
