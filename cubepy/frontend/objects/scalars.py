"""Numbers that are known only at run time. `core.arithmetic` has their operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.frontend.core import arithmetic, hints, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import Complex, Integer, Scalar, describe
from cubepy.frontend.operations import calls, elementwise
from cubepy.ir.reports import REAL_PART, Field
from cubepy.ir.types import BOOL, scalar_type
from cubepy.lang import intrinsics

_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def astype(ctx: Context, value: Any, dtype: Any) -> Any:
    if not (scalar_type(dtype) or any(dtype is t for t in (int, float, complex))):
        raise ctx.error(f"expected a type such as f32 or u32, found {describe(dtype)}")
    return calls.call(ctx, dtype, [value], {})


def real(ctx: Context, value: Any, /) -> Any:
    return elementwise.apply(ctx, lambda x: numbers.as_scalar(ctx, x).parts[0], [value])


def imag(ctx: Context, value: Any, /) -> Any:
    def of_number(x: numbers.Number) -> Scalar:
        x = numbers.as_scalar(ctx, x)
        return x.imag if isinstance(x, Complex) else numbers.as_kind(ctx, 0, x.kind)

    return elementwise.apply(ctx, of_number, [value])


def conjugate(ctx: Context, value: Any, /) -> Any:
    def of_number(x: numbers.Number) -> Scalar:
        if not isinstance(x := numbers.as_scalar(ctx, x), Complex):
            return x
        return Complex(x.real, arithmetic.apply(ctx, "neg", x.imag.kind, [x.imag]))

    return elementwise.apply(ctx, of_number, [value])


# For every kind of value whose elements are numbers.
COMPLEX_METHODS = {"conjugate": conjugate, "conj": conjugate}
COMPLEX_ATTRIBUTES = {"real": real, "imag": imag}


def _view(ctx: Context, value: Any, dtype: Any) -> Any:
    return calls.call(ctx, intrinsics.bitcast, [dtype, value], {})


def _item(ctx: Context, value: Scalar) -> Any:
    return calls.call(ctx, _PYTHON_TYPES[value.kind.type.kind], [value], {})


def _bit_count(ctx: Context, value: Scalar) -> Any:
    return calls.call(ctx, int, [calls.call(ctx, np.bitwise_count, [value], {})], {})


def _bit_length(ctx: Context, value: Scalar) -> Integer:
    whole = numbers.integer(ctx, value, "the number")
    size = whole if value.kind.type.kind == "u" else calls.call(ctx, abs, [whole], {})
    return numbers.compute(
        ctx, "sub", 64, Scalar(ctx.b.op("leading_zeros", numbers.index_value(ctx, size)), True)
    )


def _type(ctx: Context, value: Scalar, /) -> Any:
    dtype = value.kind.type
    return _PYTHON_TYPES[dtype.kind] if value.weak or dtype is BOOL else dtype


@handles(Scalar)
class ScalarHandlers(Handlers):
    methods = {
        "view": _view,
        "item": _item,
        "bit_count": _bit_count,
        "bit_length": _bit_length,
        "astype": astype,
        **COMPLEX_METHODS,
    }
    functions = {type: _type}

    def attribute(self, ctx: Context, number: Scalar, name: str) -> Any:
        if name in COMPLEX_ATTRIBUTES:
            return COMPLEX_ATTRIBUTES[name](ctx, number)
        if name == "value" and number.kind.type.is_integer:  # it may be an `IntEnum`'s member
            return numbers.integer(ctx, number, "the value")
        return number.kind.type if name == "dtype" else super().attribute(ctx, number, name)

    def attribute_hint(self, name: str) -> str:
        return hints.for_number_method(name)

    def item(self, ctx: Context, number: Scalar, key: Any) -> Any:
        hint = hints.for_axes(number, ctx.b.location)
        raise ctx.error(f"{describe(number)} cannot be indexed", hint)

    def format(self, ctx: Context, number: Scalar, spec: str, conversion: str) -> list[Any]:
        field = Field(spec, conversion, number.weak)
        ctx.python(field.show, number.kind.type(0))  # a bad format is an error now, not at a wait
        if isinstance(number, Complex):
            return [(REAL_PART, number.real), (field, number.imag)]
        return [(field, number)]

    def python_class(self, number: Scalar) -> Any:
        dtype = number.kind.type
        return _PYTHON_TYPES[dtype.kind] if number.weak or dtype is BOOL else dtype.dtype.type
