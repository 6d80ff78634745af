"""Makes one atomic for a whole cube, where each unit takes a ticket from a counter.

    for each round:                             for each round: wanted += x[i] > 0
        if x[i] > 0:                    ->      next = atomic_add(count, 0, wanted)
            out[atomic_add(count, 0, 1)] = ...  for each round:
                                                    if x[i] > 0: out[next] = ...;  next += 1

Cores that shared the counter for each item would spend their time passing its cache line around.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.analysis.dependence import MUTABLE, Dependence
from cubepy.analysis.uses import backward_slice
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value, const, undefined
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import i32
from cubepy.schedule.cpu.pack import copy_for_first_unit
from cubepy.schedule.nests.atomics import counters
from cubepy.schedule.rewrites.cubes import Cube
from cubepy.transforms.dead_code import remove_dead_code

_FIRST = const(i32, 0)


def reservable(function: Function, dependence: Dependence, target: Target) -> Op | None:
    """A counter's atomic, if nothing that the kernel writes decides which units reach it."""
    # A round that is given up, and run again as written, would take its tickets twice.
    if any(op.attrs.get("redo") for op in function.walk()):
        return None
    for op in counters(function, dependence, target):
        needed = [x for top in backward_slice(function.body.ops, op.args) for x in top.walk()]
        acts = any(x.name in ("store", "atomic", "check") for x in needed)
        if not (acts or dependence.of(*op.args) & MUTABLE):
            return op
    return None


class Tickets:
    """For one version of a unit's code, and the atomic in it that `reservable` gives."""

    def __init__(self, function: Function, atomic: Op) -> None:
        self.function, self.atomic = function, atomic
        self.next = Buffer("ticket", "shared", atomic.result.type, 1, written=True, filled=True)

    def reserve(self, cube: Cube, first: Value, rounds: Value) -> None:
        """Appends the counting and the one atomic, for so many rounds from `first` on."""
        b, atomic, dtype = cube.b, self.atomic, self.atomic.result.type

        def count(trip: Value, carried: list[Value]) -> list[Value]:
            cube.start_round(b.op("add", first, trip))
            (mask,) = copy_for_first_unit(self._giving(atomic.args[1]), cube)
            return [TRUE, b.op("add", carried[0], b.op("select", mask, atomic.args[2], 0))]

        wanted = b.loop(rounds, [const(dtype, 0)], count, most=cube.schedule.rounds)
        (total,) = cube.groups.join(["add"], wanted, cube.schedule.threads - 1)
        (index,) = copy_for_first_unit(self._giving(atomic.args[0]), cube)
        takes = b.op("and", b.op("eq", cube.thread, 0), b.op("ne", total, 0))
        b.store(self.next, _FIRST, b.atomic("add", atomic.buffer, index, total, mask=takes), takes)

    def _giving(self, value: Value) -> Function:
        """The part of the unit's code that computes this value, as a function that yields it."""
        b = Builder()
        copier = Rewriter(self.function, b)
        copier.ops(backward_slice(self.function.body.ops, [value]))
        b.region.yields = [copier.get(value)]
        return dataclasses.replace(self.function, body=b.region)

    def taker(self) -> Function:
        """The unit's code, which takes its ticket from the cube."""
        return remove_dead_code(_Taker(self).run())


class _Taker(Rewriter):
    def __init__(self, tickets: Tickets) -> None:
        super().__init__(tickets.function)
        self.tickets, self.takes = tickets, False

    def body(self) -> list[Value]:
        """The rest is under a branch again, so that planes which take no ticket can skip it."""
        ops, atomic = self.function.body.ops, self.tickets.atomic
        place = ops.index(atomic)
        self.ops(ops[:place])
        self._split(self.get(atomic.args[1]), ops[place:])
        return []

    def _split(self, mask: Value, ops: Sequence[Op]) -> None:
        def rest(takes: bool) -> None:
            self.takes = takes
            self.ops(ops)

        def taking() -> None:
            rest(True)

        def idle() -> None:
            rest(False)

        if both := mask.made_by("and"):  # an edge's mask, and the kernel's own
            first, second = both.args
            self.b.if_(second, lambda: self.b.if_(first, taking, idle), idle)
        else:
            self.b.if_(mask, taking, idle)

    def visit(self, op: Op) -> Sequence[Value]:
        if op is not self.tickets.atomic:
            return self.copy(op)
        if not self.takes:
            return [undefined(op.result.type)]
        return [self.b.atomic("add", self.tickets.next, _FIRST, op.args[2])]
