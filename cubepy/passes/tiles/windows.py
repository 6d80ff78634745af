"""The part of a tensor that a tile covers, and the loads and stores of a unit's share of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, Op, Value, const
from cubepy.ir.tiles import Shape
from cubepy.ir.types import i64
from cubepy.passes.tiles.layouts import Layout
from cubepy.passes.tiles.units import Units


class Axis(NamedTuple):
    """What a `tile_load` or `tile_store` says of each axis."""

    tile: Value  # the index
    length: Value  # of the tensor
    stride: Value


class Window(NamedTuple):
    offset: Value  # of the tile's first element
    strides: list[Value]
    inside: list[Value]  # along each axis, how many elements are within the tensor


def axes_of(operands: Sequence[Value]) -> list[Axis]:
    """`operands` are those of a `tile_load` or `tile_store` after the first, here and below."""
    return [Axis(*operands[n : n + 3]) for n in range(1, len(operands), 3)]


def window_of(b: Builder, shape: Shape, operands: Sequence[Value]) -> Window:
    offset, axes, inside = operands[0], axes_of(operands), []
    for (index, length, stride), size in zip(axes, shape, strict=True):
        origin = b.op("mul", index, size)
        offset = b.op("add", offset, b.op("mul", origin, stride))
        tiles = b.op("floordiv", b.op("add", length, size - 1), size)
        exists = b.op("and", b.op("le", 0, index), b.op("lt", index, tiles))
        left = b.op("min", b.op("max", b.op("sub", length, origin), 0), size)
        inside.append(b.op("select", exists, left, 0))
    return Window(offset, [axis.stride for axis in axes], inside)


def places_of(
    units: Units, window: Window, layout: Layout
) -> tuple[list[Value], list[Value], Value]:
    """Each register's index and mask, and whether all the unit's masks are true."""
    b, offset = units.b, window.offset
    steps: list[Value] = [const(i64, 0)] * layout.size
    masks: list[Value] = [TRUE] * layout.size
    whole = []
    for axis, stride, inside in zip(
        range(-len(window.strides), 0), window.strides, window.inside, strict=True
    ):
        weights = {(axis, bit): 1 << bit for bit in range(32)}
        own, parts = units.own_part(layout, weights), units.register_parts(layout, weights)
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


def load_tile(units: Units, op: Op, window: Window, layout: Layout, padding: Value) -> list[Value]:
    b, dtype = units.b, op.result.type
    places, masks, whole = places_of(units, window, layout)

    def at_the_edge() -> list[Value]:
        pairs = zip(places, masks, strict=True)
        return [
            b.op("select", mask, b.load(op.buffer, dtype, at, mask), padding) for at, mask in pairs
        ]

    return b.if_(whole, lambda: [b.load(op.buffer, dtype, at) for at in places], at_the_edge)


def store_tile(
    units: Units, op: Op, window: Window, layout: Layout, values: Sequence[Value]
) -> None:
    b, (places, masks, whole) = units.b, places_of(units, window, layout)

    def store(masks: Sequence[Value]) -> None:
        for at, value, mask in zip(places, values, masks, strict=True):
            b.store(op.buffer, at, value, mask)

    b.if_(
        units.owns(layout),
        lambda: b.if_(whole, lambda: store([TRUE] * len(masks)), lambda: store(masks)),
    )
