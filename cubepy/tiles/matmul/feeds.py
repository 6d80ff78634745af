"""Moves an operand from its tensor into shared memory, in the background where that can be."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from cubepy.analysis.affine import Affine
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Buffer, Op, Value, const, undefined
from cubepy.ir.target import Target
from cubepy.ir.tiles import bits_of, is_padded
from cubepy.ir.types import BOOL, i32, i64, u32
from cubepy.mapping.layouts import Layout
from cubepy.tiles.matmul.methods import Method, along, filled_up
from cubepy.tiles.matmul.operands import Source
from cubepy.tiles.shared_tiles import BANKS, SharedTile
from cubepy.tiles.units import Units
from cubepy.tiles.windows import Window, axes_of, load_tile, places_of

_LEAST_COPY, _SECTOR = 4, 32  # bytes
_UNROLLED_BITS = 4  # a unit makes more accesses than these number in a loop
_VECTOR_RUN_BITS = 3  # a CPU transposes squares of that size in its registers
SPARE_REGISTER_BITS = 6  # these number the elements that can wait in a unit's registers


def _dense_axis(load: Op) -> int | None:
    """The axis along which the tile's elements are neighbours in memory."""
    shape, axes = load.attrs["shape"], axes_of(load.args[1:])
    dense = (n for n in range(-1, -len(shape) - 1, -1) if integer(axes[n].stride) == 1)
    return next((axis for axis in dense if shape[axis] > 1), None)


def _aligned_bits(load: Op, dense: int) -> int:
    """How many bits number the elements of the widest aligned access."""
    strides = [axis.stride for axis in axes_of(load.args[1:])]
    strides[dense] = load.args[1]
    most = max(min(load.buffer.alignment, WIDE_ACCESS) // load.result.type.itemsize, 1)
    run = math.gcd(most, load.attrs["shape"][dense], *map(Affine().multiple, strides))
    return run.bit_length() - 1


class EarlyLoad:
    """A load whose values are not touched until later, so that nothing waits for them."""

    def __init__(self, load: Op, layout: Layout, target: Target) -> None:
        self.load, self.layout, self.dtype = load, layout, load.result.type
        # Small items that arrive in words stay so: cutting them apart would touch them.
        bits, dense = max(4 // self.dtype.itemsize, 1).bit_length() - 1, _dense_axis(load)
        whole = layout.registers[:bits] == tuple((dense, n) for n in range(bits))
        aligned = dense is not None and _aligned_bits(load, dense) >= bits > 0
        self._in_words = target.has("mma") and whole and aligned and self.dtype is not BOOL
        self.count = layout.size >> bits * self._in_words

    def start(self, units: Units, window: Window) -> list[Value]:
        def read() -> list[Value]:
            items = load_tile(units, self.load, window, self.layout, self.load.args[0])
            return units.b.words(items) if self._in_words else items

        # Within each arm it is known whether the tile is at an edge.
        return units.b.if_(places_of(units, window, self.layout)[2], read, read)

    def unstarted(self) -> list[Value]:
        return [undefined(u32 if self._in_words else self.dtype)] * self.count

    def finish(self, units: Units, values: Sequence[Value]) -> list[Value]:
        return units.b.items(values, self.dtype) if self._in_words else list(values)


class Feed:
    """One operand's way into shared memory. Its layouts name the bits as the operand does."""

    def __init__(
        self, source: Source, method: Method, side: int, target: Target, unit_bits: int
    ) -> None:
        self.source, self.load, dtype = source, source.load, method.dtype
        self._loaded_as = {new: old for old, new in source.names.items()}
        bits, dense = bits_of(self.load.attrs["shape"]), _dense_axis(self.load)
        given = [source.names[bit] for bit in sorted(bits, key=lambda bit: bit[0] != dense)]
        order = method.order(side, given)
        alike = next((n for n, bit in enumerate(given) if bit != order[n]), len(given))
        run_bits = _aligned_bits(self.load, dense) if dense else 0
        self.is_async = (
            target.has("async_copy")
            and self.load.result.type is dtype
            and dtype.itemsize << min(run_bits, alike) >= _LEAST_COPY
        )
        if target.has("simd"):
            lanes = order[: min(4, unit_bits)]
            rest = [bit for bit in given if bit not in lanes]
            spare = max(len(given) - unit_bits, 0)
            registers, units = rest[:spare], lanes + rest[spare:]
            run_bits = min(_VECTOR_RUN_BITS, spare, len(along(bits, dense or 0)))
            run_bits *= registers[:run_bits] == given[:run_bits]
        else:
            run_bits = min(run_bits, alike) if self.is_async else run_bits
            rest = given[run_bits:]
            if not alike:  # a plane reads whole sectors, and writes to every bank
                sector = (_SECTOR // self.load.result.type.itemsize).bit_length() - 1
                rest = list(dict.fromkeys([*given[:sector], *order]))[run_bits:]
            registers, units = given[:run_bits] + rest[unit_bits:], rest[:unit_bits]
        self._run_bits, self.layout = run_bits, filled_up(registers, units, unit_bits)
        self.arrangement = method.arrange(side, order, self.layout)
        self.buffer = Buffer(
            "operand", "shared", dtype, 0, alignment=BANKS, written=True, filled=True
        )
        self._early = EarlyLoad(self.load, self.layout.renamed(self._loaded_as), target)
        self.slot: Value = const(i64, 0)  # that holds the present trip's tile

    @property
    def bytes(self) -> int:
        return self.arrangement.size * self.arrangement.dtype.itemsize

    @property
    def can_run_ahead(self) -> bool:
        return self.is_async or len(self.layout.registers) <= SPARE_REGISTER_BITS

    def tile(self, units: Units, slot: Value) -> SharedTile:
        start = units.b.op("mul", slot, self.arrangement.size)
        return SharedTile(units, self.buffer, self.arrangement, start)

    def start(self, units: Units, window: Window, slot: Value) -> list[Value]:
        """Gives what `finish` needs."""
        if not self.is_async:
            return self._early.start(units, window)
        b, shape = units.b, self.load.attrs["shape"]
        inside, at_the_edge = (
            functools.partial(self._in_pieces, window, self.tile(units, slot), move)
            for move in (functools.partial(self._copy, False), functools.partial(self._copy, True))
        )
        if any(map(is_padded, shape)):
            at_the_edge()
        else:
            sizes = zip(window.inside, shape, strict=True)
            b.if_(b.all([b.op("eq", *pair) for pair in sizes]), inside, at_the_edge)
        return []

    def unstarted(self) -> list[Value]:
        return [] if self.is_async else self._early.unstarted()

    def finish(self, units: Units, values: Sequence[Value], slot: Value) -> None:
        if not self.is_async:
            self.tile(units, slot).write(self.layout, self._early.finish(units, values))

    def fetch_now(self, units: Units, window: Window) -> None:
        """Where the load stands. Its readers must `settle` first."""

        def move(window: Window, tile: SharedTile, layout: Layout) -> None:
            tile.write(layout, self._read(units, window, layout))

        if self.is_async:
            self.start(units, window, self.slot)
            units.b.emit("commit_copies")
        else:
            self._in_pieces(window, self.tile(units, self.slot), move)

    def _in_pieces(
        self, window: Window, tile: SharedTile, move: Callable[[Window, SharedTile, Layout], None]
    ) -> None:
        b, registers = tile.units.b, self.layout.registers
        unrolled = _UNROLLED_BITS + self._run_bits * (not tile.units.target.has("simd"))
        looped = [bit for bit in registers[unrolled:] if bit not in self.arrangement.flips]
        layout = Layout(tuple(bit for bit in registers if bit not in looped), self.layout.units)

        def piece(number: Value, _: list[Value]) -> list[Value]:
            offset, inside = window.offset, list(window.inside)
            for n, (axis, bit) in enumerate(self._loaded_as[bit] for bit in looped):
                skipped = b.op("shl", b.op("and", b.op("shr", number, n), 1), bit)
                offset = b.op("add", offset, b.op("mul", skipped, window.strides[axis]))
                inside[axis] = b.op("sub", inside[axis], skipped)
            move(Window(offset, window.strides, inside), tile.moved(looped, number), layout)
            return [TRUE]

        b.loop(const(i64, 1 << len(looped)), [], piece)

    def _read(self, units: Units, window: Window, layout: Layout) -> list[Value]:
        b, layout, run = units.b, layout.renamed(self._loaded_as), 1 << self._run_bits
        by_items = functools.partial(load_tile, units, self.load, window, layout, self.load.args[0])
        if run == 1 or not units.target.has("simd"):  # a later pass merges a GPU's
            return by_items()
        (places, _, whole), types = places_of(units, window, layout), [self.load.result.type] * run

        def by_runs() -> list[Value]:
            runs = (
                b.emit("load", [at, TRUE], types, buffer=self.load.buffer) for at in places[::run]
            )
            return [value for values in runs for value in values]

        return b.if_(whole, by_runs, by_items)

    def _copy(self, clips: bool, window: Window, tile: SharedTile, layout: Layout) -> None:
        units, b, run = tile.units, tile.units.b, 1 << self._run_bits
        places, layout = tile.addresses(layout), layout.renamed(self._loaded_as)
        sources, masks, _ = places_of(units, window, layout)
        axis = layout.registers[0][0] if run > 1 else -1
        coordinates = units.coordinates(layout, axis)
        attrs = {"source": self.load.buffer, "type": self.load.result.type, "count": run}
        for r in range(0, layout.size, run):
            args = [places[r], units.owns(layout), sources[r]]
            if clips:
                left = b.op("min", b.op("sub", window.inside[axis], coordinates[r]), run)
                args.append(b.cast(b.op("select", masks[r], left if run > 1 else 1, 0), i32))
            b.emit("copy_async", args, buffer=self.buffer, **attrs)


def settle(units: Units, feeds: Sequence[Feed], pending: int = 0) -> None:
    """After this every unit sees what the feeds have fetched, and is done with what was before."""
    if any(feed.is_async for feed in feeds):
        units.b.emit("wait_copies", pending=pending)
    if feeds:
        units.barrier()
