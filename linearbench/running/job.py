"""What the supervisor tells a worker, and how a run's record begins or resumes."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from linearbench.errors import UsageError
from linearbench.measure.options import DEFAULT_FOLDER, Options
from linearbench.results import record as records
from linearbench.results import table
from linearbench.results.case import Case
from linearbench.results.folder import make_room
from linearbench.results.record import Record, Row

OUTPUTS = (records.FILE_NAME, table.FILE_NAME, "benchmark.json", "report.html", "report.md", "plots")


class Activity(NamedTuple):
    """What a worker is about to do, so that a crash can be laid at the right door."""

    layer: str
    case: Case | None  # None while the layer is loaded
    progress: float = 0.0


class Casualty(NamedTuple):
    activity: Activity
    status: str
    detail: str

    def explain(self, case: Case) -> str:
        """The detail for a case that this takes, which may not be the one that was running."""
        lost = self.activity.case
        if lost is None:
            return f"{self.detail} loading {self.activity.layer}"
        return self.detail if lost == case else f"{self.detail} in {lost.name}"

    def takes(self, case: Case) -> bool:
        """Whether this case would end the same way. Each try would cost a restart, or a whole timeout."""
        layer, lost = self.activity.layer, self.activity.case
        if layer not in (case.layer, case.reference):
            return False
        if lost is None:
            return True
        alike = self.status == "timeout" or case.setting == lost.setting
        return alike and case.products >= lost.products and case.needs_grad >= lost.needs_grad


@dataclass
class Job:
    options: Options
    out: Path | None = None  # None: the default folder, from which an earlier run is moved aside
    resume: bool = False
    is_open: bool = False  # an earlier worker of this same run has opened the record
    casualties: list[Casualty] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.out or DEFAULT_FOLDER

    def open_record(
        self, cases: list[Case], layers: list[str], environment: dict[str, Any]
    ) -> tuple[Record, str]:
        """The record to add to, and a remark for the user."""
        if self.resume or self.is_open:
            record = records.load(self.folder)
            if not self.is_open:
                _require_same("options", record.options, self.options.stored())
                _require_same("environment", record.environment, environment)
            records.drop_torn_line(self.folder)
            return record, ""
        aside = make_room(self.folder, OUTPUTS, default=DEFAULT_FOLDER)
        started = datetime.now(UTC).isoformat(timespec="seconds")
        command = f"linearbench run {self.options.arguments()}"
        rows = [Row(case) for case in cases]
        record = Record(self.folder, started, command, self.options.stored(), environment, layers, rows)
        records.create(record)
        return record, f"The previous run is now in {aside}" if aside else ""


def _require_same(what: str, old: dict[str, Any], new: dict[str, Any]) -> None:
    if changes := [
        f"{key} was {old.get(key)}, is {new.get(key)}" for key in old | new if old.get(key) != new.get(key)
    ]:
        raise UsageError(f"cannot resume, since the {what} changed: {'; '.join(changes)}")
