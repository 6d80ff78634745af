"""Finds the accesses whose index moves by a constant on each trip of their loop.

Their addresses are a fixed pointer plus a multiple of the trip. LLVM cannot see that, since for all
it knows a 32-bit index might wrap, and it would work out each address anew on every trip.
"""

from __future__ import annotations

from typing import NamedTuple

from cubepy.analysis.affine import Affine, Form
from cubepy.analysis.dependence import changing_in
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.types import i32

SAFE_OFFSET = 1 << 16  # a valid 32-bit index is much further than this from wrapping


class Walk(NamedTuple):
    start: Form  # the index on the first trip, modulo 2 ** 32
    trip: Value
    step: int


def find_walks(function: Function) -> dict[Op, Walk]:
    """Only those made on every trip or on none. Each valid index is then near the one before."""
    found, affine = {}, Affine(32)
    for loop in (op for op in function.walk() if op.name == "loop"):
        (body,), changing = loop.regions, changing_in(loop)
        for op in body.ops:
            if op.name in ("load", "store") and op.args[0].type is i32:
                form, trip = affine.of(op.args[0]), body.params[0]
                start = form._replace(terms=frozenset(x for x in form.terms if x[0] is not trip))
                is_fixed = changing.isdisjoint([op.args[1], *(term for term, _ in start.terms)])
                if is_fixed and 0 < abs(step := form.coefficient(trip)) <= SAFE_OFFSET:
                    found[op] = Walk(start, trip, step)
    return found
