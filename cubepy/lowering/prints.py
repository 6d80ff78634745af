"""Turns each `print` into a record in the log buffer, which `ir.reports.decode_log` reads.

    print mask, x    ->    if mask: at = atomic add @log, 0, 3; log[2 + at:] = (program, print, x)

The log's first word counts the words that were reserved, and its second those that were written.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Buffer, Function, Op, Value, const
from cubepy.ir.reports import LOG_WORDS, Print
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import BOOL, i32, u32, unsigned
from cubepy.lowering.faults import program_number

_HEADER = 2


def lower_prints(function: Function, number: int) -> tuple[Function, list[Print]]:
    if not any(op.name == "print" for op in function.walk()):
        return function, []
    lowering = _Lowering(function, number)
    return lowering.run().with_buffers(lowering.log), lowering.prints


class _Lowering(Rewriter):
    def __init__(self, function: Function, number: int) -> None:
        super().__init__(function)
        self.program = number
        self.log = Buffer("log", "global", u32, LOG_WORDS, alignment=4, written=True)
        self.prints: list[Print] = []

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "print":
            return self.copy(op)
        b, (mask, *values) = self.b, self.args(op)
        words = [program_number(b, self.program), const(u32, len(self.prints))]
        self.prints.append(Print(op.attrs["parts"], tuple(value.type for value in values)))
        for value in values:
            bits = (
                value
                if value.type is BOOL
                else b.op("bitcast", value, type=unsigned(value.type.bits))
            )
            words.append(b.cast(bits, u32))
            if value.type.bits == 64:
                words.append(b.cast(b.op("shr", bits, 32), u32))
        size, reserved, written = const(u32, len(words)), const(i32, 0), const(i32, 1)

        def write(start: Value) -> None:
            for n, word in enumerate(words):
                b.store(self.log, b.cast(b.op("add", start, _HEADER + n), i32), word)
            b.atomic("add", self.log, written, size)

        def overflow() -> None:  # the count is held back, so that it can never wrap round
            b.atomic("min", self.log, reserved, const(u32, LOG_WORDS))

        def append() -> None:
            start = b.atomic("add", self.log, reserved, size)
            fits = b.op("le", start, LOG_WORDS - _HEADER - len(words))
            b.if_(fits, lambda: write(start), overflow)

        return b.if_(mask, append)
