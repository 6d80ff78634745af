"""Comptime objects: any Python object from outside the kernel. Python itself operates on them."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from cubepy.frontend.core import hints, host_structs, limits, numbers, plain_classes
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import (
    Iteration,
    Method,
    Record,
    RunTimeForm,
    Variant,
    describe,
    is_comptime,
    is_named_tuple,
    make_tuple,
)
from cubepy.frontend.objects import instances, structs
from cubepy.frontend.operations import (
    attributes,
    calls,
    captured_tensors,
    choices,
    decorators,
    inlining,
    iteration,
    lookups,
    memory,
    plain_calls,
    python_calls,
    subscripts,
)
from cubepy.ir.nodes import FALSE, TRUE, Value
from cubepy.ir.types import DType
from cubepy.lang.structs import struct_info


@handles(object)
class ComptimeHandlers(Handlers):
    """Also the base for classes such as `tuple` and `range`, which do more with run-time values."""

    def capture(self, ctx: Context, value: Any) -> Any:
        if isinstance(value, Iterator):
            iteration.note_made(ctx, value)
        return ctx.guards.read_operators(value)

    def attribute(self, ctx: Context, value: Any, name: str) -> Any:
        if isinstance(value, DType) and name == "type":  # as in `x.dtype.type(0)`
            return value
        if not is_comptime(value):  # a slice with run-time bounds
            return NotImplemented
        if (hint := hints.for_attribute(value, name)) and not hasattr(value, name):
            raise ctx.error(f"{value.__name__} has no `{name}`", hint)
        if type(value) is int and not hasattr(value, name):  # it may be `CUBE_DIM.x`
            return NotImplemented
        found = attributes.capture(ctx, host_structs.attribute(ctx, value, name))
        if isinstance(found, MethodType):
            if method := calls.method_of(_class_or_type(value), found.__func__):
                return Method(method, found.__self__)
        return calls.method_of(value, found) or found

    def item(self, ctx: Context, value: Any, key: Any) -> Any:
        if not is_comptime(key) and subscripts.is_table(value):
            table = memory.table(ctx, list(value) if isinstance(value, bytes) else value)
            return memory.read(ctx, table, key)
        if struct_info(type(value)):
            return calls.call(ctx, attributes.attribute(ctx, value, "__getitem__"), [key], {})
        if numbers.as_number(value) is not None and (hint := hints.for_axes(value, ctx.b.location)):
            raise ctx.error(f"{describe(value)} cannot be indexed", hint)
        if not is_comptime(known := ctx.as_python(key)):
            return self.item_at_run_time(ctx, value, key)
        captured_tensors.refuse_reading(ctx, value, known)
        return attributes.capture(
            ctx, ctx.python(lambda: value[lookups.as_spelled_in(value, known)])
        )

    def item_at_run_time(self, ctx: Context, value: Any, key: Any, /) -> Any:
        """`value[key]` for a run-time key, where the value cannot be a constant table."""
        if method := attributes.special_method(ctx, value, "getitem"):
            return calls.call(ctx, method, [key], {})
        hint = "pass it as an argument" if hasattr(value, "__dlpack__") else ""
        if isinstance(value, Mapping):
            return lookups.value_at(ctx, value, key)
        raise ctx.error(f"{describe(value)} cannot be indexed at run time", hint)

    def contains(self, ctx: Context, value: Any, wanted: Any) -> Any:
        if isinstance(value, Mapping):
            return lookups.contains(ctx, value, wanted)
        if isinstance(value, set | frozenset) and all(type(x) is int for x in value):
            return lookups.contains(ctx, dict.fromkeys(value), wanted)
        return NotImplemented

    def set_item(self, ctx: Context, value: Any, key: Any, new: Any) -> None:
        is_array = isinstance(value, list) or hasattr(value, "__dlpack__")
        hint = "pass it as an argument, or make it with local(T, shape)" if is_array else ""
        raise ctx.error(f"cannot assign to an item of {describe(value)}", hint)

    def truth(self, ctx: Context, value: Any) -> Value:
        captured_tensors.refuse_reading(ctx, value)
        return TRUE if ctx.python(bool, value) else FALSE

    def iterate(self, ctx: Context, value: Any) -> Iteration:
        if not isinstance(value, Iterable):
            return super().iterate(ctx, value)
        captured_tensors.refuse_reading(ctx, value)
        iteration.advance(ctx, value, to_end=True)
        items = ctx.python(lambda: list(itertools.islice(value, limits.UNROLLED_COPIES + 1)))
        return Iteration(len(items), lambda n: items[ctx.comptime_int(n, "this index")], True)

    def call(self, ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if info := struct_info(get_origin(function) or function):  # `Pair` or `Pair[f32]`
            bound = zip(getattr(info.cls, "__parameters__", ()), get_args(function), strict=False)
            return structs.construct(ctx, info, dict(bound), args, kwargs)
        if isinstance(function, MethodType) and not is_comptime((*args, *kwargs.values())):
            owner = function.__self__
            if method := decorators.own_method(_class_or_type(owner), function.__func__):
                return calls.call(ctx, method, [owner, *args], kwargs)
        if is_named_tuple(function):
            signature = inlining.signature_of(function)
            fields = inlining.bind(ctx, function.__name__, signature, args, kwargs)
            return make_tuple(function, fields.values())
        if type(function) is operator.itemgetter and not is_comptime((*args,)):
            keys = function.__reduce__()[1]
            found = [calls.call(ctx, operator.getitem, [*args, key], {}) for key in keys]
            return found[0] if len(found) == 1 else tuple(found)
        if method := calls.call_method_of(ctx, type(function)):
            return calls.call(ctx, method, [function, *args], kwargs)
        if isinstance(function, MethodType) and decorators.plain_function(function.__func__):
            return plain_calls.call(ctx, function.__func__, [function.__self__, *args], kwargs)
        if decorators.plain_function(function) and not calls.lowering_of(function):
            return plain_calls.call(ctx, function, args, kwargs)
        if plain_classes.is_plain_class(ctx, cls := get_origin(function) or function):
            return _instance(ctx, cls, args, kwargs)
        if method := attributes.special_method(ctx, function, "call"):
            return calls.call(ctx, method, args, kwargs)
        if not callable(function):
            return super().call(ctx, function, args, kwargs)
        if lookups.is_get(function) and not is_comptime(ctx.as_python((*args,))):
            return calls.call_builtin(ctx, "get", lookups.get, [function.__self__, *args], kwargs)
        if lookups.is_get(function) and args:
            args = [lookups.as_spelled_in(function.__self__, args[0]), *args[1:]]
        if isinstance(array := getattr(function, "__self__", None), np.ndarray):
            if function.__name__ == "searchsorted":
                return calls.call(ctx, np.searchsorted, [array, *args], kwargs)
        if isinstance(function, enum.EnumType) and len(args) == 1 and not is_comptime((*args,)):
            return lookups.member_of(ctx, function, args[0])
        if any(isinstance(x, Variant) for x in args):
            again = functools.partial(calls.call, ctx, function, kwargs=kwargs)
            return choices.each_combination(ctx, args, again, takes_none=True)
        form = _run_time_form(ctx, function, args, kwargs)
        result = python_calls.call_python(ctx, function, args, kwargs)
        if form and isinstance(result, Iterator) and not any(result is x for x in args):
            ctx.run_time_forms[id(result)] = form._replace(iterator=result)
        return result


def _instance(ctx: Context, cls: type, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An instance of a plain class. Of comptime arguments, Python makes what a kernel cannot."""
    make = functools.partial(instances.construct, ctx, cls, args, kwargs)
    if not is_comptime(ctx.as_python((*args, *kwargs.values()))):
        return make()
    if not any(isinstance(x, Iterator) for x in args) and not ctx.in_comptime:
        if (made := plain_calls.changeable(ctx, make, None)) is not None:
            return made
    if plain_calls.reads_positions(ctx, cls, (*args, *kwargs.values())):
        return make()
    for record in (x for x in (*args, *kwargs.values()) if isinstance(x, Record)):
        record.frozen = record.frozen or f"a comptime {cls.__name__} may hold a copy of it"
    return python_calls.call_python(ctx, cls, args, kwargs)


def _run_time_form(
    ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]
) -> RunTimeForm | None:
    """How to make this call as kernel code. It must be asked before the call uses its arguments."""
    if (lower := calls.lowering_of(function)) is None or function is next:
        return None
    sources = {id(x): ctx.run_time_forms.get(id(x)) for x in args if isinstance(x, Iterator)}
    forms = {key: form for key, form in sources.items() if form}
    if len(forms) < sum(isinstance(x, Iterator) for x in (*args, *kwargs.values())):
        return None

    def make() -> Any:
        given = [forms[id(x)].make() if id(x) in forms else x for x in args]
        return lower(ctx, *given, **kwargs)

    may_stop = function in (itertools.islice, itertools.takewhile, itertools.compress)
    passes_on = not may_stop and any(form.is_endless for form in forms.values())
    is_product = function in (itertools.product, np.ndindex)
    return RunTimeForm(None, make, function is itertools.count or passes_on, is_product)


def _class_or_type(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


@handles(TypeVar)
class TypeVariableHandlers(ComptimeHandlers):
    def capture(self, ctx: Context, variable: Any) -> Any:
        return ctx.frame.bound.get(variable, variable)

    def call(self, ctx: Context, variable: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise ctx.error(
            f"{variable.__name__} is not bound to a type here",
            f"annotate a parameter with it, as in x: Array[{variable.__name__}]",
        )
