"""How much of a call's time goes to page faults on memory that malloc has just given back."""

from collections.abc import Callable
from statistics import median

import torch

from linearbench.measure import allocator, machine
from linearbench.measure.clock import Stopwatch
from linearbench.measure.steps import Step

MANY_FAULTS = 256  # a megabyte of usual pages
_MOST_BYTES = 400 << 20  # larger cases would add seconds each, and say the same
_MOST_CALLS, _CLEAN_CALLS = 12, 3


def time_with_pages_kept(step: Callable[[], Step], faults: int, held_bytes: int) -> float | None:
    """Seconds for a call that holds this much. None if it has few faults, or if they do not go away."""
    hole = 4 * held_bytes + (64 << 20)
    if faults < MANY_FAULTS or held_bytes > _MOST_BYTES or 2 * hole > machine.free_bytes("cpu"):
        return None
    watch = Stopwatch(step())
    with allocator.pages_kept(hole), torch.set_grad_enabled(watch.step.needs_grad):
        for _ in range(_MOST_CALLS):
            watch.block()
            clean = [s for s, own in zip(watch.blocks, watch.page_faults, strict=True) if own < faults / 50]
            if len(clean) == _CLEAN_CALLS:
                return median(clean)
    return None
