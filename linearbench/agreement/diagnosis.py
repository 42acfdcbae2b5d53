"""Name the likely cause of a mismatch, by finding a fault that would give the same numbers."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from linearbench.agreement.judging import Evidence, NoReference
from linearbench.agreement.probes import GRAD_BIAS, GRAD_INPUT, GRAD_WEIGHT, OUTPUT, Probe, significand_bits
from linearbench.agreement.standard import Standard

_AXES = {
    OUTPUT: ("row", "output feature"),
    GRAD_INPUT: ("row", "input feature"),
    GRAD_WEIGHT: ("output feature", "input feature"),
    GRAD_BIAS: ("", "output feature"),
}
_FORMATS = (("bfloat16", 8), ("TF32 or float16", 11), ("float32", 24))


def likely_cause(evidence: Evidence, standard: Standard) -> str:
    actual, value, wrong, name = evidence.actual, evidence.expected.value, evidence.wrong, evidence.quantity
    if not value[wrong].isfinite().any():
        return "NaN or inf does not come through as it should"
    if not actual[wrong].isfinite().any():
        return "NaN or inf appears where the right value is finite"
    if not actual.any():
        return f"{name} is all zeros"
    usable = actual.isfinite() & value.isfinite()
    scale = actual.abs() + value.abs() + 1e-300

    def distance(candidate: Tensor) -> float:
        return ((candidate - actual) / scale)[usable].abs().max().item()

    near = distance(value) / 50
    plain = standard.reference.has_one_weight and not standard.layer.example
    faults = _faults(evidence.probe, name) if plain else _faults_of_named_state(evidence.probe)
    for cause, probe in faults if value.numel() < 1 << 20 and not standard.is_self else ():
        try:
            if distance(standard.oracle.expect(probe, [name]).current[name].value) <= near:
                return cause
        except NoReference:
            continue
    factor = (actual / value)[usable & (value != 0)].median().item()
    if usable.sum() > 2 and distance(value * factor) <= near:
        return f"{name} is scaled by {factor:.4g}"
    if not actual[wrong].any():
        small = value[wrong].abs().max() < 1e-3
        return (
            "small values are flushed to zero"
            if small
            else _place(wrong, name) or "some values are set to zero"
        )
    if (
        len(actual[wrong]) > 2
        and len(actual[wrong].abs().unique()) == 1
        and (actual.abs() < value.abs())[wrong].all()
    ):
        return f"values are clamped at {actual[wrong].abs().max():.4g}"
    for label, bits in _FORMATS:
        if (
            bits < significand_bits(evidence.probe.dtype)
            and torch.equal(_rounded(actual, bits), actual)
            and (not torch.equal(_rounded(value, bits), value))
        ):
            return f"sums or results are rounded to {label}"
    return _place(wrong, name)


def _faults(probe: Probe, name: str) -> Iterator[tuple[str, Probe]]:
    outputs, width = probe.weight.shape
    if probe.bias is not None and name == OUTPUT:
        for cause, factor in (
            ("left out", 0),
            ("added twice", 2),
            ("subtracted", -1),
            ("added for every feature", width),
        ):
            yield f"the bias is {cause}", probe.having(bias=probe.bias * factor)
    if name == OUTPUT and width > 1:
        for count in _remainders(width):
            yield f"the last {_counted(count, 'input feature')} ignored", _on_features(probe, slice(-count))
        yield (
            "the first input feature is ignored",
            _on_features(probe, slice(1, None)),
        )
    elif name != OUTPUT and probe.grad.dim() == 2:
        dim, noun = (1, "output feature") if name == GRAD_INPUT else (0, "row")
        for count in _remainders(probe.grad.shape[dim]):
            grad = probe.grad.clone()
            grad.narrow(dim, -count, count).zero_()
            yield f"the last {_counted(count, noun)} left out of {name}", probe.having(grad=grad)
    yield (
        "the weight is read as if it were in x out",
        probe.having(weight=probe.weight.reshape(width, outputs).T),
    )
    for label, bits in _FORMATS:
        for cut in (torch.round, torch.trunc) if bits < significand_bits(probe.dtype) else ():
            low = probe.map(lambda tensor: _rounded(tensor, bits, cut))  # noqa: B023
            yield f"inputs are rounded to {label}", probe.having(x=low.x)
            yield f"weights are rounded to {label}", probe.having(weight=low.weight)
            yield f"incoming gradients are rounded to {label}", probe.having(grad=low.grad)
            yield f"inputs and weights are rounded to {label}", low.having(bias=probe.bias)
    for power in range(-13, -1):
        yield "small inputs are flushed to zero", probe.having(x=probe.x * (probe.x.abs() > 10.0**power))
    yield "negative inputs are treated as zero", probe.having(x=probe.x.relu())
    yield "the inputs' signs are lost", probe.having(x=probe.x.abs())
    for first in range(outputs * width) if outputs * width <= 20 else ():
        for second in range(first):
            weight = probe.weight.flatten().clone()
            weight[[first, second]] = weight[[second, first]]
            places = f"{list(divmod(second, width))} and {list(divmod(first, width))}"
            yield f"weights {places} are swapped", probe.having(weight=weight.view(outputs, width))


def _on_features(probe: Probe, kept: slice) -> Probe:
    weight = probe.weight[:, kept]
    return replace(probe.having(x=probe.x[..., kept], weight=weight), widths=(weight.shape[1], len(weight)))


def _faults_of_named_state(probe: Probe) -> Iterator[tuple[str, Probe]]:
    for name, value in list(probe.filled.items())[:8]:
        for cause, changed in (
            ("is left out", 0 * value),
            ("is left out", value**0),
            ("counts twice", 2 * value),
            ("has the wrong sign", -value),
        ):
            yield f"{name} {cause}", probe.having(**{name: changed})
        if value.dim() == 2:
            yield (
                f"{name} is read as its transpose",
                probe.having(**{name: value.reshape(value.shape[::-1]).T}),
            )
    for label, bits in _FORMATS:
        if bits < significand_bits(probe.dtype):
            low = probe.map(lambda tensor: _rounded(tensor, bits))  # noqa: B023
            yield f"inputs are rounded to {label}", replace(probe, x=low.x)
            yield f"inputs and weights are rounded to {label}", replace(low, grad=probe.grad)


def _remainders(size: int) -> list[int]:
    """What is left over by tiles of each usual size, or lies past a power of two."""
    return sorted({1, *(size % 2**power for power in range(1, 18))} - {0, size})


def _counted(count: int, noun: str) -> str:
    return f"{noun} is" if count == 1 else f"{count} {noun}s are"


def _rounded(tensor: Tensor, bits: int, cut: Callable[[Tensor], Tensor] = torch.round) -> Tensor:
    fraction, exponent = torch.frexp(tensor.double())
    return (cut(fraction * 2**bits) / 2**bits * 2.0 ** exponent.double()).to(tensor.dtype)


def _place(wrong: Tensor, name: str) -> str:
    """Errors that keep to the end of an axis point to a tile's remainder."""
    if name not in _AXES or not wrong.dim():
        return ""
    matrix = wrong.reshape(-1, wrong.shape[-1])
    for noun, hit in zip(_AXES[name], (matrix.any(1), matrix.any(0)), strict=True):
        count = int(hit.sum())
        if count < len(hit) and hit[-count:].all():
            return f"only the last {_counted(count, noun)} wrong"
        if count == 1 < len(hit):
            return f"only {noun} {int(hit.int().argmax())} is wrong"
    return ""
