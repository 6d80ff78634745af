"""Loads and stores for a plane of lanes, in the cheapest form that their indexes allow.

| the lanes' items                | form                                   |
| ------------------------------- | -------------------------------------- |
| are the same                    | one scalar                             |
| lie close together              | one span of memory, and shuffles       |
| are a run of several, for each  | one vector a lane, and a transposition |
| anything else                   | a gather or scatter                    |
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from cubepy.codegen.cpu.avx512 import SimdAvx512
from cubepy.codegen.cpu.prefetch import (
    LINE,
    bytes_ahead,
    run_bytes_ahead,
    scalar_bytes_ahead,
)
from cubepy.codegen.cpu.simd import Mask
from cubepy.codegen.cpu.walks import SAFE_OFFSET, Walk, find_walks
from cubepy.codegen.llvm.emitter import in_memory
from cubepy.codegen.llvm.writer import number_text, suffix, type_text
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Op, Value
from cubepy.ir.types import BOOL, DType, i32, i64, u8, u32, wrap
from cubepy.support.arithmetic import round_up

_WIDEST_GAP = 4  # a strided access that spans more than this times its items is a gather
_SHORTEST_RUN = 4  # items
_SCALAR_DEPTH = 6  # of the operations that `_of_lane` repeats in scalar code
_STACK_BYTES = 32 * 1024  # a thread's stack may be small; the rest goes on the heap


class Index(NamedTuple):
    """An access's index in LLVM IR.

    `text` is lane 0's index, and `stride` the difference from one lane to the next. If `stride` is
    None, `text` is a vector of every lane's index.
    """

    type: DType
    text: str
    stride: int | None
    step: int = 1  # between the items of one lane's access


class _Span(NamedTuple):
    """A range of memory that holds all the lanes' items, so that one vector access covers it."""

    first: int  # from lane 0's index
    size: int
    places: list[list[int]]  # within it, by item and lane


class SimdMemory(SimdAvx512):
    heap = _stack = 0  # bytes

    def allocate(self, size: int) -> str:
        size = round_up(size, 64)
        if self._stack + size <= _STACK_BYTES:
            self._stack += size
            return self.variable(f"[{size} x i8]", 64)
        self.entry.append(f"{(name := self.name())} = getelementptr i8, ptr %heap, i64 {self.heap}")
        self.heap += size
        return name

    def base(self, op: Op) -> str:
        return self.bases[op.buffer]

    def index(self, op: Op) -> Index:
        value, width = op.args[0], self.width
        dtype, stride, text = value.type, self.lanes.stride(value), self.get(value)
        if op.buffer.space != "local":
            return Index(dtype, text, stride)
        # The lanes' local arrays are interleaved, so that equal indexes are consecutive.
        if width == 1:
            return Index(dtype, text, 0)
        if stride is not None:
            text = self.let(f"mul i{dtype.bits} {text}, {width}")
            return Index(dtype, text, stride * width + 1, width)
        text = self.arithmetic("mul", dtype, dtype, [text, self.splat(dtype, str(width))], width)
        text = self.arithmetic("add", dtype, dtype, [text, self.ramp(dtype, "0", 1)], width)
        return Index(dtype, text, None, width)

    def indexes(self, index: Index) -> str:
        if index.stride is None:
            return index.text
        return self.ramp(index.type, index.text, index.stride)

    def pointer(self, op: Op, index: str, offset: int = 0) -> str:
        dtype, value = op.moved[0].type, op.args[0]
        is_own = index == self.values.get(value) and op.buffer.space != "local"
        terms = self._terms_of_index(op) if is_own and not self.varies(value) else []
        first = self.base(op)
        for kind, term in terms or [(type_text(value.type), index)]:
            first = self.address(first, dtype, kind, term)
        return self.address(first, dtype, "i64", str(offset)) if offset else first

    def _terms_of_index(self, op: Op) -> list[tuple[str, str]]:
        """The index as a sum of (type, term), or nothing if that sum might have wrapped."""
        walk = self._walks.get(op)
        if walk and all(self.at_hand(x) and not self.varies(x) for x, _ in walk.start.terms):
            return self._terms_of_walk(walk)
        add = op.args[0].made_by("add")
        offset = integer(add.args[1]) if add and self.at_hand(*add.args) else None
        if not add or offset is None or abs(offset) > SAFE_OFFSET or self.varies(add.args[0]):
            return []
        return [(type_text(x.type), self.get(x)) for x in add.args]

    def _terms_of_walk(self, walk: Walk) -> list[tuple[str, str]]:
        """A small constant stays apart, so that `x[i]` and `x[i + 1]` share one pointer."""
        offset = walk.start.constant * (abs(walk.start.constant) <= SAFE_OFFSET)
        start = str(walk.start.constant - offset)
        for term, factor in sorted(walk.start.terms, key=lambda item: item[0].id):
            low = self.arithmetic("cast", term.type, i32, [self.get(term)])
            start = self.let(f"add i32 {self.let(f'mul i32 {low}, {factor}')}, {start}")
        trip = self.arithmetic("cast", walk.trip.type, i64, [self.get(walk.trip)])
        moved = self.let(f"mul i64 {trip}, {walk.step}")
        return [("i32", start), ("i64", moved), ("i64", str(offset))]

    @functools.cached_property
    def _walks(self) -> dict[Op, Walk]:
        return find_walks(self.function)

    @functools.cached_property
    def _scratch(self) -> str:
        """Memory for the lanes that are off to read and write."""
        return self.variable(f"[{self.width} x i64]", 64)

    def _or_scratch(self, wanted: str, pointer: str) -> str:
        """LLVM may make a branch of this. In one lane, the mask is mostly a check's, and true."""
        is_off, weights = self.let(f"xor i1 {wanted}, true"), ", !prof !1" * (self.width == 1)
        return "ptr " + self.let(f"select i1 {is_off}, ptr {self._scratch}, {pointer}{weights}")

    def _has_masks(self, op: Op, scattered: bool = False) -> bool:
        """Whether the CPU can mask this access. If not, LLVM would branch for every item."""
        if op.moved[0].type.itemsize < 4:
            return not scattered and "avx512bw" in self.features
        return ("avx512f" if scattered and op.name == "store" else "avx2") in self.features

    def _read(self, op: Op, kind: str, pointer: str) -> str:
        align = op.moved[0].type.itemsize
        return self._frozen(op, kind, self.let(f"load {kind}, {pointer}, align {align}"))

    def _frozen(self, op: Op, kind: str, value: str) -> str:
        """Freezes a load that may be `undef`, or a check and its access could see two values."""
        filled = op.buffer.filled or op.buffer.space in ("global", "constant")
        surely_written = filled and op.args[1] is TRUE
        return value if surely_written else self.let(f"freeze {kind} {value}")

    def _write(self, op: Op, kind: str, value: str, pointer: str) -> None:
        self.do(f"store {kind} {value}, {pointer}, align {op.moved[0].type.itemsize}")

    def _load(self, op: Op) -> None:
        index, dtype = self.index(op), op.result.type
        if index.stride == 0:
            items = self._load_uniform(op, index)
        elif self._is_own_row(op):
            items = [self._read(op, self._row_kind(op), self.pointer(op, index.text))]
        elif span := self._span(op, index):
            items = self._load_span(op, index, span)
        elif self._is_run(op):
            items = self._load_runs(op)
        elif self.is_seldom:
            items = self._load_lane_by_lane(op, index)
        else:
            items = [self._gather(op, index, n) for n in range(len(op.results))]
        for result, item in zip(op.results, items, strict=True):
            self.values[result] = self.from_memory(dtype, item, self.width * (index.stride != 0))

    def _store(self, op: Op) -> None:
        index, dtype = self.index(op), op.moved[0].type
        if index.stride == 0:
            self._store_uniform(op, index)
            return
        items = [self.to_memory(dtype, self.vector(value), self.width) for value in op.moved]
        if self._is_own_row(op):
            self._store_own_row(op, self.pointer(op, index.text), items[0])
        elif span := self._span(op, index):
            self._store_span(op, index, span, items, self.mask_with(op.args[1]))
        elif self._is_run(op):
            self._store_runs(op, items)
        elif self.is_seldom or (self._is_masked(op) and not self._has_masks(op, scattered=True)):
            self._store_lane_by_lane(op, index, items)
        else:
            for n, item in enumerate(items):
                self._scatter(op, index, n, item)

    def _load_uniform(self, op: Op, index: Index) -> list[str]:
        mask, kind = op.args[1], type_text(in_memory(op.result.type))
        pointers = [self.pointer(op, index.text, n) for n in range(len(op.results))]
        self._prefetch_scalar(op, index)
        if mask is not TRUE:
            wanted = self.get(mask) if self.lanes.uniform(mask) else self.any(self.mask_with(mask))
            pointers = [self._or_scratch(wanted, pointer) for pointer in pointers]
        return [self._read(op, kind, pointer) for pointer in pointers]

    def _store_uniform(self, op: Op, index: Index) -> None:
        dtype, mask = op.moved[0].type, self.mask_with(op.args[1])
        with self.when("true" if op.args[1] is TRUE else self.any(mask)):
            lane = self.lowest_lane(self.bits(mask))
            self._prefetch_scalar(op, index)
            for n, value in enumerate(op.moved):
                item = self.to_memory(dtype, self.in_lane(value, lane))
                self._write(op, type_text(in_memory(dtype)), item, self.pointer(op, index.text, n))

    def _is_own_row(self, op: Op) -> bool:
        """Whether all lanes access the same item of their local arrays, which are interleaved.

        That is one whole vector, and needs no mask: the lanes that are off have the item too.
        """
        whole = op.args[1] is TRUE and len(op.moved) == 1
        return whole and op.buffer.space == "local" and self.lanes.uniform(op.args[0])

    def _row_kind(self, op: Op) -> str:
        return type_text(in_memory(op.moved[0].type), self.width)

    def _store_own_row(self, op: Op, pointer: str, item: str) -> None:
        """Inactive lanes keep their old items, unless `clobbers` says that those are dead."""
        kind = self._row_kind(op)
        if self.mask and not op.attrs.get("clobbers"):
            old = self._read(op, kind, pointer)
            item = self.blend(in_memory(op.moved[0].type), self.mask, item, old)
        self._write(op, kind, item, pointer)

    def _span(self, op: Op, index: Index) -> _Span | None:
        count, stride = len(op.moved), index.stride or 0
        if not count <= abs(stride) <= _WIDEST_GAP * count or (index.step > 1 and count > 1):
            return None
        if self._is_run(op) and abs(stride) > _WIDEST_GAP:
            return None
        if op.name == "store" and abs(stride) > count and not self._has_masks(op):
            return None
        first = min(0, stride * (self.width - 1))
        places = [[lane * stride + n - first for lane in range(self.width)] for n in range(count)]
        return _Span(first, abs(stride) * self.width, places)

    def _span_mask(self, span: _Span, mask: Mask) -> Mask:
        lane_at = {place: lane for item in span.places for lane, place in enumerate(item)}
        if mask is None and len(lane_at) == span.size:
            return None
        picks = [lane_at.get(place, self.width) for place in range(span.size)]
        return self.shuffle(BOOL, self.width, mask or self.vector(TRUE), "zeroinitializer", picks)

    def _prefetch(self, op: Op, index: Index, span: _Span) -> None:
        """For what comes later: the hardware's own prefetcher stops at the end of each page."""
        if not (ahead := self._streams.get(op)) or (index.stride or 0) < 0:
            return
        size = op.moved[0].type.itemsize
        for byte in range(ahead, ahead + span.size * size, LINE):
            self._prefetch_line(op, self.pointer(op, index.text, byte // size))

    def _prefetch_line(self, op: Op, pointer: str) -> None:
        to_write, to_keep = ("i32", str(int(op.name == "store"))), [("i32", "3"), ("i32", "1")]
        self.call("void", "llvm.prefetch.p0", ("ptr", pointer[len("ptr ") :]), to_write, *to_keep)

    def _prefetch_scalar(self, op: Op, index: Index) -> None:
        if (ahead := self._scalar_streams.get(op)) is not None:
            size = op.moved[0].type.itemsize
            self._prefetch_line(op, self.pointer(op, index.text, ahead // size))

    @functools.cached_property
    def _scalar_streams(self) -> dict[Op, int]:
        return scalar_bytes_ahead(self.function) if self.width == 1 else {}

    @functools.cached_property
    def _streams(self) -> dict[Op, int]:
        return bytes_ahead(self.function)

    @functools.cached_property
    def _run_streams(self) -> dict[Op, int]:
        return run_bytes_ahead(self.function)

    def _load_span(self, op: Op, index: Index, span: _Span) -> list[str]:
        held, size = in_memory(op.result.type), span.size
        kind, pointer = type_text(held, size), self.pointer(op, index.text, span.first)
        self._prefetch(op, index, span)
        if not self._has_masks(op):
            block = self._load_span_unmasked(op, span, pointer)
        elif mask := self._span_mask(span, self.mask_with(op.args[1])):
            block = self.call(
                kind,
                f"llvm.masked.load.{suffix(held, size)}.p0",
                (f"ptr align {held.itemsize}", pointer.removeprefix("ptr ")),
                (type_text(BOOL, size), mask),
                (kind, "zeroinitializer"),
            )
            block = self._frozen(op, kind, block)
        else:
            block = self._read(op, kind, pointer)
        return [self.shuffle(held, size, block, "poison", picks) for picks in span.places]

    def _store_span(self, op: Op, index: Index, span: _Span, items: list[str], lanes: Mask) -> None:
        held, size, width = in_memory(op.moved[0].type), span.size, self.width
        kind, pointer = type_text(held, size), self.pointer(op, index.text, span.first)
        self._prefetch(op, index, span)
        block = "zeroinitializer"
        for item, at in zip(items, span.places, strict=True):
            padded = self.shuffle(held, width, item, "poison", [n % width for n in range(size)])
            picks = [size + at.index(place) if place in at else place for place in range(size)]
            block = self.shuffle(held, size, block, padded, picks)
        if not self._has_masks(op):
            self._store_span_unmasked(op, span, pointer, block)
            return
        whole = functools.partial(self._write, op, kind, block, pointer)
        if (mask := self._span_mask(span, lanes)) is None:
            whole()
            return

        def masked() -> None:
            self.call(
                "void",
                f"llvm.masked.store.{suffix(held, size)}.p0",
                (kind, block),
                (f"ptr align {held.itemsize}", pointer.removeprefix("ptr ")),
                (type_text(BOOL, size), mask),
            )

        # AVX2's masked stores take some twenty cycles on AMD's processors.
        if lanes and size == len(items) * width and "avx512f" not in self.features:
            self.either(self.every(lanes), whole, masked)
        else:
            masked()

    def _load_span_unmasked(self, op: Op, span: _Span, pointer: str) -> str:
        """Loads a span without masked instructions: whole if all lanes are on, else by lane."""
        held, used = in_memory(op.result.type), max(map(max, span.places)) + 1

        def whole() -> str:
            block = self._read(op, type_text(held, used), pointer)
            return self.shuffle(held, used, block, "poison", [n % used for n in range(span.size)])

        if (mask := self.mask_with(op.args[1])) is None:
            return whole()
        kind = type_text(held, span.size)
        copy = f"ptr {self.variable(kind)}"
        self.do(f"store {kind} zeroinitializer, {copy}")
        self.either(
            self.every(mask),
            lambda: self.do(f"store {kind} {whole()}, {copy}"),
            lambda: self._copy_lanes(op, span, mask, pointer, copy),
        )
        return self.let(f"load {kind}, {copy}")

    def _store_span_unmasked(self, op: Op, span: _Span, pointer: str, block: str) -> None:
        kind = type_text(in_memory(op.moved[0].type), span.size)
        if (mask := self.mask_with(op.args[1])) is None:
            self._write(op, kind, block, pointer)
            return

        def some() -> None:
            self.do(f"store {kind} {block}, {(copy := f'ptr {self.variable(kind)}')}")
            self._copy_lanes(op, span, mask, copy, pointer)

        self.either(self.every(mask), lambda: self._write(op, kind, block, pointer), some)

    def _copy_lanes(self, op: Op, span: _Span, mask: str, source: str, target: str) -> None:
        dtype, (first, second, *_) = op.moved[0].type, span.places[0]
        kind = type_text(in_memory(dtype), len(op.moved))
        with self.each_lane(mask) as lane:
            place = self.let(f"add i32 {self.let(f'mul i32 {lane}, {second - first}')}, {first}")
            items = self._read(op, kind, self.address(source, dtype, "i32", place))
            self._write(op, kind, items, self.address(target, dtype, "i32", place))

    def _is_run(self, op: Op) -> bool:
        """Whether each lane accesses enough consecutive items to make a vector of its own."""
        count = len(op.moved)
        return count >= _SHORTEST_RUN and self.width % count == 0 and op.buffer.space != "local"

    def _of_lane(self, value: Value, lane: int, depth: int = 0) -> str:
        """One lane's integer, in scalar code where possible: LLVM can lift that out of loops."""
        dtype, op = value.type, value.op
        if (stride := self.lanes.stride(value)) is not None:
            return self.let(f"add i{dtype.bits} {self.get(value)}, {wrap(lane * stride, dtype)}")
        if (
            op
            and op.name in ("add", "sub", "mul", "cast")
            and depth < _SCALAR_DEPTH
            and all(arg.type.is_integer and self.at_hand(arg) for arg in op.args)
        ):
            args = [self._of_lane(arg, lane, depth + 1) for arg in op.args]
            return self.arithmetic(op.name, op.args[-1].type, dtype, args)
        return self.in_lane(value, str(lane))

    def _run_pointers(self, op: Op) -> list[str]:
        pointers = [self.pointer(op, self._of_lane(op.args[0], n)) for n in range(self.width)]
        if (mask := self.mask_with(op.args[1])) is None:
            return pointers
        wanted = [self.extract(BOOL, mask, str(n)) for n in range(self.width)]
        return list(map(self._or_scratch, wanted, pointers))

    def _transposed(self, dtype: DType, rows: list[str]) -> list[str]:
        """Transposes each of the squares that these vectors hold side by side."""
        rows, width, block = list(rows), self.width, len(rows)
        while block := block // 2:
            low = [n + width - block if n & block else n for n in range(width)]
            high = [pick + block for pick in low]
            for n in range(len(rows)):
                if not n & block:
                    pair = rows[n], rows[n + block]
                    rows[n] = self.shuffle(dtype, width, *pair, low)
                    rows[n + block] = self.shuffle(dtype, width, *pair, high)
        return rows

    def _load_runs(self, op: Op) -> list[str]:
        held, count = in_memory(op.result.type), len(op.results)
        pointers = self._run_pointers(op)
        if ahead := self._run_streams.get(op):
            for pointer in pointers:
                self._prefetch_line(op, self.address(pointer, u8, "i64", str(ahead)))
        if held.itemsize > 1:
            return self._read_columns(op, held, count, pointers)
        # Bytes are transposed four to a word, which takes far fewer shuffles.
        words, kind = self._read_columns(op, u32, count // 4, pointers), type_text(u32, self.width)
        shifts = [number_text(u32, 8 * n, self.width) for n in range(4)]
        shifted = [self.let(f"lshr {kind} {word}, {shift}") for word in words for shift in shifts]
        return [self.arithmetic("cast", u32, held, [x], self.width) for x in shifted]

    def _read_columns(self, op: Op, held: DType, count: int, pointers: list[str]) -> list[str]:
        runs, rows = [self._read(op, type_text(held, count), pointer) for pointer in pointers], []
        for n in range(count):
            parts, size = runs[n::count], count
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [self.shuffle(held, size, a, b, range(2 * size)) for a, b in pairs]
                size *= 2
            rows += parts
        return self._transposed(held, rows)

    def _store_runs(self, op: Op, items: list[str]) -> None:
        held, count = in_memory(op.moved[0].type), len(items)
        rows = self._transposed(held, items)
        for lane, pointer in enumerate(self._run_pointers(op)):
            first = lane - lane % count
            picks = range(first, first + count)
            run = self.shuffle(held, self.width, rows[lane % count], "poison", picks)
            self._write(op, type_text(held, count), run, pointer)

    def _scattered(self, op: Op, index: Index, item: int) -> list[tuple[str, str]]:
        """The pointers and the mask of a gather or scatter."""
        held, width = in_memory(op.moved[0].type), self.width
        base = self.address(self.base(op), held, "i64", str(item * index.step))
        offsets = f"{type_text(index.type, width)} {self.indexes(index)}"
        pointers = self.let(f"getelementptr {type_text(held)}, {base}, {offsets}")
        kind, mask = f"<{width} x ptr>", self.mask_with(op.args[1])
        if mask and not self._has_masks(op, scattered=True):
            spare = self.let(
                f"getelementptr i8, ptr {self._scratch}, <{width} x i32> zeroinitializer"
            )
            pointers = self.let(
                f"select {self.mask_kind} {mask}, {kind} {pointers}, {kind} {spare}"
            )
            mask = None
        return [
            (f"{kind} align {held.itemsize}", pointers),
            (self.mask_kind, mask or self.vector(TRUE)),
        ]

    def _gather(self, op: Op, index: Index, item: int) -> str:
        held, width = in_memory(op.result.type), self.width
        kind, name = type_text(held, width), f"llvm.masked.gather.{suffix(held, width)}.v{width}p0"
        found = self.call(kind, name, *self._scattered(op, index, item), (kind, "zeroinitializer"))
        return self._frozen(op, kind, found)

    def _is_masked(self, op: Op) -> bool:
        return self.mask is not None or op.args[1] is not TRUE

    def _load_lane_by_lane(self, op: Op, index: Index) -> list[str]:
        """Slower than a gather, but far shorter where LLVM would spell that out for each lane."""
        held, word = in_memory(op.result.type), type_text(index.type)
        kind, indexes = type_text(held), self.spilled(word, self.indexes(index))
        targets = [self.spilled(kind, "zeroinitializer") for _ in op.results]
        with self.each_lane(self.mask_with(op.args[1])) as lane:
            at = self.address(f"ptr {indexes}", index.type, "i32", lane)
            first = self.let(f"load {word}, {at}")
            for n, target in enumerate(targets):
                item = self._read(op, kind, self.pointer(op, first, n * index.step))
                self.do(f"store {kind} {item}, {self.address(f'ptr {target}', held, 'i32', lane)}")
        return [self.let(f"load {type_text(held, self.width)}, ptr {x}") for x in targets]

    def _store_lane_by_lane(self, op: Op, index: Index, items: list[str]) -> None:
        """Takes time only for the lanes that are on."""
        mask = self.mask_with(op.args[1])
        held, word = in_memory(op.moved[0].type), type_text(index.type)
        with self.when(self.any(mask)):
            indexes = self.spilled(word, self.indexes(index))
            sources = [self.spilled(type_text(held), item) for item in items]
            with self.each_lane(mask) as lane:
                at = self.address(f"ptr {indexes}", index.type, "i32", lane)
                first = self.let(f"load {word}, {at}")
                for n, source in enumerate(sources):
                    kind, at = type_text(held), self.address(f"ptr {source}", held, "i32", lane)
                    target = self.pointer(op, first, n * index.step)
                    self._write(op, kind, self.let(f"load {kind}, {at}"), target)

    def _scatter(self, op: Op, index: Index, item: int, value: str) -> None:
        held, width = in_memory(op.moved[0].type), self.width
        name = f"llvm.masked.scatter.{suffix(held, width)}.v{width}p0"
        self.call("void", name, (type_text(held, width), value), *self._scattered(op, index, item))
