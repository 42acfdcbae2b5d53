import sys
from argparse import Namespace

from linearbench.api.results import Results
from linearbench.cli.report import announce
from linearbench.errors import DiskError, UsageError
from linearbench.measure.options import DEFAULT_FOLDER, Options, given
from linearbench.results import record as records
from linearbench.results.folder import claimed
from linearbench.results.ownership import require_ours
from linearbench.running import progress
from linearbench.running.run_job import OUTPUTS, RunJob
from linearbench.running.supervisor import supervise


def main(arguments: Namespace) -> int:
    folder = arguments.out or DEFAULT_FOLDER
    job = RunJob(Options(**given(arguments)), folder, arguments.resume)
    if arguments.pytest:
        job.worker = "linearbench.benchmarks.worker:work"
    if job.resume:
        stored = records.load(folder)
        if not stored.can_resume:
            raise UsageError(f"{folder} holds a run of Python objects, which the command cannot build again")
        require_ours(folder / name for name in OUTPUTS if name not in (records.FILE_NAME, "plots"))
        job.options = job.options if given(arguments) else Options.from_stored(stored.options)
    with claimed(folder):
        try:
            with progress.shown() as hear:
                supervise(hear, job, arguments.timeout)
        except (KeyboardInterrupt, DiskError):
            if job.record:
                print(
                    f"What was measured is kept in {folder}: add --resume to finish the run.", file=sys.stderr
                )
            raise
        results = Results(records.load(folder))
        print(results, end="\n\n")
        announce(results.publish(folder), folder)
    return 0 if results.passed else 1
