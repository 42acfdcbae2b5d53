"""Peak and saved bytes for each case, in a pass of their own: the meter slows a call down."""

from linearbench.benchmarks.plugin import require_figures
from linearbench.results.case import Case
from linearbench.running.bench import Bench


def test_memory(bench: Bench, case: Case) -> None:
    bench.admit(case)
    require_figures(bench.row(case))
