"""Buffers, scalars from the host, and the loads, stores and atomics on them.

The bindings are those of SPIR-V. A user's name appears only after a prefix, and in ASCII.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from cubepy.codegen.abi import LaunchPlan, ascii_name
from cubepy.codegen.bindings import Field, items_at_once, scalar_fields, vector_widths
from cubepy.codegen.wgsl.writer import Writer, same_bits
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Buffer, Function, Op
from cubepy.ir.target import Target
from cubepy.ir.types import DType, u32
from cubepy.lowering.legalize import refusal
from cubepy.support.arithmetic import ceil_div, floor_log2, round_up

_ATOMICS = {"swap": "Exchange"}
_LONGEST_TABLE = 32767  # words in an array's constructor, in Chromium
SHARED_GRANULE = 16  # WebGPU rounds each shared variable's size up to this


class _Array(NamedTuple):
    name: str
    element: DType
    width: int  # it is an array of vectors this long
    is_atomic: bool
    length: int | None  # in vectors

    @property
    def type(self) -> str:
        vector = f"vec{self.width}<{self.element}>" if self.width > 1 else str(self.element)
        item = f"atomic<{self.element}>" if self.is_atomic else vector
        return f"array<{item}, {self.length}>" if self.length else f"array<{item}>"


class Memory(Writer):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__()
        self.declarations: list[str] = []
        self.shared_bytes = 0
        self._arrays: dict[Buffer, _Array] = {}
        accesses = [op for op in function.walk() if "buffer" in op.attrs]
        self._accesses = {op.buffer: op for op in accesses}
        self._widths = vector_widths(accesses, target)
        # WGSL cannot mark a buffer as coherent, but an atomic load is never moved ahead of a store.
        self._has_atomics = {op.buffer for op in accesses if op.name == "atomic"}
        self._has_atomics.update(b for b in function.buffers if b.reread and b.written)
        tensors = sum(binding.position is not None for binding in plan.bindings)
        for n, (buffer, binding) in enumerate(zip(function.buffers, plan.bindings, strict=True)):
            array, access = self._array(buffer), "read_write" if binding.writable else "read"
            self._bind(n + (bool(plan.slots) and n >= tensors), access, array.name, array.type)
            if buffer not in self._accesses:  # so that a host's automatic layout has it too
                self.line(f"_ = arrayLength(&{array.name});")
        self._fields = scalar_fields(function, plan.slots)
        if plan.slots:
            members = (f"  n{field.number}: {field.type},\n" for field in self._padded_fields())
            self.declarations.append(f"struct Scalars {{\n{''.join(members)}}}")
            self._bind(tensors, "read", "scalars", "Scalars")
        for buffer, access_op in self._accesses.items():
            if buffer.space != "global":
                self._declare(buffer, access_op)

    def _padded_fields(self) -> Iterator[Field]:
        """With a member in each gap that aligning a 64-bit slot has left."""
        offset = 0
        for field in self._fields.values():
            if field.offset > offset:
                yield Field(len(self._fields) + field.number, u32, offset)
            offset = field.offset + 4
            yield field

    def _bind(self, number: int, access: str, name: str, kind: str) -> None:
        place = f"@group(0) @binding({number})"
        self.declarations.append(f"{place} var<storage, {access}> {name}: {kind};")

    def _array(self, buffer: Buffer) -> _Array:
        access, is_atomic = self._accesses.get(buffer), buffer in self._has_atomics
        element = access.moved[0].type if access else u32
        if buffer.contents is not None or (is_atomic and element.is_float):
            element = u32
        width = 1 if is_atomic else self._widths.get(buffer, 1)
        length = None if buffer.space == "global" else max(ceil_div(buffer.bytes, 4 * width), 1)
        name = f"b{len(self._arrays)}_{ascii_name(buffer.name)}"
        return self._arrays.setdefault(buffer, _Array(name, element, width, is_atomic, length))

    def _declare(self, buffer: Buffer, access: Op) -> None:
        array = self._array(buffer)
        assert array.length
        if buffer.space == "local":
            self.line(f"var {array.name}: {array.type};")
        elif buffer.contents is None:
            self.shared_bytes += round_up(4 * array.width * array.length, SHARED_GRANULE)
            self.declarations.append(f"var<workgroup> {array.name}: {array.type};")
        elif array.length > _LONGEST_TABLE:
            raise refusal(f"tables of over {4 * _LONGEST_TABLE} bytes: pass it", access, "table")
        else:
            data = np.frombuffer(buffer.contents.tobytes().ljust(4 * array.length, b"\0"), "u4")
            words = ", ".join(f"{word}u" for word in data.tolist())
            self.declarations.append(f"var<private> {array.name} = {array.type}({words});")

    def _param(self, op: Op) -> None:
        field = self._fields[op.attrs["slot"], op.attrs.get("word", 0)]
        self.values[op.result] = self.let(f"scalars.n{field.number}")

    def _place(self, op: Op, item: int = 0, whole: bool = False) -> str:
        array, known = self._arrays[op.buffer], integer(op.args[0])
        # A constant index that is out of bounds would be refused, even where it is never reached.
        size = array.length * array.width if array.length else 1 << 28
        if known is not None and 0 <= known + item < size:
            index = f"{known + item}u"
        else:
            index = self.get(op.args[0])
            index = f"u32({index})" if op.args[0].id else f"(u32({index}) | zero)"
            index = f"({index} + {item}u)" if item else index
        if array.width == 1:
            return f"{array.name}[{index}]"
        vector = f"{array.name}[{index} >> {floor_log2(array.width)}u]"
        return vector if whole else f"{vector}[{index} & {array.width - 1}u]"

    @contextmanager
    def _masked(self, op: Op) -> Iterator[list[str]]:
        """Around an access. It gives a list, for the expressions of the results."""
        results: list[str] = []
        if op.args[1] is TRUE:
            yield results
            self.values.update(zip(op.results, map(self.let, results), strict=True))
            return
        self.values.update((result, self.variable(result.type)) for result in op.results)
        with self.block(f"if ({self.get(op.args[1])})"):
            yield results
            for result, text in zip(op.results, results, strict=True):
                self.line(f"{self.values[result]} = {text};")

    def _load(self, op: Op) -> None:
        array, count = self._arrays[op.buffer], len(op.results)
        with self._masked(op) as results:
            if (step := items_at_once(op, array.width)) > 1:
                vectors = [self.let(self._place(op, n, whole=True)) for n in range(0, count, step)]
                results += [f"{vector}.{part}" for vector in vectors for part in "xyzw"[:step]]
                return
            for place in (self._place(op, n) for n in range(count)):
                loaded = f"atomicLoad(&{place})" if array.is_atomic else place
                results.append(same_bits(array.element, op.result.type, loaded))

    def _store(self, op: Op) -> None:
        array = self._arrays[op.buffer]
        items = [same_bits(value.type, array.element, self.get(value)) for value in op.moved]
        step = items_at_once(op, array.width)
        with self._masked(op):
            for n in range(0, len(items), step):
                place, parts = self._place(op, n, whole=step > 1), ", ".join(items[n : n + step])
                if array.is_atomic:
                    self.line(f"atomicStore(&{place}, {parts});")
                else:
                    self.line(f"{place} = {f'vec{step}({parts})' if step > 1 else parts};")

    def _atomic(self, op: Op) -> None:
        kind, operands = op.attrs["kind"], [self.get(arg) for arg in op.args[2:]]
        arguments = ", ".join([f"&{self._place(op)}", *operands])
        with self._masked(op) as results:
            if kind != "cas":
                results.append(f"atomic{_ATOMICS.get(kind) or kind.title()}({arguments})")
                return
            results.append(old := self.variable(op.result.type))
            with self.block("loop"):  # WGSL's may fail although the item is as expected
                outcome = self.let(f"atomicCompareExchangeWeak({arguments})")
                self.line(f"{old} = {outcome}.old_value;")
                self.line(f"if ({outcome}.exchanged | ({old} != {operands[0]})) {{ break; }}")
