"""The built-in functions that make, walk, reduce and order sequences."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cubepy.frontend.builtins import lazy_prelude
from cubepy.frontend.core import arithmetic, flow, limits, loops, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.guards import MISSING
from cubepy.frontend.core.values import (
    NOTHING,
    Generator,
    Integer,
    Iteration,
    Method,
    Record,
    RunTimeDict,
    describe,
    is_comptime,
)
from cubepy.frontend.objects import dicts
from cubepy.frontend.operations import (
    attributes,
    calls,
    elementwise,
    iteration,
    operators,
    python_calls,
    subscripts,
)
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.nodes import clock
from cubepy.lang import intrinsics

_UNEQUAL_LENGTHS = "the arguments of zip() differ in length"


@builtin(intrinsics.unroll, always=True)
def _unroll(ctx: Context, items: Any) -> Iteration | Generator:
    once = items.one_shot_depth if isinstance(items, Iteration) else None
    if isinstance(walked := iteration.unrolled(iteration.walk(ctx, items)), Generator):
        return walked
    return dataclasses.replace(walked, one_shot_depth=once)


@builtin(range)
def _range(ctx: Context, first: Any, stop: Any = None, step: Any = 1, /) -> Iteration:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    return iteration.over_range(
        ctx, *(numbers.integer(ctx, ctx.as_python(x), "an argument of range()") for x in bounds)
    )


@builtin(map, always=True)
def _map(ctx: Context, function: Any, first: Any, /, *others: Any) -> Any:
    if isinstance(rows := _zip(ctx, first, *others), Generator):
        return calls.call_prelude(ctx, lazy_prelude.starmap, function, rows)
    return dataclasses.replace(rows, item=lambda n: calls.call(ctx, function, [*rows.item(n)], {}))


@builtin(enumerate, always=True)
def _enumerate(ctx: Context, iterable: Any, start: Any = 0) -> Any:
    items, first = iteration.walk(ctx, iterable), numbers.integer(ctx, start, "`start`")
    if isinstance(items, Generator):
        return calls.call_prelude(ctx, lazy_prelude.numbered, items, first)
    rolled = items.rolled
    return Iteration(
        items.count,
        lambda n: (numbers.compute(ctx, "add", first, n), items.item(n)),
        items.unrolled,
        one_shot_depth=ctx.loop_depth,
        max_count=items.max_count,
        rolled=rolled and (lambda: _enumerate(ctx, rolled(), start)),
    )


@builtin(zip, always=True)
def _zip(ctx: Context, *iterables: Any, strict: Any = False) -> Iteration | Generator:
    each = [iteration.walk(ctx, iterable) for iterable in iterables]
    strict = ctx.python(bool, ctx.comptime(strict, "`strict`"))
    indexed = [items for items in each if isinstance(items, Iteration)]
    if len(indexed) == len(each):
        return _zip_indexed(ctx, indexed, strict)
    if len(indexed) < len(each) - 1:
        raise ctx.error(
            "only one generator can be walked at a time, since each is inlined as a loop",
            "store one's items in a local array first, or in a tuple if its length is comptime",
        )
    at = next(n for n, items in enumerate(each) if isinstance(items, Generator))
    count = _zip_indexed(ctx, indexed, strict).count if indexed else None
    ahead = _zip_indexed(ctx, indexed[:at], False).count if at and not strict else None

    @calls.takes_variants
    def row(ctx: Context, _: None, n: Integer, item: Any) -> tuple[Any, ...]:
        return tuple(
            item if isinstance(items, Generator) else _item_at(ctx, items, n) for items in each
        )

    def require(ctx: Context, _: None, holds: Any) -> None:
        ctx.require(operators.truth(ctx, holds), _UNEQUAL_LENGTHS)

    steps = Method(row, None, True), Method(require, None, True) if strict and indexed else None
    zipped: Generator = calls.call_prelude(ctx, lazy_prelude.zipped, each[at], ahead, count, *steps)
    return zipped


def _item_at(ctx: Context, items: Iteration, n: Integer) -> Any:
    """Item `n`, even for a run-time `n` in a sequence that a loop would unroll."""
    if isinstance(n, int) or not items.unrolled:
        return items.item(n)
    count = items.max_count or ctx.comptime_int(items.count, "the length of this sequence")
    return subscripts.pick(ctx, n.value, [*range(count)], items.item)


def _zip_indexed(ctx: Context, each: list[Iteration], strict: bool) -> Iteration:
    counts = [items.count for items in each]
    for count in counts[1:] if strict else ():
        same = arithmetic.compare(
            ctx, "eq", *(numbers.compute(ctx, "max", c, 0) for c in (count, counts[0]))
        )
        ctx.require(same.value, _UNEQUAL_LENGTHS)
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


def _is_iterator(value: Any) -> bool:
    is_one_shot = isinstance(value, Iteration) and value.one_shot_depth is not None
    return is_one_shot or isinstance(value, Generator)


@builtin(reversed, always=True)
def _reversed(ctx: Context, sequence: Any, /) -> Iteration:
    if _is_iterator(sequence):
        raise ctx.error("an iterator cannot be reversed", "reverse what it walks")
    items = iteration.iterate(ctx, sequence)
    last = numbers.compute(ctx, "sub", items.count, 1)
    return dataclasses.replace(
        items,
        item=lambda n: items.item(numbers.compute(ctx, "sub", last, n)),
        one_shot_depth=ctx.loop_depth,
        rolled=None,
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
    return loops.fold(ctx, iteration.walk(ctx, iterable), start, add)


@builtin(math.prod)
def _prod(ctx: Context, iterable: Any, /, *, start: Any = 1) -> Any:
    multiply = functools.partial(operators.binary, ctx, ast.Mult())
    return loops.fold(ctx, iteration.walk(ctx, iterable), start, multiply)


def _any_item(ctx: Context, iterable: Any, test: Callable[[Any], Any]) -> Any:
    if isinstance(iterable, Generator) or attributes.special_method(ctx, iterable, "iter"):
        return loops.search(ctx, iteration.walk(ctx, iterable), test)
    return operators.any_item(ctx, iterable, test)


@builtin(any)
def _any(ctx: Context, iterable: Any, /) -> Any:
    return _any_item(ctx, iterable, functools.partial(operators.truth, ctx))


@builtin(all)
def _all(ctx: Context, iterable: Any, /) -> Any:
    fails = _any_item(ctx, iterable, lambda x: ctx.b.op("not", operators.truth(ctx, x)))
    return operators.negate(ctx, fails)


def _extreme(name: str, ctx: Context, first: Any, /, *others: Any, default: Any = MISSING) -> Any:
    def on_numbers(a: Any, b: Any) -> Any:
        if is_comptime((a, b)):
            return b if b != b else {"min": min, "max": max}[name](a, b)
        return arithmetic.binary(ctx, name, a, b)

    def combine(a: Any, b: Any) -> Any:
        if elementwise.accepts(a, b):
            return elementwise.apply(ctx, on_numbers, (a, b))
        return _better(ctx, name, lambda x: x, a, b)

    items = iteration.walk(ctx, (first, *others) if others else first)
    return _fold_from_first(ctx, name, items, combine, default)


def _fold_generator(
    ctx: Context, name: str, items: Generator, combine: Any, default: Any, finish: Any = None
) -> Any:
    """Combines the items from the first on. With no `combine`, the first ends the walk."""
    result, seen = (object(), "the result"), (object(), "whether it has an item")
    ctx.bind(result, NOTHING)
    ctx.bind(seen, False)
    found = f"found {clock()}"

    def so_far() -> Any:
        return flow.readable(ctx, ctx.env[result].value, result[1])

    def step(item: Any) -> None:
        some = operators.truth(ctx, ctx.env[seen].value)
        ctx.bind(result, flow.choose(ctx, some, lambda: combine(so_far(), item), lambda: item))
        ctx.bind(seen, True)
        if combine is None:
            flow.leave(ctx, found)

    loops.for_each(ctx, None, items, [], step)
    flow.rejoin(ctx, found)
    some, value = operators.truth(ctx, ctx.env.pop(seen).value), so_far()
    del ctx.env[result]

    def finished() -> Any:
        return finish(value) if finish else value

    if default is not MISSING:
        return flow.choose(ctx, some, finished, lambda: default)
    ctx.require(some, f"{name}() of an empty sequence")
    return finished()


@builtin(next)
@calls.takes_variants
def _next(ctx: Context, iterator: Any, default: Any = MISSING, /) -> Any:
    if isinstance(iterator, Iterator):  # only the default is a run-time value
        found = python_calls.call_python(ctx, next, [iterator, MISSING], {})
        return default if found is MISSING else found
    if not _is_iterator(iterator):
        raise ctx.error(f"next() needs an iterator, not {describe(iterator)}")
    items = calls.call_prelude(ctx, lazy_prelude.chain, iterator)
    return _fold_generator(ctx, "next", items, None, default)


def _fold_from_first(
    ctx: Context, name: str, items: Iteration | Generator, combine: Any, default: Any = MISSING
) -> Any:
    if isinstance(items, Generator):
        return _fold_generator(ctx, name, items, combine, default)
    if default is not MISSING:
        some = ctx.b.op("lt", 0, numbers.index_value(ctx, items.count))
        fold = functools.partial(_fold_from_first, ctx, name, items, combine)
        return flow.choose(ctx, some, fold, lambda: default)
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
@calls.takes_variants
def _reduce(ctx: Context, function: Any, iterable: Any, /, *initial: Any) -> Any:
    def combine(a: Any, b: Any) -> Any:
        return calls.call(ctx, function, [a, b], {})

    if len(initial) > 1:
        raise ctx.error("reduce() takes at most 3 arguments")
    items = iteration.walk(ctx, iterable)
    if initial:
        return loops.fold(ctx, items, initial[0], combine)
    return _fold_from_first(ctx, "reduce", items, combine)


def _better(ctx: Context, name: str, key: Callable[[Any], Any], best: Any, other: Any) -> Any:
    wins = operators.compare(ctx, ast.Lt() if name == "min" else ast.Gt(), key(other), key(best))
    return flow.choose(ctx, operators.truth(ctx, wins), lambda: other, lambda: best)


def _extreme_by_key(ctx: Context, name: str, iterable: Any, key: Any, default: Any) -> Any:
    items = iteration.walk(ctx, iterable)
    better = functools.partial(_better, ctx, name, operator.itemgetter(1))
    if isinstance(items, Generator):
        pairs = calls.call_prelude(ctx, lazy_prelude.keyed, items, key)
        return _fold_generator(ctx, name, pairs, better, default, operator.itemgetter(0))

    def keyed(n: Integer) -> tuple[Any, Any]:
        return (item := items.item(n)), calls.call(ctx, key, [item], {})

    def best() -> Any:
        return _fold_from_first(ctx, name, dataclasses.replace(items, item=keyed), better)[0]

    if default is MISSING:
        return best()
    some = ctx.b.op("lt", 0, numbers.index_value(ctx, items.count))
    return flow.choose(ctx, some, best, lambda: default)


def _min_or_max(name: str, ctx: Context, *args: Any, **kwargs: Any) -> Any:
    if not args:
        raise ctx.error(f"{name}() needs an argument")
    on_numbers = len(args) > 1 and all(numbers.as_number(x) is not None for x in args)
    is_valid = kwargs.keys() <= ({"key"} if len(args) > 1 else {"key", "default"})
    if not is_valid or (is_comptime((*args, *kwargs.values())) and (kwargs or not on_numbers)):
        return python_calls.call_python(ctx, {"min": min, "max": max}[name], list(args), kwargs)
    key, default = kwargs.get("key"), kwargs.get("default", MISSING)
    if key is not None:
        return _extreme_by_key(ctx, name, args[0] if len(args) == 1 else args, key, default)
    return _extreme(name, ctx, *args, default=default)


builtin(min, always=True)(functools.partial(_min_or_max, "min"))
builtin(max, always=True)(functools.partial(_min_or_max, "max"))


@builtin(itertools.product)
def _product(ctx: Context, *iterables: Any, repeat: Any = 1) -> Iteration:
    """One loop over all combinations. Python reads the items first, and so does this."""
    each = [factor(ctx, iterable) for iterable in iterables]
    each = operators.binary(ctx, ast.Mult(), tuple(each), ctx.comptime_int(repeat, "`repeat`"))
    counts = [numbers.compute(ctx, "max", items.count, 0) for items in each]

    def item(n: Integer) -> tuple[Any, ...]:
        places = []
        for count in counts[:0:-1]:
            rest = numbers.compute(ctx, "floordiv", n, count)
            places.append(numbers.compute(ctx, "sub", n, numbers.compute(ctx, "mul", rest, count)))
            n = rest
        return tuple(items.item(at) for items, at in zip(each, [n, *places[::-1]], strict=False))

    def nested() -> Any:
        factors = tuple(dataclasses.replace(items, unrolled=False) for items in each)
        return calls.call_prelude(ctx, lazy_prelude.product, factors, ())

    total = numbers.product(ctx, counts)
    is_short = isinstance(total, int) and total <= limits.UNROLLED_COPIES
    unrolled = is_short and any(items.unrolled for items in each)
    return Iteration(total, item, unrolled, one_shot_depth=ctx.loop_depth, rolled=nested)


def factor(ctx: Context, iterable: Any) -> Iteration:
    """The items as they are now, for any index: a range's, or a comptime number of others."""
    if isinstance(iterable, range) or (isinstance(iterable, Iteration) and iterable.if_empty):
        return iteration.iterate(ctx, iterable)
    items = tuple(iteration.items_of(ctx, iterable, "what `itertools` combines"))
    return Iteration(len(items), functools.partial(subscripts.item, ctx, items), unrolled=True)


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
