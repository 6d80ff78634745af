"""Python's operators on complex numbers, as arithmetic on their real and imaginary parts.

A real operand first gets an imaginary part of +0.0, as in NumPy. That decides the signs of zeros,
and so the side of a branch cut that `sqrt(1 - z)` lies on. There are no branches, so a tile's
elements take the same code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cubepy.frontend.core import numbers, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.numbers import Number
from cubepy.frontend.core.values import Complex, Kind, Scalar
from cubepy.ir.nodes import Const, Value
from cubepy.ir.types import i32

_LONGEST_SQUARING = 100  # NumPy multiplies for whole powers below this
_SYMBOLS = {"floordiv": "//", "mod": "%", "lt": "<", "le": "<=", "and": "&", "or": "|", "xor": "^"}
_SYMBOLS |= {"not": "~", "shl": "<<", "shr": ">>"}


class _Pair(NamedTuple):
    real: Scalar
    imag: Scalar


def apply(ctx: Context, name: str, operands: Sequence[Number]) -> Scalar:
    """The operator with this name in the IR. At least one operand is complex."""
    kind = numbers.promote(ctx, operands)
    on = _Arithmetic(ctx, kind.part)
    pairs = [_Pair(*numbers.as_kind(ctx, x, kind).parts) for x in operands]
    match name:
        case "pos":
            return Complex(*pairs[0])
        case "add" | "sub" | "neg":
            return Complex(*(on.op(name, *parts) for parts in zip(*pairs, strict=True)))
        case "mul":
            return Complex(*on.multiply(*pairs))
        case "div":
            return Complex(*on.divide(*pairs))
        case "pow":
            return Complex(*on.power(pairs[0], pairs[1], operands[1]))
        case "abs":
            return on.op("hypot", *pairs[0])
        case "eq" | "ne":
            tests = (on.test(name, *parts) for parts in zip(*pairs, strict=True))
            return Scalar(ctx.b.op("and" if name == "eq" else "or", *tests))
    what = f"`{_SYMBOLS[name]}`" if name in _SYMBOLS else f"{name}()"
    raise ctx.error(f"{what} needs real numbers, not {kind}", Complex.HINT)


def select(ctx: Context, condition: Value, a: Number, b: Number) -> Complex:
    kind = numbers.promote(ctx, (a, b))
    pairs = (_Pair(*numbers.as_kind(ctx, x, kind).parts) for x in (a, b))
    return Complex(*_Arithmetic(ctx, kind.part).choose(condition, *pairs))


def _is_zero(x: Scalar) -> bool:
    return isinstance(x.value, Const) and x.value.value == 0


class _Arithmetic:
    """Operations on pairs of floats of one kind."""

    def __init__(self, ctx: Context, kind: Kind) -> None:
        self.ctx, self.kind = ctx, kind

    def op(self, name: str, *operands: Number) -> Scalar:
        build = functools.partial(self.ctx.b.op, name)
        return precision.compute(self.ctx, name, self.kind, operands, build)

    def test(self, name: str, a: Number, b: Number) -> Value:
        return self.op(name, a, b).value

    def where(self, condition: Value, a: Number, b: Number) -> Scalar:
        build = functools.partial(self.ctx.b.op, "select", condition)
        return precision.compute(self.ctx, "select", self.kind, (a, b), build)

    def choose(self, condition: Value, a: _Pair, b: _Pair) -> _Pair:
        return _Pair(self.where(condition, a.real, b.real), self.where(condition, a.imag, b.imag))

    def constant(self, real: float, imag: float = 0.0) -> _Pair:
        return _Pair(*(numbers.as_kind(self.ctx, x, self.kind) for x in (real, imag)))

    def scaled(self, z: _Pair, factor: Scalar) -> _Pair:
        return _Pair(self.op("mul", z.real, factor), self.op("mul", z.imag, factor))

    def multiply(self, x: _Pair, y: _Pair) -> _Pair:
        op = self.op
        return _Pair(
            op("sub", op("mul", x.real, y.real), op("mul", x.imag, y.imag)),
            op("add", op("mul", x.real, y.imag), op("mul", x.imag, y.real)),
        )

    def _safe_scale(self, z: _Pair) -> tuple[Scalar, Scalar]:
        """A power of two that moves `z` away from both ends of the range, and its inverse."""
        op, limits = self.op, np.finfo(self.kind.type.dtype)
        size, lift = op("fmax", op("abs", z.real), op("abs", z.imag)), float(limits.eps) ** -2
        huge = self.test("lt", float(limits.max) / 8, size)
        tiny = self.test("lt", size, float(limits.tiny / limits.eps))
        return (
            self.where(huge, 0.125, self.where(tiny, lift, 1.0)),
            self.where(huge, 8.0, self.where(tiny, 1 / lift, 1.0)),
        )

    def divide(self, x: _Pair, y: _Pair) -> _Pair:
        """Smith's method, scaled so that nothing overflows or underflows before the result does.

        Dividing by zero divides each part by +0.0, as NumPy does.
        """
        op = self.op
        if _is_zero(y.imag):
            ratio = op("mul", y.imag, op("copysign", 1.0, y.real))
            return self._quotient(x, ratio, op("add", y.real, 0.0))
        (x_scale, x_inverse), (y_scale, _) = self._safe_scale(x), self._safe_scale(y)
        x, y = self.scaled(x, x_scale), self.scaled(y, y_scale)
        # Multiplying both by -i makes the divisor's real part the larger one.
        turn = self.test("lt", op("abs", y.real), op("abs", y.imag))
        x, y = (self.choose(turn, _Pair(z.imag, op("neg", z.real)), z) for z in (x, y))
        is_zero = self.ctx.b.all([self.test("eq", part, 0.0) for part in y])
        ratio = self.where(is_zero, 0.0, op("div", y.imag, y.real))
        divisor = op("add", op("add", y.real, op("mul", y.imag, ratio)), 0.0)
        return self.scaled(self._quotient(x, ratio, divisor), op("mul", x_inverse, y_scale))

    def _quotient(self, x: _Pair, ratio: Scalar, divisor: Scalar) -> _Pair:
        op = self.op
        turned = _Pair(
            op("add", x.real, op("mul", x.imag, ratio)), op("sub", x.imag, op("mul", x.real, ratio))
        )
        top = self.choose(self.test("eq", divisor, 0.0), x, turned)
        return _Pair(op("div", top.real, divisor), op("div", top.imag, divisor))

    def power(self, base: _Pair, exponent: _Pair, written: Number) -> _Pair:
        """`written` is the exponent before it was made complex."""
        known = self.ctx.as_python(written)
        if not isinstance(known, Scalar) and known.imag == 0 and abs(known) < _LONGEST_SQUARING:
            if known.real == (whole := int(known.real)):
                result = self._by_squaring(base, abs(whole))
                return self.divide(self.constant(1.0), result) if whole < 0 else result
        general = self._by_logarithm(base, exponent)
        if isinstance(written, Scalar) and written.kind.type.is_integer:
            size = self.op("abs", exponent.real)
            result = self._by_bits(base, numbers.convert(self.ctx, size, i32))
            inverse = self.divide(self.constant(1.0), result)
            result = self.choose(self.test("lt", exponent.real, 0.0), inverse, result)
            return self.choose(self.test("lt", size, _LONGEST_SQUARING), result, general)
        return general

    def _by_squaring(self, base: _Pair, exponent: int) -> _Pair:
        if exponent < 2:
            return base if exponent else self.constant(1.0)
        half = self._by_squaring(base, exponent // 2)
        square = self.multiply(half, half)
        return self.multiply(square, base) if exponent % 2 else square

    def _by_bits(self, base: _Pair, exponent: Value) -> _Pair:
        b, result = self.ctx.b, self.constant(1.0)
        for bit in range(_LONGEST_SQUARING.bit_length()):
            is_set = b.op("ne", b.op("and", exponent, 1 << bit), 0)
            result = self.choose(is_set, self.multiply(result, base), result)
            base = self.multiply(base, base)
        return result

    def _by_logarithm(self, base: _Pair, exponent: _Pair) -> _Pair:
        op, b = self.op, self.ctx.b
        radius, angle = op("hypot", *base), op("atan2", base.imag, base.real)
        if _is_zero(exponent.imag):
            size, phase = op("pow", radius, exponent.real), op("mul", angle, exponent.real)
        else:
            logarithm, phase = self.multiply(_Pair(op("log", radius), angle), exponent)
            size = op("exp", logarithm)
        is_finite = self.test("lt", size, math.inf)
        keeps_zero = b.all([self.test("eq", phase, 0.0), b.op("not", is_finite)])
        imag = self.where(keeps_zero, phase, op("mul", size, op("sin", phase)))
        result = general = _Pair(op("mul", size, op("cos", phase)), imag)
        is_positive = self.test("lt", 0.0, exponent.real)
        of_zero = self.choose(is_positive, self.constant(0.0), self.constant(math.nan, math.nan))
        result = self.choose(self.test("eq", radius, 0.0), of_zero, result)
        is_one = b.all([self.test("eq", part, 0.0) for part in exponent])
        result = self.choose(is_one, self.constant(1.0), result)
        if self.ctx.derivative_order:  # the same values, from formulas that have the right slopes
            is_plain = b.all(
                [is_one, self.test("lt", 0.0, radius), self.test("lt", radius, math.inf)]
            )
            is_base = [
                self.test("eq", x, y)
                for x, y in zip((radius, *exponent), (0.0, 1.0, 0.0), strict=True)
            ]
            for condition, z in ((is_plain, general), (b.all(is_base), base)):
                result = self.choose(condition, _Pair(*(op("add", x, 0.0) for x in z)), result)
        return result
