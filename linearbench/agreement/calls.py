"""Run a layer on a probe, as a training loop would."""

import torch
from torch import Tensor

from linearbench.agreement.judging import Results
from linearbench.agreement.probes import GRAD_INPUT, OUTPUT, Probe, gradient_of
from linearbench.copies import reseed
from linearbench.subjects.layer import Layer


def call(layer: Layer, probe: Probe, grad: bool = True, graph: bool = False) -> Results:
    """The output and, with `grad`, every gradient. The probe's state must be loaded.

    Without `grad` the call is under `no_grad`, unless `graph` is set.
    """
    x = leaf(probe.x, grad)
    with torch.set_grad_enabled(grad or graph):
        y = forward(layer, probe, x)
    return backward(layer, probe, x, y) if grad else {OUTPUT: y}


def leaf(x: Tensor, grad: bool = True) -> Tensor:
    return x.detach().requires_grad_(grad and x.is_floating_point())


def forward(layer: Layer, probe: Probe, x: Tensor) -> Tensor:
    layer.enter()
    if probe.seed is not None:
        reseed(probe.seed, layer.module)
    return layer(x)


def backward(layer: Layer, probe: Probe, x: Tensor, y: Tensor, accumulate: bool = False) -> Results:
    if not isinstance(y, Tensor) or y.shape != probe.grad.shape:
        return {OUTPUT: y}
    if not accumulate:
        layer.module.zero_grad()
    results: Results = {OUTPUT: y.detach().clone()}
    if y.requires_grad:
        y.backward(probe.grad.to(y.dtype))
    if x.requires_grad:
        results[GRAD_INPUT] = x.grad
    return results | gradients(layer, probe, {name: t.grad for name, t in layer.trainable.items()})


def gradients(layer: Layer, probe: Probe, stored: Results) -> Results:
    """Parameters' gradients in the probe's layout, under the names that results use."""
    state = probe.state
    return {
        gradient_of(name): None
        if value is None
        else layer.slots[name].probed(value.to_dense(), state[name].shape)
        for name, value in stored.items()
        if name in state
    }
