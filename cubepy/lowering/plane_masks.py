"""Gives each plane operation the mask of the lanes that take part, as CUDA's `*_sync` forms need.

    if c:                           m = masked_ballot all, c
        s = plane_reduce x    ->    if c:
                                        s = shuffles of x among the lanes in m

The mask follows from the IR's structure, so it does not depend on how the hardware schedules.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from cubepy.analysis.uniformity import differs_in_cube, varying_values
from cubepy.ir.nodes import TRUE, UNBOUNDED, Const, Function, Op, Region, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import BOOL, i32, u32
from cubepy.lowering.planes import word_by_word

_WIDTH = 32
_ALL = const(u32, -1)


def mask_plane_operations(function: Function) -> Function:
    return _Masker(function).run() if any(map(_on_planes, function.body.ops)) else function


def _on_planes(op: Op) -> bool:
    return any(o.name.startswith("plane_") or o.attrs.get("scope") == "plane" for o in op.walk())


def _differs_in_plane(op: Op) -> bool:
    return differs_in_cube(op) and op.attrs.get("kind") != "plane"


class _Masker(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.varying = varying_values(function, _differs_in_plane)
        self.mask: Value = _ALL

    def body(self) -> list[Value]:
        planes, rest = divmod(self.function.grid.units, _WIDTH)
        if rest:
            last = self.b.op("eq", self.b.op("register", kind="plane"), planes) if planes else TRUE
            self.mask = self.b.op("select", last, const(u32, (1 << rest) - 1), _ALL)
        return super().body()

    def _ballot(self, condition: Value) -> Value:
        if condition is TRUE:
            return self.mask
        return self.b.emit("masked_ballot", [self.mask, condition], [u32])[0]

    def _under(self, mask: Value, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        outer, self.mask = self.mask, mask
        yields = self.region(region, params)
        self.mask = outer
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        if not _on_planes(op):
            return self.copy(op)
        b, args = self.b, self.args(op)
        match op.name:
            case "if" if op.args[0] in self.varying:
                taken = self._ballot(args[0])
                others = b.op("xor", self.mask, taken)
                then, otherwise = op.regions
                return b.if_(
                    args[0],
                    lambda: self._under(taken, then),
                    lambda: self._under(others, otherwise),
                )
            case "loop" if not self.varying.isdisjoint([op.args[0], op.regions[0].yields[0]]):
                return self._divergent_loop(op, args[0], args[1:])
            case "barrier":
                return b.emit("masked_barrier", [self.mask])
            case "plane_ballot":
                return [b.cast(self._ballot(args[0]), op.result.type)]
            case "plane_shuffle":
                return [self._shuffle(*args)]
            case "plane_reduce" if op.result.type is BOOL:
                votes = self._ballot(args[0])
                return [
                    b.op("eq", votes, self.mask)
                    if op.attrs["kind"] == "and"
                    else b.op("ne", votes, 0)
                ]
            case "plane_reduce" | "plane_scan":
                in_steps = self._butterfly if op.name == "plane_reduce" else self._scan_by_doubling
                full = b.op("eq", self.mask, _ALL)
                return b.if_(
                    full, lambda: [in_steps(op, args[0])], lambda: [self._lane_by_lane(op, args[0])]
                )
        return self.copy(op)

    def _divergent_loop(self, op: Op, count: Value, initial: list[Value]) -> list[Value]:
        b = self.b

        def remains(trip: Value) -> Value:
            return TRUE if count is UNBOUNDED else b.op("lt", trip, count)

        def step(trip: Value, carried: list[Value]) -> list[Value]:
            go_on, *later = self._under(carried[0], op.regions[0], [trip, *carried[1:]])
            stays = b.op("and", go_on, remains(b.op("add", trip, 1)))
            return [go_on, b.emit("masked_ballot", [carried[0], stays], [u32])[0], *later]

        return b.loop(count, [self._ballot(remains(const(count.type, 0))), *initial], step)[1:]

    def _shuffle(self, value: Value, lane: Value, mask: Value | None = None) -> Value:
        b = self.b

        def word(bits: Value) -> Value:
            return b.emit("masked_shuffle", [mask or self.mask, bits, lane], [u32])[0]

        return word_by_word(b, value, word)

    def _lane(self) -> Value:
        return self.b.op("register", kind="lane")

    def _butterfly(self, op: Op, value: Value) -> Value:
        for distance in (16, 8, 4, 2, 1):
            other = self._shuffle(value, self.b.op("xor", self._lane(), distance), _ALL)
            value = self.b.op(op.attrs["kind"], value, other)
        return value

    def _scan_by_doubling(self, op: Op, value: Value) -> Value:
        b, lane = self.b, self._lane()

        def from_below(distance: int, combine: Callable[[Value], Value], otherwise: Value) -> Value:
            other = self._shuffle(value, b.op("and", b.op("sub", lane, distance), _WIDTH - 1), _ALL)
            return b.op("select", b.op("le", distance, lane), combine(other), otherwise)

        for distance in (1, 2, 4, 8, 16):
            value = from_below(distance, partial(b.op, op.attrs["kind"], value), value)
        return value if op.attrs["inclusive"] else from_below(1, lambda other: other, _identity(op))

    def _lane_by_lane(self, op: Op, value: Value) -> Value:
        """A reduction or scan for a plane in which only some lanes are active."""
        b, kind = self.b, op.attrs["kind"]

        def step(_: Value, carried: list[Value]) -> list[Value]:
            waiting, so_far = carried
            source = b.cast(b.op("trailing_zeros", waiting), i32)
            combined = b.op(kind, so_far, self._shuffle(value, source))
            if op.name == "plane_scan":
                counts = b.op("le" if op.attrs["inclusive"] else "lt", source, self._lane())
                combined = b.op("select", counts, combined, so_far)
            waiting = b.op("and", waiting, b.op("sub", waiting, 1))
            return [b.op("ne", waiting, 0), waiting, combined]

        return b.loop(
            UNBOUNDED, [self.mask, _identity(op) if kind in ("add", "mul") else value], step
        )[1]


def _identity(op: Op) -> Const:
    return const(op.result.type, op.attrs["kind"] == "mul")
