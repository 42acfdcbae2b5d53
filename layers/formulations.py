from torch import nn

from linearbench.layers.broadcast import BroadcastLinear
from linearbench.layers.conv_1x1 import PointwiseConvLinear
from linearbench.layers.conv_1x1_nhwc import ChannelsLastConvLinear
from linearbench.layers.conv_full import FullKernelConvLinear
from linearbench.layers.fused.modules import FusedLinear

FORMULATIONS: dict[str, type[nn.Linear]] = {
    "linear": nn.Linear,
    "broadcast": BroadcastLinear,
    "conv_full": FullKernelConvLinear,
    "conv_1x1": PointwiseConvLinear,
    "conv_1x1_nhwc": ChannelsLastConvLinear,
    "fused": FusedLinear,
}
