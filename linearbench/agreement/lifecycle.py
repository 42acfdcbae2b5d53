"""Trials of how a layer is built, cast, saved and loaded."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn

from linearbench.agreement.calls import call
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Limited, Mismatch, NoReference
from linearbench.agreement.probes import Shape
from linearbench.agreement.sequences import blaming, started
from linearbench.errors import one_line
from linearbench.subjects.construction import cast
from linearbench.subjects.layer import Layer
from linearbench.subjects.state import is_real, loose_tensors, named_state


def initialised(exam: Examiner, shape: Shape) -> None:
    """A buffer that each call fills before it reads it may start empty."""
    if not (layer := exam.standard.build.unset(exam.device, exam.dtype)):
        raise NoReference("it cannot be built with its empty memory marked")
    loose = {name: vars(owner)[attribute] for name, owner, attribute in loose_tensors(layer.module)}
    unset = [
        name for name, t in (named_state(layer.module) | loose).items() if is_real(t) and t.isnan().any()
    ]
    subject = exam.subject
    with torch.no_grad():
        if unset and layer(subject.input(3, subject.widths[0], exam.device, exam.dtype)).isnan().any():
            raise Mismatch(f"nothing fills the memory of {', '.join(unset)}, and the output depends on it")


def registered(exam: Examiner, shape: Shape) -> None:
    """Whatever takes a gradient in call after call must be a parameter, or no optimizer will see it."""
    for dtype in dict.fromkeys([exam.dtype, torch.float64]):
        try:
            layer = exam.standard.build(shape.widths, exam.device, dtype)
            inputs = (exam.subject.input(3, shape.in_features, exam.device, dtype) for _ in range(2))
            first, second = (_leaves(layer(x)) for x in inputs)
        except Exception as error:
            if dtype == exam.dtype:
                raise NoReference("another trial reports this") from error
            continue
        own = {id(parameter) for parameter in layer.module.parameters()}
        made = {key for key, tensor in first.items() if isinstance(tensor, nn.Parameter)}  # anew in each call
        for key in ((first.keys() & second.keys()) | made) - own:
            where = "" if dtype == exam.dtype else f" when it is built with dtype={dtype}"
            raise Mismatch(f"{_name(layer, first[key])} takes a gradient but is no parameter{where}")


def _leaves(y: Tensor) -> dict[int, Tensor]:
    """The tensors in whose `.grad` a backward pass from y would end."""
    found, seen, pending = {}, set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                found[id(node.variable)] = node.variable
    return found


def _name(layer: Layer, stray: Tensor) -> str:
    for name, owner, attribute in loose_tensors(layer.module):
        if (tensor := vars(owner)[attribute]) is stray or id(stray) in _leaves(tensor):
            return name
    return f"a tensor of shape {tuple(stray.shape)}"


def cast_later(exam: Examiner, shape: Shape) -> None:
    """As `model.double()` does to a layer that has been used. No more precision is asked for than before."""
    layer, _ = started(exam, shape)
    left = [name for name, owner, attribute in loose_tensors(layer.module) if is_real(vars(owner)[attribute])]
    if exam.dtype.itemsize == 2 or not (exam.traits.wide or left):
        raise NoReference("its own verdict for float64 says what there is to say")
    target = torch.float32 if exam.dtype == torch.float64 else torch.float64
    probe = Examiner(exam.standard, exam.device, torch.float32, exam.seed + 1).sharp(shape)
    probe = replace(probe.map(lambda tensor: tensor.to(target)), coarser=torch.float32, dtype=target)
    cause = f"{', '.join(left)} is a plain attribute, which a cast leaves behind" if left else ""
    try:
        with blaming(cause or "something that it made before the cast is used after it"):
            exam.verify(replace(layer, module=cast(layer.module, target)), probe)
    except (Mismatch, NoReference):
        raise
    except Exception as error:
        if not left and not _runs_if_built_so(exam, shape, target):
            raise NoReference("it has no kernel for that dtype") from error
        raise Limited(f"after a cast to {target}, it raises {one_line(error)}", cause) from error
    if left:
        _cast_to_half(exam, shape, cause)


def _runs_if_built_so(exam: Examiner, shape: Shape, dtype: torch.dtype) -> bool:
    other = Examiner(exam.standard, exam.device, dtype, exam.seed)
    try:
        return bool(call(other.build(shape), other.normal(shape), grad=False))
    except Exception:
        return False


def _cast_to_half(exam: Examiner, shape: Shape, cause: str) -> None:
    """A tensor that is left in float32 goes unnoticed beside float64, but not beside a narrower type."""

    def runs(with_loose: bool) -> bool:
        layer = exam.build(shape)
        cast(layer.module, torch.bfloat16)
        for _, owner, attribute in loose_tensors(layer.module) if with_loose else ():
            if is_real(tensor := vars(owner)[attribute]):
                vars(owner)[attribute] = tensor.bfloat16()
        try:
            return layer(exam.subject.input(3, shape.in_features, exam.device, torch.bfloat16)).itemsize == 2
        except Exception:
            return False

    if not runs(with_loose=False) and runs(with_loose=True):
        raise Limited("after a cast to torch.bfloat16, it raises or answers in another dtype", cause)


def round_trip(exam: Examiner, shape: Shape, used: bool) -> None:
    """Into a layer built with other random numbers, which may have been called since."""
    layer, probe = started(exam, shape)
    if exam.traits.merges:  # saved unmerged, as its users must save it
        layer.module.train()
    saved = deepcopy(layer.module.state_dict())
    seen = exam.as_it_stands(layer, probe)
    other = replace(exam.standard.build, seed=exam.seed)(shape.widths, exam.device, exam.dtype)
    other.load(exam.sharp(shape).filled)  # a copy of a built module starts the same
    if used:
        other.module.train(exam.traits.merges)
        call(other, exam.new_rows(probe, shape), grad=False)
    other.module.load_state_dict(saved)
    other.module.eval()
    stale = "it goes on with what it made of its old weights"
    with blaming(stale if used else "something that the output depends on is not in the state_dict"):
        exam.judge(other, seen, call(other, probe, grad=False))
