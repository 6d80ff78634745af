"""Copies an operand of a product from its tensor into shared memory.

With `copy_async` the copy runs in the background. Without, `start` loads the tile into registers
and `finish` stores it, so that other work can come between the two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.analysis.affine import Affine
from cubepy.ir.builder import Builder
from cubepy.ir.facts import SECTOR, WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.layouts import LANE_BITS, Layout
from cubepy.ir.nodes import TRUE, Buffer, Op, Value, const, undefined
from cubepy.ir.target import Target
from cubepy.ir.tiles import bits_of, is_padded
from cubepy.ir.types import BOOL, DType, i32, i64, u32
from cubepy.mapping.shared_tiles import BANK_CYCLE_BYTES, SharedLayout, SharedTile
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.support.arithmetic import floor_log2
from cubepy.tiles.core.global_memory import Window, axes_of, indexes_and_masks, load_tile, window_of
from cubepy.tiles.core.row_gathers import IndexTiles, copy_rows
from cubepy.tiles.matmul.direct_loads import DirectLoad
from cubepy.tiles.matmul.microkernel import Microkernel, along, with_replicas

_LEAST_COPY = 4  # bytes
_UNROLLED_BITS = 4  # a unit makes up to 2 ** this many accesses in line, and more in a loop
_VECTOR_RUN_BITS = 3  # a CPU transposes 8 x 8 squares in its registers
SPARE_REGISTER_BITS = 6  # up to 2 ** this many elements can wait in a unit's registers


def _dense_axis(load: Op) -> int | None:
    """The axis along which the tile's elements are neighbours in memory."""
    shape, axes = load.attrs["shape"], axes_of(load.args[1:])
    dense = (n for n in range(-1, -len(shape) - 1, -1) if integer(axes[n].stride) == 1)
    return next((axis for axis in dense if shape[axis] > 1), None)


def _aligned_bits(load: Op, dense: int) -> int:
    """log2 of the number of elements in the widest access that is sure to be aligned."""
    strides = [axis.stride for axis in axes_of(load.args[1:])]
    strides[dense] = load.args[1]
    most = max(min(load.buffer.alignment, WIDE_ACCESS) // load.result.type.itemsize, 1)
    run = math.gcd(most, load.attrs["shape"][dense], *map(Affine().multiple, strides))
    return floor_log2(run)


class RegisterLoad:
    """A load into registers whose values are not used until `finish`, so nothing stalls on it."""

    def __init__(self, load: Op, layout: Layout, target: Target) -> None:
        self.load, self.layout, self.dtype = load, layout, load.result.type
        # Narrow items stay packed in their words, since unpacking them would wait for the load.
        bits, dense = floor_log2(max(4 // self.dtype.itemsize, 1)), _dense_axis(load)
        whole = layout.registers[:bits] == tuple((dense, n) for n in range(bits))
        aligned = dense is not None and _aligned_bits(load, dense) >= bits > 0
        self._in_words = target.has_tensor_cores and whole and aligned and self.dtype is not BOOL
        # With no branch among them, a driver can spread the loads among the matrix instructions.
        self.is_masked = self._in_words and bool(target.matrices)
        self.count = layout.size >> bits * self._in_words

    def start(self, units: UnitGroup, window: Window) -> list[Value]:
        def read() -> list[Value]:
            padding, masked = self.load.args[0], self.is_masked
            items = load_tile(units, self.load, window, self.layout, padding, masked, masked)
            return units.b.words(items) if self._in_words else items

        if self.is_masked:
            return read()
        # The arms look alike, but in each the builder knows whether the tile is at an edge.
        return units.b.if_(indexes_and_masks(units, window, self.layout)[2], read, read)

    def placeholders(self) -> list[Value]:
        """What stands for the result of `start` on a path that does not make the load."""
        return [undefined(u32 if self._in_words else self.dtype)] * self.count

    def finish(self, units: UnitGroup, values: Sequence[Value]) -> list[Value]:
        return units.b.items(values, self.dtype) if self._in_words else list(values)


class StagedOperand:
    """One operand's buffer in shared memory. Subclasses have the code that fills a stage of it."""

    is_async: bool
    layout: Layout  # in which the units move it, in the operand's coordinate bits
    shared_layout: SharedLayout

    def __init__(self, source: DirectLoad, dtype: DType) -> None:
        self.source, self.load = source, source.load
        # What tells where the tile is in its tensor.
        self.scalars = source.gather.scalars if source.gather else source.load.args[1:]
        self._loaded_as = {new: old for old, new in source.bit_map.items()}
        self.buffer = Buffer(
            "operand", "shared", dtype, 0, alignment=BANK_CYCLE_BYTES, written=True, filled=True
        )
        self.stage: Value = const(i64, 0)  # the one that holds the present trip's tile

    @property
    def bytes(self) -> int:
        return self.shared_layout.size * self.shared_layout.dtype.itemsize

    @property
    def can_run_ahead(self) -> bool:
        return self.is_async or len(self.layout.registers) <= SPARE_REGISTER_BITS

    def tile(self, units: UnitGroup, stage: Value) -> SharedTile:
        start = units.b.op("mul", stage, self.shared_layout.size)
        return SharedTile(units, self.buffer, self.shared_layout, start)

    def locate(self, b: Builder, scalars: Sequence[Value]) -> Any:
        """From the values of `scalars`, gives the place that `start` and `fetch_now` take."""
        raise NotImplementedError

    def start(self, units: UnitGroup, place: Any, stage: Value, /) -> list[Value]:
        """Starts to fetch the tile into a stage. Gives the values that `finish` needs."""
        raise NotImplementedError

    def start_if(self, wanted: Value, units: UnitGroup, place: Any, stage: Value, /) -> list[Value]:
        return units.b.if_(wanted, lambda: self.start(units, place, stage), self.placeholders)

    def placeholders(self) -> list[Value]:
        return []

    def finish(self, units: UnitGroup, values: Sequence[Value], stage: Value) -> None:
        pass

    def fetch_now(self, units: UnitGroup, place: Any, /) -> None:
        """Fetches the tile with no pipelining. Its readers must call `wait_for_operands` first."""
        self.start(units, place, self.stage)
        units.b.emit("commit_copies")


class GatheredOperand(StagedOperand):
    is_async = True

    def __init__(
        self, source: DirectLoad, microkernel: Microkernel, side: int, unit_bits: int
    ) -> None:
        super().__init__(source, microkernel.operand_type(side))
        assert source.gather
        self._gather, given = source.gather, [*source.bit_map.values()]
        self.layout = source.gather.layout(unit_bits).renamed(source.bit_map)
        order, run = microkernel.order(side, given), slice(source.gather.run_bits)
        self.shared_layout = microkernel.shared_layout(side, order, self.layout)
        # Whether whole planes can copy it, 16 bytes at a time, as it is.
        self.is_possible = (
            unit_bits >= LANE_BITS
            and self.load.result.type is self.shared_layout.dtype
            and order[run] == given[run]
        )

    def locate(self, b: Builder, scalars: Sequence[Value]) -> dict[Value, Value]:
        return dict(zip(self.scalars, scalars, strict=True))

    def start(self, units: UnitGroup, scalars: dict[Value, Value], stage: Value, /) -> list[Value]:
        tile, names = self.tile(units, stage), self._loaded_as
        weights, swizzle = ({names[x]: n for x, n in y.items()} for y in self.shared_layout[1:3])
        tile = tile._replace(
            shared_layout=self.shared_layout._replace(weights=weights, swizzle=swizzle)
        )
        copy_rows(
            self._gather, IndexTiles(units, self._gather.varying_bits, scalars.__getitem__), tile
        )
        return []


class LoadedOperand(StagedOperand):
    """One that comes from a `tile_load`."""

    def __init__(
        self,
        source: DirectLoad,
        microkernel: Microkernel,
        side: int,
        target: Target,
        unit_bits: int,
    ) -> None:
        super().__init__(source, dtype := microkernel.operand_type(side))
        bits, dense = bits_of(self.load.attrs["shape"]), _dense_axis(self.load)
        given = [source.bit_map[bit] for bit in sorted(bits, key=lambda bit: bit[0] != dense)]
        order = microkernel.order(side, given)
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
                sector = floor_log2(SECTOR // self.load.result.type.itemsize)
                rest = list(dict.fromkeys([*given[:sector], *order]))[run_bits:]
            registers, units = given[:run_bits] + rest[unit_bits:], rest[:unit_bits]
        self._run_bits, self.layout = run_bits, with_replicas(registers, units, unit_bits)
        self.shared_layout = microkernel.shared_layout(side, order, self.layout)
        self._early = RegisterLoad(self.load, self.layout.renamed(self._loaded_as), target)

    def locate(self, b: Builder, scalars: Sequence[Value]) -> Window:
        return window_of(b, self.load.attrs["shape"], scalars)

    def start(self, units: UnitGroup, window: Window, stage: Value, /) -> list[Value]:
        if not self.is_async:
            return self._early.start(units, window)
        b, shape = units.b, self.load.attrs["shape"]
        inside, at_the_edge = (
            functools.partial(self._in_pieces, window, self.tile(units, stage), move)
            for move in (functools.partial(self._copy, False), functools.partial(self._copy, True))
        )
        if any(map(is_padded, shape)):
            at_the_edge()
        else:
            sizes = zip(window.inside, shape, strict=True)
            b.if_(b.all([b.op("eq", *pair) for pair in sizes]), inside, at_the_edge)
        return []

    def start_if(
        self, wanted: Value, units: UnitGroup, window: Window, stage: Value, /
    ) -> list[Value]:
        if not self._early.is_masked:
            return super().start_if(wanted, units, window, stage)
        inside = [units.b.op("select", wanted, window.inside[0], 0), *window.inside[1:]]
        return self.start(units, window._replace(inside=inside), stage)

    def placeholders(self) -> list[Value]:
        return [] if self.is_async else self._early.placeholders()

    def finish(self, units: UnitGroup, values: Sequence[Value], stage: Value) -> None:
        if not self.is_async:
            self.tile(units, stage).write(self.layout, self._early.finish(units, values))

    def fetch_now(self, units: UnitGroup, window: Window, /) -> None:
        def move(window: Window, tile: SharedTile, layout: Layout) -> None:
            tile.write(layout, self._read(units, window, layout))

        if self.is_async:
            super().fetch_now(units, window)
        else:
            self._in_pieces(window, self.tile(units, self.stage), move)

    def _in_pieces(
        self, window: Window, tile: SharedTile, move: Callable[[Window, SharedTile, Layout], None]
    ) -> None:
        """Calls `move` in a loop over pieces of a large tile, which keeps the code small."""
        b, registers = tile.units.b, self.layout.registers
        unrolled = _UNROLLED_BITS + self._run_bits * (not tile.units.target.has("simd"))
        looped = [bit for bit in registers[unrolled:] if bit not in self.shared_layout.swizzle]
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

    def _read(self, units: UnitGroup, window: Window, layout: Layout) -> list[Value]:
        b, layout, run = units.b, layout.renamed(self._loaded_as), 1 << self._run_bits
        padding, packs = self.load.args[0], bool(units.target.matrices)
        by_items = functools.partial(load_tile, units, self.load, window, layout, padding, packs)
        if run == 1 or not units.target.has("simd"):  # a later pass merges a GPU's
            return by_items()
        (places, _, whole), types = (
            indexes_and_masks(units, window, layout),
            [self.load.result.type] * run,
        )

        def by_runs() -> list[Value]:
            runs = (
                b.emit("load", [at, TRUE], types, buffer=self.load.buffer) for at in places[::run]
            )
            return [value for values in runs for value in values]

        return b.if_(whole, by_runs, by_items)

    def _copy(self, clips: bool, window: Window, tile: SharedTile, layout: Layout) -> None:
        """Emits the `copy_async`s. With `clips`, they write zeros beyond the tensor's edge."""
        units, b, run = tile.units, tile.units.b, 1 << self._run_bits
        places, layout = tile.addresses(layout), layout.renamed(self._loaded_as)
        sources, masks, _ = indexes_and_masks(units, window, layout)
        axis = layout.registers[0][0] if run > 1 else -1
        coordinates = units.coordinates(layout, axis)
        attrs = {"source": self.load.buffer, "type": self.load.result.type, "count": run}
        for r in range(0, layout.size, run):
            args = [places[r], units.owns(layout), sources[r]]
            if clips:
                left = b.op("min", b.op("sub", window.inside[axis], coordinates[r]), run)
                args.append(b.cast(b.op("select", masks[r], left if run > 1 else 1, 0), i32))
            b.emit("copy_async", args, buffer=self.buffer, **attrs)


def wait_for_operands(
    units: UnitGroup, operands: Sequence[StagedOperand], pending: int = 0
) -> None:
    """Waits until at most `pending` groups of copies are unfinished, then for the other units.

    After this every unit sees the fetched tiles, and none is still reading the earlier ones.
    """
    if any(operand.is_async for operand in operands):
        units.b.emit("wait_copies", pending=pending)
    if operands:
        units.barrier()
