"""Statements."""

from __future__ import annotations

import ast
import functools
from typing import Any

import numpy as np

from cubepy.errors import CompileError
from cubepy.frontend import (
    calls,
    declared,
    flow,
    iteration,
    loops,
    members,
    names,
    operators,
    records,
)
from cubepy.frontend.context import Context, lowers
from cubepy.frontend.expressions import branch_on, closure, condition, consumed
from cubepy.frontend.syntax import assigned_names
from cubepy.frontend.values import TRUTH, Matrix, Record, Scalar, Unset, is_comptime, literal
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Value
from cubepy.lang.annotations import declared as read_annotation


class _FailedAssertion(CompileError, AssertionError):
    """An `assert` that every launch would fail."""


def _steps(ctx: Context, statements: list[ast.stmt]) -> list[flow.Step]:
    return [functools.partial(ctx.lower, statement) for statement in statements]


def _block(ctx: Context, statements: list[ast.stmt]) -> flow.Step:
    return lambda: flow.sequence(ctx, _steps(ctx, statements))


@lowers(ast.Nonlocal)
def _nonlocal(ctx: Context, node: ast.Nonlocal) -> None:
    if not ctx.frame.locals.isdisjoint(node.names):
        raise ctx.error("in a kernel, `nonlocal` cannot stand inside a branch or loop")


@lowers(ast.Pass)
def _nothing(ctx: Context, node: ast.stmt) -> None:
    pass


@lowers(ast.Expr)
def _expression(ctx: Context, node: ast.Expr) -> None:
    if isinstance(ctx.lower(node.value), Matrix):
        raise ctx.error(
            "this makes a new matrix, which is then lost", "assign it: acc = cmma.mma(a, b, acc)"
        )


@lowers(ast.Assign)
def _assign(ctx: Context, node: ast.Assign) -> None:
    unpacked = len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List)
    value = consumed(ctx, node.value) if unpacked else ctx.lower(node.value)
    for target in node.targets:
        names.assign(ctx, target, value)


@lowers(ast.AnnAssign)
def _annotated(ctx: Context, node: ast.AnnAssign) -> None:
    if node.value is None:
        return
    value, frame = ctx.lower(node.value), ctx.frame
    annotation = ctx.comptime(ctx.lower(node.annotation), "an annotation")
    wanted = ctx.python(read_annotation, annotation, frame.function.__globals__, frame.type_names)
    what = f"`{ast.unparse(node.target)}`"
    names.assign(ctx, node.target, declared.conform(ctx, value, wanted, dict(frame.bound), what))


@lowers(ast.AugAssign)
def _augmented(ctx: Context, node: ast.AugAssign) -> None:
    def updated(old: Any) -> Any:
        return operators.binary(ctx, node.op, old, ctx.lower(node.value), in_place=True)

    target = node.target
    if isinstance(target, ast.Subscript):
        holder, key = ctx.lower(target.value), ctx.lower(target.slice)
        with ctx.at(target):
            old = members.item(ctx, holder, key)
        members.set_item(ctx, holder, key, updated(old))
    elif isinstance(target, ast.Attribute):
        holder = ctx.lower(target.value)
        old = members.attribute(ctx, holder, target.attr)
        members.set_attribute(ctx, holder, target.attr, updated(old))
    else:
        names.assign(ctx, target, updated(old := ctx.lower(target)))
    if records.is_vector(old):
        records.retire(ctx, old)


@lowers(ast.Delete)
def _delete(ctx: Context, node: ast.Delete) -> None:
    for target in node.targets:
        if not isinstance(target, ast.Name):
            raise ctx.error("only a name can be deleted in a kernel")
        ctx.lower(target)
        gone = Unset(f"`{{name}}` was deleted at {ctx.b.location}")
        ctx.bind(names.key_of(ctx, target.id), gone)


@lowers(ast.FunctionDef)
def _define(ctx: Context, node: ast.FunctionDef) -> None:
    if node.decorator_list:
        raise ctx.error("a function inside a kernel cannot have decorators", "it needs no @cube")
    ctx.bind(names.key_of(ctx, node.name), closure(ctx, node))


@lowers(ast.Return)
def _return(ctx: Context, node: ast.Return) -> None:
    calls.leave_with(ctx, ctx.lower(node.value) if node.value else None)


@lowers(ast.Break, ast.Continue)
def _jump(ctx: Context, node: ast.Break | ast.Continue) -> None:
    flow.leave(ctx, type(node).__name__.lower())


@lowers(ast.If)
def _if(ctx: Context, node: ast.If) -> None:
    branch_on(ctx, node.test, _block(ctx, node.body), _block(ctx, node.orelse))


@lowers(ast.While)
def _while(ctx: Context, node: ast.While) -> None:
    def trip(_: Value) -> None:
        branch_on(ctx, node.test, _block(ctx, node.body), lambda: flow.leave(ctx, "done"))

    keys = [names.key_of(ctx, name) for name in assigned_names([node.test, *node.body])]
    loops.loop(ctx, node, UNBOUNDED, keys, trip)
    loops.finish(ctx, _steps(ctx, node.orelse))


@lowers(ast.For)
def _for(ctx: Context, node: ast.For) -> None:
    ctx.walked = []
    with ctx.at(node.iter):
        items = iteration.iterate(ctx, ctx.lower(node.iter))
    lists = list(ctx.walked)
    if isinstance(node.target, ast.Name) and items.idle:
        earlier = ctx.env.get(names.key_of(ctx, node.target.id))
        if earlier is None or isinstance(earlier.value, Unset):
            names.assign(ctx, node.target, items.idle())

    def body(item: Any) -> None:
        names.assign(ctx, node.target, item)
        _block(ctx, node.body)()

    keys = [names.key_of(ctx, name) for name in assigned_names([node.target, *node.body])]
    loops.for_each(ctx, node, items, keys, body)
    if any(len(walked.initial) != length for walked, length in lists):
        raise iteration.resized(ctx)
    loops.finish(ctx, _steps(ctx, node.orelse))


@lowers(ast.Assert)
def _assert(ctx: Context, node: ast.Assert) -> None:
    if (holds := condition(ctx, node.test)) is TRUE:
        return
    message = f"assert {ast.unparse(node.test)} failed"

    def add_reason() -> None:
        nonlocal message
        if node.msg:
            reason = ctx.as_python(ctx.lower(node.msg))
            message += (
                f": {ctx.python(str, reason) if is_comptime(reason) else ast.unparse(node.msg)}"
            )

    flow.branch(ctx, holds, list, add_reason)
    if holds is FALSE and ctx.nesting == 0:
        raise _FailedAssertion(message, ctx.b.location)
    ctx.check(holds, "assert", message)


@lowers(ast.Raise)
def _raise(ctx: Context, node: ast.Raise) -> None:
    """Stops the compilation, which is what a `raise` under a comptime branch is for."""
    hint = "a `raise` stops the compilation; to fail at run time, use `assert condition, message`"
    try:
        error = ctx.lower(node.exc) if node.exc else None
    except CompileError as cause:
        raise CompileError(cause.message, cause.location, hint) from None
    if isinstance(error, type) and issubclass(error, BaseException):
        error = ctx.python(error)
    if not isinstance(error, BaseException):
        raise ctx.error("`raise` needs an exception", hint)
    message = ": ".join(filter(None, [type(error).__name__, ctx.python(str, error)]))
    raise ctx.error(message, hint if ctx.nesting else "") from error


@lowers(ast.Match)
def _match(ctx: Context, node: ast.Match) -> None:
    subject = ctx.lower(node.subject)

    # Cases follow one another, and a unit that has matched leaves them, so they do not nest.
    matched = f"matched {node.lineno}"

    def attempt(case: ast.match_case) -> None:
        def run() -> None:
            flow.sequence(ctx, [*_steps(ctx, case.body), lambda: flow.leave(ctx, matched)])

        def guarded() -> None:
            for name, value in captures.items():
                ctx.bind(names.key_of(ctx, name), value)
            flow.branch(ctx, condition(ctx, case.guard) if case.guard else TRUE, run, list)

        captures: dict[str, Any] = {}
        with ctx.at(case.pattern):
            flow.branch(ctx, _matches(ctx, case.pattern, subject, captures), guarded, list)

    flow.sequence(ctx, [functools.partial(attempt, case) for case in node.cases])
    flow.rejoin(ctx, matched)


def _matches(ctx: Context, pattern: ast.pattern, subject: Any, captures: dict[str, Any]) -> Value:
    if isinstance(pattern, ast.MatchValue):
        return operators.truth(
            ctx, operators.compare(ctx, ast.Eq(), subject, ctx.lower(pattern.value))
        )
    if isinstance(pattern, ast.MatchSingleton):
        if isinstance(subject, Scalar) and subject.kind == TRUTH and pattern.value is not None:
            return subject.value if pattern.value else ctx.b.op("not", subject.value)
        return (
            TRUE
            if (literal(subject) if isinstance(subject, np.bool_) else subject) is pattern.value
            else FALSE
        )
    if isinstance(pattern, ast.MatchOr) and not assigned_names([pattern]):
        tests = [_matches(ctx, option, subject, captures) for option in pattern.patterns]
        return functools.reduce(lambda a, b: ctx.b.op("or", a, b), tests)
    if isinstance(pattern, ast.MatchAs):
        if pattern.name:
            captures[pattern.name] = subject
        return _matches(ctx, pattern.pattern, subject, captures) if pattern.pattern else TRUE
    if isinstance(pattern, ast.MatchSequence):
        items = (
            ctx.fields(subject) if isinstance(subject, Record) and subject.cls is list else subject
        )
        if not any(isinstance(part, ast.MatchStar) for part in pattern.patterns):
            if not isinstance(items, tuple | list) or len(items) != len(pattern.patterns):
                return FALSE
            pairs = zip(pattern.patterns, items, strict=True)
            return ctx.b.all([_matches(ctx, part, item, captures) for part, item in pairs])
    raise ctx.error("this pattern is not supported in a kernel", "match on numbers, `|` and `_`")
