"""Try a plan on the whole model: does it agree with the stock model, and is it faster?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from linearbench.agreement.oracles import relative_bound
from linearbench.copies import private_copy, random_state_kept
from linearbench.layers.replace import call, replace_linears
from linearbench.measure.clock import Stopwatch
from linearbench.measure.steps import Step
from linearbench.results import statistics
from linearbench.results.statistics import Ratio
from linearbench.running.schedule import paired_visits


@dataclass(frozen=True)
class Confirmation:
    stock_s: float
    ratio: Ratio  # the tuned model's time over the stock model's
    difference: float | None  # between outputs, over their largest value; None if they are all zero
    allowed: float  # how far rounding within each layer's bound moves them

    @property
    def agrees(self) -> bool:
        return self.difference is None or self.difference <= self.allowed

    @property
    def objection(self) -> str | None:
        if not self.agrees:
            return "the whole model's outputs did not agree"
        return None if self.ratio.high < 1 else "the whole model was not clearly faster"


def stand_in(model: nn.Module, example_input: Any, training: bool) -> tuple[nn.Module, Any]:
    """A private copy of a model and its input.

    For inference it is in eval mode. For training its modes stay as they are, unless all are eval.
    """
    model, example_input = private_copy((model, example_input))
    if not (training and any(module.training for module in model.modules())):
        model.train(training)
    return model, example_input


def confirm(
    model: nn.Module, plan: Mapping[str, str], stock: Mapping[str, str], example_input: Any, training: bool
) -> Confirmation:
    def outputs(change: Callable[[nn.Module], object]) -> list[Tensor]:
        """From a new copy, so that each pass starts from the same state and draws the same dropout."""
        own, own_input = stand_in(model, example_input, training)
        change(own)
        with random_state_kept(), torch.set_grad_enabled(training):
            return [tensor.detach().double() for tensor in _tensors(call(own, own_input))]

    def add_rounding(own: nn.Module) -> None:
        for name in plan:
            own.get_submodule(name).register_forward_hook(_worst_rounding)

    expected = outputs(lambda own: None)
    allowed = _distance(outputs(add_rounding), expected)
    difference = _distance(outputs(partial(replace_linears, formulation=plan)), expected)
    timed = stand_in(model, example_input, training)
    tuned, original = (
        model_step(*timed, training, partial(replace_linears, timed[0], keys)) for keys in (plan, stock)
    )
    ratio, stock_s = paired_ratio(tuned, original)
    return Confirmation(stock_s, ratio, difference, allowed or 0.0)


def compiled_ratio(model: nn.Module, example_input: Any, training: bool) -> Ratio:
    """The time of `torch.compile(model)` over the model's own."""
    model, example_input = stand_in(model, example_input, training)
    compiled = model_step(model, example_input, training, through=torch.compile(model))
    with torch.set_grad_enabled(training):
        Stopwatch(compiled).call()
    return paired_ratio(compiled, model_step(model, example_input, training))[0]


def model_step(
    model: nn.Module,
    example_input: Any,
    training: bool,
    switch: Callable[[], object] = lambda: None,
    through: Any = None,
) -> Step:
    """Each pass gets its own copy of the input, which it may change, as it does a key-value cache."""
    learnt = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def prepare() -> Any:
        switch()
        # A pass may leave a part of its graph in a buffer, where the next backward would run into it.
        for name, buffer in model.named_buffers() if training else ():
            if buffer.grad_fn:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, buffer.detach())
        return private_copy(example_input)

    def run(fresh_input: Any) -> Any:
        result = call(model if through is None else through, fresh_input)
        if not training:
            return result
        loss = torch.stack([tensor.float().square().mean() for tensor in _tensors(result)]).sum()
        return torch.autograd.grad(loss, learnt, allow_unused=True)

    return Step(run, prepare, str(next(model.parameters()).device), training)


def paired_ratio(step: Step, stock: Step) -> tuple[Ratio, float]:
    """Also gives the stock step's time."""
    with torch.set_grad_enabled(stock.needs_grad):
        budget_s = min(20, max(0.5, 30 * Stopwatch(stock).call()))
    visits = paired_visits(lambda: (step, stock), budget_s)
    return statistics.ratio(visits), statistics.reference_time(visits)


def _worst_rounding(module: Any, inputs: Any, output: Tensor) -> Tensor:
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return (
        output
        + noise * relative_bound(module.in_features, output.dtype) * output.float().square().mean().sqrt()
    )


def _distance(actual: list[Tensor], expected: list[Tensor]) -> float | None:
    """None where the comparison is no evidence: any layer would give all zeros there."""
    distances = []
    for found, wanted in zip(actual, expected, strict=True):
        if largest := wanted.nan_to_num(0, 0, 0).abs().max().item():
            same = (found == wanted) | (found.isnan() & wanted.isnan())
            distances.append(
                (found - wanted).masked_fill(same, 0).nan_to_num(torch.inf).abs().max().item() / largest
            )
    return max(distances, default=None)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() and value.numel() else []
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors(part)]
