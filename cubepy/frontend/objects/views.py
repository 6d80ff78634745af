"""Views and array expressions. `operations.memory` makes a view's accesses, and
`array_expressions` the loops over whole arrays.
"""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import (
    assignment,
    functions,
    indexing,
    nests,
    operands,
    products,
    reductions,
    reinterpreting,
    shaping,
    sizes,
)
from cubepy.frontend.array_expressions.expression import Expression, kind_of
from cubepy.frontend.core import flow, hints, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, Update, handles
from cubepy.frontend.core.values import Integer, Iteration, RunTime, Scalar, View, describe
from cubepy.frontend.objects import array_functions, scalars
from cubepy.frontend.operations import (
    attributes,
    calls,
    elementwise,
    formatting,
    memory,
    operators,
    records,
    subscripts,
)
from cubepy.ir.types import StructType, VectorType
from cubepy.lang import maths
from cubepy.lang.annotations import Declared, admits
from cubepy.lang.types import Array, VectorOf


def _sort(ctx: Context, array: Any, /, axis: Any = -1) -> None:
    subscripts.set_item(ctx, array, ..., calls.call(ctx, np.sort, [array, axis], {}))


def _item(ctx: Context, array: Any, /, *index: Any) -> Any:
    if not index:
        fits = sizes.op(ctx, "eq", numbers.product(ctx, array.shape), 1)
        ctx.require(fits, "item() needs an array of one item")
    holder = attributes.attribute(ctx, array, "flat") if len(index) < 2 else array
    number = subscripts.item(ctx, holder, index if len(index) > 1 else (*index, 0)[0])
    return calls.call(ctx, attributes.attribute(ctx, number, "item"), [], {})


def _select(ctx: Context, condition: Any, a: Any, b: Any) -> Any:
    """Unlike `np.where`, it chooses between two views themselves, and so can be written through."""
    if isinstance(a, View) and isinstance(b, View) and not operands.is_array(condition):
        return flow.choose(ctx, operators.truth(ctx, condition), lambda: a, lambda: b)
    return calls.call(ctx, np.where, [condition, a, b], {})


def _as_numpy_sees(ctx: Context, value: Any) -> Any:
    return operands.as_numbers(ctx, value) if isinstance(value, View) else value


def _on_numbers(name: str, lower: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the function an array of vectors or matrices as one of numbers, with their axes too."""

    def lowered(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call_builtin(ctx, name, lower, [_as_numpy_sees(ctx, x) for x in args], kwargs)

    return lowered


def _indexed(ctx: Context, view: View, key: Any) -> View:
    """The view that a key indexes. In `points[i, 0]`, the last index is a vector's."""
    if isinstance(view.item, VectorType) and isinstance(key, tuple):
        if memory.expand_index(ctx, key, len(view.shape))[1] > len(view.shape):
            return operands.as_numbers(ctx, view)
    return view


_METHODS: dict[str, Callable[..., Any]] = {
    **{x: getattr(shaping, x) for x in ("ravel", "flatten", "swapaxes", "squeeze", "diagonal")},
    **{"trace": functions.trace, "take": functions.take, "item": _item},
}


class ArrayHandlers(Handlers):
    """What views and expressions share."""

    priority = 5
    is_elementwise = takes_arrays = True
    methods = {
        **reductions.METHODS,
        **reductions.RUNNING,
        **scalars.COMPLEX_METHODS,
        **{name: _on_numbers(name, method) for name, method in _METHODS.items()},
        **{
            name: functools.partial(array_functions.as_function, getattr(np, name))
            for name in ("clip", "round", "searchsorted", "argsort", "repeat")
        },
        "reshape": shaping.reshape,
        "transpose": shaping.transpose,
        "sort": _sort,
        "astype": elementwise.astype,
        "copy": nests.copied,
        "dot": products.dot,
        "fill": array_functions.METHODS["fill"],
        "tolist": array_functions.METHODS["tolist"],
    }
    functions = {
        **{
            function: _on_numbers(function.__name__, lower)
            for function, lower in (array_functions.COPYING | functions.FUNCTIONS).items()
        },
        copy.copy: nests.copied,
        maths.select: _select,
    }
    attribute_hints = {
        "norm": "write np.linalg.norm(x)",
        "stride": "write x.strides[axis]",
        **{"numel": "write x.size", "dim": "write x.ndim"},
    }
    truth_hint = "use any(...) or all(...)"
    print_hint = "print its items one by one"

    def attribute(self, ctx: Context, array: Any, name: str) -> Any:
        match name:
            case "shape":
                return array.shape
            case "ndim":
                return len(array.shape)
            case "size":
                return numbers.product(ctx, array.shape)
            case "T" if len(array.shape) == 1:
                return shaping.transpose(ctx, _as_numpy_sees(ctx, array))
            case "T":
                return shaping.transpose(ctx, array)
            case "mT":
                return attributes.last_axes_swapped(ctx, array)
            case "real" | "imag":
                return reinterpreting.part(name, ctx, array)
        return super().attribute(ctx, array, name)

    def set_attribute(self, ctx: Context, array: Any, name: str, new: Any) -> bool:
        is_part = name == "real" or (
            name == "imag" and kind_of(ctx, operands.of(ctx, array)).type.is_complex
        )
        if is_part and isinstance(array, Expression):
            raise operands.needs_memory(ctx, array, "this array expression cannot be changed")
        if is_part:
            subscripts.set_item(ctx, reinterpreting.part(name, ctx, array), ..., new)
        return is_part

    def index_into(self, ctx: Context, container: Any, key: Any) -> Any:
        if not (isinstance(container, np.ndarray) or records.is_vector(container)):
            return NotImplemented
        return indexing.gather(ctx, operands.of(ctx, container), key)

    def elementwise(self, ctx: Context, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        if ctx.partitions is not None:
            whole = describe(next(filter(operands.is_lazy, values)))
            message = f"a tile kernel computes with tiles, and this cannot be used on {whole}"
            raise ctx.error(message, hints.for_tiles(*values) or "use tile.load(...)")
        return nests.elementwise(ctx, function, values)

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        if not all(operands.is_array(x) or numbers.as_number(x) is not None for x in (a, b)):
            return NotImplemented
        if isinstance(op, ast.MatMult):
            return products.matmul(ctx, a, b)
        return self.elementwise(ctx, functools.partial(operators.on_numbers, ctx, op), (a, b))

    def compare(self, ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
        if not (operands.is_array(a) and operands.is_array(b)):
            return NotImplemented
        return self.elementwise(ctx, functools.partial(operators.compare, ctx, op), (a, b))

    def operator_hint(self, op: ast.operator | ast.cmpop, a: Any, b: Any) -> str:
        return hints.for_tiles(a, b)

    def contains(self, ctx: Context, array: Any, wanted: Any) -> Any:
        return reductions.METHODS["any"](ctx, operators.compare(ctx, ast.Eq(), array, wanted))

    def format(self, ctx: Context, array: Any, spec: str, conversion: str) -> list[Any]:
        item = getattr(array, "item", None)
        if spec or isinstance(item, StructType):
            return super().format(ctx, array, spec, conversion)
        inner, rank = item.dtype.shape if item else (), len(array.shape)

        def number(index: tuple[Any, ...]) -> Any:
            found = subscripts.item(ctx, array, index[:rank])
            return subscripts.item(ctx, found, index[rank:]) if inner else found

        if not (rank or inner):
            return formatting.formatted(ctx, number(()))
        return formatting.array(ctx, (*array.shape, *inner), number)

    def length(self, ctx: Context, array: Any) -> Any:
        return array.shape[0] if array.shape else super().length(ctx, array)

    def unpack(self, ctx: Context, array: Any, count: int | None) -> list[Any] | None:
        if not (array.shape and isinstance(length := array.shape[0], Scalar)):
            return None
        if count is None and (count := sizes.expected(ctx, length)) is None:
            return None
        if count > limits.UNROLLED_COPIES:
            return None
        message = f"this unpacks {count} items, but {shaping.name_of(array)} has another number"
        ctx.check(ctx.b.op("eq", length.value, count), "value", message)
        return [self.item(ctx, array, n) for n in range(count)]

    def python_class(self, array: Any) -> Any:
        return Array


@handles(View)
class ViewHandlers(ArrayHandlers):
    methods = {
        **ArrayHandlers.methods,
        "vectorized": memory.vectorized,
        "view": reinterpreting.reinterpreted,
    }

    def attribute(self, ctx: Context, view: View, name: str) -> Any:
        match name:
            case "strides":
                return view.strides
            case "itemsize":
                return view.item.itemsize
            case "flat":
                return shaping.as_row(ctx, operands.as_numbers(ctx, view)) or Flat(view)
            case "dtype" if isinstance(view.item, VectorType):
                return VectorOf(view.item.element, view.item.length, view.item.columns)
            case "dtype":
                return view.item.cls if isinstance(view.item, StructType) else view.item
        return super().attribute(ctx, view, name)

    def item(self, ctx: Context, view: View, key: Any) -> Any:
        if isinstance(key, str):
            return reinterpreting.field(ctx, view, key)
        view = _indexed(ctx, view, key)
        if indexing.is_advanced(ctx, key, len(view.shape)):
            return indexing.gather(ctx, view, key)
        return memory.read(ctx, view, key)

    def set_item(self, ctx: Context, view: View, key: Any, new: Any) -> None:
        view = _indexed(ctx, view, key)
        if isinstance(key, str):
            assignment.assign(ctx, reinterpreting.field(ctx, view, key), new)
        elif indexing.is_advanced(ctx, key, len(view.shape)):
            indexing.scatter(ctx, view, key, new)
        elif isinstance(found := memory.subscript(ctx, view, key), View):
            assignment.assign(ctx, found, new)
        else:
            assignment.store_item(ctx, found, new)

    def update(self, ctx: Context, view: View, operand: Any, each: Update) -> bool:
        assignment.assign(ctx, view, operand, each)
        return True

    def update_item(
        self, ctx: Context, view: View, key: Any, operand: Callable[[], Any], each: Update
    ) -> bool:
        view = _indexed(ctx, view, key)
        if is_advanced := indexing.is_advanced(ctx, key, len(view.shape)):
            indexing.scatter(ctx, view, key, operand(), each)
        return is_advanced

    def iterate(self, ctx: Context, view: View) -> Iteration:
        if not view.shape:
            return super().iterate(ctx, view)
        return Iteration(view.shape[0], functools.partial(memory.read_in_bounds, ctx, view))


@handles(Expression)
class ExpressionHandlers(ArrayHandlers):
    def attribute(self, ctx: Context, array: Expression, name: str) -> Any:
        if name == "dtype":
            return kind_of(ctx, array).type
        if name == "flat":
            return shaping.ravel(ctx, array)
        return super().attribute(ctx, array, name)

    def item(self, ctx: Context, array: Expression, key: Any) -> Any:
        if indexing.is_advanced(ctx, key, len(array.shape)):
            return indexing.gather(ctx, array, key)
        return shaping.as_view_of(ctx, indexing.basic(ctx, operands.used(ctx, array), key), array)

    def set_item(self, ctx: Context, array: Expression, key: Any, new: Any) -> None:
        raise operands.needs_memory(ctx, array, "this array expression cannot be changed")

    def update(self, ctx: Context, array: Expression, operand: Any, each: Update) -> bool:
        """In memory, if it fits. Else it is replaced, as a vector is, unless it is part of one."""
        if array.is_part or (array.site and nests.capacity(ctx, array)):
            self.set_item(ctx, array, ..., operand)
        return False

    def iterate(self, ctx: Context, array: Expression) -> Iteration:
        count = array.shape[0]
        if isinstance(count, Scalar):
            count = sizes.compute(ctx, "select", array.mask, count, 0)
        return Iteration(count, functools.partial(self.item, ctx, array))

    def conform(
        self, ctx: Context, array: Expression, declared: Declared, bound: dict[Any, Any], what: str
    ) -> Any:
        is_array = declared.role in ("array", "tensor") and numbers.as_number(array.sample)
        if is_array and ctx.python(admits, declared.type, kind_of(ctx, array).type, bound):
            return array
        return NotImplemented


@handles(memory.Place)
class PlaceHandlers(Handlers):
    """An assignment to a view passes each item to the code for `t[i] += v` as `place[()]`."""

    def item(self, ctx: Context, place: memory.Place, key: Any) -> Any:
        return memory.load(ctx, place)

    def set_item(self, ctx: Context, place: memory.Place, key: Any, new: Any) -> None:
        memory.store(ctx, place, new)


@dataclass(eq=False)
class Flat(RunTime):
    """`view.flat`, where no single stride reaches all the items."""

    view: View

    description = "a flat iterator"


@handles(Flat)
class FlatHandlers(Handlers):
    index_hint = "give it one integer, or use .ravel()"

    def _numbers(self, ctx: Context, flat: Flat, key: Any) -> tuple[View, tuple[Integer, ...]]:
        view = operands.as_numbers(ctx, flat.view)
        at, _ = memory.checked_index(ctx, key, memory.size_of(ctx, view), f"`{view.name}.flat`")
        return view, shaping.unravelled(ctx, at, view.shape)

    def item(self, ctx: Context, flat: Flat, key: Any) -> Any:
        if numbers.as_number(key) is None:
            return subscripts.item(ctx, shaping.flatten(ctx, flat.view), key)
        return memory.read(ctx, *self._numbers(ctx, flat, key))

    def set_item(self, ctx: Context, flat: Flat, key: Any, new: Any) -> None:
        if numbers.as_number(key) is None:
            super().set_item(ctx, flat, key, new)
        subscripts.set_item(ctx, *self._numbers(ctx, flat, key), new)

    def update_item(
        self, ctx: Context, flat: Flat, key: Any, operand: Callable[[], Any], each: Update
    ) -> bool:
        if is_item := numbers.as_number(key) is not None:
            each(ctx, *self._numbers(ctx, flat, key), operand())
        return is_item

    def length(self, ctx: Context, flat: Flat) -> Integer:
        return memory.size_of(ctx, operands.as_numbers(ctx, flat.view))

    def iterate(self, ctx: Context, flat: Flat) -> Iteration:
        return Iteration(self.length(ctx, flat), functools.partial(self.item, ctx, flat))

    def flatten(self, flat: Flat) -> tuple[Hashable, Sequence[Any]]:
        return None, [flat.view]

    def unflatten(self, key: Any, parts: tuple[Any, ...]) -> Flat:
        return Flat(*parts)
