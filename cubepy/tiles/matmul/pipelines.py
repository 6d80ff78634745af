"""Fetches the operands of a loop's products some trips before they are used.

    loop:                          start the copies for trips 0 and 1
        a = tile_load ...          loop:
        acc = tile_mma a, ...  ->      wait for this trip's copies; barrier
                                       start those for the trip after next
                                       multiply

Where the device cannot copy in the background, the next trip's tile waits in registers. So does
a tile that the kernel changes before it multiplies.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cubepy.ir.nodes import TRUE, Op, Value, const
from cubepy.ir.types import i64
from cubepy.tiles.engine import LoopWatcher
from cubepy.tiles.matmul.feeds import EarlyLoad, Feed, settle
from cubepy.tiles.matmul.lookahead import Lookahead
from cubepy.tiles.windows import Window, window_of
from cubepy.transforms.positions import logical_position

if TYPE_CHECKING:
    from cubepy.tiles.lower import Lowering


class _Ahead(LoopWatcher):
    def __init__(self, lowering: Lowering, lookahead: Lookahead) -> None:
        self.lowering, self.units, self.b = lowering, lowering.units, lowering.b
        self.lookahead = lookahead
        self.state = lookahead.start(self._outer)

    def _outer(self, value: Value) -> Value:
        lowering = self.lowering
        if op := value.made_by("position"):
            return logical_position(self.b, lowering.function.grid, op, lowering.index)
        return lowering.scalar(value)

    def advance(self, number: Value) -> list[tuple[Value, Window]]:
        """For each load, whether that trip makes it, and from where."""
        requests, self.state = self.lookahead.advance(self.b, self._outer, number, self.state)
        return [
            (wanted, window_of(self.b, load.attrs["shape"], operands))
            for load, (wanted, operands) in zip(self.lookahead.loads, requests, strict=True)
        ]


class Pipeline(_Ahead):
    """Each feed has a ring of `stages` slots. Trip n reads slot n % stages."""

    def __init__(
        self, lowering: Lowering, lookahead: Lookahead, feeds: Sequence[Feed], stages: int
    ) -> None:
        super().__init__(lowering, lookahead)
        self.feeds, self.stages = feeds, stages
        self._waiting: list[list[Value]] = []

    def _slot(self, number: Value) -> Value:
        return self.b.op("mod", number, self.stages)

    def _start(self, number: Value) -> None:
        self._waiting = []
        for feed, (wanted, window) in zip(self.feeds, self.advance(number), strict=True):
            start = functools.partial(feed.start, self.units, window, self._slot(number))
            self._waiting.append(self.b.if_(wanted, start, feed.unstarted))
        if any(feed.is_async for feed in self.feeds):
            self.b.emit("commit_copies")

    def _finish(self, number: Value) -> None:
        for feed, values in zip(self.feeds, self._waiting, strict=True):
            feed.finish(self.units, values, self._slot(number))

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
        settle(self.units, self.feeds, self.stages - 2)
        for feed in self.feeds:
            feed.slot = self._slot(number)
        self._start(self.b.op("add", number, self.stages - 1))

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        self._finish(self.b.op("add", number, self.stages - 1))
        return self.state


class Prefetch(_Ahead):
    """Each trip hands the next its tiles, in registers. `user` is the product that they are for."""

    def __init__(self, lowering: Lowering, lookahead: Lookahead, user: Op) -> None:
        super().__init__(lowering, lookahead)
        target, layout = self.units.target, lowering.layout
        self._loads = [EarlyLoad(load, layout(load.result), target) for load in lookahead.loads]
        self._late = user in lookahead.body.ops
        self._next: Value | None = None  # the number of the trip whose loads are yet to start
        self._tiles: list[Value] = []

    def _load(self, number: Value) -> None:
        self._tiles = []
        for load, (wanted, window) in zip(self._loads, self.advance(number), strict=True):
            start = functools.partial(load.start, self.units, window)
            self._tiles += self.b.if_(wanted, start, load.unstarted)

    def enter(self) -> list[Value]:
        self._load(const(i64, 0))
        return self._tiles + self.state

    def begin_trip(self, number: Value, carried: Sequence[Value]) -> None:
        values = iter(carried)
        for early in self._loads:
            own = list(itertools.islice(values, early.count))
            self.lowering.held[early.load.result] = early.finish(self.units, own)
        self.state, self._next = list(values), self.b.op("add", number, 1)
        if not self._late:
            self.start()

    def start(self) -> None:
        """Best called once the present tiles have left their registers."""
        if self._next:
            self._load(self._next)
            self._next = None

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        return self._tiles + self.state


class Together(LoopWatcher):
    def __init__(self, watchers: Sequence[LoopWatcher]) -> None:
        self._watchers = watchers
        self._shares: list[slice] = []  # of the carried values

    def enter(self) -> list[Value]:
        carried: list[Value] = []
        for watcher in self._watchers:
            own = watcher.enter()
            self._shares.append(slice(len(carried), len(carried) + len(own)))
            carried += own
        return carried

    def begin_trip(self, number: Value, carried: Sequence[Value]) -> None:
        for watcher, share in zip(self._watchers, self._shares, strict=True):
            watcher.begin_trip(number, carried[share])

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        pairs = zip(self._watchers, self._shares, strict=True)
        return [x for watcher, share in pairs for x in watcher.end_trip(number, carried[share])]
