"""Keeps float arithmetic as written on drivers that would reorder or simplify it.

    t = add x, y                  t = add x, y
    r = sub t, x        ->        r = sub (opaque_bits t, opaque 0), x

A driver can rewrite an operation only if it knows something of an operand: which operation made
it, that it is a zero, an infinity or a NaN, or that it is the other operand again. An arithmetic
fence (`opaque_bits`) hides that: it ORs the value's bits with a zero that the driver cannot know to
be zero. It costs one integer instruction, so it goes only where a rewrite could change a bit.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from cubepy.analysis.uses import count_uses
from cubepy.ir.nodes import Const, Function, Op, Value, const, merged_values
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import BOOL, unsigned
from cubepy.lowering.workarounds.sum_chains import chain_sums


class _Origin:
    """The kinds of operation that a driver may trace a value to, once it has optimised the code.

    They are bits of a plain integer, since each operation on an `enum.Flag` is several calls.
    """

    NOTHING = 0
    SUM = 1
    FMA = 2
    OFFSET = 4  # either of those with a constant, which another could be folded into
    PRODUCT = 8  # or a quotient
    ROOT = 16
    ROUNDING = 32
    CONVERSION = 64
    MAGNITUDE = 128  # whose sign is known, if it is not NaN
    CONSTANT = 256  # of a value that only the driver works out: it may be 0

    TERM = SUM | FMA | PRODUCT | CONSTANT
    FACTOR = PRODUCT | ROOT | CONSTANT


_MAKES = {
    name: origin
    for names, origin in [
        ("add sub", _Origin.SUM),
        ("fma", _Origin.FMA),
        ("mul div approx_div", _Origin.PRODUCT),
        ("sqrt approx_sqrt approx_rsqrt", _Origin.ROOT),
        ("floor ceil trunc rint", _Origin.ROUNDING),
        ("cast truncate", _Origin.CONVERSION),
    ]
    for name in names.split()
}
_COMPARISONS = ("eq", "ne", "lt", "le")
_UNMARKED = (*_COMPARISONS, "cast", "truncate")


def insert_arithmetic_fences(function: Function, fused: bool, obedient: bool = False) -> Function:
    """`fused` says that the driver keeps an `fma` whole.

    An `obedient` one keeps the arithmetic that is marked `NoContraction`. Comparisons and
    conversions cannot be marked, so they still get their fences.
    """
    function = chain_sums(function) if fused and not obedient else function
    ops = list(function.walk())
    if not any(op.name in _MAKES or op.name in _COMPARISONS for op in ops):
        return function
    return _Fencer(function, ops, fused, obedient).run()


def _origins(ops: list[Op]) -> dict[Hashable, int]:
    """The origins of each value and buffer, followed through signs, selects, loops and memory."""
    flows: dict[Hashable, list[Hashable]] = defaultdict(list)
    pending: list[tuple[Hashable, int]] = []
    foldable: set[Value] = set()
    for op in ops:
        for merged, sources in merged_values(op) if op.regions else ():
            for source in sources:
                flows[source].append(merged)
        if op.name == "loop":
            starts = zip(op.regions[0].params, op.args, strict=True)
            foldable.update(
                now
                for now, first in starts
                if first in foldable or not (first.id or _is_special(first))
            )
        elif op.name in ("neg", "abs", "select", "min", "max"):
            for arg in op.args[op.name == "select" :]:
                flows[arg].append(op.result)
            if op.name == "abs" and op.result.type.is_float:
                pending.append((op.result, _Origin.MAGNITUDE))
        elif op.name == "store":
            for item in op.moved:
                flows[item].append(op.buffer)
        elif op.name == "load":
            flows[op.buffer] += op.results
        elif op.name in _MAKES and _is_on_floats(op):
            pending.append((op.result, _MAKES[op.name]))
            if op.name in ("add", "sub", "fma") and any(not x.id or x in foldable for x in op.args):
                pending.append((op.result, _Origin.OFFSET))
        from_table = op.name == "load" and op.buffer.space == "constant"
        if (from_table or is_pure(op)) and op.args and op.name != "opaque":
            if foldable.issuperset([x for x in op.args if x.id and x.type is not BOOL]):
                foldable.update(op.results)
                if from_table or op.name == "cast":
                    pending += [(x, _Origin.CONSTANT) for x in op.results if x.type.is_float]
    found: dict[Hashable, int] = defaultdict(int)
    while pending:
        place, origin = pending.pop()
        if origin & ~found[place]:
            found[place] |= origin
            pending += [(later, origin) for later in flows.get(place, ())]
    return found


def _is_on_floats(op: Op) -> bool:
    """Whether a pure operation takes or gives a float."""
    return op.results[0].type.is_float or (bool(op.args) and op.args[0].type.is_float)


def _without_sign(value: Value) -> Value:
    while (op := value.op) and op.name in ("neg", "abs"):
        value = op.args[0]
    return value


def _identities(value: Value) -> set[Hashable]:
    """What a driver may find it equal to, signs aside. Any two loads of a buffer may be equal."""
    value = _without_sign(value)
    choice = value.made_by("select")
    found: set[Hashable] = set()
    for each in [value, *map(_without_sign, choice.args[1:] if choice else ())]:
        if each.id:
            found.add(load.buffer if (load := each.made_by("load")) else each)
    return found


def _may_be_same(a: Value, b: Value) -> bool:
    return not _identities(a).isdisjoint(_identities(b))


def _min_max_tests(ops: list[Op]) -> set[Op]:
    """The comparisons that select their own operand, which drivers turn into `min` or `abs`."""
    found = set()
    for op in ops:
        if op.name == "select":
            arms = op.args[1:]
        elif op.name == "if":
            arms = [value for region in op.regions for value in region.yields]
        else:
            continue
        test = op.args[0].op
        if test and test.name == "not":
            test = test.args[0].op
        if test and test.name in _COMPARISONS and test.args[0].type.is_float:
            if {_without_sign(x) for x in test.args if x.id} & set(map(_without_sign, arms)):
                found.add(test)
    return found


def _is_special(value: Value) -> bool:
    """Whether it is a constant zero, infinity or NaN, of 32 bits or more."""
    if not isinstance(value, Const) or not value.type.is_float or value.type.bits < 32:
        return False
    return value.value == 0 or not math.isfinite(value.value)


class _Fencer(Rewriter):
    def __init__(self, function: Function, ops: list[Op], fused: bool, obedient: bool) -> None:
        super().__init__(function)
        self.fused, self.obedient = fused, obedient
        self.origins = _origins(ops)
        self.uses = count_uses(function) if fused else Counter()
        self.min_max_tests = _min_max_tests(ops)
        self.read = {op.buffer for op in ops if op.name == "load"}

    def get(self, value: Value) -> Value:
        """Fences a special constant at its first use, so an accumulator's 0 is not fenced each
        trip.
        """
        if value.id:
            return self.b.known(self.values.get(value, value))
        return self._fenced(value) if _is_special(value) else value

    def visit(self, op: Op) -> Sequence[Value]:
        if not is_pure(op):
            if op.name != "mma" and (op.name != "store" or op.buffer in self.read):
                return self.copy(op)
        elif _is_on_floats(op) and (not self.obedient or op.name in _UNMARKED):
            return self._arithmetic(op)
        return self.b.copy(op, [*map(self.values.get, op.args, op.args)])

    def _arithmetic(self, op: Op) -> Sequence[Value]:
        args = self.args(op)
        for place, arg in enumerate(op.args):
            if arg.type.bits < 32 or (not arg.id and _is_special(arg)):
                continue
            if self._completes_pattern(op, place):
                args[place] = self._fenced(args[place])
            elif (origin := self.origins.get(arg)) and origin & (
                unsafe := self._unsafe_origins(op, place)
            ):
                args[place] = self._as_fma(args[place], unsafe) or self._fenced(args[place])
        if self._repeats_operand(op):
            args[-1] = self._fenced(self.get(op.args[-1]), "xor")
        return self.b.copy(op, args)

    def _fenced(self, value: Value, join: str = "or") -> Value:
        """The value behind a fence.

        The usual join is `or`, since two `xor`s in a row would cancel. `xor` is for an operand that
        must look different from the same value behind the usual fence.
        """
        b, dtype = self.b, value.type
        if (fenced := b.recalled(key := ("fenced", value, join))) is None:
            zero = b.op("opaque", const(unsigned(dtype.bits), 0))
            (fenced,) = b.emit("opaque_bits", [value, zero], [dtype], join=join)
            b.remember(key, fenced)
        return fenced

    def _as_fma(self, value: Value, unsafe: int) -> Value | None:
        """A product plus a hidden -0.0 has the same bits, and costs no more than the product."""
        if not self.fused or _Origin.FMA & unsafe or not (product := value.made_by("mul")):
            return None
        if _Origin.OFFSET & unsafe and not all(x.id for x in product.args):
            return None
        return self.b.op("fma", *product.args, self._fenced(const(value.type, -0.0)))

    def _unsafe_origins(self, op: Op, place: int) -> int:
        """The origins of this operand that would let a driver merge the two operations."""
        constants = [x for x in op.args[:2] if isinstance(x, Const)]
        if op.name == "fma" and place == 2 and self.fused:
            if not any(abs(x.value) == 1 for x in constants):  # or it is a plain sum
                return _Origin.PRODUCT | _Origin.CONSTANT
        if op.name in ("add", "sub") or (op.name == "fma" and place == 2):
            return _Origin.TERM | _Origin.ROUNDING
        if op.name in ("mul", "fma"):
            if any(abs(x.value) == 1 for x in constants):
                return _Origin.FACTOR | _Origin.TERM
            return _Origin.FACTOR | _Origin.OFFSET if constants else _Origin.FACTOR
        if op.name in ("div", "approx_div"):
            return _Origin.FACTOR
        if op.name == "neg":
            if self.fused and self.uses[op.args[0]] > 1:  # negating is free there; a fence is not
                return _Origin.NOTHING
            return _Origin.SUM | _Origin.FMA
        if op.name == "abs":
            return _Origin.ROOT  # the root of -0.0 is itself
        if op.name in ("sqrt", "approx_sqrt"):
            return _Origin.PRODUCT
        if op.name in ("cast", "truncate"):
            return _Origin.CONVERSION
        if op.name not in _COMPARISONS:
            return _Origin.NOTHING
        is_limit = any(x.value > 0 and not _is_special(x) for x in constants)
        return _Origin.FACTOR | (_Origin.OFFSET if is_limit else _Origin.TERM)

    def _completes_pattern(self, op: Op, place: int) -> bool:
        """Whether a driver could match a pattern on this operand, whatever its origin."""
        arg = op.args[place]
        if op.name == "div":
            return place == 1 and isinstance(arg, Const)  # it would multiply by the reciprocal
        if op.name == "fma" and place == 2 and (inner := _without_sign(arg).op):
            # a * b + a * c has a factor to take out, and fma(a, b, -a * b) would seem to be 0.
            shared = {_without_sign(x) for x in op.args[:2] if x.id} & set(
                map(_without_sign, inner.args[:2])
            )
            return inner.name in ("mul", "fma") and bool(shared)
        if op.name == "fma" and not self.fused and place < 2:
            # a + t * (b - a) is an interpolation, which drivers have their own formula for.
            inner = _without_sign(arg).op
            is_sum = inner is not None and inner.name in ("add", "sub")
            return bool(inner and is_sum and any(_may_be_same(x, op.args[2]) for x in inner.args))
        if op.name in _COMPARISONS and isinstance(arg, Const):
            return bool(_Origin.MAGNITUDE & self.origins[op.args[1 - place]])
        return op in self.min_max_tests and bool(arg.id)

    def _repeats_operand(self, op: Op) -> bool:
        """Whether the last operand may be another one again: x - x, x / x, x != x, c * x + x."""
        if op.name == "fma":
            has_constant = any(isinstance(x, Const) for x in op.args[:2])
            return has_constant and any(_may_be_same(x, op.args[2]) for x in op.args[:2])
        if op.name == "add":
            negated = any(x.made_by("neg") for x in op.args)
            return negated and _may_be_same(*op.args)
        return op.name in ("sub", "div", *_COMPARISONS) and _may_be_same(*op.args)
