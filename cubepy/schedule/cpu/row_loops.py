"""Finds row loops: those in which each unit walks along memory far from its neighbours'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.bounds import Box
from cubepy.analysis.steps import Steps
from cubepy.ir.builder import Builder
from cubepy.ir.facts import SHORTEST_ROW
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Region, Value
from cubepy.ir.notes import Declined
from cubepy.ir.rewriter import Rewriter
from cubepy.schedule.units import global_accesses
from cubepy.transforms.counted_loops import count_loops
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.invariants import hoist_invariants, hold_in_registers
from cubepy.transforms.positions import used_axes
from cubepy.transforms.versioning import Forecast

_LARGEST_BODY = 400  # operations


class CountedLoops:
    """Takes what `independent_units` gives. `clean` is what runs where `forecast`'s test passes."""

    def __init__(self, function: Function) -> None:
        self.function = function
        function = count_loops(function)
        self.loops = [op for op in function.walk() if op.name == "loop"]
        self.forecast = Forecast(
            function.grid, function.body.ops, (), self._guards_every_loop, reads=True
        )
        clean = hold_in_registers(hoist_invariants(self.forecast.cleaned(function)))
        self.clean = _out_of_branches(clean)

    def _guards_every_loop(self, op: Op) -> bool | None:
        """Units that fail the test run slowly, so they must have no loop to run."""
        if op.name != "if":
            return None
        held = [sum(inner.name == "loop" for inner in arm.walk()) for arm in op.regions]
        return held[0] > 0 if len(self.loops) in held else None


def _out_of_branches(function: Function) -> Function:
    """Computes ahead the results of branches that the arguments alone decide.

    A masked thread skips branches, but needs the same counts as the others to meet their barriers.
    """
    trial = Box.of_all_units(Builder(), function)
    merged = (value for op in function.walk() if op.name == "if" for value in op.results)
    common = [value for value in merged if trial.fixed(value) is not None]
    return remove_dead_code(_Ahead(function, common).run()) if common else function


class _Ahead(Rewriter):
    def __init__(self, function: Function, values: Sequence[Value]) -> None:
        super().__init__(function)
        box = Box.of_all_units(self.b, function)
        self.ahead = {value: box.fixed(value) for value in values}

    def visit(self, op: Op) -> Sequence[Value]:
        pairs = zip(op.results, self.copy(op), strict=True)
        return [self.ahead.get(old) or new for old, new in pairs]


class Rows:
    LINE = "row"

    def __init__(self, counted: CountedLoops) -> None:
        self.function, self.forecast, self.clean = counted.function, counted.forecast, counted.clean
        self.across = Steps.along_axis(self.clean, 0)
        self.loops: dict[Op, Steps] = {}
        self._find(self.clean.body)
        if not self.loops:
            raise Declined("no loop has each unit walk a long row of its own", *counted.loops[:1])
        self.owner = {op: loop for loop in self.loops for op in loop.walk()}
        for loop in self.loops:
            self._check(loop)
        repeated = {x for op in self.clean.walk() if op.name == "loop" for x in op.walk()}
        for op in self.clean.walk():
            if op.name == "check" and (op in repeated or "assumed" in op.attrs):
                raise Declined("this cannot be checked ahead of the loop", op)

    def _find(self, region: Region) -> None:
        for op in region.ops:
            known = len(self.loops)
            for inner in op.regions:
                self._find(inner)
            if op.name != "loop" or len(self.loops) > known:
                continue
            steps, trips = Steps.along_trips(op), integer(op.args[0])
            if self.walks(op, steps) and (trips is None or trips >= SHORTEST_ROW):
                self.loops[op] = steps

    def walks(self, loop: Op, steps: Steps) -> list[Op]:
        """The accesses that go along the unit's own row."""
        return [op for op in global_accesses([loop]) if steps.of(op) == 1 and self._far_apart(op)]

    def _far_apart(self, access: Op) -> bool:
        if (pitch := self.across.of(access)) is not None:
            return abs(pitch) >= SHORTEST_ROW
        # With a quotient and no remainder in the index, neighbours share one row.
        made_by, pending = set(), [access.args[0]]
        for value in pending:
            if value in self.across.moving and value.op and len(pending) < 64:
                made_by.add(value.op.name)
                pending += value.op.args
        shared = made_by & {"floordiv", "shr"} and not made_by & {"mod", "and"}
        return not shared and not self.side_by_side(access)

    def side_by_side(self, access: Op) -> bool:
        for term, factor in Affine(32).of(access.args[0]).terms:
            name = term.op.name if term.op and term in self.across.moving else None
            if abs(factor) == 1 and name in ("position", "mod", "and"):
                return True
        return False

    def _check(self, loop: Op) -> None:
        if loop.args[0] is UNBOUNDED or loop.regions[0].yields[0] is not TRUE:
            raise Declined("the loop can end early", loop)
        if self.everywhere(Builder(), loop.args[0]) is None:
            raise Declined("the number of trips is not the same for all units", loop)
        if sum(1 for _ in loop.walk()) > _LARGEST_BODY:
            raise Declined("the loop is too large to copy", loop)
        self.check_accesses(loop)

    def check_accesses(self, loop: Op) -> None:
        for op in global_accesses([loop]):
            if self.side_by_side(op) and self.loops[loop].of(op) not in (0, 1, -1):
                raise Declined("neighbouring units already touch neighbouring items here", op)

    def reused(self, walks: Sequence[Op]) -> Op | None:
        """An access to a row that units along another axis read too, as in a matrix product."""
        others = [Steps.along_axis(self.clean, axis) for axis in used_axes(self.function.grid)[1:]]
        return next(
            (op for op in walks for steps in others if op.args[0] not in steps.moving), None
        )

    def check_own_rows(self) -> None:
        for loop, steps in self.loops.items():
            if op := self.reused(self.walks(loop, steps)):
                raise Declined("units along another axis read this row too", op)

    def changing_accesses(self) -> list[Op]:
        return [op for op in self.clean.walk() if "buffer" in op.attrs and not op.buffer.invariant]

    def check_writes(self) -> None:
        """Lanes that share a row have no order, so each item must stay with one of them."""
        depth = Counter(x for op in self.clean.walk() if op.name == "loop" for x in op.walk())
        affine, accesses = Affine(64), self.changing_accesses()

        def place(op: Op) -> Hashable:
            """Equal for accesses that give each lane the same items; None outside the row loops."""
            if (loop := self.owner.get(op)) is None:
                return None
            form, trip = affine.of(op.args[0]), loop.regions[0].params[0]
            terms = frozenset(
                (None if term is trip else term, factor) for term, factor in form.terms
            )
            return op.buffer, op.moved[0].type, terms, form.constant, loop.args[0]

        for write in (op for op in accesses if op.name != "load"):
            if loop := self.owner.get(write):
                if write.name == "atomic" or depth[write] > 1 or not self.moves_on(loop, write):
                    raise Declined("several trips may write the same item", write)
            for other in accesses:
                if other.buffer.may_overlap(write.buffer) and place(other) != place(write):
                    raise Declined("this may touch an item that another thread would write", other)

    def moves_on(self, loop: Op, access: Op) -> bool:
        """Whether each trip has another item, in the units that pass the test."""
        return bool(self.loops[loop].of(access))

    def everywhere(self, b: Builder, value: Value) -> Value | None:
        """A value of `clean`, if the arguments alone decide it."""
        return Box.of_all_units(b, self.clean).fixed(value)

    def test(self, b: Builder, absolute: Sequence[Value]) -> Value:
        return self.forecast.test(b, {axis: (at, at) for axis, at in enumerate(absolute)})
