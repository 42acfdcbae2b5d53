"""Hold a layer's derivatives to finite differences of its own float64 copy."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from linearbench.agreement.calls import forward
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Inexact, Limited, Mismatch, NoReference
from linearbench.agreement.probes import Probe, Shape
from linearbench.agreement.watchers import Float64
from linearbench.subjects.state import State, is_real, widen

# A step is a share of each operand's size. The coarser ones are for layers that compute in float32.
_STEPS = (1e-7, 1e-5, 1e-3, 1e-2)
# Half of float32's digits: a backward formula may leave out an epsilon, but no term.
_RESOLUTION = 2.0**-12
_NOT_FINITE = "a step has no finite derivative there, as sqrt at 0 or a branch of where that is not taken"
_INPUT, _INCOMING = "the input", "the incoming gradient"


class _Gap(NamedTuple):
    operand: str
    autograd: float
    difference: float


class _Objective:
    """One number, from a newly built copy of the layer: the output or the gradients, times fixed weights."""

    def __init__(self, exam: Examiner, probe: Probe, training: bool, order: int):
        self._exam, self._probe, self._training, self._order = exam, probe, training, order
        self._mode: Callable[[], object] = Float64
        self.is_wide = True

    def leaves(self) -> tuple[State, State]:
        """Each operand, and autograd's derivative in it. Float64 is given up as far as the layer needs."""
        for self._mode, self.is_wide in (Float64, True), (nullcontext, True), (nullcontext, False):
            try:
                _, leaves = self._run({}, differentiate=True)
            except Limited:
                raise
            except Exception as error:
                failure = error
                continue
            found = {
                name: torch.zeros_like(t) if t.grad is None else t.grad.to_dense()
                for name, t in leaves.items()
            }
            return {name: t.detach().double() for name, t in leaves.items()}, found
        raise failure

    def slope(self, direction: State, step: float) -> float:
        ahead, behind = (self._run({n: s * step * d for n, d in direction.items()})[0] for s in (1, -1))
        return (ahead - behind).sum().item() / (2 * step)

    def _run(self, shifts: State, differentiate: bool = False) -> tuple[Tensor, State]:
        probe = self._probe.map(Tensor.double if self.is_wide else Tensor.clone)
        layer = self._exam.standard.build(probe.widths, self._exam.device, probe.dtype)
        layer.load(probe.state)
        if self.is_wide:
            widen(layer.module, torch.float16 if self._mode is Float64 else probe.dtype)
        x, grad = probe.x.clone(), probe.grad.clone()
        # A parameter that the call overwrites, as a norm constraint does, has no slope of its own.
        free = {name: t for name, t in layer.trainable.items() if name not in self._exam.traits.moving}
        wrt = {
            name: tensor.requires_grad_() for name, tensor in ({_INPUT: x} | free).items() if is_real(tensor)
        }
        leaves = wrt | ({_INCOMING: grad.requires_grad_()} if self._order == 2 else {})
        for name, shift in shifts.items():
            leaves[name].data += shift
        with self._mode(), torch.compiler.set_stance("force_eager"):  # type: ignore[attr-defined]
            layer.module.train(self._training)
            terms = (forward(layer, probe, x) * grad).flatten()
            if self._order == 2:
                terms = _weighed_gradients(terms, wrt)
            if differentiate and terms.requires_grad:
                terms.sum().backward()
        return terms.detach().double(), leaves


def _weighed_gradients(terms: Tensor, wrt: State) -> Tensor:
    gradients = torch.autograd.grad(terms.sum(), list(wrt.values()), create_graph=True, allow_unused=True)
    parts: list[Tensor] = []
    for name, gradient in zip(wrt, gradients, strict=True):
        if gradient is not None and gradient.any():
            if not gradient.requires_grad:
                raise Limited(f"the gradient of {name} cannot be differentiated again")
            weights = (
                torch.arange(gradient.numel(), device=gradient.device).add(len(parts)).square().double().sin()
            )
            parts.append(gradient.to_dense().flatten() * weights)
    return torch.cat(parts) if parts else terms * 0


def first_derivatives(exam: Examiner, shape: Shape, training: bool) -> None:
    if gap := _confirmed_gap(exam, shape, training, 1):
        rounds = exam.traits.rounds
        raise Mismatch(
            f"along one direction in {gap.operand}, autograd's slope is {gap.autograd:.6g}, "
            f"and the output's is {gap.difference:.6g}",
            cause="it rounds, and passes gradients straight through" if rounds else _cause(gap),
            cure="if a straight-through or detached term is meant, add --surrogate-gradients"
            + ("" if rounds else "; otherwise correct the backward formula"),
        )


def second_derivatives(exam: Examiner, shape: Shape, training: bool) -> None:
    if exam.standard.is_self and _confirmed_gap(exam, shape, training, 1):
        raise NoReference("the first derivatives are not the true ones")
    if gap := _confirmed_gap(exam, shape, training, 2):
        message = (
            f"along one direction in {gap.operand}, autograd's slope of the gradients is {gap.autograd:.6g}, "
            f"and their real slope is {gap.difference:.6g}"
        )
        with _PlainWeightNorm() as mode:
            if not _confirmed_gap(exam, shape, training, 2) and mode.was_used:
                cause = "torch's fused weight_norm has wrong second derivatives; the layer is right"
                raise Inexact(message, cause, "if you need them, write g * v / v.norm(dim=1, keepdim=True)")
        raise Mismatch(message, cause=_NOT_FINITE if math.isnan(gap.autograd) else "")


class _PlainWeightNorm(TorchFunctionMode):
    was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "_weight_norm":
            return func(*args, **(kwargs or {}))
        self.was_used, (v, g, *rest) = True, args
        return v * (g / torch.norm_except_dim(v, 2, *rest, **(kwargs or {})))


def _cause(gap: _Gap) -> str:
    if math.isnan(gap.autograd):
        return _NOT_FINITE
    if not gap.autograd:
        return f"{gap.operand} gets no gradient, though the output depends on it"
    return f"the gradient of {gap.operand} lacks a term or has a wrong factor"


def _confirmed_gap(exam: Examiner, shape: Shape, training: bool, order: int) -> _Gap | None:
    """A kink may lie at one random point, but not at two."""
    gaps, judged = [], False
    for attempt in range(5):
        objective = _Objective(exam, exam.normal(shape), training, order)
        gap, is_clear = _gap(objective, torch.Generator().manual_seed(exam.seed + attempt))
        if gap:
            gaps.append(gap)
        elif is_clear and not gaps:
            return None
        judged |= is_clear
        if len(gaps) == 2:
            return gaps[0]
    if judged:
        return None
    raise NoReference("its output is too rough for finite differences")


def _gap(objective: _Objective, random: torch.Generator) -> tuple[_Gap | None, bool]:
    """A derivative that is wrong, if one is, and whether each could be judged."""
    values, gradients = objective.leaves()
    if not values:
        raise NoReference("nothing takes a gradient")
    directions = {}
    for name, value in values.items():
        if not gradients[name].isfinite().all():
            return _Gap(name, math.nan, objective.slope({name: value}, _STEPS[0])), True
        draws = torch.randn(value.shape, generator=random, dtype=torch.float64).to(value.device)
        directions[name] = (value.abs() + value.abs().mean()) * draws
    terms = {name: gradients[name] * direction for name, direction in directions.items()}
    # All at once, in one fine step: nearly every honest layer is done here.
    total = sum(term.sum().item() for term in terms.values())
    smallest = min((size for term in terms.values() if (size := term.norm().item())), default=0)
    if abs(objective.slope(directions, _STEPS[0]) - total) <= _RESOLUTION * smallest / 16:
        return None, True
    largest, is_clear = max(term.norm().item() for term in terms.values()), True
    for name, term in terms.items():
        size, autograd = max(term.norm().item(), _RESOLUTION * largest), term.sum().item()
        if not (steady := _steady_slope(objective, {name: directions[name]}, size)):
            is_clear = False
        elif abs(steady[0] - autograd) > steady[1]:
            return _Gap(name, autograd, steady[0]), True
    return None, is_clear


def _steady_slope(objective: _Objective, direction: State, size: float) -> tuple[float, float] | None:
    """From the finest step at which it is steady, and how far autograd's may lie from it."""
    was_flat = False
    for step in _STEPS:
        slopes = [objective.slope(direction, step * share) for share in (1, 0.6, 0.35)]
        slope, spread = median(slopes), max(slopes) - min(slopes)
        allowed = _RESOLUTION * max(size, abs(slope))
        if not any(slopes):  # a staircase, or else a step that is lost in float32
            was_flat = True
        elif 8 * spread <= allowed * (1 if step == _STEPS[0] else 16):
            return slope, allowed + 16 * spread
    return (0.0, _RESOLUTION * size) if not any(slopes) or (was_flat and objective.is_wide) else None
