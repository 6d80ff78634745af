"""The functions of `math` and NumPy that are built from others, mostly in `math_prelude`."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.builtins import complex_prelude, math_prelude
from cubepy.frontend.builtins.maths import on_numbers
from cubepy.frontend.core import arithmetic, numbers, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import INT, Complex, Kind, Scalar
from cubepy.frontend.operations import (
    calls,
    elementwise,
    operators,
)
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.nodes import Value
from cubepy.ir.ops import OPS
from cubepy.ir.types import f32, f64, i64, u8, u64


def _inline_sized(ctx: Context, helper: Callable[..., Any], kind: Kind, *args: Any) -> Any:
    """Inlines a function of the prelude, on operands converted to one sized type."""
    sized = [Scalar(numbers.convert(ctx, arg, kind.type)) for arg in args]
    return calls.call(ctx, as_kernel_code(helper), sized, {})


def _on_floats(like: str, helper: Callable[..., Any], ctx: Context, *args: Any) -> Scalar:
    """Inlines a function of floats, in the precision that the operation `like` would keep."""

    def build(*values: Value) -> Value:
        result = calls.call(ctx, as_kernel_code(helper), list(map(Scalar, values)), {})
        return numbers.convert(ctx, result, OPS[like].fixed_result or values[0].type)

    return precision.compute(ctx, like, numbers.float_kind(ctx, args), args, build)


for _helper in (
    math_prelude.logaddexp,
    math_prelude.logaddexp2,
    math_prelude.heaviside,
    math_prelude.sinc,
):
    _function = getattr(np, _helper.__name__)
    _lower = functools.partial(_on_floats, "exp", _helper)
    on_numbers(_function, count=_helper.__code__.co_argcount)(_lower)
on_numbers(math.remainder, count=2)(functools.partial(_on_floats, "mod", math_prelude.remainder))


@on_numbers(math.nextafter, np.nextafter, count=2)
def _nextafter(ctx: Context, x: Any, towards: Any) -> Scalar:
    if any(numbers.kind_of(ctx, value).type.is_fp8 for value in (x, towards)):
        raise ctx.error(
            "nextafter() does not take 8-bit floats", "step their bits with bitcast(u8, x)"
        )
    kind = numbers.float_kind(ctx, (x, towards))
    return numbers.as_kind(ctx, _inline_sized(ctx, math_prelude.nextafter, kind, x, towards), kind)


@on_numbers(math.ldexp, np.ldexp, count=2)
def _ldexp(ctx: Context, x: Any, n: Any) -> Scalar:
    exponent = numbers.as_kind(ctx, numbers.integer(ctx, n, "the exponent"), INT)

    def build(value: Value) -> Value:
        wide = Scalar(ctx.b.cast(value, f32) if value.type.bits < 32 else value)
        scaled = calls.call(ctx, as_kernel_code(math_prelude.ldexp), [wide, exponent], {})
        return numbers.convert(ctx, scaled, value.type)

    return precision.compute(ctx, "exp2", numbers.float_kind(ctx, [x]), [x], build)


def _in_parts(ctx: Context, helper: Callable[..., Any], x: Any) -> tuple[Scalar, ...]:
    """For `frexp` and `modf`. They magnify rounding errors, so a `float` is taken at 64 bits."""
    if handlers_of(x).is_elementwise:
        parts = (lambda item, n=n: _in_parts(ctx, helper, item)[n] for n in (0, 1))
        return tuple(elementwise.apply(ctx, part, [x]) for part in parts)
    kind = numbers.float_kind(ctx, [x := numbers.number(ctx, x)])
    is_wide = kind == numbers.FLOAT32 and numbers.has_64_bits(x)

    def result(given: numbers.Number) -> Scalar:
        part = numbers.as_scalar(ctx, given)
        if not part.kind.type.is_float:
            return numbers.as_kind(ctx, part, INT)
        value = numbers.convert(ctx, part, kind.type)
        return Scalar(value, True, wide=part.value) if is_wide else Scalar(value, kind.weak)

    return tuple(map(result, _inline_sized(ctx, helper, Kind(f64) if is_wide else kind, x)))


@builtin(math.frexp, np.frexp)
def _frexp(ctx: Context, x: Any, /) -> tuple[Scalar, ...]:
    return _in_parts(ctx, math_prelude.frexp, x)


@builtin(math.modf, np.modf)
def _modf(ctx: Context, x: Any, /) -> tuple[Scalar, ...]:
    return _in_parts(ctx, math_prelude.modf, x)


@builtin(math.isclose)
def _isclose(ctx: Context, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    isclose = functools.partial(_on_floats, "le", math_prelude.isclose, ctx)
    return elementwise.apply(ctx, isclose, [a, b, rel_tol, abs_tol])


@builtin(np.isclose)
def _numpy_isclose(ctx: Context, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    def isclose(*args: Any) -> Any:
        if not any(map(numbers.is_complex, args[:2])):
            return _on_floats("le", math_prelude.isclose_to_second, ctx, *args)
        pair = (numbers.as_kind(ctx, z, numbers.promote(ctx, args[:2])) for z in args[:2])
        return calls.call_prelude(ctx, complex_prelude.isclose_to_second, *pair, *args[2:])

    return elementwise.apply(ctx, isclose, [a, b, rtol, atol])


@builtin(np.nan_to_num)
def _nan_to_num(
    ctx: Context, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    def finite(value: Any) -> Any:
        if numbers.is_complex(value):
            return Complex(*map(finite, numbers.as_scalar(ctx, value).parts))
        if not (kind := numbers.kind_of(ctx, value)).type.is_float:
            return value
        most = kind.type.max
        cases = [
            ("ne", value, nan),
            ("eq", math.inf, most if posinf is None else posinf),
            ("eq", -math.inf, -most if neginf is None else neginf),
        ]
        result = value
        for relation, other, instead in cases:
            found = arithmetic.compare(ctx, relation, value, other).value
            replacement = numbers.as_kind(ctx, numbers.number(ctx, instead), kind)
            result = arithmetic.select(ctx, found, replacement, result)
        return result

    return elementwise.apply(ctx, finite, [x])


def _integers(ctx: Context, name: str, *args: Any) -> Kind:
    if (kind := numbers.arithmetic_kind(ctx, args)).type.is_float:
        raise ctx.error(f"{name}() needs integers, not {kind}")
    return kind


def _on_integers(helper: Callable[..., Any], ctx: Context, *args: Any) -> Scalar:
    kind = _integers(ctx, helper.__name__, *args)
    return numbers.as_kind(ctx, _inline_sized(ctx, helper, kind, *args), kind)


def _on_any_number_of_ints(helper: Callable[..., Any], ctx: Context, *args: Any) -> Any:
    result: Any = int(helper is math_prelude.lcm)
    for arg in args:
        wide = numbers.integer(ctx, arg, f"an argument of {helper.__name__}()")
        result = _on_integers(helper, ctx, wide, result)
    return result


for _helper in (math_prelude.gcd, math_prelude.lcm):
    on_numbers(getattr(np, _helper.__name__), count=2)(functools.partial(_on_integers, _helper))
    builtin(getattr(math, _helper.__name__))(functools.partial(_on_any_number_of_ints, _helper))


@builtin(pow)
def _pow(ctx: Context, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operators.binary(ctx, ast.Pow(), base, exp)
    base, exp, mod = (numbers.number(ctx, x) for x in (base, exp, mod))
    kind = _integers(ctx, "pow", base, mod)
    _integers(ctx, "pow", exp)
    if isinstance(exp, int) and exp < 0:
        raise ctx.error("pow() with a modulus takes no negative power in a kernel")
    usable = [
        arithmetic.compare(ctx, "le", 0, exp).value,
        arithmetic.compare(ctx, "ne", mod, 0).value,
    ]
    ctx.check(
        ctx.b.all(usable),
        "value",
        "pow() needs a modulus that is not zero, and a power that is not negative",
    )
    wide = [numbers.as_kind(ctx, x, Kind(u64 if kind.type is u64 else i64)) for x in (base, mod)]
    args = [wide[0], numbers.as_kind(ctx, exp, Kind(u64)), wide[1]]
    return numbers.as_kind(
        ctx, calls.call(ctx, as_kernel_code(math_prelude.modular_power), args, {}), kind
    )


@on_numbers(math.isqrt)
def _isqrt(ctx: Context, n: Any) -> Any:
    kind = _integers(ctx, "isqrt", n)
    ctx.check(arithmetic.compare(ctx, "le", 0, n).value, "value", "isqrt() of a negative number")
    return _inline_sized(ctx, math_prelude.isqrt, kind, n)


@on_numbers(np.bitwise_count)
def _bitwise_count(ctx: Context, n: Any) -> Scalar:
    kind = _integers(ctx, "bitwise_count", n)
    ones = arithmetic.apply(ctx, "count_ones", kind, [arithmetic.unary(ctx, "abs", n)])
    return numbers.as_kind(ctx, ones, Kind(u8))
