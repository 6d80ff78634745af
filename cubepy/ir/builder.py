"""Makes operations, folding constants and sharing common subexpressions as it goes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cubepy.errors import Location
from cubepy.ir.facts import Grid, Slot
from cubepy.ir.folding import RULES, fold, integer
from cubepy.ir.nodes import FALSE, TRUE, Buffer, Const, Op, Region, Undefined, Value, clock
from cubepy.ir.nodes import const as make_const
from cubepy.ir.nodes import undefined as make_undefined
from cubepy.ir.ops import OPS
from cubepy.ir.types import BOOL, DType, i32, i64, u32, unsigned

Operand = Value | int | float
Arm = Callable[[], Sequence[Value] | None]
Body = Callable[[Value, list[Value]], Sequence[Value]]

_new = object.__new__
# An `if` of this many cheap operations costs more as a branch than as selects.
_SPECULATED_OPS = 12
_CHEAP = frozenset(
    ["add", "sub", "mul", "neg", "abs", "fma", "min", "max", "and", "or", "xor", "not", "shl"]
    + ["shr", "eq", "ne", "lt", "le", "select", "cast", "bitcast", "param", "position"]
)


class Builder:
    def __init__(self, region: Region | None = None) -> None:
        self.region = region or Region()
        self.location: Location | None = None
        self.made = 0
        # Expressions already computed, and conditions (by value) whose truth is known here.
        self._available: dict[Hashable, Value] = {}
        self._scope: list[Hashable] = []

    def emit(
        self,
        name: str,
        args: Sequence[Value] = (),
        types: Sequence[DType] = (),
        regions: Sequence[Region] = (),
        /,
        **attrs: Any,
    ) -> list[Value]:
        """Appends an operation, with no folding or sharing."""
        op = Op(name, args, types, attrs, regions, self.location)
        self.region.ops.append(op)
        self.made += 1
        return op.results

    def op(self, name: str, *operands: Operand, type: DType | None = None, **attrs: Any) -> Value:
        """A pure operation, folded or shared. Python numbers take the operands' type."""
        dtype = i64
        for operand in operands[1:] if name == "select" else operands:
            if isinstance(operand, Value):
                dtype = operand.type
                break
        args = []
        for operand in operands:
            if not isinstance(operand, Value):
                operand = make_const(dtype, operand)
            args.append(self._available.get(operand, operand) if operand.type is BOOL else operand)
        return self.pure(name, args, type, attrs)

    def pure(
        self, name: str, args: list[Value], type: DType | None, attrs: dict[str, Any]
    ) -> Value:
        """As `op`, for operands that are `known`. It keeps the list.

        Every pass comes through here for most operations, so it makes few calls.
        """
        info, available, value = OPS[name], self._available, None
        if type is None:
            type = info.fixed_result or args[-1].type
        if args:
            first, last = args[0].id, args[-1].id
            if info.commutative and last and (not first or first > last):
                args = args[::-1]  # older first and constants last, so that equal sums look alike
            if not (first or last):
                value = fold(self, name, args, type)
            elif rule := RULES.get(name):
                value = rule(self, type, *args)
        if value is None:
            key: Hashable
            if attrs:
                key = (name, type, *args, *attrs.values())
            else:
                key = (name, type, args[0], args[1]) if len(args) == 2 else (name, type, *args)
            if (value := available.get(key)) is None:
                op, value = _new(Op), _new(Value)  # their constructors take twice as long
                op.name, op.args, op.attrs = name, args, attrs
                op.result, op.results = value, [value]
                op.regions, op.location = (), self.location
                value.type, value.op, value.id = type, op, clock()
                self.region.ops.append(op)
                self.made += 1
                self._scope.append(key)
                available[key] = value
                return value
        return available.get(value, value) if type is BOOL else value

    def known(self, value: Value) -> Value:
        """The value, or the constant that an enclosing condition makes it."""
        return self._available.get(value, value) if value.type is BOOL else value

    def recalled(self, key: Hashable) -> Value | None:
        """What `remember` stored for this key, in this region or one around it."""
        return self._available.get(key)

    def remember(self, key: Hashable, value: Value) -> None:
        """Stores a value under a key until the current region ends."""
        if key not in self._available:
            self._available[key] = value
            self._scope.append(key)

    def checkpoint(self) -> tuple[int, int, Location | None]:
        """The present point of the current region, for `roll_back`."""
        return len(self.region.ops), len(self._scope), self.location

    def roll_back(self, checkpoint: tuple[int, int, Location | None]) -> None:
        """Forgets all that has been made since."""
        ops, known, self.location = checkpoint
        for key in self._scope[known:]:
            del self._available[key]
        del self.region.ops[ops:], self._scope[known:]

    def assume(self, condition: Value, truth: bool = True) -> None:
        """Takes a condition as decided for the rest of the current region."""
        pending = [(condition, truth)]
        while pending:
            condition, truth = pending.pop()
            if not condition.id or condition in self._available:
                continue
            self.remember(condition, TRUE if truth else FALSE)
            if (op := condition.op) is None:
                continue
            if op.name == "not":
                pending.append((op.args[0], not truth))
            elif op.name == ("and" if truth else "or"):
                pending += [(arg, truth) for arg in op.args]
            elif op.name in ("lt", "le") and not op.args[0].type.is_float:
                inverse = ("le" if op.name == "lt" else "lt", BOOL, *op.args[::-1])
                self.remember(inverse, FALSE if truth else TRUE)
                if (other := self._available[inverse]).id:
                    self.remember(other, FALSE if truth else TRUE)

    def cast(self, value: Value, dtype: DType) -> Value:
        if isinstance(value, Undefined):
            return make_undefined(dtype)
        return value if value.type is dtype else self.op("cast", value, type=dtype)

    def all(self, conditions: Sequence[Value]) -> Value:
        result: Value = TRUE
        for condition in conditions:
            result = self.op("and", result, condition)
        return result

    def ceil_div(self, total: Value, size: Operand) -> Value:
        """`total / size`, rounded up. `total` must not be negative."""
        spare = self.op("sub", size, 1) if isinstance(size, Value) else size - 1
        return self.op("floordiv", self.op("add", total, spare), size)

    def words(self, items: Sequence[Value]) -> list[Value]:
        """The bits of the items, in u32s. Wider items stay as they are."""
        if items[0].type.bits > 32:
            return list(items)
        if (count := 4 // items[0].type.itemsize) == 1:
            return [self.op("bitcast", item, type=u32) for item in items]
        return [self.op("pack", *items[n : n + count]) for n in range(0, len(items), count)]

    def items(self, words: Sequence[Value], dtype: DType) -> list[Value]:
        """The inverse of `words`."""
        bits, shifts = unsigned(dtype.bits), range(0, 32, dtype.bits)
        parts = (self.cast(self.op("shr", word, n), bits) for word in words for n in shifts)
        return [self.op("bitcast", part, type=dtype) for part in parts]

    def param(self, slot: Slot) -> Value:
        return self.op("param", type=slot.type, slot=slot)

    def launch_param(self, grid: Grid, kind: str, axis: int = 0) -> Value:
        """A count or extent from the host, as an i64."""
        return self.cast(self.param(Slot(kind, i32 if grid.small else i64, axis=axis)), i64)

    def position(self, grid: Grid, kind: str, axis: int | None) -> Value:
        """A position in its simplest form, or a constant along an axis that is not used."""
        one_unit = [size == 1 for size in grid.dim]
        one_cube = [axis >= grid.rank for axis in range(3)]
        both = [a and b for a, b in zip(one_unit, one_cube, strict=True)]
        unused = {"unit": one_unit, "absolute": both}.get(kind, one_cube)
        if axis is None and unused[1] and unused[2]:
            axis = 0
        if axis is not None and unused[axis]:
            return make_const(i64, kind == "count")
        return self.op("position", kind=kind, axis=axis)

    def load(
        self, buffer: Buffer, dtype: DType, index: Value, mask: Value = TRUE, **attrs: Any
    ) -> Value:
        key = ("load", buffer, dtype, index, mask := self.known(mask), *attrs)
        if (value := self._available.get(key)) is None:
            (value,) = self.emit("load", [index, mask], [dtype], buffer=buffer, **attrs)
            if buffer.invariant:
                self.remember(key, value)
        return value

    def store(self, buffer: Buffer, index: Value, value: Value, mask: Value = TRUE) -> None:
        self.emit("store", [index, self.known(mask), value], buffer=buffer)

    def atomic(
        self, kind: str, buffer: Buffer, index: Value, *values: Value, mask: Value = TRUE
    ) -> Value:
        args = [index, self.known(mask), *values]
        return self.emit("atomic", args, [values[0].type], buffer=buffer, kind=kind)[0]

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        """Appends to another region for a while."""
        outer = self.region, self._scope, self.location
        self.region, self._scope = region, []
        try:
            yield region
        finally:
            for key in self._scope:
                del self._available[key]
            self.region, self._scope, self.location = outer

    def if_(self, condition: Value, then: Arm, otherwise: Arm = list, **attrs: Any) -> list[Value]:
        if isinstance(condition := self.known(condition), Const):
            return list((then if condition.value else otherwise)() or ())
        arms = []
        # Assuming a fault's condition would walk all earlier checks, for arms that only yield.
        informs = not attrs.get("records_fault")
        for arm, truth in ((then, True), (otherwise, False)):
            with self.inside(Region()) as region:
                if informs:
                    self.assume(condition, truth)
                region.yields = list(arm() or ())
            arms.append(region)
        return self.finish_if(condition, *arms, **attrs)

    def finish_if(
        self, condition: Value, then: Region, otherwise: Region, /, **attrs: Any
    ) -> list[Value]:
        """Emits an `if` from two finished arms, or selects if both are short and cheap.

        With any attribute it stays a branch. {rare: True} says that the first arm seldom runs.
        """
        ops = then.ops + otherwise.ops
        cheap = len(ops) <= _SPECULATED_OPS and all(op.name in _CHEAP for op in ops)
        if cheap and not attrs:
            self.region.ops += ops
            return [
                self.op("select", condition, x, y)
                for x, y in zip(then.yields, otherwise.yields, strict=True)
            ]
        pairs = list(zip(then.yields, otherwise.yields, strict=True))
        opened = 0 if attrs else min(then.opened, otherwise.opened)
        outcome: dict[tuple[Value, Value], Value] = {}
        merged = []
        for pair in dict.fromkeys(pairs):
            if pair[0].id < opened and pair[1].id < opened:
                outcome[pair] = self.op("select", condition, *pair)
            else:
                merged.append(pair)
        then.yields, otherwise.yields = [x for x, _ in merged], [y for _, y in merged]
        if not then.ops and not attrs:
            condition, then, otherwise = self.op("not", condition), otherwise, then
        types = [x.type for x, _ in merged]
        results = self.emit("if", [condition], types, [then, otherwise], **attrs)
        outcome.update(zip(merged, results, strict=True))
        return [outcome[pair] for pair in pairs]

    def loop(self, count: Value, initial: Sequence[Value], body: Body, **attrs: Any) -> list[Value]:
        """`body(trip, carried)` gives whether to go on, then the next carried values."""
        trips = integer(count)
        if trips is not None and trips <= 1:
            first = make_const(count.type, 0)
            return list(body(first, list(initial))[1:] if trips == 1 else initial)
        with self.loop_body(count, [value.type for value in initial]) as region:
            region.yields = list(body(region.params[0], region.params[1:]))
        return self.finish_loop(count, initial, region, **attrs)

    @contextmanager
    def loop_body(self, count: Value, types: Sequence[DType]) -> Iterator[Region]:
        with self.inside(Region([count.type, *types])) as region:
            self.remember(("lt", BOOL, region.params[0], count), TRUE)
            yield region

    def finish_loop(
        self, count: Value, initial: Sequence[Value], body: Region, /, **attrs: Any
    ) -> list[Value]:
        return self.emit("loop", [count, *initial], [x.type for x in initial], [body], **attrs)

    def copy(self, op: Op, args: Sequence[Value]) -> list[Value]:
        """Emits an operation that has no regions again, with other operands."""
        info, given, args = OPS[op.name], args, []
        for arg in given:
            args.append(self._available.get(arg, arg) if arg.type is BOOL else arg)
        if info.pure:
            dtype = op.result.type if info.is_told_result else None
            return [self.pure(op.name, args, dtype, op.attrs)]
        if op.name == "load" and len(op.results) == 1:
            return [self.load(dtype=op.result.type, index=args[0], mask=args[1], **op.attrs)]
        if (op.name == "check" and args[0] is TRUE) or (op.name == "store" and args[1] is FALSE):
            return []
        return self.emit(op.name, args, [value.type for value in op.results], **op.attrs)
