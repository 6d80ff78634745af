"""Reverse mode. The adjoint of a region recomputes its values, and then visits them backwards.

    a = load @x, i                  a = load @x, i
    y = sin a               ->      g = atomic swap @d_out, i, 0
    store @out, i, y                atomic add @d_x, i, (chain g, (cos a))

Each buffer that a gradient flows through has a *shadow*, which holds its items' cotangents at the
same indexes. A store takes the cotangent out of the shadow, since what was there before has no
further effect. Dead code removal then drops whatever was recomputed for nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from cubepy.autodiff import rules
from cubepy.autodiff.activity import Cell, Node, cell_of
from cubepy.autodiff.liveness import checked_conditions, free_values, is_checked
from cubepy.autodiff.loops import LoopAdjoint
from cubepy.autodiff.planes import plane_adjoint
from cubepy.autodiff.replay import Replay, is_repeatable
from cubepy.errors import GradientError
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Buffer, Function, Op, Region, Value, const
from cubepy.ir.ops import OPS, Effect
from cubepy.ir.rewriter import Rewriter

Cotangents = dict[Value, Value]  # by a value of the original; one that is absent is zero


class Reverse:
    def __init__(
        self,
        function: Function,
        b: Builder,
        active: set[Node],
        shadows: Mapping[Cell, Buffer],
        finals: Mapping[Cell, Buffer],
        written_once: Mapping[Cell, bool] = {},
    ) -> None:
        """`finals` have what the launch left in the tensors that take atomic minima or maxima.

        No item of the cells that are `written_once` is stored twice, so their shadows need no
        atomic. With each comes whether its items must be zeroed.
        """
        self.b, self.active = b, active
        self.replay: Rewriter = Replay(function, b)
        self.shadows, self.finals, self.written_once = shadows, finals, written_once
        self._checked = checked_conditions(function)
        # For a running `max` or `min`: the carried value, the term, and the term's share.
        self.extremes: dict[Op, tuple[Value, Value, Callable[[Value], Value]]] = {}

    def region(
        self, region: Region, params: Sequence[Value], seeds: Iterable[tuple[Value, Value]]
    ) -> Cotangents:
        """Emits the adjoint. `seeds` are values that the region yields, with their cotangents."""
        self.replay.region(region, params)
        return self.backwards(region, seeds)

    def backwards(self, region: Region, seeds: Iterable[tuple[Value, Value]]) -> Cotangents:
        """The same, for a region that has just been replayed."""
        cotangents: Cotangents = {}
        for value, seed in seeds:
            self.add(cotangents, value, seed)
        for op in reversed(region.ops):
            if self._acts(op) or any(result in cotangents for result in op.results):
                self.b.location = op.location or self.b.location
                self._reverse(op, cotangents)
        return cotangents

    def add(self, cotangents: Cotangents, value: Value, share: Value) -> None:
        if value in self.active and value.type.is_float and not rules.is_zero(share):
            share = self.b.cast(share, rules.working_type(value.type))
            cotangents[value] = rules.total(self.b, cotangents.get(value), share)

    def is_ordered(self, adjoint: Region) -> bool:
        """Whether it matters in which order this code is repeated. Sums may go in any."""
        shadows = set(self.shadows.values())
        accesses = [op for op in adjoint.walk() if op.attrs.get("buffer") in shadows]
        kinds = {op.attrs.get("kind") for op in accesses}
        summed = [op.buffer for op in accesses if op.name == "atomic"]
        read = [op.buffer for op in accesses if op.name == "load"]
        return (
            "swap" in kinds
            or any(op.name == "barrier" for op in adjoint.walk())
            or any(x.may_overlap(y) for x in summed for y in read)
        )

    def _acts(self, op: Op) -> bool:
        """Whether it has an adjoint even if none of its results has a cotangent."""
        return any(
            inner.name == "barrier"
            or (inner.name in ("store", "atomic") and cell_of(inner) in self.shadows)
            for inner in op.walk()
        )

    def _reverse(self, op: Op, cotangents: Cotangents) -> None:
        b, name = self.b, op.name
        if name == "if":
            self._branch(op, cotangents)
        elif name == "loop":
            LoopAdjoint(self, op).emit(cotangents)
        elif name == "barrier":
            b.copy(op, [])
        elif name == "load":
            self._load(op, cotangents)
        elif name in ("store", "atomic"):
            self._write(op, cotangents)
        elif name == "custom_rule":
            self._custom_rule(op, cotangents)
        else:
            for value, share in self._shares(op, cotangents.get(op.result)):
                self.add(cotangents, value, share)

    def _shares(self, op: Op, cotangent: Value | None) -> list[tuple[Value, Value]]:
        b, args = self.b, self.replay.args(op)
        if cotangent is None:
            return []
        if op in self.extremes:
            carried, term, share = self.extremes[op]
            return [(carried, cotangent), (term, share(self.replay.get(term)))]
        if op.name in rules.IDENTITIES:
            return [(op.args[0], cotangent)]
        if op.name == "select":
            zero = const(cotangent.type, 0)
            return [
                (op.args[1], b.op("select", args[0], cotangent, zero)),
                (op.args[2], b.op("select", args[0], zero, cotangent)),
            ]
        if op.name in ("plane_reduce", "plane_scan", "plane_shuffle"):
            return [(op.args[0], plane_adjoint(b, op, args, cotangent))]
        if not rules.has_rule(op):  # `Flow.active` has refused it, or only a survey gets here
            return []
        pairs = zip(op.args, rules.slopes(b, op, args), strict=True)
        return [(x, rules.scaled(b, op, cotangent, s)) for x, s in pairs if x in self.active]

    def _branch(self, op: Op, cotangents: Cotangents) -> None:
        free = [x for x in free_values(op) if x in self.active and x.type.is_float]

        def arm(region: Region) -> list[Value]:
            pairs = zip(region.yields, op.results, strict=True)
            seeds = [(x, cotangents[result]) for x, result in pairs if result in cotangents]
            found = self.region(region, [], seeds)
            return [found.get(x) or const(rules.working_type(x.type), 0) for x in free]

        condition, (then, otherwise) = self.replay.get(op.args[0]), op.regions
        shares = self.b.if_(condition, lambda: arm(then), lambda: arm(otherwise))
        for value, share in zip(free, shares, strict=True):
            self.add(cotangents, value, share)

    def _load(self, op: Op, cotangents: Cotangents) -> None:
        if (shadow := self.shadows.get(cell_of(op))) is None:
            return
        index, mask = self.replay.args(op)
        for n, result in enumerate(op.results):
            if share := cotangents.get(result):
                self.b.atomic("add", shadow, self.b.op("add", index, n), share, mask=mask)

    def _write(self, op: Op, cotangents: Cotangents) -> None:
        b, cell, kind = self.b, cell_of(op), op.attrs.get("kind", "swap")
        if (shadow := self.shadows.get(cell)) is None or kind in ("load", "cas"):
            return
        dtype = rules.working_type(cell.type)
        zero, (first, mask, *values) = const(dtype, 0), self.replay.args(op)
        for n, (value, operand) in enumerate(zip(values, op.args[2:], strict=True)):
            index = b.op("add", first, n)
            if kind in ("min", "max") and cell in self.finals:  # one of the winners takes it all
                final = b.load(self.finals[cell], cell.type, index, mask)
                mask = b.op("and", mask, b.op("eq", value, final))
            if kind in ("add", "wide_add") or cell in self.written_once:
                share = b.load(shadow, dtype, index, mask)
                if self.written_once.get(cell):
                    b.store(shadow, index, zero, mask)
            else:
                share = b.atomic("swap", shadow, index, zero, mask=mask)
            if kind in ("min", "max") or not is_checked(op.args[1], self._checked):
                share = b.op("select", mask, share, zero)
            self.add(cotangents, operand, share)

    def _custom_rule(self, op: Op, cotangents: Cotangents) -> None:
        given = [cotangents.get(x) or const(rules.working_type(x.type), 0) for x in op.results]
        inputs = op.args[len(given) :][: op.attrs["inputs"]]
        results = list(map(self.replay.get, op.results))
        shares = apply_rule(self.b, op, self.replay.args(op), results, given)
        for value, share in zip(inputs, shares, strict=True):
            self.add(cotangents, value, share)


class _RuleInliner(Rewriter):
    """Tells each `tie_slope` which decomposition it is for."""

    def __init__(self, op: Op, b: Builder) -> None:
        super().__init__(op.attrs["rule"], b)
        self.tag = op.attrs.get("tag")

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "tie_slope":
            return [self.b.op(op.name, *self.args(op), tag=self.tag, **op.attrs)]
        return self.copy(op)


def apply_rule(
    b: Builder, op: Op, args: Sequence[Value], results: Sequence[Value], cotangents: Sequence[Value]
) -> list[Value]:
    """Inlines a hand-written rule. Cotangents that are all 0 give 0, whatever it makes of them."""
    rule: Function = op.attrs["rule"]
    for inner in rule.walk():
        is_own = "buffer" in inner.attrs and inner.buffer in op.attrs["own"]
        if not (is_own or is_repeatable(inner) or OPS[inner.name].effects == Effect.REPORTS):
            raise GradientError(
                f"the rule of {rule.name}() may use no memory that changes, but its own arrays",
                inner.location,
            )
    params = [*cotangents, *(results if "tag" in op.attrs else ()), *args[len(results) :]]
    shares = _RuleInliner(op, b).region(rule.body, params)
    is_idle = b.all([b.op("eq", x, 0) for x in cotangents])
    spoilt = [b.op("and", is_idle, b.op("ne", x, x)) for x in shares]
    return [b.op("select", bad, 0, x) for bad, x in zip(spoilt, shares, strict=True)]
