"""Copies a gather of whole rows, `t[rows[:, None], tile.arange(n)]`, into shared memory.

The copies move 16 bytes each, in the background. A row takes several lanes, so each lane works out
where one row starts, and the lanes that copy that row get the number by a shuffle:

    start = index of the lane's own row at column 0, or NO_ROW if that row is masked
    for each of the lane's copies: copy_async from shuffle(start, its row) + its column
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.layouts import LANE_BITS, Layout
from cubepy.ir.nodes import Const, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.tiles import Bit, Shape, in_order
from cubepy.ir.types import BOOL, i32, i64, unsigned
from cubepy.mapping.blocking import Blocking
from cubepy.mapping.shared_tiles import SharedTile, vector_bits
from cubepy.mapping.unit_groups import UnitGroup, coordinate_along
from cubepy.tiles.core.gathers import terms_of
from cubepy.tiles.core.global_memory import indexes_and_masks, window_of
from cubepy.tiles.core.varying_bits import VaryingBits

_NO_ROW = -(1 << 31)  # no index of a small buffer is near it


class RowGather(NamedTuple):
    """A `load` of a tensor that nothing writes, in rows that start at multiples of 16 bytes."""

    load: Op
    bits: list[Bit]
    row_terms: list[Value]  # the mask is the `and` of these and the next
    column_terms: list[Value]
    ends: list[tuple[Value, Value]]  # of those, each `column < end` that may cut 16 bytes short
    scalars: list[Value]  # all that the index and the mask are computed from
    varying_bits: VaryingBits

    @property
    def shape(self) -> Shape:
        axes = [axis for axis, _ in self.bits]
        return tuple(1 << axes.count(axis) for axis in range(min(axes), 0))

    @property
    def run_bits(self) -> int:
        return vector_bits(self.load.result.type)

    def layout(self, unit_bits: int) -> Layout:
        """Which unit copies each element."""
        run, rest = self.bits[: self.run_bits], self.bits[self.run_bits :]
        registers, units = Blocking(unit_bits, 0).layout(rest)
        return Layout((*run, *registers), units)


def is_zero(value: Value) -> bool:
    return isinstance(value, Const) and value.value == 0 and math.copysign(1, value.value) > 0


def find_row_gather(padded: Op, varying_bits: VaryingBits) -> RowGather | None:
    """`padded` is the `select` that gives zeros where a gather's mask is false."""
    mask, value, padding = padded.args
    load, dtype = value.made_by("load"), value.type
    if not load or load.args[1] is not mask or len(load.results) > 1 or not is_zero(padding):
        return None
    buffer, bits = load.buffer, in_order(varying_bits.bits(value))
    is_plain = buffer.space == "global" and buffer.invariant and buffer.small
    if not is_plain or buffer.alignment < WIDE_ACCESS or dtype is BOOL or dtype is not buffer.item:
        return None
    columns, run = {bit for bit in bits if bit[0] == -1}, WIDE_ACCESS // dtype.itemsize
    affine = Affine(32)

    def varies(value: Value) -> bool:
        return not columns.isdisjoint(varying_bits.bits(value))

    def counts_columns(value: Value) -> bool:
        """Whether it is the column's number, plus a multiple of `run`."""
        form = affine.of(value)
        rest = [term for term in form.terms if not varies(term[0])]
        own = [(x.made_by("tile_iota"), n) for x, n in form.terms.difference(rest)]
        return (
            [(bool(iota), n) for iota, n in own] == [(True, 1)]
            and form.constant % run == 0
            and affine.multiple_of(rest) % run == 0
        )

    def is_column_bound(term: Value) -> bool:
        """Whether it is `column < end`, or `start <= column` with a start that cuts no run."""
        if not term.op or term.op.name not in ("lt", "le") or varying_bits.bits(term) != columns:
            return False
        column, bound = term.op.args[:: 1 if term.op.name == "lt" else -1]
        is_whole = affine.multiple(bound) % run == 0
        if not is_whole and term.op.name == "lt":
            ends.append((column, bound))
        return counts_columns(column) and not varies(bound) and (is_whole or term.op.name == "lt")

    ends: list[tuple[Value, Value]] = []
    column_terms = [*filter(varies, terms := terms_of(mask))]
    if (
        1 << len(columns) < run
        or not counts_columns(load.args[0])
        or not all(map(is_column_bound, column_terms))
        or (scalars := _scalars_behind(load, varying_bits)) is None
    ):
        return None
    row_terms = [term for term in terms if not varies(term)]
    return RowGather(load, bits, row_terms, column_terms, ends, scalars, varying_bits)


def _scalars_behind(load: Op, varying_bits: VaryingBits) -> list[Value] | None:
    """None unless `IndexTiles` can compute the load's operands."""
    found, pending = dict[Value, None](), list(load.args)
    for value in pending:
        if value in found:
            continue
        found[value] = None
        if not varying_bits.bits(value):
            continue
        if (op := value.op) is None or op.regions or len(op.results) > 1:
            return None
        if op.name in ("load", "tile_load"):
            can_compute = op.buffer.invariant
        else:
            is_elementwise = is_pure(op) and not op.name.startswith("tile_")
            can_compute = is_elementwise or op.name in ("tile_iota", "tile_relabel")
        if not can_compute:
            return None
        pending += op.args
    return [value for value in found if value.id and not varying_bits.bits(value)]


class IndexTiles:
    """Computes tiles of indexes in any layout, with no exchange between units.

    A coordinate bit that the layout lacks is taken as zero. `scalar` gives the lowered scalars.
    """

    def __init__(
        self, units: UnitGroup, varying_bits: VaryingBits, scalar: Callable[[Value], Value]
    ) -> None:
        self.units, self.varying_bits, self.scalar = units, varying_bits, scalar
        self._known: dict[tuple[Value, Layout], list[Value]] = {}

    def get(self, value: Value, layout: Layout) -> list[Value]:
        if not (bits := self.varying_bits.bits(value)):
            return [self.scalar(value) if value.id else value] * layout.size
        assert value.op
        if (key := (value, own := layout.within(bits))) not in self._known:
            self._known[key] = self._compute(value.op, own)
        return [self._known[key][own.register(ones)] for ones in layout.elements()]

    def needed_for(self, value: Value, layout: Layout) -> Iterator[tuple[Value, Layout]]:
        """The tiles that `get` computes on the way, each with its layout."""
        seen, pending = set[tuple[Value, Layout]](), [(value, layout)]
        for value, layout in pending:
            key = value, layout.within(bits := self.varying_bits.bits(value))
            if bits and key not in seen and (op := value.op):
                seen.add(key)
                yield key
                layout = key[1].before(op) if op.name == "tile_relabel" else key[1]
                pending += [(arg, layout) for arg in op.args]

    def _compute(self, op: Op, layout: Layout) -> list[Value]:
        units, b = self.units, self.units.b
        if op.name == "tile_iota":
            return units.coordinates(layout, op.attrs["axis"])
        if op.name == "tile_relabel":
            return self.get(op.args[0], layout.before(op))
        operands = list(zip(*(self.get(arg, layout) for arg in op.args), strict=True))
        if op.name != "tile_load":
            return [b.copy(op, args)[0] for args in operands]
        padding, *where = operands[0]
        places, masks, _ = indexes_and_masks(units, window_of(b, op.attrs["shape"], where), layout)
        return [
            b.op("select", mask, b.load(op.buffer, op.result.type, at, mask), padding)
            for at, mask in zip(places, masks, strict=True)
        ]


def _row_layout(layout: Layout) -> Layout:
    """The rows that each plane copies in `layout`, now with one lane for each."""
    rows = [bit for bit in (*layout.lanes, *layout.registers) if bit[0] != -1]
    lanes = [*rows[:LANE_BITS], *[None] * (LANE_BITS - len(rows))]
    planes = [bit if bit and bit[0] != -1 else None for bit in layout.units[LANE_BITS:]]
    return Layout(tuple(rows[LANE_BITS:]), (*lanes, *planes))


def _column_layout(gather: RowGather, layout: Layout) -> Layout:
    return layout.within([bit for bit in gather.bits[gather.run_bits :] if bit[0] == -1])


def index_tiles_of(gather: RowGather, unit_bits: int) -> list[tuple[Value, Layout]]:
    """What `copy_rows` asks of its `IndexTiles`."""
    layout = gather.layout(unit_bits)
    of_rows = [(x, _row_layout(layout)) for x in (gather.load.args[0], *gather.row_terms)]
    return of_rows + [(x, _column_layout(gather, layout)) for x in gather.column_terms]


def copy_rows(gather: RowGather, tiles: IndexTiles, to: SharedTile, **attrs: Any) -> None:
    """Emits the `copy_async`s, which write zeros where the mask is false."""
    units, b, run = tiles.units, tiles.units.b, 1 << gather.run_bits
    layout = gather.layout(units.unit_bits)
    rows, columns = _row_layout(layout), _column_layout(gather, layout)

    def all_of(terms: Sequence[Value], layout: Layout) -> list[Value]:
        found = [tiles.get(term, layout) for term in terms]
        return [b.all([each[r] for each in found]) for r in range(layout.size)]

    pairs = zip(all_of(gather.row_terms, rows), tiles.get(gather.load.args[0], rows), strict=True)
    starts = [b.op("select", mask, b.cast(at, i32), const(i32, _NO_ROW)) for mask, at in pairs]
    # A copy reads if its row's start is above this, which tests both masks at once.
    floors = [
        b.op("select", mask, const(i32, _NO_ROW), i32.max)
        for mask in all_of(gather.column_terms, columns)
    ]
    counts: list[Value] = [const(i32, run)] * columns.size
    for column, end in gather.ends:
        for r, pair in enumerate(
            zip(tiles.get(end, columns), tiles.get(column, columns), strict=True)
        ):
            left = b.cast(b.op("sub", *pair), unsigned(end.type.bits))
            counts[r] = b.op("min", counts[r], b.cast(b.op("min", left, run), i32))
    lane_of = {bit: 1 << n for n, bit in enumerate(rows.lanes)}
    lanes, along = units.addresses(layout, lane_of), units.addresses(layout, coordinate_along(-1))
    places = to.addresses(layout)
    attrs |= {"buffer": to.buffer, "source": gather.load.buffer, "count": run}
    for r in range(0, layout.size, run):
        ones = layout.ones(r)
        shuffled = [starts[rows.register(ones)], b.cast(lanes[r], i32)]
        (start,) = b.emit("plane_shuffle", shuffled, [i32])
        is_read = b.op("lt", floors[columns.register(ones)], start)
        source = b.cast(b.op("add", start, b.cast(along[r], i32)), i64)
        count = b.op("select", is_read, counts[columns.register(ones)], 0)
        args = [places[r], units.owns(layout), source, count]
        b.emit("copy_async", args, type=gather.load.result.type, **attrs)
