"""The kernels' own functions, held to the errors that docs/kernels.md states."""

import math

import mpmath
import pytest
import torch
from torch.testing import assert_close

from linearbench.layers import broadcast_reduce, execution_path

ULPS = {"exp": 1.5, "exp2": 1.5, "expm1": 2.5, "sigmoid": 3, "tanh": 3, "sinh": 3, "cosh": 2, "erf": 3.5}
ULPS |= {"log": 2, "log2": 3, "log10": 3, "log1p": 2.5, "sin": 2.5, "cos": 2.5, "tan": 5}
EXACT = {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2)}
SPECIAL = [0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan]


def kernel(op, x, w=0.0):
    """A max over one feature adds nothing to the value, not even a zero."""
    weight = torch.as_tensor(w, dtype=x.dtype).reshape(-1, 1)
    assert execution_path(x[:, None], weight, op)["forward"] == "cpu kernel"
    return broadcast_reduce(x[:, None], weight, op, "max")


def everywhere(dtype, count):
    """Random bit patterns, which reach every exponent, and the stretches where the functions bend."""
    info = torch.finfo(dtype)
    patterns = torch.randint(-128, 128, (count * dtype.itemsize,), dtype=torch.int8).view(dtype)
    reach = math.log2(info.max) + 60
    near = [(2 * torch.rand(count, dtype=dtype) - 1) * scale for scale in (1, 5, 20, reach, info.tiny)]
    turns = torch.randint(1, 80_000, (count // 4,)).double().mul(math.pi / 2).to(dtype)
    edges = [info.max, info.tiny, info.tiny * info.eps, math.log(info.max) - 1e-4, 1 + info.eps, 1 - info.eps]
    return torch.cat(
        [patterns, *near, turns, torch.tensor([*SPECIAL, *edges, *(-e for e in edges)], dtype=dtype)]
    )


def worst_ulps(actual, rounded, exact, *inputs):
    """`rounded` is torch's result in float64. It is the truth for float32, and for what is not finite."""
    info, expected = torch.finfo(actual.dtype), rounded.to(actual.dtype)
    finite = expected.isfinite() & (rounded != 0)
    assert_close(actual[~finite], expected[~finite], rtol=0, atol=info.tiny * info.eps, equal_nan=True)
    ulp = (2 ** rounded.abs().log2().floor()).clamp(info.tiny, info.max) * info.eps
    if actual.dtype == torch.float32:
        return ((actual - rounded).abs() / ulp)[finite].max().item()
    columns = (tensor[finite].tolist() for tensor in (actual, ulp, *inputs))
    with mpmath.workprec(100):
        return max(
            float(abs(y - exact(*map(mpmath.mpf, xs))) / u) for y, u, *xs in zip(*columns, strict=True)
        )


def error_of(name, x):
    function = getattr(torch, name)
    if name == "sigmoid":  # as torch's, it is 0 where e^-x overflows
        x = x[~(x < -math.log(torch.finfo(x.dtype).max))]
    if name in ("sin", "cos", "tan"):
        x = x[~(x.abs() > (2**17 if x.dtype == torch.float32 else 2**40))]
    rounded = function(x.double())
    if name in ("sinh", "cosh"):  # torch's overflow early
        rounded = torch.where(
            x.abs() > 700,
            (x.double().abs() / 2).exp() / 2 * (x.double().abs() / 2).exp() * rounded.sign(),
            rounded,
        )
    actual = kernel(lambda x, w: function(x), x)[:, 0]
    return worst_ulps(actual, rounded, EXACT.get(name) or getattr(mpmath, name), x)


def error_of_pow(x, y):
    actual = kernel(lambda x, w: x**w, x, y)[:, 0]
    y = torch.full_like(x, y)
    return worst_ulps(actual, x.double() ** y.double(), mpmath.power, x, y)


@pytest.mark.parametrize("name", ULPS)
@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 50_000), (torch.float64, 200)])
def test_error_over_the_whole_range(name, dtype, count):
    assert error_of(name, everywhere(dtype, count)) <= ULPS[name]


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 20_000), (torch.float64, 60)])
def test_error_of_pow(dtype, count):
    for y in 0.3, 1.5, -2.7, 17, -40, 333.3:
        assert error_of_pow(everywhere(dtype, count), y) <= 2 + abs(y) / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pow_at_its_special_values(dtype):
    values = torch.tensor([*SPECIAL, 0.5, -0.5, 2, -2, 3, -3, 2.5, -2.5, 1e30, -1e30], dtype=dtype)
    actual, expected = kernel(lambda x, w: x**w, values, values), values[:, None] ** values
    assert_close(actual, expected, equal_nan=True)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


def test_whole_powers():
    x = everywhere(torch.float32, 20_000)
    for n in 3, 8, -5, 16:
        actual = kernel(lambda x, w, n=n: x**n, x)[:, 0]
        assert worst_ulps(actual, x.double() ** n, None) <= abs(n) * (1 if n > 0 else 2)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_huge_angles_go_to_torch(name):
    x, function = torch.tensor([1.0, 3e5, -1e20, 3e38, math.inf]), getattr(torch, name)
    assert_close(kernel(lambda x, w: function(x), x)[:, 0], function(x), equal_nan=True)


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh"])
def test_without_avx512(name, processor):
    processor(32, 16)
    assert error_of(name, everywhere(torch.float32, 20_000)) <= ULPS[name]
