"""`match`, and its patterns."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from cubepy.frontend.core import flow, variants
from cubepy.frontend.core.context import Context, lowers
from cubepy.frontend.core.values import (
    BOOLEAN,
    NOTHING,
    Record,
    RunTimeDict,
    Scalar,
    Variant,
    describe,
    literal,
)
from cubepy.frontend.operations import attributes, calls, operators, records
from cubepy.frontend.python import names
from cubepy.frontend.python.conditions import compare, condition, note_test
from cubepy.frontend.syntax import assigned_names
from cubepy.ir.nodes import FALSE, TRUE, Value, clock
from cubepy.ir.types import DType

Captures = dict[str, Any]
# A pattern such as `int(n)` matches its one argument against the whole subject.
_MATCH_THEMSELVES = (bool, bytes, dict, float, frozenset, int, list, set, str, tuple)


@lowers(ast.Match)
def _match(ctx: Context, node: ast.Match) -> None:
    note_test(ctx, subject := ctx.lower(node.subject))

    # Cases follow one another, and a unit that has matched leaves them, so they do not nest.
    matched = f"matched {clock()}"

    def attempt(case: ast.match_case) -> None:
        def run() -> None:
            steps = [functools.partial(ctx.lower, statement) for statement in case.body]
            flow.sequence(ctx, [*steps, lambda: flow.leave(ctx, matched)])

        def guarded() -> None:
            for name, value in captures.items():
                ctx.bind(names.key_of(ctx, name), value)
            flow.branch(ctx, condition(ctx, case.guard) if case.guard else TRUE, run, list)

        captures: Captures = {}
        with ctx.at(case.pattern):
            flow.branch(ctx, _matches(ctx, case.pattern, subject, captures), guarded, list)

    flow.sequence(ctx, [functools.partial(attempt, case) for case in node.cases])
    flow.rejoin(ctx, matched)


def _matches(ctx: Context, pattern: ast.pattern, subject: Any, captures: Captures) -> Value:
    """Whether the subject matches. It adds to `captures`, which are valid only where it does."""
    subject = variants.narrowed(ctx, subject)
    if isinstance(pattern, ast.MatchAs):
        if pattern.name:
            captures[pattern.name] = subject
        return _matches(ctx, pattern.pattern, subject, captures) if pattern.pattern else TRUE
    if isinstance(pattern, ast.MatchOr):
        return _first(ctx, [(TRUE, option, subject) for option in pattern.patterns], captures)
    if isinstance(subject, Variant):
        pairs = zip(subject.flags, subject.options, strict=True)
        return _first(ctx, [(flag.value, pattern, option) for flag, option in pairs], captures)
    if isinstance(pattern, ast.MatchValue):
        return operators.truth(ctx, compare(ctx, ast.Eq(), subject, ctx.lower(pattern.value)))
    if isinstance(pattern, ast.MatchSingleton):
        if isinstance(subject, Scalar) and subject.kind == BOOLEAN and pattern.value is not None:
            return subject.value if pattern.value else ctx.b.op("not", subject.value)
        known = literal(subject) if isinstance(subject, np.bool_) else subject
        return TRUE if known is pattern.value else FALSE
    if isinstance(pattern, ast.MatchClass):
        parts = _of_class(ctx, pattern, subject)
    elif isinstance(pattern, ast.MatchSequence):
        parts = _of_sequence(ctx, pattern, subject, captures)
    else:
        assert isinstance(pattern, ast.MatchMapping)
        parts = _of_mapping(ctx, pattern, subject)
    result: Value = FALSE if parts is None else TRUE
    for part, item in parts or ():
        if result is not FALSE:
            result = ctx.b.op("and", result, _matches(ctx, part, item, captures))
    return result


def _first(
    ctx: Context, attempts: list[tuple[Value, ast.pattern, Any]], captures: Captures
) -> Value:
    """Whether any `(condition, pattern, subject)` matches. The first gives the captures."""
    wanted = assigned_names([attempts[0][1]])

    def attempt(pattern: ast.pattern, subject: Any) -> tuple[Any, ...]:
        own: Captures = {}
        holds = _matches(ctx, pattern, subject, own)
        return missed if holds is FALSE else (Scalar(holds), *(own[name] for name in wanted))

    missed = (Scalar(FALSE), *[NOTHING] * len(wanted))
    result: Value = FALSE
    values = missed[1:]
    for applies, pattern, subject in attempts:
        step = functools.partial(attempt, pattern, subject)
        holds, *own = flow.choose(ctx, applies, step, lambda: missed)
        if wanted and holds.value is not FALSE:
            earlier, later = (functools.partial(tuple, x) for x in (values, own))
            values = flow.choose(ctx, result, earlier, later)
        result = ctx.b.op("or", result, holds.value)
    captures.update(zip(wanted, values, strict=True))
    return result


Parts = list[tuple[ast.pattern, Any]] | None  # to match in turn; None if the subject cannot match


def _of_class(ctx: Context, pattern: ast.MatchClass, subject: Any) -> Parts:
    cls = ctx.comptime(ctx.lower(pattern.cls), "the class of a pattern")
    if not isinstance(cls, type | DType):
        raise ctx.error(f"a pattern needs a class, not {describe(cls)}")
    if not calls.call(ctx, isinstance, [subject, cls], {}):
        return None
    positional = list(pattern.patterns)
    parts: list[tuple[ast.pattern, Any]] = []
    if cls in _MATCH_THEMSELVES and len(positional) == 1:
        parts.append((positional.pop(), subject))
    fields = getattr(cls, "__match_args__", ())
    if len(positional) > len(fields):
        name = getattr(cls, "__name__", cls)
        raise ctx.error(f"{name}() takes {len(fields)} patterns by position, not {len(positional)}")
    named = [*fields[: len(positional)], *pattern.kwd_attrs]
    if len(set(named)) < len(named):
        raise ctx.error("this pattern names an attribute twice")
    for name, part in zip(named, [*positional, *pattern.kwd_patterns], strict=True):
        if not calls.call(ctx, hasattr, [subject, name], {}):
            return None
        parts.append((part, attributes.attribute(ctx, subject, name)))
    return parts


def _of_sequence(
    ctx: Context, pattern: ast.MatchSequence, subject: Any, captures: Captures
) -> Parts:
    is_list = isinstance(subject, Record) and subject.cls is list
    if not (is_list or isinstance(subject, tuple | list)):
        return None
    items, patterns = records.fields(ctx, subject) if is_list else [*subject], [*pattern.patterns]
    for at, star in enumerate(pattern.patterns):
        if isinstance(star, ast.MatchStar):
            if (end := len(items) - len(patterns) + at + 1) < at:
                return None
            if star.name:
                captures[star.name] = Record(list, tuple(items[at:end]))
            del items[at:end], patterns[at]
    return [*zip(patterns, items, strict=True)] if len(items) == len(patterns) else None


def _of_mapping(ctx: Context, pattern: ast.MatchMapping, subject: Any) -> Parts:
    items = subject.items if isinstance(subject, RunTimeDict) else subject
    keys = [ctx.comptime(ctx.lower(key), "a key of a pattern") for key in pattern.keys]
    if not isinstance(items, Mapping) or not all(key in items for key in keys):
        return None
    if pattern.rest:
        raise ctx.error("`**` is not supported in a pattern")
    return [(part, items[key]) for key, part in zip(keys, pattern.patterns, strict=True)]
