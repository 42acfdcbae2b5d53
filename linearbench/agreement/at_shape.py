"""The short check that a case must pass, on its own shape, before it is timed."""

from dataclasses import replace

import torch

from linearbench.agreement.backends import inexact_backend
from linearbench.agreement.calls import call
from linearbench.agreement.diagnosis import likely_cause
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Mismatch, judge
from linearbench.agreement.oracles import Expected
from linearbench.agreement.probes import GRAD_INPUT, OUTPUT, Probe, Shape
from linearbench.subjects.subject import Layer

_WHOLE_BATCH_PRODUCTS = 1 << 24


class ShapeCheck:
    """Probes and their right values, worked out once for all the layers at one shape."""

    def __init__(self, exam: Examiner, shape: Shape, grad: bool):
        self._oracle = exam.oracle
        self._grad, self._rows = grad, torch.arange(shape.batch)
        probes = [exam.sharp(shape), exam.probes.normal(shape)]
        products = shape.batch * shape.in_features * shape.out_features
        if exam.oracle.is_linear and exam.dtype.itemsize > 2:
            # In a wide layer the integers are too small, and the bound too wide, to show TF32.
            probes.append(exam.probes.significand(shape, "weight", spread=False))
        elif not exam.oracle.is_linear and products > _WHOLE_BATCH_PRODUCTS:
            self._rows = torch.tensor(sorted({0, shape.batch // 2, shape.batch - 1}))
        self._cases: list[tuple[Probe, Probe, dict[str, Expected]]] = []
        for probe in probes:
            whole, part = self._on_rows(probe if exam.bias else replace(probe, bias=None))
            self._cases.append((whole, part, exam.oracle.expect(part, probe.judged if grad else [OUTPUT])))

    def _on_rows(self, probe: Probe) -> tuple[Probe, Probe]:
        """A slow reference sees a few rows, and only those send a gradient into the layer."""
        if len(self._rows) == len(probe.x):
            return probe, probe
        grad = torch.zeros_like(probe.grad)
        grad[self._rows] = probe.grad[self._rows]
        return replace(probe, grad=grad), replace(probe, x=probe.x[self._rows], grad=grad[self._rows])

    def run(self, layer: Layer) -> tuple[float | None, str]:
        """The worst error over its bound, and a note. Raises `Mismatch` if the layer is wrong."""
        try:
            return self._attempt(layer), ""
        except Mismatch as mismatch:
            if not mismatch.evidence:
                raise
            if backend := inexact_backend(lambda: self._attempt(layer), str(layer.weight.device)):
                return None, f"{backend} is inexact here: {mismatch}"
            cause = likely_cause(mismatch.evidence, self._oracle)
            raise Mismatch(f"{cause}: {mismatch}" if cause else str(mismatch)) from None

    def _attempt(self, layer: Layer) -> float:
        worst = 0.0
        for whole, part, expected in self._cases:
            layer.load(whole.weight, whole.bias)
            results = call(layer, replace(whole, x=whole.x.clone(), grad=whole.grad.clone()), self._grad)
            for name in (OUTPUT, GRAD_INPUT) if part is not whole else ():
                if (
                    isinstance(value := results.get(name), torch.Tensor)
                    and value.shape[:1] == whole.x.shape[:1]
                ):
                    results[name] = value[self._rows]
            worst = max(worst, judge(part, results, expected))
        layer.module.zero_grad()
        return worst
