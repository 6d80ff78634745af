"""The range of each integer operation's result, from the ranges of its operands."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.facts import LARGE, SMALL_TENSOR, Grid, Slot
from cubepy.ir.nodes import Op
from cubepy.ir.types import BOOL, DType, i32

Interval = tuple[int, int]  # both ends included; a bool is 0 or 1
_MOST_LANES = 128


def whole(dtype: DType) -> Interval:
    return dtype.min, dtype.max


def fits(interval: Interval, dtype: DType) -> bool:
    return bool(dtype.min <= interval[0] and interval[1] <= dtype.max)


def union(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def unwrapped(op: Op, operands: Sequence[Interval], grid: Grid) -> Interval | None:
    """The result's range if integers never wrapped, or None if nothing is known."""
    name = op.name
    if name in ("position", "register"):
        return _position(op.attrs["kind"], op.attrs.get("axis"), grid)
    if name == "param":
        return of_slot(op.attrs["slot"], grid)
    if name == "select":
        chosen = operands[0]
        return union(operands[1], operands[2]) if chosen == (0, 1) else operands[2 - chosen[0]]
    if not op.args or op.args[0].type.is_float:
        return None
    dtype = op.args[0].type
    if len(operands) == 1:
        return _unary(name, operands[0], dtype)
    return binary(name, operands[0], operands[1], dtype) if len(operands) == 2 else None


def _position(kind: str, axis: int | None, grid: Grid) -> Interval:
    if axis is not None and axis > 2:  # one that the scheduler has split off another
        return 0, grid.most_units - 1
    units = grid.units if axis is None else grid.dim[axis]
    cubes = grid.most_cubes
    if grid.covers and grid.rank > 1:  # along the other axes, its cubes may be mostly idle
        cubes = grid.most_units // (1 if axis is None else grid.covers[axis])
    return {
        "absolute": (0, cubes * units - 1),
        "unit": (0, units - 1),
        "cube": (0, cubes - 1),
        "count": (1, cubes),
        "lane": (0, min(units, _MOST_LANES) - 1),
        "plane": (0, units - 1),
        "plane_dim": (1, _MOST_LANES),
    }[kind]


def of_slot(slot: Slot, grid: Grid) -> Interval | None:
    most = SMALL_TENSOR if slot.type is i32 else LARGE
    if slot.kind in ("count", "extent", "cubes"):
        return 1, grid.most_units
    if slot.kind == "stride":
        return -most, most
    return (0, most) if slot.kind in ("length", "shape", "offset") else None


def _unary(name: str, a: Interval, dtype: DType) -> Interval | None:
    low, high = a
    match name:
        case "cast":
            return a
        case "neg":
            return -high, -low
        case "abs":
            return max(low, -high, 0), max(-low, high)
        case "not":
            ones = -1 if dtype.is_signed else dtype.max
            return ones - high, ones - low
        case "count_ones" | "leading_zeros" | "trailing_zeros":
            return 0, dtype.bits
    return None


def _corners(*values: int) -> Interval:
    return min(values), max(values)


def binary(name: str, a: Interval, b: Interval, dtype: DType) -> Interval | None:
    (a0, a1), (b0, b1) = a, b
    match name:
        case "add":
            return a0 + b0, a1 + b1
        case "sub":
            return a0 - b1, a1 - b0
        case "mul":
            return _corners(a0 * b0, a0 * b1, a1 * b0, a1 * b1)
        case "min":
            return min(a0, b0), min(a1, b1)
        case "max":
            return max(a0, b0), max(a1, b1)
        case "floordiv" if b0 > 0 or b1 < 0:
            return _corners(a0 // b0, a0 // b1, a1 // b0, a1 // b1)
        case "floordiv":
            return (0, a1) if a0 >= 0 and b0 >= 0 else _corners(a0, a1, -a0, -a1, 0)
        case "mod":
            high = max(b1 - 1, 0)
            return min(b0 + 1, 0), min(a1, high) if a0 >= 0 else high
        case "shl" if b0 >= 0 and b1 < dtype.bits:
            return _corners(a0 << b0, a0 << b1, a1 << b0, a1 << b1)
        case "shr":
            b0, b1 = (b0, b1) if b0 >= 0 and b1 < dtype.bits else (0, dtype.bits - 1)
            return _corners(a0 >> b0, a0 >> b1, a1 >> b0, a1 >> b1)
        case "and" | "or" | "xor":
            return _bitwise(name, a, b, dtype)
        case "lt":
            return int(a1 < b0), int(a0 < b1)
        case "le":
            return int(a1 <= b0), int(a0 <= b1)
        case "eq" | "ne":
            same, apart = a0 == a1 == b0 == b1, a1 < b0 or b1 < a0
            return (int(same), int(not apart)) if name == "eq" else (int(apart), int(not same))
    return None


def _bitwise(name: str, a: Interval, b: Interval, dtype: DType) -> Interval:
    if dtype is BOOL and name != "xor":
        pick = min if name == "and" else max
        return pick(a[0], b[0]), pick(a[1], b[1])
    if name == "and" and (positive := [high for low, high in (a, b) if low >= 0]):
        return 0, min(positive)
    span = 1 << max(max(end, ~end).bit_length() for end in (*a, *b))
    return 0 if min(a[0], b[0]) >= 0 else -span, span - 1
