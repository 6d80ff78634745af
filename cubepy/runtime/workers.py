"""The threads on which operations run and wait, so that an event loop never has to."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from cubepy.support.locks import after_fork, new_lock

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

T = TypeVar("T")

WORKERS = 6  # with the default stream and one more, as many as CUDA can keep apart
_POOLS = 4  # how deep jobs can wait for jobs; each pool starts on first use
_THREAD_NAME = "cubepy-operations"

_executors: dict[Any, ThreadPoolExecutor] = {}
_unfinished: set[Future[Any]] = set()
_this_thread = threading.local()
_lock = new_lock()
after_fork(_executors.clear)
after_fork(_unfinished.clear)


def submit(job: Callable[[], T], lane: object = None) -> Future[T]:
    """Jobs of one lane run in order. Those of none run side by side."""
    from concurrent.futures import ThreadPoolExecutor

    # A job may wait for one that it starts, so that one must not need a thread of the same pool.
    depth = getattr(_this_thread, "depth", 0)
    workers, lane = (WORKERS, depth) if lane is None else (1, lane)

    def run() -> T:
        _this_thread.depth = (depth + 1) % _POOLS
        return job()

    with _lock:
        if lane not in _executors:
            _executors[lane] = ThreadPoolExecutor(workers, _THREAD_NAME)
        future = _executors[lane].submit(run)
        _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    return future


def is_only_thread() -> bool:
    """Whether nothing else in the process could give a device more work."""
    me = threading.current_thread()
    others = [thread for thread in threading.enumerate() if thread is not me and thread.is_alive()]
    return len(_unfinished) <= me.name.startswith(_THREAD_NAME) and all(
        thread.name.startswith(_THREAD_NAME) for thread in others
    )
