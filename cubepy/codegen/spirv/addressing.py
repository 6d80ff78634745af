"""Two further ways to reach a tensor: by items of 8 or 16 bits, and by its address.

An access with {bytes} moves that many, in the low bits of a u32, through a second variable on the
tensor's binding. An `addressed` tensor has no binding. The host passes its address, and each access
makes a pointer from that.
"""

from __future__ import annotations

from cubepy.codegen.abi import Binding, LaunchPlan
from cubepy.codegen.spirv.module import Id, Operand
from cubepy.codegen.spirv.planes import Planes
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import Buffer, Function, Op
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i64, u32, u64, unsigned

VOLATILE, ALIGNED = 0x1, 0x2  # memory operands
_PHYSICAL = "PhysicalStorageBuffer"


class Addressing(Planes):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        self._sizes: dict[Buffer, set[int]] = {}  # of the narrow accesses
        for op in function.walk():
            if "bytes" in op.attrs and "buffer" in op.attrs and not op.buffer.addressed:
                self._sizes.setdefault(op.buffer, set()).add(op.attrs["bytes"])
        self._narrow: dict[tuple[Buffer, int], Id] = {}
        self._constant_blocks: dict[Id, Id] = {}
        super().__init__(function, plan, target)

    def _bind(self, buffer: Buffer, binding: Binding, number: int) -> None:
        super()._bind(buffer, binding, number)
        if buffer not in self._sizes:
            return
        module = self.module
        if not buffer.invariant and not buffer.aliased:
            module.decorate(self._arrays[buffer].variable, "Aliased")
        for size in sorted(self._sizes[buffer]):
            array = module.define("globals", "TypeRuntimeArray", None, self._narrow_type(size))
            module.decorate(array, "ArrayStride", size)
            variable = self._block([array], [0], "StorageBuffer", f"{buffer.name}_u{8 * size}")
            self._number(variable, number, binding.writable)
            for decoration in ["Coherent"] * binding.coherent + ["Aliased"] * (
                not buffer.invariant
            ):
                module.decorate(variable, decoration)
            self._narrow[buffer, size] = variable

    def _narrow_type(self, size: int) -> Id:
        self.module.require(f"StorageBuffer{8 * size}BitAccess")
        if size == 1:
            self.module.extend("SPV_KHR_8bit_storage")
        return self.module.scalar(unsigned(8 * size))

    def _pointer(self, op: Op, item: int = 0, whole: bool = False) -> Id:
        if not op.buffer.addressed:
            return super()._pointer(op, item, whole)
        dtype = op.moved[0].type
        return self._physical(op, self.module.scalar(dtype), dtype.itemsize, item)

    def _physical(self, op: Op, kind: Id, size: int, item: int) -> Id:
        """A pointer to `kind`, for an access to items of `size` bytes."""
        self.module.require("PhysicalStorageBufferAddresses")
        self.module.extend("SPV_KHR_physical_storage_buffer")
        (index, constant), step = self._split(op), op.attrs.get("index_bytes", size)
        wide = self.get(index) if index.type is i64 else self.let("SConvert", i64, self.get(index))
        offset = self.let("Bitcast", u64, self.let("IMul", i64, wide, self.number(i64, step)))
        address = self.let("IAdd", u64, self._base(op.buffer), offset)
        if further := constant * step + item * size:
            address = self.let("IAdd", u64, address, self.number(u64, further % 2**64))
        pointer = self.module.pointer(_PHYSICAL, kind)
        if not op.buffer.invariant:
            return self.let("ConvertUToPtr", pointer, address)
        block = self.let("ConvertUToPtr", self._constant_block(kind), address)
        return self.let("AccessChain", pointer, block, self.number(u32, 0))

    def _base(self, buffer: Buffer) -> Id:
        member = self.number(u32, self._fields[buffer.address, 0].number)
        kind = self.module.pointer(self._slot_storage, self.module.scalar(u64))
        address = self.let("Load", u64, self.let("AccessChain", kind, self._slots, member))
        if buffer.alignment >= WIDE_ACCESS:
            return address
        return self.let("BitwiseAnd", u64, address, self.number(u64, 2**64 - WIDE_ACCESS))

    def _constant_block(self, kind: Id) -> Id:
        """The type of a pointer to one value that nothing writes. Only a member can say that."""
        if kind not in self._constant_blocks:
            block = self.module.define("globals", "TypeStruct", None, kind)
            self.module.decorate(block, "Block")
            for decoration in (("Offset", 0), ("NonWritable",)):
                self.module.append("decorations", "MemberDecorate", block, 0, *decoration)
            self._constant_blocks[kind] = self.module.pointer(_PHYSICAL, block)
        return self._constant_blocks[kind]

    def _places(self, op: Op) -> tuple[Id, int, list[tuple[Id, tuple[Operand, ...]]]]:
        """The type that each instruction moves, its items, and each one's pointer and operands."""
        dtype, narrow = op.moved[0].type, op.attrs.get("bytes")
        step = len(op.moved) if op.attrs.get("aligned") else 1
        kind = self._narrow_type(narrow) if narrow else self.module.vector(dtype, step)
        if not op.buffer.addressed:
            path = self.number(u32, 0), self.convert(op.args[0].type, u32, self.get(op.args[0]))
            pointer = self.module.pointer("StorageBuffer", kind)
            variable = self._narrow[op.buffer, op.attrs["bytes"]]
            return kind, 1, [(self.let("AccessChain", pointer, variable, *path), ())]
        size = narrow or dtype.itemsize
        operands = ALIGNED | VOLATILE * op.buffer.reread, size * step
        starts = range(0, len(op.moved), step)
        return kind, step, [(self._physical(op, kind, size, n), operands) for n in starts]

    def _load(self, op: Op) -> None:
        if not (op.buffer.addressed or "bytes" in op.attrs):
            return super()._load(op)
        dtype: DType = op.result.type

        def read() -> list[Id]:
            kind, step, places = self._places(op)
            loaded = [self.let("Load", kind, pointer, *operands) for pointer, operands in places]
            if "bytes" in op.attrs:
                # The result is made opaque. NVIDIA's driver would otherwise narrow a later `abs` or
                # `count_ones` to 8 or 16 bits, and it miscompiles those.
                wide = self.let("UConvert", u32, loaded[0])
                return [self._xor_unknown_zero(u32, wide, for_branch=True)]
            if step == 1:
                return loaded
            return [self.let("CompositeExtract", dtype, loaded[0], n) for n in range(step)]

        return self._masked(op, read)

    def _store(self, op: Op) -> None:
        if not (op.buffer.addressed or "bytes" in op.attrs):
            return super()._store(op)
        items = [self.get(value) for value in op.moved]
        with self.when(op.args[1]):
            kind, step, places = self._places(op)
            if "bytes" in op.attrs or step > 1:
                items = [self.let("CompositeConstruct" if step > 1 else "UConvert", kind, *items)]
            for (pointer, operands), item in zip(places, items, strict=True):
                self.do("Store", pointer, item, *operands)
        return None
