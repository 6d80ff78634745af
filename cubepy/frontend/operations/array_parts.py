"""NumPy's indexing of arrays in registers, and the views that it makes.

NumPy itself indexes a table of the elements' places, so shapes and aliases are NumPy's. Registers
have no addresses, so a run-time index becomes an offset that selects among the candidates:

    m[i, 1]     ->      select(3 * i < 3, m[0, 1], select(3 * i < 6, m[1, 1], m[2, 1]))
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.frontend.core import aliases, arithmetic, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    BOOLEAN,
    Complex,
    Part,
    Record,
    Scalar,
    describe,
    is_comptime,
)
from cubepy.frontend.operations import memory, records, write_through
from cubepy.ir.nodes import Buffer, Const, Value
from cubepy.lang.types import Vector

_SHORT_TABLE = 8  # up to this many constants are selected, and not loaded


@functools.lru_cache(maxsize=256)
def _places(shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def whole(array: Record) -> Part:
    return array.part or Part(array, _places(array.shape))


def is_view(part: Part, of: Part) -> bool:
    """Whether NumPy made a view, and not a copy, to get from one to the other."""
    return bool(np.may_share_memory(part.places, of.places))


def index(ctx: Context, array: Record, key: Any) -> Part:
    """The elements of `array[key]`. Only the key's integers may be known at run time."""
    part = whole(array)
    keys = [_plain(ctx, k) for k in (key if isinstance(key, tuple) else (key,))]
    taken = [_axes_taken(k) for k in keys]
    if sum(taken) > len(array.shape):
        raise ctx.error(f"{sum(taken)} indexes are too many for {describe(array)}")
    axis = 0
    for n, k in enumerate(keys):
        if isinstance(k, Scalar):
            part, keys[n] = _moved(ctx, array, part, axis, k), 0
        axis += len(array.shape) - sum(taken) if k is ... else taken[n]
    tail = () if any(k is ... for k in keys) else (...,)  # so that one element is a view too
    return part._replace(places=ctx.python(part.places.__getitem__, (*keys, *tail)))


def _plain(ctx: Context, key: Any) -> Any:
    """One part of a key, as NumPy takes it, or a run-time integer."""
    if (number := numbers.as_number(key)) is not None:
        if numbers.kind_of(ctx, number) == BOOLEAN:
            raise ctx.error("an index must be an integer, not bool", "write int(...)")
        at = numbers.integer(ctx, key, "an index")
        is_known = isinstance(at, Scalar) and isinstance(at.value, Const) and at.value.value >= 0
        return ctx.as_python(at) if is_known else at
    known = ctx.as_python(key)
    if isinstance(key, slice):
        return slice(*ctx.comptime((key.start, key.stop, key.step), "this slice"))
    if not is_comptime(known):
        raise ctx.error(f"an index must be an integer, not {describe(key)}")
    return ctx.python(np.asarray, known) if isinstance(known, list | tuple | range) else known


def _axes_taken(key: Any) -> int:
    if isinstance(key, np.ndarray) and key.dtype == bool:
        return key.ndim
    return key is not None and key is not ...


def _moved(ctx: Context, array: Record, part: Part, axis: int, key: Scalar) -> Part:
    """The part, with the offset that a run-time index along one axis adds."""
    size, what = array.shape[axis], "a vector"
    what = what if len(array.shape) == 1 else f"axis {axis} of {describe(array)}"
    at, mask = memory.checked_index(ctx, key, size, what)
    stride = part.places.strides[axis] // part.places.itemsize
    offset = ctx.b.op("mul", numbers.index_value(ctx, at), stride)
    return part._replace(
        offset=offset if part.offset is None else ctx.b.op("add", part.offset, offset),
        offsets=tuple(sorted({old + n * stride for old in part.offsets for n in range(size)})),
        mask=ctx.b.op("and", part.mask, mask),
    )


def read(ctx: Context, part: Part) -> list[Any]:
    """The elements' present values, row by row."""
    root, places = part.root, part.places.ravel().tolist()
    if part.offset is None:
        return [records.field(ctx, root, place) for place in places]
    if root.source and write_through.may_read_again(ctx, root):
        return [_load(ctx, part, place) for place in places]
    if len(part.offsets) > _SHORT_TABLE and _is_table(ctx, root):
        table = memory.table(ctx, ctx.as_python(root))
        return [
            memory.load(ctx, memory.Place(table, ctx.b.op("add", part.offset, place), part.mask))
            for place in places
        ]
    _prefer_memory(ctx, root)
    return [records.selected(ctx, part, place, part.offsets) for place in places]


def _is_table(ctx: Context, root: Record) -> bool:
    """Whether all its elements are constants, of a type that a constant table keeps."""
    items = tuple(ctx.fields(root))
    return root.is_own and is_comptime(items) and not np.iscomplexobj(items[0])


def _prefer_memory(ctx: Context, root: Record) -> None:
    if len(root.initial) > limits.SELECTED_ELEMENTS:
        ctx.placement.preferred |= root.sites


def _addresses(ctx: Context, part: Part, place: int, buffer: Buffer) -> list[Value]:
    """Where an element is in the tensor that the array was read from. A complex one has two."""
    assert part.root.source and part.offset is not None
    where, item, byte = part.root.source
    count, byte = 1 + item.element.is_complex, byte + place * item.element.itemsize
    first = memory.scalar_index(ctx, buffer, where, byte, item.element.part)
    first = ctx.b.op("add", first, ctx.b.op("mul", part.offset, count))
    return [ctx.b.op("add", first, n) for n in range(count)]


def _load(ctx: Context, part: Part, place: int) -> Scalar:
    assert part.root.source
    where, item, _ = part.root.source
    dtype, mask = item.element.part, ctx.b.op("and", where.mask, part.mask)

    def access(buffer: Buffer) -> list[Value]:
        return [ctx.b.load(buffer, dtype, at, mask) for at in _addresses(ctx, part, place, buffer)]

    parts = [Scalar(value) for value in memory.on_buffer(ctx, where.view, access)]
    return Complex(*parts) if item.element.is_complex else parts[0]


def _store(ctx: Context, part: Part, place: int, value: Scalar) -> None:
    assert part.root.source
    where = part.root.source[0]
    mask = ctx.b.op("and", where.mask, part.mask)

    def access(buffer: Buffer) -> list[Value]:
        for at, half in zip(_addresses(ctx, part, place, buffer), value.parts, strict=True):
            written = memory.writable(ctx, buffer, None, 0, None, part.root)
            ctx.b.store(written, at, half.value, mask)
        return []

    memory.on_buffer(ctx, where.view, access)


def write(ctx: Context, part: Part, values: Sequence[Any]) -> None:
    """Assigns the elements, and so every view that has them."""
    root, places = part.root, part.places.ravel().tolist()
    if not part.places.flags.writeable:
        raise ctx.error("this view is read-only, as it is in NumPy", "change a .copy() of it")
    if part.offset is None:
        for place, value in zip(places, values, strict=True):
            write_through.assign_field(ctx, root, place, value)
    else:
        _prefer_memory(ctx, root)
        for place, value in zip(places, values, strict=True):
            _write_selected(ctx, part, place, value)
    aliases.after_assignment(ctx, root, _reach(part))


def _write_selected(ctx: Context, part: Part, place: int, value: Any) -> None:
    assert part.offset is not None
    root = part.root
    if root.source and not root.frozen:
        _store(ctx, part, place, records.as_element(ctx, root, place, value))
    for offset in part.offsets:
        new = numbers.as_scalar(ctx, records.as_element(ctx, root, place + offset, value))
        old = numbers.as_scalar(ctx, ctx.fields(root, ctx.env)[place + offset])
        chosen = ctx.b.op("eq", part.offset, offset)
        records.set_field(ctx, root, place + offset, arithmetic.select(ctx, chosen, new, old))
        if root.source:
            write_through.after_change(ctx, root, place + offset)


def _reach(part: Part) -> list[int]:
    """The places that it may have."""
    return [place + offset for place in part.places.ravel().tolist() for offset in part.offsets]


def as_value(ctx: Context, part: Part, of: Record) -> Any:
    """What a kernel gets for these elements of an array: a number, a view or a copy."""
    root, places = part.root, part.places
    if not places.ndim:
        return read(ctx, part)[0]
    if not is_view(part, whole(of)):
        copy = Record(Vector, tuple(read(ctx, part)), shape=places.shape, is_own=of.is_own)
        return records.within_limits(ctx, copy)
    if part.offset is None:
        initial = [root.initial[place] for place in places.ravel().tolist()]
    else:
        initial, part = read(ctx, part), part._replace(seen=tuple(ctx.fields(root, ctx.env)))
    view = Record(Vector, tuple(initial), shape=places.shape, is_own=root.is_own, part=part)
    ctx.aliases.note_part(records.within_limits(ctx, view), root, _reach(part))
    return view


def rearranged(ctx: Context, array: Record, function: Callable[..., Any]) -> Any:
    """The result of a NumPy function that only moves an array's elements, such as `transpose`."""
    part = whole(array)
    places = ctx.python(function, part.places)
    if isinstance(places, list | tuple):  # as from `np.split`
        return tuple(as_value(ctx, part._replace(places=piece), array) for piece in places)
    return as_value(ctx, part._replace(places=np.asarray(places)), array)


def is_same(a: Part, b: Part) -> bool:
    same_places = a.places.shape == b.places.shape and bool((a.places == b.places).all())
    return a.root is b.root and a.offset is b.offset and same_places


def broadcast(ctx: Context, value: Any, shape: tuple[int, ...]) -> list[Any]:
    """The numbers that an assignment of `value` gives to the elements of this shape."""
    if numbers.as_number(value) is not None:
        return [value] * _places(shape).size
    array = records.as_vector(ctx, value)
    items, places = records.fields(ctx, array), _places(array.shape)
    if array.shape == shape:
        return items
    while places.ndim > len(shape) and len(places) == 1:
        places = places[0, ...]
    try:
        return [items[n] for n in np.broadcast_to(places, shape).ravel().tolist()]
    except ValueError:
        raise ctx.error(
            f"the two sides of this assignment differ in shape: {shape} and {array.shape}"
        ) from None
