"""Runs loops that lanes leave at different times, as along ragged rows or in searches.

    for p in range(n):                  while enough lanes have trips left:
        acc += v[s + p] * x[c[s + p]]       each loads a run of `v` and `c`; a block of masked trips
                                        for each lane with trips left: the rest, in scalar code

A run may reach past its row's end, but not past its tensor's. The few long rows among short ones
keep no lanes waiting. Each unit's trips keep their order.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.bounds import defined_in
from cubepy.analysis.dependence import LOADED, Dependence, ends_early
from cubepy.analysis.uses import backward_slice, operands_within
from cubepy.ir.facts import Argument
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.schedules import Schedule
from cubepy.ir.types import i32, i64, u64
from cubepy.schedule.nests.domain import position
from cubepy.schedule.nests.speculation import has_span, within_tensor
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.predication import Predicated

_SHORTEST_BLOCK, _LARGEST_BODY = 8, 40  # trips; operations
_MOST_IN_BLOCKS = 1 << 30  # trips, so that lanes can count them in 32 bits


def allows_blocks(schedule: Schedule) -> bool:
    """Whether uneven loops can run in blocks of `schedule.unroll` trips."""
    is_plain = schedule.units == 1 and not schedule.spread and not schedule.staging.depth
    return is_plain and schedule.unroll >= _SHORTEST_BLOCK and schedule.threads >= schedule.unroll


def uneven_loops(function: Function, dependence: Dependence, axis: int) -> dict[Op, list[Op]]:
    """Those that only read, each with the loads by which a lane walks along its own row."""
    found, affine = {}, Affine(32)
    for loop in (op for op in function.body.ops if op.name == "loop"):
        (body,), deciders, own = loop.regions, dependence.of_op(loop), defined_in([loop])
        if loop.args[0] is UNBOUNDED or not (deciders & LOADED and deciders >> axis & 1):
            continue
        if len(body.ops) > _LARGEST_BODY or not all(map(_only_reads, body.ops)):
            continue
        walks = [
            op
            for op in body.ops
            if op.name == "load" and has_span(op) and dependence.of(op.args[0]) >> axis & 1
            if [x for x in affine.of(op.args[0]).terms if x[0] in own] == [(body.params[0], 1)]
            if _follows_from_trip(loop, op.args[0])
        ]
        if walks:
            found[loop] = walks
    return found


def _only_reads(op: Op) -> bool:
    return not op.regions and bool(is_pure(op) or op.is_steady_load or op.attrs.get("redo"))


def _follows_from_trip(loop: Op, value: Value) -> bool:
    (body,) = loop.regions
    needed = backward_slice(body.ops, [value])
    return all(is_pure(op) and set(op.args).isdisjoint(body.params[1:]) for op in needed)


def run_in_blocks(
    function: Function, schedule: Schedule, arguments: tuple[Argument, ...]
) -> Function:
    found = (
        uneven_loops(function, Dependence(function), schedule.order[0])
        if allows_blocks(schedule)
        else {}
    )
    return (
        remove_dead_code(_Blocks(function, found, schedule, arguments).run()) if found else function
    )


class _Blocks(Predicated):
    def __init__(
        self,
        function: Function,
        found: dict[Op, list[Op]],
        schedule: Schedule,
        arguments: tuple[Argument, ...],
    ) -> None:
        super().__init__(function)
        self.found, self.arguments = found, arguments
        self.size, self.lanes = schedule.unroll, schedule.threads

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.found:
            return super().visit(op)
        b, (count, *initial) = self.b, self.args(op)
        count = b.op("max", b.cast(count, i64), 0)
        most = b.cast(b.op("min", count, _MOST_IN_BLOCKS), i32)
        # A block takes as long as so many lanes would in scalar code: longer, if it gathers.
        gathers = any(x.name == "load" and x not in self.found[op] for x in op.regions[0].ops)
        enough = max(self.lanes // (4 if gathers else 8), 1) + 1

        def block(number: Value, carried: list[Value]) -> list[Value]:
            going, done = carried[:2]
            first = b.op("mul", number, self.size)
            starts = self._starts(op, first)
            tests = [going, b.op("eq", done, first), b.op("lt", first, most)]
            for load, start in starts.items():
                ends = start, b.op("add", start, self.size - 1)
                tests += [within_tensor(b, self.arguments, load, end) for end in ends]
            active = b.all(tests)
            worth_it = b.op("le", enough, b.op("count_ones", self._votes(active)))

            def run() -> list[Value]:
                return self._block(op, first, most, active, starts, carried)

            return [worth_it, *b.if_(worth_it, run, lambda: carried)]

        blocks = const(i32, _MOST_IN_BLOCKS // self.size)
        going, done, *values = b.loop(blocks, [TRUE, const(i32, 0), *initial], block)
        done = b.cast(done, i64)
        waiting = self._votes(b.op("and", going, b.op("lt", done, count)))

        def one_lane(_: Value, carried: list[Value]) -> list[Value]:
            votes, *values = carried
            lane = b.cast(b.op("trailing_zeros", votes), i32)
            results = self._rest_of(op, lane, done, count, values)
            is_own = b.op("eq", b.cast(position(b, 0, "unit"), i32), lane)
            pairs = zip(results, values, strict=True)
            others = b.op("and", votes, b.op("sub", votes, 1))
            return [TRUE, others, *(b.op("select", is_own, new, old) for new, old in pairs)]

        lanes = b.cast(b.op("count_ones", waiting), i32)
        return b.loop(lanes, [waiting, *values], one_lane)[1:]

    def _votes(self, condition: Value) -> Value:
        return self.b.emit("plane_ballot", [condition], [u64])[0]

    def _of(self, lane: Value, value: Value) -> Value:
        return self.b.emit("plane_shuffle", [value, lane], [value.type])[0] if value.id else value

    def _starts(self, loop: Op, first: Value) -> dict[Op, Value]:
        """The index of each walking load on this trip."""
        (body,), walks = loop.regions, self.found[loop]
        self.values[body.params[0]] = self.b.cast(first, body.params[0].type)
        self.ops(backward_slice(body.ops, [load.args[0] for load in walks]))
        return {load: self.b.cast(self.get(load.args[0]), i32) for load in walks}

    def _block(
        self,
        loop: Op,
        first: Value,
        most: Value,
        active: Value,
        starts: dict[Op, Value],
        carried: list[Value],
    ) -> list[Value]:
        b, (body,), (going, done, *values) = self.b, loop.regions, carried
        runs, leader = {}, b.cast(b.op("trailing_zeros", self._votes(active)), i32)
        rows = {start: b.op("sub", start, first) for start in starts.values()}
        # Idle lanes load what a busy one does, which is quicker than to mask each lane's run.
        rows = {key: b.op("select", active, x, self._of(leader, x)) for key, x in rows.items()}
        for load, start in starts.items():
            indexes = (b.op("add", b.op("add", rows[start], first), n) for n in range(self.size))
            runs[load.result] = [b.load(load.buffer, load.result.type, x, TRUE) for x in indexes]
        left = b.op("select", active, b.op("sub", most, first), 0)
        for n in range(self.size):
            trip = b.cast(b.op("add", first, n), body.params[0].type)
            self.values.update(zip(body.params, [trip, *values], strict=True))
            self.values.update({value: run[n] for value, run in runs.items()})
            self.mask = b.op("and", b.op("lt", n, left), going if ends_early(loop) else TRUE)
            self.ops([op for op in body.ops if op not in starts])
            go_on, *later = map(self.get, body.yields)
            values = [b.op("select", self.mask, *pair) for pair in zip(later, values, strict=True)]
            going = b.op("and", going, b.op("or", go_on, b.op("not", self.mask)))
        self.mask = TRUE
        return [going, b.op("select", active, b.op("add", first, self.size), done), *values]

    def _rest_of(
        self, loop: Op, lane: Value, done: Value, count: Value, values: list[Value]
    ) -> list[Value]:
        """Every lane takes the one lane's values, so the back end makes scalar code."""
        b, (body,), own = self.b, loop.regions, defined_in([loop])
        of_lane = functools.partial(self._of, lane)
        used = [*(x for op in body.ops for x in operands_within(op)), *body.yields]
        outer = {x: self.get(x) for x in used if x.id and x not in own}
        self.values.update({old: of_lane(new) for old, new in outer.items()})
        first, left = of_lane(done), of_lane(b.op("sub", count, done))
        checks = [op for op in body.ops if op.name == "check"]

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            number = b.cast(b.op("add", first, number), body.params[0].type)
            self.values.update(zip(body.params, [number, *carried[1:]], strict=True))
            self.ops([op for op in body.ops if op not in checks])
            passed = b.all([carried[0], *(self.get(op.args[0]) for op in checks)])
            go_on, *later = map(self.get, body.yields)
            return [go_on, passed, *later]

        passed, *results = b.loop(left, [TRUE, *map(of_lane, values)], trip)
        if checks:
            b.emit("check", [passed, const(i64, 0), const(i64, 0)], redo=True)
        self.values.update(outer)
        return results
