"""Python's own built-in functions on numbers and objects, and `comptime`."""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
import operator
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.builtins import search_prelude
from cubepy.frontend.core import arithmetic, flow, host_structs, numbers, plain_classes, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.guards import MISSING
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import (
    INT,
    NOT_SET,
    ArrayValue,
    Method,
    Record,
    Scalar,
    Super,
    Variant,
    class_of,
    describe,
    is_comptime,
    make_tuple,
)
from cubepy.frontend.operations import (
    attributes,
    calls,
    choices,
    elementwise,
    iteration,
    operators,
    python_calls,
    records,
    subscripts,
)
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.types import DType, f32, f64
from cubepy.lang import intrinsics
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Array, Vector


@builtin(intrinsics.comptime, always=True)
@calls.takes_variants
def _comptime(ctx: Context, value: Any) -> Any:
    return ctx.comptime(value, "the argument of comptime()")


@builtin(len)
def _len(ctx: Context, value: Any, /) -> Any:
    return handlers_of(value).length(ctx, value)


@builtin(abs, operator.abs)
def _abs(ctx: Context, value: Any, /) -> Any:
    if method := attributes.special_method(ctx, value, "abs"):
        return calls.call(ctx, method, [], {})
    return elementwise.apply(ctx, lambda x: arithmetic.unary(ctx, "abs", x), [value])


@builtin(divmod, np.divmod)
def _divmod(ctx: Context, a: Any, b: Any, /) -> tuple[Any, Any]:
    return operators.binary(ctx, ast.FloorDiv(), a, b), operators.binary(ctx, ast.Mod(), a, b)


@builtin(round)
def _round(ctx: Context, number: Any, ndigits: Any = None) -> Any:
    if handlers_of(number).is_elementwise:
        return elementwise.apply(ctx, lambda x: _round(ctx, x, ndigits), [number])
    value = numbers.as_scalar(ctx, number)
    if (kind := value.kind).type.is_complex:
        raise ctx.error(f"round() needs a real number, not {kind}", "np.round rounds both parts")
    if ndigits is None:
        whole = arithmetic.apply(ctx, "rint", kind, [value]) if kind.type.is_float else value
        return numbers.as_kind(ctx, whole, INT)
    digits = numbers.integer(ctx, ctx.as_python(ndigits), "`ndigits`")
    if kind.type.is_float:
        return calls.call_prelude(ctx, search_prelude.round_float, value, digits, kind.weak)
    whole = numbers.as_kind(ctx, value, INT) if kind.type.kind == "b" else value
    return calls.call_prelude(ctx, search_prelude.round_integer, whole, digits)


@builtin(int)
def _int(ctx: Context, value: Any, /) -> Any:
    if method := attributes.special_method(ctx, value, "int"):
        return calls.call(ctx, method, [], {})
    return elementwise.apply(ctx, lambda x: numbers.as_kind(ctx, x, INT), [value])


@builtin(float)
def _float(ctx: Context, value: Any, /) -> Any:
    if method := attributes.special_method(ctx, value, "float"):
        return calls.call(ctx, method, [], {})

    def as_float(x: Any) -> Scalar:
        kind = numbers.kind_of(ctx, x)
        if isinstance(x, Scalar) and not x.wide and ctx.float.type is f32:
            if kind.type.bits <= 32 and not kind.weak and precision.is_uniform(ctx, x.value):
                return Scalar(ctx.b.cast(x.value, f32), True, wide=ctx.b.cast(x.value, f64))
        wider = kind.type.is_float and kind.type.bits > ctx.float.type.bits
        return numbers.as_kind(ctx, x, kind if wider else ctx.float)

    return elementwise.apply(ctx, as_float, [value])


def _unary_operator(op: ast.unaryop, ctx: Context, value: Any, /) -> Any:
    return operators.unary(ctx, op, value)


def _equality(op: ast.cmpop, ctx: Context, a: Any, b: Any, /) -> Any:
    return operators.compare(ctx, op, a, b)


for _op, _name in operators.PYTHON_NAMES.items():
    _lowering = _unary_operator if issubclass(_op, ast.unaryop) else operators.as_function
    builtin(getattr(operator, f"__{_name}__"), always=True)(functools.partial(_lowering, _op()))
for _op, _function in ((ast.Eq, operator.eq), (ast.NotEq, operator.ne)):
    builtin(_function, always=True)(functools.partial(calls.takes_variants(_equality), _op()))


def _test_each(ctx: Context, variant: Variant, test: Callable[[Any], Any]) -> Any:
    return choices.as_bool(choices.holds(ctx, variant, lambda x: operators.truth(ctx, test(x))))


@builtin(isinstance)
@calls.takes_variants
def _isinstance(ctx: Context, value: Any, classes: Any, /) -> Any:
    if isinstance(value, Variant):
        return _test_each(ctx, value, lambda option: _isinstance(ctx, option, classes))
    options = classes if isinstance(classes, tuple) else (classes,)
    options = tuple(x.dtype.type if isinstance(x, DType) else x for x in options)
    cls, wanted = handlers_of(value).python_class(value), ctx.comptime(options, "the type")
    # Where the host runs the same code, these are NumPy's arrays.
    known = (cls, np.ndarray) if cls is Array or cls is Vector else (cls,)
    return any(ctx.python(issubclass, one, wanted) for one in known)


@builtin(type)
@calls.takes_variants
def _type(ctx: Context, value: Any, /) -> Any:
    """The kinds of value that have a type to give overload this."""
    raise ctx.error(f"type() cannot be asked of {describe(value)} in a kernel", "use isinstance")


@builtin(typing.cast, always=True)
@calls.takes_variants
def _cast(ctx: Context, typ: Any, val: Any) -> Any:
    return val


@builtin(getattr)
@calls.takes_variants
def _getattr(ctx: Context, holder: Any, name: Any, default: Any = MISSING, /) -> Any:
    if isinstance(holder, Variant) and default is not MISSING:
        return choices.each(ctx, holder, lambda option: _getattr(ctx, option, name, default))
    if default is not MISSING and not _hasattr(ctx, holder, name):
        return default
    return attributes.attribute(ctx, holder, _attribute_name(ctx, name))


@builtin(hasattr)
@calls.takes_variants
def _hasattr(ctx: Context, holder: Any, name: Any, /) -> Any:
    if isinstance(holder, Variant):
        return _test_each(ctx, holder, lambda option: _hasattr(ctx, option, name))
    cls, name = class_of(holder), _attribute_name(ctx, name)
    if is_comptime(holder):
        return bool(python_calls.call_python(ctx, hasattr, [holder, name], {}))
    if name in (names := ctx.instance_fields.get(cls, ())):
        value = ctx.fields(holder)[names.index(name)]
        return value is not NOT_SET and flow.readable(ctx, value, name) is value
    if not (struct_info(cls) or cls in ctx.instance_fields or isinstance(holder, tuple)):
        raise ctx.error(f"only a struct can be asked what it has, not {describe(holder)}")
    return hasattr(cls, name) or name in getattr(cls, "__dataclass_fields__", ())


def _attribute_name(ctx: Context, name: Any) -> str:
    if not isinstance(name, str):
        raise ctx.error("the name of an attribute must be a comptime string")
    return name


@builtin(super, always=True)
def _super(ctx: Context) -> Super:
    code, cells = ctx.frame.function.__code__, ctx.frame.function.__closure__ or ()
    cell = dict(zip(code.co_freevars, cells, strict=True)).get("__class__")
    first = ctx.env.get((ctx.frame, code.co_varnames[0])) if code.co_argcount else None
    receiver = first and first.value
    owner: Any = receiver if isinstance(receiver, type) else class_of(receiver)
    if not (cell and isinstance(owner, type) and cell.cell_contents in owner.__mro__):
        raise ctx.error("in a kernel, super() can stand only in a method")
    return Super(cell.cell_contents, receiver)


@builtin(slice)
def _slice(ctx: Context, first: Any, stop: Any = MISSING, step: Any = None, /) -> slice:
    return slice(first) if stop is MISSING else slice(first, stop, step)


@builtin(operator.getitem)
def _getitem(ctx: Context, holder: Any, key: Any, /) -> Any:
    return subscripts.item(ctx, holder, key)


@builtin(copy.copy, always=True)
@calls.takes_variants
def _copy(ctx: Context, value: Any, /) -> Any:
    """Records and views overload this. Any other run-time value is immutable."""
    if isinstance(value, Variant):
        return choices.each(ctx, value, lambda one: calls.call(ctx, copy.copy, [one], {}))
    if plain_classes.has_fields(ctx, value) and not hasattr(value, "__copy__"):
        return Record(type(value), tuple(plain_classes.fields(ctx, value)))
    if struct_info(type(value)):
        return Record(type(value), tuple(host_structs.typed_fields(ctx, value)))
    is_copied = is_comptime(value) or isinstance(value, ArrayValue)
    return ctx.python(copy.copy, value) if is_copied else value


def _is_dataclass(value: Any) -> bool:
    is_users = isinstance(value, Record) or is_comptime(value)  # `Scalar` is a dataclass too
    return is_users and dataclasses.is_dataclass(class_of(value))


@builtin(dataclasses.replace)
def _replace(ctx: Context, value: Any, /, **changes: Any) -> Any:
    cls = class_of(value)
    if not _is_dataclass(value):
        raise ctx.error(f"replace() needs a struct or a dataclass, not {describe(value)}")
    names = [f.name for f in dataclasses.fields(cls) if f.init and f.name not in changes]
    kept = {name: attributes.attribute(ctx, value, name) for name in names}
    return calls.call(ctx, cls, [], kept | changes)


@builtin(bool)
@calls.takes_variants
def _bool(ctx: Context, value: Any, /) -> Scalar:
    return Scalar(operators.truth(ctx, value))


@builtin(dataclasses.astuple)
def _astuple(ctx: Context, obj: Any) -> Any:
    def converted(value: Any) -> Any:
        cls = class_of(value)
        if _is_dataclass(value):
            names = [field.name for field in dataclasses.fields(cls)]
            return tuple(converted(attributes.attribute(ctx, value, name)) for name in names)
        if cls is list or isinstance(value, tuple):
            items = tuple(map(converted, iteration.items_of(ctx, value, "a field")))
            return Record(list, items) if cls is list else make_tuple(cls, items)
        return calls.call(ctx, copy.copy, [value], {})

    if not _is_dataclass(obj):
        raise ctx.error(f"astuple() needs a struct or a dataclass, not {describe(obj)}")
    return converted(obj)


@builtin(functools.partial)
@calls.takes_variants
def _partial(ctx: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
    def call(ctx: Context, bound: Any, /, *more: Any, **others: Any) -> Any:
        function, args, values = bound
        return calls.call(
            ctx, function, [*args, *more], dict(zip(keywords, values, strict=True)) | others
        )

    held = function, args, (*keywords.values(),)
    return Method(calls.takes_variants(call), held, built_in=True, name="partial")


@builtin(object.__setattr__, always=True)
@calls.takes_variants
def _setattr(ctx: Context, instance: Any, name: Any, value: Any, /) -> None:
    """How a frozen dataclass sets a field in its `__post_init__`."""
    names = ctx.instance_fields.get(class_of(instance), ()) if isinstance(instance, Record) else ()
    if _attribute_name(ctx, name) not in names:
        raise ctx.error(f"cannot assign to the attribute `{name}` of {describe(instance)}")
    records.set_field(ctx, instance, names.index(name), value)
