"""What the rewrites that choose their own cubes share. They only change who runs each unit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cubepy.analysis.affine import Affine
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, Function, Op, Region, Value, undefined
from cubepy.ir.notes import Declined
from cubepy.ir.ops import OPS, Effect, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import guard_extent


def cooperation(function: Function) -> Op | None:
    """The first operation by which units depend on the cube or plane that they run in."""
    for op in function.walk():
        shares = "buffer" in op.attrs and op.buffer.space == "shared"
        if shares or op.name == "register" or OPS[op.name].effects & Effect.CONVERGENT:
            return op
    return None


def independent_units(function: Function) -> Function:
    """The function with its extent as a guard, and no position but the three absolute ones."""
    if op := cooperation(function):
        raise Declined("units cooperate here, so they must run in the cubes written", op)
    if function.grid.cluster != (1, 1, 1):
        raise Declined("the launch has clusters")
    for op in function.walk():
        if op.name in ("print", "breakpoint") or op.attrs.get("kind", "").startswith("cluster"):
            raise Declined("this shows which cube runs a unit, or when", op)
        if "buffer" in op.attrs and op.buffer.space == "local":
            raise Declined("each unit has memory of its own", op)
    return remove_dead_code(guard_extent(function, all_positions=True))


class Unit(Rewriter):
    """Copies the code of the unit at one place in the user's grid, after `independent_units`.

    Where `mask` is false the code has no effect, and its results are anything.
    """

    def __init__(
        self, function: Function, b: Builder, absolute: Sequence[Value], mask: Value = TRUE
    ) -> None:
        super().__init__(function, b)
        self.absolute, self.mask = absolute, mask

    def fork(self, mask: Value) -> Unit:
        """A plain copier that knows the values so far."""
        other = Unit(self.function, self.b, self.absolute, mask)
        other.values = dict(self.values)
        return other

    def visit(self, op: Op) -> Sequence[Value]:
        b, mask = self.b, self.mask
        if op.name == "position":
            return [self.absolute[op.attrs["axis"]]]
        if mask is TRUE or is_pure(op):
            return self.copy(op)
        if op.name in ("load", "store", "atomic"):
            index, own, *rest = self.args(op)
            return b.copy(op, [index, b.op("and", own, mask), *rest])
        self.mask = TRUE
        results = b.if_(
            mask, lambda: self.copy(op), lambda: [undefined(x.type) for x in op.results]
        )
        self.mask = mask
        return results

    def run_here(self) -> None:
        self.region(self.function.body)


class Together:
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


def loads_first(body: Region) -> tuple[list[Op], list[Op]]:
    """The loads that can start before any other work, with their indexes; and the rest."""
    early: list[Op] = []
    late: list[Op] = []
    waiting, written = set(body.params[1:]), False
    for op in body.ops:
        loads = op.name == "load" and (op.buffer.invariant or not written)
        indexes = is_pure(op) and not op.result.type.is_float
        if (loads or indexes) and waiting.isdisjoint(op.args):
            early.append(op)
        else:
            late.append(op)
            waiting.update(op.results)
            written |= not is_pure(op)
    return early, late


def global_accesses(ops: Sequence[Op]) -> list[Op]:
    inside = (inner for op in ops for inner in op.walk())
    return [op for op in inside if op.name in ("load", "store") and op.buffer.space == "global"]
