"""Gives a thread's equal indexes one spelling, so that its units share what is made from them.

x[(i + 1) * n + (j - 1)], x[i * n + j + n - 1]      ->      two uses of one load
"""

from __future__ import annotations

import math

from cubepy.analysis.affine import Affine
from cubepy.analysis.polynomials import Polynomials, spell
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Op, Value
from cubepy.ir.types import DType, i32, i64, u32
from cubepy.schedule.rewrites.cubes import Cube

_COMPARES_INDEXES = ("lt", "le", "eq", "ne", "min", "max", "mod", "floordiv", "shr", "and")


class Indexes:
    def __init__(self, cube: Cube) -> None:
        self.b, self.affine, self.params = cube.b, Affine(32), cube.last_param
        self.firsts = atoms = set(cube.firsts)
        self.polynomials = {bits: Polynomials(bits, True, atoms) for bits in (32, 64)}
        self.sums = {bits: Polynomials(bits, False, atoms) for bits in (32, 64)}

    def normalised(self, op: Op, args: list[Value]) -> list[Value]:
        """The arguments for one unit's copy of an operation."""
        if "buffer" in op.attrs:
            return [self._index(args[0], i32 if op.buffer.small else args[0].type), *args[1:]]
        if op.name == "cast" and op.result.type in (i32, u32) and args[0].type is i64:
            is_position = self.sums[64].of(args[0]).keys() <= {(), *((x,) for x in self.firsts)}
            return args if is_position else [self._index(args[0], i32)]
        if op.name in _COMPARES_INDEXES and args[0].type in (i32, i64):
            sums = self.sums[args[0].type.bits]
            args = [spell(self.b, sums.of(x), x.type) if x.id else x for x in args]
            if op.name in ("lt", "le"):
                # If 4 divides `t` and `n`, then `t + 3 < n` is `t < n`.
                side = op.name == "le"
                args[side] = self._rounded_down(args[side], self.affine.multiple(args[not side]))
        return args

    def _index(self, value: Value, dtype: DType) -> Value:
        if not value.id:
            return value
        return spell(self.b, self.polynomials[dtype.bits].of(value), dtype, self.params)

    def _rounded_down(self, value: Value, multiple: int) -> Value:
        form = self.affine.of(value)
        spare = form.constant % math.gcd(self.affine.multiple_of(form.terms), multiple)
        return self.b.op("sub", value, spare)

    def shared_division(self, op: Op, args: list[Value]) -> list[Value] | None:
        """`(4 * t + 1) // 8` is `4 * t // 8`, which neighbours then share."""
        if op.name not in ("floordiv", "mod", "shr", "and") or op.result.type.kind not in "iu":
            return None
        b, (value, by) = self.b, args
        if (number := integer(by)) is None or number <= 0 or value.type.bits < 32:
            return None
        divisor = {"shr": 1 << number % value.type.bits, "and": number + 1}.get(op.name, number)
        if op.name == "and" and divisor & number:
            return None
        if (start := self._rounded_down(value, divisor)) is value:
            return None
        shared = b.op(op.name, start, by)
        spare = self.affine.of(value).constant - self.affine.of(start).constant
        return [b.op("add", shared, spare) if op.name in ("mod", "and") else shared]
