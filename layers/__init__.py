"""The subjects: each way of writing a fully connected layer, and conversions between them."""

from linearbench.layers.broadcast import BroadcastLinear
from linearbench.layers.conv_1x1 import PointwiseConvLinear
from linearbench.layers.conv_1x1_nhwc import ChannelsLastConvLinear
from linearbench.layers.conv_full import FullKernelConvLinear
from linearbench.layers.formulations import FORMULATIONS
from linearbench.layers.fused.functional import broadcast_reduce, execution_path
from linearbench.layers.fused.fusing import fuse
from linearbench.layers.fused.modules import BroadcastReduce, FusedLinear
from linearbench.layers.replace import Replacement, replace_linears
from linearbench.layers.to_conv import to_conv2d, to_fully_convolutional

__all__ = [
    "FORMULATIONS",
    "BroadcastLinear",
    "BroadcastReduce",
    "ChannelsLastConvLinear",
    "FullKernelConvLinear",
    "FusedLinear",
    "PointwiseConvLinear",
    "Replacement",
    "broadcast_reduce",
    "execution_path",
    "fuse",
    "replace_linears",
    "to_conv2d",
    "to_fully_convolutional",
]
