"""Finds the tile loads and stores that the TMA can make, and the tensor map that each needs.

The TMA takes a tensor's descriptor and coordinates, where the IR has an offset and strides. So this
matches those against the shape and strides of a whole argument. Any other view, such as a slice
with run-time bounds, gets a `SlidingView`. An access that the scheduler wrote has a {view} instead,
which is aligned and tells the host what to describe.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.expressions import expression_of
from cubepy.ir.builder import Builder
from cubepy.ir.facts import SMALL_TENSOR, WIDE_ACCESS, Slot
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Op, Value, const
from cubepy.ir.target import Target
from cubepy.ir.tiles import is_padded
from cubepy.ir.types import BOOL, i32, i64
from cubepy.ir.warpgroups import LONGEST_BOX, MOST_AXES, SLIDE, SlidingView, TensorMap, View
from cubepy.mapping.shared_tiles import vector_bits
from cubepy.tiles.core.global_memory import axes_of, window_of
from cubepy.tiles.hopper.panels import PanelTile

Box = tuple[int, int]  # items along a row, and rows
_LONGEST_STEP = 16  # of a slice's rows, which keeps their stride within the TMA's 40 bits


class TmaRegion(NamedTuple):
    """The part of an argument that one tile covers."""

    access: Op
    map: TensorMap
    tile: PanelTile
    indexes: tuple[tuple[Value, int], ...] = ()  # along the map's axes: an index, and its step
    conditions: tuple[Value, ...] = ()  # if one is false, the view is empty

    def coordinates(self, b: Builder, scalar: Callable[[Value], Value]) -> list[Value]:
        """The tile's first element. A coordinate past 32 bits becomes one that is out of bounds."""
        if isinstance(self.map.view, SlidingView):
            return self._sliding_coordinates(b, scalar)
        found, exists = [], b.all([*map(scalar, self.conditions)])
        for value, step in self.indexes:
            index, beyond = scalar(value), SMALL_TENSOR // step + 1
            fits = b.all([exists, b.op("le", 0, index), b.op("lt", index, beyond)])
            found.append(b.cast(b.op("mul", b.op("select", fits, index, beyond), step), i32))
        return found

    def _sliding_coordinates(self, b: Builder, scalar: Callable[[Value], Value]) -> list[Value]:
        access, tile = self.access, self.tile
        window = window_of(b, access.attrs["shape"], [*map(scalar, access.args[1:])])
        exists = b.all([b.op("lt", 0, inside) for inside in window.inside])
        skipped = b.op("sub", tile.length, window.inside[tile.inner])
        last_row = b.op("sub", window.inside[tile.outer], 1) if tile.rows > 1 else const(i64, 0)
        start = b.op("sub", window.offset, skipped)  # of the matrix's last row
        if tile.rows > 1:
            start = b.op("add", start, b.op("mul", last_row, window.strides[tile.outer]))
        steps = b.op("shr", start, vector_bits(tile.type))
        corner = (
            b.op("select", exists, skipped, tile.length),
            b.op("sub", SLIDE, last_row),
            b.op("add", b.op("select", exists, steps, 0), SLIDE),
            const(i64, SLIDE),
        )
        return [b.cast(x, i32) for x in corner]


def find_tma_region(
    access: Op, target: Target, most: Box = (LONGEST_BOX, LONGEST_BOX)
) -> TmaRegion | None:
    """`most` limits what one copy moves."""
    buffer, dtype = access.buffer, access.args[0].type
    if view := access.attrs.get("view"):
        return _region_of_view(access, view, most)
    if not buffer.mappable_axes or dtype is BOOL or dtype is not buffer.item:
        return None
    found = _region_of_argument(access, most)
    # A manifest describes only maps of whole arguments.
    return found if found or target.has("export") else _region_of_slice(access, most)


def _region_of_argument(access: Op, most: Box) -> TmaRegion | None:
    shape, ndim = access.attrs["shape"], access.buffer.mappable_axes
    if not 2 <= ndim <= MOST_AXES:
        return None
    if access.name == "tile_store" and not access.buffer.whole_pieces:  # it writes 16 bytes at once
        return None
    if (indexes := _view_indexes(access)) is None:
        return None
    inner, outer, conditions = [], [], []
    for axis, (index, length, stride) in enumerate(axes_of(access.args[1:]), -len(shape)):
        while (choice := length.made_by("select")) and integer(choice.args[2]) == 0:
            conditions.append(choice.args[0])
            length = choice.args[1]
        if (own := _axis_of(length, "shape", access)) is None or own in indexes:
            return None
        indexes[own] = index, shape[axis]
        if integer(stride) == 1:
            inner.append((own, axis))
        elif _axis_of(stride, "stride", access) != own:
            return None
        elif shape[axis] > 1:
            outer.append((own, axis))
    if len(inner) != 1 or len(outer) != 1:
        return None
    along = [indexes.get(axis, (const(i64, 0), 1)) for axis in range(ndim)]
    found = _region(access, along, inner[0], outer[0], most)
    return found and found._replace(conditions=tuple(conditions))


def _region_of_slice(access: Op, most: Box) -> TmaRegion | None:
    """Each row of the view must start and end at a multiple of 16 bytes."""
    shape, dtype, axes = access.attrs["shape"], access.args[0].type, axes_of(access.args[1:])
    long = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    dense = [axis for axis in long if integer(axes[axis].stride) == 1]
    if len(dense) != 1 or len(long) > 2:
        return None
    inner, affine, piece = dense[0], Affine(), WIDE_ACCESS // dtype.itemsize
    outer = next((axis for axis in long if axis != inner), None)
    steps = [axis.stride for axis in axes if axis is not axes[inner]]
    if any(affine.multiple(x) % piece for x in (access.args[1], axes[inner].length, *steps)):
        return None
    pitch = const(i64, piece) if outer is None else axes[outer].stride
    if not _is_forward_stride(pitch, access) or (stride := expression_of(pitch)) is None:
        return None
    rows = 1 if outer is None else shape[outer]
    tile = PanelTile(dtype, inner, outer or inner - 1, rows, shape[inner])
    return _described(access, tile, (3, 2, 1, 0), SlidingView(stride, tile.length, piece), most)


def _is_forward_stride(value: Value, access: Op) -> bool:
    """Whether it is a constant, or a small multiple of one of the tensor's lengths or strides."""
    form = Affine().of(value)
    if len(form.terms) != 1 or form.constant:
        return not form.terms and 0 <= form.constant <= SMALL_TENSOR
    ((term, factor),) = form.terms
    is_own = any(_axis_of(term, kind, access) is not None for kind in ("shape", "stride"))
    return is_own and 0 < factor <= _LONGEST_STEP


def _region_of_view(access: Op, view: View, most: Box) -> TmaRegion | None:
    """The tile's last two axes are those of the copy."""
    axes, shape = axes_of(access.args[1:]), access.attrs["shape"]
    inner, outer = (-1, -2) if view.strides[-1] == 1 else (-2, -1)
    line = Affine().multiple(axes[inner].length) * access.buffer.item.itemsize
    if access.name == "tile_store" and line % WIDE_ACCESS:
        return None
    indexes = [(axis.tile, size) for axis, size in zip(axes, shape, strict=True)]
    ends = [(axis % len(axes), axis) for axis in (inner, outer)]
    return _region(access, indexes, ends[0], ends[1], most)


def _region(
    access: Op,
    indexes: Sequence[tuple[Value, int]],
    inner: tuple[int, int],
    outer: tuple[int, int],
    most: Box,
) -> TmaRegion | None:
    """`indexes` are by the tensor's axis. `inner` and `outer` are its axis, and then the tile's."""
    axes = tuple(dict.fromkeys([inner[0], outer[0], *reversed(range(len(indexes)))]))
    ordered = tuple(indexes[axis] for axis in axes)
    tile = PanelTile(access.args[0].type, inner[1], outer[1], ordered[1][1], ordered[0][1])
    found = _described(access, tile, axes, access.attrs.get("view"), most)
    return found and found._replace(indexes=ordered)


def _described(
    access: Op,
    tile: PanelTile,
    axes: tuple[int, ...],
    view: View | SlidingView | None,
    most: Box,
) -> TmaRegion | None:
    """Each copy must start at a multiple of 128 bytes in shared memory."""
    rows = min(tile.rows, most[1])
    is_vector = rows == 1 and not is_padded(tile.length)
    if not tile.width or (rows % 8 and not is_vector) or tile.rows % rows:
        return None
    assert access.buffer.argument is not None
    box = min(tile.width // tile.type.itemsize, most[0]), rows
    return TmaRegion(access, TensorMap(access.buffer.argument, tile.type, axes, box, view), tile)


def _axis_of(value: Value, kind: str, access: Op) -> int | None:
    """The axis of the accessed tensor whose length or stride the value is."""
    param = (cast.args[0] if (cast := value.made_by("cast")) else value).made_by("param")
    slot: Slot | None = param.attrs["slot"] if param else None
    if slot is None or (slot.kind, slot.position) != (kind, access.buffer.argument):
        return None
    is_aligned = slot.multiple * access.buffer.item.itemsize % WIDE_ACCESS == 0
    return slot.axis if kind == "shape" or is_aligned else None


def _view_indexes(access: Op) -> dict[int, tuple[Value, int]] | None:
    """The `i` and `j` of a view `t[i, j]`, by axis."""
    form, found = Affine().of(access.args[1]), dict[int, tuple[Value, int]]()
    for term, factor in form.terms:
        readings: list[list[Value]] = [[term, const(i64, factor)]]
        if (product := term.made_by("mul")) and factor == 1:
            readings = [product.args, product.args[::-1]]
        for stride, index in readings:
            if (axis := _axis_of(stride, "stride", access)) is not None:
                found[axis] = index, 1
                break
    return found if len(found) == len(form.terms) and not form.constant else None
