"""Probes for a layer with any named state, made around the values that its constructor chose."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor, nn

from linearbench.agreement.judging import NoReference
from linearbench.agreement.probes import Probe, Shape, significand_bits
from linearbench.agreement.watchers import Poison
from linearbench.copies import reseed
from linearbench.errors import one_line
from linearbench.subjects.layer import BIAS, WEIGHT, Layer
from linearbench.subjects.state import State, is_real
from linearbench.subjects.subject import Subject


@dataclass(frozen=True)
class Builder:
    """Builds one layer again and again with the same random draws, so that its wiring is the same."""

    subject: Subject
    bias: bool | None
    seed: int

    def __call__(self, widths: tuple[int, int], device: str, dtype: torch.dtype) -> Layer:
        reseed(self.seed)
        return self.subject.build(*widths, self.bias, device, dtype)

    def unset(self, device: str, dtype: torch.dtype) -> Layer | None:
        """Built with NaN in all memory that nothing fills; None if it cannot be built so."""
        with suppress(Exception), Poison():
            return self(self.subject.widths, device, dtype)
        return None


class Templates:
    """The reference's state as built, and the form of its output."""

    def __init__(self, build: Builder):
        self.build, self.subject = build, build.subject
        poisoned = build.unset(self.subject.device, self.subject.dtype)
        tensors = poisoned.tensors if poisoned else {}
        self._unset = {name for name, tensor in tensors.items() if is_real(tensor) and tensor.isnan().any()}
        self.state, self.output = lru_cache(2)(self._state), lru_cache(64)(self._output)

    def _state(self, widths: tuple[int, int], device: str, dtype: torch.dtype) -> tuple[State, State]:
        """The parameters that probes fill, and what they copy."""
        try:
            layer = self.build(widths, device, dtype)
        except Exception as error:
            raise NoReference(one_line(error)) from error
        like = layer.tensors
        if self.subject.slots is not None:  # a weight and a bias, laid out as nn.Linear's
            shapes = {WEIGHT: widths[::-1], BIAS: widths[1:]}
            like |= {name: torch.empty(shapes[name], device="meta") for name in shapes.keys() & like}
        filled: State = {}
        copied: State = {}
        for name, value in layer.snapshot(like).items():
            own = layer.tensors[name]
            value = value.zero_() if name in self._unset else value
            is_filled = (
                isinstance(own, nn.Parameter) and is_real(own) and (own.requires_grad or not _is_mask(own))
            )
            (filled if is_filled else copied)[name] = value
        return filled, copied

    def _output(self, shape: Shape, device: str, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
        subject, usual = self.subject, Shape(3, *self.subject.widths)
        if subject.has_rows and shape != usual:
            sizes, own = self.output(usual, device, dtype)
            return (shape.batch, *(sizes[1:] if subject.example else [shape.out_features])), own
        for attempt in dtype, subject.dtype:  # a half type may have no kernel, which the float64 copy has
            try:
                with torch.no_grad():
                    layer = self.build(shape.widths, device, attempt)
                    y = layer(subject.input(shape.batch, shape.in_features, device, attempt))
                return tuple(y.shape), y.dtype if attempt == dtype else dtype
            except Exception as error:
                failure = error
        raise NoReference(one_line(failure)) from failure


class FilledProbes:
    """Seeded probes of one dtype."""

    def __init__(self, templates: Templates, dtype: torch.dtype, device: str, seed: int):
        self._templates, self._subject, self._place = templates, templates.subject, (device, dtype)
        self._random = torch.Generator().manual_seed(seed)

    def normal(self, shape: Shape, scale: float = 1.0) -> Probe:
        """Each parameter keeps its sign and rough size, which the layer may need. Zeros are filled in."""
        built, copied = self._templates.state(shape.widths, *self._place)
        filled = {}
        for name, value in built.items():
            fan_in = math.prod(value.shape[1:]) if value.dim() > 1 else 4
            spread = torch.rand(value.shape, generator=self._random, dtype=_drawn(value)).to(value.device)
            filled[name] = torch.where(
                value == 0, (4 * spread - 2) / math.sqrt(fan_in or 1), value * (spread + 0.5)
            )
        x = self._subject.input(shape.batch, shape.in_features, *self._place, self._random)
        sizes, dtype = self._templates.output(shape, *self._place)
        grad = torch.randn(sizes, generator=self._random, dtype=torch.float64).to(self._place[0], dtype)
        return Probe(
            x * scale if x.is_floating_point() else x,
            {name: value.to(built[name].dtype) for name, value in filled.items()},
            grad,
            shape.widths,
            self._place[1],
            copied,
            seed=int(torch.randint(2**31, (), generator=self._random)),
        )

    def integers(self, shape: Shape, bits: int | None = None) -> Probe:
        """x is odd and the parameters are even, so that x - w and x + w are never on a kink at 0."""
        room = 2 ** ((bits or significand_bits(self._place[1])) - 6) // (max(shape) + 1)
        largest = max(2, min(256, math.isqrt(room)))

        def even(like: Tensor) -> Tensor:
            sizes = torch.randint(1, largest + 1, like.shape, generator=self._random).to(like)
            return torch.copysign(2 * sizes, like)

        probe = self.normal(shape).map(even)
        return replace(probe, x=probe.x - probe.x.sign(), exact=True)

    def near(self, shape: Shape) -> list[Probe]:
        """Rows of input that lie close to rows of a parameter, and both far from zero."""
        probe, found = self.normal(shape), []
        # At this distance from zero, half of the digits cancel in x - w, and all in x² - 2xw + w².
        far = 2.0 ** (significand_bits(probe.dtype) // 2) / math.sqrt(shape.in_features)
        for name, value in probe.filled.items():
            sizes = value.squeeze().shape
            if len(sizes) == 2 and shape.in_features in sizes and probe.x.dim() == 2:
                offset = far * (1 + probe.x[0].abs())
                across = sizes[1] == shape.in_features
                rows = (value.squeeze() if across else value.squeeze().T) + offset
                x = rows[torch.arange(shape.batch) % len(rows)] + probe.x / math.sqrt(shape.in_features)
                found.append(probe.having(x=x, **{name: (rows if across else rows.T).reshape(value.shape)}))
        return found


def _is_mask(tensor: Tensor) -> bool:
    """Whole numbers of several values, which a frozen parameter holds as a mask or an index."""
    return tensor.numel() > 1 and torch.equal(tensor, tensor.round()) and bool(tensor.min() < tensor.max())


def _drawn(like: Tensor) -> torch.dtype:
    return torch.float64 if like.dtype == torch.float64 else torch.float32
