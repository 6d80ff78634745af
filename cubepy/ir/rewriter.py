"""The base of most passes. It rebuilds a function, folding constants and sharing expressions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.ops import OPS
from cubepy.ir.types import BOOL


class Rewriter:
    """Copies a function. A pass overrides `visit` for the operations that it changes."""

    def __init__(self, function: Function, builder: Builder | None = None) -> None:
        self.function = function
        self.b = builder or Builder(Region([value.type for value in function.body.params]))
        self.values: dict[Value, Value] = {}
        self._gets_plainly = type(self).get is Rewriter.get

    def run(self) -> Function:
        self.b.region.yields = self.body()
        return dataclasses.replace(self.function, body=self.b.region)

    def body(self) -> list[Value]:
        return self.region(self.function.body, self.b.region.params)

    def get(self, value: Value) -> Value:
        """The new value for an old one."""
        new = self.values.get(value, value)
        return self.b.known(new) if new.type is BOOL else new

    def args(self, op: Op) -> list[Value]:
        return [self.get(arg) for arg in op.args]

    def region(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        """Appends a region's operations at the builder, and gives what it yields."""
        self.values.update(zip(region.params, params, strict=True))
        self.ops(region.ops)
        return [self.get(value) for value in region.yields]

    def ops(self, ops: Sequence[Op]) -> None:
        b, values, visit = self.b, self.values, self.visit
        for op in ops:
            b.location = op.location or b.location
            results = visit(op)
            if len(op.results) == 1 == len(results):
                values[op.result] = results[0]
            else:
                values.update(zip(op.results, results, strict=True))

    def visit(self, op: Op) -> Sequence[Value]:
        return self.copy(op)

    def copy(self, op: Op) -> Sequence[Value]:
        if op.regions:
            return self._structure(op, self.args(op))
        b, info = self.b, OPS[op.name]
        if not (info.pure and self._gets_plainly):
            return b.copy(op, self.args(op))
        args = []  # the same with fewer calls, since most of a compilation's time goes here
        for arg in op.args:
            arg = self.values.get(arg, arg)
            args.append(b.known(arg) if arg.type is BOOL else arg)
        return [b.pure(op.name, args, op.result.type if info.is_told_result else None, op.attrs)]

    def _structure(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "loop":
            return self._loop(op, args[0], args[1:])
        then, otherwise = op.regions
        return self.b.if_(
            args[0], lambda: self.region(then), lambda: self.region(otherwise), **op.attrs
        )

    def _loop(self, op: Op, count: Value, initial: list[Value]) -> list[Value]:
        """Copies a loop, without the carried values that never change."""
        (body,) = op.regions
        triples = zip(op.args[1:], body.params[1:], body.yields[1:], strict=True)
        changing = [n for n, (first, now, later) in enumerate(triples) if later not in (first, now)]

        def with_changed(values: Sequence[Value]) -> list[Value]:
            changed = dict(zip(changing, values, strict=True))
            return [changed.get(n, value) for n, value in enumerate(initial)]

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            go_on, *later = self.region(body, [number, *with_changed(carried)])
            return [go_on, *(later[n] for n in changing)]

        return with_changed(self.b.loop(count, [initial[n] for n in changing], trip, **op.attrs))


class ConditionFolder(Rewriter):
    """Copies a function in which some conditions are known to be `TRUE` or `FALSE`."""

    def __init__(self, function: Function, decided: Mapping[Value, Value] | None = None) -> None:
        super().__init__(function)
        self.decided = dict(decided or {})

    def get(self, value: Value) -> Value:
        return self.decided.get(value) or super().get(value)
