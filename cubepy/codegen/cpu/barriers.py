"""Barriers on the CPU, where one thread runs a whole cube.

Barriers split the kernel into phases, each a loop over the cube's planes. A value that lives across
a barrier is held once if all units agree on it, computed again if that is cheap, and otherwise kept
in a cell for each plane.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cubepy.analysis.uniformity import varying_values
from cubepy.analysis.uses import operands_within
from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.cpu.compaction import SimdCompaction
from cubepy.codegen.llvm.emitter import byte_size
from cubepy.ir.nodes import UNBOUNDED, Function, Op, Region, Value
from cubepy.ir.ops import synchronises_cube
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, i32
from cubepy.support.arithmetic import ceil_div

_RECOMPUTED_OPS = 8
_CHEAP = frozenset(["register", "add", "sub", "mul", "shl", "shr", "and", "cast", "lt", "le", "eq"])


class SimdCube(SimdCompaction):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, target)
        width = self.width
        self.planes = ceil_div(function.grid.units, width)
        self.plane = "0"
        self._split = self.planes > 1 and any(map(synchronises_cube, function.body.ops))
        self._differing = varying_values(function) if self._split else set()
        self._cells: dict[Value, str] = {}
        self._recomputed: dict[Value, int] = {}  # and the operations that it takes
        for buffer in function.buffers_in("shared"):
            self.bases[buffer] = "ptr " + self.allocate(byte_size(buffer))
        for buffer in function.buffers_in("local"):
            copies = self.planes if self._split else 1
            self.bases[buffer] = "ptr " + self.allocate(byte_size(buffer) * width * copies)
        for buffer in function.buffers_in("constant"):
            self.bases[buffer] = self.table(buffer)

    def base(self, op: Op) -> str:
        base = super().base(op)
        if op.buffer.space != "local" or not self._split:
            return base
        size = byte_size(op.buffer) * self.width
        return "ptr " + self.let(f"getelementptr [{size} x i8], {base}, i32 {self.plane}")

    def whole_cube(self) -> None:
        if self._split:
            self._across_barriers(self.function.body, lambda: None)
        else:
            with self._each_plane():
                self.ops(self.function.body.ops)

    @contextmanager
    def _each_plane(self) -> Iterator[None]:
        units, outer, width = self.function.grid.units, dict(self.values), self.width
        if self.planes == 1 and units == width:
            yield
            return
        with self.counting("i32", "0", str(self.planes)) as (self.plane, _):
            mask = None
            if units % width:
                unit = self.ramp(i32, self.let(f"mul i32 {self.plane}, {width}"), 1)
                mask = self.arithmetic("lt", i32, BOOL, [unit, self.splat(i32, str(units))], width)
            with self.masked(mask):
                yield
        self.plane, self.values = "0", outer

    def _barrier(self, op: Op) -> None:
        """A plane's lanes run in step, and a cube's planes on one thread."""
        if op.attrs["scope"] == "storage":
            self._fence(op)

    def _fence(self, op: Op) -> None:
        self.do("fence seq_cst")

    def _is_cube_uniform(self, value: Value) -> bool:
        return value not in self._differing and self.lanes.uniform(value)

    def _cell(self, value: Value) -> str:
        size = value.type.itemsize * (self.width if self.varies(value) else 1)
        if value not in self._cells:
            self._cells[value] = (
                self.variable(self.kind(value))
                if self._is_cube_uniform(value)
                else self.allocate(size * self.planes)
            )
        cell = self._cells[value]
        if not self._is_cube_uniform(value):
            cell = self.let(f"getelementptr [{size} x i8], ptr {cell}, i32 {self.plane}")
        return f"ptr {cell}, align {value.type.itemsize}"

    def get(self, value: Value) -> str:
        if not value.id or value in self.values:
            return super().get(value)
        if value.op and value in self._recomputed:
            self.ops([value.op])
            return self.values.pop(value)  # this place may not come before the next use
        assert value in self._cells, "a value was not kept across a barrier"
        return self.let(f"load {self.kind(value)}, {self._cell(value)}")

    def _keep(self, holders: Sequence[Value], values: Sequence[Value]) -> None:
        texts = list(map(self.as_held_by, holders, values))
        for holder, text in zip(holders, texts, strict=True):
            self.do(f"store {self.kind(holder)} {text}, {self._cell(holder)}")

    def _load_cube_uniform(self, values: Sequence[Value]) -> None:
        """Reads them once for all planes, before any plane can write the next ones."""
        for value in filter(self._is_cube_uniform, values):
            self.values[value] = self.let(f"load {self.kind(value)}, {self._cell(value)}")

    def _note_if_cheap(self, op: Op) -> None:
        if op.name in _CHEAP and not self._is_cube_uniform(op.result):
            costs = [
                self._recomputed.get(x, _RECOMPUTED_OPS * (not self._is_cube_uniform(x)))
                for x in op.args
            ]
            if sum(costs) < _RECOMPUTED_OPS:
                self._recomputed[op.result] = sum(costs) + 1

    def _across_barriers(self, region: Region, at_end: Callable[[], None]) -> None:
        """Emits a region for the whole cube. `at_end` runs for each plane, in the last phase."""
        phases: list[list[Op]] = [[]]
        splits: list[Op] = []
        last_use: dict[Value, int] = {}
        for op in region.ops:
            if synchronises_cube(op):
                splits.append(op)
                phases.append([])
            else:
                phases[-1].append(op)
                self._note_if_cheap(op)
            last_use.update(dict.fromkeys(operands_within(op), len(splits)))
        last_use.update(dict.fromkeys(region.yields, len(splits)))
        for n, (ops, split) in enumerate(zip(phases, [*splits, None], strict=True)):
            kept = [
                value
                for op in ops
                for value in op.results
                if self._is_cube_uniform(value)
                or (last_use.get(value, n) > n and value not in self._recomputed)
            ]
            with self._each_plane():
                self.ops(ops)
                self._keep(kept, kept)
                if split is None:
                    at_end()
                elif split.name == "loop":
                    self._keep(split.regions[0].params[1:], split.args[1:])
            if split:
                self._load_cube_uniform(kept)
                emit = {"barrier": self._barrier, "if": self._cube_if, "loop": self._cube_loop}
                emit[split.name](split)
                self._load_cube_uniform(split.results)

    def _from_first_lane(self, value: Value) -> str:
        """A value on which all the cube's units agree, whether or not the analysis can tell."""
        return self.in_lane(value, "0")

    def _cube_if(self, op: Op) -> None:
        otherwise, end = self.name("b"), self.name("b")
        self.leave_unless(self._from_first_lane(op.args[0]), otherwise)
        for arm, following in zip(op.regions, (otherwise, end), strict=True):
            self._across_barriers(arm, functools.partial(self._keep, op.results, arm.yields))
            self.jump(end)
            self.place(following)

    def _cube_loop(self, op: Op) -> None:
        (body,), count = op.regions, op.args[0]
        again, carried = self.variable("i1"), body.params[1:]

        def at_end() -> None:
            self.do(f"store i1 {self._from_first_lane(body.yields[0])}, ptr {again}")
            self._keep(carried, body.yields[1:])

        stop = None if count is UNBOUNDED else self._from_first_lane(count)
        with self.trips(op, stop) as (self.values[body.params[0]], end):
            self._load_cube_uniform(carried)
            self._across_barriers(body, at_end)
            self.leave_unless(self.let(f"load i1, ptr {again}"), end)
        self._load_cube_uniform(carried)
        with self._each_plane():
            self._keep(op.results, carried)
