"""NumPy arrays from outside the kernel, which act as constant tables, or as vectors if short."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.frontend.core import limits
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of, handles
from cubepy.frontend.core.values import Integer, Iteration, is_host_vector
from cubepy.frontend.objects import products, vectors
from cubepy.frontend.objects.comptime import ComptimeHandlers
from cubepy.frontend.operations import memory, operators, own_arrays, records


def _as_tables(ctx: Context, *operands: Any) -> list[Any]:
    """The operands, with views for arrays too large for registers. Empty if there are none."""
    is_large = [type(x) is np.ndarray and x.size > limits.ARRAY_ELEMENTS for x in operands]
    pairs = zip(operands, is_large, strict=True) if any(is_large) and ctx.partitions is None else ()
    return [memory.table(ctx, x) if large else x for x, large in pairs]


@handles(np.ndarray)
class HostArrayHandlers(ComptimeHandlers):
    priority = vectors.VectorHandlers.priority

    def attribute(self, ctx: Context, array: Any, name: str) -> Any:
        if name in ("x", "y", "z", "w") and is_host_vector(array) and array.ndim == 1:
            vector = records.as_vector(ctx, array)
            return handlers_of(vector).attribute(ctx, vector, name)
        if name in ("fill", "sort", "put"):
            raise own_arrays.unchangeable(ctx, array)
        return super().attribute(ctx, array, name)

    def set_item(self, ctx: Context, array: Any, key: Any, new: Any) -> None:
        raise own_arrays.unchangeable(ctx, array)

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        if tables := _as_tables(ctx, a, b):
            return operators.binary(ctx, op, *tables)
        return products.matmul(ctx, a, b) if isinstance(op, ast.MatMult) else NotImplemented

    def compare(self, ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
        tables = _as_tables(ctx, a, b)
        return operators.compare(ctx, op, *tables) if tables else NotImplemented

    def elementwise(
        self, ctx: Context, function: Callable[..., Any], operands: Sequence[Any]
    ) -> Any:
        return vectors.map_elements(ctx, function, operands)

    def iterate(self, ctx: Context, array: Any) -> Iteration:
        if not array.ndim:
            return super().iterate(ctx, array)

        def row(n: Integer) -> Any:
            if isinstance(n, int):
                return array[n]
            return memory.read_in_bounds(ctx, memory.table(ctx, array), n)

        return Iteration(len(array), row)
