"""The one visit loop. Short visits to many pairs take turns, so that each pair's are spread over time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from time import perf_counter
from typing import Any, TypeVar

from linearbench.measure import handover
from linearbench.measure.clock import Pair
from linearbench.measure.steps import Step
from linearbench.results import statistics, turns
from linearbench.results.record import Visit

T = TypeVar("T")
Steps = Callable[[], Sequence[Step]]  # the layer's and, unless it is timed alone, its reference's
Repeat = Callable[[Callable[[], None], int], Any]  # runs one round that many times


def repeat_plainly(one_round: Callable[[], None], count: int) -> None:
    for _ in range(count):
        one_round()


@dataclass(eq=False)
class Series:
    """The visits to one pair."""

    budget_s: float
    threshold: float | None = None  # if given, sampling goes on until a change of this size shows or not
    calls_s: Sequence[float | None] = (None, None)  # of each side, if it has run before
    visits: list[Visit] = field(default_factory=list)
    spent_s: float = 0.0
    _faults: list[int] = field(default_factory=list)
    _handovers: list[float] = field(default_factory=list)

    def visit(self, steps: Steps, just_ran: bool, repeat: Repeat = repeat_plainly) -> None:
        start = perf_counter()
        layer, *others = steps()
        pair = Pair(layer, next(iter(others), None), len(self.visits), self.budget_s)
        with pair.warm(self.calls_s, just_ran) as rounds:
            if self.calls_s[0] is None:  # its very first call may have compiled for longer than the budget
                start = perf_counter()
            repeat(pair.round, rounds)
        self.visits.append(pair.visit)
        self.calls_s = [min(blocks, default=None) for blocks in pair.visit]
        self._faults += pair.page_faults
        self._handovers += [handover.seconds()] if handover.matters(layer.device) else []
        self.spent_s += perf_counter() - start

    @property
    def page_faults(self) -> int | None:
        """In a usual call of the layer."""
        return median_low(self._faults) if self._faults else None

    @property
    def handover_s(self) -> float | None:
        return statistics.typical(self._handovers) if self._handovers else None

    @property
    def is_slow(self) -> bool:
        """Whether its visits should follow one another, since each would need a warm-up otherwise."""
        return (self.calls_s[0] or 0) > self.budget_s / 4

    @property
    def is_settled(self) -> bool:
        if self.threshold is not None and statistics.are_paired(self.visits):
            return turns.is_decided(self.visits, self.handover_s, self.spent_s, self.budget_s, self.threshold)
        return statistics.is_settled(self.visits, self.spent_s, self.budget_s)


def sweep(
    entries: Iterable[T],
    visit: Callable[[T], None],
    is_open: Callable[[T], bool],
    is_slow: Callable[[T], bool],
) -> None:
    """Visit each entry in turn until none is open."""
    while entries := list(filter(is_open, entries)):
        for entry in entries:
            visit(entry)
            while is_open(entry) and is_slow(entry):
                visit(entry)


def paired_visits(steps: Steps, budget_s: float) -> list[Visit]:
    """Visit one pair until its ratio is settled."""
    series = Series(budget_s)
    sweep(
        [series],
        lambda own: own.visit(steps, just_ran=bool(own.visits)),
        lambda own: not own.is_settled,
        lambda own: own.is_slow,
    )
    return series.visits
