"""The units of one instance: which elements each holds, and how they pass them to one another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cubepy.errors import CompileError
from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS, Grid
from cubepy.ir.nodes import TRUE, Buffer, Value, const, undefined
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit, doubling_runs
from cubepy.ir.types import BOOL, TYPES, DType, i32, i64
from cubepy.mapping.layouts import Layout

Weights = dict[Bit, int]  # what each bit of the coordinates adds to an address


def dense(bits: Sequence[Bit], row_gap: int = 0) -> tuple[Weights, int]:
    """Addresses for bits from the least significant on, with a gap after each row; and the size."""
    weights, size = {}, 1
    for bit in bits:
        if bit[0] != bits[0][0]:
            size, row_gap = size + row_gap, 0
        weights[bit], size = size, 2 * size
    return weights, size


def coordinate_along(axis: int) -> Weights:
    return {(axis, n): 1 << n for n in range(32)}


class Units:
    def __init__(self, b: Builder, grid: Grid, target: Target, unit_bits: int, budget: int) -> None:
        self.budget = budget  # bytes of shared memory for one exchange
        self.b, self.grid, self.target, self.unit_bits = b, grid, target, unit_bits
        self.instances = grid.units >> unit_bits  # in a cube
        self.lane_bits = (target.plane or target.least_plane).bit_length() - 1
        self.unordered: list[tuple[Buffer, bool, object]] = []  # accesses since the last barrier
        self.team = 0  # the instance's units, if the cube has others that take no part
        self._scratch: dict[DType, Buffer] = {}

    def _number(self, first: int, count: int) -> Value:
        """Some bits of the unit's place in its cube."""
        b, total = self.b, self.grid.units.bit_length() - 1
        if first >= total:
            return const(i64, 0)
        source = b.position(self.grid, "unit", 0)
        if self.target.has("simd"):  # said so that the lanes are seen to be consecutive, or alike
            if first < self.lane_bits < first + count:
                low = self.lane_bits - first
                return b.op(
                    "add",
                    b.op("shl", self._number(self.lane_bits, count - low), low),
                    self._number(first, low),
                )
            in_lane = first < self.lane_bits
            source = b.cast(b.op("register", kind="lane" if in_lane else "plane"), i64)
            first, total = (
                (first, self.lane_bits)
                if in_lane
                else (first - self.lane_bits, total - self.lane_bits)
            )
        shifted = b.op("shr", source, first)
        return shifted if first + count >= total else b.op("and", shifted, (1 << count) - 1)

    def instance(self) -> Value:
        """Which of the cube's instances."""
        return self._number(self.unit_bits, 32)

    def has_bit(self, n: int) -> Value:
        return self.b.op("ne", self._number(n, 1), 0)

    def owns(self, layout: Layout) -> Value:
        """True for one of the units that hold the same elements."""
        copies = [int(bit is None) << n for n, bit in enumerate(layout.units)]
        return self.b.op("eq", self._weighted(copies), 0)

    def _weighted(self, weights: Sequence[int]) -> Value:
        total: Value = const(i64, 0)
        for n, run in doubling_runs(weights):
            total = self.b.op("add", total, self.b.op("mul", self._number(n, run), weights[n]))
        return total

    def own_part(self, layout: Layout, weights: Weights) -> Value:
        """What the unit's place adds to the addresses of its elements."""
        return self._weighted([weights.get(bit, 0) if bit else 0 for bit in layout.units])

    @staticmethod
    def register_parts(layout: Layout, weights: Weights) -> list[int]:
        parts = [0]
        for bit in layout.registers:
            parts += [part + weights.get(bit, 0) for part in parts]
        return parts

    def addresses(self, layout: Layout, weights: Weights, start: Value | int = 0) -> list[Value]:
        base = self.b.op("add", self.own_part(layout, weights), start)
        return [self.b.op("add", base, part) for part in self.register_parts(layout, weights)]

    def coordinates(self, layout: Layout, axis: int) -> list[Value]:
        return self.addresses(layout, coordinate_along(axis))

    def barrier(self) -> None:
        if self.team:
            self.b.emit("team_barrier", units=self.team)
        elif self.unit_bits:
            self.b.emit("barrier", scope="cube")
        self.unordered = []

    def scratch(self, dtype: DType, size: int) -> Scratch:
        """Shared memory for one exchange. Those before it are over."""
        if dtype is BOOL or (dtype.bits < 32 and not self.target.has("pointers")):
            dtype = TYPES["f32" if dtype.is_float else "i32"]
        buffer = self._scratch.setdefault(
            dtype, Buffer("scratch", "shared", dtype, 0, alignment=WIDE_ACCESS, written=True)
        )
        size += -size % (WIDE_ACCESS // dtype.itemsize)
        buffer.size = max(buffer.size or 0, size * self.instances)
        total = sum(each.bytes for each in self._scratch.values())
        if total > self.target.shared_bytes - WIDE_ACCESS:
            raise CompileError(
                f"moving these tiles between units needs {total} bytes of shared memory, "
                f"past the limit of {self.target.shared_bytes - WIDE_ACCESS}",
                self.b.location,
                "use smaller tiles",
            )
        return Scratch(self.b, buffer, dtype, self.b.op("mul", self.instance(), size))

    def convert(self, values: Sequence[Value], old: Layout, new: Layout) -> list[Value]:
        """The same elements in another layout, which may also broadcast them."""
        wanted = new.within(old.bits)
        if all(bit in (None, other) for bit, other in zip(old.units, wanted.units, strict=True)):
            picks = [(n, bit) for n, bit in enumerate(wanted.units) if bit in old.registers]
            return [self._picked(values, old, new.ones(r), picks) for r in range(new.size)]
        found = self._through_shared(values, old, wanted)
        return [found[wanted.register(new.ones(r))] for r in range(new.size)]

    def from_owners(self, values: Sequence[Value], layout: Layout) -> list[Value]:
        """Gives the units that hold copies what the owner of each element has."""
        return self._through_shared(values, layout, layout)

    def _picked(
        self,
        values: Sequence[Value],
        layout: Layout,
        ones: set[Bit],
        picks: Sequence[tuple[int, Bit | None]],
    ) -> Value:
        if not picks:
            return values[layout.register(ones)]
        (n, bit), rest = picks[0], picks[1:]
        assert bit is not None
        return self.b.op(
            "select",
            self.has_bit(n),
            self._picked(values, layout, ones | {bit}, rest),
            self._picked(values, layout, ones, rest),
        )

    def _through_shared(self, values: Sequence[Value], old: Layout, new: Layout) -> list[Value]:
        # A large tile goes in rounds, by bits that are in registers where there are such.
        dtype, owns, bits = values[0].type, self.owns(old), old.bits
        spare = sorted(bits[::-1], key=lambda bit: -(bit in old.registers) - (bit in new.registers))
        rounds = spare[: max(len(bits) + 1 - self._room(dtype).bit_length(), 0)]
        # The gap is against bank conflicts.
        weights, size = dense([bit for bit in bits if bit not in rounds], row_gap=1)
        scratch = self.scratch(dtype, size)
        found: list[Value] = [undefined(dtype)] * new.size
        for number in range(1 << len(rounds)):
            with self.publishing():
                for r, at, now in self.in_round(old, weights, rounds, number):
                    scratch.write(at, values[r], self.b.op("and", owns, now))
            for r, at, now in self.in_round(new, weights, rounds, number):
                found[r] = self.b.op("select", now, scratch.read(at, dtype), found[r])
        return found

    def _room(self, dtype: DType) -> int:
        """How many items one exchange should keep to."""
        return self.budget // max(dtype.itemsize, 4) // self.instances

    def in_round(
        self, layout: Layout, weights: Weights, bits: Sequence[Bit], number: int
    ) -> Iterator[tuple[int, Value, Value]]:
        """The registers in which these bits can spell `number`: their addresses, and if they do."""
        ones = {bit for n, bit in enumerate(bits) if number >> n & 1}
        own = [(self.has_bit(n), bit in ones) for n, bit in enumerate(layout.units) if bit in bits]
        now = self.b.all([has if wanted else self.b.op("not", has) for has, wanted in own])
        for r, at in enumerate(self.addresses(layout, weights)):
            if layout.ones(r).intersection(bits) == ones.intersection(layout.registers):
                yield r, at, now

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """Around writes to scratch memory: earlier reads are over, and later ones see them."""
        self.barrier()
        yield
        self.barrier()

    def shuffled(self, values: Sequence[Value], bit: int) -> list[Value]:
        """The values of the lane that differs from this one in one bit."""
        lane = self.b.op("xor", self.b.op("register", kind="lane"), const(i32, 1 << bit))
        return [self.b.emit("plane_shuffle", [value, lane], [value.type])[0] for value in values]

    def partners(self, values: Sequence[Value], bits: Sequence[int]) -> list[list[Value]]:
        """The values as each unit has them that differs from this one only in these bits."""
        b = self.b
        if bits[0] < self.lane_bits:
            (bit,) = bits
            pairs = list(zip(values, self.shuffled(values, bit), strict=True))
            high = self.has_bit(bit)
            return [
                [b.op("select", high, y, x) for x, y in pairs],
                [b.op("select", high, x, y) for x, y in pairs],
            ]
        count, everyone = 1 << self.unit_bits, [1 << n for n in range(self.unit_bits)]
        by_type: dict[DType, list[int]] = {}
        for n, value in enumerate(values):
            by_type.setdefault(value.type, []).append(n)
        own, first = (
            self._weighted(everyone),
            self._weighted([w * (n not in bits) for n, w in enumerate(everyone)]),
        )
        steps = [
            sum((p >> n & 1) << bit for n, bit in enumerate(bits)) for p in range(1 << len(bits))
        ]
        found = [list(values) for _ in steps]
        for dtype, members in by_type.items():
            most = max(self.budget // 16 // self.grid.units, 1)
            for batch in (members[n : n + most] for n in range(0, len(members), most)):
                scratch = self.scratch(dtype, len(batch) * count)
                with self.publishing():
                    for row, n in enumerate(batch):
                        scratch.write(b.op("add", own, row * count), values[n])
                for (row, n), (p, step) in itertools.product(enumerate(batch), enumerate(steps)):
                    found[p][n] = scratch.read(b.op("add", first, row * count + step), dtype)
        return found


class Scratch:
    def __init__(self, b: Builder, buffer: Buffer, dtype: DType, start: Value) -> None:
        self.b, self.buffer, self.dtype, self.start = b, buffer, dtype, start

    def write(self, place: Value, value: Value, mask: Value = TRUE) -> None:
        self.b.store(
            self.buffer, self.b.op("add", self.start, place), self.b.cast(value, self.dtype), mask
        )

    def read(self, place: Value, dtype: DType) -> Value:
        return self.b.cast(
            self.b.load(self.buffer, self.dtype, self.b.op("add", self.start, place)), dtype
        )
