"""Runs several units in one thread, one operation at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cubepy.analysis.affine import Affine
from cubepy.ir.nodes import Op, Region, Value
from cubepy.schedule.units import Unit


class SideBySide:
    """Runs several units, one operation at a time. Lists hold each value of every unit in turn."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.units, self.b = units, units[0].b

    def get(self, values: Sequence[Value]) -> list[Value]:
        return [unit.get(value) for value in values for unit in self.units]

    def deal(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for n, unit in enumerate(self.units):
            unit.values.update(zip(old, new[n :: len(self.units)], strict=True))

    def region(self, region: Region) -> list[Value]:
        self.ops(region.ops)
        return self.get(region.yields)

    def ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.b.location = op.location
            agree = bool(op.regions) and len(set(self.get(op.args[:1]))) == 1
            if agree and op.name == "if":
                self.deal(op.results, self._branch(op))
            elif agree and not op.regions[0].yields[0].id:
                self.deal(op.results, self.loop(op))
            else:
                for unit in self._by_run(op) if op.name == "store" else self.units:
                    unit.ops([op])

    def _branch(self, op: Op) -> list[Value]:
        then, otherwise = (partial(self.region, arm) for arm in op.regions)
        return self.b.if_(self.units[0].get(op.args[0]), then, otherwise, **op.attrs)

    def loop(self, op: Op) -> list[Value]:
        count, initial = self.units[0].get(op.args[0]), self.get(op.args[1:])
        return self.b.loop(count, initial, partial(self.trip, op), **op.attrs)

    def trip(self, loop: Op, number: Value, carried: list[Value]) -> list[Value]:
        (body,), units = loop.regions, len(self.units)
        self.deal(body.params, [number] * units + carried)
        return self.region(body)[units - 1 :]

    def _by_run(self, store: Op) -> list[Unit]:
        """Units in an order that puts their neighbouring stores next to one another."""
        affine = Affine(32)
        runs: dict[object, list[Unit]] = {}
        for unit in self.units:
            runs.setdefault(affine.of(unit.get(store.args[0])).terms, []).append(unit)
        return [unit for run in runs.values() for unit in run]
