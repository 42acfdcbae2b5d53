"""Recognise a layer whose parameters are nn.Linear's, wherever and however it keeps them."""

import re
from dataclasses import replace

import torch
from torch import Tensor, nn

from linearbench.subjects.layer import BIAS, WEIGHT, Slot
from linearbench.subjects.state import is_real
from linearbench.subjects.subject import Subject

_BIAS_NAME = re.compile(r"bias|offset|shift|intercept|(^|[._])b\d?$", re.IGNORECASE)


def with_linear_slots(subject: Subject, module: nn.Module | None = None) -> Subject:
    """With its weight and bias, if its parameters are one out x in weight and at most a bias."""
    if module is None:
        module = subject.build(*subject.widths, True, subject.device, subject.dtype).module
    in_features, out_features = subject.widths
    parameters = dict(module.named_parameters())
    if not 1 <= len(parameters) <= 2 or not all(map(is_real, parameters.values())):
        return subject
    weight, *rest = sorted(parameters, key=lambda name: (-parameters[name].numel(), -parameters[name].dim()))
    sizes = [size for size in parameters[weight].shape if size != 1] or [1]
    if parameters[weight].numel() != in_features * out_features or out_features not in (sizes[0], sizes[-1]):
        return subject
    transposed = sizes[0] != out_features
    if in_features == out_features > 1:
        transposed = _is_transposed(subject, module, parameters[weight])
    slots = {WEIGHT: Slot(weight, transposed)}
    for name in rest:
        vector = parameters[name]
        if vector.numel() != out_features or not (
            _BIAS_NAME.search(name) or _is_added(subject, module, vector)
        ):
            return subject
        slots[BIAS] = Slot(name)
    return replace(subject, linear_slots=slots, slots=slots)


@torch.enable_grad()
def _is_added(subject: Subject, module: nn.Module, vector: Tensor) -> bool:
    """Whether it moves the output by the same amount for any input, as a bias does and a scale does not."""
    try:
        for parameter in module.parameters():
            parameter.data.normal_(0, 0.2)
        first, second = (subject.input(3, subject.widths[0], subject.device, vector.dtype) for _ in range(2))
        before = module(first).clone(), module(second).clone()
        vector.data += 1
        moves = module(first) - before[0], module(second) - before[1]
        return bool(
            (torch.isclose(*moves, rtol=0.05, atol=0) & (before[0] != before[1])).double().mean() > 0.5
        )
    except (Exception, SystemExit):
        return True


@torch.no_grad()
def _is_transposed(subject: Subject, module: nn.Module, weight: Tensor) -> bool:
    """A square weight's shape does not show its layout, but the output that one element feeds does."""
    axis = subject.example.axis if subject.example else -1
    x = subject.input(3, subject.widths[0], subject.device, weight.dtype)
    weight.zero_()
    before = module(x).clone()
    weight[torch.unravel_index(torch.tensor(1), weight.shape)] = 1
    return bool((module(x) - before).select(axis, 1).any())
