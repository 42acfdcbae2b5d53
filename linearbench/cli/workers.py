"""The halves of `check` and `train` that run users' code, in a child process."""

from argparse import Namespace
from collections.abc import Callable, Collection
from typing import Any

import torch

from linearbench.agreement import notebook
from linearbench.agreement.check import Check
from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.measure import allocator, machine
from linearbench.measure.environment import environment
from linearbench.measure.options import Options, given
from linearbench.results.curves import Curve
from linearbench.results.verdicts import Verdict
from linearbench.subjects.discovery import subject
from linearbench.training import data
from linearbench.training.loop import Recipe
from linearbench.training.loop import train as train_one

Send = Callable[[tuple[str, Any]], None]


def check(send: Send, options: Options, widths: bool, done: Collection[str]) -> None:
    machine.devices(options.devices)
    allocator.settle()  # or the float64 copies spend most of their time on page faults
    names, order = _names(options)
    reference = options.reference or None
    reference_name = options.names(list(FORMULATIONS))[reference or "linear"]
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
                    (Verdict(name, reference_name, "", ""), "loading", len(done) / len(names)),
                )
            )
            shape = options.input_shape or None
            checks.append(
                Check.of(
                    spec, reference, options.seed, (name, reference_name), shape, options.surrogate_gradients
                )
            )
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
    if unlike := [name for name, own in subjects.items() if not own.has_bias]:
        lack = (
            "no bias" if subjects[unlike[0]].has_one_weight else "other parameters than a weight and a bias"
        )
        raise UsageError(f"{unlike[0]} has {lack}, so it cannot start from the same weights as the others")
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
    names = options.names(list(FORMULATIONS))
    chosen = {names[spec]: spec for spec in options.layers or FORMULATIONS}  # two spellings are one layer
    return {spec: name for name, spec in chosen.items()}, list(dict.fromkeys([*FORMULATIONS, *chosen]))
