"""What every trial works with: a subject, an oracle, and probes of one dtype on one device."""

from dataclasses import replace

import torch
from torch import Tensor

from linearbench.agreement.calls import Results, call
from linearbench.agreement.judging import Mismatch, judge
from linearbench.agreement.oracles import Oracle
from linearbench.agreement.probes import Probe, Probes, Shape
from linearbench.errors import UsageError, one_line
from linearbench.subjects.subject import Layer, Subject


class Limited(Exception):
    """The layer takes less, or more, than the reference does, but gives no wrong value."""


def shared_bias(layer: Subject, reference: Subject) -> bool:
    """Whether the two are compared with a bias: only if both have one."""
    if layer.bias_name and reference.bias_name:
        return True
    for own, other in ((layer, reference), (reference, layer)):
        if not own.bias_is_optional:
            raise UsageError(
                f"cannot match the parameters: {own.name} always has a bias and {other.name} has none"
            )
    return False


class Examiner:
    def __init__(
        self, subject: Subject, oracle: Oracle, bias: bool, device: str, dtype: torch.dtype, seed: int
    ):
        self.subject, self.oracle, self.bias, self.device, self.dtype = subject, oracle, bias, device, dtype
        self.probes = Probes(dtype, device, seed)
        self.worst = 0.0  # error over bound

    def build(self, shape: Shape, bias: bool = True) -> Layer:
        return self.subject.build(
            shape.in_features, shape.out_features, bias and self.bias, self.device, self.dtype
        )

    def sharp(self, shape: Shape) -> Probe:
        """The dense probe that leaves an error the least room to hide in."""
        return self.probes.integers(shape) if self.oracle.is_linear else self.probes.off_kinks(shape)

    def new_rows(self, probe: Probe, shape: Shape) -> Probe:
        """Another input and incoming gradient for the same parameters."""
        # In a half type, integers are only exact beside the weight that they were made to cancel with.
        other = self.sharp(shape) if self.dtype.itemsize > 2 else self.probes.normal(shape)
        return replace(other, weight=probe.weight, bias=probe.bias)

    def fresh(self, shape: Shape, *probes: Probe, grad: bool = True) -> None:
        """Verify each probe on a newly built layer, so that no state comes into it."""
        for probe in probes:
            self.verify(self.build(shape), probe, grad=grad)

    def verify(self, layer: Layer, probe: Probe, *, grad: bool = True, load: bool = True) -> Results:
        """Call the layer, which must give the right values and leave its operands as they were."""
        if load:
            layer.load(probe.weight, probe.bias)
        before = probe.map(Tensor.clone)
        try:
            results = call(layer, probe, grad)
        except RuntimeError as error:
            if "in-place operation" in str(error):
                raise Mismatch(one_line(error), cause="an operand is changed in place") from error
            raise
        kept = {"input": (probe.x, before.x), "incoming gradient": (probe.grad, before.grad)}
        kept["weight"] = layer.matrix(layer.weight.detach()), before.weight
        if layer.bias is not None and before.bias is not None:
            kept["bias"] = layer.bias.detach().flatten(), before.bias
        for name, (now, then) in kept.items():
            if not (torch.equal(now, then) or torch.allclose(now, then, 0, 0, equal_nan=True)):
                raise Mismatch(
                    f"the {name} is different after the call", cause=f"the {name} is changed in place"
                )
        self.judge(layer, probe, results)
        return results

    def judge(self, layer: Layer, probe: Probe, results: Results) -> None:
        probe = probe if self.bias else replace(probe, bias=None)
        wanted = [name for name in probe.judged if name in results]
        expected = self.oracle.expect(probe, wanted, layer.module.training)
        self.worst = max(self.worst, judge(probe, results, expected))
