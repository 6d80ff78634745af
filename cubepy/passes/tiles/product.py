"""A matrix product: both operands go to shared memory, and each unit sums its own block."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import TRUE, Op, Value, const
from cubepy.ir.tiles import bits_of
from cubepy.ir.types import i64
from cubepy.passes.tiles.layouts import Layout
from cubepy.passes.tiles.units import Units, dense

_ROW_GAP = 4  # keeps rows aligned, and off each other's banks
_UNROLLED_PRODUCTS = 256


def multiply(
    units: Units,
    op: Op,
    operands: Sequence[tuple[Layout, Sequence[Value]]],
    layout: Layout,
    start: Sequence[Value],
) -> list[Value]:
    b, dtype, depth = units.b, op.result.type, op.attrs["left"][-1]
    # Both lie with the summed axis outermost, so that a unit's block is contiguous at each step.
    stages, total = [], 0
    for shape, summed in ((op.attrs["left"], -1), (op.attrs["right"], -2)):
        bits = bits_of(shape)
        weights, pitch = dense([bit for bit in bits if bit[0] != summed])
        pitch += _ROW_GAP * (summed == -1 and pitch >= 2 * _ROW_GAP)
        steps = {bit: pitch << bit[1] for bit in bits if bit[0] == summed}
        stages.append((weights, steps, pitch, total))
        total += pitch << len(steps)
        total += -total % _ROW_GAP
    scratch = units.scratch(dtype, total)
    with units.publishing():
        for (own, values), (weights, steps, _, first) in zip(operands, stages, strict=True):
            for place, value in zip(
                units.addresses(own, weights | steps, first), values, strict=True
            ):
                scratch.write(place, value, units.owns(own))

    def add_products(step: Value, sums: Sequence[Value]) -> list[Value]:
        factors = []
        for weights, _, pitch, first in stages:
            places = units.addresses(layout, weights, b.op("add", b.op("mul", step, pitch), first))
            loaded = {place: scratch.read(place, dtype) for place in dict.fromkeys(places)}
            factors.append([loaded[place] for place in places])
        if dtype.is_float:
            return [b.op("fma", *three) for three in zip(*factors, sums, strict=True)]
        return [b.op("add", b.op("mul", x, y), s) for x, y, s in zip(*factors, sums, strict=True)]

    together = max(
        n
        for n in (1, 2, 4, 8)
        if depth % n == 0 and (n == 1 or n * layout.size <= _UNROLLED_PRODUCTS)
    )

    def trip(number: Value, sums: list[Value]) -> list[Value]:
        for n in range(together):
            sums = add_products(b.op("add", b.op("mul", number, together), n), sums)
        return [TRUE, *sums]

    return b.loop(const(i64, depth // together), start, trip)
