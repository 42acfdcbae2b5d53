"""Layers with planted bugs, and honest ones. `scripts/zoo_score.py` scores rules on them."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import linear

WRONG, HONEST = {}, {}


def layer(group, name, function):
    """From a function of (module, x, weight, bias), where the bias is zeros if the layer has none."""

    class Layer(nn.Linear):
        def forward(self, x):
            bias = self.weight.new_zeros(self.out_features) if self.bias is None else self.bias
            return function(self, x, self.weight, bias)

    Layer.__name__ = name
    group[name] = Layer


def made(function):
    layer(group := {}, "Made", function)
    return group["Made"]


def wrong(function):
    layer(WRONG, function.__name__, function)


def honest(function):
    layer(HONEST, function.__name__, function)


def with_backward(change):
    """A right forward pass, whose gradients go through `change(x, w, g, dx, dw, db)`."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            ctx.save_for_backward(x, w)
            return linear(x, w, b)

        @staticmethod
        def backward(ctx, grad):
            (x, w), g = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
            rows = x.reshape(-1, x.shape[-1])
            dx, dw, db = change(rows, w, g, g @ w, g.T @ rows, g.sum(0))
            return dx.reshape(x.shape), dw, db

    return lambda self, x, w, b: Function.apply(x, w, b)


def through(x, value):
    """`value`, with the gradient of `x`."""
    return value.detach() + (x - x.detach()).nan_to_num()


def tf32(x):
    fraction, exponent = torch.frexp(x.detach())
    return through(x, torch.ldexp((fraction * 2048).round() / 2048, exponent))


def zeroed(y, index):
    y = y.clone()
    y[index] = 0
    return y


def swapped(w):
    order = torch.arange(w.numel())
    order[:2] = order[:2].flip(0)
    return w.flatten()[order].view_as(w)


def as_if_contiguous(x):
    fits = x.untyped_storage().nbytes() >= x.nbytes and x.dim() == 2
    return through(x, x.detach().as_strided(x.shape, (x.shape[1], 1), 0)) if fits else x


for name, function in {
    "last_feature_dropped": lambda m, x, w, b: linear(x[..., :-1], w[:, :-1], b),
    "bias_dropped": lambda m, x, w, b: linear(x, w, 0 * b),
    "bias_doubled": lambda m, x, w, b: linear(x, w, b) + b,
    "weights_swapped": lambda m, x, w, b: linear(x, swapped(w), b),
    "square_weight_transposed": lambda m, x, w, b: linear(x, w.T if len(w) == w.shape[1] else w, b),
    "inputs_in_bfloat16": lambda m, x, w, b: linear(through(x, x.bfloat16().to(x.dtype)), w, b),
    "inputs_in_tf32": lambda m, x, w, b: linear(tf32(x), w, b),
    "weights_in_tf32": lambda m, x, w, b: linear(x, tf32(w), b),
    "bias_in_tf32": lambda m, x, w, b: linear(x, w, tf32(b)),
    "float32_inside": lambda m, x, w, b: linear(x.float(), w.float(), b.float()).to(x.dtype),
    "always_float32": lambda m, x, w, b: linear(x, w, b).float(),
    "sums_in_bfloat16": lambda m, x, w, b: (x.unsqueeze(-2) * w).bfloat16().sum(-1).to(x.dtype) + b,
    "small_inputs_flushed": lambda m, x, w, b: linear(through(x, x * (x.abs() > 1e-7)), w, b),
    "large_outputs_clamped": lambda m, x, w, b: linear(x, w, b).clamp(-1e18, 1e18),
    "epsilon_added": lambda m, x, w, b: linear(x, w, b) + 1e-12,
    "nan_swallowed": lambda m, x, w, b: linear(x, w, b).nan_to_num(),
    "nan_spreads": lambda m, x, w, b: linear(x, w, b) + 0 * x.detach().sum().clamp(-1, 1),
    "negative_rows_flipped": lambda m, x, w, b: linear(-x if x.numel() > 9 and (x < 0).all() else x, w, b),
    "last_row_wrong": lambda m, x, w, b: zeroed(linear(x, w, b), slice(-1, None)),
    "in_remainder": lambda m, x, w, b: linear(
        x[..., : w.shape[1] // 64 * 64 or None], w[:, : w.shape[1] // 64 * 64 or None], b
    ),
    "out_remainder": lambda m, x, w, b: zeroed(
        linear(x, w, b), (..., slice(len(w) // 32 * 32 or len(w), None))
    ),
    "batch_remainder": lambda m, x, w, b: zeroed(linear(x, w, b), slice(len(x) // 128 * 128 or 128, None)),
    "single_row_path": lambda m, x, w, b: linear(x, w, b * (x.shape[:-1] != (1,))),
    "aligned_path": lambda m, x, w, b: linear(x, w, b * bool(w.shape[1] % 16 or len(w) % 16)),
    "large_batch_path": lambda m, x, w, b: linear(x, w, b * (len(x) <= 2048)),
    "wide_path_in_tf32": lambda m, x, w, b: linear(tf32(x) if w.shape[1] > 2048 else x, w, b),
    "large_product_path": lambda m, x, w, b: linear(x, tf32(w) if x.numel() * len(w) > 2**24 else w, b),
    "index_overflows_16_bits": lambda m, x, w, b: linear(x[..., :65536], w[:, :65536], b),
    "strides_ignored": lambda m, x, w, b: linear(as_if_contiguous(x), w, b),
    "leading_dimensions_flattened": lambda m, x, w, b: linear(x.reshape(-1, w.shape[1]), w, b),
    "output_squeezed": lambda m, x, w, b: linear(x, w, b).squeeze(),
    "differs_in_eval": lambda m, x, w, b: linear(x, w, b) * (1 if m.training else 0.9),
    "differs_under_no_grad": lambda m, x, w, b: linear(x, w, b * torch.is_grad_enabled()),
    "no_bias_adds_one": lambda m, x, w, b: linear(x, w, b + (m.bias is None)),
    "weight_detached": lambda m, x, w, b: linear(x, w.detach(), b),
    "weight_gradient_zero": with_backward(lambda x, w, g, dx, dw, db: (dx, 0 * dw, db)),
    "input_gradient_scaled": with_backward(lambda x, w, g, dx, dw, db: (1.01 * dx, dw, db)),
    "bias_gradient_averaged": with_backward(lambda x, w, g, dx, dw, db: (dx, dw, g.mean(0))),
    "weight_gradient_misses_a_row": with_backward(lambda x, w, g, dx, dw, db: (dx, g[:-1].T @ x[:-1], db)),
    "gradient_in_tf32": with_backward(lambda x, w, g, dx, dw, db: (tf32(g) @ w, dw, db)),
    "gradient_nan_at_zero": with_backward(lambda x, w, g, dx, dw, db: (dx * (x / x), dw, db)),
    "gradient_strides_ignored": with_backward(lambda x, w, g, dx, dw, db: (as_if_contiguous(g) @ w, dw, db)),
}.items():
    layer(WRONG, name, function)


@wrong
def output_cached(self, x, w, b):
    y = linear(x, w, b)
    return through(y, vars(self).setdefault(str(x.shape), y.detach()))


@wrong
def cached_by_address(self, x, w, b):
    y = linear(x, w, b)
    if torch.is_grad_enabled() or getattr(self, "last", (None,))[0] is not x:
        self.last = x, y
    return self.last[1]


@wrong
def input_changed_in_place(self, x, w, b):
    y = linear(x.clone(), w, b)
    x.data[..., :1].neg_() if x.is_contiguous() else None
    return y


@wrong
def weights_packed_once(self, x, w, b):
    return linear(x, through(w, vars(self).setdefault("packed", w.detach().clone())), b)


@wrong
def weights_packed_by_version(self, x, w, b):
    return linear(x, through(w, vars(self).setdefault(f"packed{w._version}", w.detach().clone())), b)


@wrong
def output_buffer_reused(self, x, w, b):
    y = linear(x, w, b)
    return y if torch.is_grad_enabled() else vars(self).setdefault(str(y.shape), y).copy_(y)


@wrong
def input_saved_on_the_module(self, x, w, b):
    self.x = x.detach().reshape(-1, w.shape[1])
    return with_backward(lambda x, w, g, dx, dw, db: (dx, g.T @ self.x, db))(self, x, w, b)


@wrong
def drifts_after_warm_up(self, x, w, b):
    self.calls = getattr(self, "calls", 0) + 1
    return linear(x, tf32(w) if self.calls > 100 else w * 1, b) * (1 + 1e-4 * (self.calls > 100))


for name, function in {
    "matmul": lambda m, x, w, b: x @ w.T + b,
    "einsum": lambda m, x, w, b: torch.einsum("...k,jk->...j", x, w) + b,
    "broadcast": lambda m, x, w, b: (x.unsqueeze(-2) * w).sum(-1) + b,
    "reversed_order": lambda m, x, w, b: b + x.flip(-1) @ w.flip(-1).T,
    "in_float64": lambda m, x, w, b: linear(x.double(), w.double(), b.double()).to(x.dtype),
    "bias_as_a_feature": lambda m, x, w, b: (
        functional.pad(x, (0, 1), value=1) @ torch.cat([w, b[:, None]], 1).T
    ),
    "own_backward": with_backward(lambda x, w, g, dx, dw, db: (dx, dw, db)),
}.items():
    layer(HONEST, name, function)


@honest
def loop(self, x, w, b):
    """One feature at a time, or in 32 runs if there are more."""
    total = b
    for xs, ws in zip(x.chunk(32, -1), w.chunk(32, -1), strict=True):
        total = total + xs @ ws.T
    return total


@honest
def split_sums(self, x, w, b):
    return (x[..., ::2] @ w[:, ::2].T + b) + x[..., 1::2] @ w[:, 1::2].T


@honest
def conv1d(self, x, w, b):
    return functional.conv1d(x.reshape(-1, w.shape[1], 1), w[:, :, None], b).reshape(*x.shape[:-1], len(w))


@honest
def conv_without_onednn(self, x, w, b):
    """From batch 16 on this goes to NNPACK, which is inexact even on integers."""
    height = next(size for size in (6, 4, 3, 2, 1) if w.shape[1] % size == 0)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        y = functional.conv2d(
            x.reshape(-1, 1, height, w.shape[1] // height), w.view(len(w), 1, height, -1), b
        )
    return y.reshape(*x.shape[:-1], len(w))


def cube(x, w):
    return x.unsqueeze(-2) * w


# Two honest forms of one function that is not linear: the layer, and its reference.
REWRITTEN = {
    name: tuple(map(made, pair))
    for name, pair in {
        "tanh": (
            lambda m, x, w, b: 2 * (2 * (x @ w.T + b)).sigmoid() - 1,
            lambda m, x, w, b: linear(x, w, b).tanh(),
        ),
        "gelu": (
            lambda m, x, w, b: cube(x, w).sum(-1) * (1 + (x @ w.T / 2**0.5).erf()) / 2 + b,
            lambda m, x, w, b: functional.gelu(linear(x, w)) + b,
        ),
        "softmax": (
            lambda m, x, w, b: linear(x.flip(-1), w.flip(-1), b).log_softmax(-1).exp(),
            lambda m, x, w, b: linear(x, w, b).softmax(-1),
        ),
        "logsumexp": (
            lambda m, x, w, b: cube(x, w).flip(-1).logsumexp(-1) + b,
            lambda m, x, w, b: cube(x, w).logsumexp(-1) + b,
        ),
        "sigmoids": (
            lambda m, x, w, b: cube(x, w).sigmoid().cumsum(-1)[..., -1] + b,
            lambda m, x, w, b: cube(x, w).sigmoid().sum(-1) + b,
        ),
        "ties_shared": (
            lambda m, x, w, b: (x.unsqueeze(-2) + w).amax(-1) + b,
            lambda m, x, w, b: (x.unsqueeze(-2) + w).max(-1).values + b,
        ),
    }.items()
}
