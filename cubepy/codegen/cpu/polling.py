"""Makes long loops ask the host whether to stop, so that Ctrl-C can end a kernel.

A thread has some fuel. Loops take from it roughly one for each operation, and when it runs out the
thread refills it and calls the host's function. The cost is kept off the hottest code:

| a loop                                | takes its fuel                                   |
| ------------------------------------- | ------------------------------------------------ |
| that is short, by constant counts     | not at all: the loop around it pays for it       |
| counted, with only such loops inside  | once for each strip of trips (it is strip-mined) |
| any other                             | on each trip                                     |

So the body of an innermost counted loop is unchanged, and LLVM can still unroll it. Even so, a nest
of a few trips, such as a 3 x 3 filter's, would be a quarter slower. Such a nest is versioned: if
the fuel covers all of it, a copy runs that takes none on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cubepy.codegen.cpu import POLL_SYMBOL
from cubepy.codegen.llvm.emitter import Emitter
from cubepy.codegen.llvm.writer import type_text
from cubepy.ir.folding import integer
from cubepy.ir.nodes import UNBOUNDED, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.types import i64

_FUEL = 1 << 16  # operations, which take some tens of microseconds
_LONGEST_COUNT = 8  # operations that may be repeated ahead of a nest, to find an inner count

# It saves the caller's registers and touches none of its memory, so that loops lose no speed to it.
_POLL = f"""
@{POLL_SYMBOL} = dso_local global ptr null
define private preserve_mostcc i1 @should_stop(ptr %arguments) nounwind noinline cold
    memory(read, argmem: none, inaccessiblemem: readwrite) {{
  %poll = load ptr, ptr @{POLL_SYMBOL}
  %is_set = icmp ne ptr %poll, null
  br i1 %is_set, label %ask, label %go_on
ask:
  %stop = call zeroext i1 %poll(ptr %arguments) memory(inaccessiblemem: readwrite)
  ret i1 %stop
go_on:
  ret i1 false
}}"""


class Work(NamedTuple):
    """What some code costs, less the loops in it that take their own fuel."""

    operations: int
    has_long_loop: bool


def work_of(ops: Sequence[Op]) -> Work:
    operations, has_long_loop = len(ops), False
    for op in ops:
        for region in op.regions:
            inner = work_of(region.ops)
            trips = _short_trips(op, inner) if op.name == "loop" else 1
            operations += inner.operations * (trips or 0)
            has_long_loop |= trips is None or inner.has_long_loop
    return Work(operations, has_long_loop)


def _short_trips(loop: Op, body: Work) -> int | None:
    """Its count, or a bound on it, if the loop is too short to need fuel of its own."""
    trips = None if loop.args[0] is UNBOUNDED else integer(loop.args[0])
    trips = loop.attrs.get("most") if trips is None else trips
    return max(trips, 0) if trips is not None and trips * (body.operations + 1) <= _FUEL else None


def _ahead_of(nest: set[Op], defined: set[Value], value: Value) -> list[Op] | None:
    """The operations of a nest that give the value, if they could run before it, and are few."""
    if value not in defined:
        return []
    if (op := value.op) is None or op not in nest or op.regions or not is_pure(op):
        return None
    needed: list[Op] = []
    for arg in op.args:
        if (more := _ahead_of(nest, defined, arg)) is None:
            return None
        needed += more
    return [*needed, op] if len(needed) < _LONGEST_COUNT else None


class Polling(Emitter):
    """The part of the CPU emitter that writes loops, with their fuel.

    The kernel's function must have a parameter `%arguments`, and its body be written in
    `stoppable`.
    """

    _is_prepaid = False  # the fuel for the loops now being written has been taken

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """A stop jumps to the end of this block."""
        self.globals[_POLL] = None
        self._fuel, self._stop = self.variable("i64"), self.name("b")
        self.do(f"store i64 {_FUEL}, ptr {self._fuel}")
        yield
        self.jump(self._stop)
        self.place(self._stop)

    def take_fuel(self, amount: str | int) -> None:
        left = self.let(f"sub i64 {self.let(f'load i64, ptr {self._fuel}')}, {amount}")
        self.do(f"store i64 {left}, ptr {self._fuel}")
        with self.when(self.let(f"icmp slt i64 {left}, 0"), rare=True):
            self.do(f"store i64 {_FUEL}, ptr {self._fuel}")
            stop = self.let("call preserve_mostcc i1 @should_stop(ptr %arguments)")
            self.leave_unless(self.let(f"xor i1 {stop}, true"), self._stop)

    def counts_ahead(self, loop: Op, is_uniform: Callable[[Value], bool]) -> list[Op] | None:
        """The operations to run before a nest, so that all its trip counts are known there.

        None if the nest should not be versioned: it is short anyway, or a count cannot be known
        ahead.
        """
        if self._is_prepaid or "most" in loop.attrs or not work_of([loop]).has_long_loop:
            return None
        nest = {loop, *loop.regions[0].walk()}
        defined = {value for op in nest for value in op.results}
        defined |= {value for op in nest for region in op.regions for value in region.params}
        needed: list[Op] = []
        for op in (loop, *loop.regions[0].walk()):
            if op.name == "loop":
                if (count := op.args[0]) is UNBOUNDED or not is_uniform(count):
                    return None
                if (more := _ahead_of(nest, defined, count)) is None:
                    return None
                needed += more
        return needed

    def fuel_after(self, loop: Op) -> str:
        """What would be left after the whole nest, which is negative if the fuel is too little."""
        return self.let(f"sub i64 {self.let(f'load i64, ptr {self._fuel}')}, {self._cost([loop])}")

    def _cost(self, ops: Sequence[Op]) -> str:
        """The fuel that they need. Amounts above `_FUEL` are capped, so none overflows."""

        def capped(amount: str) -> str:
            return self.call("i64", "llvm.umin.i64", ("i64", amount), ("i64", str(_FUEL + 1)))

        total = str(len(ops) + 1)
        for op in ops:
            for region in op.regions:
                inner = self._cost(region.ops)
                if op.name == "loop":
                    count = self.arithmetic("cast", op.args[0].type, i64, [self.get(op.args[0])])
                    inner = capped(self.let(f"mul i64 {inner}, {capped(count)}"))
                total = self.let(f"add i64 {total}, {inner}")
        return total

    @contextmanager
    def prepaid(self, fuel_left: str) -> Iterator[None]:
        """Takes a whole nest's fuel at once. The loops written inside take none."""
        self.do(f"store i64 {fuel_left}, ptr {self._fuel}")
        self._is_prepaid = True
        yield
        self._is_prepaid = False

    @contextmanager
    def trips(self, loop: Op, stop: str | None) -> Iterator[tuple[str, str]]:
        kind, body = type_text(loop.args[0].type), work_of(loop.regions[0].ops)
        cost = body.operations + 1
        if self._is_prepaid or _short_trips(loop, body) is not None:
            with self.counting(kind, "0", stop) as counter_and_exit:
                yield counter_and_exit
        elif stop is None or body.has_long_loop:
            with self.counting(kind, "0", stop) as counter_and_exit:
                self.take_fuel(cost)
                yield counter_and_exit
        else:
            with self.in_strips(loop.args[0].type.bits, "0", stop, cost) as counter_and_exit:
                yield counter_and_exit

    @contextmanager
    def in_strips(self, bits: int, start: str, stop: str, cost: int) -> Iterator[tuple[str, str]]:
        """Like `counting`, from 0 or more, for trips that each take `cost` of the fuel."""
        kind, most = f"i{bits}", min(max(_FUEL // cost, 1), (1 << bits - 1) - 1)
        counter = self.variable(kind)
        self.do(f"store {kind} {start}, ptr {counter}")
        with self.forever() as end:
            first = self.let(f"load {kind}, ptr {counter}")
            self.leave_unless(self.let(f"icmp slt {kind} {first}, {stop}"), end)
            left = self.let(f"sub nsw nuw {kind} {stop}, {first}")
            size = self.call(kind, f"llvm.umin.{kind}", (kind, left), (kind, str(most)))
            wide = size if bits == 64 else self.let(f"zext {kind} {size} to i64")
            self.take_fuel(self.let(f"mul i64 {wide}, {cost}"))
            last = self.let(f"add nsw nuw {kind} {first}, {size}")
            with self.counting(kind, first, last) as (trip, _):
                yield trip, end
            self.do(f"store {kind} {last}, ptr {counter}")
