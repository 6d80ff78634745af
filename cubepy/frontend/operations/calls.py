"""Calls, and the registry of built-in functions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np

from cubepy.errors import CompileError
from cubepy.frontend.core import hints, numbers
from cubepy.frontend.core.context import Context, Handler
from cubepy.frontend.core.handlers import handlers_of, is_overloaded, overload
from cubepy.frontend.core.values import (
    Kind,
    Method,
    RunTime,
    Scalar,
    Variant,
    is_comptime,
)
from cubepy.frontend.operations import (
    choices,
    decorators,
    elementwise,
    inlining,
    own_arrays,
)
from cubepy.ir.types import DType, scalar_type
from cubepy.lang.function import CubeFunction
from cubepy.lang.intrinsics import comptime, unroll
from cubepy.lang.structs import struct_info


@dataclasses.dataclass(frozen=True)
class _Builtin:
    function: Any
    lower: Callable[..., Any]
    always: bool


_BUILTINS: dict[int, _Builtin] = {}
FROM_ITERABLE = itertools.chain.from_iterable  # each look-up of it would make a new object
# These take a generator's items one by one, so that it may have a run-time length.
_LAZY: tuple[Any, ...] = (
    *(zip, enumerate, map, filter, iter, unroll, comptime, functools.reduce, itertools.chain),
    *(itertools.accumulate, itertools.dropwhile, itertools.filterfalse, itertools.islice),
    *(itertools.pairwise, itertools.starmap, itertools.takewhile),
)


def builtin(*functions: Any, always: bool = False) -> Callable[[Handler], Handler]:
    """Registers how to lower calls of these functions, as `lower(ctx, *args, **kwargs)`.

    If all the arguments are comptime then Python runs the function itself, unless `always` is set.
    """

    def register(lower: Handler) -> Handler:
        _BUILTINS.update({id(f): _Builtin(f, lower, always) for f in functions})
        return lower

    return register


def method_of(cls: Any, function: Any) -> CubeFunction | None:
    """The function as kernel code, if it has `@cube` or is a method of the struct `cls`."""
    info = struct_info(cls)
    if isinstance(function, CubeFunction):
        return function
    return info.method(function) if info and isinstance(function, FunctionType) else None


def method_named(ctx: Context, cls: Any, name: str) -> CubeFunction | None:
    return method_of(cls, ctx.guards.read_member(cls, name))


def _is_from_iterable(function: Any) -> bool:
    return isinstance(function, BuiltinMethodType) and function == FROM_ITERABLE


def consumes_at_once(function: Any) -> bool:
    """Whether the function uses up a generator argument before it returns."""
    lazy = any(function is f for f in _LAZY) or _is_from_iterable(function)
    if isinstance(function, Method):
        return function.built_in
    lazy |= bool(decorators.plain_function(getattr(function, "__func__", function)))
    return not (lazy or isinstance(function, CubeFunction | RunTime))


def call(ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(function, RunTime):
        return handlers_of(function).call(ctx, function, args, kwargs)
    if isinstance(function, functools.partial):
        ctx.guards.read_bound(function)
        return call(ctx, function.func, [*function.args, *args], function.keywords | kwargs)
    if _is_from_iterable(function):
        function = FROM_ITERABLE
    if isinstance(function, BuiltinMethodType) and isinstance(owner := function.__self__, np.ufunc):
        if lowering_of(method := getattr(np.ufunc, function.__name__, None)):
            function, args = method, [owner, *args]
    if compiled := decorators.compiled_form(ctx, function):
        if compiled._is_elementwise:
            return elementwise.call_ufunc(
                ctx, functools.partial(inlining.call_function, ctx, compiled), args, kwargs
            )
        return inlining.call_function(ctx, compiled, args, kwargs)
    if _is_numpys(function) and own_arrays.are_constant(ctx, (*args, *kwargs.values())):
        # In a loop, a later statement may yet change the array, so an error is not final.
        with contextlib.suppress(CompileError):
            return handlers_of(function).call(ctx, function, args, kwargs)
    if any(isinstance(x, Variant) for x in args) and _needs_one_kind(function):
        return choices.each_combination(ctx, args, lambda each: call(ctx, function, each, kwargs))
    if lower := overload(function, args):
        return call_builtin(ctx, function.__name__, lower, args, kwargs)
    known = _BUILTINS.get(id(function))
    if known and (known.always or not is_comptime((*args, *kwargs.values()))):
        return call_builtin(ctx, function.__name__, known.lower, args, kwargs)
    if (dtype := scalar_type(function)) and not known:
        return call_builtin(ctx, dtype.name, functools.partial(cast, dtype), args, kwargs)
    return handlers_of(function).call(ctx, function, args, kwargs)


def takes_variants(lower: Handler) -> Handler:
    """Marks a built-in that is given a `Variant` as it is. Any other gets each option but None."""
    vars(lower)["takes_variants"] = True
    return lower


def _needs_one_kind(function: Any) -> bool:
    if lower := lowering_of(function):
        return not hasattr(getattr(lower, "func", lower), "takes_variants")
    return bool(scalar_type(function)) or is_overloaded(function)


def lowering_of(function: Any) -> Callable[..., Any] | None:
    """What `builtin` has registered for the function."""
    return known.lower if (known := _BUILTINS.get(id(function))) else None


def _is_numpys(function: Any) -> bool:
    """Whether it is one of NumPy's functions whose result depends on its arguments alone."""
    is_own = str(getattr(function, "__module__", "")).partition(".")[0] == "numpy"
    known = _BUILTINS.get(id(function))
    return (is_own or isinstance(function, np.ufunc)) and not (known and known.always)


def call_method_of(ctx: Context, cls: Any) -> CubeFunction | None:
    """The `__call__` of a class, if that is kernel code."""
    is_code = method_of(cls, inspect.getattr_static(cls, "__call__", None))
    return is_code and method_named(ctx, cls, "__call__")


def call_builtin(
    ctx: Context, name: str, lower: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """`lower(ctx, *args, **kwargs)`, with an error for the user if the arguments do not fit."""
    function, bound = getattr(lower, "func", lower), getattr(lower, "args", ())  # of a partial
    if mismatch := _mismatch(function, len(bound) + 1 + len(args), *kwargs):
        known = inlining.signature_of(function).parameters
        hint = hints.for_keywords(kwargs.keys() - known.keys(), known) or hints.usage(name)
        raise ctx.error(f"{name}(): {mismatch}", hint)
    return lower(ctx, *args, **kwargs)


def call_prelude(ctx: Context, helper: Callable[..., Any], *args: Any) -> Any:
    """Inlines one of the frontend's own functions that is written as kernel code."""
    return call(ctx, decorators.as_kernel_code(helper), list(args), {})


@functools.lru_cache(maxsize=1024)
def _mismatch(function: Callable[..., Any], positional: int, *keywords: str) -> str:
    try:
        inlining.signature_of(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return ""


def cast(dtype: DType, ctx: Context, value: Any = 0, /) -> Any:
    if isinstance(value, str):  # as in f32("inf")
        value = ctx.python({"f": float, "c": complex}.get(dtype.kind, int), value)
    if dtype.is_complex:
        return elementwise.apply(ctx, lambda x: numbers.as_kind(ctx, x, Kind(dtype)), [value])
    return elementwise.apply(
        ctx, lambda x: Scalar(numbers.convert(ctx, x, dtype), False, is_comptime(x)), [value]
    )
