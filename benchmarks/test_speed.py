"""The time of each case beside its reference's. The schedule repeats a test until its ratio is settled."""

from pytest_benchmark.fixture import BenchmarkFixture

from linearbench.benchmarks.plugin import require_figures
from linearbench.results.case import Case
from linearbench.running.bench import Bench


def test_speed(benchmark: BenchmarkFixture, bench: Bench, case: Case) -> None:
    bench.visit(case, lambda one_round, rounds: benchmark.pedantic(one_round, rounds=rounds))
    require_figures(bench.row(case))
