"""The layers of the `kernels` preset: our kernel for each op, and other ways to get its result."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from linearbench.kernels.formula import NAMED_OPS, Op
from linearbench.layers import broadcast_reduce

Function = Callable[[Tensor, Tensor], Tensor]


class Peer(nn.Module):
    def __init__(self, in_features: int, out_features: int, *, function: Function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.zeros(out_features, in_features)), function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.weight)


def _layer(function: Function) -> Callable[[int, int], Peer]:
    return partial(Peer, function=function)


def _ours(op: str | Op, reduce: str = "sum") -> Callable[[int, int], Peer]:
    return _layer(partial(broadcast_reduce, op=op, reduce=reduce))


def _compiled(op: Op, reduce: str = "sum") -> Callable[[int, int], Peer]:
    def plain(x: Tensor, weight: Tensor) -> Tensor:
        values = op(x.unsqueeze(1), weight)
        # amax compiles to faster code than max(dim) does, with or without its backward.
        return values.sum(-1) if reduce == "sum" else values.amax(-1)

    return _layer(torch.compile(plain, dynamic=False))


def _squared_hinge(x: Tensor, w: Tensor) -> Tensor:
    """Stands for a user's op: nothing in the kernels knows of it."""
    return torch.relu(x - 0.3 * w).square()


def _tropical(x: Tensor, weight: Tensor) -> Tensor:
    from tropical_gemm import maxplus_matmul_2d
    from tropical_gemm.pytorch import tropical_maxplus_matmul

    if torch.is_grad_enabled():
        return tropical_maxplus_matmul(x, weight.T)
    # Its call that tracks no winners, with the roles swapped so that only x is transposed.
    return torch.from_numpy(maxplus_matmul_2d(weight.detach().numpy(), x.T.contiguous().numpy())).T


l1, sqdist, max_plus, user_op = _ours("l1"), _ours("sqdist"), _ours("add", "max"), _ours(_squared_hinge)
compiled_product, compiled_l1, compiled_sqdist = (
    _compiled(NAMED_OPS[op]) for op in ("product", "l1", "sqdist")
)
compiled_max_plus, compiled_user_op = _compiled(NAMED_OPS["add"], "max"), _compiled(_squared_hinge)
cdist_l1 = _layer(partial(torch.cdist, p=1))
cdist_sqdist = _layer(lambda x, w: torch.cdist(x, w, compute_mode="donot_use_mm_for_euclid_dist").square())
tropical_max_plus = _layer(_tropical)
