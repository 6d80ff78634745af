"""Replaces the instructions that ptxas, the driver's compiler, gets wrong. See docs/drivers.md."""

from __future__ import annotations

import re
from collections.abc import Callable

_OPPOSITES = {"lt": "geu", "le": "gtu", "gt": "leu", "ge": "ltu"}

_REPLACEMENTS: dict[str, str | Callable[[re.Match[str]], str]] = {
    # It folds `abs(x) >= 0` to true, even for NaN. The negated opposite assembles to the same code.
    r"setp\.([lg][te])\.f32(\s+(%p\d+),[^;]*;)": lambda m: (
        f"\tsetp.{_OPPOSITES[m[1]]}.f32{m[2]}\n\tnot.pred \t{m[3]}, {m[3]};"
    ),
    # It forgets that the negation of -32768 wraps.
    r"(neg|abs)\.s16\s+(%\w+), (%\w+);": (
        r"\t{ .reg .b32 wide; cvt.s32.s16 wide, \3; \1.s32 wide, wide; cvt.u16.u32 \2, wide; }"
    ),
    # It folds `abs(x) < 0` to false, though `abs` of the least integer is negative.
    r"abs\.s(32|64)\s+(%\w+), (%\w+);": (
        r"\t{ .reg .b\1 other; neg.s\1 other, \3; max.s\1 \2, other, \3; }"
    ),
    # Where it moves this out of a branch, it multiplies by -2**31.
    r"shl\.b64\s+(%\w+), (%\w+), 31;": (
        r"\t{ .reg .b32 low, high; mov.b64 {low, high}, \2; shf.l.wrap.b32 high, low, high, 31;"
        r" shl.b32 low, low, 31; mov.b64 \1, {low, high}; }"
    ),
}


def avoid_ptxas_faults(code: str) -> str:
    for instruction, replacement in _REPLACEMENTS.items():
        code = re.sub(rf"(?m)^\t{instruction}", replacement, code)
    return code
