import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubepy
from cubepy import bf16, f32, i32

DTYPES = [bool, np.int8, np.uint16, np.float16, ml_dtypes.bfloat16, np.float32, np.int64]
KEYS = [np.s_[1], np.s_[::-1, 1:4], np.s_[..., ::2], np.s_[None, 2, :, -1], np.s_[3:1], (1, 2, 3)]


def same(tensor, expected):
    assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_making_tensors(client, dtype):
    data = np.arange(7).astype(dtype)
    same(client.array(data), data)
    same(client.zeros((7,), dtype), np.zeros(7, dtype))  # on the block that was just freed
    same(client.ones((3, 1), dtype), np.ones((3, 1), dtype))
    same(client.full((), 3, dtype), np.full((), 3, dtype))


def test_default_and_spelled_dtypes(client):
    same(client.arange(300), np.arange(300, dtype=np.int32))
    same(client.arange(5, f32), np.arange(5, dtype=np.float32))
    same(client.array([[1, 2]], "u16"), np.array([[1, 2]], np.uint16))
    same(client.array(np.array([1, 2], ">i4")), np.array([1, 2], np.int32))
    assert client.empty(1).dtype == np.float32
    assert client.empty(1, bf16).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_views_read_and_write_as_numpys(client, dtype):
    data = np.arange(60, dtype=dtype).reshape(3, 4, 5)
    tensor = client.array(data)
    for n, key in enumerate(KEYS):
        same(tensor[key], np.asarray(data[key]))
        new = np.arange(np.size(data[key]), dtype=dtype).reshape(np.shape(data[key])) + n
        tensor[key] = data[key] = new
        same(tensor, data)


def test_reshaping_is_a_view_where_numpys_is(client):
    data = np.arange(12, dtype=np.int32).reshape(3, 4)
    tensor = client.array(data)
    same(tensor.T.reshape(-1), data.T.reshape(-1))
    same(tensor.T.contiguous(), np.ascontiguousarray(data.T))
    assert tensor.contiguous() is tensor and tensor.to(client) is tensor
    assert (tensor.strides, tensor.T.strides) == ((4, 1), (1, 4))
    tensor[:, :2].reshape(3, 1, 2).copy_from(0)
    data[:, :2] = 0
    same(tensor.to("cpu"), data)


def test_copies_overlap_and_broadcast(client):
    tensor = client.arange(6)
    tensor[1:].copy_from(tensor[:-1])
    same(tensor, np.array([0, 0, 1, 2, 3, 4], np.int32))
    same(client.zeros((2, 2)).copy_from(tensor[3:5]), np.array([[2, 3]] * 2, np.float32))


def test_an_upload_takes_the_data_as_it_was(client):
    for size in (3, 100_000):
        data = np.ones(size, np.float32)
        tensor = client.array(data)
        data[:] = 2
        assert tensor.numpy().max() == 1


@pytest.mark.without("debug")
def test_a_read_larger_than_any_staging_buffer(client):
    data = np.arange(9_000_000, dtype=np.int32)
    small = [client.array(np.full(3, n % 256, np.uint8)) for n in range(2100)]
    first, large, *rest = client.read(small[0], client.array(data)[1:], *small)
    assert np.array_equal(large, data[1:]) and not first.any()
    assert [array[2] for array in rest] == [n % 256 for n in range(2100)]


def test_one_item_as_a_number_and_copies_by_pickle(client):
    tensor = client.arange(3)
    assert (tensor[2].item(), float(tensor[1]), bool(tensor[0])) == (2, 1.0, False)
    for other in (pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
        other[0] = 5
        assert other.client is client and other.numpy().tolist() == [5, 1, 2]
    assert tensor[0].item() == 0


def test_bad_calls(client):
    tensor = client.zeros((2, 3), i32)
    for error, words, attempt in [
        (ValueError, "negative", lambda: client.zeros(-1)),
        (TypeError, "shape", lambda: client.zeros(2.5)),
        (ValueError, "limits", lambda: client.zeros((0, 2**62, 4))),
        (TypeError, "cannot hold", lambda: client.zeros(1, "M8[s]")),
        (TypeError, "cannot hold", lambda: client.array(["text"])),
        (TypeError, "8 bytes to NumPy", lambda: client.zeros(1, "i8")),
        (TypeError, "not a dtype", lambda: client.zeros(1, "f33")),
        (ValueError, "cannot make", lambda: client.array([[1], [2, 3]])),
        (ValueError, "cannot make", lambda: client.full(1, 300, np.uint8)),
        (TypeError, "needs an int", lambda: client.arange(2.5)),
        (TypeError, "cast it first", lambda: tensor.copy_from(0.5)),
        (ValueError, "cannot copy shape", lambda: tensor.copy_from([1, 2])),
        (ValueError, "cannot reshape", lambda: tensor.reshape(4)),
        (IndexError, "out of bounds", lambda: tensor[2]),
        (TypeError, "indexed by", lambda: tensor[[0]]),
        (ValueError, "one item", tensor.item),
        (TypeError, "0-d", lambda: sum(tensor[0, 0])),
        (TypeError, "shape", lambda: client.zeros(tensor[0, 0])),
        (TypeError, "shape", lambda: client.zeros({2, 3})),
        (ValueError, "masked items", lambda: client.array(np.ma.array([1, 2], mask=[0, 1]))),
        (ValueError, "last axis of 3", lambda: client.array([1, 2], cubepy.Vector[f32, 3])),
        (ValueError, "tiles", lambda: tensor.partition(2)),
    ]:
        with pytest.raises(error, match=words) as caught:
            attempt()
        assert isinstance(caught.value, cubepy.LaunchError)


def test_the_plane_size_is_what_kernels_see(client):
    @cubepy.cube(launch=True)
    def plane_dim(out: cubepy.Array[i32]):
        out[0] = cubepy.PLANE_DIM

    plane_dim[1, 1](out := client.zeros(1, i32))
    assert client.properties.plane_size in (None, out.item())


def test_comparisons_read_the_items(client):
    items = np.arange(4, dtype=np.float32)
    x = client.array(items)
    assert x[1] == 1.0 and not x[1] != 1 and 2.0 in x and 7 not in x and 0.5 < x[1] <= 1
    for other in (2, items[::-1], [0, 0, 3, 3], x[::-1]):
        assert np.array_equal(x == other, items == np.asarray(other))
        assert np.array_equal(other > x, np.asarray(other) > items)
    assert x != None and {x: 1}[x] and x.tolist() == [0, 1, 2, 3]  # noqa: E711
    assert f"{x[1]:.2f}" == "1.00" and cubepy.client(client) is client
    for mistake in (lambda: x + x, lambda: 2 * x):
        with pytest.raises(TypeError, match="no arithmetic"):
            mistake()


def test_transposing_is_a_view(client):
    items = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    x = client.array(items)
    for axes in [(), (1, 0, 2), ((-1, 0, 1),)]:
        assert np.array_equal(x.transpose(*axes).numpy(), items.transpose(*axes))
    assert np.array_equal(x.mT.numpy(), items.mT)
    with pytest.raises(cubepy.LaunchError, match="cannot transpose"):
        x.transpose(0, 0, 1)


def test_a_kernel_tells_equal_tensors_apart():
    client = cubepy.client("debug")
    other = client.zeros(1)

    @cubepy.cube(launch=True)
    def rank(out: cubepy.Array[cubepy.i32]):
        out[0] = len(other.shape)

    for other in (client.zeros(1), client.zeros(())):
        rank[1, 1](out := client.zeros(1, np.int32))
        assert out.item() == other.ndim


def test_structs_are_data(client):
    @cubepy.struct
    class Body:
        position: cubepy.Vector[f32, 2]
        mass: f32

    bodies = client.array([Body((1, 2), 3), Body((4, 5), 6)])
    bodies[0] = Body((7, 8), 9)
    assert bodies.numpy()["position"].tolist() == [[7, 8], [4, 5]]
    assert client.full((1, 2), Body((0, 0), 2), Body).numpy()["mass"].tolist() == [[2, 2]]
    with pytest.raises(TypeError, match="cannot copy the fields"):
        bodies.copy_from(np.ones(2, [("mass", "f4"), ("position", "f4", 2)]))


@pytest.mark.only("cpu")
def test_what_numpy_assigns_is_copied(client):
    tensor = client.zeros((2, 2), np.uint64)
    tensor[0], tensor[1] = [[1, 2**64 - 1]], client.array(np.array([[[3, 4]]], np.uint64))
    assert [row.tolist() for row in tensor] == [[1, 2**64 - 1], [3, 4]]
    same(client.array(np.ma.array([1, 2])), np.array([1, 2]))


@pytest.mark.only("cpu")
@pytest.mark.parametrize("name", ["shape", "strides", "dtype"])
def test_a_tensors_form_cannot_be_set(client, name):
    with pytest.raises(AttributeError, match=name):
        setattr(client.zeros(6), name, (2, 3))
