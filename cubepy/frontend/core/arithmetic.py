"""Python's operators on numbers, of which at least one is known only at run time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from cubepy.frontend.core import complex_arithmetic, numbers, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.numbers import Number
from cubepy.frontend.core.values import BOOLEAN, INT, Complex, Kind, Scalar
from cubepy.ir.nodes import FALSE, TRUE, Value, const
from cubepy.ir.types import BOOL, i64, u32, u64

_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "not": "~", "shl": "<<", "shr": ">>"}
_RING = frozenset(["add", "sub", "mul"])  # on floats of one type, most of what matrices do
_OVERFLOWING = ("add", "sub", "mul", "neg", "abs")


def apply(ctx: Context, name: str, kind: Kind, operands: Sequence[Number]) -> Scalar:
    """One IR operation on operands converted to `kind`."""
    if kind.type.is_complex:
        return complex_arithmetic.apply(
            ctx, name, [numbers.as_kind(ctx, x, kind) for x in operands]
        )
    if kind.type.is_float and name in _SYMBOLS:
        raise ctx.error(f"`{_SYMBOLS[name]}` needs integers, not {kind}")
    if ctx.debug and name in _OVERFLOWING and kind.type.is_integer:
        _watch_for_overflow(ctx, name, kind, operands)
    return precision.compute(ctx, name, kind, operands, functools.partial(ctx.b.op, name))


def _watch_for_overflow(ctx: Context, name: str, kind: Kind, operands: Sequence[Number]) -> None:
    """Lets the `debug` client warn when the user's arithmetic wraps, as NumPy's scalars do."""
    is_users = not str(ctx.frame.function.__module__).startswith("cubepy.")
    if is_users and ctx.checked and (name == "mul" or not kind.weak):
        args = [numbers.convert(ctx, operand, kind.type) for operand in operands]
        ctx.b.emit("warn_of_overflow", args, of=name)


def binary(ctx: Context, name: str, a: Number, b: Number) -> Number:
    if name in _RING and (dtype := numbers.plain_float(a)) and numbers.plain_float(b) is dtype:
        return Scalar(ctx.b.op(name, a.value, b.value))  # type: ignore[union-attr]
    if numbers.is_complex(a) or numbers.is_complex(b):
        return complex_arithmetic.apply(ctx, name, (a, b))
    if name in ("shl", "shr"):
        return _shift(ctx, name, a, b)
    if name == "pow":
        return power(ctx, a, b)
    if name == "div":
        return apply(ctx, name, numbers.float_kind(ctx, (a, b)), (a, b))
    if name in ("and", "or", "xor"):
        return apply(ctx, name, numbers.promote(ctx, (a, b)), (a, b))
    if name in ("min", "max") and numbers.promote(ctx, (a, b)) == BOOLEAN:
        return apply(ctx, "and" if name == "min" else "or", BOOLEAN, (a, b))
    kind = numbers.arithmetic_kind(ctx, (a, b))
    if name in ("floordiv", "mod") and kind.type is u32 and _is_int(a):
        exact = binary(ctx, name, a, numbers.as_kind(ctx, b, INT))
        return numbers.as_kind(ctx, exact, kind) if name == "mod" else exact
    if name in ("floordiv", "mod", "min", "max") and kind.type.kind == "u":
        a, b = (_require_fit(ctx, name, x, kind) if _is_int(x) else x for x in (a, b))
    if name in ("floordiv", "mod") and kind.type.is_integer:
        nonzero = ctx.b.op("ne", numbers.convert(ctx, b, kind.type), 0)
        ctx.check(nonzero, "division", "integer division or modulo by zero")
    return apply(ctx, name, kind, (a, b))


def _is_int(value: Number) -> bool:
    return isinstance(value, Scalar) and value.kind == INT


def _require_fit(ctx: Context, name: str, value: Number, kind: Kind) -> Number:
    """Checks that an `int` fits the unsigned `kind`, where wrapping would change the result."""
    if name == "max" or (name == "min" and kind.type is u32):  # clamping changes no result
        value = (
            binary(ctx, "max", value, 0) if name == "max" else binary(ctx, "min", value, u32.max)
        )
    bounds = compare(ctx, "le", 0, value), compare(ctx, "le", value, min(kind.type.max, i64.max))
    message = f"an int does not fit in the {kind} that it meets: write int(...) around that"
    ctx.check(ctx.b.all([bound.value for bound in bounds]), "value", message)
    return value


def unary(ctx: Context, name: str, a: Number) -> Number:
    kind = numbers.kind_of(ctx, a) if name == "not" else numbers.arithmetic_kind(ctx, (a,))
    if name == "pos" or (name == "abs" and kind.type.kind == "u"):
        return numbers.as_kind(ctx, a, kind)
    return apply(ctx, name, kind, (a,))


def compare(ctx: Context, name: str, a: Number, b: Number) -> Scalar:
    """`eq`, `ne`, `lt` or `le`. Integers compare exactly, whatever their types."""
    if numbers.is_complex(a) or numbers.is_complex(b):
        return complex_arithmetic.apply(ctx, name, (a, b))
    kinds = [numbers.kind_of(ctx, x) for x in (a, b)]
    if _is_integer(a) and isinstance(b, float) and math.isfinite(b):
        return _compare_with_fraction(ctx, name, a, b, math.ceil if name == "lt" else math.floor)
    if _is_integer(b) and isinstance(a, float) and math.isfinite(a):
        return _compare_with_fraction(ctx, name, a, b, math.floor if name == "lt" else math.ceil)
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


def _is_integer(value: Number) -> bool:
    return isinstance(value, Scalar) and value.value.type.is_integer


def _compare_with_fraction(
    ctx: Context, name: str, a: Number, b: Number, to_integer: Callable[[float], int]
) -> Scalar:
    """Compares an integer with a float literal exactly: `n < 2.5` becomes `n < 3`."""
    if name in ("eq", "ne") and any(isinstance(x, float) and x % 1 for x in (a, b)):
        return Scalar(TRUE if name == "ne" else FALSE)
    a, b = (to_integer(x) if isinstance(x, float) else x for x in (a, b))
    return compare(ctx, name, a, b)


def _bounds(value: Number) -> tuple[int, int]:
    if isinstance(value, Scalar):
        return value.value.type.min, value.value.type.max
    return int(value.real), int(value.real)


def _shift(ctx: Context, name: str, a: Number, count: Number) -> Scalar:
    """Python's shift, for any count. The IR's would take the count modulo the width."""
    operands = (a, count) if isinstance(count, Scalar) or isinstance(count, float) else (a,)
    kind = numbers.common_kind(ctx, operands) or numbers.kind_of(ctx, a)
    kind = INT if kind == BOOLEAN else kind
    if kind.type.is_float:
        raise ctx.error(f"`{_SYMBOLS[name]}` needs integers, not {kind}")
    b, dtype = ctx.b, kind.type
    if isinstance(count, int) and count < 0:
        raise ctx.error("negative shift count", "shift the other way")
    if name == "shl" and isinstance(count, int) and count >= dtype.bits:
        wider = f"{dtype.kind}{max(32, 2 * dtype.bits, 64 * (count >= 32))}"
        raise numbers.too_narrow(
            ctx,
            dtype,
            f"`<< {numbers.shown(count)}` shifts every bit out of {kind}, which has {dtype.bits}",
            f"widen it first, as in {wider}(x) << {count}"
            if count < 64
            else "shift by less than 64",
        )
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
    if isinstance(exponent, complex | Complex) or numbers.is_complex(base):
        return complex_arithmetic.apply(ctx, "pow", (base, exponent))
    kind = numbers.arithmetic_kind(ctx, (base, exponent))
    if isinstance(exponent, Scalar):
        if kind.type.is_float and not isinstance(base, Scalar) and base == 2:
            return apply(ctx, "exp2", kind, (exponent,))
        if kind.type.is_integer and numbers.kind_of(ctx, base).weak:
            _require_whole_power(ctx, base, exponent)
        return apply(ctx, "pow" if kind.type.is_float else "ipow", kind, (base, exponent))
    if kind.type.is_integer:
        value = numbers.convert(ctx, base, kind.type)
        if exponent < 0:
            raise ctx.error(
                "an integer cannot be raised to a negative power", "make the base a float first"
            )
        numbers.convert(ctx, exponent, kind.type)
        return Scalar(_by_squaring(ctx, value, int(exponent)), kind.weak)
    if exponent == -1:
        return apply(ctx, "div", kind, (1.0, base))
    if exponent == 2:
        return apply(ctx, "mul", kind, (base, base))
    if exponent in (0, 1) or (exponent in (3, 4) and kind.type.bits > 16):
        whole = int(exponent)
        return precision.compute(ctx, "pow", kind, [base], lambda x: _by_squaring(ctx, x, whole))
    if abs(exponent) in (0.5, 1.5) and kind.type.bits > 16:
        return precision.compute(ctx, "pow", kind, [base], lambda x: _by_root(ctx, x, exponent))
    return apply(ctx, "pow", kind, (base, exponent))


def _require_whole_power(ctx: Context, base: Number, exponent: Number) -> None:
    """Checks that a power of ints is an int.

    Python would give a float for `10 ** -k`, but the type cannot depend on the sign of `k`.
    """
    cases = [("le", 0, exponent), ("eq", base, 1), ("eq", base, -1)]
    tests = (compare(ctx, *case).value for case in cases)
    message = "an int cannot be raised to a negative power: make the base a float, as in 10.0 ** k"
    ctx.check(functools.reduce(functools.partial(ctx.b.op, "or"), tests), "value", message)


def _by_root(ctx: Context, base: Value, exponent: float) -> Value:
    """`base ** exponent` for 0.5, 1.5 and their negatives, from a square root."""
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
    if kind.type.is_complex:
        return complex_arithmetic.select(ctx, condition, a, b)
    choose = functools.partial(ctx.b.op, "select", condition)
    return precision.compute(ctx, "select", kind, (a, b), choose)
