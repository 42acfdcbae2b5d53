"""Peak and saved bytes for each case, in a pass of their own: the meter slows a call down."""

from linearbench.benchmarks.bench import Bench
from linearbench.benchmarks.plugin import require_figures
from linearbench.results.case import Case


def test_memory(bench: Bench, case: Case) -> None:
    bench.admit(case)
    require_figures(bench.row(case))
