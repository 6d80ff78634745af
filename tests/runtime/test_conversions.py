"""`astype`, `fill`, `view` and fields of tensors, and tensors that are passed for numbers."""

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, F, Vector, bf16, cube, f16, f32, i32, struct, u8, u32


@struct
class Body:
    mass: f32
    at: Vector[f32, 3]
    kind: u8


def test_astype_converts_as_numpy_does(client):
    x = np.linspace(-100, 100, 24, dtype=np.float32).reshape(4, 6)
    t = client.array(x)
    for dtype in (np.int8, ml_dtypes.bfloat16, np.bool_):
        found = t.T[::2].astype(dtype)
        assert found.dtype == dtype and found.tolist() == x.T[::2].astype(dtype).tolist()
    assert client.array([1 + 2j], np.complex64).astype(f32).tolist() == [1]
    assert t.astype(f32, copy=False) is t
    t.astype(f32).fill(0)
    assert t.tolist() == x.tolist()


def test_fill(client):
    t = client.zeros((2, 3), i32)
    t[:, ::2].fill(2.9)
    t[1].fill(t[0, 0])
    assert t.tolist() == [[2, 0, 2], [2, 2, 2]]
    with pytest.raises(ValueError, match="one value"):
        t.fill([1, 2, 3])


def test_a_view_of_another_type_shares_the_bytes(client):
    x = np.arange(48, dtype=np.uint8).reshape(3, 16)
    t = client.array(x)
    assert t[::2, 4:].view(u32).tolist() == x[::2, 4:].view(np.uint32).tolist()
    t.view(u32).view(f16)[1].fill(1.0)
    x.view(np.float16)[1] = 1
    assert t.tolist() == x.tolist()
    assert t.view(Vector[bf16, 4]).shape == (3, 2, 4)
    for part, why in [(t.T, "not contiguous"), (t[:, :6], "no multiple"), (t[:, 1:5], "multiples")]:
        with pytest.raises(ValueError, match=why):
            part.view(u32)


def test_a_field_is_a_view(client):
    bodies = np.zeros(4, Body)
    bodies["mass"], bodies["at"] = range(4), np.arange(12).reshape(4, 3)
    t = client.array(bodies)
    assert t["at"][1:].tolist() == bodies["at"][1:].tolist()
    t["kind"][::2] = 7
    t["mass"] = t["at"][:, 1]
    found = t.numpy()
    assert found["kind"].tolist() == [7, 0, 7, 0] and found["mass"].tolist() == [1, 4, 7, 10]
    with pytest.raises(ValueError, match="no field 'size'"):
        t["size"]


@cube(launch=True)
def affine(x: Array[F], scale: float, shift: F, times: u8):
    for _ in range(times):
        x[ABSOLUTE_POS] = x[ABSOLUTE_POS] * scale + shift


def test_a_tensor_with_no_axes_is_read_on_the_device_as_a_number(client):
    x, numbers = client.ones(4), client.array([2, 1], f32)
    with client.graph() as graph:
        affine.forall(4)(x, numbers[0], numbers[1], 1)
    graph.replay()
    numbers.copy_from([10, 5])
    graph.replay()
    assert x.tolist() == [35] * 4
    affine.forall(4)(x, 1.0, 2.0, client.array(3))
    assert x.tolist() == [41] * 4


def test_what_cannot_stand_for_a_number():
    client = cubepy.client("debug")
    x = client.ones(4)
    with pytest.raises(TypeError, match="must be a number, not Tensor"):
        affine.forall(4)(x, client.ones(1), 0.0, 1)
    with pytest.raises(cubepy.CompileError, match="`scale` is an item of `x`"):
        affine.forall(4)(x, x[0], 0.0, 1)
    with pytest.raises(cubepy.CompileError, match="`times`"):
        affine.forall(4)(x, 1.0, 0.0, client.ones(()))
    with pytest.raises(ValueError, match="does not fit in u8"):
        affine.forall(4)(x, 1.0, 0.0, client.array(300))
        client.sync()


def test_torchs_tensor_can_stand_for_a_number():
    torch = pytest.importorskip("torch")
    x = torch.ones(2)
    affine.forall(2, client="cpu")(x, torch.tensor(3.0), torch.tensor(1.0), 2)
    assert x.tolist() == [13, 13]
