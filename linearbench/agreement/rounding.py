"""Make a float64 computation err as a narrower one may, to see how far its results can move.

Each operator's result gets random noise of the size of its own worst rounding. Whatever follows
carries that noise on, so cancellation, saturation and ties need no rule of their own.
"""

import math
import random
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from linearbench.agreement.watchers import each_real, operator_name
from linearbench.kernels.torch_private import TorchDispatchMode, changes_arguments

# The tolerance is MARGIN times the root mean square change that noise of one rounding makes.
# The noise itself is GAIN times that size, so that every near tie flips in some run.
MARGIN, GAIN = 32, 8

_MOVE_VALUES = """
    _local_scalar_dense _to_copy _unsafe_view abs amax amin aminmax arange block_diag cat clamp clamp_max
    clamp_min clone constant_pad_nd copy cummax cummin diag_embed diagonal_backward embedding empty empty_like
    empty_strided eye fill flip full full_like gather hardtanh hardtanh_backward im2col index index_copy
    index_fill index_select kthvalue masked_fill masked_scatter masked_select max max_pool2d_with_indices
    maximum median min minimum neg new_empty new_empty_strided new_full new_ones new_zeros ones ones_like relu
    repeat resize roll round floor ceil trunc scalar_tensor scatter select_backward set sgn sign
    slice_backward sort squeeze stack t threshold_backward topk transpose tril triu unsqueeze where zero zeros
    zeros_like
"""
_SUMS = """
    addbmm addmm addmv avg_pool2d baddbmm bmm col2im convolution convolution_backward cumsum dot
    embedding_dense_backward index_add index_put mean mm mv scatter_add sum unfold_backward
"""
# Their usual formulas subtract from 1, or add to it, so their error does not shrink with their result.
_AROUND_ONE = "tanh elu celu softplus log_sigmoid_forward _log_softmax logsumexp logaddexp"
# These hide a sum, whose terms are about as large as their first operand.
_HIDDEN_SUM = "addcdiv addcmul gelu hardswish lerp mish"
_KINDS = {
    name: kind
    for kind, names in {"exact": _MOVE_VALUES, "sum": _SUMS, "one": _AROUND_ONE, "first": _HIDDEN_SUM}.items()
    for name in names.split()
}
_ODD = 0x61C8864680B583EB  # 2⁶⁴ over the golden ratio squared, whose multiples are spread evenly


def growth(terms: float) -> float:
    """Roundings' worth of noise in a sum. √n suits random data, and n / MARGIN bounds the worst case."""
    return max(1, math.sqrt(terms), terms / MARGIN)


class SameDraws(TorchDispatchMode):
    """Draws random numbers as a layer in `dtype` does, since a seed gives other ones in float64."""

    def __init__(self, dtype: torch.dtype):
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _kind(func) != "draw":
            return func(*args, **kwargs)
        widened = []

        def narrow(tensor: Tensor) -> Tensor:
            widened.append(tensor.dtype == torch.float64)
            return tensor.to(self._dtype) if widened[-1] else tensor

        if kwargs.get("dtype") == torch.float64:
            kwargs = kwargs | {"dtype": self._dtype}
            widened.append(True)
        result = func(*each_real(narrow, args), **kwargs)
        if changes_arguments(func):
            return args[0].copy_(result)
        return each_real(Tensor.double, result) if any(widened) else result


class Rounding(TorchDispatchMode):
    """`terms` is the longest sum that an unknown operator may hold; with `whole`, sums are exact."""

    def __init__(self, dtype: torch.dtype, seed: int, sign: int, terms: int, whole: bool, tf32: bool = False):
        super().__init__()
        self._dtype, self._sign, self._terms, self._whole, self._tf32 = dtype, sign, terms, whole, tf32
        self._seeds = random.Random(seed)
        self._salt = self._seeds.getrandbits(62)
        wide, own = torch.finfo(torch.float64), torch.finfo(dtype)
        self._limits = {getattr(wide, name): getattr(own, name) for name in ("eps", "tiny", "min", "max")}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A layer that takes its epsilon from the dtype is a slightly different function in each.
        args = [self._limits.get(arg, arg) if type(arg) is float else arg for arg in args]
        kind, kwargs, in_place = _kind(func), kwargs or {}, changes_arguments(func)
        if kind in ("exact", "draw"):
            return func(*args, **kwargs)
        sizes = self._sizes(func, args, kwargs) if kind == "sum" else []
        first = args[0].abs() if kind == "first" else 1 if kind == "one" else 0
        result = func(*args, **kwargs)
        parts = _listed(result)
        narrow = self._in_own_dtype(func, args, kwargs) if kind == "unknown" and not in_place else []
        for position, y in enumerate(parts):
            if type(y) is Tensor and y.layout == torch.strided and y.numel() and _is_inexact(y):
                size = y.abs()
                if sizes:
                    size.add_(sizes[position], alpha=self._unit(y, summed=True) / self._unit(y))
                elif kind == "unknown":
                    spread = 1 if self._whole else growth(self._terms)
                    spread = max(1, spread * self._unit(y, summed=True) / self._unit(y))
                    size.add_(size.nan_to_num(0, 0).mean()).mul_(spread)
                    if narrow and narrow[position].shape == y.shape:
                        error = (narrow[position] - y).abs().nan_to_num_(0, 0)
                        size.add_(error + error.mean(), alpha=1 / GAIN / self._unit(y))
                    size.masked_fill_(y == 0, 0)
                else:  # a result with few digits, such as a count or a mask, has not been rounded
                    size.add_(first).masked_fill_(y.to(_short(y, self._dtype)) == y, 0)
                parts[position] = self._disturb(y if in_place else y.clone(), size, self._noise_of(y))
        return type(result)(parts) if isinstance(result, list | tuple) else parts[0]

    def disturb_operand(self, operand: Tensor) -> None:
        """Equal values get unequal noise here, which breaks their ties."""
        places = torch.arange(operand.numel(), device=operand.device).view(operand.shape)
        self._disturb(operand, operand.abs(), self._noise(places + self._seeds.getrandbits(40)))

    def _disturb(self, y: Tensor, size: Tensor, noise: Tensor) -> Tensor:
        """Add noise in place. Then round, so that it overflows and underflows where the layer does."""
        info = torch.finfo(self._dtype)
        size.nan_to_num_(0, 0).add_(size.sign(), alpha=info.tiny)
        y.addcmul_(size, noise, value=self._sign * GAIN * self._unit(y))
        return y.copy_(y.to(self._dtype)) if y.is_floating_point() and y.itemsize > info.bits // 8 else y

    def _in_own_dtype(self, func: Any, args: Any, kwargs: Any) -> list[Any]:
        """What one of torch's algorithms, such as a solver, really gives. Its error is not the layer's."""
        if func.namespace == "aten" and self._dtype == torch.float32:
            with suppress(RuntimeError):
                return _listed(func(*each_real(lambda t: t.to(self._dtype, copy=True), args), **kwargs))
        return []

    def _sizes(self, func: Any, args: Any, kwargs: Any) -> list[Any]:
        """For each result, the sum of its terms' magnitudes, times the growth for their number."""
        factors = {key: abs(value) if key in ("alpha", "beta") else value for key, value in kwargs.items()}
        totals = func(*each_real(Tensor.abs, args), **factors)
        sizes: list[Any] = []
        for total in _listed(totals):
            if type(total) is not Tensor or not total.numel():
                sizes.append(0)
                continue
            spread = 1 if self._whole else growth(_terms(operator_name(func), args, total))
            is_product = operator_name(func).endswith("mm") or operator_name(func).startswith("conv")
            cut = 2**14 / MARGIN if self._tf32 and is_product and self._dtype == torch.float32 else 0
            sizes.append(total.abs() * (spread + cut))
        return sizes

    def _unit(self, y: Tensor, summed: bool = False) -> float:
        unit = max(torch.finfo(self._dtype).eps, torch.finfo(y.dtype).eps) / 2
        return min(unit, 2.0**-24) if summed else unit  # half types must accumulate in float32

    def _noise_of(self, y: Tensor) -> Tensor:
        """A function of the value, as rounding is: code may compute a value twice and compare the two."""
        if y.is_complex():
            return torch.complex(self._noise_of(y.real), self._noise_of(y.imag))
        return self._noise(y.double().view(torch.int64))

    def _noise(self, keys: Tensor) -> Tensor:
        """A hash of each key, uniform with a variance of 1. It is faster than a generator, too."""
        mixed = (keys ^ self._salt).mul_(_ODD)
        mixed = mixed.bitwise_xor_(mixed >> 29).mul_(_ODD)
        return mixed.double().mul_(math.sqrt(3) / 2**63)


@cache
def _kind(func: Any) -> str:
    name = operator_name(func)
    if name == "lift_fresh":  # what comes back from NumPy
        return "unknown"
    if func.is_view or name in _KINDS:
        return _KINDS.get(name, "exact")
    if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name and "rnn" not in name:
        return "draw"
    if torch.Tag.pointwise in func.tags or name == "rsub":
        return "first" if name.endswith("_backward") else "pointwise"
    return "unknown"


def _terms(name: str, args: Any, result: Tensor) -> float:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if name == "convolution_backward":
        grad, x, weight = tensors[:3]
        return grad.numel() / grad.shape[1] if result.shape != x.shape else weight.numel() / weight.shape[1]
    if name == "convolution":
        return tensors[1].numel() / result.shape[1]
    if name.endswith(("mm", "mv", "dot")):
        return tensors[-2].shape[-1]
    if name == "cumsum":
        return result.shape[args[1]] if result.dim() else 1
    return max(tensor.numel() for tensor in tensors) / result.numel() + 1


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _is_inexact(y: Tensor) -> bool:
    return (y.is_floating_point() and y.itemsize > 1) or y.is_complex()


def _short(y: Tensor, dtype: torch.dtype) -> torch.dtype:
    """A dtype that holds fewer digits than y, and no more than `dtype`."""
    if y.is_complex():
        return torch.complex64
    if y.dtype == torch.float64:
        return torch.float32 if dtype == torch.float64 else dtype
    return torch.bfloat16 if y.itemsize > 2 else torch.int8
