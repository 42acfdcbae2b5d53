"""Paired timing: a layer and its reference take turns in short blocks, so that drift hits both."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from time import perf_counter

import torch

from linearbench.measure.steps import Step
from linearbench.results import statistics
from linearbench.results.record import Visit

_COUNTS_FAULTS = sys.platform != "win32"
if _COUNTS_FAULTS:
    import resource

_BLOCK_S = 0.001
_SHORT_CALL_S = 0.0004  # a shorter call is thrown off by the caches that the other side left
_LONG_CALL_S = 0.02  # a longer one is warm if nothing else has run since its last visit


class Stopwatch:
    """Times a step in blocks of calls."""

    def __init__(self, step: Step):
        self.step, self.calls = step, 1
        self.blocks: list[float] = []
        self.page_faults: list[int] = []  # in the last call of each block

    def call(self, count_faults: bool = False) -> float:
        step, on_gpu = self.step, self.step.device != "cpu"
        state = step.prepare()
        if on_gpu:
            torch.cuda.synchronize(step.device)
        faults = _page_faults() if count_faults else 0
        start = perf_counter()
        step.run(state)
        if on_gpu:
            torch.cuda.synchronize(step.device)
        seconds = perf_counter() - start
        if count_faults:
            self.page_faults.append(_page_faults() - faults)
        return seconds

    def warm_up(self, known_s: float | None, just_ran: bool) -> float:
        """Returns the time of a call."""
        if known_s is not None and known_s > _LONG_CALL_S:
            return known_s if just_ran else min(known_s, self.call())
        return min(self.call(), self.call() if known_s is None or known_s < _SHORT_CALL_S else known_s)

    def block(self) -> None:
        calls_s = [*(self.call() for _ in range(self.calls - 1)), self.call(_COUNTS_FAULTS)]
        self.blocks.append(float(f"{median(calls_s):.5g}"))


class Pair:
    """One visit to a case. Without a reference, the layer is timed alone."""

    def __init__(self, layer: Step, reference: Step | None, earlier_visits: int, budget_s: float):
        self._layer, self._reference = Stopwatch(layer), Stopwatch(reference) if reference else None
        self._watches = [self._layer, *filter(None, [self._reference])]
        self._earlier_visits, self._budget_s = earlier_visits, budget_s

    @contextmanager
    def warm(self, known_s: Sequence[float | None], just_ran: bool) -> Iterator[int]:
        """Yields how many rounds fit in a visit. `known_s` is each side's call, if it has run before."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.set_grad_enabled(self._layer.step.needs_grad):
                calls_s = [w.warm_up(s, just_ran) for w, s in zip(self._watches, known_s, strict=False)]
                round_s = 0.0
                for watch, call_s in zip(self._watches, calls_s, strict=True):
                    # The median of three leaves out a first call that found the caches cold.
                    is_short = call_s < max(_SHORT_CALL_S, max(calls_s) / 8)
                    watch.calls = max(3, round(_BLOCK_S / call_s)) if is_short else 1
                    round_s += watch.calls * call_s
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
    def page_faults(self) -> list[int]:
        return self._layer.page_faults

    @property
    def visit(self) -> Visit:
        return self._layer.blocks, self._reference.blocks if self._reference else []


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
