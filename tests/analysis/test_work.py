import pytest

from cubepy.analysis.work import has_tight_loop
from tests.frontend.tools import define, lowered

LONG = "for j in unroll(range(60)): a = a * a + j"


@pytest.mark.parametrize(
    ("count", "trip", "is_tight"),
    [
        ("n", "a = a * a + 1", True),
        ("9999", "a = a * a + 1", True),
        ("3", "a = a * a + x[k]", False),
        ("n", LONG, False),
        ("n", f"a += x[k]\n        {LONG}", True),
        ("n", "for j in range(n): a = a * a + 1", True),
    ],
)
def test_a_loop_is_tight_if_it_is_long_and_does_little_or_walks_memory(count, trip, is_tight):
    kernel = define(f"""
@cube(launch=True)
def kernel(x: Array[f32], n: int):
    a = x[0]
    for k in range({count}):
        {trip}
    x[0] = a
""")["kernel"]
    assert has_tight_loop(lowered(kernel).body) == is_tight
