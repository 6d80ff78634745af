"""`np.concatenate`, `np.stack` and `np.roll`: each item chooses where it comes from."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import nests, operands, shaping, sizes
from cubepy.frontend.array_expressions.expression import (
    Axis,
    Expression,
    Index,
    Link,
    in_scratch,
    item_at,
    kind_of,
    make,
    require_same,
    transposed,
)
from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer
from cubepy.frontend.operations import iteration, memory, records
from cubepy.ir.nodes import TRUE, Value


def _anywhere_along(array: Expression, axis: int) -> Link:
    return Link(array, tuple(None if n == axis else Axis(n) for n in range(len(array.shape))))


def _moved(index: Index, axis: int, at: Integer) -> Index:
    return (*index[:axis], at, *index[axis + 1 :])


def concatenate(ctx: Context, arrays: Any, /, axis: Any = 0) -> Any:
    given = iteration.items_of(ctx, arrays, "the arrays")
    parts = [operands.of_operand(ctx, x) for x in given]
    parts = [shaping.flat(ctx, part) for part in parts] if axis is None else parts
    shape, why = list(parts[0].shape), "the arrays to join differ in shape along another axis"
    along, masks, ends = memory.axis_of(ctx, axis or 0, len(shape)), [], list[Integer]([0])
    for part in parts:
        if len(part.shape) != len(shape):
            raise ctx.error(why)
        for n, size in enumerate(part.shape):
            masks += [require_same(ctx, size, shape[n], part.windows, why)] if n != along else []
        ends.append(sizes.simplified(ctx, sizes.compute(ctx, "add", ends[-1], part.shape[along])))
    for part in parts:
        kind_of(ctx, part)
    kind = numbers.promote(ctx, [numbers.number(ctx, part.sample) for part in parts])

    def converted(item: Any) -> Any:
        return numbers.as_kind(ctx, numbers.number(ctx, item), kind)

    def item(index: Index, mask: Value, k: int = 0) -> Any:
        def here() -> Any:
            at = sizes.compute(ctx, "sub", index[along], sizes.usual(ctx, ends[k]))
            return converted(item_at(ctx, parts[k], _moved(index, along, at), mask))

        if k + 1 == len(parts):
            return here()
        is_here = sizes.op(ctx, "lt", index[along], sizes.usual(ctx, ends[k + 1]))
        return flow.choose(ctx, is_here, here, lambda: item(index, mask, k + 1))

    shape[along], links = ends[-1], [_anywhere_along(part, along) for part in parts]
    sample, _ = in_scratch(ctx, lambda: converted(parts[0].sample))
    return nests.result(ctx, make(ctx, shape, item, sample, links, ctx.b.all(masks)), given)


def stack(ctx: Context, arrays: Any, /, axis: Any = 0) -> Any:
    given = tuple(iteration.items_of(ctx, arrays, "the arrays"))
    rows = operands.of(ctx, given)
    order = list(range(1, len(rows.shape)))
    order.insert(memory.axis_of(ctx, axis, len(rows.shape)), 0)
    return nests.result(ctx, transposed(ctx, rows, order), given)


def roll(ctx: Context, a: Any, shift: Any, axis: Any = None) -> Any:
    array = operands.of(ctx, a)
    given = (records.as_tuple(ctx, x) for x in (shift, 0 if axis is None else axis))
    shifts, axes = (x if isinstance(x, tuple) else (x,) for x in given)
    rolled = shaping.flat(ctx, array) if axis is None else array
    for n, k in ctx.python(np.broadcast, range(len(shifts)), range(len(axes))):
        rolled = _rolled(ctx, rolled, shifts[n], memory.axis_of(ctx, axes[k], len(rolled.shape)))
    if len(rolled.shape) != len(array.shape):
        rolled = shaping.reshaped(ctx, rolled, array.shape, TRUE)
    return nests.result(ctx, rolled, [a])


def _rolled(ctx: Context, array: Expression, shift: Any, along: int) -> Expression:
    length = array.shape[along]
    by = sizes.op(
        ctx, "mod", numbers.integer(ctx, shift, "the shift"), sizes.op(ctx, "max", length, 1)
    )

    def item(index: Index, mask: Value) -> Any:
        at = sizes.op(ctx, "sub", index[along], by)
        wrap = sizes.op(ctx, "select", sizes.op(ctx, "lt", at, 0), length, 0)
        return item_at(ctx, array, _moved(index, along, sizes.compute(ctx, "add", at, wrap)), mask)

    return make(ctx, array.shape, item, array.sample, [_anywhere_along(array, along)])
