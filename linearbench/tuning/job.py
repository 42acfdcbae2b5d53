"""What the `tune` command is to do, and what it has found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from linearbench.running.supervisor import Casualty


class Loaded(NamedTuple):
    """The model runs on its input."""

    title: str


class Planned(NamedTuple):
    keys: dict[str, str]
    text: str
    agrees: bool


class Compiled(NamedTuple):
    outcome: str


@dataclass
class TuneJob:
    model: str
    input_shape: tuple[int, ...] | None
    device: str
    dtype: str
    training: bool
    compile: bool
    worker: str = "linearbench.tuning.worker:work"
    settles_malloc: bool = False  # the user's program will not have done so
    planned: Planned | None = None
    casualties: list[Casualty] = field(default_factory=list)

    def note(self, news: Any) -> None:
        if isinstance(news, Planned):
            self.planned = news
        elif isinstance(news, Casualty):
            self.casualties.append(news)
