"""Does `linearbench compare` pass unchanged code, and catch a layer made 25% slower?

Each rerun is a fresh `linearbench run`, and is compared with the one before it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from linearbench.results.comparison import compare
from linearbench.results.record import Record, load

LAYER = """
import os, time, torch

EXTRA = float(os.environ["SLOWDOWN"])

class Layer(torch.nn.Linear):
    def forward(self, x):
        start = time.perf_counter()
        y = x @ self.weight.T + self.bias
        end = time.perf_counter()
        while time.perf_counter() < end + EXTRA * (end - start):
            pass
        return y
"""


def run(folder: Path, name: str, slowdown: float) -> Record:
    command = [sys.executable, "-m", "linearbench", "run", "--layer", "layer.py:Layer", "--device", "cpu"]
    # The slowdown is planted in the forward pass, so only unchanged runs need the other modes.
    command += ["--batch-sizes", "1,16,128", "--out", name, *(["--modes", "forward"] if slowdown else [])]
    subprocess.run(
        command, cwd=folder, env=os.environ | {"SLOWDOWN": str(slowdown)}, check=True, capture_output=True
    )
    return load(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reruns", type=int, default=20)
    reruns = parser.parse_args().reruns
    false_alarms = caught = slower_cases = 0
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "layer.py").write_text(LAYER)
        old = run(Path(name), "first", 0)
        for rerun in range(reruns):
            same, slow = run(Path(name), f"same{rerun}", 0), run(Path(name), f"slow{rerun}", 0.25)
            false_alarms += any(change.regressed for change in compare(old, same, 0.1))
            found = sum(change.speed == "slower" for change in compare(old, slow, 0.1))
            caught, slower_cases, old = caught + bool(found), slower_cases + found, same
    print(f"false regressions: {false_alarms} of {reruns} reruns")
    print(f"25% slowdown caught: {caught} of {reruns} reruns, and in {slower_cases} of {3 * reruns} cases")


if __name__ == "__main__":
    main()
