"""Constant folding and the identities that change no bit. The builder applies them to every op."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cubepy.ir.nodes import FALSE, TRUE, Const, Undefined, Value, const
from cubepy.ir.ops import OPS
from cubepy.ir.types import BOOL, DType
from cubepy.support.arithmetic import floor_log2, is_power_of_two

if TYPE_CHECKING:
    from cubepy.ir.builder import Builder

Rule = Callable[..., Value | None]
RULES: dict[str, Rule] = {}
# The commonest operations on integers, for which NumPy takes ten times as long.
_IN_PYTHON: dict[str, Callable[..., int]] = {
    "cast": int,
    "and": operator.and_,
    "or": operator.or_,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le")},
}


def fold(b: Builder, name: str, args: Sequence[Value], dtype: DType) -> Value | None:
    """A simpler value that equals the operation, if there is one."""
    info = OPS[name]
    if name in _IN_PYTHON and not dtype.is_float and None not in (numbers := [*map(integer, args)]):
        return const(dtype, _IN_PYTHON[name](*numbers))
    constant = not (args[0].id or args[-1].id) and all(isinstance(arg, Const) for arg in args)
    if constant and info.evaluate and info.exact:
        operands = [arg.type(arg.value) for arg in args]  # type: ignore[attr-defined]
        with np.errstate(all="ignore"):
            result = info.evaluate(*[dtype] * info.is_told_result, *operands)
        folded = const(dtype, np.asarray(result).item())
        # A Python float cannot be trusted with the bits of a NaN.
        return None if name == "bitcast" and folded.value != folded.value else folded
    rule = RULES.get(name)
    return rule(b, dtype, *args) if rule else None


def _rule(function: Rule) -> Rule:
    RULES[function.__name__.strip("_")] = function
    return function


def integer(value: Value) -> int | None:
    """The value of an integer or bool constant."""
    return value.value if isinstance(value, Const) and not value.type.is_float else None


def _with_constant(value: Value, name: str) -> tuple[Value, int] | None:
    """`(x, c)` if the value is `name(x, c)` for an integer constant."""
    if (op := value.made_by(name)) and (constant := integer(op.args[1])) is not None:
        return op.args[0], constant
    return None


def _exponent_of_two(value: Value) -> int | None:
    n = integer(value)
    return floor_log2(n) if n and is_power_of_two(n) else None


def _is_all_ones(value: Value) -> bool:
    return integer(value) == (-1 if value.type.is_signed else value.type.max)


def _opposite(x: Value, y: Value) -> bool:
    for a, b in ((x.op, y), (y.op, x)):
        if a is None:
            continue
        if a.name == "not" and a.args[0] is b:
            return True
        if a.name == "lt" and (le := b.made_by("le")) and not a.args[0].type.is_float:
            return a.args == le.args[::-1]
    return False


@_rule
def _add(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    if y.id or (n := integer(y)) is None:
        return None
    if n == 0:
        return x
    return b.op("add", inner[0], inner[1] + n) if (inner := _with_constant(x, "add")) else None


@_rule
def _sub(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    if dtype.is_float:
        return None
    if (n := integer(y)) is not None:
        return b.op("add", x, -n)
    if x is y:
        return const(dtype, 0)
    if (op := x.made_by("add")) and y in op.args:
        return op.args[op.args[0] is y]
    return None


@_rule
def _mul(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    if y.id:
        return None
    if isinstance(y, Const) and y.value == 1:
        return x
    if (n := integer(y)) == 0:
        return y
    if n is not None and (inner := _with_constant(x, "mul")):
        return b.op("mul", inner[0], inner[1] * n)
    return None


@_rule
def _div(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    if isinstance(y, Const):
        mantissa, exponent = math.frexp(y.value)
        if abs(mantissa) == 0.5 and abs(exponent) < (14 if dtype.bits == 16 else 126):
            return b.op("mul", x, 1 / y.value)
    return None


@_rule
def _neg(b: Builder, dtype: DType, x: Value) -> Value | None:
    return op.args[0] if (op := x.made_by("neg")) else None


@_rule
def _floordiv(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    return None if (shift := _exponent_of_two(y)) is None else b.op("shr", x, shift)


@_rule
def _mod(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    return None if (shift := _exponent_of_two(y)) is None else b.op("and", x, (1 << shift) - 1)


def _shift(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    return x if 0 in (integer(x), integer(y)) else None


def _same(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    return x if x is y else None


RULES.update(shl=_shift, shr=_shift, min=_same, max=_same)


@_rule
def _and(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    if y.id:
        return x if x is y else const(dtype, 0) if _opposite(x, y) else None
    return x if x is y or _is_all_ones(y) else y if integer(y) == 0 else None


@_rule
def _or(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    if y.id:
        return x if x is y else const(dtype, -1) if _opposite(x, y) else None
    return x if x is y or integer(y) == 0 else y if _is_all_ones(y) else None


@_rule
def _xor(b: Builder, dtype: DType, x: Value, y: Value) -> Value | None:
    return x if integer(y) == 0 else const(dtype, 0) if x is y else None


@_rule
def _not(b: Builder, dtype: DType, x: Value) -> Value | None:
    op = x.op
    if op is None:
        return None
    if op.name == "not":
        return op.args[0]
    if op.name in ("eq", "ne"):
        return b.op("ne" if op.name == "eq" else "eq", *op.args)
    if op.name in ("lt", "le") and not op.args[0].type.is_float:
        return b.op("le" if op.name == "lt" else "lt", *op.args[::-1])
    return None


def _comparison(of_equals: Const) -> Rule:
    return lambda b, dtype, x, y: of_equals if x is y and not x.type.is_float else None


RULES.update(eq=_comparison(TRUE), le=_comparison(TRUE))
RULES.update(ne=_comparison(FALSE), lt=_comparison(FALSE))


@_rule
def _select(b: Builder, dtype: DType, condition: Value, x: Value, y: Value) -> Value | None:
    if condition is TRUE or x is y or isinstance(y, Undefined):
        return x
    if condition is FALSE or isinstance(x, Undefined):
        return y
    if op := condition.made_by("not"):
        return b.op("select", op.args[0], y, x)
    if dtype is not BOOL:
        return None
    if x is TRUE or y is FALSE:
        return b.op("or", condition, y) if x is TRUE else b.op("and", condition, x)
    if x is FALSE or y is TRUE:
        inverse = b.op("not", condition)
        return b.op("and", inverse, y) if x is FALSE else b.op("or", inverse, x)
    return None


@_rule
def _cast(b: Builder, dtype: DType, x: Value) -> Value | None:
    if x.type is dtype:
        return x
    if dtype is BOOL:
        return b.op("ne", x, 0)
    if x.type is BOOL:
        return b.op("select", x, const(dtype, 1), const(dtype, 0))
    if not (op := x.made_by("cast")):
        return None
    (source,) = op.args
    if source.type.is_integer and x.type.is_integer:
        kept = x.type.min <= source.type.min and source.type.max <= x.type.max
        if kept or (dtype.is_integer and dtype.bits <= x.type.bits):
            return b.cast(source, dtype)
    if source.type is dtype and dtype.is_float and x.type.is_float and x.type.bits > dtype.bits:
        return source
    return None


@_rule
def _bitcast(b: Builder, dtype: DType, x: Value) -> Value | None:
    if x.type is dtype or (x.type.is_integer and dtype.is_integer):
        return b.cast(x, dtype)
    return b.op("bitcast", op.args[0], type=dtype) if (op := x.made_by("bitcast")) else None


@_rule
def _pack(b: Builder, dtype: DType, *items: Value) -> Value | None:
    """The word that the items were cut from."""
    words = set()
    for n, item in enumerate(items):
        bits = op.args[0] if (op := item.made_by("bitcast")) else item
        if not (cut := bits.made_by("cast")) or cut.args[0].type is not dtype:
            return None
        word, shift = _with_constant(cut.args[0], "shr") or (cut.args[0], 0)
        words.add(word if bits.type.is_integer and shift == n * item.type.bits else None)
    return words.pop() if len(words) == 1 else None
