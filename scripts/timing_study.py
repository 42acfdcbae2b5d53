"""How far from 1.0 do three timing methods put the ratio of two identical layers?

Each peer gets the wall time that linearbench took in the same trial, split between the two layers.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import quantiles

import pytest
import torch
from torch.utils.benchmark import Timer

from linearbench.measure import allocator, machine
from linearbench.measure.presets import PRESETS
from linearbench.measure.steps import Step, layer_step, share_weights
from linearbench.report.text import plain_table
from linearbench.results import statistics
from linearbench.running.schedule import paired_visits
from linearbench.subjects.discovery import subject
from linearbench.subjects.layer import Layer

Call = Callable[[], object]


def ours(layers: list[Layer], x: torch.Tensor, budget: float) -> statistics.Ratio:
    state = layers[0].snapshot(layers[0].tensors)

    def steps() -> tuple[Step, Step]:
        share_weights(state, *layers)
        rows = x.clone()
        first, second = (layer_step(layer, rows, rows, "forward") for layer in layers)
        return first, second

    return statistics.ratio(paired_visits(steps, budget))


def plain_pytest_benchmark(calls: list[Call], seconds: float) -> float:
    class Calls:
        def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
            metafunc.parametrize("call", calls, ids=["first", "second"])

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (test := Path(folder, "test_pair.py")).write_text("def test(benchmark, call): benchmark(call)")
        options = [
            f"--benchmark-max-time={seconds}",
            f"--benchmark-json={folder}/out.json",
            "--benchmark-quiet",
        ]
        pytest.main([str(test), "--import-mode=importlib", "-pno:cacheprovider", *options], [Calls()])
        sys.modules.pop("test_pair", None)
        first, second = json.loads(Path(folder, "out.json").read_text())["benchmarks"]
    return first["stats"]["median"] / second["stats"]["median"]


def torch_benchmark(calls: list[Call], seconds: float) -> float:
    timers = [Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads()) for call in calls]
    first, second = (timer.blocked_autorange(min_run_time=seconds).median for timer in timers)
    return first / second


def study(setting: str, options: argparse.Namespace) -> list[str]:
    ratios, covered, spent = [], 0, 0.0
    for _ in range(options.trials):
        x = torch.randn(options.batch, 576)
        layers, others = (
            [subject("linear").build(576, 1024, True, "cpu", x.dtype) for _ in "ab"] for _ in "ab"
        )
        start = time.perf_counter()
        ratio = ours(layers, x, options.budget)
        seconds = time.perf_counter() - start
        calls: list[Call] = [lambda layer=layer, x=x: layer.module(x) for layer in others]
        with torch.no_grad():
            ratios.append(
                [ratio.value, *(f(calls, seconds / 2) for f in (plain_pytest_benchmark, torch_benchmark))]
            )
        covered, spent = covered + (ratio.low <= 1 <= ratio.high), spent + seconds
    errors = [
        quantiles([abs(value - 1) for value in column], n=10)[-1] for column in zip(*ratios, strict=True)
    ]
    return [
        setting,
        f"{spent / options.trials:.2f} s",
        *(f"{e:.1%}" for e in errors),
        f"{covered} of {options.trials}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--budget", type=float, default=PRESETS["default"].budget)
    options = parser.parse_args()
    allocator.settle()
    with machine.steady_state():
        rows = [study("quiet", options)]
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                rows.append(study("one busy process", options))
            finally:
                busy.kill()
    print("90th-percentile error of the ratio")
    print(
        plain_table(
            ("machine", "a trial", "linearbench", "pytest-benchmark", "torch.utils.benchmark", "covered"),
            rows,
        )
    )


if __name__ == "__main__":
    main()
