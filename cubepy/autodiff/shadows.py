"""Shadows: the buffers that hold the derivatives of another buffer's items, at the same indexes."""

from __future__ import annotations

from collections.abc import Iterable

from cubepy.autodiff.activity import Cell
from cubepy.autodiff.rules import working_type
from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS, Grid
from cubepy.ir.nodes import TRUE, Buffer, Value, const
from cubepy.ir.types import DType, i64
from cubepy.support.arithmetic import ceil_div


def shadow_of(cell: Cell) -> Buffer:
    buffer = cell.buffer
    size = None if buffer.size is None else buffer.bytes // cell.type.itemsize
    shadow = Buffer(f"d_{buffer.name}", buffer.space, working_type(cell.type), size, written=True)
    shadow.alignment, shadow.aliased = WIDE_ACCESS, buffer.aliased
    return shadow


def clear(b: Builder, grid: Grid, shadows: Iterable[Buffer]) -> None:
    """Zeroes those in local and shared memory. Every unit of the cube must get here."""
    shadows = [shadow for shadow in shadows if shadow.space != "global"]
    for shadow in shadows:
        _clear(b, grid, shadow)
    if any(shadow.space == "shared" for shadow in shadows):
        b.emit("barrier", scope="cube")


def _clear(b: Builder, grid: Grid, shadow: Buffer) -> None:
    assert shadow.size is not None and isinstance(shadow.item, DType)
    size, zero = shadow.size, const(shadow.item, 0)
    units = grid.units if shadow.space == "shared" else 1
    first = b.position(grid, "unit", None) if units > 1 else const(i64, 0)

    def step(trip: Value, _: list[Value]) -> list[Value]:
        index = b.op("add", b.op("mul", trip, units), first)
        b.store(shadow, index, zero, b.op("lt", index, size) if size % units else TRUE)
        return [TRUE]

    b.loop(const(i64, ceil_div(size, units)), [], step)
