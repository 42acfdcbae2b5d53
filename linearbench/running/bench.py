"""Take each case from prediction, through its check and memory pass, to a settled time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from linearbench.agreement.judging import Mismatch
from linearbench.errors import DiskError, one_line
from linearbench.measure import allocator, machine, memory
from linearbench.measure.ceiling import ceiling
from linearbench.measure.clock import Stopwatch
from linearbench.measure.environment import environment
from linearbench.measure.forecast import Cost, Forecast
from linearbench.measure.paging import time_with_pages_kept
from linearbench.measure.steps import Step
from linearbench.results import statistics, turns
from linearbench.results.case import Case
from linearbench.results.record import FAILED, SKIPPED, Row, ceiling_key
from linearbench.results.table import size
from linearbench.running.roster import Roster
from linearbench.running.run_job import RunJob
from linearbench.running.schedule import Repeat, Series, repeat_plainly
from linearbench.running.supervisor import Activity, Send
from linearbench.subjects.sources import SourceChanged


class Bench:
    """Everything that it learns goes straight into the record."""

    def __init__(self, job: RunJob, roster: Roster, cases: list[Case], send: Send):
        self._job, self._roster, self._send = job, roster, send
        self._budget_s, max_call_s = job.options.limits()
        self._forecast = Forecast(max_call_s)
        self._checked: dict[Case, tuple[float | None, str] | Mismatch] = {}
        self._call_s: dict[Case, float] = {}
        self._saved: dict[Case, int] = {}
        self._series: dict[Case, Series] = {}
        self._last_run: Case | None = None
        send(Activity())
        facts = environment(job.options.seed, job.options.tf32) | {"layer_files": roster.layer_files or None}
        self.record = job.open_record(send, cases, roster.descriptions, facts)
        self._index = {row.case: index for index, row in enumerate(self.record.rows)}
        self._done = sum(map(_share_done, self.record.rows))
        self._note_sources()
        for case in filter(self.is_open, self._index):
            if fate := job.fate(case):
                self._note(case, status=fate[0], detail=fate[1])

    def row(self, case: Case) -> Row:
        return self.record.rows[self._index[case]]

    def is_open(self, case: Case) -> bool:
        return case in self._index and self.row(case).status == "pending"

    def is_slow(self, case: Case) -> bool:
        return case in self._series and self._series[case].is_slow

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

    def visit(self, case: Case, repeat: Repeat = repeat_plainly) -> None:
        """Admit a case if that is still to do, and time a few rounds. Closes it if that settles it."""
        self.admit(case)
        row, partner = self.row(case), case._replace(layer=case.reference)
        if not self.is_open(case):
            return
        if self._job.gate and partner == case:  # the old version gets its time beside the new one
            self.close(case)
            return
        with self._attempt(case):
            # A reference that does not fit, or that fails, leaves the layer a time but no ratio.
            alone = partner == case or (
                partner in self._index and self.row(partner).status in SKIPPED + FAILED
            )
            series = self._series_of(case, partner)
            just_ran, self._last_run = self._last_run == case, case
            steps = partial(self._roster.steps, case, paired=not alone, turn=len(row.visits))
            with allocator.fresh_large_blocks(row.peak_bytes or 0):
                series.visit(steps, just_ran, repeat)
            if case not in self._call_s:  # weighed before the run was interrupted
                self._note_sources()
            self._call_s[case] = min(series.visits[-1][0])
            self._note(
                case,
                visit=series.visits[-1],
                spent_s=round(series.spent_s, 4),
                page_faults=series.page_faults,
            )
            if series.is_settled:
                self.close(case)

    def close(self, case: Case) -> None:
        visits = self.row(case).visits
        if self._job.gate and statistics.are_paired(visits):
            visits, old = turns.undisturbed(visits), case._replace(layer=case.reference)
            self._note(old, **statistics.figures([(blocks, []) for _, blocks in visits], is_reference=True))
        if (series := self._series.pop(case, None)) and series.handover_s:
            self._note(case, handover_s=series.handover_s)
        self._note(case, status="ok", **statistics.figures(visits, case.layer == case.reference))

    def end_setting(self, cases: Sequence[Case]) -> None:
        for case in cases:  # last, since it upsets the heap
            self._time_without_faults(case)
        case = cases[0]
        self._roster.release()
        is_timed = any(self.row(own).gflops for own in cases)
        if is_timed and not self._job.gate and ceiling_key(case) not in self.record.ceilings:
            self._send(Activity())
            with machine.settings(case.device, case.threads, self._job.options.tf32):
                # Its first call takes seconds, which is as long as a small run.
                with_our_kernel = any(own.layer == "fused" for own in cases)
                gflops = ceiling(case.device, getattr(torch, case.dtype), with_our_kernel)
            if gflops:
                self.record.append(ceilings={ceiling_key(case): round(gflops, 1)})

    def _series_of(self, case: Case, partner: Case) -> Series:
        if case not in self._series:
            row, gate = self.row(case), self._job.gate
            calls_s = [self._call_s.get(own) for own in (case, partner)]
            threshold = gate.threshold if gate else None
            self._series[case] = Series(self._budget_s, threshold, calls_s, list(row.visits), row.spent_s)
        return self._series[case]

    def _time_without_faults(self, case: Case) -> None:
        row = self.row(case)
        if row.status != "ok" or not row.page_faults or case.device != "cpu" or self._job.gate:
            return
        held = (row.peak_bytes or 0) + (row.saved_bytes or 0)
        with self._attempt(case):
            if seconds := time_with_pages_kept(lambda: self._roster.steps(case)[0], row.page_faults, held):
                self._note(case, kept_pages_s=seconds)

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
        self._send(Activity(case.layer, case, case.name, self._done / len(self.record.rows)))
        try:
            with machine.settings(case.device, case.threads, self._job.options.tf32), machine.steady_state():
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
        self._done -= _share_done(self.row(case))
        self.record.append(case=self._index[case], **facts)
        self._done += _share_done(self.row(case))

    def _note_sources(self) -> None:
        if added := self._roster.sources.additions(self.record.sources):
            self.record.append(sources=added)


def _share_done(row: Row) -> float:
    """A guess, for the progress bar."""
    if row.status != "pending":
        return 1.0
    return 0.0 if row.peak_bytes is None else 1 - 0.65 * 0.85 ** len(row.visits)
