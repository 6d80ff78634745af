"""`bisect`, NumPy's searches and index conversions, and the counting functions of `math`."""

from __future__ import annotations

import bisect
import functools
import math
from typing import Any

import numpy as np

from cubepy.frontend.builtins import search_prelude as prelude
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.operations import calls, decorators, elementwise, iteration
from cubepy.frontend.operations.calls import builtin


def _inline(function: Any, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    return calls.call(ctx, decorators.as_kernel_code(function), list(args), kwargs)


builtin(bisect.bisect_left)(functools.partial(_inline, prelude.bisect_left))
builtin(bisect.bisect_right)(functools.partial(_inline, prelude.bisect_right))
builtin(np.polyval)(functools.partial(_inline, prelude.polyval))


def _option(ctx: Context, value: Any, name: str, *allowed: str) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ctx.error(f"`{name}` must be {' or '.join(map(repr, allowed))}")
    return value


@builtin(np.searchsorted)
def _searchsorted(ctx: Context, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    is_left = _option(ctx, side, "side", "left", "right") == "left"
    return elementwise.apply(
        ctx, lambda x: calls.call_prelude(ctx, prelude.searchsorted, a, x, is_left, sorter), [v]
    )


@builtin(np.digitize)
def _digitize(ctx: Context, x: Any, bins: Any, right: Any = False) -> Any:
    is_left = ctx.python(bool, ctx.comptime(right, "`right`"))
    return elementwise.apply(
        ctx, lambda v: calls.call_prelude(ctx, prelude.digitize, v, bins, is_left), [x]
    )


@builtin(np.interp)
def _interp(ctx: Context, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    return elementwise.apply(
        ctx, lambda at: calls.call_prelude(ctx, prelude.interp, at, xp, fp, left, right), [x]
    )


def _integers(ctx: Context, value: Any, what: str, order: Any) -> tuple[Any, ...]:
    """One for each axis, with the axis that varies fastest last."""
    is_one = numbers.as_number(value) is not None
    items = [value] if is_one else iteration.items_of(ctx, value, what)
    in_order = tuple(numbers.integer(ctx, item, f"an item of {what}") for item in items)
    return in_order if _option(ctx, order, "order", "C", "F") == "C" else in_order[::-1]


@builtin(np.unravel_index)
def _unravel_index(ctx: Context, indices: Any, shape: Any, order: Any = "C") -> Any:
    index = numbers.integer(ctx, indices, "an index")
    sizes = _integers(ctx, shape, "a shape", order)
    places = calls.call_prelude(ctx, prelude.unravel_index, index, sizes)[: len(sizes)]
    return places if order == "C" else places[::-1]


@builtin(np.ravel_multi_index)
def _ravel_multi_index(
    ctx: Context, multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C"
) -> Any:
    places = _integers(ctx, multi_index, "an index", order)
    sizes = _integers(ctx, dims, "a shape", order)
    mode = _option(ctx, mode, "mode", "raise", "wrap", "clip")
    return calls.call_prelude(ctx, prelude.ravel_multi_index, places, sizes, mode)


def _counting(function: Any, ctx: Context, *args: Any) -> Any:
    whole = [numbers.integer(ctx, x, f"an argument of {function.__name__}()") for x in args]
    return calls.call_prelude(ctx, function, *whole)


builtin(math.factorial)(functools.partial(_counting, prelude.factorial))
builtin(math.comb)(functools.partial(_counting, prelude.comb))


@builtin(math.perm)
def _perm(ctx: Context, n: Any, k: Any = None, /) -> Any:
    return _counting(prelude.perm, ctx, n, n if k is None else k)
