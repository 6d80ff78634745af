"""The built-in functions that make, walk, reduce and order sequences."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.core import arithmetic, flow, limits, loops, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Integer,
    Iteration,
    Record,
    RunTimeDict,
    is_comptime,
)
from cubepy.frontend.objects import dicts
from cubepy.frontend.operations import (
    calls,
    elementwise,
    iteration,
    operators,
    python_calls,
    subscripts,
)
from cubepy.frontend.operations.calls import builtin
from cubepy.lang import intrinsics


@builtin(intrinsics.unroll, always=True)
def _unroll(ctx: Context, items: Any) -> Iteration:
    once = items.one_shot_depth if isinstance(items, Iteration) else None
    return dataclasses.replace(iteration.iterate(ctx, items), unrolled=True, one_shot_depth=once)


@builtin(range)
def _range(ctx: Context, first: Any, stop: Any = None, step: Any = 1, /) -> Iteration:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    return iteration.over_range(
        ctx, *(numbers.integer(ctx, ctx.as_python(x), "an argument of range()") for x in bounds)
    )


@builtin(map, always=True)
def _map(ctx: Context, function: Any, first: Any, /, *others: Any) -> Iteration:
    rows = _zip(ctx, first, *others)
    return dataclasses.replace(rows, item=lambda n: calls.call(ctx, function, [*rows.item(n)], {}))


@builtin(enumerate, always=True)
def _enumerate(ctx: Context, iterable: Any, start: Any = 0) -> Iteration:
    items, first = iteration.iterate(ctx, iterable), numbers.integer(ctx, start, "`start`")
    return Iteration(
        items.count,
        lambda n: (numbers.compute(ctx, "add", first, n), items.item(n)),
        items.unrolled,
        one_shot_depth=ctx.loop_depth,
        max_count=items.max_count,
    )


@builtin(zip, always=True)
def _zip(ctx: Context, *iterables: Any, strict: Any = False) -> Iteration:
    each = [iteration.iterate(ctx, iterable) for iterable in iterables]
    counts = [items.count for items in each]
    for count in counts[1:] if ctx.python(bool, ctx.comptime(strict, "`strict`")) else ():
        same = arithmetic.compare(
            ctx, "eq", *(numbers.compute(ctx, "max", c, 0) for c in (count, counts[0]))
        )
        ctx.require(same.value, "the arguments of zip() differ in length")
    count = functools.reduce(lambda a, b: numbers.compute(ctx, "min", a, b), counts or [0])
    unrolled = any(items.unrolled for items in each)
    bounds = [items.count if isinstance(items.count, int) else items.max_count for items in each]
    return Iteration(
        count,
        lambda n: tuple(items.item(n) for items in each),
        unrolled,
        one_shot_depth=ctx.loop_depth,
        max_count=min((bound for bound in bounds if bound is not None), default=None),
    )


@builtin(reversed, always=True)
def _reversed(ctx: Context, sequence: Any, /) -> Iteration:
    if isinstance(sequence, Iteration) and sequence.one_shot_depth is not None:
        raise ctx.error("an iterator cannot be reversed", "reverse what it walks")
    items = iteration.iterate(ctx, sequence)
    last = numbers.compute(ctx, "sub", items.count, 1)
    return dataclasses.replace(
        items,
        item=lambda n: items.item(numbers.compute(ctx, "sub", last, n)),
        one_shot_depth=ctx.loop_depth,
    )


@builtin(tuple)
def _tuple(ctx: Context, iterable: Any, /) -> tuple[Any, ...]:
    return tuple(iteration.items_of(ctx, iterable, "a tuple"))


@builtin(list, always=True)
def _list(ctx: Context, iterable: Any = (), /) -> Record:
    return Record(list, tuple(iteration.items_of(ctx, iterable, "a list")))


@builtin(dict)
def _dict(ctx: Context, pairs: Any = (), /, **items: Any) -> Any:
    if isinstance(pairs, RunTimeDict | dict):
        pairs = tuple((pairs.items if isinstance(pairs, RunTimeDict) else pairs).items())
    rows = [iteration.unpacked(ctx, row, 2) for row in iteration.items_of(ctx, pairs, "a dict")]
    return dicts.make_dict(ctx, [*rows, *items.items()])


@builtin(sum)
def _sum(ctx: Context, iterable: Any, /, start: Any = 0) -> Any:
    add = functools.partial(operators.binary, ctx, ast.Add())
    return loops.fold(ctx, iteration.iterate(ctx, iterable), start, add)


@builtin(math.prod)
def _prod(ctx: Context, iterable: Any, /, *, start: Any = 1) -> Any:
    multiply = functools.partial(operators.binary, ctx, ast.Mult())
    return loops.fold(ctx, iteration.iterate(ctx, iterable), start, multiply)


@builtin(any)
def _any(ctx: Context, iterable: Any, /) -> Any:
    return operators.any_item(ctx, iterable, functools.partial(operators.truth, ctx))


@builtin(all)
def _all(ctx: Context, iterable: Any, /) -> Any:
    fails = operators.any_item(ctx, iterable, lambda x: ctx.b.op("not", operators.truth(ctx, x)))
    return operators.negate(ctx, fails)


def _extreme(name: str, ctx: Context, first: Any, /, *others: Any) -> Any:
    def on_numbers(a: Any, b: Any) -> Any:
        if is_comptime((a, b)):
            return b if b != b else {"min": min, "max": max}[name](a, b)
        return arithmetic.binary(ctx, name, a, b)

    def combine(a: Any, b: Any) -> Any:
        if elementwise.accepts(a, b):
            return elementwise.apply(ctx, on_numbers, (a, b))
        return _better(ctx, name, lambda x: x, a, b)

    items = iteration.iterate(ctx, (first, *others) if others else first)
    return _fold_from_first(ctx, name, items, combine)


def _fold_from_first(ctx: Context, name: str, items: Iteration, combine: Any) -> Any:
    if isinstance(items.count, int):
        if items.count == 0:
            raise ctx.error(f"{name}() of an empty sequence")
        start = items.item(0)
    else:
        some = ctx.b.op("lt", 0, items.count.value)
        ctx.check(some, "value", f"{name}() of an empty sequence")
        start = flow.only_if(ctx, some, lambda: items.item(0))

    def later(n: Integer) -> Any:
        return items.item(numbers.compute(ctx, "add", n, 1))

    rest = Iteration(numbers.compute(ctx, "sub", items.count, 1), later, items.unrolled)
    rest.max_count = items.max_count and items.max_count - 1
    return loops.fold(ctx, rest, start, combine)


@builtin(functools.reduce)
def _reduce(ctx: Context, function: Any, iterable: Any, /, *initial: Any) -> Any:
    def combine(a: Any, b: Any) -> Any:
        return calls.call(ctx, function, [a, b], {})

    if len(initial) > 1:
        raise ctx.error("reduce() takes at most 3 arguments")
    items = iteration.iterate(ctx, iterable)
    if initial:
        return loops.fold(ctx, items, initial[0], combine)
    return _fold_from_first(ctx, "reduce", items, combine)


def _better(ctx: Context, name: str, key: Callable[[Any], Any], best: Any, other: Any) -> Any:
    wins = operators.compare(ctx, ast.Lt() if name == "min" else ast.Gt(), key(other), key(best))
    return flow.choose(ctx, operators.truth(ctx, wins), lambda: other, lambda: best)


def better_by_key(ctx: Context, name: str, best: Any, other: Any) -> Any:
    """The lesser or greater of two `(item, key)` pairs, by key."""
    return _better(ctx, name, operator.itemgetter(1), best, other)


def _extreme_by_key(ctx: Context, name: str, iterable: Any, key: Any) -> Any:
    items = iteration.iterate(ctx, iterable)

    def keyed(n: Integer) -> tuple[Any, Any]:
        return (item := items.item(n)), calls.call(ctx, key, [item], {})

    better = functools.partial(better_by_key, ctx, name)
    return _fold_from_first(ctx, name, dataclasses.replace(items, item=keyed), better)[0]


def _min_or_max(name: str, ctx: Context, *args: Any, **kwargs: Any) -> Any:
    if not args:
        raise ctx.error(f"{name}() needs an argument")
    if kwargs.keys() == {"key"} and not is_comptime((*args, kwargs["key"])):
        return _extreme_by_key(ctx, name, args[0] if len(args) == 1 else args, kwargs["key"])
    if "default" in kwargs and len(args) == 1 and not is_comptime((*args, *kwargs.values())):
        items, default = iteration.iterate(ctx, args[0]), kwargs.pop("default")
        some = ctx.b.op("lt", 0, numbers.index_value(ctx, items.count))
        return flow.choose(
            ctx, some, lambda: _min_or_max(name, ctx, items, **kwargs), lambda: default
        )
    on_numbers = len(args) > 1 and all(numbers.as_number(x) is not None for x in args)
    if kwargs or (is_comptime(args) and not on_numbers):
        return python_calls.call_python(ctx, {"min": min, "max": max}[name], list(args), kwargs)
    return _extreme(name, ctx, *args)


builtin(min, always=True)(functools.partial(_min_or_max, "min"))
builtin(max, always=True)(functools.partial(_min_or_max, "max"))


def _product(ctx: Context, *iterables: Any, repeat: Any = 1) -> Iteration:
    """One loop over all combinations. Python reads the items first, and so does this."""
    each = [_factor(ctx, iterable) for iterable in iterables]
    each = operators.binary(ctx, ast.Mult(), tuple(each), ctx.comptime_int(repeat, "`repeat`"))
    counts = [numbers.compute(ctx, "max", items.count, 0) for items in each]

    def item(n: Integer) -> tuple[Any, ...]:
        places = []
        for count in counts[:0:-1]:
            rest = numbers.compute(ctx, "floordiv", n, count)
            places.append(numbers.compute(ctx, "sub", n, numbers.compute(ctx, "mul", rest, count)))
            n = rest
        return tuple(items.item(at) for items, at in zip(each, [n, *places[::-1]], strict=False))

    total = numbers.product(ctx, counts)
    unrolled = isinstance(total, int) and any(items.unrolled for items in each)
    return Iteration(total, item, unrolled, one_shot_depth=ctx.loop_depth)


def _factor(ctx: Context, iterable: Any) -> Iteration:
    if isinstance(iterable, range) or (isinstance(iterable, Iteration) and iterable.if_empty):
        return iteration.iterate(ctx, iterable)
    items = tuple(iteration.items_of(ctx, iterable, "a factor of product()"))
    return Iteration(len(items), functools.partial(subscripts.item, ctx, items), unrolled=True)


builtin(itertools.product)(_product)


@builtin(np.ndindex)
def _ndindex(ctx: Context, *shape: Any) -> Iteration:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return _product(ctx, *(_range(ctx, size) for size in sizes))


@builtin(sorted, always=True)
def _sorted(ctx: Context, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> Record:
    items = iteration.items_of(ctx, iterable, "what sorted() takes")
    keys = items if key is None else [calls.call(ctx, key, [item], {}) for item in items]
    if is_comptime((*keys, reverse)):
        order = ctx.python(sorted, range(len(keys)), key=keys.__getitem__, reverse=reverse)
        return Record(list, tuple(items[n] for n in order))
    if len(items) > limits.SORTED_ITEMS:
        raise ctx.error(
            f"this sorts {len(items)} run-time items, past the limit of {limits.SORTED_ITEMS}",
            "sort a local array in a loop",
        )
    before = ast.Gt() if ctx.python(bool, ctx.comptime(reverse, "`reverse`")) else ast.Lt()
    rows = [(k,) if key is None else (k, item) for k, item in zip(keys, items, strict=True)]

    def ordered(a: Any, b: Any) -> Any:
        ctx.steps += limits.CALL_SIZE
        swap = operators.truth(ctx, operators.compare(ctx, before, b[0], a[0]))
        return flow.choose(ctx, swap, lambda: (b, a), lambda: (a, b))

    for end in range(1, len(rows)):  # only neighbours swap, so it is stable
        for n in range(end, 0, -1):
            rows[n - 1], rows[n] = ordered(rows[n - 1], rows[n])
    return Record(list, tuple(row[-1] for row in rows))
