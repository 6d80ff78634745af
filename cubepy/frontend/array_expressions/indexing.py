"""Subscripts of expressions, and NumPy's advanced indexing: `x[col[a:b]]`, `a[[0, 1]] = ...`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.frontend.array_expressions import assignment, nests, operands, shaping, sizes
from cubepy.frontend.array_expressions.expression import (
    Axis,
    Expression,
    Index,
    Link,
    Shape,
    broadcast,
    follow,
    item_at,
    kind_of,
    make,
    parts_of,
    position,
    rearranged,
    require_same,
    without_warnings,
)
from cubepy.frontend.array_expressions.selections import Selection
from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, Scalar, View, class_of, describe
from cubepy.frontend.operations import memory, operators, subscripts
from cubepy.ir.nodes import FALSE, Value
from cubepy.ir.types import BOOL
from cubepy.lang.structs import struct_info

_MOST_UPDATED = 64  # indexes in `x[indexes] += v`, where every pair is compared


def is_advanced(ctx: Context, key: Any, rank: int) -> bool:
    """Whether an array is among the indexes."""
    keys, _ = memory.expand_index(ctx, key, rank)
    return any(map(operands.is_array, keys))


def basic(ctx: Context, array: Expression, key: Any) -> Expression:
    """As `memory.subscript`, for an expression."""
    keys, given = memory.expand_index(ctx, key, len(array.shape))
    if given > len(array.shape):
        raise ctx.error(f"{given} indexes are too many for {describe(array)}")
    shape, axes, masks = list[Integer](), list[Axis](), []
    for part in keys:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            start, count, step = memory.sliced(ctx, part, array.shape[len(axes)])
            axes.append(Axis(len(shape), start, step))
            shape.append(sizes.usual(ctx, count))
        else:
            what = f"axis {len(axes)} of this array expression"
            at, mask = memory.checked_index(ctx, part, array.shape[len(axes)], what)
            axes.append(Axis(None, at))
            masks.append(mask)
    return rearranged(ctx, array, shape, (*axes,), ctx.b.all(masks))


class _Gather(NamedTuple):
    """What an index with arrays selects from `base`."""

    base: Expression
    shape: Shape
    axes: tuple[Axis | None, ...]  # of the base; None where an array gives the index
    indexes: list[Link]  # those arrays
    mask: Value
    name: str

    @property
    def axes_of_arrays(self) -> list[int]:
        """Those of the result that the arrays of indexes make."""
        sliced = {axis.along for axis in self.axes if axis}
        return [n for n in range(len(self.shape)) if n not in sliced]

    def locate(self, ctx: Context, index: Index, mask: Value) -> tuple[Index, Value]:
        arrays, found = iter(self.indexes), []
        for n, (axis, size) in enumerate(zip(self.axes, self.base.shape, strict=True)):
            if axis is None:
                what = f"axis {n} of {self.name}" if len(self.axes) > 1 else self.name
                wanted = follow(ctx, next(arrays), index, mask)
                at, inside = memory.checked_index(ctx, wanted, sizes.usual(ctx, size), what)
                mask = ctx.b.op("and", mask, inside)
                found.append(at)
            else:
                found.append(position(ctx, axis, index) or 0)
        return (*found,), mask


def _index_array(ctx: Context, key: Any, size: Integer) -> Expression:
    """As elsewhere in a kernel, only a comptime index counts from the end."""
    known = ctx.as_python(key)
    if isinstance(known, list | tuple | range | np.ndarray | int):
        data = ctx.python(np.asarray, known) if not operands.is_lazy(known) else None
        if data is not None and data.dtype.kind == "i" and (data < 0).any():
            ends = [operands.of(ctx, x) for x in (data, data < 0, size)]
            return operands.mapped(ctx, lambda at, back, n: _wrapped(ctx, at, back, n), *ends)
    array = operands.of_operand(ctx, key)
    if (kind := kind_of(ctx, array)).type is BOOL:
        raise ctx.error("in a kernel, a mask must be the only index", "write np.where(mask, x, 0)")
    if not kind.type.is_integer and nests.comptime_size(array) != 0:
        raise ctx.error(f"an index must be an integer, not {describe(key)}")
    return array


def _wrapped(ctx: Context, at: Any, back: Any, size: Any) -> Integer:
    extra = sizes.op(ctx, "select", operators.truth(ctx, back), size, 0)
    return sizes.compute(ctx, "add", numbers.integer(ctx, at, "an index"), extra)


def _select(ctx: Context, holder: View | Expression, key: Any) -> _Gather:
    base = operands.of(ctx, holder)
    keys, given = memory.expand_index(ctx, key, len(holder.shape))
    if given > len(base.shape):
        raise ctx.error(f"{given} indexes are too many for {describe(holder)}")
    chosen = [n for n, part in enumerate(keys) if part is not None and not isinstance(part, slice)]
    written = key if isinstance(key, tuple) else (key,)
    marks = "".join("s" if x is None or x is ... or isinstance(x, slice) else "a" for x in written)
    base = basic(ctx, base, tuple(slice(None) if n in chosen else x for n, x in enumerate(keys)))
    arrays = [_index_array(ctx, keys[n], base.shape[n]) for n in chosen]
    common, links, mask = broadcast(ctx, arrays)
    # As in NumPy, the arrays' axes come first if a slice stands between two of them.
    first = 0 if "s" in marks.strip("s") else chosen[0]
    kept = [n for n in range(len(base.shape)) if n not in chosen]
    shape = [base.shape[n] for n in kept]
    shape[first:first] = common
    places = {n: k + len(common) * (k >= first) for k, n in enumerate(kept)}
    axes = tuple(Axis(places[n]) if n in places else None for n in range(len(base.shape)))
    links = [Link(source, tuple(_moved(axis, first) for axis in own)) for source, own in links]
    return _Gather(base, (*shape,), axes, links, mask, shaping.name_of(holder))


def _moved(axis: Axis | None, by: int) -> Axis | None:
    return axis if axis is None or axis.along is None else axis._replace(along=axis.along + by)


def _gathered(ctx: Context, chosen: _Gather) -> Expression:
    def item(index: Index, mask: Value) -> Any:
        return item_at(ctx, chosen.base, *chosen.locate(ctx, index, mask))

    links = [Link(chosen.base, chosen.axes), *chosen.indexes]
    return make(ctx, chosen.shape, item, chosen.base.sample, links, chosen.mask)


def gather(ctx: Context, holder: View | Expression, key: Any) -> Any:
    if _is_mask(ctx, key):
        array, wanted = operands.of(ctx, holder), operands.of(ctx, key)
        return Selection(array, _spread(ctx, wanted, holder, array), len(wanted.shape))
    return nests.result(ctx, _gathered(ctx, _select(ctx, holder, key)))


def _is_mask(ctx: Context, key: Any) -> bool:
    is_array = operands.is_array(key) and not isinstance(key, tuple)
    return is_array and kind_of(ctx, operands.of(ctx, key)).type is BOOL


def scatter(
    ctx: Context, view: View, key: Any, value: Any, put: assignment.Put | None = None
) -> None:
    """`view[key] = value`, or with `put` an update such as `+=`.

    Where indexes repeat, only the last one counts, as in NumPy.
    """
    if _is_mask(ctx, key):
        _assign_where(ctx, view, operands.of(ctx, key), value, put or subscripts.set_item)
        return
    source = operands.of(ctx, value, promoted=False)
    chosen = _select(ctx, view, key)
    target = _gathered(ctx, chosen)
    ((leaf, cut),) = chosen.base.links
    plain = leaf.view
    assert plain

    def address(index: Index, mask: Value) -> Any:
        at, mask = chosen.locate(ctx, index, mask)
        place = operands.place_of(
            ctx, plain, tuple((x and position(ctx, x, at)) or 0 for x in cut), mask
        )
        return Scalar(place.position, True), Scalar(place.mask)

    def store(index: Index, mask: Value, found: Any) -> None:
        item, (at, inside) = found
        place = memory.Place(plain, at.value, inside.value)
        if put is None:
            memory.store(ctx, place, item)
            return
        with without_warnings(ctx):
            repeats = _is_named_again(ctx, chosen, index, mask)
            flow.branch(ctx, repeats, list, lambda: put(ctx, place, (), item))

    source = assignment.fitted(ctx, source, chosen.shape, target)
    links = [Link(source, tuple(map(Axis, range(len(chosen.shape))))), *chosen.indexes]
    both = make(ctx, chosen.shape, lambda *x: (item_at(ctx, source, *x), address(*x)), None, links)
    if not assignment.reads_from(ctx, both, plain):
        assignment.in_a_loop(ctx, both, store, range(len(both.shape)))
    elif put and any(assignment.reads_from(ctx, x.source, plain) for x in chosen.indexes):
        _from_copies(ctx, view, key, source, put)  # the search for repeats reads them again
    elif (outer := _independent_axes(ctx, chosen, both, plain)) is not None:
        _by_columns(ctx, both, outer, store)
    else:
        _from_copies(ctx, view, key, source, put)


def _is_named_again(ctx: Context, chosen: _Gather, index: Index, mask: Value) -> Value:
    """Whether a later entry of the arrays of indexes names the same item."""
    if ctx.arrays.counts_repeats:
        return FALSE
    axes = chosen.axes_of_arrays
    shape = [size if n in axes else 1 for n, size in enumerate(chosen.shape)]
    entries = make(ctx, shape, lambda *_: 0, 0, chosen.indexes)
    if not 0 < (nests.capacity(ctx, entries) or 0) <= _MOST_UPDATED:
        raise ctx.error(
            "NumPy updates an item only once, however often an array of indexes names it, and a "
            f"kernel looks for repeats among at most {_MOST_UPDATED} indexes",
            "np.add.at(x, indexes, v), or a loop over the indexes, updates it each time",
        )

    def located(at: Index, mask: Value) -> tuple[Integer, Index]:
        rank: Integer = 0
        for n in axes:
            before = numbers.compute(ctx, "mul", rank, sizes.usual(ctx, shape[n]))
            rank = numbers.compute(ctx, "add", before, at[n])
        return rank, chosen.locate(ctx, at, mask)[0]

    rank, own = located(index, mask)

    def step(found: Scalar, at: Index, mask: Value) -> Scalar:
        other_rank, other = located(at, mask)
        same = [sizes.op(ctx, "eq", *pair) for pair in zip(own, other, strict=True)]
        is_repeat = ctx.b.all([sizes.op(ctx, "lt", rank, other_rank), *same])
        return Scalar(ctx.b.op("or", found.value, is_repeat))

    start = tuple(None if n in axes else at for n, at in enumerate(index))
    found: Scalar = nests.walk(ctx, entries, axes, Scalar(FALSE), step, start, mask)
    return found.value


def _independent_axes(
    ctx: Context, chosen: _Gather, both: Expression, plain: View
) -> list[int] | None:
    """The axes of run-time length, if no index along them reads what another stores."""
    outer = [n for n, size in enumerate(both.shape) if not isinstance(size, int)]
    inner = [size for size in both.shape if isinstance(size, int)]
    if np.prod(inner) > 64:
        return None
    if not outer:
        return outer
    stored = next(
        axes for part, axes in parts_of(ctx, _gathered(ctx, chosen)) if part.view is plain
    )

    def is_same(a: Integer, b: Integer) -> bool:
        return sizes.difference(ctx, a, b) == 0

    for part, axes in parts_of(ctx, both):
        if not (part.view and assignment.reads_from(ctx, part, plain)):
            continue
        pairs = zip(
            (part.view.offset, *part.view.strides), (plain.offset, *plain.strides), strict=False
        )
        if len(axes) != len(stored) or part.view.buffers != plain.buffers or len(plain.buffers) > 1:
            return None
        if part.view.item != plain.item or not all(is_same(a, b) for a, b in pairs):
            return None
        for n in outer:
            found = [(x, y) for x, y in zip(stored, axes, strict=True) if x and x.along == n]
            if not any(
                y and y.along == n and is_same(x.start, y.start) and is_same(x.step, y.step)
                for x, y in found
            ):
                return None
    return outer


def _by_columns(
    ctx: Context, both: Expression, outer: Sequence[int], store: assignment.Store
) -> None:
    """Loops along `outer`, and in each trip reads all the items of the other axes first."""
    inner = [n for n in range(len(both.shape)) if n not in outer]

    def step(_: None, index: Index, mask: Value) -> None:
        indexes = []
        for rest in nests.all_indexes([both.shape[n] for n in inner]):
            given = dict(zip(inner, rest, strict=True))
            indexes.append(tuple(given.get(n, at) for n, at in enumerate(index)))
        for at, item in [(at, item_at(ctx, both, at, mask)) for at in indexes]:
            store(at, mask, item)

    nests.walk(ctx, both, outer, None, step)


def _from_copies(
    ctx: Context, view: View, key: Any, source: Expression, put: assignment.Put | None
) -> None:
    """Scatters again, from copies of the values and indexes that the stores could change."""

    def copy(value: Any) -> Any:
        if not operands.is_lazy(value):
            return value
        if not assignment.reads_from(ctx, array := operands.of(ctx, value), view):
            return value
        if (copy := nests.in_memory(ctx, array)) is None:
            raise assignment.overlap_error(ctx, view.name)
        return copy

    keys = tuple(map(copy, key)) if isinstance(key, tuple) else copy(key)
    scatter(ctx, view, keys, copy(source), put)


def _spread(
    ctx: Context, wanted: Expression, holder: View | Expression, array: Expression
) -> Expression:
    """A mask for the first axes of the array, repeated along the others."""
    message = f"this mask has another shape than {shaping.name_of(holder)}"
    if len(wanted.shape) > len(array.shape):
        raise ctx.error(message)
    pairs, windows = zip(wanted.shape, array.shape, strict=False), wanted.windows + array.windows
    fits = ctx.b.all([require_same(ctx, a, b, windows, message) for a, b in pairs])
    return rearranged(ctx, wanted, array.shape, tuple(map(Axis, range(len(wanted.shape)))), fits)


def _assign_where(
    ctx: Context, view: View, wanted: Expression, value: Any, put: assignment.Put
) -> None:
    """`x[x < 0] = 0`"""
    if numbers.as_number(value) is None and not struct_info(class_of(value)):
        raise ctx.error(
            "only one number can be assigned to what a mask selects",
            "write x[...] = np.where(mask, values, x)",
        )
    spread = _spread(ctx, wanted, view, operands.of(ctx, view))

    def put_if(ctx: Context, place: Any, key: Any, is_wanted: Any) -> None:
        flow.branch(ctx, operators.truth(ctx, is_wanted), lambda: put(ctx, place, key, value), list)

    assignment.assign(ctx, view, spread, put_if)
