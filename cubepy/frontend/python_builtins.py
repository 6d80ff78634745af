"""Python's own built-in functions, and cubepy's two that steer compilation."""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
import math
import operator
import typing
from collections.abc import Iterable
from typing import Any

import numpy as np

from cubepy.frontend import (
    arithmetic,
    calls,
    constants,
    flow,
    iteration,
    loops,
    members,
    numbers,
    operators,
    records,
)
from cubepy.frontend.calls import builtin
from cubepy.frontend.context import Context
from cubepy.frontend.values import (
    INT,
    Integer,
    Iteration,
    Keywords,
    Record,
    Scalar,
    Text,
    Tile,
    View,
    class_of,
    describe,
    is_comptime,
)
from cubepy.ir.nodes import FALSE
from cubepy.ir.types import BOOL, DType
from cubepy.lang import intrinsics
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Array


@builtin(intrinsics.comptime, always=True)
def _comptime(ctx: Context, value: Any) -> Any:
    return ctx.comptime(value, "the argument of comptime()")


@builtin(intrinsics.unroll, always=True)
def _unroll(ctx: Context, items: Any) -> Iteration:
    once = items.once if isinstance(items, Iteration) else None
    return dataclasses.replace(iteration.iterate(ctx, items), unrolled=True, once=once)


@builtin(range)
def _range(ctx: Context, first: Any, stop: Any = None, step: Any = 1, /) -> Iteration:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    return iteration.over_range(
        ctx, *(numbers.integer(ctx, ctx.as_python(x), "an argument of range()") for x in bounds)
    )


@builtin(len)
def _len(ctx: Context, value: Any, /) -> Any:
    if isinstance(value, Record) and struct_info(value.cls):
        return calls.call(ctx, members.attribute(ctx, value, "__len__"), [], {})
    if isinstance(value, View | Tile) and value.shape:
        return value.shape[0]
    if isinstance(value, Keywords):
        return len(value.items)
    if isinstance(value, Record):
        return len(value.initial)
    if not isinstance(value, tuple | Iteration) or getattr(value, "once", None) is not None:
        raise ctx.error(f"{describe(value)} has no len()")
    return numbers.compute(ctx, "max", iteration.iterate(ctx, value).count, 0)


@builtin(enumerate, always=True)
def _enumerate(ctx: Context, iterable: Any, start: Any = 0) -> Iteration:
    items, first = iteration.iterate(ctx, iterable), numbers.integer(ctx, start, "`start`")
    return Iteration(
        items.count,
        lambda n: (numbers.compute(ctx, "add", first, n), items.item(n)),
        items.unrolled,
        once=ctx.loop_depth,
        most=items.most,
    )


@builtin(zip, always=True)
def _zip(ctx: Context, *iterables: Any, strict: Any = False) -> Iteration:
    each = [iteration.iterate(ctx, iterable) for iterable in iterables]
    counts = [items.count for items in each]
    for count in counts[1:] if ctx.python(bool, ctx.comptime(strict, "`strict`")) else ():
        same = arithmetic.compare(
            ctx, "eq", *(numbers.compute(ctx, "max", c, 0) for c in (count, counts[0]))
        )
        if same.value is FALSE:
            raise ctx.error("the arguments of zip() differ in length")
        ctx.check(same.value, "value", "the arguments of zip() differ in length")
    count = functools.reduce(lambda a, b: numbers.compute(ctx, "min", a, b), counts or [0])
    unrolled = any(items.unrolled for items in each)
    bounds = [items.count if isinstance(items.count, int) else items.most for items in each]
    return Iteration(
        count,
        lambda n: tuple(items.item(n) for items in each),
        unrolled,
        once=ctx.loop_depth,
        most=min((bound for bound in bounds if bound is not None), default=None),
    )


@builtin(reversed, always=True)
def _reversed(ctx: Context, sequence: Any, /) -> Iteration:
    if isinstance(sequence, Iteration) and sequence.once is not None:
        raise ctx.error("an iterator cannot be reversed", "reverse what it walks")
    items = iteration.iterate(ctx, sequence)
    last = numbers.compute(ctx, "sub", items.count, 1)
    return dataclasses.replace(
        items, item=lambda n: items.item(numbers.compute(ctx, "sub", last, n)), once=ctx.loop_depth
    )


@builtin(tuple)
def _tuple(ctx: Context, iterable: Any, /) -> tuple[Any, ...]:
    return tuple(iteration.items_of(ctx, iterable, "a tuple"))


@builtin(list, always=True)
def _list(ctx: Context, iterable: Any = (), /) -> Record:
    return Record(list, tuple(iteration.items_of(ctx, iterable, "a list")))


@builtin(dict)
def _dict(ctx: Context, /, **items: Any) -> Keywords:
    return Keywords(items)


@builtin(sum)
def _sum(ctx: Context, iterable: Any, /, start: Any = 0) -> Any:
    add = functools.partial(operators.binary, ctx, ast.Add())
    return loops.fold(ctx, iteration.iterate(ctx, iterable), start, add)


@builtin(math.prod)
def _prod(ctx: Context, iterable: Any, /, *, start: Any = 1) -> Any:
    multiply = functools.partial(operators.binary, ctx, ast.Mult())
    return loops.fold(ctx, iteration.iterate(ctx, iterable), start, multiply)


def _quantifier(name: str, ctx: Context, iterable: Any, /) -> Any:
    def combine(so_far: Any, item: Any) -> Scalar:
        return Scalar(ctx.b.op(name, operators.truth(ctx, so_far), operators.truth(ctx, item)))

    return loops.fold(ctx, iteration.iterate(ctx, iterable), name == "and", combine)


builtin(all)(functools.partial(_quantifier, "and"))
builtin(any)(functools.partial(_quantifier, "or"))


def _extreme(name: str, ctx: Context, first: Any, /, *others: Any) -> Any:
    def on_numbers(a: Any, b: Any) -> Any:
        if is_comptime((a, b)):
            return b if b != b else {"min": min, "max": max}[name](a, b)
        return arithmetic.binary(ctx, name, a, b)

    def combine(a: Any, b: Any) -> Any:
        return records.elementwise(ctx, on_numbers, (a, b))

    items = iteration.iterate(ctx, (first, *others) if others else first)
    return _fold_from_first(ctx, name, items, combine)


def _fold_from_first(ctx: Context, name: str, items: Iteration, combine: Any) -> Any:
    if isinstance(items.count, int):
        if items.count == 0:
            raise ctx.error(f"{name}() of an empty sequence")
        start = items.item(0)
    else:
        some = ctx.b.op("lt", 0, items.count.value)
        ctx.check(some, "value", f"{name}() of an empty sequence")
        start = flow.only_if(ctx, some, lambda: items.item(0))

    def later(n: Integer) -> Any:
        return items.item(numbers.compute(ctx, "add", n, 1))

    rest = Iteration(numbers.compute(ctx, "sub", items.count, 1), later, items.unrolled)
    rest.most = items.most and items.most - 1
    return loops.fold(ctx, rest, start, combine)


@builtin(functools.reduce)
def _reduce(ctx: Context, function: Any, iterable: Any, /, *initial: Any) -> Any:
    def combine(a: Any, b: Any) -> Any:
        return calls.call(ctx, function, [a, b], {})

    if len(initial) > 1:
        raise ctx.error("reduce() takes at most 3 arguments")
    items = iteration.iterate(ctx, iterable)
    if initial:
        return loops.fold(ctx, items, initial[0], combine)
    return _fold_from_first(ctx, "reduce", items, combine)


def _extreme_by_key(ctx: Context, name: str, iterable: Any, key: Any) -> Any:
    items, beats = iteration.iterate(ctx, iterable), ast.Lt() if name == "min" else ast.Gt()

    def keyed(n: Integer) -> tuple[Any, Any]:
        return (item := items.item(n)), calls.call(ctx, key, [item], {})

    def better(best: Any, other: Any) -> Any:
        wins = operators.truth(ctx, operators.compare(ctx, beats, other[1], best[1]))
        return flow.choose(ctx, wins, lambda: other, lambda: best)

    return _fold_from_first(ctx, name, dataclasses.replace(items, item=keyed), better)[0]


def _min_or_max(name: str, ctx: Context, *args: Any, **kwargs: Any) -> Any:
    if not args:
        raise ctx.error(f"{name}() needs an argument")
    if kwargs.keys() == {"key"} and not is_comptime((*args, kwargs["key"])):
        return _extreme_by_key(ctx, name, args[0] if len(args) == 1 else args, kwargs["key"])
    if "default" in kwargs and len(args) == 1 and not is_comptime((*args, *kwargs.values())):
        items, default = iteration.iterate(ctx, args[0]), kwargs.pop("default")
        some = ctx.b.op("lt", 0, numbers.index_value(ctx, items.count))
        return flow.choose(
            ctx, some, lambda: _min_or_max(name, ctx, items, **kwargs), lambda: default
        )
    on_numbers = len(args) > 1 and all(numbers.as_number(x) is not None for x in args)
    if kwargs or (is_comptime(args) and not on_numbers):
        return calls.call_python(ctx, {"min": min, "max": max}[name], list(args), kwargs)
    return _extreme(name, ctx, *args)


builtin(min, always=True)(functools.partial(_min_or_max, "min"))
builtin(max, always=True)(functools.partial(_min_or_max, "max"))


@builtin(abs, operator.abs)
def _abs(ctx: Context, value: Any, /) -> Any:
    if method := operators.special_method(ctx, value, "abs"):
        return calls.call(ctx, method, [], {})
    return records.elementwise(ctx, lambda x: arithmetic.unary(ctx, "abs", x), [value])


@builtin(divmod, np.divmod)
def _divmod(ctx: Context, a: Any, b: Any, /) -> tuple[Any, Any]:
    return operators.binary(ctx, ast.FloorDiv(), a, b), operators.binary(ctx, ast.Mod(), a, b)


@builtin(round)
def _round(ctx: Context, number: Any, ndigits: Any = None) -> Any:
    if records.is_vector(number) or isinstance(number, Tile):
        return records.elementwise(ctx, lambda x: _round(ctx, x, ndigits), [number])
    value = numbers.as_scalar(ctx, number)
    kind = value.kind
    if ndigits is None:
        whole = arithmetic.apply(ctx, "rint", kind, [value]) if kind.type.is_float else value
        return numbers.as_kind(ctx, whole, INT)
    digits = ctx.comptime_int(ndigits, "`ndigits`")
    if not kind.type.is_float:
        if digits < 0:
            raise ctx.error("an integer cannot be rounded to tens at run time", "use // and *")
        return value
    there, back = ("mul", "div") if digits >= 0 else ("div", "mul")
    scale = ctx.python(pow, 10.0, abs(digits))
    scaled = arithmetic.apply(ctx, there, kind, [value, scale])
    return arithmetic.apply(ctx, back, kind, [arithmetic.apply(ctx, "rint", kind, [scaled]), scale])


@builtin(int)
def _int(ctx: Context, value: Any, /) -> Any:
    return records.elementwise(ctx, lambda x: numbers.as_kind(ctx, x, INT), [value])


@builtin(float)
def _float(ctx: Context, value: Any, /) -> Any:
    def as_float(x: Any) -> Scalar:
        kind = numbers.kind_of(ctx, x)
        wider = kind.type.is_float and kind.type.bits > ctx.float.type.bits
        return numbers.as_kind(ctx, x, kind if wider else ctx.float)

    return records.elementwise(ctx, as_float, [value])


def _unary_operator(op: ast.unaryop, ctx: Context, value: Any, /) -> Any:
    return operators.unary(ctx, op, value)


for _op, _name in operators.PYTHON_NAMES.items():
    _lowering = _unary_operator if issubclass(_op, ast.unaryop) else operators.as_function
    builtin(getattr(operator, f"__{_name}__"), always=True)(functools.partial(_lowering, _op()))


@builtin(isinstance)
def _isinstance(ctx: Context, value: Any, classes: Any, /) -> bool:
    options = classes if isinstance(classes, tuple) else (classes,)
    options = tuple(x.dtype.type if isinstance(x, DType) else x for x in options)
    if isinstance(value, Scalar):
        dtype = value.value.type
        cls = (float if dtype.is_float else int) if value.weak else dtype.dtype.type
        if dtype is BOOL:
            cls = bool
    else:
        cls = class_of(value)
        cls = {View: Array, Iteration: Iterable, Keywords: dict, Text: str}.get(cls, cls)
    return bool(ctx.python(issubclass, cls, ctx.comptime(options, "the type")))


@builtin(type)
def _type(ctx: Context, value: Any, /) -> Any:
    if isinstance(value, Scalar):
        dtype = value.value.type
        return (
            (float if dtype.is_float else int) if value.weak else bool if dtype is BOOL else dtype
        )
    if isinstance(value, Record) and not records.is_vector(value):
        return value.cls
    if not isinstance(value, tuple):
        raise ctx.error(f"type() cannot be asked of {describe(value)} in a kernel")
    return type(value)


@builtin(typing.cast, always=True)
def _cast(ctx: Context, typ: Any, val: Any) -> Any:
    return val


@builtin(map, always=True)
def _map(ctx: Context, function: Any, first: Any, /, *others: Any) -> Iteration:
    rows = _zip(ctx, first, *others)
    return dataclasses.replace(rows, item=lambda n: calls.call(ctx, function, [*rows.item(n)], {}))


@builtin(getattr)
def _getattr(ctx: Context, holder: Any, name: Any, /) -> Any:
    if not isinstance(name, str):
        raise ctx.error("the name of an attribute must be a comptime string")
    return members.attribute(ctx, holder, name)


@builtin(copy.copy, always=True)
def _copy(ctx: Context, value: Any, /) -> Any:
    if struct_info(type(value)):
        return Record(type(value), tuple(constants.typed_fields(ctx, value)))
    if isinstance(value, View):
        raise ctx.error("an array cannot be copied in a kernel", "copy its items in a loop")
    if isinstance(value, Record):
        return Record(value.cls, tuple(records.fields(ctx, value)))
    return ctx.python(copy.copy, value) if is_comptime(value) else value


@builtin(dataclasses.replace)
def _replace(ctx: Context, value: Any, /, **changes: Any) -> Any:
    cls = class_of(value)
    if (info := struct_info(cls)) is None:
        raise ctx.error(f"replace() needs a struct, not {describe(value)}")
    kept = {
        name: members.attribute(ctx, value, name) for name in info.fields if name not in changes
    }
    return calls.call(ctx, cls, [], kept | changes)


@builtin(bool)
def _bool(ctx: Context, value: Any, /) -> Scalar:
    return Scalar(operators.truth(ctx, value))
