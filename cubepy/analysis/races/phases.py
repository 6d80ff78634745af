"""What barriers say about the order of two accesses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.races.symbols import Path
from cubepy.ir.nodes import Op

# The scopes of the barriers that order the units of one cube, and all those of a launch.
IN_A_CUBE, IN_THE_GRID = ("cube", "storage", "cluster", "grid"), ("grid",)


class Order(NamedTuple):
    """A barrier lies between two accesses, unless they are in the same trip of all of `loops`."""

    loops: frozenset[Op] = frozenset()
    are_apart: bool = False  # and then too


def order_of(first: Path, second: Path, scopes: Sequence[str]) -> Order:
    def has_barrier(ops: Sequence[Op]) -> bool:
        return any(op.name == "barrier" and op.attrs["scope"] in scopes for op in ops)

    def follows_one(path: Path) -> bool:
        return any(has_barrier(region.ops[:place]) for region, place in path)

    def precedes_one(path: Path) -> bool:
        return any(has_barrier(region.ops[place:]) for region, place in path)

    loops: list[Op] = []
    for depth, (x, y) in enumerate(zip(first, second, strict=False)):
        a, b = first[depth + 1 :], second[depth + 1 :]
        if x.region is not y.region:  # the two arms of a branch
            break
        if x.place != y.place:
            early, late = (a, b) if x.place < y.place else (b, a)
            between = x.region.ops[min(x.place, y.place) : max(x.place, y.place)]
            are_apart = has_barrier(between) or precedes_one(early) or follows_one(late)
            return Order(frozenset(loops), are_apart)
        if x.op.name == "loop":  # either may be in the earlier trip
            if not all(precedes_one(p) or follows_one(q) for p, q in ((a, b), (b, a))):
                break
            loops.append(x.op)
    return Order(frozenset(loops))
