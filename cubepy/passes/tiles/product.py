"""A matrix product: both operands go to shared memory, and each unit sums its own block."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cubepy.ir.nodes import TRUE, Function, Op, Value, const
from cubepy.ir.target import Target
from cubepy.ir.tiles import bits_of
from cubepy.ir.types import i64
from cubepy.passes.tiles.engine import Engine
from cubepy.passes.tiles.layouts import Layout, Style
from cubepy.passes.tiles.units import Units, dense
from cubepy.passes.tiles.variation import product_bits

if TYPE_CHECKING:
    from cubepy.passes.tiles.lower import Lowering

_ROW_GAP = 4  # keeps rows aligned, and off each other's banks
_UNROLLED_PRODUCTS = 256


def product_engine(
    function: Function, target: Target, products: Sequence[Op], frugal: bool
) -> Engine:
    """For these products. With `frugal`, an earlier attempt ran out of shared memory."""
    return _Blocks()


class _Blocks(Engine):
    def result_layout(self, product: Op, style: Style) -> Layout:
        return style.for_product(product_bits(product))

    def lower(self, lowering: Lowering, op: Op) -> list[list[Value]]:
        operands, facts = [], lowering.facts
        for value, shape in zip(op.args, (op.attrs["left"], op.attrs["right"]), strict=False):
            whole = facts.bits(value) == set(bits_of(shape))
            layout = lowering.layout(value) if whole else facts.style.blocked(bits_of(shape))
            operands.append((layout, lowering.fetch(value, layout)))
        layout = facts.operands[op]
        return [multiply(lowering.units, op, operands, layout, lowering.fetch(op.args[2], layout))]


def multiply(
    units: Units,
    op: Op,
    operands: Sequence[tuple[Layout, Sequence[Value]]],
    layout: Layout,
    start: Sequence[Value],
) -> list[Value]:
    b, dtype, depth = units.b, op.result.type, op.attrs["left"][-1]
    # Both lie with the summed axis outermost, so that a unit's block is contiguous at each step.
    sides = []
    for shape, summed in ((op.attrs["left"], -1), (op.attrs["right"], -2)):
        weights, pitch = dense([bit for bit in bits_of(shape) if bit[0] != summed])
        sides.append((summed, weights, pitch + _ROW_GAP * (summed == -1 and pitch >= 2 * _ROW_GAP)))
    depth_bits, fitting = (
        (depth - 1).bit_length(),
        units.room(dtype) // sum(side[2] for side in sides),
    )
    staged_bits = max(min(depth_bits, fitting.bit_length() - 1), 0)  # the rest come in rounds
    size = sides[0][2] << staged_bits
    firsts = (0, size + -size % _ROW_GAP)
    scratch = units.scratch(dtype, firsts[1] + (sides[1][2] << staged_bits))

    def stage(number: int) -> None:
        for (own, values), (summed, weights, pitch), first in zip(
            operands, sides, firsts, strict=True
        ):
            steps = {(summed, bit): pitch << bit for bit in range(staged_bits)}
            rounds = [(summed, bit) for bit in range(staged_bits, depth_bits)]
            for r, at, now in units.in_round(own, weights | steps, rounds, number):
                scratch.write(b.op("add", at, first), values[r], b.op("and", units.owns(own), now))

    def add_products(step: Value, sums: Sequence[Value]) -> list[Value]:
        factors = []
        for (_, weights, pitch), first in zip(sides, firsts, strict=True):
            places = units.addresses(layout, weights, b.op("add", b.op("mul", step, pitch), first))
            loaded = {place: scratch.read(place, dtype) for place in dict.fromkeys(places)}
            factors.append([loaded[place] for place in places])
        if dtype.is_float:
            return [b.op("fma", *three) for three in zip(*factors, sums, strict=True)]
        return [b.op("add", b.op("mul", x, y), s) for x, y, s in zip(*factors, sums, strict=True)]

    def trip(together: int, number: Value, sums: list[Value]) -> list[Value]:
        for n in range(together):
            sums = add_products(b.op("add", b.op("mul", number, together), n), sums)
        return [TRUE, *sums]

    sums = list(start)
    for number, done in enumerate(range(0, depth, 1 << staged_bits)):
        with units.publishing():
            stage(number)
        steps = min(depth - done, 1 << staged_bits)
        together = math.gcd(steps, 8, max(_UNROLLED_PRODUCTS // layout.size, 1))
        sums = b.loop(const(i64, steps // together), sums, functools.partial(trip, together))
    return sums
