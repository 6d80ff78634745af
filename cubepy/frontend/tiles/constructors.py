"""The functions that make tiles, change their shapes, cut them and join them."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.frontend.core import arithmetic, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Scalar, Tile
from cubepy.frontend.operations import calls, elementwise, iteration, memory, operators, records
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.tiles import shaping
from cubepy.lang import tiles as lang


@builtin(lang.full, always=True)
def _full(ctx: Context, shape: Any, value: Any, dtype: Any = None) -> Any:
    value = (
        value if dtype is None else elementwise.astype(ctx, shaping.from_array(ctx, value), dtype)
    )
    return _broadcast_to(ctx, value, shape)


@builtin(lang.zeros, always=True)
def _zeros(ctx: Context, shape: Any, dtype: Any = float) -> Any:
    return _full(ctx, shape, 0, dtype)


@builtin(lang.ones, always=True)
def _ones(ctx: Context, shape: Any, dtype: Any = float) -> Any:
    return _full(ctx, shape, 1, dtype)


@builtin(lang.arange, always=True)
def _arange(ctx: Context, n: Any, dtype: Any = int) -> Any:
    if numbers.as_number(dtype) is not None:
        raise ctx.error("arange() takes a length and a type", "write start + tile.arange(n)")
    shape = shaping.as_shape(ctx, ctx.comptime_int(n, "the length of a tile"))
    return elementwise.astype(
        ctx, shaping.make(ctx, shape, Scalar(shaping.coordinate(ctx, shape, 0), True)), dtype
    )


@builtin(lang.where, always=True)
def _where(ctx: Context, condition: Any, a: Any, b: Any) -> Any:
    return elementwise.apply(
        ctx,
        lambda c, x, y: arithmetic.select(ctx, operators.truth(ctx, c), x, y),
        [shaping.from_array(ctx, operand) for operand in (condition, a, b)],
    )


@builtin(lang.broadcast_to, always=True)
@builtin(np.broadcast_to)
def _broadcast_to(ctx: Context, x: Any, shape: Any) -> Any:
    tile = shaping.broadcast_to(ctx, x, shaping.as_shape(ctx, shape))
    return shaping.make(ctx, tile.shape, tile.element)


@builtin(lang.reshape, always=True)
def reshape(ctx: Context, x: Any, shape: Any, *more: Any) -> Any:
    return shaping.reshape(ctx, shaping.as_tile(ctx, x), (shape, *more) if more else shape)


@builtin(lang.permute, always=True)
def permute(ctx: Context, x: Any, axes: Any, *more: Any) -> Any:
    is_spread = more or numbers.as_number(axes) is not None
    order = (axes, *more) if is_spread else iteration.items_of(ctx, axes, "the axes")
    return shaping.permute(ctx, shaping.as_tile(ctx, x), order)


@builtin(lang.extract, always=True)
def _extract(ctx: Context, x: Any, index: Any, shape: Any) -> Any:
    tile, shape, b = shaping.as_tile(ctx, x), shaping.as_shape(ctx, shape), ctx.b
    index = index if isinstance(index := records.as_tuple(ctx, index), tuple) else (index,)
    if not len(index) == len(shape) == len(tile.shape) or any(map(int.__mod__, tile.shape, shape)):
        raise ctx.error(
            f"a tile of shape {tile.shape} cannot be cut into tiles of shape {shape} "
            f"by {len(index)} indexes"
        )
    along = [
        b.op(
            "add",
            b.op("mul", shaping.place(ctx, at, whole // size), size),
            shaping.coordinate(ctx, shape, axis),
        )
        for axis, (at, whole, size) in enumerate(zip(index, tile.shape, shape, strict=True))
    ]
    return shaping.make(
        ctx, shape, shaping.take(ctx, tile, [shaping.row_major(ctx, along, tile.shape)])[0]
    )


def _parts(ctx: Context, given: Any) -> list[Tile]:
    parts = [shaping.as_tile(ctx, x) for x in iteration.items_of(ctx, given, "the tiles")]
    if not parts:
        raise ctx.error("there are no tiles to join")
    return parts


@builtin(np.stack)
def _stack(ctx: Context, arrays: Any, axis: Any = 0) -> Any:
    if ctx.partitions is None:  # of numbers, since arrays have overloads
        memory.axis_of(ctx, axis, 1)
        return calls.call(ctx, np.array, [arrays], {})
    parts = _parts(ctx, arrays)
    shape = parts[0].shape
    if other := next((part for part in parts if part.shape != shape), None):
        raise ctx.error(f"tiles of shapes {shape} and {other.shape} cannot be stacked")
    axis = memory.axis_of(ctx, axis, len(shape) + 1)
    spread = (shaping.reshape(ctx, part, (*shape[:axis], 1, *shape[axis:])) for part in parts)
    return _concatenate(ctx, tuple(spread), axis)


@builtin(lang.concatenate, always=True)
@builtin(np.concatenate)
def _concatenate(ctx: Context, given: Any, /, axis: Any = 0) -> Any:
    parts = _parts(ctx, given)
    if axis is None:
        parts, axis = [shaping.reshape(ctx, part, -1) for part in parts], 0
    first, b = parts[0].shape, ctx.b
    axis = memory.axis_of(ctx, axis, len(first))
    for part in parts:
        if len(part.shape) != len(first) or shaping.with_size(
            part.shape, axis, 1
        ) != shaping.with_size(first, axis, 1):
            raise ctx.error(
                f"tiles of shapes {first} and {part.shape} cannot be joined along axis {axis}"
            )
    shape = shaping.with_size(first, axis, sum(part.shape[axis] for part in parts))
    along, start, joined = shaping.coordinates(ctx, shape), 0, parts[0].element
    for part in parts:
        own = [b.op("sub", at, start * (n == axis)) for n, at in enumerate(along)]
        (taken,) = shaping.take(ctx, part, [shaping.row_major(ctx, own, part.shape)])
        joined = (
            arithmetic.select(ctx, b.op("le", start, along[axis]), taken, joined)
            if start
            else taken
        )
        start += part.shape[axis]
    return shaping.make(ctx, shape, joined)
