"""What the analyses remove, and what they must leave. tests/fuzz checks that results stay right."""

import random

import numpy as np
import pytest

from cubepy.analysis.intervals import fits, unwrapped
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid, Slot
from cubepy.ir.ops import OPS
from cubepy.ir.types import BOOL, i8, i32, i64, u8
from cubepy.transforms.narrow import narrow_integers
from cubepy.transforms.refine import refine
from tests.lowered import lowered, named


@pytest.mark.parametrize("dtype", [i8, u8])
def test_every_interval_holds_all_that_numpy_computes(dtype):
    rng, b, bounded = random.Random(1), Builder(), set()
    ends = [
        n for n in (-128, -127, -9, -2, -1, 0, 1, 2, 7, 8, 100, 127, 255) if fits((n, n), dtype)
    ]
    for name, info in OPS.items():
        if not info.evaluate or dtype.kind not in info.kinds or set(info.operands) != {"T"}:
            continue
        args = [b.param(Slot("scalar", dtype, n)) for n in range(len(info.operands))]
        result = BOOL if info.results == ["bool"] else dtype
        op = b.emit(name, args, [result])[0].op
        for _ in range(60):
            bounds = [tuple(sorted(rng.choices(ends, k=2))) for _ in args]
            if (found := unwrapped(op, bounds, Grid())) and fits(found, result):
                bounded.add(name)
                grids = np.meshgrid(*(np.arange(a, z + 1).astype(dtype.dtype) for a, z in bounds))
                with np.errstate(all="ignore"):
                    values = info.evaluate(*[dtype] * (info.results == ["R"]), *grids)
                assert found[0] <= values.min() and values.max() <= found[1], (name, bounds)
    assert {"add", "mul", "floordiv", "mod", "shr", "and", "xor", "lt", "ne"} <= bounded


def checks_left(body):
    """`x` and `y` are arrays, `t` is a matrix, `n` is an int and `i` the position."""
    return len(named(refine(lowered(body)), "check"))


@pytest.mark.parametrize(
    "body",
    [
        "if i < len(x): x[i] = 1",
        "if i < len(x) - 1: x[i] = x[i + 1]",
        "if 0 < i < len(x) - 1: x[i] = x[i - 1] + x[i + 1]",
        "if i < len(x): x[len(x) - 1 - i] = 1",
        "if i < len(x): x[i // 2] = x[i >> 3] + x[i & 7]",
        "if i < len(x) // 2: x[2 * i] = x[2 * i + 1]",
        "if i < len(x): x[i] = x[min(i + 1, len(x) - 1)] + x[max(i - 1, 0)]",
        "if i < len(x): x[i] = x[clamp(n, 0, len(x) - 1)]",
        "if len(x): x[n % len(x)] = x[-1]",
        "if i < min(len(x), len(y)): x[i] = y[i]",
        "if i < len(x) and len(x) == len(y): x[i] = y[i]",
        "if i < len(x) and x[i] > 0: x[i] = 0",
        "if i >= len(x) or x[i] > 0: return\nx[i + 0] = x[i // 2]",
        "if i < n <= len(x): x[i] = 1",
        "for j in range(1, len(x)): x[j] += x[j - 1]",
        "for j in range(0, len(x) - 1, 2): x[j] = x[j + 1]",
        "for j in reversed(range(len(x))): x[j] = 1",
        "for j in range(len(x)):\n for k in range(j): x[k] = 1",
        "if i < t.shape[0]:\n for j in range(t.shape[1] - 1): t[i, j] = t[i, j + 1]",
        "s = local(i32, 8); k = 0\nfor j in range(8):\n if j != n: s[k] = j; k += 1",
    ],
)
def test_idle_checks_go(body):
    assert checks_left(body) == 0


@pytest.mark.parametrize(
    "body",
    [
        "if i <= len(x): x[i] = 1",
        "if i < len(x): x[i + 1] = 1",
        "if i < len(x): x[i - 1] = 1",
        "if i < len(x): y[i] = 1",
        "if i < len(x) or n: x[i] = 1",
        "if i < len(x): x[len(x) - i] = 1",
        "if i <= len(x) // 2: x[2 * i] = 1",
        "x[clamp(n, 0, len(x) - 1)] = 1",  # it may be empty
        "x[min(i, len(x) - 1)] = 1",
        "if n + 1 < len(x) and n >= 0: x[n] = 1",  # the sum may wrap
        "if i < len(x): x[i // n if n else 0] = 1",
        "for j in range(0, len(x), 2): x[j + 1] = 1",
        "s = local(i32, 8); k = 0\nfor j in range(8):\n if j != n: k += 1; s[k] = j",
    ],
)
def test_needed_checks_stay(body):
    assert checks_left(body) == 1


def _formula(rng, depth):
    if depth == 0:
        return rng.choice(["i", "i", "j", "n", "len(x)", "len(x)", "len(y)"])
    form = rng.choice(
        ["({0} + {k})", "({0} - {k})", "({0} - {1})", "({0} + {1})", "({0} * {k})", "({0} // {k})"]
        + ["min({0}, {1})", "max({0}, {1})", "({0} % {1})", "({0} & {1})", "({0} >> {k})", "{0}"]
        + ["max({0}, 0)", "select({0} < {1}, {0}, {1})", "({0} // {1})", "{0}", "{0}"]
    )
    return form.format(_formula(rng, depth - 1), _formula(rng, depth - 1), k=rng.randint(1, 3))


def test_no_check_goes_that_could_fail(seeds=range(300)):
    """Random guards and indexes, each tried on all small inputs and on some that wrap."""
    edges = [-(2**63), -(2**63) + 1, 2**63 - 1, 2**62, 2**32, *range(-2, 7)]
    grids = np.meshgrid(range(7), range(7), edges, range(7), range(7))
    names = dict(zip(["i", "j", "n", "x", "y"], (grid.ravel() for grid in grids), strict=True))
    names |= {"len": lambda size: size, "min": np.minimum, "max": np.maximum, "select": np.where}
    removed = 0
    for seed in seeds:
        rng = random.Random(seed)
        index, count = _formula(rng, rng.randint(1, 2)), _formula(rng, rng.randint(0, 1))
        count = count.replace("j", "i")
        guards = [
            f"({_formula(rng, rng.randint(0, 1))} {rng.choice(['<', '<', '<=', '==', '!='])} "
            f"{rng.choice(['len(x)', _formula(rng, 1)])})"
            for _ in range(2)
        ] + ["(i < len(x))"]
        body = f"for j in range({count}):\n if {' and '.join(guards)}: x[{index}] = 1"
        function = refine(lowered(body))
        if not any(op.attrs["fault"].kind == "index" for op in named(function, "check")):
            removed += bool(named(function, "store"))
            with np.errstate(all="ignore"):
                runs, at = eval(f"{' & '.join(guards)} & (j < {count}), {index}", names)
            assert not (runs & ((at < 0) | (at >= names["x"]))).any(), body
    assert removed > len(seeds) // 10


def test_a_check_proves_nothing_for_later_loads():
    function = refine(lowered("y[0] = x[n % len(x)]"))
    assert named(function, "load")[0].args[1].op is not None


def carried_types(body):
    function = narrow_integers(refine(lowered(body, checked=False)))
    return {value.type for op in named(function, "loop") for value in op.results}


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("for v in x:\n if v > 0: k += 1", i32),
        ("for v in x:\n if v > 0: k += 2", i64),
        ("for a in range(1000):\n for j in range(1000): k += x[j] & 255", i32),
        ("for a in range(10000):\n for j in range(1000): k += x[j] & 255", i64),
        ("for j in range(100): k -= x[j] % 9", i32),
        ("for j in range(100): k += k + 1", i64),
        ("while k < 1000 and x[k]: k += 1", i32),
        ("while x[k]: k += 1", i64),
    ],
)
def test_accumulators_are_as_narrow_as_their_loops_allow(loop, expected):
    assert carried_types(f"k = 0\n{loop}\ny[0] = k > n") == {expected}


def test_low_bits_need_no_wide_arithmetic():
    function = narrow_integers(refine(lowered("y[i] = n * n + i * n", checked=False)))
    assert {op.result.type for op in named(function, "mul", "add")} == {i32}


def test_high_bits_keep_wide_arithmetic():
    function = narrow_integers(refine(lowered("y[i] = i * i % 1000003", checked=False)))
    assert {op.result.type for op in named(function, "mul")} == {i64}


@pytest.mark.parametrize(("dividend", "kind"), [("i", "u"), ("i - 1", "i")])
def test_division_is_unsigned_only_where_nothing_is_negative(dividend, kind):
    (division,) = named(refine(lowered(f"y[0] = ({dividend}) // 3")), "floordiv")
    assert division.result.type.kind == kind


def test_a_loop_that_never_goes_on_is_no_loop():
    assert not named(refine(lowered("while True:\n x[0] += 1\n if i >= 0: break")), "loop")


def test_a_while_carries_its_counter_once():
    function = refine(lowered("k = 0\nwhile x[k] > 0: k += 2\ny[0] = k", checked=False))
    (loop,) = named(function, "loop")
    assert len(loop.results) == 1
