"""`x[x > 0]`. Only a loop could tell its length, so all that one can do with it is to reduce it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cubepy.frontend.array_expressions import reductions
from cubepy.frontend.array_expressions.expression import Expression, kind_of
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import RunTime

HINT = "reduce it at once, as in x[x > 0].sum(), or write np.where(mask, x, 0)"


@dataclass(eq=False)
class Selection(RunTime):
    array: Expression
    wanted: Expression  # of the same shape
    rank: int  # the mask's own

    description = "a selection by a mask"


def _size(ctx: Context, chosen: Selection, /) -> Any:
    return reductions.FUNCTIONS[np.count_nonzero](ctx, chosen.wanted)


def _reduce(name: str, ctx: Context, chosen: Selection, /) -> Any:
    options = {}
    if name in ("min", "max"):
        some = ctx.b.op("lt", 0, numbers.index_value(ctx, _size(ctx, chosen)))
        ctx.check(some, "value", f"{name}() of an empty sequence")
        options["initial"] = reductions.furthest(name, numbers.computed(kind_of(ctx, chosen.array)))
    return reductions.METHODS[name](ctx, chosen.array, where=chosen.wanted, **options)


@handles(Selection)
class SelectionHandlers(Handlers):
    methods: ClassVar = {
        name: functools.partial(_reduce, name)
        for name in "sum prod mean var std min max any all".split()
    }
    functions: ClassVar = {getattr(np, name): method for name, method in methods.items()}
    index_hint = truth_hint = print_hint = HINT

    def attribute(self, ctx: Context, chosen: Selection, name: str) -> Any:
        return _size(ctx, chosen) if name == "size" else super().attribute(ctx, chosen, name)

    def attribute_hint(self, name: str) -> str:
        return HINT

    def operator_hint(self, op: Any, a: Any, b: Any) -> str:
        return HINT

    def length(self, ctx: Context, chosen: Selection) -> Any:
        rest = numbers.product(ctx, chosen.array.shape[chosen.rank :])
        if rest != 1:
            raise ctx.error("len() needs a mask with all the axes of the array", "sum the mask")
        return _size(ctx, chosen)
