"""Feeds row loops through shared memory. Each unit does its own arithmetic, so the bits stay.

    for j in range(n):                  for each tile of columns:
        acc += x[row, j]        ->          the cube copies its rows' tile, in wide pieces
                                            for j in the tile: acc += tile[unit, j]

Meanwhile the next tile is on its way, into registers.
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
TILE_BYTES = 256  # of each row, over all the loads that are staged
THREADS = 128
THREADS_FOR_LONG_ROWS = 32  # long rows may be few, and small cubes reach more of the device
UNROLLED = 16
_LONG_ROW = 512
_MOST_COMMON = 4
_FEWEST_BYTES = 32  # a sector
_MOST_WORK = 120  # operations on a trip; with more, the loads are not what takes the time


class _Stream(NamedTuple):
    """A load that is staged. Its rows lie `pitch` apart, which keeps them in different banks."""

    load: Op
    width: int  # items in one piece
    columns: int
    common: bool  # all units read the same row

    @property
    def type(self) -> DType:
        return self.load.result.type

    @property
    def pitch(self) -> int:
        return 0 if self.common else self.columns + self.width

    def size(self, threads: int) -> int:
        return threads * self.pitch or self.columns


def stage_rows(rows: Rows, target: Target, notes: list[Note]) -> Function:
    for op in rows.clean.walk():
        if op.name == "check":
            raise Declined("a unit that failed this check could not fetch for the others", op)
    streams = {loop: found for loop in rows.loops if (found := _streams(rows, loop))}
    if not streams:
        reason = "no load here runs on every trip, from rows that the kernel cannot change"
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


def _streams(rows: Rows, loop: Op) -> list[_Stream]:
    (body,) = loop.regions
    if loop not in rows.clean.body.ops:
        raise Declined("the loop is inside another, or in a branch", loop)
    if work(body) > _MOST_WORK:
        raise Declined("the loop spends its time on arithmetic", loop)
    steps, widths = rows.loops[loop], {}
    for op in _known_ahead(loop):
        if op.name == "load" and op.buffer.space == "global" and op.args[1] is TRUE:
            size = op.result.type.itemsize
            width = WIDE_ACCESS // size if rows.is_aligned(loop, op, WIDE_ACCESS // size) else 1
            if steps.of(op) == 1 and width * size >= 4:  # else threads would share a word
                widths[op] = width
    loads = [op for op in rows.walks(loop, steps) if op in widths]
    if not loads:
        return []
    columns = min(
        TILE_BYTES // sum(op.result.type.itemsize for op in loads),
        *(THREADS_FOR_LONG_ROWS * widths[op] for op in loads),
        integer(loop.args[0]) or TILE_BYTES,
    )
    columns = 1 << max(columns, 1).bit_length() - 1
    if any(columns * op.result.type.itemsize < _FEWEST_BYTES for op in loads):
        raise Declined("the rows are too short, or too many, for a tile", loop)
    # A plain load would queue behind the tile that is on its way, and so wait for it.
    common = [
        op
        for op, width in widths.items()
        if rows.across.of(op) == 0
        and op.buffer.small
        and 0 < columns // width <= THREADS_FOR_LONG_ROWS
    ]
    staged = loads + common[:_MOST_COMMON]
    return [_Stream(op, widths[op], columns, op in common) for op in staged]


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
    source: Value
    destination: Value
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
        types = [i32 if stream.load.buffer.small else i64 for stream in streams]
        starts = [self._shared("starts", n, dtype, self.threads) for n, dtype in enumerate(types)]
        share_memory(b)
        firsts = []
        for stream, memory, dtype in zip(streams, starts, types, strict=True):
            firsts.append(b.cast(first_trip.get(stream.load.args[0]), dtype))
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

    def _source(self, piece: _Piece, tile: Value) -> Value:
        return self.b.op("add", piece.source, self.b.op("mul", tile, piece.stream.columns))

    def _through_tiles(self, loop: Op, tiles: Value, initial: list[Value]) -> list[Value]:
        b, own, pieces = self.b, len(initial), self._pieces(loop)

        def wide(piece: _Piece) -> dict[str, bool]:
            return {"aligned": True} if piece.stream.width > 1 else {}

        def fetch(tile: Value) -> list[Value]:
            items = []
            for piece in pieces:
                stream, args = piece.stream, [self._source(piece, tile), piece.wanted]
                types = [stream.type] * stream.width
                items += b.emit("load", args, types, buffer=stream.load.buffer, **wide(piece))
            return items

        def step(tile: Value, carried: list[Value]) -> list[Value]:
            fetched, following = iter(carried[own:]), b.op("add", tile, 1)
            share_memory(b)
            for piece in pieces:
                items = [next(fetched) for _ in range(piece.stream.width)]
                b.emit(
                    "store",
                    [piece.destination, piece.own, *items],
                    buffer=piece.tile,
                    **wide(piece),
                )
            share_memory(b)
            later = b.if_(
                b.op("lt", following, tiles),
                lambda: fetch(following),
                lambda: [undefined(value.type) for value in carried[own:]],
            )
            return [TRUE, *self._consume(loop, pieces, tile, carried[:own]), *later]

        return b.loop(tiles, [*initial, *fetch(const(i64, 0))], step)[:own]

    def _consume(
        self, loop: Op, pieces: list[_Piece], tile: Value, carried: list[Value]
    ) -> list[Value]:
        b, memory = self.b, {piece.stream: piece.tile for piece in pieces}
        columns = pieces[0].stream.columns
        unrolled = min(UNROLLED, columns)

        def run(number: Value, values: list[Value]) -> list[Value]:
            for offset in range(unrolled):
                column, staged = b.op("add", b.op("mul", number, unrolled), offset), {}
                for stream, buffer in memory.items():
                    own = b.op("mul", self.thread, stream.pitch)
                    at = b.op("add", own, column)
                    staged[stream.load] = b.load(buffer, stream.type, at)
                trip = b.op("add", b.op("mul", tile, columns), column)
                values = self._trip(loop, trip, values, staged)
            return [TRUE, *values]

        runs = const(i64, columns // unrolled)
        return b.if_(self.mask, lambda: b.loop(runs, carried, run), lambda: carried)

    def _trip(
        self, loop: Op, number: Value, carried: list[Value], staged: dict[Op, Value]
    ) -> list[Value]:
        (body,), copy = loop.regions, self.fork(TRUE)
        number = self.b.cast(number, body.params[0].type)
        copy.values.update(zip(body.params, [number, *carried], strict=True))
        copy.values.update((load.result, value) for load, value in staged.items())
        copy.ops([op for op in body.ops if op not in staged])
        return [copy.get(value) for value in body.yields[1:]]
