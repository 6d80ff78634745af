"""`cubepy.cmma`. The interpreter stands in for tensor cores where there are none."""

from typing import Any

import numpy as np
import pytest

import cubepy
from cubepy import (
    CUBE_POS_X,
    CUBE_POS_Y,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_PLANE,
    Array,
    CompileError,
    Comptime,
    Tensor,
    bf16,
    cmma,
    cube,
    exp,
    f16,
    f32,
    f64,
    i8,
    i32,
    select,
    shared,
    sync_cube,
    tile,
    u8,
)
from cubepy.codegen.targets import ptx_target
from cubepy.runtime.debug.client import rewriting_client
from tests.rewrites import small_numbers
from tests.tools import run

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")

EMULATED = [rewriting_client(ptx_target(arch)) for arch in ("sm_75", "sm_80")]
emulated = pytest.mark.parametrize("device", EMULATED, ids=["sm_75", "sm_80"])


@cube(launch=True)
def product(
    a: Tensor[Any], b: Tensor[Any], c: Tensor[Any], sizes: Comptime[Any], tf32: Comptime[bool]
):
    m, n, k = sizes
    row, column = CUBE_POS_Y * m, CUBE_POS_X * n
    acc = cmma.load(c, (row, column), (m, n))
    for at in range(0, a.shape[1], k):
        left, right = cmma.load(a, (row, at), (m, k)), cmma.load(b, (at, column), (k, n))
        acc = cmma.mma(left, right, acc, tf32=tf32)
    if PLANE_POS == 0:
        cmma.store(c, (row, column), acc)


def check_product(client, left, right, total, sizes, tf32=False):
    m, n, k = sizes
    a, b = small_numbers(2 * m, 2 * k, dtype=left), small_numbers(2 * k, 3 * n, dtype=right, seed=1)
    c = small_numbers(2 * m, 3 * n, dtype=total, seed=2)
    *_, found = run(client, product, a, b, c, sizes, tf32, count=(3, 2), dim=32)
    np.testing.assert_array_equal(found, c + a.astype(float) @ b.astype(float))


TYPES = [(f16, f16, f32), (bf16, bf16, f32), (i8, u8, i32), (f32, f32, f32), (f16, f16, f16)]


@pytest.mark.parametrize("types", [*TYPES, (f64, f64, f64)], ids=str)
def test_products(client, types):
    check_product(client, *types, (16, 16, 16) if "cuda" in client.name else (8, 8, 8), tf32=True)


@emulated
@pytest.mark.parametrize("sizes", [(16, 16, 16), (8, 32, 16), (32, 8, 32), (8, 8, 8)], ids=str)
def test_products_of_each_shape(device, sizes):
    for types in TYPES:
        check_product(device, *types, sizes, tf32=True)


def test_rounding_is_within_the_tolerance_of_f32_sums(client):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64)).astype(np.float16)
    c = np.zeros((64, 64), np.float32)
    *_, found = run(client, product, a, b, c, (16, 16, 16), False, count=(4, 4), dim=32)
    a, b = a.astype(float), b.astype(float)
    assert (abs(found - a @ b) <= 64 * 2.0**-23 * (abs(a) @ abs(b))).all()


def test_f32_is_cut_to_tf32_only_on_request():
    a, b = np.full((16, 8), 1 + 2.0**-12, np.float32), np.eye(8, dtype=np.float32)
    for tf32, expected in ((False, 1 + 2.0**-12), (True, 1)):
        *_, found = run(EMULATED[1], product, a, b, a * 0, (16, 8, 8), tf32, dim=32)
        assert (found == expected).all()


@cube(launch=True)
def through_shared(x: Array[f16], out: Array[f32], first: int, stride: int):
    staged = shared(f16, 1024)
    for i in range(UNIT_POS, 1024, 32):
        staged[i] = x[i]
    sync_cube()
    a = cmma.load(staged, first, (16, 8), stride=stride)
    b = cmma.load(staged, first, (8, 16), stride=stride, column_major=True)
    gram = cmma.mma(a, b, cmma.fill((16, 16), 0.0))
    wide = cmma.load(staged, first, (8, 16), stride=stride)
    if PLANE_POS == 0:
        cmma.store(out, 3, cmma.mma(a, wide, gram), stride=17, column_major=True)


def check_flat_arrays(client):
    x = small_numbers(1024, dtype=np.float16)
    for first, stride in ((8, 24), (3, 24), (8, 21), (1000, -32)):
        _, found = run(client, through_shared, x, np.zeros(300, np.float32), first, stride, dim=32)
        rows = x[first + stride * np.arange(16)[:, None] + np.arange(16)].astype(float)
        expected = np.zeros(300)
        places = 3 + np.arange(16)[:, None] + 17 * np.arange(16)
        expected[places] = rows[:, :8] @ rows[:, :8].T + rows[:, :8] @ rows[:8]
        np.testing.assert_array_equal(found, expected)


def test_flat_and_shared_arrays_at_any_alignment(client):
    check_flat_arrays(client)


@cube
def squashed(x: f32) -> f32:
    return 1 / (1 + exp(-x))


@cube(launch=True)
def chained(x: Tensor[f16], out: Tensor[f32], scale: float, again: bool):
    a = cmma.load(x, (0, 0), (16, 8))
    gram = cmma.mma(a.T, a, cmma.fill((8, 8), 1, a.dtype))
    if again:
        gram = gram * 2 - 1
    result = cmma.mma(a, gram, cmma.fill(a.shape, scale)).T
    result = cmma.mma(gram.astype(f16), cmma.load(x.T, (0, 0), (8, 16)), result)
    if PLANE_POS == 0:
        cmma.store(out, (0, 0), squashed(select(result > -900, result, -900) * scale))


def check_chains(client):
    x = small_numbers(16, 8, dtype=np.float16) // 2
    _, found = run(client, chained, x, np.zeros((8, 16), np.float32), 0.001, True, dim=32)
    x = x.astype(float)
    gram = 2 * (x.T @ x + 1) - 1
    result = np.maximum((x @ gram + 0.001).T + gram @ x.T, -900)
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-result * 0.001)), 1e-5)


def test_results_are_operands_and_take_arithmetic(client):
    check_chains(client)


@emulated
def test_the_same_on_emulated_tensor_cores(device):
    check_flat_arrays(device)
    check_chains(device)


@cube(launch=True)
def computed(a: Tensor[f16], b: Tensor[f16], direct: Tensor[f16], out: Tensor[f32]):
    row, quarter = divmod(UNIT_POS, 4)
    left = cmma.from_units([a[row + n].vectorized(4)[quarter] * 2 for n in (0, 8)])
    right = cmma.from_units([b[row].vectorized(4)[quarter]]).T
    cmma.store(direct, (0, 0), left)
    cmma.store(out, (0, 0), cmma.mma(left, right, cmma.fill((16, 8), 0.0)))


def check_from_units(client):
    a, b = small_numbers(16, 16, dtype=np.float16), small_numbers(8, 16, dtype=np.float16, seed=1)
    *_, direct, found = run(client, computed, a, b, a * 0, np.zeros((16, 8), np.float32), dim=32)
    np.testing.assert_array_equal(found, 2 * a.astype(float) @ b.T.astype(float))
    columns = [8 * (j // 2) + 2 * u + j % 2 for u in range(4) for j in range(4)]
    np.testing.assert_array_equal(direct[:, columns], 2 * a)


def test_a_matrix_from_the_numbers_of_its_units(client):
    try:
        check_from_units(client)
    except CompileError as error:
        assert "needs planes of 32 units" in str(error) and client.properties.plane_size != 32


@emulated
def test_the_numbers_of_units_on_emulated_tensor_cores(device):
    check_from_units(device)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100"])
def test_each_architecture_uses_what_it_has(arch):
    text = through_shared.compile("ptx", cube_dim=32, arch=arch).text
    assert "ldmatrix" in text and f"mma.sync.aligned.m16n8k{8 if arch == 'sm_75' else 16}" in text


@cube(launch=True)
def misuse(x: Tensor[f32], flat: Array[f32], row: int, step: int, lanes: int):
    if UNIT_POS_PLANE < lanes:
        m = cmma.load(x, (row + UNIT_POS_PLANE * step, 0), (8, 8))
        cmma.store(flat, 0, m, stride=8)


@pytest.mark.parametrize(
    "length, numbers, error, message",
    [
        (64, (57, 0, 64), IndexError, "index 64 is out of bounds for axis 0 of `x`"),
        (64, (-1, 0, 64), IndexError, "index -1 is out of bounds"),
        (63, (0, 0, 64), IndexError, "index 63 is out of bounds for `flat`"),
        (64, (0, 1, 64), ValueError, "must be the same for all the units of a plane"),
        (64, (0, 0, 3), ValueError, "only part of a plane|idle lane"),
    ],
)
def test_faults_name_the_line_and_touch_nothing(client, length, numbers, error, message):
    x, flat = np.ones((64, 8), np.float32), np.zeros(length, np.float32)
    with pytest.raises(error, match=message) as caught:
        misuse.launch(client, 1, 32, x, flat, *numbers)
    assert "test_cmma.py" in str(caught.value) and not flat.any()


def mistake(message):
    return lambda function: MISTAKES.append(pytest.param(cube(function), message, id=message))


MISTAKES = []


@mistake("each 8, 16 or 32")
def _(x, flat, m):
    return cmma.load(x, (0, 0), (16, 12))


@mistake(r"shapes \(16, 8\) and \(16, 8\) cannot be multiplied")
def _(x, flat, m):
    return cmma.mma(m, m, m)


@mistake(r"has shape \(16, 16\), but `acc` has shape \(16, 8\)")
def _(x, flat, m):
    return cmma.mma(m, m.T, m)


@mistake("cannot be added to a matrix of i32")
def _(x, flat, m):
    return cmma.mma(m.T, m, cmma.fill((8, 8), 0, i32))


@mistake("which is then lost")
def _(x, flat, m):
    cmma.mma(m, cmma.fill((8, 8), 0.0), m)


@mistake("a matrix cannot be changed")
def _(x, flat, m):
    cmma.fill(m, 0.0)


@mistake("needs `stride=`")
def _(x, flat, m):
    cmma.store(flat, 0, m)


@mistake("are for flat arrays")
def _(x, flat, m):
    cmma.store(x, (0, 0), m, stride=8)


@mistake("2 axes, but the index has 1")
def _(x, flat, m):
    cmma.store(x, 0, m)


@mistake("must be a matrix, not float")
def _(x, flat, m):
    return cmma.mma(m.T, m, 0.0)


@mistake("cannot be combined")
def _(x, flat, m):
    return m + m.T


@mistake("use cmma.mma")
def _(x, flat, m):
    return m @ m.T


@mistake("cannot lie in a local array")
def _(x, flat, m):
    cmma.store(cubepy.local(f32, (8, 16)), [0, 0], m.mT)


@mistake("1, 2 or 4 rows, all of 2, 4 or 8 numbers")
def _(x, flat, m):
    return cmma.from_units([[1.0, 2.0], [3.0]])


@mistake("cannot be indexed")
def _(x, flat, m):
    return m[0, 0]


@cube(launch=True)
def trying(x: Tensor[f32], flat: Array[f32], helper: Comptime[Any]):
    _ = helper(x, flat, cmma.load(x, (0, 0), (16, 8)))


@pytest.mark.parametrize("helper, message", MISTAKES)
def test_mistakes_are_errors_at_their_line(helper, message):
    x = np.zeros((16, 16), np.float32)
    with pytest.raises(CompileError, match=message) as caught:
        trying.launch(cubepy.client("debug"), 1, 32, x, x.ravel().copy(), helper)
    assert caught.value.location.function == "_"


def test_it_needs_whole_planes_of_units(client):
    @tile.kernel
    def in_tiles(x: Tensor[f32]):
        cmma.store(x, (0, 0), cmma.fill((8, 8), 0.0))

    x = client.zeros((8, 8))
    with pytest.raises(CompileError, match="a tile kernel has no planes"):
        in_tiles[1](x)
    with pytest.raises(CompileError, match=r"needs whole planes.* the cube has 33"):
        misuse[1, 33](x, client.zeros(64), 0, 0, 64)
