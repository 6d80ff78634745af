"""Computes the positions that the kernel reads, such as `UNIT_POS`, in the grid that was launched.

Passes use this when they choose other cubes than the user's. `guard_extent` is the pass that stops
the units beyond a launch's extent.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64


def used_axes(grid: Grid) -> list[int]:
    return [axis for axis in range(3) if axis < grid.rank or grid.dim[axis] > 1]


def linear(
    b: Builder, grid: Grid, along: Callable[[int], Value], size: Callable[[int], Value]
) -> Value:
    """A position on three axes as one number, with X fastest."""
    axes = used_axes(grid)
    result = along(axes.pop())
    for axis in reversed(axes):
        result = b.op("add", b.op("mul", result, size(axis)), along(axis))
    return result


def coordinates(b: Builder, place: Value, sizes: Sequence[Value]) -> list[Value]:
    """The inverse of `linear`, on three axes. Only the last that has a size can overrun it."""
    found = []
    for size in sizes[:-1]:
        found.append(b.op("mod", place, size))
        place = b.op("floordiv", place, size)
    return [*found, place, *[const(i64, 0)] * (3 - len(sizes))]


def product(b: Builder, grid: Grid, sizes: Sequence[Value]) -> Value:
    """Of a number of units or cubes on each axis."""
    total, *others = sizes
    for size in others:  # the limits are for range analysis alone
        total = b.op("max", b.op("min", b.op("mul", total, size), grid.most_units), 1)
    return total


def _extents(b: Builder, grid: Grid) -> list[Value]:
    return [b.launch_param(grid, "extent", axis) for axis in range(used_axes(grid)[-1] + 1)]


def all_units(b: Builder, grid: Grid) -> Value:
    return product(b, grid, _extents(b, grid))


def unflattened(b: Builder, grid: Grid, place: Value) -> list[Value]:
    """The position of the unit that is so far into the launch."""
    return coordinates(b, place, _extents(b, grid))


def logical_position(b: Builder, grid: Grid, op: Op, absolute: Sequence[Value]) -> Value:
    """What a `position` is for the unit at `absolute` in `grid`."""
    kind = op.attrs["kind"]

    def along(axis: int) -> Value:
        if kind == "count":
            return b.launch_param(grid, "count", axis)
        if kind == "absolute":
            return absolute[axis]
        return b.op("mod" if kind == "unit" else "floordiv", absolute[axis], grid.dim[axis])

    def size(axis: int) -> Value:
        if kind == "unit":
            return const(i64, grid.dim[axis])
        return b.launch_param(grid, "extent" if kind == "absolute" else "count", axis)

    if (axis := op.attrs["axis"]) is not None:
        return along(axis)
    if kind == "count":
        return b.op("mul", b.op("mul", along(0), along(1)), along(2))
    return linear(b, grid, along, size)


def within_extent(b: Builder, grid: Grid, absolute: Sequence[Value]) -> Value:
    return b.all(
        [b.op("lt", absolute[a], b.launch_param(grid, "extent", a)) for a in used_axes(grid)]
    )


def guard_extent(function: Function, all_positions: bool = False) -> Function:
    """Runs only the units within the launch's extent, and makes `ABSOLUTE_POS` count only those.

    With `all_positions`, unit and cube positions are computed from the three absolute ones too, so
    that a pass can move a unit to another thread by substituting just those three.
    """
    return _ExtentGuard(function, all_positions).run()


class _ExtentGuard(Rewriter):
    def __init__(self, function: Function, all_positions: bool) -> None:
        super().__init__(function)
        self.all_positions = all_positions

    def body(self) -> list[Value]:
        grid = self.function.grid
        self.absolute = [self.b.position(grid, "absolute", axis) for axis in range(3)]
        return self.b.if_(within_extent(self.b, grid, self.absolute), super().body)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position" and (self.all_positions or op.attrs["kind"] == "absolute"):
            return [logical_position(self.b, self.function.grid, op, self.absolute)]
        return self.copy(op)
