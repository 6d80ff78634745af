"""Keeps float arithmetic as written on drivers that would reorder or simplify it.

    t = add x, y                  t = opaque (add x, y)
    r = sub t, x        ->        r = sub t, x

A fence goes only where an identity or a reordering could apply.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cubepy.ir.nodes import Const, Function, Op, Value
from cubepy.ir.rewriter import Rewriter

_SUMS, _PRODUCTS = ("add", "sub", "fma"), ("mul", "div")
_COMPARISONS = ("eq", "ne", "lt", "le")


def fence_floats(function: Function, fused: bool) -> Function:
    """`fused` says that the driver keeps an `fma` whole."""
    return _Fencer(function, fused).run()


def _source(value: Value) -> str:
    """The operation that a driver would find behind a value. It sees through copies and signs."""
    while (op := value.op) and op.name in ("neg", "abs"):
        value = op.args[0]
    if op is None or op.name in ("select", "if", "loop"):
        return "constant" if not value.id else "any"
    return op.name


class _Fencer(Rewriter):
    def __init__(self, function: Function, fused: bool) -> None:
        super().__init__(function)
        self.fused = fused

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name not in (*_SUMS, *_PRODUCTS, *_COMPARISONS, "sqrt", "cast"):
            return self.copy(op)
        args = self.args(op)
        for place, arg in enumerate(args):
            if arg.type.is_float and arg.type.bits >= 32 and self._at_risk(op, place):
                args[place] = self.b.op("opaque", arg)
        return self.b.copy(op, args)

    def _at_risk(self, op: Op, place: int) -> bool:
        value = op.args[place]
        source = _source(value)
        if isinstance(value, Const):
            special = value.value == 0 or not math.isfinite(value.value)
            return (special and op.name not in _COMPARISONS) or value.value != value.value
        if op.name == "cast":
            return source == "cast"
        if op.name in _COMPARISONS:
            return source in (*_SUMS, *_PRODUCTS, "any") or (place == 1 and value is op.args[0])
        if op.name == "fma" and self.fused:
            return False
        if op.name in ("add", "sub") or (op.name == "fma" and place == 2):
            other = op.args[1 - place] if op.name != "fma" else None
            cancels = place == 1 and (
                (value is other and op.name == "sub") or _opposed(value, other)
            )
            return source in (*_SUMS, *_PRODUCTS, "any") or cancels
        return (
            source in (*_PRODUCTS, "sqrt", "any")
            or (op.name == "div" and place == 1)
            or (source in _SUMS and any(isinstance(arg, Const) for arg in op.args))
        )


def _opposed(a: Value, b: Value | None) -> bool:
    return any(x and (op := x.made_by("neg")) and op.args[0] is y for x, y in ((a, b), (b, a)))
