"""Comprehensions and generator expressions. Each is a generator, which a list collects."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cubepy.frontend.core import flow, generators, limits, loops
from cubepy.frontend.core.context import Context, lowers
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import Consumer, Generator, Iteration, Record, Scalar
from cubepy.frontend.objects import dicts
from cubepy.frontend.operations import choices, iteration, subscripts
from cubepy.frontend.python import names
from cubepy.frontend.python.conditions import condition
from cubepy.frontend.syntax import assigned_names

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp

_REDUCTIONS = (sum, math.prod, min, max, any, all, next)


def _generator(ctx: Context, node: Comprehension, element: Callable[[], Any]) -> Generator:
    """The comprehension's loops and conditions, in its own scope, yielding each `element()`."""
    own = frozenset(assigned_names([clause.target for clause in node.generators]))
    first = ctx.lower(node.generators[0].iter)
    outer, location = ctx.frame, ctx.b.location
    frame = replace(outer, locals=own, enclosing=outer, captured=False)
    is_lazy = isinstance(node, ast.GeneratorExp) and not ctx.in_comptime

    def clause(consumer: Consumer, depth: int = 0) -> None:
        if depth == len(node.generators):
            return consumer.take(element())
        generator = node.generators[depth]
        if generator.is_async:
            raise ctx.error("`async for` is not supported in a kernel")
        items = iteration.walk(ctx, source := ctx.lower(generator.iter) if depth else first)
        unrolled = consumer.unrolled
        if isinstance(items, Iteration):
            if consumer.is_counted:
                if known := handlers_of(source).unpack(ctx, source, None):  # as of `x[i:i + 3]`
                    items = Iteration(len(known), functools.partial(subscripts.item, ctx, source))
                ctx.comptime(items.count, "the length of a comprehension")
            most = limits.VECTOR_LENGTH if is_lazy else limits.UNROLLED_COPIES // ctx.unroll_factor
            is_short = isinstance(items.count, int) and (unrolled or items.count <= most)
            unrolled = consumer.is_counted or is_short

        def filtered(tests: list[ast.expr]) -> None:
            if not tests:
                return clause(consumer, depth + 1)
            test = condition(ctx, tests[0])
            if consumer.is_counted:
                ctx.comptime(Scalar(test), "the condition of a comprehension")
            return flow.branch(ctx, test, lambda: filtered(tests[1:]), list)

        def body(item: Any) -> None:
            names.assign(ctx, generator.target, item)
            filtered(generator.ifs)

        walked = iteration.unrolled(items) if unrolled else items
        is_reduced = not (consumer.keys or consumer.unrolled or consumer.is_counted)
        if unrolled and is_reduced and isinstance(items, Iteration) and not items.unrolled:
            walked = replace(items, unrolled=True, rolled=lambda: items, rolls_for_indexes=True)
        return loops.for_each(ctx, node, walked, consumer.keys, body)

    def produce(consumer: Consumer) -> None:
        ctx.b.location = location
        clause(consumer)
        outer.captured |= frame.captured

    return generators.make(ctx, frame, produce)


def _items(ctx: Context, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
    items = _generator(ctx, node, lambda: ctx.lower(node.elt))
    return tuple(generators.collect(ctx, items, "a comprehension"))


@lowers(ast.ListComp)
def _list_comprehension(ctx: Context, node: ast.ListComp) -> Record:
    return Record(list, _items(ctx, node))


@lowers(ast.DictComp)
def _dict_comprehension(ctx: Context, node: ast.DictComp) -> Any:
    pairs = _generator(ctx, node, lambda: (ctx.lower(node.key), ctx.lower(node.value)))
    return dicts.make_dict(ctx, generators.collect(ctx, pairs, "a comprehension"))


@lowers(ast.GeneratorExp)
def _generator_expression(ctx: Context, node: ast.GeneratorExp) -> Generator:
    ctx.frame.captured = True
    return _generator(ctx, node, lambda: ctx.lower(node.elt))


def consumed(ctx: Context, node: ast.expr) -> Any:
    """Lowers an expression whose items are all taken at once, so that it may be a generator."""
    if not isinstance(node, ast.GeneratorExp):
        return ctx.lower(node)
    with ctx.at(node):
        return _items(ctx, node)


def reduced(ctx: Context, function: Any, node: ast.expr) -> Generator | None:
    """For a call like `sum(f(x) for x in xs)`, its first argument, of any length. Else None."""
    if not any(function is reduction for reduction in _REDUCTIONS):
        return None
    stops_early = function in (any, all, next)  # a list's later items are computed even so
    if not isinstance(node, ast.GeneratorExp if stops_early else ast.GeneratorExp | ast.ListComp):
        return None
    element = node.elt
    if function in (any, all):
        return _generator(ctx, node, lambda: choices.as_bool(condition(ctx, element)))
    return _generator(ctx, node, lambda: ctx.lower(element))
