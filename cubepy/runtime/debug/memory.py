"""Loads, stores and atomics for many units at once, and the checks on each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cubepy.errors import KernelIndexError
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import Buffer, Op
from cubepy.ir.ops import OPS
from cubepy.ir.types import DType
from cubepy.runtime.conversions import NDArray, bytes_at
from cubepy.runtime.debug.findings import Findings
from cubepy.runtime.debug.races import History, Ordering, Race, cell_size
from cubepy.runtime.debug.units import Batch, Numbers, Units
from cubepy.runtime.tensor import Tensor
from cubepy.support.arithmetic import ceil_div, round_up

_VERBS = {
    "read": "reads it",
    "write": "writes it",
    "atomic": "updates it atomically",
    "atomic read": "reads it atomically",
}


class Storage:
    """The bytes of one buffer: of all its copies, where each cube or unit has its own."""

    def __init__(self, buffer: Buffer, data: NDArray, size: int, cell: int) -> None:
        self.buffer, self.data, self.cell = buffer, data, cell
        self.size = size  # bytes of one copy
        self.origin = 0  # bytes before item 0, which negative strides reach
        self.address = 0  # of item 0
        self.owner: NDArray | None = None  # for each unit, which copy is its own
        self.history: History | None = None
        self.first_cell = 0  # in a history that overlapping arguments share
        self.initialised: NDArray | None = None  # by cell
        self.tensor: Tensor[Any] | None = None
        self._views: dict[DType, NDArray] = {}

    def view(self, dtype: DType) -> NDArray:
        if (found := self._views.get(dtype)) is None:
            whole = self.data[: self.data.size - self.data.size % dtype.itemsize]
            found = self._views[dtype] = whole.view(dtype.dtype)
        return found

    @property
    def pitch(self) -> int:
        return padded(self.size)

    def describe(self, byte: int) -> str:
        """The item that holds a byte of `data`."""
        buffer, tensor = self.buffer, self.tensor
        if tensor is None:
            item = byte % self.pitch // buffer.item.itemsize
            name = f" `{buffer.name}`" * (buffer.name != buffer.space)
            return f"item {item} of the {buffer.space} array{name}"
        if tensor.dtype.itemsize != buffer.item.itemsize:
            return f"item {(byte - self.origin) // buffer.item.itemsize} of `{buffer.name}`"
        rest, index = byte // buffer.item.itemsize, [0] * len(tensor.shape)
        for axis in sorted(range(len(index)), key=lambda a: -abs(tensor.strides[a])):
            length, stride = tensor.shape[axis], tensor.strides[axis]
            steps = min(rest // abs(stride), length - 1) if stride else 0
            rest -= steps * abs(stride)
            index[axis] = steps if stride >= 0 else length - 1 - steps
        return f"`{buffer.name}[{', '.join(map(str, index)) or '()'}]`"


def padded(size: int) -> int:
    return max(round_up(size, WIDE_ACCESS), WIDE_ACCESS)


def _bits(values: NDArray) -> NDArray:
    return values.view(f"u{values.itemsize}")


class Memory:
    """All the memory of one launch.

    `cells` gives each buffer's narrowest access, in bytes. Races are tracked in cells of that size.
    """

    def __init__(
        self,
        cells: Mapping[Buffer, int],
        tensors: Mapping[Buffer, Tensor[Any]],
        ordering: Ordering | None,
        findings: Findings,
    ) -> None:
        """With no `ordering`, there is one unit and nothing to race with."""
        self._cells, self._ordering, self._findings = cells, ordering, findings
        self.changes = 0  # grows whenever memory does not stay the same
        self.storage: dict[Buffer, Storage] = {}
        for buffer, cell in cells.items():
            if buffer.contents is not None:
                data = buffer.contents.view(np.uint8)
                self.storage[buffer] = Storage(buffer, data, data.size, cell)
        overlapping: list[Storage] = []
        reach = 0
        for buffer, tensor in sorted(tensors.items(), key=lambda pair: pair[1]._first):
            size = tensor._last - tensor._first
            data = bytes_at(tensor._first, size)
            storage = self.storage[buffer] = Storage(buffer, data, size, cells.get(buffer, 0))
            storage.tensor, storage.address = tensor, tensor._address
            storage.origin = tensor._address - tensor._first
            if tensor._first >= reach:
                self._watch(overlapping)
                overlapping = []
            overlapping.append(storage)
            reach = max(reach, tensor._last)
        self._watch(overlapping)

    def _watch(self, group: list[Storage]) -> None:
        """Gives a group of overlapping tensors one shared history, if any of them is written."""
        if self._ordering is None or not any(storage.buffer.written for storage in group):
            return
        starts = [s.address - s.origin - (group[0].address - group[0].origin) for s in group]
        cell = cell_size(*starts, *(storage.cell for storage in group))
        size = max(start + storage.size for start, storage in zip(starts, group, strict=True))
        history = History(ceil_div(size, cell), self._ordering)
        for start, storage in zip(starts, group, strict=True):
            storage.history, storage.cell, storage.first_cell = history, cell, start // cell

    def begin(self, batch: Batch) -> None:
        """Gives the batch's cubes and units their own memory."""
        self.batch = batch
        for buffer, cell in self._cells.items():
            if buffer.space not in ("shared", "local"):
                continue
            size, is_shared = buffer.bytes, buffer.space == "shared"
            data = np.zeros(padded(size) * (batch.cubes if is_shared else batch.size), np.uint8)
            storage = self.storage[buffer] = Storage(buffer, data, size, cell or 1)
            storage.address = buffer.alignment
            storage.owner = batch.cube if is_shared else batch.everyone.index
            storage.initialised = np.zeros(data.size // storage.cell, bool)
            if is_shared and self._ordering and batch.cube_size > 1:
                storage.history = History(storage.initialised.size, self._ordering)

    def load(self, op: Op, buffer: Buffer, dtype: DType, units: Units, index: Numbers) -> Numbers:
        storage = self.storage[buffer]
        view = storage.view(dtype)
        if not index.ndim and storage.owner is None and storage.history is None:
            if 0 <= (one := int(index) + storage.origin // dtype.itemsize) < view.size:
                return view[one]
        inside, places = self._places(op, storage, dtype, units, index)
        if inside is None:
            return dtype(0)
        self._observe(op, storage, dtype, "read", inside, places)
        if not index.ndim and storage.owner is None:
            return view[places[0]]
        return inside.spread(view[places])

    def store(self, op: Op, dtype: DType, units: Units, index: Numbers, value: Numbers) -> None:
        storage = self.storage[op.buffer]
        inside, places = self._places(op, storage, dtype, units, index)
        if inside is None:
            return
        view, values = storage.view(dtype), inside.take(value)
        changes = _bits(view[places]) != _bits(values)
        self._observe(op, storage, dtype, "write", inside, places, changes)
        view[places] = values
        self.changes += 1
        if storage.history is None or inside.count == 1:
            return
        if (lost := (_bits(view[places]) != _bits(values)).nonzero()[0]).size:
            winners = (places == places[lost[0]]) & (_bits(view[places]) == _bits(values))
            other = self.batch.id[inside.index[winners.argmax()]]
            self._report_race(
                storage.describe(places[lost[0]] * dtype.itemsize),
                (self.batch.id[inside.index[lost[0]]], "write", op),
                (other, "write", op),
            )

    def forget(self, buffer: Buffer, dtype: DType, units: Units, index: Numbers, op: Op) -> None:
        """Makes items unreadable until they are stored again."""
        storage = self.storage[buffer]
        _, places = self._places(op, storage, dtype, units, index)
        assert storage.initialised is not None
        storage.initialised[_cells(storage, dtype, places)] = False

    def atomic(
        self, op: Op, units: Units, index: Numbers, operands: list[Numbers], used: bool
    ) -> Numbers:
        """Units take their turns in order. `used` says that the kernel looks at the result."""
        storage, dtype, kind = self.storage[op.buffer], op.result.type, op.attrs["kind"]
        inside, places = self._places(op, storage, dtype, units, index)
        if inside is None:
            return dtype(0)
        access = "atomic read" if kind == "load" else "atomic"
        self._observe(op, storage, dtype, access, inside, places, reads=used or kind != "swap")
        if self._ordering:
            self._ordering.atomic(inside.index, releases=kind != "load", acquires=used)
        view, values = storage.view(dtype), [inside.take(operand) for operand in operands]
        old = view[places]
        if kind == "load":
            return inside.spread(old)
        before = old.copy()
        if not used and kind in OPS:
            ufunc: Any = OPS[kind].evaluate
            ufunc.at(view, places, values[0])
        else:
            for turn in _turns(places):
                old[turn] = found = view[places[turn]]
                view[places[turn]] = _updated(kind, found, *(value[turn] for value in values))
        self.changes += bool((_bits(view[places]) != _bits(before)).any())
        return inside.spread(old)

    def check_alignment(
        self, op: Op, buffer: Buffer, dtype: DType, units: Units, index: Numbers, count: int
    ) -> None:
        addresses = (
            self.storage[buffer].address + units.take(index).astype(np.int64) * dtype.itemsize
        )
        if (off := (addresses % (count * dtype.itemsize)).nonzero()[0]).size:
            unit = self.batch.name(self.batch.id[units.index[off[0]]])
            self._findings.report(
                f"an access to `{buffer.name}` is not aligned to {count * dtype.itemsize} bytes",
                (f"{unit} makes it at index {units.take(index)[off[0]]}", op),
            )

    def _places(
        self, op: Op, storage: Storage, dtype: DType, units: Units, index: Numbers
    ) -> tuple[Units | None, NDArray]:
        """The units that stay within the buffer, and where each goes in `storage.view(dtype)`."""
        index = np.add(index, storage.origin // dtype.itemsize, dtype=np.int64)
        length = storage.size // dtype.itemsize
        inside = units.where(within := index.view(np.uint64) < length)
        if inside is not units:
            # The kernel's own checks come first, so only code that has none gets here.
            stray = units.index[units.take(within).argmin()]
            where = f"\n{op.location.traceback()}" if op.location else ""
            error = KernelIndexError(
                f"offset {index[stray] if index.ndim else index} is out of bounds for "
                f"`{storage.buffer.name}`, which spans {length}, in kernel "
                f"{self._findings.kernel}{where}"
            )
            self._findings.fault(error, self.batch.name(self.batch.id[stray]))
        if inside is None:
            return None, np.zeros(0, np.int64)
        if storage.owner is not None:
            index = index + storage.owner * (storage.pitch // dtype.itemsize)
        return inside, inside.take(index)

    def _observe(
        self,
        op: Op,
        storage: Storage,
        dtype: DType,
        kind: str,
        units: Units,
        places: NDArray,
        changes: NDArray | None = None,
        reads: bool = True,
    ) -> None:
        """Checks an access for races and for uninitialised memory, and records it."""
        if self._findings.first or (storage.history is None and storage.initialised is None):
            return
        cells, index = _cells(storage, dtype, places), units.index
        if (each := dtype.itemsize // storage.cell) > 1:
            index = index.repeat(each)
            changes = None if changes is None else changes.repeat(each)
        if storage.history and self._ordering:
            self._ordering.tick(op)
            if race := storage.history.race(kind, cells, index, changes):
                item = storage.describe(places[race.at // each] * dtype.itemsize)
                self._report_race(
                    item, self._earlier(race), (self.batch.id[index[race.at]], kind, op)
                )
            storage.history.record(kind, cells, index)
        if storage.initialised is None:
            return
        if reads and kind != "write" and not (known := storage.initialised[cells]).all():
            at = known.argmin()
            item = storage.describe(places[at // each] * dtype.itemsize)
            hint = "store to it first"
            if storage.buffer.space == "shared":
                hint += "; if another unit does, put sync_cube() between the store and the read"
            self._findings.report(
                f"read of uninitialised memory: {item}",
                (f"{self.batch.name(self.batch.id[index[at]])} {_VERBS[kind]}", op),
                hint=hint,
            )
        if kind in ("write", "atomic"):
            storage.initialised[cells] = True

    def _earlier(self, race: Race) -> tuple[int, str, Op]:
        assert self._ordering is not None
        return race.who, race.kind, self._ordering.op_at(race.when)

    def _report_race(self, item: str, *accesses: tuple[int, str, Op]) -> None:
        (first, _, one), (second, _, other) = accesses
        if first // self.batch.cube_size == second // self.batch.cube_size:
            hint = "put sync_cube() between them, use atomics, or give each unit its own item"
        else:
            hint = "no barrier orders two cubes: use atomics, or two launches"
        if one.buffer.space == other.buffer.space == "global" and one.buffer is not other.buffer:
            item += f" (`{one.buffer.name}` and `{other.buffer.name}` overlap)"
        self._findings.report(
            f"data race on {item}",
            *((f"{self.batch.name(who)} {_VERBS[kind]}", op) for who, kind, op in accesses),
            hint=hint,
        )


def _cells(storage: Storage, dtype: DType, places: NDArray) -> NDArray:
    if (each := dtype.itemsize // storage.cell) > 1:
        places = (places[:, None] * each + np.arange(each)).ravel()
    return places + storage.first_cell if storage.first_cell else places


def _turns(places: NDArray) -> list[NDArray]:
    """Splits accesses into rounds, in none of which two share a place."""
    order = np.argsort(places, kind="stable")
    ranks = np.arange(places.size) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(ranks, kind="stable")], np.bincount(ranks).cumsum()[:-1])


def _updated(kind: str, old: NDArray, *operands: NDArray) -> Any:
    if kind == "cas":
        return np.where(_bits(old) == _bits(operands[0]), operands[1], old)
    if kind == "wide_add":
        return (old.astype(operands[0].dtype) + operands[0]).astype(old.dtype)
    evaluate: Any = None if kind == "swap" else OPS[kind].evaluate
    return evaluate(old, operands[0]) if evaluate else operands[0]
