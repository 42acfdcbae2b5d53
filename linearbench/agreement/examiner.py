"""What every trial works with: a layer, its standard, and probes of one dtype on one device."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from linearbench.agreement.calls import call
from linearbench.agreement.filling import FilledProbes
from linearbench.agreement.judging import Expectations, Mismatch, Results, judge
from linearbench.agreement.module_oracle import after_call
from linearbench.agreement.probes import GRAD_INPUT, OUTPUT, Probe, Probes, Shape
from linearbench.agreement.standard import Standard
from linearbench.errors import one_line
from linearbench.subjects.layer import Layer
from linearbench.subjects.state import differing, is_real, is_same

Call = Callable[[Layer, Probe, bool], Results]
_SMALL_INPUT = 4096
_UNCHANGED = "leave it as it is: use the form without _, or clone it first"


class Examiner:
    def __init__(self, standard: Standard, device: str, dtype: torch.dtype, seed: int):
        self.standard, self.device, self.dtype, self.seed = standard, device, dtype, seed
        self.subject, self.traits, self.is_linear = standard.layer, standard.traits, standard.oracle.is_linear
        self.linear = Probes(dtype, device, seed)
        self.filled = standard.templates and FilledProbes(standard.templates, dtype, device, seed)
        self.whole_bound = False  # work it out even where a part of it is enough
        self.worst = 0.0  # error over bound
        self.unjudged: set[str] = set()  # results most of whose elements have no bound
        self._last: tuple[Probe, object, Expectations] | None = None

    def build(self, shape: Shape, training: bool | None = None) -> Layer:
        layer = self.standard.build(shape.widths, self.device, self.dtype)
        if not (self.standard.trains if training is None else training):
            layer.module.eval()
        return layer

    def load(self, layer: Layer, probe: Probe, *, unnoticed: bool = False) -> None:
        """A layer that merges an adapter in eval is loaded unmerged, as its users must load it."""
        unmerges = self.traits.merges and not layer.module.training
        if unmerges:
            layer.module.train()
        layer.load(probe.state if layer.module.training else self._unswitched(probe), unnoticed=unnoticed)
        if unmerges:
            layer.module.eval()

    def normal(self, shape: Shape, scale: float = 1.0) -> Probe:
        return self.filled.normal(shape, scale) if self.filled else self.draw(Probes.normal, shape, scale)

    def sharp(self, shape: Shape) -> Probe:
        """The dense probe that leaves an error the least room to hide in."""
        return self.filled.normal(shape) if self.filled else self.draw(Probes.integers, shape)

    def integers(self, shape: Shape) -> list[Probe]:
        """For another reference, if it keeps them whole: in a long sum, only they show one lost term."""
        return [self.filled.integers(shape)] if self.filled and self.standard.takes_integers else []

    def draw(self, kind: Callable[..., Probe], shape: Shape, *arguments: object) -> Probe:
        """One of the linear probes, with its rows laid out as the layer's input."""
        example = self.subject.example
        lead = [shape.batch, *(example.shape[1:] if example else [0])]
        del lead[example.axis if example else -1]
        probe = kind(self.linear, shape._replace(batch=math.prod(lead)), *arguments)
        if example:
            x, grad = (
                t.view(*lead, -1).movedim(-1, example.axis).contiguous() for t in (probe.x, probe.grad)
            )
            probe = replace(probe, x=x, grad=grad)
        return probe if self.standard.build.bias else probe.having(bias=None)

    def new_rows(self, probe: Probe, shape: Shape) -> Probe:
        """Another input and incoming gradient for the same state."""
        # In a half type, integers are only exact beside the weight that they were made to cancel with.
        other = self.sharp(shape) if self.dtype.itemsize > 2 else self.normal(shape)
        return replace(other, filled=probe.filled)

    def fresh(self, shape: Shape, *probes: Probe, grad: bool = True) -> None:
        """Verify each probe on a newly built layer, so that no state comes into it."""
        for probe in probes:
            self.verify(self.build(shape), probe, grad=grad)

    def everywhere(self, shape: Shape, probe: Probe, grad: bool = True, thorough: bool = True) -> None:
        """Verify a probe in training, and then in eval and under no_grad."""
        layer = self.build(shape)
        self.verify(layer, probe, grad=grad)
        others = [(False, False), (False, True), (True, False)] if thorough else [(False, False)]
        for training, with_grad in others:
            if (self.standard.trains or not training) and (grad or not with_grad):
                layer.module.train(training)
                try:
                    self.verify(layer, probe, grad=with_grad, load=False)
                except Mismatch as mismatch:
                    where = f"{'train' if training else 'eval'} mode{'' if with_grad else ' under no_grad'}"
                    mismatch.args = (f"in {where}, {mismatch}",)
                    raise

    def verify(
        self, layer: Layer, probe: Probe, *, grad: bool = True, load: bool = True, how: Call = call
    ) -> Results:
        """Call the layer, which must give the right values and leave its operands as they were."""
        if load:
            self.load(layer, probe)
        grad = grad and self.traits.differentiable
        x, incoming, seen = probe.x.clone(), probe.grad.clone(), self.as_it_stands(layer, probe)
        steady = {name: value for name, value in probe.filled.items() if name not in self.traits.moving}
        before = layer.snapshot(steady)
        try:
            results = how(layer, probe, grad)
        except RuntimeError as error:
            if "in-place operation" in str(error) and how is call:
                raise Mismatch(
                    one_line(error), cause="an operand is changed in place", cure=_UNCHANGED
                ) from error
            raise
        changed = [
            name
            for name, a, b in (("input", x, probe.x), ("incoming gradient", incoming, probe.grad))
            if not is_same(a, b)
        ]
        for name in changed + sorted(differing(before, layer.snapshot(steady))):
            cause = f"the {name} is changed in place"
            raise Mismatch(f"the {name} is different after the call", cause=cause, cure=_UNCHANGED)
        # torch updates statistics out of sight of the rounding noise, so long sums would have no bound.
        if not self.standard.is_self and how is call and probe.x.numel() <= _SMALL_INPUT:
            moving = {name: value for name, value in seen.moved.items() if name in self.traits.moving}
            results |= {after_call(name): t for name, t in layer.snapshot(moving).items() if is_real(t)}
        self.judge(layer, seen, results)
        return results

    def as_it_stands(self, layer: Layer, probe: Probe) -> Probe:
        """The probe with the state that earlier calls have moved, from which the reference must start too."""
        names = self.traits.moving | (probe.copied.keys() - self.traits.switched)
        now = layer.snapshot({name: value for name, value in probe.state.items() if name in names})
        if not self.traits.moving and not differing(now, probe.state):
            return probe
        return replace(probe, moved=now)

    def verify_rows(self, layer: Layer, probe: Probe, rows: list[int], grad: bool = True) -> None:
        """The reference sees just these rows, and only they send a gradient into the layer."""
        self.load(layer, probe)
        part, whole = (
            self.as_it_stands(layer, probe).rows(rows),
            replace(probe, grad=torch.zeros_like(probe.grad)),
        )
        whole.grad[rows] = part.grad
        results = call(layer, replace(whole, x=whole.x.clone()), grad and self.traits.differentiable)
        for name in OUTPUT, GRAD_INPUT:
            if isinstance(value := results.get(name), Tensor) and value.shape[:1] == probe.x.shape[:1]:
                results[name] = value[rows]
        try:
            self.judge(layer, part, results)
        except Mismatch as mismatch:  # a diagnosis would take these few rows for the batch
            raise Mismatch(f"among rows {rows}, {mismatch}", cause=mismatch.cause) from None

    def judge(self, layer: Layer, probe: Probe, results: Results) -> None:
        training = layer.module.training
        wanted = probe.wanted(results)
        if self.traits.merges and not training:  # a merged adapter is out of the graph
            wanted = [name for name in wanted if name in (OUTPUT, GRAD_INPUT)]
        expectations = self._expectations(probe, wanted, training)
        if self.whole_bound:
            self.unjudged |= {
                name
                for name, expected in expectations.whole().items()
                if expected.tolerance is not None and expected.tolerance.isfinite().double().mean() < 0.5
            }
        self.worst = max(self.worst, judge(probe, {name: results[name] for name in wanted}, expectations))

    def _expectations(self, probe: Probe, wanted: list[str], training: bool) -> Expectations:
        """The last ones serve again for the same probe, in any mode that must give the same results."""
        mode = self.traits.same_in_eval or training
        if self._last and self._last[:2] == (probe, mode) and set(wanted) <= self._last[2].current.keys():
            return self._last[2]
        self._last = probe, mode, self.standard.oracle.expect(probe, wanted, training)
        return self._last[2]

    def _unswitched(self, probe: Probe) -> dict[str, Tensor]:
        return {name: value for name, value in probe.state.items() if name not in self.traits.switched}
