"""What a plot can show."""

from collections.abc import Callable
from typing import NamedTuple

from linearbench.results.case import MODES
from linearbench.results.record import Row
from linearbench.results.table import seconds, size

Band = tuple[float, float, float]  # low, value, high
MODE_TITLES = dict(zip(MODES, ("Forward", "Backward alone", "Forward and backward"), strict=True))


class Quantity(NamedTuple):
    name: str
    title: str
    axis: str
    band: Callable[[Row], Band | None]
    unit: Callable[[float], str]


def band_of(low: float | None, value: float | None, high: float | None) -> Band | None:
    return (low, value, high) if low and value and high else None


def _speed(row: Row) -> Band | None:
    band = band_of(row.ratio_low, row.ratio, row.ratio_high)
    return band and (1 / band[2], 1 / band[1], 1 / band[0])


def times(value: float) -> str:
    return f"{value:g}×"


TIME = Quantity(
    "time",
    "Time",
    "time per call (band: quartiles)",
    lambda r: band_of(r.time_low_s, r.time_s, r.time_high_s),
    seconds,
)
SPEED = Quantity("speed", "Speed against {}", "times as fast (band: 95% interval)", _speed, times)
MEMORY = Quantity(
    "memory", "Peak memory", "peak above what was live before", lambda r: band_of(*[r.peak_bytes] * 3), size
)
QUANTITIES = {quantity.name: quantity for quantity in (SPEED, TIME, MEMORY)}
