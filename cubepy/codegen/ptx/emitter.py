"""The PTX back end's entry points, `is_legal` and `emit`, and its branches and memory accesses."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cubepy.analysis.uses import operands_within
from cubepy.codegen.abi import LaunchPlan, Program, shared_places
from cubepy.codegen.llvm import toolchain
from cubepy.codegen.llvm.emitter import byte_size, in_memory
from cubepy.codegen.llvm.lines import LineTable
from cubepy.codegen.llvm.writer import is_legal_arithmetic, suffix, type_text
from cubepy.codegen.ptx.intrinsics import INTRINSIC_OPS
from cubepy.codegen.ptx.matrices import MATRIX_OPS
from cubepy.codegen.ptx.warpgroups import WARPGROUP_OPS, Warpgroups
from cubepy.codegen.ptx.workarounds import avoid_ptxas_faults
from cubepy.ir.facts import CLUSTER_WINDOW, WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.nodes import (
    TRUE,
    UNBOUNDED,
    Buffer,
    Function,
    Op,
    Region,
    Value,
    const,
    merged_values,
)
from cubepy.ir.target import Target, generation
from cubepy.ir.types import DType, bf16, f8e4m3, f16, f32, i8, i16, i32, i64, u32
from cubepy.support.arithmetic import ceil_div

_Arm = Callable[[], list[str]]
_BARRIERS = "barrier", "masked_barrier"
_SATURATING = {(f32, i32): "cvt.rzi.s32.f32 $0, $1;", (f32, u32): "cvt.rzi.u32.f32 $0, $1;"}
_EXTREMES = {"min": "minimum", "max": "maximum", "fmin": "minnum", "fmax": "maxnum"}
_ENTRY = "cubepy_entry"  # renamed at the end: LLVM would take a kernel `sqrt` for libm's


def is_legal(target: Target, op: Op) -> bool:
    if (
        op.name in ("atomic", "cast_finite")
        or op.name in INTRINSIC_OPS
        or op.name in MATRIX_OPS | WARPGROUP_OPS
    ):
        return not op.name.startswith("approx_") or op.result.type is f32
    if generation(target.arch) >= 80 and op.args and op.args[-1].type is f32:
        if op.name in ("min", "max") or (op.name == "cast" and op.result.type is bf16):
            return True
    if op.name in ("fmin", "fmax") and op.result.type is f32:
        return True
    if op.name == "cast" and (op.args[0].type, op.result.type) == (f8e4m3, f16):
        return target.has("fp8")
    if op.name == "cast" and (op.args[0].type, op.result.type) in _SATURATING:
        return True
    return is_legal_arithmetic(op, converts_f16=True)


def emit(function: Function, plan: LaunchPlan, target: Target) -> Program:
    source = _Ptx(function, plan).text()
    only_translate = toolchain.is_huge(source) or _needs_no_optimiser(function)
    has_wgmma = any(op.name == "wgmma" for op in function.walk())
    arch = target.arch.rstrip("a") + "a" if has_wgmma or plan.tensor_maps else target.arch
    # The scheduler leaves the choice of instructions, such as `mad`, to LLVM's code generator.
    least_effort = 0 if function.grid.tiled or toolchain.is_huge(source) else 2
    machine = toolchain.gpu_machine(arch, least_effort if only_translate else 3)
    module = toolchain.optimized(source, machine, only_translate)
    parts = re.split(r"(\.file\s.*)", machine.emit_assembly(module))
    parts[::2] = [avoid_ptxas_faults(code.replace(_ENTRY, plan.entry)) for code in parts[::2]]
    ptx = _with_version("".join(parts))
    return Program(plan, ptx.encode("ascii"), lambda: ptx)


def _with_version(ptx: str) -> str:
    """Raises the version for 8-bit floats. Other kernels keep one that more drivers can load."""
    if not re.search(r"\.e(4m3|5m2)", ptx):
        return ptx
    return re.sub(r"(?<=\.version )\d\.\d", lambda old: max(old[0], "8.4"), ptx, count=1)


def _needs_no_optimiser(function: Function) -> bool:
    """Whether cubepy's rewrites and the driver's optimiser leave LLVM's nothing to gain."""
    loops = [op for op in function.walk() if op.name == "loop"]
    if function.grid.tiled:
        wide = {op.buffer for op in function.walk() if "aligned" in op.attrs}
        tensors = [buffer for buffer in function.buffers if buffer.argument is not None]
        return not loops and all(b in wide and b.item.itemsize >= 4 for b in tensors)

    return bool(function.grid.covers) and not any(op.args[0] is UNBOUNDED for op in loops)


def _byte_of(value: Value) -> tuple[Value, int] | None:
    """If an integer is one byte of some word: that word, and the byte's number."""
    if not value.type.is_integer or value.type.bits > 32:
        return None
    masked, narrowed, shifted = (value.made_by(name) for name in ("and", "cast", "shr"))
    mask = integer(masked.args[1]) if masked else None
    if value.type.bits == 8:
        value = narrowed.args[0] if narrowed and narrowed.args[0].type in (i32, u32) else value
    elif masked and mask is not None and 0 <= mask <= 255:
        value = masked.args[0] if mask == 255 else value
    elif not (shifted and value.type is u32 and integer(shifted.args[1]) == 24):
        return None
    shifted = value.made_by("shr") if value.type.bits == 32 else None
    if shifted and (count := integer(shifted.args[1])) in (8, 16, 24):
        return shifted.args[0], count // 8
    return value, 0


def _loaded_early(function: Function) -> set[Buffer]:
    """The buffers with a load that comes before a barrier, and is used only after it."""
    found: set[Buffer] = set()
    for region in function.regions():
        waiting: dict[Value, Op] = {}
        for op in region.ops if any(op.name in _BARRIERS for op in region.ops) else ():
            for load in {waiting[x] for x in operands_within(op) if x in waiting}:
                for result in load.results:
                    del waiting[result]
            if op.name == "load":
                waiting.update(dict.fromkeys(op.results, op))
            elif op.name in _BARRIERS:
                found.update(load.buffer for load in waiting.values())
    return found


class _Ptx(Warpgroups):
    def __init__(self, function: Function, plan: LaunchPlan) -> None:
        self._loaded_early = _loaded_early(function)
        super().__init__(function, plan, "ptr addrspace(1)")
        self._is_scheduled = bool(function.grid.covers) and not function.grid.tiled
        # LLVM's strength reduction spends seconds in proving that integers are defined, unless it
        # is told. Only an item of a local array that nothing has written may not be.
        if not function.buffers_in("local"):
            self.result_attributes = "noundef "
        self.parameters = [(kind, f"noundef {own}", name) for kind, own, name in self.parameters]
        places = shared_places(function)[0]
        align = f"align {max([WIDE_ACCESS, *(buffer.alignment for buffer in places)])}"
        for buffer in function.buffers_in("shared"):
            words = ceil_div(
                byte_size(buffer), 4
            )  # an atomic on a narrow item takes its whole word
            name, storage = self.name("@$shared"), f"[{4 * words} x i8] undef"
            linkage = "internal"
            if buffer.size is None or plan.dynamic_bytes:
                name, storage, linkage = "@$dynamic", "[0 x i8]", "external"
            self.globals[f"{name} = {linkage} addrspace(3) global {storage}, {align}"] = None
            if plan.dynamic_bytes:
                name = self.let(f"getelementptr i8, ptr addrspace(3) {name}, i32 {places[buffer]}")
            self.bases[buffer] = f"ptr addrspace(3) {name}"
        for buffer in function.buffers_in("local"):
            self.bases[buffer] = "ptr " + self.variable(f"[{byte_size(buffer)} x i8]", 16)
        for buffer in function.buffers_in("constant"):
            self.bases[buffer] = self.table(buffer, "addrspace(1)")

    def is_constant(self, buffer: Buffer) -> bool:
        """The driver moves a load of constant memory past barriers, which undoes a prefetch."""
        return super().is_constant(buffer) and buffer not in self._loaded_early

    def text(self) -> str:
        lines = self.line_table = LineTable()
        self.ops(self.function.body.ops)
        dim = ",".join(map(str, self.function.grid.dim))
        traits = f'convergent "nvvm.maxntid"="{dim}"'
        if resident := self.function.grid.resident:
            traits += f' "nvvm.minctasm"="{resident}"'
        header = f"define ptx_kernel void @{_ENTRY}({self.signature()}) {traits}"
        return self.module(header + lines.function_tag(), lines.metadata())

    @contextmanager
    def trips(self, loop: Op, stop: str | None) -> Iterator[tuple[str, str]]:
        """The scheduler has unrolled its loops already, and shared their addresses."""
        count = loop.args[0]
        with super().trips(loop, stop) as (trip, end):
            if self._is_scheduled and count.type is i32:
                # Else LLVM gives each address a counter of its own, which spills registers.
                trip = self.let(
                    f'call noundef i32 asm "mov.b32 $0, $1;", "=r,r"(i32 {trip}) nounwind'
                )
            yield trip, end
        if self._is_scheduled and count.id:
            self.globals['!2 = distinct !{!2, !3}\n!3 = !{!"llvm.loop.unroll.disable"}'] = None
            self.lines[-2] += ", !llvm.loop !2"  # the jump back

    def _min(self, op: Op) -> None:
        if not op.result.type.is_float:
            return self.compute(op)
        args = [("float", self.get(arg)) for arg in op.args]
        self.values[op.result] = self.call(
            "float", f"llvm.{_EXTREMES[op.name]}.{suffix(f32)}", *args
        )
        return None

    _max = _fmin = _fmax = _min

    def _byte_as_float(self, word: Value, number: int, is_signed: bool) -> str:
        """Puts a byte in the significand of 2^23, and subtracts that. A conversion is slower."""
        bits = (
            self.arithmetic("cast", word.type, u32, [self.get(word)])
            if word.type.bits != 32
            else self.get(word)
        )
        bits = self.let(f"xor i32 {bits}, {0x80808080 - 2**32}") if is_signed else bits
        operands = [("i32", str(x)) for x in (bits, 0x4B000000, 0x7440 + number)]
        biased = self.let(f"bitcast i32 {self.call('i32', 'llvm.nvvm.prmt', *operands)} to float")
        return self.let(f"fsub float {biased}, {2.0**23 + 128 * is_signed}")

    def _or(self, op: Op) -> None:
        """A byte that moves into a gap in a constant is one instruction, and not two."""
        value, rest, count = op.args[0], integer(op.args[1]), 0
        if moved := value.made_by("shl"):
            value, count = moved.args[0], integer(moved.args[1]) or 1
        byte = _byte_of(value) if op.result.type is u32 else None
        if not byte or rest is None or count not in (0, 8, 16, 24) or rest >> count & 255:
            return self.compute(op)
        picks = 0x7654 & ~(15 << count // 2) | byte[1] << count // 2
        operands = [("i32", str(x)) for x in (self.get(byte[0]), rest, picks)]
        self.values[op.result] = self.call("i32", "llvm.nvvm.prmt", *operands)
        return None

    def _cast(self, op: Op) -> None:
        if op.result.type is f32 and (byte := _byte_of(op.args[0])):
            self.values[op.result] = self._byte_as_float(*byte, op.args[0].type is i8)
            return None
        if code := _SATURATING.get((op.args[0].type, op.result.type)):
            (self.values[op.result],) = self._assembly(code, self._typed(op.args), [i32], pure=True)
            return None
        if op.args[0].type is f8e4m3:
            pair = ("i16", self.let(f"zext i8 {self.get(op.args[0])} to i16"))
            (both,) = self._assembly("cvt.rn.f16x2.e4m3x2 $0, $1;", [pair], [i32], pure=True)
            low = self.let(f"trunc i32 {both} to i16")
            self.values[op.result] = self.let(f"bitcast i16 {low} to half")
            return None
        if (source := op.args[0].type).is_integer and source.bits < 32 and op.result.type is f32:
            # From 32 bits this is several times as fast, but LLVM would choose the narrow form.
            wide = ("i32", self.arithmetic("cast", source, i32, [self.get(op.args[0])]))
            code = "cvt.rn.f32.s32 $0, $1;"
            (self.values[op.result],) = self._assembly(code, [wide], [f32], pure=True)
            return None
        if op.result.type is not bf16:
            return self.compute(op)
        if op.result in self._stored:  # LLVM converts these in pairs
            rounded = self.let(f"fptrunc float {self.get(op.args[0])} to bfloat")
            self.values[op.result] = self.let(f"bitcast bfloat {rounded} to i16")
            return None
        # The form for one number waits for the same slow unit as `exp` and division.
        code = "cvt.rn.bf16x2.f32 $0, $1, $1;"
        (both,) = self._assembly(code, self._typed(op.args), [i32], pure=True)
        self.values[op.result] = self.let(f"trunc i32 {both} to i16")
        return None

    @functools.cached_property
    def _stored(self) -> set[Value]:
        """The values that go to memory or into a word with others, perhaps in a later trip."""
        ops = list(self.function.walk())
        sources = dict(pair for op in ops if op.regions for pair in merged_values(op))
        found, pending = (
            set[Value](),
            [x for op in ops if op.name in ("store", "pack") for x in op.args],
        )
        for value in pending:
            if value not in found:
                found.add(value)
                pending += sources.get(value, ())
        return found

    def _cast_finite(self, op: Op) -> None:
        code = f"cvt.rn.satfinite.{op.result.type.name[2:]}x2.f32 $0, $1, $1;"
        (both,) = self._assembly(code, self._typed(op.args), [i16], pure=True)
        self.values[op.result] = self.let(f"trunc i16 {both} to i8")

    def _pointer(self, op: Op) -> str:
        index, dtype, own = op.args[0], op.moved[0].type, op.buffer.window_on
        if own is None:
            if self._is_scheduled and op.buffer.small and index.type is i32:
                return self._offset_address(op, dtype)
            base, parts = self.bases[op.buffer], [index]
            # A valid index less a positive constant cannot wrap, so accesses can share the rest.
            if op.buffer.space == "global" and index.op and index.op.name == "add":
                parts = index.op.args if 0 < (integer(index.op.args[1]) or 0) < 2**31 else parts
            for part in parts:
                base = self.address(base, dtype, self.kind(part), self.get(part))
            return base
        at = self.arithmetic("cast", index.type, i64, [self.get(index)])
        window = CLUSTER_WINDOW * own.item.itemsize // dtype.itemsize
        rank = self.let(f"trunc i64 {self.let(f'udiv i64 {at}, {window}')} to i32")
        local = self.address(self.bases[own], dtype, "i64", self.let(f"urem i64 {at}, {window}"))
        space, _, pointer = local.rpartition(" ")
        remote = "ptr addrspace(7)"
        return f"{remote} " + self.call(
            remote, "llvm.nvvm.mapa.shared.cluster", (space, pointer), ("i32", rank)
        )

    def _offset_address(self, op: Op, dtype: DType) -> str:
        """An address that accesses at constant offsets share, with no help from LLVM's optimiser.

        A small buffer leaves room below 2^31, so a valid index less such an offset cannot wrap.
        """
        base, index, offset = self.bases[op.buffer], op.args[0], 0
        if (add := index.made_by("add")) and abs(integer(add.args[1]) or 1 << 20) < 1 << 20:
            index, offset = add.args[0], integer(add.args[1]) or 0
        if op.buffer.space == "global" and index.id:  # LLVM would take three instructions
            space, code = base.rpartition(" ")[0], f"mad.wide.s32 $0, $1, {dtype.itemsize}, $2;"
            call = f'call {space} asm "{code}", "=l,r,l"(i32 {self.get(index)}, {base})'
            base = f"{space} {self.let(call + ' nounwind readnone')}"
        else:
            base = self.address(base, dtype, "i32", self.get(index))
        return self.address(base, dtype, "i64", str(offset))

    def _access(self, op: Op) -> tuple[str, str]:
        """The type that is moved, and the end of the instruction."""
        dtype, count = in_memory(op.moved[0].type), len(op.moved)
        align = dtype.itemsize * (count if op.attrs.get("aligned") else 1)
        return type_text(dtype, count * (count > 1)), f"{self._pointer(op)}, align {align}"

    def _if(self, op: Op) -> None:
        def arm(region: Region) -> list[str]:
            self.ops(region.ops)
            return [self.get(value) for value in region.yields]

        then, otherwise = (functools.partial(arm, region) for region in op.regions)
        kinds = [self.kind(result) for result in op.results]
        results = self._branch(op.args[0], kinds, then, otherwise, op.attrs.get("rare", False))
        self.values.update(zip(op.results, results, strict=True))

    def _branch(
        self, condition: Value, kinds: list[str], then: _Arm, otherwise: _Arm, rare: bool = False
    ) -> list[str]:
        """An `if` with phis. LLVM takes quadratic time to promote a variable for each of many."""
        if condition is TRUE:
            return then()
        second, end, sources = self.name("b"), self.name("b"), []
        self.leave_unless(self.get(condition), second, rare)
        for arm, following in ((then, second), (otherwise, end)):
            values = arm()
            sources.append([f"[{value}, %{self.block}]" for value in values])
            self.jump(end)
            self.place(following)
        return [
            self.let(f"phi {kind} {a}, {b}") for kind, a, b in zip(kinds, *sources, strict=True)
        ]

    def _load(self, op: Op) -> None:
        kind, source = self._access(op)
        traits = ", !invariant.load !0" * self.is_constant(op.buffer)
        (items,) = self._branch(
            op.args[1],
            [kind],
            lambda: [self.let(f"load {kind}, {source}{traits}")],
            lambda: ["zeroinitializer"],
        )
        self.loaded[op] = items
        for n, result in enumerate(op.results):
            item = (
                self.let(f"extractelement {kind} {items}, i32 {n}")
                if len(op.results) > 1
                else items
            )
            self.values[result] = self.from_memory(result.type, item)

    def _select(self, op: Op) -> None:
        """A masked load gives zeros here. LLVM sees that only for a load of one item."""
        mask, value, otherwise = op.args
        load = value.made_by("load")
        if not (load and load.args[1] is mask and otherwise is const(value.type, 0)):
            return self.compute(op)
        self.values[op.result] = self.get(value)
        return None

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
