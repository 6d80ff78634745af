"""Keeps an array expression at the value that it had on its own line.

    d = a[0] - a[1]
    a[0, 2] = 9.0           # NumPy has computed `d` by now, but here `d` has read nothing yet
    out[0] = d.sum()

Once the kernel is lowered, this looks for a write between where each expression was made and where
it is read. It then has the kernel lowered again with that expression in memory, if it fits there.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cubepy.errors import CompileError
from cubepy.frontend.array_expressions import overlap
from cubepy.frontend.array_expressions.expression import Expression
from cubepy.frontend.core import limits
from cubepy.frontend.core.context import Context
from cubepy.ir.nodes import Buffer, Op, Region
from cubepy.ir.ops import OPS, Effect


class _Point(NamedTuple):
    order: int
    within: dict[Op, Region]  # the `if`s and loops around it


class _Writes:
    """The operations of a finished kernel that write memory, or wait for units that may have."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.points, self.ops = ctx, dict[Op, _Point](), list[Op]()
        self._visit(ctx.b.region, {})
        self.written = list(dict.fromkeys(op.buffer for op in self.ops if "buffer" in op.attrs))

    def _visit(self, region: Region, within: dict[Op, Region]) -> None:
        for op in region.ops:
            self.points[op] = _Point(len(self.points), within)
            for inner in op.regions:
                self._visit(inner, within | {op: inner})
            if not op.regions and OPS[op.name].effects & Effect.WRITES:
                self.ops.append(op)

    def _changes(self, op: Op, buffer: Buffer) -> bool:
        if "buffer" in op.attrs:
            return overlap.may_share(self.ctx, op.buffer, buffer)
        if buffer.space == "local" and op.name == "barrier":
            return False
        return any(overlap.may_share(self.ctx, other, buffer) for other in self.written)

    def between(self, first: Op, last: Op, buffers: tuple[Buffer, ...]) -> Iterator[Op]:
        """Those that may change the buffers after `first` has run, and before `last` does."""
        start, end = self.points[first], self.points[last]
        loops = [op for op in end.within if op.name == "loop" and op not in start.within]
        for op in self.ops:
            order, within = self.points[op]
            is_before = start.order < order < end.order and all(
                end.within.get(outer, arm) is arm for outer, arm in within.items()
            )
            if is_before or (loops and loops[0] in within):
                if any(self._changes(op, buffer) for buffer in buffers):
                    yield op


def _tree(array: Expression) -> list[Expression]:
    """Its parts, each after one that reads it."""
    found = {array: None}
    for part in (pending := [array]):
        fresh = [link.source for link in part.links if link.source not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return pending


def refuse_stale(ctx: Context) -> None:
    if not ctx.arrays.uses:
        return
    writes, errors = _Writes(ctx), []
    for use, array in ctx.arrays.uses:
        parts = _tree(array) if use in writes.points else []  # else its lowering was abandoned
        for leaf in parts:
            if leaf.view and (
                write := next(writes.between(leaf.made, use, leaf.view.buffers), None)
            ):
                holders = (
                    part
                    for part in parts
                    if part.site and part.site not in ctx.placement.in_memory
                    if leaf in _tree(part)
                    if not any(writes.between(leaf.made, part.made, leaf.view.buffers))
                )
                if (holder := next(holders, None)) and holder.site:
                    ctx.placement.needed.add(holder.site)
                errors.append(_error(leaf, write, use))
    if errors:
        raise errors[0]


def _error(leaf: Expression, write: Op, use: Op) -> CompileError:
    assert leaf.view
    cause = (
        "other units may write it after the barrier" if write.name == "barrier" else "is written"
    )
    return CompileError(
        f"this array expression was made at {leaf.made.location} from `{leaf.view.name}`, "
        f"{'and' if write.name == 'barrier' else 'which'} {cause} at {write.location}",
        use.location,
        "use it before that line, or store it in another array. "
        f"A kernel keeps a copy only of up to {limits.COPIED_ITEMS} items",
    )
