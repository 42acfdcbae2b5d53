"""`record.jsonl`: a header line, then one line for each thing learnt about a case.

Lines are only ever appended, and a line counts once its newline is there, so a kill or a full disk
can cost no more than the line being written.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from linearbench.errors import DiskError, UsageError
from linearbench.results import schema
from linearbench.results.case import Case, Setting
from linearbench.results.ownership import scratch

FILE_NAME = "record.jsonl"
VERSION = 2

SKIPPED = ("skipped_memory", "skipped_time", "out_of_memory", "no_backward")
FAILED = ("wrong", "error", "crashed", "timeout", "killed")

# Seconds per call in each block of one visit: the layer's, and the reference's beside them.
Visit = tuple[list[float], list[float]]


@dataclass
class Row:
    case: Case
    status: str = "pending"  # "ok", or one of SKIPPED or FAILED, once the case is finished
    detail: str = ""
    time_s: float | None = None
    time_low_s: float | None = None
    time_high_s: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    noisy: bool = False
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    outside_bytes: int | None = None
    backend: str = ""
    error_over_bound: float | None = None
    checked_against: str = ""  # "self", if not the reference: then the two compute different things
    one_product: bool = True  # its work is one operation for each row, input and output
    page_faults: int | None = None  # in one call
    kept_pages_s: float | None = None  # of a call while malloc keeps its pages, if it has many faults
    handover_s: float | None = None  # the state of the cores while it was timed; see measure/handover.py
    spent_s: float = 0.0
    visits: list[Visit] = field(default_factory=list)

    @property
    def gflops(self) -> float | None:
        return self.case.flops / self.time_s / 1e9 if self.time_s and self.one_product else None


@dataclass
class Record:
    folder: Path | None  # None if it lives in memory only
    started: str
    command: str
    options: dict[str, Any]
    environment: dict[str, Any]
    layers: list[str]  # every formulation, then the user's layers; a position is a colour in plots
    rows: list[Row]
    descriptions: dict[str, str] = field(default_factory=dict)  # by layer, from its docstring
    ceilings: dict[str, float] = field(default_factory=dict)  # GFLOP/s, by `ceiling_key`
    sources: set[str] = field(default_factory=set)  # digests of the code that the layers imported
    version: int = VERSION

    @property
    def pending(self) -> int:
        return sum(row.status == "pending" for row in self.rows)

    @property
    def can_resume(self) -> bool:
        return bool(self.folder) and not self.command.startswith("linearbench.run(")

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row.status in FAILED]

    def apply(self, event: dict[str, Any]) -> None:
        self.ceilings.update(event.get("ceilings", {}))
        self.sources.update(event.get("sources", ()))
        for name, value in event.items():
            if name == "visit":
                self.rows[event["case"]].visits.append((value[0], value[1]))
            elif name not in ("case", "ceilings", "sources"):
                setattr(self.rows[event["case"]], name, value)

    def append(self, **event: Any) -> None:
        """Put an event on disk, then into this object."""
        if self.folder:
            try:
                with (self.folder / FILE_NAME).open("ab") as file:
                    file.write(_line(event))
                    if "status" in event:
                        file.flush()
                        os.fsync(file.fileno())
            except OSError as error:
                raise DiskError(f"cannot write to {self.folder}: {error.strerror}") from error
        self.apply(event)


def by_setting(rows: Iterable[Row]) -> dict[Setting, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.case.setting].append(row)
    return dict(groups)


def ceiling_key(case: Case) -> str:
    return f"{case.device}/{case.dtype}/{case.threads}"


def write(record: Record, folder: Path) -> None:
    """All that a record holds so far, in one step."""
    names = "version", "started", "command", "options", "environment", "layers", "descriptions"
    cases = [row.case if row.case.input_shape else row.case[:-1] for row in record.rows]
    lines = [{name: getattr(record, name) for name in names} | {"cases": cases}]
    for index, row in enumerate(record.rows):
        blank = vars(Row(row.case, visits=row.visits))
        facts = {name: value for name, value in vars(row).items() if value != blank[name]}
        lines += [{"case": index, "visit": visit} for visit in row.visits]
        lines += [{"case": index, **facts}] if facts else []
    if record.ceilings or record.sources:
        lines.append({"ceilings": record.ceilings, "sources": sorted(record.sources)})
    with scratch(folder) as draft:
        (draft / FILE_NAME).write_bytes(b"".join(map(_line, lines)))
        (draft / FILE_NAME).replace(folder / FILE_NAME)


def drop_torn_line(folder: Path) -> None:
    path = folder / FILE_NAME
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def load(folder: str | Path) -> Record:
    """Open a run's folder, finished or not."""
    folder = Path(folder)
    folder = folder.parent if folder.name == FILE_NAME else folder
    path = folder / FILE_NAME
    if not path.is_file():
        raise UsageError(f"{folder} holds no run: there is no {FILE_NAME} in it")
    first, *lines = path.read_bytes().split(b"\n")
    number = 1
    try:
        version = schema.known_version(path, first, VERSION)
        header = schema.header(first)
        rows = [Row(case) for case in header.pop("cases")]
        record = Record(folder, **header, rows=rows, version=version)
        for line in lines[:-1]:  # the last is empty or torn
            number += 1
            if line.strip():
                record.apply(schema.event(line, len(rows)))
    except schema.DAMAGE as error:
        raise UsageError(f"{path} is damaged at line {number}: {schema.cause(error)}") from error
    return record


def _line(value: dict[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
