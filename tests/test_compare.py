import pytest

import linearbench
from linearbench.results.comparison import of_runs

CASE = ("fused", 1)


@pytest.mark.parametrize(
    ("new", "speed", "memory", "code"),
    [
        (1.01, "same", "same", 0),
        (1.25, "slower", "same", 1),
        (0.8, "faster", "same", 0),
        ({"ratio": 1.25, "ratio_low": 0.9, "ratio_high": 1.7}, "inconclusive", "same", 0),
        ({"ratio": 1.0, "time_s": 5.0}, "same", "same", 0),
        ({"peak_bytes": 1_200_000}, "same", "more memory", 1),
        ({"saved_bytes": 50_000}, "same", "more memory", 1),
        ({"peak_bytes": 500_000}, "same", "less memory", 0),
        ({"status": "wrong"}, "failing", "", 1),
        ({"status": "out_of_memory"}, "failing", "", 1),
        ({"status": "skipped_time"}, "missing", "", 1),
        ({"status": "pending"}, "missing", "", 1),
    ],
)
def test_verdicts(cli, stored, new, speed, memory, code):
    (change,) = of_runs(stored("old", {CASE: 1.0}), stored("new", {CASE: new}), 0.1).changes
    result = cli("compare", "old", "new")
    assert (change.speed, change.memory, result.returncode) == (
        speed,
        memory,
        code,
    ) and speed in result.stdout


def test_threshold(cli, stored):
    stored("old", {CASE: 1.0}), stored("new", {CASE: 1.14}, torch="2.10.0")
    assert [cli("compare", "old", "new", "--threshold", t).returncode for t in ("2.5%", "10 %", "10")] == [
        1,
        0,
        0,
    ]
    assert "| torch | 2.9.0 | 2.10.0 |" in cli("compare", "old", "new").stdout


def test_a_renamed_layer_is_missing_and_unlike_runs_are_refused(cli, stored):
    stored("old", {("linear", 1): 1, CASE: 1}), stored("renamed", {("linear", 1): 1, ("Other", 1): 10})
    assert cli("compare", "old", "renamed").returncode == 1
    stored("unlike", {("fused", 2): 1})
    result = cli("compare", "old", "unlike")
    assert result.returncode == 2 and "share no case: they differ in batch" in result.stderr


def test_it_fits_a_pull_request_comment(cli, stored):
    name = "@everyone|<b>" * 30
    for folder, ratio in ("old", 1), ("new", 2):
        stored(folder, {(name, batch): ratio if batch % 2 else 1 for batch in range(1, 400)})
    text = cli("compare", "old", "new").stdout
    assert len(text) < 65_536 and "200 regressions" in text and "<b>" not in text and " @" not in text


def test_forward_in_eval_is_no_regression_of_a_run_that_timed_it_in_training(cli, stored):
    path = stored("old", {CASE: 1.0}).folder / "record.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"version":2', b'"version":1'))
    stored("new", {CASE: {"ratio": 3.0, "peak_bytes": 10**7}}), stored("wrong", {CASE: {"status": "wrong"}})
    result = cli("compare", "old", "new")
    assert result.returncode == 0 and "1 other mode" in result.stdout and "training mode" in result.stdout
    assert cli("compare", "old", "wrong").returncode == 1


def figures(time_us, reference_us, handover_us):
    ratio, times = (
        time_us / reference_us,
        dict.fromkeys(("time_s", "time_low_s", "time_high_s"), time_us / 1e6),
    )
    handover = {"handover_s": handover_us and handover_us / 1e6}
    return {CASE: {"ratio": ratio, "visit": ([time_us / 1e6], [reference_us / 1e6]), **times, **handover}}


@pytest.mark.parametrize(
    ("old", "new", "speed"),
    [
        ((101, 81, 9), (146, 84, 20), "inconclusive"),  # the cores have moved apart
        ((101, 81, None), (146, 84, None), "inconclusive"),  # they may have
        ((101, 81, 9), (202, 81, 9), "slower"),
        ((10_100, 8100, 9), (14_600, 8400, 20), "slower"),
        ((10_100, 8100, 9), (10_100, 6000, 9), "inconclusive"),  # only the reference has changed
    ],
)
def test_what_the_machine_may_have_done_is_inconclusive(cli, stored, old, new, speed):
    (change,) = of_runs(stored("old", figures(*old)), stored("new", figures(*new)), 0.1).changes
    result = cli("compare", "old", "new")
    assert change.speed == speed and ("may be the machine's" in result.stdout) == (speed == "inconclusive")


def test_the_cost_of_a_page_fault_may_differ_between_runs(stored):
    def speed(name, faults):
        times = (dict.fromkeys(("time_s", "time_low_s", "time_high_s"), ms / 1000) for ms in (50, 150))
        old, new = (
            stored(
                f"{name} {own['time_s']}",
                {CASE: {"ratio": 1000 * own["time_s"], "page_faults": faults, **own}},
            )
            for own in times
        )
        return of_runs(old, new, 0.1).changes[0].speed

    assert (speed("many", 18_000), speed("none", 0)) == ("inconclusive", "slower")


def test_a_threshold_from_python(stored):
    stored("old", {CASE: 1.0}), stored("new", {CASE: 1.5})
    assert [linearbench.compare("old", "new", threshold=t).passed for t in (0.1, "10%", 10, 0.7)] == [
        *[False] * 3,
        True,
    ]
    with pytest.raises(ValueError, match=r"1\.5% or 150%"):
        linearbench.compare("old", "new", threshold=1.5)
