"""How often does `linearbench compare` cry wolf, and how often does it miss a slowdown?

`versions` times two layers in turns. `runs` compares stored runs of the same code, each from a new process.
"""

import argparse
import itertools
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import linearbench
from linearbench.measure.options import Options
from linearbench.results import comparison, drift
from linearbench.results.comparison import Speed
from linearbench.results.record import Record, load
from linearbench.running.run_job import RunJob
from linearbench.running.supervisor import supervise

BATCHES, MODES = (1, 4, 64), ("forward", "backward")
LORA = f"{Path(__file__).parents[1]}/examples/lora.py:LoRA(rank=4)"
# The slowdown is a share of the product's usual time, so a stall on a busy machine does not enlarge it.
LAYER = """
import time, torch

class Layer(torch.nn.Linear):
    fastest = {{}}

    def forward(self, x):
        start = time.perf_counter()
        y = super().forward(x)
        seconds, key = time.perf_counter() - start, (x.shape, self.out_features)
        fastest = self.fastest[key] = min(seconds, self.fastest.get(key, 1))
        stop = {slowdown} * min(seconds, 1.5 * fastest) + time.perf_counter()
        while time.perf_counter() < stop:
            pass
        return y
"""


def versions(folder: Path, count: int) -> None:
    for name, slowdown in ("old", 0), ("same", 0), ("slow", 0.15):
        (folder / name).mkdir()
        (folder / name / "my.py").write_text(LAYER.format(slowdown=slowdown))
    old, same, slow = (f"{folder / name}/my.py:Layer" for name in ("old", "same", "slow"))
    cases = {"preset": "default", "batch_sizes": BATCHES, "device": "cpu", "progress": False}

    start = time.perf_counter()
    pairs = itertools.cycle([("fused", "fused"), (old, same), ("conv_1x1", "conv_1x1"), (LORA, LORA)])
    found = [linearbench.compare(*pair, modes=MODES, **cases) for pair in itertools.islice(pairs, count)]
    changes = [change for one in found for change in one.changes]
    unsure = sum(change.speed == Speed.INCONCLUSIVE for change in changes)
    print(f"identical code: {sum(not one.passed for one in found)} false regressions in {count} comparisons")
    print(
        f"  {unsure} of {len(changes)} cases inconclusive; {(time.perf_counter() - start) / count:.1f} s each"
    )

    found = [linearbench.compare(old, slow, modes=["forward"], **cases) for _ in range(count * 2 // 5)]
    print(f"15% slowdown: caught in {sum(not one.passed for one in found)} of {len(found)} comparisons")
    for batch in BATCHES:
        own = [change for one in found for change in one.changes if change.case.batch == batch]
        size = median(change.interval[1] for change in own if change.interval) - 1
        print(f"  at batch {batch}, where the call is {size:.1%} slower: {sum(c.regressed for c in own)}")


def runs(folder: Path, count: int) -> None:
    options = Options(
        layers=("fused", "conv_1x1", "conv_full"), batch_sizes=BATCHES, modes=MODES, devices=("cpu",)
    )
    records: list[Record] = []
    for number in range(count + 1):
        supervise(lambda news: None, RunJob(options, folder / str(number)), timeout=120)
        records.append(load(folder / str(number)))
    for name, pairs in (
        ("in a row", itertools.pairwise(records)),
        ("in all", itertools.permutations(records, 2)),
    ):
        found = [comparison.of_runs(*pair, 0.1).changes for pair in pairs]
        false = sum(any(change.regressed for change in changes) for changes in found)
        hidden = sum(any(c.hidden_by_drift and c.interval[1] > 1 for c in changes) for changes in found)
        print(f"{len(found)} pairs {name}: {false} false regressions, and {hidden} more without the widening")
    for batch in BATCHES:
        own = [c for changes in found for c in changes if c.case.batch == batch and c.interval]
        allowed = median(math.expm1(drift.allowance(c.old, c.new)) for c in own)
        largest = max(change.interval[1] for change in own) - 1
        print(
            f"  batch {batch}: ratios differed by up to {largest:.0%}; the median widening is {allowed:.0%}"
        )


@contextmanager
def busy(processes: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(processes):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("versions", "runs"))
    parser.add_argument("--count", type=int, default=50, help="comparisons of identical code")
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="keep this many cores busy")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, busy(arguments.busy):
        (versions if arguments.study == "versions" else runs)(Path(folder), arguments.count)


if __name__ == "__main__":
    main()
