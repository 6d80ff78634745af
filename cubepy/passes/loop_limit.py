"""Detects a driver that has stopped looping.

Mesa's software driver gives each unit a budget of trips, and once it is spent ends every loop
after one trip, silently. So the kernel ends with a loop of three trips, and checks that it ran.
"""

from __future__ import annotations

from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Region, Value, const
from cubepy.ir.reports import Fault
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i32

_MARGIN = 4  # later passes add loops of their own


def check_loop_limit(function: Function, limit: int) -> Function:
    loops = [op for op in function.walk() if op.name == "loop"]
    if _MARGIN * _most_trips(function.body, limit) < limit:
        return function
    return _Canary(function, limit, loops[0]).run()


def _most_trips(region: Region, unknown: int) -> int:
    total = 0
    for op in region.ops:
        inner = sum(_most_trips(arm, unknown) for arm in op.regions)
        total += (integer(op.args[0]) or unknown) * (inner + 1) if op.name == "loop" else inner
    return total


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
