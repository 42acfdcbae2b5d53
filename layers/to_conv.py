"""Linear layers and classifier heads as real `nn.Conv2d` modules."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from linearbench.copies import private_copy, random_state_kept
from linearbench.kernels.torch_private import forward_hooks
from linearbench.layers.base import Formulation
from linearbench.layers.formulations import FORMULATIONS
from linearbench.layers.replace import computes_linear

# Modules that treat each element by itself, and so work on a feature map as they do on a vector.
_ELEMENTWISE = (
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU),
    *(nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Sigmoid, nn.Tanh, nn.Softplus),
)
# Hooks that do nothing but work out a parameter before each call.
_PARAMETER_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


class _Refused(Exception):
    """Why a module has no convolutional form."""


def to_conv2d(linear: nn.Linear, input_shape: Sequence[int] | None = None) -> nn.Conv2d:
    """A convolution that gives `linear(image.flatten(1))` on images of `input_shape`, (C, H, W).

    Without a shape the kernel is 1 x 1. The parameters are copies of those that the next call would
    use, after any norm, parametrization or pruning. A layer that may compute anything else, through
    a hook or a `forward` of its own, is a `ValueError`.
    """
    try:
        return _conv(linear, input_shape)
    except _Refused as reason:
        raise ValueError(f"cannot convert {type(linear).__name__}: {reason}") from None


def to_fully_convolutional(head: nn.Module, input_shape: Sequence[int]) -> nn.Sequential:
    """A classifier head as convolutions: the first with a full kernel, the rest 1 x 1.

    `input_shape` is the (C, H, W) feature map that the head was made for. The result maps
    (N, C, H + i, W + j) to (N, classes, 1 + i, 1 + j): the head's scores for each window.
    A module that cannot be converted exactly is a `ValueError`.
    """
    converted: list[nn.Module] = []
    window: Sequence[int] | None = input_shape  # None once a Linear has taken it in
    for name, module in _steps(head, "head"):
        try:
            _require_stock_call(module)
            if isinstance(module, nn.Linear):
                converted.append(_conv(module, window))
                window = None
            elif not _changes_nothing(module, window):
                converted.append(_slid(module, window))
        except _Refused as reason:
            raise ValueError(f"cannot convert {name} ({type(module).__name__}): {reason}") from None
    if window is not None:
        raise ValueError("the head has no Linear layer")
    result = nn.Sequential(*converted)
    result.training = head.training
    return result


def _steps(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    if _runs_as(module, nn.Sequential):
        assert isinstance(module, nn.Sequential)
        for position, child in enumerate(module):
            yield from _steps(child, f"{name}[{position}]")


def _runs_as(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether it is one of these, or a subclass that leaves `forward` alone."""
    return any(isinstance(module, cls) and type(module).forward is cls.forward for cls in classes)


def _require_stock_call(module: nn.Module) -> None:
    """No test on sample inputs could show that the user's own code changes nothing on all others."""
    if "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__:
        raise _Refused("its forward has been patched")
    for hook in forward_hooks(module):
        if not (isinstance(hook, _PARAMETER_HOOKS) and isinstance(module, nn.Linear | nn.BatchNorm1d)):
            what = "it is lazy: run it once first" if _is_lazy(module) else "remove its forward hook first"
            raise _Refused(f"{what} ({getattr(hook, '__name__', type(hook).__name__)})")


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.parameters()))


def _changes_nothing(module: Any, window: Sequence[int] | None) -> bool:
    if _runs_as(module, nn.Flatten):
        return module.start_dim == 1 and module.end_dim in (-1, 1 if window is None else 3)
    if _runs_as(module, nn.AdaptiveAvgPool2d) and window is not None:
        # Pooling to the window's own size does nothing to a window, but would shrink a larger map.
        size = module.output_size
        return (tuple(size) if isinstance(size, Sequence) else (size, size)) == tuple(window[1:])
    return _runs_as(module, nn.Sequential)


def _slid(module: Any, window: Sequence[int] | None) -> nn.Module:
    """The module that does to each place of a map what this one does to a vector."""
    if _runs_as(module, *_ELEMENTWISE):
        return private_copy(module)
    if window is None and _runs_as(module, nn.Softmax, nn.LogSoftmax) and module.dim in (1, -1, None):
        return (nn.Softmax if isinstance(module, nn.Softmax) else nn.LogSoftmax)(dim=1)
    if window is None and _runs_as(module, nn.BatchNorm1d):
        return _batch_norm_2d(module)
    raise _Refused(
        "it cannot slide over a feature map. Pass only the head, an nn.Sequential of Flatten, Linear, "
        "BatchNorm1d, activations, Dropout and Softmax"
    )


def _conv(linear: Any, input_shape: Sequence[int] | None) -> nn.Conv2d:
    if not _runs_as(linear, nn.Linear, Formulation):
        raise _Refused("it has a forward of its own, which may not be x @ weight.T + bias")
    _require_stock_call(linear)
    is_foreign = isinstance(linear, Formulation) and not any(
        linear.compute is getattr(cls, "compute", None) for cls in FORMULATIONS.values()
    )
    if is_foreign and not computes_linear(private_copy(linear)):
        raise _Refused("it does not compute x @ weight.T + bias")
    weight, bias = _current_parameters(linear)
    outputs, width = weight.shape
    shape = (width, 1, 1) if input_shape is None else tuple(input_shape)
    if len(shape) != 3 or min(shape) < 1 or math.prod(shape) != width:
        raise _Refused(f"input_shape must be (C, H, W) with C * H * W = {width}, got {shape}")
    # Made on the meta device, so that its initialisation draws no random numbers.
    conv = nn.Conv2d(shape[0], outputs, (shape[1], shape[2]), bias=False, device="meta")
    conv.weight = nn.Parameter(weight.detach().reshape(outputs, *shape), weight.requires_grad)
    if bias is not None:
        conv.bias = nn.Parameter(bias.detach().expand(outputs).contiguous(), bias.requires_grad)
    return conv.train(linear.training)


def _batch_norm_2d(norm: nn.BatchNorm1d) -> nn.BatchNorm2d:
    if norm.running_mean is None:
        raise _Refused("it has no running statistics")
    result = nn.BatchNorm2d(
        norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats, device="meta"
    )
    result.weight, result.bias = _current_parameters(norm)
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        setattr(result, name, private_copy(getattr(norm, name)))
    return result.train(norm.training)


def _current_parameters(module: nn.Module) -> tuple[Any, Any]:
    """Copies of the weight and bias that the module's next call would use; either may be None."""

    def evaluated() -> list[Any]:
        own: Any = private_copy(module)  # reading a spectral norm's weight moves its power iteration
        for hook in forward_hooks(own):
            hook(own, ())
        return [own.weight, own.bias]

    with random_state_kept(), torch.inference_mode(False), torch.enable_grad():
        tensors = evaluated()
        again = evaluated() if parametrize.is_parametrized(module) else tensors
    for tensor, other in zip(tensors, again, strict=True):
        if tensor is not None and (type(tensor.data) is not Tensor or tensor.layout != torch.strided):
            raise _Refused(f"a parameter is a {type(tensor.data).__name__}, not a plain dense tensor")
        if tensor is not other and not tensor.is_meta and not torch.allclose(tensor, other, 0, 0, True):
            raise _Refused("its parameters are drawn at random for each call: call eval() first")
    weight, bias = (None if t is None else nn.Parameter(t.detach(), t.requires_grad) for t in tensors)
    return weight, bias
