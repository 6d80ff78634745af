"""`np.add.at`, any ufunc's `outer`, and `np.ix_`, which is to indexes what that is to numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import expression, operands
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import View, describe
from cubepy.frontend.operations import calls, records, subscripts
from cubepy.frontend.operations.calls import builtin


def _add_at(a: Any, key: Any, values: Any) -> None:
    a[key] += values


def _subtract_at(a: Any, key: Any, values: Any) -> None:
    a[key] -= values


_UPDATES = {np.add: _add_at, np.subtract: _subtract_at}


@builtin(np.ufunc.at)
def _at(ctx: Context, ufunc: Any, a: Any, key: Any, values: Any = None, /) -> None:
    hint = "write a loop over the indexes"
    if ufunc not in _UPDATES or values is None:
        raise ctx.error("a kernel has only np.add.at(a, i, v) and np.subtract.at(a, i, v)", hint)
    if not isinstance(a, View):
        raise ctx.error(f"np.{ufunc.__name__}.at() needs a tensor, not {describe(a)}", hint)
    ctx.arrays.counts_repeats = True
    try:
        calls.call_prelude(ctx, _UPDATES[ufunc], a, key, values)
    finally:
        ctx.arrays.counts_repeats = False


def _as_array(ctx: Context, value: Any) -> Any:
    if isinstance(value, View):
        return operands.of(ctx, value)  # with the axes of its vectors too
    value = np.array(value) if isinstance(value, range) else value
    is_array = operands.is_lazy(value) or not operands.is_array(value)
    return value if is_array else records.as_vector(ctx, value)


@builtin(np.ufunc.outer)
def _outer(ctx: Context, ufunc: Any, a: Any, b: Any, /) -> Any:
    a, b = _as_array(ctx, a), _as_array(ctx, b)
    if getattr(a, "shape", ()) and (axes := len(getattr(b, "shape", ()))):
        a = subscripts.item(ctx, a, (..., *[None] * axes))
    return calls.call(ctx, ufunc, [a, b], {})


@builtin(np.ix_)
def _open_mesh(ctx: Context, *arrays: Any) -> tuple[Any, ...]:
    found = []
    for n, given in enumerate(arrays):
        array = operands.of(ctx, given)
        if len(array.shape) != 1 or not expression.kind_of(ctx, array).type.is_integer:
            raise ctx.error(f"ix_() needs rows of integers, not {describe(given)}")
        key = tuple(slice(None) if k == n else None for k in range(len(arrays)))
        found.append(subscripts.item(ctx, _as_array(ctx, given), key))
    return (*found,)
