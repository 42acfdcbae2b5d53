"""Run a job, in this process or in a child that is replaced when a layer takes it down."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from linearbench.errors import UsageError
from linearbench.measure import allocator
from linearbench.running import isolation

Send = Callable[[Any], None]  # takes an `Activity`, a line for the user, or one of a job's results


class Job(Protocol):
    """What to do, and how far it has got. It is pickled for each new worker, so it imports no torch."""

    worker: str  # "module:function", which is called with a `Send` and the job
    settles_malloc: bool  # for good, and so only in a child

    def note(self, news: Any) -> None:
        """Take in what the worker sends, or a `Casualty`."""


class Activity(NamedTuple):
    """What a worker is about to do, so that a crash can be laid at the right door."""

    layer: str = ""  # empty while only our own code runs
    task: Any = None  # None while the layer is loaded
    label: str = ""
    progress: float = 0.0


class Casualty(NamedTuple):
    activity: Activity
    status: str
    detail: str


def work_here(hear: Send, job: Job) -> None:
    def send(news: Any) -> None:
        job.note(news)
        hear(news)

    pkgutil.resolve_name(job.worker)(send, job)


def supervise(hear: Send, job: Job, timeout: float) -> None:
    """Keep a worker going until the job is done. A worker that is silent for `timeout` seconds has hung."""
    lost: list[tuple[str, Any]] = []
    while True:
        activity = Activity()
        try:
            for news in isolation.messages(_work_in_a_child, job, timeout=timeout):
                activity = news if isinstance(news, Activity) else activity
                job.note(news)
                hear(news)
            return
        except isolation.WorkerLost as error:
            if not activity.layer or (activity.layer, activity.task) in lost:
                raise UsageError(f"it stopped outside any layer: {error}") from error
            lost.append((activity.layer, activity.task))
            job.note(casualty := Casualty(activity, error.status, str(error)))
            hear(casualty)


def _work_in_a_child(send: Send, job: Job) -> None:
    if job.settles_malloc:
        allocator.settle()
    work_here(send, job)
