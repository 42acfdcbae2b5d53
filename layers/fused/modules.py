import torch
from torch import Tensor, nn

from linearbench.kernels.formula import Op
from linearbench.layers.base import Formulation
from linearbench.layers.fused.functional import broadcast_reduce, check_op, fused
from linearbench.layers.fused.inference import inferred


class FusedLinear(Formulation):
    """The broadcast multiply and sum in one kernel, with no batch x out x in tensor."""

    def _at_once(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        is_own = type(self).compute is FusedLinear.compute
        return inferred(x, weight, bias) if is_own and not torch.compiler.is_compiling() else None

    @staticmethod
    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.is_complex():
            # The kernels are real: [re, im] . [re, -im] and [re, im] . [im, re].
            rows = torch.cat([x.real, x.imag], 1)
            halves = torch.cat([weight.real, -weight.imag], 1), torch.cat([weight.imag, weight.real], 1)
            y = torch.complex(*(fused(rows, half, None, "product", "sum")[0] for half in halves))
            return y if bias is None else y + bias
        return fused(x, weight, bias, "product", "sum")[0]

    @staticmethod
    def widens(x: Tensor) -> bool:
        return False  # the kernels read half types as they are stored, and add in float32


class BroadcastReduce(nn.Module):
    """y[..., j] = reduce over k of op(x[..., k], weight[j, k]), plus bias[j].

    It has `nn.Linear`'s parameters but is no subclass of it, since it computes something else.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        op: str | Op,
        reduce: str = "sum",
    ):
        super().__init__()
        check_op(op, reduce)
        self.in_features, self.out_features, self.op, self.reduce = in_features, out_features, op, reduce
        linear = nn.Linear(in_features, out_features, bias, device, dtype)
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)
        self.bias: nn.Parameter | None

    reset_parameters = nn.Linear.reset_parameters

    def forward(self, input: Tensor) -> Tensor:
        return broadcast_reduce(input, self.weight, self.op, self.reduce, bias=self.bias)

    def extra_repr(self) -> str:
        sizes = (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )
        return f"{sizes}, op={getattr(self.op, '__name__', self.op)}, reduce={self.reduce}"
