"""Trials of a layer under the parts of torch that training code wraps around it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from linearbench.agreement.calls import backward, forward, gradients, leaf
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Limited, NoReference, Results
from linearbench.agreement.probes import GRAD_INPUT, OUTPUT, Probe, Probes, Shape, significand_bits
from linearbench.agreement.sequences import blaming, started
from linearbench.copies import reseed, with_own_code
from linearbench.measure import machine
from linearbench.subjects.layer import Layer
from linearbench.subjects.state import State


def autocast(exam: Examiner, shape: Shape, narrow_input: bool) -> None:
    """The forward pass under autocast, and the backward pass after it, as torch's recipe has it."""
    if exam.dtype != torch.float32:
        raise NoReference("autocast is for float32 layers")
    device = torch.device(exam.device).type
    half = torch.get_autocast_dtype(device)

    def casting(layer: Layer, probe: Probe, grad: bool) -> Results:
        x = leaf(probe.x.to(half) if narrow_input and probe.x.is_floating_point() else probe.x, grad)
        with torch.autocast(device):
            y = forward(layer, probe, x)
        return backward(layer, probe, x, y) if grad else {OUTPUT: y}

    if exam.is_linear:  # small enough that every sum is exact in the half type too
        shape = shape._replace(batch=1) if exam.subject.example else shape
        probe = exam.draw(Probes.integers, shape, significand_bits(half))
        probe = (
            probe
            if probe.exact
            else replace(exam.normal(shape).map(lambda t: t.to(half).float()), dtype=half)
        )
    else:
        probe = exam.normal(shape)
    layer = exam.build(shape, exam.standard.trains and not exam.traits.train.random)
    if exam.traits.habits(layer.module.training).random:
        probe = replace(probe, judged=())  # a seed gives other numbers in another dtype
    with blaming("it takes another path under autocast, or a step there loses too much"):
        exam.verify(layer, replace(probe, coarser=half), how=casting)


def output_changed(exam: Examiner, shape: Shape, leading: bool) -> None:
    """As `y += residual` and `ReLU(inplace=True)` do."""

    def doubling(layer: Layer, probe: Probe, grad: bool) -> Results:
        x = leaf(probe.x, grad)
        y = forward(layer, probe, x)
        output = y.detach().clone()
        if y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
            raise NoReference("its output is its input")
        y.mul_(2)
        try:
            results = backward(layer, replace(probe, grad=probe.grad / 2), x, y) if grad else {}
        except RuntimeError as error:
            if exam.is_linear or "modified by an inplace operation" not in str(error):
                raise
            raise NoReference("its backward needs its output, as that of tanh does") from error
        return results | {OUTPUT: output}

    layer, probe = started(exam, shape)
    if leading:
        probe = replace(probe, x=probe.x[None], grad=probe.grad[None])
        _require_right(exam, layer, probe, load=False)
    with blaming("it keeps its output, or a view of it, where autograd cannot see a change"):
        exam.verify(layer, probe, load=False, how=doubling)
        with torch.no_grad():
            layer.module.eval()
            forward(layer, probe, probe.x.clone()).mul_(2)
        exam.verify(layer, probe, grad=False, load=False)


def vmap(exam: Examiner, shape: Shape) -> None:
    """Gradients for each of several batches at once, as for per-sample gradients."""
    training = exam.traits.merges
    if exam.traits.habits(training).random or not exam.traits.differentiable:
        raise NoReference("each batch would draw its own random numbers")
    layer, first = started(exam, shape, training)
    probes = [exam.as_it_stands(layer, exam.new_rows(first, shape)) for _ in range(shape.batch)]
    trainable = {name: tensor.detach() for name, tensor in layer.trainable.items()}

    def one(x: Tensor, grad: Tensor) -> tuple[Tensor, Any]:
        def function(parameters: State, own: Tensor = x) -> Tensor:
            stored = {layer.slots[name].name: tensor for name, tensor in parameters.items()}
            return layer.output(torch.func.functional_call(layer.module, stored, (own,)))

        y, pull_back = torch.func.vjp(function, trainable, *[x] * x.is_floating_point())[:2]
        return y, pull_back(grad)

    stacked = (torch.stack([getattr(probe, name) for probe in probes]) for name in ("x", "grad"))
    outputs, (of_parameters, *of_input) = torch.func.vmap(one)(*stacked)
    for index in 0, -1:
        results = gradients(
            layer, probes[index], {name: value[index] for name, value in of_parameters.items()}
        )
        results |= {GRAD_INPUT: of_input[0][index]} if of_input else {}
        with blaming(
            "its vmap rule is wrong, or it reaches a parameter through a list or closure of its own"
        ):
            exam.judge(layer, probes[index], {OUTPUT: outputs[index]} | results)


def compiled(exam: Examiner, shape: Shape, leading: bool) -> None:
    """Traced forward and backward as for any back end, with no code generated."""
    training = exam.standard.trains and not exam.traits.train.random
    layer, probe = started(exam, shape, training)
    if leading:
        x, grad = (torch.stack([t, t.roll(1, 0)]) for t in (probe.x, probe.grad))
        probe = replace(probe, x=x, grad=grad, exact=False)
        _require_right(exam, layer, probe, load=True)
    if exam.traits.habits(training).random:
        probe = replace(probe, judged=())  # a compiled graph may draw in another order
    # Or torch.compile would keep every layer's graphs for good.
    traced = torch.compile(with_own_code(_with_shape), backend="aot_eager", dynamic=False)

    def compiling(layer: Layer, probe: Probe, grad: bool) -> Results:
        x = leaf(probe.x, grad)
        reseed(probe.seed or 0, layer.module)
        y, sizes = traced(layer.module, x) if not layer.first_output else traced(layer, x)
        if tuple(sizes) != tuple(y.shape):
            raise Limited(
                f"the compiler takes its output for {tuple(sizes)}, not {tuple(y.shape)}",
                "a custom op's fake kernel gives the wrong shape, so compiled code raises",
            )
        return backward(layer, probe, x, y) if grad else {OUTPUT: y}

    with machine.any_number_of_compiles(), no_logs():
        try:
            exam.verify(layer, probe, how=compiling)
        except Exception as error:
            raise getattr(error, "inner_exception", error) from None  # the outer one only names the back end


def _require_right(exam: Examiner, layer: Layer, probe: Probe, load: bool) -> None:
    """A feature is not blamed for an input that the layer gets wrong without it."""
    try:
        exam.verify(layer, probe, load=load)
    except Exception as error:
        raise NoReference("another trial reports this") from error


@contextmanager
def no_logs() -> Iterator[None]:
    """The tracer logs pages about what the finding says in a line."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _with_shape(layer: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, torch.Size]:
    y = layer(x)
    return y, y.shape
