"""Locks that a forked child finds free, whichever of the parent's threads held them."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    """A reentrant lock, which is released in a forked child if another thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def new_lock_against_fork() -> threading.RLock:
    """A lock that `fork` waits for, since a child could not use what it guards half changed."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def after_fork(action: Callable[[], object]) -> None:
    """Has `action` called in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _release_all() -> None:
    for lock in list(_locks):
        if not lock._is_owned():
            lock._at_fork_reinit()


after_fork(_release_all)
