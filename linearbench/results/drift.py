"""How far a ratio may differ between two runs of the same code, beyond the runs' own intervals.

The constants bound what `scripts/gate_study.py runs` has seen; docs/method.md has the figures.
"""

import math

from linearbench.results import statistics
from linearbench.results.record import Row

_ALWAYS = 0.05  # what neither the reference nor the handover shows
_FAR_CORES_S, _FAR_CORES_FACTOR = 0.0004, 3.0  # the most that they add to a call
_FAR_HANDOVER = math.log(1.5)  # a change this large means that the cores have moved


def allowance(old: Row, new: Row) -> float:
    """As a logarithm. Both rows must have a time."""
    assert old.time_s and new.time_s
    return _ALWAYS + _reference_drift(old, new) + _core_drift(old, new, min(old.time_s, new.time_s))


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
