"""Forward mode: each active value is joined by its tangent, along one direction.

    y = sin x       ->      y = sin x
                            dy = chain dx, (cos x)

It saves nothing, so it serves `grad` and `jacobian` through loops and arrays, at any depth.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.autodiff import rules
from cubepy.autodiff.activity import Cell, Node, cell_of
from cubepy.autodiff.linearity import is_linear
from cubepy.autodiff.reverse import apply_rule
from cubepy.autodiff.shadows import shadow_of
from cubepy.errors import GradientError
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Function, Op, Region, Value, const
from cubepy.ir.rewriter import Rewriter


class Forward(Rewriter):
    def __init__(self, function: Function, b: Builder, active: set[Node]) -> None:
        super().__init__(function, b)
        self.active = active
        self.tangents: dict[Value, Value] = {}
        self.shadows = {cell: shadow_of(cell) for cell in active if isinstance(cell, Cell)}

    def along(self, args: Sequence[Value], direction: int) -> list[Value]:
        """The derivatives of the function's results with respect to one of its parameters."""
        body = self.function.body
        param = body.params[direction]
        self.tangents = {param: const(rules.working_type(param.type), 1)}
        self.region(body, args)
        return list(map(self.tangent, body.yields))

    def tangent(self, value: Value) -> Value:
        return self.tangents.get(value) or const(rules.working_type(value.type), 0)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.regions:
            return self._branch(op) if op.name == "if" else self._loop_with_tangents(op)
        results, args = self.copy(op), self.args(op)
        if op.name in ("load", "store", "atomic"):
            self._access(op, args)
        elif op.name == "custom_rule" and not self.active.isdisjoint(op.results):
            self._custom_rule(op, args, results)
        elif op.results and op.result in self.active:
            self.tangents[op.result] = self._derived(op, args)
        return results

    def _derived(self, op: Op, args: list[Value]) -> Value:
        b, dtype = self.b, rules.working_type(op.result.type)
        if op.name in rules.IDENTITIES:
            return b.cast(self.tangent(op.args[0]), dtype)
        if op.name == "select":
            return b.op("select", args[0], *map(self.tangent, op.args[1:]))
        found: Value = const(dtype, 0)
        for x, slope in zip(op.args, rules.slopes(b, op, args), strict=True):
            found = rules.total(b, found, rules.scaled(b, op, self.tangent(x), slope))
        return found

    def _access(self, op: Op, args: list[Value]) -> None:
        if (shadow := self.shadows.get(cell_of(op))) is None:
            return
        b, (index, mask) = self.b, args[:2]
        if op.name == "load":
            self.tangents[op.result] = b.load(shadow, self.tangent(op.result).type, index, mask)
        elif op.name == "store":
            b.store(shadow, index, self.tangent(op.args[2]), mask)
        elif op.attrs["kind"] != "load":
            b.atomic(op.attrs["kind"], shadow, index, self.tangent(op.args[2]), mask=mask)

    def _custom_rule(self, op: Op, args: list[Value], results: Sequence[Value]) -> None:
        """If a rule is linear in its cotangent, a unit cotangent gives a row of the Jacobian."""
        rule = op.attrs["rule"]
        if not (op.attrs["is_built_in"] or is_linear(rule, rule.body.params[: len(results)])):
            raise GradientError(
                f"the rule of {rule.name}() is not linear in its cotangent, and it must be where "
                "grad() or jacobian() goes through a loop or a local array",
                op.location,
                "unroll the loop, or use a Tape",
            )
        b, inputs = self.b, op.args[len(op.results) :][: op.attrs["inputs"]]
        for result in filter(self.active.__contains__, op.results):
            unit = [const(rules.working_type(x.type), x is result) for x in op.results]
            found: Value = const(rules.working_type(result.type), 0)
            for x, slope in zip(inputs, apply_rule(b, op, args, results, unit), strict=True):
                term = rules.scaled(b, op, self.tangent(x), b.cast(slope, self.tangent(x).type))
                found = rules.total(b, found, b.cast(term, found.type))
            self.tangents[result] = found

    def _branch(self, op: Op) -> list[Value]:
        active = [n for n, result in enumerate(op.results) if result in self.active]

        def arm(region: Region) -> list[Value]:
            return self.region(region) + [self.tangent(region.yields[n]) for n in active]

        then, otherwise = op.regions
        found = self.b.if_(self.get(op.args[0]), lambda: arm(then), lambda: arm(otherwise))
        own = len(op.results)
        self.tangents.update(zip((op.results[n] for n in active), found[own:], strict=True))
        return found[:own]

    def _loop_with_tangents(self, op: Op) -> list[Value]:
        (body,), own, (count, *initial) = op.regions, len(op.results), self.args(op)
        pairs = enumerate(zip(body.params[1:], op.results, strict=True))
        active = [n for n, pair in pairs if not self.active.isdisjoint(pair)]

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            self.tangents.update(
                zip((body.params[1 + n] for n in active), carried[own:], strict=True)
            )
            later = self.region(body, [number, *carried[:own]])
            return later + [self.tangent(body.yields[1 + n]) for n in active]

        first = [self.tangent(op.args[1 + n]) for n in active]
        found = self.b.loop(count, initial + first, trip, **op.attrs)
        self.tangents.update(zip((op.results[n] for n in active), found[own:], strict=True))
        return found[:own]
