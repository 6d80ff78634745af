"""The CPU back end's entry points. It emits `void run(arguments, first cube, last cube + 1)`.

`arguments` holds the count as three i64s, then the plan's parameters in their layout. A thread runs
one cube at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cubepy.analysis.lanes import plane_width
from cubepy.analysis.work import has_tight_loop
from cubepy.codegen.abi import LaunchPlan, Program, layout
from cubepy.codegen.cpu.barriers import SimdCube
from cubepy.codegen.cpu.polling import work_of
from cubepy.codegen.llvm import toolchain
from cubepy.codegen.llvm.writer import is_legal_arithmetic, type_text
from cubepy.ir.nodes import Function, Op
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, f32

_HUGE_LINES = 50_000  # past these, good instruction selection takes minutes
# Without the first LLVM would turn loops into calls, and without the second it halves AVX-512.
_ATTRIBUTES = 'nounwind "no-builtins" "prefer-vector-width"="512"'


def is_legal(target: Target, op: Op) -> bool:
    if op.name == "atomic":
        return op.result.type.bits > 16 or not op.result.type.is_float
    if op.name.startswith("plane_"):
        return op.result.type is BOOL or op.result.type.bits >= 32
    if op.name == "rsqrt":
        return op.result.type is f32 and _has_any(target, "avx512f")
    if op.name == "fma":
        return target.has("fma") and op.result.type.bits > 16
    return is_legal_arithmetic(op, op.name == "cast" and _has_any(target, "neon", "f16c"))


def _has_any(target: Target, *features: str) -> bool:
    return any(f" {feature} " in f" {target.arch} " for feature in features)


def emit(function: Function, plan: LaunchPlan, target: Target) -> Program:
    source, features = _Cpu(function, plan, target).text(), frozenset(target.arch.split())
    machine = toolchain.cpu_machine(features, 0 if source.count("\n") > _HUGE_LINES else 2)
    in_one_lane = plane_width(function, target) == 1
    for_loops = in_one_lane or has_tight_loop(function.body)
    module = toolchain.optimized(source, machine, vectorize=in_one_lane, for_loops=for_loops)
    text = str(module)
    return Program(plan, machine.emit_object(module), lambda: text)


class _Cpu(SimdCube):
    cube: dict[int, str]  # its position, by axis

    def text(self) -> str:
        for slot, name in self.slots.items():  # so that `0 <= i < n` becomes one comparison
            if slot.kind in ("length", "shape"):
                is_size = self.let(f"icmp sge {type_text(slot.type)} {name}, 0")
                self.call("void", "llvm.assume", ("i1", is_size))
        self.prepare_atomics()
        with self.stoppable(), self._each_cube():
            self.whole_cube()
        self.flush_atomics()
        own = "ptr %arguments, i64 %first, i64 %last, i64 %count0, i64 %count1, i64 %count2"
        parameters = ", ".join(filter(None, [own, "ptr noalias %heap", self.signature()]))
        header = f"define private void @cubes({parameters}) alwaysinline {_ATTRIBUTES}"
        return self.module(header, self._entry_point())

    def _entry_point(self) -> str:
        fields = [("i64", 8 * axis) for axis in range(3)]
        offsets = layout(self.plan.parameters)[1]
        fields += [
            (kind, 24 + at) for (kind, _, _), at in zip(self.parameters, offsets, strict=True)
        ]
        lines = [f"define void @run(ptr %arguments, i64 %first, i64 %last) {_ATTRIBUTES} {{"]
        for n, (kind, at) in enumerate(fields):
            lines.append(f"%at{n} = getelementptr i8, ptr %arguments, i64 {at}")
            lines.append(f"%a{n} = load {kind}, ptr %at{n}, align 1")
        args = [f"{kind} %a{n}" for n, (kind, _) in enumerate(fields)]
        args.insert(3, "ptr %heap" if self.heap else "ptr null")
        call = [f"call void @cubes(ptr %arguments, i64 %first, i64 %last, {', '.join(args)})"]
        if self.heap:
            self.globals["declare ptr @malloc(i64)\ndeclare void @free(ptr)"] = None
            lines.append(f"%block = call ptr @malloc(i64 {self.heap + 64})")
            lines.append("%past = getelementptr i8, ptr %block, i64 63")
            lines.append("%heap = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)")
            call.append("call void @free(ptr %block)")
        return "\n".join([*lines, *call, "ret void", "}"])

    @contextmanager
    def _each_cube(self) -> Iterator[None]:
        grid = self.function.grid
        cost = (work_of(self.function.body.ops).operations + 1) * self.planes
        if grid.rank == 1 and not grid.folded:
            with self.in_strips(64, "%first", "%last", cost) as (x, _):
                self.cube = {0: x, 1: "0", 2: "0"}
                yield
            return
        # Neighbours in memory lie along the axis that a cube covers several units of.
        covers = grid.covers if grid.covers and not grid.folded else (1, 1, 1)
        inner, middle, outer = sorted(range(3), key=lambda axis: covers[axis] == 1)
        if grid.order and not grid.folded:
            inner, middle, outer = grid.order
        length = f"%count{inner}"
        top, bottom = (self.let(f"udiv i64 {end}, {length}") for end in ("%first", "%last"))
        with self.counting("i64", top, self.let(f"add i64 {bottom}, 1")) as (row, _):
            start = self.let(f"mul i64 {row}, {length}")
            low, high = (self.let(f"sub i64 {end}, {start}") for end in ("%first", "%last"))
            y, z = row, "0"
            if grid.rank > 2 or grid.folded or outer < grid.rank:
                y, z = (self.let(f"{how} i64 {row}, %count{middle}") for how in ("urem", "udiv"))
            low = self.call("i64", "llvm.smax.i64", ("i64", low), ("i64", "0"))
            high = self.call("i64", "llvm.smin.i64", ("i64", high), ("i64", length))
            with self.in_strips(64, low, high, cost) as (x, _):
                self.cube = {inner: x, middle: y, outer: z}
                yield

    def _register(self, op: Op) -> None:
        kind, axis = op.attrs["kind"], op.attrs.get("axis")
        if axis is None:
            self.values[op.result] = self.plane if kind == "plane" else "0"
        else:
            wide = self.cube[axis] if kind == "cube" else f"%count{axis}"
            self.values[op.result] = self.let(f"trunc i64 {wide} to i32")
