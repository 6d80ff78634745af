"""Every pair of operations, on every pair of a type's edge values.

A driver's faults are mostly in its rules for one operation on the result of another, such as
`abs(x) >= 0`, and show only at the edges. A seed picks a type and the inner operation, and its
kernel applies each outer one to that. `KERNELS` seeds cover the grid; later ones cover it again
with other third operands.
"""

import itertools
import math

import numpy as np

from tests.fuzz.cases import FLOATS, NUMPY, SIGNED, UNSIGNED, Case, View, bits, limits
from tests.fuzz.expressions import Expressions

_ON_ANY = ["x + y", "x - y", "y - x", "x * y", "-x", "abs(x)", "x + 1", "x * 2", "x * -1"]
_ON_ANY += [f"T(x {order} {y})" for order in ("<", "<=", "==", ">=") for y in ("y", "0")]
_ON_ANY += ["select(x < y, x, y)", "(x if x > 0 else y)"]
_ON_INTEGERS = ["x & y", "x | y", "x ^ y", "~x", "min(x, y)", "max(x, y)", "x << y", "x >> y"]
_ON_INTEGERS += ["x // (y if y else T(1))", "x % (y if y else T(1))", "x // 3", "x % 4"]
_ON_INTEGERS += ["x << 1", "x << LAST", "x >> LAST", "x << HALF", "x >> HALF", "mul_hi(x, y)"]
_ON_INTEGERS += ["saturating_add(x, y)", "saturating_sub(x, y)", "reverse_bits(x)"]
_ON_INTEGERS += ["count_ones(x)", "leading_zeros(x)", "trailing_zeros(x)", "T(int(x / 3))"]
# Which of two zeros `min` gives is open, and adding 0.0 hides it.
_ON_FLOATS = [f"{name}(x, y) + 0.0" for name in ("min", "max", "np.fmin", "np.fmax")]
_ON_FLOATS += [f"np.{name}(x)" for name in ("sqrt", "floor", "ceil", "trunc", "rint")]
_ON_FLOATS += ["x / y", "x % y", "x // y", "np.fmod(x, y)", "x - x", "x * 0.0", "T(math.isnan(x))"]
_THROUGH = ("i8", "u16", "i32", "u32", "i64", "u64", "f32")


def _operations(kind):
    found = _ON_ANY + (_ON_FLOATS if kind in FLOATS else _ON_INTEGERS)
    found = [text for text in found if not (kind in UNSIGNED and "-1" in text)]
    # ml_dtypes would round a long integer twice on its way to bf16.
    back = "T(f32({}(x)))" if kind == "bf16" else "T({}(x))"
    return found + [back.format(other) for other in _THROUGH if other != kind]


GRID = [(kind, inner) for kind in SIGNED + UNSIGNED + FLOATS for inner in _operations(kind)]
KERNELS = len(GRID)


def _edges(kind):
    if kind in FLOATS:
        largest = 65504.0 if kind == "f16" else 2.0 ** (1023 if kind == "f64" else 126)
        some = [0.0, 0.5, 1.0, 2.5, 2.0**15 if kind == "f16" else 2.0**31, largest, math.inf]
        return np.array([*some, *(-x for x in some), math.nan], NUMPY[kind])
    (low, high), half = limits(kind), 1 << bits(kind) // 2
    some = [low, low + 1, high, high - 1, high // 2 + 1, 0, 1, 2, half - 1, half, bits(kind)]
    return np.array(sorted({*some, *(-1, -2, -half) * (low < 0)}), NUMPY[kind])


def _spelt(text, kind, x, y):
    words = {"x": x, "y": y, "T": kind, "LAST": bits(kind) - 1, "HALF": bits(kind) // 2 - 1}
    parts = itertools.groupby(text, lambda letter: letter.isalnum() or letter == "_")
    return "".join(str(words.get(word := "".join(letters), word)) for _, letters in parts)


def _may_fuse(kind, inner, outer):
    return (
        kind in FLOATS and " * " in inner and outer in ("x + y", "x - y", "y - x", "x + 1", "x - x")
    )


def generate(seed, cuts=None):
    kind, inner = GRID[seed % KERNELS]
    maker, edges = Expressions(seed, cuts or {}), _edges(kind)
    outers = [outer for outer in _operations(kind) if not _may_fuse(kind, inner, outer)]
    lines = ["a, b, c = x[ABSOLUTE_POS]"]
    for n, outer in enumerate(outers):
        text = _spelt(outer, kind, f"({_spelt(inner, kind, 'a', 'b')})", "c")
        line = f"out[ABSOLUTE_POS, {n}] = {text}"
        lines += maker.cuttable(lambda line=line: [line], lambda children: [[]])
    rows = [(a, b, maker.pick(a, b, *edges)) for a in edges for b in edges]
    head = ["@kernel_options", f"def kernel(x: Tensor[{kind}], out: Tensor[{kind}]):"]
    source = "\n".join([*head, *(f"    {line}" for line in lines), ""])
    x = np.array(rows, edges.dtype)
    arrays = {"x": x, "out": np.zeros((len(rows), len(outers)), edges.dtype)}
    return Case(source, (len(rows),), None, arrays, [View("x"), View("out")], maker.nodes)
