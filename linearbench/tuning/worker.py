"""The half of the `tune` command that runs the model."""

import torch

from linearbench.errors import one_line
from linearbench.measure import machine
from linearbench.report.plan_text import speed_up
from linearbench.running.supervisor import Activity, Send
from linearbench.subjects import specs
from linearbench.tuning.confirmation import compiled_ratio
from linearbench.tuning.job import Compiled, Loaded, Planned, TuneJob
from linearbench.tuning.models import example_input, load_model
from linearbench.tuning.search import tune


def work(send: Send, job: TuneJob) -> None:
    if job.casualties:  # there is one model, so nothing is left to go on with
        return
    name, dtype = specs.shareable(job.model), getattr(torch, job.dtype)
    machine.devices([job.device])
    with machine.settings(job.device, machine.all_cores()):
        send(Activity(name))
        torch.manual_seed(0)
        model = load_model(job.model).to(job.device, dtype)
        x = example_input(model, job.input_shape, job.device, dtype, job.training)
        send(Loaded(f"{name} on {tuple(x.shape)}, {'training' if job.training else 'inference'}"))
        plan = tune(model, x, job.training, (), lambda what, share: send(Activity(name, what, what, share)))
        confirmation = plan.report.confirmation
        send(Planned(dict(plan), str(plan), not confirmation or confirmation.agrees))
        if job.compile:
            send(Activity(name, "compiling", "torch.compile", 1))
            try:
                send(Compiled(speed_up(compiled_ratio(model, x, job.training))))
            except RuntimeError as error:
                send(Compiled(f"failed ({one_line(error)})"))
