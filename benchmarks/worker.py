"""The worker of `linearbench run --pytest`: pytest on our suites, clear of the user's configuration."""

import io
import os
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from linearbench.benchmarks.plugin import Run
from linearbench.running.roster import Roster
from linearbench.running.run_job import RunJob
from linearbench.running.supervisor import Activity, Send


def work(send: Send, job: RunJob) -> None:
    run, suite = Run(job, Roster(job, send), send), Path(__file__).parent
    send(Activity())
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    os.environ.pop("PYTEST_XDIST_WORKER", None)  # inherited from a test, it would turn the clock off
    arguments = [str(suite), "-c", str(suite / "pytest.ini"), "--confcutdir", str(suite), "--benchmark-quiet"]
    arguments += ["-p", "pytest_benchmark.plugin", "-p", "no:faulthandler", "--assert=plain", "-qq"]
    with redirect_stdout(log := io.StringIO()), redirect_stderr(log):
        code = pytest.main(arguments, plugins=[run])
    if run.error:
        raise run.error
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(log.getvalue())
