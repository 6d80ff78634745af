"""The partial derivatives of each pure operation on floats. Both modes use them.

At ties and kinks they follow torch: `max` and `min` share a tie equally, and `abs` has the slope 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Const, Op, Value, const
from cubepy.ir.types import DType, f32

# These give a constant between their jumps, so nothing flows through them.
STEPS = frozenset(["floor", "ceil", "trunc", "rint", "floordiv", "truncate", "stop_gradient"])
# The derivative of each of these is that of its first operand.
IDENTITIES = frozenset(["cast", "opaque", "observed", "logged", "refusable"])
# A slope of 0 means that these discard the operand, so it wins over an infinite cotangent.
_SELECTORS = frozenset(["min", "max", "fmin", "fmax", "abs", "copysign", "hypot"])


def working_type(dtype: DType) -> DType:
    """The type of a float's derivative. Those of narrow floats are added up in `f32`."""
    return dtype if dtype.bits >= 32 else f32


class _Number:
    """A float of the IR with Python's operators, so that a rule reads as a formula."""

    def __init__(self, b: Builder, value: Value) -> None:
        self.b, self.value = b, value

    def __call__(self, name: str, *others: Any) -> _Number:
        return _Number(self.b, self.b.op(name, self.value, *map(self.operand, others)))

    def operand(self, x: Any) -> Value:
        return x.value if isinstance(x, _Number) else const(self.value.type, x)

    def like(self, x: Any) -> _Number:
        return _Number(self.b, self.operand(x))

    def where(self, relation: str, other: Any, then: Any, otherwise: Any) -> _Number:
        """`then if self <relation> other else otherwise`"""
        arms = map(self.operand, (then, otherwise))
        return _Number(self.b, self.b.op("select", self(relation, other).value, *arms))

    def __add__(self, other: Any) -> _Number:
        return self("add", other)

    def __sub__(self, other: Any) -> _Number:
        return self("sub", other)

    def __rsub__(self, other: Any) -> _Number:
        return self.like(other) - self

    def __mul__(self, other: Any) -> _Number:
        return self("mul", other)

    def __truediv__(self, other: Any) -> _Number:
        return self("div", other)

    def __rtruediv__(self, other: Any) -> _Number:
        return self.like(other) / self

    def __neg__(self) -> _Number:
        return self("neg")


def _sign(x: _Number) -> _Number:
    return x.where("lt", 0, -1, x.like(0).where("lt", x, 1, 0))


def _share(x: _Number, y: _Number) -> _Number:
    """The slope of `max(x, y)` along `x`."""
    return x.where("lt", y, 0, x.where("eq", y, 0.5, 1))


def _without_nans(x: _Number, y: _Number, share: _Number) -> list[_Number]:
    """For `fmax` and `fmin`, which give the operand that is a number."""
    first = y.where("ne", y, 1, x.where("ne", x, 0, share))
    return [first, 1 - first]


def _over(x: _Number, y: _Number) -> _Number:
    """`x / y`, and 0 at the origin, where `hypot` and `atan2` have no slope."""
    return x / y.where("eq", 0, 1, y)


def _atan2(y: _Number, x: _Number) -> list[_Number]:
    length = x("hypot", y)
    return [_over(_over(x, length), length), -_over(_over(y, length), length)]


def _digamma(x: _Number) -> _Number:
    """By reflection to the right of 1/2, ten steps of the recurrence, and Stirling's series."""
    z = x.where("lt", 0.5, 1 - x, x)
    total = (z + 10)("log") - 0.5 / (z + 10)
    for step in range(10):
        total = total - 1 / (z + step)
    square, series = 1 / ((z + 10) * (z + 10)), x.like(0)
    for coefficient in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * square
    reflection = math.pi / ((x - x("rint")) * math.pi)("tan")
    return total - series - x.where("lt", 0.5, reflection, 0)


def _erf(x: _Number) -> _Number:
    return (-(x * x))("exp") * (2 / math.sqrt(math.pi))


# Each takes the result and the operands, and gives a slope for each operand.
RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda r, x, y: [1, 1],
    "sub": lambda r, x, y: [1, -1],
    "neg": lambda r, x: [-1],
    "mul": lambda r, x, y: [y, x],
    "chain": lambda r, x, y: [y, x],
    "fma": lambda r, x, y, z: [y, x, 1],
    "div": lambda r, x, y: [1 / y, -(r * (1 / y))],
    "abs": lambda r, x: [_sign(x)],
    "copysign": lambda r, x, y: [_sign(x) * _sign(r), 0],
    "max": lambda r, x, y: [_share(x, y), _share(y, x)],
    "min": lambda r, x, y: [_share(y, x), _share(x, y)],
    "fmax": lambda r, x, y: _without_nans(x, y, _share(x, y)),
    "fmin": lambda r, x, y: _without_nans(x, y, _share(y, x)),
    "mod": lambda r, x, y: [1, ((r - x) / y)("rint")],
    "fmod": lambda r, x, y: [1, ((r - x) / y)("rint")],
    "sqrt": lambda r, x: [0.5 / r],
    "rsqrt": lambda r, x: [r * r * r * -0.5],
    "cbrt": lambda r, x: [1 / (r * r * 3)],
    "exp": lambda r, x: [r],
    "exp2": lambda r, x: [r * math.log(2)],
    "expm1": lambda r, x: [x("exp")],
    "log": lambda r, x: [1 / x],
    "log2": lambda r, x: [1 / math.log(2) / x],
    "log10": lambda r, x: [1 / math.log(10) / x],
    "log1p": lambda r, x: [1 / (x + 1)],
    "sin": lambda r, x: [x("cos")],
    "cos": lambda r, x: [-x("sin")],
    "tan": lambda r, x: [r * r + 1],
    "asin": lambda r, x: [((1 - x) * (x + 1))("rsqrt")],
    "acos": lambda r, x: [-((1 - x) * (x + 1))("rsqrt")],
    "atan": lambda r, x: [1 / (x * x + 1)],
    "sinh": lambda r, x: [x("cosh")],
    "cosh": lambda r, x: [x("sinh")],
    "tanh": lambda r, x: [1 - r * r],
    "asinh": lambda r, x: [1 / x("hypot", 1)],
    "acosh": lambda r, x: [(x - 1)("rsqrt") * (x + 1)("rsqrt")],
    "atanh": lambda r, x: [1 / ((1 - x) * (x + 1))],
    "erf": lambda r, x: [_erf(x)],
    "erfc": lambda r, x: [-_erf(x)],
    "gamma": lambda r, x: [r * _digamma(x)],
    "lgamma": lambda r, x: [_digamma(x)],
    "pow": lambda r, x, y: [y("chain", x("pow", y - 1)), r("chain", x("log"))],
    "atan2": lambda r, y, x: _atan2(y, x),
    "hypot": lambda r, x, y: [_over(x, r), _over(y, r)],
}


def has_rule(op: Op) -> bool:
    return op.name in RULES and op.result.type.is_float


def slopes(b: Builder, op: Op, args: Sequence[Value]) -> list[Value]:
    """The partial derivatives of `op` at `args`, in its working type."""
    dtype = working_type(op.result.type)
    wide = [b.cast(arg, dtype) for arg in args]
    result = _Number(b, b.op(op.name, *wide, **op.attrs))
    return list(map(result.operand, RULES[op.name](result, *(_Number(b, x) for x in wide))))


def is_zero(value: Value) -> bool:
    return isinstance(value, Const) and value.value == 0


def scaled(b: Builder, op: Op, derivative: Value, slope: Value) -> Value:
    """One step of the chain rule. A derivative of 0 stays 0, even where the slope is infinite."""
    if is_zero(derivative) or is_zero(slope):
        return const(slope.type, 0)
    if isinstance(slope, Const) and math.isfinite(slope.value):
        return b.op("neg", derivative) if slope.value == -1 else b.op("mul", derivative, slope)
    # A square is flat at 0, which gives the length of a zero vector the slope 0.
    if op.name in _SELECTORS or (op.name == "mul" and op.args[0] is op.args[1]):
        return b.op("chain", derivative, slope, either=True)
    return b.op("chain", derivative, slope)


def total(b: Builder, first: Value | None, second: Value) -> Value:
    """The sum of two derivatives. None stands for zero."""
    if first is None or is_zero(first):
        return second
    if is_zero(second):
        return first
    x, y = first.made_by("select"), second.made_by("select")
    if x and y and x.args[0] is y.args[0] and any(map(is_zero, x.args[1:])):
        # The two arms of one choice: this keeps `if c: s += v` a plain sum for the loop around it.
        arms = zip(x.args[1:], y.args[1:], strict=True)
        return b.op("select", x.args[0], *(total(b, *pair) for pair in arms))
    return b.op("add", first, second)
