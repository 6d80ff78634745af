"""Atomics on items that data choose, with no atomic instruction for each.

A thread adds into a private copy of a range of the tensor, which grows as terms fall outside it.
Terms that it is not yet worth growing for wait in queues. Memory is divided into stripes, each with
a lock, under which a thread applies a queue or a part of its copy with plain loads and stores.
An export has no locks, so there each of those updates is an atomic instruction.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cubepy.analysis.reductions import identity
from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.cpu.memory import SimdMemory
from cubepy.codegen.cpu.planes import SimdPlanes
from cubepy.codegen.llvm.writer import constant_text, suffix, type_text
from cubepy.ir.nodes import Function, Op
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, i32, i64, unsigned

_STRIPES = 64
_QUEUE_LENGTH = 112  # an odd number of cache lines, so that the queues do not crowd into few sets
_SPINS = 4096  # for a lock, before the thread supposes that the holder has lost its core
_GOLDEN_RATIO = 0x61C88647  # a multiplier that scatters neighbouring numbers

# In bytes.
_LOCK, _VECTOR = 64, 64  # each lock has a cache line to itself
_BLOCK = 1024  # blocks of memory belong to the stripes in turn
_FIRST_COPY, _LARGEST_COPY = 32 << 10, 16 << 20
_GROWTH = 256  # for each queued term: a copy then costs little more than the queues have


class _Queues(NamedTuple):
    """For each stripe, the totals that wait for its lock."""

    lengths: str
    indexes: str
    terms: str


class Copy(NamedTuple):
    """A thread's totals for the `span` bytes from the address `low`. Those two are variables."""

    op: Op  # one of the atomics that share it
    memory: str  # the total for an address lies at that address modulo `_LARGEST_COPY`
    low: str
    span: str
    allowed: str  # a variable: the span that it may grow to
    queues: _Queues
    function: str  # that takes a term outside the span


class Places(NamedTuple):
    """Where a plane's terms go: into the copy, or into the tensor if the thread is alone."""

    memory: str
    offsets: str  # a vector, in items, of the type of the indexes
    outside: str  # a mask of the lanes whose items the copy lacks


class SimdScatters(SimdMemory, SimdPlanes):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, target)
        own = (buffer for buffer in function.buffers if buffer.argument is None)
        self._locks = next((self.bases[buffer] for buffer in own if buffer.name == "locks"), None)

    def _plain_update(self, op: Op, index: str, operands: Sequence[str]) -> str:
        dtype, kind, pointer = op.result.type, op.attrs["kind"], self.pointer(op, index)
        text = type_text(dtype)
        old = self.let(f"freeze {text} {self.let(f'load {text}, {pointer}')}")
        if kind == "cas":
            word = unsigned(dtype.bits)
            sides = [self.arithmetic("bitcast", dtype, word, [x]) for x in (old, operands[0])]
            same = self.arithmetic("eq", word, BOOL, sides)
            new = self.arithmetic("select", dtype, dtype, [same, operands[1], old])
        elif kind in ("load", "swap"):
            new = [old, *operands][-1]
        else:
            new = self.combine(kind, dtype, old, operands[0])
        self.do(f"store {text} {new}, {pointer}")
        return old

    def _item(self, dtype: DType, array: str, place: str) -> str:
        return self.let(f"load {type_text(dtype)}, {self.address(array, dtype, 'i32', place)}")

    def _set_item(self, dtype: DType, array: str, place: str, value: str) -> None:
        self.do(f"store {type_text(dtype)} {value}, {self.address(array, dtype, 'i32', place)}")

    def _stripe(self, address: str) -> str:
        """By address, so that tensors which overlap agree on it."""
        block = self.let(f"trunc i64 {self.let(f'udiv i64 {address}, {_BLOCK}')} to i32")
        return self.let(f"and i32 {block}, {_STRIPES - 1}")

    def _address_of(self, op: Op, index: str) -> str:
        return self.let(f"ptrtoint {self.pointer(op, index)} to i64")

    @contextmanager
    def _holding(self, stripe: str) -> Iterator[None]:
        if not self._locks:
            yield
            return
        lock = f"ptr {self.let(f'getelementptr [{_LOCK} x i8], {self._locks}, i32 {stripe}')}"
        with self.forever() as held:
            was = self.let(f"atomicrmw xchg {lock}, i32 1 acquire, align 4")
            self.leave_unless(self.let(f"icmp ne i32 {was}, 0"), held, rare=True)
            with self.counting("i64", "0", None) as (spins, free):
                now = self.let(f"load atomic i32, {lock} monotonic, align 4")
                self.leave_unless(self.let(f"icmp ne i32 {now}, 0"), free)
                if hasattr(os, "sched_yield"):
                    with self.when(self.let(f"icmp ugt i64 {spins}, {_SPINS}")):
                        self.call("i32", "sched_yield")
        yield
        self.do(f"store atomic i32 0, {lock} release, align 4")

    def shared_update(self, op: Op, index: str, term: str) -> None:
        """One update, while other threads may be applying their totals."""
        if not self._locks:
            self.atomic_instruction(op, self.pointer(op, index), [term], "")
            return
        with self._holding(self._stripe(self._address_of(op, index))):
            self._plain_update(op, index, [term])

    def new_copy(self, op: Op, is_unused: str) -> Copy:
        """Its memory is not touched until it is used."""
        self.globals["declare ptr @malloc(i64)\ndeclare void @free(ptr)"] = None
        size = self.let(f"select i1 {is_unused}, i64 0, i64 {_LARGEST_COPY}")
        memory = self.let(f"call ptr @malloc(i64 {size})")
        sizes = [4, *(_QUEUE_LENGTH * x.type.itemsize for x in (op.args[0], op.result))]
        queues = _Queues(*(f"ptr {self.allocate(_STRIPES * size)}" for size in sizes))
        self.do(f"store <{_STRIPES} x i32> zeroinitializer, {queues.lengths}, align 64")
        low, span, allowed = (f"ptr {self.variable('i64')}" for _ in range(3))
        failed = self.let(f"icmp eq ptr {memory}, null")
        first = self.let(f"select i1 {failed}, i64 {-(1 << 63)}, i64 {_FIRST_COPY}")
        for variable, value in ((low, "0"), (span, "0"), (allowed, first)):
            self.do(f"store i64 {value}, {variable}")
        copy = Copy(op, memory, low, span, allowed, queues, self.name("@outside"))
        outer, self.entry, self.lines = (self.entry, self.lines, self.block), [], []
        self._add_outside(copy, "%index", "%term")
        body = "\n".join([*self.entry, *self.lines, "ret void"])
        self.entry, self.lines, self.block = outer
        header = f"define private {self._outside(copy, '%index', '%term')} noinline"
        self.globals[f"{header} {{\n{body}\n}}"] = None
        return copy

    def _outside(self, copy: Copy, index: str, term: str) -> str:
        """The text of a call of the function for terms outside the copy, or of its header."""
        op, own = copy.op, [f"ptr {copy.memory}", copy.low, copy.span, copy.allowed, *copy.queues]
        values = f"{type_text(op.args[0].type)} {index}", f"{type_text(op.result.type)} {term}"
        arguments = filter(None, [self.base(op), self._locks, *own, *values])
        return f"void {copy.function}({', '.join(arguments)})"

    def _in_copy(self, copy: Copy, address: str) -> str:
        offset = self.let(f"and i64 {address}, {_LARGEST_COPY - 1}")
        return f"ptr {self.let(f'getelementptr i8, ptr {copy.memory}, i64 {offset}')}"

    def places(self, copy: Copy, op: Op, is_alone: str) -> Places:
        """The copy lies beside the tensor's items, so the indexes' own type holds the distances."""
        word, size = unsigned(op.args[0].type.bits), op.result.type.itemsize
        base = self.base(op).removeprefix("ptr ")

        def items(count: str, alone: int) -> str:
            count = self.let(f"sdiv i64 {count}, {size}")
            count = self.let(f"select i1 {is_alone}, i64 {alone}, i64 {count}")
            return self.splat(word, self.arithmetic("cast", i64, word, [count]))

        def apply(name: str, *args: str) -> str:
            return self.arithmetic(name, word, BOOL if name == "le" else word, args, self.width)

        start, indexes = self.let(f"ptrtoint ptr {base} to i64"), self.vector(op.args[0])
        low, span = (self.let(f"load i64, {variable}") for variable in (copy.low, copy.span))
        from_low = apply("add", indexes, items(self.let(f"sub i64 {start}, {low}"), 0))
        offsets = apply("add", indexes, items(start, 0))
        offsets = apply("and", offsets, items(str(_LARGEST_COPY - size), -1))
        memory = self.let(f"select i1 {is_alone}, ptr {base}, ptr {copy.memory}")
        return Places(memory, offsets, apply("le", items(span, -1), from_low))

    def add_to_copy(self, copy: Copy, index: str, term: str) -> None:
        address = self._address_of(copy.op, index)
        low, span = (self.let(f"load i64, {variable}") for variable in (copy.low, copy.span))
        self.either(
            self.let(f"icmp uge i64 {self.let(f'sub i64 {address}, {low}')}, {span}"),
            lambda: self.do(f"call {self._outside(copy, index, term)}"),
            lambda: self._add_inside(copy, address, term),
            rare=True,
        )

    def _add_inside(self, copy: Copy, address: str, term: str) -> None:
        dtype, total = copy.op.result.type, self._in_copy(copy, address)
        old = self.let(f"load {type_text(dtype)}, {total}")
        new = self.combine(copy.op.attrs["kind"], dtype, old, term)
        self.do(f"store {type_text(dtype)} {new}, {total}")

    def _add_outside(self, copy: Copy, index: str, term: str) -> None:
        """Widens the copy to the term's block if that is allowed yet, and else queues the term."""
        address = self._address_of(copy.op, index)
        low, span, allowed = (
            self.let(f"load i64, {x}") for x in (copy.low, copy.span, copy.allowed)
        )
        block, is_empty = (
            self.let(f"and i64 {address}, {-_BLOCK}"),
            self.let(f"icmp eq i64 {span}, 0"),
        )
        start = self.let(f"select i1 {is_empty}, i64 {block}, i64 {low}")
        end, past = self.let(f"add i64 {start}, {span}"), self.let(f"add i64 {block}, {_BLOCK}")
        lower = self.call("i64", "llvm.umin.i64", ("i64", start), ("i64", block))
        upper = self.call("i64", "llvm.umax.i64", ("i64", end), ("i64", past))
        wider = self.let(f"sub i64 {upper}, {lower}")

        def grow() -> None:
            self._clear(copy, lower, start)
            self._clear(copy, end, upper)
            self.do(f"store i64 {lower}, {copy.low}")
            self.do(f"store i64 {wider}, {copy.span}")
            self._add_inside(copy, address, term)

        def queue() -> None:
            more = ("i64", self.let(f"add i64 {allowed}, {_GROWTH}"))
            capped = self.call("i64", "llvm.smin.i64", more, ("i64", str(_LARGEST_COPY)))
            self.do(f"store i64 {capped}, {copy.allowed}")
            if self._locks:
                self._enqueue(copy.op, copy.queues, self._stripe(address), index, term)
            else:
                self.shared_update(copy.op, index, term)

        self.either(self.let(f"icmp sle i64 {wider}, {allowed}"), grow, queue, rare=True)

    @contextmanager
    def _addresses(self, start: str, length: str, step: int) -> Iterator[str]:
        count = self.let(f"sdiv i64 {self.let(f'add i64 {length}, {step - 1}')}, {step}")
        with self.counting("i64", "0", count) as (n, _):
            yield self.let(f"add i64 {start}, {self.let(f'mul i64 {n}, {step}')}")

    def _clear(self, copy: Copy, start: str, end: str) -> None:
        dtype = copy.op.result.type
        nothing = constant_text(identity(copy.op.attrs["kind"], dtype), _VECTOR // dtype.itemsize)
        vector = type_text(dtype, _VECTOR // dtype.itemsize)
        with self._addresses(start, self.let(f"sub i64 {end}, {start}"), _VECTOR) as address:
            self.do(f"store {vector} {nothing}, {self._in_copy(copy, address)}, align 1")

    def _enqueue(self, op: Op, queues: _Queues, stripe: str, index: str, term: str) -> None:
        length = self._item(i32, queues.lengths, stripe)
        place = self.let(f"add i32 {self.let(f'mul i32 {stripe}, {_QUEUE_LENGTH}')}, {length}")
        self._set_item(op.args[0].type, queues.indexes, place, index)
        self._set_item(op.result.type, queues.terms, place, term)
        self._set_item(i32, queues.lengths, stripe, self.let(f"add i32 {length}, 1"))
        with self.when(self.let(f"icmp eq i32 {length}, {_QUEUE_LENGTH - 1}"), rare=True):
            self._apply_queue(op, queues, stripe)

    def _apply_queue(self, op: Op, queues: _Queues, stripe: str) -> None:
        first = self.let(f"mul i32 {stripe}, {_QUEUE_LENGTH}")
        last = self.let(f"add i32 {first}, {self._item(i32, queues.lengths, stripe)}")
        with self._holding(stripe), self.counting("i32", first, last) as (place, _):
            index = self._item(op.args[0].type, queues.indexes, place)
            self._plain_update(op, index, [self._item(op.result.type, queues.terms, place)])
        self._set_item(i32, queues.lengths, stripe, "0")

    def apply_copy(self, copy: Copy) -> None:
        """Threads start at different stripes, or they would all wait behind the slowest."""
        low, span = (self.let(f"load i64, {variable}") for variable in (copy.low, copy.span))
        mixed = self.let(f"mul i32 {self.let('trunc i64 %first to i32')}, {_GOLDEN_RATIO}")
        start, lowest = self.let(f"lshr i32 {mixed}, 16"), self._stripe(low)
        with self.counting("i32", "0", str(_STRIPES)) as (n, _):
            stripe = self.let(f"and i32 {self.let(f'add i32 {start}, {n}')}, {_STRIPES - 1}")
            waiting = self._item(i32, copy.queues.lengths, stripe)
            with self.when(self.let(f"icmp ne i32 {waiting}, 0")):
                self._apply_queue(copy.op, copy.queues, stripe)
            blocks = self.let(f"and i32 {self.let(f'sub i32 {stripe}, {lowest}')}, {_STRIPES - 1}")
            before = self.let(f"mul i64 {self.let(f'zext i32 {blocks} to i64')}, {_BLOCK}")
            first, rest = (
                self.let(f"add i64 {low}, {before}"),
                self.let(f"sub i64 {span}, {before}"),
            )
            with self.when(self.let(f"icmp sgt i64 {rest}, 0")), self._holding(stripe):
                with self._addresses(first, rest, _STRIPES * _BLOCK) as block:
                    with self._addresses(block, str(_BLOCK), _VECTOR) as address:
                        self._apply_vector(copy, address)
        self.do(f"call void @free(ptr {copy.memory})")

    def _apply_vector(self, copy: Copy, address: str) -> None:
        """Only the items that have a total are touched: the others may not be the tensor's."""
        kind, dtype = copy.op.attrs["kind"], copy.op.result.type
        lanes, word = _VECTOR // dtype.itemsize, unsigned(dtype.bits)
        vector, nothing = type_text(dtype, lanes), constant_text(identity(kind, dtype), lanes)
        totals = self.let(f"load {vector}, {self._in_copy(copy, address)}, align 1")
        bits = [self.arithmetic("bitcast", dtype, word, [x], lanes) for x in (totals, nothing)]
        mask = type_text(BOOL, lanes), self.arithmetic("ne", word, BOOL, bits, lanes)
        votes = self.let(f"bitcast {' '.join(mask)} to i{lanes}")
        first = self.let(f"inttoptr i64 {address} to ptr")
        with self.when(self.let(f"icmp ne i{lanes} {votes}, 0")):
            if self._locks:
                items, name = (f"ptr align {dtype.itemsize}", first), f"{suffix(dtype, lanes)}.p0"
                old = self.call(vector, f"llvm.masked.load.{name}", items, mask, (vector, nothing))
                new = vector, self.combine(kind, dtype, old, totals, lanes)
                self.call("void", f"llvm.masked.store.{name}", new, items, mask)
                return
            with self.counting("i32", "0", str(lanes)) as (lane, _):
                with self.when(self.let(f"extractelement {' '.join(mask)}, i32 {lane}")):
                    term = self.let(f"extractelement {vector} {totals}, i32 {lane}")
                    item = self.address(f"ptr {first}", dtype, "i32", lane)
                    self.atomic_instruction(copy.op, item, [term], "")
