"""Python's operators on numbers, of which at least one is known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cubepy.frontend import numbers
from cubepy.frontend.context import Context
from cubepy.frontend.numbers import Number
from cubepy.frontend.values import INT, TRUTH, Kind, Scalar
from cubepy.ir.nodes import FALSE, TRUE, Value, const
from cubepy.ir.types import BOOL, i64, u64

_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "not": "~", "shl": "<<", "shr": ">>"}


def apply(ctx: Context, name: str, kind: Kind, operands: Sequence[Number]) -> Scalar:
    """One IR operation on operands converted to `kind`."""
    if kind.type.is_float and name in _SYMBOLS:
        raise ctx.error(f"`{_SYMBOLS[name]}` needs integers, not {kind}")
    args = [numbers.convert(ctx, operand, kind.type) for operand in operands]
    result = ctx.b.op(name, *args)
    return Scalar(result, kind.weak and result.type is not BOOL)


def binary(ctx: Context, name: str, a: Number, b: Number) -> Number:
    if name in ("shl", "shr"):
        return _shift(ctx, name, a, b)
    if name == "pow":
        return power(ctx, a, b)
    if name == "div":
        return apply(ctx, name, numbers.float_kind(ctx, (a, b)), (a, b))
    if name in ("and", "or", "xor"):
        return apply(ctx, name, numbers.promote(ctx, (a, b)), (a, b))
    if name in ("min", "max") and numbers.promote(ctx, (a, b)) == TRUTH:
        return apply(ctx, "and" if name == "min" else "or", TRUTH, (a, b))
    kind = numbers.arithmetic_kind(ctx, (a, b))
    if name in ("floordiv", "mod") and kind.type.is_integer:
        nonzero = ctx.b.op("ne", numbers.convert(ctx, b, kind.type), 0)
        ctx.check(nonzero, "division", "integer division or modulo by zero")
    return apply(ctx, name, kind, (a, b))


def unary(ctx: Context, name: str, a: Number) -> Number:
    kind = numbers.kind_of(ctx, a) if name == "not" else numbers.arithmetic_kind(ctx, (a,))
    if name == "pos" or (name == "abs" and kind.type.kind == "u"):
        return numbers.as_kind(ctx, a, kind)
    return apply(ctx, name, kind, (a,))


def compare(ctx: Context, name: str, a: Number, b: Number) -> Scalar:
    """`eq`, `ne`, `lt` or `le`. Integers compare exactly, whatever their types."""
    kinds = [numbers.kind_of(ctx, x) for x in (a, b)]
    if any(kind.type.is_float for kind in kinds):
        return apply(ctx, name, numbers.float_kind(ctx, (a, b)), (a, b))
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    if a_high < b_low or b_high < a_low:
        below = a_high < b_low
        return Scalar(TRUE if {"eq": False, "ne": True}.get(name, below) else FALSE)
    low, high = min(a_low, b_low), max(a_high, b_high)
    for dtype in [
        *(k.type for k, x in zip(kinds, (a, b), strict=True) if isinstance(x, Scalar)),
        i64,
    ]:
        if dtype is not BOOL and dtype.min <= low and high <= dtype.max:
            return apply(ctx, name, Kind(dtype), (a, b))
    # A u64 beside a signed number, which is the lesser whenever it is negative.
    signed = a if a_low < 0 else b
    negative = compare(ctx, "lt", signed, 0).value
    if_negative = TRUE if {"eq": False, "ne": True}.get(name, signed is a) else FALSE
    return Scalar(
        ctx.b.op("select", negative, if_negative, apply(ctx, name, Kind(u64), (a, b)).value)
    )


def _bounds(value: Number) -> tuple[int, int]:
    if isinstance(value, Scalar):
        return value.value.type.min, value.value.type.max
    return int(value), int(value)


def _shift(ctx: Context, name: str, a: Number, count: Number) -> Scalar:
    operands = (a, count) if isinstance(count, Scalar) or isinstance(count, float) else (a,)
    kind = numbers.common_kind(ctx, operands) or numbers.kind_of(ctx, a)
    kind = INT if kind == TRUTH else kind
    if kind.type.is_float:
        raise ctx.error(f"`{_SYMBOLS[name]}` needs integers, not {kind}")
    b, dtype = ctx.b, kind.type
    value = numbers.convert(ctx, a, dtype)
    within = b.op(
        "and", compare(ctx, "le", 0, count).value, compare(ctx, "lt", count, dtype.bits).value
    )
    amount = b.cast(count.value, dtype) if isinstance(count, Scalar) else const(dtype, count)
    if name == "shr" and dtype.is_signed:
        result = b.op("shr", value, b.op("select", within, amount, dtype.bits - 1))
    else:
        result = b.op("select", within, b.op(name, value, amount), 0)
    return Scalar(result, kind.weak)


def power(ctx: Context, base: Number, exponent: Number) -> Scalar:
    kind = numbers.arithmetic_kind(ctx, (base, exponent))
    if isinstance(exponent, Scalar):
        if kind.type.is_float and not isinstance(base, Scalar) and base == 2:
            return apply(ctx, "exp2", kind, (exponent,))
        return apply(ctx, "pow" if kind.type.is_float else "ipow", kind, (base, exponent))
    value = numbers.convert(ctx, base, kind.type)
    if kind.type.is_integer:
        if exponent < 0:
            raise ctx.error(
                "an integer cannot be raised to a negative power", "make the base a float first"
            )
        numbers.convert(ctx, exponent, kind.type)
        return Scalar(_by_squaring(ctx, value, int(exponent)), kind.weak)
    if exponent == -1:
        return Scalar(ctx.b.op("div", 1.0, value), kind.weak)
    if exponent in (0, 1, 2) or (exponent in (3, 4) and kind.type.bits > 16):
        return Scalar(_by_squaring(ctx, value, int(exponent)), kind.weak)
    if abs(exponent) in (0.5, 1.5) and kind.type.bits > 16:
        return Scalar(_by_root(ctx, value, exponent), kind.weak)
    return apply(ctx, "pow", kind, (base, exponent))


def _by_root(ctx: Context, base: Value, exponent: float) -> Value:
    b = ctx.b
    # `pow` takes -inf and -0.0 as positive.
    x = b.op("select", b.op("eq", base, -math.inf), math.inf, b.op("add", base, 0.0))
    root = b.op("sqrt" if exponent > 0 else "rsqrt", x)
    return root if abs(exponent) < 1 else b.op("mul" if exponent > 0 else "div", root, x)


def _by_squaring(ctx: Context, base: Value, exponent: int) -> Value:
    result: Value = const(base.type, 1)
    for digit in bin(exponent)[2:]:
        result = ctx.b.op("mul", result, result)
        if digit == "1":
            result = ctx.b.op("mul", result, base)
    return result


def select(ctx: Context, condition: Value, a: Number, b: Number) -> Scalar:
    kind = numbers.promote(ctx, (a, b))
    x, y = (numbers.convert(ctx, value, kind.type) for value in (a, b))
    return Scalar(ctx.b.op("select", condition, x, y), kind.weak)
