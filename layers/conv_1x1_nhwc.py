from torch import Tensor
from torch.nn import functional

from linearbench.layers.base import ConvFormulation


class ChannelsLastConvLinear(ConvFormulation):
    """The rows are the pixels of one channels-last image, and the kernel is 1 x 1."""

    @staticmethod
    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        batch, in_features = x.shape
        image = x.reshape(1, batch, 1, in_features).permute(0, 3, 1, 2)  # (1, in, batch, 1), no copy
        kernels = weight.reshape(*weight.shape, 1, 1)
        return functional.conv2d(image, kernels, bias).permute(0, 2, 3, 1).reshape(batch, -1)
