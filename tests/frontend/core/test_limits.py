"""A kernel past a limit is refused at its line. benchmarks/compile_time.py times that."""

import pytest

from cubepy import CompileError
from cubepy.frontend.core import limits
from tests.frontend.tools import define, lowered

HEAD = """\
@cube
def deep(v, n): return deep(v + 1, n - 1) if n else v
@cube
def wide(v, n): return wide(v, n - 1) + wide(v, n - 1) if n else v
@cube(launch=True)
def kernel(x: Array[f32], k: int):
    a, t = x[0], (k, k)
"""


def kernel_of(*lines):
    return define(HEAD + "".join(f"    {line}\n" for line in [*lines, "x[0] = a"]))["kernel"]


@pytest.mark.parametrize(
    ("limit", "line"),
    [
        (limits.UNROLLED_COPIES, "for j in unroll(range(20000)): pass"),
        (limits.UNROLLED_COPIES, "t = [j * m for j in range(200) for m in range(200)]"),
        (limits.UNROLLED_COPIES, "t = list(range(10**9))"),
        (limits.SIZE, "for j in unroll(range(16000)): a += x[j] * x[k - j]"),
        (limits.SIZE, "for j in unroll(range(60)): t = (t, t)"),
        (limits.CALL_DEPTH, "a = deep(a, 100)"),
        (limits.CALL_DEPTH, "a = deep(a, k)"),
        (limits.SIZE, "a = wide(1, 30)"),
        (limits.NESTING, "a = " + "".join(f"x[{n}] if k == {n} else " for n in range(150)) + "0"),
        (48 * 1024, "s = shared(f32, (128, 128)); s[0, k] = a; a = s[k, 0]"),
        (limits.LOCAL_BYTES, "s = local(f64, 10**4); s[k] = a; a = s[0]"),
        (limits.TABLE_BYTES, "a = np.zeros(10**5)[k]"),
        (limits.VECTOR_LENGTH, "t = vector(*range(65))"),
        (limits.COMPTIME_SIZE, "t = 1 << 10**9"),
        (limits.COMPTIME_SIZE, "for j in unroll(range(60)): t += t"),
        (limits.COMPTIME_SIZE, "t = [m := 3, *[m := m * m for j in range(60)]]"),
        (limits.COMPTIME_RANGE, "a = max(range(10**12))"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_kernel_past_a_limit_is_refused(limit, line):
    with pytest.raises(CompileError, match=f" {limit}") as caught:
        lowered(kernel_of(line))
    assert [*caught.value.location.chain()][-1].line == 8


def test_kernels_near_the_limits_compile():
    chain = "a = " + "".join(f"x[{n}] if k == {n} else " for n in range(120)) + "a"
    long = "a = " + " + ".join(["a"] * 900)
    function = lowered(kernel_of(chain, long, "a = deep(a, 60)", "a = wide(a, 6)"))
    assert sum(op.name == "add" for op in function.walk()) == 899 + 60 + 6


def test_nested_loops_whose_types_widen_are_not_lowered_exponentially():
    depth, lines = 16, ["total, v = 0, vector(0.0, 0.0)"]
    lines += ["    " * n + f"for j{n} in range(k):" for n in range(depth)]
    lines += ["    " * depth + "total += x[j0]; v.x += total", "a = v.x"]
    assert sum(op.name == "loop" for op in lowered(kernel_of(*lines)).walk()) == depth
