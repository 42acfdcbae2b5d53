"""What `check` found, as plain data."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from linearbench.errors import UsageError
from linearbench.results import schema
from linearbench.results.case import SELF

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
    notes: list[str] = field(default_factory=list)

    def having(self, *outcomes: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.outcome in outcomes]

    @property
    def outcome(self) -> str:
        if self.having("fail", "limited"):
            return "disagrees" if self.having("fail") else "limited"
        return "consistent" if self.reference == SELF else "agrees"

    def passes(self, strict: bool) -> bool:
        return not self.having("fail", *["limited"] * strict)


def dump(
    verdicts: Sequence[Verdict], layers: Sequence[str], strict: bool, environment: dict[str, Any]
) -> str:
    entries = [{"outcome": verdict.outcome, **asdict(verdict)} for verdict in verdicts]
    passed = all(verdict.passes(strict) for verdict in verdicts)
    head = {
        "version": VERSION,
        "passed": passed,
        "strict": strict,
        "environment": environment,
        "layers": layers,
    }
    return json.dumps({**head, "verdicts": entries}, indent=1) + "\n"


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
