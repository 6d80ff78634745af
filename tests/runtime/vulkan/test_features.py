"""Narrow storage, addresses and the fixed size of planes, each beside its fallback."""

import dataclasses
import functools
import re

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    UNIT_POS,
    Array,
    Tensor,
    atomic_add,
    atomic_max,
    cube,
    f32,
    i32,
    kernels,
    u8,
)
from cubepy.codegen.spirv import emitter
from cubepy.runtime.vulkan.adapters import Adapter
from tests.runtime.vulkan.variants import vulkan_with, vulkan_without

pytestmark = pytest.mark.only("vulkan")
large = functools.partial(pytest.param, marks=pytest.mark.large)
SMALL_BINDINGS = {"largest_binding": 1024}  # so that small tensors are reached by their addresses
VARIANTS = {
    "words": lambda: vulkan_without("narrow_storage"),
    "addressed": lambda: vulkan_without(**SMALL_BINDINGS),
    "addressed words": lambda: vulkan_without("narrow_storage", **SMALL_BINDINGS),
    "addressed by choice": lambda: vulkan_with("prefers_addresses"),
    "bound": lambda: vulkan_without("addresses"),
}


@pytest.fixture(params=VARIANTS)
def variant(client, request):
    return VARIANTS[request.param]()


@pytest.fixture
def emitted(monkeypatch):
    """The text of each module that is emitted."""
    texts, emit = [], emitter.emit

    def noting(*args):
        texts.append((program := emit(*args)).describe())
        return program

    monkeypatch.setattr(emitter, "emit", noting)
    return texts


@pytest.mark.parametrize(
    "dtype", [np.int8, ml_dtypes.bfloat16, *map(large, [np.bool_, np.float64])]
)
def test_views_are_copied_without_touching_their_neighbours(variant, dtype, emitted):
    @cube(launch=True)
    def move(x: Tensor[dtype], out: Tensor[dtype]):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS]

    data = (np.arange(4001) % 101 * (np.arange(4001) % 3)).astype(dtype)
    for source, target in [np.s_[:3999, :3999], np.s_[:0:-2, 1:2001]]:
        expected = np.ones(4001, dtype)
        x, out = variant.array(data), variant.array(expected)
        move.forall(len(data[source]))(x[source], out[target])
        expected[target] = data[source]
        np.testing.assert_array_equal(out.numpy(), expected)
    is_narrow, text = data.itemsize < 4, "".join(emitted)
    assert ("BitAccess" in text) == (is_narrow and variant._target.has("narrow_storage"))
    is_addressed = variant._largest_binding == 1024 or variant._target.has("prefers_addresses")
    assert ("ConvertUToPtr" in text) == is_addressed


def test_atomics_rereads_and_faults(variant):
    @cube(launch=True)
    def tally(keys: Array[i32], counts: Array[u8], sums: Array[f32], tops: Array[np.int64]):
        key = keys[ABSOLUTE_POS]
        atomic_add(counts, key, 1)
        atomic_add(sums, key, 0.5)
        atomic_max(tops, key, ABSOLUTE_POS << 32)

    @cube(launch=True)
    def running_sum(x: Array[np.uint16]):
        for j in range(1, len(x)):
            x[j] += x[j - 1]

    keys = np.random.default_rng(0).integers(0, 1500, 4096, np.int32)
    counts, sums, tops = (variant.zeros(1501, dtype)[1:] for dtype in (u8, f32, np.int64))
    tally.forall(4096)(variant.array(keys), counts, sums, tops)
    np.maximum.at(expected := np.zeros(1500, np.int64), keys, np.arange(4096) << 32)
    np.testing.assert_array_equal(tops.numpy(), expected)
    np.testing.assert_array_equal(counts.numpy(), np.bincount(keys, minlength=1500))
    np.testing.assert_array_equal(sums.numpy(), np.bincount(keys, minlength=1500) / 2)
    running_sum[1, 1](x := variant.arange(900, np.uint16))
    np.testing.assert_array_equal(x.numpy(), np.arange(900).cumsum().astype(np.uint16))
    with pytest.raises(IndexError, match="1500"):
        tally.forall(4096)(variant.full(4096, 1500, i32), counts, sums, tops)
        variant.sync()


def test_the_library_takes_addressed_tensors(client):
    own, a = vulkan_without(**SMALL_BINDINGS), np.arange(48 * 40, dtype="f4").reshape(48, 40) % 7
    np.testing.assert_array_equal(kernels.matmul(x := own.array(a), x.T).numpy(), a @ a.T)
    assert kernels.sum(x).item() == a.sum()


def test_a_tensor_past_the_devices_largest_binding(client):
    @cube(launch=True)
    def mark(x: Array[i32], at: int):
        x[at] += x[0] + 2

    count = client._largest_binding // 4 + 1024
    x = client.zeros(count, i32)
    x[:1].copy_from(5)
    mark[1, 1](x, count - 2)
    assert x[-3:].tolist() == [0, 7, 0]
    del x
    client.empty_cache()
    with pytest.raises(cubepy.DeviceError, match="its limit for a tensor"):
        vulkan_without("addresses").empty(count, i32)


@pytest.mark.parametrize("lacking", [(), ("shared_views",)])
def test_shared_memory_that_is_accessed_by_several_widths(client, lacking, emitted):
    @cube(launch=True)
    def mixed(x: Array[f32], out: Array[f32]):
        me, singles, tags = UNIT_POS, cubepy.shared(f32, 64), cubepy.shared(i32, 67)
        singles[me], tags[me + 3] = x[me], me
        cubepy.sync_cube()
        four, two = me % 16 * 4, me % 32 * 2
        total = singles[four] + singles[four + 1] + singles[four + 2] + singles[four + 3]
        out[me] = total + 100 * (singles[two] + singles[two + 1]) + tags[66 - me]

    own, x, me = vulkan_without(*lacking), np.arange(64, dtype="f4") % 7, np.arange(64)
    mixed[1, 64](own.array(x), out := own.zeros(64))
    fours, twos = x.reshape(16, 4).sum(1), x.reshape(32, 2).sum(1)
    np.testing.assert_array_equal(out.numpy(), fours[me % 16] + 100 * twos[me % 32] + 63 - me)
    assert ("ExplicitLayout" in emitted[-1]) == own._target.has("shared_views")


def test_loops_that_are_unrolled_or_tested_at_their_ends(client, emitted):
    """All the units leave each loop together, which lavapipe needs of this shape."""
    own = vulkan_without.__wrapped__()
    features = own._target.features - {"lockstep"} | {"tunes_loops"}
    own._target = dataclasses.replace(own._target, features=features)

    def loops(n):
        total = 0
        for i in range(n):
            for j in range(50):
                total += 10 * i + j
                if j == 30 * i + 2:
                    break
            if total > 9000:
                break
        while total % 7:
            total += n
        return total

    @cube(launch=True, optimize=False)
    def kernel(out: Array[i32], n: int):
        out[ABSOLUTE_POS] = loops(n)

    for n in (-1, 0, 1, 2, 9):
        kernel[1, 32](out := own.zeros(32, i32), n)
        assert out.tolist() == [loops(n)] * 32
    assert re.search(r"OpSLessThan.*\s+%\d+ = OpLogicalAnd.*\s+OpBranchConditional", emitted[-1])
    assert emitted[-1].count(" Unroll") == 1


def test_a_device_with_no_optional_feature(client):
    own = vulkan_without(*sorted(client._adapter.features - {"timeline"}))
    assert own.properties.plane_size is None and "planes" not in own.properties.features

    @cube(launch=True)
    def total(x: Array[u8], out: Array[f32]):
        x[ABSOLUTE_POS] += 1
        atomic_add(out, 0, f32(x[ABSOLUTE_POS]))

    total.forall(99)(own.arange(99, u8), out := own.zeros(1))
    assert out.item() == sum(range(100))


def test_the_code_for_a_driver_that_obeys_float_controls(client, emitted, monkeypatch):
    """lavapipe does not obey them wholly, but does in this kernel."""
    target = client._target
    obedient = dataclasses.replace(target, features=target.features | {"obeys_controls"})
    monkeypatch.setattr(Adapter, "target", lambda _: obedient)
    own = vulkan_without.__wrapped__()

    @cube(launch=True)
    def kernel(x: Array[f32], y: Array[f32], out: Tensor[f32]):
        a, b = x[ABSOLUTE_POS], y[ABSOLUTE_POS]
        out[0, ABSOLUTE_POS], out[1, ABSOLUTE_POS] = np.minimum(a, b), np.maximum(a, b)
        out[2, ABSOLUTE_POS] = (a + b) - a

    x, y = (a.ravel() for a in np.meshgrid(*[np.float32([np.nan, -np.inf, 1, 2**25])] * 2))
    kernel.forall(16)(own.array(x), own.array(y), out := own.zeros((3, 16)))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out.numpy(), [np.minimum(x, y), np.maximum(x, y), x + y - x])
    assert "OpIsNan" in emitted[-1] and "OpBitwiseOr" not in emitted[-1]
