"""PTX, through LLVM's NVPTX target."""

from __future__ import annotations

import re

from cubepy.codegen.abi import LaunchPlan, Program
from cubepy.codegen.llvm import toolchain
from cubepy.codegen.llvm.emitter import Emitter, byte_size, in_memory
from cubepy.codegen.llvm.spelling import spells_arithmetic, suffix, type_text
from cubepy.ir.nodes import Function, Op
from cubepy.ir.target import Target
from cubepy.ir.types import bf16, f32

_ENTRY = "cubepy_entry"  # LLVM knows what some names, such as `sqrt`, do; the real one goes in last
_REGISTERS = {"unit": "tid", "cube": "ctaid", "count": "nctaid"}


def _generation(target: Target) -> int:
    return int(target.arch[3:].rstrip("af"))


def spells(target: Target, op: Op) -> bool:
    if op.name == "atomic":
        dtype = op.result.type
        simple = op.attrs["kind"] not in ("min", "max") or not dtype.is_float
        return simple and dtype.bits >= 32 and op.buffer.space != "local"
    if _generation(target) >= 80 and op.args and op.args[-1].type is f32:
        if op.name in ("min", "max") or (op.name == "cast" and op.result.type is bf16):
            return True
    return spells_arithmetic(op, converts_f16=True)


def emit(function: Function, plan: LaunchPlan, target: Target) -> Program:
    machine = toolchain.gpu_machine(target.arch)
    module = toolchain.optimized(_Ptx(function, plan).text(), machine)
    ptx = re.sub(rf"\b{_ENTRY}", plan.entry, machine.emit_assembly(module))
    return Program(plan, ptx.encode("ascii"), lambda: ptx)


class _Ptx(Emitter):
    def __init__(self, function: Function, plan: LaunchPlan) -> None:
        super().__init__(function, plan, "ptr addrspace(1)")
        for buffer in function.buffers_in("shared"):
            name = self.name("@$shared")
            self.globals[
                f"{name} = internal addrspace(3) global [{byte_size(buffer)} x i8] undef, align 16"
            ] = None
            self.bases[buffer] = f"ptr addrspace(3) {name}"
        for buffer in function.buffers_in("local"):
            self.bases[buffer] = "ptr " + self.variable(f"[{byte_size(buffer)} x i8]", 16)
        for buffer in function.buffers_in("constant"):
            self.bases[buffer] = self.table(buffer, "addrspace(1)")

    def text(self) -> str:
        self.ops(self.function.body.ops)
        dim = ",".join(map(str, self.function.grid.dim))
        return self.module(
            f'define ptx_kernel void @{_ENTRY}({self.signature()}) convergent "nvvm.maxntid"="{dim}"'
        )

    def _register(self, op: Op) -> None:
        name = f"{_REGISTERS[op.attrs['kind']]}.{'xyz'[op.attrs['axis']]}"
        self.values[op.result] = self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def _min(self, op: Op) -> None:
        if not op.result.type.is_float:
            return self.compute(op)
        args = [("float", self.get(arg)) for arg in op.args]
        self.values[op.result] = self.call("float", f"llvm.{op.name}imum.{suffix(f32)}", *args)
        return None

    _max = _min

    def _cast(self, op: Op) -> None:
        if op.result.type is not bf16:
            return self.compute(op)
        rounded = self.let(f"fptrunc float {self.get(op.args[0])} to bfloat")
        self.values[op.result] = self.let(f"bitcast bfloat {rounded} to i16")
        return None

    def _barrier(self, op: Op) -> None:
        scope = op.attrs["scope"]
        if scope == "storage":
            self.do('fence syncscope("device") acq_rel')
        if scope == "plane":
            self.call("void", "llvm.nvvm.bar.warp.sync", ("i32", "-1"))
        else:
            self.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", "0"))

    def _pointer(self, op: Op) -> str:
        index = op.args[0]
        return self.address(
            self.bases[op.buffer], op.moved[0].type, self.kind(index), self.get(index)
        )

    def _access(self, op: Op) -> tuple[str, str]:
        """The type that is moved, and the end of the instruction."""
        dtype, count = in_memory(op.moved[0].type), len(op.moved)
        align = dtype.itemsize * (count if op.attrs.get("aligned") else 1)
        return type_text(dtype, count * (count > 1)), f"{self._pointer(op)}, align {align}"

    def _load(self, op: Op) -> None:
        kind, source = self._access(op)
        held = self.variable(kind)
        self.do(f"store {kind} zeroinitializer, ptr {held}")
        with self.when(self.get(op.args[1])):
            loaded = self.let(
                f"load {kind}, {source}" + ", !invariant.load !0" * op.buffer.invariant
            )
            self.do(f"store {kind} {loaded}, ptr {held}")
        items = self.let(f"load {kind}, ptr {held}")
        for n, result in enumerate(op.results):
            item = (
                self.let(f"extractelement {kind} {items}, i32 {n}")
                if len(op.results) > 1
                else items
            )
            self.values[result] = self.from_memory(result.type, item)

    def _store(self, op: Op) -> None:
        (kind, destination), packed = self._access(op), "poison"
        for n, value in enumerate(op.moved):
            item, text = (
                self.to_memory(value.type, self.get(value)),
                type_text(in_memory(value.type)),
            )
            packed = (
                self.let(f"insertelement {kind} {packed}, {text} {item}, i32 {n}")
                if len(op.moved) > 1
                else item
            )
        with self.when(self.get(op.args[1])):
            self.do(f"store {kind} {packed}, {destination}")

    def _atomic(self, op: Op) -> None:
        ((_, held),) = old = self.variables(op.results)
        self.do(f"store {self.kind(op.result)} zeroinitializer, ptr {held}")
        scope = f'syncscope("{"block" if op.buffer.space == "shared" else "device"}")'
        with self.when(self.get(op.args[1])):
            found = self.atomic_instruction(
                op, self._pointer(op), [*map(self.get, op.args[2:])], scope
            )
            self.do(f"store {self.kind(op.result)} {found}, ptr {held}")
        self.fetch(old)
