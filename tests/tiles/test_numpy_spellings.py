"""One function runs on NumPy's arrays and on tiles, and must give the same."""

import math

import numpy as np
import pytest

import cubepy as cp
from cubepy import Tensor, f32, tile
from tests.tiles.core.test_operations import check, small

WEIGHTS = np.arange(30, dtype=np.float32).reshape(6, 5)
BELOW = np.tri(5, 6, dtype=bool)


def axes(x):
    turned = np.swapaxes(np.expand_dims(x, (0, 2)), 1, -1).squeeze(0)
    return np.squeeze(turned.mT).swapaxes(0, 1) + x.mT.mT


def moments(x):
    return x.var(1, keepdims=True) + np.std(x, axis=0, ddof=1) + np.var(x)


def triangles(x):
    return np.tril(x.clip(max=3), -1) - np.triu(x[0]).sum(0) + np.triu(np.full_like(x, 7), k=2)


def likes(x):
    return np.zeros_like(x, np.int8) + np.ones_like(x) + np.broadcast_to(x[0], (2, 5, 6))


def constants(x):
    kept = np.where(BELOW, x, WEIGHTS.T) * (np.arange(6) > x) + np.maximum(x, np.arange(5)[:, None])
    return (kept @ WEIGHTS).T @ (np.eye(5, dtype=np.float32) @ x)


def roundings(x):
    return np.round(x / 3, 1) + np.round(x / 2)


@pytest.mark.parametrize("function", [axes, moments, triangles, likes, constants, roundings])
def test_tiles_follow_numpy(client, function):
    x = small((5, 6))
    check(client, function, np.float32(function(x)), x, rtol=1e-5)


@pytest.mark.only("debug")
def test_tiles_are_stacked_and_joined(client):
    def function(x):
        pairs = np.stack([x[:, ::2], -x[:, 1::2]], -1).transpose(None)
        turned = np.concatenate((np.transpose(x, axes=(1, 0)), WEIGHTS[:2]))
        return np.concatenate([pairs, turned, x[0].transpose(0)], None)

    x = small((5, 6))
    check(client, function, function(x), x)


def test_lists_and_constant_arrays_index_and_fill_tensors():
    places = np.array([3, 0, 5])

    @tile.kernel
    def kernel(own: tile.Partition[f32], out: Tensor[f32], x: Tensor[f32]):
        own.store(WEIGHTS[1])
        tile.store(out, [0, 0], tile.extract(tile.load(x, [1, 0], [2, 6]), [1, 0], [1, 6]))
        tile.store(out, (1, 0), WEIGHTS[2])
        tile.scatter(out, (2, places), tile.gather(x, (4, places[::-1]), places, places != 0))

    client, x = cp.client("debug"), small((5, 6))
    own, out, right = client.zeros(5), client.zeros((3, 6)), np.zeros((3, 6))
    kernel(own.partition(5), out, x)
    right[0], right[1, :5], right[2, places] = x[3], WEIGHTS[2], (x[4, 5], 0, x[4, 3])
    assert own.tolist() == WEIGHTS[1].tolist() and out.tolist() == right.tolist()


def test_a_tile_has_a_logarithm_to_any_base(client):
    x = np.abs(small((5, 6))) + 2
    check(client, lambda x: math.log(x, 3), np.float32(np.log(x) / np.log(3)), x, rtol=1e-5)


def test_a_tensor_is_transposed_in_a_kernel(client):
    @cp.cube(launch=True)
    def pick(t: Tensor[f32], out: cp.Array[f32]):
        out[0], out[1] = t.mT[1, 3, 2], t.transpose(2, 0, 1)[3, 0, 1]
        out[2], out[3] = np.transpose(t, [1, 0, -1])[2, 0, 1], t.transpose()[3, 1, 0]

    t, out = np.arange(24, dtype=np.float32).reshape(2, 3, 4), client.zeros(4)
    pick[1, 1](client.array(t), out)
    assert out.tolist() == [t[1, 2, 3], t[0, 1, 3], t[0, 2, 1], t[0, 1, 3]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tile.dot(x, x), "write a @ b"),
        (lambda x: tile.zeros_like(x), r"write np\.zeros_like"),
        (lambda x: x[..., ...], "only one `...`"),
        (lambda x: x.sum(0, f32), "`keepdims` must be True or False"),
        (lambda x: x.sum((0, -1)), "repeats an axis"),
        (lambda x: x.argmax((0,)), "an axis must be an integer"),
        (lambda x: x[True], "not bool"),
        (lambda x: tile.arange(0, 4), r"start \+ tile\.arange"),
        (lambda x: np.stack([x, x[1:]]), "cannot be stacked"),
        (lambda x: tile.reduce(x, 0, np.add, 10), "10.0 is not the function's identity"),
        (lambda x: x.mT, "two axes or more"),
        (lambda x: x.squeeze(0), "size not equal to one"),
        (lambda x: x + np.ones(3), "cannot be broadcast"),
    ],
)
def test_what_tiles_lack_is_named(function, message):
    compiled = cp.cube(function)

    @tile.kernel
    def kernel(out: tile.Partition[f32]):
        out.store(compiled(tile.ones(4)))

    with pytest.raises(cp.CompileError, match=message):
        kernel.compile("cpu", {"out.shape": (4,)})
