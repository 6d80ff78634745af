"""Keeps `t[i] += v` a load and a store where the item is the unit's own, and else makes it atomic.

    old = load @t, i
    store @t, i, (add old, v), {update}     ->      atomic @t, i, v, kind=add

It runs on the frontend's own output, so checks, rewrites and the cache all see the same decision.
Where that rests on premises about the launch, the host tests them, and compiles again for a launch
that differs. An export has no such host, so it tests them itself and holds both forms.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cubepy.errors import CompileError
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid, Slot, TensorArgument
from cubepy.ir.nodes import TRUE, Function, Op, Region, Value, const
from cubepy.ir.notes import Note
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, i64, u8
from cubepy.ir.updates import Decisions, Premise, PremiseTest, Quantity, Update, evaluate
from cubepy.transforms.racing_stores import is_one_item, refuse_racing_stores

if TYPE_CHECKING:
    from cubepy.analysis.races.ownership import Verdict

NAME = "contended update"
_TYPICAL_SIZE = 1024


def settle_updates(
    function: Function,
    tensors: Sequence[TensorArgument],
    target: Target,
    holds: PremiseTest | None,
    decisions: Decisions,
) -> None:
    """In place. `holds` answers for the launch at hand, if there is one."""
    decisions.premises.update(dict.fromkeys(refuse_racing_stores(function, holds), True))
    if not any("update" in op.attrs for op in function.walk()):
        return
    from cubepy.analysis.races.ownership import find_owners  # most kernels never need it

    answer = holds or functools.partial(_holds_typically, function.grid)
    replaced: dict[Op, list[Op]] = {}
    for store, verdict in find_owners(function, tensors, target.plane, answer).items():
        update: Update = store.attrs.pop("update")
        tested = [] if holds else [x for x in verdict.premises if x[0] == "le"]
        if holds or not verdict.rival:
            decisions.premises.update({premise: answer(premise) for premise in verdict.premises})
        b = Builder()
        b.location = store.location
        if verdict.rival or (tested and update.kind in ("other", "misaligned")):
            _make_atomic(b, store, update)
            replaced |= {op: [] for op in update.warnings} | {store: b.region.ops}
        elif tested:
            _make_both(b, function, store, update, tested)
            replaced[store] = b.region.ops
        decisions.notes.append(_note(store, verdict))
    for region in function.regions() if replaced else ():
        region.ops = [new for op in region.ops for new in replaced.get(op, (op,))]


def leave_updates_plain(function: Function) -> None:
    """In place, for code that is studied and never run."""
    for op in function.walk():
        op.attrs.pop("update", None)


def _note(store: Op, verdict: Verdict) -> Note:
    item = f"this item of `{store.buffer.name}`"
    if (rival := verdict.rival) is None:
        when = "in this launch " if verdict.premises else ""
        reason = f"{when}no other unit changes {item}, so it is a plain load and store"
        return Note(NAME, False, reason, store.location)
    elsewhere = rival.location and rival.location is not store.location
    where = f" at {rival.location}" if elsewhere else ""
    reason = f"another unit may change {item}{where}, so it is an atomic"
    return Note(NAME, True, reason, store.location)


def _make_atomic(b: Builder, store: Op, update: Update) -> None:
    index, mask, value = store.args
    if update.kind == "unchanged":
        return
    if update.kind == "misaligned":
        raise CompileError(
            f"another unit may update this item of `{store.buffer.name}`, and no atomic reaches a "
            "field that a packed record misaligns",
            store.location,
            "make the dtype with align=True; if the indexes differ, write t[i] = t[i] + v",
        )
    if (term := update.term) is None:
        raise CompileError(
            f"another unit may update this item of `{store.buffer.name}`, and no atomic does what "
            "the struct's operator does",
            store.location,
            "update each field with += or the like; if the indexes differ, write t[i] = t[i] + v",
        )
    kind, dtype = update.kind, value.type
    # A wider float joins the sum unrounded, as in the plain form. A total that all the units
    # share gives that up, so that their terms can be combined.
    is_wider = term.type.is_float and term.type.bits > dtype.bits
    if (cast := term.made_by("cast")) and cast.args[0].type is dtype:
        is_wider = False
    if not is_wider or (dtype.bits >= 32 and is_one_item(index)):
        term = b.cast(term, dtype)
    if kind == "sub":
        kind, term = "add", b.op("neg", term)
    if dtype is BOOL:
        dtype, term = u8, b.cast(term, u8)
    kind = kind if term.type is dtype else "wide_add"
    store.buffer.updated = True
    b.emit("atomic", [index, mask, term], [dtype], buffer=store.buffer, kind=kind)


def _make_both(
    b: Builder, function: Function, store: Op, update: Update, premises: Sequence[Premise]
) -> None:
    given = (op for op in function.body.ops if op.name == "param")
    numbers = {(s.kind, s.position, s.axis): op.result for op in given if (s := op.attrs["slot"])}

    def spelt(expression: Quantity) -> Value:
        if isinstance(expression, int):
            return const(i64, expression)
        if not isinstance(expression, Slot):
            name, *operands = (expression[0], *map(spelt, expression[1:]))
            return b.op("shl", 1, *operands) if name == "pow2" else b.op(name, *operands)
        if expression.kind == "count":
            return b.position(function.grid, "count", expression.axis)
        if expression.kind == "extent":
            return b.launch_param(function.grid, "extent", expression.axis)
        return b.cast(numbers[expression.kind, expression.position, expression.axis], i64)

    is_own = b.all([spelt(premise) for premise in premises])
    plain = Region()
    plain.ops.append(Op("store", store.args, (), store.attrs, (), store.location))
    with b.inside(Region()) as atomic:
        # A product that the atomic shared with the sum could no longer fuse with the sum.
        if update.term and update.term.type.is_float and (product := update.term.made_by("mul")):
            x, y = product.args
            update = update._replace(term=b.op("mul", b.op("opaque", x), y))
        _make_atomic(b, store, update)
    if is_own is TRUE:
        b.region.ops += plain.ops
    else:
        b.emit("if", [is_own], (), [plain, atomic])


def _holds_typically(grid: Grid, premise: Premise) -> bool:
    """Picks the premises that an export should test: those that an everyday launch meets.

    It assumes the others: that 64-bit arithmetic on its arguments does not overflow, and that the
    tensors which it updates overlap neither themselves nor each other. Its manifest lists those.
    """

    def number(slot: Slot) -> int:
        cubes = 2 if slot.axis == 0 or grid.dim[slot.axis % 3] > 1 else 1
        known = {"count": cubes, "extent": cubes * grid.dim[slot.axis % 3]}
        return known.get(slot.kind, _TYPICAL_SIZE ** (2 if slot.kind == "length" else 1))

    return premise[0] != "le" or bool(evaluate(premise, number))
