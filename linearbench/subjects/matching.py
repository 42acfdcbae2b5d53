"""Pair a layer's parameters and buffers with its reference's: by name, then by shape."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from linearbench.errors import UsageError, one_line
from linearbench.subjects.layer import BIAS, Slot
from linearbench.subjects.state import State, is_plain
from linearbench.subjects.subject import Subject


def matched(layer: Subject, reference: Subject) -> tuple[Subject, Subject, bool | None]:
    """The two with slots of the same names, and the `bias` to build both with."""
    if layer.has_one_weight and reference.has_one_weight:
        bias = _shared_bias(layer, reference)
        own, other = (dict(side.linear_slots) for side in (layer, reference))
        if not bias:
            own.pop(BIAS, None), other.pop(BIAS, None)
        buffers = {}
        if _buffers(theirs := _built(reference, reference.widths, bias)):
            buffers = _pairs(
                layer, reference, _buffers(_built(layer, reference.widths, bias)), _buffers(theirs)
            )
        other |= {name: Slot(name) for name in _buffers(theirs)}
        return replace(layer, slots=buffers | own), replace(reference, slots=other), bias
    errors = []
    for choice in None, True, False:
        try:
            widths = layer.widths if layer.multiple > reference.multiple or layer.square else reference.widths
            ours, theirs = (_built(side, widths, choice) for side in (layer, reference))
            slots = _pairs(layer, reference, _parameters(ours), _parameters(theirs), complete=True)
            slots |= _pairs(layer, reference, _buffers(ours), _buffers(theirs))
            return replace(layer, slots=slots), replace(reference, slots=None), choice
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _shared_bias(layer: Subject, reference: Subject) -> bool:
    """Whether the two are compared with a bias: only if both have one."""
    if layer.has_bias and reference.has_bias:
        return True
    for own, other in ((layer, reference), (reference, layer)):
        if not own.bias_is_optional:
            raise UsageError(
                f"cannot match the parameters: {own.name} always has a bias and {other.name} has none"
            )
    return False


def _built(subject: Subject, widths: tuple[int, int], bias: bool | None) -> nn.Module:
    try:
        return subject.build(*widths, bias, subject.device, subject.dtype).module
    except Exception as error:
        raise UsageError(
            f"{subject.name} cannot be built at {widths[0]} → {widths[1]}: {one_line(error)}"
        ) from error


def _parameters(module: nn.Module) -> State:
    return {name: tensor for name, tensor in module.named_parameters() if is_plain(tensor)}


def _buffers(module: nn.Module) -> State:
    return {name: tensor for name, tensor in module.named_buffers() if is_plain(tensor)}


def _same_shape(own: Tensor, other: Tensor) -> bool:
    return own.squeeze().shape == other.squeeze().shape


def _transposed(own: Tensor, other: Tensor) -> bool:
    return own.squeeze().dim() == 2 and own.squeeze().shape == other.squeeze().shape[::-1]


def _listed(state: State) -> str:
    return ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in state.items()) or "no other"


def _pairs(
    layer: Subject, reference: Subject, own: State, other: State, complete: bool = False
) -> dict[str, Slot]:
    """The layer's slot for each of the reference's names. If `complete`, nothing may be left over."""
    own, other, slots = dict(own), dict(other), {}

    def refuse(reason: str) -> UsageError:
        sides = f"{layer.name} has {_listed(own)}", f"{reference.name} has {_listed(other)}"
        return UsageError(
            f"cannot match the {'parameters' if complete else 'buffers'}: {'; '.join(sides)}. {reason}"
        )

    def pair(fits: Callable[[Tensor, Tensor], bool], by_name: bool) -> None:
        links = [
            (ours, theirs)
            for ours in own
            for theirs in ([ours] if by_name else other)
            if theirs in other and fits(own[ours], other[theirs])
            if by_name or own[ours].is_floating_point() == other[theirs].is_floating_point()
        ]
        if any(len(set(side)) < len(links) for side in zip(*links, strict=True)):
            raise refuse("Their shapes leave it open which is which: give them the same names")
        for ours, theirs in links:
            slots[theirs] = Slot(ours, fits is _transposed)
            del own[ours], other[theirs]

    for by_name in True, False:
        pair(_same_shape, by_name)
        pair(_transposed, by_name)
    if complete and (own or other):
        raise refuse("Give a reference with the same parameters, or --reference self")
    return slots
