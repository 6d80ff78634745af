"""Lets profiles and benchmarks see launches, at no cost to a launch while nothing watches.

Each launch function is generated in two versions, of which one tells the watchers. While there are
watchers, the function's `__code__` is that version's.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from cubepy.support.locks import new_lock

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.queues import Queue, Work
    from cubepy.runtime.tensor import Tensor


class Launched(NamedTuple):
    name: str
    cubes: tuple[int, ...] = ()
    read: tuple[Tensor[Any], ...] = ()
    written: tuple[Tensor[Any], ...] = ()
    origin: object = None  # the request that its code was compiled for


class Watcher:
    """A subclass overrides the events that it wants."""

    observes = True  # if not, it only has launches look for recorders

    def asked(self, launched: Launched) -> None:
        """A launch has been made, which may only be recorded into a graph."""

    def launching(self, queue: Queue, launched: Launched, work: Work) -> Work:
        """Gives the work to submit in the place of `work`."""
        return work

    def prepared(self, what: str, name: str, client: Client, start: float, end: float) -> None:
        """The host has compiled or tuned a kernel."""


_watchers: list[Watcher] = []
observers: list[Watcher] = []  # those that want the events of launches
_codes: weakref.WeakKeyDictionary[Any, tuple[CodeType, CodeType]] = weakref.WeakKeyDictionary()
_lock = new_lock()
_hidden = ContextVar("hidden", default=False)


def pair(plain: Callable[..., None], watched: Callable[..., None]) -> None:
    """Makes `plain` run the code of `watched` while there are watchers. They share globals."""
    with _lock:
        codes = _codes[plain] = plain.__code__, watched.__code__
        plain.__code__ = codes[bool(_watchers)]


def _swap() -> None:
    for function, codes in list(_codes.items()):
        function.__code__ = codes[bool(_watchers)]


@contextmanager
def watch(watcher: Watcher) -> Iterator[None]:
    """Within the block, the watcher sees the launches of every thread."""
    with _lock:
        _watchers.append(watcher)
        observers[:] = [x for x in _watchers if x.observes]
        _swap()
    try:
        yield
    finally:
        with _lock:
            _watchers.remove(watcher)
            observers[:] = [x for x in _watchers if x.observes]
            _swap()


def is_preparing() -> bool:
    """Whether this is inside `preparing`: a kernel is being compiled or tuned."""
    return _hidden.get()


def watched(queue: Queue, launched: Launched, work: Work) -> Work:
    """Tells the watchers of a launch, and gives its work as they have wrapped it."""
    for watcher in () if _hidden.get() else observers.copy():
        watcher.asked(launched)
        if not is_recording(queue):
            work = watcher.launching(queue, launched, work)
    return work


def is_recording(queue: Queue) -> bool:
    """Whether its work goes into a graph, cubepy's or another library's, and does not run."""
    return queue.recording or queue.client._is_capturing(queue)


@contextmanager
def preparing(what: str, name: str, client: Client) -> Iterator[None]:
    """Watchers get the time that the block takes, and see nothing of what it does."""
    start, token = time.perf_counter(), _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)
        for watcher in () if _hidden.get() else _watchers.copy():
            watcher.prepared(what, name, client, start, time.perf_counter())
