"""Values, control flow and arithmetic in SPIR-V.

naga takes an operation's sign from its operands' types, so types carry their true sign. It has no
8- or 16-bit types: those are held in 32 bits, integers extended and floats as their bit patterns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cubepy.codegen.spirv.module import Id, Instruction, Module, Operand, Text
from cubepy.ir.nodes import Const, Op, Value
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, TYPES, DType, f16, f32, i32, i64, u32, unsigned

# By the kind of the operands: bool, signed, unsigned, float.
INSTRUCTIONS = {
    "add": ("", "IAdd", "IAdd", "FAdd"),
    "sub": ("", "ISub", "ISub", "FSub"),
    "mul": ("", "IMul", "IMul", "FMul"),
    "div": ("", "", "", "FDiv"),
    "approx_div": ("", "", "", "FDiv"),
    "and": ("LogicalAnd", "BitwiseAnd", "BitwiseAnd", ""),
    "or": ("LogicalOr", "BitwiseOr", "BitwiseOr", ""),
    "xor": ("LogicalNotEqual", "BitwiseXor", "BitwiseXor", ""),
    "not": ("LogicalNot", "Not", "Not", ""),
    "eq": ("", "IEqual", "IEqual", "FOrdEqual"),
    "ne": ("", "INotEqual", "INotEqual", ""),
    "lt": ("", "SLessThan", "ULessThan", "FOrdLessThan"),
    "le": ("", "SLessThanEqual", "ULessThanEqual", "FOrdLessThanEqual"),
    "neg": ("", "", "", "FNegate"),
    "count_ones": ("", "", "BitCount", ""),
    "reverse_bits": ("", "", "BitReverse", ""),
}
EXTENDED = {
    "abs": "FAbs",
    "sqrt": "Sqrt",
    "floor": "Floor",
    "ceil": "Ceil",
    "trunc": "Trunc",
    "rint": "RoundEven",
    "fma": "Fma",
    "approx_exp2": "Exp2",
    "approx_log2": "Log2",
    "approx_sin": "Sin",
    "approx_cos": "Cos",
    "approx_sqrt": "Sqrt",
    "approx_rsqrt": "InverseSqrt",
}
_DEEPEST = 48  # instructions, each of a few brackets. Metal and Direct3D allow 256 open at once.
_ONLY_U32 = ("count_ones", "reverse_bits", "leading_zeros")


def is_legal_arithmetic(op: Op) -> bool:
    name, source, result = op.name, op.args[-1].type, op.result.type
    if name in ("select", "bitcast"):
        return True
    if name == "cast":
        if any(t.is_float and t.bits < 32 for t in (source, result)):
            return source is f16 and result is f32
        return result.is_float or not source.is_float
    if 1 < source.bits < 32 or (name in _ONLY_U32 and source is not u32):
        return False
    if name in INSTRUCTIONS or name == "opaque":
        return True
    if source.is_float:
        return name in EXTENDED or name == "truncate"
    divides = name in ("floordiv", "mod") and not source.is_signed
    return divides or name in ("abs", "min", "max", "shl", "shr", "leading_zeros")


def held_as(dtype: DType) -> DType:
    """The type of the SPIR-V value that holds one of this type."""
    if dtype.bits >= 32 or dtype is BOOL:
        return dtype
    return u32 if dtype.is_float else TYPES[f"{dtype.kind}32"]


class Writer:
    """The base of the SPIR-V emitter. It appends instructions to the entry point's body."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.for_export = target.has("export")
        self.for_naga = target.has("naga")
        self.controls_floats = target.has("float_controls")
        # Mesa's software driver takes any barrier for the whole cube's. Its SIMD planes need none.
        self.in_lockstep = target.has("lockstep")
        self.exits_at_top = any(map(target.has, ("exits_at_top", "lockstep", "export")))
        self.module = Module()
        self.code = self.module.sections["code"]
        self.types: dict[DType | Id, Id] = {}
        self.values: dict[Value, Id] = {}
        self.locals: list[Instruction] = []
        self._depths: dict[Id, int] | None = {} if target.has("shallow_expressions") else None
        self.inputs: dict[str, Id] = {}
        self.glsl = self.module.define("imports", "ExtInstImport", None, Text("GLSL.std.450"))

    def do(self, name: str, *operands: Operand) -> None:
        """Appends an instruction that has no result."""
        self.code.append((name, None, None, operands))

    def let(self, name: str, dtype: DType | Id, *operands: Operand) -> Id:
        """Appends an instruction, and returns its result."""
        if (kind := self.types.get(dtype)) is None:
            kind = dtype if isinstance(dtype, Id) else self.module.scalar(held_as(dtype))
            self.types[dtype] = kind
        self.code.append((name, kind, result := self.module.new_id(), operands))
        if self._depths is not None and name != "Load":
            return self._kept_shallow(self._depths, result, dtype, operands)
        return result

    def _kept_shallow(
        self, depths: dict[Id, int], result: Id, dtype: DType | Id, operands: Sequence[Operand]
    ) -> Id:
        """The result, passed through a variable if its expression has grown deep.

        naga writes a value that is used once inside the expression that uses it, but names a load.
        """
        depth = 1 + max((depths.get(x, 0) for x in operands if isinstance(x, Id)), default=0)
        if depth < _DEEPEST or isinstance(dtype, Id):
            depths[result] = depth
            return result
        self.do("Store", variable := self.variable(self.types[dtype]), result)
        return self.let("Load", dtype, variable)

    def number(self, dtype: DType, value: float) -> Id:
        is_spelt = math.isfinite(value) or not self.for_naga
        if not dtype.is_float or (dtype.bits >= 32 and is_spelt):
            return self.module.constant(held_as(dtype), value)
        bits = int(dtype(value).view(f"u{dtype.itemsize}"))
        if dtype.bits < 32:
            return self.module.constant(u32, bits)
        if dtype is not f32:  # naga refuses NaN and infinite constants
            return self.let("FConvert", dtype, self.number(f32, value))
        return self.let("Bitcast", dtype, self.module.constant(u32, bits))

    def get(self, value: Value) -> Id:
        if value.id:
            return self.values[value]
        return self.number(value.type, value.value if isinstance(value, Const) else 0)

    def operand(self, value: Value) -> Id:
        """For an atomic or a plane operation, on which naga aborts if an earlier loop made it."""
        made = self.get(value)
        return self.let("CopyObject", value.type, made) if self.for_naga else made

    def variable(self, kind: Id) -> Id:
        """naga turns phis into variables anyway, and is safer with ones that it is given."""
        pointer, result = self.module.pointer("Function", kind), self.module.new_id()
        self.locals.append(("Variable", pointer, result, ("Function",)))
        return result

    def built_in(self, name: str, axis: int | None = None) -> Id:
        kind = self.module.vector(u32, 1 if axis is None else 3)
        if name not in self.inputs:
            self.inputs[name] = self.module.define(
                "globals", "Variable", self.module.pointer("Input", kind), "Input"
            )
            self.module.decorate(self.inputs[name], "BuiltIn", name)
        value = self.let("Load", kind, self.inputs[name])
        return value if axis is None else self.let("CompositeExtract", u32, value, axis)

    def place(self, label: Id) -> None:
        """Starts the block with this label."""
        self.code.append(("Label", None, label, ()))

    def fork(self, condition: Id, otherwise: Id, end: Id) -> None:
        """Opens the first arm of a selection."""
        then = self.module.new_id()
        self.do("SelectionMerge", end, "None")
        self.do("BranchConditional", condition, then, otherwise)
        self.place(then)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if isinstance(condition, Const) and condition.value:
            yield
            return
        end = self.module.new_id()
        self.fork(self.get(condition), end, end)
        yield
        self.do("Branch", end)
        self.place(end)

    def compute(self, op: Op) -> None:
        args, result = [*map(self.get, op.args)], op.result
        self.values[result] = self.arithmetic(op.name, op.args[-1].type, result.type, args)

    def arithmetic(self, name: str, source: DType, result: DType, args: Sequence[Id]) -> Id:
        """A pure operation. `source` is the type of its last operand."""
        if name == "sub" and source.is_signed and args[0] == self.number(source, 0):
            name, args = "neg", args[1:]  # `0 - x` needs the same workaround as `-x`, below
        if name in INSTRUCTIONS and (instruction := INSTRUCTIONS[name]["biuf".index(source.kind)]):
            value = self.let(instruction, result, *args)
            is_kept = self.controls_floats or self.for_export  # naga warns, and drops it
            if result.is_float and name not in ("neg", "approx_div") and is_kept:
                self.module.decorate(value, "NoContraction")
            return value
        if source.is_float and name in EXTENDED:
            value = self.let("ExtInst", result, self.glsl, EXTENDED[name], *args)
            if self.controls_floats and name == "fma":
                self.module.decorate(value, "NoContraction")
            return value
        if name == "bitcast" and source.bits >= 32:
            return self.let("Bitcast", result, *args)
        a, b = args[0], args[-1]

        def op(name: str, *operands: Id) -> Id:
            return self.arithmetic(name, source, BOOL if name in ("eq", "lt") else source, operands)

        match name:
            case "select":
                return self.let("Select", result, *args)
            case "ne" if not self.for_naga:
                return self.let("FUnordNotEqual", BOOL, a, b)
            case "ne":  # naga would make the unordered comparison an ordered one
                return self.let("LogicalNot", BOOL, op("eq", a, b))
            case "neg":
                # Where NVIDIA sees an `abs`, it forgets that the least integer stays negative.
                zero = self.number(source, 0)
                if source.is_signed:
                    zero = self._xor_unknown_zero(source, zero, for_branch=True)
                return op("sub", zero, a)
            case "abs":
                return op("select", op("lt", a, self.number(source, 0)), op("neg", a), a)
            case "min" | "max":
                return op("select", op("lt", a, b), *(args if name == "min" else args[::-1]))
            case "shl" | "shr":
                count = self.convert(
                    source, u32, op("and", b, self.number(source, source.bits - 1))
                )
                right = "ShiftRightArithmetic" if source.is_signed else "ShiftRightLogical"
                return self.let("ShiftLeftLogical" if name == "shl" else right, source, a, count)
            case "floordiv" | "mod":
                zero = self.number(source, 0)
                divisor = op("max", b, self.number(source, 1))
                value = self.let("UMod" if name == "mod" else "UDiv", source, a, divisor)
                return op("select", op("eq", b, zero), zero, value)
            case "leading_zeros":
                return op(
                    "sub", self.number(u32, 31), self.let("ExtInst", u32, self.glsl, "FindUMsb", a)
                )
            case "truncate":
                return self.let("ConvertFToS" if result.is_signed else "ConvertFToU", result, a)
            case "pack_halves":
                return self._packed(a, b)
            case "opaque":
                return self._xor_unknown_zero(source, a, for_branch=a != self.number(source, 0))
            case "bitcast":
                before, after = (unsigned(16) if t.is_float else t for t in (source, result))
                return self.convert(before, after, a)
        return self.convert(source, result, a)

    def _xor_unknown_zero(self, dtype: DType, value: Id, for_branch: bool = False) -> Id:
        """XORs the value with a zero that the driver cannot prove to be zero.

        The zero is the high bits of the launch's counts of cubes. If the kernel branched on the
        result, the driver could learn within the branch that they are 0, and remove every
        arithmetic fence there. So a value that is `for_branch` takes its zero from the X count, and
        the fences take theirs from Y and Z.
        """
        bits = unsigned(dtype.bits)
        x, y, z = (self.built_in("NumWorkgroups", axis) for axis in range(3))
        counts, shift = (x, 31) if for_branch else (self.let("BitwiseOr", u32, y, z), 24)
        zero = self.let("ShiftRightLogical", u32, counts, self.number(u32, shift))
        before = self.same_bits(dtype, bits, value)
        after = self.let("BitwiseXor", bits, before, self.convert(u32, bits, zero))
        return self.same_bits(bits, dtype, after)

    def same_bits(self, source: DType, result: DType, value: Id) -> Id:
        return value if source is result else self.let("Bitcast", result, value)

    def halves(self, low: Id, high: Id) -> Id:
        """Two f16 in a word."""
        pair = self.let("CompositeConstruct", self.module.vector(f32, 2), low, high)
        return self.let("ExtInst", u32, self.glsl, "PackHalf2x16", pair)

    def _packed(self, low: Id, high: Id) -> Id:
        """The same but opaque, or the driver would cancel it against an unpacking."""
        return self._xor_unknown_zero(u32, self.halves(low, high))

    def convert(self, source: DType, result: DType, value: Id) -> Id:
        if source is result:
            return value
        if source is f16:
            pair = self.let(
                "ExtInst", self.module.vector(f32, 2), self.glsl, "UnpackHalf2x16", value
            )
            return self.let("CompositeExtract", f32, pair, 0)
        if result is f16:
            return self._packed(value, self.number(f32, 0))
        if result.is_float:
            how = (
                "FConvert"
                if source.is_float
                else "ConvertSToF"
                if source.is_signed
                else "ConvertUToF"
            )
            return self.let(how, result, value)
        before, after = held_as(source), held_as(result)
        if before is i32 and after.bits == 64:
            # Knowing of a sign extension, Mesa gets comparisons wrong and NVIDIA a shift by 31.
            before, value = i64, self._xor_unknown_zero(i64, self.let("SConvert", i64, value))
        elif before.bits != after.bits:
            before = TYPES[f"{before.kind}{after.bits}"]
            value = self.let("SConvert" if before.is_signed else "UConvert", before, value)
        if before is not after:
            value = self.let("Bitcast", after, value)
        if result.bits >= 32 or (result.min <= source.min and source.max <= result.max):
            return value
        if not result.is_signed:
            return self.let("BitwiseAnd", u32, value, self.number(u32, result.max))
        spare = self.number(u32, 32 - result.bits)
        return self.let(
            "ShiftRightArithmetic", i32, self.let("ShiftLeftLogical", i32, value, spare), spare
        )
