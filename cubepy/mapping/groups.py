"""All-reduce among groups of a cube's threads: by shuffles, then through shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import Buffer, Value
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, TYPES, DType, i32, u32

_BITS_AT_ONCE = 4  # a thread reads up to 16 other threads' values in one round
_USUAL_PLANE = 32
_FEWEST_SHUFFLED = 3  # bits; with fewer it is quicker to read every value


def share_memory(b: Builder) -> None:
    """A barrier for the cube that need not order global memory, which some drivers do slowly."""
    b.emit("barrier", scope="cube", shared_only=True)


def shared_buffer(name: str, dtype: DType, size: int) -> Buffer:
    return Buffer(name, "shared", dtype, size, alignment=WIDE_ACCESS, written=True)


def joined_as(dtype: DType) -> DType:
    """Threads exchange whole words."""
    return u32 if dtype is BOOL else TYPES[f"{dtype.kind}{max(dtype.bits, 32)}"]


def known_plane(target: Target) -> int:
    """So many neighbouring threads are sure to share a plane."""
    return (target.plane or target.least_plane) if target.has("planes") else 1


def for_any_plane(
    b: Builder, target: Target, bits: int, emit: Callable[[int], Sequence[Value]]
) -> Sequence[Value]:
    """`emit(plane)`, for code that joins threads whose numbers differ in `bits`.

    Most GPUs have planes of 32 or more, though few say so before a kernel runs. Where that would
    save trips through shared memory, there is a version for them too. The driver keeps just one.
    """
    plane = known_plane(target)
    may_be_wider = plane > 1 and not target.plane and not target.has("least_planes")
    if not (may_be_wider and bits & _USUAL_PLANE - 1 & -plane):
        return emit(plane)
    is_wide = b.op("le", _USUAL_PLANE, b.op("register", kind="plane_dim"))
    return b.if_(is_wide, lambda: emit(_USUAL_PLANE), lambda: emit(plane))


class Groups:
    """For a cube of one row, whose number of threads is a power of two."""

    def __init__(self, b: Builder, target: Target, thread: Value, threads: int) -> None:
        self.b, self.thread, self.threads = b, b.cast(thread, i32), threads
        self.target, self.plane = target, known_plane(target)
        self.is_whole_plane = self.plane == target.plane
        self._memory: dict[tuple[int, DType], Buffer] = {}

    def join(self, kinds: Sequence[str], values: Sequence[Value], bits: int) -> list[Value]:
        """Joins each value among the threads whose numbers differ only in `bits`.

        Every thread of the cube must run this. Those of one group all get the same result.
        """
        join = functools.partial(self._join, kinds, values, bits)
        return list(for_any_plane(self.b, self.target, bits, join))

    def _join(
        self, kinds: Sequence[str], values: Sequence[Value], bits: int, plane: int
    ) -> list[Value]:
        b = self.b
        joined = [b.cast(value, joined_as(value.type)) for value in values]
        each = [1 << n for n in range(self.threads.bit_length()) if bits >> n & 1]
        for bit in (bit for bit in each if bit < plane):
            joined = [self._butterfly(*x, bit, plane) for x in zip(kinds, joined, strict=True)]
        far = [bit for bit in each if bit >= plane]
        near = [bit for bit in each if bit < plane]
        if _FEWEST_SHUFFLED <= len(far) <= len(near):
            # Each lane of a plane takes another plane's value, and they shuffle again.
            joined = self._exchange(joined, near, far)
            for bit in near[: len(far)]:
                joined = [self._butterfly(*x, bit, plane) for x in zip(kinds, joined, strict=True)]
            far = []
        for first in range(0, len(far), _BITS_AT_ONCE):
            joined = self._through_memory(kinds, joined, far[first : first + _BITS_AT_ONCE])
        return [b.cast(new, old.type) for new, old in zip(joined, values, strict=True)]

    def plane_is_whole(self) -> Value:
        """Whether the running kernel's planes are no wider than is known."""
        return self.b.op("eq", self.b.op("register", kind="plane_dim"), self.plane)

    def all(self, condition: Value, bits: int) -> Value:
        """`join` for one condition. It takes one vote where `bits` cover a plane."""
        if self.is_whole_plane and bits & self.plane - 1 == self.plane - 1:
            (condition,) = self.b.emit("plane_reduce", [condition], [BOOL], kind="and")
            bits &= -self.plane
        return self.join(["and"], [condition], bits)[0]

    def _butterfly(self, kind: str, value: Value, bit: int, plane: int) -> Value:
        b = self.b
        # A shuffle counts lanes from the start of the real plane, which may be wider than `plane`.
        lane = (
            b.op("mod", self.thread, plane)
            if self.is_whole_plane
            else b.op("register", kind="lane")
        )
        (other,) = b.emit("plane_shuffle", [value, b.op("xor", lane, bit)], [value.type])
        pair = [value, other]
        if value.type.is_float and kind not in ("add", "mul"):  # both must keep the same zero
            first = b.op("eq", b.op("and", lane, bit), 0)
            pair = [b.op("select", first, *pair), b.op("select", first, *pair[::-1])]
        return b.op(kind, *pair)

    def _publish(self, values: Sequence[Value]) -> list[Buffer]:
        memories = [
            self._memory.setdefault((n, x.type), shared_buffer("partials", x.type, self.threads))
            for n, x in enumerate(values)
        ]
        share_memory(self.b)  # the last join may still be reading
        for memory, value in zip(memories, values, strict=True):
            self.b.store(memory, self.thread, value)
        share_memory(self.b)
        return memories

    def _exchange(self, values: Sequence[Value], near: list[int], far: list[int]) -> list[Value]:
        """The values of the thread whose `far` bits are this one's first `near` bits."""
        b = self.b
        place = b.op("and", self.thread, ~sum(far))
        for own, other in zip(near, far, strict=False):
            place = b.op("add", place, b.op("mul", b.op("and", self.thread, own), other // own))
        return [
            b.load(*pair, place)
            for pair in zip(self._publish(values), (x.type for x in values), strict=True)
        ]

    def _through_memory(
        self, kinds: Sequence[str], values: Sequence[Value], bits: Sequence[int]
    ) -> list[Value]:
        b, offsets = self.b, [0]
        for bit in bits:
            offsets += [offset + bit for offset in offsets]
        memories = self._publish(values)
        places = [b.op("add", b.op("and", self.thread, ~sum(bits)), n) for n in offsets]
        return [
            functools.reduce(
                functools.partial(b.op, kind), [b.load(memory, value.type, at) for at in places]
            )
            for kind, memory, value in zip(kinds, memories, values, strict=True)
        ]
