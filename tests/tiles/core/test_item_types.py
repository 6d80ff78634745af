"""Tiles of complex numbers, views of a tile as another type, and the atomics of tiles."""

import cmath

import numpy as np
import pytest

import cubepy
from cubepy import Comptime, Tensor, c64, f32, i32, tile
from tests.frontend.core.test_complex import random
from tests.frontend.tools import define


@pytest.mark.only("debug", "cuda")
def test_complex_tiles(client):
    phases = np.exp(1j * np.arange(6)).astype(np.complex64)

    def results(x, y):
        z = np.where(x.real > 0, x * phases, y.conj() / x) + abs(y) + x.T.T.imag
        along = z.sum(1, keepdims=True), x[:, :2].prod(1, keepdims=True), z.mean(0), z.var()
        return z + x @ (y.T @ y) + x.real @ (y.T @ x) + z.cumsum(1) + sum(along)

    compiled = cubepy.cube(results)

    @tile.kernel
    def kernel(out: tile.Partition[c64], a: Tensor[c64], b: Tensor[c64], total: Tensor[c64]):
        x = tile.load_like(a, out, padding=1j)
        rows = tile.arange(4)[:, None] + 4 * tile.index(0)
        y = tile.gather(b, (rows, 5 - tile.arange(6)), padding=2)
        out.store(compiled(x, y))
        tile.atomic_add(total, tile.arange(6), cmath.exp(x)[0])

    a, b = random(42).reshape(6, 7).T, random(42, seed=1).reshape(7, 6)
    out, total = client.zeros((7, 6), c64), client.zeros(6, c64)
    kernel(out.partition((4, 6)), client.array(a.T).T, client.array(b), total)
    x, y = np.vstack([a, [1j] * 6]), np.vstack([b[:, ::-1], [2] * 6])
    right = np.vstack([results(x[:4], y[:4]), results(x[4:], y[4:])])[:7]
    np.testing.assert_allclose(out.numpy(), right, 1e-5, 1e-5)
    np.testing.assert_allclose(total.numpy(), np.exp(a[0]) + np.exp(a[4]), 1e-5)


@pytest.mark.large
@pytest.mark.without("debug", "cuda")
def test_complex_tiles_on_other_clients(client):
    test_complex_tiles(client)


@tile.kernel
def viewed(out: tile.Partition, x: Tensor, shape: Comptime[tuple]):
    out.store(tile.load(x, (0, 0), shape).view(out.dtype))


def check_view(client, old, new):
    x = np.random.default_rng(0).integers(0, 64, (3, 48), np.uint8).view(old)
    out = client.zeros(x.view(new).shape, np.dtype(new))
    viewed(out.partition(out.shape), client.array(x), x.shape)
    assert out.numpy().tobytes() == x.tobytes()


@pytest.mark.parametrize("types", ["u4 f4", "i4 i1", "u1 f2", "c8 u2", "f8 c8"])
def test_a_view_as_another_type(interpreter, types):
    check_view(interpreter, *types.split())


def test_a_view_on_every_client(client):
    check_view(client, "f2", "u4")


def test_atomics(client):
    @tile.kernel
    def kernel(x: Tensor[i32], ints: Tensor[i32], floats: Tensor[f32], own: Tensor[i32]):
        v, at = tile.load(x, tile.index(0), 16), tile.arange(16) % 4
        tile.atomic_sub(ints, (0, at), v)
        tile.atomic_min(ints, (1, at), v)
        tile.atomic_max(ints, (2, at), v, mask=v % 2 == 0)
        tile.atomic_and(ints, (3, at), v | 0x55)
        tile.atomic_or(ints, (4, at), v & v >> 1 & v >> 2 & v >> 3)
        tile.atomic_xor(ints, (5, at), v)
        tile.atomic_fmin(floats, (0, at), tile.where(v > 99, v, np.nan))
        tile.atomic_fmax(floats, (1, at), tile.where(v < 99, v, np.nan))
        places = tile.index(0) * 16 + tile.arange(16)
        tile.atomic_store(own, (1, places), tile.atomic_swap(own, (0, places), v))
        tile.atomic_store(own, (2, places), tile.atomic_load(own, (0, places)) + 1)

    x = np.random.default_rng(0).integers(0, 999, (12, 4), np.int32)
    ints, floats = (
        np.repeat([0, 999, 0, -1, 0, 0], 4).reshape(6, 4).astype("i4"),
        np.full((2, 4), np.nan, "f4"),
    )
    own = np.full((3, 48), 7, np.int32)
    kernel.configure(3, client=client)(x.ravel(), ints, floats, own)
    bits = np.bitwise_and.reduce(x | 0x55), np.bitwise_or.reduce(x & x >> 1 & x >> 2 & x >> 3)
    right = -x.sum(0), x.min(0), (x * (x % 2 == 0)).max(0), *bits, np.bitwise_xor.reduce(x)
    np.testing.assert_array_equal(ints, right)
    right = np.fmin.reduce(np.where(x > 99, x, np.nan)), np.fmax.reduce(np.where(x < 99, x, np.nan))
    np.testing.assert_array_equal(floats, right)
    np.testing.assert_array_equal(own, [x.ravel(), [7] * 48, x.ravel() + 1])


def test_compare_and_swap(client):
    @tile.kernel
    def kernel(x: Tensor[i32], old: Tensor[i32]):
        tile.store(old, 0, tile.atomic_cas(x, tile.arange(8), 1, tile.arange(8) * 10))

    if "atomic_cas" not in client.properties.features:
        pytest.skip("the device has no compare-and-swap")
    x, old = np.array([1, 2, 1, 3, 1], np.int32), np.ones(8, np.int32)
    kernel.configure(1, client=client)(x, old)
    assert (list(x), list(old)) == ([0, 2, 20, 3, 40], [1, 2, 1, 3, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tile.load(x, 0, 3).view(f64)", "12 bytes: no whole number of f64"),
        ("tile.load(x, 0, 4).view(2, 2)", r"x\.reshape"),
        ("(tile.load(x, 0, 4) * 1j).max()", "needs real numbers"),
        ("tile.mma(tile.ones((2, 2), c64), tile.ones((2, 2)), 0.0)", "complex products"),
        ("tile.atomic_or(x, tile.arange(4), 1)", "needs integers"),
        ("memory_fence()", "no fences"),
    ],
)
def test_mistakes(line, message):
    kernel = define(f"@tile.kernel\ndef kernel(x: Tensor[f32]):\n    {line}", tile=tile)["kernel"]
    with pytest.raises(cubepy.CompileError, match=message):
        kernel.configure(1, client="debug")(np.zeros(4, np.float32))
