"""Joins one value from each thread of a group, in cubes that a pass has chosen."""

from __future__ import annotations

import functools

from cubepy.analysis.reductions import identity
from cubepy.ir.builder import Builder
from cubepy.ir.facts import THREADS, WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Buffer, Value
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, TYPES, DType, i32, u32

_RADIX = 16  # two rounds through shared memory join THREADS values


def share_memory(b: Builder) -> None:
    """A barrier for the cube that need not order global memory, which some drivers do slowly."""
    b.emit("barrier", scope="cube", shared_only=True)


def joined_as(dtype: DType) -> DType:
    """Threads exchange whole words."""
    return u32 if dtype is BOOL else TYPES[f"{dtype.kind}{max(dtype.bits, 32)}"]


class Groups:
    """A cube of `THREADS`, cut into runs of `size`: a power of two that the whole launch shares."""

    def __init__(self, b: Builder, target: Target, thread: Value, size: Value) -> None:
        self.b, self.plane = b, (target.plane or target.least_plane) * target.has("planes")
        self.thread, self.size = b.cast(thread, i32), b.cast(size, i32)
        self.lane = b.op("and", self.thread, b.op("sub", self.size, 1))
        self._memory: dict[DType, Buffer] = {}

    def join(self, kind: str, value: Value) -> Value:
        """Every thread of the cube must run this. Those of one group all get the same bits."""
        dtype = value.type
        wide = joined_as(dtype)
        if wide not in self._memory:
            self._memory[wide] = Buffer(
                "partials", "shared", wide, THREADS, alignment=WIDE_ACCESS, written=True
            )
        method = self._by_shuffles if self.plane > 1 else self._through_memory
        return self.b.cast(method(kind, self.b.cast(value, wide)), dtype)

    def _by_shuffles(self, kind: str, value: Value) -> Value:
        b, run = self.b, self.plane
        value = self._butterfly(kind, value, self.size, run)
        while run < THREADS:
            across = functools.partial(self._across_runs, kind, value, run)
            (value,) = b.if_(b.op("lt", run, self.size), across, functools.partial(list, [value]))
            run *= self.plane
        return value

    def _across_runs(self, kind: str, value: Value, run: int) -> list[Value]:
        """Each `run` of threads has one value. Joins up to a plane of those."""
        b, memory = self.b, self._memory[value.type]
        runs, own = (b.op("floordiv", x, run) for x in (self.size, self.thread))
        runs = b.op("min", runs, self.plane) if run * self.plane < THREADS else runs
        self._publish(memory, own, value, b.op("eq", b.op("mod", self.thread, run), 0))
        low_bits = b.op("and", b.op("xor", own, self.thread), b.op("sub", runs, 1))
        partial = b.load(memory, value.type, b.op("xor", own, low_bits))
        return [self._butterfly(kind, partial, runs, min(THREADS // run, self.plane))]

    def _butterfly(self, kind: str, value: Value, lanes: Value, most: int) -> Value:
        b, lane = self.b, self.b.op("mod", self.thread, self.plane)
        for bit in range(min(integer(lanes) or most, most).bit_length() - 1):
            (other,) = b.emit("plane_shuffle", [value, b.op("xor", lane, 1 << bit)], [value.type])
            pair = [value, other]
            if value.type.is_float and kind not in ("add", "mul"):  # they must keep the same zero
                first = b.op("eq", b.op("and", lane, 1 << bit), 0)
                pair = [b.op("select", first, *pair), b.op("select", first, *pair[::-1])]
            value = b.op("select", b.op("lt", 1 << bit, lanes), b.op(kind, *pair), value)
        return value

    def _publish(self, memory: Buffer, index: Value, value: Value, mask: Value) -> None:
        share_memory(self.b)  # the last join may still be reading
        self.b.store(memory, index, value, mask)
        share_memory(self.b)

    def _through_memory(self, kind: str, value: Value) -> Value:
        """Where planes have no known size, nothing says which threads share one."""
        b, memory = self.b, self._memory[value.type]

        def joined(first: Value, stride: int) -> Value:
            terms = []
            for offset in range(0, min(stride * _RADIX, integer(self.size) or THREADS), stride):
                inside = b.op("lt", offset, self.size)
                at = b.op("select", inside, b.op("add", first, offset), first)
                item = b.load(memory, value.type, at)
                terms.append(b.op("select", inside, item, identity(kind, value.type)))
            return functools.reduce(functools.partial(b.op, kind), terms)

        def first_round() -> None:
            b.if_(
                b.op("lt", self.lane, _RADIX),
                lambda: b.store(memory, self.thread, joined(self.thread, _RADIX)),
            )
            share_memory(b)

        self._publish(memory, self.thread, value, TRUE)
        b.if_(b.op("lt", _RADIX, self.size), first_round)
        return joined(b.op("sub", self.thread, self.lane), 1)
