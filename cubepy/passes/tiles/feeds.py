"""Moves an operand from its tensor into shared memory, in the background where that can be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Buffer, Op, Value, const, undefined
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit, bits_of, is_padded
from cubepy.ir.types import i32, i64
from cubepy.passes.affine import Affine
from cubepy.passes.tiles.layouts import Layout
from cubepy.passes.tiles.methods import Method
from cubepy.passes.tiles.operands import Source
from cubepy.passes.tiles.shared_tiles import BANKS, SharedTile
from cubepy.passes.tiles.units import Units
from cubepy.passes.tiles.windows import Window, axes_of, load_tile, places_of

if TYPE_CHECKING:
    from cubepy.passes.tiles.lower import Lowering

_LEAST_COPY = 4  # bytes
_SECTOR = 32


def _in_memory(load: Op) -> tuple[list[Bit], int]:
    """The tile's bits from the least significant in memory, and how many make an aligned run."""
    shape, axes = load.attrs["shape"], axes_of(load.args[1:])
    bits, affine = bits_of(shape), Affine()
    dense = [n for n, axis in enumerate(axes) if integer(axis.stride) == 1 and shape[n] > 1]
    if not dense:
        return bits, 0
    inner = dense[-1]
    steps = [load.args[1], *(axis.stride for n, axis in enumerate(axes) if n != inner)]
    most = max(min(load.buffer.alignment, WIDE_ACCESS) // load.result.type.itemsize, 1)
    run = math.gcd(most, shape[inner], *map(affine.multiple, steps))
    return sorted(bits, key=lambda bit: bit[0] != inner - len(shape)), run.bit_length() - 1


class Feed:
    """One operand's way into shared memory."""

    def __init__(
        self, source: Source, method: Method, side: int, target: Target, unit_bits: int
    ) -> None:
        self.source, self.load, dtype = source, source.load, method.dtype
        given, self._run_bits = _in_memory(self.load)
        given = [source.names[bit] for bit in given]
        order = method.order(side, given)
        alike = next((n for n, bit in enumerate(given) if bit != order[n]), len(given))
        copied_bits = min(self._run_bits, alike)
        self.is_async = (
            target.has("async_copy")
            and self.load.result.type is dtype
            and dtype.itemsize << copied_bits >= _LEAST_COPY
        )
        if target.has("simd"):
            lanes = order[: min(4, unit_bits)]
            rest = [bit for bit in given if bit not in lanes]
            spare = max(len(given) - unit_bits, 0)
            registers, units = rest[:spare], lanes + rest[spare:]
        else:
            if self.is_async:
                self._run_bits = copied_bits
            registers, rest = given[: self._run_bits], given[self._run_bits :]
            if given[:1] != order[:1]:  # a plane reads whole sectors, and writes to every bank
                sector = (_SECTOR // self.load.result.type.itemsize).bit_length() - 1
                rest = list(dict.fromkeys([*given[:sector], *order]))[self._run_bits :]
            registers, units = registers + rest[unit_bits:], rest[:unit_bits]
        self.layout = Layout(tuple(registers), (*units, *[None] * (unit_bits - len(units))))
        self.arrangement = method.arrange(side, order, self.layout)
        self.buffer = Buffer(
            "operand", "shared", dtype, 0, alignment=BANKS, written=True, filled=True
        )
        self.slot: Value = const(i64, 0)  # that holds the present trip's tile

    @property
    def bytes(self) -> int:
        return self.arrangement.size * self.arrangement.dtype.itemsize

    def tile(self, units: Units, slot: Value) -> SharedTile:
        start = units.b.op("mul", slot, self.arrangement.size)
        return SharedTile(units, self.buffer, self.arrangement, start)

    @property
    def _as_loaded(self) -> Layout:
        return self.layout.renamed({new: old for old, new in self.source.names.items()})

    def start(self, units: Units, window: Window, slot: Value) -> list[Value]:
        """Gives what `finish` needs."""
        if self.is_async:
            self._copy(units, window, self.tile(units, slot))
            return []
        return load_tile(units, self.load, window, self._as_loaded, self.load.args[0])

    def unstarted(self) -> list[Value]:
        return [] if self.is_async else [undefined(self.load.result.type)] * self.layout.size

    def finish(self, units: Units, values: Sequence[Value], slot: Value) -> None:
        if not self.is_async:
            self.tile(units, slot).write(self.layout, values)

    def _copy(self, units: Units, window: Window, tile: SharedTile) -> None:
        b, layout, run = units.b, self._as_loaded, 1 << self._run_bits
        shape, dtype = self.load.attrs["shape"], self.load.result.type
        sources, masks, _ = places_of(units, window, layout)
        places, owns = tile.addresses(self.layout), units.owns(layout)
        attrs = {"buffer": self.buffer, "source": self.load.buffer, "type": dtype, "count": run}

        def inside() -> None:
            for r in range(0, layout.size, run):
                b.emit("copy_async", [places[r], owns, sources[r]], **attrs)

        def at_the_edge() -> None:
            axis = layout.registers[0][0] if run > 1 else -1
            coordinates = units.addresses(layout, {(axis, n): 1 << n for n in range(32)})
            for r in range(0, layout.size, run):
                left = b.op("min", b.op("sub", window.inside[axis], coordinates[r]), run)
                count = b.cast(b.op("select", masks[r], left if run > 1 else 1, 0), i32)
                b.emit("copy_async", [places[r], owns, sources[r], count], **attrs)

        if any(map(is_padded, shape)):
            at_the_edge()
        else:
            sizes = zip(window.inside, shape, strict=True)
            b.if_(b.all([b.op("eq", *pair) for pair in sizes]), inside, at_the_edge)

    def fetch_now(self, lowering: Lowering, again: bool) -> None:
        """Where the load stands. `again` says that it may have run before."""
        units = lowering.units
        if again:
            settle(units, [self])
        self.finish(units, self.start(units, lowering.window(self.load), self.slot), self.slot)
        if self.is_async:
            units.b.emit("commit_copies")


def settle(units: Units, feeds: Sequence[Feed], pending: int = 0) -> None:
    """After this every unit sees what the feeds have fetched, and is done with what was before."""
    if any(feed.is_async for feed in feeds):
        units.b.emit("wait_copies", pending=pending)
    if feeds:
        units.barrier()
