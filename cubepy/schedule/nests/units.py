"""Whether a kernel's units are independent, so that a schedule may choose who runs each."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.uses import depending_on
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import UNBOUNDED, Function, Op, Region, Value, deciders
from cubepy.ir.notes import Declined
from cubepy.ir.ops import OPS, Effect, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import guard_extent

_CONVERGENT = frozenset(name for name, info in OPS.items() if info.effects & Effect.CONVERGENT)


def cooperation(function: Function) -> Op | None:
    """The first operation by which units depend on the cube or plane that they run in."""
    for op in function.walk():
        shares = "buffer" in op.attrs and op.buffer.space == "shared"
        if shares or op.name == "register" or op.name in _CONVERGENT:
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
    return remove_dead_code(guard_extent(function, all_positions=True))


def check_units_can_be_jammed(units: Function) -> None:
    """Raises `Declined` if a unit may spin on an atomic. Takes `independent_units`' result."""
    ops = list(units.walk())
    seen = depending_on(ops, [op.result for op in ops if op.name == "atomic"])
    for op in ops:
        if op.name == "loop" and op.args[0] is UNBOUNDED and not seen.isdisjoint(deciders(op)):
            raise Declined("this may wait for another unit, so they cannot share a thread", op)


class Unit(Rewriter):
    """Copies the code of the unit at one place in the user's grid, after `independent_units`."""

    def __init__(self, function: Function, b: Builder, absolute: Sequence[Value]) -> None:
        super().__init__(function, b)
        self.absolute = absolute

    def visit(self, op: Op) -> Sequence[Value]:
        return [self.absolute[op.attrs["axis"]]] if op.name == "position" else self.copy(op)

    def run_here(self) -> None:
        self.region(self.function.body)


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
