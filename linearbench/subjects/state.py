"""The tensors that a module holds: listed, compared and widened."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


def named_state(module: nn.Module) -> State:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements can be read and written as they are. A quantised or sparse one's cannot."""
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    )


def is_real(tensor: Tensor) -> bool:
    """A plain floating-point tensor that torch can do arithmetic on."""
    return is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1


def loose_tensors(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The full name, owner and attribute of each tensor that is neither a parameter nor a buffer."""
    for prefix, owner in module.named_modules():
        for attribute, value in list(vars(owner).items()):
            if isinstance(value, Tensor):
                yield f"{prefix}.{attribute}".lstrip("."), owner, attribute


def widen(module: nn.Module, dtype: torch.dtype) -> None:
    """Make it a float64 copy. Tensors that are narrower than `dtype` are so on purpose, and stay."""

    def wide(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.complex64:
            return tensor.to(torch.complex128)
        return tensor.double() if is_real(tensor) and tensor.itemsize >= dtype.itemsize else tensor

    for tensor in named_state(module).values():
        if (copy := wide(tensor)) is not tensor:
            tensor.data = copy.detach()
    for _, owner, attribute in loose_tensors(module):
        vars(owner)[attribute] = wide(vars(owner)[attribute])


def differing(before: State, after: State) -> set[str]:
    return {name for name in before.keys() & after.keys() if not is_same(before[name], after[name])}


def is_same(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.is_floating_point() and a.itemsize == 1:  # float8 has no comparisons
        a, b = a.float(), b.float()
    return torch.equal(a, b) or (a.is_floating_point() and torch.allclose(a, b, 0, 0, equal_nan=True))
