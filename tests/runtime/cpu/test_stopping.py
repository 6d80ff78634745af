"""Ctrl-C stops a kernel that runs too long on the CPU."""

import contextlib
import gc
import signal
import threading

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, CUBE_POS, UNIT_POS, Array, cube, shared, sync_cube, u32
from cubepy.runtime.cpu.pool import core_count


@cube(launch_unchecked=True)
def while_in_some_lanes(x: Array[u32], n: int):
    v = x[ABSOLUTE_POS]
    while v % 2 == 1 and n > 1:
        v += 2
    x[ABSOLUTE_POS] = v


@cube(launch=True)
def one_long_count(x: Array[u32], n: int):
    v = x[ABSOLUTE_POS]
    for _ in range(n):
        v = (v ^ v >> 3) * 5 + 1
    x[ABSOLUTE_POS] = v


@cube(launch=True)
def nest_of_constant_counts(x: Array[u32], n: int):
    v = x[ABSOLUTE_POS]
    if n > 1:
        for _ in range(10_000):
            for _ in range(10_000):
                for _ in range(10_000):
                    v = (v ^ v >> 3) * 5 + 1
    x[ABSOLUTE_POS] = v


@cube(launch=True)
def around_a_barrier(x: Array[u32], n: int):
    total = shared(u32, 64)
    total[UNIT_POS] = x[ABSOLUTE_POS]
    for _ in range(n):
        sync_cube()
        v = total[63 - UNIT_POS]
        sync_cube()
        total[UNIT_POS] = v * 5 + 1
    x[ABSOLUTE_POS] = total[UNIT_POS]


@cube(launch=True)
def only_the_last_cube(x: Array[u32], n: int):
    v = x[ABSOLUTE_POS]
    for _ in range(n if CUBE_POS == 999 else 3000):
        v = (v ^ v >> 3) * 5 + 1
    x[ABSOLUTE_POS] = v


@contextlib.contextmanager
def signal_after(seconds, handler):
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(seconds, signal.raise_signal, [signal.SIGINT])
    gc.disable()  # CPython ignores an exception that a signal raises in a weak reference's callback
    timer.start()
    try:
        yield
    finally:
        gc.enable()
        timer.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("kernel", "count"),
    [
        (while_in_some_lanes, 1),
        (while_in_some_lanes, 10_000),
        (one_long_count, 1),
        (nest_of_constant_counts, 1),
        (around_a_barrier, 2),
        (only_the_last_cube, 1000),
    ],
)
def test_an_endless_kernel_is_stopped_and_the_client_goes_on(kernel, count):
    client = cubepy.client("cpu")
    x, launch = client.arange(64 * count, u32), kernel[count, 64]
    launch(client.arange(64 * count, u32), 1)
    with signal_after(0.05, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        launch(x, 2**62)
    check_a_long_count(client, 100_003)


def check_a_long_count(client, trips):
    expected = 7
    for _ in range(trips):
        expected = ((expected ^ expected >> 3) * 5 + 1) % 2**32
    x = client.array(np.array([7], np.uint32))
    one_long_count[1, 1](x, trips)
    assert x.item() == expected


@pytest.mark.parametrize("trips", [-1, 0, 1, *(2**16 // n + k for n in (5, 6, 7) for k in (0, 1))])
def test_a_loop_in_strips_makes_every_trip(trips):
    check_a_long_count(cubepy.client("cpu"), trips)


@cube(launch=True)
def nest(out: Array[u32], rows: int, columns: int):
    v = u32(ABSOLUTE_POS)
    for i in range(rows):
        for j in range(1, 2 * columns + 1, 2):
            v = v * 3 + u32(i ^ j)
    out[ABSOLUTE_POS] = v


@pytest.mark.parametrize(("rows", "columns"), [(3, 3), (0, 2**40), (2, -5), (200, 90), (2, 20_000)])
def test_both_versions_of_a_nest_agree_with_python(rows, columns):
    out = np.zeros(20_000 if rows == 3 else 40, np.uint32)  # enough to use up the fuel
    expected = np.arange(len(out), dtype=np.uint32)
    for i in range(rows):
        for j in range(1, 2 * columns + 1, 2):
            expected = expected * np.uint32(3) + np.uint32(i ^ j)
    nest.forall(len(out), client="cpu")(out, rows, columns)
    assert out.tolist() == expected.tolist()


@cube(launch=True)
def until_told(flag: Array[u32], out: Array[u32]):
    while cubepy.atomic_load(flag, 0) == 0:
        pass
    out[ABSOLUTE_POS] = 1


def test_a_handler_that_does_not_raise_lets_the_kernel_go_on():
    flag, out = np.zeros(1, np.uint32), np.zeros(64 * core_count(), np.uint32)
    launch = until_told.forall(len(out), client="cpu")
    launch(flag + 1, out.copy())
    with signal_after(0.05, lambda *_: flag.fill(1)):
        launch(flag, out)
    assert out.all()
