"""Describes an access with an affine index as a strided view, whose axes are the nest's variables.

    load @a, (batch * m + i) * n + k    ->    strides m * n, n and 1, along batch, i and k

A variable is an axis of the nest, or `TRIPS` for the loop around the access.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.expressions import build, expression_of
from cubepy.analysis.polynomials import Polynomials
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import Expression, term
from cubepy.ir.facts import SMALL_TENSOR, WIDE_ACCESS
from cubepy.ir.nodes import TRUE, Op, Value
from cubepy.ir.schedules import TRIPS
from cubepy.ir.warpgroups import MOST_AXES, View
from cubepy.schedule.nests.domain import Domain
from cubepy.schedule.products.recognition import ProductLoop


class Strided(NamedTuple):
    access: Op
    offset: Expression  # of the item that the domain's first unit accesses in its first trip
    strides: Mapping[int, Expression]  # by variable
    lengths: Mapping[int, Expression]

    def view(self, variables: Sequence[int | None]) -> View:
        """None stands for an axis of one item."""
        return View(
            self.offset,
            tuple(1 if x is None else self.lengths[x] for x in variables),
            tuple(0 if x is None else self.strides[x] for x in variables),
        )

    def has_aligned_lines(self, first: int, second: int) -> bool:
        """Whether it is dense along one of these variables, and every line starts at 16 bytes."""
        dense = [x for x in (first, second) if self.strides.get(x) == 1]
        if len(dense) != 1 or self.access.buffer.alignment < WIDE_ACCESS:
            return False
        others = [stride for x, stride in self.strides.items() if x != dense[0]]
        b, size = Builder(), self.access.moved[0].type.itemsize
        multiples = (Affine().multiple(build(b, x)) for x in (self.offset, *others))
        return all(multiple * size % WIDE_ACCESS == 0 for multiple in multiples)

    def suits_tma(self, first: int, second: int) -> bool:
        has_both = first in self.strides and second in self.strides
        return has_both and len(self.strides) <= MOST_AXES and self.has_aligned_lines(first, second)

    def test(self, b: Builder) -> Value:
        """Whether the view runs forward and needs no more than 31 bits.

        Then it has the kernel's own indexes, which it was only known to equal modulo `2 ** 32`.
        """
        parts = [last := build(b, self.offset)]
        for variable, expression in self.strides.items():
            stride, length = build(b, expression), build(b, self.lengths[variable])
            parts += [stride, length, reach := b.op("mul", stride, b.op("sub", length, 1))]
            last = b.op("add", last, reach)
        tests = [(b.op("le", 0, x), b.op("le", x, SMALL_TENSOR)) for x in (*parts, last)]
        return b.all([test for pair in tests for test in pair])


def lengths_of(domain: Domain) -> dict[int, Expression]:
    return {n: term("sub", axis.high, axis.low) for n, axis in enumerate(domain.axes)}


def strided(access: Op, domain: Domain, loop: ProductLoop | None) -> Strided | None:
    """None unless it has no mask and runs forward, and the launch's numbers decide its strides."""
    buffer = access.buffer
    if access.args[1] is not TRUE or not buffer.small or buffer.item is not access.moved[0].type:
        return None
    terms: dict[int | None, Expression] = {}
    forward: set[int | None] = set()
    for monomial, coefficient in Polynomials(32).of(access.args[0]).items():
        variables = [x for factor in monomial if (x := _variable(factor, loop)) is not None]
        fixed = [expression_of(x) for x in monomial if _variable(x, loop) is None]
        known = [x for x in fixed if x is not None]
        if len(variables) > 1 or len(known) < len(fixed):
            return None
        product = functools.reduce(functools.partial(term, "mul"), [*known, coefficient])
        key = variables[0] if variables else None
        forward |= {key} if coefficient > 0 else set()
        terms[key] = term("add", product, terms.get(key, 0))
    offset = terms.pop(None, 0)
    strides = {x: stride for x, stride in terms.items() if x is not None}
    if not forward.issuperset(strides):
        return None
    for variable, stride in strides.items():
        if variable != TRIPS and (low := domain.axes[variable].low) != 0:
            offset = term("add", term("mul", stride, low), offset)
    lengths = lengths_of(domain) | ({TRIPS: loop.trips} if loop else {})
    return Strided(access, offset, strides, lengths)


def _variable(value: Value, loop: ProductLoop | None) -> int | None:
    if op := value.made_by("position"):
        axis: int = op.attrs["axis"]
        return axis
    return TRIPS if loop and value is loop.trip else None
