"""Trials of what a layer carries from one call to the next."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from linearbench.agreement.calls import backward
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Mismatch
from linearbench.agreement.probes import OUTPUT, Probe, Shape
from linearbench.subjects.subject import Layer


@contextmanager
def blaming(cause: str) -> Iterator[None]:
    """The same call passed a moment ago, so the step in between is the cause."""
    try:
        yield
    except Mismatch as mismatch:
        raise Mismatch(str(mismatch), cause=cause) from None


def _started(exam: Examiner, shape: Shape, training: bool, grad: bool = True) -> tuple[Layer, Probe]:
    layer, probe = exam.build(shape), exam.sharp(shape)
    layer.module.train(training)
    exam.verify(layer, probe, grad=grad)
    return layer, probe


def new_inputs(exam: Examiner, shape: Shape, training: bool, grad: bool) -> None:
    layer, first = _started(exam, shape, training, grad)
    with blaming("something from an earlier call is used again"):
        for step in range(12):
            other = exam.new_rows(first, shape)
            rows = (shape.batch, 1, shape.batch, 2)[step % 4]
            probe = replace(other, x=other.x[:rows], grad=other.grad[:rows])
            exam.verify(layer, probe, grad=grad, load=False)
        # The very same tensor object, with new values in it.
        x = first.x.clone()
        for probe in (first, exam.new_rows(first, shape)):
            x.data.copy_(probe.x)
            with torch.set_grad_enabled(grad):
                exam.judge(layer, probe, {OUTPUT: layer.module(x)})


def many_calls(exam: Examiner, shape: Shape) -> None:
    layer, probe = _started(exam, shape, True)
    for _ in range(260):
        layer.module(probe.x)
    with blaming("the result changes after many calls"):
        exam.verify(layer, probe, load=False)


def overlapping_calls(exam: Examiner, shape: Shape) -> None:
    """Two forward passes before either backward, as with shared weights or a recurrent cell."""
    layer, first = _started(exam, shape, True)
    probes = first, exam.new_rows(first, shape)
    with blaming("a later call overwrites an earlier one's output or saved values"):
        with torch.no_grad():
            outputs = [layer.module(probe.x) for probe in probes]
        exam.judge(layer, first, {OUTPUT: outputs[0]})
        inputs = [probe.x.detach().requires_grad_() for probe in probes]
        outputs = [layer.module(x) for x in inputs]
        results = [backward(layer, x, y, p.grad) for x, y, p in zip(inputs, outputs, probes, strict=True)]
        for probe, result in zip(probes, results, strict=True):
            exam.judge(layer, probe, result)


def accumulation(exam: Examiner, shape: Shape) -> None:
    """Two halves of a batch, one after the other, give the whole batch's parameter gradients."""
    layer, probe = _started(exam, shape, True)
    if exam.dtype.itemsize == 2:
        probe = replace(probe, exact=False)  # `.grad` itself rounds each half
    layer.module.zero_grad()
    middle = shape.batch // 2
    for rows in (slice(middle), slice(middle, None)):
        results = backward(
            layer, probe.x[rows], layer.module(probe.x[rows]), probe.grad[rows], accumulate=True
        )
    with blaming("gradients do not add up over calls"):
        exam.judge(layer, probe, {name: value for name, value in results.items() if name != OUTPUT})


def frozen(exam: Examiner, shape: Shape) -> None:
    """Each choice of which operands need a gradient."""
    for wanted in ((0, 1, 1), (1, 0, 0), (1, 0, 1), (1, 1, 0), (0, 0, 1), (0, 1, 0)):
        layer, probe = exam.build(shape), exam.sharp(shape)
        layer.load(probe.weight, probe.bias)
        x = probe.x.detach()
        for tensor, needed in zip((x, *layer.parameters), wanted, strict=False):
            tensor.requires_grad_(bool(needed))
        exam.judge(layer, probe, backward(layer, x, layer.module(x), probe.grad))


def _step(layer: Layer, new: Probe) -> Layer:
    layer.load(new.weight, new.bias)
    return layer


def _through_data(layer: Layer, new: Probe) -> Layer:
    """As fused optimizers do: the version counter does not move."""
    bias = None if layer.bias is None else layer.bias.data
    replace(layer, weight=layer.weight.data, bias=bias).load(new.weight, new.bias)
    return layer


def _new_storage(layer: Layer, new: Probe) -> Layer:
    for parameter in layer.parameters:
        parameter.data = parameter.data.clone()
    return _through_data(layer, new)


def _copied(layer: Layer, new: Probe) -> Layer:
    return _step(copy.deepcopy(layer), new)


UPDATES: dict[str, Callable[[Layer, Probe], Layer]] = {
    "an optimizer step": _step,
    "a write through .data": _through_data,
    "a move to new storage": _new_storage,
    "a deep copy": _copied,
}


def update(exam: Examiner, shape: Shape, how: str, training: bool, grad: bool) -> None:
    layer, _ = _started(exam, shape, training, grad)
    probe = exam.sharp(shape)
    with blaming(f"the weights are stale after {how}"):
        exam.verify(UPDATES[how](layer, probe), probe, grad=grad, load=False)


def mode_switches(exam: Examiner, shape: Shape) -> None:
    layer, _ = _started(exam, shape, True)
    for training, grad in ((False, False), (True, True), (False, True), (True, False), (False, False)):
        probe = exam.sharp(shape)
        layer.load(probe.weight, probe.bias)
        layer.module.train(training)
        with blaming(
            f"the result differs in {'train' if training else 'eval'} mode{'' if grad else ' under no_grad'}"
        ):
            exam.verify(layer, probe, grad=grad, load=False)


def inference_mode(exam: Examiner, shape: Shape) -> None:
    layer, probe = _started(exam, shape, False, grad=False)
    with torch.inference_mode():
        output = layer.module(probe.x.clone())
    exam.judge(layer, probe, {OUTPUT: output})
