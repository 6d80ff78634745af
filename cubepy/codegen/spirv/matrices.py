"""`mma` and `load_matrices` as cooperative matrices, and the memory model that those require.

The IR holds a matrix as each lane's values. They are put into a matrix for a product, and taken out
after it, which costs nothing where the driver keeps both in the same registers. A matrix that goes
straight from one instruction to the next is not taken apart.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from cubepy.analysis.uses import count_uses
from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.spirv.addressing import VOLATILE, Addressing
from cubepy.codegen.spirv.memory import DEVICE, SUBGROUP
from cubepy.codegen.spirv.module import Id, Module, Operand
from cubepy.ir.cooperative import LEFT, RESULT, RIGHT, CooperativeProduct
from cubepy.ir.nodes import Function, Op, Value, merged_values
from cubepy.ir.target import Target
from cubepy.ir.types import DType, bf16, f16, i8, i32, u8, u32

_MAKE_AVAILABLE, _MAKE_VISIBLE, _NON_PRIVATE = 0x8, 0x10, 0x20  # memory operands
_ALL_SIGNED = 0xF  # the operands and the result of a product
_Key = tuple[CooperativeProduct, int, tuple[Value, ...]]  # with a role, and the lane's values


def _operands(product: Op) -> Iterator[_Key]:
    how, start = product.attrs["instruction"], 0
    for role in (LEFT, RIGHT, RESULT):
        yield how, role, tuple(product.args[start : (start := start + how.values(role))])


def _result(op: Op) -> _Key:
    return op.attrs["instruction"], op.attrs.get("role", RESULT), tuple(op.results)


def _only_factors(function: Function) -> set[Value]:
    """The values that reach nothing but products, through any branches and loops."""
    sources = {x: pair for op in function.walk() if op.regions for x, pair in merged_values(op)}
    pending = [x for op in function.walk() if not op.regions and op.name != "mma" for x in op.args]
    others = set[Value]()
    while pending:
        if (value := pending.pop()) not in others:
            others.add(value)
            pending += sources.get(value, ())
    return {x for op in function.walk() for x in op.results} - others


class Matrices(Addressing):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, target)
        ops = [op for op in function.walk() if op.name in ("mma", "load_matrices")]
        self.has_matrices = bool(ops)
        self._matrices: dict[_Key, Id] = {}
        self._whole_uses = Counter(key for op in ops if op.name == "mma" for key in _operands(op))
        self._uses = count_uses(function)
        self._only_factors = _only_factors(function) if ops else set()

    def _item_type(self, dtype: DType) -> Id:
        module = self.module
        if dtype is bf16:
            module.require("BFloat16TypeKHR")
            module.require("BFloat16CooperativeMatrixKHR")
            module.extend("SPV_KHR_bfloat16")
            return module.declare("TypeFloat", None, 16, "BFloat16KHR")
        if dtype.bits < 32:
            module.require("Float16" if dtype is f16 else "Int8")
        return module.scalar(dtype)

    def _types(self, how: CooperativeProduct, role: int) -> tuple[DType, Id]:
        """Of an item, and of the matrix. Devices sum unsigned factors as unsigned."""
        self.module.require("CooperativeMatrixKHR")
        self.module.extend("SPV_KHR_cooperative_matrix")
        dtype = how.dtype if role != RESULT else u32 if how.dtype is u8 else how.result_type
        numbers = [self.number(u32, n) for n in (SUBGROUP, *how.shape(role), role)]
        item = self._item_type(dtype)
        return dtype, self.module.declare("TypeCooperativeMatrixKHR", None, item, *numbers)

    def _word_type(self, dtype: DType) -> Id:
        return self.module.declare("TypeVector", None, self._item_type(dtype), 4 // dtype.itemsize)

    def _assembled(self, key: _Key) -> Id:
        if key in self._matrices:
            return self._matrices[key]
        how, role, values = key
        (dtype, kind), items = self._types(how, role), []
        for value in values:
            if role == RESULT:
                items.append(self.same_bits(value.type, dtype, self.get(value)))
                continue
            word, item = (
                self.let("Bitcast", self._word_type(dtype), self.get(value)),
                self._item_type(dtype),
            )
            items += [
                self.let("CompositeExtract", item, word, n) for n in range(4 // dtype.itemsize)
            ]
        matrix = self.let("CompositeConstruct", kind, items[0])
        for n, item in enumerate(items[1:], 1):
            matrix = self.let("CompositeInsert", kind, item, matrix, n)
        return matrix

    def _define(self, op: Op, matrix: Id) -> None:
        how, role, values = key = _result(op)
        self._matrices[key] = matrix
        if all(self._uses[value] == self._whole_uses[key] for value in values):
            return
        dtype = self._types(how, role)[0]
        item, packed = self._item_type(dtype), 4 // dtype.itemsize
        for n, value in enumerate(values):
            places = range(n * packed, (n + 1) * packed)
            items = [self.let("CompositeExtract", item, matrix, place) for place in places]
            if role == RESULT:
                self.values[value] = self.same_bits(dtype, value.type, items[0])
            else:
                word = self.let("CompositeConstruct", self._word_type(dtype), *items)
                self.values[value] = self.let("Bitcast", u32, word)

    def _pack_halves(self, op: Op) -> None:
        """A product unpacks nothing, so its factors need not be opaque."""
        pack = self.halves if op.result in self._only_factors else self._packed
        self.values[op.result] = pack(*map(self.get, op.args))

    def _mma(self, op: Op) -> None:
        how = op.attrs["instruction"]
        operands = [*map(self._assembled, _operands(op)), *[_ALL_SIGNED] * (how.dtype is i8)]
        kind = self._types(how, RESULT)[1]
        self._define(op, self.let("CooperativeMatrixMulAddKHR", kind, *operands))

    def _load_matrices(self, op: Op) -> None:
        how, role = op.attrs["instruction"], op.attrs["role"]
        stride = op.attrs["stride"] * how.dtype.itemsize // (4 * self._array(op).width)
        order, kind = self.number(i32, int(op.attrs["transposed"])), self._types(how, role)[1]
        operands = self._pointer(op, whole=True), order, self.number(u32, stride), _NON_PRIVATE
        self._define(op, self.let("CooperativeMatrixLoadKHR", kind, *operands))


def adopt_vulkan_memory_model(module: Module) -> None:
    """Rewrites the loads and stores of a module that was written for GLSL's model.

    In Vulkan's model a barrier orders only the accesses that are marked as non-private, and each
    access says for itself what `Coherent` said of the variable.
    """
    module.require("VulkanMemoryModel")
    module.require("VulkanMemoryModelDeviceScope")
    module.extend("SPV_KHR_vulkan_memory_model")
    decorations, code = module.sections["decorations"], module.sections["code"]
    coherent = {args[0] for *_, args in decorations if args[1:] == ("Coherent",)}
    constant = {args[0] for *_, args in decorations if args[1:] == ("NonWritable",)}
    decorations[:] = [each for each in decorations if each[3][1:] != ("Coherent",)]
    shared_types = {
        result
        for name, _, result, args in module.sections["globals"]
        if name == "TypePointer"
        and args[0] in ("Workgroup", "StorageBuffer", "PhysicalStorageBuffer")
    }
    bases: dict[Operand | None, Operand] = {}  # of each pointer into memory that others may write
    scope = module.constant(u32, DEVICE)
    for n, (name, kind, result, args) in enumerate(code):
        if name in ("AccessChain", "ConvertUToPtr") and kind in shared_types:
            if args[0] not in constant:
                bases[result] = args[0]
        elif name in ("Load", "Store") and args[0] in bases:
            code[n] = name, kind, result, _marked(name, args, bases[args[0]] in coherent, scope)


def _marked(name: str, args: Sequence[Operand], coherent: bool, scope: Id) -> tuple[Operand, ...]:
    count = 1 if name == "Load" else 2
    flags, *alignment = args[count:] or [0]
    assert isinstance(flags, int)
    if not (coherent or flags & VOLATILE):
        return *args[:count], flags | _NON_PRIVATE, *alignment
    flags |= _NON_PRIVATE | (_MAKE_VISIBLE if name == "Load" else _MAKE_AVAILABLE)
    return *args[:count], flags, *alignment, scope
