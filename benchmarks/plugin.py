"""Makes the cases into tests, which the runner's schedule then calls. Loaded by `pytest.ini` only."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

import pytest

from linearbench.errors import DiskError, UsageError
from linearbench.measure import allocator, options, values
from linearbench.report.blocks import as_text
from linearbench.report.summary import summary
from linearbench.results import export
from linearbench.results.case import Case
from linearbench.results.folder import claimed
from linearbench.results.record import FAILED, SKIPPED, Row
from linearbench.running.bench import Bench
from linearbench.running.measuring import measure
from linearbench.running.roster import Roster
from linearbench.running.run_job import RunJob
from linearbench.running.supervisor import Send


@dataclass(eq=False)  # pytest hashes its plugins
class Run:
    job: RunJob
    roster: Roster
    send: Send
    remarks: list[str] | None = None  # for the terminal, unless a supervisor does the telling
    bench: Bench | None = None
    error: BaseException | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[RUN] = self


RUN = pytest.StashKey[Run]()


def require_figures(row: Row) -> None:
    if row.status in SKIPPED:
        pytest.skip(f"{row.status}: {row.detail}")
    if row.status in FAILED:
        pytest.fail(f"{row.status}: {row.detail}", pytrace=False)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("linearbench")
    options.add_flags(group.addoption)
    group.addoption("--out", type=values.path, metavar="DIR", help=f"default: {options.DEFAULT_FOLDER}")


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if RUN in config.stash:
        return
    remarks: list[str] = []

    def hear(news: Any) -> None:
        if isinstance(news, str):
            remarks.append(news)

    try:
        _refuse_unsound(config)
        folder = config.option.out or options.DEFAULT_FOLDER
        job = RunJob(options.Options(**options.given(config.option)), folder)
        config.stash[RUN] = Run(job, Roster(job, hear), hear, remarks)
        if not config.option.collectonly:
            allocator.settle()
            config.add_cleanup((stack := ExitStack()).close)
            stack.enter_context(claimed(folder))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from error


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize("case", metafunc.config.stash[RUN].roster.cases, ids=lambda case: case.name)


@pytest.fixture
def bench(pytestconfig: pytest.Config) -> Bench | None:
    return pytestconfig.stash[RUN].bench


def pytest_runtestloop(session: pytest.Session) -> bool | None:
    if session.config.option.collectonly or session.testsfailed or not session.items:
        return None
    run = session.config.stash[RUN]
    tests: dict[tuple[str, Case], pytest.Item] = {}
    for item in session.items:
        assert isinstance(item, pytest.Function)
        tests[item.originalname, cast(Case, item.callspec.params["case"])] = item
    chosen = {case for _, case in tests}

    def call(name: str, case: Case) -> None:
        if item := tests.get((name, case)):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if run.error:
            raise run.error
        if session.shouldfail or session.shouldstop:
            raise session.Interrupted(session.shouldfail or session.shouldstop)

    def visit(bench: Bench, case: Case) -> None:
        visits = len(bench.row(case).visits)
        call("test_speed", case)
        if bench.is_open(case) and len(bench.row(case).visits) == visits:  # it is deselected or skipped
            bench.close(case)

    try:
        cases = [case for case in run.roster.cases if case in chosen]
        run.bench = Bench(run.job, run.roster, cases, run.send)
        measure(run.bench, lambda _, case: call("test_memory", case), visit)
    except (UsageError, OSError) as error:
        run.error = error
        raise pytest.UsageError(str(error)) from error
    return True


def pytest_exception_interact(node: pytest.Item, call: pytest.CallInfo[Any]) -> None:
    """A layer's faults are rows in the record. Anything else is ours, or the disk's, and ends the run."""
    if call.excinfo and not call.excinfo.errisinstance(pytest.fail.Exception):
        node.config.stash[RUN].error = call.excinfo.value


def pytest_sessionfinish(session: pytest.Session) -> None:
    run = session.config.stash[RUN]
    if run.bench and run.job.folder and run.remarks is not None and not isinstance(run.error, DiskError):
        try:
            export.write_tables(run.bench.record, run.job.folder)
        except (UsageError, OSError) as error:
            run.error = error
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    run = config.stash[RUN]
    if run.bench and run.remarks is not None:
        ending = f"Results are in {run.job.folder}. For plots: linearbench report {run.job.folder}"
        terminalreporter.write_line(as_text([*summary(run.bench.record), *run.remarks, ending]))


# pytest-benchmark has an entry for each visit, which times both sides. Show it one for each case.


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_group_stats(config: pytest.Config, benchmarks: list[dict[str, Any]]) -> None:
    bench = config.stash[RUN].bench
    stored = {(entry["path"], entry["name"]): entry for entry in benchmarks if entry["path"]}
    ours = {entry["name"]: entry for entry in export.entries(bench.record)} if bench else {}
    live = {entry["name"]: entry for entry in benchmarks if not entry["path"]}
    merged = [(entry, ours[name]) for name, entry in live.items() if name in ours]
    benchmarks[:] = [entry | own["stats"] | {"group": own["group"]} for entry, own in merged]
    benchmarks += [
        entry | {"group": ours[name]["group"]} for (_, name), entry in stored.items() if name in ours
    ]


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    if bench := config.stash[RUN].bench:
        output_json.update(export.facts(bench.record))


def _refuse_unsound(config: pytest.Config) -> None:
    if (
        getattr(config.option, "numprocesses", None)
        or "PYTEST_XDIST_WORKER" in os.environ
        or config.option.benchmark_disable
    ):
        raise UsageError(
            "timing needs the machine to itself and the clock on: drop -n and --benchmark-disable"
        )
    if config.option.benchmark_compare_fail:
        raise UsageError("--benchmark-compare-fail gates on absolute times: use `linearbench compare`")
