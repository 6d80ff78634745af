"""Serves all of a cube's units from one atomic, where each takes a ticket from a counter.

Votes give each unit its rank in its plane. The first thread then reserves the cube's tickets, and
tells each plane where its own start.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cubepy.ir.nodes import Op, Value, const
from cubepy.ir.types import i32, u32
from cubepy.mapping.groups import Groups, share_memory, shared_buffer


def take_tickets(groups: Groups, op: Op, index: Value, masks: Sequence[Value]) -> list[Value]:
    """The old value for each of a thread's units. Neighbouring lanes get neighbouring tickets."""
    b, thread, width, dtype = groups.b, groups.thread, groups.plane, op.result.type
    lane, plane = b.op("mod", thread, width), b.op("floordiv", thread, width)
    earlier_lanes = b.op("sub", b.op("shl", const(u32, 1), b.cast(lane, u32)), 1)
    taken: Value = const(u32, 0)
    places = []
    for mask in masks:
        (votes,) = b.emit("plane_ballot", [mask], [u32])
        places.append(b.op("add", taken, b.op("count_ones", b.op("and", votes, earlier_lanes))))
        taken = b.op("add", taken, b.op("count_ones", votes))
    planes = [const(i32, n) for n in range(max(groups.threads // width, 1))]
    firsts = shared_buffer("tickets", dtype, len(planes))

    def reserve() -> None:
        counts = [b.load(firsts, dtype, n) for n in planes]
        total = functools.reduce(functools.partial(b.op, "add"), counts)
        first = b.atomic("add", op.buffer, index, total, mask=b.op("ne", total, 0))
        for n, count in zip(planes, counts, strict=True):
            b.store(firsts, n, first)
            first = b.op("add", first, count)

    share_memory(b)  # an earlier round may still be reading
    b.store(firsts, plane, b.op("mul", b.cast(taken, dtype), op.args[2]), b.op("eq", lane, 0))
    share_memory(b)
    b.if_(b.op("eq", thread, 0), reserve)
    share_memory(b)
    first = b.load(firsts, dtype, plane)
    return [b.op("add", first, b.op("mul", b.cast(n, dtype), op.args[2])) for n in places]
