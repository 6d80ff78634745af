"""Gives planes of 32 units to a device that has none, by way of shared memory.

    y = plane_shuffle x, lane    ->    store @lanes, unit, x
                                       barrier
                                       y = load @lanes, unit - own lane + lane
                                       barrier

`converge_barriers` then lifts the barriers out of any branch. So that an operation takes in only
the units that execute it, each of those sets its bit in a word of its plane, and clears it after.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.errors import CompileError
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value, const
from cubepy.ir.ops import needs_planes
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, TYPES, DType, i32, u32, unsigned
from cubepy.lowering.wide_planes import over_lanes
from cubepy.support.arithmetic import ceil_div, round_up

_LANES = 32


def emulate_planes(function: Function, target: Target) -> Function:
    first = next(filter(needs_planes, function.walk()), None)
    if first is None or target.has("planes"):
        return function
    emulated = _Emulator(function).run()
    if (needed := emulated.bytes_in("shared")) > target.shared_bytes:
        raise CompileError(
            f"this device has no plane operations, and emulating them brings the kernel to "
            f"{needed} bytes of shared memory, past the limit of {target.shared_bytes}",
            first.location,
            "use less shared memory, or smaller cubes",
        )
    return emulated


class _Emulator(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        planes = ceil_div(function.grid.units, _LANES)
        self.votes = Buffer("plane_votes", "shared", u32, planes, alignment=4, written=True)
        self.memories: dict[DType, Buffer] = {}

    def body(self) -> list[Value]:
        b = self.b
        self.unit = b.cast(b.position(self.function.grid, "unit", None), i32)
        self.lane, self.plane = b.op("and", self.unit, _LANES - 1), b.op("shr", self.unit, 5)
        if any(op.name.startswith("plane_") for op in self.function.walk()):
            b.store(self.votes, self.plane, const(u32, 0), b.op("eq", self.lane, 0))
            self._barrier()
        return super().body()

    def visit(self, op: Op) -> Sequence[Value]:
        if not needs_planes(op):
            return self.copy(op)
        b, args, kind = self.b, self.args(op), op.attrs.get("kind")
        if op.name == "register":
            known = {"lane": self.lane, "plane": self.plane, "plane_dim": const(i32, _LANES)}
            return [known[op.attrs["kind"]]]
        if op.name == "barrier":
            return b.emit("barrier", scope="cube")
        if op.name == "plane_ballot":
            return [b.cast(self._ballot(args[0]), op.result.type)]
        if op.name == "plane_reduce" and op.result.type is BOOL:
            votes = self._ballot(b.op("not", args[0]) if kind == "and" else args[0])
            return [b.op("eq" if kind == "and" else "ne", votes, 0)]
        dtype = op.result.type
        value = b.cast(
            args[0], u32 if dtype is BOOL else TYPES[f"{dtype.kind}{max(dtype.bits, 32)}"]
        )
        return [b.cast(self._across(op, value, args[1:]), dtype)]

    def _barrier(self) -> None:
        self.b.emit("barrier", scope="cube", shared_only=True)

    def _toggle(self, condition: Value) -> None:
        """Clearing a bit commutes with setting one for the next vote, so no barrier parts them."""
        own_bit = self.b.op("shl", const(u32, 1), self.b.cast(self.lane, u32))
        self.b.atomic("xor", self.votes, self.plane, own_bit, mask=condition)

    def _ballot(self, condition: Value) -> Value:
        self._toggle(condition)
        self._barrier()
        votes = self.b.load(self.votes, u32, self.plane)
        self._barrier()
        self._toggle(condition)
        return votes

    def _across(self, op: Op, value: Value, source: Sequence[Value]) -> Value:
        """A shuffle from the lane `source`, or with no source a reduction or a scan."""
        b, bits = self.b, unsigned(value.type.bits)
        size = round_up(self.function.grid.units, _LANES)
        memory = self.memories.setdefault(
            bits, Buffer("lanes", "shared", bits, size, alignment=bits.itemsize, written=True)
        )

        def of_lane(lane: Value) -> Value:
            at = b.op("add", b.op("sub", self.unit, self.lane), b.op("and", lane, _LANES - 1))
            return b.op("bitcast", b.load(memory, bits, at), type=value.type)

        b.store(memory, self.unit, b.op("bitcast", value, type=bits))
        if source:
            self._barrier()
            result = of_lane(source[0])
        else:
            present = self._ballot(TRUE)
            result = over_lanes(b, op, value, present, self.lane, const(i32, _LANES), of_lane)
        self._barrier()
        return result
