"""Turns `check`s into plain code. A unit that faults has no further effect, and reports at the end.

check ok, i, n                 if alive and not ok: fault = (1, i, n)
store @out, j, mask, v   ->    alive = alive and ok
                               store @out, j, mask and alive, v
                               if not alive and first to swap 1 into status[0]: report the fault
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from cubepy.analysis.uniformity import varying_values
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import TRUE, UNBOUNDED, Buffer, Function, Op, Region, Value, const, undefined
from cubepy.ir.ops import Effect, effects, synchronises_cube
from cubepy.ir.reports import STATUS_WORDS, Fault, StatusWord
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import i32, i64, u32

_MASK_OF = {"store": 1, "atomic": 1, "copy_async": 1, "tma_store": 1, "print": 0}


def lower_checks(
    function: Function, target: Target, always: bool, number: int = 0
) -> tuple[Function, list[Fault]]:
    """Adds the status buffer if anything can fault, or `always`. Faults are numbered from 1."""
    if not always and not any(op.name == "check" for op in function.walk()):
        return function, []
    lowering = _Lowering(function, target, number)
    lowered = lowering.run()
    buffers = list(dict.fromkeys([*function.buffers, lowering.status, lowering.report]))
    return dataclasses.replace(lowered, buffers=buffers), list(lowering.faults)


def program_number(b: Builder, fixed: int) -> Value:
    """The number that names this program in a report: the host's, unless an export fixes it."""
    return const(u32, fixed) if fixed else b.param(Slot("program", u32))


class _Lowering(Rewriter):
    def __init__(self, function: Function, target: Target, number: int) -> None:
        super().__init__(function)
        self.program = number
        self.faults: dict[Fault, int] = {}
        self.status = self.report = Buffer(
            "status", "global", u32, STATUS_WORDS, alignment=4, written=True
        )
        # The report can go straight to the host's memory. The word that units race to claim cannot.
        if target.has("host_memory"):
            self.report = dataclasses.replace(self.status, name="report")
        # Whether the unit is alive; if not, its fault's number and operands.
        self.state: list[Value] = [TRUE, undefined(u32), undefined(i64), undefined(i64)]
        self.from_memory = varying_values(function, lambda op: op.name in ("load", "atomic"))
        # On a CPU, merging the state after the kernel's last branch would slow its fast arm too.
        self.last_branch = [
            op for op in function.body.ops[-1:] if op.name == "if" and target.has("simd")
        ]

    def body(self) -> list[Value]:
        return self._run_and_report(self.function.body)

    def _run_and_report(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        """Runs a region, and reports any fault at its end."""
        b, outer = self.b, self.state
        yields = self.region(region, params)
        (alive, number, *operands), self.state = self.state, outer

        def put(word: int, value: Value) -> None:
            b.store(self.report, const(i32, word), b.cast(value, u32))

        def write() -> None:
            for word, value in zip((StatusWord.FIRST, StatusWord.SECOND), operands, strict=True):
                put(word, value)
                put(word + 1, b.op("shr", value, 32))
            put(StatusWord.PROGRAM, program_number(b, self.program))
            put(StatusWord.FAULT, number)

        def claim() -> None:
            earlier = b.atomic("swap", self.status, const(i32, StatusWord.CLAIM), const(u32, 1))
            b.if_(b.op("eq", earlier, 0), write)

        b.if_(b.op("not", alive), claim, rare=True)
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        b, args, state = self.b, self.args(op), self.state
        if op.name == "check":
            number = const(u32, self.faults.setdefault(op.attrs["fault"], len(self.faults) + 1))
            first_fault = b.op("and", state[0], b.op("not", args[0]))
            details = b.if_(
                first_fault,
                lambda: [number, *(b.cast(value, i64) for value in args[1:])],
                lambda: state[1:],
                rare=True,
                records_fault=True,
            )
            self.state = [b.op("and", state[0], args[0]), *details]
            return []
        if op.name == "store" and op.buffer.keeps_step:
            return b.copy(op, args)
        if (place := _MASK_OF.get(op.name)) is not None:
            args[place] = b.op("and", args[place], state[0])
            return b.copy(op, args)
        if op.name == "loop" and self._might_not_end(op):
            if args[0] is not UNBOUNDED:  # `_trip` ends the others
                args[0] = b.op("select", state[0], args[0], const(args[0].type, 0))
        elif not op.regions or not any(inner.name == "check" for inner in op.walk()):
            return self.copy(op)
        if op.attrs.get("units") or (op in self.last_branch and state[0] is TRUE):
            return self._report_in_regions(op, args)
        if op.name == "if":
            then, otherwise = (lambda arm=arm: self._with_state(arm, state) for arm in op.regions)
            results = b.if_(args[0], then, otherwise, **op.attrs)
        else:
            results = b.loop(
                args[0], args[1:] + state, lambda n, carried: self._trip(op, n, carried), **op.attrs
            )
        self.state = results[len(op.results) :]
        return results[: len(op.results)]

    def _might_not_end(self, loop: Op) -> bool:
        """For a unit that has faulted before it, and that no other unit waits for in it.

        An `assert` may be all that keeps a count small, and a `while` may need a good value.
        """
        if self.state[0] is TRUE or effects(loop) & Effect.CONVERGENT:
            return False
        follows_assert = any(fault.kind == "assert" for fault in self.faults)
        return loop.args[0] is UNBOUNDED or (follows_assert and bool(loop.args[0].id))

    def _report_in_regions(self, op: Op, args: list[Value]) -> list[Value]:
        """For a loop or branch whose every trip or arm runs one of the user's units to its end.

        A fault there concerns no later code, so no state has to be carried out of it.
        """
        regions = [functools.partial(self._run_and_report, region) for region in op.regions]
        if op.name == "loop":
            return self.b.loop(
                args[0], args[1:], lambda n, rest: regions[0]([n, *rest]), **op.attrs
            )
        # An `if` with {units} only marks off a unit's code, and is always taken.
        return self.b.if_(TRUE if op.attrs.get("units") else args[0], *regions, **op.attrs)

    def _with_state(
        self, region: Region, state: list[Value], params: Sequence[Value] = ()
    ) -> list[Value]:
        self.state = state
        return self.region(region, params) + self.state

    def _trip(self, op: Op, number: Value, carried: list[Value]) -> list[Value]:
        (body,), own = op.regions, len(op.results)
        go_on, *later = self._with_state(body, carried[own:], [number, *carried[:own]])
        # After a fault, masked loads give arbitrary values, on which a `while` might never end. So
        # a fault ends it. A loop with barriers whose test reads no memory ends anyway, and is left
        # alone so that it stays uniform.
        is_counted = synchronises_cube(op) and body.yields[0] not in self.from_memory
        if op.args[0] is UNBOUNDED and not is_counted:
            go_on = self.b.op("and", go_on, self.state[0])
        return [go_on, *later]
