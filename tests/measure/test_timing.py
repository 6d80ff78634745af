import pickle
import time

import numpy as np
import pytest

import cubepy
from cubepy import LaunchError
from cubepy.measure.timing import duration
from tests.runtime.kernels import add_to, slowly_set


def trips(client):
    return {"debug": 300, "vulkan": 60_000, "wgpu": 60_000}.get(
        client.name.partition(":")[0], 500_000
    )


def test_more_work_takes_longer_on_the_device_that_ran_it(client):
    x = client.ones(64, np.int32)
    brief, long = (
        cubepy.bench(lambda n=n: slowly_set[1, 64](x, 1, n), seconds=0.05)
        for n in (1, trips(client))
    )
    assert 0 < 2 * brief.min < long.min
    assert long.min <= long == long.median <= long.max and len(long.samples) >= 3


def test_setup_runs_before_each_call_and_is_not_timed(client):
    x, order = client.zeros(4, np.int32), []

    def setup():
        order.append("setup")
        x.copy_from(0)
        time.sleep(0.03)

    timing = cubepy.bench(lambda: (order.append("fn"), add_to[1, 4](x, 1)), setup=setup, seconds=0)
    assert order == ["setup", "fn"] * (len(order) // 2) and x.numpy().tolist() == [1] * 4
    assert timing.min < 0.03


def test_work_on_another_stream_and_on_two_is_timed(client):
    x, y = client.ones(64, np.int32), client.ones(64, np.int32)
    first, second = (slowly_set.configure(1, 64, stream=client.stream()) for _ in range(2))
    brief = cubepy.bench(lambda: first(x, 1, 1), seconds=0.05)
    one = cubepy.bench(lambda: first(x, 1, trips(client)), seconds=0, cold=False)
    two = cubepy.bench(lambda: (first(x, 1, 1), second(y, 1, trips(client))), seconds=0)
    assert 2 * brief.min < min(one.min, two.min)


def test_a_function_that_launches_nothing_is_timed_on_the_client_named():
    assert cubepy.bench(lambda: time.sleep(0.002), client="cpu", seconds=0).min >= 0.002


def test_a_fault_is_raised(client):
    x = client.zeros(4, np.int32)
    with pytest.raises(IndexError):
        cubepy.bench(lambda: add_to[1, 5](x, 1))


def test_mistakes(client):
    x = client.zeros(4, np.int32)
    with pytest.raises(TypeError, match="needs a function"):
        cubepy.bench(add_to[1, 4](x, 1))
    with pytest.raises(ValueError, match="seconds"):
        cubepy.bench(lambda: None, seconds=float("nan"))
    with pytest.raises(LaunchError, match="graph"), client.graph():
        cubepy.bench(lambda: add_to[1, 4](x, 1), client=client)


def test_a_timing_is_a_float_that_says_more():
    timing = pickle.loads(pickle.dumps(cubepy.Timing([0.003, 0.001, 0.0015])))
    assert timing * 2 == 0.003 and f"{timing:.4f}" == "0.0015"
    assert repr(timing) == "1.50 ms (median of 3; 1.00 ms to 3.00 ms)"
    texts = [duration(seconds) for seconds in (0, 5e-7, 9.9996e-4, 0.09999, 1234)]
    assert texts == ["0.00 us", "0.50 us", "1.00 ms", "100 ms", "1234 s"]
