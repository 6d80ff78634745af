"""What one process pickles, another that has never seen the source must run."""

import copy
import pickle
import sys
import threading

import cloudpickle
import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, Tensor, cube, f32, i32, tile
from tests.tools import python

DEFINITIONS = """
from __future__ import annotations
import enum, functools, math, threading
import numpy as np
import cubepy
from cubepy import *

GAIN, TABLE, Wide = 2, np.array([10, 20, 30], np.int32), i64
Real, Item = f32, i32
x = threading.Lock()  # it cannot be pickled, and only a parameter shares its name

class Mode(enum.Enum):
    PLAIN, NEGATED = 1, 2

@struct
class Line:
    slope: Real
    offset: Real

    def at(self, t):
        return self.slope * t + self.offset * GAIN

def doubled(function):
    @functools.wraps(function)
    def wrapper(v):
        return 2 * function(v)
    return wrapper

@doubled
@cube
def over(v):
    return v + 1

@cube
@doubled
def under(v):
    return v + 2

@cube
def factorial(n: Comptime[int]):
    return 1 if n == 0 else n * factorial(n - 1)

def on_the_host(n):
    return math.comb(n, 2)

class Place:
    def __init__(self, at):
        self.at = at

def undecorated(at):
    return TABLE[Place(at).at]

def make(closed):
    @cube(launch_unchecked=True)
    def kernel(x: Array[Item], line: Line, mode: Comptime[Mode] = Mode.PLAIN):
        wide: Wide = x[0]
        x[0] = wide * wide // 100000
        x[1] = GAIN * closed + undecorated(x[1])
        x[2] = i32(line.at(3.0) + Line(1.0, 0.0).at(1.0))
        x[3] = over(1) + under(1) + factorial(4) + on_the_host(5)
        x[4] = -1 if mode is Mode.NEGATED else 1
    return kernel

@tile.kernel
def scale(z: tile.Partition[Item]):
    z.store(z.load() * GAIN)

class Model:
    by = 5

    @cube(launch=True)
    def add(self, x: Array[Item]):
        x[ABSOLUTE_POS] += self.by

kernel = make(7)
GAIN = 3
"""
SEND = """
import pickle, cloudpickle
launchers = [kernel.forall(1), kernel.configure(1, 1, client="cpu", priority=0), scale.configure()]
everything = kernel, launchers, scale, cubepy.client("cpu").arange(5)[1:]
with open("sent", "wb") as file:
    pickle.dump(everything, file)
    cloudpickle.dump((everything, Line(2.0, 1.0), Mode.NEGATED, Model().add), file)
"""
RECEIVE = """
import pickle, numpy as np
file = open("sent", "rb")
plain, (clouded, line, negated, method) = pickle.load(file), pickle.load(file)
for kernel, launchers, scale, tensor in plain, clouded:
    for launch, mode in zip([kernel[1, 1], *launchers[:2]], [(), (negated,), ()]):
        x = np.array([100000, 2, 0, 0, 0], np.int32)
        launch(x, line, *mode)
        print(x.tolist())
    scale(tensor.partition(2))
    launchers[2](tensor.partition(4))
    method[1, 2](tensor)
    print(tensor.numpy().tolist())
try:
    plain[0][1, 1](np.zeros(4, np.int32), line)
except IndexError as error:
    print(error)
"""
RIGHT = [100000, 3 * 7 + 30, 2 * 3 + 3 + 1, 4 + 6 + 24 + 10]


def succeeded(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_scripts_kernels_run_where_the_script_is_not(tmp_path):
    (script := tmp_path / "sender.py").write_text(DEFINITIONS + SEND)
    succeeded(python(script, cwd=tmp_path))
    script.unlink()
    lines = succeeded(python("-c", RECEIVE, cwd=tmp_path, CUBEPY_DEVICE="cpu")).splitlines()
    each = [[*RIGHT, 1], [*RIGHT, -1], [*RIGHT, 1], [14, 23, 27, 36]]
    assert lines[:8] == [str(values) for values in each * 2]
    number = DEFINITIONS.splitlines().index("        x[4] = -1 if mode is Mode.NEGATED else 1")
    assert f"sender.py:{number + 1}" in "".join(lines[8:])
    assert "x[4] = -1 if" in "".join(lines[8:])


POOL = """
def work(kernel, line, mode):
    x = np.array([100000, 2, 0, 0, 0], np.int32)
    kernel.launch("debug", 1, 1, x, line, mode)
    return x.tolist(), id(kernel)

if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        tasks = [(make(1), Line(2.0, 1.0), Mode.NEGATED)] * 3
        _, first, second = pool.starmap(work, tasks, chunksize=1)
    print(first[0], first == second)
"""


def test_a_pools_worker_gives_kernel_and_arguments_the_same_classes(tmp_path):
    (tmp_path / "pool.py").write_text(DEFINITIONS + POOL)
    assert succeeded(python(tmp_path / "pool.py")) == f"{[100000, 33, *RIGHT[2:], -1]} True\n"


@cube(launch=True)
def increment(x: Array[i32]):
    x[ABSOLUTE_POS] += 1


@tile.kernel
def clear(z: tile.Partition[f32]):
    z.store(0.0)


def test_what_can_be_imported_goes_by_name():
    for thing in (increment, clear, *(getattr(cubepy, name) for name in cubepy.__all__)):
        assert cloudpickle.loads(cloudpickle.dumps(thing)) is thing
    assert pickle.loads(pickle.dumps(clear[3]))._kernel is clear._kernel
    assert len(pickle.dumps(increment)) < 100


def test_a_launcher_keeps_its_size_client_and_checks(client):
    x = client.zeros(5, i32)
    pickle.loads(pickle.dumps(increment.forall(3, client=client)))(x)
    assert x.numpy().tolist() == [1, 1, 1, 0, 0]
    with pytest.raises(IndexError):
        pickle.loads(pickle.dumps(increment.configure(2, 4, client=client)))(x.numpy())


def test_a_copy_is_the_kernel_and_a_round_trip_leaves_structs_alone():
    step = 1

    @cubepy.struct
    class Counter:
        value: i32

        def next(self):
            return self.value + step

    @cube(launch=True)
    def kernel(x: Tensor[i32]):
        x[0] = Counter(x[0]).next()

    assert copy.copy(kernel) is kernel is copy.deepcopy([kernel])[0]
    assert pickle.loads(pickle.dumps(kernel)) is not kernel
    step, x = 10, np.zeros(1, np.int32)
    kernel.launch("debug", 1, 1, x)
    assert x[0] == 10


def test_what_cannot_go_says_why(monkeypatch):
    lock = threading.Lock()

    @cube(launch=True)
    def locked(x: Array[i32]):
        x[0] = lock.locked()

    @cube(launch=True)
    def free(x: Array[i32]):
        x[0] = 1

    with pytest.raises(cubepy.CubeError, match=r"locked> uses something.*lock"):
        pickle.dumps(locked)
    with pytest.raises(TypeError, match="a stream cannot be pickled"):
        pickle.dumps(increment.configure(1, 1, stream=cubepy.client("cpu").stream()))
    earlier, python = pickle.dumps(free), f"Python 3.{sys.version_info.minor}".encode()
    with pytest.raises(cubepy.CubeError, match=r"pickled by cubepy .* on Python 3\.99, and this"):
        pickle.loads(earlier.replace(python, b"Python 3.99"))
    with monkeypatch.context() as patch:
        patch.setattr(cubepy, "__version__", "10.0")
        later = pickle.dumps(free)
        pickle.loads(earlier).launch("debug", 1, 1, x := np.zeros(1, np.int32))
    assert x[0] == 1
    with pytest.raises(cubepy.CubeError, match=r"pickled by cubepy 10\.0 .*this is cubepy 0\."):
        pickle.loads(later)


def test_a_tensor_from_a_missing_device_keeps_its_items():
    data = pickle.dumps(cubepy.client("cpu").arange(3)).replace(b"cpu:0", b"cpu:7")
    with pytest.warns(UserWarning, match="pickled on cpu:7"):
        tensor = pickle.loads(data)
    assert tensor.client is cubepy.client() and tensor.numpy().tolist() == [0, 1, 2]


TUNED = """
import enum, pickle
from cubepy import *

Sign = enum.IntEnum("Sign", {"MINUS": -1})

@autotune([{"dim": 1}])
@cube(launch=True)
def signed(x: Array[i32], sign: Comptime[Sign] = Sign.MINUS):
    x[0] *= sign.value

open("sent", "wb").write(pickle.dumps(signed))
"""


def test_a_tuned_kernel_brings_the_classes_of_its_annotations(tmp_path):
    succeeded(python("-c", TUNED, cwd=tmp_path))
    signed = pickle.loads((tmp_path / "sent").read_bytes())
    signed.launch(cubepy.client("debug"), 1, None, x := np.full(1, 5, np.int32))
    assert x[0] == -5
