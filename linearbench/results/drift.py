"""How far a ratio may differ between two runs of the same code, beyond the runs' own intervals.

The constants cover the most that identical runs were seen to differ. docs/method.md has the figures.
"""

import math

from linearbench.results import statistics
from linearbench.results.record import Row

_ALWAYS = 0.05  # what none of the other parts shows
_BYTE_S = 50e-12  # a byte that is in the shared cache in one run comes from main memory in the next
_FAULT_S = 6e-6
_MAPPED_BYTES, _PAGE_BYTES = 32 << 20, 4096
_FAR_CORES_S, _FAR_CORES_FACTOR = 0.0004, 3.0  # the most that they add to a call
_FAR_HANDOVER = math.log(1.5)  # a change this large means that the cores have moved


def allowance(old: Row, new: Row) -> float:
    """As a logarithm. Both rows must have a time."""
    assert old.time_s and new.time_s
    time_s = min(old.time_s, new.time_s)
    # The lesser side's, so that a new version cannot hide behind its own growth.
    memory = math.log1p(min(_memory_s(old), _memory_s(new)) / time_s)
    return math.hypot(_ALWAYS, memory, _reference_drift(old, new), _core_drift(old, new, time_s))


def _memory_s(row: Row) -> float:
    if row.case.device != "cpu":
        return 0.0
    peak = row.peak_bytes or 0
    likely_faults = peak // _PAGE_BYTES if peak >= _MAPPED_BYTES else 0  # format 1 has no count
    return _BYTE_S * peak + _FAULT_S * (likely_faults if row.page_faults is None else row.page_faults)


def _reference_drift(old: Row, new: Row) -> float:
    """The reference is the same code in both runs, so any change in its time is the machine's."""
    if not (statistics.are_paired(old.visits) and statistics.are_paired(new.visits)):
        return 0.0
    return abs(math.log(statistics.reference_time(new.visits) / statistics.reference_time(old.visits)))


def _core_drift(old: Row, new: Row, time_s: float) -> float:
    if old.case.device != "cpu" or old.case.threads == 1:
        return 0.0
    most = math.log(min(_FAR_CORES_FACTOR, 1 + _FAR_CORES_S / time_s))
    if not (old.handover_s and new.handover_s):  # format 1 has none
        return most
    return most * min(1, abs(math.log(new.handover_s / old.handover_s)) / _FAR_HANDOVER)
