"""Parameters that may be None, and tuples."""

from typing import NamedTuple, Optional

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, Comptime, F, Tensor, Vector, cube, f32, i32, struct
from tests.frontend.tools import define
from tests.tools import floats, ints


@cube
def shifted(value: F, by: Array[F] | None = None, gain: float = None):  # noqa: RUF013
    value = value if by is None else value + by[ABSOLUTE_POS]
    return value if gain is None else value * gain


@cube(launch=True)
def affine(
    x: Array[F],
    bias: Array[F] | None = None,
    gain: f32 | None = None,
    *,
    most: Optional[float] = None,  # noqa: UP045
):
    value = shifted(x[ABSOLUTE_POS], bias, gain)
    x[ABSOLUTE_POS] = value if most is None else min(value, most)


class Sparse(NamedTuple):
    starts: Array[i32]
    columns: Array[i32]
    values: Array[F] | None = None  # all ones


@cube(launch=True)
def sparse_product(a: Sparse, vectors: tuple[Array[F], Array[F]], line: tuple[F, int]):
    (x, y), (slope, offset) = vectors, line
    total = 0
    for k in range(a.starts[ABSOLUTE_POS], a.starts[ABSOLUTE_POS + 1]):
        total += x[a.columns[k]] * (1 if a.values is None else a.values[k])
    y[ABSOLUTE_POS] = total * slope + offset


@pytest.mark.parametrize("on_device", [False, True])
def test_any_of_the_optional_arguments_can_be_left_out(client, on_device):
    place = client.array if on_device else np.array
    bias = place(floats(10, 20))
    for given, right in [
        ({}, [1, 2]),
        ({"bias": bias}, [11, 22]),
        ({"gain": 3}, [3, 6]),
        ({"most": 1.5, "bias": None}, [1, 1.5]),
        ({"bias": bias, "gain": 2, "most": 30}, [22, 30]),
        ({}, [1, 2]),
    ]:
        affine.launch(client, 1, 2, x := place(floats(1, 2)), **given)
        assert np.asarray(x).tolist() == right


@pytest.mark.only("debug")
def test_a_struct_has_optional_fields_and_a_comptime_value_may_be_none(client):
    @struct
    class Extras:
        shifts: Tensor[Vector[f32, 2]] | None = None

    @cube(launch=True)
    def fill(extras: Extras, out: Array[f32], value: Comptime[int] | None = None):
        out[0] = (value or 7) + (0 if extras.shifts is None else extras.shifts[0].y)

    out = floats(0)
    for arguments, right in [((Extras(), out), 7), ((Extras(floats(1, 2)[None]), out, 3), 5)]:
        fill.launch(client, 1, 1, *arguments)
        assert out[0] == right
    assert "fill" in str(fill.explain(1, 1, Extras(), client.array(out)))


@pytest.mark.only("debug")
def test_what_is_given_is_still_checked(client):
    with pytest.raises(TypeError, match="`bias` of affine needs items of F, which is f32"):
        affine.launch(client, 1, 1, floats(1), ints(1))
    with pytest.raises(TypeError, match=r"`x` of affine: expected a tensor.*not NoneType"):
        affine.launch(client, 1, 1, None)
    with pytest.raises(cubepy.LaunchError, match="is a number of 20001 bits, which does not fit"):
        affine.launch(client, 1, 1, floats(1), gain=2**20000)


def test_tuples_and_named_tuples_are_passed_item_by_item(client):
    a, y = Sparse(ints(0, 2, 3), ints(0, 2, 1), floats(1, 2, 3)), floats(0, 0)
    sparse_product.launch(client, 1, 2, a, (floats(1, 2, 3), y), (0.5, 1))
    assert y.tolist() == [4.5, 4]
    sparse_product.launch(client, 1, 2, Sparse(*a[:2]), [floats(1, 2, 3), y], (2, 0))
    assert y.tolist() == [8, 4]
    with pytest.raises(TypeError, match="`line` of sparse_product must be a sequence of 2 items"):
        sparse_product.launch(client, 1, 2, a, (y, y), (1, 2, 3))
    with pytest.raises(TypeError, match=r"`line\[1\]` of sparse_product must be an integer"):
        sparse_product.launch(client, 1, 2, a, (y, y), (1, 2.5))


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        ("p", "`p` needs an annotation"),
        ("p: int | float", "`p` needs an annotation"),
        ("p: tuple[int, str]", r"`p\[1\]` needs an annotation"),
        ("p: tuple[int, ...]", "needs a type for each of its items"),
        ("p: Vector[f32, 2] | None", "only a tensor or a number can be optional"),
        ("*p: int", r"cannot take `\*p: int`"),
    ],
)
def test_a_parameter_that_cannot_be_passed_is_pointed_at(parameter, message):
    kernel = define(f"@cube(launch=True)\ndef k(\n    x: Array,\n    {parameter}\n): pass")["k"]
    with pytest.raises(cubepy.CompileError, match=message) as caught:
        kernel[1, 1]
    assert caught.value.line == 4 and parameter in str(caught.value)
