"""What each value depends on: which axes of the grid, which loops' trips, and which memory.

A value that does not depend on an axis is the same for all units along it, so they can share it.
"""

from __future__ import annotations

from collections.abc import Container

from cubepy.analysis.bounds import defined_in
from cubepy.ir.nodes import TRUE, Function, Op, Region, Value, deciders
from cubepy.ir.ops import is_pure

MOST_AXES = 8
AXES = (1 << MOST_AXES) - 1  # the low bits of a set, one for each axis
LOADED = 1 << MOST_AXES  # it comes from memory
MUTABLE = LOADED << 1  # that the kernel may also write
LOOPED = LOADED << 2  # it comes from the result of a loop
_FIRST_TRIP = LOADED << 3


class Dependence:
    """Inside a branch or loop, only the units that are in it together are compared."""

    def __init__(
        self, function: Function, by_any_position: bool = False, shared: Container[Value] = ()
    ) -> None:
        """With `by_any_position`, unit and cube positions count too, all as the first axis.

        The `shared` values are taken to be the same along every axis.
        """
        self._by_any_position, self._shared = by_any_position, shared
        loops = [op for op in function.walk() if op.name == "loop"]
        self.trip = {loop: _FIRST_TRIP << n for n, loop in enumerate(loops)}  # each loop's bit
        self._sets: dict[Value, int] = {}
        self._growing = True
        while self._growing:
            self._growing = False
            self._region(function.body)

    def of(self, *values: Value) -> int:
        found = 0
        for value in values:
            found |= self._sets.get(value, 0)
        return found

    def axes(self, *values: Value) -> int:
        return self.of(*values) & AXES

    def variables(self, *values: Value) -> int:
        """Axes and trips."""
        return self.of(*values) & ~(LOADED | MUTABLE | LOOPED)

    def of_op(self, op: Op) -> int:
        """For a branch or loop, that of the decision. Each unit makes its own atomics."""
        if op.regions:
            return self.of(*deciders(op)) | AXES * bool(op.attrs.get("units"))
        return self.of(*op.args, *op.results) | AXES * (op.name == "atomic")

    def _region(self, region: Region) -> None:
        sets = self._sets
        for op in region.ops:
            if op.name == "if":
                self._if(op)
            elif op.name == "loop":
                self._loop(op)
            elif op.results:
                found = self._own(op)
                for value in op.args if op.attrs.get("over") != "cube" else ():
                    found |= sets.get(value, 0)
                for value in op.results:
                    sets[value] = found & ~AXES if value in self._shared else found

    def _own(self, op: Op) -> int:
        if op.name == "position" and self._by_any_position:
            return int(op.attrs["kind"] != "count")
        if op.name == "position" and op.attrs["kind"] in ("absolute", "offset"):
            axis: int = op.attrs["axis"]
            return 1 << axis
        if "packed" in op.attrs:  # a copy of what depends on these axes
            return int(op.attrs["packed"]) | LOADED
        if op.name == "atomic" or (op.name == "load" and op.buffer.space == "local"):
            return AXES | LOADED | MUTABLE
        if op.name == "load":
            return LOADED if op.buffer.invariant else LOADED | MUTABLE
        return 0

    def _if(self, op: Op) -> None:
        then, otherwise = op.regions
        self._region(then)
        self._region(otherwise)
        for result, x, y in zip(op.results, then.yields, otherwise.yields, strict=True):
            self._sets[result] = self.of(op.args[0], x, y)

    def _loop(self, op: Op) -> None:
        (body,), sets, trip = op.regions, self._sets, self.trip[op]
        sets[body.params[0]] = trip
        for param, first in zip(body.params[1:], op.args[1:], strict=True):
            sets[param] = self.of(param, first) | trip
        self._region(body)
        for param, later, result in zip(body.params[1:], body.yields[1:], op.results, strict=True):
            if self.of(later) & ~sets[param]:
                sets[param] |= self.of(later)
                self._growing = True
            sets[result] = (self.of(param, *deciders(op)) | LOOPED) & ~trip


def ends_early(loop: Op) -> bool:
    return loop.regions[0].yields[0] is not TRUE


def changing_in(loop: Op, steady_loads: bool = False) -> set[Value]:
    """The loop's values that are not invariant. Loads count as changing, unless `steady_loads`."""
    changing = defined_in([loop])
    for op in loop.regions[0].ops:
        if (is_pure(op) or (steady_loads and op.is_steady_load)) and changing.isdisjoint(op.args):
            changing.difference_update(op.results)
    return changing


def known_ahead(loop: Op) -> list[Op]:
    """The operations of the body that need nothing from earlier trips, so can run before them.

    If the loop can end early, a load must be marked as safe on the trips that never come.
    """
    (body,), leaves = loop.regions, ends_early(loop)
    unknown, found = defined_in([loop]) - {body.params[0]}, []
    for op in body.ops:
        loads = op.is_steady_load and (not leaves or op.attrs.get("speculative"))
        if (loads or is_pure(op)) and unknown.isdisjoint(op.args):
            unknown.difference_update(op.results)
            found.append(op)
    return found
