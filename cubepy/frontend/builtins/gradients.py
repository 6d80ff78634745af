"""`stop_gradient`, `grad` and `jacobian`. `cubepy.autodiff` expands what they emit."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Complex, Method, Record, Scalar, Tile, View, describe
from cubepy.frontend.operations import calls, records
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.operations.differentiation import (
    floats_in,
    is_float,
    map_leaves,
    marked,
    set_apart,
    with_floats,
    with_run_time_floats,
)
from cubepy.ir.nodes import Value
from cubepy.ir.ops import OPS, Effect
from cubepy.ir.types import BOOL
from cubepy.lang import gradients


@builtin(gradients.stop_gradient)
def _stop_gradient(ctx: Context, value: Any) -> Any:
    def stopped(leaf: Any) -> Any:
        if isinstance(leaf, Scalar):
            is_needed = ctx.derivative_order and leaf.kind.type is not BOOL
            return marked(ctx, "stop_gradient", leaf) if is_needed else leaf
        if isinstance(leaf, View) or (leaf is value and not isinstance(leaf, np.ndarray)):
            raise ctx.error(
                f"stop_gradient() takes numbers, vectors, structs and tiles, not {describe(leaf)}",
                "apply it to the items that you load",
            )
        return leaf

    if isinstance(value, Tile):
        return Tile(value.shape, map_leaves(ctx, stopped, value.element))
    return map_leaves(ctx, stopped, value)


def _deferred(name: str, ctx: Context, function: Any, argnums: Any = 0) -> Method:
    return Method(_derivative, (name, function, argnums), built_in=True, name=name)


for _function in (gradients.grad, gradients.jacobian):
    builtin(_function, always=True)(functools.partial(_deferred, _function.__name__))


@builtin(gradients.derivative, always=True)
def _derivative(ctx: Context, which: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    name, function, argnums = which
    chosen = argnums if isinstance(argnums, tuple) else (argnums,)
    places = [_place(ctx, name, number, len(args)) for number in chosen]
    if len(set(places)) < len(places):
        raise ctx.error(f"{name}(): argnums {argnums} repeats an argument")
    points = tuple(_point(ctx, name, args[place]) for place in places)
    inputs, returned = floats_in(ctx, points), list[Any]()

    def lower(params: list[Value]) -> list[Value]:
        given = [map_leaves(ctx, lambda leaf: leaf, x) for x in args]
        for place, point in zip(places, with_floats(ctx, points, params), strict=True):
            given[place] = point
        result = with_run_time_floats(ctx, calls.call(ctx, function, given, kwargs))
        returned.append(_checked_result(ctx, name, result))
        return floats_in(ctx, returned[0])

    earlier = set(ctx.allocations)
    ctx.derivative_order += 1
    body, captured = set_apart(ctx, f"the function of {name}()", [x.type for x in inputs], lower)
    ctx.derivative_order -= 1
    own = ctx.allocations.keys() - earlier
    for op in body.walk():
        if OPS[op.name].effects & (Effect.WRITES | Effect.CONVERGENT):
            if op.name != "store" or op.buffer not in own or op.buffer.space != "local":
                ctx.b.location = op.location
                raise ctx.error(
                    f"the function of {name}() may write only its own local arrays, and may not "
                    "work with other units",
                    "return the value, and use a Tape for whole launches",
                )
    types = [x.type for _ in body.body.yields for x in inputs]
    entries = ctx.b.emit("derivative", [*inputs, *captured], types, of=body, inputs=len(inputs))
    rows = [entries[n : n + len(inputs)] for n in range(0, len(entries), len(inputs))]
    found, first = [], 0
    for point in points:
        last = first + len(floats_in(ctx, point))
        found.append(_arranged(ctx, returned[0], point, [row[first:last] for row in rows]))
        first = last
    return tuple(found) if isinstance(argnums, tuple) else found[0]


def _place(ctx: Context, name: str, number: Any, count: int) -> int:
    place = ctx.comptime_int(number, "argnums")
    if not -count <= place < count:
        raise ctx.error(
            f"{name}(): argnums is {place}, but {count} arguments are given by position"
        )
    return place % count


def _point(ctx: Context, name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = records.as_vector(ctx, value)
    point = with_run_time_floats(ctx, value)
    if isinstance(value, Tile) or not floats_in(ctx, point):
        hint = "load it first, as in Vector[f32, 3](x[i])" if isinstance(value, View) else ""
        raise ctx.error(
            f"{name}() differentiates by floats, or vectors, matrices or structs of them, "
            f"not by {describe(value)}",
            hint,
        )
    return point


def _checked_result(ctx: Context, name: str, result: Any) -> Any:
    if name == "grad" and not is_float(result):
        hint = "use jacobian()" if floats_in(ctx, result) and not numbers.is_complex(result) else ""
        raise ctx.error(
            f"grad() needs a function that returns a float, not {describe(result)}", hint
        )
    if isinstance(result, Complex | Tile) or not floats_in(ctx, result):
        raise ctx.error(f"{name}() needs a function that returns floats, not {describe(result)}")
    return map_leaves(ctx, lambda leaf: leaf, result)


def _arranged(ctx: Context, result: Any, point: Any, rows: Sequence[Sequence[Value]]) -> Any:
    """The form of the result, with one of the argument in the place of each float.

    Two arrays make one, with the axes of both.
    """
    remaining = iter(rows)

    def row() -> Any:
        zeroed = map_leaves(
            ctx, lambda x: 0 if isinstance(x, Scalar) and not is_float(x) else x, point
        )
        return with_floats(ctx, zeroed, next(remaining))

    def arranged(value: Any) -> Any:
        if is_float(value):
            return row()
        if records.is_vector(value) and floats_in(ctx, value):
            each = [row() for _ in floats_in(ctx, value)]
            if records.is_vector(point):
                items = [x for part in each for x in records.fields(ctx, part)]
                return records.make_array(ctx, value.shape + point.shape, items)
            if numbers.as_number(point) is not None:
                return records.make_array(ctx, value.shape, each)
            return tuple(each)
        if isinstance(value, tuple):
            return tuple(map(arranged, value))
        if isinstance(value, Record):
            return Record(value.cls, tuple(map(arranged, ctx.fields(value, ctx.env))))
        if isinstance(value, Complex):
            return row(), row()
        return value

    return arranged(result)
