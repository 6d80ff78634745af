"""Emits one unit's code as LLVM IR: the control flow and the parameters.

The PTX back end adds the GPU's memory and intrinsics to this, and the CPU's adds SIMD lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

from cubepy.codegen.abi import Binding, LaunchPlan
from cubepy.codegen.llvm.lines import LineTable
from cubepy.codegen.llvm.writer import Writer, constant_text, type_text
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import UNBOUNDED, Buffer, Function, Op, Region, Value
from cubepy.ir.types import BOOL, DType, u8

_LONGEST_BLOCK = 128  # instruction selection is quadratic in it; LLVM merges blocks again
Variable = tuple[Value, str]  # the value that it will hold, and its address


def in_memory(dtype: DType) -> DType:
    return u8 if dtype is BOOL else dtype


def byte_size(buffer: Buffer) -> int:
    return max(buffer.bytes, 1)


class Emitter(Writer):
    """A method `_name(op)` emits the operation of that name. `compute` emits all the others."""

    line_table: LineTable | None = None  # with one, instructions say which line they come from

    def __init__(self, function: Function, plan: LaunchPlan, global_pointer: str) -> None:
        super().__init__()
        self.function, self.plan = function, plan
        self.values: dict[Value, str] = {}
        self.bases: dict[Buffer, str] = {}  # typed pointers
        self.slots: dict[Slot, str] = {}
        self.parameters: list[tuple[str, str, str]] = []  # type, attributes, name
        self._tag, self._tagged = "", 0
        self._names = {op.name for op in function.walk()}
        buffers = iter(function.buffers)
        for n, parameter in enumerate(plan.parameters):
            if isinstance(parameter, Binding):
                buffer = next(buffers)
                self.bases[buffer] = f"{global_pointer} %p{n}"
                alone = not buffer.aliased and not self._names & {
                    "barrier",
                    "fence",
                    "masked_barrier",
                    "atomic",
                    "inline_ptx",
                }
                # `noalias` lets LLVM move accesses across whatever orders them between threads.
                exclusive = buffer.argument is not None and (alone or self.is_constant(buffer))
                self.parameters.append((global_pointer, "noalias" * exclusive, f"%p{n}"))
            else:
                self.slots[parameter] = f"%p{n}"
                self.parameters.append((type_text(parameter.type), "", f"%p{n}"))

    def is_constant(self, buffer: Buffer) -> bool:
        """Whether nothing writes the buffer while the kernel runs.

        That is not known if there is inline PTX, which may wait for another kernel that writes it.
        """
        return buffer.invariant and "inline_ptx" not in self._names

    def signature(self) -> str:
        return ", ".join(map(" ".join, self.parameters))

    def table(self, buffer: Buffer, space: str = "") -> str:
        """Declares a constant table, and gives a typed pointer to it."""
        assert buffer.contents is not None
        data = "".join(f"\\{byte:02X}" for byte in buffer.contents.tobytes() or b"\0")
        name = self.name("@$table")
        self.globals[
            f'{name} = private {space} constant [{byte_size(buffer)} x i8] c"{data}", align 16'
        ] = None
        return f"ptr {space} {name}"

    def get(self, value: Value) -> str:
        return self.values[value] if value.id else constant_text(value)

    def kind(self, value: Value) -> str:
        """The LLVM type that holds a value."""
        return type_text(value.type)

    def address(self, base: str, dtype: DType, index_type: str, index: str) -> str:
        """A typed pointer to an item."""
        pointer = self.let(
            f"getelementptr {type_text(in_memory(dtype))}, {base}, {index_type} {index}"
        )
        return f"{base.rpartition(' ')[0]} {pointer}"

    def from_memory(self, dtype: DType, value: str, lanes: int = 0) -> str:
        zero = "zeroinitializer"
        return self.arithmetic("ne", u8, BOOL, [value, zero], lanes) if dtype is BOOL else value

    def to_memory(self, dtype: DType, value: str, lanes: int = 0) -> str:
        return self.arithmetic("cast", BOOL, u8, [value], lanes) if dtype is BOOL else value

    def ops(self, ops: Sequence[Op]) -> None:
        outer = self._tag
        for n, op in enumerate(ops, 1):
            if n % _LONGEST_BLOCK == 0:
                self.jump(following := self.name("b"))
                self.place(following)
            if self.line_table and op.location:
                self._change_tag(self.line_table.tag(op.location))
            getattr(self, "_" + op.name, self.compute)(op)
        self._change_tag(outer)

    def _change_tag(self, tag: str) -> None:
        """Appends the old source line's tag to the instructions written since the last change."""
        if tag != (old := self._tag):
            written = self.lines[self._tagged :]
            self.lines[self._tagged :] = [line + old * (line[-1] != ":") for line in written]
            self._tag, self._tagged = tag, len(self.lines)

    def compute(self, op: Op) -> None:
        args = [self.get(arg) for arg in op.args]
        self.values[op.result] = self.arithmetic(op.name, op.args[-1].type, op.result.type, args)

    def _param(self, op: Op) -> None:
        self.values[op.result] = self.slots[op.attrs["slot"]]

    def variables(self, values: Sequence[Value]) -> list[Variable]:
        return [(value, self.variable(self.kind(value))) for value in values]

    def as_held_by(self, holder: Value, value: Value) -> str:
        """The value in the LLVM type of `holder`. On the CPU that may need a broadcast."""
        return self.get(value)

    def assign(self, variables: Sequence[Variable], values: Sequence[Value]) -> None:
        texts = [
            self.as_held_by(holder, value)
            for (holder, _), value in zip(variables, values, strict=True)
        ]
        for (holder, address), text in zip(variables, texts, strict=True):
            self.do(f"store {self.kind(holder)} {text}, ptr {address}")

    def fetch(self, variables: Sequence[Variable]) -> None:
        """Loads each variable, and makes that the value of the IR that it stands for."""
        for holder, address in variables:
            self.values[holder] = self.let(f"load {self.kind(holder)}, ptr {address}")

    def arm(self, region: Region, results: Sequence[Variable]) -> None:
        self.ops(region.ops)
        self.assign(results, region.yields)

    def _if(self, op: Op) -> None:
        results, otherwise, end = self.variables(op.results), self.name("b"), self.name("b")
        self.leave_unless(self.get(op.args[0]), otherwise, op.attrs.get("rare", False))
        for region, following in zip(op.regions, (otherwise, end), strict=True):
            self.arm(region, results)
            self.jump(end)
            self.place(following)
        self.fetch(results)

    def trips(self, loop: Op, stop: str | None) -> AbstractContextManager[tuple[str, str]]:
        """The LLVM loop for one of the IR's. It gives its counter, and the label to leave it by."""
        return self.counting(type_text(loop.args[0].type), "0", stop)

    def _loop(self, op: Op) -> None:
        (body,), count = op.regions, op.args[0]
        carried = self.variables(body.params[1:])
        self.assign(carried, op.args[1:])
        stop = None if count is UNBOUNDED else self.get(count)
        with self.trips(op, stop) as (trip, end):
            self.values[body.params[0]] = trip
            self.fetch(carried)
            self.ops(body.ops)
            self.assign(carried, body.yields[1:])
            self.leave_unless(self.get(body.yields[0]), end)
        self.fetch(
            [(result, address) for result, (_, address) in zip(op.results, carried, strict=True)]
        )

    def atomic_instruction(self, op: Op, pointer: str, operands: Sequence[str], scope: str) -> str:
        """One atomic on one item. `scope` is LLVM's, or empty."""
        dtype, kind = op.result.type, op.attrs["kind"]
        text, bits = type_text(dtype), f"i{dtype.bits}"
        tail = f"{scope} monotonic, align {dtype.itemsize}"
        if kind == "load":
            return self.let(f"load atomic {text}, {pointer} {tail}")
        if kind == "cas":
            old, new = (self.let(f"bitcast {text} {x} to {bits}") for x in operands)
            pair = self.let(
                f"cmpxchg {pointer}, {bits} {old}, {bits} {new} {scope} monotonic monotonic"
            )
            return self.let(
                f"bitcast {bits} {self.let(f'extractvalue {{{bits}, i1}} {pair}, 0')} to {text}"
            )
        if dtype.is_float and kind != "swap":
            kind = {"add": "fadd", "min": "fminimum", "max": "fmaximum"}[kind]
        elif kind in ("min", "max") and not dtype.is_signed:
            kind = "u" + kind
        return self.let(
            f"atomicrmw {kind.replace('swap', 'xchg')} {pointer}, {text} {operands[0]} {tail}"
        )
