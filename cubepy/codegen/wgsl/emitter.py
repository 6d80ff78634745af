"""A kernel as a WGSL module with the entry point `main`: its control flow, barriers and planes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.analysis.uniformity import differs_in_cube, varying_values
from cubepy.codegen.abi import LaunchPlan, Program, ascii_name
from cubepy.codegen.bindings import barriers_order_buffers, shifts_an_argument
from cubepy.codegen.wgsl.memory import SHARED_GRANULE, Memory
from cubepy.codegen.wgsl.writer import ZEROS, is_legal_arithmetic, opaque
from cubepy.errors import CompileError
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value
from cubepy.ir.ops import is_pure, needs_planes, synchronises_cube
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, i32
from cubepy.lowering.legalize import refusal

_DEEPEST = 60  # blocks; Chromium allows 127 nested statements, and counts two for each
_BUILT_INS = {
    "unit": "local_invocation_id) unit: vec3<u32>",
    "cube": "workgroup_id) cube: vec3<u32>",
    "count": "num_workgroups) cubes: vec3<u32>",
    "index": "local_invocation_index) index: u32",
}
_PLANE_BUILT_INS = ("subgroup_invocation_id) lane: u32", "subgroup_size) lanes: u32")
_REGISTERS = {"count": "cubes", "plane": "index / lanes", "plane_dim": "lanes"}
_AGREE = """
var<workgroup> agreed: i32;

// Every unit passes the same value. The result is one that the compiler can tell is the same.
fn agree(value: i32, index: u32) -> i32 {
  if (index == 0u) { agreed = value; }
  return workgroupUniformLoad(&agreed);
}"""


def is_legal(target: Target, op: Op) -> bool:
    return not is_pure(op) or not op.args or is_legal_arithmetic(op)


def emit(function: Function, plan: LaunchPlan, target: Target) -> Program:
    emitter = _Emitter(function, plan, target)
    text = emitter.module_for(function)
    return Program(
        dataclasses.replace(plan, shared_bytes=emitter.shared_bytes), text.encode(), lambda: text
    )


def _may_differ(op: Op) -> bool:
    """By WGSL's rules, which trust no memory that the module could write."""
    if op.name == "load":
        return op.buffer.space != "global" or op.buffer.written
    return needs_planes(op) or differs_in_cube(op)


class _Emitter(Memory):
    """A method `_name(op)` emits the operation of that name. `arithmetic` emits all the others."""

    def module_for(self, function: Function) -> str:
        self.orders_buffers = barriers_order_buffers(function)
        self.varying, self.agrees = varying_values(function, _may_differ), False
        self.ops(function.body.ops)
        self.shared_bytes += SHARED_GRANULE * self.agrees
        on_planes = any(map(needs_planes, function.walk()))
        inputs = [*_BUILT_INS.values(), *_PLANE_BUILT_INS * on_planes]
        lines = [
            f"// {ascii_name(function.name)}, compiled by cubepy",
            *["enable subgroups;", "diagnostic(off, subgroup_uniformity);"] * on_planes,
            "",
            *self.declarations,
            *[_AGREE] * self.agrees,
            "",
            f"@compute @workgroup_size({', '.join(map(str, function.grid.dim))})",
            "fn main(",
            *(f"  @builtin({text}," for text in inputs),
            ") {",
            *(f"  {line}" for line in ZEROS),
            *self.lines,
            "}",
        ]
        return "\n".join(lines) + "\n"

    def ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if self.depth > _DEEPEST:
                message = f"WGSL allows branches and loops to nest {_DEEPEST} deep at most"
                raise CompileError(message, op.location, "each `elif` is one deeper")
            if handler := getattr(self, "_" + op.name, None):
                handler(op)
            elif not is_pure(op):
                raise refusal(op.name, op, op.name)
            else:
                text = self.arithmetic(op)
                text = opaque(op.result.type, text) if shifts_an_argument(op) else text
                self.values[op.result] = self.let(text)

    def _register(self, op: Op) -> None:
        kind, axis = op.attrs["kind"], op.attrs.get("axis")
        text = _REGISTERS.get(kind, kind) + ("" if axis is None else "." + "xyz"[axis])
        self.values[op.result] = self.let(f"i32({text})")

    def _barrier(self, op: Op) -> None:
        if (scope := op.attrs["scope"]) == "plane":
            raise refusal("sync_plane together with subgroups", op, "sync_plane")
        if scope == "storage" or (self.orders_buffers and not op.attrs.get("shared_only")):
            self.line("storageBarrier();")
        self.line("workgroupBarrier();")

    def _decider(self, op: Op, value: Value) -> str:
        """A value that controls a branch or a loop.

        WGSL refuses a barrier unless its own analysis shows that all the units reach it. Lowering
        has made sure that they do, but it knows more: that a vote is the same for all, for one.
        """
        text = self.get(value)
        if value not in self.varying or not synchronises_cube(op):
            return text
        self.agrees = True
        agreed = self.let(f"agree(i32({text}), index)")
        return f"({agreed} != 0i)" if value.type is BOOL else agreed

    def _assign(self, variables: Sequence[str], values: Sequence[Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.line(f"{variable} = {self.get(value)};")

    def _if(self, op: Op) -> None:
        results = [self.variable(result.type) for result in op.results]
        heads = f"if ({self._decider(op, op.args[0])})", "else"
        for head, arm in zip(heads, op.regions, strict=True):
            if arm.ops or results or head != "else":
                with self.block(head):
                    self.ops(arm.ops)
                    self._assign(results, arm.yields)
        self.values.update(zip(op.results, results, strict=True))

    def _loop(self, op: Op) -> None:
        """Its only way out is at the top, which lavapipe needs."""
        (body,), (count, *initial) = op.regions, op.args
        carried = [self.variable(value.type, self.get(value)) for value in initial]
        trip = None if count is UNBOUNDED else self.variable(i32)
        flag = None if body.yields[0] is TRUE else self.variable(BOOL, "true")
        tests = [flag, trip and f"({trip} < {self._decider(op, count)})"]
        with self.block(f"while ({' & '.join(filter(None, tests)) or 'zero == 0u'})"):
            for param, variable in zip(body.params, [trip, *carried], strict=True):
                if variable:
                    self.values[param] = self.let(variable)
            self.ops(body.ops)
            self._assign(carried, body.yields[1:])
            if trip:
                self.line(f"{trip} += 1i;")
            if flag:
                self.line(f"{flag} = {self._decider(op, body.yields[0])};")
        self.values.update(zip(op.results, carried, strict=True))

    def _plane_reduce(self, op: Op) -> None:
        kind = op.attrs["kind"]
        form = {None: "", True: "Inclusive", False: "Exclusive"}[op.attrs.get("inclusive")]
        name = {"and": "All", "or": "Any"}.get(kind) or form + kind.title()
        self.values[op.result] = self.let(f"subgroup{name}({self.get(op.args[0])})")

    _plane_scan = _plane_reduce

    def _plane_shuffle(self, op: Op) -> None:
        value, lane = map(self.get, op.args)
        self.values[op.result] = self.let(f"subgroupShuffle({value}, u32({lane}))")

    def _plane_ballot(self, op: Op) -> None:
        word = "xy"[op.attrs.get("word", 0)]
        self.values[op.result] = self.let(f"subgroupBallot({self.get(op.args[0])}).{word}")
