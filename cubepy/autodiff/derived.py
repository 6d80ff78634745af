"""A kernel that differentiation has made, and its specialisation for the tensors of a launch.

Its arguments are those of the original, at the same positions, and then its `extras`. Until it is
specialised, every change to a shadow is an atomic. Those on items that the compiler proves to be
one unit's own then become plain loads and stores.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cubepy.analysis.dependence import LOADED, Dependence
from cubepy.analysis.polynomials import Polynomials
from cubepy.analysis.races.ownership import find_owners
from cubepy.ir.facts import WIDE_ACCESS, Grid, ScalarArgument, TensorArgument
from cubepy.ir.nodes import Buffer, Function, Op, Value, undefined
from cubepy.ir.notes import Note
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import DType
from cubepy.ir.updates import Decisions, Premise, PremiseTest, Update

Leaves = Sequence[TensorArgument | ScalarArgument]


class Part(NamedTuple):
    """The numbers of one type in the tensor that is the argument at `position`."""

    position: int
    type: DType


class Extra(NamedTuple):
    """An argument that the original kernel does not have."""

    role: str  # log, reached, shadow, final, scratch, or last the `numbers` of a grid
    part: Part | None = None  # of a shadow or a final, whose it is; of scratch, its type


@dataclasses.dataclass(frozen=True, eq=False)
class Derived:
    function: Function
    original: Leaves
    extras: tuple[Extra, ...]
    is_guarded: bool  # it already stops the units beyond the launch's extent
    has_own_grid: bool = False  # it is a gather, with a unit for each item of a tensor

    @functools.cached_property
    def bound(self) -> set[int]:
        """The positions of the tensors whose items it touches."""
        return {buffer.argument or 0 for buffer in self.function.buffers_in("global")}

    @functools.cached_property
    def written(self) -> set[int]:
        writes = (op for op in self.function.walk() if op.name in ("store", "atomic"))
        return {op.buffer.argument for op in writes if op.buffer.argument is not None}

    def specialised(
        self,
        grid: Grid,
        arguments: Leaves,
        target: Target,
        holds: PremiseTest,
        decisions: Decisions,
    ) -> Function:
        """A copy that the passes may change. `grid` is that of the launch."""
        function = self.function
        function = _OnGrid(
            dataclasses.replace(function, grid=grid) if self.has_own_grid else function
        ).run()
        copies = _buffers_for(function, arguments)
        for op in function.walk():
            if "buffer" in op.attrs:
                op.attrs = {
                    k: copies[v] if isinstance(v, Buffer) else v for k, v in op.attrs.items()
                }
        function.buffers = sorted(function.buffers_in("global"), key=lambda x: x.argument or 0)
        own = {op for op in function.walk() if op.name == "atomic" and op.buffer.space == "local"}
        own = {op for op in own if op.attrs["kind"] in ("add", "swap")}
        if not function.grid.tiled:
            own |= self._own_items(function, target, holds, decisions)
        return _PlainUpdates(function, own).run() if own else function

    def _own_items(
        self, function: Function, target: Target, holds: PremiseTest, decisions: Decisions
    ) -> set[Op]:
        """A shadow is indexed as its tensor is, so the proof is made as for updates of that."""
        extras = enumerate(self.extras, len(self.original))
        parts = {n: x.part for n, x in extras if x.role == "shadow" and x.part}
        shadows: dict[int, list[int]] = {}
        for n, (position, _) in parts.items():
            shadows.setdefault(position, []).append(n)
        tensors = {x.position: x for x in self.original if isinstance(x, TensorArgument)}
        hopeless = _surely_shared(function)
        for buffer in hopeless:
            buffer.updated = True
        stand_ins = {
            buffer: dataclasses.replace(
                buffer, argument=part.position, item=tensors[part.position].facts.item
            )
            for buffer in function.buffers
            if (part := parts.get(buffer.argument or 0)) and buffer not in hopeless
        }
        stores = {
            op: Op(
                "store",
                [*op.args[:2], undefined(parts[op.buffer.argument or 0].type)],
                (),
                {"buffer": stand_ins[op.buffer], "update": Update("other")},
                (),
                op.location,
            )
            for op in function.walk()
            if op.name == "atomic" and op.buffer in stand_ins
        }
        if not stores:
            return set()

        def of_shadows(premise: Premise) -> Premise:
            if premise[0] in ("le", "fits"):
                return premise
            return premise[0], *(shadows[position][0] for position in premise[1:])

        def answer(premise: Premise) -> bool:
            is_of_two = premise[0] in ("apart", "same")
            if is_of_two and any(len(shadows[position]) > 1 for position in premise[1:]):
                return False
            return holds(of_shadows(premise))

        before = {region: region.ops for region in function.regions()}
        for region, ops in before.items():
            region.ops = [stores.get(op, op) for op in ops]
        verdicts = find_owners(function, list(tensors.values()), target.plane, answer)
        for region, ops in before.items():
            region.ops = ops
        own = {op for op, store in stores.items() if verdicts[store].rival is None}
        for op, store in stores.items():
            if op in own:
                premises = verdicts[store].premises
                decisions.premises.update({of_shadows(x): answer(x) for x in premises})
            else:
                op.buffer.updated = True
                reason = (
                    f"several units may add to this item of `{op.buffer.name}`: it is an atomic"
                )
                decisions.notes.append(Note("contended update", True, reason, op.location))
        return own


def _surely_shared(function: Function) -> set[Buffer]:
    """Those with an atomic whose index has no term of the position, and all that overlap them.

    A proof for those would fail, and only after a long search.
    """
    dependence, polynomials = Dependence(function, by_any_position=True), Polynomials(32)
    atomics = [op for op in function.walk() if op.name == "atomic" and op.buffer.space == "global"]

    def follows_position(op: Op) -> bool:
        atoms = (x for monomial in polynomials.of(op.args[0]) for x in monomial)
        return any(dependence.axes(x) and not dependence.of(x) & LOADED for x in atoms)

    found = {op.buffer for op in atomics if not follows_position(op)}
    return {op.buffer for op in atomics if any(map(op.buffer.may_overlap, found))}


def _buffers_for(function: Function, arguments: Leaves) -> Mapping[Buffer, Buffer]:
    accesses = [op for op in function.walk() if "buffer" in op.attrs]
    written = {op.buffer for op in accesses if op.name in ("store", "atomic")}
    written |= {op.buffer for op in accesses if op.name == "address" and op.buffer.written}
    named = [x for op in accesses for x in op.attrs.values() if isinstance(x, Buffer)]
    named += [buffer.window_on for buffer in named if buffer.window_on]
    copies = {buffer: dataclasses.replace(buffer) for buffer in named}
    tensors = [(old, new) for old, new in copies.items() if new.argument is not None]
    for old, new in tensors:
        argument = arguments[old.argument or 0]
        assert isinstance(argument, TensorArgument)
        facts, new.aliased, new.written = argument.facts, argument.aliased, old in written
        least = new.item.part.itemsize if isinstance(new.item, DType) else 1
        new.alignment, new.small = WIDE_ACCESS if facts.aligned else least, facts.small
        new.forward = facts.forward
    is_overwritten = any(new.aliased and new.written for _, new in tensors)
    for _, new in tensors:
        new.invariant = not new.written and not (new.aliased and is_overwritten)
    for new in copies.values():
        new.window_on = new.window_on and copies[new.window_on]
    return copies


class _OnGrid(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position" and op.attrs["kind"] == "item":
            return [self.b.position(self.function.grid, "absolute", op.attrs["axis"])]
        return self.copy(op)


class _PlainUpdates(Rewriter):
    def __init__(self, function: Function, own: set[Op]) -> None:
        super().__init__(function)
        self.own = own

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.own:
            return self.copy(op)
        b, (index, mask, value) = self.b, self.args(op)
        old = b.load(op.buffer, value.type, index, mask)
        b.store(
            op.buffer, index, b.op("add", old, value) if op.attrs["kind"] == "add" else value, mask
        )
        return [old]
