"""Take each case from prediction, through its check and memory pass, to a settled time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from linearbench.agreement.judging import Mismatch
from linearbench.errors import DiskError, one_line
from linearbench.measure import allocator, machine, memory
from linearbench.measure.ceiling import ceiling
from linearbench.measure.clock import Pair, Stopwatch
from linearbench.measure.environment import environment
from linearbench.measure.forecast import Cost, Forecast
from linearbench.measure.steps import Step
from linearbench.results import statistics
from linearbench.results.case import Case
from linearbench.results.record import FAILED, SKIPPED, Row, ceiling_key
from linearbench.results.table import size
from linearbench.running.job import Activity, Job
from linearbench.running.roster import Roster
from linearbench.subjects.sources import SourceChanged


class Bench:
    """Everything that it learns goes straight into the record."""

    def __init__(self, job: Job, roster: Roster, cases: list[Case], announce: Callable[[Activity], None]):
        self._job, self._roster, self._announce = job, roster, announce
        self._budget_s, max_call_s = job.options.limits()
        self._forecast = Forecast(max_call_s)
        self._checked: dict[Case, tuple[float | None, str] | Mismatch] = {}
        self._call_s: dict[Case, float] = {}
        self._saved: dict[Case, int] = {}
        self._last_visited: Case | None = None
        self.progress = 0.0
        facts = environment(job.options.seed, job.options.tf32) | {"layer_files": roster.layer_files or None}
        self.record, self.remark = job.open_record(cases, roster.names, facts)
        self._note_sources()
        self._index = {row.case: index for index, row in enumerate(self.record.rows)}
        for casualty in job.casualties:
            for row in self.record.rows:
                if row.status == "pending" and casualty.takes(row.case):
                    self._note(row.case, status=casualty.status, detail=casualty.explain(row.case))

    def row(self, case: Case) -> Row:
        return self.record.rows[self._index[case]]

    def is_open(self, case: Case) -> bool:
        return case in self._index and self.row(case).status == "pending"

    def is_slow(self, case: Case) -> bool:
        """Whether its visits should follow one another, since each would need a warm-up otherwise."""
        return self._call_s.get(case, 0) > self._budget_s / 4

    def admit(self, case: Case) -> None:
        """Predict, check and weigh a case. Any of the three may end it."""
        if not self.is_open(case) or self.row(case).peak_bytes is not None:
            return
        with self._attempt(case):
            if labels := self._roster.labels(case):
                self._note(case, **labels)
            if case.needs_grad and (reason := self._roster.why_no_backward(case)):
                self._note(case, status="no_backward", detail=reason)
                return
            if objection := self._forecast.objection(case, self._probe, self._roster.state_elements(case)):
                self._note(case, status=objection[0], detail=objection[1])
                return
            share, remark = self._check(case)
            used = self._weigh(case)
            self._note_sources()  # a layer may import more when it is called
            saved = self._saved_bytes(case)
            if used.outside_bytes:
                remark = "; ".join(
                    filter(None, [remark, f"at least {size(used.outside_bytes)} is outside torch"])
                )
            figures = {
                "peak_bytes": used.peak_bytes,
                "saved_bytes": saved,
                "outside_bytes": used.outside_bytes,
            }
            self._note(case, **figures, backend=used.backend, error_over_bound=share, detail=remark)

    def visit(self, case: Case, repeat: Callable[[Callable[[], None], int], Any]) -> None:
        """Time a few rounds, through `repeat(one_round, count)`. Closes the case if that settles it."""
        row = self.row(case)
        with self._attempt(case):
            start = perf_counter()
            partner = case._replace(layer=case.reference)
            # A reference that does not fit, or that fails, leaves the layer a time but no ratio.
            alone = partner == case or (
                partner in self._index and self.row(partner).status in SKIPPED + FAILED
            )
            layer, *others = self._roster.steps(case, paired=not alone)
            pair = Pair(layer, next(iter(others), None), len(row.visits), self._budget_s)
            known = [self._call_s.get(own) for own in (case, partner)]
            just_ran, self._last_visited = self._last_visited == case, case
            with allocator.fresh_large_blocks(row.peak_bytes or 0), pair.warm(known, just_ran) as rounds:
                repeat(pair.round, rounds)
            if case not in self._call_s:  # weighed before the run was interrupted
                self._note_sources()
            self._call_s[case] = min(pair.visit[0])
            self._note(case, visit=pair.visit, spent_s=round(row.spent_s + perf_counter() - start, 4))
            if statistics.is_settled(row.visits, row.spent_s, self._budget_s):
                self.close(case)

    def close(self, case: Case) -> None:
        row, figures = self.row(case), dict[str, Any]()
        ratio = None
        if row.visits:
            figures["time_low_s"], figures["time_s"], figures["time_high_s"] = statistics.times(row.visits)
            if case.layer == case.reference:
                ratio = statistics.Ratio(1.0, 1.0, 1.0)
            elif all(reference for _, reference in row.visits):
                ratio = statistics.ratio(row.visits)
        figures |= dict(zip(("ratio", "ratio_low", "ratio_high"), ratio or (), strict=False))
        figures = {name: float(f"{value:.5g}") for name, value in figures.items()}
        figures["noisy"] = ratio is not None and ratio.half_width > statistics.NOISY
        self._note(case, status="ok", **figures)

    def measure_ceiling(self, case: Case) -> None:
        if ceiling_key(case) not in self.record.ceilings:
            self._announce(Activity("", None, self.progress))
            with machine.settings(case.device, case.threads, self._job.options.tf32):
                gflops = ceiling(case.device, getattr(torch, case.dtype))
            if gflops:
                self.record.append(ceilings={ceiling_key(case): round(gflops, 1)})

    def _check(self, case: Case) -> tuple[float | None, str]:
        """Once for both of the modes that have gradients."""
        key = case._replace(mode="backward") if case.needs_grad else case
        if key not in self._checked:
            try:
                self._checked[key] = self._roster.check(case)
            except Mismatch as mismatch:
                self._checked[key] = Mismatch(str(mismatch))
        if isinstance(outcome := self._checked[key], Mismatch):
            raise outcome
        return outcome

    def _weigh(self, case: Case) -> memory.Usage:
        used = memory.usage(self._roster.steps(case)[0], getattr(torch, case.dtype))
        self._forecast.learn(case, Cost(used.seconds, used.peak_bytes))
        self._call_s[case] = used.seconds
        return used

    def _saved_bytes(self, case: Case) -> int:
        key = case._replace(mode="backward")
        if case.needs_grad and key not in self._saved:
            (step,) = self._roster.steps(key)
            forward = Step(lambda _: step.prepare(), device=step.device, needs_grad=True)
            self._saved[key] = memory.usage(forward).kept_bytes
        return self._saved[key] if case.needs_grad else 0

    def _probe(self, case: Case) -> Cost:
        (step,) = self._roster.steps(case)
        with torch.set_grad_enabled(step.needs_grad):
            Stopwatch(step).call()  # it may compile
        used = memory.usage(step)
        return Cost(used.seconds, used.peak_bytes)

    @contextmanager
    def _attempt(self, case: Case) -> Iterator[None]:
        self._announce(Activity(case.layer, case, self.progress))
        try:
            with machine.settings(case.device, case.threads, self._job.options.tf32):
                yield
        except Mismatch as mismatch:
            self._fail(case, "wrong", str(mismatch))
        except (DiskError, SourceChanged):
            raise
        except (Exception, SystemExit) as error:
            self._fail(case, "out_of_memory" if machine.is_out_of_memory(error) else "error", one_line(error))

    def _fail(self, case: Case, status: str, detail: str) -> None:
        self._note_sources()
        self._note(case, status=status, detail=detail, peak_bytes=None, saved_bytes=None)

    def _note(self, case: Case, **facts: Any) -> None:
        self.record.append(case=self._index[case], **facts)

    def _note_sources(self) -> None:
        if added := self._roster.sources.additions(self.record.sources):
            self.record.append(sources=added)
