"""`linearbench run` and `pytest benchmarks`, for real, on tiny cases."""

import csv
import json
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from linearbench.errors import UsageError
from linearbench.measure.options import Options
from linearbench.results import record as records
from linearbench.results.folder import claimed
from linearbench.running.run_job import RunJob

ROOT = Path(__file__).parents[1]
TINY = ["--shape", "12x6", "--device", "cpu", "--budget", "0.01"]
LAYERS = """
    import ctypes, os, signal, time
    import numpy, torch

    class Keeps(torch.nn.Linear):
        def forward(self, x):
            print("a stray print")
            numpy.ones(1 << 20, "uint8")
            return torch.nn.functional.linear(x.clone(), self.weight, self.bias)

    class Wrong(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + (len(x) == 8)

    def failing(action, batch=8):
        class Layer(torch.nn.Linear):
            def forward(self, x):
                if len(x) == batch:
                    action()
                return super().forward(x)
        return Layer

    Greedy = failing(lambda: torch.empty(1 << 60, dtype=torch.uint8))
    Picky = failing(lambda: torch.empty(1 << 60, dtype=torch.uint8), batch=5)
    Raises = failing(lambda: open(os.path.abspath("missing.txt")))
    Segfaults = failing(lambda: ctypes.string_at(0))
    Killed = failing(lambda: os.kill(os.getpid(), signal.SIGKILL))
    Hangs = failing(lambda: time.sleep(1000))
"""
posix = pytest.mark.skipif(os.name != "posix", reason="uses signals")


def rows(folder):
    with (Path(folder) / "results.csv").open() as file:
        return {(row["layer"], int(row["batch"]), row["mode"]): row for row in csv.DictReader(file)}


def layers(*names):
    return [word for name in names for word in ("--layer", f"layers.py:{name}")]


def test_a_run_in_a_folder_with_its_own_pytest_files(supervised_cli, write, here, python):
    write("layers.py", LAYERS)
    write("conftest.py", "raise SystemExit('the conftest.py of the user was loaded')")
    write("pytest.ini", "[pytest]\naddopts = --no-such-option")
    write("results/latest/earlier.txt", "an earlier run")
    result = supervised_cli(
        "run", "--pytest", *TINY, "--batch-sizes", "2,8,1e9", *layers("Keeps", "Wrong", "Greedy", "Raises")
    )
    assert result.returncode == 1 and "stray" not in result.stdout, result.stderr
    assert [path.read_text() for path in here.glob("results/latest-*/*")] == ["an earlier run"]

    found = rows("results/latest")
    statuses = {key[0]: row["status"] for key, row in found.items() if key[1:] == (8, "backward")}
    assert statuses == {
        "linear": "ok",
        "Keeps": "ok",
        "Wrong": "wrong",
        "Greedy": "out_of_memory",
        "Raises": "error",
    }
    assert {row["status"] for key, row in found.items() if key[1] == 2} == {"ok"}
    assert {row["status"] for key, row in found.items() if key[1] == 10**9} == {"skipped_memory"}
    assert all(
        bool(row["time_s"]) == bool(row["peak_bytes"]) == (row["status"] == "ok") for row in found.values()
    )
    keeps, linear = found["Keeps", 8, "backward"], found["linear", 8, "backward"]
    assert float(keeps["ratio_low"]) <= float(keeps["ratio"]) <= float(keeps["ratio_high"])
    assert (keeps["saved_bytes"], linear["saved_bytes"]) == (str(8 * 12 * 4), "0")
    assert int(found["Keeps", 8, "forward"]["outside_bytes"]) >= 1 << 20

    for name in "time", "speed", "memory":
        assert {path.suffix for path in here.glob(f"results/latest/plots/{name}_*")} == {".png", ".svg"}
    for name in "record.jsonl", "benchmark.json", "results.csv", "report.md":
        text = (here / "results/latest" / name).read_text()
        assert (
            here.parent.name not in text and "my project" not in text and f'"{platform.node()}"' not in text
        )
    (here / "conftest.py").unlink()  # pytest-benchmark's own command would load it
    table = python("-m", "pytest_benchmark", "compare", "results/latest/benchmark.json")
    assert "test_speed[Keeps-cpu-float32" in table.stdout, table.stderr


@posix
def test_a_crash_a_kill_or_a_hang_costs_only_its_own_cases(supervised_cli, write):
    write("layers.py", LAYERS)
    chosen = *layers("Segfaults", "Killed", "Hangs"), "--layer", "conv_1x1"
    result = supervised_cli(
        "run", *TINY, "--batch-sizes", "2,8", "--modes", "forward", *chosen, "--timeout", "8", "--out", "a"
    )
    assert result.returncode == 1, result.stderr
    lost = {key[:2]: row["status"] for key, row in rows("a").items() if row["status"] != "ok"}
    assert lost == {("Segfaults", 8): "crashed", ("Killed", 8): "killed", ("Hangs", 8): "timeout"}
    assert len(json.loads(Path("a/benchmark.json").read_text())["benchmarks"]) == 7


@posix
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL", "full disk"])
def test_an_interrupted_run_opens_and_resumes(cli, here, how):
    import resource

    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's `&` leaves it ignored
        if how == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    arguments = ["run", "--shape", "12x6", "--device", "cpu", "--layer", "conv_1x1", "--budget", "0.04"]
    dtypes = "float32,float64,bfloat16" if how == "full disk" else "float32"  # enough to fill the disk
    arguments += ["--modes", "forward", "--dtype", dtypes, "--out", "a"]
    with subprocess.Popen(
        [sys.executable, "-m", "linearbench", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=prepare,
    ) as process:
        path = here / "a/record.jsonl"
        while process.poll() is None and not (path.exists() and b'"status"' in path.read_bytes()):
            time.sleep(0.01)
        if how != "full disk":
            (os.killpg if how == "SIGINT" else os.kill)(process.pid, getattr(signal, how))
        errors = process.communicate(timeout=120)[1]
    assert (
        process.returncode == {"SIGINT": 130, "SIGKILL": -9, "full disk": 2}[how]
        and "Traceback" not in errors
    )

    before = records.load("a")
    assert before.pending and any(row.visits for row in before.rows)
    if how == "SIGKILL":
        refused = cli(*arguments, "--seed", "1", "--resume")
        assert refused.returncode == 2 and "seed was 0, is 1" in refused.stderr
    assert cli("run", "--out", "a", "--resume").returncode == 0
    for old, new in zip(before.rows, records.load("a").rows, strict=True):
        assert new.status == "ok" and new.visits[: len(old.visits)] == old.visits


def test_resuming_refuses_another_environment(here):
    def open_record(environment, resume=False):
        RunJob(Options(), here, resume).open_record(print, [], {}, environment)

    open_record({"torch": "2.9"})
    with pytest.raises(UsageError, match=r"torch was 2\.9, is 2\.10"):
        open_record({"torch": "2.10"}, resume=True)
    with pytest.raises(UsageError, match="already holds"):
        open_record({})


def test_a_reference_that_does_not_fit_leaves_the_layer_its_time(cli, write):
    write("layers.py", LAYERS)
    options = (
        "--layer",
        "linear",
        "--reference",
        "layers.py:Picky",
        "--batch-sizes",
        "5",
        "--modes",
        "forward",
    )
    assert cli("run", *TINY, *options, "--out", "a").returncode == 0
    reference, layer = rows("a").values()
    assert (reference["status"], layer["status"], layer["ratio"]) == ("out_of_memory", "ok", "") and layer[
        "time_s"
    ]


def test_two_runs_cannot_share_a_folder(python, here):
    with claimed(here / "a"):
        result = python("-m", "linearbench", "run", "--out", "a")
    assert result.returncode == 2 and "another run is writing" in result.stderr


def test_an_absent_device_moves_nothing_aside(cli, write):
    earlier = write("results/latest/record.jsonl", "earlier")
    result = cli("run", "--device", "cuda:99")
    assert result.returncode == 2 and "cuda:99 is not available" in result.stderr and earlier.exists()


def test_plain_pytest_with_a_selection(python, device, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    options = "--shape", "12x6", "--budget", "0.01", "--device", device, "--benchmark-json", "own.json"
    result = python("-m", "pytest", ROOT / "benchmarks", *options, "-k", "conv_full and b32 and not backward")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [(*key, row["status"]) for key, row in rows("results/latest").items()] == [
        ("conv_full", 32, "forward", "ok")
    ]
    (entry,) = json.loads(Path("own.json").read_text())["benchmarks"]
    assert entry["stats"]["median"] == pytest.approx(records.load("results/latest").rows[0].time_s, rel=1e-3)


def test_layers_with_any_state_are_timed_and_nothing_is_advised_in_their_place(cli, write, here):
    write("kinds.py", (ROOT / "tests/kinds.py").read_text())
    write("bugs.py", (ROOT / "tests/bugs.py").read_text())
    chosen = "kinds.py:MergedLoRA(r=2),kinds.py:MergedLoRA(r=3),kinds.py:DynamicInt8,kinds.py:Cosine"
    chosen += ",kinds.py:Normalised,bugs.py:DetachedNorm"
    assert cli("run", *TINY, "--batch-sizes", "1,4", "--layer", chosen, "--out", "a").returncode == 1
    found = rows("a")
    assert {
        key[0]: (found[key[0], 4, "forward"]["status"], row["status"])
        for key, row in found.items()
        if key[1:] == (4, "backward")
    } == {
        "linear": ("ok", "ok"),
        "MergedLoRA(r=2)": ("ok", "ok"),
        "MergedLoRA(r=3)": ("ok", "ok"),
        "DynamicInt8": ("ok", "no_backward"),
        "Cosine": ("wrong", "wrong"),
        "Normalised": ("ok", "ok"),
        "DetachedNorm": ("ok", "wrong"),
    }
    assert found["Normalised", 1, "backward"]["status"] == "no_backward"
    lora = found["MergedLoRA(r=2)", 4, "forward"]
    assert lora["ratio"] and (lora["checked_against"], lora["gflops"]) == ("self", "")
    assert int(lora["peak_bytes"]) == 4 * 6 * 4  # merged, so in eval
    assert "--reference self" in found["Cosine", 4, "forward"]["detail"]
    report = (here / "a/report.md").read_text()
    assert "| use |" not in report and "compute something else" in report


def test_built_layers_are_timed_on_their_input(cli, here):
    chosen = "torch.nn:Conv2d(3, 5, 1),torch.nn:Conv2d(3, 5, 3, padding=1),torch.nn:Conv2d(3, 5, 3)"
    options = "--input-shape", "2,3,9,9", "--batch-sizes", "1,2", "--modes", "backward", "--budget", "0.01"
    assert cli("run", "--layer", chosen, *options, "--device", "cpu", "--out", "a").returncode == 0
    columns = "status", "reference", "checked_against", "input_shape", "in_features", "out_features"
    assert {key[0]: tuple(map(row.get, columns)) for key, row in rows("a").items() if key[1] == 2} == {
        name: ("ok", reference, against, "2x3x9x9", "3", "5")
        for name, reference, against in [
            ("linear", "linear", "linear"),
            ("Conv2d(3, 5, 1)", "linear", "linear"),
            ("Conv2d(3, 5, 3, padding=1)", "linear", "self"),
            ("Conv2d(3, 5, 3)", "Conv2d(3, 5, 3)", "self"),
        ]
    }
    assert cli("compare", "a", "a").returncode == 0
