"""Fetches the operands of a loop's products some trips before they are used.

    loop:                          start the copies for trips 0 and 1
        a = tile_load ...          loop:
        acc = tile_mma a, ...  ->      wait for this trip's copies; barrier
                                       start those for the trip after next
                                       multiply

Where the device has no asynchronous copy, the next trip's tile is loaded into registers instead.
So is a tile that the kernel changes before it multiplies, as in `(2 * a) @ b`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from cubepy.ir.nodes import TRUE, Op, Value, const
from cubepy.ir.types import i64
from cubepy.tiles.core.global_memory import window_of
from cubepy.tiles.core.lowering import TileLowering
from cubepy.tiles.core.matmul_interface import LoopHooks
from cubepy.tiles.matmul.lookahead import Lookahead, Request
from cubepy.tiles.matmul.staging import RegisterLoad, StagedOperand, wait_for_operands
from cubepy.transforms.positions import logical_position


class _LookaheadHooks(LoopHooks):
    def __init__(self, lowering: TileLowering, lookahead: Lookahead) -> None:
        self.lowering, self.units, self.b = lowering, lowering.units, lowering.b
        self.lookahead = lookahead
        self.state = lookahead.start(self._outer)

    def _outer(self, value: Value) -> Value:
        lowering = self.lowering
        if op := value.made_by("position"):
            return logical_position(self.b, lowering.function.grid, op, lowering.index)
        return lowering.scalar(value)

    def advance(self, number: Value) -> list[Request]:
        requests, self.state = self.lookahead.advance(self.b, self._outer, number, self.state)
        return requests


class SharedPipeline(_LookaheadHooks):
    """Each operand has `stages` buffers in shared memory. Trip n reads buffer n % stages."""

    def __init__(
        self,
        lowering: TileLowering,
        lookahead: Lookahead,
        staged: Sequence[StagedOperand],
        stages: int,
    ) -> None:
        super().__init__(lowering, lookahead)
        self.staged, self.stages = staged, stages
        self.waits_at_end = False  # for an earlier copy, in case the loop makes no trips
        self._waiting: list[list[Value]] = []

    def _stage(self, number: Value) -> Value:
        return self.b.op("mod", number, self.stages)

    def _start(self, number: Value) -> None:
        self._waiting = []
        pairs = zip(self.staged, self.advance(number), strict=True)
        located = [(x, wanted, x.locate(self.b, scalars)) for x, (wanted, scalars) in pairs]
        for operand, wanted, place in located:
            self._waiting.append(operand.start_if(wanted, self.units, place, self._stage(number)))
        if any(operand.is_async for operand in self.staged):
            self.b.emit("commit_copies")

    def _finish(self, number: Value) -> None:
        for operand, values in zip(self.staged, self._waiting, strict=True):
            operand.finish(self.units, values, self._stage(number))

    def enter(self) -> list[Value]:
        self.units.barrier()  # an earlier run of the loop may still be reading

        def fill(number: Value, state: list[Value]) -> list[Value]:
            self.state = state
            self._start(number)
            self._finish(number)
            return [TRUE, *self.state]

        return self.b.loop(const(i64, self.stages - 1), self.state, fill)

    def begin_trip(self, number: Value, carried: Sequence[Value]) -> None:
        self.state = list(carried)
        wait_for_operands(self.units, self.staged, self.stages - 2)
        for operand in self.staged:
            operand.stage = self._stage(number)
        self._start(self.b.op("add", number, self.stages - 1))

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        self._finish(self.b.op("add", number, self.stages - 1))
        return self.state

    def leave(self, carried: Sequence[Value]) -> None:
        if self.waits_at_end:
            self.b.emit("wait_copies", pending=0)


class CarriedPipeline(SharedPipeline):
    """Each trip stores the tiles that the last one loaded, loads the next, and then multiplies.

    The tiles wait in registers from one trip to the next, so one stage is enough, at the cost of a
    second barrier. And no compiler can move the stores ahead of the products that hide the loads.
    """

    def _carried(self) -> list[Value]:
        return [*itertools.chain(*self._waiting), *self.state]

    def enter(self) -> list[Value]:
        self.units.barrier()  # an earlier run of the loop may still be reading
        self._start(const(i64, 0))
        return self._carried()

    def begin_trip(self, number: Value, carried: Sequence[Value]) -> None:
        values = iter(carried)
        self._waiting = [list(itertools.islice(values, len(own))) for own in self._waiting]
        self.state = list(values)
        if self.stages == 1:
            self.units.barrier()
        self._finish(number)
        self.units.barrier()
        for operand in self.staged:
            operand.stage = self._stage(number)
        self._start(self.b.op("add", number, 1))

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        return self._carried()


class RegisterPrefetch(_LookaheadHooks):
    """Each trip loads the next trip's tiles into registers. `user` is the product they are for."""

    def __init__(self, lowering: TileLowering, lookahead: Lookahead, user: Op) -> None:
        super().__init__(lowering, lookahead)
        target, layout = self.units.target, lowering.layout
        self._loads = [RegisterLoad(load, layout(load.result), target) for load in lookahead.loads]
        self._late = user in lookahead.body.ops
        self._next: Value | None = None  # the number of the trip whose loads are yet to start
        self._tiles: list[Value] = []

    def _load(self, number: Value) -> None:
        self._tiles = []
        for load, (wanted, scalars) in zip(self._loads, self.advance(number), strict=True):
            window = window_of(self.b, load.load.attrs["shape"], scalars)
            start = functools.partial(load.start, self.units, window)
            self._tiles += self.b.if_(wanted, start, load.placeholders)

    def enter(self) -> list[Value]:
        self._load(const(i64, 0))
        return self._tiles + self.state

    def begin_trip(self, number: Value, carried: Sequence[Value]) -> None:
        values = iter(carried)
        for early in self._loads:
            own = list(itertools.islice(values, early.count))
            self.lowering.registers[early.load.result] = early.finish(self.units, own)
        self.state, self._next = list(values), self.b.op("add", number, 1)
        if not self._late:
            self.start()

    def start(self) -> None:
        """Starts the next trip's loads. It is best called once this trip's registers are free."""
        if self._next:
            self._load(self._next)
            self._next = None

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        return self._tiles + self.state


class CombinedHooks(LoopHooks):
    """Runs several hooks on one loop, each with its own carried values."""

    def __init__(self, parts: Sequence[LoopHooks]) -> None:
        self._parts = parts
        self._shares: list[slice] = []  # of the carried values

    def enter(self) -> list[Value]:
        carried: list[Value] = []
        for hooks in self._parts:
            own = hooks.enter()
            self._shares.append(slice(len(carried), len(carried) + len(own)))
            carried += own
        return carried

    def begin_trip(self, number: Value, carried: Sequence[Value]) -> None:
        for hooks, share in zip(self._parts, self._shares, strict=True):
            hooks.begin_trip(number, carried[share])

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        pairs = zip(self._parts, self._shares, strict=True)
        return [x for hooks, share in pairs for x in hooks.end_trip(number, carried[share])]
