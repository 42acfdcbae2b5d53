"""The short check that a case must pass, on its own shape, before it is timed."""

from functools import cache

from linearbench.agreement.backends import inexact_backend
from linearbench.agreement.calls import call
from linearbench.agreement.diagnosis import likely_cause
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.judging import Mismatch, NoReference, judge
from linearbench.agreement.probes import Probe, Probes, Shape
from linearbench.agreement.standard import Standard
from linearbench.subjects.layer import Layer

# How many elements the reference may write.
_WHOLE_BATCH_ELEMENTS, _FEW_ROWS_ELEMENTS = 3 * 10**6, 2 * 10**7


class ShapeCheck:
    """With the linear oracle, the right values are worked out once for all the layers at one shape."""

    def __init__(self, exam: Examiner, shape: Shape, grad: bool):
        self._exam, self._shape, self._grad = exam, shape, grad
        self._probes = [exam.normal(shape)]
        self._probes[:0] = [exam.sharp(shape)] if exam.is_linear else exam.integers(shape)
        if exam.is_linear and exam.dtype.itemsize > 2:
            # In a wide layer the integers are too small, and the bound too wide, to show TF32.
            self._probes.append(exam.draw(Probes.significand, shape, "weight", False))
        self._expect = cache(exam.standard.oracle.expect)

    def run(self, layer: Layer) -> tuple[float | None, str]:
        """The worst error over its bound, and a note. Raises `Mismatch` if the layer is wrong."""
        layer.module.train(self._grad and self._exam.standard.trains)
        try:
            worst = self.attempt(layer)
            return worst if self._exam.is_linear else None, ""  # else only a part of the bound is known
        except NoReference as error:
            call(layer, self._probes[0], self._grad)  # its own error says more
            raise NoReference(f"the reference gives no answer here: {error}") from error
        except Mismatch as mismatch:
            if not mismatch.evidence:
                raise
            if backend := inexact_backend(lambda: self.attempt(layer), self._exam.device):
                return None, f"{backend} is inexact here: {mismatch}"
            cause = likely_cause(mismatch.evidence, self._exam.standard)
            raise Mismatch(f"{cause}: {mismatch}" if cause else str(mismatch)) from None
        finally:
            layer.module.zero_grad()

    def attempt(self, layer: Layer) -> float:
        self._exam.worst = 0.0
        for probe in self._probes:
            (self._against_linear if self._exam.is_linear else self._against_module)(layer, probe)
        return self._exam.worst

    def _against_linear(self, layer: Layer, probe: Probe) -> None:
        layer.load(probe.state)
        results = call(layer, probe.having(x=probe.x.clone(), grad=probe.grad.clone()), self._grad)
        expectations = self._expect(probe, tuple(probe.wanted(results)))
        self._exam.worst = max(self._exam.worst, judge(probe, results, expectations))

    def _against_module(self, layer: Layer, probe: Probe) -> None:
        """The reference is slow, so of a large batch it sees a few rows."""
        exam, batch = self._exam, self._shape.batch
        habits = exam.traits.habits(layer.module.training)
        if batch == 1 or exam.standard.elements(self._shape) <= _WHOLE_BATCH_ELEMENTS:
            exam.verify(layer, probe, grad=self._grad)
        elif habits.row_wise and (habits.additive or not self._grad):
            is_heavy = exam.standard.elements(self._shape._replace(batch=3)) > _FEW_ROWS_ELEMENTS
            rows = [batch - 1] if is_heavy else list(dict.fromkeys([batch - 1, batch // 2, 0]))
            exam.verify_rows(layer, probe, rows, self._grad)
        else:  # no row stands alone, so the layer too gets a small batch
            few = min(batch, 4 if habits.coupled else 1)
            exam.verify(layer, exam.normal(self._shape._replace(batch=few)), grad=self._grad)


def is_affordable(standard: Standard, shape: Shape) -> bool:
    """Whether the reference can take one row at this shape in a few seconds."""
    return (
        standard.elements(shape._replace(batch=1)) - standard.elements(shape._replace(batch=0))
        <= _FEW_ROWS_ELEMENTS
    )


def on_the_given_input(exam: Examiner, shape: Shape) -> None:
    """A trial, for a layer whose other ones have a smaller input."""
    whole = Examiner(exam.standard.as_given, exam.device, exam.dtype, exam.seed)
    ShapeCheck(whole, shape, grad=True).attempt(whole.build(shape))
