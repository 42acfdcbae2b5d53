from torch import Tensor
from torch.nn import functional

from linearbench.layers.base import ConvFormulation


class PointwiseConvLinear(ConvFormulation):
    """A row is an in x 1 x 1 image, and the kernel is 1 x 1."""

    @staticmethod
    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        images = x.reshape(*x.shape, 1, 1)
        kernels = weight.reshape(*weight.shape, 1, 1)
        return functional.conv2d(images, kernels, bias).flatten(1)  # from (batch, out, 1, 1)
