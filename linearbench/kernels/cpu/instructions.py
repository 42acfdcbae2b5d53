"""The table from an expression's op to LLVM's instruction."""

from collections.abc import Callable, Sequence

import torch
from llvmlite import ir

from linearbench.kernels.cpu.vectors import INT32, Emitter, Value, suffix
from linearbench.kernels.expression import COMPARISONS, HALF_TYPES, Expr

_CURRENT_ROUNDING = INT32(4)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda e, *args: e.intrinsic(f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)


def _avx512(name: str, *settings: int) -> Callable[..., Value]:
    def emit(e: Emitter, *args: Value) -> Value:
        full_name = f"llvm.x86.avx512.mask.{name}.{'ps' if e.lanes == 16 else 'pd'}.512"
        every_lane = args[0].type(None), ir.IntType(e.lanes)(-1), _CURRENT_ROUNDING
        return e.intrinsic(full_name, args[0].type, *args, *map(INT32, settings), *every_lane)

    return emit


def _extreme(name: str) -> Callable[..., Value]:
    """x86's own, since LLVM turns a comparison and two choices into three instructions."""

    def emit(e: Emitter, x: Value, limit: Value) -> Value:
        full_name = f"llvm.x86.avx512.{name}.{'ps' if e.lanes == 16 else 'pd'}.512"
        return e.intrinsic(full_name, x.type, limit, x, _CURRENT_ROUNDING)

    return emit


def _compares(emit: Callable[..., Value], symbol: str) -> Callable[..., Value]:
    return lambda e, a, b: emit(e, symbol, a, b)


_ON_FLOATS: dict[str, Callable[..., Value]] = {
    **{name: _compares(Emitter.fcmp_ordered, symbol) for name, symbol in COMPARISONS.items()},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign", "fma")},
    "ne": _compares(Emitter.fcmp_unordered, "!="),
    "differs": _compares(Emitter.fcmp_ordered, "!="),
    "add": Emitter.fadd,
    "sub": Emitter.fsub,
    "mul": Emitter.fmul,
    "div": Emitter.fdiv,
    "neg": Emitter.fneg,
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("roundeven"),
}
_ON_INTEGERS: dict[str, Callable[..., Value]] = {
    **{name: _compares(Emitter.icmp_signed, symbol) for name, symbol in COMPARISONS.items()},
    "add": Emitter.add,
    "sub": Emitter.sub,
    "mul": Emitter.mul,
    "neg": lambda e, a: e.sub(a.type(None), a),
    "abs": lambda e, a: e.select(e.icmp_signed("<", a, a.type(None)), e.sub(a.type(None), a), a),
    "bitwise_and": Emitter.and_,
    "bitwise_or": Emitter.or_,
    "bitwise_xor": Emitter.xor,
    "bitwise_not": Emitter.not_,
    "shift_left": Emitter.shl,
    "shift_right": Emitter.ashr,
}
_WITH_AVX512 = {
    "at_least": _extreme("max"),
    "at_most": _extreme("min"),
    "scale": _avx512("scalef"),
    "exponent": _avx512("getexp"),
    "mantissa": _avx512("getmant", 0b1111),  # in [0.75, 1.5), and NaN below 0
}

PORTABLE = frozenset((*_ON_FLOATS, *_ON_INTEGERS))
AVX512 = PORTABLE | _WITH_AVX512.keys()


def instruction(e: Emitter, expr: Expr, args: Sequence[Value]) -> Value:
    source = expr.args[0].dtype
    if expr.op == "cast":
        return converted(e, args[0], source, expr.dtype)
    if expr.op == "bitcast":
        return e.bitcast(args[0], e.vector(expr.dtype))
    if expr.op == "where":
        return e.select(*args)
    table = _ON_FLOATS if source.is_floating_point else _ON_INTEGERS
    return (_WITH_AVX512.get(expr.op) or table[expr.op])(e, *args)


def converted(e: Emitter, value: Value, source: torch.dtype, target: torch.dtype) -> Value:
    if source == target:
        return value
    if torch.float32 not in (source, target) and (source in HALF_TYPES or target in HALF_TYPES):
        return converted(e, converted(e, value, source, torch.float32), torch.float32, target)
    kind, sixteen = e.vector(target), e.literal(16, torch.int32)
    if source == torch.bfloat16:
        return e.bitcast(e.shl(e.zext(value, sixteen.type), sixteen), kind)
    if target == torch.bfloat16:
        bits = e.bitcast(value, sixteen.type)
        to_even = e.add(
            e.and_(e.lshr(bits, sixteen), e.literal(1, torch.int32)), e.literal(0x7FFF, torch.int32)
        )
        rounded = e.lshr(e.add(bits, to_even), sixteen)
        return e.trunc(
            e.select(e.fcmp_ordered("==", value, value), rounded, e.literal(0x7FC0, torch.int32)), kind
        )
    if target == torch.bool:
        return (e.fcmp_unordered if source.is_floating_point else e.icmp_signed)(
            "!=", value, value.type(None)
        )
    if source == torch.bool:
        return e.select(value, e.literal(1, target), kind(None))
    if source.is_floating_point != target.is_floating_point:
        return (e.fptosi if source.is_floating_point else e.sitofp)(value, kind)
    widen, narrow = (e.fpext, e.fptrunc) if source.is_floating_point else (e.sext, e.trunc)
    return (widen if target.itemsize > source.itemsize else narrow)(value, kind)


class _BFloat(ir.Type):
    def __str__(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def dot_of_pairs(e: Emitter, total: Value, first: Value, second: Value) -> Value:
    """Add two products of bfloat16s to each lane. Subnormal factors count as zero."""
    pairs = (e.bitcast(value, ir.VectorType(_BFLOAT, 32)) for value in (first, second))
    return e.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def flushed_to_bfloat16(e: Emitter, value: Value) -> Value:
    """In one instruction, which rounds subnormals to zero, as the dot product has done."""
    rounded = e.intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, 16), value)
    return e.bitcast(rounded, e.vector(torch.bfloat16))
