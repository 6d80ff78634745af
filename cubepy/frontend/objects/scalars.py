"""Numbers that are known only at run time. `core.arithmetic` has their operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.frontend.core import hints, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import BOOLEAN, Integer, Scalar, describe
from cubepy.frontend.operations import calls
from cubepy.ir.reports import Field
from cubepy.ir.types import BOOL, scalar_type
from cubepy.lang import intrinsics


def astype(ctx: Context, value: Any, dtype: Any) -> Any:
    if not (scalar_type(dtype) or dtype is int or dtype is float):
        raise ctx.error(f"expected a type such as f32 or u32, found {describe(dtype)}")
    return calls.call(ctx, dtype, [value], {})


def _view(ctx: Context, value: Any, dtype: Any) -> Any:
    return calls.call(ctx, intrinsics.bitcast, [dtype, value], {})


def _item(ctx: Context, value: Scalar) -> Any:
    python_type = float if value.kind.type.is_float else bool if value.kind == BOOLEAN else int
    return calls.call(ctx, python_type, [value], {})


def _bit_count(ctx: Context, value: Scalar) -> Any:
    return calls.call(ctx, int, [calls.call(ctx, np.bitwise_count, [value], {})], {})


def _bit_length(ctx: Context, value: Scalar) -> Integer:
    whole = numbers.integer(ctx, value, "the number")
    size = whole if value.kind.type.kind == "u" else calls.call(ctx, abs, [whole], {})
    return numbers.compute(
        ctx, "sub", 64, Scalar(ctx.b.op("leading_zeros", numbers.index_value(ctx, size)), True)
    )


def _type(ctx: Context, value: Scalar, /) -> Any:
    dtype = value.value.type
    if value.weak:
        return float if dtype.is_float else int
    return bool if dtype is BOOL else dtype


@handles(Scalar)
class ScalarHandlers(Handlers):
    methods = {
        "view": _view,
        "item": _item,
        "bit_count": _bit_count,
        "bit_length": _bit_length,
        "astype": astype,
    }
    functions = {type: _type}

    def attribute(self, ctx: Context, number: Scalar, name: str) -> Any:
        return number.value.type if name == "dtype" else super().attribute(ctx, number, name)

    def attribute_hint(self, name: str) -> str:
        return hints.for_number_method(name)

    def item(self, ctx: Context, number: Scalar, key: Any) -> Any:
        hint = hints.for_axes(number, ctx.b.location)
        raise ctx.error(f"{describe(number)} cannot be indexed", hint)

    def format(self, ctx: Context, number: Scalar, spec: str, conversion: str) -> list[Any]:
        field = Field(spec, conversion, number.weak)
        ctx.python(field.show, number.value.type(0))  # a bad format is an error now, not at a wait
        return [(field, number)]

    def python_class(self, number: Scalar) -> Any:
        dtype = number.value.type
        if number.weak:
            return float if dtype.is_float else int
        return bool if dtype is BOOL else dtype.dtype.type
