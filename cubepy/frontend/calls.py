"""Calls: `@cube` functions are inlined, built-ins lowered, and plain Python run at compile time."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType
from typing import Any, TypeVar

import numpy as np

from cubepy.frontend import declared, flow, iteration, limits, memory, numbers, records, syntax
from cubepy.frontend.context import Context, Frame, Handler
from cubepy.frontend.values import (
    Closure,
    Iteration,
    Method,
    Record,
    RunTime,
    Scalar,
    describe,
    is_comptime,
)
from cubepy.ir.types import DType, scalar_type
from cubepy.lang.annotations import declared_parameters, item_type
from cubepy.lang.function import CubeFunction
from cubepy.lang.structs import StructInfo, struct_info
from cubepy.lang.types import Vector, VectorOf

RESULT = "return"

# Methods that would change a comptime object once, at compile time, and not as the kernel runs.
_MUTATORS = frozenset(
    ["append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse", "add"]
    + ["discard", "update", "setdefault", "fill", "put", "resize"]
)


@dataclasses.dataclass(frozen=True)
class _Builtin:
    function: Any
    lower: Callable[..., Any]
    always: bool


_BUILTINS: dict[int, _Builtin] = {}


def builtin(*functions: Any, always: bool = False) -> Callable[[Handler], Handler]:
    """Registers how to lower these functions. Unless `always`, Python runs a comptime call."""

    def register(lower: Handler) -> Handler:
        _BUILTINS.update({id(f): _Builtin(f, lower, always) for f in functions})
        return lower

    return register


def method_of(cls: Any, function: Any) -> CubeFunction | None:
    info = struct_info(cls)
    return info.methods.get(function) if info and isinstance(function, FunctionType) else None


def call(ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(function, Method):
        if function.function is memory.vectorized:
            return _lower(ctx, "vectorized", function.function, [function.receiver, *args], kwargs)
        return call(ctx, function.function, [function.receiver, *args], kwargs)
    if isinstance(function, functools.partial):
        return call(ctx, function.func, [*function.args, *args], function.keywords | kwargs)
    if isinstance(function, CubeFunction):
        return _call_function(ctx, function, args, kwargs)
    if isinstance(function, Closure):
        return _call_closure(ctx, function, args, kwargs)
    known = _BUILTINS.get(id(function))
    comptime = is_comptime((*args, *kwargs.values()))
    if known and (known.always or not comptime):
        return _lower(ctx, function.__name__, known.lower, args, kwargs)
    if (dtype := scalar_type(function)) and not known:
        return _lower(ctx, dtype.name, functools.partial(_cast, dtype), args, kwargs)
    if info := struct_info(function):
        return _construct(ctx, info, args, kwargs)
    if isinstance(function, VectorOf):
        return _lower(ctx, "Vector", functools.partial(_vector, function), args, kwargs)
    if isinstance(function, TypeVar):
        raise ctx.error(
            f"{function.__name__} is not bound to a type here",
            f"annotate a parameter with it, as in x: Array[{function.__name__}]",
        )
    if isinstance(function, RunTime) or not callable(function):
        raise ctx.error(f"{describe(function)} cannot be called")
    return call_python(ctx, function, args, kwargs)


def _lower(
    ctx: Context, name: str, lower: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    try:
        _signature(getattr(lower, "func", lower)).bind(
            *getattr(lower, "args", ()), ctx, *args, **kwargs
        )
    except TypeError as error:
        raise ctx.error(f"{name}(): {error}") from None
    return lower(ctx, *args, **kwargs)


_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


def _cast(dtype: DType, ctx: Context, value: Any = 0, /) -> Any:

    return records.elementwise(ctx, lambda x: Scalar(numbers.convert(ctx, x, dtype)), [value])


def _vector(spelling: VectorOf, ctx: Context, *items: Any) -> Record:
    item: Any = item_type(spelling, ctx.frame.bound)
    if item is None or item.length > limits.VECTOR_LENGTH:
        raise ctx.error(
            f"{spelling} needs a number type and a length of 1 to {limits.VECTOR_LENGTH}"
        )
    parts = list(items or [0])
    if len(parts) == 1:
        single = numbers.as_number(parts[0]) is not None
        parts = parts * item.length if single else iteration.items_of(ctx, parts[0], "a vector")
    if len(parts) != item.length:
        raise ctx.error(f"{item} takes {item.length} numbers or one, not {len(parts)}")
    return Record(Vector, tuple(_cast(item.element, ctx, numbers.number(ctx, x)) for x in parts))


def call_python(ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, Iteration) and isinstance(value.count, int):
            value = tuple(iteration.items_of(ctx, value, "an iterator"))
        return ctx.as_python(value)

    name = getattr(function, "__name__", describe(function))
    args, kwargs = list(map(plain, args)), {key: plain(value) for key, value in kwargs.items()}
    for value in (*args, *kwargs.values()):
        if not is_comptime(value):
            own = isinstance(function, FunctionType) and "numpy" not in function.__module__
            raise ctx.error(
                f"`{name}` runs only at compile time, but is given a run-time {describe(value)}",
                "decorate it with @cube" if own else "docs/language.md lists what kernels can call",
            )
    receiver = function.__self__ if isinstance(function, BuiltinMethodType) else None
    if name in _MUTATORS and isinstance(receiver, list | dict | set | np.ndarray):
        raise ctx.error(f"a kernel cannot change a comptime {describe(receiver)}")
    ctx.python(ctx.guards.read_by_call, function, args)
    return ctx.python(function, *args, **kwargs)


def _bind(
    ctx: Context, name: str, signature: inspect.Signature, args: list[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ctx.error(f"{name}(): {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _construct(ctx: Context, info: StructInfo, args: list[Any], kwargs: dict[str, Any]) -> Record:
    cls = info.cls
    if cls.__init__ in info.methods or not all(f.init for f in dataclasses.fields(cls)):  # type: ignore[misc]
        raise ctx.error(f"a kernel cannot make a {cls.__name__}, which has its own __init__")
    values = _bind(ctx, cls.__name__, _signature(cls), args, kwargs)
    for field in dataclasses.fields(cls):
        defaulted = values[field.name] is _signature(cls).parameters[field.name].default
        if defaulted and callable(field.default_factory):
            values[field.name] = call(ctx, field.default_factory, [], {})
    values = declared.conform_all(ctx, values, ctx.python(lambda: info.fields), {})
    record = Record(cls, tuple(values[name] for name in info.fields))
    if finish := method_of(cls, getattr(cls, "__post_init__", None)):
        call(ctx, finish, [record], {})
    return record


def _call_function(
    ctx: Context, function: CubeFunction, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    values = _bind(ctx, function.__name__, _signature(function._function), args, kwargs)
    frame, node = frame_for(ctx, function)
    parameters = declared_parameters(function)
    values = declared.conform_all(ctx, values, parameters, frame.bound)
    frame.bound = ctx.frame.bound | frame.bound
    frame.returns = parameters.get("return")
    return inline(ctx, frame, node, values)


def frame_for(ctx: Context, function: CubeFunction) -> tuple[Frame, syntax.FunctionNode]:
    node, lines = syntax.syntax_of(function)
    names = syntax.local_names(node)
    frame = Frame(function.__name__, function._function, lines, names, ctx.b.location)
    frame.type_names = function._annotation_scope
    return frame, node


def _call_closure(ctx: Context, closure: Closure, args: list[Any], kwargs: dict[str, Any]) -> Any:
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
    values = _bind(ctx, name, inspect.Signature(parameters), args, kwargs)
    names = syntax.local_names(node)
    frame = Frame(name, outer.function, outer.lines, names, ctx.b.location, outer, outer.bound)
    return inline(ctx, frame, node, values)


def inline(ctx: Context, frame: Frame, node: syntax.FunctionNode, values: dict[str, Any]) -> Any:
    ctx.calls += 1
    ctx.call_depth += 1
    if ctx.call_depth > limits.CALL_DEPTH:
        raise ctx.error(
            f"calls are nested past the limit of {limits.CALL_DEPTH}",
            "a function can recurse only on comptime values; use a loop for the rest",
        )
    if ctx.calls > limits.CALLS:
        raise ctx.error(f"the kernel inlines more calls than the limit of {limits.CALLS}")
    outer, ctx.frame = ctx.frame, frame
    with ctx.at(node):
        if isinstance(node, ast.AsyncFunctionDef):
            raise ctx.error("a @cube function cannot be `async`")
        if node.args.kwarg:
            raise ctx.error("`**` parameters are not supported in a kernel")
        for name, value in values.items():
            ctx.bind((frame, name), value)
        if isinstance(node, ast.Lambda):
            leave_with(ctx, ctx.lower(node.body))
        else:
            steps = [functools.partial(ctx.lower, statement) for statement in node.body]
            flow.sequence(ctx, [*steps, lambda: leave_with(ctx, None, at_end=True)])
        flow.rejoin(ctx, RESULT)
    ctx.frame = outer
    ctx.call_depth -= 1
    if frame.is_kernel:
        return None
    return flow.readable(ctx, ctx.env.pop((frame, RESULT)).value, f"the result of {frame.name}()")


def leave_with(ctx: Context, value: Any, at_end: bool = False) -> None:
    """Returns from the current function."""
    frame = ctx.frame
    if frame.is_kernel:
        if value is not None:
            raise ctx.error("a kernel cannot return a value", "store it in an array")
        if ctx.debug and not at_end:
            ctx.b.emit("exit")
        ctx.env.clear()
    else:
        if frame.returns and not at_end:
            value = declared.conform(ctx, value, frame.returns, frame.bound, "the result")
        for name in frame.locals:
            ctx.env.pop((frame, name), None)
        ctx.bind((frame, RESULT), value)
    flow.leave(ctx, RESULT)
