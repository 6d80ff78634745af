"""Detects that the driver has cut a kernel's loops short, and reports it as a fault.

Mesa's software driver gives each unit a budget of trips, and once it is spent ends every loop
after one trip, silently. So the kernel ends with a loop of three trips, and checks that it ran.
"""

from __future__ import annotations

from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Value, const
from cubepy.ir.reports import Fault
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import i32
from cubepy.lowering.atomics import has_instruction

_MARGIN = 4
_LIBRARY_TRIPS = 512  # at most, in the routine of one of these operations
_LOOPING = ("fmod", "mod", "floordiv", "ipow", "gamma", "lgamma")


def check_loop_limit(function: Function, target: Target) -> Function:
    if not (limit := target.loop_limit):
        return function
    trips = {op: _most_trips(op, target, limit) for op in function.body.ops}
    if _MARGIN * sum(trips.values()) < limit:
        return function
    longest = max(trips, key=trips.__getitem__)
    # A loop that the compiler has made may have no place in the source.
    placed = [op for op in longest.walk() if op.location] or [longest]
    return _Canary(function, limit, next((x for x in placed if x.name == "loop"), placed[0])).run()


def _most_trips(op: Op, target: Target, unknown: int) -> int:
    inside = sum(_most_trips(inner, target, unknown) for arm in op.regions for inner in arm.ops)
    if op.name == "loop":
        return (integer(op.args[0]) or unknown) * (inside + 1)
    if op.name == "atomic":
        return 0 if has_instruction(op, target) else unknown
    loops = op.name in _LOOPING and (op.result.type.is_float or op.name == "ipow")
    return inside + _LIBRARY_TRIPS * loops


class _Canary(Rewriter):
    def __init__(self, function: Function, limit: int, first_loop: Op) -> None:
        super().__init__(function)
        message = (
            f"the driver ends loops after {limit} trips in all for each unit, and this launch "
            "needs more; use the cpu client or a hardware driver"
        )
        self.fault = Fault("device", message, first_loop.location)

    def body(self) -> list[Value]:
        yields, b, zero = super().body(), self.b, const(i32, 0)
        trips = b.op("opaque", const(i32, 3))
        (ran,) = b.loop(
            trips, [zero], lambda _, seen: [TRUE, b.op("add", b.op("mul", seen[0], 2), 1)]
        )
        b.emit("check", [b.op("eq", ran, 7), zero, zero], fault=self.fault)
        return yields
