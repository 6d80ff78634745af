"""Gives sums of products of bytes to `dot4`, which is CUDA's `dp4a`. Integer sums have no order.

    for k in range(n):                      for k in range(0, n - 3, 4):
        s += i32(a[k]) * i32(b[k])    ->        s += dot4(pack(a[k], ...), pack(b[k], ...), 0)
                                            the last n % 4 trips, as written

It is part of the scheduler's normal form, so whole words are loaded, staged and shared. The sum
stays an `add`, which can be spread; `fuse_dot_sums` later makes it the third operand.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.dependence import ends_early
from cubepy.analysis.uses import count_uses
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import DType, i8, i32, u8
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.unrolling import can_unroll, strip_mine

_BYTES = 4
_Pair = tuple[Value, Value]


class _Term(NamedTuple):
    sign: str  # add or sub
    value: Value


def form_byte_dots(function: Function) -> Function:
    if not any(op.name == "mul" and _bytes_of(op.result) for op in function.walk()):
        return function
    sums = _Sums(function)
    loops = [op for op in function.walk() if op.name == "loop" and sums.gains_by_unrolling(op)]
    return remove_dead_code(_Former(strip_mine(function, dict.fromkeys(loops, _BYTES))).run())


def _holds(dtype: DType, low: int, high: int) -> bool:
    return bool(dtype.min <= low and high <= dtype.max)


def _byte(value: Value) -> Value | None:
    """The i8 or u8 that has this value, or the same bits in a type that is no wider."""
    if (number := integer(value)) is not None:
        return next((const(t, number) for t in (i8, u8) if _holds(t, number, number)), None)
    if value.type in (i8, u8):
        return value
    cast = value.made_by("cast")
    return cast.args[0] if cast and cast.args[0].type in (i8, u8) else None


def _bytes_of(term: Value) -> _Pair | None:
    """The two bytes whose product is this term, modulo the term's width."""
    cast = term.made_by("cast")
    product = (cast.args[0] if cast else term).made_by("mul")
    if not (product and term.type.is_integer and product.result.type.is_integer):
        return None
    x, y = map(_byte, product.args)
    if not (x and y):
        return None
    ends = [a * b for a in (x.type.min, x.type.max) for b in (y.type.min, y.type.max)]
    dtype = product.result.type
    return (x, y) if dtype.bits >= term.type.bits or _holds(dtype, min(ends), max(ends)) else None


class _Sums:
    """Sees a tree of additions and subtractions as one list of terms."""

    def __init__(self, function: Function) -> None:
        uses, self.inner = count_uses(function), set[Value]()
        for region in function.regions():
            own = {op.result for op in region.ops if self.is_sum(op)}
            self.inner |= {x for y in own if y.op for x in y.op.args if x in own and uses[x] == 1}

    @staticmethod
    def is_sum(op: Op) -> bool:
        return op.name in ("add", "sub") and op.result.type.is_integer

    def terms(self, root: Op) -> list[_Term]:
        found, pending = [], [_Term("add", root.result)]
        while pending:
            sign, value = term = pending.pop()
            if value.op and (value.op is root or value in self.inner):
                other = sign if value.op.name == "add" else "add" if sign == "sub" else "sub"
                pending += [_Term(other, value.op.args[1]), _Term(sign, value.op.args[0])]
            else:
                found.append(term)
        return found

    def gains_by_unrolling(self, loop: Op) -> bool:
        """Whether a trip adds products to a carried sum, in a number that fills no `dot4`."""
        trips, (body,) = integer(loop.args[0]), loop.regions
        if not can_unroll(loop) or ends_early(loop) or loop.attrs.get("segments"):
            return False
        if trips is not None and trips < _BYTES:
            return False
        for before, after in zip(body.params[1:], body.yields[1:], strict=True):
            if after.op and self.is_sum(after.op):
                terms = self.terms(after.op)
                products = [pair for _, value in terms if (pair := _bytes_of(value))]
                varying = sum(all(x.id for x in pair) for pair in products)
                if _Term("add", before) in terms and varying % _BYTES:
                    return True
        return False


class _Former(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.sums = _Sums(function)

    def visit(self, op: Op) -> Sequence[Value]:
        if not self.sums.is_sum(op) or op.result in self.sums.inner:
            return self.copy(op)
        b, dtype, kept, dots = self.b, op.result.type, list[_Term](), list[_Term]()
        waiting = defaultdict[tuple[str, DType, DType], list[tuple[_Term, _Pair]]](list)
        for term in self.sums.terms(op):
            if not (pair := _bytes_of(term.value)):
                kept.append(term)
                continue
            types = pair[0].type, pair[1].type
            (group := waiting[term.sign, *types]).append((term, pair))
            if len(group) == _BYTES:
                sides = zip(*(pair for _, pair in group), strict=True)
                words = [b.op("pack", *map(self.get, side)) for side in sides]
                dot = b.op("dot4", *words, const(i32, 0), types=types)
                dots.append(_Term(term.sign, b.cast(dot, dtype)))
                group.clear()
        if not dots:
            return self.copy(op)
        kept += [row[0] for group in waiting.values() for row in group]
        total: Value = const(dtype, 0)
        for sign, value in [*(_Term(sign, self.get(x)) for sign, x in kept), *dots]:
            total = b.op(sign, total, value)
        return [total]


def fuse_dot_sums(function: Function) -> Function:
    """`s + dot4(a, b, 0)` becomes `dot4(a, b, s)`."""
    if not any(op.name == "dot4" for op in function.walk()):
        return function
    return remove_dead_code(_Fuser(function).run())


class _Fuser(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.uses = count_uses(function)

    def visit(self, op: Op) -> Sequence[Value]:
        for side in (1, 0) if op.name == "add" and op.result.type.bits == 32 else ():
            term = op.args[side]
            value = cast.args[0] if (cast := term.made_by("cast")) else term
            dot = value.made_by("dot4") if term.type.is_integer else None
            if dot and self.uses[term] == self.uses[value] == 1 and integer(dot.args[2]) == 0:
                start = self.b.cast(self.get(op.args[1 - side]), i32)
                (total,) = self.b.copy(dot, [*self.args(dot)[:2], start])
                return [self.b.cast(total, term.type)]
        return self.copy(op)
