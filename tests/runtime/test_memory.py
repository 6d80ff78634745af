import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cubepy import i32, u32, wait_value, write_value
from cubepy.errors import OutOfMemoryError
from cubepy.runtime.memory import size_class
from tests.runtime.kernels import add_to, copy, slow_trips, slowly_set
from tests.tools import python


def test_size_classes_waste_little():
    for size in np.unique(np.geomspace(1, 2**40, 2000).astype(int)).tolist():
        assert size <= size_class(size) <= max(size * 1.125, size + 511)


def test_a_freed_block_is_used_again_until_the_cache_is_emptied(client):
    gc.collect()
    before = client.memory_usage().used
    address = (tensor := client.zeros(100_000))._address
    assert client.memory_usage().used >= before + 400_000
    del tensor
    assert client.memory_usage().used == before
    assert client.empty(99_999)._address == address
    client.empty_cache()
    assert client.memory_usage() == (before, 0)


def test_a_block_with_queued_work_goes_to_no_other_stream(client):
    flag, held = client.zeros(1, u32), client.stream()
    source, out = client.full(1234, 7, i32), client.zeros(1234, i32)
    copy[1, 2](out, client.zeros(2, i32))
    held.batch_mem_op([wait_value(flag, 0, 1)])
    with held:
        copy[1, 2](source, out)
    address = source._address
    del source
    other = client.zeros(1234, i32)
    client.stream().batch_mem_op([write_value(flag, 0, 1)])
    assert other._address != address
    assert out.numpy()[:2].tolist() == [7, 7]


def test_a_block_that_its_stream_takes_back_stays_in_order(client):
    with client.stream():
        slowly_set[1, 2](client.zeros(777, i32), 1, slow_trips(client))
        again = client.empty(777, i32)
    again.copy_from(5)
    client.sync()
    assert (again.numpy() == 5).all()


def test_out_of_memory_frees_the_cache_and_tries_again(client, monkeypatch):
    client.empty_cache()
    plain, room = client._new_block, client.memory_usage().used + (3 << 20)

    def within_room(size):
        if client._pool.reserved + size > room:
            raise OutOfMemoryError
        return plain(size)

    monkeypatch.setattr(client, "_new_block", within_room)
    client.zeros(2 << 20, np.uint8)
    kept = client.zeros(5 << 19, np.uint8)
    with pytest.raises(MemoryError, match="cannot allocate 2,097,152 bytes"):
        client.empty(2 << 20, np.uint8)
    assert not kept.numpy().any()


@pytest.mark.only("cuda")
def test_a_full_device_is_an_error_that_passes(client):
    with pytest.raises(MemoryError, match="out of memory"):
        client.empty(client.properties.max_tensor_bytes, np.uint8)
    assert client.ones(1).item() == 1


def cycles(client, seed, count):
    """Threads with an odd seed have their own stream, and the others share the default one."""
    sizes = np.random.default_rng(seed).integers(1, 2000, count).tolist()
    with client.stream() if seed % 2 else client.default_stream:
        for n, size in enumerate(sizes):
            x = client.zeros(size, i32)
            add_to[1, 1](x, n)
            if n % 50 == 0:
                assert x.numpy().sum() == n


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


@pytest.mark.without("debug")
@pytest.mark.parametrize("total", [4000, pytest.param(100_000, marks=pytest.mark.large)])
def test_a_soak_over_eight_threads_leaves_memory_flat(client, total):
    def soak(count):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda seed: cycles(client, seed, count // 8), range(8)))
        client.sync()
        gc.collect()
        return client.memory_usage(), resident_bytes()

    (used, cached), host = soak(total // 4)
    after, host_after = soak(total)
    assert after.used - used < 1 << 16
    assert after.cached - cached < 4 << 20
    assert host_after - host < 48 << 20


@pytest.mark.without("debug")
def test_each_thread_gets_the_faults_of_its_own_numpy_launches(client):
    def attempt(length):
        try:
            add_to.launch(client, 1, 2, x := np.zeros(length, np.int32), 1)
        except IndexError:
            return None
        return x.tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(attempt, [1, 2] * 40)) == [None, [1, 1]] * 40


LIFE = """
import os, sys, threading, warnings
import numpy as np
import cubepy
from cubepy import i32, ops
from tests.runtime.kernels import add_to, slow_trips, slowly_set

warnings.simplefilter("ignore", DeprecationWarning)
client = cubepy.client()
x = client.zeros(2, i32)
add_to[1, 2].defer(x, 1).schedule().result()

def busy():
    y = client.zeros(2, i32)
    while not stop.is_set():
        add_to[1, 2](y, 1)

stop = threading.Event()
(thread := threading.Thread(target=busy)).start()
if not (child := os.fork()):
    lazy = add_to[1, 1].defer(x, 1)
    for attempt in (lambda: add_to[1, 2](x, 1), lambda: lazy.schedule().result(), x.numpy):
        try:
            result = attempt()
        except cubepy.DeviceError as error:
            result = "spawn" if "spawn" in str(error) else error
            print(result)
    print("child", result)
    sys.exit()
print("status", os.waitpid(child, 0)[1])
stop.set(), thread.join()

with client.stream():
    slowly_set[1, 2](x, 1, slow_trips(client))
    add_to[1, 3](x, 1)
"""


@pytest.mark.without("debug")
def test_a_fork_and_an_exit_with_work_in_flight(client):
    done = python("-c", LIFE, CUBEPY_DEVICE=client.name)
    child = "child [3 2]\n" if client.name.startswith("cpu") else "spawn\n" * 3 + "child spawn\n"
    assert (done.returncode, done.stdout) == (120, child + "status 0\n"), done.stderr
    assert done.stderr.count("index 2 is out of bounds") == 1
    assert "Traceback" not in done.stderr
