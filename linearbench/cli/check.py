from argparse import Namespace
from pathlib import Path

from linearbench.api.verdicts import Verdicts
from linearbench.errors import UsageError
from linearbench.measure.options import Options, given
from linearbench.report import agreement_text
from linearbench.results.ownership import is_foreign, scratch
from linearbench.results.verdicts import Verdict
from linearbench.running import progress
from linearbench.running.check_job import CheckJob
from linearbench.running.supervisor import supervise


def main(arguments: Namespace) -> int:
    for path in filter(None, (arguments.json, arguments.junit, arguments.plot)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder: give the name of a file")
        path.parent.mkdir(parents=True, exist_ok=True)
    job = CheckJob(Options(**given(arguments)), by_width=bool(arguments.plot or arguments.json))
    with progress.shown() as hear:
        supervise(hear, job, arguments.timeout)
    print(verdicts := Verdicts(job.verdicts, job.preamble, arguments.strict))
    for path in _write(arguments, job):
        print(f"Wrote {path}")
    return 0 if verdicts.passed else 1


def _write(arguments: Namespace, job: CheckJob) -> list[Path]:
    verdicts = job.shareable_verdicts()
    if arguments.json:
        arguments.json.write_text(agreement_text.as_json(verdicts, job.preamble, arguments.strict))
    if arguments.junit:
        arguments.junit.write_bytes(agreement_text.junit(verdicts, arguments.strict))
    plots = _plot(arguments.plot, verdicts, job.preamble.layers) if arguments.plot else []
    return [*filter(None, (arguments.json, arguments.junit)), *plots]


def _plot(named: Path, verdicts: list[Verdict], layers: list[str]) -> list[Path]:
    """As PNG and SVG. Only the file that was named may replace one of the user's."""
    from linearbench.report.error_plot import draw_errors

    written = []
    with scratch(named.parent) as draft:
        draw_errors(verdicts, layers, draft / named.name)
        for path in sorted(draft.iterdir()):
            if (target := named.with_name(path.name)) != named and is_foreign(target):
                print(f"Kept {target}, which is your own file or has been edited.")
            else:
                written.append(path.replace(target))
    return written
