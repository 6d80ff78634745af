"""Numbers that the host works out from a launch's scalar arguments, and passes to the kernel.

A formula is a list of steps, of which the last gives its value. `t - t0`, as an f32, is

    (("argument", f64, 1), ("argument", f64, 2), ("sub", f64, 0, 1), ("cast", f32, 2))

A step has a name, a type and then: an argument's position; a constant's `repr`; or, for an
operation of `ops.OPS`, the places of the earlier steps that are its operands.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.ir.facts import Formula
from cubepy.ir.ops import OPS
from cubepy.ir.types import BOOL, DType, f32, f64, u64

# Python for each operation, with its operands as {0}, {1} and {2}. Where the result is not the
# IR's, the Python raises `ArithmeticError` or `ValueError`, and `evaluate` then takes over.
_ON_NUMBERS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "floordiv": "{0} // {1}",
    "mod": "{0} % {1}",
    "neg": "-{0}",
    "abs": "abs({0})",
    "min": "{0} if {0} < {1} or {0} != {0} else {1}",
    "max": "{0} if {0} > {1} or {0} != {0} else {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "select": "{1} if {0} else {2}",
}
_ON_INTEGERS = _ON_NUMBERS | {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_ON_INTEGERS |= {"not": "~{0}", "shl": "{0} << ({1} & {last})", "shr": "{0} >> ({1} & {last})"}
_IN_MATH = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
_IN_MATH += " asinh acosh atanh erf erfc"
_ON_DOUBLES = _ON_NUMBERS | {
    **{name: f"math.{name}({{0}})" for name in _IN_MATH.split()},
    **{name: f"math.{name}({{0}}, {{1}})" for name in "pow atan2 hypot fmod copysign".split()},
    **{name: f"math.copysign(math.{name}({{0}}), {{0}})" for name in ("floor", "ceil", "trunc")},
    "rint": "math.copysign(round({0}), {0})",
    "div": "{0} / {1}",
    "rsqrt": "1.0 / math.sqrt({0})",
    "fmin": "{0} if {0} < {1} or {1} != {1} else {1}",
    "fmax": "{0} if {0} > {1} or {1} != {1} else {1}",
}
_MAY_OVERFLOW = ("add", "sub", "mul", "floordiv", "neg", "abs", "not", "shl")


def _overflow() -> None:
    raise OverflowError


# What the Python that `spelling` gives refers to.
NAMES: dict[str, Any] = {
    "math": math,
    "overflow": _overflow,
    "pack_f32": struct.Struct("<f").pack,
    "unpack_f32": struct.Struct("<f").unpack,
    "pack_f64": struct.Struct("<d").pack,
    "unpack_u64": struct.Struct("<Q").unpack,
}
ROUNDED_TO_F32 = "unpack_f32(pack_f32({0}))[0]"
# For a last step, which the launch rounds as it packs it.
WITHIN_F32 = "{0} if -3.4e38 < {0} < 3.4e38 else overflow()"


def spelling(name: str, source: DType, result: DType) -> str | None:
    """Python for an operation whose last operand is a `source`, if a formula can hold it."""
    if name == "cast":
        return _cast(source, result)
    if name == "bitcast":
        return "unpack_u64(pack_f64({0}))[0]" if (source, result) == (f64, u64) else None
    if source.is_float:
        return _ON_DOUBLES.get(name) if source is f64 else None
    if source is BOOL and name == "not":
        return "not {0}"
    text = _ON_INTEGERS.get(name)
    text = text and text.replace("{last}", str(source.bits - 1))
    return _within(text, result) if text and name in _MAY_OVERFLOW else text


def _within(text: str, dtype: DType) -> str:
    return f"whole if {dtype.min} <= (whole := {text}) <= {dtype.max} else overflow()"


def _cast(source: DType, result: DType) -> str | None:
    if result is f64:
        return "{0}" if source.is_float else "float({0})"
    if result.is_float:
        return ROUNDED_TO_F32 if (source, result) == (f64, f32) else None
    if source.is_float:
        return _within("int({0})", result)
    if result.min <= source.min and source.max <= result.max:
        return "{0}"
    return _within("{0}", result) if result.is_signed else f"{{0}} & {result.max}"


def constant(step: tuple[Any, ...]) -> int | float:
    _, dtype, text = step
    return float(text) if dtype.is_float else int(text)


def evaluate(formula: Formula, arguments: Sequence[Any]) -> Any:
    """Its value for these arguments, by position. Slow, but defined for all of them."""
    values: list[Any] = []
    with np.errstate(all="ignore"):
        for step in formula:
            name, dtype, *operands = step
            if name in ("argument", "constant"):
                value = arguments[operands[0]] if name == "argument" else constant(step)
            else:
                info = OPS[name]
                assert info.evaluate
                value = info.evaluate(
                    *[dtype] * info.is_told_result, *(values[n] for n in operands)
                )
            values.append(dtype(value))
    return values[-1].item()
