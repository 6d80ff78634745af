"""The units that hold a tile together: which elements each has, and how they exchange them.

A group has a power of two of neighbouring units, and a cube may hold several groups. In a tile
kernel each group runs one instance. Units exchange values by shuffles within a plane, and otherwise
through a scratch buffer in shared memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cubepy.errors import CompileError
from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS, Grid
from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import TRUE, Buffer, Value, const, undefined
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit, doubling_runs
from cubepy.ir.types import BOOL, TYPES, DType, i32, i64
from cubepy.support.arithmetic import floor_log2, round_up

# What each bit of the coordinates adds to an address when it is set: a stride for each bit.
Weights = dict[Bit, int]


def dense_weights(bits: Sequence[Bit], row_gap: int = 0) -> tuple[Weights, int]:
    """The weights that pack these bits in order, with a gap after each row; and the size."""
    weights, size = {}, 1
    for bit in bits:
        if bit[0] != bits[0][0]:
            size, row_gap = size + row_gap, 0
        weights[bit], size = size, 2 * size
    return weights, size


def coordinate_along(axis: int) -> Weights:
    """The weights whose sum is the coordinate along this axis."""
    return {(axis, n): 1 << n for n in range(32)}


class UnitGroup:
    """Emits the code that each of a group's `2 ** unit_bits` units runs."""

    def __init__(self, b: Builder, grid: Grid, target: Target, unit_bits: int, budget: int) -> None:
        self.scratch_budget = budget  # bytes of shared memory for one exchange
        self.b, self.grid, self.target, self.unit_bits = b, grid, target, unit_bits
        self.instances = grid.units >> unit_bits  # groups in a cube
        self.lane_bits = floor_log2(target.plane or target.least_plane)
        # The accesses since the last barrier: the buffer, whether it was written, and where.
        self.unsynchronised: list[tuple[Buffer, bool, object]] = []
        self.barrier_units = 0  # if not 0, only so many of the cube's units meet at barriers
        self._scratch: dict[DType, Buffer] = {}

    def _position_bits(self, first: int, count: int) -> Value:
        """`count` bits of the unit's position in its cube, from bit `first` on."""
        b, total = self.b, floor_log2(self.grid.units)
        if first >= total:
            return const(i64, 0)
        source = b.position(self.grid, "unit", 0)
        # Built from the lane and the plane apart, so that the CPU's back end can tell which
        # values are consecutive across the lanes, and which are the same in all.
        if self.target.has("simd"):
            if first < self.lane_bits < first + count:
                low = self.lane_bits - first
                return b.op(
                    "add",
                    b.op("shl", self._position_bits(self.lane_bits, count - low), low),
                    self._position_bits(first, low),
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
        """The number of this unit's group within the cube."""
        return self._position_bits(self.unit_bits, 32)

    def has_bit(self, n: int) -> Value:
        """Whether bit `n` of the unit's position is set."""
        return self.b.op("ne", self._position_bits(n, 1), 0)

    def owns(self, layout: Layout) -> Value:
        """True for exactly one of each set of units that hold the same elements."""
        copies = [int(bit is None) << n for n, bit in enumerate(layout.units)]
        return self.b.op("eq", self._weighted_sum(copies), 0)

    def _weighted_sum(self, weights: Sequence[int]) -> Value:
        """The sum of `weights[n]` over the bits n that are set in the unit's position."""
        total: Value = const(i64, 0)
        for n, run in doubling_runs(weights):
            total = self.b.op(
                "add", total, self.b.op("mul", self._position_bits(n, run), weights[n])
            )
        return total

    def unit_offset(self, layout: Layout, weights: Weights) -> Value:
        """What the unit's place adds to the addresses of its elements."""
        return self._weighted_sum([weights.get(bit, 0) if bit else 0 for bit in layout.units])

    @staticmethod
    def register_offsets(layout: Layout, weights: Weights) -> list[int]:
        """What each register's number adds to the address of its element."""
        parts = [0]
        for bit in layout.registers:
            parts += [part + weights.get(bit, 0) for part in parts]
        return parts

    def addresses(self, layout: Layout, weights: Weights, start: Value | int = 0) -> list[Value]:
        base = self.b.op("add", self.unit_offset(layout, weights), start)
        return [self.b.op("add", base, part) for part in self.register_offsets(layout, weights)]

    def coordinates(self, layout: Layout, axis: int) -> list[Value]:
        return self.addresses(layout, coordinate_along(axis))

    def barrier(self) -> None:
        if self.barrier_units:
            self.b.emit("partial_barrier", units=self.barrier_units)
        elif self.unit_bits:
            self.b.emit("barrier", scope="cube")
        self.unsynchronised = []

    def scratch(self, dtype: DType, size: int, exact: bool = False) -> Scratch:
        """Shared memory for one exchange. It reuses the memory of earlier exchanges.

        Unless `exact`, narrow items are widened where storing one would take atomics.
        """
        if dtype is BOOL or (dtype.bits < 32 and not (exact or self.target.has("pointers"))):
            dtype = TYPES["f32" if dtype.is_float else "i32"]
        buffer = self._scratch.setdefault(
            dtype, Buffer("scratch", "shared", dtype, 0, alignment=WIDE_ACCESS, written=True)
        )
        size = round_up(size, WIDE_ACCESS // dtype.itemsize)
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
        """The same elements in another layout, which may also broadcast them.

        If each unit already has all that it needs, this only picks among its registers.
        """
        wanted = new.within(old.bits)
        if all(bit in (None, other) for bit, other in zip(old.units, wanted.units, strict=True)):
            picks = [(n, bit) for n, bit in enumerate(wanted.units) if bit in old.registers]
            return [self._selected(values, old, new.ones(r), picks) for r in range(new.size)]
        found = self._through_shared(values, old, wanted)
        return [found[wanted.register(new.ones(r))] for r in range(new.size)]

    def from_owners(self, values: Sequence[Value], layout: Layout) -> list[Value]:
        """Gives the units that hold copies what the owner of each element has."""
        return self._through_shared(values, layout, layout)

    def _selected(
        self,
        values: Sequence[Value],
        layout: Layout,
        ones: frozenset[Bit],
        picks: Sequence[tuple[int, Bit | None]],
    ) -> Value:
        """The register that has `ones`, and each bit of `picks` that the unit's position sets."""
        if not picks:
            return values[layout.register(ones)]
        (n, bit), rest = picks[0], picks[1:]
        assert bit is not None
        return self.b.op(
            "select",
            self.has_bit(n),
            self._selected(values, layout, ones | {bit}, rest),
            self._selected(values, layout, ones, rest),
        )

    def _through_shared(self, values: Sequence[Value], old: Layout, new: Layout) -> list[Value]:
        # A tile that is over the budget goes in rounds, each with one value of some coordinate
        # bits. Bits that lie in registers are preferred, as every unit then works in every round.
        dtype, owns, bits = values[0].type, self.owns(old), old.bits
        spare = sorted(bits[::-1], key=lambda bit: -(bit in old.registers) - (bit in new.registers))
        rounds = spare[: max(len(bits) + 1 - self._items_per_round(dtype).bit_length(), 0)]
        # The gap is against bank conflicts.
        weights, size = dense_weights([bit for bit in bits if bit not in rounds], row_gap=1)
        scratch = self.scratch(dtype, size)
        found: list[Value] = [undefined(dtype)] * new.size
        for number in range(1 << len(rounds)):
            with self.writing_scratch():
                for r, at, now in self.registers_in_round(old, weights, rounds, number):
                    scratch.write(at, values[r], self.b.op("and", owns, now))
            for r, at, now in self.registers_in_round(new, weights, rounds, number):
                found[r] = self.b.op("select", now, scratch.read(at, dtype), found[r])
        return found

    def _items_per_round(self, dtype: DType) -> int:
        """How many items one exchange should keep to."""
        return self.scratch_budget // max(dtype.itemsize, 4) // self.instances

    def registers_in_round(
        self, layout: Layout, weights: Weights, bits: Sequence[Bit], number: int
    ) -> Iterator[tuple[int, Value, Value]]:
        """The registers whose elements may have `number` in these `bits` of their coordinates.

        Each comes with its address, and with the condition that it does so in this unit.
        """
        ones = {bit for n, bit in enumerate(bits) if number >> n & 1}
        own = [(self.has_bit(n), bit in ones) for n, bit in enumerate(layout.units) if bit in bits]
        now = self.b.all([has if wanted else self.b.op("not", has) for has, wanted in own])
        for r, at in enumerate(self.addresses(layout, weights)):
            if layout.ones(r).intersection(bits) == ones.intersection(layout.registers):
                yield r, at, now

    @contextmanager
    def writing_scratch(self) -> Iterator[None]:
        """Around writes to scratch memory: earlier reads are over, and later ones see them."""
        self.barrier()
        yield
        self.barrier()

    def shuffled(self, values: Sequence[Value], bit: int) -> list[Value]:
        """The values of the lane that differs from this one in one bit."""
        lane = self.b.op("xor", self.b.op("register", kind="lane"), const(i32, 1 << bit))
        return [self.b.emit("plane_shuffle", [value, lane], [value.type])[0] for value in values]

    def partners(self, values: Sequence[Value], bits: Sequence[int]) -> list[list[Value]]:
        """The values of every unit whose position differs from this one's only in these bits."""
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
            self._weighted_sum(everyone),
            self._weighted_sum([w * (n not in bits) for n, w in enumerate(everyone)]),
        )
        steps = [
            sum((p >> n & 1) << bit for n, bit in enumerate(bits)) for p in range(1 << len(bits))
        ]
        found = [list(values) for _ in steps]
        for dtype, members in by_type.items():
            most = max(self.scratch_budget // 16 // self.grid.units, 1)
            for batch in (members[n : n + most] for n in range(0, len(members), most)):
                scratch = self.scratch(dtype, len(batch) * count)
                with self.writing_scratch():
                    for row, n in enumerate(batch):
                        scratch.write(b.op("add", own, row * count), values[n])
                for (row, n), (p, step) in itertools.product(enumerate(batch), enumerate(steps)):
                    found[p][n] = scratch.read(b.op("add", first, row * count + step), dtype)
        return found


class Scratch:
    """One group's part of the scratch buffer."""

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
