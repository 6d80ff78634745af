"""Every rule, against NumPy: an expression built with folding equals the one written."""

import itertools

import numpy as np
import pytest

from cubepy.ir import folding
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import Const, const
from cubepy.ir.ops import OPS
from cubepy.ir.types import BOOL, TYPES, f16, f32, f64, i8, i32, i64, u8, u32
from tests.fuzz.harness import differences

_NUMPY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": lambda a, n: a << (n & 8 * a.itemsize - 1),
    "shr": lambda a, n: a >> (n & 8 * a.itemsize - 1),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
}


def samples(dtype):
    if dtype is BOOL:
        return [False, True]
    if dtype.is_float:
        return [1.0, -0.0, 0.0, 0.5, 3.0, -1.0, 0.1, 2.0**-14, 2.0**15, 6e-8, np.inf, np.nan]
    wanted = (0, 1, -1, 2, 3, 4, -4, 64, 200, dtype.min, dtype.max)
    return [n for n in wanted if dtype.min <= n <= dtype.max]


class Bench:
    """Pairs each value of the IR with what NumPy makes of it, for all samples at once."""

    def __init__(self, *types):
        self.b, self.known = Builder(), {}
        grids = np.meshgrid(*(np.array(samples(dtype), dtype.dtype) for dtype in types))
        self.inputs = []
        for n, (dtype, grid) in enumerate(zip(types, grids, strict=True)):
            self.known[value := self.b.param(Slot("scalar", dtype, n))] = grid.ravel()
            self.inputs.append((value, grid.ravel()))

    def constant(self, dtype, number):
        return const(dtype, number), np.full(len(self.inputs[0][1]), number, dtype.dtype)

    def evaluate(self, value):
        if isinstance(value, Const):
            return self.constant(value.type, value.value)[1]
        if value not in self.known:
            info = OPS[value.op.name]
            told = [value.type] * (info.results == ["R"])
            self.known[value] = info.evaluate(*told, *map(self.evaluate, value.op.args))
        return self.known[value]

    def apply(self, name, *operands, to=None, function=None):
        values, arrays = zip(*operands, strict=True)
        with np.errstate(all="ignore"):
            value = self.b.op(name, *values, type=to)
            expected, found = (function or _NUMPY[name])(*arrays), self.evaluate(value)
        if name in ("min", "max") and value.type.is_float:  # of two zeros they give either
            expected = np.where(expected == found, found, expected)
        assert not differences(expected, found).any(), (name, to, [x[:1] for x in arrays])
        return value, expected


def operations(dtype, arity):
    return [
        name
        for name in _NUMPY
        if dtype.kind in OPS[name].kinds and OPS[name].operands == ["T"] * arity
    ]


def test_the_tests_below_cover_every_rule():
    assert set(folding.RULES) <= {*_NUMPY, "cast", "bitcast", "pack"}


@pytest.mark.parametrize("dtype", [f16, i8], ids=str)
def test_only_the_parts_of_one_word_in_order_pack_into_it(dtype):
    b = Builder()
    first, second = (b.param(Slot("scalar", u32, n)) for n in range(2))
    parts, others = b.items([first], dtype), b.items([second], dtype)
    assert b.words(parts) == [first]
    converted = [b.cast(b.op("shr", first, n), f16) for n in (0, 16)]
    for items in (parts[::-1], [parts[0], *others[1:]], converted):
        assert b.words(items)[0].made_by("pack")


@pytest.mark.parametrize("dtype", [BOOL, i8, u8, i64, f16, f32], ids=str)
def test_arithmetic(dtype):
    bench = Bench(dtype, dtype)
    x, y = bench.inputs
    constants = [bench.constant(dtype, number) for number in samples(dtype)]
    inner = [x, y, *constants, *(bench.apply(name, x) for name in operations(dtype, 1))]
    for name in {"add", "mul"}.intersection(operations(dtype, 2)):
        inner += [bench.apply(name, x, other) for other in (y, constants[4], constants[-1])]
    for name in operations(dtype, 1):
        for operand in inner:
            bench.apply(name, operand)
    for name, a, b in itertools.product(operations(dtype, 2), inner, [x, y, *constants]):
        bench.apply(name, a, b)
        bench.apply(name, b, a)


@pytest.mark.parametrize("dtype", [i8, f32], ids=str)
def test_conditions(dtype):
    """With a NaN, the opposite of `x < y` is not `y <= x`."""
    bench = Bench(dtype, dtype)
    x, y = bench.inputs
    tests = [
        bench.apply(name, *pair) for name in ("eq", "ne", "lt", "le") for pair in ((x, y), (y, x))
    ]
    tests += [bench.apply("not", test) for test in tests]
    constants = [bench.constant(BOOL, truth) for truth in (False, True)]
    for a, b in itertools.product(tests + constants, repeat=2):
        for name in ("and", "or", "xor"):
            bench.apply(name, a, b)
        bench.apply("select", a, x, y)
        for constant in constants:
            bench.apply("select", a, b, constant)
            bench.apply("select", a, constant, b)


@pytest.mark.parametrize("source", [BOOL, i8, u8, i32, u32, i64, f16, f32], ids=str)
def test_chains_of_casts(source):
    bench = Bench(source)
    types = [BOOL, i8, u8, i32, u32, i64, f16, f32, f64]
    for chain in itertools.product(types, repeat=2):
        operand = bench.inputs[0]
        for to in chain:
            if not (operand[0].type.is_float and to.is_integer):  # NumPy does not saturate
                operand = bench.apply(
                    "cast", operand, to=to, function=lambda x, to=to: x.astype(to.dtype)
                )


def test_chains_of_bitcasts():
    for source, *chain in itertools.product([i32, u32, f32], repeat=3):
        bench = Bench(source)
        operand = bench.inputs[0]
        for to in chain:
            operand = bench.apply(
                "bitcast", operand, to=to, function=lambda x, to=to: x.view(to.dtype)
            )


@pytest.mark.parametrize(
    ("number", "name", "expected"), [(3e9, "i32", 2**31 - 1), (-1.9, "u8", 0), (np.nan, "i64", 0)]
)
def test_constant_floats_saturate(number, name, expected):
    assert Builder().cast(const(f32, number), TYPES[name]).value == expected
