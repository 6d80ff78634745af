import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, cube, i32, u32, wait_value, write_value
from tests.runtime.kernels import add_to, copy, slow_trips, slowly_set
from tests.tools import python


def test_a_read_on_another_stream_follows_the_write(client):
    x, out = client.zeros(4, i32), client.zeros(4, i32)
    first, second = client.stream(), client.stream(priority=-1)
    for value in (3, 4):
        with first:
            slowly_set[1, 4](x, value, slow_trips(client))
        with second:
            copy[1, 4](x, out)
        assert out.numpy().tolist() == [value] * 4


def test_a_write_on_another_stream_follows_the_reads(client):
    x, delay = client.full(4, 7, i32), client.zeros(1, i32)
    outs = [client.zeros(4, i32) for _ in range(2)]
    for out in outs:
        with client.stream():
            slowly_set[1, 1](delay, 1, slow_trips(client))
            copy[1, 4](x, out)
    with client.stream():
        add_to[1, 4](x, 1)
    assert [a.tolist() for a in client.read(x, *outs)] == [[8] * 4, [7] * 4, [7] * 4]


def test_a_launcher_keeps_to_its_stream_and_streams_nest(client):
    x, stream = client.zeros(2, i32), client.stream()
    launcher = add_to.configure(1, 2, stream=stream)
    with client.stream(), stream, stream:
        launcher(x, 1)
    launcher(x, 2)
    add_to.forall(2, stream=stream)(x, 4)
    add_to[1, 2](x, 8)
    assert x.numpy().tolist() == [15, 15]


def test_events_time_and_order_work(client):
    x, stream, other = client.zeros(1, i32), client.stream(), client.stream()
    with stream:
        slowly_set[1, 1](x, 1, 1)
        start = stream.record()
        slowly_set[1, 1](x, 5, slow_trips(client))
        end = stream.record()
    other.wait(end)
    other.sync()
    assert end.done()
    assert 0 < start.elapsed(end) < 30
    assert end.elapsed(start) < 0


def test_a_fault_belongs_to_its_stream(client):
    x, faulty, healthy = client.zeros(2, i32), client.stream(), client.stream()
    with faulty:
        add_to[1, 3](x, 1)
    healthy.sync()
    with pytest.raises(IndexError, match="index 2"):
        faulty.sync()
    with faulty:
        add_to[1, 3](x, 1)
    with pytest.raises(IndexError):
        x.numpy()
    with client.stream():
        add_to[1, 3](x, 1)
    client.stream()
    with pytest.raises(IndexError):
        client.sync()
    assert x.numpy().tolist() == [3, 3]


def test_dropped_streams_are_used_again(client):
    x = client.zeros(1, i32)
    before = len(client._queues)
    for _ in range(100):
        with client.stream() as stream:
            add_to[1, 1](x, 1)
        stream.sync()
    assert x.item() == 100
    assert len(client._queues) < before + 40


def test_a_batch_writes_32_and_64_bits(client):
    narrow, wide, stream = client.zeros(3, u32), client.zeros((2, 2), np.int64), client.stream()
    stream.batch_mem_op(
        [
            write_value(narrow, 0, 0xDEADBEEF),
            write_value(narrow, -1, 0xCAFEF00D, flags=1),
            write_value(wide.T, (0, 1), -(2**40)),
            wait_value(narrow, 0, 0xDEADBEEF, "=="),
            wait_value(narrow, 2, 1, "&"),
            wait_value(narrow, 1, 5, "nor"),
            wait_value(wide, 2, -(2**41)),
        ]
    )
    stream.sync()
    assert narrow.numpy().tolist() == [0xDEADBEEF, 0, 0xCAFEF00D]
    assert wide.numpy().tolist() == [[0, 0], [-(2**40), 0]]


def test_a_write_releases_a_waiting_stream(client):
    flag, x, y = client.zeros(1, u32), client.zeros(2, i32), client.zeros(2, i32)
    waiter, writer = client.stream(), client.stream()
    add_to[1, 2](x, 1)
    copy[1, 2](x, y)
    waiter.batch_mem_op([wait_value(flag, 0, 2)])
    with waiter:
        add_to[1, 2](x, 10)
        y.copy_from([100, 200])
        add_to[1, 2](y, 1)
    held = waiter.record()
    writer.batch_mem_op([write_value(flag, 0, 1)])
    writer.sync()
    assert not held.done()
    with client.stream():
        add_to[1, 2](x, 5)  # follows the held work, since it shares its tensor
    writer.batch_mem_op([write_value(flag, 0, 2)])
    assert [a.tolist() for a in client.read(x, y)] == [[16, 16], [101, 201]]


def test_two_streams_take_turns(client):
    flags, a, b = client.zeros(2, u32), client.stream(), client.stream()
    for turn in range(1, 4):
        a.batch_mem_op([wait_value(flags, 0, turn), write_value(flags, 1, turn)])
    for turn in range(1, 4):
        b.batch_mem_op([write_value(flags, 0, turn), wait_value(flags, 1, turn)])
    client.sync()
    assert flags.numpy().tolist() == [3, 3]


def test_a_kernel_or_another_thread_releases_a_stream(client):
    flag, x, waiter = client.zeros(1, i32), client.zeros(1, i32), client.stream()
    add_to[1, 1](x, 0)
    waiter.batch_mem_op([wait_value(flag, 0, 1)])
    add_to.configure(1, 1, stream=waiter)(x, 3)
    releaser = threading.Timer(0.02, lambda: add_to[1, 1](flag, 1))
    releaser.start()
    waiter.sync()
    releaser.join()
    assert x.item() == 3


@pytest.mark.without("debug")
def test_a_kernel_compiles_while_a_stream_waits(client):
    @cube(launch=True)
    def release(flag: Array[i32]):
        flag[ABSOLUTE_POS] = 1

    flag, waiter = client.zeros(1, i32), client.stream()
    waiter.batch_mem_op([wait_value(flag, 0, 1)])
    release[1, 1](flag)
    waiter.sync()
    flag.copy_from(0)
    client.sync()
    waiter.batch_mem_op([wait_value(flag, 0, 1)])
    release[1, 2](client.zeros(2, i32))  # each dim compiles afresh
    release.forall(1)(flag)
    waiter.sync()
    assert flag.item() == 1


NEVER_RELEASED = """
import cubepy
client = cubepy.client()
flag, stream = client.zeros(1, cubepy.u32), client.stream()
stream.batch_mem_op([cubepy.wait_value(flag, 0, 1)])
if not client.name.startswith("cuda"):
    try:
        stream.sync()
    except cubepy.DeviceError as error:
        print(error)
"""


@pytest.mark.only("cuda", "vulkan", "wgpu")
def test_a_wait_that_nothing_ends_does_not_hang(client):
    done = python("-c", NEVER_RELEASED, CUBEPY_DEVICE=client.name)
    assert (done.returncode, done.stderr) == (0, "")
    assert client.name.startswith("cuda") or "nothing is left to write" in done.stdout


def test_bad_memory_operations(client):
    flag, stream = client.zeros(2, u32), client.stream()
    for error, words, attempt in [
        (TypeError, "integers", lambda: write_value(client.zeros(1), 0, 1)),
        (TypeError, "cubepy tensor", lambda: write_value(np.zeros(1, np.uint32), 0, 1)),
        (IndexError, "out of bounds", lambda: write_value(flag, 2, 1)),
        (IndexError, "one item", lambda: write_value(flag, slice(None), 1)),
        (ValueError, "does not fit", lambda: write_value(flag, 0, 2**32)),
        (ValueError, "op must be", lambda: wait_value(flag, 0, 1, "<")),
        (ValueError, "flags", lambda: wait_value(flag, 0, 1, flags=64)),
        (ValueError, "limit of 255", lambda: stream.batch_mem_op([write_value(flag, 0, 1)] * 256)),
        (TypeError, "item 0", lambda: stream.batch_mem_op([3])),
        (TypeError, "an event", lambda: stream.wait(stream)),
        (TypeError, "priority", lambda: client.stream("high")),
    ]:
        with pytest.raises(error, match=words) as caught:
            attempt()
        assert isinstance(caught.value, cubepy.LaunchError)


@pytest.mark.without("debug")
def test_threads_mix_every_kind_of_work(client):
    shared = client.full(4, 3, i32)

    def by_copy(x):
        copy[1, 4](x, moved := client.empty(4, i32))
        add_to[1, 4](moved, 1)
        return moved

    def by_operation(x):
        return add_to[1, 4].defer(x, 1).schedule().result()[0]

    def by_graph(x):
        with client.graph() as graph:
            add_to[1, 4](x, 1)
        graph.replay()
        return x

    def behind_a_wait(x):
        flag, waiter = client.zeros(1, u32), client.stream()
        waiter.batch_mem_op([wait_value(flag, 0, 1)])
        add_to.configure(1, 4, stream=waiter)(x, 1)
        client.stream().batch_mem_op([write_value(flag, 0, 1)])
        return x

    def through_the_host(x):
        copy[1, 4](shared, three := np.zeros(4, np.int32))
        return x.copy_from(x.numpy() + three - 2)

    def work(seed):
        choose, x = random.Random(seed).choice, client.zeros(4, i32)
        streams = [client.default_stream, client.stream(), client.stream()]
        for _ in range(40):
            with choose(streams):
                x = choose([by_copy, by_operation, by_graph, behind_a_wait, through_the_host])(x)
        return x.numpy().tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [[40] * 4] * 4


@pytest.mark.only("wgpu")
def test_ctrl_c_during_a_read_is_raised_and_the_client_goes_on(client, monkeypatch):
    from cubepy.runtime.wgpu import native

    class InterruptedOnce(dict):
        def get(self, key):
            self.get = super().get
            raise KeyboardInterrupt

    x = client.arange(3)
    monkeypatch.setattr(native, "_mappings", InterruptedOnce())
    with pytest.raises(KeyboardInterrupt):
        x.numpy()
    assert x.tolist() == [0, 1, 2]
