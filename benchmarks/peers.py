"""The layers of the `kernels` preset: our kernel for each op, and other ways to get its result."""

import ctypes
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from linearbench.benchmarks import broadcasts
from linearbench.kernels import torch_private
from linearbench.kernels.formula import Op
from linearbench.kernels.ops import NAMED_OPS
from linearbench.layers import broadcast_reduce, fuse

Function = Callable[[Tensor, Tensor], Tensor]


class Peer(nn.Module):
    def __init__(self, in_features: int, out_features: int, *, function: Function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.zeros(out_features, in_features)), function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.weight)


class _Packed(nn.Linear):
    """oneDNN, with the weight reordered beforehand, as inference engines keep it."""

    _packed_from: object = None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if torch.is_grad_enabled():  # only its forward pass is raced
            return super().forward(input)
        # A look that costs next to nothing. If it missed new weights, the run's check would fail the case.
        source = input.shape, weight.data_ptr(), ctypes.string_at(weight.data_ptr(), min(weight.nbytes, 1024))
        if source != self._packed_from:
            self._packed_from = source
            self._product = torch_private.packed_product(weight, input.shape[:-1].numel())
        return self._product(input, self.bias)


def _layer(function: Function) -> Callable[[int, int], Peer]:
    return partial(Peer, function=function)


def _ours_and_compiled(op: str | Op, reduce: str = "sum") -> list[Callable[[int, int], Peer]]:
    function = NAMED_OPS[op] if isinstance(op, str) else op
    # amax compiles to faster code than max(dim) does, with or without its backward.
    reduction = torch.amax if reduce == "max" else getattr(torch, reduce)
    compiled = torch.compile(lambda x, weight: reduction(function(x.unsqueeze(1), weight), -1), dynamic=False)
    return [_layer(partial(broadcast_reduce, op=op, reduce=reduce)), _layer(compiled)]


def _fused_and_compiled(plain: Callable[[int, int], nn.Module]) -> list[Callable[[int, int], nn.Module]]:
    def compiled(in_features: int, out_features: int) -> nn.Module:
        module = plain(in_features, out_features)
        module.compile(dynamic=False)
        return module

    return [lambda in_features, out_features: fuse(plain(in_features, out_features)), compiled]


def _tropical(x: Tensor, weight: Tensor) -> Tensor:
    from tropical_gemm import maxplus_matmul_2d
    from tropical_gemm.pytorch import tropical_maxplus_matmul

    if torch.is_grad_enabled():
        return tropical_maxplus_matmul(x, weight.T)
    # Its call that tracks no winners, with the roles swapped so that only x is transposed.
    return torch.from_numpy(maxplus_matmul_2d(weight.detach().numpy(), x.T.contiguous().numpy())).T


packed_product = _Packed
l1, compiled_l1 = _ours_and_compiled("l1")
sqdist, compiled_sqdist = _ours_and_compiled("sqdist")
max_plus, compiled_max_plus = _ours_and_compiled("add", "max")
logsumexp, compiled_logsumexp = _ours_and_compiled("add", "logsumexp")
# Nothing in the kernels knows of these.
user_op, compiled_user_op = _ours_and_compiled(lambda x, w: torch.relu(x - 0.3 * w).square())
tanh, compiled_tanh = _ours_and_compiled(lambda x, w: torch.tanh(x * w))
log, compiled_log = _ours_and_compiled(lambda x, w: torch.log(1 + (x - w).abs()))
sin, compiled_sin = _ours_and_compiled(lambda x, w: torch.sin(x * w))
gelu, compiled_gelu = _ours_and_compiled(lambda x, w: functional.gelu(x - w))
power, compiled_power = _ours_and_compiled(lambda x, w: (x - w).abs() ** 1.5)

cdist_l1 = _layer(partial(torch.cdist, p=1))
cdist_sqdist = _layer(lambda x, w: torch.cdist(x, w, compute_mode="donot_use_mm_for_euclid_dist").square())
tropical_max_plus = _layer(_tropical)

tutorial_module, compiled_tutorial_module = _fused_and_compiled(broadcasts.Tutorial)
l1_module, compiled_l1_module = _fused_and_compiled(broadcasts.L1)
max_plus_module, compiled_max_plus_module = _fused_and_compiled(broadcasts.MaxPlus)
logsumexp_module, compiled_logsumexp_module = _fused_and_compiled(broadcasts.LogSumExp)
rbf_module, compiled_rbf_module = _fused_and_compiled(broadcasts.RBF)
kan_module, compiled_kan_module = _fused_and_compiled(broadcasts.FourierKAN)
attention_module, compiled_attention_module = _fused_and_compiled(broadcasts.AdditiveAttention)
adder_module, compiled_adder_module = _fused_and_compiled(broadcasts.AdderConv)
