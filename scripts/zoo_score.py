"""Score `linearbench check` on the zoo of wrong and honest layers, beside the usual fixed tolerances.

The fixed rules can only be put to linear layers. They see what a careful test would show them: output and
gradients against nn.Linear, at three shapes and two scales, in float32 and float64, with a weight update
between two calls.
"""

import argparse
import importlib
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from linearbench.agreement.check import Check
from linearbench.report.text import plain_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
zoo, bugs, kinds = map(importlib.import_module, ("zoo", "bugs", "kinds"))
GROUPS = {
    "wrong": ("wrong, linear", zoo.WRONG),
    "honest": ("honest, linear", zoo.HONEST),
    "bugs": ("wrong or limited, of any kind", bugs.BUGS),
    "kinds": ("honest, of any kind", kinds.KINDS),
    "rewritten": ("honest, against another form", zoo.REWRITTEN),
}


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


def judged(group: str, name: Any, seed: int) -> list[bool]:
    """Whether the check is right about one layer and, for a linear one, whether each fixed rule is."""
    torch.set_num_threads(1)
    if group == "bugs":
        bug = bugs.BUGS[name]
        verdict = next(
            Check.of(bug.layer, seed=seed, **bug.options).verdicts(["cpu"], ["float32"], bug.property)
        )
        return [verdict.findings[0].outcome == bug.outcome]
    if group == "kinds":
        return [passes(Check.of(name, seed=seed, **kinds.KINDS[name]))]
    if group == "rewritten":
        return [passes(Check.of(*zoo.REWRITTEN[name], seed))]
    cls, is_honest = (zoo.HONEST | zoo.WRONG)[name], group == "honest"
    torch.manual_seed(seed)
    pairs = list(result_pairs(cls))
    alike = all(a is not None and (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
    fixed = (alike and all(itertools.starmap(rule, pairs)) for rule in RULES.values())
    return [answer == is_honest for answer in (passes(Check.of(cls, seed=seed)), *fixed)]


def passes(check: Check) -> bool:
    return all(verdict.passes(strict=False) for verdict in check.verdicts(["cpu"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="for each honest layer")
    parser.add_argument("--wrong-seeds", type=int, default=3, help="for each wrong layer")
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    options, rows = parser.parse_args(), []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for group in options.groups:
            title, layers = GROUPS[group]
            seeds = range(options.wrong_seeds if group in ("wrong", "bugs") else options.seeds)
            runs = [(group, name, seed) for seed in seeds for name in layers]
            answers = []
            for run, answer in zip(runs, pool.map(judged, *zip(*runs, strict=True)), strict=True):
                answers.append(answer)
                if not answer[0]:
                    print(f"linearbench misjudges {run[1]} with seed {run[2]}", flush=True)
            errors = [str(rule.count(False)) for rule in zip(*answers, strict=True)]
            rows.append([title, str(len(layers)), str(len(runs)), *errors, *[""] * (4 - len(errors))])
    print("Wrong verdicts")
    print(plain_table(("layers", "count", "runs", "linearbench check", *RULES), rows))


if __name__ == "__main__":
    main()
