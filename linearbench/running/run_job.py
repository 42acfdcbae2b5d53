"""What `run` is to measure, and how its record begins or resumes."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from linearbench.errors import UsageError
from linearbench.measure.options import DEFAULT_FOLDER, Options
from linearbench.results import export, table
from linearbench.results import record as records
from linearbench.results.case import Case
from linearbench.results.folder import make_room
from linearbench.results.record import Record, Row
from linearbench.running.supervisor import Casualty, Send
from linearbench.subjects.specs import Spec

OUTPUTS = (records.FILE_NAME, table.FILE_NAME, export.FILE_NAME, "report.html", "report.md", "plots")


class Gate(NamedTuple):
    """Makes a run's one layer the new version, and its reference the old one."""

    threshold: float
    held_to: Spec  # what both are checked against; empty for the default


@dataclass
class RunJob:
    options: Options
    folder: Path | None = None  # None: the record stays in memory. Else the caller holds the folder's lock.
    resume: bool = False
    example_input: Any = None  # a tensor of `options.input_shape`
    command: str = ""  # that repeats the run, if the options' own would not
    gate: Gate | None = None
    worker: str = "linearbench.running.measuring:work"
    settles_malloc: bool = True
    record: Record | None = None  # from a child process, only as it was when it was opened
    casualties: list[Casualty] = field(default_factory=list)

    def note(self, news: Any) -> None:
        if isinstance(news, Record):
            self.record = news
        elif isinstance(news, Casualty):
            self.casualties.append(news)

    def open_record(
        self, send: Send, cases: list[Case], layers: dict[str, str], environment: dict[str, Any]
    ) -> Record:
        """The record to add to. `layers` has a line on what each one computes, or an empty one."""
        if self.folder and (self.resume or self.record):
            record = records.load(self.folder)
            if not self.record:
                _require_same("options", record.options, self.options.stored())
                _require_same("environment", record.environment, environment)
            records.drop_torn_line(self.folder)
        else:
            if self.folder and (aside := make_room(self.folder, OUTPUTS, default=DEFAULT_FOLDER)):
                send(f"The previous run is now in {aside}")
            record = Record(
                self.folder,
                datetime.now(UTC).isoformat(timespec="seconds"),
                self.command or f"linearbench run {self.options.arguments()}",
                self.options.stored(),
                environment,
                list(layers),
                [Row(case) for case in cases],
                {name: line for name, line in layers.items() if line},
            )
            if self.folder:
                records.write(record, self.folder)
        send(record)
        return record

    def lost_while_loading(self) -> set[str]:
        return {casualty.activity.layer for casualty in self.casualties if casualty.activity.task is None}

    def fate(self, case: Case) -> tuple[str, str] | None:
        """The status and detail of a case that would end as an earlier worker did.

        It is not tried, since each try would cost a restart, or a whole timeout.
        """
        for (layer, lost, *_), status, detail in self.casualties:
            # An old version that crashes says nothing of the new one, which may be its cure.
            if layer not in (case.layer, None if self.gate and lost else case.reference):
                continue
            if lost is None:
                return status, f"{detail} loading {layer}"
            alike = status == "timeout" or case.setting == lost.setting
            if alike and case.products >= lost.products and case.needs_grad >= lost.needs_grad:
                return status, detail if lost == case else f"{detail} in {lost.name}"
        return None


def _require_same(what: str, old: dict[str, Any], new: dict[str, Any]) -> None:
    if changes := [
        f"{key} was {old.get(key)}, is {new.get(key)}" for key in old | new if old.get(key) != new.get(key)
    ]:
        raise UsageError(f"cannot resume, since the {what} changed: {'; '.join(changes)}")
