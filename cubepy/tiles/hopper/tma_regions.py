"""Finds the tile loads and stores that the TMA can make, and the tensor map that each needs.

The TMA takes a tensor's descriptor and coordinates, where the IR has an offset and strides. So this
matches those against the shape and strides of a whole argument. An access that the scheduler
wrote has a {view} instead, which is aligned and tells the host what to describe.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.ir.builder import Builder
from cubepy.ir.facts import SMALL_TENSOR, WIDE_ACCESS, Slot
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Op, Value, const
from cubepy.ir.types import BOOL, i32, i64
from cubepy.ir.warpgroups import LONGEST_BOX, MOST_AXES, PANEL_WIDTHS, TensorMap, View, swizzle_mask
from cubepy.mapping.shared_tiles import SharedLayout
from cubepy.mapping.unit_groups import dense_weights
from cubepy.support.arithmetic import ceil_log2, floor_log2
from cubepy.tiles.core.global_memory import axes_of


class TmaRegion(NamedTuple):
    """The part of an argument that one tile covers. Just two of its axes are longer than 1."""

    map: TensorMap
    inner: int  # the tile's axis of stride 1, from the end
    outer: int  # and that of its rows
    indexes: tuple[tuple[Value, int], ...]  # along the map's axes: an index, and its step
    conditions: tuple[Value, ...]  # if one is false, the view is empty

    @property
    def shape(self) -> tuple[int, int]:
        """The tile's rows, and their length."""
        return self.indexes[1][1], self.indexes[0][1]

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.map.type.itemsize

    def shared_layout(self, rows: int, length: int) -> SharedLayout:
        """How so many rows and columns lie in swizzled panels. Both are powers of two."""
        dtype, along = self.map.type, self.map.box[0]
        columns, down = (
            [(axis, n) for n in range(ceil_log2(size))]
            for axis, size in ((self.inner, length), (self.outer, rows))
        )
        in_panel = floor_log2(along)
        weights, size = dense_weights([*columns[:in_panel], *down, *columns[in_panel:]])
        mask = swizzle_mask(self.map.width) // dtype.itemsize
        return SharedLayout(dtype, weights, {bit: weights[bit] >> 3 & mask for bit in down}, size)

    def coordinates(self, b: Builder, scalar: Callable[[Value], Value]) -> list[Value]:
        """The tile's first element. A coordinate past 32 bits becomes one that is out of bounds."""
        found, exists = [], b.all([*map(scalar, self.conditions)])
        for value, step in self.indexes:
            index, beyond = scalar(value), SMALL_TENSOR // step + 1
            fits = b.all([exists, b.op("le", 0, index), b.op("lt", index, beyond)])
            found.append(b.cast(b.op("mul", b.op("select", fits, index, beyond), step), i32))
        return found


def find_tma_region(access: Op, most_rows: int = LONGEST_BOX) -> TmaRegion | None:
    """`most_rows` is how many rows one copy moves, if the tile has more."""
    buffer, shape, dtype = access.buffer, access.attrs["shape"], access.args[0].type
    if view := access.attrs.get("view"):
        return _region_of_view(access, view, most_rows)
    ndim = buffer.mappable_axes
    if not 2 <= ndim <= MOST_AXES or dtype is BOOL or dtype is not buffer.item:
        return None
    if access.name == "tile_store" and not buffer.whole_pieces:  # it writes 16 bytes at a time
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
    found = _region(access, along, inner[0], outer[0], most_rows)
    return found and found._replace(conditions=tuple(conditions))


def _region_of_view(access: Op, view: View, most_rows: int) -> TmaRegion | None:
    """The tile's last two axes are those of the copy."""
    axes, shape = axes_of(access.args[1:]), access.attrs["shape"]
    inner, outer = (-1, -2) if view.strides[-1] == 1 else (-2, -1)
    line = Affine().multiple(axes[inner].length) * access.buffer.item.itemsize
    if access.name == "tile_store" and line % WIDE_ACCESS:
        return None
    indexes = [(axis.tile, size) for axis, size in zip(axes, shape, strict=True)]
    ends = [(axis % len(axes), axis) for axis in (inner, outer)]
    return _region(access, indexes, ends[0], ends[1], most_rows)


def _region(
    access: Op,
    indexes: Sequence[tuple[Value, int]],
    inner: tuple[int, int],
    outer: tuple[int, int],
    most_rows: int,
) -> TmaRegion | None:
    """`indexes` are by the tensor's axis. `inner` and `outer` are its axis, and then the tile's."""
    buffer, dtype = access.buffer, access.args[0].type
    axes = tuple(dict.fromkeys([inner[0], outer[0], *reversed(range(len(indexes)))]))
    size, rows = indexes[axes[0]][1] * dtype.itemsize, min(indexes[axes[1]][1], most_rows)
    width = next((width for width in PANEL_WIDTHS if size % width == 0), None)
    if width is None or rows % 8 or indexes[axes[1]][1] % rows:
        return None
    assert buffer.argument is not None
    box = width // dtype.itemsize, rows
    described = TensorMap(buffer.argument, dtype, axes, box, access.attrs.get("view"))
    return TmaRegion(described, inner[1], outer[1], tuple(indexes[axis] for axis in axes), ())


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
