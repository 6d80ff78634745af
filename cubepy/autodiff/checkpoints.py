"""Runs a loop backwards, in a fixed amount of a unit's own memory, however many trips it has.

The trips are cut into segments. Each segment, from the last, is run forwards to fill a short tape,
and then backwards. The state at its start is recomputed from a stack of checkpoints, which are
placed by Griewank's binomial rule. With 32 of each, 1,000 trips are run twice more, and 100,000
about four times.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Buffer, Value, const
from cubepy.ir.types import DType, f32, i32

Values = list[Value]
Advance = Callable[[Value, Values], Values]  # from a trip and its state, the next state
Retreat = Callable[[Value, Values, Values], Values]  # from those and the cotangents, the earlier

_MOST_SLOTS, _FEWEST_SLOTS = 32, 4  # of the tape, and again of the stack
_BYTES = 4096  # that each aims to stay within


class _Slots:
    """A local array of states."""

    def __init__(self, b: Builder, types: Sequence[DType], size: int) -> None:
        self.b, self.types = b, types
        self.buffers = [
            Buffer("saved", "local", dtype, size, alignment=WIDE_ACCESS, written=True)
            for dtype in types
        ]

    def put(self, slot: Value, state: Values, mask: Value = TRUE) -> None:
        for buffer, value in zip(self.buffers, state, strict=True):
            self.b.store(buffer, slot, value, mask)

    def get(self, slot: Value) -> Values:
        return [self.b.load(x, t, slot) for x, t in zip(self.buffers, self.types, strict=True)]


class Reversal:
    """`trips` are this unit's. All the units that must stay in step go through `longest`."""

    def __init__(
        self, b: Builder, trips: Value, longest: Value, advance: Advance, retreat: Retreat
    ) -> None:
        self.b, self.trips, self.longest = b, trips, longest
        self.advance, self.retreat = advance, retreat
        self.zero = const(trips.type, 0)

    def run(self, initial: Values, cotangents: Values, most: int | None = None) -> Values:
        """`most` is a bound on the trips, if one is known."""
        if not initial:
            return self._backwards(self.zero, self.longest, lambda _: [], cotangents)
        size = sum(value.type.itemsize for value in initial)
        self.length = min(max(_BYTES // size, _FEWEST_SLOTS), _MOST_SLOTS)
        self.length = 1 << self.length.bit_length() - 1
        if (most := integer(self.longest) or most) is not None and most <= 2 * self.length:
            return self._segment(self.zero, self.longest, max(most, 1), initial, cotangents)
        return self._segments(initial, cotangents)

    def _own(self, first: Value, count: Value) -> Value:
        """How many of these trips the unit makes."""
        if self.trips is self.longest:
            return count
        return self.b.op("min", count, self.b.op("sub", self.trips, first))

    def _backwards(
        self, first: Value, count: Value, state_at: Callable[[Value], Values], cotangents: Values
    ) -> Values:
        b = self.b

        def step(number: Value, later: Values) -> Values:
            slot = b.op("sub", b.op("sub", count, 1), number)
            trip = b.op("add", first, slot)
            is_made = TRUE if self.trips is self.longest else b.op("lt", trip, self.trips)
            earlier = b.if_(
                is_made, lambda: self.retreat(trip, state_at(slot), later), lambda: later
            )
            return [TRUE, *earlier]

        return b.loop(count, cotangents, step)

    def _segment(
        self, first: Value, count: Value, most: int, state: Values, cotangents: Values
    ) -> Values:
        b, tape = self.b, _Slots(self.b, [value.type for value in state], most)

        def record(slot: Value, now: Values) -> Values:
            tape.put(slot, now)
            return [TRUE, *self.advance(b.op("add", first, slot), now)]

        b.loop(self._own(first, count), state, record)
        return self._backwards(first, count, tape.get, cotangents)

    def _segments(self, initial: Values, cotangents: Values) -> Values:
        b, length = self.b, self.length
        count = b.ceil_div(b.op("max", self.longest, 0), length)
        # An entry is the number of a segment, and the state at its start.
        stack = _Slots(b, [value.type for value in (self.zero, *initial)], length)
        stack.put(const(i32, 0), [self.zero, *initial])

        def segment(number: Value, carried: Values) -> Values:
            wanted = b.op("sub", b.op("sub", count, 1), number)
            top, *entry = carried[0], *stack.get(carried[0])
            is_saved = b.op("eq", entry[0], wanted)
            top, _, *state = b.if_(
                is_saved,
                lambda: [b.op("sub", top, 1), *entry],
                lambda: b.loop(UNBOUNDED, [top, *entry], lambda _, x: self._leap(stack, wanted, x)),
            )
            first = b.op("mul", wanted, length)
            trips = b.op("min", b.op("sub", self.longest, first), length)
            return [TRUE, top, *self._segment(first, trips, length, state, carried[1:])]

        return b.loop(count, [const(i32, 0), *cotangents], segment)[1:]

    def _leap(self, stack: _Slots, wanted: Value, carried: Values) -> Values:
        """Runs towards the wanted segment, as far as the place for the next checkpoint."""
        b, (top, at, *state) = self.b, carried
        left, free = b.op("sub", wanted, at), b.op("sub", self.length - 1, top)
        step = b.op("select", b.op("eq", free, 0), left, _binomial_step(b, left, free))
        first = b.op("mul", at, self.length)
        state = b.loop(
            self._own(first, b.op("mul", step, self.length)),
            state,
            lambda n, now: [TRUE, *self.advance(b.op("add", first, n), now)],
        )
        at = b.op("add", at, step)
        goes_on = b.op("lt", at, wanted)
        top = b.op("add", top, b.cast(goes_on, i32))
        stack.put(top, [at, *state], goes_on)
        return [goes_on, top, at, *state]


def _binomial_step(b: Builder, left: Value, free: Value) -> Value:
    """With `s` checkpoints and `k` passes one can reverse `comb(s + k, k)` segments."""
    segments = b.op("add", b.cast(left, f32), 1)
    slots = b.op("add", b.cast(b.op("max", free, 1), f32), 1)

    def one_more_pass(_: Value, carried: Values) -> Values:
        passes = b.op("add", carried[0], 1)
        reach = b.op("div", b.op("mul", carried[1], b.op("add", slots, passes)), passes)
        return [b.op("lt", reach, segments), passes, reach]

    passes, _ = b.loop(UNBOUNDED, [const(f32, 0), const(f32, 1)], one_more_pass)
    step = b.op("div", b.op("mul", segments, passes), b.op("add", slots, passes))
    return b.op("min", b.op("max", b.cast(step, left.type), 1), left)
