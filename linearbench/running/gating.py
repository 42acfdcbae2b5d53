"""The worker of `compare OLD_SPEC NEW_SPEC`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from linearbench.agreement.check import Check
from linearbench.errors import UsageError, one_line
from linearbench.results.case import SELF
from linearbench.results.comparison import NEW, OLD
from linearbench.results.notes import Note
from linearbench.results.verdicts import Finding, Verdict
from linearbench.running import checking, measuring
from linearbench.running.check_job import CheckJob
from linearbench.running.gate_job import GateJob
from linearbench.running.supervisor import Activity, Send


def work(send: Send, job: GateJob) -> None:
    def first_half(news: Any) -> None:
        send(news._replace(progress=news.progress / 2) if isinstance(news, Activity) else news)

    # Timing comes first, since the check's many shapes would leave a compiled layer with generic code.
    measuring.work(first_half, job.timing)
    for name, start in (OLD, 0.5), (NEW, 0.75):
        if not job.checks.is_done(name):
            try:
                checking.give_verdicts(send, job.checks, _check(send, job.checks, name), (start, 0.25))
            except UsageError as error:  # it was built for the timing, so this is its fault
                cause = error.__cause__ or error
                send(Verdict(name, "", "", "", [Finding("values", "fail", one_line(cause), raised=True)]))


def _check(send: Send, job: CheckJob, name: str) -> Check:
    """Where the default is a copy of itself, a sound old version says more: it holds the formula."""
    old, new = job.options.layers
    check = checking.load(send, job, name, old if name == OLD else new, job.options.reference)
    earlier = [verdict for verdict in job.verdicts if verdict.layer == OLD]
    if name == OLD or job.options.reference or not check.standard.is_self:
        return check
    if all(verdict.reference == SELF and verdict.passes(strict=False) for verdict in earlier):
        with suppress(UsageError):  # their parameters differ
            return replace(checking.load(send, job, name, new, old), hint=Note.DIFFERS_FROM_OLD)
    return check
