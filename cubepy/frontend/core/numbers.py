"""Type promotion for numbers, their conversions, and arithmetic on indexes."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.errors import CompileError
from cubepy.frontend.core import variants
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    BOOLEAN,
    INT,
    Complex,
    Integer,
    Kind,
    Record,
    Scalar,
    Tile,
    View,
    describe,
    literal,
)
from cubepy.ir.nodes import Const, Value, const
from cubepy.ir.types import (
    BOOL,
    DType,
    complex_type,
    f8e4m3,
    f32,
    f64,
    i32,
    i64,
    scalar_type,
    u32,
    u64,
)

Number = bool | int | float | complex | Scalar
FLOAT32 = Kind(f32, True)  # `float`, in a kernel with no f64 argument
_COMPLEX = (complex, Complex)
_MOST_F64 = sys.float_info.max


def too_narrow(ctx: Context, dtype: DType, message: str, hint: str) -> CompileError:
    """An error that would not arise if a number of this type were wider."""
    error = ctx.error(message, hint)
    vars(error)["_narrow_type"] = dtype
    return error


def narrow_type(error: CompileError) -> DType | None:
    """The type that was too narrow, if `too_narrow` made this error."""
    return vars(error).get("_narrow_type")


def is_half(kind: Kind) -> bool:
    return kind.type.is_float and kind.type.bits == 16


def computed(kind: Kind) -> Kind:
    """The kind that arithmetic takes it for."""
    return Kind(f32) if kind.type.is_fp8 else kind


def is_complex(value: Any) -> bool:
    return isinstance(value, _COMPLEX)


def plain_float(value: Any) -> DType | None:
    """Its type, if it is an f32 or f64 for which no rule of promotion or precision matters."""
    if type(value) is Scalar and not (value.weak or value.wide or value.factors):
        return dtype if (dtype := value.value.type) is f32 or dtype is f64 else None
    return None


def from_parts(real: Scalar, imag: Scalar | None = None) -> Scalar:
    """The inverse of `Scalar.parts`."""
    return real if imag is None else Complex(real, imag)


def has_64_bits(value: Number) -> bool:
    """Whether converting it to f64 gives the `float` that Python would have."""
    if not isinstance(value, Scalar):
        return True
    return value.weak if value.wide else not value.value.type.is_float


def as_number(value: Any) -> Number | None:
    """The value as a Python number or a `Scalar`, or None if it is not a number."""
    if isinstance(value, Scalar):
        return value
    if (plain := literal(value)) is not None:
        return plain
    if isinstance(value, complex):
        return complex(value)
    if isinstance(value, np.complex64):
        return Complex(Scalar(const(f32, value.real)), Scalar(const(f32, value.imag)))
    if isinstance(value, np.generic) and (dtype := scalar_type(value.dtype)):
        return Scalar(const(dtype, value.item()))
    return None


def number(ctx: Context, value: Any) -> Number:
    if type(value) is Scalar:
        return value
    if (found := as_number(value := variants.present(ctx, value))) is None:
        raise ctx.error(f"expected a number, found {describe(value)}")
    return found


def kind_of(ctx: Context, value: Number) -> Kind:
    """Its type. For a literal, that is the type that it would have as a run-time value."""
    if isinstance(value, Scalar):
        return value.kind
    if isinstance(value, complex):
        return _complex_kind(ctx.float)
    return BOOLEAN if isinstance(value, bool) else INT if isinstance(value, int) else ctx.float


def _complex_kind(part: Kind) -> Kind:
    return Kind(complex_type(part.type), part.weak)


def join(a: Kind, b: Kind) -> Kind | None:
    """The kind that holds both, or None for signed with unsigned."""
    if a == b:
        return a
    if a.type.is_complex or b.type.is_complex:
        part = join(a.part, b.part)
        return part and _complex_kind(part)
    a, b = (INT if kind == BOOLEAN else computed(kind) for kind in (a, b))
    if a == b:
        return a
    if a.type.is_float != b.type.is_float:
        return a if a.type.is_float else b
    if a.weak or b.weak:
        other = b if a.weak else a
        return other if other.type.is_float or other.type in (u32, u64, i64) else INT
    narrow, wide = sorted((a, b), key=lambda kind: kind.type.bits)
    if narrow.type.bits == wide.type.bits:
        return Kind(f32) if a.type.is_float else None
    return None if narrow.type.is_signed and not wide.type.is_signed else wide


def common_kind(ctx: Context, values: Sequence[Number]) -> Kind | None:
    """The promoted type of these numbers, or None. A literal takes the type of the others."""
    if len(values) == 2 and type(a := values[0]) is Scalar is type(b := values[1]):
        if a.weak == b.weak and a.value.type is b.value.type:
            return a.kind
    if any(map(is_complex, values)):
        return _complex_kind(float_kind(ctx, [_parts(value)[0] for value in values]))
    typed = [kind_of(ctx, value) for value in values if isinstance(value, Scalar | bool)]
    if len(typed) < len(values):
        typed = list(map(computed, typed))
    if any(isinstance(value, float) for value in values):
        typed = [kind for kind in typed if kind.type.is_float] + [ctx.float]
    elif len(typed) < len(values) and all(kind == BOOLEAN for kind in typed):
        return INT
    typed.sort(key=lambda kind: (not kind.type.is_float, -kind.type.bits))
    found: Kind | None = typed[0]
    for kind in typed[1:]:
        found = found and join(found, kind)
    return found


def _parts(value: Number) -> tuple[Number, Number]:
    return (value.real, value.imag) if isinstance(value, complex | Complex) else (value, 0.0)


def promote(ctx: Context, values: Sequence[Number]) -> Kind:
    if (kind := common_kind(ctx, values)) is None:
        kinds = list(dict.fromkeys(value.kind for value in values if isinstance(value, Scalar)))
        raise ctx.error(
            f"cannot mix {' and '.join(map(str, kinds))}: one is signed and the other is not",
            f"cast one of them, as in {kinds[0]}(...) or {kinds[-1]}(...)",
        )
    return kind


def arithmetic_kind(ctx: Context, values: Sequence[Number]) -> Kind:
    kind = promote(ctx, values)
    return INT if kind == BOOLEAN else computed(kind)


def float_kind(ctx: Context, values: Sequence[Number]) -> Kind:
    """The type of their quotient."""
    kinds = [kind for value in values if (kind := kind_of(ctx, value)).type.kind in "fc"]
    return functools.reduce(lambda a, b: join(a, b) or a, kinds, ctx.float)


def sum_of_products(
    ctx: Context, a: Scalar, b: Scalar, start: Scalar, holder: str
) -> tuple[Kind, DType]:
    """The type of the result of a matrix product, and the type that it is summed in."""
    # Each integer is cast by itself, so one may be signed and the other not.
    floats = a.value.type.is_float or b.value.type.is_float
    kind, inputs = computed(start.kind), arithmetic_kind(ctx, [a, b] if floats else [a])
    if kind == BOOLEAN or (inputs.type.is_float and not kind.type.is_float):
        raise ctx.error(f"products of {inputs} cannot be added to a {holder} of {kind}")
    if kind.weak and inputs.type.is_float and inputs.type.bits > kind.type.bits:
        kind = inputs
    return kind, kind.type if kind.type.bits >= 32 else f32 if kind.type.is_float else i32


def convert(ctx: Context, value: Number, dtype: DType) -> Value:
    """The number in another of the IR's types. A literal must fit."""
    if dtype.is_complex or isinstance(value, _COMPLEX):
        if dtype is BOOL:
            return ctx.b.op("or", *(convert(ctx, part, BOOL) for part in _parts(value)))
        if dtype.is_complex:
            raise ctx.error(f"this needs a real type, not {dtype}", Complex.HINT)
        raise ctx.error(f"cannot convert {describe(value)} to {dtype}", Complex.HINT)
    if isinstance(value, Scalar):
        if value.wide and (dtype.is_integer or dtype.bits > value.value.type.bits):
            return ctx.b.cast(value.wide, dtype)
        return ctx.b.cast(value.value, dtype)
    if dtype.is_float:
        fits = abs(value) <= _MOST_F64
        fits = fits and math.isfinite(const(dtype, value).value)
        if isinstance(value, float) and not math.isfinite(value):
            fits = math.isnan(value) or dtype is not f8e4m3
    elif isinstance(value, float):
        return ctx.b.cast(const(f64, value), dtype)
    else:
        fits = dtype is BOOL or dtype.min <= value <= dtype.max
    if not fits:
        hint = f"{dtype} holds {dtype.min} to {dtype.max}: use a wider type here"
        raise too_narrow(ctx, dtype, f"{shown(value)} does not fit in {dtype}", hint)
    return const(dtype, value)


def shown(value: int | float) -> str:
    """Python refuses to print a very long integer."""
    is_long = isinstance(value, int) and abs(value) >= 10**40
    return f"a number of {int(value).bit_length()} bits" if is_long else str(value)


def as_kind(ctx: Context, value: Number, kind: Kind) -> Scalar:
    if kind.type.is_complex:
        return Complex(*(as_kind(ctx, part, kind.part) for part in _parts(value)))
    if isinstance(value, Scalar) and (value.wide or value.factors) and value.kind == kind:
        return value
    converted = convert(ctx, value, kind.type)
    if kind == FLOAT32 and has_64_bits(value):
        return Scalar(converted, True, wide=convert(ctx, value, f64))
    return Scalar(converted, kind.weak)


def as_scalar(ctx: Context, value: Any) -> Scalar:
    found = number(ctx, value)
    return as_kind(ctx, found, kind_of(ctx, found))


def stored(ctx: Context, value: Any, dtype: DType, place: str) -> Value:
    """Converts a value as a store does: never from float to integer, nor from number to bool."""
    found = as_number(value := variants.present(ctx, value))
    source = None if found is None else kind_of(ctx, found).type
    zero_or_one = isinstance(found, int) and found in (0, 1)
    if found is None or source is None:
        hint = "index it, to get one number" if isinstance(value, View | Record) else ""
        hint = "use tile.store(...)" if isinstance(value, Tile) else hint
    elif source.is_complex:
        hint = Complex.HINT
    elif source.is_float and dtype.is_integer:
        hint = f"write {dtype}(...) to truncate, or use // to divide integers"
    elif dtype is BOOL and source is not BOOL and not zero_or_one:
        hint = "compare it, or write bool(...)"
    else:
        return convert(ctx, found, dtype)
    raise ctx.error(f"cannot store {describe(value)} in {place}", hint)


def as_stored(ctx: Context, value: Any, dtype: DType, place: str) -> Scalar:
    """As `stored`, for any type of number."""
    if dtype.is_complex and (found := as_number(value)) is not None:
        return as_kind(ctx, found, Kind(dtype))
    return Scalar(stored(ctx, value, dtype, place))


def integer(ctx: Context, value: Any, what: str) -> Integer:
    """An index, bound or count: a Python `int`, or a run-time one."""
    found = as_number(value := variants.present(ctx, value))
    if isinstance(found, complex | Complex):
        raise ctx.error(f"{what} must be an integer, not {describe(value)}", Complex.HINT)
    if found is None or kind_of(ctx, found).type.is_float:
        hint = "" if found is None else "write int(...) to truncate, or use // to divide integers"
        hint = "use tile.gather(...) or tile.scatter(...)" if isinstance(value, Tile) else hint
        raise ctx.error(f"{what} must be an integer, not {describe(value)}", hint)
    if isinstance(found, Scalar) and found.is_literal and isinstance(found.value, Const):
        return int(found.value.value)
    if isinstance(value, np.integer):
        return int(value)
    return as_kind(ctx, found, INT) if isinstance(found, Scalar) else int(found)


def index_value(ctx: Context, value: Integer) -> Value:
    return convert(ctx, value, i64)


_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "floordiv": int.__floordiv__,
    "min": min,
    "max": max,
}


def product(ctx: Context, factors: Sequence[Integer]) -> Integer:
    result: Integer = 1
    for factor in factors:
        result = compute(ctx, "mul", result, factor)
    return result


def compute(ctx: Context, name: str, a: Integer, b: Integer) -> Integer:
    """Arithmetic on indexes and shapes, which stay comptime for as long as they can."""
    if isinstance(a, int) and isinstance(b, int):
        return _ON_INTEGERS[name](a, b)
    return Scalar(ctx.b.op(name, index_value(ctx, a), index_value(ctx, b)), True)
