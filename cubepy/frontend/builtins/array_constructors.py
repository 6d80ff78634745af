"""NumPy's functions that make an array. With comptime arguments, NumPy itself runs most of them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cubepy.frontend.core import limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import INT, Kind, Tile, describe, is_comptime
from cubepy.frontend.objects import array_functions
from cubepy.frontend.operations import (
    array_parts,
    attributes,
    calls,
    own_arrays,
    python_calls,
    records,
    subscripts,
)
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.tiles import tile_prelude
from cubepy.ir.types import scalar_type


def _kind(ctx: Context, dtype: Any) -> Kind:
    if dtype is int or dtype is float:
        return INT if dtype is int else ctx.float
    dtype = ctx.comptime(dtype, "`dtype`")
    if (found := scalar_type(dtype) or scalar_type(ctx.python(np.dtype, dtype))) is None:
        raise ctx.error(f"expected a type such as f32, found {describe(dtype)}")
    return Kind(found)


def _shape(ctx: Context, shape: Any) -> tuple[int, ...]:
    what, sizes = "the shape of an array", records.as_tuple(ctx, shape)
    found = tuple(ctx.comptime_int(n, what) for n in (sizes if type(sizes) is tuple else [sizes]))
    if min(found, default=1) < 1:
        raise ctx.error(f"{what} must be positive, not {found}")
    return found


def _converted(ctx: Context, value: Any, kind: Kind) -> Any:
    return numbers.as_kind(ctx, numbers.number(ctx, value), kind)


@builtin(np.array)
def _array(ctx: Context, object: Any, dtype: Any = None, *, copy: Any = True) -> Any:
    kind = None if dtype is None else _kind(ctx, dtype)
    if ctx.comptime(copy, "`copy`") is not True:
        return _asarray(ctx, object, dtype)
    if numbers.as_number(object) is not None:
        return _converted(ctx, object, kind) if kind else object
    array = array_functions.as_array(ctx, object)
    items = [_converted(ctx, x, kind) if kind else x for x in records.fields(ctx, array)]
    return own_arrays.made(ctx, array.shape, items)


@builtin(np.copy)
def _copy(ctx: Context, a: Any) -> Any:
    return _array(ctx, a)


@builtin(np.asarray)
def _asarray(ctx: Context, a: Any, dtype: Any = None) -> Any:
    if array_functions.shape_of(a) and not is_comptime(a):
        if dtype is None or _kind(ctx, dtype).type is attributes.attribute(ctx, a, "dtype"):
            return a
    return _array(ctx, a, dtype)


@builtin(np.full)
def _full(ctx: Context, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    sizes = _shape(ctx, shape)
    if numbers.as_number(fill_value) is None:
        fill_value = _array(ctx, array_functions.as_array(ctx, fill_value, sizes), dtype)
        kind = records.kind_of(ctx, fill_value)
    else:
        fill_value = numbers.as_scalar(ctx, _array(ctx, fill_value, dtype))
        kind = fill_value.kind
    if not sizes:
        return fill_value
    if math.prod(sizes) <= limits.ARRAY_ELEMENTS:
        return own_arrays.made(ctx, sizes, array_parts.broadcast(ctx, fill_value, sizes))
    view = own_arrays.allocate(ctx, kind, sizes)
    subscripts.set_item(ctx, view, ..., fill_value)
    return view


@builtin(np.empty, always=True)
def _empty(ctx: Context, shape: Any, dtype: Any = float) -> Any:
    """In registers it holds zeros, which cost nothing. Memory is left as it is."""
    if ctx.b.location in ctx.placement.in_memory and scalar_type(dtype):
        return own_arrays.allocate(ctx, _kind(ctx, dtype), _shape(ctx, shape))
    return _filled(np.zeros, ctx, shape, dtype)


def _filled(function: Any, ctx: Context, shape: Any, dtype: Any = float) -> Any:
    known = ctx.comptime(shape, "the shape of an array")
    return python_calls.call_python(ctx, function, [known, dtype], {})


@builtin(np.full_like)
def _full_like(
    ctx: Context, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Any:
    if isinstance(a, Tile):
        return calls.call_prelude(ctx, tile_prelude.full_like, a, fill_value, dtype)
    a = _asarray(ctx, a)
    if dtype is None:
        is_weak = (kind := records.kind_of(ctx, a) if records.is_vector(a) else None) and kind.weak
        dtype = attributes.attribute(ctx, a, "dtype")
        dtype = (float if dtype.is_float else int) if is_weak else dtype
    sizes = _shape(ctx, array_functions.shape_of(a) if shape is None else shape)
    return calls.call(ctx, np.full, [sizes, fill_value, dtype], {})


def _like(value: int, ctx: Context, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _full_like(ctx, a, value, dtype, shape=shape)


@builtin(np.empty_like, always=True)
def _empty_like(ctx: Context, a: Any, /, *args: Any, **kwargs: Any) -> Any:
    return calls.call(ctx, np.zeros_like, [a, *args], kwargs)


for _function in (np.zeros, np.ones):
    builtin(_function)(functools.partial(_filled, _function))
builtin(np.zeros_like)(functools.partial(_like, 0))
builtin(np.ones_like)(functools.partial(_like, 1))
builtin(np.diag)(array_functions.diag)
for _name in ("sort", "argsort", "median", "trace"):  # of a list or a tuple
    builtin(getattr(np, _name))(array_functions.FUNCTIONS[getattr(np, _name)])
