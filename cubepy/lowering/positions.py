"""Computes positions from the hardware's registers, in 32 bits where the grid is small.

    p = position absolute, 0    ->    p = (register cube, 0) * dim + (register unit, 0)

A grid with more cubes along an axis than the device allows is "folded": its cubes are numbered in
one sequence, which is laid over the device's three axes. Cubes past its end do nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.ops import needs_planes
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import i32, i64, unsigned
from cubepy.transforms.positions import linear

_WIDEST_SOFTWARE_PLANE = 16


def lower_positions(function: Function, target: Target) -> Function:
    positions = _Positions(function, target)
    lowered, grid = positions.run(), function.grid
    if positions.in_one_row:
        lowered.grid = dataclasses.replace(grid, dim=(grid.units, 1, 1))
    return lowered


class _Positions(Rewriter):
    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function)
        self.target, self.grid = target, function.grid
        self.type = i32 if self.grid.small else i64
        self.cubes: list[Value] = []
        # naga has planes only in cubes of one row, and Mesa's software driver pads every row.
        on_planes = any(map(needs_planes, function.walk()))
        self.in_one_row = not target.has("pointers") and (on_planes or target.has("lockstep"))

    def body(self) -> list[Value]:
        b, plain = self.b, unsigned(self.type.bits)
        if not self.grid.folded:
            return super().body()
        place: Value = const(plain, 0)
        for axis in (2, 1, 0):
            size, along = (
                b.cast(b.op("register", kind=k, axis=axis), plain) for k in ("count", "cube")
            )
            place = b.op("add", b.op("mul", place, size), along)
        for axis in range(self.grid.rank - 1):
            size = b.cast(self._count(axis), plain)
            self.cubes.append(b.cast(b.op("mod", place, size), self.type))
            place = b.op("floordiv", place, size)
        self.cubes.append(b.cast(place, self.type))
        return b.if_(b.op("lt", self.cubes[-1], self._count(self.grid.rank - 1)), super().body)

    def visit(self, op: Op) -> Sequence[Value]:
        kind, axis = op.attrs.get("kind"), op.attrs.get("axis")
        if op.name == "position":
            value = self._linear(kind) if axis is None else self._along(kind, axis)
            return [self.b.cast(value, i64)]
        if (
            op.name == "loop"
            and self.target.has("lockstep")
            and self.grid.units % _WIDEST_SOFTWARE_PLANE
        ):
            return self._loop_without_padding(op)
        width = self.target.plane
        if op.name == "register" and width and kind == "plane_dim":
            return [const(i32, width)]
        if op.name == "register" and width and axis is None and not self.target.has("simd"):
            unit = self.b.cast(self._linear("unit"), i32)
            return [self.b.op("mod" if kind == "lane" else "floordiv", unit, width)]
        return self.copy(op)

    def _loop_without_padding(self, op: Op) -> Sequence[Value]:
        """Lavapipe also runs the lanes that pad the last plane, which could loop for ever."""
        b, (count, *initial) = self.b, self.args(op)
        # In a cube of one unit, it gives every lane the position 0. Their lane numbers do differ.
        alone = self.grid.units == 1 and self.target.has("planes")
        place = self._register("lane") if alone else self._register("unit", 0)
        real = b.op("lt", b.op("opaque", b.cast(place, i32)), self.grid.units)

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            go_on, *later = self.region(op.regions[0], [number, *carried])
            return [b.op("and", go_on, real), *later]

        return b.loop(count, initial, trip, **op.attrs)

    def _register(self, kind: str, axis: int | None = None) -> Value:
        attrs: dict[str, Any] = {} if axis is None else {"axis": axis}
        return self.b.cast(self.b.op("register", kind=kind, **attrs), self.type)

    def _count(self, axis: int) -> Value:
        if axis >= self.grid.rank:
            return const(self.type, 1)
        if self.grid.folded:
            return self.b.cast(self.b.launch_param(self.grid, "cubes", axis), self.type)
        return self._register("count", axis=axis)

    def _cube(self, axis: int) -> Value:
        if axis >= self.grid.rank:
            return const(self.type, 0)
        return self.cubes[axis] if self.grid.folded else self._register("cube", axis=axis)

    def _unit(self, axis: int) -> Value:
        b, dim = self.b, self.grid.dim
        if dim[axis] == 1:
            return const(self.type, 0)
        width = self.target.plane if self.target.has("simd") else None
        if not width and not self.in_one_row:
            return self._register("unit", axis=axis)
        # Where planes do not straddle rows, X is consecutive across lanes and the rest uniform.
        rows_hold_planes = width and dim[0] % width == 0
        place = self._first_of_plane() if rows_hold_planes else self._linear("unit")
        place = b.op("floordiv", b.cast(place, unsigned(32)), (1, dim[0], dim[0] * dim[1])[axis])
        if any(size > 1 for size in dim[axis + 1 :]):
            place = b.op("mod", place, dim[axis])
        place = b.cast(place, self.type)
        return (
            b.op("add", place, self._register("lane")) if rows_hold_planes and axis == 0 else place
        )

    def _first_of_plane(self) -> Value:
        assert self.target.plane
        if self.grid.units <= self.target.plane:
            return const(self.type, 0)
        return self.b.op("mul", self._register("plane"), self.target.plane)

    def _along(self, kind: str | None, axis: int) -> Value:
        if kind == "absolute":
            first = self.b.op("mul", self._cube(axis), self.grid.dim[axis])
            return self.b.op("add", first, self._unit(axis))
        return {"unit": self._unit, "cube": self._cube, "count": self._count}[str(kind)](axis)

    def _linear(self, kind: str | None) -> Value:
        b, dim = self.b, self.grid.dim
        if kind == "count":
            return b.op("mul", b.op("mul", self._count(0), self._count(1)), self._count(2))
        if kind == "unit" and self.target.has("simd"):
            return b.op("add", self._first_of_plane(), self._register("lane"))
        if kind == "unit" and self.in_one_row:
            return self._register("unit", axis=0)

        def size(axis: int) -> Value:
            cubes = const(self.type, 1) if kind == "unit" else self._count(axis)
            return b.op("mul", cubes, 1 if kind == "cube" else dim[axis])

        return linear(b, self.grid, lambda axis: self._along(kind, axis), size)
