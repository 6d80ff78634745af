"""Products of 16-bit floats on tensor cores: in the interpreter, and on a GPU that has them.

The factors are small whole numbers, so every sum is exact in any order.
"""

import contextlib
import dataclasses
import math
import subprocess
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    F,
    Tensor,
    bf16,
    cube,
    f16,
    f32,
    i32,
)
from cubepy.codegen import stored
from cubepy.codegen.targets import ptx_target
from cubepy.compiler.driver import Compilation
from cubepy.errors import KernelIndexError
from cubepy.ir.schedules import AS_WRITTEN
from cubepy.runtime.debug.client import rewriting_client
from cubepy.schedule.costs.model import Estimate
from cubepy.schedule.products import emit
from cubepy.schedule.products.model import tilings
from tests.schedules import forcing
from tests.tools import has_cuda, tool

RNG = np.random.default_rng(15)
kernel = cube(launch=True, reassociate=True)


@pytest.fixture(params=["interpreted", "cuda"])
def gpu(request):
    if request.param == "interpreted":
        return rewriting_client(ptx_target("sm_90", processors=2))
    if not has_cuda() or "warpgroups" not in cubepy.client("cuda").properties.features:
        pytest.skip("needs an sm_90 GPU")
    return cubepy.client("cuda")


@contextlib.contextmanager
def in_tiles(by_tma, area=64 * 64, as_written=False):
    """Forces a tile product, which launches this small would not get.

    Unless the launch should run `as_written`, that code is left out, so tiles must do the work.
    """

    def pick(scheduler, sizes):
        assumed = scheduler.assumed(sizes, Estimate(1.0, ""))
        found = tilings(scheduler.nest, assumed, sizes, scheduler.target)
        assert found.candidates, found.obstacles
        schedules = [candidate.schedule for candidate in found.candidates]
        return next((x for x in schedules if x.units == area), AS_WRITTEN)

    fallback = emit._run_as_written if as_written else lambda *args: None
    with forcing(pick) as forced, mock.patch.object(emit, "_run_as_written", fallback):
        yield
    assert forced and all(schedule.product.by_tma == by_tma for schedule in forced)


def whole(*shape, dtype=np.float16):
    return RNG.integers(-2, 3, shape).astype(dtype)


def product(a, b):
    return a.astype(float) @ b.astype(float)


def assert_holds(tensor, expected):
    found = tensor.numpy()
    np.testing.assert_array_equal(found.astype(float), expected.astype(found.dtype).astype(float))


def matmul(a: Tensor[F], b: Tensor[F], c: Tensor[F]):
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc = f32(0)
    for k in range(a.shape[1]):
        acc += f32(a[row, k]) * f32(b[k, column])
    c[row, column] = acc


def flat(a: Array[bf16], b: Array[bf16], c: Array[bf16], n: int, k: int):
    i, j = divmod(ABSOLUTE_POS, n)
    c[ABSOLUTE_POS] = sum(f32(a[i * k + p]) * f32(b[p * n + j]) for p in range(k))


def linear_silu(x: Tensor[bf16], weight: Tensor[bf16], bias: Array[f32], y: Tensor[bf16]):
    token, feature = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    if token < y.shape[0] and feature < y.shape[1]:
        acc = bias[feature]
        for k in range(x.shape[1]):
            acc += f32(x[token, k]) * f32(weight[feature, k])
        y[token, feature] = acc / (1 + math.exp(-acc))


@pytest.mark.parametrize(
    "m, n, k, transposed, by_tma",
    [(70, 136, 72, "", True), (72, 72, 136, "abc", True), (67, 69, 75, "", False)],
)
def test_layouts_and_odd_sizes(gpu, m, n, k, transposed, by_tma):
    def placed(name, x):
        return gpu.array(x.T.copy()).T if name in transposed else gpu.array(x)

    a, b = whole(m, k), whole(k, n)
    c = placed("c", whole(m, n))
    with in_tiles(by_tma):
        kernel(matmul).forall((n, m))(placed("a", a), placed("b", b), c)
    assert_holds(c, product(a, b))


def test_it_touches_only_what_the_kernel_does(gpu):
    """The tensors are larger than the launch and the loop, and are NaN beyond them."""
    a, b, c = whole(70, 72), np.full((96, 88), np.nan, "f2"), whole(80, 88)
    b[:72, :75] = whole(72, 75)
    out = gpu.array(c)
    with in_tiles(True):
        kernel(matmul).forall((75, 66))(gpu.array(a), gpu.array(b), out)
    c[:66, :75] = product(a[:66], b[:72, :75])
    assert_holds(out, c)


@pytest.mark.parametrize("units", [66 * 72, 66 * 72 - 5])
def test_a_flat_position_and_flat_arrays(gpu, units):
    a, b, c = (whole(*shape, dtype=bfloat16) for shape in [(66, 88), (88, 72), (66 * 72,)])
    out = gpu.array(c)
    with in_tiles(True, as_written=units % 72):
        kernel(flat).forall(units)(gpu.array(a), gpu.array(b), out, 72, 88)
    c[:units] = product(a, b).ravel()[:units]
    assert_holds(out, c)


def test_batches_with_a_shared_factor_a_scale_and_an_update_in_place(gpu):
    @kernel
    def update(a: Tensor[f16], b: Tensor[f16], c: Tensor[f32], alpha: f32):
        batch, i, j = ABSOLUTE_POS_Z, ABSOLUTE_POS_X, ABSOLUTE_POS_Y
        if i >= 3:
            c[batch, i, j] *= 2
            for k in range(8, a.shape[2]):
                c[batch, i, j] -= alpha * f32(a[batch, i, k]) * f32(b[j, k])

    a, b, c = whole(2, 70, 88), whole(72, 88), whole(2, 70, 72, dtype="f4")
    out = gpu.array(c)
    with in_tiles(True):
        update.forall((70, 72, 2))(gpu.array(a), gpu.array(b), out, 0.5)
    c[:, 3:] = 2 * c[:, 3:] - 0.5 * product(a[:, 3:, 8:], b.T[8:])
    assert_holds(out, c)


def test_a_guard_a_bias_and_an_activation(gpu):
    x, weight = whole(67, 72, dtype=bfloat16), whole(88, 72, dtype=bfloat16)
    bias, y = whole(88, dtype="f4"), gpu.zeros((67, 88), bf16)
    with in_tiles(True):
        kernel(linear_silu)[(5, 6), (16, 16)](*map(gpu.array, (x, weight, bias)), y)
    sums = product(x, weight.T) + bias
    np.testing.assert_allclose(y.numpy().astype(float), sums / (1 + np.exp(-sums)), 2**-8, 1e-30)


def test_two_sums_computed_factors_and_a_masked_store(gpu):
    @kernel
    def gated(x: Tensor[f16], u: Tensor[f16], v: Tensor[f32], y: Tensor[f32]):
        i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
        first, second = f32(0), f32(1)
        for k in range(x.shape[1]):
            first += f32(x[i, k] * u[k, j])
            second += f32(x[i, k] + 1) * f32(f16(v[k, j] + 1))
        if first > 0:
            y[i, j] = first * second + f32(i - j)

    x, u, v, y = whole(35, 67), whole(67, 40), whole(67, 40, dtype="f4"), gpu.zeros((35, 40))
    with in_tiles(False, 32 * 32):
        gated.forall((40, 35))(*map(gpu.array, (x, u, v)), y)
    first, second, (i, j) = product(x, u), 1 + product(x + 1, v + 1), np.indices((35, 40))
    assert_holds(y, np.where(first > 0, first * second + i - j, 0))


def test_batches_in_a_flat_position_and_a_factor_that_heads_share(gpu):
    @kernel
    def scores(q: Array[f16], keys: Array[f16], out: Array[f32], n: int, depth: int, group: int):
        rest, j = divmod(ABSOLUTE_POS, n)
        head, i = divmod(rest, n)
        dot = 0.0
        for d in range(depth):
            dot += f32(q[(head * n + i) * depth + d]) * f32(
                keys[(head // group * n + j) * depth + d]
            )
        out[ABSOLUTE_POS] = dot / math.sqrt(depth)

    q, keys, out = whole(4, 68, 16), whole(2, 68, 16), gpu.zeros((4, 68, 68))
    with in_tiles(True):
        scores.forall(out.size)(gpu.array(q), gpu.array(keys), out, 68, 16, 2)
    assert_holds(out, product(q, keys.repeat(2, 0).transpose(0, 2, 1)) / 4)


def test_two_loops_and_outputs_of_other_types_and_shapes(gpu):
    @kernel
    def several(x: Tensor[f16], w: Tensor[f16], y: Tensor[i32], ones: Tensor[f16], z: Array[f32]):
        i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
        gram = sum(f32(x[k, i]) * f32(x[k, j]) for k in range(x.shape[0]))
        ones[j, i] = 1
        for k in range(w.shape[1]):
            gram += f32(w[i, k]) * f32(w[j, k])
        y[y.shape[0] - 1 - i, j] = i32(gram)
        if j == i:
            z[i] = gram

    x, w = whole(66, 72), whole(72, 80)
    y, ones, z = gpu.zeros((72, 72), i32), gpu.zeros((72, 72), f16), gpu.zeros(72)
    with in_tiles(True):
        several.forall((72, 72))(gpu.array(x), gpu.array(w), y, ones, z)
    gram = product(x.T, x) + product(w, w.T)
    assert_holds(y, gram[::-1])
    assert_holds(ones, np.ones((72, 72)))
    assert_holds(z, gram.diagonal())


def into_result(a: Tensor[f16], b: Tensor[f16], c: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    c[i, j] = 1.0
    for k in range(a.shape[1]):
        c[i, j] += a[i, k] * b[k, j]


def lower_triangle(a: Tensor[f16], b: Tensor[f16], c: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    if j <= i:
        c[i, j] = max(a[i] @ b[:, j] + 1, 0.0)


@pytest.mark.parametrize(
    "function, expected",
    [(into_result, lambda x: x + 1), (lower_triangle, lambda x: np.tril(np.maximum(x + 1, 0)))],
)
def test_a_sum_kept_in_memory_and_a_diagonal_guard(gpu, function, expected):
    a, b, c = whole(72, 80), whole(80, 72), gpu.zeros((72, 72))
    with in_tiles(True):
        kernel(function).forall((72, 72))(gpu.array(a), gpu.array(b), c)
    assert_holds(c, expected(product(a, b)))


def test_no_trips_leave_the_first_value(gpu):
    @kernel
    def some(a: Tensor[f16], c: Tensor[f32], first: int, last: int):
        i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
        c[i, j] += sum(f32(a[i, k]) * f32(a[j, k]) for k in range(first, last))

    c = gpu.ones((70, 70))
    with in_tiles(True, as_written=True):
        some.forall((70, 70))(gpu.array(whole(70, 72)), c, 160, 72)
    assert_holds(c, np.ones((70, 70)))


@pytest.mark.parametrize("n, by_tma", [(72, True), (67, False)])
def test_a_fault_is_reported_and_the_other_units_run(gpu, n, by_tma):
    a, b, c = whole(65, 72), whole(72, n), gpu.zeros((66, n), f16)
    with in_tiles(by_tma, as_written=True), pytest.raises(KernelIndexError, match="65"):
        kernel(matmul).forall((n, 66))(gpu.array(a), gpu.array(b), c)
        gpu.sync()
    if gpu.name.startswith("cuda"):  # the interpreter stops at the first fault
        assert_holds(c, np.vstack([product(a, b), np.zeros(n)]))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_earlier_gpus_use_the_instructions_of_planes(arch):
    gpu, a, b = rewriting_client(ptx_target(arch)), whole(66, 72), whole(72, 72)
    c = gpu.zeros((66, 72), f16)
    with in_tiles(False):
        kernel(matmul).forall((72, 66))(gpu.array(a), gpu.array(b), c)
    assert_holds(c, product(a, b))


def compiled(launcher, *args, arch="sm_90"):
    """For a real GPU, with the schedule that the model chooses."""
    dispatcher = launcher._dispatcher
    request = dispatcher.request(launcher, args)[1]
    request = dataclasses.replace(request, target=ptx_target(arch, processors=132))
    compilation, _, choice = dispatcher._chosen(request, launcher, args)
    assert stored.decode_choice(stored.encode_choice(choice)) == choice
    return Compilation.compile(compilation, choice)


def by_rows(x: Tensor[bf16], weight: Tensor[bf16], y: Tensor[bf16]):
    y[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = x[ABSOLUTE_POS_Y] @ weight[ABSOLUTE_POS_X]


@pytest.mark.parametrize(
    "function, extent, numbers", [(flat, 2048 * 2048, (2048, 2048)), (by_rows, (2048, 2048), ())]
)
def test_the_model_chooses_them_and_ptxas_keeps_wgmma_asynchronous(
    tmp_path, function, extent, numbers
):
    gpu = rewriting_client(ptx_target("sm_90"))
    tensors = [gpu.empty((2048, 2048), bf16) for _ in range(3)]
    found = compiled(kernel(function).forall(extent), *tensors, *numbers)
    assert "a tile product of 128 units along" in str(found.notes)
    plan, text = found.program.plan, found.program.binary
    assert b"wgmma.mma_async" in text and len(plan.tensor_maps) == 3
    assert stored.decode(stored.encode(plan, [], b""))[0] == plan
    (source := tmp_path / "kernel.ptx").write_bytes(text)
    command = [tool("ptxas"), "-arch=sm_90a", "-o", tmp_path / "kernel.cubin", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def triangular(a: Tensor[f16], b: Tensor[f16], c: Tensor[f16]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    c[i, j] = sum(f32(a[i, k]) * f32(b[k, j]) for k in range(i))


def distances(a: Tensor[f16], b: Tensor[f16], c: Tensor[f16]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    c[i, j] = sum(abs(f32(a[i, k]) - f32(b[k, j])) for k in range(a.shape[1]))


def gathered(a: Tensor[f16], b: Tensor[f16], c: Tensor[f16]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    c[i, j] = sum(f32(a[i32(a[i, 0]), k]) * f32(b[k, j]) for k in range(a.shape[1]))


@pytest.mark.parametrize(
    "launched, reason",
    [
        (cube(launch=True)(matmul), "needs reassociate=True"),
        (kernel(triangular), "no  tensor cores"),
        (kernel(distances), "the products of two f16"),
        (kernel(gathered), "data decide"),
    ],
)
def test_explain_says_what_keeps_a_kernel_from_them(launched, reason):
    gpu = rewriting_client(ptx_target("sm_90"))
    said = launched.forall((64, 64)).explain(*(gpu.empty((64, 64), f16) for _ in range(3)))
    assert "no  tensor cores" in str(said) and reason in str(said)
