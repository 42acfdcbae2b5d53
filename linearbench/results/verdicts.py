"""What `check` found, as plain data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from linearbench.errors import UsageError
from linearbench.results import schema
from linearbench.results.case import SELF
from linearbench.results.notes import Note

FILE_NAME = "agreement.json"  # `report` shows a file of this name that lies beside a run
VERSION = 2


@dataclass(frozen=True)
class Finding:
    property: str
    outcome: Literal["pass", "fail", "limited", "inexact"]  # the last is a library's fault
    message: str = ""
    cause: str = ""
    rerun: str = ""  # Python that repeats the one trial
    cure: str = ""
    raised: bool = False


@dataclass
class Verdict:
    layer: str
    reference: str
    device: str
    dtype: str
    findings: list[Finding] = field(default_factory=list)
    trials: int = 0
    error_over_bound: float = 0.0
    repeats: bool | None = None
    batch_invariant: bool | None = None
    error_by_width: list[tuple[schema.Count, schema.Amount, schema.Positive]] = field(default_factory=list)
    noted: dict[Note, str] = field(default_factory=dict)  # with what each note is about, if anything

    def having(self, *outcomes: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.outcome in outcomes]

    @property
    def outcome(self) -> str:
        if self.having("fail", "limited"):
            return "disagrees" if self.having("fail") else "limited"
        return "consistent" if self.reference == SELF else "agrees"

    def passes(self, strict: bool) -> bool:
        return not self.having("fail", *["limited"] * strict)


class Reproduction(NamedTuple):
    """The worked example of the notebook that we implement, as one formulation gives it."""

    layer: str
    output: str
    first_weight_row: str
    as_published: bool


@dataclass
class Preamble:
    """What a check knows before its first trial."""

    layers: list[str] = field(default_factory=list)  # in the order that gives each its colour
    environment: dict[str, Any] = field(default_factory=dict)
    examples: list[Reproduction] = field(default_factory=list)
    asked_devices: tuple[str, ...] = ()


@dataclass
class _Stored:
    layers: list[str]
    verdicts: list[Verdict]


def load(path: Path) -> tuple[list[Verdict], list[str]]:
    """The verdicts, and the order of layers that gives each its colour."""
    try:
        schema.known_version(path, content := path.read_bytes(), VERSION)
        stored = msgspec.json.decode(content, type=_Stored)
    except schema.DAMAGE as error:
        raise UsageError(f"{path} is damaged: {schema.cause(error)}") from error
    return stored.verdicts, list(dict.fromkeys([*stored.layers, *(v.layer for v in stored.verdicts)]))
