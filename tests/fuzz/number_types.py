"""Kernels of complex numbers and 8-bit floats. CPython runs the same source on NumPy's scalars.

The complex numbers have small whole parts, so their arithmetic is exact in any precision, and even
the signs of zeros must agree. 8-bit floats have any bits, and ml_dtypes rounds them.
"""

import dataclasses
import random

import ml_dtypes
import numpy as np

from tests.fuzz.cases import Case, View

UNITS, STATEMENTS = 24, 10
_FP8 = {"f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}
_FUNCTIONS = "exp sqrt sin cos sinh cosh tanh asin acos atan asinh acosh atanh log".split()
_HEAD = """\
import cmath
DIVISORS = np.array([2, -4, 2j, 1 + 1j, 2 - 2j])

@struct
class Pair:
    first: c64
    second: {T}

@cube
def small(z):
    return complex(z.real % 7 - 3, z.imag % 7 - 3)

@kernel_options
def kernel(a: Tensor[c64], b: Array[{T}], x: Array[f32], k: Array[i32], shift: {scalar},
           p: Array[f8e4m3], q: Array[f8e5m2], out: Tensor[{T}], totals: Array[{T}],
           near_out: Tensor[{T}], bytes4: Tensor[f8e4m3], bytes5: Tensor[f8e5m2],
           reals: Tensor[f32]):
    i = ABSOLUTE_POS
    u, v, w, pair = a[i], b[i], {start}, Pair(a[0], b[1])
    g, h = p[i], q[i]
"""
# `+ 0` drops the sign of a zero where NumPy and Python themselves differ on it.
_COMPLEX = [
    *("({z} + {z})", "({z} - {z})", "({z} * {z})", "(-{z})", "({z} * {r})", "({r} - {z})"),
    *(
        "({r} * {z})",
        "({z} + {r})",
        "({z} ** 2 + 0)",
        "{z}.conjugate()",
        "np.conj({z})",
        "c64({z})",
    ),
    *("complex({r}, {r})", "({r} * 1j)", "({z} * (1 - 2j))", "np.square({z})", "T({z})"),
    *("({z} if {c} else {z})", "({z} * 2 / DIVISORS[k[i] % 5] * 2 + 0)", "({z} * 4 / -2 + 0)"),
    *("(vector({z}, {z}) * 1j)[k[i] % 2]", "sum([{z}, {r}, {z}])", "T(np.where({c}, {z}, {r}))"),
]
_REAL = ["{z}.real", "{z}.imag", "x[i]", "k[i]", "f32(k[i] - 2)", "np.imag({z})"]
_CONDITIONS = ["({z} == {z})", "({z} != {r})", "({r} < {r})", "bool({z} - 1)", "(g < h)"]
# A product of two 8-bit floats is exact in f32, so it may fuse with a sum.
_NARROW = [
    *("({n} + {n})", "({n} - {n})", "({b} * {b})", "({n} / {n})", "(-{n})", "abs({n})", "{b}"),
    *("f8e4m3({n})", "f8e5m2({n})", "({n} * 0.25)", "({n} + 300)", "({n} if {c} else {n})"),
    *("f32(f16({n}))", "f32(np.where({c}, {b}, 0.3))", "np.fmax({n}, 1.5)", "f8e5m2(k[i] * 99)"),
]
_STATEMENTS = [
    "{v} = small({z})",
    "{v} = small({v} * {z1})",
    "if {c}:\n    {v} = small({z})\nelse:\n    {v} = T({literal})",
    "if {c}:\n    {v} = T({r})",
    "s = {literal}\nfor j in range(k[i] % 4):\n    s += {z} * j\n{v} = small(T(s))",
    "while ({v}.real < 3) & ({v}.imag > -9):\n    {v} += 1 - 1j",
    "pair.first = c64(small({z}))",
    "pair.second -= small({z})",
    *["out[i, {number}] = {z}", "out[i, {number}] = {z}.conjugate() - {z1}"] * 3,
    "out[i, {number}] += {z}",
    "totals[k[i] % 3] {sign}= small({z})",
    "totals[3] {sign}= {r}",
    "near_out[i, {number}] = {function}(T({z1} * 0.25 + 0.125))",
    "near_out[i, {number}] = T({z}) / T({z1} + 0.5)",
    "bytes4[i, {number}] = {n}",
    "bytes5[i, {number}] = {n}",
    "reals[i, {number}] = {n}",
    "if {c}:\n    g, h = f8e4m3({n}), q[k[i]]",
    "t = 0\nfor j in range(k[i] % 4):\n    t += p[j] * h\nreals[i, {number}] = t",
]


def generate(seed, cuts=None):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    name, dtype = rng.choice([("c64", np.complex64), ("c128", np.complex128)])
    scalar, start = rng.choice(["complex", name]), rng.choice(["T(0)", "T(1j)", "T(shift)"])
    source = _HEAD.format(T=name, scalar=scalar, start=start)
    kept = [n for n in range(STATEMENTS) if n not in (cuts or {})]
    for n in kept:
        lines = _statement(random.Random(f"{seed} {n}"), n).split("\n")
        source += "".join(f"    {line}\n" for line in lines)
    source += f"    out[i, {STATEMENTS}] = u + 2 * v + 4 * w + pair.first - pair.second\n"

    def whole(*shape):
        return numbers.choice([-3.0, -2, -1, -0.0, 0, 1, 2, 3], shape)

    arrays = {
        "a": whole(2 * UNITS, 2).view(complex)[:, 0].astype(np.complex64),
        "b": whole(UNITS, 2).view(complex)[:, 0].astype(dtype),
        "x": whole(UNITS).astype(np.float32),
        "k": numbers.integers(0, 6, UNITS, np.int32),
        "p": numbers.integers(0, 256, UNITS, np.uint8).view(_FP8["f8e4m3"]),
        "q": numbers.integers(0, 256, UNITS, np.uint8).view(_FP8["f8e5m2"]),
        "out": np.zeros((UNITS, STATEMENTS + 1), dtype),
        "totals": np.zeros(4, dtype),
    }
    outputs = {"near_out": dtype, "bytes4": _FP8["f8e4m3"], "bytes5": _FP8["f8e5m2"], "reals": "f4"}
    arrays |= {key: np.zeros((UNITS, STATEMENTS), item) for key, item in outputs.items()}
    arguments = [View("a", lambda a: a[::-2], "[::-2]"), *map(View, list(arrays)[1:])]
    arguments.insert(4, complex(*whole(2)))
    source, nodes = source.replace("T(", f"{name}("), [(n, 1) for n in kept]
    return Case(source, (UNITS,), None, arrays, arguments, nodes, oracle=run)


class _Fields(dict):
    """Makes a new expression for each field of a template."""

    def __init__(self, rng, depth):
        self.rng, self.depth = rng, depth

    def __missing__(self, kind):
        pick, depth = self.rng.choice, self.depth
        if kind == "b" or (kind == "n" and depth <= 0):
            return pick(["g", "h", "p[i]", "q[k[i]]"])
        if kind == "z1" or (kind == "z" and depth <= 0):
            return pick(["u", "v", "w", "a[i]", "b[k[i]]", "pair.first", "(shift + u)"])
        forms = {"z": _COMPLEX, "r": _REAL, "c": _CONDITIONS, "n": _NARROW}[kind]
        return pick(forms).format_map(_Fields(self.rng, depth - 1))


def _statement(rng, number):
    fields, function = _Fields(rng, depth=2), rng.choice(_FUNCTIONS)
    fields.update(v=rng.choice("uvw"), number=number, sign=rng.choice("+-"))
    fields.update(literal=rng.choice(["0", "2.0", "2j"]))
    fields.update(function=f"{rng.choice(['np', 'cmath'])}.{function}")
    return rng.choice(_STATEMENTS).format_map(fields)


def run(case, plane):
    """The arrays afterwards, the faults, and whether a subnormal f32 arose, as `oracle.run`."""
    arrays = {name: array.copy() for name, array in case.arrays.items()}
    widened = arrays | {name: arrays[name].astype(np.float32) for name in "pq"}
    names = {
        **dict.fromkeys(["Array", "Tensor"], list),
        **dict.fromkeys(["cube", "kernel_options"], lambda function: function),
        **{name: lambda x, t=dtype: np.float32(t(x)) for name, dtype in _FP8.items()},
        **{"c64": np.complex64, "c128": np.complex128, "complex": np.complex128, "i32": np.int32},
        **{"f16": np.float16, "f32": np.float32, "np": np},
        **{"struct": dataclasses.dataclass, "vector": lambda *items: np.array(items)},
    }
    exec(case.source, names)
    arguments = [np.complex128(x) if isinstance(x, complex) else x for x in case.bind(widened)]
    with np.errstate(all="ignore"):
        for names["ABSOLUTE_POS"] in range(UNITS):
            names["kernel"](*arguments)
    return arrays, set(), False
