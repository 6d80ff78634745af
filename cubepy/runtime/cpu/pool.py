"""Runs a kernel's cubes on all cores, with native threads that never touch the interpreter.

`pool.ll` is their code. CPython's own C functions for threads and locks make it portable.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
import threading
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from cubepy.errors import DeviceError
from cubepy.runtime.cpu import calling
from cubepy.runtime.cpu.jit import Library, immortal, python_functions
from cubepy.support.arithmetic import round_up
from cubepy.support.locks import after_fork

# `LaunchPlan.cost` times cubes, below which one thread is done before the others could help.
WORTH_THREADS = 1 << 20
MOST_THREADS = 1024
CHUNKS = 32  # in each thread's share of the cubes, so that those who finish early can take some

_LINE = 128  # bytes of each of pool.ll's records
_HEADER_LINES = 4
_FROM_CALLING = ("poll_for_stop", "is_stopped", "end_launch", "nanoseconds")
_PAUSES = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "amd64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.isb(i32 15)",
    "arm64": "call void @llvm.aarch64.isb(i32 15)",
}
_POINTER, _NUMBER = ctypes.c_void_p, ctypes.c_int64


def core_count() -> int:
    """The threads that a launch uses: CUBEPY_THREADS, or the cores that this process may have."""
    if text := os.environ.get("CUBEPY_THREADS"):
        if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MOST_THREADS):
            raise DeviceError(f"CUBEPY_THREADS must be from 1 to {MOST_THREADS}, not {text!r}")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _container_limit(), MOST_THREADS)


def _container_limit() -> int:
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_bytes().split())
        return max(math.ceil(quota / period), 1)
    except (OSError, ValueError):  # the quota is "max" where there is none
        return MOST_THREADS


@functools.cache
def _library() -> Library:
    text = resources.files(__package__).joinpath("pool.ll").read_text("utf-8")
    text = text.replace("; PAUSE", _PAUSES.get(platform.machine().lower(), ""))
    imports = python_functions(
        "PyThread_allocate_lock",
        "PyThread_acquire_lock",
        "PyThread_acquire_lock_timed",
        "PyThread_release_lock",
        "PyThread_start_new_thread",
        "PyEval_SaveThread",
        "PyEval_RestoreThread",
    )
    imports |= {name: calling.library().address(name) for name in _FROM_CALLING}
    # Workers outlive the interpreter, and so must their code and their memory.
    return immortal(Library.from_text(text, imports))


class Pool:
    """`run` may be called from any thread, and in a forked child. The first call starts workers."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or core_count()
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._starting = threading.Lock()
        self._launch: Callable[[int, bytes, int, int], None] | None = None

    def _start(self) -> Callable[[int, bytes, int, int], None]:
        with self._starting:
            if self._launch is None:
                library, size = _library(), (_HEADER_LINES + self.threads + 1) * _LINE
                address = ctypes.addressof(immortal(ctypes.create_string_buffer(size)))
                state = round_up(address, _LINE)
                # CPython reads its settings to start a thread, so that call keeps the GIL.
                start = ctypes.PYFUNCTYPE(ctypes.c_bool, _POINTER, _NUMBER)
                if not start(library.address("start"))(state, self.threads):
                    raise MemoryError("cannot make the locks of the CPU's threads")
                # So does this, which then releases the GIL itself, so that it can raise.
                types = _POINTER, _POINTER, ctypes.c_char_p, _NUMBER, _NUMBER
                launch = ctypes.PYFUNCTYPE(None, *types)
                self._launch = functools.partial(launch(library.address("launch")), state)
            return self._launch

    def run(self, kernel: int, arguments: bytes, cubes: int, chunks: int = CHUNKS) -> None:
        """Calls `kernel(arguments, first, last)` on ranges that cover the cubes, with no GIL."""
        (self._launch or self._start())(kernel, arguments, cubes, chunks)
