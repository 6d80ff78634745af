"""Marks the tensors that a kernel may read after it has written to their memory.

    loop: store @x, j, (load @x, j - 1)     ->     @x: reread

Unless it is told, NVIDIA's Vulkan driver may load from them through its read-only cache, and ahead
of the store of a loop's previous trip. No later pass adds such a read, so this runs before them.
"""

from __future__ import annotations

from collections.abc import Iterable

from cubepy.ir.nodes import Buffer, Function, Op
from cubepy.ir.ops import Effect, effects
from cubepy.ir.target import Target


def mark_rereads(function: Function, target: Target) -> None:
    changing = {buffer for buffer in function.buffers if not buffer.invariant}
    written: set[Buffer] = set()

    def note_writes(ops: Iterable[Op]) -> None:
        for op in ops:
            if op.attrs.get("buffer") in changing and effects(op) & Effect.WRITES:
                written.update(filter(op.buffer.may_overlap, changing))

    if any(op.attrs.get("scope") == "storage" for op in function.walk()):
        note_writes(function.walk())  # other cubes may be ahead of this one
    elif not target.has("export"):
        # wgpu drops `Aliased`, so nothing else orders the accesses through two bindings.
        written.update(x for x in changing if x.aliased or x.retyped or x.item.itemsize < 4)
    for op in function.walk():
        note_writes(op.walk() if op.name == "loop" else [op])
        if op.attrs.get("buffer") in written and effects(op) == Effect.READS:
            for buffer in filter(op.buffer.may_overlap, changing):
                buffer.reread = True
