"""Finds the matrix products in a nest's normal form.

    sum = loop count, first {k, acc:
        yield acc + scale * f32(left) * f32(right)
    }

`left` and `right` are 16-bit floats. The rows are an axis that only `left` depends on, and the
columns one that only `right` does. Any other axis is a batch. All the code around the loop must be
elementwise.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cubepy.analysis.dependence import LOOPED, MUTABLE, Dependence, ends_early
from cubepy.analysis.expressions import expression_of
from cubepy.ir.expressions import Expression
from cubepy.ir.folding import integer
from cubepy.ir.mma import tensor_core_types
from cubepy.ir.nodes import UNBOUNDED, Function, Op, Value, const
from cubepy.ir.notes import Declined
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import bf16, f16, f32
from cubepy.schedule.products.cleaning import forward_stores

_MOST_SUMS = 4  # in one kernel, since all of them stay in registers


class Sum(NamedTuple):
    """One result of a loop: `first`, plus the product of `scales` and of the two matrices."""

    result: Value
    first: Value
    factors: tuple[Value, Value]
    scales: tuple[Value, ...]  # the same in every trip


class ProductLoop(NamedTuple):
    op: Op
    trips: Expression  # if there are any
    sums: tuple[Sum, ...]

    @property
    def trip(self) -> Value:
        return self.op.regions[0].params[0]


def may_hold_products(function: Function) -> bool:
    """A quick test for a loop with two loads and 16-bit floats. Most kernels fail it."""
    for loop in (op for op in function.walk() if op.name == "loop"):
        widens = any(op.name == "cast" and op.args[0].type in (f16, bf16) for op in loop.walk())
        if widens and sum(op.name == "load" for op in loop.walk()) >= 2:
            return True
    return False


class Products:
    """The loops of a function, as sums of products. It raises `Declined` if one is not."""

    def __init__(self, function: Function, target: Target) -> None:
        for op in function.body.ops:
            for inner in op.regions[0].ops if op.name == "loop" else [op]:
                _require_elementwise(inner, may_store=inner is op)
        function = forward_stores(function)
        self.function, self.target, self.dependence = function, target, Dependence(function)
        self.loops = [self._loop(op) for op in function.body.ops if op.name == "loop"]
        self.sums = [each for loop in self.loops for each in loop.sums]
        if not 0 < len(self.sums) <= _MOST_SUMS:
            raise Declined(f"they take from one to {_MOST_SUMS} sums in a kernel")

    def axis_pairs(self, axes: int) -> Iterator[tuple[int, int]]:
        """Each two of so many axes that can be the rows and columns, in either order."""
        for second in range(axes):
            for first in range(second):
                if all(self.sides(each, first, second) for each in self.sums):
                    yield first, second

    def sides(self, summed: Sum, rows: int, columns: int) -> tuple[Value, Value] | None:
        """The left factor and the right."""
        both = 1 << rows | 1 << columns
        for left, right in (summed.factors, summed.factors[::-1]):
            found = self.dependence.axes(left) & both, self.dependence.axes(right) & both
            if found == (1 << rows, 1 << columns):
                return left, right
        return None

    def _loop(self, op: Op) -> ProductLoop:
        count = op.args[0]
        while (choice := count.made_by("select")) and integer(choice.args[2]) == 0:
            count = choice.args[1]  # as in `range(first, last)`, where `first < last`
        trips = expression_of(count)
        if trips is None or count is UNBOUNDED or self.dependence.of_op(op) or ends_early(op):
            raise Declined("the launch's sizes must decide how many trips this loop makes", op)
        return ProductLoop(op, trips, tuple(self._sum(op, n) for n in range(len(op.results))))

    def _sum(self, loop: Op, n: int) -> Sum:
        (body,), dependence = loop.regions, self.dependence
        parts = _term_added(body.yields[n + 1], body.params[n + 1])
        every = [factor for part in parts for factor in _factors(part)]
        moving = [x for x in every if dependence.of(x) & dependence.trip[loop]]
        narrow = [cast.args[0] for x in moving if (cast := x.made_by("cast"))]
        narrow += [x for x in moving if not x.made_by("cast")]
        if not (len(narrow) == 2 and narrow[0].type is narrow[1].type in (f16, bf16)):
            raise Declined("they sum in f32 the products of two f16, or of two bf16", loop)
        if narrow[0].type not in tensor_core_types(self.target):
            raise Declined(f"this device has none for {narrow[0].type}", loop)
        behind = {arg for op in operations_behind(*narrow) for arg in op.args}
        if dependence.of(*narrow) & (MUTABLE | LOOPED) or not behind.isdisjoint(body.params[1:]):
            raise Declined("a factor depends on a sum, or on a tensor that is written", loop)
        scales = tuple(x for x in every if x not in moving)
        return Sum(loop.results[n], loop.args[n + 1], (narrow[0], narrow[1]), scales)


def _require_elementwise(op: Op, may_store: bool) -> None:
    if op.name in ("load", "store") and op.buffer.space == "global" and len(op.moved) == 1:
        if op.name == "load" or may_store:
            return
    elif all(is_pure(inner) or inner.name == "if" for inner in op.walk()):
        return
    if op.name in ("check", "barrier"):
        raise Declined("data decide whether this check fails", op)
    raise Declined("only arithmetic, loads, and stores outside the loop can go with them", op)


def _term_added(later: Value, accumulator: Value) -> list[Value]:
    """Numbers whose product is `later - accumulator`; none if that is not an f32 update."""
    if (op := later.op) is None or later.type is not f32:
        return []
    if op.name == "fma" and op.args[2] is accumulator:
        return op.args[:2]
    if op.name == "add" and accumulator in op.args:
        return [op.args[op.args[0] is accumulator]]
    if op.name == "sub" and op.args[0] is accumulator:
        return [op.args[1], const(f32, -1)]
    return []


def _factors(value: Value) -> list[Value]:
    """It looks through a 16-bit product's rounding, which `fma` would leave out too."""
    pending, found = [value], list[Value]()
    while pending and len(found) < 16:  # a value that is squared again and again has very many
        op = (value := pending.pop()).op
        if op and op.name == "cast" and op.args[0].type in (f16, bf16):
            op = op.args[0].made_by("mul") if value.type is f32 else None
        if op and op.name == "mul" and value.type is f32:
            pending += op.args
        elif op and op.name == "neg" and value.type is f32:
            pending += [op.args[0], const(f32, -1)]
        else:
            found.append(value)
    return found + pending


def operations_behind(*values: Value) -> list[Op]:
    """Those that the values are computed from, as far back as the results of loops."""
    found: dict[Op, None] = {}
    pending = list(values)
    while pending:
        if (op := pending.pop().op) and op not in found and op.name != "loop":
            found[op] = None
            pending += [*op.args, *(x for region in op.regions for x in region.yields)]
    return list(found)
