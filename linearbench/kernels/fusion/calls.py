"""Questions about one node of a graph."""

from typing import Any

import torch
from torch import Tensor, fx

from linearbench.kernels import torch_private
from linearbench.kernels.expression import FLOATS, computed_in


def name_of(call: fx.Node) -> str:
    """Of its ATen function; empty for any other node."""
    target: Any = call.target
    return target.overloadpacket.__name__ if getattr(target, "namespace", "") == "aten" else ""


def is_random(call: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(call.target, "tags", ())


def first_result(call: fx.Node) -> Any:
    result = call.meta.get("val")
    return result[0] if isinstance(result, tuple | list) and result else result


def is_plain_tensor(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    is_dense = value.layout == torch.strided and not (value.is_neg() or value.is_quantized)
    is_usable = computed_in(value.dtype) in (*FLOATS, torch.bool, torch.int32, torch.int64)
    return is_dense and is_usable and all(map(torch_private.size_hint, value.shape))


def takes_plain_tensors(call: fx.Node) -> bool:
    """And they are on its result's device, unless they are single numbers."""
    values = [source.meta.get("val") for source in call.all_input_nodes]
    devices = {own.device for own in (*values, call.meta.get("val")) if isinstance(own, Tensor) and own.dim()}
    tensors = [own for own in values if not isinstance(own, int | float | torch.SymInt | torch.SymFloat)]
    return "val" in call.meta and len(devices) <= 1 and all(map(is_plain_tensor, tensors))


def meta_like(anchor: fx.Node, value: Any) -> dict[str, Any]:
    """For a new node that gives `value`, as a part of the same pass and line of code as `anchor`."""
    meta = {key: own for key, own in anchor.meta.items() if key != "tensor_meta"} | {"val": value}
    # torch 2.9 takes a node without this key for a list of tensors.
    return meta | {"tensor_meta": None} if isinstance(value, Tensor) else meta
