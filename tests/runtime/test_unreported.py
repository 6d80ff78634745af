"""An error that nothing waits for is printed, and the process fails."""

import multiprocessing

import pytest

from tests.tools import python

START = """
import asyncio, atexit, gc, multiprocessing, sys, time
import cubepy
from cubepy import ops
from tests.runtime.kernels import add_to

def tensor():
    return cubepy.client().zeros(4, cubepy.i32)

def fault():
    add_to.forall(5)(tensor(), 1)

def lazy_fault():
    return add_to.forall(5).defer(tensor(), 1)

def wait_unseen(future):
    while not future.done():
        time.sleep(0.001)
"""
FAULT = "index 4 is out of bounds for `x` with length 4"


def run(tmp_path, text, device="cpu"):
    (script := tmp_path / "script.py").write_text(START + text)
    return python(script, CUBEPY_DEVICE=device)


def test_each_way_of_not_waiting(client, tmp_path):
    text = f"""
log = open({str(tmp_path / "log")!r}, "w")
log.write("left to be flushed")
atexit.register(print, "other exit functions run")
lazy_fault().schedule()
kept = lazy_fault().schedule()
with cubepy.client().stream():
    fault()
with cubepy.client().stream() as held:
    fault()
    held.batch_mem_op([cubepy.wait_value(tensor(), 0, 1)])
fault()
"""
    done = run(tmp_path, text, client.name)
    assert done.returncode == 120
    assert done.stderr.count("cubepy: a scheduled operation failed") == 2
    assert done.stderr.count("cubepy: a launch failed") == 3
    assert done.stderr.count(FAULT) == 5
    assert done.stdout == "other exit functions run\n"
    assert (tmp_path / "log").read_text() == "left to be flushed"


def test_a_dropped_future_is_reported_before_the_end(tmp_path):
    text = """
future = ops.value(0).then(lambda n: 1 // n).schedule()
wait_unseen(future)
del future
time.sleep(0.1), gc.collect()
print("later", file=sys.stderr)
"""
    done = run(tmp_path, text)
    assert done.returncode != 0
    assert done.stderr.index("ZeroDivisionError") < done.stderr.index("later")


def test_errors_that_were_seen_are_not_reported(tmp_path):
    text = """
def caught(action):
    try:
        action()
    except IndexError:
        print("caught")

async def wait():
    await lazy_fault()

caught(lazy_fault().schedule().result)
caught(lambda: asyncio.run(wait()))
assert lazy_fault().schedule().exception()
wait_unseen((operation := lazy_fault()).schedule())
gc.collect()
caught(operation.then(print).sync)
fault()
caught(cubepy.client().sync)
"""
    done = run(tmp_path, text)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "caught\n" * 4)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(method, marks=[] if method == "fork" else pytest.mark.large)
        for method in multiprocessing.get_all_start_methods()
    ],
)
def test_a_multiprocessing_child(method, tmp_path):
    text = f"""
def fine():
    add_to.forall(4)(tensor(), 1)

def scheduled(results):
    lazy_fault().schedule()
    results.put(7)

def status(target, *args):
    (child := context.Process(target=target, args=args)).start()
    child.join()
    return child.exitcode != 0

if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    before_the_parent_has_a_client = status(fault)
    fine()
    results = context.Queue()
    print(before_the_parent_has_a_client, status(scheduled, results), results.get(timeout=60))
    print(status(fine))
"""
    done = run(tmp_path, text)
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True", "7", "False"])
    assert done.stderr.count(FAULT) == 2
