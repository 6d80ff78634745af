"""Calls: `@cube` functions are inlined, built-ins lowered and structs made."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar, get_args, get_origin

from cubepy.frontend import syntax
from cubepy.frontend.core import flow, hints, limits, numbers
from cubepy.frontend.core.context import Context, Frame, Handler
from cubepy.frontend.core.values import (
    Closure,
    Keywords,
    Method,
    Record,
    RunTime,
    Scalar,
    Unset,
    class_of,
    describe,
    is_comptime,
    is_named_tuple,
    remade,
)
from cubepy.frontend.operations import declared_types, decorators, iteration, records
from cubepy.frontend.operations.python_calls import call_python
from cubepy.ir.types import DType, scalar_type
from cubepy.lang.annotations import Declared, declared_parameters, item_type
from cubepy.lang.function import CubeFunction
from cubepy.lang.intrinsics import comptime, unroll
from cubepy.lang.structs import StructInfo, struct_info
from cubepy.lang.types import Vector, VectorOf

RESULT = "return"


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
    if isinstance(function, CubeFunction):
        return function
    return info.method(function) if info and isinstance(function, FunctionType) else None


def method_named(ctx: Context, cls: Any, name: str) -> CubeFunction | None:
    return method_of(cls, ctx.guards.read_member(cls, name))


def consumes_at_once(function: Any) -> bool:
    """Whether a generator that it is given is used up by the time that it returns."""
    lazy = any(function is f for f in (zip, enumerate, map, filter, iter, unroll, comptime))
    if isinstance(function, Method):
        return function.built_in
    return not (lazy or isinstance(function, CubeFunction | RunTime))


def call(ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(function, Method):
        if function.built_in:
            own = getattr(function.function, "func", function.function).__name__.strip("_")
            name = function.name or own
            return _lower(ctx, name, function.function, [function.receiver, *args], kwargs)
        return call(ctx, function.function, [function.receiver, *args], kwargs)
    if isinstance(function, functools.partial):
        ctx.guards.read_bound(function)
        return call(ctx, function.func, [*function.args, *args], function.keywords | kwargs)
    if compiled := decorators.compiled_form(ctx, function):
        return _call_function(ctx, compiled, args, kwargs)
    if isinstance(function, Closure):
        return _call_closure(ctx, function, args, kwargs)
    known = _BUILTINS.get(id(function))
    if known and (known.always or not is_comptime((*args, *kwargs.values()))):
        return _lower(ctx, function.__name__, known.lower, args, kwargs)
    if (dtype := scalar_type(function)) and not known:
        return _lower(ctx, dtype.name, functools.partial(cast, dtype), args, kwargs)
    if info := struct_info(get_origin(function) or function):
        bound = zip(getattr(info.cls, "__parameters__", ()), get_args(function), strict=False)
        return _construct(ctx, info, dict(bound), args, kwargs)
    if isinstance(function, MethodType) and not is_comptime((*args, *kwargs.values())):
        owner = function.__self__
        cls = owner if isinstance(owner, type) else type(owner)
        if method := decorators.own_method(cls, function.__func__):
            return call(ctx, method, [owner, *args], kwargs)
    if is_named_tuple(function):
        return remade(
            function, _bind(ctx, function.__name__, _signature(function), args, kwargs).values()
        )
    if isinstance(function, VectorOf):
        return _lower(ctx, "Vector", functools.partial(_vector, function), args, kwargs)
    if isinstance(function, TypeVar):
        raise ctx.error(
            f"{function.__name__} is not bound to a type here",
            f"annotate a parameter with it, as in x: Array[{function.__name__}]",
        )
    if type(function) is operator.itemgetter and not is_comptime((*args,)):
        found = [call(ctx, operator.getitem, [*args, key], {}) for key in function.__reduce__()[1]]
        return found[0] if len(found) == 1 else tuple(found)
    if method := _call_method(ctx, class_of(function)):
        return call(ctx, method, [function, *args], kwargs)
    if isinstance(function, RunTime) or not callable(function):
        raise ctx.error(f"{describe(function)} cannot be called")
    return call_python(ctx, function, args, kwargs)


def _call_method(ctx: Context, cls: Any) -> CubeFunction | None:
    is_code = method_of(cls, inspect.getattr_static(cls, "__call__", None))
    return is_code and method_named(ctx, cls, "__call__")


def _lower(
    ctx: Context, name: str, lower: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    if mismatch := _mismatch(
        getattr(lower, "func", lower), len(getattr(lower, "args", ())) + 1 + len(args), *kwargs
    ):
        known = _signature(getattr(lower, "func", lower)).parameters
        hint = hints.for_keywords(kwargs.keys() - known.keys(), known) or hints.usage(name)
        raise ctx.error(f"{name}(): {mismatch}", hint)
    return lower(ctx, *args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _mismatch(function: Callable[..., Any], positional: int, *keywords: str) -> str:
    try:
        _signature(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return ""


_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


def cast(dtype: DType, ctx: Context, value: Any = 0, /) -> Any:
    if isinstance(value, str):  # as in f32("inf")
        value = ctx.python(float if dtype.is_float else int, value)
    return records.elementwise(
        ctx, lambda x: Scalar(numbers.convert(ctx, x, dtype), False, is_comptime(x)), [value]
    )


def _vector(spelling: VectorOf, ctx: Context, *items: Any) -> Record:
    if spelling.element is float:
        spelling = VectorOf(ctx.float.type, spelling.length)
    item: Any = ctx.python(item_type, spelling, ctx.frame.bound)
    if item is None or item.length > limits.VECTOR_LENGTH:
        raise ctx.error(
            f"{spelling} needs a number type and a length of 1 to {limits.VECTOR_LENGTH}"
        )
    parts = list(items or [0])
    if len(parts) == 1:
        single = numbers.as_number(parts[0]) is not None
        parts = parts * item.length if single else iteration.unpacked(ctx, parts[0], item.length)
    if len(parts) != item.length:
        raise ctx.error(f"{item} takes {item.length} numbers or one, not {len(parts)}")
    return Record(Vector, tuple(cast(item.element, ctx, numbers.number(ctx, x)) for x in parts))


def _bind(
    ctx: Context, name: str, signature: inspect.Signature, args: list[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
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


def _construct(
    ctx: Context, info: StructInfo, bound: dict[Any, Any], args: list[Any], kwargs: dict[str, Any]
) -> Record:
    cls, fields = info.cls, ctx.python(lambda: info.fields)
    for hook in ("__new__", "__setattr__", "__getattribute__"):
        if method_of(cls, getattr(cls, hook)):
            raise ctx.error(f"a kernel cannot make a {cls.__name__}, which has its own {hook}")
    own_init = method_named(ctx, cls, "__init__")
    given = {} if own_init else _bind(ctx, cls.__name__, _signature(cls), args, kwargs)
    values, parameters = {}, _signature(cls).parameters
    for field in dataclasses.fields(cls):
        name, factory = field.name, field.default_factory
        if name in given and given[name] is not parameters[name].default:
            values[name] = given[name]
        elif callable(factory) and not own_init:
            values[name] = call(ctx, factory, [], {})
        elif field.default is not dataclasses.MISSING:
            values[name] = field.default
    values = _conformed(ctx, values, fields, bound)
    unset = Unset(f"`{{name}}` is not set by the code that makes this {cls.__name__}")
    record = Record(cls, tuple(values.get(name, unset) for name in fields))
    if own_init:
        call(ctx, own_init, [record, *args], kwargs)
    elif finish := _post_init(ctx, cls):
        init_only = [value for name, value in given.items() if name not in fields]
        call(ctx, finish, [record, *init_only], {})
    return record


def _conformed(
    ctx: Context, values: dict[str, Any], wanted: dict[str, Declared], bound: dict[Any, Any]
) -> dict[str, Any]:
    """In Python an annotation converts nothing, so each is still the object that was given."""
    found = declared_types.conform_all(ctx, values, wanted, bound)
    return {name: ctx.aliases.view(value, values[name]) for name, value in found.items()}


def _post_init(ctx: Context, cls: type) -> CubeFunction | None:
    """A dataclass that had none when it was made never calls one."""
    return method_named(ctx, cls, "__post_init__") if hasattr(cls, "__post_init__") else None


def bind_arguments(
    ctx: Context, function: CubeFunction, args: list[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return _bind(ctx, function.__name__, _signature(function._function), args, kwargs)


def _call_function(
    ctx: Context, function: CubeFunction, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    values = bind_arguments(ctx, function, args, kwargs)
    frame, node = frame_for(ctx, function)
    parameters = declared_parameters(function)
    gathered = [arg.arg for arg in (node.args.vararg, node.args.kwarg) if arg]
    single = {name: value for name, value in parameters.items() if name not in gathered}
    values = _conformed(ctx, values, single, frame.bound)
    frame.bound = ctx.frame.bound | frame.bound
    frame.returns = parameters.get("return")
    return inline(ctx, frame, node, values)


def frame_for(ctx: Context, function: CubeFunction) -> tuple[Frame, syntax.FunctionNode]:
    node, lines = syntax.syntax_of(function)
    names = syntax.local_names(node)
    frame = Frame(function.__name__, function._function, lines, names, ctx.b.location)
    frame.type_names = function._annotation_scope
    if str(function.__module__).startswith("cubepy.frontend."):
        frame.stands_at = ctx.b.location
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
    frame.type_names, frame.stands_at = outer.type_names, outer.stands_at
    return inline(ctx, frame, node, values)


def inline(ctx: Context, frame: Frame, node: syntax.FunctionNode, values: dict[str, Any]) -> Any:
    ctx.steps += limits.CALL_SIZE
    ctx.call_depth += 1
    if ctx.call_depth > limits.CALL_DEPTH:
        raise ctx.error(
            f"calls are nested past the limit of {limits.CALL_DEPTH}",
            "a function can recurse only on comptime values; use a loop for the rest",
        )
    if node not in ctx.inlined:
        ctx.inlined.add(node)
        ctx.most_size += limits.SIZE_PER_LINE * ((node.end_lineno or node.lineno) - node.lineno)
    outer, ctx.frame = ctx.frame, frame
    with ctx.at(node):
        if isinstance(node, ast.AsyncFunctionDef):
            raise ctx.error("a @cube function cannot be `async`")
        if node.args.kwarg and not is_comptime((*values[node.args.kwarg.arg].values(),)):
            values[node.args.kwarg.arg] = Keywords(values[node.args.kwarg.arg])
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


def _holds_closure(ctx: Context, value: Any) -> bool:
    if isinstance(value, Record):
        value = tuple(ctx.fields(value))
    elif isinstance(value, Keywords):
        value = tuple(value.items.values())
    if isinstance(value, tuple):
        return any(_holds_closure(ctx, part) for part in value)
    return isinstance(value, Closure)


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
            result = declared_types.conform(ctx, value, frame.returns, frame.bound, "the result")
            value = ctx.aliases.view(result, value)
        for name in () if frame.captured and _holds_closure(ctx, value) else frame.locals:
            ctx.env.pop((frame, name), None)
        ctx.bind((frame, RESULT), value)
    flow.leave(ctx, RESULT)
