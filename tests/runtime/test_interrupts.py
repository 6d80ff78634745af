"""Ctrl-C, at any point of a launch or a read, loses nothing.

Each test runs an action again and again, and sends SIGINT at another point each time: at every
line that it runs, and after every call, before the result is stored.
"""

import collections
import dis
import functools
import signal
import sys
import threading
import traceback

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, cube, i32, u32, wait_value, write_value
from cubepy.runtime import recording
from cubepy.support import locks
from tests.runtime.kernels import add_to, copy
from tests.tools import python

TRACED = ("cubepy/runtime", "cubepy/launch", "cubepy/support", "<launch of", "wgpu_native")


@cube(launch=True)
def add_to_both(x: Array[i32], y: Array[i32]):
    x[ABSOLUTE_POS] += 1
    y[ABSOLUTE_POS] += 1


@cube(launch=True)
def say(n: i32):
    print(n)


@functools.cache
def offsets_of(code):
    """Where to interrupt a function: at the start of each line, and after each call.

    Python handles no signal at `try:`, between a `with` block and the release of its lock, or
    while an exception is being passed on, so those places are left out.
    """
    name = code.co_filename.replace("\\", "/")
    if not any(part in name for part in TRACED):
        return set()
    ops = list(dis.get_instructions(code))
    lines, found = {offset for offset, line in dis.findlinestarts(code) if line}, set()
    for n, op in enumerate(ops[1:], 1):
        names = [later.opname for later in ops[n : n + 4] if later.opname != "SWAP"]
        in_exit = names[:3] == ["LOAD_CONST"] * 3 or "WITH_EXCEPT_START" in names[:2]
        after_call = ops[n - 1].opname.startswith("CALL") and not op.is_jump_target
        if (op.offset in lines or after_call) and not (in_exit or op.opname in ("NOP", "RERAISE")):
            found.add(op.offset)
    return found


def is_exempt(frame):
    """Python itself drops what a finalizer raises. The interpreter stands for the device."""
    return any(
        f.f_code.co_name in ("__del__", "_remove") or "debug" in f.f_globals.get("__name__", "")
        for f, _ in traceback.walk_stack(frame)
    )


def traced(action, is_wanted, visit):
    """Calls `visit(frame)` at each of `offsets_of` the wanted functions that `action` reaches."""

    def step(frame, event, _):
        if event == "opcode" and frame.f_lasti in offsets_of(frame.f_code):
            visit(frame)
        return step

    def enter(frame, *_):
        if is_wanted(frame.f_code) and not is_exempt(frame):
            frame.f_trace = step  # Python 3.13 needs this before the next line
            frame.f_trace_opcodes, frame.f_trace_lines = True, False
            return step

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # or Python 3.12 would trace none
    sys.settrace(enter)
    try:
        action()
    finally:
        sys.settrace(before)


def interrupt_at(code, offset, visits, action):
    """Sends SIGINT when `action` gets there for that time. It must then raise."""
    count = []

    def visit(frame):
        if frame.f_lasti == offset:
            count.append(frame.f_lineno)
            if len(count) == visits:
                signal.raise_signal(signal.SIGINT)

    try:
        traced(action, lambda entered: entered is code, visit)
    except KeyboardInterrupt:
        return True
    assert len(count) < visits, f"Ctrl-C at {code.co_filename}:{count[0]} was swallowed"
    return False


def trials(client):
    """Gives functions that each run an action: the first notes the points that it passes, and
    each of the others interrupts it at one of them, on the first pass or on the last.
    """
    passed, landed = collections.Counter(), []

    def note(frame):
        passed[frame.f_code, frame.f_lasti] += 1

    yield lambda action: traced(action, offsets_of, note)
    for (code, offset), visits in passed.items():
        for visit in {1, visits}:
            print("SIGINT at", code, offset, visit, file=sys.stderr)  # shown if the test fails
            point = functools.partial(interrupt_at, code, offset, visit)
            yield lambda action, point=point: landed.append(point(action))
            assert client._current.get() is client._default
            assert recording.is_listening()
            assert not any(lock._is_owned() for lock in locks._locks)
    assert sum(landed) > max(len(landed) / 2, 15)


@pytest.fixture(autouse=True)
def default_handler():
    """A process that was started in the background ignores SIGINT."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("elsewhere", [False, True], ids=["one stream", "two streams"])
def test_a_launch_runs_wholly_or_not_at_all_and_those_around_it_run(client, elsewhere):
    x, out = client.zeros(4, i32), client.zeros(4, i32)
    stream = client.stream() if elsewhere else None
    add_one, add_ten = add_to.configure(1, 4, stream=stream), add_to.forall(4)
    add_one(x, 0), add_ten(x, 0), copy[1, 4](x, out)
    for interrupt in trials(client):
        x.copy_from(np.zeros(4, np.int32))
        add_ten(x, 10)
        interrupt(lambda: add_one(x, 1))
        add_ten(x, 10)
        copy[1, 4](x, out)
        assert out.tolist() in ([20] * 4, [21] * 4)


@pytest.mark.parametrize("how", ["read", "read another stream's", "sync", "upload"])
def test_launches_that_have_returned_survive_a_wait(client, how):
    x, other, stream = client.zeros(4, i32), client.zeros(4, i32), client.stream()
    launch = add_to.configure(1, 4, stream=stream if "another" in how else None)
    launch(x, 0), x.numpy()
    actions = {"sync": client.sync, "upload": lambda: other.copy_from(np.ones(4, np.int32))}
    for n, interrupt in enumerate(trials(client), 1):
        for _ in range(3):
            launch(x, 1)
        interrupt(actions.get(how, x.numpy))
        assert x.tolist() == [3 * n] * 4


def test_the_results_of_a_launch_on_numpy_arrays_all_arrive_or_none(client):
    launch = add_to_both.forall(4, client=client)
    x, y = np.zeros(4, np.int32), np.zeros(4, np.int32)
    launch(x, y)
    for interrupt in trials(client):
        x[:] = y[:] = 0
        interrupt(lambda: launch(x, y))
        assert [*x, *y] in ([0] * 8, [1] * 8)


@pytest.mark.parametrize("elsewhere", [False, True], ids=["one stream", "two streams"])
def test_a_fault_is_raised_once_and_the_next_is_found_too(client, elsewhere):
    x = client.zeros(4, i32)
    too_many = add_to.configure(1, 5, stream=client.stream() if elsewhere else None)
    raised = []

    def read():
        try:
            x.numpy()
        except IndexError as error:
            raised.append(error)

    too_many(x, 1), read()
    for interrupt in trials(client):
        raised.clear()
        too_many(x, 1)
        interrupt(read)
        read(), read()
        assert len(raised) == 1
        assert "index 4 is out of bounds" in str(raised[0])


@pytest.mark.without("debug")  # it prints as it runs
def test_output_is_printed_once(client, capsys):
    launch = say.forall(1, client=client)
    launch(0), client.sync(), capsys.readouterr()
    for n, interrupt in enumerate(trials(client)):
        launch(n)
        interrupt(client.default_stream.sync)
        launch(-1)
        client.default_stream.sync()
        assert capsys.readouterr().out == f"{n}\n-1\n"


def test_launches_held_behind_a_wait_run_once(client):
    x, flag = client.zeros(4, i32), client.zeros(1, u32)
    waiter, writer = client.stream(), client.stream()
    launch = add_to.configure(1, 4, stream=waiter)
    launch(x, 0), client.sync()
    for n, interrupt in enumerate(trials(client), 1):
        waiter.batch_mem_op([wait_value(flag, 0, n)])
        launch(x, 1), launch(x, 1)
        release = [write_value(flag, 0, n)]
        interrupt(lambda release=release: writer.batch_mem_op(release))
        writer.batch_mem_op(release)
        assert x.tolist() == [2 * n] * 4


def test_no_two_tensors_get_one_block(client):
    kept = []
    for n, interrupt in enumerate(trials(client)):
        client.empty(4, i32)  # leaves a free block
        interrupt(lambda: client.zeros(4, i32))
        kept.append(client.array(np.full(4, n, np.int32)))
    assert [x[0] for x in client.read(*kept)] == list(range(len(kept)))


AT_RANDOM = """
import random, signal, sys, time
import cubepy
from tests.runtime.kernels import add_to

client, trials = cubepy.client(sys.argv[1]), int(sys.argv[2])
x, launch = client.zeros(4, cubepy.i32), add_to.forall(4)
launch(x, 0), x.numpy()
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)

def launch_until_interrupted():
    global returned
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        launch(x, 1)
        returned += 1
        if returned % 10 == 0:
            x.numpy()
    time.sleep(0.01)  # the signal may still be on its way

for trial in range(trials):
    before, returned = x.numpy()[0], 0
    try:
        launch_until_interrupted()
    except KeyboardInterrupt:
        pass
    assert x.numpy()[0] - before in (returned, returned + 1), trial
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.large
def test_real_signals_at_random_times(client):
    done = python("-c", AT_RANDOM, client.name, 10_000)
    assert done.returncode == 0, done.stderr
