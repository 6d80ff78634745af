"""Converts the narrow operands that all lanes share ahead of their loop, a vector at a time.

    for k in range(n):                      for k in range(lane, n, lanes): wide[k] = f32(a[i, k])
        acc += f32(a[i, k]) * b[k, j]   ->  for k in range(n): acc += wide[k] * b[k, j]

To convert each such scalar in the loop, and send it to every lane, costs more than its product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import AXES, Dependence, ends_early, known_ahead
from cubepy.analysis.uses import backward_slice
from cubepy.ir.nodes import TRUE, UNBOUNDED, Buffer, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.schedules import Schedule
from cubepy.ir.types import f32, i64
from cubepy.schedule.nests.domain import position
from cubepy.transforms.dead_code import remove_dead_code

_TILE = 256  # trips that are converted at once
_PITCH = _TILE + 16  # so that the units' rows fall in different sets of the cache


def widenable(function: Function, dependence: Dependence, axis: int) -> dict[Op, list[Op]]:
    """By loop, the conversions of consecutive 16-bit floats that do not differ along the axis."""
    found, affine, across = {}, Affine(32), 1 << axis
    for loop in (op for op in function.body.ops if op.name == "loop"):
        (body,) = loop.regions
        if loop.args[0] is UNBOUNDED or ends_early(loop) or dependence.of_op(loop) & AXES:
            continue
        ahead = known_ahead(loop)
        casts = [
            op
            for op in ahead
            if op.name == "cast" and op.result.type is f32 and op.args[0].type.is_float
            if (load := op.args[0].made_by("load")) and load.result.type.itemsize == 2
            if affine.of(load.args[0]).coefficient(body.params[0]) == 1
            if not dependence.of_op(load) & across
            if [x for x in backward_slice(ahead, op.results) if x.name == "load"] == [load]
        ]
        if casts:
            found[loop] = casts
    return found


def widen_ahead(function: Function, schedule: Schedule) -> Function:
    if schedule.spread or schedule.threads == 1:
        return function
    dependence = Dependence(function)
    found = widenable(function, dependence, schedule.order[0])
    return (
        remove_dead_code(_Widener(function, schedule, dependence, found).run())
        if found
        else function
    )


class _Widener(Rewriter):
    def __init__(
        self,
        function: Function,
        schedule: Schedule,
        dependence: Dependence,
        found: dict[Op, list[Op]],
    ) -> None:
        super().__init__(function)
        self.schedule, self.dependence, self.found = schedule, dependence, found
        self.rows: dict[Op, tuple[Buffer, Value]] = {}  # by conversion: where the unit's row starts
        self.trips: dict[Op, Value] = {}  # by conversion: the trip within the tile

    def _row(self, cast: Op) -> tuple[Buffer, Value]:
        """One for each of the jammed units that it differs among."""
        b, axes = self.b, self.dependence.axes(cast.result)
        jammed = {n: x.units for n, x in enumerate(self.schedule.axes) if axes >> n & 1}
        row: Value = const(i64, 0)
        for n, units in jammed.items():
            row = b.op("add", b.op("mul", row, units), position(b, n, "offset"))
        size = math.prod(jammed.values()) * _PITCH
        wide = Buffer("wide", "shared", f32, size, alignment=64, written=True, filled=True)
        return wide, b.op("mul", row, _PITCH)

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.found:
            return self._in_tiles(op)
        if op not in self.trips:
            return self.copy(op)
        wide, start = self.rows[op]
        index, axes = self.b.op("add", start, self.trips[op]), self.dependence.axes(op.result)
        return [self.b.load(wide, f32, index, TRUE, packed=axes)]

    def _in_tiles(self, loop: Op) -> list[Value]:
        b, (count, *initial), (body,) = self.b, self.args(loop), loop.regions
        casts, dtype = self.found[loop], count.type
        self.rows |= {cast: self._row(cast) for cast in casts}

        def tile(number: Value, carried: list[Value]) -> list[Value]:
            first = b.op("mul", number, _TILE)
            size = b.op("min", b.op("sub", count, first), _TILE)
            self._convert(loop, first, size)

            def trip(own: Value, values: list[Value]) -> list[Value]:
                self.trips = dict.fromkeys(casts, b.cast(own, i64))
                return self.region(body, [b.op("add", first, own), *values])

            return [TRUE, *b.loop(size, carried, trip, **loop.attrs)]

        tiles = b.cast(b.ceil_div(b.op("max", b.cast(count, i64), 0), _TILE), dtype)
        results = b.loop(tiles, initial, tile)
        self.trips = {}
        return results

    def _convert(self, loop: Op, first: Value, size: Value) -> None:
        b, (body,), lanes, casts = self.b, loop.regions, self.schedule.threads, self.found[loop]
        lane = b.cast(position(b, 0, "unit"), size.type)

        def vector(number: Value, _: list[Value]) -> list[Value]:
            own = b.op("add", b.op("mul", number, lanes), lane)

            def convert() -> None:
                self.values[body.params[0]] = b.op("add", first, own)
                self.ops(backward_slice(body.ops, [cast.result for cast in casts]))
                for cast in casts:
                    wide, start = self.rows[cast]
                    b.store(wide, b.op("add", start, b.cast(own, i64)), self.get(cast.result))

            b.if_(b.op("lt", own, size), convert)
            return [TRUE]

        b.loop(b.ceil_div(size, lanes), [], vector)
