"""What do the drop-in layers cost beside the bare expressions that they wrap?"""

from functools import partial

import torch

from linearbench.layers import FORMULATIONS
from linearbench.layers.base import Formulation
from linearbench.measure import allocator, machine
from linearbench.measure.steps import step
from linearbench.report.text import plain_table
from linearbench.results.statistics import ratio
from linearbench.running.schedule import paired_visits

POINTS = [(batch, mode) for batch in (32, 256) for mode in ("forward", "forward_backward")]


def overhead(layer: Formulation, batch: int, mode: str) -> str:
    x = torch.randn(batch, layer.in_features, requires_grad=mode != "forward")
    calls = partial(layer, x), partial(layer.compute, x, layer.weight, layer.bias)
    whole, bare = (step(call, (x, *layer.parameters()), torch.randn(batch, 1024), mode) for call in calls)
    budget = 8.0 if isinstance(layer, FORMULATIONS["broadcast"]) else 1.0  # its page faults are noisy
    return f"{ratio(paired_visits(lambda: (whole, bare), budget)).value - 1:+.0%}"


if __name__ == "__main__":
    layers = {key: cls(576, 1024) for key, cls in FORMULATIONS.items() if issubclass(cls, Formulation)}
    allocator.settle()
    with machine.steady_state():
        rows = [[key, *(overhead(layer, *point) for point in POINTS)] for key, layer in layers.items()]
    print(plain_table(["576 → 1024", *(f"{mode}, {batch}" for batch, mode in POINTS)], rows))
