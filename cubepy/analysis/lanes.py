"""How each value differs between the lanes of a SIMD plane: uniform, strided or varying."""

from __future__ import annotations

from cubepy.analysis.intervals import fits
from cubepy.analysis.ranges import Ranges
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Region, Undefined, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import signed, wrap

# Lane n holds lane 0's value plus n strides, wrapping. None if there is no such rule.
Stride = int | None
_LARGEST_STRIDE = 1 << 15


def plane_width(function: Function, target: Target) -> int:
    """A cube that the optimiser chose is one plane, of any width from one lane up."""
    assert target.plane
    grid = function.grid
    return grid.units if grid.covers and not grid.tiled else target.plane


class Lanes:
    """A claim covers only the lanes that execute the operation."""

    def __init__(self, function: Function, width: int) -> None:
        self._function, self._width = function, width
        self._ranges: Ranges | None = None
        self._strides: dict[Value, Stride] = {}
        self._changed = width > 1  # in one lane, everything is uniform
        while self._changed:
            self._changed = False
            self._region(function.body)

    def stride(self, value: Value) -> Stride:
        return self._strides.get(value, 0)

    def uniform(self, *values: Value) -> bool:
        return all(self._strides.get(value, 0) == 0 for value in values)

    def _common(self, *values: Value) -> Stride:
        strides = {self.stride(value) for value in values if not isinstance(value, Undefined)}
        return None if len(strides) > 1 else strides.pop() if strides else 0

    def _region(self, region: Region) -> None:
        for op in region.ops:
            if op.name == "if":
                self._if(op)
            elif op.name == "loop":
                self._loop(op)
            elif op.results:
                self._strides.update(dict.fromkeys(op.results, self._simple(op)))

    def _if(self, op: Op) -> None:
        for arm in op.regions:
            self._region(arm)
        for result, *pair in zip(op.results, *(arm.yields for arm in op.regions), strict=True):
            one_source = any(isinstance(value, Undefined) for value in pair)
            self._strides[result] = (
                self._common(*pair) if one_source or self.uniform(op.args[0]) else None
            )

    def _loop(self, op: Op) -> None:
        (body,) = op.regions
        carried = list(zip(op.args[1:], body.params[1:], body.yields[1:], op.results, strict=True))
        for first, param, _, _ in carried:
            self._strides.setdefault(param, self.stride(first))
        self._region(body)
        together = self.uniform(op.args[0], body.yields[0])
        for first, param, later, result in carried:
            if self._strides[param] is not None and self._common(first, param, later) is None:
                self._strides[param], self._changed = None, True
            self._strides[result] = self._strides[param] if together else None

    def _simple(self, op: Op) -> Stride:
        if op.name == "register":
            return int(op.attrs["kind"] == "lane")
        if op.name == "position":
            return self._position(op.attrs["kind"], op.attrs["axis"])
        if op.name in ("plane_reduce", "plane_ballot"):
            return 0
        if op.name == "plane_shuffle":
            return 0 if self.uniform(op.args[0]) or self.uniform(op.args[1]) else None
        if op.name == "load" and op.buffer.space != "local":
            return 0 if self.uniform(op.args[0]) else None
        if not is_pure(op):
            return None
        if self.uniform(*op.args):
            return 0
        strides = [self.stride(arg) for arg in op.args]
        if None in strides or not op.result.type.is_integer:
            return None
        stride = self._linear(op, *(stride or 0 for stride in strides))
        if stride is None or abs(stride) > _LARGEST_STRIDE:
            return None
        return wrap(stride, signed(op.result.type.bits))

    def _position(self, kind: str, axis: int | None) -> Stride:
        if kind not in ("unit", "absolute"):
            return 0
        grid = self._function.grid
        if grid.dim[0] % self._width == 0 or grid.units == grid.dim[0]:
            return int(not axis)
        return 1 if kind == "unit" and axis is None else None

    def _linear(self, op: Op, a: int, b: int = 0, c: int = 0) -> Stride:
        last = integer(op.args[-1])
        match op.name:
            case "add":
                return a + b
            case "sub":
                return a - b
            case "neg" | "not":
                return -a
            case "mul" if last is not None:
                return a * last
            case "shl" if last is not None:
                return a << last % op.result.type.bits
            case "select" if a == 0 and b == c:
                return b
            case "cast" if op.result.type.bits <= op.args[0].type.bits or self._cannot_wrap(op, a):
                return a
        return None

    def _cannot_wrap(self, op: Op, stride: int) -> bool:
        """Whether lane 0, though it may be idle, is on the same side of a wrap as the rest."""
        self._ranges = self._ranges or Ranges(self._function)
        low, high = self._ranges.operands[op][0]
        reach = stride * self._width
        return fits((low - max(reach, 0), high - min(reach, 0)), op.args[0].type)
