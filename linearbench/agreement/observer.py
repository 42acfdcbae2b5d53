"""Find a reference's traits, by a few calls on plain input."""

import re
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

_ROUNDING = re.compile(r"(round|floor|ceil|trunc|sign|sgn)$|_?fake_quantize|_fused_moving")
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
        same, calm = False, False
        with suppress(Exception):
            if not (evaluating.random or evaluating.remembers):
                y, quiet = self._output(Mode.EVAL), self._calm_output(train.random, seed=1)
                # Merging an adapter has one purpose, so it is held to it.
                calm = _close(y, quiet) or (merges and _close(quiet, self._calm_output(train.random, seed=2)))
                same = (
                    calm
                    and train == evaluating
                    and not (moving or merges)
                    and _close(y, self._output(Mode.TRAIN))
                )
        narrower = [t for t in census.dtypes if t.is_floating_point and t.itemsize < self._place[1].itemsize]
        return Traits(
            train,
            evaluating,
            Mode.CALM if calm else Mode.EVAL,
            same,
            moving,
            switched,
            merges,
            differentiable,
            rounds=any(_ROUNDING.match(name) for name in census.names),
            narrowest=str(min(narrower, key=lambda dtype: dtype.itemsize, default="")),
            unused=self._unused() if differentiable else (),
            wide=self._runs_wide(differentiable),
            whole=self._keeps_whole_numbers(),
            elements=max(0, census.elements - per_row * self._shape.batch) + _size(self._probe.state),
            row_elements=per_row,
            squares_a_width=self._squares_a_width(),
        )

    def _calm_output(self, draws: bool, seed: int) -> Any:
        layer = self._fresh()
        with Mode.CALM.applied(layer.module, draws):
            return call(layer, replace(self._probe, x=self._probe.x.clone(), seed=seed), False, graph=True)[
                OUTPUT
            ]

    def _unused(self) -> tuple[str, ...]:
        with suppress(Exception):
            call(layer := self._fresh(), replace(self._probe, x=self._probe.x.clone()))
            return tuple(name for name, tensor in layer.trainable.items() if tensor.grad is None)
        return ()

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
            reseed(1, layer.module)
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
        layer.module.train(mode is Mode.TRAIN)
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
