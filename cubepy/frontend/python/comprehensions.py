"""Comprehensions and generator expressions, and the calls that reduce one as it runs."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cubepy.frontend.builtins.iterables import better_by_key
from cubepy.frontend.core import accumulators, flattening, flow, limits, loops
from cubepy.frontend.core.context import Context, lowers
from cubepy.frontend.core.values import Record, Scalar
from cubepy.frontend.objects import dicts
from cubepy.frontend.operations import calls, iteration, operators
from cubepy.frontend.python import names
from cubepy.frontend.python.conditions import condition
from cubepy.frontend.syntax import assigned_names
from cubepy.ir.nodes import clock

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp

# What each takes after its iterable: by position, and by keyword.
_REDUCTIONS: dict[Any, tuple[list[str], set[str]]] = {
    sum: (["start"], {"start"}),
    math.prod: ([], {"start"}),
    min: ([], {"key", "default"}),
    max: ([], {"key", "default"}),
    any: ([], set()),
    all: ([], set()),
    next: (["default"], set()),
}


def _comprehend(
    ctx: Context, node: Comprehension, each: Callable[[], None], at_compile_time: bool
) -> None:
    """Runs `each` inside the comprehension's loops and conditions, in its own scope."""
    outer = ctx.frame
    own = frozenset(assigned_names([clause.target for clause in node.generators]))
    first = ctx.lower(node.generators[0].iter)
    frame = ctx.frame = replace(outer, locals=own, enclosing=outer, captured=False)
    is_lazy = isinstance(node, ast.GeneratorExp) and not ctx.in_comptime
    longest = limits.VECTOR_LENGTH if is_lazy else limits.UNROLLED_COPIES // ctx.unroll_factor

    def clause(depth: int) -> None:
        if depth == len(node.generators):
            return each()
        generator = node.generators[depth]
        if generator.is_async:
            raise ctx.error("`async for` is not supported in a kernel")
        items = iteration.iterate(ctx, ctx.lower(generator.iter) if depth else first)
        if at_compile_time:
            ctx.comptime(items.count, "the length of a comprehension")
        unrolled = at_compile_time or (isinstance(items.count, int) and items.count <= longest)

        def filtered(tests: list[ast.expr]) -> None:
            if not tests:
                return clause(depth + 1)
            test = condition(ctx, tests[0])
            if at_compile_time:
                ctx.comptime(Scalar(test), "the condition of a comprehension")
            return flow.branch(ctx, test, lambda: filtered(tests[1:]), list)

        def body(item: Any) -> None:
            names.assign(ctx, generator.target, item)
            filtered(generator.ifs)

        items = replace(items, unrolled=items.unrolled or unrolled)
        return loops.for_each(ctx, node, items, [], body)

    clause(0)
    ctx.frame = outer
    outer.captured |= frame.captured
    for path in ctx.paths.values():
        for name in () if frame.captured else own:
            path.env.pop((frame, name), None)


def _items(ctx: Context, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
    items: list[Any] = []
    _comprehend(ctx, node, lambda: items.append(ctx.lower(node.elt)), at_compile_time=True)
    return tuple(items)


@lowers(ast.ListComp)
def _list_comprehension(ctx: Context, node: ast.ListComp) -> Record:
    return Record(list, _items(ctx, node))


@lowers(ast.DictComp)
def _dict_comprehension(ctx: Context, node: ast.DictComp) -> Any:
    pairs: list[Any] = []

    def add() -> None:
        pairs.append((ctx.lower(node.key), ctx.lower(node.value)))

    _comprehend(ctx, node, add, at_compile_time=True)
    return dicts.make_dict(ctx, pairs)


@lowers(ast.GeneratorExp)
def _generator(ctx: Context, node: ast.GeneratorExp) -> None:
    raise ctx.error(
        "a generator expression must be used up where it is written, as by sum(...) or tuple(...)",
        "use a list comprehension, in square brackets",
    )


def consumed(ctx: Context, node: ast.expr) -> Any:
    """Lowers an expression whose items are all taken at once, so that it may be a generator."""
    if not isinstance(node, ast.GeneratorExp):
        return ctx.lower(node)
    with ctx.at(node):
        return _items(ctx, node)


def is_reduced(function: Any, call: ast.Call) -> bool:
    """Whether the call is like `sum(f(x) for x in xs)`, which can be a loop of run-time length."""
    if not (call.args and any(function is reduction for reduction in _REDUCTIONS)):
        return False
    (first, *rest), (positional, keywords) = call.args, _REDUCTIONS[function]
    stops_early = function in (any, all, next)  # a list's later items are computed even so
    return (
        (
            isinstance(first, ast.GeneratorExp)
            or (isinstance(first, ast.ListComp) and not stops_early)
        )
        and len(rest) <= len(positional)
        and not any(isinstance(arg, ast.Starred) for arg in rest)
        and all(keyword.arg in keywords and not rest for keyword in call.keywords)
    )


def reduced(ctx: Context, function: Any, call: ast.Call) -> Any:
    """Lowers a call for which `is_reduced` holds, combining each item as it is made."""
    node, *rest = call.args
    assert isinstance(node, ast.GeneratorExp | ast.ListComp)
    given = [*zip(_REDUCTIONS[function][0], rest, strict=False)]
    given += [(str(keyword.arg), keyword.value) for keyword in call.keywords]
    options = {name: ctx.lower(value) for name, value in given}
    key = options.get("key")
    result, seen = (object(), "the result"), (object(), "whether it has an item")
    starts = {sum: 0, math.prod: 1}
    ctx.bind(result, options.get("start", starts.get(function, flattening.NOTHING)))
    ctx.bind(seen, False)
    found = f"found {clock()}"

    def so_far() -> Any:
        return flow.readable(ctx, ctx.env[result].value, result[1])

    def combine() -> None:
        term, op = ctx.lower(node.elt), ast.Add() if function is sum else ast.Mult()
        accumulators.run(
            ctx, [result], lambda: ctx.bind(result, operators.binary(ctx, op, so_far(), term))
        )

    def better(term: Any) -> Any:
        if key is None:
            return calls.call(ctx, function, [so_far(), term], {})
        return better_by_key(ctx, function.__name__, so_far(), term)

    def keep_extreme() -> None:
        term = ctx.lower(node.elt)
        if key is not None:
            term = term, calls.call(ctx, key, [term], {})
        some = operators.truth(ctx, ctx.env[seen].value)
        ctx.bind(result, flow.choose(ctx, some, lambda: better(term), lambda: term))
        ctx.bind(seen, True)

    def stop() -> None:
        if function is next:
            ctx.bind(result, ctx.lower(node.elt))
        ctx.bind(seen, True)
        flow.leave(ctx, found)

    def test() -> None:
        arms = (stop, list) if function is any else (list, stop)
        flow.branch(ctx, condition(ctx, node.elt), *arms)

    steps = {any: test, all: test, min: keep_extreme, max: keep_extreme, next: stop}
    _comprehend(ctx, node, steps.get(function, combine), at_compile_time=False)
    flow.rejoin(ctx, found)
    has_item, value = ctx.env.pop(seen).value, so_far()
    del ctx.env[result]
    if function in starts:
        return value
    if function in (any, all):
        return has_item if function is any else operators.negate(ctx, has_item)
    some = operators.truth(ctx, has_item)

    def chosen() -> Any:
        return value if key is None else value[0]

    if "default" in options:
        return flow.choose(ctx, some, chosen, lambda: options["default"])
    ctx.require(some, f"{function.__name__}() of an empty sequence")
    return chosen()
