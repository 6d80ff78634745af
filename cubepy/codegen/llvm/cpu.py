"""Native code: `void run(arguments, first cube, last cube + 1)`.

`arguments` holds the count as three i64s, then the plan's parameters in their layout. A thread runs
one cube at a time. Barriers split the kernel into stretches, each a loop over the cube's planes;
values that live across a barrier have a cell for each plane.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cubepy.codegen.abi import LaunchPlan, Program, layout
from cubepy.codegen.llvm import toolchain
from cubepy.codegen.llvm.emitter import byte_size
from cubepy.codegen.llvm.simd_memory import SimdMemory
from cubepy.codegen.llvm.spelling import spells_arithmetic, type_text
from cubepy.ir.nodes import UNBOUNDED, Function, Op, Region, Value
from cubepy.ir.ops import synchronises_cube
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, bf16, i32
from cubepy.passes.uses import operands_within

_STACK_BYTES = (
    32 * 1024
)  # a worker's stack may be small; the rest of a cube's memory is on the heap
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")


def spells(target: Target, op: Op) -> bool:
    features = toolchain.host_features()
    is_arm = "neon" in features
    if op.name == "atomic":
        return op.result.type is not bf16 and (
            op.result.type.bits > 16 or not op.result.type.is_float
        )
    if op.name == "fma":
        return target.has("fma") and op.result.type.bits > 16
    if op.name in _ROUNDINGS and not (is_arm or "sse4.1" in features):
        return False
    return spells_arithmetic(op, converts_f16=is_arm or "f16c" in features)


def emit(function: Function, plan: LaunchPlan, target: Target) -> Program:
    assert target.plane
    machine = toolchain.host_machine()
    module = toolchain.optimized(_Cpu(function, plan, target.plane).text(), machine)
    text = str(module)
    return Program(plan, machine.emit_object(module), lambda: text)


class _Cpu(SimdMemory):
    def __init__(self, function: Function, plan: LaunchPlan, width: int) -> None:
        super().__init__(function, plan, width)
        self.planes = -(-function.grid.units // width)
        self.plane = "0"
        self.cube: list[str] = []
        self.cells: dict[Value, str] = {}
        self.stack = self.heap = 0
        self.has_barriers = self.planes > 1 and any(map(synchronises_cube, function.body.ops))
        for buffer in function.buffers_in("shared"):
            self.bases[buffer] = "ptr " + self._allocate(byte_size(buffer))
        for buffer in function.buffers_in("local"):
            copies = self.planes if self.has_barriers else 1
            self.bases[buffer] = "ptr " + self._allocate(byte_size(buffer) * width * copies)
        for buffer in function.buffers_in("constant"):
            self.bases[buffer] = self.table(buffer)

    def _allocate(self, size: int) -> str:
        size += -size % 64
        if self.stack + size <= _STACK_BYTES:
            self.stack += size
            return self.variable(f"[{size} x i8]", 64)
        self.entry.append(f"{(name := self.name())} = getelementptr i8, ptr %heap, i64 {self.heap}")
        self.heap += size
        return name

    def base(self, op: Op) -> str:
        if op.buffer.space != "local" or not self.has_barriers:
            return super().base(op)
        size = byte_size(op.buffer) * self.width
        return "ptr " + self.let(
            f"getelementptr [{size} x i8], {super().base(op)}, i32 {self.plane}"
        )

    def text(self) -> str:
        with self._each_cube():
            if self.has_barriers:
                self._across_barriers(self.function.body, list)
            else:
                with self._each_plane():
                    self.ops(self.function.body.ops)
        own = "i64 %first, i64 %last, i64 %count0, i64 %count1, i64 %count2, ptr noalias %heap"
        header = f"define private void @cubes({', '.join(filter(None, [own, self.signature()]))}) alwaysinline"
        self.globals["declare ptr @malloc(i64)\ndeclare void @free(ptr)"] = None
        return self.module(header, self._entry_point())

    def _entry_point(self) -> str:
        fields = [("i64", 8 * axis) for axis in range(3)]
        offsets = layout(self.plan.parameters)[1]
        fields += [
            (kind, 24 + at) for (kind, _, _), at in zip(self.parameters, offsets, strict=True)
        ]
        lines = ['define void @run(ptr %arguments, i64 %first, i64 %last) nounwind "no-builtins" {']
        for n, (kind, at) in enumerate(fields):
            lines.append(f"%at{n} = getelementptr i8, ptr %arguments, i64 {at}")
            lines.append(f"%a{n} = load {kind}, ptr %at{n}, align 1")
        args = [f"{kind} %a{n}" for n, (kind, _) in enumerate(fields)]
        args.insert(3, "ptr %heap" if self.heap else "ptr null")
        call = [f"call void @cubes(i64 %first, i64 %last, {', '.join(args)})"]
        if self.heap:
            lines.append(f"%block = call ptr @malloc(i64 {self.heap + 64})")
            lines.append("%past = getelementptr i8, ptr %block, i64 63")
            lines.append("%heap = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)")
            call.append("call void @free(ptr %block)")
        return "\n".join([*lines, *call, "ret void", "}"])

    @contextmanager
    def _each_cube(self) -> Iterator[None]:
        if self.function.grid.rank == 1 and not self.function.grid.folded:
            with self.counting("i64", "%first", "%last") as (x, _):
                self.cube = [x, "0", "0"]
                yield
            return
        rows = self.let("udiv i64 %first, %count0"), self.let("udiv i64 %last, %count0")
        with self.counting("i64", rows[0], self.let(f"add i64 {rows[1]}, 1")) as (row, _):
            start = self.let(f"mul i64 {row}, %count0")
            low, high = (
                ("i64", self.let(f"sub i64 {end}, {start}")) for end in ("%first", "%last")
            )
            y, z = (self.let(f"{how} i64 {row}, %count1") for how in ("urem", "udiv"))
            first = self.call("i64", "llvm.smax.i64", low, ("i64", "0"))
            with self.counting(
                "i64", first, self.call("i64", "llvm.smin.i64", high, ("i64", "%count0"))
            ) as (x, _):
                self.cube = [x, y, z]
                yield

    @contextmanager
    def _each_plane(self) -> Iterator[None]:
        units, outer = self.function.grid.units, dict(self.values)
        with self.counting("i32", "0", str(self.planes)) as (self.plane, _):
            mask = None
            if units % self.width:
                unit = self.ramp(i32, self.let(f"mul i32 {self.plane}, {self.width}"), 1)
                mask = self.arithmetic(
                    "lt", i32, BOOL, [unit, self.splat(i32, str(units))], self.width
                )
            with self.masked(mask):
                yield
        self.plane, self.values = "0", outer

    def _register(self, op: Op) -> None:
        kind, axis = op.attrs["kind"], op.attrs.get("axis")
        if axis is None:
            self.values[op.result] = self.plane if kind == "plane" else "0"
        else:
            wide = self.cube[axis] if kind == "cube" else f"%count{axis}"
            self.values[op.result] = self.let(f"trunc i64 {wide} to i32")

    def _barrier(self, op: Op) -> None:
        """A plane's lanes run in step, and a cube's planes on one thread."""
        if op.attrs["scope"] == "storage":
            self.do("fence acq_rel")

    def _cell(self, value: Value) -> str:
        size = value.type.itemsize * (self.width if self.varies(value) else 1)
        if value not in self.cells:
            self.cells[value] = self._allocate(size * self.planes)
        return self.let(f"getelementptr [{size} x i8], ptr {self.cells[value]}, i32 {self.plane}")

    def get(self, value: Value) -> str:
        if value.id and value not in self.values:
            return self.let(
                f"load {self.kind(value)}, ptr {self._cell(value)}, align {value.type.itemsize}"
            )
        return super().get(value)

    def _keep(self, holders: Sequence[Value], values: Sequence[Value]) -> None:
        texts = [
            self.as_held_by(holder, value) for holder, value in zip(holders, values, strict=True)
        ]
        for holder, text in zip(holders, texts, strict=True):
            self.do(
                f"store {self.kind(holder)} {text}, ptr {self._cell(holder)}, align {holder.type.itemsize}"
            )

    def _across_barriers(self, region: Region, at_end: Callable[[], object]) -> None:
        """Emits a region for the whole cube. `at_end` runs for each plane, in the last stretch."""
        stretches: list[tuple[list[Op], Op | None]] = []
        pending = iter(region.ops)
        while not stretches or stretches[-1][1]:
            ops: list[Op] = []
            stretches.append(
                (ops, next((op for op in pending if synchronises_cube(op) or ops.append(op)), None))
            )  # type: ignore[func-returns-value]
        last_use = {
            value: n + (op is split)
            for n, (ops, split) in enumerate(stretches)
            for op in itertools.chain(ops, [split] if split else [])
            for value in operands_within(op)
        } | dict.fromkeys(region.yields, len(stretches) - 1)
        for n, (ops, split) in enumerate(stretches):
            with self._each_plane():
                self.ops(ops)
                escaping = [
                    value for op in ops for value in op.results if last_use.get(value, n) > n
                ]
                self._keep(escaping, escaping)
                if split is None:
                    at_end()
                elif split.name == "loop":
                    self._keep(split.regions[0].params[1:], split.args[1:])
            if split:
                {"barrier": self._barrier, "if": self._cube_if, "loop": self._cube_loop}[
                    split.name
                ](split)

    def _decided(self, value: Value) -> str:
        """A value on which all the cube's units agree."""
        if not self.varies(value):
            return self.get(value)
        return self.let(f"extractelement {self.kind(value)} {self.get(value)}, i32 0")

    def _cube_if(self, op: Op) -> None:
        otherwise, end = self.name("b"), self.name("b")
        self.leave_unless(self._decided(op.args[0]), otherwise)
        for arm, following in zip(op.regions, (otherwise, end), strict=True):
            self._across_barriers(arm, lambda arm=arm: self._keep(op.results, arm.yields))  # type: ignore[misc]
            self.jump(end)
            self.place(following)

    def _cube_loop(self, op: Op) -> None:
        (body,), count = op.regions, op.args[0]
        again = self.variable("i1")

        def at_end() -> None:
            self.do(f"store i1 {self._decided(body.yields[0])}, ptr {again}")
            self._keep(body.params[1:], body.yields[1:])

        stop = None if count is UNBOUNDED else self._decided(count)
        with self.counting(type_text(count.type), "0", stop) as (self.values[body.params[0]], end):
            self._across_barriers(body, at_end)
            self.leave_unless(self.let(f"load i1, ptr {again}"), end)
        with self._each_plane():
            self._keep(op.results, body.params[1:])
