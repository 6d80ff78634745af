"""Integers as polynomials in other values, which gives equal sums one spelling.

`(y + 1) * pitch + (x + 2)` and `y * pitch + x + pitch + 2` have the same polynomial.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable

from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Value, const
from cubepy.ir.types import DType

Monomial = tuple[Value, ...]  # its factors, from the oldest; none for the constant
Polynomial = dict[Monomial, int]  # no coefficient is 0

_MOST_TERMS, _MOST_DEPTH = 40, 64


class Polynomials:
    """They hold modulo `2 ** bits`, so with 32 they see through casts to and from 32 bits.

    Without `products`, a product of two run-time values is not multiplied out. `atoms` are never
    looked into.
    """

    def __init__(self, bits: int, products: bool = True, atoms: Container[Value] = ()) -> None:
        self._bits, self._products, self._atoms = bits, products, atoms
        self._known: dict[Value, Polynomial] = {}

    def of(self, value: Value, depth: int = 0) -> Polynomial:
        if (found := self._known.get(value)) is None:
            found = self._derive(value, depth + 1) if depth < _MOST_DEPTH else None
            if found is None or len(found) > _MOST_TERMS:
                found = {(value,): 1}
            self._known[value] = found
        return found

    def _derive(self, value: Value, depth: int) -> Polynomial | None:
        if (number := integer(value)) is not None:
            return self._sum([((), number)])
        op, dtype = value.op, value.type
        if op is None or value in self._atoms or not dtype.is_integer or dtype.bits < self._bits:
            return None
        name = op.name
        if name == "cast":
            source = op.args[0].type
            kept = source.is_integer and source.bits >= self._bits
            return self.of(op.args[0], depth) if kept else None
        if name not in ("add", "sub", "mul", "neg", "shl"):
            return None
        x, y = self.of(op.args[0], depth).items(), self.of(op.args[-1], depth).items()
        if name == "add":
            return self._sum([*x, *y])
        if name in ("sub", "neg"):
            return self._sum([*(x if name == "sub" else ()), *((m, -c) for m, c in y)])
        count = integer(op.args[1])
        if count is not None:
            factor = count if name == "mul" else 1 << count % dtype.bits
            return self._sum((m, c * factor) for m, c in x)
        if name == "shl" or not self._products:
            return None
        return self._sum((_times(m, n), c * d) for m, c in x for n, d in y)

    def _sum(self, terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
        half, total = 1 << self._bits - 1, dict[Monomial, int]()
        for monomial, coefficient in terms:
            total[monomial] = (total.get(monomial, 0) + coefficient + half) % (2 * half) - half
        return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _times(first: Monomial, second: Monomial) -> Monomial:
    return tuple(sorted(first + second, key=lambda value: value.id))


def spell(b: Builder, polynomial: Polynomial, dtype: DType, last_up_to: int = 0) -> Value:
    """Older terms come first and the constant last, so that similar sums share their start.

    Terms made only of values with ids up to `last_up_to` come just before the constant.
    """

    def place(monomial: Monomial) -> tuple[int, ...]:
        ids = [value.id for value in reversed(monomial)]
        return (ids[0] <= last_up_to, *ids) if ids else (2,)

    total: Value = const(dtype, 0)
    for monomial in sorted(polynomial, key=place):
        factors = [b.cast(value, dtype) for value in monomial]
        # With the coefficient next to the oldest factor, a loop's trip is multiplied once.
        factors.insert(1, const(dtype, polynomial[monomial]))
        total = b.op("add", total, functools.reduce(functools.partial(b.op, "mul"), factors))
    return total


def coefficient_of(polynomial: Polynomial, variable: Value) -> Polynomial:
    """What multiplies the variable, in a polynomial that is linear in it."""
    return {
        tuple(value for value in monomial if value is not variable): coefficient
        for monomial, coefficient in polynomial.items()
        if variable in monomial
    }


def difference(left: Polynomial, right: Polynomial) -> Polynomial:
    found = {monomial: left.get(monomial, 0) - right.get(monomial, 0) for monomial in left | right}
    return {monomial: coefficient for monomial, coefficient in found.items() if coefficient}
