"""Tile shapes and coordinates: broadcasting, reshaping, permuting and subscripts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.frontend.core import flow, limits, numbers, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Partition, Record, Scalar, Tile, View, describe
from cubepy.frontend.operations import memory
from cubepy.ir.nodes import Const, Value, const
from cubepy.ir.tiles import Shape, bits_of, is_padded
from cubepy.ir.types import BOOL, i64


def require_tile_kernel(ctx: Context) -> None:
    if ctx.partitions is None:
        raise ctx.error("tiles can be used only in a tile kernel", "decorate it with @tile.kernel")


def as_shape(ctx: Context, shape: Any) -> Shape:
    what = "the shape of a tile"
    shape = ctx.comptime(shape, what)
    sizes = tuple(
        ctx.comptime_int(n, what) for n in (shape if isinstance(shape, tuple | list) else [shape])
    )
    if min(sizes, default=1) < 1:
        raise ctx.error(f"{what} must be positive, not {shape}")
    return sizes


def make(ctx: Context, shape: Shape, element: Scalar) -> Tile | Scalar:
    """A tile, within the limit on size. With no axes it is a plain number."""
    require_tile_kernel(ctx)
    most, padded = limits.TILE_ELEMENTS, limits.PADDED_TILE_ELEMENTS
    if math.prod(shape) > most or 1 << len(bits_of(shape)) > padded:
        raise ctx.error(
            f"a tile of shape {shape} is past the limit of {most} elements, or of {padded} "
            "with each axis rounded up to a power of two",
            "loop over smaller tiles",
        )
    return Tile(shape, element) if shape else element


def from_array(ctx: Context, value: Any) -> Any:
    """A comptime NumPy array as a tile, read from a constant table. Anything else stays."""
    if not (isinstance(value, np.ndarray) and value.ndim):
        return value
    shape = as_shape(ctx, value.shape)
    table, number = memory.table(ctx, value), row_major(ctx, coordinates(ctx, shape), shape)
    place = ctx.b.op("mul", number, numbers.index_value(ctx, table.strides[-1]))
    inside = memory.Place(table, place, unpadded(ctx, shape))
    return make(ctx, shape, memory.load(ctx, inside))


def as_tile(ctx: Context, value: Any) -> Tile:
    if isinstance(value := from_array(ctx, flow.readable(ctx, value, "this tile")), Tile):
        return value
    if numbers.as_number(value) is None:
        hint = "read one with tile.load(...)" if isinstance(value, View) else ""
        hint = "use its .load()" if isinstance(value, Partition) else hint
        raise ctx.error(f"expected a tile, found {describe(value)}", hint)
    return Tile((), numbers.as_scalar(ctx, value))


def common_shape(ctx: Context, operands: Sequence[Any]) -> Shape:
    shapes = [operand.shape for operand in operands if isinstance(operand, Tile)]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise ctx.error(f"tiles of shapes {listed} cannot be broadcast together") from None


def element(ctx: Context, operand: Any) -> numbers.Number:
    return operand.element if isinstance(operand, Tile) else numbers.number(ctx, operand)


def broadcast_to(ctx: Context, value: Any, shape: Shape) -> Tile:
    tile = as_tile(ctx, value)
    pairs = zip(tile.shape[::-1], shape[::-1], strict=False)
    if len(tile.shape) > len(shape) or any(own not in (1, size) for own, size in pairs):
        raise ctx.error(f"a tile of shape {tile.shape} cannot be broadcast to shape {shape}")
    return Tile(shape, tile.element)


def coordinate(ctx: Context, shape: Shape, axis: int) -> Value:
    """Each element's place along an axis."""
    if shape[axis] == 1:
        return const(i64, 0)
    return ctx.b.op("tile_iota", type=i64, axis=axis % len(shape) - len(shape), size=shape[axis])


def row_major(ctx: Context, coordinates: Sequence[Value], shape: Shape) -> Value:
    place: Value = const(i64, 0)
    for along, size in zip(coordinates, shape, strict=True):
        place = ctx.b.op("add", ctx.b.op("mul", place, size), along)
    return place


def coordinates(ctx: Context, shape: Shape) -> list[Value]:
    return [coordinate(ctx, shape, axis) for axis in range(len(shape))]


def unpadded(ctx: Context, shape: Shape) -> Value:
    """A mask that is false for the elements that only pad the shape to powers of two."""
    padded = [axis for axis, size in enumerate(shape) if is_padded(size)]
    return ctx.b.all([ctx.b.op("lt", coordinate(ctx, shape, a), shape[a]) for a in padded])


def take(ctx: Context, tile: Tile, places: Sequence[Value]) -> list[Scalar]:
    """The elements at these row-major places, which are clamped to the tile."""
    b = ctx.b
    inside = [b.op("min", b.op("max", place, 0), math.prod(tile.shape) - 1) for place in places]
    return precision.moved(
        tile.element,
        lambda x: b.emit("tile_take", [x, *inside], [x.type] * len(places), shape=tile.shape),
    )


def _relabel(ctx: Context, tile: Tile, shape: Shape, moves: Sequence[Any]) -> Any:
    """Permutes or reshapes without moving data. `moves` pairs old and new coordinate bits."""
    moved = tile.element
    if moves := tuple((old, new) for old, new in moves if old != new):
        (moved,) = precision.moved(moved, lambda x: [ctx.b.op("tile_relabel", x, moves=moves)])
    return ctx.aliases.view(make(ctx, shape, moved), tile)


def permute(ctx: Context, tile: Tile, axes: Sequence[Any]) -> Any:
    order = memory.order_of(ctx, axes, rank := len(tile.shape))
    moves = [
        ((axis, bit), (order.index(axis + rank) - rank, bit)) for axis, bit in bits_of(tile.shape)
    ]
    return _relabel(ctx, tile, tuple(tile.shape[axis] for axis in order), moves)


def reshape(ctx: Context, tile: Tile, wanted: Any) -> Any:
    wanted = ctx.comptime(wanted, "the shape of a tile")
    try:
        shape = np.broadcast_to(0, tile.shape).reshape(wanted).shape
    except (TypeError, ValueError):
        raise ctx.error(f"a tile of shape {tile.shape} cannot be reshaped to {wanted}") from None
    old, new = ([size for size in sizes if size > 1] for sizes in (tile.shape, shape))
    if old == new or not any(map(is_padded, old + new)):
        return _relabel(
            ctx, tile, shape, list(zip(bits_of(tile.shape), bits_of(shape), strict=True))
        )
    (moved,) = take(ctx, tile, [row_major(ctx, coordinates(ctx, shape), shape)])
    return ctx.aliases.view(make(ctx, shape, moved), tile)


def subscript(ctx: Context, tile: Tile, key: Any) -> Any:
    """NumPy's basic indexing, with comptime slices."""
    keys, given = memory.expand_index(ctx, key, len(tile.shape))
    if given > len(tile.shape) or any(isinstance(k, Tile | Record) for k in keys):
        raise ctx.error(f"a tile of shape {tile.shape} takes one number or slice for each axis")
    sizes, shape, picks = iter(tile.shape), list[int](), list[Any]()
    for k in keys:
        if k is None:
            shape.append(1)
        elif isinstance(k, slice):
            bounds = slice(*ctx.comptime((k.start, k.stop, k.step), "a slice of a tile"))
            chosen = ctx.python(range(next(sizes)).__getitem__, bounds)
            picks.append((len(shape), chosen))
            shape.append(len(chosen))
        else:
            picks.append(place(ctx, k, next(sizes)))
    result = as_shape(ctx, tuple(shape))
    if all(
        isinstance(p, tuple) and p[1] == range(n) for p, n in zip(picks, tile.shape, strict=True)
    ):
        return reshape(ctx, tile, result)
    b = ctx.b
    along = [
        b.op("add", b.op("mul", coordinate(ctx, result, p[0]), p[1].step), p[1].start)
        if isinstance(p, tuple)
        else p
        for p in picks
    ]
    part = make(ctx, result, take(ctx, tile, [row_major(ctx, along, tile.shape)])[0])
    return ctx.aliases.view(part, tile, list(map(_indexes_picked, picks, tile.shape)))


def _indexes_picked(pick: tuple[int, range] | Value, size: int) -> range:
    if isinstance(pick, tuple):
        return pick[1]
    return range(pick.value, pick.value + 1) if isinstance(pick, Const) else range(size)


def place(ctx: Context, key: Any, size: int) -> Value:
    """A checked index along one axis of a tile."""
    if (found := numbers.as_number(key)) is not None and numbers.kind_of(ctx, found).type is BOOL:
        raise ctx.error("an index must be an integer, not bool", "write int(...)")
    index = numbers.integer(ctx, key, "an index")
    if isinstance(index, int):
        if not -size <= index < size:
            raise ctx.error(f"index {index} is out of bounds for a tile's axis of {size}")
        return const(i64, index % size)
    inside = ctx.b.op("and", ctx.b.op("le", 0, index.value), ctx.b.op("lt", index.value, size))
    ctx.check(inside, "index", "a tile's axis", index.value, const(i64, size))
    return index.value


def with_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def flag(ctx: Context, given: Any, what: str) -> bool:
    """A comptime bool. Other objects are refused, since NumPy takes a dtype in this position."""
    if not isinstance(known := ctx.comptime(given, what), int | np.integer | np.bool):
        raise ctx.error(f"{what} must be True or False, not {describe(known)}")
    return bool(known)
