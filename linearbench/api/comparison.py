from dataclasses import dataclass
from typing import Any

from linearbench.report import comparison_text
from linearbench.report.blocks import Block, Printable
from linearbench.results import comparison
from linearbench.results.comparison import Change, Outcome
from linearbench.results.record import Record
from linearbench.running.gate_job import GateJob
from linearbench.subjects.specs import Named


@dataclass(repr=False)
class Comparison(Printable):
    """What `compare` found. It prints as the command's Markdown, and is true if `passed`."""

    outcome: Outcome

    @classmethod
    def of_runs(cls, old: Record, new: Record, threshold: float) -> "Comparison":
        return cls(comparison.of_runs(old, new, threshold))

    @classmethod
    def of_versions(cls, job: GateJob, record: Record, interrupted: bool = False) -> "Comparison":
        old, new = (spec.name if isinstance(spec, Named) else spec for spec in job.versions)
        changes = comparison.between_versions(record, job.threshold)
        return cls(Outcome(changes, job.threshold, (old, new), job.checks.verdicts, interrupted))

    @property
    def changes(self) -> list[Change]:
        """One for each case, with `speed`, `memory` and `regressed`."""
        return self.outcome.changes

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.regressed]

    @property
    def passed(self) -> bool:
        """Whether the command would exit with 0."""
        return not (self.regressions or self.outcome.new_fails or self.outcome.interrupted)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The changes as dicts. `ratio` is the new time over the old."""
        names = "ratio_low", "ratio", "ratio_high"
        return [
            change.case._asdict()
            | {"speed": change.speed, "memory": change.memory, "regressed": change.regressed}
            | dict(zip(names, change.interval or (None,) * 3, strict=True))
            for change in self.changes
        ]

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return comparison_text.markdown(self.outcome)

    def blocks(self) -> list[Block]:
        return comparison_text.report(self.outcome)
