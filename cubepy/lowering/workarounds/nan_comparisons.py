"""Keeps comparisons with NaN right on drivers that assume that no float is NaN.

    c = lt x, y        ->        c = (lt x, y) and is_number(x) and is_number(y)

Metal compiles with fast maths, which may give any answer for NaN, and WGSL allows the same. So
`is_number` looks at the bits, and compares them with an opaque constant: a driver that saw the
constant could turn the test back into one on floats. Arithmetic needs no such care, as the hardware
passes NaN on, and arithmetic fences hide the infinities.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cubepy.ir.nodes import FALSE, TRUE, Const, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import unsigned


def guard_comparisons(function: Function) -> Function:
    return _Guard(function).run() if any(map(_compares_floats, function.walk())) else function


def _compares_floats(op: Op) -> bool:
    return op.name in ("eq", "ne", "lt", "le") and op.args[0].type.is_float


class _Guard(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not _compares_floats(op):
            return self.copy(op)
        b, (answer,) = self.b, self.copy(op)
        ordered = b.all([self._is_number(value) for value in self.args(op)])
        if op.name == "ne":
            return [b.op("or", answer, b.op("not", ordered))]
        return [b.op("and", answer, ordered)]

    def _is_number(self, value: Value) -> Value:
        if isinstance(value, Const):
            return FALSE if math.isnan(value.value) else TRUE
        b, bits = self.b, unsigned(value.type.bits)
        infinity = b.op("bitcast", const(value.type, math.inf), type=bits)
        size = b.op("and", b.op("bitcast", value, type=bits), bits.max >> 1)
        return b.op("le", size, b.op("opaque", infinity))
