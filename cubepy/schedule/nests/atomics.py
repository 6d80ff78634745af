"""Finds the atomics that can be aggregated, so that a cube makes few where its units made many.

| the units' atomics                  | become                                     | in          |
| ----------------------------------- | ------------------------------------------ | ----------- |
| repeat on one item, in a loop       | a total in a register, and one atomic      | `totals`    |
| share an item along some axes       | a reduction among threads, and one atomic  | `jam`       |
| count, and use the old value        | a prefix sum over the cube, and one atomic | `tickets`   |
| fall on few items, as in histograms | atomics on a table in shared memory        | `privatise` |
"""

from __future__ import annotations

from cubepy.analysis.dependence import AXES, MUTABLE, Dependence
from cubepy.analysis.reductions import identity
from cubepy.analysis.uses import count_uses
from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Const, Function, Op, Value
from cubepy.ir.target import Target
from cubepy.mapping.groups import known_plane

_COMMUTATIVE = ("add", "min", "max", "and", "or", "xor")


def deferrable(function: Function) -> list[Op]:
    """The atomics that could take effect later and in another order, since nothing sees them."""
    accesses = [op for op in function.walk() if "buffer" in op.attrs]
    atomics = [op for op in accesses if op.name == "atomic" and op.buffer.space == "global"]
    uses = count_uses(function) if atomics else {}

    def commute(op: Op, other: Op) -> bool:
        if other.name != "atomic" or other.result in uses:
            return False
        constants = op.buffer is other.buffer and not (op.args[0].id or other.args[0].id)
        same = (op.attrs["kind"], op.result.type) == (other.attrs["kind"], other.result.type)
        return same or (constants and op.args[0] is not other.args[0])

    return [
        op
        for op in atomics
        if op.attrs["kind"] in _COMMUTATIVE and op.result.type.bits >= 32
        if all(commute(op, x) for x in accesses if x.buffer.may_overlap(op.buffer))
    ]


def flush(b: Builder, op: Op, index: Value, total: Value, mask: Value = TRUE) -> None:
    """Applies a private total to memory, with one atomic like `op`.

    A total that changes nothing is skipped: if no unit reached `op`, its index may be out of
    bounds.
    """
    changes = b.op("ne", total, identity(op.attrs["kind"], total.type))
    b.atomic(op.attrs["kind"], op.buffer, index, total, mask=b.op("and", mask, changes))


def combinable(function: Function, dependence: Dependence, axes: int) -> dict[Op, int]:
    """The atomics at the top level whose item some axes do not change, and those axes."""
    top = set(function.body.ops)
    found = {op: axes & ~dependence.of(op.args[0]) for op in deferrable(function) if op in top}
    return {op: x for op, x in found.items() if x and not dependence.of(op.args[0]) & MUTABLE}


def counters(function: Function, dependence: Dependence, target: Target) -> list[Op]:
    """The atomics by which units take tickets from one counter, as in a compaction."""
    if known_plane(target) not in (8, 16, 32):
        return []
    accesses = [op for op in function.walk() if "buffer" in op.attrs]
    return [
        op
        for op in function.body.ops
        if op.name == "atomic" and op.attrs["kind"] == "add" and op.buffer.space == "global"
        if integer(op.args[2]) and op.result.type.bits >= 32
        if not dependence.of(op.args[0]) & (AXES | MUTABLE) and count_uses(function)[op.result]
        if sum(other.buffer.may_overlap(op.buffer) for other in accesses) == 1
    ]


def privatisable(function: Function, dependence: Dependence, target: Target) -> list[Op]:
    """The atomics on items that differ from unit to unit, which a shared table could gather."""
    return [
        op
        for op in deferrable(function)
        if op.buffer.argument is not None and dependence.variables(op.args[0])
        if op.result.type.bits <= 32 or counted_step(op) or target.has("pointers")
    ]


def counted_step(op: Op) -> Const | None:
    """The constant that an atomic adds, if a table should count its hits instead.

    Shared atomics are quickest on 32-bit integers.
    """
    dtype, term = op.result.type, op.args[2]
    quick = dtype.is_integer and dtype.bits == 32
    return term if op.attrs["kind"] == "add" and isinstance(term, Const) and not quick else None
