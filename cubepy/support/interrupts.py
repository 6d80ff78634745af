"""Ways to keep state consistent when Ctrl-C, or any other signal handler, raises an exception.

Python runs a handler between any two bytecodes that it likes: after a C function has returned but
before its result is stored, or at the start of a `finally` block. So `try`/`finally` alone does not
protect a handle that a driver gives only once. Code that must survive this first orders its steps
so that each state in between is valid. These helpers are for where no such order exists.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Step = Callable[[], object]

_LONGEST_DEFERRAL = 0.4  # seconds


def atomically(*steps: Step) -> None:
    """Runs all of the steps or none. Each is a C function, or a `functools.partial` of one.

    The loop over them is in C too, so no bytecode runs in between, and hence no signal handler.
    """
    deque(map(operator.call, steps), maxlen=0)


def storing(owner: object, attribute: str, function: Callable[..., Any], *args: Any) -> Step:
    """A step for `atomically` that does `owner.attribute = function(*args)`, for a C function."""
    results = itertools.starmap(function, [args])
    return functools.partial(list, map(setattr, [owner], [attribute], results))


def with_cleanup(body: Callable[[], T], cleanup: Step) -> T:
    """`try: body() finally: cleanup()`, but an interrupted `cleanup` is run again.

    So `cleanup` must be safe to repeat, and to run when `body` has not begun.
    """
    try:
        result = body()
        cleanup()
    except BaseException:
        cleanup()
        raise
    return result


def to_completion(action: Step) -> None:
    """Calls `action`, which must be safe to repeat. If it is interrupted, it is called again."""
    try:
        action()
    except BaseException as error:
        if not isinstance(error, Exception):
            action()
        raise


def if_unlocked(lock: threading.RLock, body: Callable[[], bool]) -> bool:
    """`body()` with the lock held, or False at once if another thread holds it."""
    taken: list[bool] = []

    def locked() -> bool:
        taken.extend(map(lock.acquire, [False]))  # takes it and notes that in one C call
        return taken[0] and body()

    def release() -> None:
        if any(taken):
            atomically(taken.clear, lock.release)

    return with_cleanup(locked, release)


def with_value(variable: contextvars.ContextVar[Any], value: object, body: Callable[[], T]) -> T:
    """`body()` with the variable set. It runs in a copy of the context, so needs no reset."""
    context = contextvars.copy_context()
    context.run(variable.set, value)
    return context.run(body)


def with_ctrl_c_deferred(action: Step) -> None:
    """Calls `action`, and only then handles a Ctrl-C that came meanwhile.

    An action that has run for long may be endless, and is interrupted after all. Changing the
    handler takes microseconds, so this is not for the path of an ordinary launch.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        action()  # Python raises nothing for the signal here
        return
    arrived: list[tuple[Any, ...]] = []
    deadline = time.monotonic() + _LONGEST_DEFERRAL

    def defer(*details: Any) -> None:
        if time.monotonic() < deadline:
            arrived.append(details)
        else:
            handler(*details)

    def shielded() -> None:
        signal.signal(signal.SIGINT, defer)
        action()

    with_cleanup(shielded, lambda: signal.signal(signal.SIGINT, handler))
    if arrived:
        handler(*arrived[0])
