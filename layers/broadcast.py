from torch import Tensor

from linearbench.layers.base import Formulation


class BroadcastLinear(Formulation):
    """Multiply into a batch x out x in tensor, then sum its last axis."""

    @staticmethod
    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        products = x.unsqueeze(1) * weight  # (batch, out, in)
        y = products.sum(-1)
        return y if bias is None else y + bias
