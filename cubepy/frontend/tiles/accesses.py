"""Loads, stores, gathers and scatters of tiles, and an instance's place in the grid."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.frontend.core import arithmetic, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Integer,
    Partition,
    Scalar,
    Tile,
    View,
    describe,
    is_comptime,
)
from cubepy.frontend.operations import atomics, calls, memory, operators, records
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.tiles import shaping
from cubepy.ir.nodes import TRUE, Buffer, Value
from cubepy.ir.tiles import Shape
from cubepy.ir.types import DType
from cubepy.lang import tiles as lang


def _tiles_along(ctx: Context, length: Integer, size: int) -> Integer:
    return numbers.compute(ctx, "floordiv", numbers.compute(ctx, "add", length, size - 1), size)


def _grid(ctx: Context) -> list[tuple[Integer, Integer]]:
    """The index and count along each axis. Partitions are launched as one row-major list."""
    shaping.require_tile_kernel(ctx)

    def position(kind: str, axis: int) -> Scalar:
        return Scalar(ctx.b.position(ctx.grid, kind, axis), True)

    if not ctx.partitions:
        return [(position("absolute", axis), position("count", axis)) for axis in range(3)]
    first, rest = ctx.partitions[0], position("absolute", 0)
    found: list[tuple[Integer, Integer]] = []
    for axis in reversed(range(len(first.shape))):
        count = _tiles_along(ctx, first.view.shape[axis], first.shape[axis])
        along = Scalar(ctx.b.op("mod", rest.value, numbers.index_value(ctx, count)), True)
        found.append((along if axis else rest, count))
        rest = Scalar(ctx.b.op("floordiv", rest.value, numbers.index_value(ctx, count)), True)
    return found[::-1]


@builtin(lang.index, always=True)
def _index(ctx: Context, axis: Any) -> Integer:
    return (grid := _grid(ctx))[memory.axis_of(ctx, axis, len(grid))][0]


@builtin(lang.count, always=True)
def _count(ctx: Context, axis: Any) -> Integer:
    return (grid := _grid(ctx))[memory.axis_of(ctx, axis, len(grid))][1]


@builtin(lang.num_tiles, always=True)
def _num_tiles(ctx: Context, tensor: Any, axis: Any, size: Any) -> Integer:
    view = tensor.view if isinstance(tensor, Partition) else _tensor(ctx, tensor)[0]
    (length,) = shaping.as_shape(ctx, ctx.comptime_int(size, "the size of a tile"))
    return _tiles_along(ctx, view.shape[memory.axis_of(ctx, axis, len(view.shape))], length)


def _tensor(ctx: Context, value: Any) -> tuple[View, DType]:
    shaping.require_tile_kernel(ctx)
    if isinstance(value, Partition):
        raise ctx.error(
            "an instance has only its own tile of a partition", "use its .load() and .store()"
        )
    if not isinstance(value, View) or not isinstance(value.item, DType):
        raise ctx.error(f"expected a tensor of numbers, found {describe(value)}")
    return value, value.item


def _window(
    ctx: Context, buffer: Buffer, view: View, index: Any, shape: Shape, part: int
) -> list[Value]:
    """Operands for `tile_load`: the offset, then each axis's tile index, length and stride.

    For complex items they pick the real or the imaginary `part`, and count floats.
    """
    if len(shape) != len(view.shape):
        raise ctx.error(f"`{view.name}` has {len(view.shape)} axes, but the tile has shape {shape}")
    given = memory.per_axis(ctx, view, records.as_tuple(ctx, index))
    indexes = [numbers.integer(ctx, at, "the index of a tile") for at in given]
    dtype = _tensor(ctx, view)[1].part

    def scaled(count: Integer, byte: int = 0) -> Value:
        place = memory.Place(view, numbers.index_value(ctx, count), TRUE)
        return memory.scalar_index(ctx, buffer, place, byte, dtype)

    operands = [scaled(view.offset, part * dtype.itemsize)]
    for at, length, stride in zip(indexes, view.shape, view.strides, strict=True):
        operands += [numbers.index_value(ctx, at), numbers.index_value(ctx, length), scaled(stride)]
    return operands


@builtin(lang.load, always=True)
def _load(ctx: Context, tensor: Any, index: Any, shape: Any, padding: Any = 0) -> Any:
    (view, dtype), shape = _tensor(ctx, tensor), shaping.as_shape(ctx, shape)
    paddings = numbers.as_stored(ctx, padding, dtype, f"a tile of {dtype}").parts

    def load(buffer: Buffer) -> list[Value]:
        found = []
        for n, part in enumerate(paddings):
            args = [part.value, *_window(ctx, buffer, view, index, shape, n)]
            found += ctx.b.emit("tile_load", args, [dtype.part], buffer=buffer, shape=shape)
        return found

    parts = map(Scalar, memory.on_buffer(ctx, view, load))
    return shaping.make(ctx, shape, numbers.from_parts(*parts))


@builtin(lang.store, always=True)
def _store(ctx: Context, tensor: Any, index: Any, value: Any) -> None:
    (view, dtype), value = _tensor(ctx, tensor), shaping.from_array(ctx, value)
    shape = value.shape if isinstance(value, Tile) else ()
    shape = (1,) * (len(view.shape) - len(shape)) + shape
    parts = _stored(ctx, value, dtype).parts

    def store(buffer: Buffer) -> list[Value]:
        for n, part in enumerate(parts):
            args = [part.value, *_window(ctx, buffer, view, index, shape, n)]
            ctx.b.emit("tile_store", args, buffer=memory.writable(ctx, buffer), shape=shape)
        return []

    memory.on_buffer(ctx, view, store)


def _stored(ctx: Context, value: Any, dtype: DType) -> Scalar:
    element = shaping.element(ctx, shaping.from_array(ctx, value))
    return numbers.as_stored(ctx, element, dtype, f"an array of {dtype}")


def _own_index(ctx: Context) -> tuple[Integer, ...]:
    return tuple(index for index, _ in _grid(ctx))


@builtin(lang.load_like, always=True)
def _load_like(ctx: Context, tensor: Any, partition: Any, padding: Any = 0) -> Any:
    if not isinstance(partition, Partition):
        raise ctx.error(f"load_like() needs a tile.Partition second, not {describe(partition)}")
    view = (
        tensor.view if isinstance(tensor, Partition) and tensor.shape == partition.shape else tensor
    )
    return _load(ctx, view, _own_index(ctx), partition.shape, padding)


def load_own(ctx: Context, partition: Partition, padding: Any = 0) -> Any:
    return _load_like(ctx, partition.view, partition, padding)


def store_own(ctx: Context, partition: Partition, value: Any) -> None:
    if isinstance(value := shaping.from_array(ctx, value), Tile):
        value = shaping.broadcast_to(ctx, value, partition.shape)
    else:
        dtype = _tensor(ctx, partition.view)[1]
        value = Tile(partition.shape, _stored(ctx, value, dtype))
    _store(ctx, partition.view, _own_index(ctx), value)


def _items(
    ctx: Context, view: View, index: Any, mask: Any, *values: Any
) -> tuple[Shape, memory.Place]:
    """The shape of a gather or scatter, and each item's place, with whether to touch it."""
    if records.as_tuple(ctx, index) is not index:
        raise ctx.error("the index cannot be a list", "give a tuple, with a tile for each axis")
    *index, mask = (shaping.from_array(ctx, x) for x in (*memory.per_axis(ctx, view, index), mask))
    operands = [*index, mask, *(shaping.from_array(ctx, value) for value in values)]
    shape, b = shaping.common_shape(ctx, operands), ctx.b
    place = numbers.index_value(ctx, view.offset)
    conditions = [shaping.unpadded(ctx, shape), operators.truth(ctx, shaping.element(ctx, mask))]
    for along, *sizes in zip(index, view.shape, view.strides, strict=True):
        length, stride = (numbers.index_value(ctx, size) for size in sizes)
        at = numbers.index_value(ctx, numbers.integer(ctx, shaping.element(ctx, along), "an index"))
        conditions += [b.op("le", 0, at), b.op("lt", at, length)]
        place = b.op("add", place, b.op("mul", at, stride))
    return shape, memory.Place(view, place, b.all(conditions))


def as_table(ctx: Context, value: Any) -> View | None:
    """A view of constant memory with these comptime numbers, or None if they are not such."""
    if isinstance(value, View):
        return value if all(buffer.space == "constant" for buffer in value.buffers) else None
    known = ctx.as_python(value)
    if not (isinstance(known, np.ndarray | list | tuple | bytes) and is_comptime(known)):
        return None
    return memory.table(ctx, list(known) if isinstance(known, bytes) else known)


def looked_up(ctx: Context, table: View, keys: Sequence[Any]) -> Any:
    """`table[t]`, as NumPy indexes by arrays. Unlike `gather`, it checks the indexes."""
    if len(keys) > len(table.shape):
        raise ctx.error(f"{len(keys)} indexes are too many for {describe(table)}")
    rest = shaping.as_shape(ctx, table.shape[len(keys) :])
    index: list[Any] = []
    for axis, (key, size) in enumerate(zip(keys, table.shape, strict=False)):
        what = f"axis {axis} of `{table.name}`" if len(table.shape) > 1 else f"`{table.name}`"
        if not isinstance(key, Tile):
            index.append(memory.checked_index(ctx, key, size, what)[0])
            continue
        if not (dtype := key.element.kind.type).is_integer:
            raise ctx.error(f"an index must be an integer, not {describe(key)}", "use .astype(int)")
        if ctx.checked and dtype.min < 0:
            memory.checked_index(ctx, calls.call(ctx, lang.min, [key], {}), size, what)
        if ctx.checked and dtype.max >= ctx.as_python(size):
            memory.checked_index(ctx, calls.call(ctx, lang.max, [key], {}), size, what)
        index.append(shaping.reshape(ctx, key, key.shape + (1,) * len(rest)))
    index += [Tile(rest, Scalar(along, True)) for along in shaping.coordinates(ctx, rest)]
    return _gather(ctx, table, tuple(index))


@builtin(lang.gather, always=True)
def _gather(ctx: Context, tensor: Any, index: Any, padding: Any = 0, mask: Any = True) -> Any:
    view, dtype = _tensor(ctx, as_table(ctx, tensor) or tensor)
    shape, place = _items(ctx, view, index, mask, padding)
    loaded = memory.load(ctx, place)
    pairs = zip(loaded.parts, _stored(ctx, padding, dtype).parts, strict=True)
    parts = (Scalar(ctx.b.op("select", place.mask, x.value, y.value), x.weak) for x, y in pairs)
    return shaping.make(ctx, shape, numbers.from_parts(*parts))


@builtin(lang.scatter, always=True)
def _scatter(ctx: Context, tensor: Any, index: Any, value: Any, mask: Any = True) -> None:
    view, dtype = _tensor(ctx, tensor)
    memory.store(ctx, _items(ctx, view, index, mask, value)[1], _stored(ctx, value, dtype))


def _atomic(name: str, ctx: Context, tensor: Any, index: Any, mask: Any, *values: Any) -> Any:
    """An item that is masked, or outside the tensor, gives 0."""
    view, dtype = _tensor(ctx, tensor)
    atomics.check_type(ctx, name, dtype)
    shape, place = _items(ctx, view, index, mask, *values)
    operands = [_stored(ctx, value, dtype) for value in values]
    old = atomics.emit(ctx, name, place, dtype, 0, operands, shape=shape)
    return shaping.make(ctx, shape, arithmetic.select(ctx, place.mask, old, _stored(ctx, 0, dtype)))


def _update(name: str, ctx: Context, tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    return _atomic(name, ctx, tensor, index, mask, value)


for _name in atomics.UPDATES:
    builtin(getattr(lang, f"atomic_{_name}"), always=True)(functools.partial(_update, _name))


@builtin(lang.atomic_load, always=True)
def _atomic_load(ctx: Context, tensor: Any, index: Any, mask: Any = True) -> Any:
    return _atomic("load", ctx, tensor, index, mask)


@builtin(lang.atomic_cas, always=True)
def _atomic_cas(
    ctx: Context, tensor: Any, index: Any, expected: Any, value: Any, mask: Any = True
) -> Any:
    return _atomic("cas", ctx, tensor, index, mask, expected, value)
