from torch import Tensor
from torch.nn import functional

from linearbench.layers.base import ConvFormulation


class FullKernelConvLinear(ConvFormulation):
    """A row is a 1 x H x W image, and each output has one H x W kernel that covers it."""

    @staticmethod
    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        height, width = squarest(int(weight.shape[1]))
        images = x.reshape(-1, 1, height, width)
        kernels = weight.reshape(-1, 1, height, width)
        return functional.conv2d(images, kernels, bias).flatten(1)  # from (batch, out, 1, 1)


def squarest(area: int) -> tuple[int, int]:
    """The factors of `area` that are closest to each other: 1 x n for a prime."""
    height = int(area**0.5)
    while area % height:
        height -= 1
    return height, area // height
