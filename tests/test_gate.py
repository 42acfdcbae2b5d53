"""`compare OLD_SPEC NEW_SPEC`. Its rates of false and missed regressions are for `scripts/gate_study.py`."""

import os
import random

import kinds
import pytest
import torch

import linearbench
from linearbench.results import turns
from linearbench.results.case import Case
from linearbench.results.comparison import between_versions
from linearbench.results.record import Record, Row

ONE_CASE = (
    "--shape",
    "12x6",
    "--batch-sizes",
    "2",
    "--modes",
    "forward",
    "--device",
    "cpu",
    "--budget",
    "0.01",
)
CASES = {"shapes": (12, 6), "batch_sizes": 2, "modes": "forward", "device": "cpu", "budget": 0.01}
LAYER = """
    import torch
    class L(torch.nn.Linear):
        def forward(self, x):
            from helpers import finish
            return finish(super().forward(x))
"""


def write_versions(write, old, new):
    for folder, finish in ("old", old), ("new", new):
        write(f"{folder}/my.py", LAYER)
        write(f"{folder}/helpers.py", f"import ctypes, torch\nfinish = lambda y: {finish}")
    return "old/my.py:L", "new/my.py:L"


def test_a_change_in_a_neighbour_is_a_regression_and_nothing_is_written(cli, write, here):
    versions = write_versions(write, "y", "y + 0 * torch.zeros(10**4).sum()")
    result = cli("compare", *versions, *ONE_CASE)
    assert result.returncode == 1 and "more memory" in result.stdout and "Old: old/my.py:L" in result.stdout
    assert {path.name for path in here.iterdir()} == {"old", "new"}


@pytest.mark.skipif(os.name != "posix", reason="uses signals")
def test_an_old_version_that_crashes_does_not_fail_its_cure(supervised_cli, write):
    result = supervised_cli("compare", *write_versions(write, "ctypes.string_at(0)", "y"), *ONE_CASE)
    assert result.returncode == 0 and "SIGSEGV" in result.stdout and "1 new" in result.stdout, result.stderr


def test_a_fault_outside_the_timed_cases_fails_the_new_version(write):
    found = linearbench.compare(*write_versions(write, "y", "y + (y.dim() == 3)"), **CASES, threshold="500%")
    assert not (found.passed or found.regressions) and "fails its check" in found._repr_html_()


def test_a_layer_with_no_reference_is_held_to_its_old_version():
    class Changed(kinds.RBF):
        def forward(self, x):
            return 2 * super().forward(x)

    found = linearbench.compare(kinds.RBF, Changed, **CASES, threshold="500%")
    assert not found.passed and "new disagrees with old" in str(found) and "--reference self" in str(found)


def test_two_definitions_of_one_custom_operator_are_refused(write):
    for folder in "old", "new":
        write(
            f"{folder}/my.py",
            """
            import torch
            from torch.nn import Linear as L
            @torch.library.custom_op("gate_test::op", mutates_args=())
            def op(x: torch.Tensor) -> torch.Tensor: return x.clone()
            """,
        )
    with pytest.raises(ValueError, match="gate_test::op"):
        linearbench.compare("old/my.py:L", "new/my.py:L", **CASES)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("a", "fused"), "two layers or two stored runs"),
        (("a", "a", "--batch-sizes", "1"), "--batch-sizes is for two layers"),
        (("fused", "fuzed"), "unknown layer"),
        (("no.py:L", "fused"), "there is no file"),
        (("nowhere", "a"), "holds no run"),
    ],
)
def test_bad_calls_get_one_line(cli, stored, arguments, cause):
    stored("a", {("fused", 1): 1})
    result = cli("compare", *arguments)
    assert result.returncode == 2 and cause in result.stderr and result.stderr.count("\n") == 1


def simulated(slowdown, stalled, seed, new_only=0.0):
    """The verdict on 100 µs calls with 5% of noise, a share of which wait 8 ms for a core."""
    draw, visits = random.Random(seed), []
    handover_s = 0.008 if stalled > 0.5 else 1e-5

    def block(seconds, share):
        return 0.008 if draw.random() < share else seconds * draw.lognormvariate(0, 0.05)

    while not visits or not turns.is_decided(visits, handover_s, 0.02 * len(visits), 0.4, 0.1):
        new = [block(1e-4 * (1 + slowdown), stalled + new_only) for _ in range(10)]
        visits.append((new, [block(1e-4, stalled) for _ in range(10)]))
    return verdict(visits, handover_s)


def verdict(visits, handover_s):
    old, new = (Case(name, "old", "cpu", "float32", 2, 8, 4, 1, "forward") for name in ("old", "new"))
    rows = [Row(old, "ok"), Row(new, "ok", handover_s=handover_s, visits=visits)]
    return between_versions(Record(None, "", "", {}, {}, [], rows), 0.1)[0].speed


@pytest.mark.parametrize("stalled", [0, 0.6])
def test_stalls_neither_hide_a_slowdown_nor_make_one_up(stalled):
    assert {simulated(0, stalled, seed) for seed in range(30)} == {"same"}
    assert {simulated(0.15, stalled, seed) for seed in range(10)} == {"slower"}
    assert {simulated(0.05, stalled, seed) for seed in range(10)} == {"same"}


def test_stalls_of_the_new_version_alone_count_and_equal_waits_prove_nothing():
    assert simulated(0, 0, 0, new_only=0.8) == "slower" and simulated(0.15, 1, 0) == "inconclusive"


def test_an_estimate_from_few_visits_needs_its_whole_interval_past_the_threshold():
    visits = [([1e-4 * ratio], [1e-4]) for ratio in (1.11, 1.12, 1.13, 1.14)]
    assert verdict(visits, 1e-5) == "inconclusive"
    assert verdict([*visits, ([1.09e-4], [1e-4])] * 2, 1e-5) == "slower"


def test_built_modules_need_no_example_if_they_take_rows():
    found = linearbench.compare(*[torch.nn.Linear(12, 6)] * 2, **CASES, threshold=0.99)
    assert [(row["in_features"], row["out_features"], row["memory"]) for row in found.rows] == [
        (12, 6, "same")
    ]
