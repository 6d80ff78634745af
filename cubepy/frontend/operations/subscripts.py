"""Subscripts, read and assigned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.core import flow
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import (
    ArrayValue,
    View,
)
from cubepy.ir.nodes import Value
from cubepy.ir.types import i64

_LONGEST_PICK = 8
UNEQUAL_SIDES = "the two sides of this assignment differ in length"


def item(ctx: Context, holder: Any, key: Any) -> Any:
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, ArrayValue | View):
            if (found := handlers_of(part).index_into(ctx, holder, key)) is not NotImplemented:
                return found
    return handlers_of(holder).item(ctx, holder, key)


def is_table(items: Any) -> bool:
    """Whether a run-time index reads these numbers from constant memory, and not by branches."""
    if not isinstance(items, tuple | list):
        return isinstance(items, np.ndarray | bytes)
    if len(items) <= _LONGEST_PICK and not (items and type(items[0]) is list):
        return False
    while all(type(row) is list and len(row) == len(items[0]) > 0 for row in items):
        items = [x for row in items for x in row]
    return all(type(x) is float or (type(x) is int and i64.min <= x <= i64.max) for x in items)


def pick(
    ctx: Context, index: Value, items: list[Any], use: Callable[[Any], Any], first: int = 0
) -> Any:
    """`use(items[index])` for a run-time index, by a binary tree of branches."""
    if len(items) == 1:
        return use(items[0])
    half = len(items) // 2
    return flow.choose(
        ctx,
        ctx.b.op("lt", index, first + half),
        lambda: pick(ctx, index, items[:half], use, first),
        lambda: pick(ctx, index, items[half:], use, first + half),
    )


def set_item(ctx: Context, holder: Any, key: Any, value: Any) -> None:
    handlers_of(holder).set_item(ctx, holder, key, value)
