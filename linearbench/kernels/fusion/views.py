"""Calls that only rearrange or repeat a tensor's elements, on lazy values."""

from typing import Any

from torch import fx

from linearbench.kernels.fusion.calls import name_of
from linearbench.kernels.fusion.lazy import Lazy, broadcast

_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "clone"}
_RESHAPES |= {"slice", "select", "slice_backward", "select_backward"}  # a `Misfit`, unless all is kept
VIEWS = _RESHAPES | {"expand", "repeat", "permute", "t", "transpose"}


def viewed(call: fx.Node, source: Lazy) -> Lazy:
    name, shape, (_, *settings) = name_of(call), call.meta["val"].shape, list[Any](call.args)
    if name in _RESHAPES:
        return source.reshaped(shape)
    if name == "expand":
        return broadcast([source], shape)[0]
    if name == "repeat":
        once = [1] * (len(shape) - len(source.dims)) + source.shape
        spaced = source.reshaped([size for own in once for size in (1, own)])
        tiled = [size for own, whole in zip(once, shape, strict=True) for size in (whole // own, own)]
        return broadcast([spaced], tiled)[0].reshaped(shape)
    if name == "permute":
        return source.permuted(*settings)
    order, (first, second) = list(range(len(shape))), settings or (0, -1)
    if order:
        order[first], order[second] = order[second], order[first]
    return source.permuted(order)
