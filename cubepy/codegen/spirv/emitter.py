"""A kernel as a SPIR-V module with the entry point `main`."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.uses import operands_within
from cubepy.codegen.abi import LaunchPlan, Program
from cubepy.codegen.bindings import barriers_order_buffers, shifts_an_argument
from cubepy.codegen.spirv.extremes import Extremes
from cubepy.codegen.spirv.matrices import adopt_vulkan_memory_model
from cubepy.codegen.spirv.memory import DEVICE, SUBGROUP, WORKGROUP
from cubepy.codegen.spirv.module import Id, Module, Text
from cubepy.codegen.spirv.writer import held_as, is_legal_arithmetic
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, f16, f32, f64, i32, u32
from cubepy.lowering.legalize import refusal
from cubepy.lowering.workarounds.short_loops import is_short

BUILT_INS = {
    "unit": "LocalInvocationId",
    "cube": "WorkgroupId",
    "count": "NumWorkgroups",
    "lane": "SubgroupLocalInvocationId",
    "plane": "SubgroupId",
    "plane_dim": "SubgroupSize",
}
_ORDERS_SHARED, ORDERS_BUFFERS = 0x8 | 0x100, 0x40  # with acquire and release
_PUBLISHES = 0x2000 | 0x4000  # makes writes available and visible, which GLSL's model implies


def is_legal(target: Target, op: Op) -> bool:
    if (
        not is_pure(op) or not op.args or op.name in ("dot4", "pack")
    ):  # `pack_storage` rewrites packs
        return True
    if op.name in ("div", "sqrt") and op.result.type is f32:
        return target.has("exact_division")
    if op.name == "cast" and (op.args[0].type, op.result.type) == (f32, f16):
        return target.has("rounds_halves")
    if op.name == "cast" and (op.args[0].type, op.result.type) == (u32, f32):
        return not (target.has("misrounds_unsigned") or target.has("export"))
    if op.name in ("min", "max") and op.result.type is f32:
        return not target.has("export")
    if op.name in ("fmin", "fmax") and op.result.type is f32:
        return target.has("obeys_controls")
    if op.name in ("trunc", "rint") and op.result.type is f64:
        return target.has("rounds_doubles")
    if op.name in ("floordiv", "mod") and op.result.type.bits == 64:
        return False  # NVIDIA's driver miscompiles the code around its own routine for these
    return is_legal_arithmetic(op)


def emit(function: Function, plan: LaunchPlan, target: Target) -> Program:
    for op in function.walk():
        for value in op.results:
            feature = "f64" if value.type.is_float else "i64"
            if value.type.bits == 64 and not target.has(feature):
                raise refusal(value.type.name, op, feature)
    module = _Emitter(function, plan, target).module_for(function)
    return Program(plan, module.binary(), module.text)


class _Emitter(Extremes):
    """A method `_name(op)` emits the operation of that name. `compute` emits all the others."""

    def module_for(self, function: Function) -> Module:
        module = self.module
        module.require("Shader")
        self.orders_buffers = barriers_order_buffers(function)
        void = module.declare("TypeVoid", None)
        main = module.define(
            "code", "Function", void, "None", module.declare("TypeFunction", None, void)
        )
        self.place(module.new_id())
        self.ops(function.body.ops)
        self.do("Return")
        self.do("FunctionEnd")
        self.code[2:2] = self.locals
        if self.has_matrices:
            adopt_vulkan_memory_model(module)
        has_addresses = module.requires("PhysicalStorageBufferAddresses")
        models = "PhysicalStorageBuffer64" if has_addresses else "Logical"
        module.append("header", "MemoryModel", models, "Vulkan" if self.has_matrices else "GLSL450")
        module.append("header", "EntryPoint", "GLCompute", main, Text("main"), *module.interface())
        module.append("header", "ExecutionMode", main, "LocalSize", *function.grid.dim)
        if self.controls_floats:
            self._preserve_special_floats(main)
        module.append("names", "Name", main, Text(function.name))
        return module

    def _preserve_special_floats(self, main: Id) -> None:
        """Unless it is told, a driver may assume that there is no NaN, infinity or -0.0."""
        module = self.module
        module.require("SignedZeroInfNanPreserveCapability")
        module.extend("SPV_KHR_float_controls")
        for bits in (32, 64)[: 1 + module.requires("Float64")]:
            module.append("header", "ExecutionMode", main, "SignedZeroInfNanPreserve", bits)

    def ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            getattr(self, "_" + op.name, self.compute)(op)

    def _shr(self, op: Op) -> None:
        dtype = op.result.type
        shifted = self.arithmetic(op.name, dtype, dtype, [self.get(arg) for arg in op.args])
        if shifts_an_argument(op):
            shifted = self._xor_unknown_zero(dtype, shifted, for_branch=True)
        self.values[op.result] = shifted

    _floordiv = _shr

    def _opaque_bits(self, op: Op) -> None:
        (value, zero), join = op.args, "Bitwise" + op.attrs["join"].title()
        source = cast.args[0] if (cast := value.made_by("bitcast")) else value
        bits = self.same_bits(source.type, zero.type, self.get(source))
        joined = self.let(join, zero.type, bits, self.get(zero))
        self.values[op.result] = self.same_bits(zero.type, value.type, joined)

    def _register(self, op: Op) -> None:
        if (axis := op.attrs.get("axis")) is None:
            self.module.require("GroupNonUniform")
        self.values[op.result] = self.let(
            "Bitcast", i32, self.built_in(BUILT_INS[op.attrs["kind"]], axis)
        )

    def _barrier(self, op: Op) -> None:
        scope = op.attrs["scope"]
        waiting = SUBGROUP if scope == "plane" else WORKGROUP
        reach = DEVICE if scope == "storage" else waiting
        # naga turns any barrier that orders buffers into a slow fence for the whole device.
        on_buffers = scope == "storage" or (self.orders_buffers and not op.attrs.get("shared_only"))
        semantics = _ORDERS_SHARED | ORDERS_BUFFERS * on_buffers | _PUBLISHES * self.has_matrices
        if scope == "plane" and self.in_lockstep:
            return
        self.do("ControlBarrier", *(self.number(u32, n) for n in (waiting, reach, semantics)))

    def _fence(self, op: Op) -> None:
        semantics = _ORDERS_SHARED | ORDERS_BUFFERS | _PUBLISHES * self.has_matrices
        self.do("MemoryBarrier", self.number(u32, DEVICE), self.number(u32, semantics))

    def _dot4(self, op: Op) -> None:
        self.module.require("DotProduct")
        self.module.require("DotProductInput4x8BitPacked")
        self.module.extend("SPV_KHR_integer_dot_product")
        (first, second), (a, b, start) = op.attrs["types"], map(self.get, op.args)
        words = (a, b) if first.is_signed else (b, a)  # `SUDot` takes the signed one first
        if first.is_signed or second.is_signed:
            name = "SDot" if first is second else "SUDot"
            dot = self.let(name, i32, *words, "PackedVectorFormat4x8Bit")
        else:
            dot = self.let(
                "Bitcast", i32, self.let("UDot", u32, *words, "PackedVectorFormat4x8Bit")
            )
        self.values[op.result] = self.let("IAdd", i32, dot, start)

    def _variables(self, values: Sequence[Value]) -> list[Id]:
        return [self.variable(self.module.scalar(held_as(value.type))) for value in values]

    def _assign(self, variables: Sequence[Id], values: Sequence[Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.do("Store", variable, self.get(value))

    def _fetch(self, variables: Sequence[Id], values: Sequence[Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.values[value] = self.let("Load", value.type, variable)

    def _if(self, op: Op) -> None:
        results, otherwise, end = (
            self._variables(op.results),
            self.module.new_id(),
            self.module.new_id(),
        )
        self.fork(self.get(op.args[0]), otherwise, end)
        for arm, following in zip(op.regions, (otherwise, end), strict=True):
            self.ops(arm.ops)
            self._assign(results, arm.yields)
            self.do("Branch", end)
            self.place(following)
        self._fetch(results, op.results)

    def _break_unless(self, condition: Id, end: Id) -> None:
        self.do("BranchConditional", condition, onward := self.module.new_id(), end)
        self.place(onward)

    def _remains(self, trip: Id, count: Value) -> Id:
        return self.arithmetic("lt", count.type, BOOL, [trip, self.get(count)])

    def _loop(self, op: Op) -> None:
        count, carried = op.args[0], self._variables(op.results)
        self._assign(carried, op.args[1:])
        tests_last = self.target.has("tunes_loops") and not self.exits_at_top and _is_outer(op)
        if tests_last and (integer(count) or 0) <= 0:
            skipped = self.module.new_id()
            self.fork(self._remains(self.number(count.type, 0), count), skipped, skipped)
            self._trips(op, carried, tests_last)
            self.do("Branch", skipped)
            self.place(skipped)
        else:
            self._trips(op, carried, tests_last)
        self._fetch(carried, op.results)

    def _loop_control(self, op: Op) -> str:
        # If it unrolled a pipelined product, NVIDIA's compiler would move each trip's stores to
        # shared memory ahead of the last trip's products, and so wait for the loads.
        if _is_pipelined(op):
            return "DontUnroll"
        return "Unroll" if self.target.has("tunes_loops") and is_short(op) else "None"

    def _trips(self, op: Op, carried: Sequence[Id], tests_last: bool) -> None:
        """With `tests_last`, there is at least one."""
        (body,), count = op.regions, op.args[0]
        trip, go_on = body.params[0], body.yields[0]
        counted = (
            count is not UNBOUNDED
            or any(trip in operands_within(inner) for inner in body.ops)
            or trip in body.yields
        )
        counter = self._variables([trip] * counted)
        self._assign(counter, [const(trip.type, 0)] * counted)
        # Unless its one way out is at the top, lavapipe and SwiftShader may give a lane that left
        # early another trip's values. NVIDIA's compiler has crashed on that shape.
        exits_by_flag = go_on is not TRUE and self.exits_at_top
        flag = self._variables([go_on] * exits_by_flag)
        self._assign(flag, [TRUE] * len(flag))
        head, start, again, end = (self.module.new_id() for _ in range(4))
        self.do("Branch", head)
        self.place(head)
        self.do("LoopMerge", end, again, self._loop_control(op))
        self.do("Branch", start)
        self.place(start)
        if flag:
            self._break_unless(self.let("Load", BOOL, flag[0]), end)
        self._fetch(counter, [trip] * counted)
        if count is not UNBOUNDED and not tests_last:
            self._break_unless(self._remains(self.get(trip), count), end)
        self._fetch(carried, body.params[1:])
        self.ops(body.ops)
        self._assign(carried, body.yields[1:])
        tests = [self.get(go_on)] * (go_on is not TRUE and not exits_by_flag)
        if counted:
            following = self.let("IAdd", trip.type, self.get(trip), self.number(trip.type, 1))
            self.do("Store", counter[0], following)
            tests += [self._remains(following, count)] if tests_last else []
        self._assign(flag, [go_on] * len(flag))
        if tests:
            self._break_unless(self.let("LogicalAnd", BOOL, *tests) if tests[1:] else tests[0], end)
        self.do("Branch", again)
        self.place(again)
        self.do("Branch", head)
        self.place(end)


def _is_pipelined(loop: Op) -> bool:
    return {"mma", "barrier"} <= {inner.name for inner in loop.regions[0].ops}


def _is_outer(loop: Op) -> bool:
    """Whether it is a counted loop around another, apart from the one that runs units singly."""
    if loop.args[0] is UNBOUNDED or loop.attrs.get("units"):
        return False
    return any(inner.name == "loop" for inner in loop.regions[0].ops)
