"""Feeds row loops through shared memory. Each unit does its own arithmetic, so the bits stay.

    for j in range(n):                  for each tile of columns:
        acc += x[row, j]        ->          the cube copies its rows' tile, in wide pieces
                                            for j in the tile: acc += tile[unit, j]

Meanwhile the next tile is on its way, into registers. Stores leave through a tile too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.bounds import defined_in
from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS, Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value, const
from cubepy.ir.notes import Declined, Note
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i32, i64
from cubepy.mapping.groups import share_memory
from cubepy.schedule.rows import Rows, check_waits_for_memory, known_ahead
from cubepy.schedule.units import Unit
from cubepy.transforms.dead_code import remove_dead_code

NAME = "stage rows"
TILE_BYTES = 256  # of each row, over all the accesses that are staged
THREADS = 128
THREADS_FOR_LONG_ROWS = 32  # long rows may be few, and small cubes reach more of the device
UNROLLED = 4  # or as many trips as fill a wide load; drivers unroll further
_LONG_ROW = 512
_MOST_COMMON = 4
_FEWEST_BYTES = 32  # a sector


class _Stream(NamedTuple):
    """A staged load or store. Its rows lie `pitch` apart, which keeps them in different banks."""

    access: Op
    width: int  # items in one piece
    columns: int
    common: bool  # all units read the same row

    @property
    def type(self) -> DType:
        return self.access.moved[0].type

    @property
    def types(self) -> list[DType]:
        return [self.type] * self.width

    @property
    def pitch(self) -> int:
        return 0 if self.common else self.columns + self.width

    def size(self, threads: int) -> int:
        return threads * self.pitch or self.columns


def stage_rows(rows: Rows, target: Target, notes: list[Note]) -> Function:
    if 0 < rows.function.grid.narrow[0] < THREADS_FOR_LONG_ROWS:
        raise Declined("the launch has few units along X")
    for op in rows.clean.walk():
        if op.name == "check":
            raise Declined("a unit that failed this check could not fetch for the others", op)
    widths = {loop: _stageable(rows, loop, target) for loop in rows.loops}
    walks = {
        loop: [op for op in rows.walks(loop, steps) if op in widths[loop]]
        for loop, steps in rows.loops.items()
    }
    # Loops use the same memory in turn, so the one that moves most sets the size of all tiles.
    most = TILE_BYTES // max(
        sum(op.moved[0].type.itemsize for op in x) or 1 for x in walks.values()
    )
    streams = {x: _streams(rows, x, walks[x], widths[x], most) for x in rows.loops if walks[x]}
    if not streams:
        reason = "every access to a row here is conditional, too narrow, or may overlap a store"
        raise Declined(reason, next(iter(rows.loops)))
    long = all(map(_is_long, streams))
    for threads in (THREADS_FOR_LONG_ROWS,) if long else (THREADS, THREADS_FOR_LONG_ROWS):
        staged = _staged(rows, streams, threads)
        used = staged.bytes_in("shared")
        if used <= target.shared_bytes:
            for loop, found in streams.items():
                reason = f"tiles of {threads} rows by {found[0].columns} go through shared memory"
                notes.append(Note(NAME, True, reason, loop.location))
            return staged
    raise Declined("the tiles would not fit in shared memory", next(iter(streams)))


def _is_long(loop: Op) -> bool:
    return (integer(loop.args[0]) or 0) >= _LONG_ROW


def _streams(
    rows: Rows, loop: Op, walks: list[Op], widths: dict[Op, int], most_columns: int
) -> list[_Stream]:
    if loop not in rows.clean.body.ops:
        raise Declined("the loop is inside another, or in a branch", loop)
    check_waits_for_memory(loop)
    if (reused := rows.reused(walks)) and not _is_long(loop):
        raise Declined("units along another axis read this row too, from the cache", reused)
    sizes = [op.moved[0].type.itemsize for op in walks]
    columns = min(
        most_columns,
        *(THREADS_FOR_LONG_ROWS * widths[op] for op in walks),
        integer(loop.args[0]) or TILE_BYTES,
    )
    columns = 1 << max(columns, 1).bit_length() - 1
    if columns * min(sizes) < _FEWEST_BYTES:
        raise Declined("the rows are too short, or too many, for a tile", loop)
    # A plain load would queue behind the tile that is on its way, and so wait for it.
    common = [
        op
        for op, width in widths.items()
        if op.name == "load" and op.buffer.small and rows.across.of(op) == 0
        if 0 < columns // width <= THREADS_FOR_LONG_ROWS
    ]
    return [_Stream(op, widths[op], columns, op in common) for op in walks + common[:_MOST_COMMON]]


def _stageable(rows: Rows, loop: Op, target: Target) -> dict[Op, int]:
    """The accesses that another thread can make, early or late, and the items in their pieces."""
    ahead, widths = known_ahead(loop), {}
    unknown = defined_in([loop]) - {loop.regions[0].params[0], *(op.result for op in ahead)}
    accesses = [op for op in rows.clean.walk() if "buffer" in op.attrs]
    for op in loop.regions[0].ops:
        if op.name == "store":
            alone = sum(other.buffer.may_overlap(op.buffer) for other in accesses) == 1
            free = alone and op.args[0] not in unknown
        else:
            free = op.name == "load" and op in ahead
        if free and op.buffer.space == "global" and op.args[1] is TRUE:
            size = op.moved[0].type.itemsize
            width = WIDE_ACCESS // size if rows.is_aligned(loop, op, WIDE_ACCESS // size) else 1
            # Without pointers, threads that share a word of a tile would need atomics.
            whole = target.has("pointers") or size * (width if op.name == "load" else 1) >= 4
            if rows.loops[loop].of(op) == 1 and whole:
                widths[op] = width
    return widths


def _staged(rows: Rows, streams: dict[Op, list[_Stream]], threads: int) -> Function:
    function, b, grid = rows.function, Builder(), rows.cubes(threads)
    absolute = [b.position(grid, "absolute", axis) for axis in range(3)]
    active = rows.test(b, absolute)
    _Stager(rows.clean, b, absolute, active, grid, streams).run_here()
    b.if_(b.op("not", active), Unit(function, b, absolute).run_here)
    return remove_dead_code(dataclasses.replace(function, body=b.region, grid=grid))


class _Piece(NamedTuple):
    """What a thread moves of one row, in each tile."""

    stream: _Stream
    tile: Buffer
    row: Value  # where it starts, in global memory
    in_tile: Value
    wanted: Value  # a store's row is in use; a common row's piece lies within the tile


class _Stager(Unit):
    """Every thread of the cube runs it. One with no row of its own is masked, but still fetches."""

    def __init__(
        self,
        function: Function,
        b: Builder,
        absolute: Sequence[Value],
        mask: Value,
        grid: Grid,
        streams: dict[Op, list[_Stream]],
    ) -> None:
        super().__init__(function, b, absolute, mask)
        self.streams, self.threads = streams, grid.units
        self.thread = b.position(grid, "unit", 0)
        self.memory: dict[tuple[str, int, DType], Buffer] = {}

    def visit(self, op: Op) -> Sequence[Value]:
        return self._stage(op) if op in self.streams else super().visit(op)

    def _shared(self, name: str, number: int, dtype: DType, size: int) -> Buffer:
        """Later loops use the same memory again."""
        fresh = Buffer(name, "shared", dtype, 0, alignment=WIDE_ACCESS, written=True)
        buffer = self.memory.setdefault((name, number, dtype), fresh)
        buffer.size = max(buffer.size or 0, size)
        return buffer

    def _stage(self, loop: Op) -> list[Value]:
        b, (count, *initial) = self.b, self.args(loop)
        count, columns = b.op("max", b.cast(count, i64), 0), self.streams[loop][0].columns
        tiles = b.op("floordiv", count, columns)

        carried = b.if_(
            b.op("lt", 0, tiles), lambda: self._through_tiles(loop, tiles, initial), lambda: initial
        )
        done, rest = b.op("mul", tiles, columns), b.op("mod", count, columns)

        def trip(number: Value, values: list[Value]) -> list[Value]:
            return [TRUE, *self._trip(loop, b.op("add", done, number), values, {})]

        return b.if_(self.mask, lambda: b.loop(rest, carried, trip), lambda: carried)

    def _pieces(self, loop: Op) -> tuple[list[_Piece], Value]:
        """Units tell each other where their rows start. Also gives whether any has a row.

        One with no row has the last active unit's fetched again, so that loads need no masks.
        """
        b, streams, (body,) = self.b, self.streams[loop], loop.regions
        first_trip = self.fork(self.mask)
        first_trip.values[body.params[0]] = const(body.params[0].type, 0)
        first_trip.ops(known_ahead(loop))
        types = [i32 if stream.access.buffer.small else i64 for stream in streams]
        starts = [self._shared("starts", n, dtype, self.threads) for n, dtype in enumerate(types)]
        last_active, zero = self._shared("last", 0, i32, 1), const(i64, 0)
        share_memory(b)
        b.store(last_active, zero, const(i32, -1), b.op("eq", self.thread, 0))
        for stream, memory, dtype in zip(streams, starts, types, strict=True):
            first = b.cast(first_trip.get(stream.access.args[0]), dtype)
            b.store(memory, self.thread, b.op("select", self.mask, first, dtype.min))
        share_memory(b)
        b.atomic("max", last_active, zero, b.cast(self.thread, i32), mask=self.mask)
        share_memory(b)
        last = b.cast(b.load(last_active, i32, zero), i64)
        any_active = b.op("le", 0, last)
        idle = b.op("and", any_active, b.op("not", self.mask))
        for stream, memory, dtype in zip(streams, starts, types, strict=True):
            if stream.access.name == "load":
                b.store(memory, self.thread, b.load(memory, dtype, last, idle), idle)
        share_memory(b)
        pieces = []
        for n, stream in enumerate(streams):
            tile = self._shared("tile", n, stream.type, stream.size(self.threads))
            pieces += self._share_of(stream, tile, starts[n], types[n])
        return pieces, any_active

    def _share_of(
        self, stream: _Stream, tile: Buffer, starts: Buffer, dtype: DType
    ) -> list[_Piece]:
        b, in_row = self.b, stream.columns // stream.width
        column = b.op("mul", b.op("mod", self.thread, in_row), stream.width)
        if stream.common:
            start = b.cast(b.load(starts, dtype, const(i64, 0)), i64)
            return [_Piece(stream, tile, start, column, b.op("lt", self.thread, in_row))]
        row = b.op("and", self.thread, -in_row)  # the first of those that it moves a piece of
        in_tile, pieces = b.op("add", b.op("mul", row, stream.pitch), column), []
        count = min(in_row, WIDE_ACCESS // dtype.itemsize)
        found = [
            start
            for n in range(0, in_row, count)
            for start in self._move(starts, b.op("add", row, n), TRUE, [dtype] * count)
        ]
        for n, start in enumerate(found):
            wanted = TRUE if stream.access.name == "load" else b.op("ne", start, dtype.min)
            places = b.cast(start, i64), b.op("add", in_tile, n * stream.pitch)
            pieces.append(_Piece(stream, tile, *places, wanted))
        return pieces

    def _through_tiles(self, loop: Op, tiles: Value, initial: list[Value]) -> list[Value]:
        """Each step fetches one tile, and works on the one before."""
        b, own, (pieces, any_active) = self.b, len(initial), self._pieces(loop)
        incoming = [piece for piece in pieces if piece.stream.access.name == "load"]
        outgoing = [piece for piece in pieces if piece.stream.access.name == "store"]

        def step(following: Value, carried: list[Value]) -> list[Value]:
            fetched, tile = iter(carried[own:]), b.op("sub", following, 1)
            started = b.op("lt", 0, following)
            share_memory(b)
            for piece in incoming:
                items = [next(fetched) for _ in range(piece.stream.width)]
                self._move(piece.tile, piece.in_tile, piece.wanted, piece.stream.types, items)
            share_memory(b)
            later = b.if_(
                b.op("and", any_active, b.op("lt", following, tiles)),
                lambda: [x for piece in incoming for x in self._in_global(piece, following, TRUE)],
                lambda: carried[own:],
            )
            results = b.if_(
                b.op("and", started, self.mask),
                lambda: self._consume(loop, pieces, tile, carried[:own]),
                lambda: carried[:own],
            )
            if outgoing:
                share_memory(b)
            for piece in outgoing:
                wanted = b.op("and", started, piece.wanted)
                items = self._move(piece.tile, piece.in_tile, wanted, piece.stream.types)
                self._in_global(piece, tile, wanted, items)
            return [TRUE, *results, *later]

        nothing = [const(dtype, 0) for piece in incoming for dtype in piece.stream.types]
        return b.loop(b.op("add", tiles, 1), [*initial, *nothing], step)[:own]

    def _in_global(
        self, piece: _Piece, tile: Value, mask: Value, items: Sequence[Value] = ()
    ) -> list[Value]:
        b, stream = self.b, piece.stream
        column = b.op("mul", b.op("mod", self.thread, stream.columns // stream.width), stream.width)
        index = b.op("add", piece.row, b.op("add", b.op("mul", tile, stream.columns), column))
        return self._move(stream.access.buffer, index, mask, stream.types, items)

    def _move(
        self,
        buffer: Buffer,
        index: Value,
        mask: Value,
        types: Sequence[DType],
        items: Sequence[Value] = (),
    ) -> list[Value]:
        """Stores an aligned run of items or, given none, loads one."""
        attrs = {"buffer": buffer} | ({"aligned": True} if len(types) > 1 else {})
        if items:
            return self.b.emit("store", [index, mask, *items], **attrs)
        return self.b.emit("load", [index, mask], types, **attrs)

    def _consume(
        self, loop: Op, pieces: list[_Piece], tile: Value, carried: list[Value]
    ) -> list[Value]:
        b, memory = self.b, {piece.stream: piece.tile for piece in pieces}
        columns = pieces[0].stream.columns
        unrolled = min(max(UNROLLED, *(stream.width for stream in memory)), columns)

        def run(number: Value, values: list[Value]) -> list[Value]:
            for offset in range(unrolled):
                column = b.op("add", b.op("mul", number, unrolled), offset)
                staged = {
                    s.access: (buffer, b.op("add", b.op("mul", self.thread, s.pitch), column))
                    for s, buffer in memory.items()
                }
                trip = b.op("add", b.op("mul", tile, columns), column)
                values = self._trip(loop, trip, values, staged)
            return [TRUE, *values]

        return b.loop(const(i64, columns // unrolled), carried, run)

    def _trip(
        self, loop: Op, number: Value, carried: list[Value], staged: dict[Op, tuple[Buffer, Value]]
    ) -> list[Value]:
        """`staged` gives the places in the tiles that accesses go to instead."""
        b, (body,), copy = self.b, loop.regions, self.fork(TRUE)
        number = b.cast(number, body.params[0].type)
        copy.values.update(zip(body.params, [number, *carried], strict=True))
        for op in body.ops:
            if op not in staged:
                copy.ops([op])
            elif op.name == "load":
                copy.values[op.result] = b.load(staged[op][0], op.result.type, staged[op][1])
            else:
                b.store(*staged[op], copy.get(op.args[2]))
        return [copy.get(value) for value in body.yields[1:]]
