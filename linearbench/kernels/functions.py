"""Each function that the kernels know, defined once, in simpler ones.

A back end is a table of instructions. `expanded` rewrites an expression until only those are left.
docs/kernels.md states each function's error, and tests/test_kernel_functions.py holds it to that.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from linearbench.kernels import coefficients
from linearbench.kernels.expression import Expr, node, rewritten, where

DEFINITIONS: dict[str, Callable[..., Expr]] = {}

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068001")


class _Format(NamedTuple):
    bits: int  # of the significand
    bias: int  # of the exponent
    integer: torch.dtype  # of the same width
    rounded: Callable[[float], np.floating]


_FORMATS = {
    torch.float32: _Format(24, 127, torch.int32, np.float32),
    torch.float64: _Format(53, 1023, torch.int64, np.float64),
}


def expanded(root: Expr, instructions: Container[str]) -> Expr:
    def expand(expr: Expr) -> Expr:
        if expr.op in instructions or expr.op not in DEFINITIONS:
            return expr
        return rewritten(DEFINITIONS[expr.op](*expr.args), expand)

    return rewritten(root, expand)


def _defines(definition: Callable[..., Expr]) -> Callable[..., Expr]:
    DEFINITIONS[definition.__name__] = definition
    return definition


# Comparisons.


@_defines
def maximum(a: Expr, b: Expr) -> Expr:
    """A NaN on either side wins. It is one instruction if `b` is a literal."""
    return where(b.ne(b), b, _at_least(a, b)) if a.dtype.is_floating_point else at_least(a, b)


@_defines
def minimum(a: Expr, b: Expr) -> Expr:
    return where(b.ne(b), b, _at_most(a, b)) if a.dtype.is_floating_point else at_most(a, b)


@_defines
def sign(x: Expr) -> Expr:
    if x.dtype.is_floating_point:
        return where(x.apply("differs", 0), x.like(1).apply("copysign", x), 0)
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@_defines
def differs(a: Expr, b: Expr) -> Expr:
    """Unlike `ne`, false for NaN."""
    return (a < b) | (a > b)


@_defines
def at_least(x: Expr, limit: Expr) -> Expr:
    """x, if either is NaN."""
    return where(limit > x, limit, x)


@_defines
def at_most(x: Expr, limit: Expr) -> Expr:
    return where(limit < x, limit, x)


def _at_least(x: Expr, limit: Expr | float) -> Expr:
    return x.apply("at_least", limit)


def _at_most(x: Expr, limit: Expr | float) -> Expr:
    return x.apply("at_most", limit)


# The parts of a float. AVX-512 has an instruction for each.


@_defines
def round(x: Expr) -> Expr:
    """To even. Floats as large as `whole` have no fraction."""
    whole = 2.0 ** (_FORMATS[x.dtype].bits - 1)
    return where(abs(x) < whole, (abs(x) + whole - whole).apply("copysign", x), x)


@_defines
def trunc(x: Expr) -> Expr:
    return abs(x).apply("floor").apply("copysign", x)


@_defines
def copysign(magnitude: Expr, x: Expr) -> Expr:
    return _from_bits(_bits(abs(magnitude)) | (_bits(x) & -(2 ** (8 * x.dtype.itemsize - 1))), x.dtype)


@_defines
def scale(x: Expr, n: Expr) -> Expr:
    """x 2^n for a whole n, in two factors, so that subnormal and infinite results come out right."""
    form = _FORMATS[x.dtype]
    n = _at_most(_at_least(n, 2 - 2 * form.bias), 2 * form.bias)
    whole = _bits(n + _shift(x)) - _bits(x.like(_shift(x)))
    half = whole.apply("shift_right", 1)
    for part in (half, whole - half):
        x = x * _from_bits((part + form.bias).apply("shift_left", form.bits - 1), x.dtype)
    return x


@_defines
def exponent(x: Expr) -> Expr:
    """The floor of log2 |x|."""
    form, tiny = _FORMATS[x.dtype], abs(x) < torch.finfo(x.dtype).tiny
    field = _bits(abs(where(tiny, x * 2.0**form.bits, x))).apply("shift_right", form.bits - 1)
    found = field.to(x.dtype) - where(tiny, x.like(form.bias + form.bits), form.bias)
    return where(x.eq(0), -math.inf, where(abs(x) < math.inf, found, abs(x)))


@_defines
def mantissa(x: Expr) -> Expr:
    """x over the power of two that brings it into [0.75, 1.5): 1 for 0 and infinity, NaN below 0."""
    form = _FORMATS[x.dtype]
    normal = where(x < torch.finfo(x.dtype).tiny, x * 2.0**form.bits, x)
    found = _from_bits(_bits(normal) & (2 ** (form.bits - 1) - 1) | _bits(x.like(1)), x.dtype)
    return where(x.apply("ge", 0), where(found < 1.5, found, found * 0.5), math.nan)


def _bits(x: Expr) -> Expr:
    return node("bitcast", _FORMATS[x.dtype].integer, (x,))


def _from_bits(bits: Expr, dtype: torch.dtype) -> Expr:
    return node("bitcast", dtype, (bits,))


def _shift(x: Expr) -> float:
    """Adding this rounds to a whole number, and leaves it in the significand's low bits."""
    return 1.5 * 2 ** (_FORMATS[x.dtype].bits - 1)


def _fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return a.apply("fma", b, c)


def _parts(constant: Fraction, count: int, like: Expr) -> list[float]:
    """Floats that add up to the constant, to `count` times the precision."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(_FORMATS[like.dtype].rounded(float(constant - sum(map(Fraction, parts))))))
    return parts


def _polynomial(x: Expr, table: Mapping[int, Sequence[float]]) -> Expr:
    *lower, highest = table[_FORMATS[x.dtype].bits]
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = _fma(total, x, coefficient)
    return total


# Exponentials.


@_defines
def exp(x: Expr) -> Expr:
    return _scaled_exp(*_in_octaves(_within_exp_range(x)))


@_defines
def exp2(x: Expr) -> Expr:
    x = _within_exp_range(x)
    n = x.apply("round")
    return _scaled_exp(n, (x - n) * math.log(2))


@_defines
def expm1(x: Expr) -> Expr:
    x = _at_least(_within_exp_range(x), -40)
    # Near the top, 2^n overflows before the result does.
    return where(x > 40, exp(x), _modest_expm1(x)).apply("copysign", x)


@_defines
def sigmoid(x: Expr) -> Expr:
    return x.like(1) / (exp(-x) + 1)


@_defines
def tanh(x: Expr) -> Expr:
    grown = _modest_expm1(_at_most(abs(x + x), 40))
    return (grown / (grown + 2)).apply("copysign", x)


@_defines
def cosh(x: Expr) -> Expr:
    n, r = _in_octaves(_within_exp_range(abs(x)))
    half = _scaled_exp(n - 1, r)
    return half + x.like(0.25) / half


@_defines
def sinh(x: Expr) -> Expr:
    grown = _modest_expm1(_at_most(abs(x), 40))
    return where(abs(x) > 40, cosh(x), (grown + grown / (grown + 1)) * 0.5).apply("copysign", x)


@_defines
def erf(x: Expr) -> Expr:
    """As 1 - e^(a p(a)), which needs no second formula for small or large arguments."""
    a = _at_most(abs(x), 4 if x.dtype == torch.float32 else 6)
    return _modest_expm1(a * _polynomial(a, coefficients.ERF)).apply("copysign", x)


def _within_exp_range(x: Expr) -> Expr:
    limit = _exp_limit(x)
    return _at_most(_at_least(x, -limit), limit)


def _exp_limit(x: Expr) -> int:
    """Past this, both e^x and 2^x are 0 or infinite."""
    return _FORMATS[x.dtype].bias + _FORMATS[x.dtype].bits + 2


def _in_octaves(x: Expr) -> tuple[Expr, Expr]:
    """(n, r) with x = n ln 2 + r, n whole and |r| <= ln(2) / 2."""
    n = _fma(x, 1 / math.log(2), _shift(x)) - _shift(x)
    for part in _parts(_LN2, 2, x):
        x = _fma(n, -part, x)
    return n, x


def _scaled_exp(n: Expr, r: Expr) -> Expr:
    return _fma(_fma(_polynomial(r, coefficients.EXP), r, 1), r, 1).apply("scale", n)


def _modest_expm1(x: Expr) -> Expr:
    n, r = _in_octaves(x)
    power = x.like(1).apply("scale", n)
    return _fma(_fma(_polynomial(r, coefficients.EXP), r * r, r), power, power - 1)


# Logarithms.


@_defines
def log(x: Expr) -> Expr:
    n, f = _as_power_of_two(x)
    return _fma(n, math.log(2), _small_log1p(f))


@_defines
def log2(x: Expr) -> Expr:
    n, f = _as_power_of_two(x)
    return _fma(_small_log1p(f), 1 / math.log(2), n)


@_defines
def log10(x: Expr) -> Expr:
    n, f = _as_power_of_two(x)
    return _fma(n, math.log10(2), _small_log1p(f) * (1 / math.log(10)))


@_defines
def log1p(x: Expr) -> Expr:
    total = x + 1
    n, f = _as_power_of_two(total)
    lost = (x - (total - 1)).apply("scale", -n)  # what rounding the sum took away
    return _fma(n, math.log(2), _small_log1p(where(abs(n) < 60, f + lost, f)))


def _as_power_of_two(x: Expr) -> tuple[Expr, Expr]:
    """(n, f) with x = 2^n (1 + f) and -0.25 <= f < 0.5."""
    m, n = x.apply("mantissa"), x.apply("exponent")
    return where(m < 1, n + 1, n), m - 1


def _small_log1p(f: Expr) -> Expr:
    return _fma(_polynomial(f, coefficients.LOG), f * f, f)


# Powers.


@_defines
def pow(x: Expr, y: Expr) -> Expr:
    """2^(y log2 |x|). Most of the logarithm is kept to twice the precision, since y magnifies its error."""
    n, f = _as_power_of_two(abs(x))
    high, low = _parts(1 / _LN2, 2, x)
    linear = f * high
    rest = _fma(_polynomial(f, coefficients.LOG) * high, f * f, _fma(f, low, _fma(f, high, -linear)))
    head = n + linear
    tail = (n - head) + linear + rest
    rough = y * (head + rest)
    whole = _within_exp_range(rough).apply("round")
    fraction = where(abs(rough) < _exp_limit(x), _fma(y, tail, _fma(y, head, -whole)), 0)
    magnitude = where(rough.ne(rough), rough, _scaled_exp(whole, fraction * math.log(2)))

    is_whole = y.apply("round").eq(y)
    is_odd = is_whole & (y * 0.5).apply("round").ne(y * 0.5)
    signed = where(is_odd, magnitude.apply("copysign", x), magnitude)
    signed = where((x < 0) & (x > -math.inf) & is_whole.apply("bitwise_not"), math.nan, signed)
    return where(y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf)), 1, signed)


# Circular functions.


@_defines
def sin(x: Expr) -> Expr:
    shifted = _fma(x, 1 / math.pi, _shift(x))
    return _sine(x, shifted - _shift(x), shifted)


@_defines
def cos(x: Expr) -> Expr:
    shifted = _fma(x, 1 / math.pi, 0.5) + _shift(x)
    return _sine(x, shifted - _shift(x) - 0.5, shifted)


@_defines
def tan(x: Expr) -> Expr:
    return x.apply("sin") / x.apply("cos")


def _sine(x: Expr, turns: Expr, shifted: Expr) -> Expr:
    """sin(x - turns pi), negated if the whole number in `shifted` is odd."""
    r = x.apply("bounded", detail=2.0**17 if x.dtype == torch.float32 else 2.0**40)
    for part in _parts(_PI, 3, x):
        r = _fma(turns, -part, r)
    r = _from_bits(_bits(r) ^ _bits(shifted).apply("shift_left", 8 * x.dtype.itemsize - 1), x.dtype)
    square = r * r
    return _fma(_polynomial(square, coefficients.SIN), square * r, r)
