"""The record in pytest-benchmark's terms: one entry a case, with every visit's blocks."""

import json
from pathlib import Path
from typing import Any

import pytest_benchmark
from pytest_benchmark.stats import Stats

from linearbench.results.record import Record, Row


def entries(record: Record) -> list[dict[str, Any]]:
    return [_entry(row) for row in record.rows if row.status == "ok" and row.visits]


def facts(record: Record) -> dict[str, Any]:
    """In place of pytest-benchmark's own, which name the host and the project's folder."""
    commit = {"id": record.environment["commit"]}
    return {"machine_info": record.environment, "commit_info": commit, "benchmarks": entries(record)}


def write_json(record: Record, folder: Path) -> None:
    """From the record, since pytest-benchmark knows nothing of a worker that crashed or was resumed."""
    document = facts(record) | {"datetime": record.started, "version": pytest_benchmark.__version__}
    (folder / "benchmark.json").write_text(json.dumps(document, separators=(",", ":")) + "\n")


def _entry(row: Row) -> dict[str, Any]:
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
