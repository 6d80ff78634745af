"""What the rewrites that choose their own cubes share. They only change who runs each unit."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, Function, Op, Value, undefined
from cubepy.ir.ops import OPS, Effect, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.logical import logical_position, within_extent
from cubepy.passes.notes import Declined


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
    return remove_dead_code(_Absolute(function).run())


class _Absolute(Rewriter):
    def body(self) -> list[Value]:
        grid = self.function.grid
        self.absolute = [self.b.position(grid, "absolute", axis) for axis in range(3)]
        return self.b.if_(within_extent(self.b, grid, self.absolute), super().body)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position":
            return [logical_position(self.b, self.function.grid, op, self.absolute)]
        return self.copy(op)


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


def global_accesses(ops: Sequence[Op]) -> list[Op]:
    inside = (inner for op in ops for inner in op.walk())
    return [op for op in inside if op.name in ("load", "store") and op.buffer.space == "global"]
