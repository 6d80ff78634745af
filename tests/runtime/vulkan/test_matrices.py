"""Products on cooperative matrices. Debian's lavapipe has none, but conda-forge's has."""

import dataclasses
import functools
import os

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Comptime, Tensor, cmma, cube, f32, kernels, tile
from cubepy.codegen.targets import VULKAN_FEATURES, spirv_target
from cubepy.compiler.driver import compile_kernel
from cubepy.ir.cooperative import CooperativeProduct
from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, ROWS, Instruction
from cubepy.ir.types import scalar_type
from cubepy.kernels import tilings
from cubepy.launch.dispatch import Dispatcher
from cubepy.runtime.debug.client import rewriting_client
from cubepy.runtime.vulkan.matrices import _decoded, _encoded, linear_layout
from tests.tools import spirv_val_knows_matrices, validate_spirv

TYPES = [np.float16, ml_dtypes.bfloat16, np.int8, np.uint8]


@pytest.mark.parametrize("dtype", TYPES)
def test_the_probes_numbers_have_numpys_bits(dtype):
    numbers, item = np.arange(64), scalar_type(np.dtype(dtype))
    assert _encoded(numbers, item).tobytes() == numbers.astype(dtype).tobytes()
    assert _decoded(numbers.astype(dtype).view("u4"), item).tolist() == numbers.tolist()


def test_a_layout_is_read_from_the_places_of_the_elements():
    lane, register = np.indices((16, 4))
    places = (lane // 4 + register // 2 * 4) * 32 + lane % 4 * 2 + register % 2
    lanes = (COLUMNS, 1), (COLUMNS, 2), (ROWS, 0), (ROWS, 1)
    assert linear_layout(places, (8, 8)) == Layout(((COLUMNS, 0), (ROWS, 2)), lanes)
    swapped = places.copy()
    swapped[[5, 6]] = places[[6, 5]]
    for other in (swapped, places[lane[:, 0] % 8], places + 1, places * np.nan):
        assert linear_layout(other, (8, 8)) is None


@functools.cache
def nvidia_target():
    """With products whose fragments are those of two of PTX's `mma.sync`, side by side."""
    products = []
    for dtype in map(scalar_type, TYPES):
        one = Instruction(dtype, dtype, 32 // dtype.itemsize)
        wider = [Layout((*x.registers, (COLUMNS, 3)), x.units) for x in (one.right, one.result)]
        products.append(CooperativeProduct(dtype, 16, 16, one.depth, 32, (one.left, *wider)))
    features = [*VULKAN_FEATURES, "component_stores", "fma", "narrow_storage", "rounds_halves"]
    return spirv_target(features, naga=False, plane=32, least_plane=32, matrices=tuple(products))


@pytest.fixture(params=["interpreter", "vulkan"])
def device(request):
    """The interpreter has NVIDIA's layouts, and reports races and false claims of alignment."""
    is_real = request.param == "vulkan"
    if is_real and "vulkan" not in os.environ.get("CUBEPY_TEST_CLIENTS", "vulkan"):
        pytest.skip("other clients are chosen")
    found = cubepy.client("vulkan") if is_real else rewriting_client(nvidia_target())
    yield found
    found.sync()


@pytest.fixture
def slow_on_lavapipe(device, pytestconfig):
    if device._target.loop_limit and not pytestconfig.getoption("--large"):
        pytest.skip("lavapipe is slow to compile it: run with --large")


def require(device, dtype):
    if scalar_type(dtype).name not in device.properties.tensor_core_types:
        pytest.skip("the device has no cooperative matrices of this type")
    return np.int32 if np.dtype(dtype).kind in "iu" else np.float32


def numbers(shape, dtype, seed):
    """Whole numbers, whose products are exact."""
    low, high = {"i": (-128, 128), "u": (0, 256)}.get(np.dtype(dtype).kind, (-9, 10))
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def fired(explanation):
    return "cooperative matrices" in str(explanation)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("shape", "sizes", "transposed"),
    [
        ((32, 32, 32), (64, 96, 128), False),
        ((64, 128, 64), (64, 128, 192), False),
        ((32, 16, 32), (50, 35, 77), True),
    ],
)
def test_a_tile_product(device, dtype, shape, sizes, transposed, request):
    if shape[0] > 32 or (transposed and dtype is np.uint8):
        request.getfixturevalue("slow_on_lavapipe")
    total, (bm, bn, bk), (m, n, k) = require(device, dtype), shape, sizes

    @tile.kernel
    def product(a: Tensor[dtype], b: Tensor[dtype], out: Tensor[total]):
        i, j = tile.index(0), tile.index(1)
        sums = tile.zeros((bm, bn), total)
        for step in range((a.shape[1] + bk - 1) // bk):
            left, right = tile.load(a, (i, step), (bm, bk)), tile.load(b, (step, j), (bk, bn))
            sums = tile.mma(left, right, sums)
        tile.store(out, (i, j), sums)

    a, b = numbers((m, k), dtype, 0), numbers((k, n), dtype, 1)
    args = [device.array(x.T.copy()).T if transposed else device.array(x) for x in (a, b)]
    launch, out = product[-(-m // bm), -(-n // bn)], device.zeros((m, n), total)
    launch(*args, out)
    np.testing.assert_array_equal(out.numpy(), a.astype(total) @ b.astype(total))
    assert fired(launch.explain(*args, out))


@pytest.mark.parametrize("dtype", TYPES[:2])
def test_products_of_computed_tiles(device, dtype):
    require(device, dtype)

    @tile.kernel
    def chain(x: Tensor[dtype], y: Tensor[dtype], out: Tensor[np.float32]):
        q, k = tile.load(x, (0, 0), (64, 32)), tile.load(y, (0, 0), (32, 32))
        zeros = tile.zeros((64, 32), np.float32)
        scores = tile.mma(q, k.T, zeros)
        near = tile.maximum(scores - tile.max(scores, axis=1, keepdims=True), -100.0)
        tile.store(out, (0, 0), tile.mma(near.astype(dtype), -k, zeros))

    q, k = numbers((64, 32), dtype, 2), numbers((32, 32), dtype, 3)
    chain[1](device.array(q), device.array(k), out := device.zeros((64, 32)))
    scores = q.astype("f4") @ k.astype("f4").T
    expected = np.maximum(scores - scores.max(1, keepdims=True), -100) @ -k.astype("f4")
    np.testing.assert_array_equal(out.numpy(), expected)


def test_a_left_factor_that_every_trip_uses(device):
    require(device, np.float16)

    @tile.kernel
    def scores(q: Tensor[np.float16], k: Tensor[np.float16], out: Tensor[np.float16]):
        queries, sums = tile.load(q, (0, 0), (64, 32)), tile.zeros((64, 32), np.float32)
        for n in range(tile.num_tiles(k, 0, 32)):
            some = tile.mma(queries, tile.load(k, (n, 0), (32, 32)).T, np.zeros_like(sums))
            sums = tile.mma(some.astype(np.float16), tile.load(k, (n, 0), (32, 32)), sums)
        tile.store(out, (0, 0), sums.astype(np.float16))

    q, k = (np.sign(numbers((n, 32), np.float16, n)) for n in (50, 40))
    args = device.array(q), device.array(k), device.zeros((50, 32), np.float16)
    scores[1](*args)
    np.testing.assert_array_equal(args[2].numpy(), q.astype("f4") @ k.T @ k)
    if device._target == nvidia_target():
        explanation = str(scores[1].explain(*args))
        # Only the keys are in shared memory: two stages, twice, with eight items of padding a row.
        assert f"{2 * 2 * 32 * 40 * 2} bytes of shared memory" in explanation
        assert "`out` moves 16 bytes at a time" in explanation


def test_factors_that_a_loop_carries_and_swaps(device):
    require(device, np.float16)

    @tile.kernel
    def alternate(x: Tensor[np.float16], out: Tensor[np.float32], trips: int):
        first, right = tile.load(x, (0, 0), (16, 16)), tile.load(x, (1, 0), (16, 16))
        second, sums = -first + 1, tile.zeros((16, 16), np.float32)
        for _ in range(trips):
            sums = tile.mma(first, right, sums)
            first, second = second, first
        tile.store(out, (0, 0), tile.mma(first, right, sums) + second)

    x = numbers((32, 16), np.float16, 9)
    alternate[1](device.array(x), out := device.zeros((16, 16)), 2)
    first, right = x.astype("f4").reshape(2, 16, 16)
    np.testing.assert_array_equal(out.numpy(), (first + 1) @ right + 1 - first)


@pytest.mark.parametrize("dtype", TYPES[:3])
@pytest.mark.parametrize("sizes", [(16, 16, 32), (8, 32, 16)])
def test_cmma(device, dtype, sizes):
    total, (m, n, k) = require(device, dtype), sizes

    @cube(launch=True)
    def product(a: Tensor[dtype], b: Tensor[dtype], out: Tensor[total], sizes: Comptime[tuple]):
        m, n, k = sizes
        left, right = cmma.load(a, (0, 0), (m, k)), cmma.load(b, (0, 0), (n, k)).T
        cmma.store(out, (0, 0), cmma.mma(left, right, cmma.load(out, (0, 0), (m, n))) + 1)

    a, b, c = numbers((m, k), dtype, 4), numbers((n, k), dtype, 5), numbers((m, n), total, 6)
    launch, out = product[1, device.properties.plane_size], device.array(c)
    launch(device.array(a), device.array(b), out, sizes)
    np.testing.assert_array_equal(out.numpy(), a.astype(total) @ b.astype(total).T + c + 1)


@pytest.mark.parametrize("causal", [False, True])
def test_the_librarys_attention(device, causal, slow_on_lavapipe):
    require(device, np.float16)
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 70, 32)).astype("f2")
    found = kernels.attention(*map(device.array, (q, k, v)), causal=causal).numpy()
    scores = q.astype("f8") @ k.astype("f8").mT / np.sqrt(32)
    weights = np.exp(scores) * (np.tri(70) if causal else 1)
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ v, atol=3e-3)


def test_a_plain_loop(device, slow_on_lavapipe):
    require(device, np.float16)

    @cube(launch=True, reassociate=True)
    def product(a: Tensor[np.float16], b: Tensor[np.float16], out: Tensor[f32]):
        i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, f32(0)
        for k in range(a.shape[1]):
            total += f32(a[i, k]) * f32(b[k, j])
        out[i, j] = total

    a, b = numbers((128, 512), np.float16, 7), numbers((512, 256), np.float16, 8)
    args = device.array(a), device.array(b), device.zeros((128, 256))
    product.forall((256, 128))(*args)
    np.testing.assert_array_equal(args[2].numpy(), a.astype("f4") @ b.astype("f4"))
    assert "a tile product" in str(product.forall((256, 128)).explain(*args))


@pytest.mark.parametrize("dtype", TYPES[1:3])
def test_the_code_for_nvidias_shapes_is_valid(dtype, monkeypatch):
    """lavapipe has neither bf16 nor these shapes."""
    if not spirv_val_knows_matrices():
        pytest.skip("needs a newer spirv-val")

    @tile.kernel
    def square(x: Tensor[dtype], out: Tensor[dtype]):
        a, b = tile.load(x, (0, 0), (32, 32)), tile.load(x, (0, 1), (32, 32))
        tile.store(out, (0, 0), (a @ b).astype(dtype))

    requests, plain = [], Dispatcher.request
    monkeypatch.setattr(
        Dispatcher, "request", lambda *x: requests.append(plain(*x)) or requests[-1]
    )
    square[1](*[rewriting_client(nvidia_target()).zeros((64, 64), dtype) for _ in range(2)])
    program = compile_kernel(dataclasses.replace(requests[0][1], target=nvidia_target())).program
    assert "OpCooperativeMatrixMulAddKHR" in program.describe()
    validate_spirv(program.binary)


@pytest.mark.large
@pytest.mark.parametrize(("width", "causal"), [(64, True), (128, True), (128, False)])
def test_the_librarys_tilings_for_a_gpu(width, causal, monkeypatch):
    device = rewriting_client(dataclasses.replace(nvidia_target(), processors=1))
    monkeypatch.setattr(device, "properties", dataclasses.replace(device.properties, is_gpu=True))
    monkeypatch.setattr(tilings, "runs_shaders", lambda client: True)
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 150, width)).astype("f2")
    found = kernels.attention(*map(device.array, (q, k, v)), causal=causal).numpy()
    scores = q.astype("f8") @ k.astype("f8").mT / np.sqrt(width)
    weights = np.exp(scores) * (np.tri(150) if causal else 1)
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ v, atol=3e-3)
    for rows, dtype in [(128, np.float16), (128, np.int8), (9, np.float16)]:
        a, b = numbers((rows, 200), dtype, 0) // 8, numbers((200, width), dtype, 1) // 8
        found = kernels.matmul(device.array(a), device.array(b)).numpy()
        np.testing.assert_array_equal(found, (a.astype(int) @ b.astype(int)).astype(found.dtype))
