"""Find the shapes that a model's Linear layers really see, and choose a formulation for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from linearbench.copies import random_state_kept
from linearbench.errors import UsageError
from linearbench.layers import FORMULATIONS
from linearbench.layers.replace import linear_inputs, linears, why_irreplaceable
from linearbench.report import plan_text
from linearbench.report.blocks import Block, Printable
from linearbench.tuning.confirmation import Confirmation, confirm, stand_in
from linearbench.tuning.sites import Site, Timing, race

_MINIMUM_GAIN = 0.05


class Plan(Printable, dict[str, str]):
    """{module name: key}, for `replace_linears` or `json.dump`. It prints the evidence in `report`."""

    report: "Report"

    def blocks(self) -> list[Block]:
        return plan_text.report(self)


@dataclass
class Report:
    sites: dict[str, list[Site]]  # of the layers that could be replaced
    left_alone: dict[str, str]  # with the reason
    timings: dict[tuple[Site, str], dict[str, Timing]] = field(default_factory=dict)  # by site and stock key
    saved_s: float = 0.0  # predicted for one pass
    confirmation: Confirmation | None = None


@random_state_kept()
@torch.inference_mode(False)
def tune(
    model: nn.Module,
    example_input: Any,
    training: bool,
    formulations: Sequence[str],
    progress: Callable[[str, float], None],
) -> Plan:
    if unknown := [key for key in formulations if key not in FORMULATIONS]:
        raise UsageError(f"unknown formulation {unknown[0]!r}: choose from {', '.join(FORMULATIONS)}")
    plan, keys = Plan(), {cls: key for key, cls in FORMULATIONS.items()}
    plan.report = report = _survey(*stand_in(model, example_input, training), training)
    stock = {name: keys[type(module)] for name, module in linears(model).items() if name in report.sites}
    candidates = formulations or list(FORMULATIONS)
    races = {(site, stock[name]): None for name in stock for site in report.sites[name]}
    model_bytes = sum(parameter.nbytes for parameter in model.parameters() if not is_lazy(parameter))
    for done, (site, key) in enumerate(races):
        progress(str(site.shape), 0.7 * done / len(races))
        report.timings[site, key] = race(site, key, candidates, model_bytes)

    for name, sites in report.sites.items():
        gains = {
            key: _gain([report.timings[site, stock[name]].get(key) for site in sites]) for key in candidates
        }
        best = max(gains, key=lambda key: gains[key])
        if gains[best] > 0:
            plan[name], report.saved_s = best, report.saved_s + gains[best]
        else:
            report.left_alone[name] = "no formulation is clearly faster"
    if plan:
        progress("the whole model", 0.7)
        report.confirmation = confirm(model, plan, stock, example_input, training)
        if objection := report.confirmation.objection:
            report.left_alone.update(dict.fromkeys(plan, objection))
            plan.clear()
    return plan


def _survey(model: nn.Module, example_input: Any, training: bool) -> Report:
    report, modules = Report({}, {}), linears(model)
    reasons = {name: why_irreplaceable(module) for name, module in modules.items()}  # before the pass
    for name, inputs in linear_inputs(model, example_input, grad=training).items():
        module = modules[name]
        if not any(x.numel() for x in inputs):
            report.left_alone[name] = "its forward never runs"
        elif reason := reasons[name]:
            report.left_alone[name] = reason
        else:
            weight, device = module.weight, str(module.weight.device).removesuffix(":0")
            autocast = torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64
            dtype = torch.get_autocast_dtype(weight.device.type) if autocast else weight.dtype
            fixed = len(weight), module.bias is not None, device, dtype
            report.sites[name] = [
                Site(
                    tuple(x.shape),
                    x.stride(),
                    *fixed,
                    (training and x.requires_grad, training and weight.requires_grad),
                )
                for x in inputs
                if x.numel()
            ]
    return report


def _gain(timings: list[Timing | None]) -> float:
    """Seconds saved over all of a layer's calls, or 0 unless the slow ends of the intervals still gain."""
    known = [timing for timing in timings if timing]
    if len(known) < len(timings):
        return 0.0
    stock = sum(timing.stock_s for timing in known)
    if sum(timing.stock_s * timing.ratio.high for timing in known) > (1 - _MINIMUM_GAIN) * stock:
        return 0.0
    return sum(timing.stock_s * (1 - timing.ratio.value) for timing in known)
