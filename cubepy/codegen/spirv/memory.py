"""Buffers, scalars from the host, and the loads, stores and atomics on them.

`lowering.storage` has already made each buffer an array of one 32- or 64-bit type.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cubepy.analysis.affine import constant_offset
from cubepy.codegen.abi import Binding, LaunchPlan, shared_places
from cubepy.codegen.bindings import aligned_items, items_at_once, scalar_fields, vector_widths
from cubepy.codegen.spirv.module import Id, Text
from cubepy.codegen.spirv.writer import Writer
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i32, u32, unsigned
from cubepy.support.arithmetic import ceil_div, floor_log2

DEVICE, WORKGROUP, SUBGROUP = 1, 2, 3  # scopes
SPACES = {"shared": "Workgroup", "local": "Function", "constant": "Private"}
ATOMICS = {
    "add": "IAdd",
    "and": "And",
    "or": "Or",
    "xor": "Xor",
    "swap": "Exchange",
    "load": "Load",
}


class _Array(NamedTuple):
    variable: Id
    storage: str
    element: DType
    width: int  # it is an array of vectors this long, so that wide accesses are whole items


def _shared_starts(function: Function, accesses: list[Op], target: Target) -> dict[Buffer, int]:
    """Where each shared buffer starts, if shared memory is to be laid out by hand.

    That lets a buffer be an array of vectors of each width that it is accessed by. Otherwise a
    narrow access takes the components of a wide vector one by one, at more cost.
    """
    plain = [op for op in accesses if op.buffer.space == "shared" and op.name != "load_matrices"]
    is_mixed = len({(x.buffer, aligned_items(x)) for x in plain}) > len({x.buffer for x in plain})
    if not (is_mixed and target.has("shared_views")):
        return {}
    starts, size = shared_places(function)
    return starts if size <= target.shared_bytes else {}


class Memory(Writer):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(target)
        self.plan = plan
        self._arrays: dict[Buffer, _Array] = {}
        accesses = [op for op in function.walk() if "buffer" in op.attrs]
        self._elements = {op.buffer: op.moved[0].type for op in accesses}
        self._widths = vector_widths(accesses, target)
        self._views: dict[tuple[Buffer, int], _Array] = {}
        self._starts = _shared_starts(function, accesses, target)
        pairs = zip(function.buffers, plan.bindings, strict=True)
        bound = [(buffer, binding) for buffer, binding in pairs if not buffer.addressed]
        tensors = sum(binding.position is not None for _, binding in bound)
        in_buffer = bool(plan.slots) and not plan.pushes_slots
        for n, (buffer, binding) in enumerate(bound):
            self._bind(buffer, binding, n + (in_buffer and n >= tensors))
        if plan.slots:
            self._declare_slots(function, tensors)

    def _block(self, members: list[Id], offsets: list[int], storage: str, name: str) -> Id:
        module = self.module
        block = module.define("globals", "TypeStruct", None, *members)
        module.decorate(block, "Block")
        for n, offset in enumerate(offsets):
            module.append("decorations", "MemberDecorate", block, n, "Offset", offset)
        variable = module.define("globals", "Variable", module.pointer(storage, block), storage)
        module.append("names", "Name", variable, Text(name))
        return variable

    def _number(self, variable: Id, binding: int, writable: bool) -> None:
        self.module.decorate(variable, "DescriptorSet", 0)
        self.module.decorate(variable, "Binding", binding)
        if not writable:
            self.module.decorate(variable, "NonWritable")

    def _bind(self, buffer: Buffer, binding: Binding, number: int) -> None:
        element, width = self._elements.get(buffer, u32), self._widths.get(buffer, 1)
        array = self.module.define(
            "globals", "TypeRuntimeArray", None, self.module.vector(element, width)
        )
        self.module.decorate(array, "ArrayStride", element.itemsize * width)
        variable = self._block([array], [0], "StorageBuffer", buffer.name)
        self._number(variable, number, binding.writable)
        if binding.coherent:
            self.module.decorate(variable, "Coherent")
        if (self.for_export or not self.for_naga) and buffer.aliased and not buffer.invariant:
            self.module.decorate(variable, "Aliased")
        self._arrays[buffer] = _Array(variable, "StorageBuffer", element, width)

    def _declare_slots(self, function: Function, binding: int) -> None:
        self._fields = scalar_fields(function, self.plan.slots)
        self._slot_storage = "PushConstant" if self.plan.pushes_slots else "StorageBuffer"
        members = [self.module.scalar(field.type) for field in self._fields.values()]
        offsets = [field.offset for field in self._fields.values()]
        self._slots = self._block(members, offsets, self._slot_storage, "scalars")
        if not self.plan.pushes_slots:
            self._number(self._slots, binding, writable=False)

    def _param(self, op: Op) -> None:
        field = self._fields[op.attrs["slot"], op.attrs.get("word", 0)]
        dtype, member = field.type, self.number(u32, field.number)
        kind = self.module.pointer(self._slot_storage, self.module.scalar(dtype))
        self.values[op.result] = self.let(
            "Load", dtype, self.let("AccessChain", kind, self._slots, member)
        )

    def _view(self, buffer: Buffer, width: int) -> _Array:
        """A shared buffer as vectors of this width. All such blocks start at the same address."""
        if (buffer, width) not in self._views:
            module, element = self.module, self._elements[buffer]
            module.minor_version = 4
            module.require("WorkgroupMemoryExplicitLayoutKHR")
            module.extend("SPV_KHR_workgroup_memory_explicit_layout")
            length = module.constant(u32, max(ceil_div(buffer.bytes, element.itemsize * width), 1))
            kind = module.define(
                "globals", "TypeArray", None, module.vector(element, width), length
            )
            module.decorate(kind, "ArrayStride", element.itemsize * width)
            variable = self._block([kind], [self._starts[buffer]], "Workgroup", buffer.name)
            module.decorate(variable, "Aliased")
            self._views[buffer, width] = _Array(variable, "Workgroup", element, width)
        return self._views[buffer, width]

    def _array(self, op: Op) -> _Array:
        """The variable through which an access reaches its buffer."""
        if (buffer := op.buffer) in self._starts:
            is_matrix = op.name == "load_matrices"
            return self._view(buffer, self._widths[buffer] if is_matrix else aligned_items(op))
        if buffer in self._arrays:
            return self._arrays[buffer]
        module, element, width = self.module, self._elements[buffer], self._widths[buffer]
        length = max(ceil_div(buffer.bytes, element.itemsize * width), 1)
        initial = []
        if buffer.contents is not None:  # as bits, since naga refuses NaN and infinite constants
            element = unsigned(element.bits)
            data = buffer.contents.tobytes().ljust(length * element.itemsize, b"\0")
            initial = [
                module.constant(element, x) for x in np.frombuffer(data, element.dtype).tolist()
            ]
        kind = module.declare(
            "TypeArray", None, module.vector(element, width), module.constant(u32, length)
        )
        storage = SPACES[buffer.space]
        if storage == "Function":
            variable = self.variable(kind)
        else:
            contents = [module.declare("ConstantComposite", kind, *initial)] if initial else []
            variable = module.define(
                "globals", "Variable", module.pointer(storage, kind), storage, *contents
            )
        return self._arrays.setdefault(buffer, _Array(variable, storage, element, width))

    def _pointer(self, op: Op, item: int = 0, whole: bool = False) -> Id:
        """Made at each use: naga refuses a pointer that outlives the loop that made it."""
        array, (index, offset) = self._array(op), self._split(op)
        if array.width == 1 or op.args[0].type is not i32:
            index, offset = op.args[0], 0
        rows, offset = divmod(offset + item, array.width)
        path = [self._plus(self.convert(index.type, u32, self.get(index)), offset)]
        if array.width > 1:  # the shift is signed, since only the whole index cannot be negative
            bits, last = (self.number(u32, n) for n in (floor_log2(array.width), array.width - 1))
            shifted = self.let("ShiftRightArithmetic", i32, self.same_bits(u32, i32, path[0]), bits)
            within = [] if whole else [self.let("BitwiseAnd", u32, path[0], last)]
            path = [self.same_bits(i32, u32, shifted), *within]
        path[0] = self._plus(path[0], rows)
        if array.storage == "StorageBuffer" or op.buffer in self._starts:
            path.insert(0, self.number(u32, 0))
        kind = self.module.vector(array.element, array.width if whole else 1)
        return self.let(
            "AccessChain", self.module.pointer(array.storage, kind), array.variable, *path
        )

    def _split(self, op: Op) -> tuple[Value, int]:
        """The index and its constant term, apart, so that accesses can share the rest."""
        return constant_offset(op.args[0]) if op.buffer.small else (op.args[0], 0)

    def _plus(self, index: Id, offset: int) -> Id:
        return self.let("IAdd", u32, index, self.number(u32, offset % 2**32)) if offset else index

    def _step(self, op: Op) -> int:
        return items_at_once(op, self._array(op).width)

    def _masked(self, op: Op, access: Callable[[], list[Id]]) -> None:
        if op.args[1] is TRUE:
            self.values.update(zip(op.results, access(), strict=True))
            return
        variables = [self.variable(self.module.scalar(result.type)) for result in op.results]
        for variable, result in zip(variables, op.results, strict=True):
            self.do("Store", variable, self.number(result.type, 0))
        with self.when(op.args[1]):
            for variable, value in zip(variables, access(), strict=True):
                self.do("Store", variable, value)
        for variable, result in zip(variables, op.results, strict=True):
            self.values[result] = self.let("Load", result.type, variable)

    def _load(self, op: Op) -> None:
        dtype, element, count = op.result.type, self._array(op).element, len(op.results)

        def read() -> list[Id]:
            if (step := self._step(op)) > 1:
                kind, starts = self.module.vector(dtype, step), range(0, count, step)
                vectors = [self.let("Load", kind, self._pointer(op, n, whole=True)) for n in starts]
                return [
                    self.let("CompositeExtract", dtype, items, n)
                    for items in vectors
                    for n in range(step)
                ]
            loaded = [self.let("Load", element, self._pointer(op, n)) for n in range(count)]
            return [x if element is dtype else self.let("Bitcast", dtype, x) for x in loaded]

        self._masked(op, read)

    def _store(self, op: Op) -> None:
        items, step = [self.get(value) for value in op.moved], self._step(op)
        kind = self.module.vector(op.moved[0].type, step)
        with self.when(op.args[1]):
            for n in range(0, len(items), step):
                pointer, parts = self._pointer(op, n, whole=step > 1), items[n : n + step]
                whole = self.let("CompositeConstruct", kind, *parts) if step > 1 else parts[0]
                self.do("Store", pointer, whole)

    def _atomic(self, op: Op) -> None:
        dtype, kind = op.result.type, op.attrs["kind"]
        name = ATOMICS.get(kind) or ("S" if dtype.is_signed else "U") + kind.title()
        operands = [self.operand(arg) for arg in op.args[2:]]
        relaxed = self.number(u32, 0)
        if kind == "cas":
            name, operands = "CompareExchange", [relaxed, *operands[::-1]]
        elif kind == "add" and dtype.is_float:
            name = "FAddEXT"
            self.module.require("AtomicFloat32AddEXT")
            self.module.append("extensions", "Extension", Text("SPV_EXT_shader_atomic_float_add"))
        if dtype.bits == 64:
            self.module.require("Int64Atomics")
        scope = self.number(u32, WORKGROUP if op.buffer.space == "shared" else DEVICE)
        self._masked(
            op,
            lambda: [
                self.let("Atomic" + name, dtype, self._pointer(op), scope, relaxed, *operands)
            ],
        )
