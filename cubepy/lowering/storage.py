"""Fits memory accesses to targets that have bindings in place of pointers, such as SPIR-V.

`add_offsets` is for tensors that start inside their bindings, and `bind_atomics_apart` for those
that need two. `pack_storage` makes each buffer an array of one 32- or 64-bit type:

    v: u8 = load @x, i      ->      w: u32 = load @x, i >> 2
                                    v: u8 = cast (w >> 8 * (i & 3))

A store to part of a word is an atomic `and` and an atomic `or`, as other units own the rest. Where
the target has `narrow_storage`, a tensor's narrow items are instead moved as they are: {bytes}.
The index of an `addressed` tensor's words goes on counting its own items: {index_bytes}.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from cubepy.analysis.affine import constant_offset
from cubepy.ir.facts import WIDE_ACCESS, Slot, TensorArgument
from cubepy.ir.folding import fold, integer
from cubepy.ir.nodes import Buffer, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, VectorType, f16, i32, i64, u32, u64, unsigned
from cubepy.support.arithmetic import floor_log2

_GUARANTEED_BINDINGS = 7  # every device has 8, and the scalars may need one


def add_offsets(function: Function, tensors: Sequence[TensorArgument], target: Target) -> Function:
    """Adds a run-time offset to accesses of the tensors that start inside their bindings.

    One that is `addressed` has no binding. Its indexes count from its address, rounded down to a
    wide access, and may be negative.
    """
    facts = {tensor.position: tensor.facts for tensor in tensors}
    addressed = {n for n, x in facts.items() if x.addressed}
    if target.has("prefers_addresses"):  # but only a binding can be `Coherent`
        addressed |= facts.keys() - {x.argument for x in function.buffers if x.reread}
    for buffer in function.buffers:
        buffer.addressed = buffer.argument in addressed
    inside = [n for n, x in facts.items() if (not x.aligned if n in addressed else x.offset)]
    return _Offsets(function, inside).run() if inside else function


class _Offsets(Rewriter):
    def __init__(self, function: Function, positions: Collection[int]) -> None:
        super().__init__(function)
        self.positions = positions

    def visit(self, op: Op) -> Sequence[Value]:
        position = op.buffer.argument if "buffer" in op.attrs else None
        if position is None or position not in self.positions:
            return self.copy(op)
        b, (index, *rest) = self.b, self.args(op)
        if op.buffer.addressed:
            offset = b.op("and", b.cast(b.param(op.buffer.address), u32), WIDE_ACCESS - 1)
        else:
            offset = b.param(Slot("offset", u32, position))
        items = b.cast(b.op("floordiv", offset, op.moved[0].type.itemsize), index.type)
        return b.copy(op, [b.op("add", index, items), *rest])


def pack_storage(function: Function, target: Target) -> Function:
    packer = _Packer(function, target)
    accesses = (op for op in function.walk() if "buffer" in op.attrs or op.name == "pack")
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
        if op.name == "atomic" and op.buffer in wide and not op.buffer.addressed:
            twins.setdefault(op.buffer, dataclasses.replace(op.buffer))
    if len(function.buffers) + len(twins) > _GUARANTEED_BINDINGS:
        return function
    for op in accesses:
        if op.name == "atomic":
            op.attrs = op.attrs | {"buffer": twins.get(op.buffer, op.buffer)}
    return function.with_buffers(*twins.values())


def _unpacked_from(parts: Sequence[Value]) -> Value | None:
    """The word whose parts these are, all of them and in order, if there is one."""
    width, casts = parts[0].type.bits, [part.made_by("cast") for part in parts]
    if len(parts) * width != 32 or not casts[0] or (word := casts[0].args[0]).type is not u32:
        return None
    for n, cast in enumerate(casts[1:], 1):
        shift = cast and cast.args[0].made_by("shr")
        if not shift or shift.args != [word, const(u32, n * width)]:
            return None
    return word


class _Packer(Rewriter):
    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function)
        self.has_narrow = target.has("narrow_storage")
        self.atomics = {op.buffer: op.result.type for op in function.walk() if op.name == "atomic"}

    def _element(self, buffer: Buffer) -> DType:
        """The type of the array that the buffer becomes."""
        if buffer.retyped:
            return u32
        item = buffer.item.element if isinstance(buffer.item, VectorType) else buffer.item
        return self.atomics.get(buffer) or (
            item.part if isinstance(item, DType) and item.bits >= 32 else u32
        )

    def leaves_alone(self, access: Op) -> bool:
        if access.name in ("pack", "load_matrices") or access.buffer.addressed:
            return False
        return access.args[0].type is i32 and access.moved[0].type is self._element(access.buffer)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "pack":
            whole = fold(self.b, "pack", self.args(op), u32)  # the word that they were loaded in
            return [whole] if whole else self._words(self.args(op))
        if "buffer" not in op.attrs:
            return self.copy(op)
        if op.name == "load_matrices":
            each, index = 4 // op.attrs["instruction"].dtype.itemsize, self.get(op.args[0])
            return self.b.copy(op, [self._divided(index, each)])
        b, buffer, dtype, element = self.b, op.buffer, op.moved[0].type, self._element(op.buffer)
        index, mask, *values = self.args(op)
        index = self._constant_last(index) if buffer.small else index
        is_far = buffer.addressed and (not buffer.small or dtype.bits > element.bits)
        signed = i64 if is_far else i32
        if dtype.bits == element.bits:
            args = [
                b.cast(index, signed),
                mask,
                *(b.op("bitcast", x, type=element) for x in values),
            ]
            results = b.emit(op.name, args, [element] * len(op.results), **op.attrs)
            return [b.op("bitcast", result, type=dtype) for result in results]
        index = b.cast(index, signed if buffer.addressed else u32)

        def divided(count: int) -> Value:
            if buffer.small and not is_far:
                return self._divided(self.get(op.args[0]), count)
            return b.cast(b.op("shr", index, floor_log2(count)), signed)

        size = dtype.itemsize * len(op.moved)
        if size >= 4:
            first = (
                b.op("mul", index, dtype.itemsize // 4)
                if dtype.bits >= 32
                else divided(4 // dtype.itemsize)
            )
            args = [b.cast(first, signed), mask]
            attrs: dict[str, Any] = (
                {"buffer": buffer, "aligned": True}
                if size > 4 and "aligned" in op.attrs
                else {"buffer": buffer}
            )
            if buffer.addressed and dtype.bits < 32:  # an address needs no division
                args[0], attrs = index, attrs | {"index_bytes": dtype.itemsize}
            if op.name == "store":
                return b.emit("store", args + self._words(values), **attrs)
            return self._items(
                b.emit("load", args, [u32] * (size // 4), **attrs), dtype, len(op.moved)
            )
        if self.has_narrow and buffer.space == "global":
            args = [divided(len(op.moved)), mask]
            if op.name == "store":
                return b.emit("store", args + self._words(values), buffer=buffer, bytes=size)
            loaded = b.emit("load", args, [u32], buffer=buffer, bytes=size)
            return self._items(loaded, dtype, len(op.moved))
        word = divided(4 // dtype.itemsize)
        place = b.cast(b.op("and", index, 4 // dtype.itemsize - 1), u32)
        shift = b.op("mul", place, 8 * dtype.itemsize)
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

    def _constant_last(self, index: Value) -> Value:
        """`(i + 1) * 4` as `i * 4 + 4`, so that accesses to adjacent vectors share an address."""
        if (product := index.made_by("mul")) and (factor := integer(product.args[1])):
            rest, offset = constant_offset(product.args[0])
            if offset:
                return self.b.op("add", self.b.op("mul", rest, factor), offset * factor)
        return index

    def _divided(self, index: Value, count: int) -> Value:
        """An index into a small buffer. A constant term stays last, for the access to absorb."""
        b, (rest, offset) = self.b, constant_offset(index := self.b.cast(index, i32))
        near = b.op("add", rest, offset % count) if offset else index
        return b.op("add", b.op("shr", near, floor_log2(count)), offset // count)

    def _words(self, items: Sequence[Value]) -> list[Value]:
        """Packs items into u32 words."""
        b, size = self.b, items[0].type.itemsize
        wide = [op.args[0] for x in items if x.type is f16 and (op := x.made_by("cast"))]
        if len(wide) == len(items) > 1:
            return [b.op("pack_halves", *pair) for pair in zip(wide[::2], wide[1::2], strict=True)]
        bits = [x if x.type is BOOL else b.op("bitcast", x, type=unsigned(8 * size)) for x in items]
        if size == 8:
            return [b.cast(b.op("shr", value, shift), u32) for value in bits for shift in (0, 32)]
        words = [_unpacked_from(bits[n : n + 4 // size]) for n in range(0, len(bits), 4 // size)]
        if all(words):
            return [*filter(None, words)]
        packed: list[Value] = []
        for n, value in enumerate(bits):
            placed = b.op("shl", b.cast(value, u32), n * size % 4 * 8)
            packed.append(b.op("or", packed.pop(), placed) if n * size % 4 else placed)
        return packed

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
