"""Runs a kernel's cubes on all cores. Workers claim chunks of cubes in native code."""

from __future__ import annotations

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

from cubepy.runtime.cpu.jit import Library

_CLAIM = """
define void @claim(ptr %kernel, ptr %arguments, ptr %next, i64 %total, i64 %chunk) {
  br label %again
again:
  %first = atomicrmw add ptr %next, i64 %chunk monotonic
  %more = icmp slt i64 %first, %total
  br i1 %more, label %run, label %done
run:
  %past = add i64 %first, %chunk
  %last = call i64 @llvm.smin.i64(i64 %past, i64 %total)
  call void %kernel(ptr %arguments, i64 %first, i64 %last)
  br label %again
done:
  ret void
}
"""
_CHUNKS_PER_THREAD = 16


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(self) -> None:
        self.threads = core_count()
        self._library = Library.from_text(_CLAIM)
        pointer, number = ctypes.c_void_p, ctypes.c_int64
        signature = ctypes.CFUNCTYPE(None, pointer, ctypes.c_char_p, pointer, number, number)
        self._claim = signature(self._library.address("claim"))
        self._start()
        os.register_at_fork(after_in_child=self._start) if hasattr(os, "register_at_fork") else None

    def _start(self) -> None:
        self._workers = ThreadPoolExecutor(max(self.threads - 1, 1), "cubepy")

    def run(self, kernel: int, arguments: bytes, cubes: int) -> None:
        chunk = max(cubes // (self.threads * _CHUNKS_PER_THREAD), 1)
        job = (kernel, arguments, ctypes.pointer(ctypes.c_int64(0)), cubes, chunk)
        helpers = [
            self._workers.submit(self._claim, *job) for _ in range(min(self.threads, cubes) - 1)
        ]
        try:
            self._claim(*job)
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
