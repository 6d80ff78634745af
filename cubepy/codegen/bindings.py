"""What SPIR-V and WGSL, which have bindings in place of pointers, decide in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.codegen.abi import layout
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import Buffer, Function, Op
from cubepy.ir.target import Target
from cubepy.ir.types import DType, u32, u64


def vector_widths(accesses: Sequence[Op], target: Target) -> dict[Buffer, int]:
    """Each buffer is an array of vectors of this length, so that wide accesses are whole items.

    Metal and WGSL may store a component by rewriting its whole vector, which loses what another
    unit stores to the others. There no vector is wider than the buffer's narrowest store.
    """
    widths: dict[Buffer, int] = {}
    for op in accesses:
        widths[op.buffer] = max(widths.get(op.buffer, 1), aligned_items(op))
    for op in accesses:
        if op.name == "atomic" or (op.name == "store" and not target.has("component_stores")):
            widths[op.buffer] = min(widths[op.buffer], aligned_items(op))
    return widths


def aligned_items(op: Op) -> int:
    return len(op.moved) if op.attrs.get("aligned") else 1


def items_at_once(op: Op, width: int) -> int:
    """How many of an access's items one instruction moves: a whole vector's, or one."""
    return width if aligned_items(op) >= width else 1


class Field(NamedTuple):
    """A member of the struct in which the host passes scalars."""

    number: int
    type: DType
    offset: int


def scalar_fields(function: Function, slots: Sequence[Slot]) -> dict[tuple[Slot, int], Field]:
    """The members, by slot and word.

    A 64-bit slot that the kernel does not read whole is two u32s, so that it needs no 64-bit type.
    """
    params = (op for op in function.walk() if op.name == "param" and "word" not in op.attrs)
    whole = {op.attrs["slot"]: op.result.type for op in params}
    whole |= {buffer.address: u64 for buffer in function.buffers if buffer.addressed}
    fields: dict[tuple[Slot, int], Field] = {}
    for slot, offset in zip(slots, layout(slots)[1], strict=True):
        is_split = slot.type.bits == 64 and slot not in whole
        for word, dtype in enumerate([u32, u32] if is_split else [whole.get(slot, slot.type)]):
            fields[slot, word] = Field(len(fields), dtype, offset + 4 * word)
    return fields


def barriers_order_buffers(function: Function) -> bool:
    """False if each access to a tensor that changes comes after the last barrier."""
    touched = False
    for op in function.walk():
        if op.name == "loop" and any(inner.name == "barrier" for inner in op.walk()):
            touched |= any(map(_on_changing_tensor, op.walk()))
        if op.name == "barrier" and touched:
            return True
        touched |= _on_changing_tensor(op)
    return False


def _on_changing_tensor(op: Op) -> bool:
    return "buffer" in op.attrs and op.buffer.argument is not None and not op.buffer.invariant


def shifts_an_argument(op: Op) -> bool:
    """Whether it shifts or divides a kernel's argument by a constant, and so must be opaque.

    NVIDIA's Vulkan driver otherwise takes `x + (argument >> c)` to be the same in each trip of an
    unrolled loop, even though x changes.
    """
    if op.name not in ("shr", "floordiv") or op.args[1].id:
        return False
    source = op.args[0]
    while cast := source.made_by("cast") or source.made_by("bitcast"):
        source = cast.args[0]
    register = source.made_by("register")
    return bool(source.made_by("param") or (register and register.attrs["kind"] == "count"))
