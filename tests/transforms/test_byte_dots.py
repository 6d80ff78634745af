"""Sums of products of bytes, which CUDA gives to `dp4a` and Vulkan to `OpSDot`."""

import random
from unittest import mock

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    Tensor,
    Vector,
    cube,
    f32,
    i8,
    i32,
    u8,
)
from cubepy.codegen.targets import ptx_target
from cubepy.runtime.debug.client import rewriting_client
from cubepy.runtime.debug.interpreter import _Run
from tests import schedules
from tests.frontend.tools import define

KERNEL = """
@cube(launch=True)
def kernel(a: Tensor, b: Tensor, out: Tensor):
    x, y, s = a[ABSOLUTE_POS], b[ABSOLUTE_POS], out[ABSOLUTE_POS]
    {}
    out[ABSOLUTE_POS] = s
"""
LOOP = "for k in range(len(x)): "


def watching_dots():
    return mock.patch.object(_Run, "_dot4", autospec=True, side_effect=_Run._dot4)


def wide(a, b):
    return a.astype(int) * b


# What is written, the types of `a`, `b` and `out`, each row's terms, and whether `dp4a` fits.
CASES = [
    (LOOP + "s += i32(x[k]) * y[k]", "i1 i1 i4", wide, True),
    (LOOP + "s -= int(x[k]) * int(y[k])", "u1 i1 i8", lambda a, b: -wide(a, b), True),
    (LOOP + "s = u32(x[k]) * y[k] + s + 1", "u1 u1 u4", lambda a, b: wide(a, b) + 1, True),
    (LOOP + "s += i16(x[k]) * y[k]", "i1 u1 i8", wide, True),
    (LOOP + "s += x[k] * y[k]", "i1 i1 i1", wide, True),
    (LOOP + "s += x[k] * y[k]", "i1 i1 i4", np.multiply, False),
    (LOOP + "s += i16(x[k]) * y[k]", "u1 u1 i4", lambda a, b: a.astype("i2") * b, False),
    (LOOP + "s += u32(i32(x[k]) * y[k])", "i1 i1 u8", lambda a, b: wide(a, b).astype("u4"), False),
    ("s += x.astype(i32) @ y", "i1 i1 i4", wide, True),
    ("s += sum(int(p) * q for p, q in zip(x, y))", "i1 u1 i4", wide, True),
    (
        "s += x.vectorized(9)[0].astype(i32) @ y.vectorized(9)[0]",
        "i1 i1 i4",
        lambda a, b: wide(a, b)[:, :9],
        True,
    ),
    (
        "s += sum(i32(x[k]) * w for k, w in enumerate((3, -5, -7, 9, 11)))",
        "u1 u1 i4",
        lambda a, b: wide(a[:, :5], np.array([3, -5, -7, 9, 11])),
        True,
    ),
]


@pytest.mark.parametrize(("line", "types", "terms", "fits"), CASES, ids=range(len(CASES)))
def test_any_spelling(interpreter, line, types, terms, fits):
    kernel, types = define(KERNEL.format(line))["kernel"], list(map(np.dtype, types.split()))
    a, b = (np.random.default_rng(n).integers(0, 256, (5, 39)).astype(types[n]) for n in (0, 1))
    out = np.ones(5, types[2])
    with watching_dots() as spy:
        kernel.forall(5, client=interpreter)(a, b, out)
    np.testing.assert_array_equal(out, (1 + terms(a, b).sum(1)).astype(types[2]))
    assert spy.called == fits


def test_the_instruction_of_cuda():
    @cube(launch=True)
    def kernel(a: Array[Vector[i8, 4]], b: Array[Vector[u8, 4]], out: Array[i32]):
        out[0] += a[0].astype(i32) @ b[0]

    assert "dp4a.s32.u32" in kernel.compile("ptx", rewrite=True).text


@pytest.mark.only("cuda", "vulkan")
@pytest.mark.parametrize("types", ["i1 i1", "i1 u1", "u1 i1", "u1 u1"])
def test_each_instruction_on_a_device(client, types):
    @cube(launch=True)
    def kernel(a: Array, b: Array, out: Array[i32]):
        x, y = a.vectorized(8)[ABSOLUTE_POS], b.vectorized(8)[ABSOLUTE_POS]
        out[ABSOLUTE_POS] = x.astype(i32) @ y

    rng, out = np.random.default_rng(0), np.zeros(64, np.int32)
    a, b = (rng.integers(0, 256, (64, 8)).astype(dtype) for dtype in types.split())
    kernel.forall(64, client=client)(a, b, out)
    np.testing.assert_array_equal(out, wide(a, b).sum(1))


@cube(launch=True)
def product(a: Tensor[i8], b: Tensor[u8], out: Tensor[i32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[i, j] = sum(i32(a[i, k]) * b[j, k] for k in range(a.shape[1]))


@pytest.mark.parametrize("depth", [3, 211])
def test_a_matrix_product(gpu, depth):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, (40, 224)).astype(dtype) for dtype in (i8, u8))
    out = gpu.zeros((40, 40), i32)
    product.forall((40, 40))(gpu.array(a)[:, :depth], gpu.array(b)[:, :depth], out)
    np.testing.assert_array_equal(out.numpy(), a[:, :depth].astype(int) @ b[:, :depth].T)


def filtered(x: Tensor[i8], taps: Tensor[i8], out: Tensor[i32]):
    """Three spellings that the scheduler's normal form makes alike, with guards at the borders."""
    i, k, total = ABSOLUTE_POS, 0, 0
    while k < len(taps):
        total += int(x[min(max(i + k - 2, 0), len(x) - 1)]) * taps[k]
        k += 1
    for k in range(len(taps)):
        if i + k < len(x):
            total -= int(x[i + k]) * x[i + k]
    out[i] = total
    for k in range(len(taps)):
        out[i] += i32(taps[k]) * taps[k]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.large) for n in range(2, 24))]
)
def test_under_any_schedule(interpreter, seed):
    length = (3, 18, 20, 37)[seed % 4 - 2]
    x, taps = (np.random.default_rng(n).integers(-128, 128, n, np.int8) for n in (150, length))
    out, wide_x = np.zeros(150, np.int32), x.astype(int)
    with schedules.forcing(schedules.at_random(random.Random(seed), threads=64)):
        cube(filtered, launch=True).forall(150, client=interpreter)(x, taps, out)
    right = np.correlate(np.pad(wide_x, (2, length - 3), "edge"), taps)
    right -= np.correlate(np.pad(wide_x**2, (0, length - 1)), np.ones(length, int))
    np.testing.assert_array_equal(out, right + wide(taps, taps).sum())


def test_a_scheduled_loop_of_whole_words_does_not_fall_back(interpreter):
    """The code as written, which runs where a test made ahead fails, has no `dot4`."""
    kernel = define(KERNEL.format(LOOP + "s += i32(x[k]) * y[k]"))["kernel"]
    a, out = np.full((64, 32), -3, np.int8), np.zeros(64, np.int32)
    with watching_dots() as spy, schedules.forcing(schedules.the_models_best):
        kernel.forall(64, client=interpreter)(a, a, out)
    assert spy.called and (out == 9 * 32).all()


def test_the_terms_of_scaled_blocks_are_staged():
    """The model knows that a trip's bytes are loaded together."""

    @cube(launch=True)
    def kernel(a: Tensor[i8], x: Tensor[i8], scale: Tensor[f32], out: Tensor[f32]):
        row, total = ABSOLUTE_POS, 0.0
        for n in range(len(x) // 32):
            s = sum(i32(a[row, n * 32 + j]) * x[n * 32 + j] for j in range(32))
            total += scale[row, n] * s
        out[row] = total

    client = rewriting_client(ptx_target("sm_90", processors=132))
    a, scale = client.empty((4096, 4096), i8), client.empty((4096, 128), f32)
    explained = kernel.forall(4096).explain(a, a[0], scale, client.empty(4096, f32))
    assert "terms go through shared memory" in str(explained)


def test_a_fault_is_still_reported(gpu):
    @cube(launch=True)
    def kernel(a: Tensor[i8], out: Tensor[i32], n: int):
        out[ABSOLUTE_POS] = sum(i32(a[k]) * a[k] for k in range(n))

    with pytest.raises(IndexError, match="index 10 is out of bounds"):
        kernel.forall(1, client=gpu)(np.ones(10, i8), np.ones(1, i32), 12)
