"""Keep a worker running until the run is complete. This process never imports torch."""

from collections.abc import Iterator

from linearbench.errors import UsageError
from linearbench.running import isolation
from linearbench.running.job import Activity, Casualty, Job


def supervise(job: Job, timeout: float) -> Iterator[Activity | str]:
    """Yields what the worker is doing, and remarks for the user. The caller holds the folder."""
    while True:
        activity = Activity("", None)
        try:
            for news in isolation.messages("linearbench.benchmarks.worker:work", job, timeout=timeout):
                if isinstance(news, Activity):
                    activity = news
                else:
                    job.is_open = True
                yield news
            return
        except isolation.WorkerLost as lost:
            if not activity.layer or any(
                casualty.activity[:2] == activity[:2] for casualty in job.casualties
            ):
                raise UsageError(f"the run stopped outside any layer: {lost}") from lost
            job.casualties.append(Casualty(activity, lost.status, str(lost)))
            yield f"{activity.case.name if activity.case else activity.layer}: {lost}; going on without it"
