"""Making tiles and changing their shapes; reductions, scans and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from cubepy.frontend.core import arithmetic, numbers, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import INT, TRUTH, Kind, Method, Scalar, Tile, describe
from cubepy.frontend.operations import calls, iteration, operators, records
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.tiles import shaping
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Const, Function, Region, Value, const
from cubepy.ir.ops import effects
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import DType, f32, i32, i64, scalar_type, u64
from cubepy.lang import tiles as lang

Combine = Callable[[Builder, Sequence[Value], Sequence[Value]], list[Value]]


def _kind(ctx: Context, dtype: Any) -> Kind:
    if dtype is int or dtype is float:
        return INT if dtype is int else ctx.float
    if (found := scalar_type(dtype)) is None:
        raise ctx.error(f"expected a type such as f32, found {describe(dtype)}")
    return Kind(found)


def astype(ctx: Context, x: Any, dtype: Any) -> Any:
    def converted(value: numbers.Number) -> Scalar:
        if (kind := _kind(ctx, dtype)).weak:
            return numbers.as_kind(ctx, value, kind)
        return Scalar(numbers.convert(ctx, value, kind.type))

    return records.elementwise(ctx, converted, [x])


@builtin(lang.full, always=True)
def _full(ctx: Context, shape: Any, value: Any, dtype: Any = None) -> Any:
    value = value if dtype is None else astype(ctx, shaping.from_array(ctx, value), dtype)
    return _broadcast_to(ctx, value, shape)


@builtin(lang.zeros, always=True)
def _zeros(ctx: Context, shape: Any, dtype: Any = float) -> Any:
    return _full(ctx, shape, 0, dtype)


@builtin(lang.ones, always=True)
def _ones(ctx: Context, shape: Any, dtype: Any = float) -> Any:
    return _full(ctx, shape, 1, dtype)


@builtin(lang.arange, always=True)
def _arange(ctx: Context, n: Any, dtype: Any = int) -> Any:
    if numbers.as_number(dtype) is not None:
        raise ctx.error("arange() takes a length and a type", "write start + tile.arange(n)")
    shape = shaping.as_shape(ctx, ctx.comptime_int(n, "the length of a tile"))
    return astype(
        ctx, shaping.make(ctx, shape, Scalar(shaping.coordinate(ctx, shape, 0), True)), dtype
    )


@builtin(lang.where, always=True)
def _where(ctx: Context, condition: Any, a: Any, b: Any) -> Any:
    return records.elementwise(
        ctx,
        lambda c, x, y: arithmetic.select(ctx, operators.truth(ctx, c), x, y),
        [shaping.from_array(ctx, operand) for operand in (condition, a, b)],
    )


@builtin(lang.broadcast_to, always=True)
@builtin(np.broadcast_to)
def _broadcast_to(ctx: Context, x: Any, shape: Any) -> Any:
    tile = shaping.broadcast_to(ctx, x, shaping.as_shape(ctx, shape))
    return shaping.make(ctx, tile.shape, tile.element)


@builtin(lang.reshape, always=True)
def _reshape(ctx: Context, x: Any, shape: Any, *more: Any) -> Any:
    return shaping.reshape(ctx, shaping.as_tile(ctx, x), (shape, *more) if more else shape)


@builtin(lang.permute, always=True)
def _permute(ctx: Context, x: Any, axes: Any, *more: Any) -> Any:
    is_spread = more or numbers.as_number(axes) is not None
    order = (axes, *more) if is_spread else iteration.items_of(ctx, axes, "the axes")
    return shaping.permute(ctx, shaping.as_tile(ctx, x), order)


@builtin(lang.extract, always=True)
def _extract(ctx: Context, x: Any, index: Any, shape: Any) -> Any:
    tile, shape, b = shaping.as_tile(ctx, x), shaping.as_shape(ctx, shape), ctx.b
    index = index if isinstance(index := shaping.as_tuple(ctx, index), tuple) else (index,)
    if not len(index) == len(shape) == len(tile.shape) or any(map(int.__mod__, tile.shape, shape)):
        raise ctx.error(
            f"a tile of shape {tile.shape} cannot be cut into tiles of shape {shape} "
            f"by {len(index)} indexes"
        )
    along = [
        b.op(
            "add",
            b.op("mul", shaping.place(ctx, at, whole // size), size),
            shaping.coordinate(ctx, shape, axis),
        )
        for axis, (at, whole, size) in enumerate(zip(index, tile.shape, shape, strict=True))
    ]
    return shaping.make(
        ctx, shape, shaping.take(ctx, tile, [shaping.row_major(ctx, along, tile.shape)])[0]
    )


def _parts(ctx: Context, given: Any) -> list[Tile]:
    parts = [shaping.as_tile(ctx, x) for x in iteration.items_of(ctx, given, "the tiles")]
    if not parts:
        raise ctx.error("there are no tiles to join")
    return parts


@builtin(np.stack)
def _stack(ctx: Context, arrays: Any, axis: Any = 0) -> Any:
    parts = _parts(ctx, arrays)
    shape = parts[0].shape
    if other := next((part for part in parts if part.shape != shape), None):
        raise ctx.error(f"tiles of shapes {shape} and {other.shape} cannot be stacked")
    axis = shaping.axis_of(ctx, axis, len(shape) + 1)
    spread = (shaping.reshape(ctx, part, (*shape[:axis], 1, *shape[axis:])) for part in parts)
    return _concatenate(ctx, tuple(spread), axis)


@builtin(lang.concatenate, always=True)
@builtin(np.concatenate)
def _concatenate(ctx: Context, given: Any, /, axis: Any = 0) -> Any:
    parts = _parts(ctx, given)
    if axis is None:
        parts, axis = [shaping.reshape(ctx, part, -1) for part in parts], 0
    first, b = parts[0].shape, ctx.b
    axis = shaping.axis_of(ctx, axis, len(first))
    for part in parts:
        if len(part.shape) != len(first) or _with(part.shape, axis, 1) != _with(first, axis, 1):
            raise ctx.error(
                f"tiles of shapes {first} and {part.shape} cannot be joined along axis {axis}"
            )
    shape = _with(first, axis, sum(part.shape[axis] for part in parts))
    along, start, joined = shaping.coordinates(ctx, shape), 0, parts[0].element
    for part in parts:
        own = [b.op("sub", at, start * (n == axis)) for n, at in enumerate(along)]
        (taken,) = shaping.take(ctx, part, [shaping.row_major(ctx, own, part.shape)])
        joined = (
            arithmetic.select(ctx, b.op("le", start, along[axis]), taken, joined)
            if start
            else taken
        )
        start += part.shape[axis]
    return shaping.make(ctx, shape, joined)


def _with(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _axes(ctx: Context, tile: Tile, axis: Any) -> list[int]:
    rank = len(tile.shape)
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = sorted(shaping.axis_of(ctx, each, rank) for each in given)
    if len(set(axes)) < len(axes):
        raise ctx.error(f"{axis} repeats an axis")
    return axes


def _combiner(name: str, types: Sequence[DType], combine: Combine) -> Function:
    b = Builder(Region([*types, *types]))
    b.region.yields = combine(b, b.region.params[: len(types)], b.region.params[len(types) :])
    return Function(name, b.region)


def _along(
    ctx: Context,
    name: str,
    shape: tuple[int, ...],
    axes: list[int],
    values: Sequence[Value],
    identities: Sequence[Value],
    combine: Function,
    ordered: bool = False,
) -> list[Value]:
    """A `tile_reduce` or `tile_scan`. The elements that round the shape up become identities."""
    real = shaping.unpadded(
        ctx, tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    )
    args = [ctx.b.op("select", real, *pair) for pair in zip(values, identities, strict=True)]
    attrs = {
        "shape": shape,
        "axes": tuple(axis - len(shape) for axis in axes),
        "combine": combine,
        "ordered": ordered,
    }
    return ctx.b.emit(name, [*args, *identities], [value.type for value in values], **attrs)


def _flag(ctx: Context, given: Any, what: str) -> bool:
    """Not by its truth: NumPy has a dtype where `keepdims` is here."""
    if not isinstance(known := ctx.comptime(given, what), int | np.integer | np.bool):
        raise ctx.error(f"{what} must be True or False, not {describe(known)}")
    return bool(known)


def _reduced(ctx: Context, tile: Tile, axes: list[int], keepdims: Any, element: Scalar) -> Any:
    kept = Tile(tuple(1 if axis in axes else size for axis, size in enumerate(tile.shape)), element)
    if _flag(ctx, keepdims, "`keepdims`"):
        return shaping.make(ctx, kept.shape, element)
    return shaping.reshape(
        ctx, kept, tuple(size for axis, size in enumerate(tile.shape) if axis not in axes)
    )


def _working(ctx: Context, name: str, tile: Tile) -> tuple[Kind, Value, Value, Function]:
    """The result's kind; the elements in the type that they are combined in; identity; combiner."""
    kind = tile.element.kind
    if name in ("add", "mul") and not kind.type.is_float:  # as in NumPy
        kind = Kind(u64) if kind.type.kind == "u" else INT
    dtype = kind.type if kind.type.bits >= 32 else f32 if kind.type.is_float else i32
    limits = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
    identity = {"add": -0.0 if dtype.is_float else 0, "mul": 1, "max": limits[0], "min": limits[1]}[
        name
    ]
    combine = _combiner(name, [dtype], lambda b, x, y: [b.op(name, x[0], y[0])])
    return kind, numbers.convert(ctx, tile.element, dtype), const(dtype, identity), combine


def _combined(ctx: Context, tile: Tile, result: Value, kind: Kind) -> Scalar:
    """The result of a reduction or scan, which is rounded no sooner than its elements are."""
    if precision.is_unrounded(tile.element):
        return precision.unrounded(ctx, result, kind)
    return numbers.as_kind(ctx, Scalar(result), kind)


def _reduction(name: str, ctx: Context, x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    axes = _axes(ctx, tile := shaping.as_tile(ctx, x), axis)
    kind, value, identity, combine = _working(ctx, name, tile)
    (result,) = _along(ctx, "tile_reduce", tile.shape, axes, [value], [identity], combine)
    return _reduced(ctx, tile, axes, keepdims, _combined(ctx, tile, result, kind))


def _arg_extreme(name: str, ctx: Context, x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    axis = None if axis is None else ctx.comptime_int(axis, "an axis")
    axes = _axes(ctx, tile := shaping.as_tile(ctx, x), axis)
    _, value, identity, _ = _working(ctx, name, tile)
    along = [shaping.coordinate(ctx, tile.shape, each) for each in axes]
    place = ctx.b.cast(shaping.row_major(ctx, along, tuple(tile.shape[each] for each in axes)), i32)

    def better(b: Builder, x: Sequence[Value], y: Sequence[Value]) -> list[Value]:
        x_nan, y_nan = (b.op("ne", v[0], v[0]) for v in (x, y))
        beats = b.op("lt", *((x[0], y[0]) if name == "min" else (y[0], x[0])))
        tied = b.op("or", b.op("eq", x[0], y[0]), b.op("and", x_nan, y_nan))
        wins = b.op("select", tied, b.op("lt", x[1], y[1]), b.op("or", beats, x_nan))
        return [b.op("select", wins, *pair) for pair in zip(x, y, strict=True)]

    combine = _combiner(f"arg{name}", [value.type, i32], better)
    _, found = _along(
        ctx,
        "tile_reduce",
        tile.shape,
        axes,
        [value, place],
        [identity, const(i32, i32.max)],
        combine,
    )
    return _reduced(ctx, tile, axes, keepdims, Scalar(ctx.b.cast(found, i64), True))


@builtin(lang.cumsum, always=True)
def _cumsum(ctx: Context, x: Any, axis: Any = None) -> Any:
    tile = shaping.as_tile(ctx, x)
    tile = shaping.reshape(ctx, tile, -1) if axis is None else tile
    kind, value, identity, combine = _working(ctx, "add", tile)
    axes = [shaping.axis_of(ctx, 0 if axis is None else axis, len(tile.shape))]
    (result,) = _along(ctx, "tile_scan", tile.shape, axes, [value], [identity], combine)
    return shaping.make(ctx, tile.shape, _combined(ctx, tile, result, kind))


def _keeping_identity(ctx: Context, function: Function, identity: list[Value]) -> Function:
    """Makes the identity with itself give the identity, as padding and scans assume.

    Welford's function and the running softmax's would give NaN.
    """

    def apply(b: Builder, x: Sequence[Value], y: Sequence[Value]) -> list[Value]:
        return Rewriter(function, b).region(function.body, [*x, *y])

    if not all(isinstance(value, Const) for value in identity):
        return function
    doubled = apply(Builder(Region([])), identity, identity)
    if doubled == identity:
        return function
    for given, found in zip(identity, doubled, strict=True):
        if isinstance(found, Const) and abs(found.value - cast(Const, given).value) > 0:
            raise ctx.error(
                f"{cast(Const, given).value} is not the function's identity, "
                f"since with itself it gives {found.value}",
                "give the value that changes nothing, and combine a first value afterwards",
            )

    def combine(b: Builder, x: Sequence[Value], y: Sequence[Value]) -> list[Value]:
        both = b.all([b.op("eq", *pair) for pair in zip([*x, *y], identity * 2, strict=True)])
        return [b.op("select", both, *pair) for pair in zip(identity, apply(b, x, y), strict=True)]

    return _combiner(function.name, [value.type for value in identity], combine)


def _by_function(
    ctx: Context, name: str, x: Any, axis: Any, function: Any, identity: Any
) -> tuple[Tile, list[int], list[Scalar]]:
    """For a tuple of tiles the function takes all the earlier values, then all the later."""
    given, starts = (
        (x, shaping.as_tuple(ctx, identity)) if isinstance(x, tuple) else ((x,), (identity,))
    )
    given = tuple(shaping.as_tile(ctx, each) for each in given)
    if not given or not isinstance(starts, tuple) or len(starts) != len(given):
        raise ctx.error("give one identity for each tile")
    shape = shaping.common_shape(ctx, given)
    elements = [each.element for each in given]
    types = [element.value.type for element in elements]
    outer, ctx.b = ctx.b, Builder(Region(types * 2))
    region, ctx.b.location, checked, ctx.checked = ctx.b.region, outer.location, ctx.checked, False
    result = calls.call(
        ctx,
        function,
        [Scalar(p, e.weak) for p, e in zip(region.params, elements * 2, strict=True)],
        {},
    )
    results = result if isinstance(result, tuple) else (result,)
    if len(results) != len(types):
        raise ctx.error(f"the function must give {len(types)} values, not {len(results)}")
    region.yields = [
        numbers.stored(ctx, r, t, f"a tile of {t}") for r, t in zip(results, types, strict=True)
    ]
    ctx.b, ctx.checked = outer, checked
    used = [
        arg
        for op in region.walk()
        for part in (op.args, *(r.yields for r in op.regions))
        for arg in part
    ]
    if any(0 < value.id < region.opened for value in used + region.yields) or any(
        map(effects, region.ops)
    ):
        raise ctx.error("the function can compute only with its arguments and comptime values")
    identities = [
        numbers.stored(ctx, s, t, f"a tile of {t}") for s, t in zip(starts, types, strict=True)
    ]
    axes = _axes(ctx, tile := Tile(shape, elements[0]), axis)
    combine = _keeping_identity(ctx, Function("combine", region), identities)
    found = _along(ctx, name, shape, axes, [e.value for e in elements], identities, combine, True)
    return tile, axes, [Scalar(value, e.weak) for value, e in zip(found, elements, strict=True)]


@builtin(lang.reduce, always=True)
def _reduce(
    ctx: Context, x: Any, axis: Any, function: Any, identity: Any, keepdims: Any = False
) -> Any:
    tile, axes, found = _by_function(ctx, "tile_reduce", x, axis, function, identity)
    results = tuple(_reduced(ctx, tile, axes, keepdims, element) for element in found)
    return results if isinstance(x, tuple) else results[0]


@builtin(lang.scan, always=True)
def _scan(ctx: Context, x: Any, axis: Any, function: Any, identity: Any) -> Any:
    tile, _, found = _by_function(
        ctx, "tile_scan", x, ctx.comptime_int(axis, "an axis"), function, identity
    )
    results = tuple(shaping.make(ctx, tile.shape, element) for element in found)
    return results if isinstance(x, tuple) else results[0]


@builtin(lang.mma, always=True)
def _mma(ctx: Context, a: Any, b: Any, acc: Any, *, tf32: Any = False) -> Any:
    left, right, start = (shaping.as_tile(ctx, x) for x in (a, b, acc))
    if min(len(left.shape), len(right.shape)) < 2 or left.shape[-1] != right.shape[-2]:
        raise ctx.error(f"tiles of shapes {left.shape} and {right.shape} cannot be multiplied")
    outer = [
        Tile(_with(x.shape, len(x.shape) + axis, 1), x.element)
        for x, axis in ((left, -1), (right, -2))
    ]
    shape = shaping.common_shape(ctx, outer)
    start = shaping.broadcast_to(ctx, start, shape)
    kind, dtype = numbers.sum_of_products(ctx, left.element, right.element, start.element, "tile")
    args = [left.element.value, right.element.value, numbers.convert(ctx, start.element, dtype)]
    attrs = {"left": left.shape, "right": right.shape, "tf32": _flag(ctx, tf32, "`tf32`")}
    result = ctx.b.op("tile_mma", *args, type=dtype, **attrs)
    if numbers.is_half(kind):
        return shaping.make(ctx, shape, precision.unrounded(ctx, result, kind))
    return shaping.make(ctx, shape, numbers.as_kind(ctx, Scalar(result), kind))


def matmul(ctx: Context, a: Any, b: Any) -> Any:
    """`a @ b`: a tile of one axis is a row on the left and a column on the right."""
    left, right = shaping.as_tile(ctx, a), shaping.as_tile(ctx, b)
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-2:][0]:
        raise ctx.error(f"tiles of shapes {left.shape} and {right.shape} cannot be multiplied")
    row = shaping.reshape(ctx, left, (1, -1)) if len(left.shape) == 1 else left
    column = shaping.reshape(ctx, right, (-1, 1)) if len(right.shape) == 1 else right
    zero = numbers.as_kind(ctx, 0, numbers.arithmetic_kind(ctx, [left.element, right.element]))
    product = _mma(ctx, row, column, zero)
    if left.element.kind == right.element.kind == TRUTH:
        product = astype(ctx, product, bool)
    *batch, m, n = product.shape
    return shaping.reshape(ctx, product, (*batch, *[m] * (row is left), *[n] * (column is right)))


_METHODS: dict[str, Callable[..., Any]] = {
    "astype": astype,
    "reshape": _reshape,
    "permute": _permute,
    "cumsum": _cumsum,
}
for _name, _op in {"sum": "add", "prod": "mul", "min": "min", "max": "max"}.items():
    _METHODS[_name] = builtin(getattr(lang, _name), always=True)(functools.partial(_reduction, _op))
for _op in ("min", "max"):
    _METHODS[f"arg{_op}"] = builtin(getattr(lang, f"arg{_op}"), always=True)(
        functools.partial(_arg_extreme, _op)
    )


def attribute(ctx: Context, tile: Tile, name: str) -> Any:
    if name in _METHODS:
        return Method(_METHODS[name], tile, built_in=True)
    if name == "T":
        return shaping.permute(ctx, tile, range(len(tile.shape))[::-1])
    known = {"shape": tile.shape, "ndim": len(tile.shape), "size": math.prod(tile.shape)}
    return (known | {"dtype": tile.element.value.type}).get(name, NotImplemented)
