import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cubepy import DeviceError
from cubepy.runtime.cpu.jit import Library
from cubepy.runtime.cpu.pool import Pool, core_count
from tests.tools import python

COUNT_VISITS = """
define void @run(ptr %arguments, i64 %first, i64 %last) {
entry:
  %visits = load ptr, ptr %arguments, align 1
  br label %each
each:
  %n = phi i64 [%first, %entry], [%next, %each]
  %at = getelementptr i32, ptr %visits, i64 %n
  atomicrmw add ptr %at, i32 1 monotonic
  %next = add i64 %n, 1
  %more = icmp slt i64 %next, %last
  br i1 %more, label %each, label %done
done:
  ret void
}
"""
KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@pytest.fixture(scope="module")
def pool():
    return Pool(5)


@pytest.fixture(scope="module")
def visit(pool):
    library = Library.from_text(COUNT_VISITS)

    def visit(cubes):
        visits = np.zeros(cubes + 1, np.int32)
        pool.run(library.address("run"), bytes(ctypes.c_void_p(visits.ctypes.data)), cubes)
        return visits.tolist() == [1] * cubes + [0]

    return visit


def test_every_cube_runs_once(visit):
    assert all(visit(cubes) for cubes in [*range(400), 100_003])


def test_many_python_threads_share_the_pool(visit):
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(visit, range(5000, 5300)))


def test_workers_sleep_and_all_wake(pool):
    for _ in range(2):
        meeting, met = threading.Barrier(pool.threads, timeout=60), []
        kernel = KERNEL(lambda *_, meeting=meeting, met=met: met.append(meeting.wait()))
        pool.run(ctypes.cast(kernel, ctypes.c_void_p).value, b"", pool.threads)
        assert sorted(met) == list(range(pool.threads))
        time.sleep(0.05)


def test_a_kernel_that_waited_long_for_a_worker_runs_alone_for_a_while():
    pool, launcher, threads = Pool(2), threading.get_ident(), set()
    joined, stalls = threading.Event(), True

    def run(*_):
        threads.add(threading.get_ident())
        if threading.get_ident() == launcher:
            assert not stalls or joined.wait(60)
            time.sleep(0 if stalls else 0.002)  # a worker would have time to join
        elif stalls:  # as if it had lost its core
            joined.set()
            time.sleep(0.5)

    kernel = KERNEL(run)
    address = ctypes.cast(kernel, ctypes.c_void_p).value
    pool.run(address, b"", 8)
    assert len(threads) == 2
    stalls, start = False, time.monotonic()
    threads.clear()
    pool.run(address, b"", 4)
    assert threads == {launcher} or time.monotonic() - start > 0.15


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_workers_and_both_exit():
    script = """
import ctypes, os, threading
from cubepy.runtime.cpu.pool import Pool
pool, meeting = Pool(), threading.Barrier(3, timeout=60)
kernel = ctypes.CFUNCTYPE(None)(lambda: print(meeting.wait(), end="", flush=True))
launch = lambda: pool.run(ctypes.cast(kernel, ctypes.c_void_p).value, b"", 3)
launch()
if os.fork():
    assert os.wait()[1] == 0
launch()
"""
    done = python("-c", script, CUBEPY_THREADS="3")
    assert (done.returncode, sorted(done.stdout)) == (0, sorted("012" * 3)), done.stderr


def test_a_child_forked_while_another_thread_is_in_llvm_can_load_code():
    script = """
import os, signal, threading
from cubepy.runtime.cpu.jit import Library, llvm
holder = threading.Thread(target=llvm.ffi.lib._lock.__enter__)
holder.start(), holder.join()
if not os.fork():
    signal.alarm(60)
    os._exit(0 if Library.from_text("define void @f() {ret void}").address("f") else 1)
os._exit(os.wait()[1] != 0)
"""
    assert python("-c", script).returncode == 0


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5", "99999"])
def test_a_bad_thread_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("CUBEPY_THREADS", text)
    with pytest.raises(DeviceError, match="CUBEPY_THREADS must be from 1 to"):
        core_count()


def test_a_missing_symbol_is_an_error_and_no_abort():
    with pytest.raises(DeviceError, match="cannot load native code"):
        Library.from_text("declare void @absent()\ndefine void @f() {call void @absent() ret void}")
