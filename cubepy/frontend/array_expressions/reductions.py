"""NumPy's reductions, of any array: `.sum()`, `.max(axis=0)`, `np.linalg.norm` and the others.

Each is a loop in the order of the items, or is unrolled for an array in registers.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import nests, operands, prelude, shaping, sizes
from cubepy.frontend.array_expressions.expression import (
    Axis,
    Expression,
    Index,
    Link,
    in_scratch,
    item_at,
    kind_of,
    make,
    require,
)
from cubepy.frontend.core import arithmetic, flow, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, Kind, Scalar, describe
from cubepy.frontend.operations import calls, elementwise, memory, operators, records
from cubepy.ir.nodes import FALSE, TRUE, Value
from cubepy.ir.types import BOOL, f32, i64

Combine = Callable[[Any, Any, Index], Any]  # takes the total so far, an item, and its index


class Reduction:
    """The axes of one array that a call reduces. Its methods give expressions without those."""

    def __init__(
        self, ctx: Context, value: Any, axis: Any = None, keepdims: Any = False, where: Any = True
    ) -> None:
        self.ctx, self.array = ctx, operands.of_operand(ctx, value)
        self.given = [value]
        self.wanted = None if where is True else operands.of_operand(ctx, where)
        self.keeps_axes = bool(ctx.comptime(keepdims, "`keepdims`"))
        rank, given = len(self.array.shape), records.as_tuple(ctx, axis)
        listed = range(rank) if axis is None else given if isinstance(given, tuple) else [given]
        self.axes = sorted(memory.axis_of(ctx, n, rank) for n in listed)
        if len(set(self.axes)) < len(self.axes):
            raise ctx.error(f"an axis is repeated in {given}")
        self.kind = kind_of(ctx, self.array)

    def result(self, array: Expression) -> Any:
        return nests.result(self.ctx, array, self.given)

    def count(self, keeps_axes: bool | None = None) -> Expression:
        """How many items each result is made from."""
        if self.wanted:
            ones = self.map(lambda x: True, self.array)
            return self.total(ones, Kind(i64, True), keeps_axes=keeps_axes)
        lengths = [self.array.shape[n] for n in self.axes]
        return operands.of(self.ctx, numbers.product(self.ctx, lengths))

    def map(self, function: Callable[..., Any], *arrays: Expression) -> Expression:
        return operands.mapped(self.ctx, function, *arrays)

    def fold(
        self,
        array: Expression,
        start: Any,
        combine: Combine,
        finish: Callable[[Any], Any] = lambda total: total,
        in_order: bool = False,
        keeps_axes: bool | None = None,
    ) -> Expression:
        ctx, axes, keeps = (
            self.ctx,
            self.axes,
            self.keeps_axes if keeps_axes is None else keeps_axes,
        )
        if self.wanted:
            array = operands.zipped(ctx, array, self.wanted)
            combine = functools.partial(_if_wanted, ctx, combine)
        kept = [n for n in range(len(array.shape)) if n not in axes]
        places = {n: n if keeps else k for k, n in enumerate(kept)}
        shape = [
            1 if n in axes else size for n, size in enumerate(array.shape) if keeps or n in kept
        ]

        def step(total: Any, index: Index, mask: Value) -> Any:
            return combine(total, item_at(ctx, array, index, mask), index)

        def item(index: Index, mask: Value) -> Any:
            at = tuple(index[places[n]] if n in places else None for n in range(len(array.shape)))
            order = axes if in_order else nests.best_order(ctx, array, axes)
            return finish(nests.walk(ctx, array, order, start, step, at, mask))

        first = (0,) * len(array.shape)
        sample, _ = in_scratch(ctx, lambda: finish(combine(start, array.sample, first)))
        link = Link(
            array, tuple(Axis(places[n]) if n in places else None for n in range(len(first)))
        )
        return make(ctx, shape, item, sample, [link], has_loop=True)

    def total(
        self, array: Expression, kind: Kind, name: str = "add", keeps_axes: bool | None = None
    ) -> Expression:
        """The sum or product in `kind`. Floats are not cast first, so products stay unrounded."""
        ctx = self.ctx
        source = kind_of(ctx, array).type
        widens = source.is_float and kind.type.is_float and source.bits <= kind.type.bits
        start = numbers.as_kind(ctx, int(name == "mul"), kind)

        def combine(total: Any, item: Any, _: Index) -> Any:
            item = numbers.number(ctx, item)
            term = item if widens else numbers.as_kind(ctx, item, kind)
            return numbers.as_kind(ctx, arithmetic.binary(ctx, name, total, term), kind)

        return self.fold(array, start, combine, keeps_axes=keeps_axes)

    def cast(self, array: Expression, kind: Kind) -> Expression:
        if kind_of(self.ctx, array) == kind:
            return array
        return self.map(functools.partial(numbers.as_kind, self.ctx, kind=kind), array)

    def require_items(self, name: str) -> None:
        ctx, message = self.ctx, f"{name}() of an empty sequence"
        for size in (self.array.shape[n] for n in self.axes):
            if size == 0:
                raise ctx.error(message)
            some = sizes.op(ctx, "lt", 0, size)
            if some.id and self.array.windows:
                require(ctx, some, self.array.windows, message)
            else:
                ctx.check(some, "value", message)


def _if_wanted(ctx: Context, combine: Combine, total: Any, pair: Any, index: Index) -> Any:
    item, is_wanted = pair
    return flow.choose(
        ctx, operators.truth(ctx, is_wanted), lambda: combine(total, item, index), lambda: total
    )


def _is_exact(kind: Kind) -> bool:
    return kind.type.kind in "biu"


def accumulator(kind: Kind) -> Kind:
    """The type in which these are summed: NumPy's for integers, and at least 32 bits for floats."""
    if _is_exact(kind):
        return kind if kind.weak else Kind(prelude.accumulator(kind.type))
    return Kind(f32) if numbers.is_half(kind) else numbers.computed(kind)


def _accumulate(
    name: str,
    ctx: Context,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    over = Reduction(ctx, a, axis, keepdims, where)
    kind = numbers.computed(over.kind) if dtype is None else elementwise.kind_named(ctx, dtype)
    source = over.array if dtype is None else over.cast(over.array, kind)
    total = over.total(source, accumulator(kind), name)
    if initial is not None:
        total = over.map(
            functools.partial(arithmetic.binary, ctx, name), total, operands.of(ctx, initial)
        )
    keeps_wide = dtype is None and _is_exact(kind)
    return over.result(over.cast(total, accumulator(kind) if keeps_wide else kind))


def _running(name: str, ctx: Context, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    """`cumsum` and `cumprod`, in the unit's own memory."""
    array = operands.of(ctx, a) if axis is not None else shaping.flat(ctx, operands.of(ctx, a))
    over = Reduction(ctx, array, axis or 0)
    kind = over.kind if dtype is None else elementwise.kind_named(ctx, dtype)
    wide, (along,) = accumulator(kind), over.axes
    kept = wide if dtype is None and (_is_exact(kind) or kind.type.is_fp8) else kind
    if (copy := nests.in_memory(ctx, over.cast(array, kept))) is None:
        raise ctx.error(
            f"a kernel keeps running totals only of up to {limits.COPIED_ITEMS} items",
            "write the loop, and store each total in an array",
        )

    def step(total: Any, index: Index, mask: Value) -> Any:
        place = operands.place_of(ctx, copy, index, mask)
        item = numbers.as_kind(ctx, memory.load(ctx, place), wide)
        memory.store(ctx, place, total := arithmetic.binary(ctx, name, total, item))
        return total

    def line(_: None, index: Index, mask: Value) -> None:
        start = numbers.as_kind(ctx, int(name == "mul"), wide)
        nests.walk(ctx, items, [along], start, step, index, mask)

    items = operands.constant(ctx, array.shape, 0, array.mask)
    nests.walk(ctx, items, [n for n in range(len(array.shape)) if n != along], None, line)
    return copy


def _mean_of(over: Reduction, array: Expression, keeps_axes: bool | None = None) -> Expression:
    """In the accumulator's type, or for integers as a `float`."""
    ctx, kind, count = over.ctx, kind_of(over.ctx, array), over.count(keeps_axes)
    total = over.total(array, accumulator(kind), keeps_axes=keeps_axes)
    if kind.type.is_integer and kind.type.bits == 64:  # the sum may wrap

        def add(totals: Any, item: Any, _: Index) -> Any:
            terms = item, operators.binary(ctx, ast.RShift(), item, 32)
            return tuple(map(functools.partial(arithmetic.binary, ctx, "add"), totals, terms))

        zero = numbers.as_kind(ctx, 0, accumulator(kind))
        total = over.fold(
            array,
            (zero, zero),
            add,
            lambda totals: calls.call_prelude(ctx, prelude.long_sum, *totals),
            keeps_axes=keeps_axes,
        )
    return over.map(functools.partial(arithmetic.binary, ctx, "div"), total, count)


def _as_result(over: Reduction, array: Expression, kind: Kind) -> Any:
    """A mean or the like, rounded back to the 16 bits that its items have."""
    return over.result(over.cast(array, kind) if numbers.is_half(kind) else array)


def _typed(over: Reduction, dtype: Any) -> tuple[Expression, Kind]:
    kind = over.kind if dtype is None else elementwise.kind_named(over.ctx, dtype)
    if dtype is not None and _is_exact(kind):
        raise over.ctx.error(f"in a kernel, this takes only a type of floats, not {kind}")
    return over.cast(over.array, kind), kind


def _mean(
    ctx: Context,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    where: Any = True,
) -> Any:
    over = Reduction(ctx, a, axis, keepdims, where)
    array, kind = _typed(over, dtype)
    return _as_result(over, _mean_of(over, array), kind)


def _squared(ctx: Context, x: Any) -> Any:
    """`abs(x) ** 2`, in floats of at least 32 bits."""
    kind = numbers.kind_of(ctx, x)
    x = numbers.as_kind(ctx, x, ctx.float if _is_exact(kind) else accumulator(kind))
    squares = [arithmetic.binary(ctx, "mul", part, part) for part in x.parts]
    return functools.reduce(functools.partial(arithmetic.binary, ctx, "add"), squares)


def _spread(
    root: bool,
    ctx: Context,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
) -> Any:
    """`var` and `std`, in two passes."""
    over = Reduction(ctx, a, axis, keepdims, where)
    array, kind = _typed(over, dtype)
    centre = _mean_of(over, array, keeps_axes=True)
    squares = over.map(
        lambda x, m: _squared(ctx, arithmetic.binary(ctx, "sub", x, m)), array, centre
    )

    def finish(total: Any, count: Any, less: Any) -> Any:
        free = operators.on_numbers(ctx, ast.Sub(), count, less)
        variance = arithmetic.binary(ctx, "div", total, calls.call(ctx, max, [free, 0], {}))
        return calls.call(ctx, np.sqrt, [variance], {}) if root else variance

    total = over.total(squares, kind_of(ctx, squares))
    return _as_result(over, over.map(finish, total, over.count(), operands.of(ctx, ddof)), kind)


def furthest(name: str, kind: Kind) -> Any:
    """What a `min` or `max` starts from."""
    if kind.type.is_float:
        return math.inf if name == "min" else -math.inf
    return (
        name == "min"
        if kind.type is BOOL
        else getattr(kind.type, "max" if name == "min" else "min")
    )


def _ordered_kind(ctx: Context, name: str, array: Expression) -> Kind:
    if (kind := kind_of(ctx, array)).type.kind not in "biuf":
        raise ctx.error(f"{name}() needs numbers that have an order, not {kind}")
    return Kind(f32) if kind.type.is_fp8 else kind


def _extreme_of(over: Reduction, name: str, array: Expression, initial: Any = None) -> Expression:
    ctx, kind = over.ctx, _ordered_kind(over.ctx, name, array)
    first = furthest(name, kind) if initial is None else numbers.number(ctx, initial)

    def combine(best: Any, item: Any, _: Index) -> Any:
        return arithmetic.binary(
            ctx, name, best, numbers.as_kind(ctx, numbers.number(ctx, item), kind)
        )

    return over.cast(
        over.fold(array, numbers.as_kind(ctx, first, kind), combine), kind_of(ctx, array)
    )


def _extreme(
    name: str,
    ctx: Context,
    a: Any,
    axis: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    over = Reduction(ctx, a, axis, keepdims, where)
    if initial is None:
        if over.wanted:
            raise ctx.error(f"{name}() with `where` needs `initial`, as in NumPy")
        over.require_items(name)
    return over.result(_extreme_of(over, name, over.array, initial))


def _range(ctx: Context, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    over = Reduction(ctx, a, axis, keepdims)
    over.require_items("ptp")
    ends = (_extreme_of(over, name, over.array) for name in ("max", "min"))
    return over.result(over.map(functools.partial(arithmetic.binary, ctx, "sub"), *ends))


def _place_of(name: str, ctx: Context, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """`argmin` and `argmax`. As in NumPy, the first NaN wins."""
    if isinstance(records.as_tuple(ctx, axis), tuple):
        raise ctx.error(f"arg{name}() takes one axis, not {describe(axis)}")
    over = Reduction(ctx, a, axis, keepdims)
    over.require_items("arg" + name)
    kind = _ordered_kind(ctx, "arg" + name, over.array)

    def combine(best: Any, item: Any, index: Index) -> Any:
        flat: Integer = 0
        for n in over.axes:
            before = sizes.op(ctx, "mul", flat, sizes.usual(ctx, over.array.shape[n]))
            flat = sizes.compute(ctx, "add", before, index[n])
        old, new = best[0], numbers.as_kind(ctx, numbers.number(ctx, item), kind)
        # `not (old <= new)` holds for a new NaN too, and `old == old` keeps the first.
        stays = arithmetic.compare(ctx, "le", *((old, new) if name == "min" else (new, old)))
        wins = ctx.b.op(
            "and", ctx.b.op("not", stays.value), arithmetic.compare(ctx, "eq", old, old).value
        )
        return arithmetic.select(ctx, wins, new, old), arithmetic.select(ctx, wins, flat, best[1])

    start = numbers.as_kind(ctx, furthest(name, kind), kind), numbers.as_scalar(ctx, 0)
    return over.result(over.fold(over.array, start, combine, lambda best: best[1], in_order=True))


def _logical(
    name: str, ctx: Context, a: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True
) -> Any:
    over = Reduction(ctx, a, axis, keepdims, where)

    def combine(found: Scalar, item: Any, _: Index) -> Scalar:
        return Scalar(ctx.b.op(name, found.value, operators.truth(ctx, item)))

    return over.result(over.fold(over.array, Scalar(TRUE if name == "and" else FALSE), combine))


def _count_nonzero(ctx: Context, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    over = Reduction(ctx, a, axis, keepdims)
    truths = over.map(lambda x: Scalar(operators.truth(ctx, x)), over.array)
    return over.result(over.total(truths, Kind(i64, True)))


def norm(ctx: Context, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    over, order = Reduction(ctx, x, axis, keepdims), ctx.comptime(ord, "`ord`")
    rank = len(over.axes)
    if (rank not in (1, 2) and (order, axis) != (None, None)) or (order == "fro" and rank != 2):
        raise ctx.error(f"this norm cannot be taken over {rank} axes")
    if order in (None, "fro") or (order == 2 and rank == 1):
        squares = over.map(functools.partial(_squared, ctx), over.array)
        total = over.total(squares, kind_of(ctx, squares))
        return _as_result(
            over, over.map(lambda s: calls.call(ctx, np.sqrt, [s], {}), total), over.kind
        )
    if order in (2, -2, "nuc") and rank == len(over.array.shape) == 2 and keepdims is False:
        method = {2: np.max, -2: np.min, "nuc": np.sum}[order]
        return calls.call(ctx, method, [calls.call(ctx, np.linalg.svdvals, [x], {})], {})
    if isinstance(order, str) or (rank == 2 and abs(order) not in (1, math.inf)):
        raise ctx.error(f"a kernel has no norm of order {order!r}", "take it from np.linalg.svd")
    wide = ctx.float if _is_exact(over.kind) else accumulator(over.kind)
    size = over.map(lambda x: calls.call(ctx, abs, [numbers.as_kind(ctx, x, wide)], {}), over.array)
    kind, extreme = kind_of(ctx, size), "max" if order > 0 else "min"
    if rank == 2:
        given = (0, 1) if axis is None else records.as_tuple(ctx, axis)
        summed = memory.axis_of(ctx, given[abs(order) != 1], len(size.shape))
        size = Reduction(ctx, size, summed, True).total(size, kind)
    if rank == 2 or math.isinf(order):
        if order < 0:
            over.require_items("norm")
        return _as_result(
            over, _extreme_of(over, extreme, size, 0 if order > 0 else None), over.kind
        )
    power = functools.partial(operators.on_numbers, ctx, ast.Pow())
    terms = over.map(lambda x: power(x, order) if order else Scalar(operators.truth(ctx, x)), size)
    total = over.map(lambda s: power(s, 1 / (order or 1)), over.total(terms, kind))
    return _as_result(over, total, over.kind)


METHODS: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(_accumulate, "add"),
    "prod": functools.partial(_accumulate, "mul"),
    "mean": _mean,
    "var": functools.partial(_spread, False),
    "std": functools.partial(_spread, True),
    **{name: functools.partial(_extreme, name) for name in ("min", "max")},
    **{"arg" + name: functools.partial(_place_of, name) for name in ("min", "max")},
    "any": functools.partial(_logical, "or"),
    "all": functools.partial(_logical, "and"),
}
RUNNING = {
    "cumsum": functools.partial(_running, "add"),
    "cumprod": functools.partial(_running, "mul"),
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): method for name, method in METHODS.items()},
    np.amin: METHODS["min"],
    np.amax: METHODS["max"],
    np.ptp: _range,
    np.count_nonzero: _count_nonzero,
    np.linalg.norm: norm,
}
