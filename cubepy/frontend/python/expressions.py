"""Lowers each kind of expression. Each operand is evaluated once, in Python's order."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from cubepy.frontend.core import accumulators, flow, numbers, variants
from cubepy.frontend.core.context import Context, lowers
from cubepy.frontend.core.values import (
    NOTHING,
    Closure,
    FString,
    Record,
    RunTimeDict,
    Variant,
    is_comptime,
)
from cubepy.frontend.objects import dicts
from cubepy.frontend.operations import (
    attributes,
    calls,
    choices,
    formatting,
    iteration,
    operators,
    subscripts,
)
from cubepy.frontend.python import comprehensions, dynamic_refs, names
from cubepy.frontend.python.comprehensions import consumed
from cubepy.frontend.python.conditions import compare, condition, short_circuit
from cubepy.lang.intrinsics import comptime

_FAR = 1 << 62  # past the end of any array


@lowers(ast.Constant)
def _constant(ctx: Context, node: ast.Constant) -> Any:
    return node.value


@lowers(ast.Attribute)
def _attribute(ctx: Context, node: ast.Attribute) -> Any:
    holder = dynamic_refs.lower(ctx, node.value, AttributeError)
    found = dynamic_refs.apply(ctx, holder, lambda one: attributes.attribute(ctx, one, node.attr))
    return variants.narrowed(ctx, flow.readable(ctx, found, node.attr))


@lowers(ast.Subscript)
def _subscript(ctx: Context, node: ast.Subscript) -> Any:
    holder = dynamic_refs.lower(ctx, node.value)
    key = dynamic_refs.lower_key(ctx, node.slice, holder)
    found = dynamic_refs.apply(ctx, holder, lambda one: subscripts.item(ctx, one, key))
    return flow.readable(ctx, found, "this item")


@lowers(ast.Slice)
def _slice(ctx: Context, node: ast.Slice) -> slice:
    start, stop, step = (part and ctx.lower(part) for part in (node.lower, node.upper, node.step))

    def bound(value: Any, forward: int, backward: int) -> Any:
        """A bound that may be None, as a number that means the same."""
        if not isinstance(value, Variant):
            return value
        direction = 1 if step is None else ctx.comptime_int(step, "the step, beside such a bound,")
        end = forward if direction > 0 else backward
        return choices.each(
            ctx, value, lambda x: end if x is None else numbers.integer(ctx, x, "a bound")
        )

    return slice(bound(start, 0, _FAR), bound(stop, _FAR, -_FAR), step)


def _lower_unpacking(ctx: Context, nodes: list[ast.expr], at_once: bool = False) -> list[Any]:
    """Lowers a list of expressions, and expands each `*x`. `at_once` allows generators."""
    values = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values += iteration.items_of(ctx, consumed(ctx, node.value), "what `*` unpacks")
        else:
            values.append(consumed(ctx, node) if at_once else ctx.lower(node))
    return values


def _count_towards_limit(ctx: Context, items: tuple[Any, ...]) -> tuple[Any, ...]:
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
    return _count_towards_limit(ctx, tuple(_lower_unpacking(ctx, node.elts)))


@lowers(ast.List)
def _list(ctx: Context, node: ast.List) -> Record:
    return Record(list, _count_towards_limit(ctx, tuple(_lower_unpacking(ctx, node.elts))))


@lowers(ast.Set)
def _set(ctx: Context, node: ast.Set) -> Any:
    return ctx.python(
        frozenset, ctx.comptime(tuple(_lower_unpacking(ctx, node.elts)), "a set's items")
    )


@lowers(ast.Dict)
def _dict(ctx: Context, node: ast.Dict) -> dict[Any, Any] | RunTimeDict:
    pairs = []
    for key, value in zip(node.keys, node.values, strict=True):
        if key:
            pairs.append((ctx.lower(key), ctx.lower(value)))
        else:
            pairs += ctx.python(dict, _unpacked(ctx, ctx.lower(value))).items()
    return dicts.make_dict(ctx, pairs)


def _unpacked(ctx: Context, value: Any) -> Any:
    return (
        value.items if isinstance(value, RunTimeDict) else ctx.comptime(value, "what `**` unpacks")
    )


@lowers(ast.BinOp)
def _binary(ctx: Context, node: ast.BinOp) -> Any:
    a, b = ctx.lower(node.left), ctx.lower(node.right)
    return operators.binary(ctx, node.op, variants.present(ctx, a), variants.present(ctx, b))


@lowers(ast.UnaryOp)
def _unary(ctx: Context, node: ast.UnaryOp) -> Any:
    if isinstance(node.op, ast.Not):
        return choices.as_bool(ctx.b.op("not", condition(ctx, node.operand)))
    return operators.unary(ctx, node.op, ctx.lower(node.operand))


@lowers(ast.BoolOp)
def _boolean(ctx: Context, node: ast.BoolOp) -> Any:
    steps = [lambda part=part: ctx.lower(part) for part in node.values]
    return short_circuit(ctx, isinstance(node.op, ast.And), steps)


@lowers(ast.Compare)
def _compare(ctx: Context, node: ast.Compare) -> Any:
    def chain(left: Any, link: int) -> Any:
        right = ctx.lower(node.comparators[link])
        result = compare(ctx, node.ops[link], left, right)
        if link + 1 == len(node.ops):
            return result
        return short_circuit(ctx, True, [lambda: result, lambda: chain(right, link + 1)])

    return chain(ctx.lower(node.left), 0)


@lowers(ast.IfExp)
def _conditional(ctx: Context, node: ast.IfExp) -> Any:
    test = condition(ctx, node.test)
    return flow.choose(ctx, test, lambda: ctx.lower(node.body), lambda: ctx.lower(node.orelse))


@lowers(ast.NamedExpr)
def _walrus(ctx: Context, node: ast.NamedExpr) -> Any:
    values = []  # one for each try, as an accumulator may be lowered again from a wider start

    def assign(ctx: Context, node: ast.NamedExpr) -> None:
        values.append(ctx.lower(node.value))
        names.assign(ctx, node.target, values[-1])

    accumulators.watched(assign)(ctx, node)
    return values[-1]


@lowers(ast.Call)
def lower_call(ctx: Context, node: ast.Call, use: Callable[[Any], Any] = lambda x: x) -> Any:
    """Lowers a call. For a `DynamicRef`, `use` gets each branch's result before they are merged."""
    function = dynamic_refs.lower(ctx, node.func)
    demanded, ctx.in_comptime = ctx.in_comptime, ctx.in_comptime or function is comptime
    compares_arguments = (function is min or function is max) and len(node.args) > 1
    args: list[Any] = []
    if node.args and not compares_arguments:
        args += filter(None, [comprehensions.reduced(ctx, function, node.args[0])])
    args += _lower_unpacking(ctx, node.args[len(args) :], calls.consumes_at_once(function))
    args = [0 if arg is NOTHING else arg for arg in args]  # from a call that has raised
    ctx.in_comptime = demanded
    kwargs: dict[str, Any] = {}
    for keyword in node.keywords:
        value = ctx.lower(keyword.value)
        more = {keyword.arg: value} if keyword.arg else _unpacked(ctx, value)
        kwargs = ctx.python(lambda known, more: dict(**known, **more), kwargs, more)
    return dynamic_refs.apply(
        ctx, function, lambda f: use(attributes.capture(ctx, calls.call(ctx, f, args, kwargs)))
    )


@lowers(ast.Lambda)
def closure(ctx: Context, node: ast.Lambda | ast.FunctionDef) -> Closure:
    args = node.args
    positional = [*args.posonlyargs, *args.args]
    pairs = [*zip(positional[len(positional) - len(args.defaults) :], args.defaults, strict=True)]
    pairs += [(a, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True) if d]
    ctx.frame.captured = True
    return Closure(node, ctx.frame, {arg.arg: ctx.lower(default) for arg, default in pairs})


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
            parts += formatting.formatted(ctx, value, spec, conversion)
        else:
            parts.append(ctx.lower(piece))
    return "".join(parts) if is_comptime(tuple(parts)) else FString(parts)
