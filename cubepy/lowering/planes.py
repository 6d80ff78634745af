"""Widens plane operations to the types that devices have, and makes `min` and `max` propagate NaN.

m: f16 = plane_reduce x, kind=max    ->    m: f16 = cast (plane_reduce (cast x to f32), kind=max)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, TYPES, u32, u64

_CROSS_LANE = ("plane_reduce", "plane_scan", "plane_shuffle")


def widen_plane_operations(function: Function, target: Target) -> Function:
    changes = any(
        op.name in _CROSS_LANE and (op.result.type.bits != 32 or _drops_nan(op, target))
        for op in function.walk()
    )
    return _Widener(function, target).run() if changes else function


def _drops_nan(op: Op, target: Target) -> bool:
    is_extreme = op.result.type.is_float and op.attrs.get("kind") in ("min", "max")
    return is_extreme and not target.has("strict_floats")


def word_by_word(b: Builder, value: Value, move: Callable[[Value], Value]) -> Value:
    """Moves a 32- or 64-bit value with something that moves one `u32`."""
    if value.type.bits == 32:
        return b.op("bitcast", move(b.op("bitcast", value, type=u32)), type=value.type)
    bits = b.op("bitcast", value, type=u64)
    low, high = (b.cast(move(b.cast(b.op("shr", bits, n), u32)), u64) for n in (0, 32))
    return b.op("bitcast", b.op("or", low, b.op("shl", high, 32)), type=value.type)


class _Widener(Rewriter):
    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function)
        self.target = target

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name not in _CROSS_LANE:
            return self.copy(op)
        b, dtype, (value, *rest) = self.b, op.result.type, self.args(op)

        def across(operand: Value) -> Value:
            return b.emit(op.name, [operand, *rest], [operand.type], **op.attrs)[0]

        if dtype is BOOL:
            return [b.cast(across(b.cast(value, u32) if rest else value), BOOL)]
        if rest and dtype.bits == 64 and not self.target.has("simd"):
            return [word_by_word(b, value, across)]
        value = b.cast(value, TYPES[f"{dtype.kind}{max(dtype.bits, 32)}"])
        result = across(value)
        if _drops_nan(op, self.target):
            (any_nan,) = b.emit("plane_reduce", [b.op("ne", value, value)], [BOOL], kind="or")
            result = b.op("select", any_nan, math.nan, result)
        return [b.cast(result, dtype)]
