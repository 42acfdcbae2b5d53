"""Score `linearbench check` and the usual fixed tolerances on the zoo of wrong and honest layers.

The fixed rules see what a careful test would show them: output and gradients against nn.Linear, at
three shapes and two scales, in float32 and float64, with a weight update between two calls.
"""

import argparse
import itertools
import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from linearbench.agreement.check import Check
from linearbench.report.text import plain_table


def passes_assert_close(actual: Tensor, expected: Tensor) -> bool:
    try:
        torch.testing.assert_close(actual, expected)
    except AssertionError:
        return False
    return True


RULES: dict[str, Callable[[Tensor, Tensor], bool]] = {
    "assert_close": passes_assert_close,
    "allclose at 1e-2": partial(torch.allclose, rtol=1e-2, atol=1e-2),
    "allclose at 1e-4": partial(torch.allclose, rtol=1e-4, atol=1e-4),
}


def result_pairs(cls: type[nn.Linear]) -> Iterator[tuple[Tensor | None, Tensor]]:
    shapes = (3, 5, 4), (32, 576, 1024), (17, 4099, 33)
    for (batch, *sizes), dtype in itertools.product(shapes, (torch.float32, torch.float64)):
        layer = cls(*sizes, dtype=dtype)
        for scale in (1, 100):
            reference = nn.Linear(*sizes, dtype=dtype)
            layer.load_state_dict(reference.state_dict())
            x, grad = (
                scale * torch.randn(batch, sizes[0], dtype=dtype),
                torch.randn(batch, sizes[1], dtype=dtype),
            )
            results = []
            for module in (layer, reference):
                y = module(own := x.clone().requires_grad_())
                wanted = own, *module.parameters()
                results.append([own, y, *torch.autograd.grad(y, wanted, grad.to(y), allow_unused=True)])
            yield from zip(*results, strict=True)


def accepted(cls: type[nn.Linear], seed: int) -> list[bool]:
    torch.manual_seed(seed)
    pairs = list(result_pairs(cls))
    alike = all(a is not None and (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
    ours = all(verdict.passes(strict=False) for verdict in Check.of(cls, seed=seed).verdicts(["cpu"]))
    return [ours, *(alike and all(itertools.starmap(rule, pairs)) for rule in RULES.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="for each honest layer")
    parser.add_argument("--wrong-seeds", type=int, default=3, help="for each wrong layer")
    options = parser.parse_args()
    zoo = runpy.run_path(str(Path(__file__).parents[1] / "tests/zoo.py"))
    columns = []
    for group, seeds, right in (("WRONG", options.wrong_seeds, False), ("HONEST", options.seeds, True)):
        runs = {
            (name, seed): accepted(cls, seed) for name, cls in zoo[group].items() for seed in range(seeds)
        }
        for (name, seed), (ours, *_) in runs.items():
            if ours != right:
                print(f"linearbench misjudges {name} with seed {seed}")
        columns.append(
            [f"{sum(v != right for v in rule)} of {len(runs)}" for rule in zip(*runs.values(), strict=True)]
        )
    print(f"{len(zoo['WRONG'])} wrong layers and {len(zoo['HONEST'])} honest ones")
    print(
        plain_table(
            ("rule", "misses", "false alarms"),
            list(zip(["linearbench check", *RULES], *columns, strict=True)),
        )
    )


if __name__ == "__main__":
    main()
