"""Reads an exported SPIR-V module back into the IR, so that it can be lowered for another device.

It knows what cubepy's emitter writes for an export, now and in every release, and nothing more: one
function, structured control flow, and variables in place of phis. The variables become values.

    OpStore %v %a                       r = if c: b
    if %c: OpStore %v %b        ->          else: a
    %r = OpLoad %v
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.codegen.abi import LaunchPlan, layout
from cubepy.codegen.spirv.binary import instructions
from cubepy.codegen.spirv.emitter import BUILT_INS, ORDERS_BUFFERS
from cubepy.codegen.spirv.grammar import ENUMS, OPCODES
from cubepy.codegen.spirv.memory import ATOMICS, DEVICE, SPACES, SUBGROUP
from cubepy.codegen.spirv.writer import EXTENDED, INSTRUCTIONS
from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS, Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Buffer, Function, Value, const, undefined
from cubepy.ir.types import BOOL, TYPES, DType, f16, f32, i32, u16, u32, u64

_NAMES = {number: name for name, number in OPCODES.items()}
_ARITHMETIC = {name: ours for ours, names in INSTRUCTIONS.items() for name in names if name}
_ARITHMETIC |= {"Select": "select", "UDiv": "floordiv", "UMod": "mod"}
_ARITHMETIC |= {"ShiftLeftLogical": "shl", "ShiftRightLogical": "shr"}
_ARITHMETIC |= {"ShiftRightArithmetic": "shr"}
_CONVERSIONS = dict.fromkeys(["UConvert", "SConvert", "FConvert", "CopyObject"], "cast")
_CONVERSIONS |= {"ConvertSToF": "cast", "ConvertUToF": "cast", "Bitcast": "bitcast"}
_CONVERSIONS |= {"ConvertFToS": "truncate", "ConvertFToU": "truncate"}
_FUNCTIONS = {ENUMS[name]: ours for ours, name in EXTENDED.items()}
_ATOMICS = {name: ours for ours, name in ATOMICS.items()} | {"FAddEXT": "add"}
_ATOMICS |= {"CompareExchange": "cas", "SMin": "min", "UMin": "min", "SMax": "max", "UMax": "max"}
_REGISTERS = {ENUMS[name]: kind for kind, name in BUILT_INS.items()}
_SPACES = {ENUMS[name]: space for space, name in SPACES.items()}


class _Items(NamedTuple):
    """A vector's type, or an array's. The length of one in a buffer is None."""

    item: Any
    length: int | None


class _Place(NamedTuple):
    """A pointer to so many `items` of a buffer. With no `start`, it is the buffer's variable."""

    buffer: Buffer
    width: int  # of the vectors that the buffer is an array of
    start: Value | None = None
    items: int = 1


def read_module(binary: bytes, plan: LaunchPlan, overlapping: Collection[int]) -> Function:
    """`overlapping` has the positions of the tensors that overlap a written one."""
    return _Reader(binary, plan, overlapping).function()


class _Reader:
    def __init__(self, binary: bytes, plan: LaunchPlan, overlapping: Collection[int]) -> None:
        self.plan, self.b, self.grid = plan, Builder(), Grid(plan.grid.dim, 3)
        self.code = [(_NAMES[opcode], words[1:]) for opcode, words in instructions(binary)]
        # By id: a type, a value, a vector as a list of values, a place, or what loads an input.
        self.defined: dict[int, Any] = {}
        self.variables: dict[int, Value] = {}  # what each one holds at this point
        self.decorations: dict[tuple[int, ...], list[int]] = {}
        self.buffers = [
            Buffer(binding.name, "global", u32, binding.words or None, binding.position)
            for binding in plan.bindings
        ]
        for buffer, binding in zip(self.buffers, plan.bindings, strict=True):
            buffer.written, buffer.aliased = binding.writes, binding.position in overlapping
            buffer.invariant = not (buffer.written or buffer.aliased)
        self.labels = {words[0]: n for n, (name, words) in enumerate(self.code) if name == "Label"}
        self.first_use: dict[int, int] = {}  # of each pointer, in a load or a store
        self.last_use: dict[int, int] = {}
        for n, (name, words) in enumerate(self.code):
            if name in ("Load", "Store"):
                self.first_use.setdefault(pointer := words[2 * (name == "Load")], n)
                self.last_use[pointer] = n

    def function(self) -> Function:
        start = min(self.labels.values())
        for name, words in self.code[:start]:
            self._declare(name, words)
        self._run(start)
        return Function(self.plan.kernel, self.b.region, self.grid, self.buffers)

    def _declare(self, name: str, words: list[int]) -> None:
        defined = self.defined
        match name, words:
            case "Decorate", [target, decoration, *rest]:
                self.decorations[target, decoration] = rest
            case "MemberDecorate", [target, member, decoration, *rest]:
                self.decorations[target, decoration, member] = rest
            case "TypeBool", [result]:
                defined[result] = BOOL
            case "TypeInt", [result, bits, is_signed]:
                defined[result] = TYPES[f"{'ui'[is_signed]}{bits}"]
            case "TypeFloat", [result, bits]:
                defined[result] = TYPES[f"f{bits}"]
            case "TypeVector", [result, item, length]:
                defined[result] = _Items(defined[item], length)
            case "TypeArray", [result, item, length]:
                defined[result] = _Items(defined[item], integer(defined[length]))
            case "TypeRuntimeArray", [result, item]:
                defined[result] = _Items(defined[item], None)
            case "TypeStruct", [result, *members]:
                defined[result] = result, [defined[member] for member in members]
            case "TypePointer", [result, _, pointee]:
                defined[result] = defined[pointee]
            case (("ConstantTrue" | "ConstantFalse"), [_, result]):
                defined[result] = TRUE if name == "ConstantTrue" else FALSE
            case "Constant", [kind, result, *bits]:
                number = np.array(bits, "<u4").view(defined[kind].dtype).item()
                defined[result] = const(defined[kind], number)
            case "ConstantComposite", [_, result, *items]:
                defined[result] = [defined[item] for item in items]
            case "Variable", [kind, result, storage, *contents]:
                self._variable(defined[kind], result, storage, contents)

    def _variable(self, kind: Any, result: int, storage: int, contents: list[int]) -> None:
        if storage == ENUMS["Input"]:
            register = _REGISTERS[self.decorations[result, ENUMS["BuiltIn"]][0]]
            self.defined[result] = lambda: self._register(register, kind)
        elif storage == ENUMS["StorageBuffer"]:
            self.defined[result] = self._binding(result, *kind)
        elif isinstance(kind, DType):
            self.variables[result] = undefined(kind)
        else:
            (item, width), space = _as_vector(kind.item), _SPACES[storage]
            buffer = Buffer(space, space, item, kind.length * width, alignment=WIDE_ACCESS)
            buffer.written, buffer.invariant = not contents, bool(contents)
            if contents:
                buffer.contents = np.array([x.value for x in self.defined[contents[0]]], item.dtype)
            self.defined[result] = _Place(buffer, width)

    def _binding(self, variable: int, block: int, members: list[Any]) -> Any:
        (number,) = self.decorations[variable, ENUMS["Binding"]]
        tensors = sum(buffer.argument is not None for buffer in self.buffers)
        if isinstance(members[0], DType):
            offsets = (self.decorations[block, ENUMS["Offset"], n][0] for n in range(len(members)))
            return [*map(self._scalar, members, offsets)]
        buffer = self.buffers[number - (bool(self.plan.slots) and number > tensors)]
        buffer.item, width = _as_vector(members[0].item)
        buffer.alignment = buffer.item.itemsize * width
        buffer.reread = (variable, ENUMS["Coherent"]) in self.decorations
        return _Place(buffer, width)

    def _scalar(self, dtype: DType, offset: int) -> Callable[[], Value]:
        """What loads a member of the struct of scalars, which is a slot or a word of one."""
        pairs = zip(self.plan.slots, layout(self.plan.slots)[1], strict=True)
        slot, start = [pair for pair in pairs if pair[1] <= offset][-1]
        word = {"word": (offset - start) // 4} if dtype.bits < slot.type.bits else {}
        return lambda: self.b.op("param", type=dtype, slot=slot, **word)

    def _register(self, kind: str, of_type: Any) -> Value | list[Value]:
        b = self.b
        if isinstance(of_type, DType):
            return b.cast(b.op("register", kind=kind), u32)
        if kind == "unit":  # a lowering may give the cube another shape
            return [b.cast(b.position(self.grid, kind, axis), u32) for axis in range(3)]
        return [b.cast(b.op("register", kind=kind, axis=axis), u32) for axis in range(3)]

    def _run(self, at: int, changing: Sequence[int] = ()) -> list[Value]:
        """Reads on to the end of an arm, or of a loop's trip.

        Gives whether it got there without leaving a loop, then what `changing` variables hold.
        """
        while True:
            name, words = self.code[at]
            if name == "SelectionMerge":
                at = self._selection(at)
            elif name == "Branch" and self.code[self.labels[words[0]] + 1][0] == "LoopMerge":
                at = self._loop(self.labels[words[0]] + 1)
            elif name == "BranchConditional":  # it leaves the loop, or goes on below
                return self._fork(self.defined[words[0]], at + 1, None, changing)
            elif name in ("Branch", "Return"):
                return [TRUE, *map(self.variables.__getitem__, changing)]
            else:
                self._instruction(name, words)
                at += 1

    def _changed_between(self, start: int, end: int) -> list[int]:
        """The variables that this code sets and shares with the code around it."""
        stored = dict.fromkeys(words[0] for name, words in self.code[start:end] if name == "Store")
        shared = (x for x in stored if self.first_use[x] < start or self.last_use[x] > end)
        return [variable for variable in shared if variable in self.variables]

    def _fork(
        self, condition: Value, then: int, otherwise: int | None, changing: Sequence[int]
    ) -> list[Value]:
        """The arms are given by where they start. None is one that leaves the loop."""
        before = [self.variables[variable] for variable in changing]

        def arm(start: int | None) -> list[Value]:
            self.variables.update(zip(changing, before, strict=True))
            return [FALSE, *before] if start is None else self._run(start, changing)

        return self.b.if_(condition, lambda: arm(then), lambda: arm(otherwise))

    def _selection(self, at: int) -> int:
        condition, then, otherwise = self.code[at + 1][1]
        end, first, second = (self.labels[x] for x in (self.code[at][1][0], then, otherwise))
        changing = self._changed_between(at, end)
        _, *merged = self._fork(
            self.defined[condition], first, None if second == end else second, changing
        )
        self.variables.update(zip(changing, merged, strict=True))
        return end

    def _loop(self, at: int) -> int:
        end = self.labels[self.code[at][1][0]]
        changing = self._changed_between(at, end)

        def trip(_: Value, carried: list[Value]) -> list[Value]:
            self.variables.update(zip(changing, carried, strict=True))
            return self._run(at + 2, changing)

        results = self.b.loop(UNBOUNDED, [self.variables[x] for x in changing], trip)
        self.variables.update(zip(changing, results, strict=True))
        return end

    def _instruction(self, name: str, words: list[int]) -> None:
        defined = self.defined
        if name == "Variable":
            self._declare(name, words)
        elif name == "Store":
            self._store(words[0], defined[words[1]])
        elif name == "ControlBarrier":
            waiting, reach, semantics = (integer(defined[word]) or 0 for word in words)
            scope = "plane" if waiting == SUBGROUP else "storage" if reach == DEVICE else "cube"
            self.b.emit("barrier", scope=scope, shared_only=not semantics & ORDERS_BUFFERS)
        elif name != "Label":
            defined[words[1]] = self._result(name, defined[words[0]], words[2:])

    def _store(self, pointer: int, stored: Any) -> None:
        if pointer in self.variables:
            self.variables[pointer] = stored
            return
        place = self.defined[pointer]
        items = stored if place.items > 1 else [stored]
        self.b.emit("store", [place.start, TRUE, *items], **_attributes(place))

    def _load(self, pointer: int) -> Any:
        if pointer in self.variables:
            return self.variables[pointer]
        if not isinstance(place := self.defined[pointer], _Place):
            return place()
        item = place.buffer.item
        assert place.start and isinstance(item, DType)
        items = self.b.emit("load", [place.start, TRUE], [item] * place.items, **_attributes(place))
        return items if place.items > 1 else items[0]

    def _pointer(self, base: Any, path: list[Value]) -> Any:
        if not isinstance(base, _Place):
            return base[integer(path[0])]
        b, (row, *within) = self.b, path[base.buffer.space == "global" :]
        index = b.op("mul", b.cast(row, i32), base.width)
        if within:
            return base._replace(start=b.op("add", index, b.cast(within[0], i32)))
        return base._replace(start=index, items=base.width)

    def _result(self, name: str, kind: Any, words: list[int]) -> Any:
        b, defined = self.b, self.defined
        if name == "Load":
            return self._load(words[0])
        if name == "CompositeExtract":
            return defined[words[0]][words[1]]
        if name == "ExtInst":
            return self._extended(words[1], [defined[word] for word in words[2:]])
        if name.startswith("GroupNonUniform"):
            return self._across_plane(name.removeprefix("GroupNonUniform"), words[1:])
        args = [defined[word] for word in words]
        if name == "AccessChain":
            return self._pointer(args[0], args[1:])
        if name == "CompositeConstruct":
            return args
        if name.startswith("Atomic"):
            what = _ATOMICS[name.removeprefix("Atomic")]
            operands = [args[0].start, TRUE, *(args[:3:-1] if what == "cas" else args[3:])]
            return b.emit("atomic", operands, [kind], buffer=args[0].buffer, kind=what)[0]
        if name in _CONVERSIONS:
            return args[0] if args[0].type is kind else b.op(_CONVERSIONS[name], *args, type=kind)
        if name == "FDiv":  # Vulkan approximates it in f32, and the module corrects that
            return b.op("approx_div" if kind is f32 else "div", *args)
        if name.startswith("Shift"):
            args[1] = b.cast(args[1], kind)
        return b.op(_ARITHMETIC[name], *args)

    def _extended(self, number: int, args: list[Value]) -> Any:
        b = self.b
        if number == ENUMS["FindUMsb"]:
            return b.op("sub", 31, b.op("leading_zeros", *args))
        if number == ENUMS["UnpackHalf2x16"]:
            halves = (b.cast(b.op("shr", args[0], shift), u16) for shift in (0, 16))
            return [b.cast(b.op("bitcast", half, type=f16), f32) for half in halves]
        if number == ENUMS["Sqrt"]:
            return b.op("approx_sqrt" if args[0].type is f32 else "sqrt", *args)
        return b.op(_FUNCTIONS[number], *args)

    def _across_plane(self, name: str, words: list[int]) -> Any:
        b, last = self.b, self.defined[words[-1]]
        if name == "Ballot":
            (votes,) = b.emit("plane_ballot", [last], [u64])
            return [b.cast(b.op("shr", votes, shift), u32) for shift in (0, 32)]
        if name == "Shuffle":
            value = self.defined[words[0]]
            return b.emit("plane_shuffle", [value, b.cast(last, i32)], [value.type])[0]
        kind = {"All": "and", "Any": "or"}.get(name) or name[1:].lower()
        if len(words) == 1 or words[0] == ENUMS["Reduce"]:
            return b.emit("plane_reduce", [last], [last.type], kind=kind)[0]
        inclusive = words[0] == ENUMS["InclusiveScan"]
        return b.emit("plane_scan", [last], [last.type], kind=kind, inclusive=inclusive)[0]


def _as_vector(kind: Any) -> tuple[DType, int]:
    return (kind, 1) if isinstance(kind, DType) else kind


def _attributes(place: _Place) -> dict[str, Any]:
    return {"buffer": place.buffer} | ({"aligned": True} if place.items > 1 else {})
