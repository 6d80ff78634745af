"""Ranges, generators, and what `range`, `zip`, `enumerate` and the like make of run-time values."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from cubepy.frontend.core import generators, loops, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import Generator, Iteration, Scalar
from cubepy.frontend.objects import sequences
from cubepy.frontend.objects.comptime import ComptimeHandlers
from cubepy.frontend.operations import iteration, operators
from cubepy.ir.nodes import TRUE, Value


@handles(Iteration)
class IterationHandlers(Handlers):
    def iterate(self, ctx: Context, items: Iteration) -> Iteration:
        if items.one_shot_depth is not None:
            if items.spent or items.one_shot_depth < ctx.loop_depth:
                raise generators.walked_again(ctx)
            items.spent = True
        return replace(items, one_shot_depth=None, spent=False)

    def length(self, ctx: Context, items: Iteration) -> Any:
        if items.one_shot_depth is not None:
            return super().length(ctx, items)
        return numbers.compute(ctx, "max", items.count, 0)

    def contains(self, ctx: Context, items: Iteration, wanted: Any) -> Any:
        return operators.any_equal(ctx, items, wanted)

    def python_class(self, items: Iteration) -> Any:
        return Iterable


@handles(Generator)
class GeneratorHandlers(Handlers):
    def attribute_hint(self, name: str) -> str:
        return "a generator is inlined into the one loop that walks it, and cannot be paused"

    def contains(self, ctx: Context, items: Generator, wanted: Any) -> Any:
        def is_wanted(item: Any) -> Value:
            return operators.truth(ctx, operators.compare(ctx, ast.Eq(), wanted, item))

        return loops.search(ctx, items, is_wanted)

    def truth(self, ctx: Context, items: Generator) -> Value:
        return TRUE

    def python_class(self, items: Generator) -> Any:
        return Iterator


@handles(range)
class RangeHandlers(ComptimeHandlers):
    def iterate(self, ctx: Context, items: range) -> Iteration:
        return iteration.over_range(ctx, items.start, items.stop, items.step)

    def item_at_run_time(self, ctx: Context, items: range, key: Any) -> Any:
        return sequences.item(ctx, items, key)

    def contains(self, ctx: Context, items: range, wanted: Any) -> Any:
        """For an integer, three comparisons, however long the range is."""
        if numbers.as_scalar(ctx, wanted).value.type.is_float:
            return NotImplemented
        if not items:
            return False
        low, high = sorted((items[0], items[-1]))
        offset = operators.binary(ctx, ast.Sub(), numbers.integer(ctx, wanted, "the value"), low)
        rest = operators.binary(ctx, ast.Mod(), offset, abs(items.step))
        tests = [(ast.LtE(), low, wanted), (ast.LtE(), wanted, high), (ast.Eq(), rest, 0)]
        return Scalar(ctx.b.all([operators.truth(ctx, operators.compare(ctx, *t)) for t in tests]))
