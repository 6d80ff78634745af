"""Operators on any values: comptime ones go to Python, structs to their methods."""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.core import arithmetic, flow, hints, host_structs, limits, loops, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Iteration,
    Keywords,
    Matrix,
    Method,
    Record,
    RunTime,
    Scalar,
    Text,
    Tile,
    View,
    class_of,
    describe,
    is_comptime,
    literal,
)
from cubepy.frontend.objects import methods
from cubepy.frontend.operations import (
    attributes,
    calls,
    captured_tensors,
    decorators,
    iteration,
    memory,
    python_calls,
    records,
)
from cubepy.frontend.tiles import constructors, shaping
from cubepy.ir.nodes import FALSE, TRUE, Value
from cubepy.ir.types import BOOL, f64, i64, scalar_type
from cubepy.lang.structs import struct_info

# The IR's name, Python's name and the symbol.
_BINARY: dict[type, tuple[str, str, str]] = {
    ast.Add: ("add", "add", "+"),
    ast.Sub: ("sub", "sub", "-"),
    ast.Mult: ("mul", "mul", "*"),
    ast.Div: ("div", "truediv", "/"),
    ast.FloorDiv: ("floordiv", "floordiv", "//"),
    ast.Mod: ("mod", "mod", "%"),
    ast.Pow: ("pow", "pow", "**"),
    ast.LShift: ("shl", "lshift", "<<"),
    ast.RShift: ("shr", "rshift", ">>"),
    ast.BitAnd: ("and", "and", "&"),
    ast.BitOr: ("or", "or", "|"),
    ast.BitXor: ("xor", "xor", "^"),
    ast.MatMult: ("", "matmul", "@"),
}
_UNARY = {ast.USub: ("neg", "neg"), ast.UAdd: ("pos", "pos"), ast.Invert: ("not", "invert")}
_COMPARE = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
PYTHON_NAMES: dict[Any, str] = {op: names[1] for op, names in [*_BINARY.items(), *_UNARY.items()]}
PYTHON_NAMES |= _COMPARE
_SEQUENCES = (list, tuple, str, bytes)
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _python_can(*values: Any) -> bool:
    """Sized NumPy scalars follow the kernel's rules, not NumPy's, so they do not count."""
    if not is_comptime(values):
        return False
    sized = any(isinstance(numbers.as_number(value), Scalar) for value in values)
    return not sized or not numeric(*values)


def _kept_comptime(ctx: Context, result: Any, *operands: Any) -> Any:
    """What sized comptime numbers make is one too, unless it would pass for a literal."""
    if isinstance(result, Scalar) and is_comptime(operands):
        known = ctx.as_python(result)
        return (
            result
            if literal(known) is not None and result.kind.type in (i64, f64) and not result.weak
            else known
        )
    return result


def numeric(*values: Any) -> bool:
    """Whether they can meet element by element."""
    if shaping.meet_arrays(values):
        return True
    spelt = records.spelt_vectors(values) if not is_comptime(values) else ()
    return all(
        records.is_vector(v) or isinstance(v, Tile | Matrix) or numbers.as_number(v) is not None
        for n, v in enumerate(values)
        if n not in spelt
    )


def special_method(ctx: Context, value: Any, name: str) -> Any:
    cls = class_of(value)
    if struct_info(cls) and calls.method_named(ctx, cls, f"__{name}__"):
        return attributes.attribute(ctx, value, f"__{name}__")
    if isinstance(value, tuple):
        method = decorators.own_method(cls, ctx.guards.read_member(cls, f"__{name}__"))
        return method and Method(method, value)
    return None


def _by_methods(ctx: Context, *attempts: tuple[Any, str, Any]) -> Any:
    """The result of the first `receiver.__name__(other)` that exists and does not decline."""
    for receiver, name, other in attempts:
        if method := special_method(ctx, receiver, name):
            if (result := calls.call(ctx, method, [other], {})) is not NotImplemented:
                return result
    return NotImplemented


def binary(ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool = False) -> Any:
    name, python_name, symbol = _BINARY[type(op)]
    if isinstance(a, Scalar) and isinstance(b, Scalar) and name:
        return arithmetic.binary(ctx, name, a, b)
    if in_place and _is_constant_object(a, f"__i{python_name}__"):
        what = describe(a) if is_comptime(a) else "NumPy array, which this vector may be"
        raise ctx.error(f"a kernel cannot change a comptime {what}", f"write a = a {symbol} b")
    if _python_can(a, b):
        _refuse_huge(ctx, name, a, b)
        captured_tensors.refuse_reading(ctx, a, b)
        return python_calls.quietly(ctx, getattr(operator, f"__{python_name}__"), a, b)
    if numeric(a, b) and name:
        result = records.elementwise(ctx, lambda x, y: on_numbers(ctx, op, x, y), (a, b))
        return _kept_comptime(ctx, result, a, b)
    attempts = [(a, "i" + python_name, b), (a, python_name, b), (b, "r" + python_name, a)]
    if (result := _by_methods(ctx, *attempts[not in_place :])) is not NotImplemented:
        return result
    if not name and (isinstance(a, Tile) or isinstance(b, Tile)):
        return constructors.matmul(ctx, a, b)
    if not name and all(isinstance(x, View | np.ndarray) or records.is_vector(x) for x in (a, b)):
        return _matrix_product(ctx, a, b)
    if name == "add" and isinstance(a, str | Text) and isinstance(b, str | Text):
        return Text([part for x in (a, b) for part in (x.parts if isinstance(x, Text) else [x])])
    x, y = (
        records.fields(ctx, v) if isinstance(v, Record) and v.cls is list else v for v in (a, b)
    )
    if in_place and name == "add" and isinstance(x, list):
        more = iteration.items_of(ctx, b, describe(b))
        records.change_list(ctx, a, lambda items: items.extend(more))
        return a
    sequences = isinstance(x, list | tuple) or isinstance(y, list | tuple)
    others = [v for v in (x, y) if not isinstance(v, list | tuple)]
    if sequences and (not others if name == "add" else name == "mul" and numeric(*others)):
        x, y = (
            v if isinstance(v, list | tuple) else ctx.comptime_int(v, "a repeat count")
            for v in (x, y)
        )
        _refuse_huge(ctx, name, x, y)
        x, y = (tuple(v) if isinstance(v, tuple) else v for v in (x, y))
        joined = ctx.python(getattr(operator, python_name), x, y)
        if in_place and isinstance(x, list):
            records.change_list(ctx, a, lambda items: items.__setitem__(slice(None), joined))
            return a
        return Record(list, tuple(joined)) if isinstance(joined, list) else joined
    hint = hints.WHOLE_ARRAYS if isinstance(a, View) or isinstance(b, View) else ""
    hint = hints.for_tiles(a, b) or hint
    hint = "use cmma.mma(a, b, acc)" if not name and isinstance(a, Matrix) else hint
    hint = hints.F_STRING if isinstance(a, str) else hint
    raise ctx.error(f"`{symbol}` cannot be used on {describe(a)} and {describe(b)}", hint)


def _is_constant_object(value: Any, changed_by: str) -> bool:
    if isinstance(value, Record):
        return value.frozen == host_structs.HOST_VECTOR
    return is_comptime(value) and hasattr(value, changed_by)


def _matrix_product(ctx: Context, a: Any, b: Any) -> Any:
    """Of two rows, or of a row and a small matrix."""
    ranks = [len(getattr(x, "shape", [0])) for x in (a, b)]
    if sorted(ranks) == [1, 2]:
        matrix, row = (a, b) if ranks[0] == 2 else (attributes.attribute(ctx, b, "T"), a)
        lines = iteration.items_of(ctx, matrix, "the result of `@`")
        return records.make_vector(ctx, [binary(ctx, ast.MatMult(), x, row) for x in lines])
    if ranks != [1, 1]:
        raise ctx.error(f"`@` cannot be used on {describe(a)} and {describe(b)}", "write the loops")
    if isinstance(a, View) or isinstance(b, View):
        a, b = (memory.table(ctx, x) if isinstance(x, np.ndarray) else x for x in (a, b))
        return methods.dot(ctx, a, b)
    a, b = records.as_vector(ctx, a), records.as_vector(ctx, b)
    first, *rest = records.fields(ctx, binary(ctx, ast.Mult(), a, b))
    return functools.reduce(functools.partial(binary, ctx, ast.Add()), rest, first)


def as_function(op: ast.operator | ast.cmpop, ctx: Context, a: Any, b: Any, /) -> Any:
    """As `operator.add` or `np.less` is."""
    return compare(ctx, op, a, b) if isinstance(op, ast.cmpop) else binary(ctx, op, a, b)


def on_numbers(ctx: Context, op: ast.operator, a: Any, b: Any) -> Any:
    if _python_can(a, b):
        return binary(ctx, op, a, b)
    return arithmetic.binary(ctx, _BINARY[type(op)][0], a, b)


def _refuse_huge(ctx: Context, name: str, a: Any, b: Any) -> None:
    size = 0
    if isinstance(a, int) and isinstance(b, int) and name in ("pow", "shl"):
        size = b * (a.bit_length() - 1 if name == "pow" else a != 0)
    elif name == "mul" and isinstance(a, int) and isinstance(b, int):
        size = a.bit_length() + b.bit_length()
    elif name == "mul" and isinstance(a, int | np.integer) != isinstance(b, int | np.integer):
        count, items = (a, b) if isinstance(a, int | np.integer) else (b, a)
        size = int(count) * len(items) if isinstance(items, _SEQUENCES) else 0
    elif name == "add" and isinstance(a, _SEQUENCES) and isinstance(b, _SEQUENCES):
        size = len(a) + len(b)
    if size > limits.COMPTIME_SIZE:
        raise ctx.error(
            f"this comptime value is past the limit of {limits.COMPTIME_SIZE} bits or items"
        )


def unary(ctx: Context, op: ast.unaryop, value: Any) -> Any:
    name, python_name = _UNARY[type(op)]
    if _python_can(value):
        captured_tensors.refuse_reading(ctx, value)
        return ctx.python(getattr(operator, python_name), value)
    if method := special_method(ctx, value, python_name):
        return calls.call(ctx, method, [], {})

    def on_number(x: Any) -> Any:
        return arithmetic.unary(ctx, name, x) if isinstance(x, Scalar) else unary(ctx, op, x)

    return _kept_comptime(ctx, records.elementwise(ctx, on_number, [value]), value)


def truth(ctx: Context, value: Any) -> Value:
    if isinstance(value, Scalar):
        return ctx.b.known(ctx.b.cast(value.value, BOOL))
    if method := special_method(ctx, value, "bool"):
        return truth(ctx, calls.call(ctx, method, [], {}))
    if method := special_method(ctx, value, "len"):
        return truth(ctx, calls.call(ctx, method, [], {}))
    if isinstance(value, Record) and not records.is_vector(value):
        return TRUE if value.initial or struct_info(value.cls) else FALSE
    if isinstance(value, Keywords):
        return TRUE if value.items else FALSE
    if isinstance(value, RunTime):
        hint = "use any(...) or all(...)" if isinstance(value, View | Record) else ""
        hint = "use tile.where(...), or reduce it first" if isinstance(value, Tile) else hint
        raise ctx.error(f"{describe(value)} is neither true nor false", hint)
    captured_tensors.refuse_reading(ctx, value)
    return TRUE if ctx.python(bool, value) else FALSE


def negate(ctx: Context, value: Any) -> Any:
    result = ctx.b.op("not", truth(ctx, value))
    return Scalar(result) if isinstance(value, RunTime) else result is TRUE


def compare(ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
    if isinstance(op, ast.IsNot | ast.NotIn):
        return negate(ctx, compare(ctx, ast.Is() if isinstance(op, ast.IsNot) else ast.In(), a, b))
    if isinstance(op, ast.In):
        return _contains(ctx, b, a)
    if (x := scalar_type(a)) and (y := scalar_type(b)):  # `f32` and `np.float32` are one type
        a, b = x, y
    if isinstance(op, ast.Is):
        if a is not None and b is not None and not is_comptime((a, b)):
            raise ctx.error("`is` can compare a run-time value only with None", "use ==")
        return a is b
    name = _COMPARE[type(op)]
    if _python_can(a, b):
        captured_tensors.refuse_reading(ctx, a, b)
        ctx.guards.read_whole(*(x for x in (a, b) if dataclasses.is_dataclass(x)))
        return ctx.python(getattr(operator, name), a, b)
    if numeric(a, b):
        if name in ("gt", "ge"):
            name, a, b = _MIRRORED[name], b, a
        result = records.elementwise(ctx, lambda x, y: _compare_numbers(ctx, name, x, y), (a, b))
        return _kept_comptime(ctx, result, a, b)
    inherits = isinstance(a, tuple) and type(a) is type(b)  # so `tuple` answers before `b` can
    attempts = [(a, name, b), (b, _MIRRORED[name], a)]
    if (result := _by_methods(ctx, *attempts[: 2 - inherits])) is not NotImplemented:
        return result
    if isinstance(a, tuple) and isinstance(b, tuple):
        a, b = tuple(a), tuple(b)
    if name == "ne":
        return negate(ctx, compare(ctx, ast.Eq(), a, b))
    if name == "eq" and (a is None or b is None):
        return False
    cls = class_of(a)
    options = getattr(cls, "__dataclass_params__", None) if struct_info(cls) else None
    comparable = cls is list or getattr(options, "eq" if name == "eq" else "order", False)
    if comparable and cls is class_of(b):
        a, b = _compared_parts(ctx, a), _compared_parts(ctx, b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return _compare_tuples(ctx, op, a, b)
    hint = hints.WHOLE_ARRAYS if isinstance(a, View) or isinstance(b, View) else ""
    raise ctx.error(f"cannot compare {describe(a)} with {describe(b)}", hint)


def _compared_parts(ctx: Context, value: Any) -> tuple[Any, ...]:
    """Of a list or a struct."""
    if isinstance(value, list):
        return tuple(value)
    parts = (records.fields if isinstance(value, Record) else host_structs.typed_fields)(ctx, value)
    if (cls := class_of(value)) is list:
        return tuple(parts)
    return tuple(
        x for x, field in zip(parts, dataclasses.fields(cls), strict=True) if field.compare
    )


def _compare_numbers(ctx: Context, name: str, a: Any, b: Any) -> Any:
    return (
        getattr(operator, name)(a, b) if _python_can(a, b) else arithmetic.compare(ctx, name, a, b)
    )


def _compare_tuples(ctx: Context, op: ast.cmpop, a: tuple[Any, ...], b: tuple[Any, ...]) -> Any:
    if not a or not b:
        return compare(ctx, op, len(a), len(b))
    return flow.choose(
        ctx,
        truth(ctx, compare(ctx, ast.Eq(), a[0], b[0])),
        lambda: _compare_tuples(ctx, op, a[1:], b[1:]),
        lambda: False if isinstance(op, ast.Eq) else compare(ctx, op, a[0], b[0]),
    )


def any_item(ctx: Context, iterable: Any, test: Callable[[Any], Value]) -> Any:
    """Whether an item passes. An iterator may compute its items, so it stops there."""
    items = iteration.iterate(ctx, iterable)
    if isinstance(iterable, Iteration):
        return loops.search(ctx, items, test)
    return loops.fold(
        ctx, items, False, lambda found, x: Scalar(ctx.b.op("or", truth(ctx, found), test(x)))
    )


def _contains(ctx: Context, container: Any, value: Any) -> Any:
    if method := special_method(ctx, container, "contains"):
        return Scalar(truth(ctx, calls.call(ctx, method, [value], {})))
    container = ctx.as_python(container)
    if isinstance(container, tuple | list) and scalar_type(value):
        return any(scalar_type(item) is scalar_type(value) for item in container)
    if is_comptime((container, value)):
        if isinstance(container, range) and not isinstance(value, int):
            python_calls.refuse_long_range(ctx, container)
        iteration.advance(ctx, container, to_end=False)
        captured_tensors.refuse_reading(ctx, container, value)
        return ctx.python(operator.contains, container, value)
    if isinstance(container, View | Iteration):
        return any_item(ctx, container, lambda x: truth(ctx, compare(ctx, ast.Eq(), value, x)))
    if isinstance(container, range) and not numbers.as_scalar(ctx, value).value.type.is_float:
        if not container:
            return False
        low, high = sorted((container[0], container[-1]))
        at = numbers.integer(ctx, value, "the value")
        rest = binary(ctx, ast.Mod(), binary(ctx, ast.Sub(), at, low), abs(container.step))
        tests = [(ast.LtE(), low, value), (ast.LtE(), value, high), (ast.Eq(), rest, 0)]
        return Scalar(ctx.b.all([truth(ctx, compare(ctx, *test)) for test in tests]))
    result: Value = FALSE
    for item in iteration.items_of(ctx, container, "the right side of `in`"):
        result = ctx.b.op("or", result, truth(ctx, compare(ctx, ast.Eq(), value, item)))
    return Scalar(result)
