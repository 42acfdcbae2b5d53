"""What `check` is to try, and its verdicts so far."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from linearbench.measure.options import Options
from linearbench.results.verdicts import Finding, Preamble, Verdict
from linearbench.running.supervisor import Casualty
from linearbench.subjects import specs


class Trying(NamedTuple):
    """The task of an `Activity`."""

    reference: str
    device: str = ""
    dtype: str = ""
    trial: str = "loading"


@dataclass
class CheckJob:
    options: Options
    example_input: Any = None  # a tensor of `options.input_shape`
    by_width: bool = False  # also measure the error at several widths, for the plot
    worker: str = "linearbench.running.checking:work"
    settles_malloc: bool = True  # or the float64 copies spend most of their time on page faults
    preamble: Preamble = field(default_factory=Preamble)
    verdicts: list[Verdict] = field(default_factory=list)

    def note(self, news: Any) -> None:
        if isinstance(news, Preamble):
            self.preamble = news
        elif isinstance(news, Verdict):
            self.verdicts.append(news)
        elif isinstance(news, Casualty):
            task: Trying = news.activity.task
            finding = Finding("survival", "fail", f"{news.detail}, at {task.trial}")
            self.verdicts.append(
                Verdict(news.activity.layer, task.reference, task.device, task.dtype, [finding])
            )

    def is_done(self, layer: str) -> bool:
        return any(verdict.layer == layer for verdict in self.verdicts)

    def shareable_verdicts(self) -> list[Verdict]:
        """The terminal shows a rerun line with the SPECs as typed. A file gets them without their folders."""

        def cut(rerun: str) -> str:
            for spec in filter(None, (*self.options.layers, self.options.reference)):
                if isinstance(spec, str):
                    rerun = rerun.replace(repr(spec), repr(specs.shareable(spec)))
            return rerun

        return [
            replace(verdict, findings=[replace(f, rerun=cut(f.rerun)) for f in verdict.findings])
            for verdict in self.verdicts
        ]
