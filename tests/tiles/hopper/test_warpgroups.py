"""Products on Hopper, in many spellings: in the interpreter, and on the GPU if it is one.

The factors are small whole numbers, so every sum is exact in any order.
"""

import functools
import itertools
import os
import random
import re
import runpy
import types
from typing import Any

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cubepy
from cubepy import Comptime, Tensor, f32, i32, tile
from cubepy.codegen.ptx import emitter as ptx
from cubepy.codegen.targets import ptx_target
from cubepy.ir.nodes import TRUE
from cubepy.runtime.debug.client import rewriting_client
from cubepy.tiles.hopper.ring_buffers import RingBuffers

RNG = np.random.default_rng(7)


def whole(*shape, dtype=bfloat16):
    return RNG.integers(0 if dtype is np.uint8 else -2, 3, shape).astype(dtype)


def by_columns(client, x):
    return client.array(x.T.copy()).T


def check(kernel, result, expected, *args, fired=("warpgroups", "bulk store")):
    """`result` is a partition, and the kernel's first argument."""
    assert set(kernel.explain(result, *args).fired) & {"warpgroups", "bulk store"} == set(fired)
    kernel(result, *args)
    found = result.tensor.numpy()
    np.testing.assert_array_equal(found.astype(float), expected.astype(found.dtype).astype(float))


def product(a, b):
    return a.astype(float) @ b.astype(float)


@tile.kernel
def matmul(c: tile.Partition[Any], a: Tensor[Any], b: Tensor[Any], step: Comptime[int]):
    rows, columns = c.shape
    acc = tile.zeros(c.shape, i32 if c.dtype == i32 else f32)
    for k in range(tile.num_tiles(a, 1, step)):
        left = tile.load(a, (tile.index(0), k), (rows, step))
        right = tile.load(b, (k, tile.index(1)), (step, columns))
        acc = tile.mma(left, right, acc, tf32=True)
    c.store(acc)


@pytest.mark.parametrize(
    ("dtype", "result", "orders", "sizes"),
    [
        (bfloat16, bfloat16, "CC", (128, 256, 64)),
        (np.float16, np.float32, "FF", (256, 32, 32)),
        pytest.param(bfloat16, bfloat16, "CF", (256, 160, 64), marks=pytest.mark.large),
        (bfloat16, np.float16, "FC", (64, 48, 16)),
        (bfloat16, np.float64, "CF", (64, 24, 48)),
        (np.int8, np.int32, "CF", (128, 64, 128)),
        (np.uint8, np.int32, "FF", (64, 64, 64)),
        (np.float32, np.float32, "CF", (64, 64, 32)),
    ],
)
def test_types_orders_and_sizes(hopper, dtype, result, orders, sizes):
    a, b = whole(144, 208, dtype=dtype), whole(208, 80, dtype=dtype)
    place = {"C": hopper.array, "F": lambda x: by_columns(hopper, x)}
    around = hopper.full((152, 96), 77, result)
    c = around[:141, :72].partition(sizes[:2])
    check(matmul, c, product(a, b)[:141, :72], place[orders[0]](a), place[orders[1]](b), sizes[2])
    assert (around.numpy()[141:] == 77).all() and (around.numpy()[:, 72:] == 77).all()


def test_rings_wrap_and_cubes_run_several_bands_of_instances(hopper):
    a, b = whole(64 * 11 + 3, 48), whole(48, 40)
    c = hopper.empty((len(a), 40)).partition((64, 16))
    check(matmul, c, product(a, b), hopper.array(a), hopper.array(b), 16)


@pytest.mark.parametrize(
    ("left", "right", "result", "fired"),
    [
        (np.s_[:, 1:], np.s_[1:], np.s_[:], ("warpgroups", "bulk store")),
        (np.s_[:], np.s_[:, 1:], np.s_[:, 1:], ()),
        (np.s_[:], np.s_[::-1], np.s_[:], ()),
        (np.s_[:], np.s_[:, :37], np.s_[:, 3:], ("warpgroups",)),
        (np.s_[:, :51], np.s_[:51, :37], np.s_[:, :37], ("warpgroups",)),
        (np.s_[:, :0], np.s_[:0], np.s_[:], ()),
    ],
)
def test_views_that_the_tma_cannot_take(hopper, left, right, result, fired):
    a, b = whole(70, 56), whole(56, 40)
    c = hopper.full((70, 40), 77)[result].partition((64, 32))
    args = hopper.array(a)[left], hopper.array(b)[right], 32
    check(matmul, c, product(a[left], b[right]), *args, fired=fired)


def test_explain_says_what_is_in_the_way(hopper):
    c, a = hopper.empty((64, 64), np.int32), hopper.zeros((64, 64), np.int8)
    assert "contiguous along the summed axis" in str(
        matmul.explain(c.partition((64, 64)), a, a, 32)
    )
    assert "64, 128 or 256 rows" in str(matmul.explain(c.partition((32, 64)), a, a.T, 32))


@cubepy.cube
def factors(a, b, k):
    return tile.load(a, (tile.index(0), k), (64, 32)), tile.load(b, (k, tile.index(1)), (32, 32))


def with_operators(c, a, b):
    acc = tile.zeros(c.shape, f32)
    for k in range(5):
        left, right = factors(a, b, k)
        acc += left @ right
    c.store(acc)


def widened_in_a_while_loop(c, a, b):
    acc, k = tile.zeros(c.shape, f32), 0
    while k * 32 < a.shape[1]:
        left, right = factors(a, b, k)
        acc = left.astype(f32) @ right.astype(f32) + acc
        k += 1
    c.store(acc)


def loaded_a_trip_ahead(c, a, b):
    acc, (left, right) = tile.zeros(c.shape, f32), factors(a, b, 0)
    for k in range(tile.num_tiles(a, 1, 32) - 1):
        following = factors(a, b, k + 1)
        acc = tile.mma(left, right, acc)
        left, right = following
    c.store(tile.mma(left, right, acc))


def two_steps_a_trip(c, a, b):
    acc = tile.zeros(c.shape, f32)
    for k in range(0, tile.num_tiles(a, 1, 32), 2):
        acc = tile.mma(*factors(a, b, k + 1), tile.mma(*factors(a, b, k), acc))
    c.store(acc)


def two_sums(c, a, b):
    even = odd = tile.zeros(c.shape, f32)
    for k in range(3):
        even = tile.mma(*factors(a, b, 2 * k), even)
        odd = tile.mma(*factors(a, b, 2 * k + 1), odd)
    c.store(even + odd)


def with_branches_and_a_break(c, a, b):
    acc = tile.zeros(c.shape, f32)
    for k in range(-2, 1000):
        if k * 32 >= a.shape[1]:
            break
        if (k + tile.index(0)) % 2:
            acc = tile.mma(*factors(a, b, k), acc)
        else:
            left, right = factors(a, b, k)
            acc = -tile.mma(-left, right, -acc)
    c.store(acc)


def nested_with_loops_of_no_trips(c, a, b):
    acc = tile.zeros(c.shape, f32)
    for outer in range(4):
        for k in range(outer * (outer - 1) // 2, outer * (outer + 1) // 2):
            acc = tile.mma(*factors(a, b, k), acc)
    c.store(acc)


def with_no_loop(c, a, b):
    left = tile.load(a, (tile.index(0), 0), (64, 160))
    c.store(tile.mma(left, tile.load(b, (0, tile.index(1)), (160, 32)), f32(0)))


def beside_a_product_that_is_not_streamed(c, a, b):
    acc = tile.zeros(c.shape, f32)
    for k in range(5):
        left, right = factors(a, b, k)
        acc = tile.mma(left, right + right, acc) - tile.mma(left, right, f32(0))
    c.store(acc)


def transposed_twice(c, a, b):
    acc = tile.zeros((64, 64), f32)
    for k in range(5):
        left = tile.load(a, (tile.index(0), k), (64, 32))
        acc += tile.load(b, (k, tile.index(1) // 2), (32, 64)).T @ left.T
    c.store(tile.extract(acc.T, (0, tile.index(1) % 2), c.shape))


@pytest.mark.parametrize(
    "spelling",
    [
        with_operators,
        widened_in_a_while_loop,
        loaded_a_trip_ahead,
        two_steps_a_trip,
        two_sums,
        with_branches_and_a_break,
        nested_with_loops_of_no_trips,
        with_no_loop,
        beside_a_product_that_is_not_streamed,
        transposed_twice,
    ],
)
def test_spellings(hopper, spelling):
    spelling.__annotations__ = {"c": tile.Partition[f32], "a": Tensor[Any], "b": Tensor[Any]}
    a, b = whole(130, 152), whole(152, 40)
    c, fired = hopper.empty((130, 40)).partition((64, 32)), ["warpgroups", "bulk store"]
    fired = fired[: 1 if spelling is transposed_twice else 2]
    check(tile.kernel(spelling), c, product(a, b), hopper.array(a), hopper.array(b), fired=fired)


@pytest.mark.parametrize(("dtype", "order"), [(np.int8, "C"), (np.float32, "C"), (np.float64, "F")])
def test_a_left_factor_that_is_converted_in_each_trip(hopper, dtype, order):
    @tile.kernel
    def convert(c: tile.Partition[f32], a: Tensor[Any], b: Tensor[Any]):
        acc, squares = tile.zeros(c.shape, f32), tile.zeros((1, 32), f32)
        for k in range(tile.num_tiles(a, 1, 64)):
            right = tile.load(b, (k, 0), (64, 32))
            acc += (2 * tile.load(a, (tile.index(0), k), (128, 64))).astype(b.dtype) @ right
            squares += tile.sum(right.astype(f32) * right, 0, keepdims=True)
        c.store(acc + squares)

    a, b = whole(144, 592, dtype=dtype), whole(592, 32)
    left = hopper.array(a) if order == "C" else by_columns(hopper, a)
    expected = 2 * product(a, b) + (b.astype(float) ** 2).sum(0)
    check(convert, hopper.empty((144, 32)).partition((128, 32)), expected, left, hopper.array(b))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_of_a_product(hopper, axis):
    """The warpgroups take turns at the work between the two, unless it needs them both."""

    @tile.kernel
    def chain(c: tile.Partition[f32], q: Tensor[Any], k: Tensor[Any], v: Tensor[Any]):
        rows, acc = tile.load(q, (tile.index(0), 0), (128, 16)), tile.zeros(c.shape, f32)
        for j in range(tile.num_tiles(k, 0, 32)):
            scores = tile.mma(rows, tile.load(k, (j, 0), (32, 16)).T, f32(0))
            scores -= scores.max(axis, keepdims=True)
            acc += scores.astype(v.dtype) @ tile.load(v, (j, 0), (32, 16))
        c.store(acc)

    q, k, v = whole(384, 16), whole(320, 16), whole(320, 16)
    scores = product(q, k.T).reshape(3, 128, 10, 32)
    expected = product((scores - scores.max(1 + 2 * axis, keepdims=True)).reshape(384, 320), v)
    c = hopper.empty((384, 16)).partition((128, 16))
    check(chain, c, expected, *map(hopper.array, (q, k, v)))


def test_signed_with_unsigned_bytes(hopper):
    a, b = whole(64, 64, dtype=np.uint8) + 200, whole(64, 32, dtype=np.int8)
    c = hopper.empty((64, 32), i32).partition((64, 32))
    check(matmul, c, product(a, b), hopper.array(a), by_columns(hopper, b), 32)


def test_an_epilogue_that_reads_its_own_tile_and_reduces(hopper):
    @tile.kernel
    def layer(c: tile.Partition[f32], a: Tensor[Any], b: Tensor[Any], bias: Tensor[f32]):
        acc = 2 * c.load()
        for k in range(tile.num_tiles(a, 1, 32)):
            acc += tile.load(a, (tile.index(0), k), (128, 32)) @ tile.load(b, (k, 0), (32, 32))
        x = tile.maximum(acc + tile.load(bias, 0, 32), 0)
        c.store(x - x.max(axis=0) + x.sum(axis=1, keepdims=True))

    a, b, bias, c = whole(384, 64), whole(64, 32), whole(32, dtype=f32), whole(384, 32, dtype=f32)
    x = np.maximum(2 * c + product(a, b) + bias, 0).reshape(3, 128, 32)
    expected = (x - x.max(1, keepdims=True) + x.sum(2, keepdims=True)).reshape(c.shape)
    check(layer, hopper.array(c).partition((128, 32)), expected, *map(hopper.array, (a, b, bias)))


@tile.kernel
def experts(c: tile.Partition[f32], a: Tensor[Any], b: Tensor[Any], chosen: Tensor[i32]):
    weights, acc = b[chosen[tile.index(0)]], tile.zeros((64, 32), f32)
    for k in range(tile.num_tiles(a, 2, 16)):
        acc += tile.load(a[tile.index(0)], (0, k), (64, 16)) @ tile.load(weights, (k, 0), (16, 32))
    c.store(acc)


def test_views_chosen_by_a_table(hopper):
    a, b, chosen = whole(5, 50, 48), whole(3, 48, 32), np.array([2, 0, 1, 1, 2], np.int32)
    c = hopper.empty((5, 50, 32)).partition((1, 64, 32))
    check(experts, c, product(a, b[chosen]), *map(hopper.array, (a, b, chosen)))


def test_a_fault_ends_a_while_loop_for_every_unit(hopper):
    @tile.kernel
    def endless(c: tile.Partition[f32], a: Tensor[Any], b: Tensor[Any], order: Tensor[i32]):
        acc, k = tile.zeros(c.shape, f32), 0
        while order[k] >= 0:
            acc = tile.mma(*factors(a, b, order[k]), acc)
            k += 1
        c.store(acc)

    a, b, c = hopper.array(whole(64, 64)), hopper.array(whole(64, 32)), hopper.zeros((64, 32))
    args = c.partition((64, 32)), a, b, hopper.zeros(11, i32)
    assert "warpgroups" in endless.explain(*args).fired
    with pytest.raises(IndexError, match="index 11"):
        endless(*args)
        hopper.sync()


def test_a_fault_is_raised_and_its_instance_stores_nothing(hopper):
    c, chosen = hopper.full((3, 64, 32), 77), np.array([0, 0, 9], np.int32)
    args = map(hopper.array, (whole(3, 64, 160), whole(2, 160, 32), chosen))
    with pytest.raises(IndexError, match="index 9"):
        experts(c.partition((1, 64, 32)), *args)
        hopper.sync()
    assert (c.numpy()[2] == 77).all()


def test_units_that_have_faulted_still_count_their_way_round_the_rings(monkeypatch):
    """Or the GPU would hang. The interpreter stops such units, so it cannot tell."""
    emit, masks = ptx.emit, []

    def watched(function, *rest):
        stores = [op for op in function.walk() if op.name == "store"]
        masks.extend(op.args[1] for op in stores if op.buffer.space == "local")
        return emit(function, *rest)

    monkeypatch.setattr(ptx, "emit", watched)
    values = {"a.dtype": "bf16", "b.dtype": "bf16", "a.ndim": 3, "b.ndim": 3, "chosen.ndim": 1}
    experts.compile("ptx", values | {"c.shape": (1, 64, 32)}, arch="sm_90", rewrite=True)
    assert masks and all(mask is TRUE for mask in masks)


def test_a_factor_that_outlasts_a_loop_of_products_and_stores(hopper):
    @tile.kernel
    def gram(c: Tensor[f32], x: Tensor[Any]):
        rows = tile.load(x, (tile.index(0), 0), (64, 32))
        for j in range(tile.index(0) + 1):
            pair = tile.mma(rows, tile.load(x, (j, 0), (64, 32)).T, f32(0))
            tile.store(c, (tile.index(0), j), pair)

    x, c = whole(200, 24), hopper.zeros((200, 200))
    assert {"warpgroups", "bulk store"} <= set(gram[4].explain(c, hopper.array(x)).fired)
    gram[4](c, hopper.array(x))
    block = np.arange(200) // 64
    np.testing.assert_array_equal(c.numpy(), product(x, x.T) * (block[:, None] >= block))


def test_a_grid_of_three_axes_runs_each_instance_once(hopper):
    @tile.kernel
    def batched(c: Tensor[f32], a: Tensor[Any], b: Tensor[Any]):
        j, i, n = tile.index(0), tile.index(1), tile.index(2)
        left, right = tile.load(a, (n, i, 0), (1, 64, 16)), tile.load(b, (0, j), (16, 16))
        tile.store(c, (n, i, j), tile.mma(left, right, tile.load(c, (n, i, j), (1, 64, 16))))

    a, b, c = whole(2, 600, 16), whole(16, 48), hopper.ones((2, 600, 48))
    batched[3, 10, 2](c, hopper.array(a), hopper.array(b))
    np.testing.assert_array_equal(c.numpy(), product(a, b) + 1)


def released_at_once(rings, ring, takes, earlier=RingBuffers.acquired_earlier):
    return earlier(rings, ring, 1)


@pytest.mark.parametrize(
    ("method", "fault", "finding"),
    [
        ("wait_until_full", lambda *_: None, "has not arrived"),
        ("release", lambda *_: None, "deadlock"),
        ("acquired_earlier", released_at_once, "overwrites what a product reads|deadlock"),
    ],
)
def test_the_interpreter_finds_a_planted_fault(monkeypatch, method, fault, finding):
    monkeypatch.setattr(RingBuffers, method, fault)
    client, kernel = rewriting_client(ptx_target("sm_90")), tile.kernel(matmul.__wrapped__)
    a, c = client.array(whole(64, 320)), client.empty((64, 64))
    with pytest.raises(cubepy.CubeError, match=finding):
        kernel(c.partition((64, 64)), a, a.T, 16)
        client.sync()


@cubepy.cube
def gather(x, index, shape):
    rows = index[0] * shape[0] + tile.arange(shape[0])[:, None]
    return tile.gather(x, (rows, tile.arange(shape[1])))


class RandomProgram:
    """Loops and branches of loads and products, whose tiles live for any stretch."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), itertools.count()
        self.rows = 64 << seed % 2
        body = self.block(0, ["i"], [], [])
        start, end = f"s = t = u = zeros(({self.rows}, 32), f32)", "c.store(s + 2 * t + 3 * u)"
        self.source = (
            "def program(c, a, b, i, n):\n    " + "\n    ".join([start, *body, end]) + "\n"
        )

    def block(self, depth, numbers, lefts, rights):
        choose, lines, lefts, rights = self.random.choice, [], [*lefts], [*rights]

        def tile_of(tensor, earlier):
            if not earlier or self.random.random() < 0.6:
                earlier.append(f"x{next(self.names)}")
                index = f"{choose(numbers)} + {choose([0, 1])}"
                shape, way = (self.rows if tensor == "a" else 32, 32), choose("lllsg")
                view = f"{tensor}[{choose(numbers)} : 37 * n]" if way == "s" else tensor
                load = "gather" if way == "g" else "load"
                lines.append(f"{earlier[-1]} = {load}({view}, ({index}, 0), {shape})")
                return earlier[-1]
            return choose(earlier)

        for _ in range(self.random.randint(1, 4) if depth else 5):
            kind, total = choose("pppppmlt" + "LLLB" * (depth < 2)), choose("stu")
            if kind == "p":
                left, right = tile_of("a", lefts), tile_of("b", rights) + choose(["", ".T"])
                start = choose([total] * 5 + [*"stu", "f32(0)"])
                left, right = (choose(["", "", "", "-"]) + x for x in (left, right))
                lines.append(f"{total} = mma({left}, {right}, {start})")
            elif kind == "m":
                lines.append(f"{total} = {choose('stu')} - {choose([*'stu', *lefts])}")
            elif kind in "lt":
                tile_of(*(("a", lefts) if kind == "l" else ("b", rights)))
            else:
                k, count = f"k{depth}", choose(["1", "2", "3", "i", "n", "n - 3", "n"])
                loop, branch = f"for {k} in range({count}):", f"if {choose(numbers)} % 2:"
                inner = self.block(depth + 1, numbers + [k] * (kind == "L"), lefts, rights)
                lines += [loop if kind == "L" else branch, *(f"    {line}" for line in inner)]
        return lines or ["pass"]


# In program 36 a cube's next instance refills the operand of a product that does not use `wgmma`.
SEEDS = sorted({36, *range(10, 10 + int(os.environ.get("CUBEPY_TEST_PROGRAMS", 4)))})


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(hopper, seed, tmp_path):
    source, rows = (made := RandomProgram(seed)).source, made.rows
    (path := tmp_path / "program.py").write_text(source)
    a, b, expected = whole(300, 32), whole(120, 32), np.zeros((3, rows, 32))

    def load(x, index, shape):
        return np.pad(x.astype(float), ((0, 1024), (0, 0)))[index[0] * shape[0] :][: shape[0]]

    in_numpy = {"load": load, "gather": load}
    in_numpy |= {"mma": lambda x, y, z: z + x @ y, "zeros": np.zeros, "f32": float}
    for i in range(3):
        own = types.SimpleNamespace(store=functools.partial(expected.__setitem__, i))
        runpy.run_path(str(path), in_numpy)["program"](own, a, b, i, 3)
    names = {"load": tile.load, "gather": gather, "mma": tile.mma, "zeros": tile.zeros, "f32": f32}
    exec(compile(source, str(path), "exec"), names)
    program = cubepy.cube(names["program"])

    @tile.kernel
    def kernel(c: tile.Partition[f32], a: Tensor[Any], b: Tensor[Any], n: int):
        program(c, a, b, tile.index(0), n)

    c = hopper.empty((3 * rows, 32))
    kernel(c.partition((rows, 32)), hopper.array(a), hopper.array(b), 3)
    np.testing.assert_array_equal(c.numpy(), expected.reshape(c.shape), source)


def test_a_factor_that_a_loop_carries_is_rounded_in_pairs():
    @tile.kernel
    def chain(c: tile.Partition[f32], w: Tensor[cubepy.bf16], n: int):
        x = tile.ones(c.shape, w.dtype)
        for k in range(n):
            x = tile.mma(x, tile.load(w, (k, 0), (16, 16)), f32(0)).astype(w.dtype)
        c.store(tile.mma(x, tile.load(w, (0, 0), (16, 16)), f32(0)))

    text = chain.compile("ptx", {"c.shape": (64, 16), "w.ndim": 2}, arch="sm_90", rewrite=True).text
    assert "wgmma" in text and "cvt.rn.bf16" in text
    assert not re.search(r"cvt\.rn\.bf16x2\.f32 \S+, (\S+), \1;", text)  # one item, twice
