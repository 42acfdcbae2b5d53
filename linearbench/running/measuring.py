"""The worker of `run`: every case, setting by setting."""

import itertools
from collections.abc import Callable
from functools import partial

from linearbench.measure import allocator, machine
from linearbench.results.case import Case
from linearbench.running.bench import Bench
from linearbench.running.roster import Roster
from linearbench.running.run_job import RunJob
from linearbench.running.schedule import sweep
from linearbench.running.supervisor import Send

Action = Callable[[Bench, Case], None]


def work(send: Send, job: RunJob) -> None:
    roster = Roster(job, send)
    measure(Bench(job, roster, roster.cases, send), Bench.admit, Bench.visit)


def measure(bench: Bench, admit: Action, visit: Action) -> None:
    """`admit` and `visit` are the bench's own, or tests that call them."""
    cases = [row.case for row in bench.record.rows if bench.is_open(row.case)]
    for setting, group in itertools.groupby(cases, lambda case: case.setting):
        own = list(group)
        with machine.apart(setting.device):
            for case in own:
                admit(bench, case)
                # One visit at once leaves a figure after an early Ctrl-C. A large case waits for the largest
                # to have run, since a virtual machine's first use of its memory is several times as slow.
                if bench.is_open(case) and (bench.row(case).peak_bytes or 0) < allocator.LARGE:
                    visit(bench, case)
            sweep(own, partial(visit, bench), bench.is_open, bench.is_slow)
            bench.end_setting(own)
