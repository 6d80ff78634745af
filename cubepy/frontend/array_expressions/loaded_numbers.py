"""A number parameter that is given a tensor with no axes. Each unit loads it as it starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.frontend.array_expressions import overlap
from cubepy.frontend.core import arithmetic, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import View
from cubepy.frontend.operations import declared_types, memory
from cubepy.ir.nodes import Buffer
from cubepy.ir.types import DType
from cubepy.lang.annotations import Declared


def load(ctx: Context, view: View, declared: Declared) -> Any:
    """The number, in the type that it would have had if it had been passed as one."""
    ctx.arrays.numbers += view.buffers
    item, wanted = memory.read(ctx, view, ()), declared.type
    number = declared_types.conform(ctx, item, declared, ctx.frame.bound, f"`{view.name}`")
    if wanted is float or wanted is complex:
        return numbers.as_kind(ctx, number, numbers.kind_of(ctx, wanted()))
    if wanted is int or (isinstance(wanted, DType) and wanted.is_integer):
        fits = arithmetic.compare(ctx, "eq", number, item).value
        ctx.check(fits, "value", f"the item of `{view.name}` does not fit in {number.kind}")
    return number


def refuse_overwritten(ctx: Context, buffers: Sequence[Buffer]) -> None:
    """Units that start late would read another number than the first ones."""
    for number in ctx.arrays.numbers:
        for buffer in buffers:
            if buffer.written and overlap.may_share(ctx, number, buffer):
                raise ctx.error(
                    f"`{number.name}` is an item of `{buffer.name}`, which the kernel writes",
                    "pass a copy of it, made with client.array(...)",
                )
