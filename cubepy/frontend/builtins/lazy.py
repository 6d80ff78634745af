"""`iter`, `filter` and the functions of `itertools` that give their items one at a time."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from cubepy.frontend.builtins import iterables, lazy_prelude
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.guards import MISSING
from cubepy.frontend.core.values import Method
from cubepy.frontend.operations import calls, decorators, iteration
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.nodes import FALSE, TRUE


@calls.takes_variants
def _inline(generator: Any, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    return calls.call(ctx, decorators.as_kernel_code(generator), list(args), kwargs)


builtin(filter)(functools.partial(_inline, lazy_prelude.kept))
_NAMES = "accumulate chain compress cycle dropwhile filterfalse pairwise repeat starmap takewhile"
for _name in _NAMES.split():
    builtin(getattr(itertools, _name))(functools.partial(_inline, getattr(lazy_prelude, _name)))


builtin(calls.FROM_ITERABLE)(functools.partial(_inline, lazy_prelude.flattened))


def _combinations(gap: int, ctx: Context, iterable: Any, r: Any) -> Any:
    items, length = iterables.factor(ctx, iterable), ctx.comptime_int(r, "`r`")
    ctx.require(TRUE if length >= 0 else FALSE, "`r` must not be negative")
    item = Method(lambda ctx, _, n: items.item(n), None, built_in=True)
    return calls.call_prelude(ctx, lazy_prelude.combinations, items.count, item, length, gap)


builtin(itertools.combinations)(functools.partial(_combinations, 1))
builtin(itertools.combinations_with_replacement)(functools.partial(_combinations, 0))


@builtin(iter)
def _iter(ctx: Context, iterable: Any, /) -> Any:
    return calls.call_prelude(ctx, lazy_prelude.chain, iterable)


@builtin(itertools.count)
def _count(ctx: Context, start: Any = 0, step: Any = 1) -> Any:
    start, step = numbers.number(ctx, start), numbers.number(ctx, step)
    if any(numbers.kind_of(ctx, x).type.is_float for x in (start, step)):
        return calls.call_prelude(ctx, lazy_prelude.count, start, step)
    return iteration.endless(ctx, *(numbers.integer(ctx, x, "a count") for x in (start, step)))


@builtin(itertools.islice)
def _islice(ctx: Context, items: Any, first: Any, stop: Any = MISSING, step: Any = None, /) -> Any:
    start, stop = (None, first) if stop is MISSING else (first, stop)
    bounds = []
    for given, default, least in ((start, 0, 0), (stop, None, 0), (step, 1, 1)):
        bounds.append(default if given is None else numbers.integer(ctx, given, "a bound"))
        if (bound := bounds[-1]) is not None:
            is_valid = ctx.b.op("le", least, numbers.index_value(ctx, bound))
            ctx.require(is_valid, "islice() needs bounds of 0 or more, and a step of 1 or more")
    return calls.call_prelude(ctx, lazy_prelude.islice, items, *bounds)
