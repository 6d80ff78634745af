"""`filter`, `itertools` and their like, written as generators that the frontend inlines."""

from __future__ import annotations

import operator
from typing import Any

from cubepy.frontend.core.values import NOTHING
from cubepy.frontend.operations.decorators import as_kernel_code


def chain(*iterables: Any) -> Any:
    for items in iterables:
        yield from items


@as_kernel_code
def product(factors: Any, chosen: Any) -> Any:
    if not factors:
        yield chosen
    else:
        for item in factors[0]:
            yield from product(factors[1:], (*chosen, item))


@as_kernel_code
def combinations(count: Any, item: Any, r: Any, gap: Any, first: Any = 0, chosen: Any = ()) -> Any:
    if r == 0:
        yield chosen
    else:
        for n in range(first, count):
            yield from combinations(count, item, r - 1, gap, n + gap, (*chosen, item(n)))


def flattened(iterables: Any, /) -> Any:
    for items in iterables:
        yield from items


def cycle(iterable: Any, /) -> Any:
    items = tuple(iterable)
    while items:
        yield from items


def numbered(items: Any, n: Any) -> Any:
    for item in items:
        yield n, item
        n += 1


def keyed(items: Any, key: Any) -> Any:
    for item in items:
        yield item, key(item)


def zipped(items: Any, ahead: Any, count: Any, row: Any, require: Any) -> Any:
    """`zip` of one generator, and of sequences with `count` items.

    Those that stand before the generator have `ahead` items, and it is asked for no more than that.
    """
    n = 0
    if ahead is not None and ahead <= 0:
        return
    for item in items:
        if require is not None:
            require(n < count)
        if count is not None and n >= count:
            return
        yield row(n, item)
        n += 1
        if ahead is not None and n >= ahead:
            return
    if require is not None:
        require(n >= count)


def kept(test: Any, items: Any, /) -> Any:
    for item in items:
        if item if test is None else test(item):
            yield item


def filterfalse(test: Any, items: Any, /) -> Any:
    for item in items:
        if not (item if test is None else test(item)):
            yield item


def takewhile(test: Any, items: Any, /) -> Any:
    for item in items:
        if not test(item):
            return
        yield item


def dropwhile(test: Any, items: Any, /) -> Any:
    dropping = True
    for item in items:
        dropping = dropping and bool(test(item))
        if not dropping:
            yield item


def starmap(function: Any, rows: Any, /) -> Any:
    for row in rows:
        yield function(*row)


def compress(data: Any, selectors: Any) -> Any:
    for item, is_kept in zip(data, selectors, strict=False):
        if is_kept:
            yield item


def pairwise(items: Any, /) -> Any:
    previous, started = NOTHING, False
    for item in items:
        previous = previous if started else item  # which gives it a type in the first trip
        if started:
            yield previous, item
        previous, started = item, True


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    combine = operator.add if func is None else func
    if initial is None:
        total, started = NOTHING, False
        for item in iterable:
            total = total if started else item
            total, started = combine(total, item) if started else item, True
            yield total
    else:
        total = initial
        yield total
        for item in iterable:
            total = combine(total, item)
            yield total


def islice(items: Any, start: Any, stop: Any, step: Any) -> Any:
    n = 0
    if stop is not None and max(start, stop) <= 0:
        return
    for item in items:
        if n >= start and (stop is None or n < stop) and (step == 1 or (n - start) % step == 0):
            yield item
        n += 1
        if stop is not None and n >= max(start, stop):
            return


def count(n: Any, step: Any) -> Any:
    while True:
        yield n
        n = n + step


def repeat(object: Any, times: Any = None) -> Any:
    if times is None:
        while True:
            yield object
    else:
        for _ in range(times):
            yield object
