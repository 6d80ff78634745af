import gc
import weakref

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    Comptime,
    F,
    Tensor,
    Vector,
    cube,
    f32,
    i32,
    i64,
)
from tests.runtime.kernels import add_to
from tests.tools import floats, ints, python

GAIN = 3


@cube(launch=True)
def scale(x: Array[F], out: Array[F], factor: f32 = 2.0, *, bias: Comptime[int] = 0):
    out[ABSOLUTE_POS] = x[ABSOLUTE_POS] * F(factor) + bias


@cube(launch=True)
def strided_add(v: Tensor[i32]):
    v[ABSOLUTE_POS] += 10


def test_keywords_and_defaults(client):
    x, out = client.array(floats(1, 2)), client.zeros(2)
    for arguments, named, expected in [
        ((x, out), {}, [2, 4]),
        ((x, out, 3), {"bias": 1}, [4, 7]),
        ((), {"out": out, "x": x, "factor": np.float32(0.5)}, [0.5, 1]),
    ]:
        scale[1, 2](*arguments, **named)
        assert out.numpy().tolist() == expected


@pytest.mark.parametrize("on_device", [False, True])
def test_one_buffer_as_two_arguments(client, on_device):
    @cube(launch=True)
    def kernel(a: Array[i32], b: Array[i32]):
        t = a[0]
        b[0] = t + 5
        b[1] = a[0]

    z = client.array(ints(1, 0)) if on_device else ints(1, 0)
    kernel.launch(client, 1, 1, z, z)
    assert np.asarray(z).tolist() == [6, 6]


def test_numpy_views_keep_their_strides(client):
    z = np.arange(6, dtype=np.int32)
    strided_add.launch(client, 1, 3, z[::-2])
    assert z.tolist() == [0, 11, 2, 13, 4, 15]
    tall = np.zeros((3, 5000), np.int32)
    strided_add.launch(client, 1, 3, tall[:, 7])
    assert tall[:, 7].tolist() == [10] * 3 and tall.sum() == 30
    for view in (z[::-2], tall[:, 7]):
        with pytest.raises(ValueError, match="contiguous"):
            add_to.launch(client, 1, 3, view, 1)


def test_misaligned_and_swapped_arrays(client):
    odd = np.zeros(9, np.uint8)[1:].view(np.int32)
    add_to.launch(client, 1, 2, odd, 7)
    assert odd.tolist() == [7, 7]
    out = np.zeros(2, np.float32)
    scale.launch(client, 1, 2, np.array([1, 2], ">f4"), out)
    assert out.tolist() == [2, 4]


def test_an_array_that_changes_is_seen_afresh(client):
    z = np.zeros(4, np.int32)
    add_to.launch(client, 1, 4, z, 1)
    with pytest.raises(IndexError):
        add_to.launch(client, 1, 3, z[:2], 0)
    z.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        add_to.launch(client, 1, 4, z, 1)
    assert z.tolist() == [1] * 4


def test_empty_tensors_and_a_count_of_zero(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        out[0] = len(x) + 1

    x, out = client.zeros(0, i32), client.array(ints(9))
    for count, expected in ((0, 9), ((1, 0), 9), (1, 1)):
        kernel[count, 1](x, out)
        assert out.item() == expected
    kernel.launch(client, 1, 1, ints(), out)
    assert x.numpy().shape == (0,)


def test_a_launch_sees_a_changed_global(client, monkeypatch):
    @cube(launch=True)
    def amplify(x: Array[i32]):
        x[0] *= GAIN

    for gain in (3, 5, 3):
        monkeypatch.setitem(globals(), "GAIN", gain)
        amplify[1, 1](x := client.array(ints(7)))
        assert x.item() == 7 * gain


def test_a_launch_keeps_no_argument_alive(client):
    for make in (client.array, np.copy):
        x, out = make(floats(1, 2)), client.zeros(2)
        alive = weakref.ref(x)
        scale[1, 2](x, out)
        del x
        gc.collect()
        client.full(2, 99)
        assert alive() is None
        assert out.numpy().tolist() == [2, 4]


def test_more_scalars_than_push_constants_hold(client):
    @cube(launch=True)
    def total(out: Array[i64], at: int, many: Vector[i64, 20]):
        for n in cubepy.unroll(range(20)):
            out[at] += many[n]

    out = client.zeros(300, i64)
    for at in range(300):
        total[1, 1](out, at, [at] * 20)
    assert out.numpy().tolist() == list(range(0, 6000, 20))


def test_a_partition_sets_the_grid(client):
    @cube(launch=True)
    def number(t: Tensor[i32]):
        t[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = cubepy.CUBE_POS

    tiles = client.zeros((3, 5), i32).partition((2, 4))
    number(tiles)
    assert tiles.grid == (2, 2)
    assert tiles.unpartition().numpy().tolist() == [[0, 0, 0, 0, 1]] * 2 + [[2, 2, 2, 2, 3]]


def test_arrays_of_vectors(client):
    @cube(launch=True)
    def lengths(v: Array[Vector[f32, 2]], out: Array[f32]):
        out[ABSOLUTE_POS] = v[ABSOLUTE_POS].x + v[ABSOLUTE_POS].y

    v, out = client.ones(3, Vector[f32, 2]), client.zeros(3)
    lengths.forall(3)(v, out)
    assert (v.shape, out.numpy().tolist()) == ((3, 2), [2, 2, 2])
    with pytest.raises(ValueError, match="vectors of 2"):
        lengths.forall(1)(out, out)


def test_explain_runs_nothing(client):
    x = np.zeros(64, np.int32)
    assert "add_to" in str(add_to.configure(1, 64, client=client).explain(x, amount=1))
    assert not x.any()


def test_bad_input_is_named_and_the_client_lives_on(client):
    x, out = client.ones(2), client.zeros(2)
    elsewhere = cubepy.client("debug" if "cpu" in client.name else "cpu").ones(2)
    frozen, launch = np.frombuffer(bytes(8), np.float32), scale[1, 2]
    for error, words, attempt in [
        (TypeError, "`x` of scale.*not list", lambda: launch([1.0, 2.0], out)),
        (TypeError, "`x` of scale.*not NoneType", lambda: launch(None, out)),
        (TypeError, "`out` of scale.*f32.*f64", lambda: launch(x, np.zeros(2))),
        (TypeError, "`x` of scale.*float.*i32", lambda: launch(client.zeros(2, i32), out)),
        (TypeError, "`x` of scale.*c128", lambda: launch(np.zeros(2, complex), out)),
        (TypeError, "`x` of scale.*mask", lambda: launch(np.ma.array(floats(1, 2)), out)),
        (TypeError, "`factor` of scale.*not str", lambda: launch(x, out, "2")),
        (TypeError, "`factor` of scale.*not Tensor", lambda: launch(x, out, x)),
        (ValueError, "`factor`.*does not fit", lambda: launch(x, out, 1e60)),
        (ValueError, "`amount`.*does not fit", lambda: add_to[1, 1](client.zeros(1, i32), 2**31)),
        (TypeError, "`bias`.*hashable", lambda: launch(x, out, bias=[1])),
        (TypeError, "missing 1 required.*'out'", lambda: launch(x)),
        (TypeError, "4 were given", lambda: launch(x, out, 1.0, 0)),
        (TypeError, "multiple values.*'x'", lambda: launch(x, out, x=x)),
        (TypeError, "'gain'", lambda: launch(x, out, gain=1)),
        (ValueError, "`out` of scale.*read-only", lambda: launch(x, frozen)),
        (ValueError, "`out` of scale.*byte-swapped", lambda: launch(x, np.zeros(2, ">f4"))),
        (ValueError, "`out` of scale.*move it", lambda: launch(x, elsewhere)),
        (ValueError, "dim.*at most", lambda: scale[1, 2048](x, out)),
        (ValueError, "dim must be", lambda: scale[1, 0]),
        (ValueError, "count must be", lambda: scale[-1, 1]),
        (ValueError, "over the limit", lambda: scale[2**31, 1]),
        (TypeError, "count must be", lambda: scale[1.5, 1]),
        (TypeError, r"scale\[count, dim\]", lambda: scale[2]),
        (TypeError, "needs its size", lambda: scale(x, out)),
        (TypeError, "expected a client", lambda: scale.launch(1, 2, x, out)),
        (
            cubepy.LaunchError,
            "always checked",
            lambda: scale.launch_unchecked(client, 1, 2, x, out),
        ),
        (IndexError, "index 2.*length 2", lambda: (scale[1, 3](x, out), client.sync())),
        (MemoryError, "cannot allocate", lambda: client.empty(1 << 50)),
    ]:
        with pytest.raises(error, match=words) as caught:
            attempt()
        assert isinstance(caught.value, cubepy.CubeError)
        launch(x, out, 5)
        assert out.numpy().tolist() == [5, 5]


def test_a_known_fault_stops_the_next_launch(client):
    x = client.zeros(1, i32)
    add_to[1, 1](x, 0)
    add_to[1, 2](x, 1)
    client.default_stream.record().sync()
    with pytest.raises(IndexError):
        add_to[1, 1](x, 10)
        assert client.name.startswith(("vulkan", "wgpu"))  # where only a read can know
        client.sync()
    assert x.item() == (11 if client.name.startswith(("vulkan", "wgpu")) else 1)


@pytest.mark.parametrize("name", ["tpu", "cpu:1", "cpu:x", "wgpu:99"])
def test_an_unknown_device(name):
    with pytest.raises(cubepy.DeviceError, match=name):
        cubepy.client(name)


NO_DRIVERS = """
import sys, cubepy
assert not {"wgpu", "llvmlite", "cuda"} & set(sys.modules)
for name in ("wgpu", "cuda"):
    try:
        cubepy.client(name)
    except cubepy.DeviceError as error:
        print(error)
print(cubepy.client().name)
"""


def test_with_no_driver_the_default_is_the_cpu():
    hidden = {"VK_DRIVER_FILES": "/none", "VK_ICD_FILENAMES": "/none", "CUDA_VISIBLE_DEVICES": ""}
    adapter, driver, default = python(
        "-c", NO_DRIVERS, CUBEPY_DEVICE="", **hidden
    ).stdout.splitlines()
    assert "no adapter" in adapter and "NVIDIA driver" in driver and default == "cpu:0"


def test_the_environment_can_check_every_launch(client, monkeypatch):
    x = client.zeros(4, i32)
    add_to.launch_unchecked(client, 1, 4, x, 1)
    monkeypatch.setenv("CUBEPY_CHECKED", "1")
    add_to.launch_unchecked(client, 1, 4, x[:3], 1)
    with pytest.raises(IndexError):
        client.sync()
    assert x.numpy().tolist() == [2, 2, 2, 1]


@cube(launch=True)
def through_both(a: Array[i32], b: Array[i32]):
    b[0] = a[0] + 5
    a[1] = a[0]


@pytest.mark.only("cpu", "wgpu")
def test_misaligned_arrays_that_overlap_lose_no_write(client):
    z = np.zeros(17, np.uint8)[1:].view(np.int32)
    z[0], launch = 1, through_both.configure(1, 1, client=client)
    launch(z, z)
    launch(z[:2], z[2:])
    assert z.tolist() == [6, 6, 11, 0]
    with pytest.raises(ValueError, match="memory of another argument"):
        launch(z, z[1:])
