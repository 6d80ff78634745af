"""Loads, stores and atomics for a plane of lanes."""

from __future__ import annotations

from typing import NamedTuple

from cubepy.codegen.llvm.emitter import in_memory
from cubepy.codegen.llvm.simd import Mask, Simd
from cubepy.codegen.llvm.spelling import suffix, type_text
from cubepy.ir.nodes import TRUE, Op
from cubepy.ir.types import BOOL, DType, unsigned

_WIDEST_GAP = 4  # a strided access that spans more than this times its items is a gather


class _Index(NamedTuple):
    type: DType
    text: str
    stride: int | None
    step: int = 1  # between the items of one lane's access


class SimdMemory(Simd):
    def base(self, op: Op) -> str:
        return self.bases[op.buffer]

    def _index(self, op: Op) -> _Index:
        value, width = op.args[0], self.width
        dtype, stride = value.type, self.lanes.stride(value)
        if op.buffer.space != "local":
            return _Index(dtype, self.get(value), stride)
        # The lanes' local arrays are interleaved, so that equal indexes are consecutive.
        if stride is not None:
            return _Index(
                dtype,
                self.let(f"mul i{dtype.bits} {self.get(value)}, {width}"),
                stride * width + 1,
                width,
            )
        scaled = self.arithmetic(
            "mul", dtype, dtype, [self.get(value), self.splat(dtype, str(width))], width
        )
        return _Index(
            dtype,
            self.arithmetic("add", dtype, dtype, [scaled, self.ramp(dtype, "0", 1)], width),
            None,
            width,
        )

    def _pointer(self, op: Op, index: _Index, offset: int = 0) -> str:
        dtype = op.moved[0].type
        first = self.address(self.base(op), dtype, type_text(index.type), index.text)
        return self.address(first, dtype, "i64", str(offset)) if offset else first

    def _pointers(self, op: Op, index: _Index, item: int) -> tuple[str, str]:
        dtype, kind = in_memory(op.moved[0].type), f"<{self.width} x ptr>"
        indexes = (
            index.text if index.stride is None else self.ramp(index.type, index.text, index.stride)
        )
        base = self.address(self.base(op), dtype, "i64", str(item * index.step))
        pointers = self.let(
            f"getelementptr {type_text(dtype)}, {base}, {type_text(index.type, self.width)} {indexes}"
        )
        return f"{kind} align {dtype.itemsize}", pointers

    def _span(self, op: Op, index: _Index) -> tuple[int, list[list[int]]] | None:
        """If the lanes' items lie close together: the first's offset, and where each item is."""
        count, stride = len(op.moved), index.stride
        if (
            not stride
            or not count <= abs(stride) <= _WIDEST_GAP * count
            or (index.step > 1 and count > 1)
        ):
            return None
        first = min(0, stride * (self.width - 1))
        return first, [
            [lane * stride + n - first for lane in range(self.width)] for n in range(count)
        ]

    def _span_mask(self, mask: Mask, places: list[list[int]], size: int) -> Mask:
        lane_at = {place: lane for item in places for lane, place in enumerate(item)}
        if mask is None and len(lane_at) == size:
            return None
        picks = [lane_at.get(place, self.width) for place in range(size)]
        return self.shuffle(BOOL, self.width, mask or self.vector(TRUE), "zeroinitializer", picks)

    def _load(self, op: Op) -> None:
        index, dtype = self._index(op), op.result.type
        if index.stride == 0:
            return self._load_uniform(op, index)
        held, mask, width = in_memory(dtype), self.mask_with(op.args[1]), self.width
        if span := self._span(op, index):
            first, places = span
            size = abs(index.stride or 0) * width
            kind, pointer = type_text(held, size), self._pointer(op, index, first)
            if spread := self._span_mask(mask, places, size):
                args = [
                    (f"ptr align {held.itemsize}", pointer[4:]),
                    (type_text(BOOL, size), spread),
                    (kind, "zeroinitializer"),
                ]
                block = self.call(kind, f"llvm.masked.load.{suffix(held, size)}.p0", *args)
            else:
                block = self.let(f"load {kind}, {pointer}, align {held.itemsize}")
            items = [self.shuffle(held, size, block, "poison", picks) for picks in places]
        else:
            kind, name = (
                type_text(held, width),
                f"llvm.masked.gather.{suffix(held, width)}.v{width}p0",
            )
            rest = (self.mask_kind, mask or self.vector(TRUE)), (kind, "zeroinitializer")
            items = [
                self.call(kind, name, self._pointers(op, index, n), *rest)
                for n in range(len(op.results))
            ]
        for result, item in zip(op.results, items, strict=True):
            self.values[result] = self.from_memory(dtype, item, width)
        return None

    def _load_uniform(self, op: Op, index: _Index) -> None:
        mask, held = op.args[1], in_memory(op.result.type)
        wanted = self.get(mask) if self.lanes.uniform(mask) else self.any(self.mask_with(mask))
        self.globals["@nothing = private constant i64 0"] = None
        for n, result in enumerate(op.results):
            pointer = self.let(f"select i1 {wanted}, {self._pointer(op, index, n)}, ptr @nothing")
            item = self.let(f"load {type_text(held)}, ptr {pointer}, align {held.itemsize}")
            self.values[result] = self.from_memory(result.type, item)

    def _store(self, op: Op) -> None:
        index, dtype = self._index(op), op.moved[0].type
        held, mask, width = in_memory(dtype), self.mask_with(op.args[1]), self.width
        if index.stride == 0:
            with self.when(self.any(mask)):
                lane = self._lowest(self.bits(mask))
                for n, value in enumerate(op.moved):
                    item = self.to_memory(
                        dtype, self._in_lane(value.type, self.vector(value), lane)
                    )
                    self.do(
                        f"store {type_text(held)} {item}, {self._pointer(op, index, n)}, align {held.itemsize}"
                    )
            return
        items = [self.to_memory(dtype, self.vector(value), width) for value in op.moved]
        if not (span := self._span(op, index)):
            kind, name = (
                type_text(held, width),
                f"llvm.masked.scatter.{suffix(held, width)}.v{width}p0",
            )
            for n, item in enumerate(items):
                self.call(
                    "void",
                    name,
                    (kind, item),
                    self._pointers(op, index, n),
                    (self.mask_kind, mask or self.vector(TRUE)),
                )
            return
        (first, places), size = span, abs(index.stride or 0) * width
        kind, pointer, block = (
            type_text(held, size),
            self._pointer(op, index, first),
            "zeroinitializer",
        )
        for item, at in zip(items, places, strict=True):
            padded = self.shuffle(held, width, item, "poison", [n % width for n in range(size)])
            picks = [size + at.index(place) if place in at else place for place in range(size)]
            block = self.shuffle(held, size, block, padded, picks)
        if spread := self._span_mask(mask, places, size):
            args = [
                (kind, block),
                (f"ptr align {held.itemsize}", pointer[4:]),
                (type_text(BOOL, size), spread),
            ]
            self.call("void", f"llvm.masked.store.{suffix(held, size)}.p0", *args)
        else:
            self.do(f"store {kind} {block}, {pointer}, align {held.itemsize}")

    def _lowest(self, bits: str) -> str:
        dtype = unsigned(self.width)
        return self.arithmetic("trailing_zeros", dtype, dtype, [bits])

    def _in_lane(self, dtype: DType, vector: str, lane: str) -> str:
        return self.let(
            f"extractelement {type_text(dtype, self.width)} {vector}, i{self.width} {lane}"
        )

    def _atomic(self, op: Op) -> None:
        """One lane after another."""
        dtype, word, kind = op.result.type, f"i{self.width}", self.kind(op.result)
        index = self._index(op)
        indexes = (
            index.text if index.stride is None else self.ramp(index.type, index.text, index.stride)
        )
        operands = [self.vector(arg) for arg in op.args[2:]]
        ((_, results),), waiting = (old := self.variables(op.results)), self.variable(word)
        self.do(f"store {kind} zeroinitializer, ptr {results}")
        self.do(f"store {word} {self.bits(self.mask_with(op.args[1]))}, ptr {waiting}")
        with self.forever() as end:
            bits = self.let(f"load {word}, ptr {waiting}")
            self.leave_unless(self.let(f"icmp ne {word} {bits}, 0"), end)
            lane = self._lowest(bits)
            pointer = self._pointer(
                op, index._replace(text=self._in_lane(index.type, indexes, lane))
            )
            found = self.atomic_instruction(
                op, pointer, [self._in_lane(dtype, x, lane) for x in operands], ""
            )
            so_far = self.let(f"load {kind}, ptr {results}")
            updated = self.let(
                f"insertelement {kind} {so_far}, {type_text(dtype)} {found}, {word} {lane}"
            )
            self.do(f"store {kind} {updated}, ptr {results}")
            rest = self.let(f"and {word} {bits}, {self.let(f'add {word} {bits}, -1')}")
            self.do(f"store {word} {rest}, ptr {waiting}")
        self.fetch(old)
