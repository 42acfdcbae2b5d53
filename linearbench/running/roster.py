"""The layers of a run: loaded once, and kept built while one setting is measured."""

import importlib.util
from functools import cache
from typing import Any

import torch
from torch import Tensor

from linearbench.agreement.at_shape import ShapeCheck, is_affordable
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.filling import Builder
from linearbench.agreement.judging import Mismatch, NoReference
from linearbench.agreement.probes import Probe, Shape
from linearbench.agreement.standard import Standard
from linearbench.agreement.trials import trials
from linearbench.layers import FORMULATIONS
from linearbench.measure import machine
from linearbench.measure.presets import PRESETS
from linearbench.measure.steps import Step, layer_step, share_equal_parameters, share_weights
from linearbench.results.case import SELF, Case
from linearbench.results.notes import NOT_LINEAR_HINT
from linearbench.results.properties import Property
from linearbench.running.lineup import Lineup
from linearbench.running.run_job import RunJob
from linearbench.running.supervisor import Activity, Send
from linearbench.subjects.layer import Layer
from linearbench.subjects.loading import source_digest
from linearbench.subjects.sources import Sources


class Roster:
    def __init__(self, job: RunJob, send: Send):
        self._options = options = job.options
        devices, self.sources = machine.devices(options.devices), Sources()

        def begin(name: str) -> None:
            self.sources.look()
            send(Activity(name))

        lost = job.lost_while_loading()
        self._lineup = lineup = Lineup(job, begin)
        self.layer_files = {
            name: digest for spec, name in lineup.specs.items() if (digest := source_digest(spec))
        }
        self.descriptions = dict.fromkeys(FORMULATIONS, "") | lineup.descriptions()
        self.cases = options.cases(
            list(FORMULATIONS),
            devices,
            machine.all_cores(),
            lambda case: lineup.adapt(case) if _can_run(case) else (),
        )
        for case in self.cases:
            if not {case.layer, case.reference} & lost:
                lineup.standard(case)
        self._kept: dict[Any, Any] = {}  # the layers and data of one setting
        self._last_check: tuple[Any, ShapeCheck] | None = None
        self._gradient_fault = cache(self._differences)

    def release(self) -> None:
        """Let go of one setting's tensors before the next begins."""
        self._kept, self._last_check = {}, None

    def labels(self, case: Case) -> dict[str, Any]:
        """What a row must say of a layer that is not just another form of its reference."""
        standard = self._lineup.standard(case)
        labels = {"checked_against": SELF} if self._lineup.has_own_formula(case) else {}
        return labels | ({} if standard.reference.has_one_weight else {"one_product": False})

    def state_elements(self, case: Case) -> float:
        return self._lineup.standard(case).elements(_shape(case)._replace(batch=0))

    def why_no_backward(self, case: Case) -> str:
        traits = self._lineup.standard(case).traits
        if traits.train.coupled and case.rows == 1:
            try:
                self.steps(case._replace(mode="backward"))[0].prepare()
            except ValueError:  # as BatchNorm raises
                return "it cannot train on one row"
        return "" if traits.differentiable else "it gives no gradient"

    def check(self, case: Case) -> tuple[float | None, str]:
        """The worst error over its bound, and a note. Raises `Mismatch` if the layer is wrong."""
        small = self._lineup.standard(case)
        standard = small.as_given if is_affordable(small.as_given, _shape(case)) else small
        layer = self._built(standard.build, case)
        for parameter in layer.module.parameters() if standard.oracle.is_linear else ():
            parameter.data = torch.empty_like(parameter)  # the probes must not go into shared buffers
        key = _data_key(standard, case), case.batch, case.needs_grad
        if not self._last_check or self._last_check[0] != key:
            self._last_check = None  # first, so that two are never held
            self._last_check = (
                key,
                ShapeCheck(self._examiner(standard, case), _shape(case), case.needs_grad),
            )
        try:
            share, note = self._last_check[1].run(layer)
        except Mismatch as mismatch:
            is_unasked = not self._lineup.held_to and standard.reference_name == "linear"
            raise Mismatch(f"{mismatch}; {NOT_LINEAR_HINT}" if is_unasked else str(mismatch)) from None
        if case.needs_grad and (fault := self._gradient_fault(small, case.device)):
            if not standard.traits.rounds:
                raise Mismatch(f"{fault.cause}: {fault}; {fault.cure}")
            note = "its gradients are not the true ones, as is usual for a layer that rounds"
        return share, note or ("it was checked on a smaller input" if standard.given else "")

    def steps(self, case: Case, paired: bool = False, turn: int = 0) -> list[Step]:
        """The layer's step and, if `paired`, its reference's: on the same data if they take the same."""
        standard, partner = self._lineup.standard(case).as_given, case._replace(layer=case.reference)
        builds = [standard.build]
        if paired and standard.reference_name == case.reference and not standard.is_self:
            builds.append(standard.build_reference)
        elif paired and _take_the_same(standard, other := self._lineup.standard(partner).as_given):
            builds.append(other.build)
        elif paired:
            # Each gets new buffers, and the first to ask must not always get the luckier ones.
            order = -1 if turn // 2 % 2 else 1
            steps = [step for own in (case, partner)[::order] for step in self.steps(own)][::order]
            if not (standard.traits.moving or other.traits.moving):
                share_equal_parameters(self._built(standard.build, case), self._built(other.build, case))
            return steps
        layers = [self._built(build, case) for build in builds]
        exam = self._examiner(standard, case)
        if (key := _data_key(standard, case)) not in self._kept:
            # A pool of rows: drawing new ones for each visit would take longer than the visit.
            self._kept[key] = exam.normal(_shape(case)._replace(batch=8 if standard.layer.example else 257))
        pool = self._kept[key]
        for layer in layers:
            layer.enter()
            layer.module.train(case.needs_grad)
            if not exam.is_linear:
                _load_fresh(exam, layer, pool)
        if exam.is_linear:
            share_weights(pool.filled, *layers)
        x, grad = _rows(exam, pool, _shape(case))
        return [layer_step(layer, x, grad, case.mode) for layer in layers]

    def _built(self, build: Builder, case: Case) -> Layer:
        key = (
            build.subject.name,
            build.bias,
            build.subject.slots is None,
            build.subject.on_channels,
            case.setting,
        )
        if key not in self._kept:
            self._kept[key] = build(
                (case.in_features, case.out_features), case.device, getattr(torch, case.dtype)
            )
        return self._kept[key]

    def _examiner(self, standard: Standard, case: Case) -> Examiner:
        return Examiner(standard, case.device, getattr(torch, case.dtype), self._options.seed)

    def _differences(self, standard: Standard, device: str) -> Mismatch | None:
        """A copy of the layer has the same backward, so only finite differences show a wrong one."""
        surrogate = self._options.surrogate_gradients or PRESETS[self._options.preset].surrogate_gradients
        every = trials(standard, 0, surrogate) if standard.is_self else ()
        for trial in [trial for trial in every if trial.topic == Property.DIFFERENCES][:1]:
            try:
                trial.run(Examiner(standard, device, standard.layer.dtype, self._options.seed))
            except Mismatch as mismatch:
                return mismatch
            except NoReference:
                break
        return None


def _data_key(standard: Standard, case: Case) -> tuple[Any, ...]:
    """Equal for layers that take the same probes."""
    shared = standard.oracle.is_linear and not standard.layer.example
    return standard.build.bias if shared else standard, case.setting


def _take_the_same(one: Standard, other: Standard) -> bool:
    return one.oracle.is_linear and other.oracle.is_linear and one.build.bias == other.build.bias


def _shape(case: Case) -> Shape:
    return Shape(case.batch, case.in_features, case.out_features)


def _load_fresh(exam: Examiner, layer: Layer, pool: Probe) -> None:
    """Not into shared buffers, since such a layer may write to its state."""
    for name, tensor in layer.tensors.items():
        if name in pool.filled:
            tensor.data = tensor.data.clone()
    exam.load(layer, pool)


def _rows(exam: Examiner, pool: Probe, shape: Shape) -> tuple[Tensor, Tensor]:
    rows = torch.arange(shape.batch, device=exam.device) % len(pool.x)
    has_batch = pool.grad.shape[:1] == pool.x.shape[:1]
    return pool.x.index_select(0, rows), pool.grad.index_select(0, rows) if has_batch else exam.normal(
        shape
    ).grad


def _can_run(case: Case) -> bool:
    """Two peers of the `kernels` preset need a library, which serves only the CPU."""
    if case.layer == "tropical_max_plus":
        return case.device == "cpu" and importlib.util.find_spec("tropical_gemm") is not None
    if case.layer == "packed_product":
        return case.device == "cpu" and torch.backends.mkldnn.is_available()
    return True
