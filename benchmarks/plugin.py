"""Makes the cases into tests, orders the passes, and keeps the record. Loaded by `pytest.ini` only."""

import itertools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

import pytest

from linearbench.errors import DiskError, UsageError
from linearbench.measure import machine, options, values
from linearbench.report.summary import summary
from linearbench.results import export, statistics, table
from linearbench.results.case import Case
from linearbench.results.folder import claimed
from linearbench.results.ownership import drafts
from linearbench.results.record import FAILED, SKIPPED, Row
from linearbench.running.bench import Bench
from linearbench.running.job import Activity, Job
from linearbench.running.roster import Roster


@dataclass(eq=False)  # pytest hashes its plugins
class Run:
    job: Job
    roster: Roster
    send: Callable[[Activity | str], None] | None = None  # to the supervisor, if there is one
    bench: Bench | None = None
    error: BaseException | None = None

    def announce(self, news: Activity | str) -> None:
        if self.send:
            self.send(news)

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
    try:
        _refuse_unsound(config)
        job = Job(options.Options(**options.given(config.option)), config.option.out)
        config.stash[RUN] = Run(job, Roster(job, lambda activity: None))
        if not config.option.collectonly:
            config.add_cleanup((stack := ExitStack()).close)
            stack.enter_context(claimed(job.folder))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from error


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize("case", metafunc.config.stash[RUN].roster.cases, ids=lambda case: case.name)


@pytest.fixture
def bench(pytestconfig: pytest.Config) -> Bench | None:
    return pytestconfig.stash[RUN].bench


def pytest_runtestloop(session: pytest.Session) -> bool | None:
    """Setting by setting: the memory pass, then sweeps of short visits until every case is settled."""
    if session.config.option.collectonly or session.testsfailed or not session.items:
        return None
    run = session.config.stash[RUN]
    tests: dict[str, dict[Case, pytest.Item]] = {"test_memory": {}, "test_speed": {}}
    for item in session.items:
        assert isinstance(item, pytest.Function)
        tests[item.originalname][cast(Case, item.callspec.params["case"])] = item
    cases = [case for case in run.roster.cases if any(case in items for items in tests.values())]
    try:
        run.bench = bench = Bench(run.job, run.roster, cases, run.announce)
        run.announce(bench.remark)
        with machine.steady_state():
            for _, group in itertools.groupby(filter(bench.is_open, cases), lambda case: case.setting):
                _run_setting(session, bench, list(group), tests)
                run.roster.release()
    except (UsageError, OSError) as error:
        run.error = error
        raise pytest.UsageError(str(error)) from error
    return True


def _run_setting(
    session: pytest.Session, bench: Bench, cases: list[Case], tests: dict[str, dict[Case, pytest.Item]]
) -> None:
    def run_tests(name: str, share: float) -> None:
        for case in filter(bench.is_open, cases):
            if item := tests[name].get(case):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                repeats = statistics.MOST_VISITS if name == "test_speed" and bench.is_slow(case) else 0
                while repeats and bench.is_open(case):
                    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                    repeats -= 1
                bench.progress += share / len(bench.record.rows)
            if error := session.config.stash[RUN].error:
                raise error
            if session.shouldfail or session.shouldstop:
                raise session.Interrupted(session.shouldfail or session.shouldstop)

    bench.progress = 1 - bench.record.pending / len(bench.record.rows)
    run_tests("test_memory", 0.35)
    for case in filter(bench.is_open, cases):
        if case not in tests["test_speed"] or session.config.option.benchmark_skip:
            bench.close(case)
    for sweep in range(statistics.MOST_VISITS):
        run_tests("test_speed", 0.16 * 0.75**sweep)
    if any(bench.row(case).time_s for case in cases):
        bench.measure_ceiling(cases[0])


def pytest_exception_interact(node: pytest.Item, call: pytest.CallInfo[Any]) -> None:
    """A layer's faults are rows in the record. Anything else is ours, or the disk's, and ends the run."""
    if call.excinfo and not call.excinfo.errisinstance(pytest.fail.Exception):
        node.config.stash[RUN].error = call.excinfo.value


def pytest_sessionfinish(session: pytest.Session) -> None:
    run = session.config.stash[RUN]
    if run.bench and not isinstance(run.error, DiskError):
        try:
            with drafts(run.job.folder) as draft:
                export.write_json(run.bench.record, draft)
                table.write_results(run.bench.record, draft)
        except (UsageError, OSError) as error:
            run.error = error
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if (bench := config.stash[RUN].bench) and not config.stash[RUN].send:
        folder = bench.record.folder
        ending = f"Results are in {folder}. For plots: linearbench report {folder}"
        terminalreporter.write_line("\n".join(filter(None, [summary(bench.record), bench.remark, ending])))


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
