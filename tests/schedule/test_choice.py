"""Which schedule a launch gets, what `explain` says of it, and where it is kept."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import cubepy
from benchmarks.plain.kernels import (
    dsl_matvec,
    matvec_reassociated,
)
from cubepy import (
    ABSOLUTE_POS,
    Array,
    cube,
    f32,
    i32,
    sync_cube,
)
from cubepy.codegen.targets import ptx_target, spirv_target
from cubepy.compiler import driver, pipeline
from cubepy.ir.schedules import Factors, Schedule, Size
from cubepy.schedule.costs.model import MOST_OPERATIONS
from probes.elementwise import dsl_mul
from tests.rewrites import (
    forall,
    refusal,
    small_numbers,
)
from tests.schedule.kernels import product
from tests.schedules import forcing


@pytest.mark.parametrize("exactly", [True, False])
def test_a_number_is_in_its_own_size_class_and_classes_are_few(exactly):
    numbers = [*range(-300, 3000), *(n + d for n in (2**31, 2**62, -(2**62)) for d in (-1, 0, 1))]
    classes = [Size.of(number, exactly) for number in numbers]
    for number, size in zip(numbers, classes, strict=True):
        assert size.least <= number <= size.most and number % size.multiple == 0
    assert len(set(classes)) < (160 if exactly else 30)


def test_a_large_product_is_staged_and_a_tiny_one_is_left_alone(interpreter):
    large, tiny = interpreter.empty((1024, 1024)), interpreter.empty((2, 2))
    explanation = product.forall((1024, 1024)).explain(
        large, large, interpreter.empty((1024, 1024))
    )
    assert {"schedule", "unroll and jam", "stage loops"} <= set(explanation.fired)
    assert "predicted" in str(explanation) and "bound by" in str(explanation)
    assert "for k in range" in str(explanation)
    reason, _ = refusal(
        product, forall(2, 2), tiny, tiny, interpreter.empty((2, 2)), rewrite="schedule"
    )
    assert "as written" in reason


def test_units_that_cooperate_keep_their_cubes(gpu):
    @cube(launch=True)
    def waits(out: Array[i32]):
        out[ABSOLUTE_POS] = 1
        sync_cube()

    out = gpu.zeros(640, np.int32)
    assert refusal(waits, (10, 64), out, rewrite="schedule")[1] == "sync_cube()"
    assert "sync_cube()" in str(waits.explain(10, 64, out))


def for_the_sizes(scheduler, sizes):
    """A schedule that is right for these sizes only."""
    exact = tuple((slot, size) for slot, size in sizes.items() if size.least == size.most)
    return Schedule((Factors(32, 2),), (0,), assumed=exact, interior=False, masked=True)


@cube(launch=True)
def sums(x: Array[f32], out: Array[f32], k: int):
    total = 0.0
    for j in range(k):
        total += x[ABSOLUTE_POS * k + j]
    out[ABSOLUTE_POS] = total


def test_one_launcher_follows_the_sizes_from_call_to_call(gpu):
    launcher, x, out = (
        cube(launch=True)(sums._function).forall(100),
        small_numbers(2000),
        gpu.empty(100),
    )
    with forcing(for_the_sizes) as chosen:
        for k in (3, 4, 3, 0, 20, 4):
            launcher(gpu.array(x), out, k)
            assert np.array_equal(out.numpy(), x[: 100 * k].reshape(100, k).sum(1))
    assert len(chosen) == len(set(chosen)) == 4


def test_sizes_that_keep_changing_soon_stop_compiling(interpreter):
    launcher, x = cube(launch=True)(sums._function).forall(100), small_numbers(4000)
    with forcing(for_the_sizes) as chosen:
        for k in range(40):
            launcher(interpreter.array(x), out := interpreter.empty(100), k)
            assert np.array_equal(out.numpy(), x[: 100 * k].reshape(100, k).sum(1))
    assert len(chosen) <= 16


@pytest.mark.only("cuda", "vulkan", "wgpu")
def test_a_choice_and_its_program_come_from_the_disk(client, tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CUBEPY_CACHE", raising=False)
    a, b = small_numbers(256, 200), small_numbers(200, 256)

    def run(k):
        launcher = cube(launch=True)(product._function).forall((256, 256))
        args = client.array(a[:, :k].copy()), client.array(b[:k]), (out := client.empty((256, 256)))
        launcher(*args)
        assert np.array_equal(out.numpy(), a[:, :k] @ b[:k])
        return str(launcher.explain(*args))

    first = [run(200), run(24)]
    monkeypatch.delattr(pipeline, "Passes")
    assert [run(200), run(24)] == first


def test_aligned_accesses_become_wide():
    text = dsl_mul.compile("ptx", {"n": 1 << 24}, rewrite=True).text
    assert text.count("ld.global.nc.v4") == 2 * text.count("st.global.v4") > 0


def test_an_export_gets_a_schedule_when_it_asks():
    values = {
        f"{name}.{key}": x for name in ("a", "b", "out") for key, x in [("ndim", 2), ("dtype", f32)]
    }
    as_written, scheduled = (
        product.compile("ptx", values, cube_dim=(16, 16), rewrite=rewrite).text
        for rewrite in (False, True)
    )
    assert "ld.shared" in scheduled and "ld.shared" not in as_written


@pytest.mark.parametrize("kernel", [dsl_mul, dsl_matvec, matvec_reassociated])
def test_schedules_need_no_more_of_a_device_than_the_kernel_does(kernel):
    client, x = cubepy.client("cpu"), cubepy.client("cpu").zeros(4)
    args = [x, x, client.zeros(4), *[4096] * (1 if kernel is dsl_mul else 2)]
    _, request = kernel._dispatcher.request(kernel.configure(64, 64, checked=False), args)
    modest = spirv_target([], max_units=256, shared_bytes=16384)
    plan = driver.compile_kernel(dataclasses.replace(request, target=modest)).program.plan
    assert plan.shared_bytes <= 16384


def test_units_that_take_a_lock_keep_a_thread_each(interpreter):
    @cube(launch=True)
    def in_turn(lock: Array[i32], out: Array[i32]):
        while cubepy.atomic_swap(lock, 0, 1):
            pass
        out[0] += i32(ABSOLUTE_POS)
        cubepy.atomic_swap(lock, 0, 0)

    args = interpreter.zeros(1, i32), interpreter.zeros(1, i32)
    assert "wait" in refusal(in_turn, (4096, 256), *args, rewrite="schedule")[0]


def test_a_kernel_for_one_unit_is_left_alone(interpreter):
    @cube(launch=True)
    def double(x: Array[f32]):
        x[0] = 2 * x[0]

    assert "the same" in refusal(double, (1, 1), interpreter.ones(1), rewrite="schedule")[0]


@pytest.mark.parametrize("step", ["choose", "apply"])
def test_a_kernel_runs_as_written_if_the_scheduler_fails(gpu, step):
    def pick(scheduler, sizes):
        if step == "choose":
            raise ZeroDivisionError("planted")
        return Schedule((Factors(32),), order=(5,))

    x, out = small_numbers(100, 3), gpu.empty(100)
    with forcing(pick), pytest.warns(RuntimeWarning, match="sums: the scheduler failed.*report"):
        cube(launch=True)(sums._function).forall(100)(gpu.array(x), out, 3)
    assert np.array_equal(out.numpy(), x.sum(1))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4096, 4096), (4096, 4096, 0), (4096, 1, 4096)])
def test_empty_and_thin_launches_get_a_choice(interpreter, m, n, k):
    args = (interpreter.empty(shape) for shape in [(m, k), (k, n), (m, n)])
    assert "predicted" in str(product.forall((n, m)).explain(*args))


def test_a_launch_that_may_compile_again_keeps_no_argument_alive(gpu):
    launcher, x = cube(launch=True)(sums._function).forall(100), gpu.zeros(2000)
    for k in (3, 20):
        launcher(x, gpu.empty(100), k)
    gpu.sync()
    memory = weakref.ref(x._memory)
    del x
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("extent", [(2**33,), (2**20, 2**20), (3, 2**31 + 5)])
def test_a_launch_of_billions_of_units_gets_a_schedule(interpreter, extent):
    args = (interpreter.empty((512, 512)) for _ in range(3))
    assert "schedule" in product.forall(extent).explain(*args).fired


def test_explain_names_the_sizes_that_were_compiled_in(interpreter):
    @cube(launch=True)
    def matvec(w: Array[f32], x: Array[f32], out: Array[f32]):
        out[ABSOLUTE_POS] = sum(w[ABSOLUTE_POS * len(x) + i] * x[i] for i in range(len(x)))

    arrays = (interpreter.empty(n) for n in (32 << 20, 32, 1 << 20))
    assert "compile for sizes: len(x) = 32" in str(matvec.forall(1 << 20).explain(*arrays))


@pytest.mark.only("wgpu", "vulkan")
def test_a_staged_loop_may_divide_in_64_bits(client):
    """NVIDIA's Vulkan driver has miscompiled this."""

    @cube(launch=True)
    def by_channel(x: Array[f32], out: Array[f32], batch: int):
        total = 0.0
        for i in range(batch * 1000):
            total += x[(i // 1000 * len(out) + ABSOLUTE_POS) * 1000 + i % 1000]
        out[ABSOLUTE_POS] = total

    x, out = np.random.default_rng(0).integers(-8, 9, (20, 500, 1000), "i1"), client.empty(500)
    args = client.array(x.ravel().astype("f4")), out, 20
    assert "stage loops" in by_channel.forall(500).explain(*args).fired
    by_channel.forall(500)(*args)
    assert out.numpy().tolist() == x.sum((0, 2)).tolist()


def test_a_schedule_is_never_too_large_to_compile():
    """The loops depend on no position, yet each unit at an edge needs its own masked copy."""

    @cube(launch=True)
    def kernel(x: Array[f32]):
        x[:2] = sum(pair * pair for pair in x.vectorized(2))

    request = kernel._dispatcher.request(kernel[1, 1], [cubepy.client("cpu").empty(4)])[1]
    function = driver.optimized(dataclasses.replace(request, target=ptx_target("sm_90")))
    assert function.grid.covers and len([*function.walk()]) < MOST_OPERATIONS
