"""The layers of a run: loaded once, and kept built while one setting is measured."""

import importlib.util
from collections.abc import Callable
from functools import cache, lru_cache

import torch
from torch import Tensor

from linearbench.agreement.at_shape import ShapeCheck
from linearbench.agreement.examiner import Examiner, shared_bias
from linearbench.agreement.oracles import oracle_for
from linearbench.agreement.probes import Probe, Probes, Shape
from linearbench.benchmarks.job import Activity, Job
from linearbench.layers import FORMULATIONS
from linearbench.measure import machine
from linearbench.measure.steps import Step, layer_step, share_weights
from linearbench.results.case import Case, Setting
from linearbench.subjects.loading import source_digest
from linearbench.subjects.sources import Sources
from linearbench.subjects.subject import Layer, Subject, subject


class Roster:
    def __init__(self, job: Job, announce: Callable[[Activity], None]):
        self._options = options = job.options
        specs = options.specs(list(FORMULATIONS))
        cases = options.cases(list(FORMULATIONS), machine.devices(options.devices), machine.all_cores())
        self.cases = [case for case in cases if _is_installed(case.layer)]
        self.names = list(dict.fromkeys([*FORMULATIONS, *specs.values()]))
        self.sources = Sources()
        self.layer_files = {name: digest for spec, name in specs.items() if (digest := source_digest(spec))}
        self._subjects: dict[str, Subject] = {}
        unloadable = {
            casualty.activity.layer for casualty in job.casualties if casualty.activity.case is None
        }
        for spec, name in specs.items():
            if name not in unloadable:
                announce(Activity(name, None))
                self._subjects[name] = subject(spec, name)
                self.sources.look()
        pairs = {
            (case.layer, case.reference)
            for case in self.cases
            if not {case.layer, case.reference} & unloadable
        }
        self._bias = {pair: shared_bias(*(self._subjects[name] for name in pair)) for pair in pairs}
        self._oracles = {}
        for name in {reference for _, reference in pairs}:
            announce(Activity(name, None))
            self._oracles[name] = oracle_for(self._subjects[name], options.tf32)
        self._build, self._data = cache(self._build_layer), cache(self._random_data)
        self._shape_check = lru_cache(maxsize=1)(self._new_shape_check)

    def release(self) -> None:
        """Let go of one setting's tensors before the next begins."""
        for cached in (self._build, self._data, self._shape_check):
            cached.cache_clear()

    def check(self, case: Case) -> tuple[float | None, str]:
        bias = self._bias[case.layer, case.reference]
        check = self._shape_check(case.setting, case.batch, case.needs_grad, bias)
        layer = self._build(case.layer, case.setting, bias)
        for parameter in layer.parameters:  # the probes must not go into shared buffers
            parameter.data = torch.empty_like(parameter)
        return check.run(layer)

    def steps(self, case: Case, *names: str) -> list[Step]:
        """A step for each named layer, all on the same random data in fresh buffers."""
        bias = self._bias[case.layer, case.reference]
        layers = [self._build(name, case.setting, bias) for name in names]
        parameters, (x, grad) = self._data(case.setting), self._rows(case)
        share_weights(parameters.weight, parameters.bias, *layers)
        return [layer_step(layer, x, grad, case.mode) for layer in layers]

    def _rows(self, case: Case) -> tuple[Tensor, Tensor]:
        pool = self._data(case.setting)
        rows = torch.arange(case.batch, device=case.device) % len(pool.x)
        return pool.x.index_select(0, rows), pool.grad.index_select(0, rows)

    def _random_data(self, setting: Setting) -> Probe:
        """A pool of rows: drawing new ones for each visit would take longer than the visit."""
        probes = Probes(getattr(torch, setting.dtype), setting.device, self._options.seed)
        return probes.normal(Shape(257, setting.in_features, setting.out_features))

    def _build_layer(self, name: str, setting: Setting, bias: bool) -> Layer:
        sizes = setting.in_features, setting.out_features
        return self._subjects[name].build(*sizes, bias, setting.device, getattr(torch, setting.dtype))

    def _new_shape_check(self, setting: Setting, batch: int, grad: bool, bias: bool) -> ShapeCheck:
        reference, dtype = self._subjects[setting.reference], getattr(torch, setting.dtype)
        exam = Examiner(
            reference, self._oracles[setting.reference], bias, setting.device, dtype, self._options.seed
        )
        return ShapeCheck(exam, Shape(batch, setting.in_features, setting.out_features), grad)


def _is_installed(layer: str) -> bool:
    return layer != "tropical_max_plus" or importlib.util.find_spec("tropical_gemm") is not None
