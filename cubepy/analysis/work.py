"""Rough counts of the instructions that code takes."""

from __future__ import annotations

from cubepy.ir.folding import integer
from cubepy.ir.nodes import UNBOUNDED, Op, Region
from cubepy.ir.ops import OPS

_MATHS = 25  # a library function such as `exp`
_UNKNOWN_TRIPS, _MOST = 4096, 1 << 40
_TIGHT_TRIP, _BRIEF_LOOP = 100, 500


def work(region: Region) -> int:
    """For one unit. A loop of unknown length counts as a long one, and a rare arm as nothing."""
    total = 0
    for op in region.ops:
        inner = sum(map(work, op.regions[bool(op.attrs.get("rare")) :]))
        if op.name == "loop":
            trips = None if op.args[0] is UNBOUNDED else integer(op.args[0])
            inner *= op.attrs.get("most", _UNKNOWN_TRIPS) if trips is None else max(trips, 0)
        total += inner + own_work(op)
    return min(total, _MOST)


def has_tight_loop(region: Region) -> bool:
    """Whether a unit may spend long in an innermost loop that does little or computes addresses.

    Those in a rare arm do not count.
    """
    for op in region.ops:
        if any(map(has_tight_loop, op.regions[bool(op.attrs.get("rare")) :])):
            return True
        if op.name == "loop" and not any(x.name == "loop" for x in op.regions[0].walk()):
            trips = op.attrs.get("most") if op.args[0].id else integer(op.args[0])
            trip, accesses = work(op.regions[0]), any("buffer" in x.attrs for x in op.walk())
            if (trip < _TIGHT_TRIP or accesses) and (trips is None or trips * trip > _BRIEF_LOOP):
                return True
    return False


def own_work(op: Op) -> int:
    return 1 if OPS[op.name].exact or op.name == "fma" else _MATHS
