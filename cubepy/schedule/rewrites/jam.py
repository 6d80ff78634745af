"""Unroll-and-jam: runs a thread's block of units side by side, one operation at a time.

    for k in range(n):                      for k in range(n):
        acc += a[i, k] * b[k, j]    ->          a0, a1, b0, b1 = a[i, k], a[i + 1, k], b[k, j], ...
                                                acc00 += a0 * b0;  acc01 += a0 * b1;  ...

An operation is copied once for each combination of the axes that it depends on. Each unit keeps
its own order, so arguments may overlap. Units that may disagree on a branch or loop each get a
copy of it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from cubepy.analysis.dependence import AXES, Dependence
from cubepy.analysis.reductions import identity
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Function, Op, Region, Value
from cubepy.ir.types import BOOL
from cubepy.mapping.groups import joined_as
from cubepy.schedule.nests import atomics
from cubepy.schedule.nests.checks import is_commit
from cubepy.schedule.rewrites.cubes import Cube
from cubepy.schedule.rewrites.indexes import Indexes
from cubepy.schedule.rewrites.parts import Parts
from cubepy.schedule.rewrites.tickets import take_tickets

# A unit of the thread is a number with a field for each axis: which of the thread's offsets it has.
_FIELD = 8
Units = tuple[int, ...]


def unroll_and_jam(function: Function, cube: Cube) -> Value:
    """Appends the code at the cube's builder. Gives whether it ran to its end: see `checks`."""
    return _Jam(function, cube).run()


@functools.cache
def _fields(axes: int) -> int:
    return sum((1 << _FIELD) - 1 << n * _FIELD for n in range(axes.bit_length()) if axes >> n & 1)


@functools.lru_cache(1024)
def _distinct(units: Units, axes: int) -> Units:
    """One unit for each combination of these axes, with 0 in its other fields."""
    return tuple(dict.fromkeys(unit & _fields(axes) for unit in units))


def _agreeing(cube: Cube, units_cooperate: bool) -> int:
    """The group of threads that must all restart if one fails a check, as bits of their numbers.

    It is one thread, a plane or the cube. Only the last needs a barrier.
    """
    in_cube = cube.schedule.threads - 1
    in_plane = in_cube & cube.groups.plane - 1
    needed = in_cube if units_cooperate else cube.lane_bits
    return next(bits for bits in (0, in_plane, in_cube) if needed <= bits)


class _Jam:
    def __init__(self, function: Function, cube: Cube) -> None:
        self.function, self.cube, self.b = function, cube, cube.b
        self.dependence = dependence = Dependence(function)
        self.offsets = [axis.offsets for axis in cube.schedule.axes]
        self.jammed = sum(1 << n for n, offsets in enumerate(self.offsets) if len(offsets) > 1)
        self.values: dict[tuple[Value, int], Value] = {}
        self.passing: Value = TRUE  # no {redo} check has failed in this thread
        self.combined = atomics.combinable(function, dependence, cube.schedule.wide_axes)
        self.counters = atomics.counters(function, dependence, cube.target)
        meet = any(op.name == "barrier" and not is_commit(op) for op in function.walk())
        if cube.target.has("simd"):  # its back end combines atomics, and its lanes stay together
            self.combined, meet = {}, True
        # Of the cubes that share a loop, only one may run its units as written.
        is_shared, self.done_on_failure = cube.schedule.parts > 1, cube.is_later_part
        self.agreeing = _agreeing(cube, bool(self.combined or self.counters or meet or is_shared))
        self.indexes, self.in_cube = Indexes(cube), cube.schedule.threads - 1

    def run(self) -> Value:
        choices = itertools.product(*(range(len(offsets)) for offsets in self.offsets[::-1]))
        units = tuple(sum(x << n * _FIELD for n, x in enumerate(unit[::-1])) for unit in choices)
        return self._top(self.function.body.ops, units)

    def _top(self, ops: Sequence[Op], units: Units) -> Value:
        """What follows a commit runs only if the checks before it passed."""
        b, cube = self.b, self.cube
        stop = next((n for n, op in enumerate(ops) if is_commit(op) or self._joins_cubes(op)), None)
        self._ops(ops[:stop], units)
        if stop is None:
            return TRUE
        rest = functools.partial(self._top, ops[stop + 1 :], units)
        if not is_commit(ops[stop]):
            return self._join_cubes(ops[stop], units, rest)
        passed, self.passing, done = self.passing, TRUE, self.done_on_failure
        if passed is not TRUE:
            passed = cube.groups.all(passed, self.agreeing)
            passed = self._uniform(passed) if self.agreeing == self.in_cube else passed
        return b.if_(passed, lambda: [rest()], lambda: [done])[0]

    def _joins_cubes(self, op: Op) -> bool:
        return op.attrs.get("over") == "lanes" and self.cube.schedule.parts > 1

    def _join_cubes(self, op: Op, units: Units, rest: Callable[[], Value]) -> Value:
        """The last cube of a group takes over the others' results, and their failed checks."""
        b, cube, each = self.b, self.cube, self._each(op.results, units)
        kinds = [op.attrs["kinds"][n] for n, _ in each] + ["and"] * (self.passing is not TRUE)
        values = [*(self.get(op.args[n], unit) for n, unit in each), self.passing][: len(kinds)]
        parts = Parts(cube, cube.groups.join(kinds, values, cube.lane_bits))

        def go_on() -> list[Value]:
            joined = [*parts.joined(kinds), TRUE]
            self.values.update(zip(((op.results[n], x) for n, x in each), joined, strict=False))
            self.passing, self.done_on_failure = joined[len(each)], FALSE
            return [rest()]

        return b.if_(self._uniform(parts.arrive()), go_on, lambda: [TRUE])[0]

    def get(self, value: Value, unit: int) -> Value:
        if not value.id:
            return value
        return self.b.known(self.values[value, unit & _fields(self.dependence.axes(value))])

    def _each(self, values: Sequence[Value], units: Units) -> list[tuple[int, int]]:
        """Which value, and for which unit, each copy of these values is."""
        axes = self.dependence.axes
        return [(n, unit) for n, x in enumerate(values) for unit in _distinct(units, axes(x))]

    def _ops(self, ops: Sequence[Op], units: Units) -> None:
        for op in ops:
            self.b.location = op.location or self.b.location
            copies = _distinct(units, self.dependence.of_op(op) & AXES)
            if op.regions:
                fields = _fields(self.dependence.of_op(op) & AXES)
                for key in copies:
                    self._structure(op, tuple(unit for unit in units if unit & fields == key))
            elif "over" in op.attrs:
                self._join(op, units)
            elif op in self.combined:
                self._combine(op, units)
            elif op in self.counters:
                index, masks = self.get(op.args[0], 0), [self.get(op.args[1], x) for x in copies]
                tickets = take_tickets(self.cube.groups, op, index, masks)
                self.values.update(zip(((op.result, x) for x in copies), tickets, strict=True))
            else:
                self._copy(op, copies)

    def _copy(self, op: Op, units: Units) -> None:
        b, copies = self.b, []
        for unit in units:
            args = self.indexes.normalised(op, [self.get(arg, unit) for arg in op.args])
            copies.append((unit, args))
        depends = self.dependence.of_op(op)
        is_own = "buffer" in op.attrs and op.buffer.space == "global" and not op.buffer.invariant
        is_own = is_own and not op.attrs.get("cooperative") and not self.jammed & ~depends
        results: Sequence[Value]
        for unit, args in copies:
            if op.name == "position":
                axis = op.attrs["axis"]
                offset = self.offsets[axis][unit >> axis * _FIELD & (1 << _FIELD) - 1]
                results = [self.cube.position(op.attrs["kind"], axis, offset)]
            elif op.attrs.get("redo"):
                self.passing, results = b.op("and", self.passing, args[0]), []
            elif op.name in ("load", "store") and len(op.moved) == 1:
                results = _plain_access(self.cube, op, args, {"unit": unit} if is_own else {})
            else:
                results = self.indexes.shared_division(op, args) or b.copy(op, args)
            for old, new in zip(op.results, results, strict=True):
                self.values[old, unit] = new

    def _structure(self, op: Op, units: Units) -> None:
        """The units agree on the branch or loop. It carries `passing` as a last value."""
        b, decider, before = self.b, self.get(op.args[0], units[0]), self.passing
        results = self._each(op.results, units)

        def run(region: Region, passing: Value) -> list[Value]:
            self.passing = passing
            self._ops(region.ops, units)
            yields = region.yields[op.name == "loop" :]
            return [*(self.get(yields[n], unit) for n, unit in results), self.passing]

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            (body,), axes = op.regions, self.dependence.axes
            self.values[body.params[0], 0] = number
            for (n, unit), value in zip(results, carried, strict=False):
                self.values[body.params[n + 1], unit & _fields(axes(body.params[n + 1]))] = value
            later = run(body, carried[-1] if checks else before)
            go_on = self.get(body.yields[0], units[0])
            if op.args[0] is UNBOUNDED:  # it must not run for ever on what a failed check left
                go_on = b.op("and", go_on, self.passing)
            return [go_on, *later[: len(carried)]]

        checks = any(inner.attrs.get("redo") for inner in op.walk())
        attrs = {key: op.attrs[key] for key in ("units", "rare") if key in op.attrs}
        if op.name == "if":
            arms = (lambda arm=arm: run(arm, before)[: len(results) + checks] for arm in op.regions)
            found = b.if_(decider, *arms, **attrs)
        else:
            initial = [self.get(op.args[n + 1], unit) for n, unit in results]
            found = b.loop(decider, initial + [before] * checks, trip, **attrs)
        self.passing = found[-1] if checks else before
        for (n, unit), value in zip(results, found, strict=False):
            self.values[op.results[n], unit] = value

    def _over_cube(self, kind: str, values: Sequence[Value]) -> Value:
        own = functools.reduce(functools.partial(self.b.op, kind), values)
        groups, bits = self.cube.groups, self.in_cube
        if own.type is BOOL:  # whether any
            return self.b.op("not", self._uniform(groups.all(self.b.op("not", own), bits)))
        return self._uniform(groups.join([kind], [own], bits)[0])

    def _uniform(self, value: Value) -> Value:
        """Marks what the whole cube has agreed on, so that it can guard barriers at no cost."""
        if self.cube.target.has("simd"):
            return value
        word = self.b.cast(value, joined_as(value.type))
        return self.b.cast(self.b.op("opaque", word, uniform=True), value.type)

    def _join(self, op: Op, units: Units) -> None:
        """A reduction {over} the cube, from `stage`, or over a unit's lanes, from `spread`."""
        if op.attrs["over"] == "cube":
            values = [self.get(op.args[0], unit) for _, unit in self._each(op.args, units)]
            self.values[op.result, 0] = self._over_cube(op.attrs["kind"], values)
            return
        each = self._each(op.results, units)
        kinds = [op.attrs["kinds"][n] for n, _ in each]
        values = [self.get(op.args[n], unit) for n, unit in each]
        joined = self.cube.groups.join(kinds, values, self.cube.lane_bits)
        self.values.update(zip(((op.results[n], unit) for n, unit in each), joined, strict=True))

    def _combine(self, op: Op, units: Units) -> None:
        """One atomic for each item, from the first of the threads whose units share it."""
        b, cube, kind, shared = self.b, self.cube, op.attrs["kind"], self.combined[op]
        totals: dict[int, Value] = {}
        for unit in units:
            mask, term = (self.get(arg, unit) for arg in op.args[1:])
            term = b.op("select", mask, term, identity(kind, term.type))
            item = unit & ~_fields(shared)
            totals[item] = b.op(kind, totals[item], term) if item in totals else term
        bits = sum(bits for n, bits in enumerate(cube.thread_bits) if shared >> n & 1)
        joined = cube.groups.join([kind] * len(totals), [*totals.values()], bits)
        first = b.op("eq", b.op("and", cube.thread, bits), 0)
        for unit, total in zip(totals, joined, strict=True):
            atomics.flush(b, op, self.get(op.args[0], unit), total, first)


def _plain_access(cube: Cube, op: Op, args: list[Value], marks: dict[str, int]) -> list[Value]:
    """With `marks`, in place of those that were for the scheduler."""
    if op.name == "load":
        return [cube.b.load(op.buffer, op.result.type, args[0], args[1], **marks)]
    if args[1] is not FALSE:
        cube.b.emit("store", args, buffer=op.buffer, **marks)
    return []
