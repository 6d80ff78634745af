"""Dead code, fused multiply-adds and uniformity."""

import pytest

from cubepy.analysis.uniformity import varying_values
from cubepy.transforms.fuse import fuse_multiply_add
from tests.lowered import lowered, named


def test_unread_work_goes_with_its_loop():
    function = lowered("k = 0\nfor j in range(n): k += x[j]\ny[0] = 1", checked=False)
    assert [op.name for op in function.walk()] == ["store"]


def test_an_unread_load_keeps_its_check():
    function = lowered("v = x[n]")
    assert named(function, "check") and not named(function, "load")


def test_a_loop_carries_only_what_is_read():
    body = "a, b, c = 0, 1, 2\nfor j in range(n): a, b, c = a + b, b * 3, c + a\ny[0] = a"
    (loop,) = named(lowered(body, checked=False), "loop")
    assert len(loop.results) == 2


def test_an_atomic_stays_though_its_result_is_unread():
    assert named(lowered("if n: atomic_add(x, 0, 1)", checked=False), "atomic")


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("f[0] = f[1] * f[2] + f[3]", 1),
        ("f[0] = f[3] - f[1] * f[2]", 1),
        ("p = f[1] * f[2]; f[0] = p + f[3]; f[1] = p", 0),  # both uses must see one value
        ("p = f[1] * f[2]; f[0] = p + f[3]; f[1] = f[3] - p", 2),
        ("p = f[1] * f[2]; f[0] = p - p", 0),
        ("p, q = f[0] * f[1], f[2] * f[3]; f[0] = p + q; f[1] = q - p", 0),
        ("x[0] = x[1] * x[2] + x[3]", 0),
    ],
)
def test_a_product_fuses_with_all_its_uses_or_none(body, fused):
    assert len(named(fuse_multiply_add(lowered(body)), "fma")) == fused


@pytest.mark.parametrize(
    ("body", "varies"),
    [
        ("v = CUBE_POS + n", False),
        ("v = UNIT_POS", True),
        ("v = x[n]", False),  # nothing writes x
        ("v = y[n]", True),
        ("v = 1\nif i > 3: v = x[0]", True),
        ("v = 1\nfor j in range(n): v += x[j]", False),
        ("v = 1\nfor j in range(i): v += x[j]", True),
        ("v = 1\nfor j in range(n):\n v += 1\n if j == i: break", True),
        ("v = plane_sum(n)", True),
    ],
)
def test_uniformity(body, varies):
    function = lowered(f"{body}\ny[0] = v", checked=False)
    assert (named(function, "store")[0].args[2] in varying_values(function)) == varies
