"""Linear layers and classifier heads as real `nn.Conv2d` modules."""

import copy
import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from linearbench.layers.base import Formulation

# Modules that treat each element by itself, and so work on a feature map as they do on a vector.
_ELEMENTWISE = (
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU),
    *(nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Sigmoid, nn.Tanh, nn.Softplus),
)


def to_conv2d(linear: nn.Linear, input_shape: Sequence[int] | None = None) -> nn.Conv2d:
    """A convolution that gives `linear(image.flatten(1))` on images of `input_shape`, (C, H, W).

    Without a shape the kernel is 1 x 1. The parameters are copies.
    """
    shape = (linear.in_features, 1, 1) if input_shape is None else tuple(input_shape)
    if len(shape) != 3 or min(shape) < 1 or math.prod(shape) != linear.in_features:
        raise ValueError(f"input_shape must be (C, H, W) with C * H * W = {linear.in_features}, got {shape}")
    channels, height, width = shape
    # Made on the meta device, so that its initialisation draws no random numbers.
    conv = nn.Conv2d(channels, linear.out_features, (height, width), bias=False, device="meta")
    conv.weight = _copy(linear.weight, (linear.out_features, *shape))
    if linear.bias is not None:
        conv.bias = _copy(linear.bias, (linear.out_features,))
    return conv.train(linear.training)


def to_fully_convolutional(head: nn.Module, input_shape: Sequence[int]) -> nn.Sequential:
    """A classifier head as convolutions: the first with a full kernel, the rest 1 x 1.

    `input_shape` is the (C, H, W) feature map that the head was made for. The result maps
    (N, C, H + i, W + j) to (N, classes, 1 + i, 1 + j): the head's scores for each window.
    """
    converted: list[nn.Module] = []
    shape: Sequence[int] | None = input_shape
    for module in _steps(head):
        if isinstance(module, nn.Linear) and type(module).forward in (nn.Linear.forward, Formulation.forward):
            converted.append(to_conv2d(module, shape))
            shape = None
        elif type(module) in _ELEMENTWISE:
            converted.append(copy.deepcopy(module))
        elif isinstance(module, nn.Softmax | nn.LogSoftmax) and shape is None and module.dim in (1, -1, None):
            converted.append(type(module)(dim=1))
        elif isinstance(module, nn.BatchNorm1d) and shape is None:
            converted.append(_batch_norm_2d(module))
        elif not (isinstance(module, nn.Flatten) or _pools_to(module, shape)):
            raise ValueError(
                f"cannot slide {type(module).__name__} over a feature map: pass only the head, an "
                "nn.Sequential of Flatten, Linear, BatchNorm1d, activations, Dropout and Softmax"
            )
    if shape is not None:
        raise ValueError("the head has no Linear layer")
    result = nn.Sequential(*converted)
    result.training = head.training
    return result


def _steps(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for child in module:
            yield from _steps(child)
    else:
        yield module


def _pools_to(module: nn.Module, shape: Sequence[int] | None) -> bool:
    """Pooling to the window's own size does nothing to a window, but would shrink a larger map."""
    if shape is None or not isinstance(module, nn.AdaptiveAvgPool2d):
        return False
    size = module.output_size
    return (tuple(size) if isinstance(size, Sequence) else (size, size)) == tuple(shape[1:])


def _batch_norm_2d(norm: nn.BatchNorm1d) -> nn.BatchNorm2d:
    if not norm.track_running_stats:
        raise ValueError("cannot slide a BatchNorm1d that has no running statistics over a feature map")
    result = nn.BatchNorm2d(norm.num_features, norm.eps, norm.momentum, norm.affine)
    result.load_state_dict(copy.deepcopy(norm.state_dict()), assign=True)
    return result.train(norm.training)


def _copy(tensor: torch.Tensor, shape: tuple[int, ...]) -> nn.Parameter:
    return nn.Parameter(tensor.detach().reshape(shape).clone(), tensor.requires_grad)
