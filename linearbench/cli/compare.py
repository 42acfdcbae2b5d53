import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from linearbench.api.comparison import Comparison
from linearbench.api.results import load
from linearbench.errors import UsageError
from linearbench.measure.options import FLAGS, Options, given
from linearbench.report import comparison_text
from linearbench.running import progress
from linearbench.running.gate_job import GateJob, are_layers
from linearbench.running.supervisor import supervise


def main(arguments: Namespace) -> int:
    if are_layers(arguments.old, arguments.new):
        comparison = _in_turns(arguments)
    elif typed := given(arguments):
        raise UsageError(f"{FLAGS[min(typed)][0]} is for two layers: stored runs have their cases already")
    else:
        old, new = load(arguments.old).record, load(arguments.new).record
        comparison = Comparison.of_runs(old, new, arguments.threshold)
    print(comparison_text.markdown(comparison.outcome, arguments.all))
    return 0 if comparison.passed else 1


def _in_turns(arguments: Namespace) -> Comparison:
    options = replace(Options(**given(arguments)), layers=(arguments.old.strip(), arguments.new.strip()))
    with tempfile.TemporaryDirectory() as folder, progress.shown() as hear:  # a record outlives a worker
        job = GateJob.of(options, arguments.threshold, Path(folder))
        supervise(hear, job, arguments.timeout)
        return Comparison.of_versions(job, load(folder).record)
