"""Reports the errors that nothing waited for, and makes the process fail because of them.

A kernel's fault is raised by a wait or a read, and a scheduled operation's error by its future.
A program may end without either. The error is then printed, and the exit status is not 0.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import traceback
import weakref
from typing import TYPE_CHECKING, Any

from cubepy.support.locks import after_fork

if TYPE_CHECKING:
    from cubepy.runtime.client import Client

_clients: list[Client] = []
_outcomes: weakref.WeakSet[Outcome] = weakref.WeakSet()
_reported: list[str] = []  # the headings of the errors that this process has printed
_finalizers: list[object] = []  # the one that multiprocessing has been given, if any
_LAST_FINALIZER = -100  # multiprocessing's own, which flush its queues, have higher priorities


def _report(what: str, details: object) -> None:
    _reported.append(what)
    with contextlib.suppress(OSError, ValueError):  # stderr may be closed
        print(f"cubepy: {what}:\n{details}", file=sys.stderr, flush=True)


class Outcome:
    """Whether a scheduled operation has failed, and whether anything has seen its error.

    The operation and its futures share one. Once they are all dropped, nothing ever can see it.
    """

    def __init__(self) -> None:
        self.is_seen = False
        self._traceback = ""  # as text: the error itself refers to the operation, by its frames

    def see(self) -> None:
        self.is_seen = True

    def fail(self, error: BaseException) -> None:
        self._traceback = "".join(traceback.format_exception(error)).rstrip()
        _outcomes.add(self)
        check_at_exit()

    def report_if_unseen(self) -> None:
        if self._traceback and not self.is_seen:
            self.is_seen = True
            _report("a scheduled operation failed, and nothing read its result", self._traceback)

    __del__ = report_if_unseen


def check_at_exit(client: Client | None = None) -> None:
    """Has the client's streams, and all scheduled operations, checked when the process ends."""
    if client is not None:
        _clients.append(client)
    if _is_forked_worker():
        _add_finalizer()


def report_all() -> bool:
    """Waits for the devices, and prints every error that nothing has raised.

    It returns whether any has been printed since the last call. The caller must then fail.
    """
    for client in _clients.copy():
        for error in client._unraised_errors():
            _report("a launch failed, and nothing read its results", error)
    for outcome in list(_outcomes):
        outcome.report_if_unseen()
    has_failed = bool(_reported)
    _reported.clear()
    return has_failed


class _FailsLastFlush:
    """Stands in for `sys.stderr`, to change the exit status to 120.

    An `atexit` function cannot set the status, and `os._exit` would skip the other such functions
    and leave the program's files unflushed. But Python documents that it exits with 120 if it
    cannot flush its standard streams at the very end, and for stderr it prints nothing more.
    """

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a launch failed")


@atexit.register  # on import, so that it runs after the functions that the program registers
def _at_exit() -> None:
    if not _finalizers and report_all():  # a forked worker may run this too, ahead of its finalizer
        sys.stderr = _FailsLastFlush(sys.stderr)


# A child that multiprocessing has forked ends with `os._exit`, after multiprocessing's finalizers.


def _is_forked_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return False
    return multiprocessing.get_start_method(allow_none=True) in ("fork", "forkserver")


def _add_finalizer(*_: object) -> None:
    from multiprocessing import util

    if not _finalizers:
        _finalizers.append(util.Finalize(None, _at_worker_exit, exitpriority=_LAST_FINALIZER))


def _at_worker_exit() -> None:
    threading._shutdown()  # type: ignore[attr-defined]  # multiprocessing would do this next
    if not report_all():
        return
    error = sys.exception()
    if error is None or (isinstance(error, SystemExit) and not error.code):  # else it fails anyway
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)


def _in_forked_child() -> None:
    for outcome in list(_outcomes):
        outcome.is_seen = True  # it is the parent's to report
    _reported.clear()
    _finalizers.clear()
    # A worker drops the finalizers that it inherits, and then calls what is registered so.
    if _clients and (util := sys.modules.get("multiprocessing.util")):
        util.register_after_fork(_add_finalizer, _add_finalizer)


after_fork(_in_forked_child)
