"""A plane of units as the lanes of one CPU thread.

A uniform or strided value is one scalar, lane 0's; any other is a vector. A branch on a uniform
value stays a branch, and any other becomes a mask. Code runs only while some lane is on, so a
uniform load needs no mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cubepy.analysis.lanes import Lanes, plane_width
from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.cpu.polling import Polling
from cubepy.codegen.llvm.emitter import Variable
from cubepy.codegen.llvm.writer import constant_text, number_text, type_text
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Region, Undefined, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, f64, i32, unsigned, wrap

Mask = str | None  # None while every lane is on

_DUPLICATED_OPS = 2000  # in all, for versions of branches that every lane takes
_VERSIONED_NEST = 100  # operations; in a larger nest, polling costs little
_LONG_LOOP = 16  # trips
_NO_UNROLLING_NUMBER = 100  # of LLVM's metadata
_NO_UNROLLING = f'!{_NO_UNROLLING_NUMBER} = !{{!"llvm.loop.disable_nonforced"}}'


class Simd(Polling):
    is_seldom = False  # the code now being written seldom runs, so it should be short

    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, "ptr")
        self.width = width = plane_width(function, target)
        self.features = frozenset(target.arch.split())
        self.lanes = Lanes(function, width)
        self.mask: Mask = None
        self.mask_kind = type_text(BOOL, width)
        self._copy_budget, self._rolled_loops, self._is_bulky = _DUPLICATED_OPS, 0, False
        self._seldom = {op.regions[0] for op in function.walk() if op.attrs.get("rare")}

    def loop_back(self, head: str) -> None:
        if not (self.is_seldom or self._is_bulky):
            super().loop_back(head)
            return
        self.globals[_NO_UNROLLING] = None
        self._rolled_loops += 1
        name = f"!{_NO_UNROLLING_NUMBER + self._rolled_loops}"
        self.globals[f"{name} = distinct !{{{name}, !{_NO_UNROLLING_NUMBER}}}"] = None
        self.do(f"br label %{head}, !llvm.loop {name}")

    def varies(self, value: Value) -> bool:
        return self.lanes.stride(value) is None

    def at_hand(self, *values: Value) -> bool:
        """Whether these values can be used here.

        Ask before looking through an operand to what it was computed from: a value is kept across
        a barrier only if an operation uses it afterwards.
        """
        return all(not value.id or value in self.values for value in values)

    def kind(self, value: Value) -> str:
        return type_text(value.type, self.width * self.varies(value))

    def splat(self, dtype: DType, scalar: str) -> str:
        kind = type_text(dtype, self.width)
        first = self.let(f"insertelement {kind} poison, {type_text(dtype)} {scalar}, i32 0")
        return self.shuffle(dtype, self.width, first, "poison", [0] * self.width)

    def ramp(self, dtype: DType, scalar: str, stride: int) -> str:
        if not stride:
            return self.splat(dtype, scalar)
        steps = ", ".join(f"i{dtype.bits} {wrap(n * stride, dtype)}" for n in range(self.width))
        return self.arithmetic(
            "add", dtype, dtype, [self.splat(dtype, scalar), f"<{steps}>"], self.width
        )

    def vector(self, value: Value) -> str:
        if not value.id:
            return constant_text(value, self.width)
        stride = self.lanes.stride(value)
        return self.get(value) if stride is None else self.ramp(value.type, self.get(value), stride)

    def as_held_by(self, holder: Value, value: Value) -> str:
        return self.vector(value) if self.varies(holder) else self.get(value)

    def extract(self, dtype: DType, vector: str, lane: str) -> str:
        return self.let(f"extractelement {type_text(dtype, self.width)} {vector}, i32 {lane}")

    def in_lane(self, value: Value, lane: str) -> str:
        if self.lanes.uniform(value):
            return self.get(value)
        return self.extract(value.type, self.vector(value), lane)

    def compute(self, op: Op) -> None:
        dtype = op.args[-1].type
        if not self.varies(op.result):
            super().compute(op)
        elif op.name in ("floordiv", "mod") and dtype.bits <= 32 and op.args[1].id:
            self.values[op.result] = self._divide(op)
        else:
            args = [self.vector(arg) for arg in op.args]
            self.values[op.result] = self.arithmetic(
                op.name, dtype, op.result.type, args, self.width
            )

    def _divide(self, op: Op) -> str:
        """No CPU divides vectors of integers, but doubles do it exactly up to 32 bits.

        `(a + 1/2) / b` is at least `1 / 2b` from an integer, which is far more than its error.
        """
        dtype, width, divisor = op.result.type, self.width, op.args[1]
        lanes = 0 if self.lanes.uniform(divisor) else width

        def apply(name: str, source: DType, *args: str) -> str:
            return self.arithmetic(name, source, source, args, width)

        a, b = self.vector(op.args[0]), self.vector(divisor)
        below = self.arithmetic("cast", dtype, f64, [b if lanes else self.get(divisor)], lanes)
        inverse = self.arithmetic("div", f64, f64, [number_text(f64, 1.0, lanes), below], lanes)
        above = self.arithmetic("cast", dtype, f64, [a], width)
        above = apply("add", f64, above, number_text(f64, 0.5, width))
        ratio = apply("mul", f64, above, inverse if lanes else self.splat(f64, inverse))
        result = self.arithmetic("truncate", f64, dtype, [ratio], width)
        if op.name == "mod":
            result = apply("sub", dtype, a, apply("mul", dtype, result, b))
        by_zero = self.arithmetic("eq", dtype, BOOL, [b, "zeroinitializer"], width)
        return apply("select", dtype, by_zero, "zeroinitializer", result)

    def both(self, mask: Mask, other: str) -> str:
        return self.let(f"and {self.mask_kind} {mask}, {other}") if mask else other

    def mask_with(self, condition: Value) -> Mask:
        return self.mask if condition is TRUE else self.both(self.mask, self.vector(condition))

    def bits(self, mask: Mask) -> str:
        return self.let(f"bitcast {self.mask_kind} {mask} to i{self.width}") if mask else "-1"

    def any(self, mask: Mask) -> str:
        return self.let(f"icmp ne i{self.width} {self.bits(mask)}, 0") if mask else "true"

    def every(self, mask: str) -> str:
        return self.let(f"icmp eq i{self.width} {self.bits(mask)}, -1")

    def either(
        self,
        condition: str,
        then: Callable[[], None],
        other: Callable[[], None],
        rare: bool = False,
    ) -> None:
        otherwise, end = self.name("b"), self.name("b")
        self.leave_unless(condition, otherwise, rare)
        for arm, following in ((then, otherwise), (other, end)):
            arm()
            self.jump(end)
            self.place(following)

    def lowest_lane(self, bits: str) -> str:
        if self.width == 1:
            return "0"
        word = unsigned(self.width)
        lane = self.arithmetic("trailing_zeros", word, word, [bits])
        return self.arithmetic("cast", word, i32, [lane])

    @contextmanager
    def each_lane(self, mask: Mask) -> Iterator[str]:
        if self.width == 1:
            with self.when(self.any(mask)):
                yield "0"
            return
        waiting = self.variable(word := f"i{self.width}")
        self.do(f"store {word} {self.bits(mask)}, ptr {waiting}")
        with self.forever() as end:
            bits = self.let(f"load {word}, ptr {waiting}")
            self.leave_unless(self.let(f"icmp ne {word} {bits}, 0"), end)
            yield self.lowest_lane(bits)
            rest = self.let(f"and {word} {bits}, {self.let(f'add {word} {bits}, -1')}")
            self.do(f"store {word} {rest}, ptr {waiting}")

    def spilled(self, item: str, vector: str) -> str:
        kind = f"<{self.width} x {item}>"
        self.do(f"store {kind} {vector}, ptr {(variable := self.variable(kind))}")
        return variable

    def blend(self, dtype: DType, mask: Mask, on: str, off: str) -> str:
        return self.arithmetic("select", dtype, dtype, [mask, on, off], self.width) if mask else on

    @contextmanager
    def masked(self, mask: Mask) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def assign_active(self, variables: Sequence[Variable], values: Sequence[Value]) -> None:
        """Assigns for the lanes that are on; the others keep what they had."""
        for (holder, address), value in zip(variables, values, strict=True):
            if not isinstance(value, Undefined):
                kind, text = self.kind(holder), self.as_held_by(holder, value)
                if self.varies(holder):
                    text = self.blend(
                        holder.type, self.mask, text, self.let(f"load {kind}, ptr {address}")
                    )
                self.do(f"store {kind} {text}, ptr {address}")

    def _if(self, op: Op) -> None:
        if self.lanes.uniform(op.args[0]):
            super()._if(op)
        else:
            self._masked_if(op)

    def arm(self, region: Region, results: Sequence[Variable]) -> None:
        with self._without_copies(region in self._seldom):
            super().arm(region, results)

    @contextmanager
    def _without_copies(self, seldom: bool) -> Iterator[None]:
        """Code that seldom runs is not worth a second version, nor unrolling."""
        held = self._copy_budget * seldom
        self._copy_budget -= held
        outer, self.is_seldom = self.is_seldom, self.is_seldom or seldom
        yield
        self._copy_budget, self.is_seldom = self._copy_budget + held, outer

    def _masked_if(self, op: Op) -> None:
        results, rare = self.variables(op.results), op.attrs.get("rare", False)
        condition = self.vector(op.args[0])
        inverse = self.arithmetic("not", BOOL, BOOL, [condition], self.width)
        arms = list(zip(op.regions, (condition, inverse), strict=True))
        for holder, address in results:
            self.do(f"store {self.kind(holder)} zeroinitializer, ptr {address}")
        for region, _ in arms[::-1]:
            if not region.ops:  # its values are there already; the other arm goes over them
                self.assign_active(results, region.yields)
                arms = [arm for arm in arms if arm[0] is not region]
                break
        for region, lanes in arms:
            self._masked_arm(region, self.both(self.mask, lanes), results, rare)
        self.fetch(results)

    def _masked_arm(self, region: Region, mask: str, results: list[Variable], rare: bool) -> None:
        def run(mask: Mask) -> None:
            with self.masked(mask):
                self.ops(region.ops)
                self.assign_active(results, region.yields)

        def partly() -> None:
            with self.when(self.any(mask), rare):
                run(mask)

        inside = list(region.walk())
        # A mask costs little beside the transposition of a long run.
        moves = 0 < max((len(op.moved) for op in inside if "buffer" in op.attrs), default=0) < 8
        if self.mask is None and moves and not rare and len(inside) <= self._copy_budget:
            self._copy_budget -= len(inside)
            self.either(self.every(mask), lambda: run(None), partly)
        else:
            partly()

    def _loop(self, op: Op) -> None:
        """A small nest gets a second version, which never polls: see `polling`."""
        is_small = sum(1 for _ in op.walk()) <= min(_VERSIONED_NEST, self._copy_budget)
        counts = self.counts_ahead(op, self.lanes.uniform) if is_small else None
        if counts is None:
            self._one_loop(op)
            return
        self.ops(counts)
        results, budget = self.variables(op.results), self._copy_budget
        fuel_left = self.fuel_after(op)

        def version() -> None:
            self._copy_budget = budget
            self._one_loop(op)
            self.assign(results, op.results)

        def prepaid() -> None:
            with self.prepaid(fuel_left):
                version()

        self.either(self.let(f"icmp slt i64 {fuel_left}, 0"), version, prepaid, rare=True)
        self.fetch(results)

    def _one_loop(self, op: Op) -> None:
        # LLVM takes a gather or a transposition for a few instructions, and would unroll it.
        accesses = (x for x in op.walk() if "buffer" in x.attrs)
        is_bulky = any(self.varies(x.args[0]) for x in accesses)
        # And the scheduler has already unrolled what it wanted to of a plane's loops.
        is_long = (integer(op.args[0]) or 0) > _LONG_LOOP
        is_bulky |= is_long and self.width > 1 and bool(self.function.grid.order)
        outer, self._is_bulky = self._is_bulky, is_bulky
        if self.lanes.uniform(op.args[0], op.regions[0].yields[0]):
            with self.when(self._has_effect(op)):
                super()._loop(op)
        else:
            self._masked_loop(op)
        self._is_bulky = outer

    def _has_effect(self, loop: Op) -> str:
        """The mask that all the loop's stores share, if it does nothing else; or else true.

        Such is the mask of a unit that has not faulted. LLVM would make masked vectors of it.
        """
        acting = [x for x in loop.regions[0].walk() if not (is_pure(x) or x.name == "load")]
        if loop.results or not acting or any(x.name != "store" for x in acting):
            return "true"
        mask, *others = {x.args[1] for x in acting}
        is_shared = not others and 0 < mask.id < loop.regions[0].opened
        return self.get(mask) if is_shared and self.lanes.uniform(mask) else "true"

    def _masked_loop(self, op: Op) -> None:
        (body,), count = op.regions, op.args[0]
        go_on = body.yields[0]
        carried, results = self.variables(body.params[1:]), self.variables(op.results)
        self.assign(carried, op.args[1:])
        self.assign(results, op.args[1:])
        remaining = self.variable(self.mask_kind)
        entering = self.mask or self.vector(TRUE)
        if (choice := count.made_by("select")) and integer(choice.args[2]) == 0:
            # Lanes make the same trips, or none.
            if self.lanes.uniform(choice.args[1]) and self.at_hand(*choice.args):
                entering, count = self.both(self.mask, self.vector(choice.args[0])), choice.args[1]
        self.do(f"store {self.mask_kind} {entering}, ptr {remaining}")
        stop = self.get(count) if count is not UNBOUNDED and self.lanes.uniform(count) else None
        with self.trips(op, stop) as (trip, end):
            self.values[body.params[0]] = trip
            mask = self.let(f"load {self.mask_kind}, ptr {remaining}")
            if not self.lanes.uniform(count):
                sides = [self.splat(count.type, trip), self.vector(count)]
                mask = self.both(mask, self.arithmetic("lt", count.type, BOOL, sides, self.width))
            self.leave_unless(self.any(mask), end)
            with self.masked(mask):
                self.fetch(carried)
                self.ops(body.ops)
                self.assign_active(results, body.yields[1:])
                self.assign(carried, body.yields[1:])
                self.do(f"store {self.mask_kind} {self.mask_with(go_on)}, ptr {remaining}")
        self.fetch(results)
