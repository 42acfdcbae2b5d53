"""The worker of `run`: every case, setting by setting."""

import itertools
from collections.abc import Callable
from functools import partial

from linearbench.measure import machine
from linearbench.results.case import Case
from linearbench.running.bench import Bench
from linearbench.running.roster import Roster
from linearbench.running.run_job import RunJob
from linearbench.running.schedule import sweep
from linearbench.running.supervisor import Send


def work(send: Send, job: RunJob) -> None:
    roster = Roster(job, send)
    measure(Bench(job, roster, roster.cases, send), Bench.visit)


def measure(bench: Bench, visit: Callable[[Bench, Case], None]) -> None:
    """`visit` is the bench's own, or a test that calls it."""
    cases = [row.case for row in bench.record.rows if bench.is_open(row.case)]
    for _, group in itertools.groupby(cases, lambda case: case.setting):
        with machine.apart():
            sweep(setting := list(group), partial(visit, bench), bench.is_open, bench.is_slow)
            bench.end_setting(setting)
