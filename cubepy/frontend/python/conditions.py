"""Conditions: the tests of `if` and `while`, and short-circuit `and` and `or`."""

from __future__ import annotations

import ast
import functools
from enum import ReprEnum
from typing import Any

from cubepy.frontend.core import flow, variants
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Scalar, Variant, is_comptime
from cubepy.frontend.objects import variant_handlers
from cubepy.frontend.operations import choices, operators
from cubepy.frontend.syntax import assigned_names
from cubepy.ir.nodes import Value, clock


def condition(ctx: Context, node: ast.expr) -> Value:
    """An expression of which only the truth matters, so that its operands need no common type."""
    with ctx.at(node):
        if not isinstance(node, ast.BoolOp):
            note_test(ctx, value := ctx.lower(node))
            return operators.truth(ctx, value)
        steps = [lambda part=part: choices.as_bool(condition(ctx, part)) for part in node.values]
        return operators.truth(ctx, short_circuit(ctx, isinstance(node.op, ast.And), steps))


def note_test(ctx: Context, value: Any) -> None:
    """Records whether a branch tests a run-time value, even one that is known in this place."""
    ctx.frame.has_comptime_test |= is_comptime(value)
    ctx.frame.has_run_time_test |= not is_comptime(value)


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


def short_circuit(ctx: Context, is_and: bool, steps: list[Any]) -> Any:
    value = steps[0]()
    for step in steps[1:]:
        truth = operators.truth(ctx, value)
        if isinstance(value, Scalar) and value.parts[0].value is truth:
            value = not is_and  # all that it can be where it is kept
        arms = (step, lambda value=value: variants.narrowed(ctx, value))
        value = flow.choose(ctx, truth, *(arms if is_and else arms[::-1]))
    return value


def compare(ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
    if isinstance(a, Variant) or isinstance(b, Variant):
        return variant_handlers.compare(ctx, op, a, b)
    is_member = isinstance(a, ReprEnum) or isinstance(b, ReprEnum)  # at run time, a plain number
    if is_member and isinstance(op, ast.Is | ast.IsNot) and Scalar in (type(a), type(b)):
        op = ast.Eq() if isinstance(op, ast.Is) else ast.NotEq()
    return operators.compare(ctx, op, a, b)
