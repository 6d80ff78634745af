"""`cubepy.bench`: how long work takes on its device."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, LaunchError, OutOfMemoryError
from cubepy.runtime import devices, waiting, watching
from cubepy.runtime.client import Client
from cubepy.runtime.queues import Queue, Work

_PAST_THE_CACHES = 256 << 20  # bytes
_MOST_CLEARS = 32  # of the scratch memory, ahead of one sample
_SHORTEST_BATCH = 200e-6  # seconds; it hides the cost of reading the clock
_MOST_BATCHED = 100
_MOST_SAMPLES = 1000


def duration(seconds: float) -> str:
    """To three digits, in the unit that suits."""
    units = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"))
    scale, unit = next((pair for pair in units if seconds >= 0.9995 * pair[0]), units[-1])
    value = seconds / scale
    return f"{value:.{2 - (value >= 9.995) - (value >= 99.95)}f} {unit}"


class Timing(float):
    """What `bench` gives: the median seconds of one call, as a float, with its samples."""

    samples: tuple[float, ...]

    def __new__(cls, samples: Iterable[float]) -> Self:
        kept = tuple(samples)
        self = super().__new__(cls, np.median(kept))
        self.samples = kept
        return self

    def __getnewargs__(self) -> tuple[Any]:
        return (self.samples,)

    @property
    def median(self) -> float:
        return float(self)

    @property
    def mean(self) -> float:
        return math.fsum(self.samples) / len(self.samples)

    @property
    def min(self) -> float:
        return min(self.samples)

    @property
    def max(self) -> float:
        return max(self.samples)

    def __repr__(self) -> str:
        spread = f"{duration(self.min)} to {duration(self.max)}"
        return f"{duration(self)} (median of {len(self.samples)}; {spread})"


def bench(
    fn: Callable[[], object],
    *,
    setup: Callable[[], object] | None = None,
    cold: bool = True,
    seconds: float = 0.1,
    client: Client | str | None = None,
) -> Timing:
    """Calls `fn` for about `seconds`, and gives the time that its device takes for one call.

    The first call compiles, and is not counted. `setup` runs before each call, untimed. With
    `cold`, a GPU's caches are emptied before each call. The device is the one that `fn` launches
    on; if it launches no cubepy kernel, it is `client`, or else the default.
    """
    if not callable(fn) or not (setup is None or callable(setup)):
        wrong = setup if callable(fn) else fn
        raise ArgumentTypeError(
            f"bench() needs a function to call, as in bench(lambda: kernel[4, 64](x)), "
            f"not {type(wrong).__name__}"
        )
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise ArgumentValueError(f"seconds must be a number of 0 or more, not {seconds!r}")
    named = None if client is None else devices.as_client(client)
    if setup:
        setup()
    with watching.watch(used := _Queues()):
        fn()
    queues = [queue for queue in used.found if named in (None, queue.client)]
    queues = queues or [(named or devices.client())._current.get()]
    return Timing(Stopwatch(queues, cold).samples(fn, setup, seconds, 3))


class _Queues(watching.Watcher):
    """Notes which queues get launches."""

    def __init__(self) -> None:
        self.found: dict[Queue, None] = {}

    def launching(self, queue: Queue, launched: watching.Launched, work: Work) -> Work:
        self.found[queue] = None
        return work


class Stopwatch:
    """Times work on one queue by the device's clock, and work on several by the host's.

    An idle GPU would wait for the host between a sample's two marks, and so time the host. Before
    each sample it therefore clears some scratch memory, for as long as the host needs to queue the
    sample. That also evicts its caches, so a warm sample calls the function once more first.
    """

    def __init__(self, queues: Sequence[Queue], cold: bool) -> None:
        if any(map(watching.is_recording, queues)):
            raise LaunchError("nothing runs while a graph is recorded, so nothing can be timed")
        self._queues, self._client = queues, queues[0].client
        self._finish()
        self._scratch = self._new_scratch()
        self._cold = cold and self._scratch is not None
        self._clearing = 0.0  # seconds that one clear takes
        if self._scratch:
            self._clear(2)
            start = self._mark()
            self._clear(2)
            end = self._mark()
            self._finish()
            self._clearing = max(self._between(start, end) / 2, 1e-6)

    def _new_scratch(self) -> Any:
        properties = self._client.properties
        if not properties.is_gpu:
            return None
        size = min(_PAST_THE_CACHES, properties.max_tensor_bytes)
        try:
            return self._client.empty(size, np.uint8)._memory
        except OutOfMemoryError:
            return None

    def _clear(self, times: int) -> None:
        for _ in range(times):
            self._queues[0].submit(lambda: self._client._clear(self._scratch), (), [self._scratch])

    def _finish(self) -> None:
        for queue in self._queues:
            waiting.finish(queue)

    def _mark(self) -> Any:
        if len(self._queues) == 1:
            return self._queues[0].mark("time")
        self._finish()
        return time.perf_counter()

    def _between(self, start: Any, end: Any) -> float:
        if isinstance(start, float):
            return float(end - start)
        return self._client._elapsed(start.mark, end.mark)

    def samples(self, fn: Work, setup: Work | None, seconds: float, fewest: int) -> list[float]:
        """Seconds for one call of `fn`, which has been called before."""
        deadline, calls, clears = time.perf_counter() + seconds, 1, int(self._cold)
        found, host, whole = self._round(fn, setup, 1, calls, clears)
        if whole < seconds:  # the first sample only plans the others
            if not (setup or self._cold):
                calls = min(math.ceil(_SHORTEST_BATCH / max(found[0], 1e-9)), _MOST_BATCHED)
            if self._scratch:
                clears = min(math.ceil(1.5 * host * calls / self._clearing), _MOST_CLEARS)
            found, whole = [], whole * calls + clears * self._clearing
        while True:
            affordable = int((deadline - time.perf_counter()) / whole)
            if (count := min(max(affordable, fewest - len(found)), _MOST_SAMPLES - len(found))) < 1:
                return found
            more, _, took = self._round(fn, setup, count, calls, clears)
            found, whole = found + more, took / count

    def _round(
        self, fn: Work, setup: Work | None, count: int, calls: int, clears: int
    ) -> tuple[list[float], float, float]:
        """Gives `count` samples, the seconds that it took to queue them, and the seconds in all."""
        prepare, marks, began = setup or (lambda: None), [], time.perf_counter()
        for _ in range(count):
            prepare()
            self._clear(clears)
            if clears and not self._cold:
                fn()
                prepare()
            start = self._mark()
            for _ in range(calls):
                fn()
            marks.append((start, self._mark()))
        queued = time.perf_counter()
        self._finish()
        done = time.perf_counter()
        return [self._between(*pair) / calls for pair in marks], queued - began, done - began
