"""Computes `int`s in 32 bits where their range fits, or where only the low bits are used.

i: i64 = position absolute              i: i32 = cast (position absolute)
j: i64 = mul i, stride          ->      j: i32 = mul i, i32(stride)
load @x, j                              load @x, j
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.intervals import fits
from cubepy.analysis.ranges import Ranges
from cubepy.ir.folding import integer
from cubepy.ir.nodes import UNBOUNDED, Function, Op, Region, Value, merged_values
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i32, i64, u32
from cubepy.transforms.dead_code import remove_dead_code

# The low bits of their results depend only on the low bits of their operands.
_MODULAR = frozenset(["add", "sub", "mul", "neg", "and", "or", "xor", "not", "select"])
# These give the same in either width, if their operands and results fit.
_BY_VALUE = frozenset(["eq", "ne", "lt", "le", "min", "max", "abs", "floordiv", "mod", "cast"])


def narrow_integers(function: Function) -> Function:
    return remove_dead_code(_Narrower(function).run())


class _Narrower(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.ranges = Ranges(function)
        self.wide: set[Value] = set()
        inputs: dict[Value, Sequence[Value]] = {}
        pending = list(function.body.yields)
        for op in function.walk():
            if op.regions:
                inputs.update(merged_values(op))
            if self._is_modular(op):
                inputs[op.result] = op.args
            else:
                for n, x in enumerate(op.args):
                    if x.type is i64 and not self._low_bits_do(op, n):
                        pending.append(x)
        while pending:
            value = pending.pop()
            if (
                value.type is i64
                and value not in self.wide
                and not fits(self.ranges.of(value), i32)
            ):
                self.wide.add(value)
                pending += inputs.get(value, ())

    def _small_shift(self, op: Op) -> bool:
        low, high = self.ranges.operands[op][1]
        return low >= 0 and high < 32

    def _is_modular(self, op: Op) -> bool:
        return op.name in _MODULAR or (op.name == "shl" and self._small_shift(op))

    def _low_bits_do(self, op: Op, place: int) -> bool:
        """Whether the operation can take this operand in 32 bits."""
        bounds = self.ranges.operands[op]
        if op.name == "loop":
            return place > 0 or fits(bounds[0], i32)
        if op.name == "copy_async" and place == 2:
            return bool(op.attrs["source"].small)
        if "buffer" in op.attrs:
            return place == 0 and op.buffer.small
        if op.name == "cast" and op.result.type.is_integer and op.result.type.bits <= 32:
            return True
        if op.name == "shr":
            count = integer(op.args[1])
            return fits(bounds[0], i32) and (self._small_shift(op) or count in range(64))
        if op.name not in _BY_VALUE or not all(fits(bound, i32) for bound in bounds):
            return False
        return (
            op.name == "cast" or op.result.type is not i64 or fits(self.ranges.of(op.result), i32)
        )

    def _operand(self, value: Value, narrow: bool) -> Value:
        new = self.get(value)
        return self.b.cast(new, i32 if narrow else i64) if value.type is i64 else new

    def _handed_to(self, receivers: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        pairs = zip(receivers, values, strict=True)
        return [self._operand(value, receiver not in self.wide) for receiver, value in pairs]

    def _yields(
        self, region: Region, receivers: Sequence[Value], params: Sequence[Value] = ()
    ) -> list[Value]:
        self.region(region, params)
        return self._handed_to(receivers, region.yields)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "if":
            then, otherwise = (lambda arm=arm: self._yields(arm, op.results) for arm in op.regions)
            return self.b.if_(self.get(op.args[0]), then, otherwise, **op.attrs)
        if op.name == "loop":
            return self._narrow_loop(op)
        if op.name == "and" and (within := self._within(op)):
            return [within]
        for arg in op.args:
            if arg.type is i64:
                break
        else:
            return self.copy(op)
        modular = self._is_modular(op)
        args = [
            self._operand(arg, op.result not in self.wide if modular else self._low_bits_do(op, n))
            for n, arg in enumerate(op.args)
        ]
        if (
            op.name == "shr"
            and args[0].type is not op.args[0].type
            and (count := integer(op.args[1]))
        ):
            return [self.b.op("shr", args[0], min(count, 31))]
        return self.b.copy(op, args)

    def _within(self, op: Op) -> Value | None:
        """`0 <= i and i < n` as one unsigned comparison, if both are 32-bit and `n` is a length."""
        low, high = op.args[0].made_by("le"), op.args[1].made_by("lt")
        if not (low and high and integer(low.args[0]) == 0 and low.args[1] is high.args[0]):
            return None
        bounds = self.ranges.operands[high]
        if not all(fits(bound, i32) for bound in bounds) or bounds[1][0] < 0:
            return None
        return self.b.op("lt", *(self.b.cast(self.get(x), u32) for x in high.args))

    def _narrow_loop(self, op: Op) -> Sequence[Value]:
        (body,) = op.regions
        # One slot serves a carried value and its result, so it is as wide as either needs.
        slots = [
            p if p in self.wide else r for p, r in zip(body.params[1:], op.results, strict=True)
        ]
        count = op.args[0]
        return self.b.loop(
            count if count is UNBOUNDED else self._operand(count, self._low_bits_do(op, 0)),
            self._handed_to(slots, op.args[1:]),
            lambda trip, carried: self._yields(body, [body.yields[0], *slots], [trip, *carried]),
            **op.attrs,
        )
