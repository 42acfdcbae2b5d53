import sys
from argparse import Namespace

from linearbench.cli.report import publish
from linearbench.errors import DiskError
from linearbench.measure.options import Options, given
from linearbench.report.summary import summary
from linearbench.results import record as records
from linearbench.results.folder import claimed
from linearbench.results.ownership import require_ours
from linearbench.running.job import OUTPUTS, Job
from linearbench.running.progress import progress
from linearbench.running.supervisor import supervise


def main(arguments: Namespace) -> int:
    job = Job(Options(**given(arguments)), arguments.out, arguments.resume)
    if job.resume:
        stored = records.load(job.folder).options
        require_ours(job.folder / name for name in OUTPUTS if name not in (records.FILE_NAME, "plots"))
        job.options = job.options if given(arguments) else Options.from_stored(stored)
    with claimed(job.folder):
        try:
            with progress() as bar:
                for news in supervise(job, arguments.timeout):
                    if isinstance(news, str):
                        bar.say(news)
                    elif news.case:
                        bar.show(news.case.name, news.progress)
        except (KeyboardInterrupt, DiskError):
            if job.is_open:
                print(
                    f"What was measured is kept in {job.folder}: add --resume to finish the run.",
                    file=sys.stderr,
                )
            raise
        record = records.load(job.folder)
        print(summary(record), end="\n\n")
        publish([record], job.folder)
    return 1 if record.failed else 0
