"""Interprets Hopper's asynchronous operations for one cube: the TMA, mbarriers and `wgmma`.

Background work starts as early as it may and ends as late, so that a missing wait is detected. A
plane that waits at an mbarrier does not block the interpreter: its later asynchronous operations
are queued until the barrier's phase ends.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cubepy.ir.facts import Slot
from cubepy.ir.nodes import Buffer, Op
from cubepy.ir.types import DType
from cubepy.ir.warpgroups import GROUP_ROWS, GROUP_UNITS, Panels, Wgmma, swizzle_mask
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.debug import matrices
from cubepy.runtime.debug.findings import Findings
from cubepy.runtime.debug.memory import Memory
from cubepy.runtime.debug.units import PLANE, Batch, Numbers, Units

_PIECE = 16  # bytes; the swizzle keeps them together
_Step = Callable[[], bool | None]  # False if it cannot be taken yet


class _Unfinished(NamedTuple):
    """A product's sum, which only another product or a wait can take."""

    value: Numbers


@dataclass
class _Barrier:
    arrivals: int
    arrived: int = 0
    bytes: int = 0  # that are expected, and not on their way
    parity: int = 0
    copies: list[tuple[Buffer, NDArray]] = field(default_factory=list)  # that end with this phase


def _swizzled(addresses: NDArray, width: int) -> NDArray:
    moved: NDArray = addresses ^ (addresses >> 3 & swizzle_mask(width))
    return moved


class AsyncHardware:
    """A public method that is named after an IR operation runs it."""

    def __init__(
        self, batch: Batch, memory: Memory, findings: Findings, numbers: Mapping[Slot, Any]
    ) -> None:
        self._batch, self._memory, self._findings = batch, memory, findings
        self._numbers = numbers
        self._barriers: dict[int, _Barrier] = {}
        self._queued: dict[int, deque[tuple[Op, _Step]]] = defaultdict(deque)  # by plane
        self._reading = deque[set[int]]()  # the pieces of each unfinished product
        self._stages: Buffer | None = None  # that they read
        self._copies: dict[int, list[tuple[Buffer, NDArray]]] = defaultdict(list)  # by plane
        self._stores: dict[int, deque[_Step]] = defaultdict(deque)  # by unit

    def inline_ptx(self, op: Op, *_: Any) -> list[Any]:
        """Only the instructions that order kernels. Here one never overlaps another."""
        if not op.attrs["code"].startswith("griddepcontrol."):
            raise NotImplementedError("the interpreter cannot run inline PTX")
        return []

    def _enqueue(self, op: Op, unit: int, step: _Step) -> None:
        """Queues a step behind the plane's earlier ones, then runs every step that can now run."""
        self._queued[unit // PLANE].append((op, step))
        moving = True
        while moving:
            moving = False
            for queue in self._queued.values():
                while queue and queue[0][1]() is not False:
                    moving = bool(queue.popleft())

    def _each(self, units: Units | None, *numbers: Numbers) -> list[tuple[int, ...]]:
        columns = [units.index, *map(units.take, numbers)] if units else []
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def _require_running(self, planes: Sequence[int]) -> None:
        for plane in planes:
            if queue := self._queued[plane]:
                self._findings.report("deadlock", (f"plane {plane} waits for ever", queue[0][0]))

    def finish(self) -> None:
        self._require_running(list(self._queued))
        if self._reading or any(self._stores.values()):
            self._findings.report("a cube ended while its products or stores were running")

    def mbarrier_init(self, op: Op, units: Units, index: Numbers) -> None:
        self._barriers[int(index)] = _Barrier(op.attrs["arrivals"])

    def mbarrier_arrive(self, op: Op, units: Units, index: Numbers, mask: Numbers) -> None:
        for unit, at in self._each(units.where(mask), index):
            arrive = functools.partial(self._change, self._barriers[at], 1, op.attrs["bytes"])
            self._enqueue(op, unit, arrive)

    def _change(self, barrier: _Barrier, arrivals: int, expected: int) -> None:
        barrier.arrived += arrivals
        barrier.bytes += expected
        if barrier.arrived == barrier.arrivals and not barrier.bytes:
            barrier.arrived, barrier.parity = 0, 1 - barrier.parity

    def mbarrier_wait(self, op: Op, units: Units, index: Numbers, parity: Numbers) -> None:
        def passes(barrier: _Barrier, parity: int) -> bool:
            while barrier.parity != parity and barrier.copies:
                buffer, pieces = barrier.copies.pop()
                self._arrived(buffer)[pieces] = True
            return barrier.parity != parity

        waits = {(u // PLANE, *rest) for u, *rest in self._each(units, index, parity)}
        for plane, at, wanted in waits:
            self._enqueue(op, plane * PLANE, functools.partial(passes, self._barriers[at], wanted))

    def _box(self, op: Op, buffer: Buffer, corner: Sequence[int]) -> NDArray:
        """The index of each item in the part of the box that is within the map's bounds."""
        described, storage = op.attrs["map"], self._memory.storage[buffer]
        tensor, size = storage.tensor, described.type.itemsize
        assert tensor is not None
        offset, lengths, steps = 0, tensor.shape, tensor.strides
        if described.view:
            offset, lengths, steps = described.view.in_launch(lambda x: int(self._numbers[x]))
        shape, strides = ([x[axis] for axis in described.axes] for x in (lengths, steps))
        starts = storage.address + (offset + corner[0]) * size, *(s * size for s in strides[1:])
        if offset < 0 or any(x % _PIECE or x < 0 for x in starts):
            self._findings.report(f"the TMA cannot take `{buffer.name}`")
        if op.name == "tma_store" and shape[0] * size % _PIECE:
            self._findings.report(f"the TMA writes past the rows of `{buffer.name}`")
        sizes = *described.box, *[1] * (len(corner) - 2)
        along = [
            np.arange(at, min(at + n, length)) * (stride * size)  # it wraps, as addresses do
            for at, n, length, stride in zip(corner, sizes, shape, strides, strict=True)
        ]
        if not all(map(len, along)):
            return np.zeros((0, 0), np.int64)
        indexes: NDArray = offset + (sum(along[2:]) + along[1][:, None] + along[0]) // size
        if indexes.min() < 0 or indexes.max() >= len(storage.view(described.type)):
            self._findings.report(f"the TMA is given a view that leaves `{buffer.name}`")
            return indexes[:0]
        return indexes

    def _begin_write(self, op: Op, pieces: NDArray) -> None:
        if any(not reading.isdisjoint(pieces.tolist()) for reading in self._reading):
            self._findings.report("a copy overwrites what a product reads", ("it is", op))

    def check_store(self, op: Op, units: Units, index: Numbers) -> None:
        """For an ordinary store, which must not change a factor of a running product."""
        if op.buffer is self._stages:
            self._begin_write(op, units.take(index) * op.args[2].type.itemsize // _PIECE)

    def copy_to_stage(self, op: Op, units: Units, index: Numbers, items: Sequence[Numbers]) -> None:
        """Writes what a `copy_async` has read. It arrives with the next `arrive_after_copies`."""
        dtype, planes = op.attrs["type"], units.take(self._batch.plane)
        places, rows = units.take(index), np.stack([*map(units.take, items)], axis=1)

        def copy(plane: int) -> None:
            own = places[planes == plane]
            self._begin_write(op, pieces := own * dtype.itemsize // _PIECE)
            self._arrived(op.buffer)[pieces] = False
            self._view(op.buffer, dtype)[own[:, None] + range(len(items))] = rows[planes == plane]
            self._copies[plane].append((op.buffer, pieces))

        for plane in np.unique(planes).tolist():
            self._enqueue(op, plane * PLANE, functools.partial(copy, plane))

    def arrive_after_copies(self, op: Op, units: Units, index: Numbers) -> None:
        def arrive(plane: int, barrier: _Barrier, count: int) -> None:
            barrier.copies += self._copies.pop(plane, [])
            self._change(barrier, count, 0)

        counts = Counter((unit // PLANE, at) for unit, at in self._each(units, index))
        for (plane, at), count in counts.items():
            step = functools.partial(arrive, plane, self._barriers[at], count)
            self._enqueue(op, plane * PLANE, step)

    def _panel(self, op: Op, start: int) -> NDArray:
        """The address of each item of a box."""
        described = op.attrs["map"]
        size = described.box[1] * described.width
        addresses = np.arange(start, start + size, described.type.itemsize)
        return _swizzled(addresses, described.width).reshape(described.box[::-1])

    def tma_load(self, op: Op, units: Units, *numbers: Numbers) -> None:
        def copy(start: int, at: int, *corner: int) -> None:
            dtype, addresses = op.attrs["map"].type, self._panel(op, start)
            self._begin_write(op, pieces := np.unique(addresses // _PIECE))
            self._arrived(op.buffer)[pieces] = False
            shared, inside = self._view(op.buffer, dtype), self._box(op, op.attrs["source"], corner)
            shared[addresses // dtype.itemsize] = 0
            places = addresses[: len(inside), : inside.shape[1]] // dtype.itemsize
            shared[places] = self._view(op.attrs["source"], dtype)[inside]
            self._barriers[at].copies.append((op.buffer, pieces))
            self._change(self._barriers[at], 0, -pieces.size * _PIECE)

        for unit, *rest in self._each(units, *numbers):
            self._enqueue(op, unit, functools.partial(copy, *rest))

    def tma_store(self, op: Op, units: Units, start: Numbers, mask: Numbers, *at: Numbers) -> None:
        def copy(start: int, *corner: int) -> None:
            dtype, inside = op.attrs["map"].type, self._box(op, op.buffer, corner)
            addresses = self._panel(op, start)[: len(inside), : inside.shape[1]]
            shared = self._view(op.attrs["source"], dtype)
            self._view(op.buffer, dtype)[inside] = shared[addresses // dtype.itemsize]

        for unit, *rest in self._each(units.where(mask), start, *at):
            self._stores[unit].append(functools.partial(copy, *rest))

    def wait_tma_stores(self, op: Op, units: Units) -> None:
        for unit, stores in self._stores.items():
            while units.mask[unit] and len(stores) > op.attrs["pending"]:
                stores.popleft()()

    def _arrived(self, buffer: Buffer) -> NDArray:
        """By piece, whether it can be read."""
        storage = self._memory.storage[buffer]
        assert storage.initialised is not None
        return storage.initialised.reshape(-1, _PIECE // storage.cell)

    def _view(self, buffer: Buffer, dtype: DType) -> NDArray:
        return self._memory.storage[buffer].view(dtype)

    def _factor(self, op: Op, side: int, start: int, pieces: set[int]) -> NDArray:
        """As rows along the summed axis. Like the hardware, it goes step by step."""
        how: Wgmma = op.attrs["product"]
        panels: Panels = (how.left, how.right)[side] or how.right
        dtype = how.step[side]
        assert isinstance(dtype, DType)
        across, along = np.indices((how.columns if side else GROUP_ROWS, how.step.depth))
        row, item = (across, along) if panels.along_depth else (along, across)
        first = start + panels.place(row, item * dtype.itemsize)
        steps = [first + how.advance(panels, n) for n in range(how.steps)]
        addresses = _swizzled(np.hstack(steps), panels.width)
        pieces.update(np.unique(addresses // _PIECE).tolist())
        return matrices.as_factor(self._view(op.buffer, dtype)[addresses // dtype.itemsize])

    def wgmma(self, op: Op, units: Units, *args: Numbers) -> list[Numbers]:
        how: Wgmma = op.attrs["product"]
        batch, step, pieces = self._batch, how.step, set[int]()
        self._require_running(np.unique(units.take(batch.plane)).tolist())
        words, sums = args[2:][: how.left_words], _finished(args[2 + how.left_words :])
        each = step.words(step.left)
        left = np.zeros((batch.planes, 16, how.steps * step.depth))
        for n in range(0, len(words), each):
            fragments = matrices.factor(batch, step.left, step.left_type, words[n : n + each])
            left[:, :, n // each * step.depth :][:, :, : step.depth] = fragments
        products = np.zeros((batch.planes, 16, how.columns))
        for unit, *starts in self._each(units, *args[:2])[::GROUP_UNITS]:
            planes = slice(unit // PLANE, (unit + GROUP_UNITS) // PLANE)
            if how.left:
                left[planes] = self._factor(op, 0, starts[0], pieces).reshape(left[planes].shape)
            products[planes] = left[planes] @ self._factor(op, 1, starts[1], pieces).T
        if not self._arrived(op.buffer)[list(pieces)].all():
            self._findings.report("a product reads a tile that has not arrived", ("it is", op))
        self._reading.append(pieces)
        self._stages = op.buffer
        rows, columns = (part[batch.lane] for part in matrices.coordinates(step.result))
        found = []
        for n in range(how.columns // 2):
            total = products[batch.plane, rows[:, n % 4], columns[:, n % 4] + n // 4 * 8]
            total = total + sums[n] if sums else total
            found.append(_Unfinished(matrices.as_result(step, total)))
        return found

    def wait_wgmma(self, op: Op, units: Units, *sums: Numbers) -> list[Numbers]:
        while len(self._reading) > op.attrs["pending"]:
            self._reading.popleft()
        return _finished(sums)

    def elect(self, op: Op, units: Units) -> list[Numbers]:
        return [self._batch.lane == 0]


def _finished(sums: Sequence[Numbers]) -> list[Numbers]:
    return [x.value if isinstance(x, _Unfinished) else x for x in sums]
