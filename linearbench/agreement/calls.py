"""Run a layer on a probe, as a training loop would."""

import torch
from torch import Tensor

from linearbench.agreement.probes import GRAD_BIAS, GRAD_INPUT, GRAD_WEIGHT, OUTPUT, Probe
from linearbench.subjects.subject import Layer

Results = dict[str, Tensor | None]


def call(layer: Layer, probe: Probe, grad: bool = True) -> Results:
    """The output and, with `grad`, all three gradients. The probe's weight must be loaded."""
    x = probe.x.detach().requires_grad_(grad)
    with torch.set_grad_enabled(grad):
        y = layer.module(x)
    return backward(layer, x, y, probe.grad) if grad else {OUTPUT: y}


def backward(layer: Layer, x: Tensor, y: Tensor, grad: Tensor, accumulate: bool = False) -> Results:
    if not isinstance(y, Tensor) or y.shape != grad.shape:
        return {OUTPUT: y}
    if not accumulate:
        layer.module.zero_grad()
    output = y.detach().clone()
    if y.requires_grad:
        y.backward(grad)
    results: Results = {OUTPUT: output}
    if x.requires_grad:
        results[GRAD_INPUT] = x.grad
    if layer.weight.requires_grad:
        results[GRAD_WEIGHT] = None if layer.weight.grad is None else layer.matrix(layer.weight.grad)
    if layer.bias is not None and layer.bias.requires_grad:
        results[GRAD_BIAS] = None if layer.bias.grad is None else layer.bias.grad.flatten()
    return results
