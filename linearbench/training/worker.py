"""The half of `train` that runs the layers."""

from copy import deepcopy

import torch

from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.measure import machine
from linearbench.measure.environment import environment
from linearbench.results.curves import Curve
from linearbench.running.supervisor import Activity, Send
from linearbench.subjects.discovery import subject
from linearbench.subjects.specs import Spec
from linearbench.subjects.subject import Subject
from linearbench.training import data
from linearbench.training.job import Facts, Loss, TrainJob
from linearbench.training.loop import Recipe, train


def work(send: Send, job: TrainJob) -> None:
    machine.devices([job.device])
    if job.dtype == "float16":
        raise UsageError(
            "Adam's epsilon is zero in float16, so training gives NaN: use bfloat16, float32 or float64"
        )
    layers, seed = job.options.chosen(list(FORMULATIONS)), job.options.seed
    epochs, dtype = job.epochs or job.max_steps or 1, getattr(torch, job.dtype)
    recipe = Recipe(*data.load(job.data, job.dataset), epochs, job.max_steps, seed, job.device, dtype)
    subjects = [_load(send, name, spec) for name, spec in layers.items() if name not in job.curves]
    if not job.facts:
        order = list(dict.fromkeys([*FORMULATIONS, *layers]))
        send(Facts(data.identify(recipe.test), recipe.steps, job.dtype, job.device, order, environment(seed)))
    for position, own in enumerate(subjects, len(job.curves)):
        send(Activity(own.name, "training"))
        send(Curve(own.name))
        curve = Curve(own.name)
        try:
            for tested in train(own, recipe, curve):
                step, loss = len(curve.losses), curve.losses[-1]
                send(deepcopy(curve) if tested else Loss(own.name, loss))
                label = f"{own.name} step {step} of {recipe.steps}, loss {loss:.3f}"
                send(Activity(own.name, "training", label, (position + step / recipe.steps) / len(layers)))
        except Exception as error:
            curve.status = one_line(error)
        send(curve)


def _load(send: Send, name: str, spec: Spec) -> Subject:
    send(Activity(name))
    if not (own := subject(spec, name)).has_bias:
        lack = "no bias" if own.has_one_weight else "other parameters than a weight and a bias"
        raise UsageError(f"{name} has {lack}, so it cannot start from the same weights as the others")
    return own
