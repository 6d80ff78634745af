"""NumPy's functions and methods that copy, rearrange and join arrays in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import operands, shaping, sizes
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Iteration, Record, Tile, class_of, describe
from cubepy.frontend.objects import array_prelude, scalars
from cubepy.frontend.operations import (
    array_parts,
    attributes,
    calls,
    decorators,
    iteration,
    own_arrays,
    records,
    subscripts,
)
from cubepy.lang.types import Vector


def shape_of(value: Any) -> tuple[Any, ...]:
    """That of any kind of array. It is empty for a number, and for a sequence such as a list."""
    return getattr(value, "shape", ())


def as_array(ctx: Context, value: Any, expected: tuple[int, ...] = ()) -> Record:
    """Any array or nested sequence of numbers, in registers.

    A size that only run time knows is checked to be the one in `expected`, counted from the end.
    """
    if class_of(value) is Vector or (isinstance(value, np.ndarray) and value.ndim):
        return records.as_vector(ctx, value)
    if numbers.as_number(value) is not None or isinstance(value, Tile | str):
        raise ctx.error(f"expected a vector or a matrix, found {describe(value)}")
    rank = len(shape_of(value) or expected)
    if rank > len(expected):
        for size in value.shape[: rank - len(expected)]:
            if sizes.expected(ctx, size) is None:
                raise ctx.error(
                    f"the shape of {describe(value)} must be known at compile time here",
                    "give it one, as in t[i, :3], Vector[f32, 3](t[i]) or Matrix[f32, 3, 3](t[i])",
                )
    expected = expected[max(len(expected) - rank, 0) :]
    if expected and len(expected) == rank and not isinstance(value, Iteration):
        rows, expected = iteration.unpacked(ctx, value, expected[0]), expected[1:]
    else:
        rows = iteration.items_of(ctx, value, describe(value))
    parts = [x if numbers.as_number(x) is not None else as_array(ctx, x, expected) for x in rows]
    return records.as_vector(ctx, tuple(parts))


def options(ctx: Context, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    known = [ctx.comptime(x, f"an argument of {name}()") for x in (*args, *kwargs.values())]
    return known[: len(args)], dict(zip(kwargs, known[len(args) :], strict=True))


def _rearrange(function: Any, ctx: Context, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, named = options(ctx, function.__name__, args, kwargs)
    array = as_array(ctx, array)
    return array_parts.rearranged(ctx, array, lambda places: function(places, *given, **named))


class _Pool:
    """Numbers, which NumPy arranges by their indexes here. Index 0 is the zero that it may add."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.items, self.is_own = ctx, list[Any]([False]), True

    def add(self, value: Any) -> Any:
        first = len(self.items)
        if numbers.as_number(value) is not None:
            self.items.append(value)
            return np.array(first)
        self.is_own &= class_of(value) is not Vector or value.is_own
        array = as_array(self.ctx, value)
        self.items += records.fields(self.ctx, array)
        return np.arange(first, len(self.items)).reshape(array.shape)

    def arranged(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        places = self.ctx.python(function, *args, **kwargs)
        pool = [self.items[0], *records.joined(self.ctx, self.items[1:])]
        if pool[0] is False and any(map(records.is_narrow_integer, pool)):
            pool[0] = 0  # a literal, so that it takes the others' type
        items = [pool[n] for n in places.ravel().tolist()]
        return records.make_array(self.ctx, places.shape, items, self.is_own)


def _join(function: Any, ctx: Context, arrays: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, named = options(ctx, function.__name__, args, kwargs)
    if "dtype" in named or "out" in named:
        raise ctx.error(f"in a kernel, {function.__name__}() takes no `dtype` or `out`")
    pool = _Pool(ctx)

    def added(value: Any, depth: int) -> Any:
        if depth and (class_of(value) is list or function is not np.block):
            return [added(x, depth - 1) for x in iteration.items_of(ctx, value, "the arrays")]
        return pool.add(value)

    return pool.arranged(
        function, added(arrays, -1 if function is np.block else 1), *given, **named
    )


def _append(ctx: Context, arr: Any, values: Any, axis: Any = None) -> Any:
    pool = _Pool(ctx)
    return pool.arranged(np.append, pool.add(arr), pool.add(values), ctx.comptime(axis, "`axis`"))


def _pad(
    ctx: Context,
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = False,
) -> Any:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise ctx.error("in a kernel, pad() can only repeat elements or add a constant")
    pool, widths = _Pool(ctx), ctx.comptime(pad_width, "`pad_width`")
    places, kind = pool.add(array), records.kind_of(ctx, as_array(ctx, array))
    pool.items[0] = numbers.as_kind(ctx, numbers.number(ctx, constant_values), kind)
    return pool.arranged(np.pad, places, widths, mode)


def _item(ctx: Context, array: Record, /, *index: Any) -> Any:
    if not index and len(array.initial) > 1:
        raise ctx.error(f"item() of {describe(array)} needs an index")
    flat = array_parts.rearranged(ctx, array, np.ravel)
    found = subscripts.item(ctx, *((array, index) if len(index) > 1 else (flat, index or 0)))
    return calls.call(ctx, attributes.attribute(ctx, numbers.as_scalar(ctx, found), "item"), [], {})


def _with_zeros(function: Any, ctx: Context, array: Any, /, k: Any = 0) -> Any:
    pool = _Pool(ctx)
    return pool.arranged(function, pool.add(array), ctx.comptime_int(k, "`k`"))


def diag(ctx: Context, v: Any, k: Any = 0) -> Any:
    if operands.is_lazy(v) and len(v.shape) > 1:
        return shaping.diagonal(ctx, v, k)
    if len((array := as_array(ctx, v)).shape) > 1:
        return _rearrange(np.diag, ctx, array, k)
    pool = _Pool(ctx)
    places, pool.is_own = pool.add(array), True
    return pool.arranged(np.diag, places, ctx.comptime_int(k, "`k`"))


def _copy(ctx: Context, array: Record, /) -> Any:
    if array.is_own:
        return own_arrays.made(ctx, array.shape, records.fields(ctx, array))
    return records.copy(ctx, array)


def _astype(ctx: Context, array: Record, dtype: Any) -> Any:
    return scalars.astype(ctx, array, dtype)


def _fill(ctx: Context, array: Record, value: Any, /) -> None:
    subscripts.set_item(ctx, array, ..., numbers.number(ctx, value))


def _tolist(ctx: Context, array: Any, /) -> Any:
    if not records.is_vector(array):
        return array
    return Record(list, tuple(_tolist(ctx, x) for x in iteration.items_of(ctx, array, "an array")))


def _kernel_code(helper: Any, ctx: Context, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = decorators.as_kernel_code(helper)
    return calls.call(ctx, function, [as_array(ctx, array), *args], kwargs)


def as_function(function: Any, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    return calls.call(ctx, function, list(args), kwargs)


_MOVING_METHODS = "reshape ravel flatten transpose swapaxes squeeze diagonal repeat".split()
_MOVING_FUNCTIONS = (
    "reshape ravel transpose matrix_transpose swapaxes moveaxis squeeze expand_dims diagonal "
    "repeat tile flip fliplr flipud roll rot90 broadcast_to split delete"
).split()
_JOINING = "concatenate stack hstack vstack column_stack block".split()

METHODS: dict[str, Callable[..., Any]] = {
    **{n: functools.partial(_rearrange, getattr(np.ndarray, n)) for n in _MOVING_METHODS},
    **{n: functools.partial(as_function, getattr(np, n)) for n in ("clip", "round", "dot")},
    **{f.__name__: functools.partial(_kernel_code, f) for f in array_prelude.METHODS},
    **{"copy": _copy, "astype": _astype, "fill": _fill, "tolist": _tolist, "item": _item},
    "sort": functools.partial(_kernel_code, array_prelude.sort_in_place),
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        function: functools.partial(_rearrange, function)
        for name in _MOVING_FUNCTIONS
        if (function := getattr(np, name, None))
    },
    **{getattr(np, name): functools.partial(_join, getattr(np, name)) for name in _JOINING},
    **{f: functools.partial(_with_zeros, f) for f in (np.tril, np.triu)},
    **{
        getattr(np, f.__name__): functools.partial(_kernel_code, f) for f in array_prelude.FUNCTIONS
    },
    np.append: _append,
    np.pad: _pad,
}
# Those that serve for a small part of a tensor too, since they neither change it nor give a view.
_COPYING = "repeat tile roll delete tril triu sort argsort median append pad".split()
COPYING = {f: FUNCTIONS[f] for f in (getattr(np, name) for name in _COPYING + _JOINING)}
