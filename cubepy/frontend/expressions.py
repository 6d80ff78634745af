"""Expressions. Each operand is evaluated once, in Python's order."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cubepy.frontend import (
    calls,
    flow,
    holders,
    iteration,
    limits,
    loops,
    members,
    names,
    operators,
    output,
)
from cubepy.frontend.context import Context, lowers
from cubepy.frontend.syntax import assigned_names
from cubepy.frontend.values import Closure, Keywords, Record, Scalar, Text, is_comptime
from cubepy.ir.nodes import FALSE, Const, Value, clock
from cubepy.lang.intrinsics import comptime


@lowers(ast.Constant)
def _constant(ctx: Context, node: ast.Constant) -> Any:
    return node.value


@lowers(ast.Attribute)
def _attribute(ctx: Context, node: ast.Attribute) -> Any:
    holder = holders.lower(ctx, node.value)
    return holders.each(ctx, holder, lambda one: members.attribute(ctx, one, node.attr))


@lowers(ast.Subscript)
def _subscript(ctx: Context, node: ast.Subscript) -> Any:
    holder, key = holders.lower(ctx, node.value), ctx.lower(node.slice)
    return holders.each(ctx, holder, lambda one: members.item(ctx, one, key))


@lowers(ast.Slice)
def _slice(ctx: Context, node: ast.Slice) -> slice:
    return slice(*(part and ctx.lower(part) for part in (node.lower, node.upper, node.step)))


def _spread(ctx: Context, nodes: list[ast.expr], at_once: bool = False) -> list[Any]:
    values = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values += iteration.items_of(ctx, consumed(ctx, node.value), "what `*` unpacks")
        else:
            values.append(consumed(ctx, node) if at_once else ctx.lower(node))
    return values


def _weighed(ctx: Context, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Counts nested items towards the kernel's size, since `t = (t, t)` doubles them."""
    pending = [items]
    for group in pending:
        pending += [
            x.initial if isinstance(x, Record) else x
            for x in group
            if isinstance(x, tuple | Record)
        ]
    ctx.steps += sum(map(len, pending)) // 4
    return items


@lowers(ast.Tuple)
def _tuple(ctx: Context, node: ast.Tuple) -> tuple[Any, ...]:
    return _weighed(ctx, tuple(_spread(ctx, node.elts)))


@lowers(ast.List)
def _list(ctx: Context, node: ast.List) -> Record:
    return Record(list, _weighed(ctx, tuple(_spread(ctx, node.elts))))


@lowers(ast.Set)
def _set(ctx: Context, node: ast.Set) -> Any:
    return ctx.python(frozenset, ctx.comptime(tuple(_spread(ctx, node.elts)), "a set's items"))


@lowers(ast.Dict)
def _dict(ctx: Context, node: ast.Dict) -> dict[Any, Any] | Keywords:
    result: dict[Any, Any] = {}
    for key, value in zip(node.keys, node.values, strict=True):
        if key:
            more = [(ctx.comptime(ctx.lower(key), "a dict's key"), ctx.lower(value))]
        else:
            more = _unpacked(ctx, ctx.lower(value))
        ctx.python(result.update, more)
    return result if is_comptime((*result.values(),)) else Keywords(result)


def _unpacked(ctx: Context, value: Any) -> Any:
    return value.items if isinstance(value, Keywords) else ctx.comptime(value, "what `**` unpacks")


@lowers(ast.BinOp)
def _binary(ctx: Context, node: ast.BinOp) -> Any:
    return operators.binary(ctx, node.op, ctx.lower(node.left), ctx.lower(node.right))


@lowers(ast.UnaryOp)
def _unary(ctx: Context, node: ast.UnaryOp) -> Any:
    if isinstance(node.op, ast.Not):
        return _as_value(ctx.b.op("not", condition(ctx, node.operand)))
    return operators.unary(ctx, node.op, ctx.lower(node.operand))


def _as_value(truth: Value) -> Any:
    return truth.value if isinstance(truth, Const) else Scalar(truth)


def condition(ctx: Context, node: ast.expr) -> Value:
    """An expression of which only the truth matters, so that its operands need no common type."""
    with ctx.at(node):
        if not isinstance(node, ast.BoolOp):
            return operators.truth(ctx, ctx.lower(node))
        steps = [lambda part=part: _as_value(condition(ctx, part)) for part in node.values]
        return operators.truth(ctx, _short_circuit(ctx, isinstance(node.op, ast.And), steps))


def branch_on(ctx: Context, test: ast.expr, then: flow.Step, otherwise: flow.Step) -> None:
    """Branches on a test. An arm sees the names that `:=` must have bound on the way to it."""
    if not (isinstance(test, ast.BoolOp) and assigned_names([test])):
        return flow.branch(ctx, condition(ctx, test), then, otherwise)
    is_and, cut_short, finished = isinstance(test.op, ast.And), f"cut {clock()}", f"ran {clock()}"
    arms = (list, lambda: flow.leave(ctx, cut_short))[:: 1 if is_and else -1]
    steps = [functools.partial(branch_on, ctx, part, *arms) for part in test.values]
    flow.sequence(ctx, [*steps, then if is_and else otherwise, lambda: flow.leave(ctx, finished)])
    flow.rejoin(ctx, cut_short)
    flow.sequence(ctx, [otherwise if is_and else then])
    return flow.rejoin(ctx, finished)


def _short_circuit(ctx: Context, is_and: bool, steps: list[Any]) -> Any:
    value = steps[0]()
    for step in steps[1:]:
        truth = operators.truth(ctx, value)
        if isinstance(value, Scalar) and value.value is truth:
            value = not is_and  # all that it can be where it is kept
        arms = (step, lambda value=value: value)
        value = flow.choose(ctx, truth, *(arms if is_and else arms[::-1]))
    return value


@lowers(ast.BoolOp)
def _boolean(ctx: Context, node: ast.BoolOp) -> Any:
    steps = [lambda part=part: ctx.lower(part) for part in node.values]
    return _short_circuit(ctx, isinstance(node.op, ast.And), steps)


@lowers(ast.Compare)
def _compare(ctx: Context, node: ast.Compare) -> Any:
    def chain(left: Any, link: int) -> Any:
        right = ctx.lower(node.comparators[link])
        result = operators.compare(ctx, node.ops[link], left, right)
        if link + 1 == len(node.ops):
            return result
        return _short_circuit(ctx, True, [lambda: result, lambda: chain(right, link + 1)])

    return chain(ctx.lower(node.left), 0)


@lowers(ast.IfExp)
def _conditional(ctx: Context, node: ast.IfExp) -> Any:
    test = condition(ctx, node.test)
    return flow.choose(ctx, test, lambda: ctx.lower(node.body), lambda: ctx.lower(node.orelse))


@lowers(ast.NamedExpr)
def _walrus(ctx: Context, node: ast.NamedExpr) -> Any:
    names.assign(ctx, node.target, value := ctx.lower(node.value))
    return value


@lowers(ast.Call)
def lower_call(ctx: Context, node: ast.Call, use: Callable[[Any], Any] = lambda x: x) -> Any:
    """`use` takes the result before it is joined with those of other picks from a list."""
    function = holders.lower(ctx, node.func)
    if node.args and isinstance(first := node.args[0], ast.GeneratorExp) and not node.keywords:
        if any(function is reduction for reduction in _REDUCTIONS) and len(node.args) == 1:
            return _reduce(ctx, function, first, _REDUCTIONS[function])
        if function is sum and len(node.args) == 2:
            return _reduce(ctx, sum, first, ctx.lower(node.args[1]))
    demanded, ctx.in_comptime = ctx.in_comptime, ctx.in_comptime or function is comptime
    args = _spread(ctx, node.args, calls.consumes_at_once(function))
    ctx.in_comptime = demanded
    kwargs: dict[str, Any] = {}
    for keyword in node.keywords:
        value = ctx.lower(keyword.value)
        more = {keyword.arg: value} if keyword.arg else _unpacked(ctx, value)
        kwargs = ctx.python(lambda known, more: dict(**known, **more), kwargs, more)
    return holders.each(
        ctx, function, lambda f: use(members.from_outside(ctx, calls.call(ctx, f, args, kwargs)))
    )


@lowers(ast.Lambda)
def closure(ctx: Context, node: ast.Lambda | ast.FunctionDef) -> Closure:
    args = node.args
    positional = [*args.posonlyargs, *args.args]
    pairs = [*zip(positional[len(positional) - len(args.defaults) :], args.defaults, strict=True)]
    pairs += [(a, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True) if d]
    ctx.frame.captured = True
    return Closure(node, ctx.frame, {arg.arg: ctx.lower(default) for arg, default in pairs})


def _comprehend(
    ctx: Context, node: ast.ListComp | ast.GeneratorExp, each: Callable[[], None], unrolled: bool
) -> None:
    """Runs `each` inside the comprehension's loops and conditions, in its own scope."""
    outer = ctx.frame
    own = frozenset(assigned_names([clause.target for clause in node.generators]))
    first = ctx.lower(node.generators[0].iter)
    frame = ctx.frame = replace(outer, locals=own, enclosing=outer)

    def clause(depth: int) -> None:
        if depth == len(node.generators):
            return each()
        generator = node.generators[depth]
        if generator.is_async:
            raise ctx.error("`async for` is not supported in a kernel")
        items = iteration.iterate(ctx, ctx.lower(generator.iter) if depth else first)
        if unrolled:
            ctx.comptime(items.count, "the length of a comprehension")
        short = isinstance(items.count, int) and items.count <= limits.VECTOR_LENGTH

        def filtered(tests: list[ast.expr]) -> None:
            if not tests:
                return clause(depth + 1)
            test = condition(ctx, tests[0])
            if unrolled:
                ctx.comptime(Scalar(test), "the condition of a comprehension")
            return flow.branch(ctx, test, lambda: filtered(tests[1:]), list)

        def body(item: Any) -> None:
            names.assign(ctx, generator.target, item)
            filtered(generator.ifs)

        items = replace(items, unrolled=items.unrolled or unrolled or short)
        return loops.for_each(ctx, node, items, [], body)

    clause(0)
    ctx.frame = outer
    for path in ctx.paths.values():
        for name in own:
            path.env.pop((frame, name), None)


def _items(ctx: Context, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
    items: list[Any] = []
    _comprehend(ctx, node, lambda: items.append(ctx.lower(node.elt)), unrolled=True)
    return tuple(items)


@lowers(ast.ListComp)
def _list_comprehension(ctx: Context, node: ast.ListComp) -> Record:
    return Record(list, _items(ctx, node))


@lowers(ast.GeneratorExp)
def _generator(ctx: Context, node: ast.GeneratorExp) -> None:
    raise ctx.error(
        "a generator expression must be used up where it is written, as by sum(...) or tuple(...)",
        "use a list comprehension, in square brackets",
    )


def consumed(ctx: Context, node: ast.expr) -> Any:
    """An expression whose items are all taken at once, so that it may be a generator."""
    if not isinstance(node, ast.GeneratorExp):
        return ctx.lower(node)
    with ctx.at(node):
        return _items(ctx, node)


_REDUCTIONS: dict[Any, Any] = {sum: 0, math.prod: 1, any: False, all: True, min: 0, max: 0}


def _reduce(ctx: Context, reduction: Any, node: ast.GeneratorExp, start: Any) -> Any:
    """One of `_REDUCTIONS` of a generator, whose length may be known only at run time."""
    key, seen = (object(), "the result"), (object(), "whether it has an item")
    ctx.bind(key, start)
    ctx.bind(seen, False)

    def so_far() -> Any:
        return flow.readable(ctx, ctx.env[key].value, key[1])

    def combine() -> None:
        term, op = ctx.lower(node.elt), ast.Add() if reduction is sum else ast.Mult()
        ctx.bind(key, operators.binary(ctx, op, so_far(), term))

    def keep_extreme() -> None:
        term, some = ctx.lower(node.elt), operators.truth(ctx, ctx.env[seen].value)
        best = flow.choose(
            ctx, some, lambda: calls.call(ctx, reduction, [so_far(), term], {}), lambda: term
        )
        ctx.bind(key, best)
        ctx.bind(seen, True)

    def decide() -> None:
        ctx.bind(key, reduction is any)
        flow.leave(ctx, "break")

    def test() -> None:
        arms = (decide, list)
        flow.branch(ctx, condition(ctx, node.elt), *(arms if reduction is any else arms[::-1]))

    step = test if reduction in (any, all) else keep_extreme if reduction in (min, max) else combine
    _comprehend(ctx, node, step, unrolled=False)
    flow.rejoin(ctx, "break")
    some = operators.truth(ctx, ctx.env.pop(seen).value)
    if step is keep_extreme:
        if some is FALSE:
            raise ctx.error(f"{reduction.__name__}() of an empty sequence")
        ctx.check(some, "value", f"{reduction.__name__}() of an empty sequence")
    result = so_far()
    del ctx.env[key]
    return result


@lowers(ast.JoinedStr)
def _f_string(ctx: Context, node: ast.JoinedStr) -> Any:
    parts: list[Any] = []
    for piece in node.values:
        if isinstance(piece, ast.FormattedValue):
            value = ctx.lower(piece.value)
            spec = (
                ctx.comptime(ctx.lower(piece.format_spec), "a format") if piece.format_spec else ""
            )
            conversion = chr(piece.conversion) if piece.conversion > 0 else ""
            parts += output.formatted(ctx, value, spec, conversion)
        else:
            parts.append(ctx.lower(piece))
    return "".join(parts) if is_comptime(tuple(parts)) else Text(parts)
