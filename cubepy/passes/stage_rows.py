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

from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS, Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, Buffer, Function, Op, Value, const, undefined
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i32, i64
from cubepy.passes.blocks import work
from cubepy.passes.box import defined_in
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.groups import share_memory
from cubepy.passes.notes import Declined, Note
from cubepy.passes.rows import Rows
from cubepy.passes.units import Unit

NAME = "stage rows"
TILE_BYTES = 256  # of each row, over all the accesses that are staged
THREADS = 128
THREADS_FOR_LONG_ROWS = 32  # long rows may be few, and small cubes reach more of the device
UNROLLED = 16
_LONG_ROW = 512
_MOST_COMMON = 4
_FEWEST_BYTES = 32  # a sector
_MOST_WORK = 120  # operations on a trip; with more, the loads are not what takes the time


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
    def pitch(self) -> int:
        return 0 if self.common else self.columns + self.width

    def size(self, threads: int) -> int:
        return threads * self.pitch or self.columns


def stage_rows(rows: Rows, target: Target, notes: list[Note]) -> Function:
    for op in rows.clean.walk():
        if op.name == "check":
            raise Declined("a unit that failed this check could not fetch for the others", op)
    widths = {loop: _stageable(rows, loop) for loop in rows.loops}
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
        reason = "every access to a row here is conditional, or may overlap a store"
        raise Declined(reason, next(iter(rows.loops)))
    long = all(map(_is_long, streams))
    for threads in (THREADS_FOR_LONG_ROWS,) if long else (THREADS, THREADS_FOR_LONG_ROWS):
        staged = _staged(rows, streams, threads)
        used = sum((b.size or 0) * b.item.itemsize for b in staged.buffers_in("shared"))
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
    if work(loop.regions[0]) > _MOST_WORK:
        raise Declined("the loop spends its time on arithmetic", loop)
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


def _stageable(rows: Rows, loop: Op) -> dict[Op, int]:
    """The accesses that another thread can make, early or late, and the items in their pieces."""
    ahead, widths = _known_ahead(loop), {}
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
            # Narrow items are left alone where threads would share their words.
            if rows.loops[loop].of(op) == 1 and size * (width if op.name == "load" else 1) >= 4:
                widths[op] = width
    return widths


def _known_ahead(loop: Op) -> list[Op]:
    """The operations of the body that need nothing from earlier trips."""
    (body,) = loop.regions
    unknown, found = defined_in([loop]) - {body.params[0]}, []
    for op in body.ops:
        reads = op.name == "load" and op.buffer.invariant
        if (reads or is_pure(op)) and unknown.isdisjoint(op.args):
            unknown.difference_update(op.results)
            found.append(op)
    return found


def _staged(rows: Rows, streams: dict[Op, list[_Stream]], threads: int) -> Function:
    function, b, zero = rows.function, Builder(), const(i64, 0)
    old = function.grid
    grid = Grid((threads, 1, 1), 1, old.small, False, old.folded, (threads, 1, 1))
    row = b.position(grid, "absolute", 0)
    active = rows.test(b, row)
    _Stager(rows.clean, b, [row, zero, zero], active, grid, streams).run_here()
    b.if_(b.op("not", active), Unit(function, b, [row, zero, zero]).run_here)
    return remove_dead_code(dataclasses.replace(function, body=b.region, grid=grid))


class _Piece(NamedTuple):
    """What a thread moves of one row, in the first tile."""

    stream: _Stream
    tile: Buffer
    in_global: Value
    in_tile: Value
    wanted: Value  # its row is in use
    own: Value  # it lies within the tile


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

    def _pieces(self, loop: Op) -> list[_Piece]:
        """Units tell each other where their rows start."""
        b, streams, (body,) = self.b, self.streams[loop], loop.regions
        first_trip = self.fork(self.mask)
        first_trip.values[body.params[0]] = const(body.params[0].type, 0)
        first_trip.ops(_known_ahead(loop))
        types = [i32 if stream.access.buffer.small else i64 for stream in streams]
        starts = [self._shared("starts", n, dtype, self.threads) for n, dtype in enumerate(types)]
        share_memory(b)
        firsts = []
        for stream, memory, dtype in zip(streams, starts, types, strict=True):
            firsts.append(b.cast(first_trip.get(stream.access.args[0]), dtype))
            own = FALSE if stream.common else self.mask
            b.store(memory, self.thread, b.op("select", own, firsts[-1], dtype.min))
        share_memory(b)
        if any(stream.common for stream in streams):
            for stream, memory, first in zip(streams, starts, firsts, strict=True):
                if stream.common:  # any unit that has a row can tell
                    b.atomic("max", memory, const(i64, 0), first, mask=self.mask)
            share_memory(b)
        pieces = []
        for n, stream in enumerate(streams):
            tile = self._shared("tile", n, stream.type, stream.size(self.threads))
            pieces += self._share_of(stream, tile, starts[n], types[n])
        return pieces

    def _share_of(
        self, stream: _Stream, tile: Buffer, starts: Buffer, dtype: DType
    ) -> list[_Piece]:
        b, in_row = self.b, stream.columns // stream.width
        column = b.op("mul", b.op("mod", self.thread, in_row), stream.width)

        def piece(row: Value, start: Value, own: Value) -> _Piece:
            source = b.op("add", b.cast(start, i64), column)
            destination = b.op("add", b.op("mul", row, stream.pitch), column)
            wanted = b.op("and", own, b.op("ne", start, dtype.min))
            return _Piece(stream, tile, source, destination, wanted, own)

        if stream.common:
            start = b.load(starts, dtype, const(i64, 0))
            return [piece(const(i64, 0), start, b.op("lt", self.thread, in_row))]
        first = b.op("floordiv", self.thread, in_row)
        rows = [b.op("add", first, n) for n in range(0, self.threads, self.threads // in_row)]
        return [piece(row, b.load(starts, dtype, row), TRUE) for row in rows]

    def _through_tiles(self, loop: Op, tiles: Value, initial: list[Value]) -> list[Value]:
        b, own, pieces = self.b, len(initial), self._pieces(loop)
        incoming = [piece for piece in pieces if piece.stream.access.name == "load"]
        outgoing = [piece for piece in pieces if piece.stream.access.name == "store"]

        def fetch(tile: Value) -> list[Value]:
            return [x for piece in incoming for x in self._in_global(piece, tile, ())]

        def step(tile: Value, carried: list[Value]) -> list[Value]:
            fetched, following = iter(carried[own:]), b.op("add", tile, 1)
            share_memory(b)
            for piece in incoming:
                self._in_tile(piece, [next(fetched) for _ in range(piece.stream.width)])
            share_memory(b)
            later = b.if_(
                b.op("lt", following, tiles),
                lambda: fetch(following),
                lambda: [undefined(value.type) for value in carried[own:]],
            )
            results = self._consume(loop, pieces, tile, carried[:own])
            if outgoing:
                share_memory(b)
            for piece in outgoing:
                self._in_global(piece, tile, self._in_tile(piece, ()))
            return [TRUE, *results, *later]

        return b.loop(tiles, [*initial, *fetch(const(i64, 0))], step)[:own]

    def _in_global(self, piece: _Piece, tile: Value, items: Sequence[Value]) -> list[Value]:
        index = self.b.op("add", piece.in_global, self.b.op("mul", tile, piece.stream.columns))
        return self._move(piece.stream, piece.stream.access.buffer, index, piece.wanted, items)

    def _in_tile(self, piece: _Piece, items: Sequence[Value]) -> list[Value]:
        mask = piece.own if items else piece.wanted
        return self._move(piece.stream, piece.tile, piece.in_tile, mask, items)

    def _move(
        self, stream: _Stream, buffer: Buffer, index: Value, mask: Value, items: Sequence[Value]
    ) -> list[Value]:
        """Stores the items of a piece or, given none, loads them."""
        attrs = {"buffer": buffer} | ({"aligned": True} if stream.width > 1 else {})
        if items:
            return self.b.emit("store", [index, mask, *items], **attrs)
        return self.b.emit("load", [index, mask], [stream.type] * stream.width, **attrs)

    def _consume(
        self, loop: Op, pieces: list[_Piece], tile: Value, carried: list[Value]
    ) -> list[Value]:
        b, memory = self.b, {piece.stream: piece.tile for piece in pieces}
        columns = pieces[0].stream.columns
        unrolled = min(UNROLLED, columns)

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

        runs = const(i64, columns // unrolled)
        return b.if_(self.mask, lambda: b.loop(runs, carried, run), lambda: carried)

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
