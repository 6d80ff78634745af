"""Vectors and matrices: small arrays of numbers in registers, which behave as NumPy's do."""

from __future__ import annotations

import ast
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import assignment, indexing, reductions
from cubepy.frontend.array_expressions import functions as on_views
from cubepy.frontend.array_expressions import operands as lazy
from cubepy.frontend.core import flow, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, Update, handles
from cubepy.frontend.core.values import (
    Integer,
    Iteration,
    Method,
    Record,
    class_of,
    describe,
    is_comptime,
    is_host_vector,
)
from cubepy.frontend.objects import array_functions, products, scalars
from cubepy.frontend.objects.comptime import ComptimeHandlers
from cubepy.frontend.operations import (
    array_parts,
    calls,
    formatting,
    iteration,
    operators,
    own_arrays,
    python_calls,
    records,
)
from cubepy.ir.types import BOOL
from cubepy.lang.annotations import item_type
from cubepy.lang.types import Vector, VectorOf


def _roll(ctx: Context, a: Any, shift: Any, axis: Any = None) -> Any:
    table = array_functions if is_comptime(ctx.as_python(shift)) else on_views
    return table.FUNCTIONS[np.roll](ctx, a, shift, axis)


@handles(Record, of=Vector)
class VectorHandlers(Handlers):
    priority = 1
    is_elementwise = True
    methods = {**reductions.METHODS, **array_functions.METHODS, **scalars.COMPLEX_METHODS}
    functions = {
        **on_views.FOR_ANY_ARRAY,
        **array_functions.FUNCTIONS,
        np.roll: _roll,
        copy.copy: array_functions.METHODS["copy"],
        copy.deepcopy: array_functions.METHODS["copy"],
    }
    attribute_hints = {
        **dict.fromkeys(["norm", "length", "magnitude"], "write length(v)"),
        **dict.fromkeys(["normalize", "normalized"], "write normalize(v)"),
        **dict.fromkeys(["inverse", "inv", "I"], "write np.linalg.inv(m)"),
        **dict.fromkeys(["determinant", "det"], "write np.linalg.det(m)"),
        **dict.fromkeys(["outer_product", "outer"], "write np.outer(a, b)"),
        **{"cross": "write cross(a, b)", "norm_sqr": "write dot(v, v)", "clone": "write v.copy()"},
        **{"cast": "write v.astype(T)", "view": "write bitcast(T, v), which gives a copy"},
    }
    truth_hint = "use any(...) or all(...)"
    print_hint = "print its items one by one"

    def attribute(self, ctx: Context, array: Record, name: str) -> Any:
        if (index := records.field_index(array, name)) is not None:
            return self.item(ctx, array, index)
        match name:
            case "shape":
                return array.shape
            case "ndim":
                return len(array.shape)
            case "size":
                return len(array.initial)
            case "dtype":
                return records.kind_of(ctx, array).type
            case "itemsize":
                return records.kind_of(ctx, array).type.itemsize
            case "T" | "mT":
                return array_parts.rearranged(ctx, array, lambda places: getattr(places, name))
            case "flat":
                return array_parts.rearranged(ctx, array, np.ravel)
            case "real" | "imag":
                if name == "real" and not records.kind_of(ctx, array).type.is_complex:
                    return array
                return own_arrays.as_alias(ctx, scalars.COMPLEX_ATTRIBUTES[name](ctx, array), array)
        if array.is_own and callable(getattr(np.ndarray, name, None)):
            return Method(functools.partial(_own_method, name), array, built_in=True, name=name)
        return super().attribute(ctx, array, name)

    def set_attribute(self, ctx: Context, array: Record, name: str, new: Any) -> bool:
        if (index := records.field_index(array, name)) is not None:
            self.set_item(ctx, array, index, new)
        return index is not None

    def item(self, ctx: Context, array: Record, key: Any) -> Any:
        if type(key) is int and len(array.shape) == 1 and 0 <= key < len(array.initial):
            return records.field(ctx, array, key)
        if _is_mask(ctx, key) or _has_indexes_after_slice(ctx, key):
            return indexing.gather(ctx, lazy.of(ctx, array), key)
        if gathered := _gathered(ctx, array, key):
            shape, keys = gathered
            parts = [array_parts.index(ctx, array, one) for one in keys]
            items = [x for part in parts for x in array_parts.read(ctx, part)]
            return records.make_array(ctx, shape + parts[0].places.shape, items, array.is_own)
        part = array_parts.index(ctx, array, key)
        if not part.places.size and own_arrays.are_constant(ctx, [array]):
            return np.empty(part.places.shape, ctx.as_python(array).dtype)
        return array_parts.as_value(ctx, part, array)

    def set_item(self, ctx: Context, array: Record, key: Any, new: Any) -> None:
        if _is_mask(ctx, key) and numbers.as_number(new) is not None:
            mask = _as_mask(ctx, key, array)
            spread = (..., *[None] * (len(array.shape) - len(mask.shape)))
            key, new = (
                ...,
                calls.call(ctx, np.where, [self.item(ctx, mask, spread), new, array], {}),
            )
        shape, keys = _gathered(ctx, array, key) or ((), [key])
        parts = [array_parts.index(ctx, array, one) for one in keys]
        if records.is_vector(new) and array_parts.is_same(array_parts.whole(new), parts[0]):
            if len(parts) == 1:  # as after `m[0] += v`, which has changed the row already
                return
        shape, size = shape + parts[0].places.shape, parts[0].places.size
        values = array_parts.broadcast(ctx, _of_shape(ctx, new, shape), shape) if size else []
        for n, part in enumerate(parts):
            array_parts.write(ctx, part, values[n * size : (n + 1) * size])

    def update_item(
        self, ctx: Context, array: Record, key: Any, operand: Callable[[], Any], each: Update
    ) -> bool:
        if not _is_mask(ctx, key):
            return False
        mask, term = _as_mask(ctx, key, array), numbers.number(ctx, operand())
        for at, chosen in zip(np.ndindex(mask.shape), records.fields(ctx, mask), strict=True):
            update = functools.partial(each, ctx, array, at, term)
            flow.branch(ctx, operators.truth(ctx, chosen), update, list)
        return True

    def length(self, ctx: Context, array: Record) -> int:
        return array.shape[0]

    def iterate(self, ctx: Context, array: Record) -> Iteration:
        def row(n: Integer) -> Any:
            return self.item(ctx, array, n)

        is_table = own_arrays.are_constant(ctx, [array]) and array.shape[0] > limits.VECTOR_LENGTH
        return Iteration(array.shape[0], row, unrolled=not is_table)

    def contains(self, ctx: Context, array: Record, wanted: Any) -> Any:
        same = records.as_vector(ctx, operators.compare(ctx, ast.Eq(), array, wanted))
        return calls.call(ctx, any, [tuple(records.fields(ctx, same))], {})

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        if any(type(x) is np.ndarray and not is_host_vector(x) for x in (a, b)):
            return NotImplemented
        return products.matmul(ctx, a, b) if isinstance(op, ast.MatMult) else NotImplemented

    def elementwise(
        self, ctx: Context, function: Callable[..., Any], operands: Sequence[Any]
    ) -> Any:
        return map_elements(ctx, function, operands)

    def format(self, ctx: Context, array: Record, spec: str, conversion: str) -> list[Any]:
        if own_arrays.are_constant(ctx, [array]):
            return formatting.formatted(ctx, ctx.as_python(array), spec, conversion)
        if spec:
            return super().format(ctx, array, spec, conversion)
        if array.is_own or len(array.shape) > 1:
            return formatting.array(ctx, array.shape, functools.partial(self.item, ctx, array))
        return formatting.listed(ctx, "[", iteration.items_of(ctx, array, "an array"), "]")

    def python_class(self, array: Record) -> Any:
        return np.ndarray if array.is_own else Vector


def _own_method(name: str, ctx: Context, array: Record, /, *args: Any, **kwargs: Any) -> Any:
    """While its elements are constants, an own array has all of NumPy's methods."""
    if own_arrays.are_constant(ctx, [array, *args, *kwargs.values()]):
        return python_calls.call_python(ctx, getattr(np.ndarray, name), [array, *args], kwargs)
    if name not in VectorHandlers.methods:
        hint = VectorHandlers.attribute_hints.get(name, "")
        raise ctx.error(f"{describe(array)} has no method `{name}` at run time", hint)
    return calls.call_builtin(ctx, name, VectorHandlers.methods[name], [array, *args], kwargs)


def _is_index_array(ctx: Context, key: Any) -> bool:
    return class_of(key) in (Vector, list) and not is_comptime(ctx.as_python(key))


def _is_mask(ctx: Context, key: Any) -> bool:
    return _is_index_array(ctx, key) and records.kind_of(ctx, key).type is BOOL


def _takes_no_index(key: Any) -> bool:
    return isinstance(key, slice) or key is None or key is ...


def _has_indexes_after_slice(ctx: Context, key: Any) -> bool:
    """As in `m[:, order]`, where only run time knows `order`."""
    keys = key if isinstance(key, tuple) else ()
    count = sum(not _takes_no_index(k) for k in keys)
    return any(map(_takes_no_index, keys[:count])) and any(_is_index_array(ctx, k) for k in keys)


def _as_mask(ctx: Context, key: Any, array: Record) -> Record:
    mask = records.as_vector(ctx, key)
    if mask.shape != array.shape[: len(mask.shape)]:
        raise ctx.error(f"a mask of shape {mask.shape} does not fit {describe(array)}")
    return mask


def _gathered(
    ctx: Context, array: Record, key: Any
) -> tuple[tuple[int, ...], list[tuple[Any, ...]]] | None:
    """For a key with run-time arrays of indexes: their shape, and a plain key for each index."""
    keys = records.as_indexes(ctx, key, len(array.shape))
    for k in keys:
        if isinstance(k, slice) and not is_comptime(ctx.as_python((k.start, k.stop, k.step))):
            raise own_arrays.need_memory(ctx, array, "a slice with run-time bounds")
        if lazy.is_lazy(k):
            raise own_arrays.need_memory(ctx, array, "a view or an expression as an index")
        if _is_mask(ctx, k):
            raise ctx.error(
                "the shape of this selection is known only at run time", "use np.where(mask, a, b)"
            )
    if not any(_is_index_array(ctx, k) for k in keys):
        return None if isinstance(key, tuple) or len(keys) == 1 else ((), [keys])
    if _has_indexes_after_slice(ctx, keys):
        raise own_arrays.need_memory(ctx, array, "an array of run-time indexes after a slice")
    count = sum(not _takes_no_index(k) for k in keys)
    shape, columns = _broadcast(ctx, [_as_operand(ctx, k) for k in keys[:count]])
    return shape, [(*indexes, *keys[count:]) for indexes in zip(*columns, strict=True)]


def _as_operand(ctx: Context, value: Any) -> Any:
    return value if numbers.as_number(value) is not None else records.as_vector(ctx, value)


def _of_shape(ctx: Context, value: Any, shape: tuple[int, ...]) -> Any:
    """A value to assign. A view or expression of run-time shape is broadcast to `shape`."""
    if numbers.as_number(value) is not None or class_of(value) in (Vector, np.ndarray):
        return value
    if lazy.is_lazy(value) and shape:
        return assignment.in_registers(ctx, value, shape)
    return array_functions.as_array(ctx, value, shape)


def _broadcast(ctx: Context, operands: Sequence[Any]) -> tuple[tuple[int, ...], list[list[Any]]]:
    """The common shape of numbers and arrays, and the elements of each in that shape."""
    shapes = list(dict.fromkeys(x.shape for x in operands if records.is_vector(x)))
    try:
        shape = shapes[0] if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        if all(len(shape) == 1 for shape in shapes):
            lengths = " and ".join(str(length) for (length,) in sorted(shapes))
            raise ctx.error(f"vectors of different lengths: {lengths}") from None
        listed = " and ".join(map(str, shapes))
        raise ctx.error(f"the shapes {listed} cannot be broadcast together") from None
    records.check_size(ctx, shape)
    return shape, [array_parts.broadcast(ctx, operand, shape) for operand in operands]


def map_elements(ctx: Context, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    given = [x for x in operands if records.is_vector(x)]
    if implicit := records.implicit_vectors(operands):
        operands = [
            records.as_vector(ctx, x) if n in implicit else x for n, x in enumerate(operands)
        ]
    operands = [x if records.is_vector(x) else numbers.number(ctx, x) for x in operands]
    if not any(map(records.is_vector, operands)):
        return function(*operands)
    shape, columns = _broadcast(ctx, operands)
    if any(records.is_narrow_integer(column[0]) for column in columns):
        columns = [
            [records.as_typed(ctx, x) for x in column] if records.is_vector(operand) else column
            for operand, column in zip(operands, columns, strict=True)
        ]
    rows = zip(*columns, strict=True)
    results = [function(*[numbers.number(ctx, x) for x in row]) for row in rows]
    return records.make_array(ctx, shape, results, all(array.is_own for array in given))


@handles(VectorOf)
class VectorTypeHandlers(ComptimeHandlers):
    """A type such as `Vector[f32, 3]` or `Matrix[f32, 3, 3]`, which makes one when it is called."""

    def call(self, ctx: Context, cls: VectorOf, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = "Matrix" if cls.columns else "Vector"
        return calls.call_builtin(ctx, name, functools.partial(_construct, cls), args, kwargs)


def _construct(spelling: VectorOf, ctx: Context, *given: Any) -> Record:
    if spelling.element is float or spelling.element is complex:
        element = numbers.kind_of(ctx, spelling.element()).type
        spelling = VectorOf(element, spelling.length, spelling.columns)
    item: Any = ctx.python(item_type, spelling, ctx.frame.bound)
    most = limits.ARRAY_ELEMENTS if spelling.columns else limits.VECTOR_LENGTH
    if item is None or item.length > most:
        what = "size" if spelling.columns else "length"
        raise ctx.error(f"{spelling} needs a number type and a {what} of 1 to {most}")
    parts = _numbers_for(ctx, item.shape, given or (0,))
    if len(parts) != item.length:
        raise ctx.error(f"{item} takes {item.length} numbers or one, not {len(parts)}")
    elements = (calls.cast(item.element, ctx, numbers.number(ctx, x)) for x in parts)
    return Record(Vector, tuple(elements), shape=item.shape)


def _numbers_for(ctx: Context, shape: tuple[int, ...], given: Sequence[Any]) -> list[Any]:
    """The elements, from one number, a whole array, rows, or any mix of numbers and vectors."""
    size = math.prod(shape)
    if len(given) == 1 and numbers.as_number(given[0]) is not None:
        return [given[0]] * size
    if len(given) == 1:
        rank = len(array_functions.shape_of(given[0]) or shape)
        array = array_functions.as_array(ctx, given[0], shape if rank > 1 else (size,))
        if len(array.shape) > 1 and array.shape != shape:
            raise ctx.error(f"expected the shape {shape}, found {describe(array)}")
        return records.fields(ctx, array)
    parts, single = [], sum(numbers.as_number(part) is not None for part in given)
    length = shape[1] if len(shape) > 1 else (size - single) // max(len(given) - single, 1)
    for part in given:
        is_number = numbers.as_number(part) is not None
        row = [part] if is_number else iteration.unpacked(ctx, part, length)
        if len(shape) > 1 and not is_number and len(row) != length:
            raise ctx.error(f"a row of this matrix has {length} numbers, not {len(row)}")
        parts += row
    return parts
