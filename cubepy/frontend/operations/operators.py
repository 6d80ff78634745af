"""Operators on any values. They are tried in this order:

1. Python computes them, if all the operands are comptime.
2. They apply element by element, to numbers, vectors, tiles and the like.
3. The user's class defines them, with a method such as `__add__`.
4. The handlers of an operand's kind define them.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from cubepy.frontend.core import arithmetic, limits, loops, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import by_priority, handlers_of
from cubepy.frontend.core.values import (
    Iteration,
    Record,
    RunTime,
    Scalar,
    describe,
    is_comptime,
    is_host_vector,
)
from cubepy.frontend.operations import (
    array_parts,
    attributes,
    calls,
    captured_tensors,
    elementwise,
    iteration,
    own_arrays,
    python_calls,
    records,
)
from cubepy.ir.nodes import FALSE, TRUE, Value
from cubepy.ir.types import BOOL, c128, f64, i64, scalar_type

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


def _is_for_python(*values: Any) -> bool:
    """Whether Python computes the result. Sized NumPy scalars follow the kernel's rules instead."""
    if not is_comptime(values):
        return False
    sized = any(isinstance(numbers.as_number(value), Scalar) for value in values)
    return not sized or not elementwise.accepts(*values)


def _kept_comptime(ctx: Context, result: Any, *operands: Any) -> Any:
    """Turns a result of comptime operands back into a NumPy scalar, so that it stays comptime.

    An i64, f64 or c128 stays in the IR, since as a NumPy scalar it would count as a weak literal.
    """
    if isinstance(result, Scalar) and is_comptime(operands):
        is_default = result.kind.type in (i64, f64, c128) and not result.weak
        return result if is_default else ctx.as_python(result)
    return result


def _by_special_methods(ctx: Context, *attempts: tuple[Any, str, Any]) -> Any:
    """The result of the first `receiver.__name__(other)` that exists and does not decline."""
    for receiver, name, other in attempts:
        if method := attributes.special_method(ctx, receiver, name):
            if (result := calls.call(ctx, method, [other], {})) is not NotImplemented:
                return result
    return NotImplemented


def binary(ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool = False) -> Any:
    name, python_name, symbol = _BINARY[type(op)]
    if isinstance(a, Scalar) and isinstance(b, Scalar) and name:
        return arithmetic.binary(ctx, name, a, b)
    if in_place and records.is_vector(a) and (a.is_own or a.part):
        return _update_in_place(ctx, op, a, b)
    if in_place and is_comptime(a) and hasattr(a, f"__i{python_name}__") and not is_host_vector(a):
        if isinstance(a, np.ndarray):
            raise own_arrays.unchangeable(ctx, a)
        message = f"a kernel cannot change a comptime {describe(a)}"
        raise ctx.error(message, f"write a = a {symbol} b")
    if _is_for_python(a, b) or _are_constant_arrays(ctx, a, b):
        refuse_huge(ctx, name, a, b)
        captured_tensors.refuse_reading(ctx, a, b)
        return _by_python(ctx, getattr(operator, f"__{python_name}__"), a, b)
    if elementwise.accepts(a, b) and name:
        each = _beside_int64 if np.int64 in (type(a), type(b)) else on_numbers
        result = elementwise.apply(ctx, functools.partial(each, ctx, op), (a, b))
        return _kept_comptime(ctx, result, a, b)
    attempts = [(a, "i" + python_name, b), (a, python_name, b), (b, "r" + python_name, a)]
    if (result := _by_special_methods(ctx, *attempts[not in_place :])) is not NotImplemented:
        return result
    for own in by_priority((a, b)):
        if (result := own.binary(ctx, op, a, b, in_place)) is not NotImplemented:
            return result
    hint = _hint(op, a, b)
    raise ctx.error(f"`{symbol}` cannot be used on {describe(a)} and {describe(b)}", hint)


def _are_constant_arrays(ctx: Context, *operands: Any) -> bool:
    return any(map(own_arrays.is_own, operands)) and own_arrays.are_constant(ctx, operands)


def _by_python(ctx: Context, function: Callable[..., Any], *operands: Any) -> Any:
    if not any(isinstance(operand, Record | np.ndarray) for operand in operands):
        return python_calls.call_quietly(ctx, function, *operands)

    def run(values: list[Any]) -> Any:
        return python_calls.call_quietly(ctx, function, *map(ctx.as_python, values))

    return own_arrays.by_numpy(ctx, run, operands)


def _update_in_place(ctx: Context, op: ast.operator, array: Record, operand: Any) -> Record:
    """`array += operand`, as NumPy does it: the elements change, and keep their type."""
    old = array
    if array.is_own and not own_arrays.are_constant(ctx, (array, operand)):
        elements = [own_arrays.widened(ctx, x) for x in records.fields(ctx, array)]
        old = records.make_array(ctx, array.shape, elements)
    new = records.as_vector(ctx, binary(ctx, op, old, operand))
    if new.shape != array.shape:
        raise ctx.error(f"this gives {describe(new)}, which cannot update {describe(array)}")
    array_parts.write(ctx, array_parts.whole(array), records.fields(ctx, new))
    return array


def as_function(op: ast.operator | ast.cmpop, ctx: Context, a: Any, b: Any, /) -> Any:
    """An operator in the form of a built-in, such as `operator.add` or `np.less`."""
    return compare(ctx, op, a, b) if isinstance(op, ast.cmpop) else binary(ctx, op, a, b)


def on_numbers(ctx: Context, op: ast.operator, a: Any, b: Any) -> Any:
    if _is_for_python(a, b):
        return binary(ctx, op, a, b)
    return arithmetic.binary(ctx, _BINARY[type(op)][0], a, b)


def _beside_int64(ctx: Context, op: ast.operator, *pair: Any) -> Any:
    """In `pixel * WEIGHTS[1]`, the table's item is an `int`, as it is for a run-time index."""
    if any(records.is_narrow_integer(x, bits=16) for x in pair):
        pair = tuple(records.as_typed(ctx, x) for x in pair)
    return on_numbers(ctx, op, *pair)


def refuse_huge(ctx: Context, name: str, a: Any, b: Any) -> None:
    """Refuses a comptime operation whose result would take too long or too much memory to make."""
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
    if _is_for_python(value) or own_arrays.are_constant(ctx, (value,)):
        captured_tensors.refuse_reading(ctx, value)
        return _by_python(ctx, getattr(operator, python_name), value)
    if method := attributes.special_method(ctx, value, python_name):
        return calls.call(ctx, method, [], {})
    if (result := handlers_of(value).unary(ctx, op, value)) is not NotImplemented:
        return result

    def on_number(x: Any) -> Any:
        return arithmetic.unary(ctx, name, x) if isinstance(x, Scalar) else unary(ctx, op, x)

    return _kept_comptime(ctx, elementwise.apply(ctx, on_number, [value]), value)


def truth(ctx: Context, value: Any) -> Value:
    if isinstance(value, Scalar):
        return ctx.b.known(numbers.convert(ctx, value, BOOL))
    if method := attributes.special_method(ctx, value, "bool"):
        return truth(ctx, calls.call(ctx, method, [], {}))
    if method := attributes.special_method(ctx, value, "len"):
        return truth(ctx, calls.call(ctx, method, [], {}))
    return handlers_of(value).truth(ctx, value)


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
    if _is_for_python(a, b) or _are_constant_arrays(ctx, a, b):
        captured_tensors.refuse_reading(ctx, a, b)
        ctx.guards.read_whole(*(x for x in (a, b) if dataclasses.is_dataclass(x)))
        return _by_python(ctx, getattr(operator, name), a, b)
    if elementwise.accepts(a, b):
        if name in ("gt", "ge"):
            name, a, b = _MIRRORED[name], b, a
        result = elementwise.apply(ctx, lambda x, y: _compare_numbers(ctx, name, x, y), (a, b))
        return _kept_comptime(ctx, result, a, b)
    inherits = isinstance(a, tuple) and type(a) is type(b)  # so `tuple` answers before `b` can
    attempts = [(a, name, b), (b, _MIRRORED[name], a)]
    if (result := _by_special_methods(ctx, *attempts[: 2 - inherits])) is not NotImplemented:
        return result
    for own in by_priority((a, b)):
        if (result := own.compare(ctx, op, a, b)) is not NotImplemented:
            return result
    if name == "ne":
        return negate(ctx, compare(ctx, ast.Eq(), a, b))
    if name == "eq" and (a is None or b is None):
        return False
    raise ctx.error(f"cannot compare {describe(a)} with {describe(b)}", _hint(op, a, b))


def _hint(op: ast.operator | ast.cmpop, a: Any, b: Any) -> str:
    return handlers_of(a).operator_hint(op, a, b) or handlers_of(b).operator_hint(op, a, b)


def _compare_numbers(ctx: Context, name: str, a: Any, b: Any) -> Any:
    return (
        getattr(operator, name)(a, b)
        if _is_for_python(a, b)
        else arithmetic.compare(ctx, name, a, b)
    )


def any_item(ctx: Context, iterable: Any, test: Callable[[Any], Value]) -> Any:
    """Whether any item passes the test. An iterator's items may have effects, so it stops early."""
    items = iteration.iterate(ctx, iterable)
    if isinstance(iterable, Iteration):
        return loops.search(ctx, items, test)
    return loops.fold(
        ctx, items, False, lambda found, x: Scalar(ctx.b.op("or", truth(ctx, found), test(x)))
    )


def _contains(ctx: Context, container: Any, value: Any) -> Any:
    if method := attributes.special_method(ctx, container, "contains"):
        return Scalar(truth(ctx, calls.call(ctx, method, [value], {})))
    container = ctx.as_python(container)
    if isinstance(container, Mapping | Set | tuple | list) and scalar_type(value):
        return any(scalar_type(item) is scalar_type(value) for item in container)
    if is_comptime((container, value)):
        if isinstance(container, range) and not isinstance(value, int):
            python_calls.refuse_long_range(ctx, container)
        iteration.advance(ctx, container, to_end=False)
        captured_tensors.refuse_reading(ctx, container, value)
        return ctx.python(operator.contains, container, value)
    if (found := handlers_of(container).contains(ctx, container, value)) is not NotImplemented:
        return found
    result: Value = FALSE
    for item in iteration.items_of(ctx, container, "the right side of `in`"):
        result = ctx.b.op("or", result, truth(ctx, compare(ctx, ast.Eq(), value, item)))
    return Scalar(result)


def any_equal(ctx: Context, iterable: Any, wanted: Any) -> Any:
    """`wanted in iterable`, by a loop that need not be unrolled."""
    return any_item(ctx, iterable, lambda x: truth(ctx, compare(ctx, ast.Eq(), wanted, x)))
