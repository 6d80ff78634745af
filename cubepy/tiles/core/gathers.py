"""Lets a gather or scatter of rows move several neighbouring elements at a time.

Each element has a mask of its own, and only accesses with the same mask can be merged. So where a
unit's indexes form aligned runs, as in `t[rows[:, None], tile.arange(n)]`, this writes:

    if the terms that differ within a run, the columns' bounds, are all true:
        accesses under the other terms, the rows' bounds; a later pass merges them
    else:
        accesses under their whole masks
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.analysis.affine import Affine
from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import Op, Value
from cubepy.ir.types import BOOL


def gathers_rows(op: Op) -> bool:
    """Whether it is a load whose index goes up by one along the tile's last axis."""
    if op.name != "load" or op.buffer.space != "global" or len(op.results) > 1:
        return False
    iotas = [
        term.made_by("tile_iota") for term, factor in Affine(32).of(op.args[0]).terms if factor == 1
    ]
    return any(iota and iota.attrs["axis"] == -1 for iota in iotas)


def aligned_runs(op: Op, indexes: Sequence[Value]) -> list[list[int]] | None:
    """The registers in runs that one access can move, or None if they do not all pair up."""
    dtype, affine = op.moved[0].type, Affine(32 if op.buffer.small else 64)
    if op.buffer.space != "global" or len(op.moved) > 1 or dtype is BOOL:
        return None
    forms = [*map(affine.of, indexes)]
    registers = {form: r for r, form in enumerate(forms)}
    width = min(op.buffer.alignment, WIDE_ACCESS) // dtype.itemsize
    while width > 1:
        runs = [
            [registers.get(form._replace(constant=form.constant + n), -1) for n in range(width)]
            for form, index in zip(forms, indexes, strict=True)
            if affine.multiple(index) % width == 0
        ]
        if sorted(r for run in runs for r in run) == [*range(len(indexes))]:
            return runs
        width //= 2
    return None


def terms_of(mask: Value) -> list[Value]:
    """The conditions whose `and` it is."""
    both = mask.made_by("and")
    return [term for side in both.args for term in terms_of(side)] if both else [mask]


def in_runs(
    b: Builder,
    runs: list[list[int]],
    masks: Sequence[Value],
    access: Callable[[Sequence[Value]], list[Value]],
) -> list[Value]:
    """Calls `access` with each register's mask: for the usual case, and for the rare one."""
    shared, differing = [*masks], dict[Value, None]()
    for run in runs:
        terms = [terms_of(masks[r]) for r in run]
        common = [term for term in terms[0] if all(term in others for others in terms[1:])]
        differing.update((term, None) for own in terms for term in own if term not in common)
        for r in run:
            shared[r] = b.all(common)
    is_ragged = b.op("not", b.all([*differing]))
    return b.if_(is_ragged, lambda: access(masks), lambda: access(shared), rare=True)
