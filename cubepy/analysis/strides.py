"""Estimates how far each index moves along every axis and loop, for a launch of known sizes.

The strides are guesses for the scheduler's cost model, and prove nothing.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from cubepy.analysis.dependence import Dependence
from cubepy.analysis.intervals import Interval
from cubepy.analysis.ranges import Ranges
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.schedules import Sizes

TYPICAL = 4096  # stands for a number of which nothing is known
SCATTERED = 1e12  # the stride of an index that data choose
_KNOWN_BELOW = 1 << 30


class Linear(NamedTuple):
    """`constant + sum(stride * variable)`. A variable is its bit in a `Dependence`."""

    constant: float
    strides: dict[int, float]

    def scaled(self, factor: float) -> Linear:
        return Linear(self.constant * factor, {v: s * factor for v, s in self.strides.items()})

    def plus(self, other: Linear) -> Linear:
        strides = dict(self.strides)
        for variable, stride in other.strides.items():
            strides[variable] = strides.get(variable, 0) + stride
        return Linear(self.constant + other.constant, {v: s for v, s in strides.items() if s})


class SizedRanges(Ranges):
    """Range analysis for the launches of these sizes, whose units lie within `extents`."""

    def __init__(self, function: Function, sizes: Sizes, extents: list[int]) -> None:
        self._sizes, self.extents = sizes, extents
        super().__init__(function)

    def _compute(self, op: Op, operands: list[Interval]) -> Interval | None:
        if op.name == "param" and (size := self._sizes.get(op.attrs["slot"].number)):
            return size.least, size.most
        if op.name == "position":
            return 0, self.extents[op.attrs["axis"]] - 1
        return super()._compute(op, operands)

    def typical(self, value: Value) -> int:
        """The end of its range that is further from 0, if that says anything."""
        low, high = self.of(value)
        return max(high, low, key=abs) if max(-low, high) < _KNOWN_BELOW else TYPICAL


class Strides:
    """Approximates each integer as a `Linear`.

    It takes `min`, `max`, `%` and `&` to leave an index unchanged, as they do for most units.
    """

    def __init__(self, function: Function, dependence: Dependence, ranges: SizedRanges) -> None:
        self._dependence, self._ranges = dependence, ranges
        self._known: dict[Value, Linear] = {}
        for op in function.walk():
            if op.name == "loop":
                self._known[op.regions[0].params[0]] = Linear(0, {dependence.trip[op]: 1})
            elif op.results and op.result.type.is_integer and dependence.variables(op.result):
                if found := self._derive(op):
                    self._known[op.result] = found

    def of(self, value: Value) -> Linear:
        if value not in self._known:
            moving = self._dependence.variables(value)
            bits = [1 << n for n in range(moving.bit_length()) if moving >> n & 1]
            far = SCATTERED * (1 + len(self._known) / 97)  # apart from every other such index
            constant = far if bits else self._ranges.typical(value)
            self._known[value] = Linear(
                constant, {bit: far * (1 + n) for n, bit in enumerate(bits)}
            )
        return self._known[value]

    def _derive(self, op: Op) -> Linear | None:
        if op.name == "position":
            return Linear(0, {1 << op.attrs["axis"]: 1})
        if op.name == "atomic" and op.attrs["kind"] == "add":  # a counter gives neighbours tickets
            extents = self._ranges.extents
            is_counter = integer(op.args[2]) and not self._dependence.variables(op.args[0])
            flat = {1 << n: math.prod(extents[:n]) for n in range(len(extents))}
            return Linear(0, dict(flat)) if is_counter else None
        if op.regions or op.name == "load" or not op.args[-1].type.is_integer:
            return None
        x, y = self.of(op.args[-2:][0]), self.of(op.args[-1])
        shift = 1 << (integer(op.args[-1]) or 0) % 64
        match op.name:
            case "cast" | "abs":
                return x
            case "neg":
                return x.scaled(-1)
            case "add" | "sub":
                return x.plus(y if op.name == "add" else y.scaled(-1))
            case "mul" if not (x.strides and y.strides):
                return x.scaled(y.constant) if x.strides else y.scaled(x.constant)
            case "floordiv" | "shl" | "shr" if not y.strides:
                by = {"floordiv": 1 / (y.constant or 1), "shl": shift, "shr": 1 / shift}
                return x.scaled(by[op.name])
            case "min" | "max" | "select" | "mod" | "and":
                return x if x.strides or op.name in ("mod", "and") else y
        return None
