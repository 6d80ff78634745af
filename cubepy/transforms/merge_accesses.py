"""Makes one wide access of loads, or of stores, that touch an aligned run of items.

    a = load @x, 4i                    a, b, c, d = load @x, 4i, aligned
    b = load @x, 4i + 1  ...    ->

A merged load stands where the first one stood, and a merged store where the last one did. Loads of
one item become one load too.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from cubepy.analysis.affine import Affine
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.ops import Effect, effects, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.support.arithmetic import previous_power_of_two
from cubepy.transforms.dead_code import remove_dead_code

_Group = dict[int, Op]  # by the constant part of the index
_MOST_GROUPS = 128  # open at once; each access is compared with them all


def merge_accesses(function: Function) -> Function:
    return remove_dead_code(Merger(function).run())


class Merger(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.affine = {True: Affine(32), False: Affine(64)}
        self.runs: dict[Op, list[Op]] = {}  # by the one whose place the run takes
        self.absorbed: set[Op] = set()
        self.repeats: dict[Op, Op] = {}  # loads, and the earlier ones that they repeat

    def region(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        self._plan(region)
        return super().region(region, params)

    def _plan(self, region: Region) -> None:
        groups: dict[Hashable, _Group] = {}
        order = {op: n for n, op in enumerate(region.ops)}
        for op in region.ops:
            if is_pure(op):
                continue
            key, offset = self._place(op)
            if op.name == "load" and (earlier := groups.get(key, {}).get(offset)):
                self.repeats[op] = earlier
                continue
            if len(groups) > _MOST_GROUPS:
                self._split(groups.pop(next(iter(groups))), order)
            for other_key, group in [] if op.is_steady_load else list(groups.items()):
                if offset in group if other_key == key else _must_end(group, op):
                    self._split(groups.pop(other_key), order)
            if key:
                groups.setdefault(key, {})[offset] = op
        for group in groups.values():
            self._split(group, order)

    def _place(self, op: Op) -> tuple[Hashable, int]:
        if op.name not in ("load", "store") or len(op.moved) > 1:
            return None, 0
        if op.buffer.space not in ("global", "shared") or op.buffer.window_on:
            return None, 0
        form = self.affine[op.buffer.small].of(op.args[0])
        return (op.name, op.buffer, op.moved[0].type, op.args[1], form.terms), form.constant

    def _split(self, group: _Group, order: dict[Op, int]) -> None:
        """Cuts a group into the widest aligned runs."""
        for offset in sorted(group):
            if (op := group[offset]) in self.absorbed:
                continue
            available = next(n for n in itertools.count() if offset + n not in group)
            if (width := self.run_length(op, available)) > 1:
                run = [group[offset + n] for n in range(width)]
                self.absorbed.update(run)
                self.runs[(min if op.name == "load" else max)(run, key=order.__getitem__)] = run

    def run_length(self, first: Op, available: int) -> int:
        """How many to merge, of so many consecutive accesses."""
        most = min(WIDE_ACCESS, first.buffer.alignment) // first.moved[0].type.itemsize
        aligned = self.affine[first.buffer.small].multiple(first.args[0])
        return min(most, aligned, previous_power_of_two(available))

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.repeats:
            return [self.values[self.repeats[op].result]]
        if op not in self.absorbed:
            return self.copy(op)
        if run := self.runs.get(op):
            args = [self.b.op("sub", self.get(op.args[0]), run.index(op)), self.get(op.args[1])]
            args += [self.get(value) for member in run for value in member.args[2:]]
            loaded = [value for member in run for value in member.results]
            types = [value.type for value in loaded]
            results = self.b.emit(op.name, args, types, buffer=op.buffer, aligned=True)
            self.values.update(zip(loaded, results, strict=True))
        return [self.values[value] for value in op.results]


def _must_end(group: _Group, other: Op) -> bool:
    """Accesses marked as those of different {unit}s have no order to keep."""
    if not _must_keep_order(next(iter(group.values())), other):
        return False
    unit = other.attrs.get("unit")
    return unit is None or any(op.attrs.get("unit", unit) == unit for op in group.values())


def _must_keep_order(access: Op, other: Op) -> bool:
    if access.buffer.invariant and not any(op.name == "inline_ptx" for op in other.walk()):
        return False
    if access.name == "load" and other.name == "check":
        return False
    if other.name in ("load", "store"):
        overlap = access.buffer.may_overlap(other.buffer) or other.buffer.window_on is not None
        return overlap and not access.name == other.name == "load"
    return bool(effects(other) & (Effect.WRITES | Effect.READS | Effect.REPORTS))
