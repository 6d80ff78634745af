"""The threads on which lazy operations run and wait, so that an event loop never has to."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from cubepy.support.locks import after_fork, new_lock

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

T = TypeVar("T")

WORKERS = 6  # each has a stream; with the default and the internal one, CUDA's 8 hardware queues
_POOLS = 4  # how deep jobs can wait for jobs; each pool starts on first use
_THREAD_NAME = "cubepy-operations"

_executors: dict[Any, ThreadPoolExecutor] = {}
_unfinished: set[Future[Any]] = set()
_this_thread = threading.local()
_lock = new_lock()
after_fork(_executors.clear)
after_fork(_unfinished.clear)


@functools.cache
def _future_class() -> Any:
    from concurrent.futures import Future  # it is slow to import

    class ObservedFuture(Future[Any]):
        """Tells `on_seen` when its result or its error is handed out."""

        def __init__(self, on_seen: Callable[[], None]) -> None:
            super().__init__()
            self._on_seen = on_seen

        def exception(self, timeout: float | None = None) -> BaseException | None:
            error = super().exception(timeout)
            self._on_seen()
            return error

        def result(self, timeout: float | None = None) -> Any:
            self.exception(timeout)
            return super().result()

    return ObservedFuture


def submit(job: Callable[[], T], on_seen: Callable[[], None], key: object = None) -> Future[T]:
    """Starts a job. Jobs with the same key run in order, and those with none side by side."""
    from concurrent.futures import ThreadPoolExecutor

    # A job may wait for one that it starts, so that one must not need a thread of the same pool.
    depth = getattr(_this_thread, "depth", 0)
    threads, key = (WORKERS, depth) if key is None else (1, key)
    future: Future[T] = _future_class()(on_seen)

    def run() -> None:
        _this_thread.depth = (depth + 1) % _POOLS
        if future.set_running_or_notify_cancel():
            try:
                result = job()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    with _lock:
        if key not in _executors:
            _executors[key] = ThreadPoolExecutor(threads, _THREAD_NAME)
        _executors[key].submit(run)
        _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    return future


def is_only_thread() -> bool:
    """Whether nothing else in the process could give a device more work."""
    me = threading.current_thread()
    others = [thread for thread in threading.enumerate() if thread is not me and thread.is_alive()]
    own_jobs = 1 if me.name.startswith(_THREAD_NAME) else 0
    return len(_unfinished) <= own_jobs and all(t.name.startswith(_THREAD_NAME) for t in others)
