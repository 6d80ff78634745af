"""The elementwise functions of `math`, NumPy and cubepy."""

from __future__ import annotations

import ast
import cmath
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.core import arithmetic, flow, numbers, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    INT,
    Complex,
    Kind,
    Record,
    Scalar,
    Tile,
    View,
    describe,
    is_comptime,
)
from cubepy.frontend.operations import calls, elementwise, operators, records, subscripts
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.nodes import FALSE, TRUE
from cubepy.ir.ops import OPS
from cubepy.ir.types import DType, f32, f64, scalar_type, signed
from cubepy.lang import intrinsics, maths

Lowering = Callable[..., Any]

_ON_COMPLEX: dict[Any, Lowering] = {}


def on_complex(*functions: Any) -> Callable[[Lowering], Lowering]:
    """Registers what these functions of `on_numbers` do if an operand is complex."""

    def register(lower: Lowering) -> Lowering:
        _ON_COMPLEX.update(dict.fromkeys(functions, lower))
        return lower

    return register


def on_numbers(
    *functions: Any, count: int = 1, always: bool = False
) -> Callable[[Lowering], Lowering]:
    """Registers a built-in of `count` numbers, which takes vectors and tiles element by element."""

    def register(lower: Lowering) -> Lowering:
        def on_elements(function: Any, ctx: Context, *args: Any) -> Any:
            if not any(map(numbers.is_complex, args)):
                return lower(ctx, *args)
            if function in _ON_COMPLEX:
                return _ON_COMPLEX[function](ctx, *args)
            name = function.__name__
            hint = f"write cmath.{name}(...)" if getattr(cmath, name, 0) in _ON_COMPLEX else ""
            raise ctx.error(f"{name}() needs real numbers, not complex ones", hint or Complex.HINT)

        def spread(function: Any, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(function, np.ufunc) and (out := kwargs.pop("out", None)) is not None:
                subscripts.set_item(ctx, out, ..., spread(function, ctx, *args, **kwargs))
                return out
            if kwargs and inspect.isfunction(functions[0]):
                args = ctx.python(inspect.signature(functions[0]).bind, *args, **kwargs).args
            elif kwargs:
                other = " but `out`" * isinstance(function, np.ufunc)
                raise ctx.error(f"{function.__name__}() takes no keywords{other} in a kernel")
            if len(args) != count:
                wanted = f"{count} argument{'s' * (count > 1)}"
                raise ctx.error(f"{function.__name__}() takes {wanted} in a kernel")
            return elementwise.apply(ctx, functools.partial(on_elements, function, ctx), args)

        for function in functions:
            builtin(function, always=always)(functools.partial(spread, function))
        return lower

    return register


def _as_floats(name: str, ctx: Context, *args: Any) -> Scalar:
    return arithmetic.apply(ctx, name, numbers.float_kind(ctx, args), args)


def _as_math_does(name: str, ctx: Context, *args: Any) -> Scalar:
    """Unlike NumPy, `math` widens a 16-bit float first, so `math.exp(12)` of one is finite."""
    if not numbers.is_half(kind := numbers.float_kind(ctx, args)):
        return _as_floats(name, ctx, *args)
    return precision.unrounded(ctx, arithmetic.apply(ctx, name, Kind(f32), args).value, kind)


_NUMPY_NAMES = {
    name: "arc" + name[1:] for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")
}
_ROUNDINGS = ("floor", "ceil", "trunc")

for _name, _info in OPS.items():
    _own_rule = _name in ("div", "truncate", "fmod", "fmin", "fmax") or "approx_" in _name
    if _info.kinds == "f" and not _own_rule:
        _spellings = [getattr(maths, _name, None)]
        if _name not in _ROUNDINGS:
            _spellings += [getattr(np, _NUMPY_NAMES.get(_name, _name), None)] * (_name != "pow")
            if hasattr(math, _name) and _name not in ("log", "hypot"):
                _lower = functools.partial(_as_math_does, _name)
                on_numbers(getattr(math, _name), count=len(_info.operands))(_lower)
        _lower = functools.partial(_as_floats, _name)
        on_numbers(*filter(None, _spellings), count=len(_info.operands))(_lower)


@on_numbers(np.float_power, count=2)
def _float_power(ctx: Context, base: Any, exponent: Any) -> Scalar:
    return arithmetic.power(ctx, numbers.as_kind(ctx, base, Kind(f64)), exponent)


def _rounded(name: str, to_int: bool, ctx: Context, x: Any) -> Any:
    if numbers.kind_of(ctx, x).type.is_float:
        x = _as_floats(name, ctx, x)
    return numbers.as_kind(ctx, x, INT) if to_int else x


for _name in _ROUNDINGS:
    on_numbers(getattr(math, _name))(functools.partial(_rounded, _name, True))
    on_numbers(getattr(np, _name))(functools.partial(_rounded, _name, False))


@builtin(np.round, np.around)
def _round(ctx: Context, a: Any, decimals: Any = 0) -> Any:
    def on_parts(x: Any) -> Any:
        if not numbers.is_complex(x):
            return calls.call(ctx, round, [x, decimals], {})
        z = numbers.as_scalar(ctx, x)
        return Complex(*(numbers.as_kind(ctx, on_parts(part), z.kind.part) for part in z.parts))

    return elementwise.apply(ctx, on_parts, [a])


_OPERATORS: dict[Any, ast.operator | ast.cmpop] = {
    np.add: ast.Add(),
    np.subtract: ast.Sub(),
    np.multiply: ast.Mult(),
    np.divide: ast.Div(),
    np.floor_divide: ast.FloorDiv(),
    np.remainder: ast.Mod(),
    np.power: ast.Pow(),
    np.left_shift: ast.LShift(),
    np.right_shift: ast.RShift(),
    np.bitwise_and: ast.BitAnd(),
    np.bitwise_or: ast.BitOr(),
    np.bitwise_xor: ast.BitXor(),
    np.equal: ast.Eq(),
    np.not_equal: ast.NotEq(),
    np.less: ast.Lt(),
    np.less_equal: ast.LtE(),
    np.greater: ast.Gt(),
    np.greater_equal: ast.GtE(),
}


def _unary(name: str, ctx: Context, x: Any) -> Any:
    return arithmetic.unary(ctx, name, x)


def _extreme(name: str, ctx: Context, a: Any, b: Any) -> Any:
    is_float = numbers.promote(ctx, (a, b)).type.is_float
    return arithmetic.binary(ctx, name if is_float else name[-3:], a, b)


def _logical(name: str, ctx: Context, *args: Any) -> Scalar:
    return Scalar(ctx.b.op(name, *(operators.truth(ctx, arg) for arg in args)))


def _scaled(factor: float, ctx: Context, x: Any) -> Scalar:
    return _as_floats("mul", ctx, x, factor)


for _function, _op in _OPERATORS.items():
    _lower = functools.partial(operators.as_function, _op)
    on_complex(_function)(on_numbers(_function, count=2)(_lower))
for _function, _name in {
    np.negative: "neg",
    np.positive: "pos",
    np.abs: "abs",
    np.invert: "not",
}.items():
    on_complex(_function)(on_numbers(_function)(functools.partial(_unary, _name)))
for _name in ("and", "or", "xor", "not"):
    _function = getattr(np, f"logical_{_name}")
    _lower = functools.partial(_logical, _name)
    on_complex(_function)(on_numbers(_function, count=_function.nin)(_lower))
on_numbers(np.minimum, count=2)(functools.partial(_extreme, "min"))
on_numbers(np.maximum, count=2)(functools.partial(_extreme, "max"))
on_numbers(np.fmin, maths.fmin, count=2)(functools.partial(_extreme, "fmin"))
on_numbers(np.fmax, maths.fmax, count=2)(functools.partial(_extreme, "fmax"))
on_numbers(math.fabs, np.fabs)(functools.partial(_as_floats, "abs"))
on_numbers(math.fmod, count=2)(functools.partial(_as_floats, "fmod"))
on_numbers(math.degrees, np.degrees, np.rad2deg)(functools.partial(_scaled, 180 / math.pi))
on_numbers(math.radians, np.radians, np.deg2rad)(functools.partial(_scaled, math.pi / 180))


@builtin(math.log)
def _log(ctx: Context, x: Any, base: Any = None, /) -> Any:
    if base is None:
        return elementwise.apply(ctx, functools.partial(_as_math_does, "log", ctx), [x])
    divisor, dividend = (
        ctx.python(math.log, n) if is_comptime(n) else _log(ctx, n) for n in (base, x)
    )
    return operators.binary(ctx, ast.Div(), dividend, divisor)


@builtin(math.hypot)
def _hypot(ctx: Context, first: Any, /, *others: Any) -> Any:
    result = _as_floats("abs", ctx, numbers.number(ctx, first)) if not others else first
    for other in others:
        result = elementwise.apply(
            ctx, functools.partial(_as_math_does, "hypot", ctx), (result, other)
        )
    return result


@on_numbers(np.fmod, count=2)
def _fmod(ctx: Context, a: Any, b: Any) -> Any:
    if numbers.promote(ctx, (a, b)).type.is_float:
        return _as_floats("fmod", ctx, a, b)
    floored = numbers.as_scalar(ctx, arithmetic.binary(ctx, "mod", a, b))
    signs = [arithmetic.compare(ctx, "lt", x, 0).value for x in (a, b)]
    overshot = ctx.b.op("and", ctx.b.op("xor", *signs), ctx.b.op("ne", floored.value, 0))
    return arithmetic.select(ctx, overshot, arithmetic.binary(ctx, "sub", floored, b), floored)


@on_complex(np.square)
@on_numbers(np.square)
def _square(ctx: Context, x: Any) -> Any:
    return arithmetic.binary(ctx, "mul", x, x)


@on_numbers(np.reciprocal)
def _reciprocal(ctx: Context, x: Any) -> Any:
    if not numbers.kind_of(ctx, x).type.is_float:
        raise ctx.error("np.reciprocal needs a float in a kernel")
    return _as_floats("div", ctx, 1.0, x)


@on_numbers(np.sign)
def _sign(ctx: Context, x: Any) -> Any:
    x = numbers.as_scalar(ctx, arithmetic.unary(ctx, "pos", x))
    zero_or_nan = arithmetic.unary(ctx, "abs", x)
    if x.kind.type.kind != "u":
        zero_or_nan = arithmetic.select(
            ctx, arithmetic.compare(ctx, "lt", x, 0).value, -1, zero_or_nan
        )
    return arithmetic.select(ctx, arithmetic.compare(ctx, "lt", 0, x).value, 1, zero_or_nan)


@on_numbers(np.signbit)
def _signbit(ctx: Context, x: Any) -> Scalar:
    value = numbers.as_scalar(ctx, x).value
    if value.type.is_float:
        value = ctx.b.op("bitcast", value, type=signed(value.type.bits))
    return arithmetic.compare(ctx, "lt", Scalar(value), 0)


@on_numbers(math.isnan, np.isnan)
def _isnan(ctx: Context, x: Any) -> Scalar:
    return arithmetic.compare(ctx, "ne", x, x)


@on_numbers(math.isinf, np.isinf)
def _isinf(ctx: Context, x: Any) -> Scalar:
    if not numbers.kind_of(ctx, x).type.is_float:
        return Scalar(FALSE)
    return arithmetic.compare(ctx, "eq", arithmetic.unary(ctx, "abs", x), math.inf)


@on_numbers(math.isfinite, np.isfinite)
def _isfinite(ctx: Context, x: Any) -> Scalar:
    if not numbers.kind_of(ctx, x).type.is_float:
        return Scalar(TRUE)
    return arithmetic.compare(ctx, "lt", arithmetic.unary(ctx, "abs", x), math.inf)


@builtin(np.clip)
def _clip(
    ctx: Context,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    if out is not None:
        subscripts.set_item(ctx, out, ..., _clip(ctx, a, a_min, a_max, min=min, max=max))
        return out
    if isinstance(a, View) and all(bound is None for bound in (a_min, a_max, min, max)):
        return calls.call(ctx, np.copy, [a], {})
    for name, bound in ("max", a_min), ("max", min), ("min", a_max), ("min", max):
        if bound is not None:
            a = elementwise.apply(ctx, functools.partial(_limited, name, ctx), [a, bound])
    return a


def _limited(name: str, ctx: Context, x: Any, limit: Any) -> Any:
    """`max` or `min`, except that at a tie all the gradient goes to `x`, as in torch's `clamp`."""
    result = _extreme(name, ctx, x, limit)
    if not (ctx.derivative_order and numbers.kind_of(ctx, result).type.is_float):
        return result
    return arithmetic.select(ctx, arithmetic.compare(ctx, "eq", x, limit).value, x, result)


@on_numbers(maths.clamp, count=3)
def _clamp(ctx: Context, x: Any, low: Any, high: Any) -> Any:
    kind = numbers.promote(ctx, (x, low, high))
    return _limited("min", ctx, _limited("max", ctx, numbers.as_kind(ctx, x, kind), low), high)


@builtin(maths.select, np.where)
def _select(ctx: Context, condition: Any, a: Any, b: Any) -> Any:
    def on_numbers(truth: Any, x: Any, y: Any) -> Scalar:
        return arithmetic.select(ctx, operators.truth(ctx, truth), x, y)

    if any(isinstance(x, Tile) for x in (condition, a, b)) or elementwise.accepts(condition, a, b):
        return elementwise.apply(ctx, on_numbers, (condition, a, b))
    return flow.choose(ctx, operators.truth(ctx, condition), lambda: a, lambda: b)


def _on_integers(name: str, ctx: Context, *args: Any) -> Scalar:
    kind = numbers.arithmetic_kind(ctx, args)
    if kind.type.is_float:
        raise ctx.error(f"{name}() needs integers, not {kind}")
    return arithmetic.apply(ctx, name, kind, args)


for _name, _info in OPS.items():
    if _info.kinds == "iu" and (_function := getattr(intrinsics, _name, None)):
        _lower = functools.partial(_on_integers, _name)
        on_numbers(_function, count=len(_info.operands), always=True)(_lower)


def _number_type(ctx: Context, spelling: Any) -> DType:
    if (dtype := scalar_type(spelling)) is None:
        raise ctx.error(f"expected a type such as f32 or u32, found {describe(spelling)}")
    return dtype


@builtin(intrinsics.primitive, always=True)
def _primitive(ctx: Context, name: str, dtype: Any, *operands: Any) -> Scalar:
    args = [x.value if isinstance(x, Scalar) else x for x in operands]
    return Scalar(ctx.b.op(name, *args, type=_number_type(ctx, dtype)))


@builtin(intrinsics.vector, always=True)
def _vector(ctx: Context, *items: Any) -> Record:
    return records.make_vector(ctx, items)
