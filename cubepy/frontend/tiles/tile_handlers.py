"""The attributes, subscripts and operators of tiles and partitions."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.frontend.core import hints, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import Method, Partition, Tile, describe
from cubepy.frontend.objects import scalars
from cubepy.frontend.operations import attributes, calls, declared_types, elementwise, formatting
from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.frontend.tiles import (
    accesses,
    constructors,
    products,
    shaping,
    tile_prelude,
    tile_reductions,
    tile_sorting,
)
from cubepy.ir.nodes import Value, const
from cubepy.ir.tiles import Shape
from cubepy.ir.types import i64, scalar_type
from cubepy.lang.annotations import Declared


def _flatten(ctx: Context, tile: Tile) -> Any:
    return replace(shaping.reshape(ctx, tile, -1))


def _view(ctx: Context, tile: Tile, dtype: Any, *more: Any) -> Any:
    """As NumPy's: a type of another size changes the length of the last axis."""
    if more or (to := scalar_type(dtype)) is None:
        hint = "to change the shape, write x.reshape(shape)"
        raise ctx.error(f"view() needs one type, such as u32, not {describe(dtype)}", hint)
    if (size := tile.shape[-1] * tile.element.kind.type.itemsize) % to.itemsize:
        raise ctx.error(f"the rows of {describe(tile)} have {size} bytes: no whole number of {to}")
    return ctx.aliases.view(calls.call_prelude(ctx, tile_prelude.view, tile, to), tile)


def _inline(helper: Callable[..., Any], ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    return calls.call(ctx, as_kernel_code(helper), list(args), kwargs)


@handles(Tile)
class TileHandlers(Handlers):
    priority = 3
    is_elementwise = True
    takes_arrays = True
    methods = {
        "astype": elementwise.astype,
        "copy": elementwise.copy,
        "flatten": _flatten,
        "reshape": constructors.reshape,
        "permute": constructors.permute,
        "view": _view,
        **scalars.COMPLEX_METHODS,
        **tile_reductions.METHODS,
    }
    functions = {
        np.sort: functools.partial(_inline, tile_sorting.sort),
        np.argsort: functools.partial(_inline, tile_sorting.argsort),
    }
    attribute_hints = {
        "norm": "write sqrt((x * x).sum(axis))",
        "unsqueeze": "write x[:, None], or np.expand_dims(x, axis)",
        "expand": "write tile.broadcast_to(x, shape)",
        "masked_fill": "write tile.where(mask, value, x)",
        "softmax": "write e = exp(x - x.max(axis, keepdims=True)), "
        "then e / e.sum(axis, keepdims=True)",
        **dict.fromkeys(["t", "trans"], "write x.T"),
        **dict.fromkeys(["dot", "mm", "matmul"], "write a @ b"),
        **{"amax": "write x.max(axis)", "amin": "write x.min(axis)", "clone": "write x.copy()"},
        **{"numel": "write x.size", "dim": "write x.ndim"},
    }
    truth_hint = "use tile.where(...), or reduce it first"

    def attribute(self, ctx: Context, tile: Tile, name: str) -> Any:
        match name:
            case "shape":
                return tile.shape
            case "ndim":
                return len(tile.shape)
            case "size":
                return math.prod(tile.shape)
            case "dtype":
                return tile.element.kind.type
            case "T":
                return shaping.permute(ctx, tile, range(len(tile.shape))[::-1])
            case "mT":
                return attributes.last_axes_swapped(ctx, tile)
        if name in scalars.COMPLEX_ATTRIBUTES:
            return ctx.aliases.view(scalars.COMPLEX_ATTRIBUTES[name](ctx, tile), tile)
        if helper := tile_prelude.METHODS.get(name):
            return Method(as_kernel_code(helper), tile)
        return super().attribute(ctx, tile, name)

    def item(self, ctx: Context, tile: Tile, key: Any) -> Any:
        return shaping.subscript(ctx, tile, key)

    def index_into(self, ctx: Context, container: Any, key: Any) -> Any:
        if (table := accesses.as_table(ctx, container)) is None:
            return NotImplemented
        return accesses.looked_up(ctx, table, key if isinstance(key, tuple) else (key,))

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        return products.matmul(ctx, a, b) if isinstance(op, ast.MatMult) else NotImplemented

    def elementwise(
        self, ctx: Context, function: Callable[..., Any], operands: Sequence[Any]
    ) -> Any:
        operands = [shaping.from_array(ctx, operand) for operand in operands]
        shape = shaping.common_shape(ctx, operands)
        checked, ctx.checked = ctx.checked, False  # padding would divide by zero
        result = function(*(shaping.element(ctx, operand) for operand in operands))
        ctx.checked = checked
        if isinstance(result, tuple):
            return tuple(shaping.make(ctx, shape, numbers.as_scalar(ctx, part)) for part in result)
        return shaping.make(ctx, shape, numbers.as_scalar(ctx, result))

    def length(self, ctx: Context, tile: Tile) -> Any:
        return tile.shape[0] if tile.shape else super().length(ctx, tile)

    def format(self, ctx: Context, tile: Tile, spec: str, conversion: str) -> list[Any]:
        parts: list[Any] = []
        for part in _shown(ctx, tile):
            is_text = isinstance(part, str)
            parts += [part] if is_text else formatting.formatted(ctx, part, spec, conversion)
        return parts

    def conform(
        self, ctx: Context, tile: Tile, declared: Declared, bound: dict[Any, Any], what: str
    ) -> Any:
        """A function of numbers takes tiles too."""
        if declared.role != "value":
            return NotImplemented
        element = declared_types.conform(ctx, tile.element, declared, bound, what)
        return Tile(tile.shape, numbers.as_scalar(ctx, element))

    def flatten(self, tile: Tile) -> tuple[Shape, Sequence[Any]]:
        return tile.shape, [tile.element]

    def unflatten(self, shape: Shape, parts: tuple[Any, ...]) -> Tile:
        return Tile(shape, parts[0])


@handles(Partition)
class PartitionHandlers(Handlers):
    methods = {"load": accesses.load_own, "store": accesses.store_own}
    index_hint = hints.PARTITION

    def attribute(self, ctx: Context, partition: Partition, name: str) -> Any:
        match name:
            case "shape":
                return partition.shape
            case "ndim":
                return len(partition.shape)
            case "dtype":
                return partition.view.item
            case "tensor_shape":
                return partition.view.shape
        return super().attribute(ctx, partition, name)

    def operator_hint(self, op: ast.operator | ast.cmpop, a: Any, b: Any) -> str:
        return hints.PARTITION if isinstance(op, ast.operator) else ""

    def conform(
        self,
        ctx: Context,
        partition: Partition,
        declared: Declared,
        bound: dict[Any, Any],
        what: str,
    ) -> Any:
        return partition if declared.role == "partition" else NotImplemented


def _shown(ctx: Context, tile: Tile) -> list[Any]:
    """For `print`: brackets and elements, with the middle of a long axis left out."""
    parts: list[Any] = []

    def rows(axis: int, start: int) -> None:
        if axis == len(tile.shape):
            parts.append(const(i64, start))
            return
        size, ends = (
            tile.shape[axis],
            3 if math.prod(tile.shape) > limits.PRINTED_ELEMENTS else tile.shape[axis],
        )
        gap = ", " if axis == len(tile.shape) - 1 else ",\n" + " " * (axis + 1)
        for n in range(size):
            if n < ends or n >= size - ends:
                parts.append(gap if n else "[")
                rows(axis + 1, start * size + n)
            elif n == ends:
                parts.append(gap + "...")
        parts.append("]")

    rows(0, 0)
    found = iter(shaping.take(ctx, tile, [part for part in parts if isinstance(part, Value)]))
    return [next(found) if isinstance(part, Value) else part for part in parts]
