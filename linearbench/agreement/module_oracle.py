"""The right values from any reference layer, run in float64, with a tolerance from its own arithmetic."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from linearbench.agreement.calls import call
from linearbench.agreement.filling import Builder
from linearbench.agreement.judging import Expectations, Expected, NoReference, real_float64
from linearbench.agreement.probes import GRAD_INPUT, OUTPUT, Probe, gradient_of
from linearbench.agreement.rounding import GAIN, MARGIN, Rounding, SameDraws
from linearbench.agreement.traits import Mode, Traits
from linearbench.errors import one_line
from linearbench.subjects.layer import Layer
from linearbench.subjects.state import State, is_real, widen

_DRAWS = 6  # each is also run with its sign turned, so that one of the two breaks a tie the other way


def after_call(name: str) -> str:
    """The name in results of a buffer as a call leaves it."""
    return f"{name} after the call"


@dataclass(frozen=True)
class ModuleOracle:
    """It gives the reference plain input, so that even a copy of the layer takes another path."""

    build: Builder
    traits: Traits
    is_the_layer: bool
    tf32: bool = False
    is_linear: bool = False

    def expect(self, probe: Probe, wanted: Collection[str], training: bool = True) -> Expectations:
        random = self.traits.habits(training).random
        if random and not self.is_the_layer and not self.traits.eval.random:
            raise NoReference("two layers need not use random numbers alike")
        mode = Mode.TRAIN if training else self.traits.eval_as if self.is_the_layer else Mode.EVAL
        run = partial(self._run, mode=mode, random=random)
        # Random numbers are dealt out in the order of memory.
        plain = probe if random else self._plain(probe, training, partial(run, wanted=[OUTPUT]))
        return Expectations(self._steps(probe, partial(run, plain, wanted)), any_non_finite=True)

    def _plain(self, probe: Probe, training: bool, output: Callable[[Probe], State]) -> Probe:
        """Contiguous, and 2-D if leading dimensions are just more rows to this reference."""
        subject, traits = self.build.subject, self.traits
        plain = replace(probe, x=probe.x.contiguous(), grad=probe.grad.contiguous())
        if probe.x.dim() == 2 or subject.example or traits.train.coupled or traits.habits(training).coupled:
            return plain
        rows = replace(plain, x=plain.x.view(-1, probe.widths[0]), grad=plain.grad.view(-1, probe.widths[1]))
        if not self.is_the_layer:  # a plain form written for 2-D input may broadcast nonsense from more
            own, flat = output(plain)[OUTPUT], output(rows)[OUTPUT]
            if (own.view_as(flat) - flat).norm() > 2**-12 * flat.norm():
                raise NoReference("it does not treat leading dimensions as rows")
        return rows

    def _steps(self, probe: Probe, run: Callable[..., State]) -> Iterator[dict[str, Expected]]:
        """The tolerance after each noisy run. It can only grow, and the last is the whole."""
        values, dtype = run(), probe.coarser or probe.dtype
        whole = probe.exact and all(torch.equal(value, value.round()) for value in values.values())
        shapes = {OUTPUT: probe.grad.shape, GRAD_INPUT: probe.x.shape}
        squares = {name: torch.zeros_like(value) for name, value in values.items()}
        unsteady = {name: torch.zeros_like(value, dtype=torch.bool) for name, value in values.items()}

        def expected(name: str) -> Expected:
            tolerance = _tolerance(
                values[name], squares[name], unsteady[name], dtype, whole and name != OUTPUT
            )
            shape = shapes.get(name, tolerance.shape)
            return Expected(values[name].reshape(shape), tolerance.reshape(shape))

        yield {name: expected(name) for name in values}
        terms, failures = max(*probe.widths, probe.x.numel() // probe.widths[0]), 0
        for sign, seed in itertools.product((1, -1), range(_DRAWS)):
            try:
                moved = run(rounding=Rounding(dtype, seed, sign, terms, whole, self.tf32 and probe.x.is_cuda))
            except NoReference:
                if (failures := failures + 1) > _DRAWS:
                    raise
                continue
            for name, value in values.items():
                change = moved[name] - value
                squares[name].addcmul_(change, change)
                unsteady[name] |= change.abs_() > value.abs() / 2
            yield {name: expected(name) for name in values}

    def _run(
        self,
        probe: Probe,
        wanted: Collection[str],
        mode: Mode,
        random: bool,
        rounding: Rounding | None = None,
    ) -> State:
        try:
            layer, operands = self._copy(probe, wanted)
            with ExitStack() as modes:
                if random:
                    modes.enter_context(SameDraws(probe.dtype))
                if rounding:
                    # Another layer may round its operands, or combine them in another order.
                    filled = (tensor for name, tensor in layer.tensors.items() if name in probe.filled)
                    for operand in filter(is_real, [operands.x, operands.grad, *filled]):
                        rounding.disturb_operand(operand.data)
                    modes.enter_context(rounding)
                if self.traits.train.random or random or rounding:
                    modes.enter_context(torch.compiler.set_stance("force_eager"))
                modes.enter_context(mode.applied(layer.module, self.traits.train.random))
                layer.load(probe.moved)
                grad = any(name.startswith(gradient_of("")) for name in wanted)
                # With a graph, so that a path for no_grad alone is held to the usual one.
                results = call(layer, operands, grad, graph=self.traits.differentiable)
        except Exception as error:
            raise NoReference(one_line(error)) from error
        if getattr(results[OUTPUT], "shape", None) != probe.grad.shape:
            raise NoReference(f"its output is not of shape {tuple(probe.grad.shape)}")
        results |= {after_call(name): value for name, value in layer.snapshot(probe.moved).items()}
        unused = {GRAD_INPUT: probe.x} | {gradient_of(name): value for name, value in probe.state.items()}
        return {
            name: real_float64(torch.zeros_like(unused[name]) if value is None else value)
            for name, value in results.items()
            if name in wanted
        }

    def _copy(self, probe: Probe, wanted: Collection[str]) -> tuple[Layer, Probe]:
        """A newly built reference, so that nothing is carried between calls, and operands in its dtype."""
        is_wide, own = self.traits.wide, self.build.subject.dtype
        layer = self.build(probe.widths, str(probe.x.device), probe.dtype if is_wide else own)
        layer.load(probe.state)
        if is_wide:
            widen(layer.module, probe.dtype)
        for name, tensor in layer.tensors.items():
            if gradient_of(name) in wanted:
                tensor.requires_grad_()
        dtype = torch.float64 if is_wide else own
        x, grad = (
            t.to(dtype if t.is_floating_point() else t.dtype, copy=True) for t in (probe.x, probe.grad)
        )
        return layer, replace(probe, x=x, grad=grad)


def _tolerance(value: Tensor, squares: Tensor, unsteady: Tensor, dtype: torch.dtype, crowded: bool) -> Tensor:
    """NaN where the reference overflows in `dtype`, and inf where rounding leaves it no right digit."""
    info = torch.finfo(dtype)
    moves = (squares / (2 * _DRAWS)).sqrt_()
    tolerance = moves * (MARGIN / GAIN) + (value.abs() + info.tiny) * (MARGIN * info.eps / 2)
    if crowded and (moves > 0.1).any():
        # Integers tie in crowds, and noise does not show every member of one. Random data has no such ties.
        return torch.full_like(value, math.inf)
    return tolerance.masked_fill_(unsteady, math.inf).masked_fill_(~moves.isfinite(), math.nan)
