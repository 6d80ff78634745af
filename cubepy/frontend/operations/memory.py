"""Address arithmetic for views, their bounds checks, and their loads and stores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cubepy.frontend.core import host_structs, limits, numbers
from cubepy.frontend.core.array_state import Slice
from cubepy.frontend.core.context import Allocation, Context
from cubepy.frontend.core.guards import fingerprint
from cubepy.frontend.core.values import (
    Complex,
    Integer,
    Record,
    Scalar,
    View,
    class_of,
    describe,
    make_tuple,
)
from cubepy.frontend.operations import records
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import TRUE, Buffer, Value, clock, const
from cubepy.ir.types import (
    BOOL,
    DType,
    ItemType,
    StructType,
    VectorType,
    c128,
    complex_type,
    f32,
    f64,
    i64,
    scalar_type,
    unsigned,
)
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector


class Place(NamedTuple):
    """One item of a view. The position counts what the view's offset does."""

    view: View
    position: Value
    mask: Value


def whole(ctx: Context, buffer: Buffer, shape: Sequence[Integer]) -> View:
    """A contiguous view of a buffer."""
    strides: list[Integer] = [1]
    for size in shape[:0:-1]:
        strides.insert(0, numbers.compute(ctx, "mul", strides[0], size))
    which = ctx.number(buffer)
    return View(buffer.name, (buffer,), which, buffer.item, 0, (*shape,), (*strides[: len(shape)],))


def allocate(ctx: Context, space: str, item: ItemType, shape: Sequence[int]) -> View:
    size = functools.reduce(int.__mul__, shape, 1)
    buffer = Buffer(space, space, item, size, alignment=WIDE_ACCESS)
    ctx.allocations[buffer] = Allocation(ctx.b.location, clock())
    return whole(ctx, buffer, shape)


def table(ctx: Context, data: Any) -> View:
    """A comptime array as constant memory. NumPy's default types become `int` and `float`."""
    name, data = ctx.table_names.get(id(data), "table"), ctx.python(np.asarray, data)
    dtype = scalar_type(data.dtype)
    if dtype is None:
        raise ctx.error(f"a constant table holds numbers, not {data.dtype}")
    if dtype.is_complex:
        pairs = table(ctx, np.stack([data.real, data.imag], -1))
        item, shape, strides = (
            complex_type(ctx.float.type if dtype is c128 else f32),
            pairs.shape,
            pairs.strides,
        )
        return replace(pairs, name=name, item=item, shape=shape[:-1], strides=strides[:-1])
    weak, dtype = dtype in (i64, f64), ctx.float.type if dtype is f64 else dtype
    if not data.size:
        raise ctx.error("an empty array cannot be a constant table")
    if data.size * dtype.itemsize > limits.TABLE_BYTES:
        raise ctx.error(
            f"this constant table is past the limit of {limits.TABLE_BYTES} bytes",
            "pass the array as an argument",
        )
    if (buffer := ctx.tables.get(key := fingerprint(data))) is None:
        with np.errstate(over="ignore"):
            contents = np.array(data, dtype.dtype).ravel()
        buffer = ctx.tables[key] = Buffer(
            name, "constant", dtype, data.size, alignment=dtype.itemsize, invariant=True
        )
        buffer.contents = contents
        if weak:
            ctx.weak_tables.add(buffer)
    if site := ctx.placement.site_of(data):
        ctx.placement.tables[buffer].add(site)
    return replace(whole(ctx, buffer, data.shape), name=name)


def size_of(ctx: Context, view: View) -> Integer:
    return numbers.product(ctx, view.shape)


def per_axis(ctx: Context, view: View, index: Any) -> tuple[Any, ...]:
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) != len(view.shape):
        raise ctx.error(f"`{view.name}` has {len(view.shape)} axes, but the index has {len(parts)}")
    return parts


def checked_index(ctx: Context, key: Any, size: Integer, what: str) -> tuple[Integer, Value]:
    """An index along one axis, and the mask for using it."""
    if (found := numbers.as_number(key)) is not None and numbers.kind_of(ctx, found).type is BOOL:
        raise ctx.error("an index must be an integer, not bool", "write int(...)")
    index = numbers.integer(ctx, key, "an index")
    written = numbers.index_value(ctx, index)
    if isinstance(index, int) and index < 0:
        index = numbers.compute(ctx, "add", size, index)
    if not ctx.checked:
        return index, TRUE
    at, length = numbers.index_value(ctx, index), numbers.index_value(ctx, size)
    inside = ctx.b.op("and", ctx.b.op("le", 0, at), ctx.b.op("lt", at, length))
    return index, ctx.check(inside, "index", what, written, length)


def expand_index(ctx: Context, key: Any, rank: int) -> tuple[list[Any], int]:
    """Expands `...` and missing axes to slices. Returns the parts, and how many axes were given."""
    keys = list(records.as_indexes(ctx, key, rank))
    given = sum(k is not None and k is not ... for k in keys)
    dots, *more = [n for n, k in enumerate(keys) if k is ...] or [len(keys)]
    if more:
        raise ctx.error("an index can have only one `...`")
    keys[dots : dots + 1] = [slice(None)] * (rank - given)
    return keys, given


def subscript(ctx: Context, view: View, key: Any) -> View | Place:
    """NumPy's basic indexing."""
    keys, given = expand_index(ctx, key, len(view.shape))
    if given > len(view.shape):
        hint = "an Array is flat: declare it as Tensor[...]" if len(view.shape) == 1 else ""
        raise ctx.error(f"{given} indexes are too many for {describe(view)}", hint)
    offset, shape, strides, masks = view.offset, list[Integer](), list[Integer](), []
    axes = iter(enumerate(zip(view.shape, view.strides, strict=True)))
    for k in keys:
        if k is None:
            shape, strides = [*shape, 1], [*strides, 0]
            continue
        axis, (size, stride) = next(axes)
        if isinstance(k, slice):
            first, count, step = sliced(ctx, k, size)
            shape.append(count)
            strides.append(numbers.compute(ctx, "mul", stride, step))
        else:
            what = f"axis {axis} of `{view.name}`" if len(view.shape) > 1 else f"`{view.name}`"
            first, mask = checked_index(ctx, k, size, what)
            masks.append(mask)
        offset = numbers.compute(ctx, "add", offset, numbers.compute(ctx, "mul", first, stride))
    mask = ctx.b.all(masks)
    if not shape:
        return Place(view, numbers.index_value(ctx, offset), mask)
    part = replace(view, offset=offset, shape=(*shape,), strides=(*strides,))
    if mask is not TRUE and all(isinstance(size, int) and size for size in view.shape):
        # Its shape stays comptime. A unit that has faulted stores nothing, and reads the first row.
        return replace(part, offset=_if_in_bounds(ctx, mask, offset, view.offset))
    return guarded(ctx, part, mask)


def _if_in_bounds(ctx: Context, mask: Value, usual: Integer, otherwise: Integer) -> Scalar:
    """`array_expressions.sizes.unguarded` undoes this, and uses the mask itself."""
    value, instead = (numbers.index_value(ctx, x) for x in (usual, otherwise))
    chosen = ctx.b.op("select", mask, value, instead)
    if (select := chosen.made_by("select")) and select.args == [mask, value, instead]:
        ctx.b.remember(("in bounds", chosen), value)
    return Scalar(chosen, True)


def guarded(ctx: Context, view: View, mask: Value) -> View:
    """The view, which has no items if a check has failed, so that nothing is touched through it."""
    if mask is TRUE:
        return view
    return replace(view, shape=(_if_in_bounds(ctx, mask, view.shape[0], 0), *view.shape[1:]))


def sliced(ctx: Context, key: slice, size: Integer) -> tuple[Integer, Integer, Integer]:
    """The first index, the count and the step of a slice, along an axis of this size."""
    step = ctx.as_python(1 if key.step is None else key.step)
    step = numbers.integer(ctx, step, "the step of a slice")
    if isinstance(step, int):
        start, count = _clamped(ctx, key, size, step)
    else:
        ctx.check(ctx.b.op("ne", step.value, 0), "value", "the step of a slice cannot be zero")
        rises = ctx.b.op("lt", 0, step.value)
        start, span = (
            Scalar(ctx.b.op("select", rises, *(numbers.index_value(ctx, x) for x in pair)), True)
            for pair in zip(*(_clamped(ctx, key, size, way) for way in (1, -1)), strict=True)
        )
        stride = Scalar(ctx.b.op("max", ctx.b.op("abs", step.value), 1), True)
        last = numbers.compute(ctx, "floordiv", numbers.compute(ctx, "sub", span, 1), stride)
        count = numbers.compute(ctx, "add", last, 1)
    if isinstance(count, Scalar) and count is not size:
        cut = Slice(size)
        if step == 1 and key.stop is not None:
            bounds = (0 if key.start is None else key.start, key.stop)
            cut = Slice(size, *(numbers.integer(ctx, x, "the bound of a slice") for x in bounds))
            if isinstance(start, Scalar):
                ctx.arrays.starts.setdefault(start.value, []).append(cut)
        ctx.arrays.lengths.setdefault(count.value, cut)
    return start, count, step


def _clamped(ctx: Context, key: slice, size: Integer, step: int) -> tuple[Integer, Integer]:
    if step == 0:
        raise ctx.error("the step of a slice cannot be zero")
    compute = functools.partial(numbers.compute, ctx)
    low, high = (0, size) if step > 0 else (-1, compute("sub", size, 1))

    def clamped(bound: Any, default: Integer) -> Integer:
        if bound is None:
            return default
        at = numbers.integer(ctx, bound, "the bound of a slice")
        from_end = compute("add", size, at)
        either = (compute("max", from_end, low), compute("min", at, high))
        if isinstance(at, int):
            return 0 if at == 0 and step > 0 else either[at >= 0]
        negative = ctx.b.op("lt", at.value, 0)
        return Scalar(
            ctx.b.op("select", negative, *(numbers.index_value(ctx, x) for x in either)), True
        )

    start = clamped(key.start, low if step > 0 else high)
    stop = clamped(key.stop, high if step > 0 else low)
    if key.start is None and key.stop is None and abs(step) == 1:
        return start, size
    span = compute("sub", stop, start) if step > 0 else compute("sub", start, stop)
    count = compute("floordiv", compute("add", span, abs(step) - 1), abs(step))
    return start, compute("max", count, 0)


def vectorized(ctx: Context, view: View, length: Any) -> View:
    length = ctx.comptime_int(length, "the length of a vector")
    if not 0 < length <= limits.VECTOR_LENGTH:
        raise ctx.error(f"a vector has 1 to {limits.VECTOR_LENGTH} elements, not {length}")
    if not isinstance(view.item, DType) or not view.shape or ctx.as_python(view.strides[-1]) != 1:
        raise ctx.error("only numbers that are contiguous along the last axis can be vectorized")
    shape = (*view.shape[:-1], numbers.compute(ctx, "floordiv", view.shape[-1], length))
    item = VectorType(view.item, length)
    return replace(view, item=item, shape=shape, strides=(*view.strides[:-1], length))


def on_buffer(ctx: Context, view: View, access: Callable[[Buffer], list[Value]]) -> list[Value]:
    """Runs `access` on the view's buffer, with a branch for each if it may be one of several."""

    def among(buffers: Sequence[Buffer]) -> list[Value]:
        if len(buffers) == 1:
            return access(buffers[0])
        chosen = ctx.b.op("eq", numbers.index_value(ctx, view.which), ctx.number(buffers[0]))
        return ctx.b.if_(chosen, lambda: access(buffers[0]), lambda: among(buffers[1:]))

    return among(view.buffers)


def scalar_index(ctx: Context, buffer: Buffer, place: Place, byte: int, dtype: DType) -> Value:
    """The index of a member at `byte` within an item, counted in units of `dtype`."""
    unit = place.view.unit or buffer.item.itemsize
    if unit % dtype.itemsize or byte % dtype.itemsize:
        raise ctx.error(
            f"this needs an aligned {dtype}, but the items of `{place.view.name}` are packed",
            "make their dtype with align=True",
        )
    first = ctx.b.op("mul", place.position, unit // dtype.itemsize)
    return ctx.b.op("add", first, byte // dtype.itemsize)


def unit_of(ctx: Context, view: View) -> Integer:
    """The bytes that one step of its offset or strides stands for."""
    unit: Integer = view.unit or view.buffers[0].item.itemsize
    for buffer in () if view.unit else view.buffers[1:]:
        if buffer.item.itemsize != unit:
            chosen = ctx.b.op("eq", numbers.index_value(ctx, view.which), ctx.number(buffer))
            sizes = (numbers.index_value(ctx, x) for x in (buffer.item.itemsize, unit))
            unit = Scalar(ctx.b.op("select", chosen, *sizes), True)
    return unit


def in_units(ctx: Context, view: View, unit: int) -> View:
    """The same view, counted in units of this many bytes. They must divide its own."""
    if (ratio := numbers.compute(ctx, "floordiv", unit_of(ctx, view), unit)) == 1:
        return view
    offset, *strides = (numbers.compute(ctx, "mul", x, ratio) for x in (view.offset, *view.strides))
    return replace(view, offset=offset, strides=(*strides,), unit=unit)


def piece_of(place: Place, byte: int, dtype: DType) -> DType:
    """The type in which a number is moved: a narrower one, if a packed record misaligns it."""
    units = (place.view.unit or buffer.item.itemsize for buffer in place.view.buffers)
    size = math.gcd(dtype.itemsize, byte, *units)
    return dtype if size == dtype.itemsize else unsigned(8 * size)


def members(item: VectorType | StructType) -> list[tuple[ItemType, int]]:
    """The type and byte offset of each element or field."""
    if isinstance(item, VectorType):
        return [(item.element, n * item.element.itemsize) for n in range(item.length)]
    return [(field, item.offset(name)) for name, field in item.fields]


def load(ctx: Context, place: Place, item: ItemType | None = None, byte: int = 0) -> Any:
    """Loads an item, or with `item` and `byte` one member of it."""

    def load_member(item: ItemType, byte: int) -> Any:
        if isinstance(item, DType) and item.is_complex:
            return Complex(*(load_member(item.part, byte + n * item.part.itemsize) for n in (0, 1)))
        if isinstance(item, DType) and (piece := piece_of(place, byte, item)) is not item:
            bits: Value = const(unsigned(item.bits), 0)
            for at in range(0, item.itemsize, piece.itemsize):
                part = ctx.b.cast(load_member(piece, byte + at).value, bits.type)
                bits = ctx.b.op("or", bits, ctx.b.op("shl", part, 8 * at))
            return Scalar(ctx.b.op("bitcast", bits, type=item))
        if isinstance(item, DType):
            (value,) = on_buffer(
                ctx,
                place.view,
                lambda b: [
                    ctx.b.load(b, item, scalar_index(ctx, b, place, byte, item), place.mask)
                ],
            )
            return Scalar(value, ctx.weak_tables.issuperset(place.view.buffers))
        parts = tuple(load_member(member, byte + offset) for member, offset in members(item))
        cls = item.cls if isinstance(item, StructType) else Vector
        if issubclass(cls, tuple):
            return make_tuple(cls, parts)
        shape = item.shape if isinstance(item, VectorType) else ()
        return Record(cls, parts, (place, item, byte), loaded=clock(), shape=shape)

    return load_member(item or place.view.item, byte)


def writable(ctx: Context, buffer: Buffer, *details: Any) -> Buffer:
    """Records a write to the buffer, and returns it. Every store and atomic must call this.

    `details` are the optional fields of a `Write`.
    """
    if buffer.space == "constant":
        ctx.placement.needed |= ctx.placement.tables[buffer]
        raise ctx.error("a constant table cannot be written", "pass the array as an argument")
    buffer.written = True
    ctx.note_write(buffer, *details)
    return buffer


def store(
    ctx: Context,
    place: Place,
    value: Any,
    item: ItemType | None = None,
    byte: int = 0,
    through: Record | None = None,
) -> None:
    """Stores an item, or with `item` and `byte` one member of it."""
    item = item or place.view.item
    if isinstance(item, DType) and item.is_complex:
        for n, half in enumerate(numbers.as_stored(ctx, value, item, f"an array of {item}").parts):
            store(ctx, place, half, item.part, byte + n * item.part.itemsize, through)
        return
    if isinstance(item, DType):
        scalar = numbers.stored(ctx, value, item, f"an array of {item}")
        if (piece := piece_of(place, byte, item)) is not item:
            bits = ctx.b.op("bitcast", scalar, type=unsigned(item.bits))
            for at in range(0, item.itemsize, piece.itemsize):
                part = Scalar(ctx.b.cast(ctx.b.op("shr", bits, 8 * at), piece))
                store(ctx, place, part, piece, byte + at, through)
            return

        def write(buffer: Buffer) -> list[Value]:
            index = scalar_index(ctx, buffer, place, byte, item)
            written = writable(ctx, buffer, place, byte, scalar, through)
            ctx.b.store(written, index, scalar, place.mask)
            return []

        on_buffer(ctx, place.view, write)
        return
    parts: Sequence[Any] = ()
    if isinstance(item, StructType):
        if isinstance(value, Record) and value.cls is item.cls:
            parts = records.fields(ctx, value)
        elif isinstance(value, tuple) and not struct_info(item.cls):
            parts = value
        elif isinstance(value, item.cls):
            parts = host_structs.typed_fields(ctx, value)
    elif numbers.as_number(value) is not None:
        parts = [value] * item.length
    elif isinstance(value, tuple) and len(item.shape) == 1:
        parts = value
    elif class_of(value) in (Vector, np.ndarray, tuple, list):
        array = records.as_vector(ctx, value)
        parts = records.fields(ctx, array) if array.shape == item.shape else ()
    if len(parts) != len(members(item)):
        raise ctx.error(f"cannot store {describe(value)} in an array of {item}")
    for part, (member, offset) in zip(parts, members(item), strict=True):
        store(ctx, place, part, member, byte + offset)


def axis_of(ctx: Context, axis: Any, rank: int) -> int:
    number = ctx.comptime_int(axis, "an axis")
    if not -rank <= number < rank:
        raise ctx.error(f"there is no axis {number} among {rank}")
    return number % rank


def order_of(ctx: Context, axes: Sequence[Any], rank: int) -> list[int]:
    order = [axis_of(ctx, axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise ctx.error(f"{tuple(axes)} is not an order of the axes, of which there are {rank}")
    return order


def read(ctx: Context, view: View, key: Any) -> Any:
    """`view[key]`: a smaller view, or the item that it loads."""
    found = subscript(ctx, view, key)
    return found if isinstance(found, View) else load(ctx, found)


def read_in_bounds(ctx: Context, view: View, index: Integer) -> Any:
    """The same with no check, for an index that a loop keeps in bounds."""
    checked, ctx.checked = ctx.checked, False
    found = read(ctx, view, index)
    ctx.checked = checked
    return found
