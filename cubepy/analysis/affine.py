"""Affine forms: each integer as a constant plus multiples of other values.

Two indexes with the same terms lie a known distance apart.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from cubepy.ir.folding import integer
from cubepy.ir.nodes import Value

_MOST_TERMS = 24
_MOST_DEPTH = 64
_LARGEST_MULTIPLE = 1 << 16


class Form(NamedTuple):
    """`constant + sum(coefficient * value)`."""

    terms: frozenset[tuple[Value, int]]
    constant: int = 0

    def coefficient(self, value: Value) -> int:
        return next((factor for term, factor in self.terms if term is value), 0)


class Affine:
    """Forms hold modulo `2 ** bits`, so with 32 they see through casts to and from 32 bits.

    That is enough to compare two indexes of a small buffer, when both are within it.
    """

    def __init__(self, bits: int = 64) -> None:
        self.bits = bits
        self._forms: dict[Value, Form] = {}

    def of(self, value: Value, depth: int = 0) -> Form:
        if (form := self._forms.get(value)) is None:
            form = self._derive(value, depth + 1) if depth < _MOST_DEPTH else None
            if form is None or len(form.terms) > _MOST_TERMS:
                form = Form(frozenset([(value, 1)]))
            self._forms[value] = form
        return form

    def _derive(self, value: Value, depth: int) -> Form | None:
        if (constant := integer(value)) is not None:
            return self._sum([], constant)
        op = value.op
        if op is None or not value.type.is_integer or value.type.bits < self.bits:
            return None
        last = integer(op.args[-1]) if op.args else None
        factors: list[int]
        match op.name:
            case "add" | "sub":
                factors = [1, 1 if op.name == "add" else -1]
            case "neg":
                factors = [-1]
            case "cast" if op.args[0].type.is_integer:
                factors = [1]
            case "mul" if last is not None:
                factors = [last]
            case "shl" if last is not None:
                factors = [1 << last % value.type.bits]
            case _:
                return None
        return self._sum([(self.of(x, depth), f) for x, f in zip(op.args, factors, strict=False)])

    def _sum(self, scaled: list[tuple[Form, int]], constant: int = 0) -> Form:
        half = 1 << self.bits - 1
        terms: dict[Value, int] = {}
        for form, factor in scaled:
            constant += form.constant * factor
            for term, coefficient in form.terms:
                terms[term] = (terms.get(term, 0) + coefficient * factor + half) % (2 * half) - half
        kept = frozenset(item for item in terms.items() if item[1])
        return Form(kept, (constant + half) % (2 * half) - half)

    def multiple(self, value: Value, depth: int = 0) -> int:
        """A power of two that divides the value."""
        form = self.of(value)
        return math.gcd(form.constant, self.multiple_of(form.terms, depth))

    def multiple_of(self, terms: Iterable[tuple[Value, int]], depth: int = 0) -> int:
        """A power of two that divides each of the terms."""
        parts = [factor * self._multiple_of_term(term, depth) for term, factor in terms]
        return math.gcd(_LARGEST_MULTIPLE, *parts)

    def _multiple_of_term(self, term: Value, depth: int) -> int:
        if (op := term.op) is None or depth > 8:
            return 1
        if op.name == "param":
            multiple: int = op.attrs["slot"].multiple
            return multiple
        if op.name == "cast" and op.args[0].type.is_integer:
            return self.multiple(op.args[0], depth + 1)
        if op.name in ("mul", "and", "min", "max", "select"):
            a, b = (self.multiple(arg, depth + 1) for arg in op.args[-2:])
            return a * b if op.name == "mul" else max(a, b) if op.name == "and" else min(a, b)
        return 1


def constant_offset(index: Value) -> tuple[Value, int]:
    """An index into a small buffer, as a value and a constant that is added to it.

    Such a buffer leaves room below 2^31, so a valid index less this constant cannot wrap.
    """
    add = index.made_by("add")
    offset = (add and integer(add.args[1])) or 0
    return (add.args[0], offset) if add and 0 < abs(offset) < 1 << 20 else (index, 0)
