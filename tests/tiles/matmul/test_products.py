"""Tile products by multiply-adds and by a plane's matrix instructions, and their pipelines.

The interpreter runs what the compiler makes for each GPU, and reports races and unfinished copies.
"""

import dataclasses
import random
import re
from typing import Any

import numpy as np
import pytest

from cubepy import Array, Comptime, F, Tensor, bf16, cube, exp, f16, f32, f64, i8, i32, tile, u8
from cubepy.codegen.targets import ptx_target, spirv_target
from cubepy.runtime.debug.client import rewriting_client
from tests.rewrites import small_numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")

TARGETS = {
    "sm_75": ptx_target("sm_75"),
    "sm_80": ptx_target("sm_80"),
    "vulkan": spirv_target(least_plane=32),
    "cramped": dataclasses.replace(ptx_target("sm_80"), shared_bytes=12 * 1024, more_shared=0),
}


@pytest.fixture(params=TARGETS)
def emulated(request):
    return rewriting_client(TARGETS[request.param])


@tile.kernel
def general(c: tile.Partition[Any], a: Tensor[Any], b: Tensor[Any], how: Comptime[Any]):
    step, tf32, changed = how
    batch, rows, columns = c.shape
    acc = c.load()
    for k in range(tile.num_tiles(a, 2, step)):
        left = tile.load(a, (tile.index(0), tile.index(1), k), (batch, rows, step))
        right = tile.load(b, (k, tile.index(2)), (step, columns))
        if changed & 1:
            left = left + left.dtype(1)
        if changed & 2:
            right = right * right.dtype(2)
        acc = tile.mma(left, right, acc, tf32=tf32)
    c.store(acc)


def placed(client, array, choose):
    """By rows or by columns, aligned or not."""
    flipped, skew = choose([False, True]), choose([0, 0, 1, 4])
    data = array.swapaxes(-1, -2) if flipped else array
    length = data.shape[-1]
    room = np.full((*data.shape[:-1], length + -length % 16 + 16 + skew), 99, data.dtype)
    room[..., skew : skew + length] = data
    found = client.array(room)[..., skew : skew + length]
    if not flipped:
        return found
    return (
        found.T if found.ndim == 2 else found[0].T[None] if len(array) == 1 else client.array(array)
    )


TYPES = [(f16, f16, f32), (bf16, bf16, f32), (i8, i8, i32), (u8, i8, i32), (f32, f32, f32)]
TYPES += [(f32, f32, f32), (f64, f64, f64), (f16, f32, f32)]


def check_random_product(client, seed):
    choose = random.Random(seed).choice
    left, right, total = choose(TYPES)
    tiles = choose([1, 1, 1, 2]), choose([5, 16, 24, 32, 64]), choose([3, 8, 16, 40, 64])
    step, changed = choose([4, 8, 16, 20, 32, 64]), choose([0, 0, 0, 1, 2, 3])
    batch, m, n = (size + choose([0, 0, 1]) for size in tiles)
    k = step * choose([0, 1, 2, 2, 5 if step < 32 else 3]) + choose([0, 0, 3])
    a, b = abs(small_numbers(batch, m, k)).astype(left), small_numbers(k, n, dtype=right)
    c = small_numbers(batch, m, n, dtype=total, seed=1)
    out, factors = client.array(c), (placed(client, x, choose) for x in (a, b))
    general(out.partition(tiles), *factors, (step, choose([False, True]), changed))
    a, b = a.astype(float) + changed % 2, b.astype(float) * (1 + changed // 2)
    np.testing.assert_array_equal(out.numpy(), c + a @ b, f"seed {seed}")


def test_products_of_any_type_shape_and_alignment(client):
    for seed in range(24 if client.name.startswith("cuda") else 2):
        check_random_product(client, seed)


@pytest.mark.parametrize("count", [6, pytest.param(60, marks=pytest.mark.large)])
@pytest.mark.parametrize("target", TARGETS)
def test_the_same_for_each_kind_of_gpu(target, count):
    for seed in range(count):
        check_random_product(rewriting_client(TARGETS[target]), f"{target} {seed}")


def test_doubles_on_tensor_cores():
    a, b, c = (small_numbers(*shape, dtype=f64) for shape in ((1, 24, 40), (40, 16), (1, 24, 16)))
    client = rewriting_client(ptx_target("sm_100"))
    out = client.array(c)
    general(out.partition(c.shape), client.array(a), client.array(b), (16, False, 0))
    np.testing.assert_array_equal(out.numpy(), c + a @ b)
    assert "m16n8k8.row.col.f64" in ptx_of(with_a_counter, "sm_100", f64)


@cube
def step_of(acc, a, b, k):
    return tile.mma(tile.load(a, (0, k), (32, 32)), tile.load(b, (k, 0), (32, 32)), acc)


@cube
def with_a_counter(acc, a, b, steps):
    k = 0
    while k * 32 < a.shape[1]:
        acc = step_of(acc, a, b, k)
        k += 1
    return acc


@cube
def with_operators(acc, a, b, steps):
    for start in reversed(range(0, a.shape[1], 32)):
        acc += (
            tile.load(a, (0, start // 32), (32, 32)) @ tile.load(b.T, (0, start // 32), (32, 32)).T
        )
    return acc


@cube
def with_exits(acc, a, b, steps):
    for k in range(1000):
        if k // 2 >= tile.num_tiles(a, 1, 32):
            break
        if k % 2:
            continue
        acc = step_of(acc, a, b, k // 2)
    return acc


@cube
def with_a_table(acc, a, b, steps):
    for k in steps:
        acc = step_of(acc, a, b, k)
    return acc


@cube
def nested(acc, a, b, steps):
    for first in range(0, len(steps), 3):
        for k in range(first, min(first + 3, len(steps))):
            acc = step_of(acc, a, b, k)
    return acc


@cube
def until_the_sum_says(acc, a, b, steps):
    k = 0
    while k < len(steps) and acc.max() < 1e9:
        acc = step_of(acc, a, b, k)
        k += 1
    return acc


@tile.kernel
def spelled(c: Tensor[f32], a: Tensor[F], b: Tensor[F], steps: Array[i32], loop: Comptime[Any]):
    tile.store(c, (0, 0), loop(tile.zeros((32, 32)), a, b, steps))


PIPELINED = [with_a_counter, with_operators, with_exits, with_a_table, nested]


def name_of(loop):
    return loop.__name__


def check_spelling(client, loop):
    for depth in (0, 32, 152):
        a, b = small_numbers(32, depth, dtype=f16), small_numbers(depth, 32, dtype=f16, seed=1)
        c, steps = client.empty((32, 32)), np.arange(-(-depth // 32), dtype=np.int32)[::-1].copy()
        spelled[1](c, *map(client.array, (a, b, steps)), loop)
        np.testing.assert_array_equal(c.numpy(), a.astype(float) @ b)


@pytest.mark.parametrize("loop", [*PIPELINED, until_the_sum_says], ids=name_of)
def test_each_spelling_of_the_loop(loop):
    for target in ("sm_80", "sm_75"):
        check_spelling(rewriting_client(TARGETS[target]), loop)


@pytest.mark.only("cuda")
def test_spellings_on_a_gpu(client):
    for loop in PIPELINED:
        check_spelling(client, loop)


def ptx_of(loop, arch, dtype=f16):
    values = {"F": dtype, "a.ndim": 2, "b.ndim": 2, "c.ndim": 2, "loop": loop}
    return spelled.compile("ptx", values, arch=arch, rewrite=True).text


@pytest.mark.parametrize("loop", PIPELINED, ids=name_of)
def test_copies_run_trips_ahead_in_any_spelling(loop):
    text = ptx_of(loop, "sm_80")
    assert set(re.findall(r"cp.async.wait_group (\d)", text)) == {"2"}
    assert "mma.sync" in text and "ldmatrix" in text and "st.shared" not in text


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100"])
def test_each_architecture_uses_what_it_has(arch):
    """The suite assembles all PTX."""
    halves, floats = ptx_of(with_a_counter, arch), ptx_of(with_a_counter, arch, f32)
    assert f"mma.sync.aligned.m16n8k{8 if arch == 'sm_75' else 16}" in halves
    assert "mma.sync" not in floats
    assert ("cp.async" in halves) == ("cp.async" in floats) == (arch != "sm_75")


@tile.kernel
def attend(out: tile.Partition[f32], q: Tensor[F], k: Tensor[F], v: Tensor[F], scale: float):
    rows, width = out.shape
    queries, acc, total = tile.load_like(q, out), tile.zeros(out.shape), tile.zeros((rows, 1))
    for n in range(tile.num_tiles(k, 0, 32)):
        keys, zero = tile.load(k, (n, 0), (32, width)), tile.zeros((rows, 32))
        weights = exp(tile.mma(queries, keys.T, zero, tf32=True) * scale).astype(v.dtype)
        acc = tile.mma(weights, tile.load(v, (n, 0), (32, width)), acc, tf32=True)
        total += weights.astype(f32).sum(axis=1, keepdims=True)
    out.store(acc / total)


def check_attention(client, dtype):
    q, k, v = (small_numbers(n, 24, dtype=dtype, seed=s) for s, n in enumerate((70, 96, 96)))
    out = client.empty((70, 24))
    attend(out.partition((64, 24)), *map(client.array, (q, k, v)), 1 / 128)
    weights = np.exp(q.astype(float) @ k.T / 128)
    # Each weight is cut to 10 bits, and the values are at most 8.
    np.testing.assert_allclose(out.numpy(), weights @ v / weights.sum(1)[:, None], atol=16 / 1024)


@pytest.mark.parametrize("dtype", [f16, f32], ids=str)
def test_a_result_is_the_next_left_operand(emulated, dtype):
    check_attention(emulated, dtype)


@pytest.mark.only("cuda")
def test_attention_on_a_gpu(client):
    check_attention(client, f16)


@pytest.mark.parametrize("dtype", [f16, f32], ids=str)
def test_that_result_stays_in_registers(dtype):
    values = {"F": dtype, "out.shape": (64, 32), "q.ndim": 2, "k.ndim": 2, "v.ndim": 2}
    text = attend.compile("ptx", values, arch="sm_80", rewrite=True).text
    assert "mma.sync" in text and "st.shared" not in text


@tile.kernel
def peeled(c: tile.Partition[f16], a: Tensor[f16], b: Tensor[f16]):
    """The first and last steps are outside the loop, and the last one's tiles are loaded early."""
    (rows, columns), i, j, last = (
        c.shape,
        tile.index(0),
        tile.index(1),
        tile.num_tiles(a, 1, 32) - 1,
    )
    late = tile.load(a, (i, last), (rows, 32)), tile.load(b, (last, j), (32, columns))
    acc = tile.zeros(c.shape, f32)
    acc = tile.mma(tile.load(a, (i, 0), (rows, 32)), tile.load(b, (0, j), (32, columns)), acc)
    for k in range(1, last):
        acc = tile.mma(tile.load(a, (i, k), (rows, 32)), tile.load(b, (k, j), (32, columns)), acc)
    c.store(tile.mma(*late, acc).astype(f16))


def check_peeled(client, depth):
    a, b = small_numbers(40, depth, dtype=f16, seed=0), small_numbers(depth, 88, dtype=f16, seed=1)
    room = client.full((41, 96), 7, np.float16)
    peeled(room[:40, :88].partition((32, 64)), client.array(a), client.array(b))
    expected = np.full((41, 96), 7, np.float16)
    expected[:40, :88] = a.astype(float) @ b
    np.testing.assert_array_equal(room.numpy(), expected)


@pytest.mark.parametrize(("target", "depth"), [("sm_75", 104), ("sm_80", 104), ("sm_80", 40)])
def test_products_before_and_after_the_loop(target, depth):
    check_peeled(rewriting_client(TARGETS[target]), depth)


@pytest.mark.only("cuda")
def test_those_on_a_gpu(client):
    check_peeled(client, 200)


def test_they_borrow_its_buffers_and_store_whole_sectors():
    values = {"c.shape": (32, 64), "a.ndim": 2, "b.ndim": 2}
    text = peeled.compile("ptx", values, arch="sm_80", rewrite=True).text
    assert "st.shared" not in text and "st.global.v4.b32" in text


@tile.kernel
def twice(c: Tensor[i32], a: Tensor[i8], b: Tensor[i8]):
    left, right = tile.load(a, (0, 0), (64, 32)), tile.load(b, (0, 0), (32, 32))
    zero = tile.zeros((64, 32), i32)
    tile.store(c, (0, 0), tile.mma((tile.mma(left, right, zero) % 7).astype(i8), right, zero))


def test_a_result_of_bytes_is_the_next_left_operand(emulated):
    a, b, c = (
        small_numbers(64, 32, dtype=i8),
        small_numbers(32, 32, dtype=i8),
        emulated.empty((64, 32), i32),
    )
    twice[1](c, emulated.array(a), emulated.array(b))
    np.testing.assert_array_equal(c.numpy(), (a.astype(int) @ b % 7) @ b)


def test_explain_says_what_keeps_a_product_slow():
    client = rewriting_client(TARGETS["sm_80"])

    def explained(dtype, loop):
        c, a, steps = client.zeros((32, 32)), client.zeros((32, 32), dtype), client.arange(1)
        return str(spelled[1].explain(c, a, a, steps, loop))

    quick, slow = explained(f16, nested), explained(f32, until_the_sum_says)
    assert "yes tensor cores of planes" in quick and "in 4 stages" in quick and "no " not in quick
    assert "f32 by f32 into f32 without tf32=True" in slow and "depends on a tile" in slow
