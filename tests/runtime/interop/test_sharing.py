import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, F, Tensor, cube, i32
from cubepy.runtime.interop import dlpack
from tests.runtime.kernels import add_to, copy, slow_trips, slowly_set


@cube(launch=True)
def double(x: Tensor[F]):
    row, column = divmod(ABSOLUTE_POS, x.shape[1])
    x[row, column] *= 2


@cube(launch=True)
def negate(x: Array[F], out: Array[F]):
    out[ABSOLUTE_POS] = -x[ABSOLUTE_POS]


class OnlyDLPack:
    """An array of a library that cubepy knows nothing else about."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__(stream=stream)


class OnlyInterface:
    def __init__(self, inner):
        self.inner, self.__cuda_array_interface__ = inner, inner.__cuda_array_interface__


def test_numpy_and_the_cpu_share_memory_both_ways():
    host = np.arange(6, dtype=np.int32).reshape(2, 3)
    tensor = cubepy.from_dlpack(host[:, ::-1])
    tensor[0].copy_from([7, 8, 9])
    assert host.tolist() == [[9, 8, 7], [3, 4, 5]]
    made = cubepy.client("cpu").arange(6).reshape(2, 3).T
    view, alive = np.from_dlpack(made), weakref.ref(made)
    assert view.ctypes.data == made.data_ptr
    del made
    cubepy.client("cpu").zeros(6, i32)
    assert view.tolist() == [[0, 3], [1, 4], [2, 5]]
    del view
    assert alive() is None


@pytest.mark.only("cpu", "cuda")
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, ml_dtypes.bfloat16])
def test_a_round_trip_through_a_capsule(client, dtype):
    data = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = client.array(data)[:, 1:].T
    back = cubepy.from_dlpack(OnlyDLPack(tensor))
    assert (back.client, back.data_ptr, back.strides) == (client, tensor.data_ptr, tensor.strides)
    alive = weakref.ref(tensor)
    del tensor
    np.testing.assert_array_equal(back.numpy(), data[:, 1:].T, strict=True)
    del back
    gc.collect()
    client.sync()
    assert alive() is None


def test_a_launch_takes_any_dlpack_array(client):
    host = np.zeros(2, np.int32)
    add_to.launch(client, 1, 2, OnlyDLPack(host), 3)
    assert host.tolist() == [3, 3]


def test_a_copy_to_the_host_is_always_on_offer(client):
    assert np.from_dlpack(client.arange(3), device="cpu", copy=True).tolist() == [0, 1, 2]


@pytest.mark.only("wgpu")
def test_wgpu_memory_cannot_be_shared(client):
    with pytest.raises(BufferError, match="numpy"):
        client.zeros(1).__dlpack__()
    assert not hasattr(client.zeros(1), "__cuda_array_interface__")


def test_what_cannot_be_imported():
    for bad in (np.zeros(2, ">f4"), np.zeros(2, "M8[s]"), [1]):
        with pytest.raises(cubepy.LaunchError):
            cubepy.from_dlpack(bad)
    frozen = cubepy.from_dlpack(np.frombuffer(bytes(8), np.int32))
    for attempt in (lambda: frozen[1:].copy_from(1), lambda: add_to[1, 1](frozen, 1)):
        with pytest.raises(ValueError, match="read-only"):
            attempt()


@pytest.mark.only("cuda")
def test_the_cuda_array_interface_both_ways(client):
    x = client.ones((2, 3))
    double[1, 4](OnlyInterface(x[:, 1:]))
    double[1, 3](OnlyDLPack(x[:1]))
    assert x.numpy().tolist() == [[2, 4, 4], [1, 2, 2]]


def torch_on(client):
    torch = pytest.importorskip("torch")
    return torch, "cuda" if client.name.startswith("cuda") else "cpu"


@pytest.mark.without("debug")
def test_torch_tensors_as_arguments(client):
    torch, device = torch_on(client)
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.ones(3, 2, dtype=dtype, device=device, requires_grad=True)
        for _ in range(2):
            double.launch(client, 1, 4, x[1:].T)
        assert x.tolist() == [[1, 1], [4, 4], [4, 4]]
    assert client.zeros((3, 2)).copy_from(x).numpy().tolist() == x.tolist()
    assert client.array(x, np.float32).numpy().tolist() == x.tolist()
    with pytest.raises(cubepy.LaunchError, match=r"`x` of double.*complex"):
        double.launch(client, 1, 1, torch.ones(1, 1, dtype=torch.complex32, device=device))


@pytest.mark.only("cpu", "cuda")
def test_torch_shares_memory_both_ways(client):
    torch, device = torch_on(client)
    ours = client.zeros(4, i32)
    with client.stream():
        slowly_set[1, 4](ours, 5, slow_trips(client))
    theirs = torch.from_dlpack(ours)
    assert (theirs.data_ptr(), theirs.tolist()) == (ours.data_ptr, [5] * 4)
    theirs = torch.arange(4, dtype=torch.int32, device=device)
    ours = cubepy.from_dlpack(theirs)
    with client.stream():
        slowly_set[1, 2](ours, 9, slow_trips(client))
    assert theirs.tolist() == [9, 9, 2, 3]


@pytest.mark.only("cuda")
def test_a_launch_is_in_order_with_torchs_stream(client):
    torch, _ = torch_on(client)
    for ours in (client.default_stream, client.stream()):
        with torch.cuda.stream(torch.cuda.Stream()), ours:
            x, out = torch.zeros(2, 4, dtype=torch.int32, device="cuda")
            for value in (3, 4):
                torch.cuda._sleep(20_000_000)
                x.fill_(value)
                copy[1, 4](x, out)
                slowly_set[1, 1](out, 9, slow_trips(client))
                assert out.tolist() == [9, value, value, value]
    with pytest.raises(ValueError, match="move it"):
        copy.launch(cubepy.client("cpu"), 1, 4, x, out)


@pytest.mark.only("cuda")
def test_cupy_both_ways_on_its_own_stream(client):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(4, np.int32)
        slowly_set[1, 4](x, 6, slow_trips(client))
        assert x.tolist() == [6] * 4
        assert cubepy.from_dlpack(x).data_ptr == x.data.ptr
        for convert in (cupy.from_dlpack, cupy.asarray):
            ours = client.zeros(4, i32)
            slowly_set[1, 4](ours, 8, slow_trips(client))
            theirs = convert(ours)
            assert (theirs.data.ptr, theirs.tolist()) == (ours.data_ptr, [8] * 4)


@pytest.mark.only("cpu", "cuda")
def test_jax_both_ways(client, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    try:
        (device, *_) = jax.devices(client.name.partition(":")[0])
    except RuntimeError:
        pytest.skip("this JAX lacks the device")
    x, out = jax.device_put(np.arange(64, dtype=np.float32), device), client.zeros(64)
    negate[1, 64](x, out)
    assert cubepy.from_dlpack(x).data_ptr == x.unsafe_buffer_pointer()
    assert jax.numpy.from_dlpack(out).tolist() == [-n for n in range(64)]


@pytest.mark.only("cuda")
def test_torch_captures_a_launch_in_its_own_graph(client):
    torch, _ = torch_on(client)
    x, graph = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    add_to[1, 4](x, 1)
    with torch.cuda.graph(graph):
        add_to[1, 4](x, 10)
    graph.replay()
    graph.replay()
    assert x.tolist() == [21] * 4


def test_a_dlpack_copy_says_that_it_is_one():
    x = cubepy.client("cpu").ones(4)
    capsules = [x.__dlpack__(max_version=(1, 0), copy=copy) for copy in (None, True)]
    assert [dlpack._contents(capsule)[1] for capsule in capsules] == [0, 2]
