"""Times work on any client beside its peers, in one way for all."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import cubepy

_GPU_BATCH_SECONDS = 0.04
_CPU_ROUND_SECONDS = 0.03  # long enough for sleeping threads to wake
_MAY_BE_THE_HOST = 100e-6  # seconds for one call


class Contender(NamedTuple):
    run: Callable[[], object]
    wait: Callable[[], object] = lambda: None  # until the device has done what `run` queued

    def finish(self) -> None:
        self.run()
        self.wait()


def _batch(contender: Contender, calls: int) -> float:
    contender.wait()
    start = time.perf_counter()
    for _ in range(calls):
        contender.run()
    contender.wait()
    return time.perf_counter() - start


def on_gpu(
    contenders: Mapping[str, Contender], rounds: int = 5, batch: float = _GPU_BATCH_SECONDS
) -> dict[str, float]:
    """Seconds for one call: the median over interleaved batches of calls, back to back.

    A batch takes about `batch` seconds, which hides the cost of its one wait. The data must be well
    past the caches. Where the host is slower, its time counts, and a note gives the device's.
    """
    calls = {}
    for name, contender in contenders.items():
        _batch(contender, 2)
        calls[name] = min(max(round(batch / (_batch(contender, 4) / 4)), 2), 2000)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(_batch(contender, calls[name]) / calls[name])
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        if seconds < _MAY_BE_THE_HOST:
            device = cubepy.bench(contenders[name].run, cold=False, seconds=0)
            if seconds > 1.15 * device:
                print(
                    f"note: {name} takes {seconds * 1e6:.1f} us; the device, {device}",
                    file=sys.stderr,
                )
    return medians


def _wait_until_idle() -> None:
    """A thread pool spins for a while after its work, which would slow whoever is timed next."""
    for _ in range(25):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.005:
            return


def on_cpu(contenders: Mapping[str, Contender], rounds: int = 10) -> dict[str, float]:
    """Seconds for one call: the least over interleaved rounds, since other work only adds time."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, contender in contenders.items():
            _wait_until_idle()
            timing = cubepy.bench(contender.finish, client="cpu", seconds=_CPU_ROUND_SECONDS)
            best[name] = min(best[name], timing.min)
    return best


def briefly_on_gpu(contender: Contender, seconds: float) -> float:
    """Seconds for one call: the median of three batches that take about `seconds` in all.

    It must have run once. A call that takes longer than that is timed only once.
    """
    once = _batch(contender, 1)
    if once > seconds:
        return once
    calls = 1
    for _ in range(2):  # a single call's time is mostly that of the wait
        calls = min(max(round(seconds / 3 / once), 1), 1000)
        once = _batch(contender, min(calls, 8)) / min(calls, 8)
    return statistics.median(_batch(contender, calls) / calls for _ in range(3))


def briefly_on_cpu(contender: Contender, seconds: float, clock: Callable[[], float]) -> float:
    """The least seconds for one call, over about `seconds` and at least two calls."""
    _wait_until_idle()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = clock()
        contender.finish()
        times.append(clock() - start)
    return min(times)
