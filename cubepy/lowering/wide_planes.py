"""Builds a plane's reductions and scans of 64-bit values from operations on 32-bit ones.

    s: u64 = plane_reduce x, kind=add    ->    three sums, of 16, 16 and 32 of the bits of x

An integer's `min` or `max` takes that of the high words, then of the low words that tie. Products,
and all operations on an f64, visit the lanes in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import i32, u32, u64

# Each part's first bit and its mask. The sums of the 16-bit parts have room for their carries.
_PARTS = ((0, 0xFFFF), (16, 0xFFFF), (32, 0xFFFFFFFF))


def split_plane_operations(function: Function, target: Target) -> Function:
    lacking = {op for op in function.walk() if _is_lacking(op, target)}
    return _Splitter(function, lacking).run() if lacking else function


def _is_lacking(op: Op, target: Target) -> bool:
    if op.name not in ("plane_reduce", "plane_scan") or op.result.type.bits != 64:
        return False
    has_type = target.has("i64") and (op.result.type.is_integer or target.has("f64"))
    return target.has("planes_of_words") or not has_type


class _Splitter(Rewriter):
    def __init__(self, function: Function, lacking: set[Op]) -> None:
        super().__init__(function)
        self.lacking = lacking

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.lacking:
            return self.copy(op)
        (value,), kind = self.args(op), op.attrs["kind"]
        if value.type.is_float or kind == "mul":
            return [self._lane_by_lane(op, value)]
        return [self._sum(op, value) if kind == "add" else self._extreme(op, value)]

    def _across(self, op: Op, word: Value) -> Value:
        return self.b.emit(op.name, [word], [word.type], **op.attrs)[0]

    def _sum(self, op: Op, value: Value) -> Value:
        b, sums = self.b, []
        for first, mask in _PARTS:
            part = b.op("and", b.cast(b.op("shr", value, first), u32), mask)
            sums.append(b.op("shl", b.cast(self._across(op, part), value.type), first))
        return functools.reduce(functools.partial(b.op, "add"), sums)

    def _extreme(self, op: Op, value: Value) -> Value:
        b, dtype = self.b, value.type
        own_high = b.cast(b.op("shr", value, 32), i32 if dtype.is_signed else u32)
        high = self._across(op, own_high)
        loser = const(u32, u32.max if op.attrs["kind"] == "min" else 0)
        low = self._across(
            op, b.op("select", b.op("eq", own_high, high), b.cast(value, u32), loser)
        )
        return b.op("or", b.op("shl", b.cast(high, dtype), 32), b.cast(low, dtype))

    def _lane_by_lane(self, op: Op, value: Value) -> Value:
        b = self.b
        (present,) = b.emit("plane_ballot", [TRUE], [u64])
        lane, lanes = (b.op("register", kind=kind) for kind in ("lane", "plane_dim"))

        def of_lane(other: Value) -> Value:
            return b.emit("plane_shuffle", [value, other], [value.type])[0]

        return over_lanes(b, op, value, present, lane, lanes, of_lane)


def over_lanes(
    b: Builder,
    op: Op,
    value: Value,
    present: Value,
    own_lane: Value,
    lanes: Value,
    of_lane: Callable[[Value], Value],
) -> Value:
    """A reduction or scan, as a loop over the lanes. `present` has a bit for each that counts."""
    kind, inclusive = op.attrs["kind"], op.attrs.get("inclusive")

    def take(lane: Value, carried: list[Value]) -> list[Value]:
        counts = b.op("ne", b.op("and", b.op("shr", present, b.cast(lane, present.type)), 1), 0)
        if inclusive is not None:
            counts = b.op("and", counts, b.op("le" if inclusive else "lt", lane, own_lane))
        return [TRUE, b.op("select", counts, b.op(kind, carried[0], of_lane(lane)), carried[0])]

    # Adding -0.0 changes nothing, but the sum of no items is 0.0.
    identities = {"add": 0.0 if inclusive is False else -0.0, "mul": 1}
    first = const(value.type, identities[kind]) if kind in identities else value
    return b.loop(lanes, [first], take)[0]
