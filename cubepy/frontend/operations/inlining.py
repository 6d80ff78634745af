"""Inlines a call: binds its arguments, lowers the body in a new frame, and merges its returns."""

from __future__ import annotations

import ast
import functools
import inspect
from collections import OrderedDict
from typing import Any

from cubepy.frontend import syntax
from cubepy.frontend.core import flow, generators, hints, limits, variants
from cubepy.frontend.core.context import Context, Frame
from cubepy.frontend.core.values import (
    UNSET,
    Closure,
    Generator,
    Record,
    RunTimeDict,
    Variant,
    contained_values,
    is_comptime,
)
from cubepy.frontend.operations import declared_types, differentiation
from cubepy.lang.annotations import declared_parameters
from cubepy.lang.function import CubeFunction

RESULT = "return"


signature_of = functools.lru_cache(maxsize=1024)(inspect.signature)


def bind(
    ctx: Context, name: str, signature: inspect.Signature, args: list[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Matches arguments to parameters, as Python does, with an error at the user's line."""
    parameters = signature.parameters
    if not kwargs and len(args) == len(parameters):
        if all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values()):
            return dict(zip(parameters, args, strict=True))
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        hint = hints.for_keywords(kwargs.keys() - parameters.keys(), parameters)
        raise ctx.error(f"{name}(): {error}", hint) from None
    for key, parameter in parameters.items():
        if key not in bound.arguments:
            ctx.guards.read_contents(parameter.default, f"the default of {key}")
    bound.apply_defaults()
    return dict(bound.arguments)


def bind_arguments(
    ctx: Context, function: CubeFunction, args: list[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return bind(ctx, function.__name__, signature_of(function._function), args, kwargs)


def call_function(
    ctx: Context, function: CubeFunction, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    values = bind_arguments(ctx, function, args, kwargs)
    frame, node = frame_for(ctx, function)
    parameters = declared_parameters(function)
    gathered = [arg.arg for arg in (node.args.vararg, node.args.kwarg) if arg]
    single = {name: value for name, value in parameters.items() if name not in gathered}
    values = declared_types.conform_as_aliases(ctx, values, single, frame.bound)
    frame.bound = {} if frame.is_plain else ctx.frame.bound | frame.bound
    frame.returns = parameters.get("return")
    if not (ctx.derivative_order and (rule := ctx.guards.read_attribute(function, "_rule"))):
        return inline(ctx, frame, node, values)

    def call_rule(cotangent: Any, given: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(signature_of(function._function), OrderedDict(given))
        return call_function(ctx, rule, [cotangent, *bound.args], bound.kwargs)

    body = functools.partial(inline, ctx, frame, node)
    return differentiation.call_with_rule(ctx, function, values, body, call_rule)


def frame_for(ctx: Context, function: CubeFunction) -> tuple[Frame, syntax.FunctionNode]:
    node, lines = syntax.syntax_of(function)
    names = syntax.local_names(node)
    frame = Frame(function.__name__, function._function, lines, names, ctx.b.location)
    frame.type_names, frame.is_plain = function._annotation_scope, function._is_plain
    is_built_in = str(function.__module__).startswith("cubepy.frontend.")
    frame.reported_at = ctx.b.location if is_built_in else function._reported_at
    return frame, node


def inline(ctx: Context, frame: Frame, node: syntax.FunctionNode, values: dict[str, Any]) -> Any:
    """Lowers a function's body with its parameters bound to `values`, and returns its result.

    The result of a generator function is a generator, and the body is lowered when that is walked.
    """
    outer, ctx.frame = ctx.frame, frame
    with ctx.at(node):
        if isinstance(node, ast.AsyncFunctionDef):
            raise ctx.error("a @cube function cannot be `async`")
        if node.args.kwarg and not is_comptime((*values[node.args.kwarg.arg].values(),)):
            values[node.args.kwarg.arg] = RunTimeDict(values[node.args.kwarg.arg])
        for name in sorted(frame.locals - values.keys()) if ctx.maybe_unset else ():
            if variants.has_flag(ctx, frame, name):
                ctx.bind((frame, name), UNSET)
        for name, value in values.items():
            ctx.bind((frame, name), value)
    ctx.frame = outer
    if syntax.yields(node) and not frame.is_kernel:
        return generators.make(ctx, frame, lambda _: _lower_body(ctx, frame, node))
    _lower_body(ctx, frame, node)
    if frame.is_kernel:
        return None
    return flow.readable(ctx, ctx.env.pop((frame, RESULT)).value, f"the result of {frame.name}()")


def _lower_body(ctx: Context, frame: Frame, node: syntax.FunctionNode) -> None:
    ctx.steps += limits.CALL_SIZE
    ctx.call_depth += 1
    if ctx.call_depth > limits.CALL_DEPTH:
        raise ctx.error(
            f"calls are nested past the limit of {limits.CALL_DEPTH}",
            "a function can recurse only on comptime values; use a loop for the rest",
        )
    if node not in ctx.inlined:
        ctx.inlined.add(node)
        ctx.size_limit += limits.SIZE_PER_LINE * ((node.end_lineno or node.lineno) - node.lineno)
    outer, ctx.frame, frame.nesting = ctx.frame, frame, ctx.nesting
    with ctx.at(node):
        if isinstance(node, ast.Lambda):
            return_value(ctx, ctx.lower(node.body))
        else:
            steps = [functools.partial(ctx.lower, statement) for statement in node.body]
            flow.sequence(ctx, [*steps, lambda: return_value(ctx, None, at_end=True)])
        flow.rejoin(ctx, RESULT)
    ctx.frame = outer
    ctx.call_depth -= 1


def _holds_closure(ctx: Context, value: Any) -> bool:
    if isinstance(value, Record):
        value = tuple(ctx.fields(value))
    elif isinstance(value, RunTimeDict | Variant):
        value = tuple(contained_values(value))
    if isinstance(value, tuple):
        return any(_holds_closure(ctx, part) for part in value)
    return isinstance(value, Closure | Generator)


def return_value(ctx: Context, value: Any, at_end: bool = False) -> None:
    """Returns from the current function."""
    frame = ctx.frame
    if frame.is_kernel:
        if value is not None:
            raise ctx.error("a kernel cannot return a value", "store it in an array")
        if ctx.debug and not at_end:
            ctx.b.emit("exit")
        ctx.env.clear()
    elif not frame.consumer:
        if frame.returns and not at_end:
            result = declared_types.conform(ctx, value, frame.returns, frame.bound, "the result")
            value = ctx.aliases.view(result, value)
        for name in () if frame.captured and _holds_closure(ctx, value) else frame.locals:
            ctx.env.pop((frame, name), None)
        ctx.bind((frame, RESULT), value)
    flow.leave(ctx, RESULT)
