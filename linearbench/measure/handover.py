"""A fixed piece of work that shows what state the machine is in.

A virtual machine's cores move about on its host, and stay there for many seconds. When they are far apart
or contended, data is slow to pass from one to another, and short threaded calls take up to three times as
long. A reference that runs on one core shows nothing of that.
"""

from functools import cache
from time import perf_counter

import torch

_SERIAL = 1 << 15  # torch gives one thread this many elements, and splits any more


@cache
def _parts() -> tuple[torch.Tensor, torch.Tensor]:
    whole = torch.zeros(2 * _SERIAL, dtype=torch.float32, device="cpu")
    return whole, whole[_SERIAL + 16 :]


def matters(device: str) -> bool:
    return device == "cpu" and torch.get_num_threads() > 1


def seconds() -> float:
    """For two threads to fill a buffer, and for the first to rewrite the other's half."""
    whole, second_half = _parts()
    trips = []
    for _ in range(4):
        start = perf_counter()
        whole.fill_(1)
        second_half.neg_()
        trips.append(perf_counter() - start)
    return sorted(trips[1:])[1]
