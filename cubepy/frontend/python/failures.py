"""`assert` and `raise`: faults of a checked launch, or errors if every launch would have them."""

from __future__ import annotations

import ast
import builtins
from typing import Any

from cubepy.errors import CompileError
from cubepy.frontend.core import flow
from cubepy.frontend.core.context import Context, lowers
from cubepy.frontend.core.values import NOTHING, Scalar, is_comptime
from cubepy.frontend.operations import formatting, inlining
from cubepy.frontend.python.conditions import condition
from cubepy.ir.nodes import FALSE, TRUE, const
from cubepy.ir.types import i32

# These take more than a message, or would end the loop or the process that waits for the launch.
_NOT_RAISED = (UnicodeError, BaseExceptionGroup, StopIteration, StopAsyncIteration, SyntaxError)


class _FailedAssertion(CompileError, AssertionError):
    """An `assert` that every launch would fail."""


@lowers(ast.Assert)
def _assert(ctx: Context, node: ast.Assert) -> None:
    if (holds := condition(ctx, node.test)) is TRUE:
        return
    message = f"assert {ast.unparse(node.test)} failed"
    shown, nothing = None, (Scalar(const(i32, 0)),) * 2

    def add_reason() -> tuple[Scalar, ...]:
        nonlocal message, shown
        if not node.msg:
            return nothing
        reason = ctx.as_python(ctx.lower(node.msg))
        if is_comptime(reason):
            message += f": {ctx.python(str, reason)}"
            return nothing
        shown, bits = formatting.for_fault(ctx, reason)
        message += ": " if shown else f": {ast.unparse(node.msg)}"
        return (*map(Scalar, bits),) if shown else nothing

    numbers = flow.choose(ctx, holds, lambda: nothing, add_reason)
    if holds is FALSE and ctx.nesting == 0:
        raise _FailedAssertion(
            message + (ast.unparse(node.msg) if node.msg and shown else ""), ctx.b.location
        )
    ctx.check(holds, "assert", message, *(x.value for x in numbers if shown), shown=shown)


@lowers(ast.Raise)
def _raise(ctx: Context, node: ast.Raise) -> None:
    cls, reason, text = _exception(ctx, node.exc)
    is_own = str(ctx.frame.function.__module__).startswith("cubepy.")  # it refuses an argument
    if ctx.nesting == 0 or _is_decided_at_compile_time(ctx) or (is_own and is_comptime(reason)):
        cause = reason if isinstance(reason, BaseException) else None
        raise ctx.error(": ".join(filter(None, [cls.__name__, text]))) from cause
    shown, bits = formatting.for_fault(ctx, reason)
    base = next((base for base in cls.__mro__ if _can_raise(base)), RuntimeError)
    message = f"{cls.__name__}: " * (base is not cls) + ("" if shown else text or "raised")
    ctx.raise_unless(FALSE, base, message, *bits, shown=shown)
    # A unit that has faulted has no further effect, so leaving this one function is enough.
    is_kernel = ctx.frame.is_kernel
    inlining.return_value(ctx, None if is_kernel else NOTHING, at_end=not is_kernel)


def _is_decided_at_compile_time(ctx: Context) -> bool:
    """Whether only comptime tests of this function lead here, as when it refuses an option."""
    frame = ctx.frame
    return frame.has_comptime_test and not frame.has_run_time_test and ctx.nesting == frame.nesting


def _exception(ctx: Context, node: ast.expr | None) -> tuple[type, Any, str]:
    """Its class; the exception, or its run-time arguments; and its text, or else their source."""
    if isinstance(node, ast.Call) and not any(isinstance(x, ast.Starred) for x in node.args):
        if _is_exception_class(cls := ctx.lower(node.func)) and not node.keywords:
            args = tuple(ctx.as_python(ctx.lower(arg)) for arg in node.args)
            if not is_comptime(args):
                source = ", ".join(map(ast.unparse, node.args))
                return cls, args[0] if len(args) == 1 else args, source
            error = ctx.python(cls, *args)
            return cls, error, ctx.python(str, error)
    given: Any = ctx.lower(node) if node else None
    error = ctx.python(given) if _is_exception_class(given) else given
    if not isinstance(error, BaseException):
        raise ctx.error("`raise` needs an exception")
    return type(error), error, ctx.python(str, error)


def _is_exception_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _can_raise(cls: Any) -> bool:
    is_built_in = getattr(builtins, cls.__name__, None) is cls
    return is_built_in and issubclass(cls, Exception) and not issubclass(cls, _NOT_RAISED)
