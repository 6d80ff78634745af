"""Reductions and scans of tiles, by a built-in operation or by the user's function."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from cubepy.frontend.core import numbers, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import INT, Complex, Kind, Scalar, Tile
from cubepy.frontend.operations import calls, memory, records
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.tiles import shaping
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Const, Function, Region, Value, const
from cubepy.ir.ops import OPS, effects
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import DType, f32, i32, i64, u64
from cubepy.lang import tiles as lang

Combine = Callable[[Builder, Sequence[Value], Sequence[Value]], list[Value]]


def _axes(ctx: Context, tile: Tile, axis: Any) -> list[int]:
    rank = len(tile.shape)
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = sorted(memory.axis_of(ctx, each, rank) for each in given)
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


def _reduced(ctx: Context, tile: Tile, axes: list[int], keepdims: Any, element: Scalar) -> Any:
    kept = Tile(tuple(1 if axis in axes else size for axis, size in enumerate(tile.shape)), element)
    if shaping.flag(ctx, keepdims, "`keepdims`"):
        return shaping.make(ctx, kept.shape, element)
    return shaping.reshape(
        ctx, kept, tuple(size for axis, size in enumerate(tile.shape) if axis not in axes)
    )


def _reduction_setup(ctx: Context, name: str, tile: Tile) -> tuple[Kind, Value, Value, Function]:
    """The result's kind, the elements widened for combining, the identity, and the combiner."""
    kind = numbers.computed(tile.element.kind)
    if kind.type.is_complex:
        raise ctx.error(f"{name}() needs real numbers, not {kind}", Complex.HINT)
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
    """The result of a reduction or scan. It keeps 32 bits if the elements had kept theirs."""
    if precision.is_unrounded(tile.element):
        return precision.unrounded(ctx, result, kind)
    return numbers.as_kind(ctx, Scalar(result), kind)


def _reduction(name: str, ctx: Context, x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    axes = _axes(ctx, tile := shaping.as_tile(ctx, x), axis)
    if isinstance(tile.element, Complex) and name in ("add", "mul"):
        function = operator.add if name == "add" else operator.mul
        return _reduce(ctx, tile, axis, function, int(name == "mul"), keepdims)
    kind, value, identity, combine = _reduction_setup(ctx, name, tile)
    (result,) = _along(ctx, "tile_reduce", tile.shape, axes, [value], [identity], combine)
    return _reduced(ctx, tile, axes, keepdims, _combined(ctx, tile, result, kind))


def _arg_extreme(name: str, ctx: Context, x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    axis = None if axis is None else ctx.comptime_int(axis, "an axis")
    axes = _axes(ctx, tile := shaping.as_tile(ctx, x), axis)
    _, value, identity, _ = _reduction_setup(ctx, name, tile)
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


def _cumsum(ctx: Context, x: Any, axis: Any = None) -> Any:
    tile = shaping.as_tile(ctx, x)
    tile = shaping.reshape(ctx, tile, -1) if axis is None else tile
    if isinstance(tile.element, Complex):
        return _scan(ctx, tile, 0 if axis is None else axis, operator.add, 0)
    kind, value, identity, combine = _reduction_setup(ctx, "add", tile)
    axes = [memory.axis_of(ctx, 0 if axis is None else axis, len(tile.shape))]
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


def _is_commutative(body: Region) -> bool:
    """Whether the function is just one operation, for which its arguments' order cannot matter."""
    op = body.yields[0].op
    return bool(op and OPS[op.name].commutative and {*op.args} == {*body.params})


def _by_function(
    ctx: Context, name: str, x: Any, axis: Any, function: Any, identity: Any
) -> tuple[Tile, list[int], list[Scalar]]:
    """Reduces or scans by the user's function, which is lowered into a `Function` of its own.

    For a tuple of tiles it takes all the earlier values, and then all the later ones.
    """
    given, starts = (
        (x, records.as_tuple(ctx, identity)) if isinstance(x, tuple) else ((x,), (identity,))
    )
    given = tuple(shaping.as_tile(ctx, each) for each in given)
    if not given or not isinstance(starts, tuple) or len(starts) != len(given):
        raise ctx.error("give one identity for each tile")
    shape = shaping.common_shape(ctx, given)
    elements = [each.element for each in given]
    values = [part.value for element in elements for part in element.parts]
    types = [value.type for value in values]

    def as_elements(flat: Iterable[Value]) -> list[Scalar]:
        rest = iter(flat)
        return [
            numbers.from_parts(*(Scalar(next(rest), e.weak) for _ in e.parts)) for e in elements
        ]

    def as_values(found: Sequence[Any]) -> list[Value]:
        pairs = zip(found, (element.kind.type for element in elements), strict=True)
        stored = (numbers.as_stored(ctx, each, t, f"a tile of {t}") for each, t in pairs)
        return [part.value for number in stored for part in number.parts]

    outer, ctx.b = ctx.b, Builder(Region(types * 2))
    region, ctx.b.location, checked, ctx.checked = ctx.b.region, outer.location, ctx.checked, False
    earlier, later = as_elements(region.params), as_elements(region.params[len(types) :])
    result = calls.call(ctx, function, [*earlier, *later], {})
    results = result if isinstance(result, tuple) else (result,)
    if len(results) != len(elements):
        raise ctx.error(f"the function must give {len(elements)} values, not {len(results)}")
    region.yields = as_values(results)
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
    identities = as_values(starts)
    axes = _axes(ctx, tile := Tile(shape, elements[0]), axis)
    combine = _keeping_identity(ctx, Function("combine", region), identities)
    ordered = name == "tile_scan" or not _is_commutative(combine.body)
    found = _along(ctx, name, shape, axes, values, identities, combine, ordered)
    return tile, axes, as_elements(found)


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


# Each of these is a method of tiles, and a function of `cubepy.tile` with the same name.
METHODS: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(_reduction, "add"),
    "prod": functools.partial(_reduction, "mul"),
    "min": functools.partial(_reduction, "min"),
    "max": functools.partial(_reduction, "max"),
    "argmin": functools.partial(_arg_extreme, "min"),
    "argmax": functools.partial(_arg_extreme, "max"),
    "cumsum": _cumsum,
}
for _name, _lower in METHODS.items():
    builtin(getattr(lang, _name), always=True)(_lower)
