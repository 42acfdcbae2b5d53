"""Find a reference's traits, by a few calls on plain input."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from linearbench.agreement.calls import call
from linearbench.agreement.filling import FilledProbes, Templates
from linearbench.agreement.judging import real_float64
from linearbench.agreement.probes import GRAD_INPUT, OUTPUT, Probe, Shape
from linearbench.agreement.traits import Habits, Mode, Traits
from linearbench.agreement.watchers import Census
from linearbench.copies import reseed
from linearbench.subjects.layer import Layer
from linearbench.subjects.state import State, differing, widen

_ROUNDING = (
    "round",
    "floor",
    "ceil",
    "trunc",
    "sign",
    "sgn",
    "fake_quantize",
    "_fake_quantize",
    "_fused_moving",
)
_BATCH = 6


class Observer:
    """Each experiment has a newly built layer. One that raises leaves its trait at the default."""

    def __init__(self, templates: Templates):
        self._build, subject = templates.build, templates.subject
        self._place = subject.device, subject.dtype
        self._probes = FilledProbes(templates, subject.dtype, subject.device, 0)
        self._shape = Shape(_BATCH if not subject.example else 4, *subject.widths)
        self._probe, other = self._probes.normal(self._shape), self._probes.normal(self._shape, 3)
        self._other = replace(self._probe, x=other.x)

    def settles_in_first_call(self) -> bool:
        """Whether the first call sets parameters from the data, and later ones leave them alone."""
        layer = self._fresh()
        first, second = (
            self._changed(layer, partial(call, layer, p, False)) for p in (self._probe, self._other)
        )
        return bool((first - second) & self._probe.filled.keys())

    def switched(self) -> tuple[frozenset[str], bool]:
        """The state that eval() changes, and whether a parameter is among it."""
        layer = self._fresh()
        names = self._changed(layer, layer.module.eval)
        return frozenset(names), bool(names & self._probe.filled.keys())

    def traits(self) -> Traits:
        census = self._census(self._probe)
        per_row = self._row_elements(census.elements)
        differentiable = self._is_differentiable()
        train, evaluating = (self._habits(mode, differentiable) for mode in (Mode.TRAIN, Mode.EVAL))
        switched, merges = self.switched()
        moving = self._moving()
        calm = self._habits(Mode.CALM, False) if train.random else train
        alike = False
        with suppress(Exception):
            alike = not (
                calm.random or evaluating.random or calm.remembers or calm.coupled != evaluating.coupled
            )
            # Merging an adapter has one purpose, so it is held to it.
            alike = alike and (merges or _close(self._output(Mode.CALM), self._output(Mode.EVAL)))
        return Traits(
            train,
            evaluating,
            Mode.CALM if alike and not moving else Mode.EVAL,
            moving,
            switched,
            merges,
            differentiable,
            rounds=any(name.startswith(_ROUNDING) for name in census.names),
            wide=self._runs_wide(differentiable),
            whole=self._keeps_whole_numbers(),
            elements=max(0, census.elements - per_row * self._shape.batch) + _size(self._probe.state),
            row_elements=per_row,
            squares_a_width=self._squares_a_width(),
        )

    def _census(self, probe: Probe) -> Census:
        layer = self._fresh()
        with Census() as census, torch.compiler.set_stance("force_eager"):
            call(layer, probe, False)
        return census

    def _row_elements(self, for_batch: int) -> int:
        with suppress(Exception):
            return max(0, for_batch - self._census(self._probe.rows(slice(2))).elements) // (
                self._shape.batch - 2
            )
        return for_batch // self._shape.batch

    def _squares_a_width(self) -> bool:
        subject, (width, outputs) = self._build.subject, self._shape.widths
        with suppress(Exception):
            wider = [] if subject.example else [(3 * width, outputs), (width, 3 * outputs)]
            sizes = [_size(self._build(widths, *self._place).tensors) for widths in wider]
            return max(sizes, default=0) > 3 * _size(self._probe.state)
        return True

    def _habits(self, mode: Mode, differentiable: bool) -> Habits:
        habits, probe = Habits(), self._probe
        with suppress(Exception):
            layer = self._fresh(mode)
            reseed(1)
            before = _generator_state(self._place[0])
            with Census() as census, torch.no_grad(), torch.compiler.set_stance("force_eager"):
                y = layer(probe.x.clone()).clone()
            drew = not torch.equal(before, _generator_state(self._place[0]))
            habits = Habits(drew or not _close(y, self._output(mode, replace(probe, seed=2))))
            habits = replace(habits, drops=bool(census.names & {"bernoulli", "native_dropout"}))
            first = call(layer := self._fresh(mode), probe, False)[OUTPUT].clone()  # type: ignore[union-attr]
            habits = replace(habits, remembers=not _close(first, call(layer, probe, False)[OUTPUT]))
            habits = replace(habits, coupled=True, additive=False)
            habits = replace(habits, coupled=any(self._feels_others(mode, first, row) for row in (0, -1)))
            if differentiable and habits.row_wise:
                habits = replace(habits, additive=self._is_additive(mode))
        return habits

    def _feels_others(self, mode: Mode, y: Tensor, row: int) -> bool:
        mixed = self._other.x.clone()
        mixed[row] = self._probe.x[row]
        other = self._output(mode, replace(self._probe, x=mixed))
        return y.shape[:1] != mixed.shape[:1] or not _close(y[row], other[row])

    def _is_additive(self, mode: Mode) -> bool:
        parts = slice(None), slice(2), slice(2, None)
        whole, first, second = (call(self._fresh(mode), self._probe.rows(rows)) for rows in parts)
        return all(
            _close(value, torch.cat(pair) if name == GRAD_INPUT else pair[0] + pair[1])  # type: ignore[arg-type, operator]
            for name, value in whole.items()
            if name != OUTPUT and value is not None and (pair := (first[name], second[name]))
        )

    def _is_differentiable(self) -> bool:
        """A layer with nothing to train may be for inference alone."""
        if (layer := self._fresh()).trainable:
            return True
        with suppress(Exception):
            return call(layer, self._probe).get(GRAD_INPUT) is not None
        return False

    def _moving(self) -> frozenset[str]:
        names: set[str] = set()
        for mode in Mode.TRAIN, Mode.EVAL:
            layer = self._fresh(mode)
            with suppress(Exception):
                for probe in self._probe, self._other:
                    names |= self._changed(layer, partial(call, layer, probe, False))
        return frozenset(names)

    def _runs_wide(self, differentiable: bool) -> bool:
        with suppress(Exception):
            widen((layer := self._fresh()).module, self._probe.dtype)
            return call(layer, self._probe.map(Tensor.double), differentiable)[OUTPUT] is not None
        return False

    def _keeps_whole_numbers(self) -> bool:
        with suppress(Exception):
            y = self._output(Mode.TRAIN, self._probes.integers(self._shape))
            return torch.equal(y, y.round()) and 2 < y.abs().max() < 2**20
        return False

    def _fresh(self, mode: Mode = Mode.TRAIN, probe: Probe | None = None) -> Layer:
        layer = self._build(self._shape.widths, *self._place)
        layer.load((probe or self._probe).state)
        mode.set(layer.module)
        return layer

    def _output(self, mode: Mode, probe: Probe | None = None) -> Any:
        probe = probe or self._probe
        return call(self._fresh(mode, probe), replace(probe, x=probe.x.clone()), False)[OUTPUT]

    def _changed(self, layer: Layer, action: Callable[[], object]) -> set[str]:
        before = layer.snapshot(self._probe.state)
        action()
        return differing(before, layer.snapshot(self._probe.state))


def _close(a: Any, b: Any) -> bool:
    """To within a few roundings of the largest element."""
    allowed = 32 * torch.finfo(a.dtype).eps if a.dtype.itemsize > 2 else 2 * torch.finfo(a.dtype).eps
    a, b = real_float64(a).nan_to_num(), real_float64(b).nan_to_num()
    return a.shape == b.shape and bool((a - b).abs().max() <= allowed * a.abs().max())


def _generator_state(device: str) -> Tensor:
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state(device)


def _size(state: State) -> int:
    return sum(tensor.numel() for tensor in state.values())
