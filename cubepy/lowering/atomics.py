"""Builds the atomics that a device has no instruction for out of those that it has.

    old = atomic max @x, i, v   ->   loop: old = x[i]; until (atomic cas @x, i, old, max(old, v))

It prefers such a compare-and-swap loop. Where that is missing and no unit uses the old values, it
takes a loop of swaps or, for a sum of integers, of exclusive ors; and otherwise a lock. All of a
buffer's atomics on one type are built the same way, since those that take a lock would not be
atomic with respect to those that do not.

CUDA's f32 addition in global memory takes subnormal numbers for zero. That can change a sum only if
the term is tiny, so tiny terms take the compare-and-swap loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from cubepy.analysis.uses import count_uses
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Buffer, Function, Op, Value, const, undefined
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import DType, StructType, f32, i32, u32, u64, unsigned
from cubepy.lowering.legalize import refusal
from cubepy.transforms.racing_stores import is_one_item

_LOCKS = 1024
_BITWISE = ("and", "or", "xor", "load")
# Half the last place of such a term is above every subnormal, and no sum with it is subnormal.
_LEAST_SAFE_TERM = 2.0**-100
_Groups = dict[tuple[Buffer, DType], list[Op]]


def has_instruction(op: Op, target: Target) -> bool:
    dtype, kind = op.result.type, op.attrs["kind"]
    if op.buffer.space == "local" or kind in ("wide_add", "fmin", "fmax") or _flushes(op, target):
        return False
    if target.has("pointers"):
        on_floats = dtype.bits > 16 and (kind not in ("min", "max") or target.has("simd"))
        return on_floats or not dtype.is_float
    if _is_mixed(op.buffer):
        return dtype is u32
    if dtype.is_float:
        return (
            dtype is f32
            and kind == "add"
            and op.buffer.space == "global"
            and target.has("atomic_f32")
        )
    wide_enough = dtype.bits == 32 or (dtype.bits == 64 and _has_64_bits(op.buffer, target))
    return wide_enough and (kind != "cas" or target.has("atomic_cas"))


def _flushes(op: Op, target: Target) -> bool:
    is_sum = op.attrs["kind"] == "add" and op.result.type is f32 and op.buffer.space == "global"
    return is_sum and target.has("pointers") and not target.has("simd")


def _has_64_bits(buffer: Buffer, target: Target) -> bool:
    return target.has("atomic_i64") and buffer.space == "global" and not _is_mixed(buffer)


def _is_mixed(buffer: Buffer) -> bool:
    """Whether its items hold several types. Without pointers it is then an array of u32."""
    items = [buffer.item]
    for item in items:
        if not isinstance(item, DType):
            items += [x for _, x in item.fields] if isinstance(item, StructType) else [item.element]
    return buffer.retyped or len({item.part for item in items if isinstance(item, DType)}) > 1


def build_atomics(function: Function, target: Target) -> Function:
    atomics: _Groups = defaultdict(list)
    for op in function.walk():
        if op.name == "atomic":
            atomics[_group(op)].append(op)
    lacking = {
        key: ops
        for key, ops in atomics.items()
        if not all(has_instruction(op, target) for op in ops)
    }
    if target.has("simd") and not target.has("export") and _scatters(atomics):
        function = function.with_buffers(_new_locks())
    if not lacking:
        return function
    expander = _AtomicExpander(function, target, lacking)
    built = expander.run()
    return built.with_buffers(expander.locks["global"]) if "global" in expander.locks else built


def _group(op: Op) -> tuple[Buffer, DType]:
    """Atomics on different types are on different fields of a struct."""
    return op.buffer, op.result.type


def _scatters(atomics: _Groups) -> bool:
    """Whether a CPU's threads will gather totals for many items, which they apply under locks."""
    gathered = (op for ops in atomics.values() for op in ops if op.attrs.get("combine") == "thread")
    return not all(is_one_item(op.args[0]) for op in gathered)


def _new_locks() -> Buffer:
    return Buffer("locks", "global", u32, _LOCKS, alignment=4, written=True)


class _AtomicExpander(Rewriter):
    def __init__(self, function: Function, target: Target, lacking: _Groups) -> None:
        super().__init__(function)
        self.target, self.lacking = target, lacking
        self.uses = count_uses(function)
        self.locks: dict[str, Buffer] = {}

    def body(self) -> list[Value]:
        b = self.b
        shared = [ops[0] for ops in self.lacking.values() if ops[0].buffer.space == "shared"]
        if any(self._expansion(op) == self._locked for op in shared):
            self.locks["shared"] = Buffer("lock", "shared", u32, 1, alignment=4, written=True)
            b.atomic("swap", self.locks["shared"], const(i32, 0), const(u32, 0))
            b.emit("barrier", scope="cube")
        return super().body()

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "atomic" or _group(op) not in self.lacking:
            return self.copy(op)
        if self.target.has("pointers") and has_instruction(op, self.target):
            return self.copy(op)
        if op.attrs["kind"] == "cas" and not self.target.has("atomic_cas"):
            raise refusal("atomic_cas: wgpu cannot read its result", op, "atomic_cas")
        index, mask, *operands = self.args(op)
        if _flushes(op, self.target):
            return [self._keeping_subnormals(op, index, mask, operands[0])]
        expand = self._expansion(op)
        return self.b.if_(
            mask, lambda: [expand(op, index, operands)], lambda: [undefined(op.result.type)]
        )

    def _expansion(self, op: Op) -> Callable[[Op, Value, list[Value]], Value]:
        dtype, all_ops = op.result.type, self.lacking[_group(op)]
        kinds = {other.attrs["kind"] for other in all_ops}
        if op.buffer.space == "local":
            return self._load_and_store
        if self.target.has("pointers"):
            return self._compare_and_swap
        results_unused = len(kinds) == 1 and not any(self.uses[other.result] for other in all_ops)
        is_integer_sum = results_unused and kinds == {"add"} and dtype.is_integer
        if dtype.bits == 64 and not _has_64_bits(op.buffer, self.target):
            return self._add_by_halves if is_integer_sum else self._locked
        if dtype is i32 and _is_mixed(op.buffer):
            return self._integer_atomic
        if kinds <= {"swap", "load"} if dtype.bits >= 32 else kinds <= set(_BITWISE):
            return self._integer_atomic
        # wgpu cannot run a module with a compare-and-swap, so no `+=` may bring one into an export.
        is_portable = op.buffer.updated and self.target.has("export") and "cas" not in kinds
        if self.target.has("atomic_cas") and not is_portable:
            return self._compare_and_swap
        if is_integer_sum:
            return self._add_by_carries
        swaps = results_unused and dtype.bits >= 32 and "wide_add" not in kinds
        return self._swap_loop if swaps else self._locked

    def _updated(self, op: Op, old: Value, operands: list[Value]) -> Value:
        kind = op.attrs["kind"]
        if kind == "cas":
            same = self.b.op("eq", self._bits(old), self._bits(operands[0]))
            return self.b.op("select", same, operands[1], old)
        if kind in ("load", "swap"):
            return operands[0] if operands else old
        if kind == "wide_add":
            (term,) = operands
            return self.b.cast(self.b.op("add", self.b.cast(old, term.type), term), old.type)
        return self.b.op(kind, old, operands[0])

    def _bits(self, value: Value) -> Value:
        return self.b.op("bitcast", value, type=unsigned(value.type.bits))

    def _word(self, op: Op, index: Value) -> tuple[Value, DType, Value]:
        """The index and type of the word that holds an item, and the item's place in it."""
        b, size = self.b, op.result.type.itemsize
        if size >= 4 or self.target.has("pointers"):
            return index, unsigned(8 * size), const(unsigned(8 * size), 0)
        shift = b.op("mul", b.cast(b.op("mod", index, 4 // size), u32), 8 * size)
        return b.op("floordiv", index, 4 // size), u32, shift

    def _item(self, word: Value, shift: Value, dtype: DType) -> Value:
        bits = self.b.cast(self.b.op("shr", word, shift), unsigned(dtype.bits))
        return self.b.op("bitcast", bits, type=dtype)

    def _placed(self, item: Value, word: DType, shift: Value) -> Value:
        return self.b.op("shl", self.b.cast(self._bits(item), word), shift)

    def _read(self, buffer: Buffer, index: Value, word: DType) -> Value:
        return self.b.emit("atomic", [index, TRUE], [word], buffer=buffer, kind="load")[0]

    def _load_and_store(self, op: Op, index: Value, operands: list[Value]) -> Value:
        """For local memory, which no other unit can reach."""
        old = self.b.load(op.buffer, op.result.type, index)
        self.b.store(op.buffer, index, self._updated(op, old, operands))
        return old

    def _keeping_subnormals(self, op: Op, index: Value, mask: Value, term: Value) -> Value:
        b = self.b
        is_tiny = b.op("lt", b.op("abs", term), _LEAST_SAFE_TERM)
        old = b.atomic("add", op.buffer, index, term, mask=b.op("and", mask, b.op("not", is_tiny)))
        return b.if_(
            b.op("and", mask, is_tiny),
            lambda: [self._compare_and_swap(op, index, [term])],
            lambda: [old],
            rare=True,
        )[0]

    def _integer_atomic(self, op: Op, index: Value, operands: list[Value]) -> Value:
        """As the same atomic on the unsigned word that holds the item."""
        b, kind, dtype = self.b, op.attrs["kind"], op.result.type
        at, word, shift = self._word(op, index)
        if kind == "load":
            return self._item(self._read(op.buffer, at, word), shift, dtype)
        if kind == "and":  # ones leave the other items in the word as they are
            bits = b.op("not", self._placed(b.op("not", operands[0]), word, shift))
        else:
            bits = self._placed(operands[0], word, shift)
        return self._item(b.atomic(kind, op.buffer, at, bits), shift, dtype)

    def _compare_and_swap(self, op: Op, index: Value, operands: list[Value]) -> Value:
        b, dtype = self.b, op.result.type
        at, word, shift = self._word(op, index)

        def attempt(_: Value, carried: list[Value]) -> list[Value]:
            (seen,) = carried
            old = self._item(seen, shift, dtype)
            change = b.op(
                "xor",
                *(self._placed(x, word, shift) for x in (old, self._updated(op, old, operands))),
            )
            found = b.if_(
                b.op("ne", change, 0),
                lambda: [b.atomic("cas", op.buffer, at, seen, b.op("xor", seen, change))],
                lambda: [seen],
            )[0]
            return [b.op("ne", found, seen), found]

        return self._item(
            b.loop(UNBOUNDED, [self._read(op.buffer, at, word)], attempt)[0], shift, dtype
        )

    def _add_by_carries(self, op: Op, index: Value, operands: list[Value]) -> Value:
        """Adds to part of a word without touching the rest: `x + y = (x ^ y) + 2 * (x & y)`."""
        b, dtype = self.b, op.result.type
        at, word, shift = self._word(op, index)
        own_bits = self._placed(const(dtype, -1), word, shift)

        def step(_: Value, carried: list[Value]) -> list[Value]:
            both = b.op("and", b.atomic("xor", op.buffer, at, carried[0]), carried[0])
            carries = b.op("and", b.op("shl", both, 1), own_bits)
            return [b.op("ne", carries, 0), carries]

        b.loop(const(i32, dtype.bits), [self._placed(operands[0], word, shift)], step)
        return undefined(dtype)

    def _add_by_halves(self, op: Op, index: Value, operands: list[Value]) -> Value:
        """The unit whose addition wraps the low word carries one into the high word."""
        b, bits, first = self.b, self._bits(operands[0]), self.b.op("mul", index, 2)
        low, high = b.cast(bits, u32), b.cast(b.op("shr", bits, 32), u32)
        total = b.op("add", b.atomic("add", op.buffer, first, low), low)
        high = b.op("add", high, b.cast(b.op("lt", total, low), u32))
        b.atomic("add", op.buffer, b.op("add", first, 1), high, mask=b.op("ne", high, 0))
        return undefined(op.result.type)

    def _swap_loop(self, op: Op, index: Value, operands: list[Value]) -> Value:
        """Swaps the unit's value in, and repeats with the displaced one until nothing is lost.

        A sum first takes the item out, leaving -0.0, and swaps in the total. If that displaces
        anything but -0.0, another unit came between, and its value is added in the same way.
        """
        b, dtype, kind = self.b, op.result.type, op.attrs["kind"]

        def swap(value: Value) -> Value:
            return b.op(
                "bitcast", b.atomic("swap", op.buffer, index, self._bits(value)), type=dtype
            )

        def step(_: Value, carried: list[Value]) -> list[Value]:
            (held,) = carried
            if kind == "add":
                displaced = swap(b.op("add", held, swap(const(dtype, -0.0))))
                return [
                    b.op("ne", self._bits(displaced), self._bits(const(dtype, -0.0))),
                    displaced,
                ]
            displaced = swap(held)
            better = b.op("lt", *((displaced, held) if "min" in kind else (held, displaced)))
            # NaN beats a number in `min` and `max`, and loses to one in `fmin` and `fmax`.
            nan, number = (held, displaced) if kind in ("fmin", "fmax") else (displaced, held)
            by_nan = b.op("and", b.op("ne", nan, nan), b.op("eq", number, number))
            return [b.op("or", better, by_nan), displaced]

        b.loop(UNBOUNDED, operands, step)
        return undefined(dtype)

    def _locked(self, op: Op, index: Value, operands: list[Value]) -> Value:
        """Updates the item under a spin lock.

        The update is inside the spinning loop. After it, the lane with the lock would wait for the
        plane's other lanes to leave the loop, which they never could.
        """
        b, dtype, buffer = self.b, op.result.type, op.buffer
        locks = self.locks.setdefault(buffer.space, _new_locks())
        lock = b.op("mod", index, 1 if buffer.aliased else locks.size or 1)
        at, word, shift = self._word(op, index)
        places = [at] if word is u32 else [b.op("add", b.op("mul", at, 2), half) for half in (0, 1)]

        def update() -> list[Value]:
            halves = [b.cast(self._read(buffer, place, u32), word) for place in places]
            old = self._item(
                b.op("or", halves[0], b.op("shl", halves[1], 32)) if word is u64 else halves[0],
                shift,
                dtype,
            )
            change = b.op(
                "xor",
                *(self._placed(x, word, shift) for x in (old, self._updated(op, old, operands))),
            )
            # wgpu turns a memory fence into a barrier, which cannot stand here. So the unlocking is
            # ordered after the writes by a data dependence on their results.
            free = b.op("opaque", const(u32, 0))
            for n, place in enumerate(places):
                bits = b.cast(b.op("shr", change, 32 * n), u32)
                free = b.op("and", free, b.atomic("xor", buffer, place, bits))
            b.atomic("swap", locks, lock, free)
            return [TRUE, old]

        def attempt(_: Value, carried: list[Value]) -> list[Value]:
            # Testing `done` a trip later keeps a driver from moving the work out of the loop.
            def contend() -> list[Value]:
                won = b.op("eq", b.atomic("swap", locks, lock, const(u32, 1)), 0)
                return b.if_(won, update, lambda: [FALSE, carried[1]])

            waiting = b.op("not", carried[0])
            return [waiting, *b.if_(waiting, contend, lambda: carried)]

        return b.loop(UNBOUNDED, [FALSE, const(dtype, 0)], attempt)[1]
