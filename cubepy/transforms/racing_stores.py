"""Refuses a store by which every unit puts a value of its own in one item.

top[0] = max(top[0], x[ABSOLUTE_POS])       # all but one of the units' results would be lost
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from cubepy.errors import CompileError
from cubepy.ir.facts import Grid, Slot
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Region, Value, merged_values
from cubepy.ir.ops import OPS, Effect, is_pure
from cubepy.ir.types import i64
from cubepy.ir.updates import Premise, PremiseTest

_ATOMICS = ("add", "sub", "min", "max", "fmin", "fmax", "and", "or", "xor")
Trips = tuple[Value, ...]  # the trip numbers of the loops around an operation
Sources = dict[Value, tuple[Value, ...]]  # for each value that a loop carries


def refuse_racing_stores(function: Function, holds: PremiseTest | None) -> list[Premise]:
    """Gives the premises under which such stores are harmless, as in a launch of one unit."""
    premises: list[Premise] = []
    carried: Sources = {}
    seen: set[Value] = set()  # stores often share their inputs
    for store, trips in _unconditional_stores(function.body, ()):
        if not is_one_item(store.args[0], trips):
            continue
        carried = carried or {
            value: sources
            for op in function.walk()
            if op.name == "loop"
            for value, sources in merged_values(op)
        }
        for op in _inputs(store.args[2], carried, seen):
            if op.name in ("position", "register") and _is_position(op):
                needed = _premises_of_one_value(function.grid, op)
                if needed is None or (holds and not all(map(holds, needed))):
                    raise _refusal(store)
                premises += needed
    return premises


def is_one_item(index: Value, trips: Container[Value] = ()) -> bool:
    """Whether all units are sure to agree on an index, given that they agree on `trips`."""
    pending, seen = [index], set()
    while pending:
        value = pending.pop()
        if (op := value.op) is None:
            if value.id and value not in trips:
                return False
        elif op not in seen:
            seen.add(op)
            if not (is_pure(op) or op.is_steady_load) or _is_position(op):
                return False
            pending += op.args
    return True


def _is_position(op: Op) -> bool:
    kind = op.attrs.get("kind") if op.name in ("position", "register") else None
    return kind not in (None, "count", "plane_dim")


def _unconditional_stores(region: Region, trips: Trips) -> Iterator[tuple[Op, Trips]]:
    """Those in loops too, where all units make the same trips."""
    for op in region.ops:
        if op.name == "store" and op.buffer.space == "global" and "update" not in op.attrs:
            yield op, trips
        elif op.name == "loop" and op.args[0] is not UNBOUNDED:
            (body,) = op.regions
            if body.yields[0] is TRUE and is_one_item(op.args[0], trips):
                yield from _unconditional_stores(body, (*trips, body.params[0]))


def _inputs(value: Value, carried: Sources, seen: set[Value]) -> Iterator[Op]:
    """The operations that a value comes from, short of those whose result a plane may share."""
    pending = [value]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        pending += carried.get(value, ())
        if (op := value.op) is None or OPS[op.name].effects & Effect.CONVERGENT:
            continue
        yield op
        if op.name == "if":
            pending += [arm.yields[op.results.index(value)] for arm in op.regions]
        pending += op.args[:1] if op.regions or op.name == "load" else op.args


def _premises_of_one_value(grid: Grid, position: Op) -> list[Premise] | None:
    """Under which every unit has the same value of a position; None if no launch will do."""
    kind, own = position.attrs["kind"], position.attrs.get("axis")
    premises: list[Premise] = []
    if kind == "plane":  # a cube may well be one plane
        return premises
    for axis in range(3) if own is None else (own,):
        if kind != "cube" and grid.dim[axis] > 1:
            if not grid.exact:
                return None
            premises.append(("le", Slot("extent", i64, axis=axis), 1))
        elif kind in ("cube", "absolute") and axis < grid.rank:
            premises.append(("le", Slot("count", i64, axis=axis), 1))
    return premises


def _refusal(store: Op) -> CompileError:
    name, op = store.buffer.name, store.args[2].op
    while op and op.name == "cast":
        op = op.args[0].op
    is_update = any(
        x.name == "load" and x.buffer is store.buffer for x in _inputs(store.args[2], {}, set())
    )
    kind = op.name if op and op.name in _ATOMICS else None
    if op and op.name == "select" and (test := op.args[0].op) and test.name in ("lt", "le"):
        first, second = (x.made_by("load") for x in (test.args[0], op.args[1]))
        keeps_lesser = op.args[1] is test.args[0] or (
            first and second and first.args == second.args
        )
        kind = "min" if keeps_lesser else "max"
    if not is_update:
        hint = f"give each unit an item; or use atomic_store({name}, index, value) to keep any one"
    elif kind:
        hint = f"use atomic_{kind}({name}, index, value)"
    else:
        hint = "use atomic_add, atomic_min or atomic_max; or atomic_cas in a loop"
    return CompileError(
        f"every unit stores a value of its own in this one item of `{name}`, so all but one "
        "would be lost",
        store.location,
        f"{hint}, or let one unit store it, under `if ABSOLUTE_POS == 0:`",
    )
