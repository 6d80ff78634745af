"""Bound methods, and the lambdas and functions that are defined inside a kernel."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from cubepy.frontend import syntax
from cubepy.frontend.core.context import Context, Frame
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import Closure, Method
from cubepy.frontend.operations import calls, choices, inlining


@handles(Method)
class MethodHandlers(Handlers):
    def call(self, ctx: Context, method: Method, args: list[Any], kwargs: dict[str, Any]) -> Any:
        args = [method.receiver, *args]
        if not method.built_in:
            return calls.call(ctx, method.function, args, kwargs)
        call = functools.partial(calls.call_builtin, ctx, method.name, method.function)
        if hasattr(method.function, "takes_variants"):
            return call(args, kwargs)
        return choices.each_combination(ctx, args, lambda each: call(each, kwargs))


@handles(Closure)
class ClosureHandlers(Handlers):
    def call(self, ctx: Context, closure: Closure, args: list[Any], kwargs: dict[str, Any]) -> Any:
        node, outer, P = closure.node, closure.frame, inspect.Parameter
        kinds = [
            (node.args.posonlyargs, P.POSITIONAL_ONLY),
            (node.args.args, P.POSITIONAL_OR_KEYWORD),
            ([node.args.vararg] if node.args.vararg else [], P.VAR_POSITIONAL),
            (node.args.kwonlyargs, P.KEYWORD_ONLY),
            ([node.args.kwarg] if node.args.kwarg else [], P.VAR_KEYWORD),
        ]
        parameters = [
            P(arg.arg, kind, default=closure.defaults.get(arg.arg, P.empty))
            for group, kind in kinds
            for arg in group
        ]
        name = getattr(node, "name", "<lambda>")
        values = inlining.bind(ctx, name, inspect.Signature(parameters), args, kwargs)
        names = syntax.local_names(node)
        frame = Frame(name, outer.function, outer.lines, names, ctx.b.location, outer, outer.bound)
        frame.type_names, frame.reported_at = outer.type_names, outer.reported_at
        frame.is_plain = outer.is_plain
        return inlining.inline(ctx, frame, node, values)
