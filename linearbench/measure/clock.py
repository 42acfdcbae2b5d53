"""Paired timing: a layer and its reference take turns in short blocks, so that drift hits both."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from time import perf_counter

import torch

from linearbench.measure.steps import Step
from linearbench.results import statistics
from linearbench.results.record import Visit

_BLOCK_S = 0.001
_SHORT_CALL_S = 0.001  # a shorter call is thrown off by the caches that the other side left
_LONG_CALL_S = 0.02  # a longer one needs no warming after its first


class Stopwatch:
    """Times a step in blocks of calls."""

    def __init__(self, step: Step):
        self.step, self.calls = step, 1
        self.blocks: list[float] = []

    def call(self) -> float:
        step, on_gpu = self.step, self.step.device != "cpu"
        state = step.prepare()
        if on_gpu:
            torch.cuda.synchronize(step.device)
        start = perf_counter()
        step.run(state)
        if on_gpu:
            torch.cuda.synchronize(step.device)
        return perf_counter() - start

    def warm_up(self, known_s: float | None) -> float:
        """Size the blocks, and return the wall time of one, set-up included."""
        if known_s is not None and known_s > _LONG_CALL_S:
            return known_s
        self.call()
        start = perf_counter()
        if known_s is None or known_s < _SHORT_CALL_S:
            known_s = min(self.call(), known_s or 1e9)
        wall = max(known_s, min(perf_counter() - start, 3 * known_s))
        self.calls = max(3, round(_BLOCK_S / wall)) if known_s < _SHORT_CALL_S else 1
        return self.calls * wall

    def block(self) -> None:
        self.blocks.append(float(f"{median([self.call() for _ in range(self.calls)]):.5g}"))


class Pair:
    """One visit to a case. Without a reference, the layer is timed alone."""

    def __init__(self, layer: Step, reference: Step | None, earlier_visits: int, budget_s: float):
        self._layer, self._reference = Stopwatch(layer), Stopwatch(reference) if reference else None
        self._watches = [self._layer, *filter(None, [self._reference])]
        self._earlier_visits, self._budget_s = earlier_visits, budget_s

    @contextmanager
    def warm(self, known_s: Sequence[float | None]) -> Iterator[int]:
        """Yields how many rounds fit in a visit. `known_s` is each side's call, if it has run before."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.set_grad_enabled(self._layer.step.needs_grad):
                round_s = sum(watch.warm_up(s) for watch, s in zip(self._watches, known_s, strict=False))
                yield max(1, round(self._budget_s / statistics.MOST_VISITS / round_s))
        finally:
            if collecting:
                gc.enable()

    def round(self) -> None:
        """A block of each; who goes first alternates."""
        turn = len(self._layer.blocks) + self._earlier_visits
        for watch in self._watches[:: -1 if turn % 2 else 1]:
            watch.block()

    @property
    def visit(self) -> Visit:
        return self._layer.blocks, self._reference.blocks if self._reference else []


def paired_visits(steps: Callable[[], tuple[Step, Step]], budget_s: float) -> list[Visit]:
    """Visit one pair until its ratio is settled. `steps` gives the layer's and the reference's."""
    visits: list[Visit] = []
    start = perf_counter()
    while not statistics.is_settled(visits, perf_counter() - start, budget_s):
        pair = Pair(*steps(), len(visits), budget_s)
        with pair.warm([min(side) for side in visits[-1]] if visits else [None, None]) as rounds:
            for _ in range(rounds):
                pair.round()
        visits.append(pair.visit)
    return visits
