"""Lifts barriers out of control flow that only some units take, so that every unit reaches them.

    if i < n:                     store @s, u, i < n, v
        store @s, u, v      ->    barrier
        barrier                   w = load @s, 0, i < n
        w = load @s, 0

A unit that has returned thus counts as arrived. A loop that holds a barrier goes on for as long as
any unit of the cube is still in it.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.uniformity import differs_in_cube, varying_values
from cubepy.analysis.uses import depending_on
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import (
    TRUE,
    UNBOUNDED,
    Buffer,
    Function,
    Op,
    Region,
    Value,
    const,
    deciders,
    undefined,
)
from cubepy.ir.ops import is_pure, synchronises_cube
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import u32


def converge_barriers(function: Function) -> Function:
    if not any(synchronises_cube(op) for op in function.body.ops if op.regions):
        return function
    around = [op for op in function.walk() if op.regions and synchronises_cube(op)]
    conditions = [value for op in around for value in deciders(op) if value.id]
    if not conditions or (varying := _varying(function)).isdisjoint(conditions):
        return function
    return _Converger(function, varying).run()


def _varying(function: Function) -> set[Value]:
    """An operation marked {uniform} gives all units the same, whatever its operands."""
    ops = [op for op in function.walk() if "uniform" not in op.attrs]
    return depending_on(ops, [value for op in ops if differs_in_cube(op) for value in op.results])


def _differs_if_idle(op: Op) -> bool:
    """An idle unit skips loads and whole branches, so it does not have their results."""
    is_skipped = not (is_pure(op) or synchronises_cube(op))
    return differs_in_cube(op) or is_skipped or "uniform" in op.attrs


class _Converger(Rewriter):
    def __init__(self, function: Function, varying: set[Value]) -> None:
        super().__init__(function)
        self.active: Value = TRUE
        self.varying = varying
        self.varying_if_idle = varying_values(function, _differs_if_idle)
        self.votes = Buffer("votes", "shared", u32, 2, alignment=4, written=True)

    def _uniform(self, *values: Value) -> bool:
        return (self.varying if self.active is TRUE else self.varying_if_idle).isdisjoint(values)

    def _under(self, active: Value, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        """Copies a region for all units, with effects only in those where `active` is true."""
        outer, self.active = self.active, active
        yields = self.region(region, params)
        self.active = outer
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        if not synchronises_cube(op):
            return self.copy(op) if self.active is TRUE or is_pure(op) else self._if_active(op)
        if op.name == "if" and not self._uniform(op.args[0]):
            b, condition = self.b, self.get(op.args[0])
            then = self._under(b.op("and", self.active, condition), op.regions[0])
            otherwise = self._under(b.op("and", self.active, b.op("not", condition)), op.regions[1])
            return [b.op("select", condition, x, y) for x, y in zip(then, otherwise, strict=True)]
        if op.name == "loop" and not self._uniform(*deciders(op)):
            return self._until_all_leave(op)
        return self.copy(op)

    def _if_active(self, op: Op) -> Sequence[Value]:
        if op.name in ("load", "store", "atomic", "copy_async"):
            index, mask, *rest = self.args(op)
            return self.b.copy(op, [index, self.b.op("and", mask, self.active), *rest])
        active, self.active = self.active, TRUE
        results = self.b.if_(
            active, lambda: self.copy(op), lambda: [undefined(r.type) for r in op.results]
        )
        self.active = active
        return results

    def _until_all_leave(self, op: Op) -> Sequence[Value]:
        b, (count, *initial) = self.b, self.args(op)

        def remains(trip: Value) -> Value:
            return TRUE if count is UNBOUNDED else b.op("lt", trip, count)

        def step(_: Value, carried: list[Value]) -> list[Value]:
            live, trip, *both = carried
            # A unit that has left keeps its results, but goes on computing the carried values, so
            # that those that were uniform stay so: they may decide which barriers are reached.
            values, kept = both[: len(initial)], both[len(initial) :]
            go_on, *later = self._under(live, op.regions[0], [trip, *values])
            kept = [b.op("select", live, new, old) for new, old in zip(later, kept, strict=True)]
            following = b.op("add", trip, 1)
            live = b.all([live, go_on, remains(following)])
            return [
                self._any(live, b.op("and", trip, 1), self.function.grid),
                live,
                following,
                *later,
                *kept,
            ]

        zero = const(count.type, 0)
        enters = b.op("and", self.active, remains(zero))
        results = b.loop(UNBOUNDED, [enters, zero, *initial, *initial], step)
        b.emit("barrier", scope="cube")  # the last vote is read before another loop clears it
        return results[2 + len(initial) :]

    def _any(self, condition: Value, slot: Value, grid: Grid) -> Value:
        """Whether the condition holds in any unit of the cube.

        Trips vote in alternate slots, so that clearing one cannot race with reading the last.
        """
        b = self.b
        b.store(self.votes, slot, const(u32, 0), b.op("eq", b.position(grid, "unit", None), 0))
        b.emit("barrier", scope="cube")
        b.atomic("or", self.votes, slot, const(u32, 1), mask=condition)
        b.emit("barrier", scope="cube")
        return b.op("ne", b.load(self.votes, u32, slot), 0)
