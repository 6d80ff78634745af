"""Loads and stores a unit's share of a tile in a tensor.

if all my elements are inside the tensor:   plain accesses, which a later pass merges
else:                                       masked accesses; loads give the padding outside
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import lt
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import FALSE, TRUE, Op, Value, const
from cubepy.ir.tiles import Shape
from cubepy.ir.types import BOOL, i64
from cubepy.mapping.unit_groups import UnitGroup, coordinate_along


class Axis(NamedTuple):
    """What a `tile_load` or `tile_store` says of each axis."""

    tile: Value  # the tile's index along it
    length: Value  # of the tensor
    stride: Value


class Window(NamedTuple):
    """The part of a tensor that one tile covers."""

    offset: Value  # of the tile's first element
    strides: list[Value]
    inside: list[Value]  # along each axis, how many elements are within the tensor
    multiple: int = 1  # the tensor's last axis is known to be a multiple of this long


def axes_of(operands: Sequence[Value]) -> list[Axis]:
    """`operands` are those of a `tile_load` or `tile_store` after the first, here and below."""
    return [Axis(*operands[n : n + 3]) for n in range(1, len(operands), 3)]


def window_of(b: Builder, shape: Shape, operands: Sequence[Value]) -> Window:
    offset, axes, inside = operands[0], axes_of(operands), []
    for (index, length, stride), size in zip(axes, shape, strict=True):
        origin = b.op("mul", index, size)
        offset = b.op("add", offset, b.op("mul", origin, stride))
        tiles = b.ceil_div(length, size)
        exists = b.op("and", b.op("le", 0, index), b.op("lt", index, tiles))
        left = b.op("min", b.op("max", b.op("sub", length, origin), 0), size)
        inside.append(b.op("select", exists, left, 0))
    multiple = Affine().multiple(axes[-1].length) if axes else 1
    return Window(offset, [axis.stride for axis in axes], inside, multiple)


def indexes_and_masks(
    units: UnitGroup, window: Window, layout: Layout
) -> tuple[list[Value], list[Value], Value]:
    """Each register's index and mask, and whether all the unit's masks are true."""
    b, offset = units.b, window.offset
    steps: list[Value] = [const(i64, 0)] * layout.size
    masks: list[Value] = [TRUE] * layout.size
    whole = []
    for axis, stride, inside in zip(
        range(-len(window.strides), 0), window.strides, window.inside, strict=True
    ):
        weights = coordinate_along(axis)
        own, parts = units.unit_offset(layout, weights), units.register_offsets(layout, weights)
        offset, left = b.op("add", offset, b.op("mul", own, stride)), b.op("sub", inside, own)
        steps = [
            b.op("add", step, b.op("mul", stride, part))
            for step, part in zip(steps, parts, strict=True)
        ]
        masks = [
            b.op("and", mask, b.op("lt", part, left))
            for mask, part in zip(masks, parts, strict=True)
        ]
        whole.append(b.op("lt", max(parts), left))
    return [b.op("add", offset, step) for step in steps], masks, b.all(whole)


def widest_run(op: Op, offset: Value, strides: Sequence[Value]) -> int:
    """How many neighbouring elements one access of a `tile_load` or `tile_store` can move."""
    if not strides or integer(strides[-1]) != 1:
        return 1
    starts = map(Affine(32 if op.buffer.small else 64).multiple, [offset, *strides[:-1]])
    aligned = max(min(op.buffer.alignment, WIDE_ACCESS) // op.args[0].type.itemsize, 1)
    return math.gcd(aligned, op.attrs["shape"][-1], *starts)


class _Runs:
    """Groups a unit's registers into runs of neighbouring elements, each one vector access.

    Only the run at the end of a row can be partly inside the tensor. That is rare, and is done
    element by element on a path of its own.
    """

    def __init__(self, units: UnitGroup, op: Op, window: Window, layout: Layout) -> None:
        b = self.b = units.b
        self.places, self.masks, self.whole = indexes_and_masks(units, window, layout)
        self._drop_padding(units, op.attrs["shape"], layout)
        widest, bits = widest_run(op, window.offset, window.strides), 0
        while 2 << bits <= widest and (-1, bits) in layout.registers:
            bits += 1
        self.width = 1 << bits
        if not bits:
            return
        along = coordinate_along(-1)
        parts, own = units.register_offsets(layout, along), units.unit_offset(layout, along)
        within = sum(layout.register([(-1, bit)]) for bit in range(bits))
        in_row = sum(layout.register([bit]) for bit in layout.registers if bit[0] == -1)
        steps = sorted((r for r in range(layout.size) if not r & ~within), key=parts.__getitem__)
        self.runs = [[r + step for step in steps] for r in range(layout.size) if not r & within]
        self.rows: dict[int, list[list[int]]] = {}
        for run in self.runs:
            self.rows.setdefault(run[0] & ~in_row, []).append(run)
        self._parts, self._own, self._inside = parts, own, window.inside[-1]
        self._rest = b.op(
            "and", self._inside, self.width - 1 if window.multiple % self.width else 0
        )
        self.is_ragged = b.op("ne", self._rest, 0)

    def _drop_padding(self, units: UnitGroup, shape: Shape, layout: Layout) -> None:
        """Where an axis is no power of two, some registers lie beyond the tile in every unit."""
        along = [
            units.register_offsets(layout, coordinate_along(axis)) for axis in range(-len(shape), 0)
        ]
        kept = {at: r for r, at in enumerate(zip(*along, strict=True)) if all(map(lt, at, shape))}
        if 0 < len(kept) < layout.size:
            self.whole, registers = self.masks[kept[max(kept)]], set(kept.values())
            self.masks = [mask if r in registers else FALSE for r, mask in enumerate(self.masks)]

    def partial_run(self) -> Iterator[tuple[Value, Value, list[tuple[int, Value]]]]:
        """Gives an index and a mask for each element that the partial run of a row can have.

        Which of the unit's runs is the partial one is known only at run time. So each also comes
        with the registers that may hold it, and the condition for each.
        """
        b = self.b
        start = b.op("sub", b.op("sub", self._inside, self._rest), self._own)
        for first, runs in self.rows.items():
            matches = [b.op("eq", start, self._parts[run[0]]) for run in runs]
            exists = b.op("and", self.masks[first], reduce(partial(b.op, "or"), matches))
            for n in range(self.width - 1):
                yield (
                    b.op("add", b.op("add", self.places[first], start), n),
                    b.op("and", exists, b.op("lt", n, self._rest)),
                    [(run[n], match) for run, match in zip(runs, matches, strict=True)],
                )


def load_tile(
    units: UnitGroup,
    op: Op,
    window: Window,
    layout: Layout,
    padding: Value,
    packs: bool = False,
    masked: bool = False,
) -> list[Value]:
    """With `packs`, narrow items stay in their words until they are used, in fewer registers.

    With `masked`, each vector has its own mask even far from an edge, and no branch is around them.
    """
    b, dtype, runs = units.b, op.result.type, _Runs(units, op, window, layout)
    packs &= dtype is not BOOL and dtype.itemsize < 4 <= runs.width * dtype.itemsize

    def padded(at: Value, mask: Value) -> Value:
        return b.op("select", mask, b.load(op.buffer, dtype, at, mask), padding)

    def load_each(registers: Iterable[int]) -> list[Value]:
        return [
            padding if runs.masks[r] is FALSE else b.load(op.buffer, dtype, runs.places[r])
            for r in registers
        ]

    # Drivers issue loads with no mask together, but may wait for each one that has a mask.
    if runs.width == 1:
        every = partial(load_each, range(layout.size))
        return b.if_(runs.whole, every, lambda: [*map(padded, runs.places, runs.masks)])
    order = [r for run in runs.runs for r in run]

    def carried(items: list[Value]) -> list[Value]:
        return b.words(items) if packs else items

    def by_register(values: list[Value]) -> dict[int, Value]:
        return dict(zip(order, b.items(values, dtype) if packs else values, strict=True))

    def load_run(run: list[int]) -> list[Value]:
        empty = partial(carried, [padding] * runs.width)
        return b.if_(runs.masks[run[-1]], lambda: carried(load_each(run)), empty)

    def with_partial_run(values: list[Value]) -> list[Value]:
        items = by_register(values)
        for at, mask, registers in runs.partial_run():
            value = padded(at, mask)
            for r, match in registers:
                items[r] = b.op("select", match, value, items[r])
        return carried([*items.values()])

    def at_the_edge() -> list[Value]:
        values = [value for run in runs.runs for value in load_run(run)]
        return b.if_(runs.is_ragged, partial(with_partial_run, values), lambda: values, rare=True)

    items = by_register(
        b.if_(FALSE if masked else runs.whole, lambda: carried(load_each(order)), at_the_edge)
    )
    return [items[r] for r in range(layout.size)]


def store_tile(
    units: UnitGroup, op: Op, window: Window, layout: Layout, values: Sequence[Value]
) -> None:
    b, runs = units.b, _Runs(units, op, window, layout)

    def store(registers: Iterable[int], masked: bool = False) -> None:
        for r in registers:
            if runs.masks[r] is not FALSE:
                b.store(op.buffer, runs.places[r], values[r], runs.masks[r] if masked else TRUE)

    def store_partial_run() -> None:
        for at, mask, ((first, _), *others) in runs.partial_run():
            value = values[first]
            for r, match in others:
                value = b.op("select", match, values[r], value)
            b.store(op.buffer, at, value, mask)

    def store_all() -> None:
        if runs.width == 1:
            every = range(layout.size)
            b.if_(runs.whole, lambda: store(every), lambda: store(every, masked=True))
            return
        for run in runs.runs:
            b.if_(runs.masks[run[-1]], partial(store, run))
        b.if_(runs.is_ragged, store_partial_run, rare=True)

    b.if_(units.owns(layout), store_all)
