"""The halves of `check` and `train` that run users' code, in a child process."""

from argparse import Namespace
from collections.abc import Callable, Collection
from typing import Any

import torch

from linearbench.agreement import notebook
from linearbench.agreement.check import Check
from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.measure import machine
from linearbench.measure.environment import environment
from linearbench.measure.options import Options, given
from linearbench.results.curves import Curve
from linearbench.results.verdicts import Verdict
from linearbench.subjects import specs
from linearbench.subjects.subject import subject
from linearbench.training import data
from linearbench.training.loop import Recipe
from linearbench.training.loop import train as train_one

Send = Callable[[tuple[str, Any]], None]


def check(send: Send, options: Options, widths: bool, done: Collection[str]) -> None:
    machine.devices(options.devices)
    names, order = _names(options)
    reference = options.reference or "linear"
    published = (notebook.OUTPUT, notebook.FIRST_WEIGHT_ROW)
    figures = {key: notebook.reproduce(key) for key in names if key in FORMULATIONS}
    rows = [(key, *found, "yes" if found == published else "NO") for key, found in figures.items()]
    send(("facts", {"notebook": rows, "layers": order, "environment": environment(options.seed)}))
    checks = []
    for spec, name in names.items():
        if name not in done:
            send(
                (
                    "trial",
                    (Verdict(name, specs.split(reference)[1], "", ""), "loading", len(done) / len(names)),
                )
            )
            checks.append(Check.of(spec, reference, options.seed, name))
    for position, one in enumerate(checks, len(done)):

        def announce(share: float, verdict: Verdict, trial: str, position: int = position) -> None:
            send(("trial", (verdict, trial, (position + share) / len(names))))

        for verdict in one.verdicts(options.devices, options.dtypes, announce=announce):
            if widths:
                one.add_error_by_width(verdict)
            send(("verdict", verdict))


def train(send: Send, arguments: Namespace, done: Collection[str]) -> None:
    options = Options(**given(arguments))
    machine.devices([arguments.device])
    if arguments.dtype == "float16":
        raise UsageError(
            "Adam's epsilon is zero in float16, so training gives NaN: use bfloat16, float32 or float64"
        )
    names, order = _names(options)
    epochs = arguments.epochs or arguments.max_steps or 1
    splits = data.load(arguments.data, arguments.dataset)
    recipe = Recipe(
        *splits, epochs, arguments.max_steps, options.seed, arguments.device, getattr(torch, arguments.dtype)
    )
    subjects = {name: subject(spec, name) for spec, name in names.items() if name not in done}
    if unbiased := [name for name, own in subjects.items() if not own.bias_name]:
        raise UsageError(f"{unbiased[0]} has no bias, so it cannot start from the same weights as the others")
    facts = {
        "data": data.identify(recipe.test),
        "steps": recipe.steps,
        "dtype": arguments.dtype,
        "device": arguments.device,
    }
    send(("facts", facts | {"layers": order, "environment": environment(options.seed)}))
    for position, (name, own) in enumerate(subjects.items(), len(done)):
        send(("curve", curve := Curve(name)))
        try:
            for tested in train_one(own, recipe, curve):
                share = (position + len(curve.losses) / recipe.steps) / len(names)
                send(("curve", curve) if tested else ("step", (curve.losses[-1], share)))
        except Exception as error:
            curve.status = one_line(error)
        send(("curve", curve))


def _names(options: Options) -> tuple[dict[str, str], list[str]]:
    """The name of each chosen SPEC, and the order that gives each name its colour."""
    names = specs.names([*FORMULATIONS, *options.layers])
    return {spec: names[spec] for spec in options.layers or FORMULATIONS}, list(dict.fromkeys(names.values()))
