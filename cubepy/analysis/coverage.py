"""Finds which units a kernel expects, from the positions by which it indexes what it writes.

out[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = ...     X goes over axis 1, and Y over axis 0
for j in ...: out[ABSOLUTE_POS, j] = ...      X goes over axis 0
"""

from __future__ import annotations

from collections.abc import Iterator

from cubepy.ir.nodes import Buffer, Const, Function, Op, Value
from cubepy.ir.notes import Declined

LAST = -1  # the axis whose items are neighbours: for an `Array`, its only one


def covered_axes(function: Function, name: str) -> list[set[int]]:
    """For X, Y and Z, the axes of that argument that it goes over.

    The function must not know the argument's strides, other than the last.
    """
    covered: list[set[int]] = [set(), set(), set()]
    for op in function.walk():
        if op.name in ("store", "atomic") and (buffer := op.attrs["buffer"]).name == name:
            if op.name == "atomic":
                raise Declined(f"its units meet in atomics on `{name}`", op)
            terms = list(_terms(op.args[0], buffer))
            for axis in {axis for axis, _ in terms}:
                for along in _grid_axes([index for a, index in terms if a == axis], op):
                    covered[along].add(axis)
    if sum(map(len, covered)) != len(set().union(*covered)):
        raise Declined(f"it indexes one axis of `{name}` by several positions")
    for op in function.walk():
        if op.name == "position" and op.attrs["kind"] != "count":
            own = op.attrs.get("axis")
            if not covered[own or 0] or (own is None and (covered[1] or covered[2])):
                raise Declined(f"it has a position that does not pick the item of `{name}`", op)
    if not any(covered):
        raise Declined(f"no position picks the item of `{name}`")
    return covered


def _terms(index: Value, buffer: Buffer) -> Iterator[tuple[int, Value]]:
    """The parts of a sum, each with the axis whose stride multiplies it."""
    if total := index.made_by("add"):
        for part in total.args:
            yield from _terms(part, buffer)
        return
    factors = product.args if (product := index.made_by("mul")) else []
    for factor, other in zip(factors, factors[::-1], strict=True):
        if isinstance(factor, Const):  # the size of a struct
            yield from _terms(other, buffer)
            return
        factor = cast.args[0] if (cast := factor.made_by("cast")) else factor
        slot = given.attrs["slot"] if (given := factor.made_by("param")) else None
        if slot and slot.kind == "stride" and slot.position == buffer.argument:
            yield slot.axis, other
            return
    yield LAST, index


def _grid_axes(parts: list[Value], store: Op) -> set[int]:
    kinds: dict[int, set[str]] = {}
    pending, seen = [*parts], set()
    for value in pending:
        if (op := value.op) is None or op in seen:
            continue
        seen.add(op)
        if op.name in ("load", "atomic"):
            raise Declined("the data choose which items it writes", store)
        if op.name == "param" and op.attrs["slot"].kind == "stride":
            raise Declined("it works out its own addresses", store)
        if op.name == "position" and op.attrs["kind"] != "count":
            kinds.setdefault(op.attrs.get("axis") or 0, set()).add(op.attrs["kind"])
        pending += op.args[op.name in ("select", "if", "loop") :]
        pending += [found for region in op.regions for found in region.yields]
    if any(found in ({"unit"}, {"cube"}) for found in kinds.values()):
        raise Declined("it is written for cubes of its own choosing", store)
    return set(kinds)
