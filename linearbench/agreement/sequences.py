"""Trials of what a layer carries from one call to the next."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from linearbench.agreement.calls import backward, call, forward, leaf
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Limited, Mismatch, Results
from linearbench.agreement.probes import OUTPUT, Probe, Shape
from linearbench.copies import detach_parameters
from linearbench.subjects.layer import Layer
from linearbench.subjects.state import differing

_MOST_FROZEN = 6  # parameters that are each frozen in turn


@contextmanager
def blaming(cause: str) -> Iterator[None]:
    """The same call passed a moment ago, so the step in between is the cause."""
    try:
        yield
    except Mismatch as mismatch:
        raise Mismatch(str(mismatch), mismatch.evidence, cause) from None


def started(
    exam: Examiner, shape: Shape, training: bool | None = None, grad: bool = True
) -> tuple[Layer, Probe]:
    """A layer that has been called once, and was right."""
    layer, probe = exam.build(shape, training), exam.sharp(shape)
    exam.verify(layer, probe, grad=grad)
    return layer, probe


def new_inputs(exam: Examiner, shape: Shape, training: bool, grad: bool, calls: int) -> None:
    layer, first = started(exam, shape, training, grad)
    fewest = 1 if exam.traits.habits(training).row_wise else 3
    with blaming("something from an earlier call is used again"):
        for step in range(calls):
            rows = (shape.batch, fewest, shape.batch, fewest + 1)[step % 4]
            exam.verify(layer, exam.new_rows(first, shape._replace(batch=rows)), grad=grad, load=False)
        # The very same tensor object, with new values in it.
        x = first.x.clone()
        for probe in (first, exam.new_rows(first, shape)):
            x.data.copy_(probe.x)
            seen = exam.as_it_stands(layer, probe)
            with torch.set_grad_enabled(grad):
                output = forward(layer, probe, x)
            exam.judge(layer, seen, {OUTPUT: output})


def many_calls(exam: Examiner, shape: Shape) -> None:
    layer, probe = started(exam, shape)
    for _ in range(260):
        layer(probe.x)
    with blaming("the result changes after many calls"):
        exam.verify(layer, probe, load=False)


def overlapping_calls(exam: Examiner, shape: Shape) -> None:
    """Two forward passes before either backward, as with shared weights or a recurrent cell."""
    layer, first = started(exam, shape)
    probes = first, exam.new_rows(first, shape)
    with blaming("a later call overwrites an earlier one's output or saved values"):
        seen = exam.as_it_stands(layer, first)
        outputs = [call(layer, probe, grad=False) for probe in probes]
        exam.judge(layer, seen, outputs[0])
        passes = [
            (exam.as_it_stands(layer, probe), x := leaf(probe.x), forward(layer, probe, x))
            for probe in (probes if exam.traits.differentiable else ())
        ]
        for probe, results in [(probe, backward(layer, probe, x, y)) for probe, x, y in passes]:
            exam.judge(layer, probe, results)


def accumulation(exam: Examiner, shape: Shape) -> None:
    """Two halves of a batch, one after the other, give the whole batch's parameter gradients."""
    layer, probe = started(exam, shape)
    if exam.dtype.itemsize == 2:
        probe = replace(probe, exact=False)  # `.grad` itself rounds each half
    layer.module.zero_grad()
    middle = shape.batch // 2
    for half in probe.rows(slice(middle)), probe.rows(slice(middle, None)):
        results = backward(layer, half, half.x, layer(half.x), accumulate=True)
    with blaming("gradients do not add up over calls"):
        exam.judge(layer, probe, {name: value for name, value in results.items() if name != OUTPUT})


def frozen(exam: Examiner, shape: Shape) -> None:
    """Each operand frozen by itself, and each as the only one that trains."""
    layer, probe = started(exam, shape)
    names = ["the input", *layer.trainable]
    singles = [{name} for name in names[: _MOST_FROZEN + 1]]
    for trained in dict.fromkeys(map(frozenset, [*(set(names) - one for one in singles), *singles])):
        layer, x = exam.build(shape), leaf(probe.x, names[0] in trained)
        exam.load(layer, probe)
        for name, tensor in layer.trainable.items():
            tensor.requires_grad_(name in trained)
        still = [name for name in names if name not in trained]
        with blaming(f"a gradient is lost or wrong with {' and '.join(still) or 'nothing'} frozen"):
            exam.judge(layer, probe, backward(layer, probe, x, forward(layer, probe, x)))


def stays_frozen(exam: Examiner, shape: Shape) -> None:
    layer, probe = exam.build(shape), exam.sharp(shape)
    exam.load(layer, probe)
    built = set(layer.trainable)
    for training in False, True:
        layer.module.train(training)
        call(layer, probe, grad=False)
    if thawed := sorted(layer.trainable.keys() - built):
        raise Mismatch(
            f"{thawed[0]} was built frozen, and trains after a call or a switch of modes",
            cause="train() or forward() sets requires_grad",
            cure="set requires_grad in the constructor alone",
        )


def _step(exam: Examiner, layer: Layer, new: Probe) -> Layer:
    exam.load(layer, new)
    return layer


def _through_data(exam: Examiner, layer: Layer, new: Probe) -> Layer:
    """As fused optimizers do: the version counter does not move."""
    exam.load(layer, new, unnoticed=True)
    return layer


def _new_storage(exam: Examiner, layer: Layer, new: Probe) -> Layer:
    for name, tensor in layer.tensors.items():
        if name in new.filled:
            tensor.data = tensor.data.clone()
    return _through_data(exam, layer, new)


def _copied(exam: Examiner, layer: Layer, new: Probe) -> Layer:
    try:
        twin = replace(layer, module=copy.deepcopy(layer.module))
    except Exception as error:
        raise Limited(
            "copy.deepcopy raises",
            cause="it keeps a tensor of the graph, as nn.utils.weight_norm does, or a native object",
            cure="keep only detached tensors, and use nn.utils.parametrizations",
        ) from error
    detach_parameters(twin.module)
    return _step(exam, twin, new)


UPDATES: dict[str, Callable[[Examiner, Layer, Probe], Layer]] = {
    "an optimizer step": _step,
    "a write through .data": _through_data,
    "a move to new storage": _new_storage,
    "a deep copy": _copied,
}


def update(exam: Examiner, shape: Shape, how: str, training: bool, grad: bool) -> None:
    layer, first = started(exam, shape, training, grad)
    probe = exam.sharp(shape)
    # No optimizer writes to a frozen parameter, so a layer may keep what it has made of one.
    probe = probe.having(
        **{name: first.filled[name] for name in first.filled.keys() - layer.trainable.keys()}
    )
    probe = replace(
        probe, exact=probe.exact and (exam.dtype.itemsize > 2 or len(layer.trainable) == len(probe.filled))
    )
    bound = ", or a lambda ties the copy to the original" * (UPDATES[how] is _copied)
    with blaming(f"the weights are stale after {how}{bound}"):
        exam.verify(UPDATES[how](exam, layer, probe), probe, grad=grad, load=False)


def mode_switches(exam: Examiner, shape: Shape) -> None:
    layer, _ = started(exam, shape)
    for training, grad in ((False, False), (True, True), (False, True), (True, False), (False, False)):
        probe = exam.sharp(shape)
        exam.load(layer, probe)
        training = training and exam.standard.trains
        for _ in range(2):  # a loop calls eval() on a model that is in eval already
            layer.module.train(training)
        with blaming(
            f"the result differs in {'train' if training else 'eval'} mode{'' if grad else ' under no_grad'}"
        ):
            exam.verify(layer, probe, grad=grad, load=False)


def back_to_training(exam: Examiner, shape: Shape) -> None:
    """With no new weights in between, so that a switch that changes them for good shows."""
    layer, probe = started(exam, shape)
    for training in False, True:
        layer.module.train(training and exam.standard.trains)
        with blaming("a switch between train and eval changes the weights, or leaves something behind"):
            exam.verify(layer, probe, load=False)


def steady_in_eval(exam: Examiner, shape: Shape) -> None:
    layer, probe = started(exam, shape, False, grad=False)
    before = layer.snapshot(probe.state)
    call(layer, probe, grad=False)
    after = layer.snapshot(before)
    moved = sorted(differing(before, after))
    for name in moved:
        if name in layer.trainable and not torch.allclose(before[name], after[name], rtol=2**-12, atol=0):
            raise Mismatch(
                f"each call in eval changes {name}",
                cause=f"the {name} is changed in place",
                cure="compute a new tensor from it, and leave the parameter alone",
            )
    if exam.traits.eval.remembers:
        raise Limited(
            f"each call in eval changes {', '.join(moved) or 'hidden state'}, and so the next output",
            cause="a statistic or a power iteration is updated in every mode",
            cure="update it only if self.training",
        )
    if exam.standard.is_self and exam.traits.differs_in_eval and not probe.copied:
        raise Limited(
            "it gives other values in eval than in training, with no noise or statistics to explain that",
            cause="its two paths compute different things, so each was only held to itself",
            cure="compare them term by term, unless you mean them to differ",
        )
    if exam.traits.eval.drops:
        raise Limited(
            "it drops values at random in eval too",
            cause="F.dropout is called without training=self.training",
            cure="pass that argument, or use nn.Dropout, unless you want Monte Carlo dropout",
        )


def inference_mode(exam: Examiner, shape: Shape) -> None:
    def inferring(layer: Layer, probe: Probe, _: bool) -> Results:
        with torch.inference_mode():
            return {OUTPUT: forward(layer, probe, probe.x.clone())}

    layer, probe = started(exam, shape, False, grad=False)
    exam.verify(layer, probe, load=False, how=inferring)
