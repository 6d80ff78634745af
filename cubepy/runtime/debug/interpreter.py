"""Runs IR for a batch of cubes at once, with a mask for the units that take each branch."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cubepy.codegen.interpreted import EXTENT, InterpretedProgram
from cubepy.ir.cooperative import CooperativeProduct
from cubepy.ir.facts import WIDE_ACCESS, Slot, Triple
from cubepy.ir.nodes import UNBOUNDED, Buffer, Const, Op, Region, Undefined, Value
from cubepy.ir.ops import OPS, synchronises_cube
from cubepy.ir.reports import Print
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.debug import breakpoints, matrices, overflow, planes
from cubepy.runtime.debug.findings import Findings, UndefinedBehavior
from cubepy.runtime.debug.memory import Memory
from cubepy.runtime.debug.races import Ordering
from cubepy.runtime.debug.units import PLANE, Batch, Numbers, Units
from cubepy.runtime.debug.warpgroups import AsyncHardware
from cubepy.runtime.tensor import Tensor

_BATCH_UNITS = 1 << 14
_BATCH_BYTES = 1 << 26
_TRIPS_BETWEEN_DEADLOCK_TESTS = 64
_SHARED_OVERHEAD = 16  # bytes of history for each byte of shared memory, roughly
# The same functions, but many times quicker on NumPy's scalars.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.invert: operator.invert,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
}


class Interpreter:
    """Analyses one program once, and then runs any number of launches of it."""

    def __init__(self, program: InterpretedProgram, marks_returns: bool) -> None:
        """`marks_returns` says that the IR has an `exit` at each `return`.

        Without those, a unit that misses a barrier may have returned, so that is not reported.
        """
        self.function, self.namespace = program.function, program.namespace
        self.marks_returns = marks_returns
        ops = list(self.function.walk())
        regions = [self.function.body, *(region for op in ops for region in op.regions)]
        self.used = {value for op in ops for value in op.args}
        self.used.update(value for region in regions for value in region.yields)
        self.constants: dict[Value, Numbers] = {
            value: value.type(value.value if isinstance(value, Const) else 0)
            for value in self.used
            if isinstance(value, Const | Undefined)
        }
        self.evaluators = {op: found for op in ops if (found := _evaluator(op))}
        self.cells: dict[Buffer, int] = {}  # each one's narrowest access in bytes: see `Memory`
        for op in ops:
            for buffer, size in _accesses(op):
                self.cells[buffer] = math.gcd(self.cells.get(buffer, 0), size)
        # Units can synchronise through an atomic only if they use its result.
        self.signals = any(op.name == "atomic" and op.result in self.used for op in ops)
        # Units that will return must do so before the others go past a barrier without them.
        self.else_first = {op for op in ops if op.name == "if" and _returns_in_else(op)}
        in_order = any(op.name in ("breakpoint", "wgmma") or self._may_wait(op) for op in ops)
        self.batch_cubes = 1 if in_order else self._cubes_that_fit(len(ops))

    def _may_wait(self, op: Op) -> bool:
        """Whether it is a loop that can wait for another unit, which must then be free to run."""
        return (
            op.name == "loop"
            and op.args[0] is UNBOUNDED
            and any(inner.name == "atomic" and inner.result in self.used for inner in op.walk())
        )

    def _cubes_that_fit(self, values: int) -> int:
        local, shared = (
            sum(buffer.bytes for buffer in self.cells if buffer.space == space)
            for space in ("local", "shared")
        )
        units = self.function.grid.units
        each = units * (8 * values + 2 * local) + _SHARED_OVERHEAD * shared + 1
        return max(min(_BATCH_UNITS // units, _BATCH_BYTES // each), 1)

    def launch(
        self, count: Triple, tensors: Mapping[Buffer, Tensor[Any]], numbers: Mapping[Slot, Any]
    ) -> Exception | None:
        """Runs every cube, and gives the first thing that went wrong."""
        grid, cubes = self.function.grid, math.prod(count)
        findings = Findings(self.function.name)
        ordering = Ordering(cubes * grid.units, grid.units, self.signals)
        memory = Memory(self.cells, tensors, ordering if cubes * grid.units > 1 else None, findings)
        with np.errstate(all="ignore"):
            for first in range(0, cubes, self.batch_cubes):
                batch = Batch(count, grid.dim, first, min(self.batch_cubes, cubes - first))
                ordering.begin(batch)
                memory.begin(batch)
                _Run(self, batch, memory, ordering, findings, numbers).kernel()
        return findings.outcome()


def _evaluator(op: Op) -> Callable[..., Any] | None:
    info = OPS[op.name]
    if info.evaluate and "R" in info.results:
        return functools.partial(info.evaluate, op.result.type)
    if info.evaluate and not op.args[0].type.is_float:
        return _OPERATORS.get(info.evaluate, info.evaluate)
    return info.evaluate


def _accesses(op: Op) -> Iterator[tuple[Buffer, int]]:
    """Each buffer that the operation touches, with the size of the access in bytes."""
    if op.name == "copy_async":
        yield from ((op.attrs[end], op.attrs["type"].itemsize) for end in ("buffer", "source"))
    elif op.name == "load_matrices":
        yield op.buffer, op.attrs["type"].itemsize
    elif hasattr(AsyncHardware, op.name):
        yield from ((op.buffer, WIDE_ACCESS) for _ in op.attrs.keys() & {"buffer"})
    elif "buffer" in op.attrs:
        yield op.buffer, op.moved[0].type.itemsize
    elif op.name == "breakpoint":
        pending = list(op.attrs["variables"].values())
        for tag, *parts in pending:
            if tag == "view":
                yield from ((buffer, 0) for buffer in parts[0].values())
            elif tag in ("tuple", "record"):
                pending += parts[tag == "record" :]


def _returns_in_else(op: Op) -> bool:
    otherwise = op.regions[1]
    return any(inner.name == "exit" for inner in otherwise.walk()) and not any(
        map(synchronises_cube, otherwise.ops)
    )


class _Copy(NamedTuple):
    """A `copy_async` that has not arrived."""

    op: Op
    units: Units
    group: NDArray
    index: Numbers
    items: list[Numbers]


class _Run:
    """Runs one batch. The method `_name` runs the operation `name`.

    A unit that has returned or faulted is no longer `alive`, and does no more.
    """

    def __init__(
        self,
        program: Interpreter,
        batch: Batch,
        memory: Memory,
        ordering: Ordering,
        findings: Findings,
        numbers: Mapping[Slot, Any],
    ) -> None:
        self.program, self.batch, self.memory = program, batch, memory
        self.ordering, self.findings, self.numbers = ordering, findings, numbers
        self.values = dict(program.constants)
        self.alive = batch.everyone.mask
        # Barriers that some units were absent from; they are excused if they go on to return.
        self.skipped: list[tuple[Op, Units, Units]] = []
        self.copies: list[_Copy] = []
        self.hardware = AsyncHardware(batch, memory, findings, numbers)
        self.copy_group = np.zeros(batch.size, np.int64)

    def kernel(self) -> None:
        function, batch = self.program.function, self.batch
        if function.grid.exact and not function.grid.covers:
            for axis, slot in enumerate(EXTENT):
                self.alive = self.alive & (batch.position("absolute", axis) < self.numbers[slot])
        if units := batch.everyone.where(self.alive):
            self.region(function.body, units)
        self._report_skipped_barriers(batch.everyone, None)
        self.hardware.finish()

    def region(self, region: Region, units: Units) -> list[Numbers] | None:
        """What it yields, or None if no unit comes out of it."""
        values, evaluators, alive = self.values, self.program.evaluators, self.alive
        for op in region.ops:
            args = [values[arg] for arg in op.args]
            if evaluate := evaluators.get(op):
                values[op.results[0]] = evaluate(*args)
                continue
            run = getattr(self, "_" + op.name, None) or getattr(self.hardware, op.name)
            if results := run(op, units, *args):
                values.update(zip(op.results, results, strict=True))
            if self.alive is not alive:
                if (left := units.where(alive := self.alive)) is None:
                    return None
                units = left
        return [values[value] for value in region.yields]

    def _if(self, op: Op, units: Units, condition: Numbers) -> list[Numbers] | None:
        taken = units.where(condition)
        if taken is units or taken is None:
            return self.region(op.regions[taken is None], units)
        arms = [taken, Units(units.mask & ~taken.mask, units.count - taken.count)]
        order = (1, 0) if op in self.program.else_first else (0, 1)
        found = {n: self.region(op.regions[n], arms[n]) for n in order}
        if found[0] is None or found[1] is None:
            return found[0] or found[1]
        return _merged(taken, found[0], found[1])

    def _loop(self, op: Op, units: Units, count: Numbers, *initial: Numbers) -> list[Numbers]:
        (body,), carried = op.regions, list(initial)
        results: list[Numbers] | None = None  # of the units that have left
        number, endless = body.params[0].type.dtype.type, op.args[0] is UNBOUNDED
        trip, go_on, alive = 0, np.True_, self.alive
        while True:
            wanted = go_on if endless else go_on & (count > trip)
            if self.alive is not alive:
                wanted = wanted & (alive := self.alive)
            if (staying := units.where(wanted)) is not units:
                results = carried if results is None else _merged(units, carried, results)
                if staying is None:
                    return results
                units = staying
            self.values.update(zip(body.params, [number(trip), *carried], strict=True))
            changes = self.memory.changes
            if (yields := self.region(body, units)) is None:
                return results or carried
            before, (go_on, *carried) = carried, yields
            trip += 1
            if endless and trip % _TRIPS_BETWEEN_DEADLOCK_TESTS == 0:
                if isinstance(self.findings.first, UndefinedBehavior):
                    self._retire(units)  # what went wrong may keep it from ever ending
                elif changes == self.memory.changes and self.alive is alive:
                    self._end_if_stuck(op, units, go_on, before, carried)

    def _end_if_stuck(
        self, op: Op, units: Units, go_on: Numbers, before: list[Numbers], after: list[Numbers]
    ) -> None:
        """Reports a deadlock if a trip that changed no memory also changed no carried value."""
        if units.where(go_on) is not units or op.regions[0].params[0] in self.program.used:
            return
        pairs = zip(before, after, strict=True)
        if all(units.take(a).tobytes() == units.take(b).tobytes() for a, b in pairs):
            self.findings.report(
                "deadlock: a loop that can never end",
                (f"{self.batch.names(units.mask)} would stay in it for ever", op),
                hint="a unit can wait only on an atomic, and only for an earlier cube; within a "
                "cube, use sync_cube(), or do the work inside the loop that takes the lock",
            )
            self._retire(units)

    def _retire(self, units: Units) -> None:
        self.alive = self.alive & ~units.mask

    def _exit(self, op: Op, units: Units) -> None:
        self._retire(units)

    def _check(self, op: Op, units: Units, condition: Numbers, *numbers: Numbers) -> None:
        if failed := units.where(~condition):
            first, second = (int(failed.take(number)[0]) for number in numbers)
            error = op.attrs["fault"].error(self.findings.kernel, first, second)
            self.findings.fault(error, self.batch.name(self.batch.id[failed.index[0]]))
            self._retire(failed)

    def _warn_of_overflow(self, op: Op, units: Units, *operands: Numbers) -> None:
        if op not in self.findings.warned and units.where(
            overflow.wraps(op.attrs["of"], *operands)
        ):
            self.findings.warned[op] = overflow.message(op)

    def _barrier(self, op: Op, units: Units) -> None:
        if op.attrs["scope"] == "plane":
            self.ordering.sync_plane(op, units)
            return
        self._report_skipped_barriers(units, op)
        cubes: Any = units.mask.reshape(self.batch.cubes, -1).any(axis=1)
        self.ordering.sync_cube(op, cubes)
        if units.count == self.batch.size or not self.program.marks_returns:
            return
        absent = self.batch.everyone.where(self.alive & ~units.mask & cubes[self.batch.cube])
        for _, _, known in self.skipped:
            absent = absent and absent.where(~known.mask)
        if absent:
            self.skipped.append((op, units, absent))

    def _report_skipped_barriers(self, units: Units, reached: Op | None) -> None:
        """Reports units that skipped a barrier, and have reached another or the kernel's end."""
        for op, present, absent in self.skipped:
            if not (offenders := absent.where(units.mask & self.alive)):
                continue
            in_cube = self.batch.cube == self.batch.cube[offenders.index[0]]
            came, stayed = (self.batch.names(some.mask & in_cube) for some in (present, offenders))
            self.findings.report(
                "a barrier that only some units reach",
                (f"reached by {came}", op),
                (f"skipped by {stayed}" + ", for a barrier here" * bool(reached), reached),
                hint="every unit that has not left by `return` must reach the same barrier: "
                "move it out of the branch or loop",
            )

    def _fence(self, op: Op, units: Units) -> None:
        """Does nothing: the race detector takes atomics to order accesses even with no fence."""

    _fence_async_proxy = _prefetch_tensor_map = _set_registers = _fence

    def _await_turn(self, op: Op, units: Units, barrier: Numbers) -> None:
        """Does nothing: turns order no memory, and here the warpgroups run in step."""

    _pass_turn = _await_turn

    def _partial_barrier(self, op: Op, units: Units) -> None:
        self.ordering.sync_cube(op, np.unique(units.take(self.batch.cube)))

    def _param(self, op: Op, units: Units) -> list[Numbers]:
        slot = op.attrs["slot"]
        if slot.multiple > 1 and self.numbers[slot] % slot.multiple:
            self.findings.report(f"the {slot!r} is not aligned: it is {self.numbers[slot]}")
        return [op.result.type(self.numbers[slot])]

    def _position(self, op: Op, units: Units) -> list[Numbers]:
        return [self.batch.position(op.attrs["kind"], op.attrs["axis"])]

    def _register(self, op: Op, units: Units) -> list[Numbers]:
        return [self.batch.register(op.attrs["kind"], op.attrs.get("axis"))]

    def _load(self, op: Op, units: Units, index: Numbers, mask: Numbers) -> list[Numbers]:
        dtype, count = op.result.type, len(op.results)
        if (loading := units.where(mask)) is None:
            return [dtype(0)] * count
        if op.attrs.get("aligned"):
            self.memory.check_alignment(op, op.buffer, dtype, loading, index, count)
        return [
            self.memory.load(op, op.buffer, dtype, loading, at) for at in _consecutive(index, count)
        ]

    def _store(self, op: Op, units: Units, index: Numbers, mask: Numbers, *items: Numbers) -> None:
        if storing := units.where(mask):
            dtype = op.args[2].type
            self.hardware.check_store(op, storing, index)
            if op.attrs.get("aligned"):
                self.memory.check_alignment(op, op.buffer, dtype, storing, index, len(items))
            for at, item in zip(_consecutive(index, len(items)), items, strict=True):
                self.memory.store(op, dtype, storing, at, item)

    def _atomic(
        self, op: Op, units: Units, index: Numbers, mask: Numbers, *operands: Numbers
    ) -> list[Numbers]:
        if (acting := units.where(mask)) is None:
            return [op.result.type(0)]
        used = op.result in self.program.used
        return [self.memory.atomic(op, acting, index, list(operands), used)]

    def _copy_async(
        self, op: Op, units: Units, to: Numbers, mask: Numbers, start: Numbers, *wanted: Numbers
    ) -> None:
        """The copy may arrive at any time until its wait, so it counts as a write at both ends."""
        if (copying := units.where(mask)) is None:
            return
        memory, source, dtype, count = self.memory, *map(op.attrs.get, ("source", "type", "count"))
        assert source and dtype and count
        memory.check_alignment(op, op.buffer, dtype, copying, to, count)
        memory.check_alignment(op, source, dtype, copying, start, count)
        items: list[Numbers] = []
        for n, at in enumerate(_consecutive(start, count)):
            reading = copying.where(wanted[0] > n) if wanted else copying
            item = memory.load(op, source, dtype, reading, at) if reading else dtype(0)
            items.append(np.where(reading.mask, item, dtype(0)) if reading else item)
        if op.attrs.get("to_stage"):
            return self.hardware.copy_to_stage(op, copying, to, items)
        for at, item in zip(_consecutive(to, count), items, strict=True):
            memory.store(op, dtype, copying, at, item)
            memory.forget(op.buffer, dtype, copying, at, op)
        self.copies.append(_Copy(op, copying, self.copy_group, to, items))

    def _commit_copies(self, op: Op, units: Units) -> None:
        self.copy_group = self.copy_group + units.mask

    def _wait_copies(self, op: Op, units: Units) -> None:
        copies, self.copies = self.copies, []
        for copy in copies:
            due = units.mask & (copy.group < self.copy_group - op.attrs["pending"])
            if landing := copy.units.where(due):
                for at, item in zip(
                    _consecutive(copy.index, len(copy.items)), copy.items, strict=True
                ):
                    self.memory.store(copy.op, copy.op.attrs["type"], landing, at, item)
            if waiting := copy.units.where(~due):
                self.copies.append(copy._replace(units=waiting))

    def _plane_reduce(self, op: Op, units: Units, value: Numbers) -> list[Numbers]:
        return [planes.reduce(self.batch, units, op, value)]

    def _plane_scan(self, op: Op, units: Units, value: Numbers) -> list[Numbers]:
        return [planes.scan(self.batch, units, op, value)]

    def _plane_ballot(self, op: Op, units: Units, value: Numbers) -> list[Numbers]:
        return [planes.ballot(self.batch, units, op, value)]

    def _plane_shuffle(self, op: Op, units: Units, value: Numbers, lane: Numbers) -> list[Numbers]:
        return [planes.shuffle(self.batch, units, op, value, lane, self.findings)]

    def _dot4(self, op: Op, units: Units, a: Numbers, b: Numbers, total: Numbers) -> list[Numbers]:
        for shift in range(0, 32, 8):
            x, y = (
                (word >> shift).astype(t.dtype)
                for word, t in zip((a, b), op.attrs["types"], strict=True)
            )
            total = total + x.astype(np.int32) * y.astype(np.int32)
        return [total]

    def _pack(self, op: Op, units: Units, *items: Numbers) -> list[Numbers]:
        return matrices.words(self.batch, items)

    def _mma(self, op: Op, units: Units, *operands: Numbers) -> list[Numbers]:
        self._require_whole_planes(op, units)
        if isinstance(how := op.attrs["instruction"], CooperativeProduct):
            return matrices.multiply_cooperatively(self.batch, how, operands)
        return matrices.multiply(self.batch, how, operands)

    def _load_matrices(self, op: Op, units: Units, index: Numbers) -> list[Numbers]:
        self._require_whole_planes(op, units)
        dtype, count = op.attrs["type"], len(op.results)
        if "role" in op.attrs:
            return self._load_factor(op, units, index)
        length, naming = WIDE_ACCESS // dtype.itemsize, units.where(self.batch.lane < 8 * count)
        assert naming
        self.memory.check_alignment(op, op.buffer, dtype, naming, index, length)
        row = [
            self.memory.load(op, op.buffer, dtype, naming, at) for at in _consecutive(index, length)
        ]
        return matrices.load_matrices(self.batch, row, count, op.attrs["transposed"])

    def _load_factor(self, op: Op, units: Units, index: Numbers) -> list[Numbers]:
        """A cooperative matrix."""
        dtype, stride = op.attrs["type"], op.attrs["stride"]
        for start in (index, index + stride):
            self.memory.check_alignment(
                op, op.buffer, dtype, units, start, WIDE_ACCESS // dtype.itemsize
            )
        places = matrices.coordinates(op.attrs["instruction"].layouts[op.attrs["role"]])
        lines, along = places[:: -1 if op.attrs["transposed"] else 1]
        offsets = (lines * stride + along)[self.batch.lane].T
        items = [self.memory.load(op, op.buffer, dtype, units, index + at) for at in offsets]
        return matrices.words(self.batch, items)

    def _require_whole_planes(self, op: Op, units: Units) -> None:
        present = np.bincount(units.take(self.batch.plane))
        if (present % PLANE).any():
            self.findings.report(
                "a matrix operation that only part of a plane reaches",
                (f"reached by {self.batch.names(units.mask)}", op),
            )

    def _print(self, op: Op, units: Units, mask: Numbers, *fields: Numbers) -> None:
        if printing := units.where(mask):
            site = Print(op.attrs["parts"], tuple(arg.type for arg in op.args[1:]))
            columns = [printing.take(field) for field in fields]
            for n in range(printing.count):
                sys.stdout.write(site.text(column[n] for column in columns))

    def _breakpoint(self, op: Op, units: Units, *operands: Numbers) -> None:
        self.memory.changes += 1  # the user may store
        for unit in units.index.tolist():
            breakpoints.stop(op, operands, unit, self.memory, self.program.namespace)


def _merged(units: Units, theirs: list[Numbers], others: list[Numbers]) -> list[Numbers]:
    pairs = zip(theirs, others, strict=True)
    return [a if a is b else np.where(units.mask, a, b) for a, b in pairs]


def _consecutive(index: Numbers, count: int) -> list[Numbers]:
    """The indexes of consecutive items."""
    return [index, *(index + n for n in range(1, count))]
