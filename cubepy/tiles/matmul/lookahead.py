"""Works out which tiles a later trip of a loop will load, so that they can be fetched early.

It takes the backward slice of the loads' indexes and conditions: the counters, branches and scalar
loads that they depend on. A second copy of that slice then runs some trips ahead of the loop. So
any loop will do, and not only `for k in range(n)`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, UNBOUNDED, Op, Region, Value
from cubepy.ir.ops import is_pure

Request = tuple[Value, list[Value]]  # whether a trip makes the load, and its scalars


class Lookahead:
    def __init__(self, loop: Op) -> None:
        self.loop, self.body = loop, loop.regions[0]
        self.loads: dict[Op, Sequence[Value]] = {}  # with the scalars that locate each
        # For the operations outside inner loops: the conditions under which a trip runs them.
        self._guards: dict[Op, list[tuple[Value, bool]]] = {}
        self._find_guards(self.body, [])
        self._inside = {*self.body.params, *(v for op in self._guards for v in op.results)}
        self._next_values = dict(zip(self.body.params[1:], self.body.yields[1:], strict=True))
        self._needed: set[Value] = set()

    def _find_guards(self, region: Region, guards: list[tuple[Value, bool]]) -> None:
        for op in region.ops:
            self._guards[op] = guards
            for arm, truth in (
                zip(op.regions, (True, False), strict=True) if op.name == "if" else ()
            ):
                self._find_guards(arm, [*guards, (op.args[0], truth)])

    def _conditions(self, op: Op) -> list[Value]:
        return [condition for condition, _ in self._guards[op]]

    def follow(self, load: Op, scalars: Sequence[Value] | None = None) -> bool:
        """Adds a load to the slice. False if it depends on a tile, or on memory that can change."""
        needed, scalars = set(self._needed), load.args[1:] if scalars is None else scalars
        pending = [self.body.yields[0], *self._conditions(load), *scalars]
        for value in pending:
            if value in needed or value not in self._inside:
                continue
            needed.add(value)
            if (op := value.op) is None:
                pending += [self._next_values[value]] if value in self._next_values else []
            elif op.name == "if":
                pending += [op.args[0], *_arms(op, value)]
            elif op.is_steady_load:
                pending += [*op.args, *self._conditions(op)]
            elif is_pure(op) and not op.name.startswith("tile_"):
                pending += op.args
            else:
                return False
        self._needed = needed
        self.loads[load] = scalars
        return True

    @property
    def _carried(self) -> list[Value]:
        return [param for param in self._next_values if param in self._needed]

    def start(self, outer: Callable[[Value], Value]) -> list[Value]:
        """The state before the first trip: whether the loop goes on, then the carried values.

        `outer` gives the lowered value for one that is defined outside the loop.
        """
        first = dict(zip(self._next_values, self.loop.args[1:], strict=True))
        return [TRUE, *(outer(first[param]) for param in self._carried)]

    def advance(
        self, b: Builder, outer: Callable[[Value], Value], number: Value, state: Sequence[Value]
    ) -> tuple[list[Request], list[Value]]:
        """What trip `number` asks of each load, and the state after it."""
        count, (runs, *carried) = self.loop.args[0], state
        if count is not UNBOUNDED:
            runs = b.op("and", runs, b.op("lt", number, outer(count)))
        known = dict(zip([self.body.params[0], *self._carried], [number, *carried], strict=True))

        def reached(op: Op) -> Value:
            guards = self._guards[op]
            return b.all([runs, *(get(x) if truth else b.op("not", get(x)) for x, truth in guards)])

        def get(value: Value) -> Value:
            if value not in self._inside:
                return outer(value)
            if value not in known:
                known[value] = compute(value)
            return known[value]

        def compute(value: Value) -> Value:
            op = value.op
            assert op
            if op.name == "if":
                return b.op("select", get(op.args[0]), *map(get, _arms(op, value)))
            args = [get(arg) for arg in op.args]
            if op.name == "load":
                args[1] = b.op("and", args[1], reached(op))
            if op.name == "position":
                return outer(value)
            return b.copy(op, args)[op.results.index(value)]

        requests = [(reached(load), [*map(get, own)]) for load, own in self.loads.items()]
        go_on = b.op("and", state[0], get(self.body.yields[0]))
        return requests, [go_on, *(get(self._next_values[param]) for param in self._carried)]


def _arms(branch: Op, result: Value) -> list[Value]:
    return [arm.yields[branch.results.index(result)] for arm in branch.regions]
