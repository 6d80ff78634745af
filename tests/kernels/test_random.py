import math

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, F, cube, kernels, tile
from tests.kernels.reference import BF16, F32, assert_near, assert_same, thorough

SEED = 0x0123456789ABCDEF


def philox(counter, key):
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second % 2**32, first >> 32 ^ d ^ high, first % 2**32
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return a, b, c, d


def words(count, seed, dtype):
    blocks = [philox((n, 0, 0, 0), (seed % 2**32, seed >> 32)) for n in range(count)]
    return np.array(blocks, "<u4").ravel().view(f"<u{max(dtype.itemsize, 4)}")[:count]


def test_the_reference_gives_philoxs_published_answers():
    assert philox((0,) * 4, (0,) * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ones = 2**32 - 1
    assert philox((ones,) * 4, (ones,) * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


def check_numbers(client, dtype):
    given = words(1002, SEED, dtype)
    bits, kept = 8 * given.itemsize, ml_dtypes.finfo(dtype).nmant + 1
    uniform = ((given >> bits - kept) / 2**kept).astype(dtype)[:1001].reshape(7, 143)
    assert_same(kernels.random_uniform((7, 143), SEED, dtype, client), uniform)

    first, second = given[::2], given[1::2]
    radius = np.sqrt(-2 * np.log((first | 1) / 2.0**bits))
    angle = (second << 2) / 2.0**bits * math.pi / 2
    signs = [1.0 - 2.0 * (second >> bits - n & 1) for n in (1, 2)]
    normal = np.stack([signs[0] * np.cos(angle), signs[1] * np.sin(angle)], 1) * radius[:, None]
    found = kernels.random_normal((501, 2), SEED, dtype, client)
    # The logarithm has a fixed point, so a small radius is less accurate.
    assert_near(found, normal, dtype, (radius + 1 / radius)[:, None])
    assert_same(found, kernels.random_normal((501, 2), SEED, dtype, "debug").numpy())


def test_the_numbers_are_philoxs_and_the_same_on_every_client(client):
    check_numbers(client, F32)


@thorough
@pytest.mark.parametrize("dtype", [np.dtype("f2"), BF16, np.dtype("f8")], ids=str)
def test_other_types(client, dtype):
    check_numbers(client, dtype)


@cube(launch=True)
def draw(out: Array[F], seed: int, start: int):
    out[2 * ABSOLUTE_POS] = kernels.random_uniform_at(start + ABSOLUTE_POS, seed, F)
    out[2 * ABSOLUTE_POS + 1] = kernels.random_normal_at(start + ABSOLUTE_POS, -5, F)


def test_a_kernel_draws_the_same_numbers(client):
    draw.forall(50)(out := client.empty((50, 2)), SEED, 3)
    assert_same(out[:, 0], kernels.random_uniform(53, SEED, client=client).numpy()[3:])
    assert_same(out[:, 1], kernels.random_normal(53, 2**64 - 5, client=client).numpy()[3:])
    draw.forall(1)(out, 7, 4 << 32)
    assert out[0, 0].item() == (philox((0, 1, 0, 0), (7, 0))[0] >> 8) / 2**24


@tile.kernel
def draw_tiles(uniform: tile.Partition[F], normal: tile.Partition[F]):
    index = tile.index(0) * 32 + tile.arange(32)
    uniform.store(kernels.random_uniform_at(index, SEED, F))
    normal.store(kernels.random_normal_at(index, SEED, F))


@thorough
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_tile_kernel_draws_the_same_numbers(client, dtype):
    uniform, normal = client.empty(50, dtype), client.empty(50, dtype)
    draw_tiles(uniform.partition(32), normal.partition(32))
    assert_same(uniform, kernels.random_uniform(50, SEED, dtype, client).numpy())
    assert_same(normal, kernels.random_normal(50, SEED, dtype, client).numpy())


def test_normal_numbers_have_the_normal_distribution():
    n = 1 << 20
    x, y = (kernels.random_normal(n, seed, client="cpu").numpy().astype(float) for seed in (0, 1))
    edges = np.linspace(-4, 4, 81)
    below = np.searchsorted(np.sort(x), edges) / n
    expected = [(1 + math.erf(edge / math.sqrt(2))) / 2 for edge in edges]
    assert np.abs(below - expected).max() < 1.95 / math.sqrt(n)  # Kolmogorov's test, at 0.1%
    for products in (x * y, x[1:] * x[:-1], (x[1:] ** 2 - 1) * (x[:-1] ** 2 - 1) / 2):
        assert abs(products.mean()) < 4 / math.sqrt(n)


def test_no_numbers(client):
    assert kernels.random_normal((0, 3), 1, cubepy.f32, client).shape == (0, 3)
