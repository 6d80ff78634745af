"""Units as SIMD lanes, on this CPU and with the instructions of older ones."""

import dataclasses
import functools
import math
import re
import struct

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    CUBE_DIM,
    CUBE_POS,
    UNIT_POS,
    UNIT_POS_X,
    UNIT_POS_Y,
    UNIT_POS_Z,
    Array,
    Comptime,
    F,
    N,
    Tensor,
    cube,
    f16,
    f32,
    f64,
    i32,
    i64,
    local,
    shared,
    sync_cube,
    u8,
    u32,
)
from cubepy.codegen.llvm import toolchain
from cubepy.codegen.targets import cpu_target
from cubepy.compiler.driver import compile_kernel
from cubepy.ir.schedules import AS_WRITTEN, Choice
from cubepy.launch.dispatch import Dispatcher
from cubepy.runtime.cpu import client as cpu_client
from cubepy.schedule.cpu import as_written
from cubepy.schedule.cpu.scheduler import CpuScheduler
from tests.tools import run

MACHINES = {
    "sse4": "sse sse2 sse3 sse4.1 sse4.2 ssse3",
    "avx2": "avx avx2 f16c fma sse sse2 sse3 sse4.1 sse4.2 ssse3",
    "avx512": "avx avx2 avx512bw avx512dq avx512f avx512vl f16c fma sse4.1",
    "arm": "neon",
}
PLANE = 16


def target_of(machine):
    host, arch = cpu_target(), MACHINES[machine]
    fused = {"fma"} if {"fma", "neon"} & set(arch.split()) else set()
    return dataclasses.replace(host, arch=arch, features=host.features - {"fma"} | fused)


@functools.cache
def client_as(machine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_client, "cpu_target", lambda: target_of(machine))
        return cpu_client.open_device(0)


@pytest.fixture(params=["host", "sse4", "avx2"])
def cpu(request):
    if request.param == "host":
        return cubepy.client("cpu")
    if not set(MACHINES[request.param].split()) <= toolchain.host_features():
        pytest.skip(f"this CPU cannot run {request.param}")
    return client_as(request.param)


@pytest.fixture
def host():
    return cubepy.client("cpu")


def zeros(*shape):
    return np.zeros(shape, np.int32)


@cube(launch=True)
def collatz(out: Array[i32]):
    n, steps = ABSOLUTE_POS + 1, 0
    if n % 5 == 0:
        return
    while n != 1:
        if n % 2:
            n = 3 * n + 1
        else:
            n //= 2
        steps += 1
        if steps == 40:
            break
    out[ABSOLUTE_POS] = steps


def test_divergent_lanes_keep_their_own_values(cpu):
    def steps(n):
        path = [n]
        while path[-1] != 1 and len(path) <= 40:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        return len(path) - 1 if n % 5 else -1

    (out,) = run(cpu, collatz, zeros(111) - 1, count=3, dim=37)
    assert out.tolist() == [steps(n) for n in range(1, 112)]


@cube(launch=True)
def strided(x: Array[N], outs: Tensor[N], strides: Comptime[tuple], n: int):
    i = ABSOLUTE_POS
    if i < n and i % 7 != 3:
        for row, stride in cubepy.unroll(enumerate(strides)):
            at = i * stride if stride > 0 else len(x) - 1 + i * stride
            outs[row, at] = x[at]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
def test_strided_accesses_touch_only_their_items(cpu, dtype):
    strides, n = (1, 3, 9, -1, -2), 41
    x = (np.arange(9 * n) % 200 + 1).astype(dtype)
    _, outs = run(cpu, strided, x, np.zeros((5, x.size), dtype), strides, n, count=3, dim=16)
    for out, stride in zip(outs, strides, strict=True):
        at = [i * stride - (stride < 0) for i in range(n) if i % 7 != 3]
        expected = np.zeros_like(x)
        expected[at] = x[at]
        np.testing.assert_array_equal(out, expected)


@cube(launch=True)
def permute(x: Array[N], order: Array[i32], gathered: Array[N], scattered: Array[N]):
    if (i := ABSOLUTE_POS) < len(x):
        gathered[i] = x[order[i]]
        scattered[order[i]] = x[i]
        if order[i] == 5:
            gathered[len(x)] = x[i]


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_gathers_scatters_and_a_store_from_one_lane(cpu, dtype):
    x, order = np.arange(1, 54, dtype=dtype), np.random.default_rng(0).permutation(53).astype("i4")
    blank = np.zeros(54, dtype)
    *_, gathered, scattered = run(cpu, permute, x, order, blank, blank, count=2, dim=32)
    assert gathered.tolist() == [*x[order], *x[order == 5]]
    assert scattered[order].tolist() == x.tolist()


@cube(launch=True)
def divide(a: Array[u32], b: Array[u32], out: Tensor[u32], one: u32):
    i = ABSOLUTE_POS
    out[0, i], out[1, i] = divmod(a[i], b[i])
    out[2, i], out[3, i] = divmod(a[i], one)


def test_vector_division_is_exact(cpu):
    random = np.random.default_rng(0)
    b = np.maximum(random.integers(0, 2**32, 4096) >> random.integers(0, 32, 4096), 1)
    multiples = random.integers(0, 2**32, 4096) // b * b
    a = np.concatenate([multiples, multiples - 1, np.full(4096, -1)]).astype(np.uint32)
    b = np.tile(b, 3).astype(np.uint32)
    for one in (1, 49, 2**32 - 1):
        *_, out = run(cpu, divide, a, b, np.zeros((4, a.size), "u4"), one, count=192, dim=64)
        np.testing.assert_array_equal(out, [*divmod(a, b), *divmod(a, np.uint32(one))])


@cube(launch=True)
def across_barriers(out: Array[i32], rounds: int, size: Comptime[int]):
    mine, board = local(i32, size), shared(i32, CUBE_DIM)
    for j in range(size):
        mine[j] = UNIT_POS * j + CUBE_POS
    odd, step, value = UNIT_POS % 2 == 1, 1, i32(UNIT_POS)
    for turn in range(rounds):
        board[UNIT_POS] = value
        sync_cube()
        value = board[(UNIT_POS + step) % CUBE_DIM] + mine[(UNIT_POS + turn) % size]
        if turn % 2:
            sync_cube()
            step += 2
        else:
            value += i32(odd)
            sync_cube()
    out[ABSOLUTE_POS] = value + step


@pytest.mark.parametrize(("dim", "size"), [(5, 3), (50, 3), (64, 700)])
def test_values_and_local_arrays_live_across_barriers(host, dim, size):
    (out,) = run(host, across_barriers, zeros(2 * dim), 5, size, count=2, dim=dim)
    unit = np.arange(dim)
    for number, found in enumerate(out.reshape(2, dim)):
        value, step = unit, 1
        for turn in range(5):
            value = np.roll(value, -step) + unit * ((unit + turn) % size) + number
            value, step = (value, step + 2) if turn % 2 else (value + unit % 2, step)
        np.testing.assert_array_equal(found, value + step)


@cube(launch=True)
def places(out: Tensor[i32]):
    board = shared(i32, CUBE_DIM)
    board[UNIT_POS] = UNIT_POS_X + 100 * UNIT_POS_Y + 10000 * UNIT_POS_Z
    sync_cube()
    out[ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = board[CUBE_DIM - 1 - UNIT_POS]


@pytest.mark.parametrize("dim", [(3, 5, 2), (16, 3, 1), (8, 8, 2), (1, 20, 1)])
def test_cubes_of_any_shape(host, dim):
    z, y, x = np.indices(dim[::-1])
    expected = np.tile(np.flip(x + 100 * y + 10000 * z), (2, 3, 2))
    (out,) = run(host, places, zeros(*expected.shape), count=(2, 3, 2), dim=dim)
    np.testing.assert_array_equal(out, expected)


@cube(launch=True)
def plane_operations(x: Array[N], out: Tensor[N], ballots: Array[cubepy.u64]):
    i = UNIT_POS
    out[6, i] = cubepy.plane_shuffle_xor(x[i], 1)
    if i % 3:
        out[0, i] = cubepy.plane_sum(x[i])
        out[1, i] = cubepy.plane_min(x[i])
        out[2, i] = cubepy.plane_max(x[i])
        out[3, i] = cubepy.plane_inclusive_sum(x[i])
        out[4, i] = cubepy.plane_exclusive_sum(x[i])
        out[5, i] = cubepy.plane_broadcast(x[i], 1)
        ballots[i] = cubepy.plane_ballot(x[i] > 3)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_plane_operations_take_in_the_lanes_that_are_on(cpu, dtype):
    x = np.random.default_rng(1).integers(1, 9, 26).astype(dtype)
    if dtype is np.float32:
        x[22] = x[3] = np.nan  # the second is in a lane that is off
    _, out, ballots = run(
        cpu, plane_operations, x, np.zeros((7, 26), dtype), np.zeros(26, "u8"), dim=26
    )
    np.testing.assert_array_equal(out[6], x[np.arange(26) ^ 1])
    for first in (0, PLANE):
        on = [i for i in range(first, min(first + PLANE, 26)) if i % 3]
        own = x[on]
        rows = [
            own.sum(),
            own.min(),
            own.max(),
            own.cumsum(),
            [0, *own.cumsum()[:-1]],
            x[first + 1],
        ]
        np.testing.assert_array_equal(out[:6, on], np.broadcast_arrays(*rows))
        assert set(ballots[on]) == {sum(1 << i - first for i in on if x[i] > 3)}


@cube(launch=True)
def shared_atomics(x: Array[i32], out: Array[i32], tickets: Array[i32]):
    bins = shared(i32, 5)
    if UNIT_POS < 5:
        bins[UNIT_POS] = 0
    sync_cube()
    tickets[UNIT_POS] = cubepy.atomic_add(bins, x[UNIT_POS] % 3, 1)
    cubepy.atomic_max(bins, 3, x[UNIT_POS])
    cubepy.atomic_cas(bins, 4, UNIT_POS, UNIT_POS + 1)
    sync_cube()
    if UNIT_POS < 5:
        out[UNIT_POS] = bins[UNIT_POS]


def test_shared_atomics_see_one_another(host):
    x = np.random.default_rng(2).integers(0, 1000, 70, np.int32)
    _, out, tickets = run(host, shared_atomics, x, zeros(5), zeros(70), dim=70)
    assert out[:4].tolist() == [*np.bincount(x % 3), x.max()]
    assert out[4] >= 1
    for remainder in range(3):
        assert sorted(tickets[x % 3 == remainder]) == list(range(out[remainder]))


@cube(launch_unchecked=True, optimize=False)
def everything(x: Array[F], halves: Array[f16], wide: Array[i64], small: Array[u8], n: int):
    """What LLVM likes to turn into calls: fills, copies, 16-bit floats, rounding and division."""
    i, scratch = ABSOLUTE_POS, local(f32, 600)
    for j in range(600):
        scratch[j] = 0
    for j in range(n):
        small[j] = 0
        scratch[j] = x[j]
    h = halves[wide[i]] if i % 3 else halves[2 * i]
    halves[i] = h * h + f16(f64(x[i])) + f16(wide[i])
    x[i] = cubepy.fma(x[i], x[i], F(h)) % 3 + cubepy.floor(x[i]) + round(x[i]) + math.exp(x[i])
    wide[i] = wide[i] // n + wide[i] % i + i64(x[i]) + cubepy.mul_hi(wide[i], wide[i])
    small[i] = small[i] // small[i + 1] + cubepy.count_ones(small[i])
    cubepy.atomic_min(x, 0, F(scratch[small[i]]))
    cubepy.atomic_add(x, i, cubepy.plane_max(x[i]))
    cubepy.atomic_add(halves, i, h)
    cubepy.atomic_max(small, i, small[0])


def undefined_symbols(elf):
    (table,), (size, count) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<HH", elf, 58)
    sections = [struct.unpack_from("<IIQQQQI", elf, table + n * size) for n in range(count)]
    ((*_, start, length, names),) = (section for section in sections if section[1] == 2)
    symbols = struct.iter_unpack("<IBBHQQ", elf[start + 24 : start + length])
    text = elf[sections[names][4] :]
    return {text[name:].partition(b"\0")[0] for name, _, _, home, _, _ in symbols if not home}


@pytest.mark.parametrize(
    ("machine", "dtype"), [("sse4", "f4"), ("avx2", "f8"), ("avx512", "f4"), ("arm", "f8")]
)
def test_no_cpu_needs_a_library_call(host, machine, dtype, monkeypatch):
    requests, describe = [], Dispatcher.request

    def record(*args):
        requests.append((found := describe(*args))[1])
        return found

    monkeypatch.setattr(Dispatcher, "request", record)
    arrays = [np.ones(64, t) for t in (dtype, np.float16, np.int64, np.uint8)]
    everything.explain(1, 128, *map(host.array, arrays), 3)
    compiled = compile_kernel(
        dataclasses.replace(requests[0], target=target_of(machine), checked=False)
    )
    assert undefined_symbols(compiled.program.binary) == {b"malloc", b"free"}


@pytest.mark.parametrize(("dtype", "counter"), [("f4", "i4"), ("f8", "i4"), ("f8", "i8")])
def test_avx512_compresses_the_items_that_tickets_place(host, dtype, counter):
    @cube(launch=True)
    def keep(x: Array[F], kept: Array[F], count: Array[N]):
        if x[ABSOLUTE_POS] > 0:
            kept[cubepy.atomic_add(count, 0, 1)] = x[ABSOLUTE_POS]

    launcher, tensors = (
        keep.forall(64),
        [host.array(np.ones(64, t)) for t in (dtype, dtype, counter)],
    )
    request = launcher._dispatcher.request(launcher, tensors)[1]
    compiled = compile_kernel(dataclasses.replace(request, target=target_of("avx512")))
    used = set(re.findall(r"vector\.compress\.(\w+)", compiled.program.describe()))
    assert used == ({"v16i32"} if dtype == "f4" else set())  # LLVM's code for wider ones faults


def test_avx512_gives_a_loop_that_waits_twice_the_lanes(host, monkeypatch):
    @cube(launch=True)
    def halvings(x: Array[f32], out: Array[i32]):
        value, steps = x[ABSOLUTE_POS], 0
        while value > 1:
            value, steps = value / 2, steps + 1
        out[ABSOLUTE_POS] = steps

    in_planes = as_written._in_planes
    monkeypatch.setattr(
        as_written, "_in_planes", lambda f, _, notes: in_planes(f, target_of("avx512"), notes)
    )
    monkeypatch.setattr(CpuScheduler, "choose", lambda *_: Choice(AS_WRITTEN))
    x, out = np.arange(1, 102, dtype="f4"), np.zeros(101, "i4")
    launcher = halvings.forall(len(x), client=host)
    launcher(x, out)
    assert "32 units along X" in str(launcher.explain(x, out))
    assert out.tolist() == np.ceil(np.log2(x)).tolist()


def test_what_an_operand_was_made_from_need_not_outlive_a_barrier(host):
    @cube(launch=True)
    def after(x: Array[i32], rows: Array[i32], out: Array[i32], counts: Array[i32], n: int):
        trips = n if x[UNIT_POS] > 20 else 0
        first = i32(rows[UNIT_POS // 16] * 3 + 2)
        left = x[UNIT_POS] + 1
        right = left + 1
        sync_cube()
        total = 0
        for k in range(trips):
            total += x[k]
        for k in range(i32(n)):
            total += 100 * x[first + k]
        cubepy.atomic_add(counts, left, 1)
        cubepy.atomic_add(counts, right, 1)
        out[UNIT_POS] = total

    x, rows = np.arange(64, dtype="i4"), np.int32([3, 9, 1, 14])
    out, counts = np.zeros(64, "i4"), np.zeros(66, "i4")
    after.launch(host, 1, 64, x, rows, out, counts, 5)
    windows = (np.repeat(rows, 16) * 3 + 2)[:, None] + np.arange(5)
    assert out.tolist() == ((x > 20) * x[:5].sum() + 100 * windows.sum(1)).tolist()
    assert counts.tolist() == np.bincount([*x + 1, *x + 2]).tolist()
