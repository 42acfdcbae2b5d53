"""`results.csv`, and the units that every table uses."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from linearbench.results.case import Case
from linearbench.results.record import Record, Row

FILE_NAME = "results.csv"
COLUMNS = (
    *("layer", "device", "dtype", "threads", "in_features", "out_features", "batch", "mode", "status"),
    *("time_s", "ratio", "ratio_low", "ratio_high", "peak_bytes", "saved_bytes", "outside_bytes"),
    *("time_low_s", "time_high_s", "noisy", "gflops", "backend", "reference", "error_over_bound", "detail"),
    *("input_shape", "checked_against", "page_faults", "kept_pages_s"),
)


def write_results(record: Record, folder: Path) -> Path:
    return write_csv(folder / FILE_NAME, COLUMNS, (list(as_dict(row).values()) for row in record.rows))


def as_dict(row: Row) -> dict[str, Any]:
    cells = {column: getattr(row.case if column in Case._fields else row, column) for column in COLUMNS}
    case = row.case
    shape = "x".join(map(str, (case.batch, *case.input_shape))) if case.input_shape else ""
    return cells | {"input_shape": shape, "checked_against": row.checked_against or case.reference}


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows([_inert(cell) for cell in row] for row in rows)
    return path


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def seconds(value: float | None) -> str:
    return _scaled(value, ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")))


def size(value: float | None) -> str:
    return _scaled(value, ((1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")))


def speed(ratio: float | None) -> str:
    """From a ratio of times. Wherever we write ×, it means "times as fast"."""
    if not ratio:
        return ""
    value = 1 / ratio
    return f"{value:.0f}×" if value >= 99.5 else f"{value:.2f}×" if 0.1 <= value < 10 else f"{value:.3g}×"


def _scaled(value: float | None, units: Sequence[tuple[float, str]]) -> str:
    if value is None:
        return ""
    rounded = float(f"{value:.3g}")
    scale, unit = next((pair for pair in units if rounded >= pair[0]), units[-1])
    return f"{rounded / scale:g} {unit}"
