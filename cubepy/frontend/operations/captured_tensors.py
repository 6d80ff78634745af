"""Stops a kernel from reading, at compile time, a tensor that it names but was not passed."""

from __future__ import annotations

from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.guards import is_tensor


def refuse_reading(ctx: Context, *values: Any) -> None:
    """Raises if any value is a tensor. Inside `comptime(...)` it guards the items instead."""
    for tensor in filter(is_tensor, values):
        if not ctx.in_comptime:
            raise ctx.error(
                "this reads a tensor at compile time, and would miss later changes to its items",
                "pass it as an argument; or write comptime(...) around the read, "
                "which makes each launch read it and compile again if it has changed",
            )
        ctx.python(ctx.guards.read_items, tensor)
