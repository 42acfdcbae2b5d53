"""The record in pytest-benchmark's terms: one entry a case, with every visit's blocks."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from linearbench.results.ownership import drafts
from linearbench.results.record import Record, Row
from linearbench.results.table import write_results

FILE_NAME = "benchmark.json"


def entries(record: Record) -> list[dict[str, Any]]:
    return [_entry(row) for row in record.rows if row.status == "ok" and row.visits]


def facts(record: Record) -> dict[str, Any]:
    """In place of pytest-benchmark's own, which name the host and the project's folder."""
    commit = {"id": record.environment.get("commit")}
    return {"machine_info": record.environment, "commit_info": commit, "benchmarks": entries(record)}


def write_tables(record: Record, folder: Path) -> None:
    """This file and `results.csv`. pytest-benchmark's own would lack what a lost worker had measured."""
    document = facts(record) | {"datetime": record.started, "version": version("pytest-benchmark")}
    with drafts(folder) as draft:
        (draft / FILE_NAME).write_text(json.dumps(document, separators=(",", ":")) + "\n")
        write_results(record, draft)


def _entry(row: Row) -> dict[str, Any]:
    from pytest_benchmark.stats import Stats

    case, stats = row.case, Stats()
    for blocks, _ in row.visits:
        for block in blocks:
            stats.update(block)
    name = f"test_speed[{case.name}]"
    extra = ("ratio", "ratio_low", "ratio_high", "peak_bytes", "saved_bytes", "backend")
    return {
        "group": f"{case.setting}, batch {case.batch}, {case.mode}",
        "name": name,
        "fullname": f"test_speed.py::{name}",
        "params": case._asdict(),
        "param": case.name,
        "extra_info": {key: getattr(row, key) for key in extra},
        "options": {},
        "stats": {**stats.as_dict(), "data": stats.data, "iterations": 1},
    }
