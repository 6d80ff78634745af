"""Fits memory accesses to targets that have bindings in place of pointers, such as SPIR-V.

`add_offsets` is for tensors that start inside their bindings, and `bind_atomics_apart` for those
that need two. `pack_storage` makes each buffer an array of one 32- or 64-bit type:

    v: u8 = load @x, i      ->      w: u32 = load @x, i >> 2
                                    v: u8 = cast (w >> 8 * (i & 3))

A store to part of a word is an atomic `and` and an atomic `or`, as other units own the rest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.ir.facts import Slot
from cubepy.ir.nodes import Buffer, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import BOOL, DType, VectorType, f16, i32, u32, u64, unsigned

_GUARANTEED_BINDINGS = 7  # every device has 8, and the scalars may need one


def add_offsets(function: Function, positions: Sequence[int]) -> Function:
    """Adds a run-time offset to accesses of these arguments, which start inside their bindings."""
    return _Offsets(function, positions).run() if positions else function


class _Offsets(Rewriter):
    def __init__(self, function: Function, positions: Sequence[int]) -> None:
        super().__init__(function)
        self.positions = positions

    def visit(self, op: Op) -> Sequence[Value]:
        position = op.buffer.argument if "buffer" in op.attrs else None
        if position is None or position not in self.positions:
            return self.copy(op)
        b, (index, *rest) = self.b, self.args(op)
        offset = b.param(Slot("offset", u32, position))
        items = b.cast(b.op("floordiv", offset, op.moved[0].type.itemsize), index.type)
        return b.copy(op, [b.op("add", index, items), *rest])


def pack_storage(function: Function) -> Function:
    packer = _Packer(function)
    accesses = (op for op in function.walk() if "buffer" in op.attrs)
    return function if all(map(packer.leaves_alone, accesses)) else packer.run()


def bind_atomics_apart(function: Function) -> Function:
    """Binds a tensor a second time if it has both wide accesses and atomics.

    Wide accesses need an array of vectors, and atomics an array of scalars.
    """
    accesses = [op for op in function.walk() if "buffer" in op.attrs]
    wide = {
        op.buffer for op in accesses if "aligned" in op.attrs and op.buffer.argument is not None
    }
    twins: dict[Buffer, Buffer] = {}
    for op in accesses:
        if op.name == "atomic" and op.buffer in wide:
            twins.setdefault(op.buffer, dataclasses.replace(op.buffer))
    if len(function.buffers) + len(twins) > _GUARANTEED_BINDINGS:
        return function
    for op in accesses:
        if op.name == "atomic":
            op.attrs = op.attrs | {"buffer": twins.get(op.buffer, op.buffer)}
    return function.with_buffers(*twins.values())


class _Packer(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.atomics = {op.buffer: op.result.type for op in function.walk() if op.name == "atomic"}

    def _element(self, buffer: Buffer) -> DType:
        """The type of the array that the buffer becomes."""
        item = buffer.item.element if isinstance(buffer.item, VectorType) else buffer.item
        return self.atomics.get(buffer) or (
            item.part if isinstance(item, DType) and item.bits >= 32 else u32
        )

    def leaves_alone(self, access: Op) -> bool:
        return access.args[0].type is i32 and access.moved[0].type is self._element(access.buffer)

    def visit(self, op: Op) -> Sequence[Value]:
        if "buffer" not in op.attrs:
            return self.copy(op)
        b, buffer, dtype, element = self.b, op.buffer, op.moved[0].type, self._element(op.buffer)
        index, mask, *values = self.args(op)
        if dtype.bits == element.bits:
            args = [b.cast(index, i32), mask, *(b.op("bitcast", x, type=element) for x in values)]
            results = b.emit(op.name, args, [element] * len(op.results), **op.attrs)
            return [b.op("bitcast", result, type=dtype) for result in results]
        index = b.cast(index, u32)
        size = dtype.itemsize * len(op.moved)
        if size >= 4:
            first = (
                b.op("mul", index, dtype.itemsize // 4)
                if dtype.bits >= 32
                else b.op("floordiv", index, 4 // dtype.itemsize)
            )
            args = [b.cast(first, i32), mask]
            attrs = (
                {"buffer": buffer, "aligned": True}
                if size > 4 and "aligned" in op.attrs
                else {"buffer": buffer}
            )
            if op.name == "store":
                return b.emit("store", args + self._words(values), **attrs)
            return self._items(
                b.emit("load", args, [u32] * (size // 4), **attrs), dtype, len(op.moved)
            )
        word = b.cast(b.op("floordiv", index, 4 // dtype.itemsize), i32)
        shift = b.op("mul", b.op("mod", index, 4 // dtype.itemsize), 8 * dtype.itemsize)
        if op.name == "load":
            return self._items(
                [b.op("shr", b.load(buffer, u32, word, mask), shift)], dtype, len(op.moved)
            )
        kept = b.op("not", b.op("shl", const(u32, (1 << 8 * size) - 1), shift))
        bits = b.op("shl", self._words(values)[0], shift)
        if buffer.space == "local":
            b.store(
                buffer,
                word,
                b.op("or", b.op("and", b.load(buffer, u32, word, mask), kept), bits),
                mask,
            )
        else:
            # The `and` keeps the new item's set bits. So it depends on the item, and a driver
            # cannot move it above a load of the old value from which the item is computed.
            b.atomic("and", buffer, word, b.op("or", kept, bits), mask=mask)
            b.atomic("or", buffer, word, bits, mask=mask)
        return []

    def _words(self, items: Sequence[Value]) -> list[Value]:
        """Packs items into u32 words."""
        b, size = self.b, items[0].type.itemsize
        wide = [op.args[0] for x in items if x.type is f16 and (op := x.made_by("cast"))]
        if len(wide) == len(items) > 1:
            return [b.op("pack_halves", *pair) for pair in zip(wide[::2], wide[1::2], strict=True)]
        bits = [x if x.type is BOOL else b.op("bitcast", x, type=unsigned(8 * size)) for x in items]
        if size == 8:
            return [b.cast(b.op("shr", value, shift), u32) for value in bits for shift in (0, 32)]
        words: list[Value] = []
        for n, value in enumerate(bits):
            placed = b.op("shl", b.cast(value, u32), n * size % 4 * 8)
            words.append(b.op("or", words.pop(), placed) if n * size % 4 else placed)
        return words

    def _items(self, words: Sequence[Value], dtype: DType, count: int) -> list[Value]:
        """Unpacks `count` items from u32 words."""
        b, size, items = self.b, dtype.itemsize, []
        for n in range(count):
            bits = b.op("shr", words[n * size // 4], n * size % 4 * 8)
            if size == 8:
                bits = b.op("or", b.cast(bits, u64), b.op("shl", b.cast(words[2 * n + 1], u64), 32))
            if dtype is BOOL:
                items.append(b.op("ne", b.op("and", bits, 0xFF), 0))
            else:
                items.append(b.op("bitcast", b.cast(bits, unsigned(8 * size)), type=dtype))
        return items
