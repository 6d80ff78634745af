"""Products of 8-bit floats. The interpreter cuts the instructions' sums as short as a GPU may."""

import numpy as np
import pytest

from cubepy import Comptime, Tensor, f8e4m3, f8e5m2, f16, f32, tile
from cubepy.codegen.targets import ptx_target
from cubepy.runtime.debug.client import rewriting_client
from tests.tools import assemble_ptx


@tile.kernel
def product(
    out: tile.Partition[f32], a: Tensor, b: Tensor, step: Comptime[int], how: Comptime[str]
):
    (m, n), i, j = out.shape, tile.index(0), tile.index(1)
    acc = tile.zeros((m, n), f32)
    for k in range(tile.num_tiles(a, 1, step)):
        x, y = tile.load(a, (i, k), (m, step)), tile.load(b, (j, k), (n, step))
        if how == "computed":
            x = (x * 2).astype(a.dtype)
        acc += (x @ y.T) * 2 if how == "scaled" else x @ y.T
    out.store(acc)


def check(client, types, shape, step, how="plain", k=512):
    """The first term is so large that the others would be lost in 13 bits of fraction."""
    random, (m, n) = np.random.default_rng(0), shape
    a, b = (random.integers(-2, 3, (rows, k + 16)).astype("f4") for rows in (m + 8, n))
    a[:, :128], b[:, :128], a[:, 0], b[:, 0] = 0, 0, 192, 384
    args = client.array(a.astype(types[0])), client.array(b.astype(types[1])), step, how
    out = client.zeros((m + 8, n), f32).partition(shape)
    product(out, *args)
    np.testing.assert_array_equal(out.tensor.numpy(), a @ b.T * (1 + (how != "plain")))
    return product.explain(out, *args).fired


@pytest.mark.parametrize(
    ("types", "shape", "step", "how"),
    [
        ((f8e4m3, f8e4m3), (128, 256), 128, "plain"),
        ((f8e5m2, f8e4m3), (256, 64), 128, "scaled"),
        ((f8e4m3, f8e5m2), (64, 144), 128, "computed"),
        ((f8e5m2, f8e5m2), (64, 16), 256, "computed"),
        pytest.param((f8e5m2, f8e5m2), (64, 16), 256, "scaled", marks=pytest.mark.large),
    ],
    ids=str,
)
def test_on_hopper(hopper, types, shape, step, how):
    assert "warpgroups" in check(hopper, types, shape, step, how, k=256)


@pytest.mark.parametrize(
    ("arch", "right"), [("sm_89", f8e5m2), ("sm_80", f8e5m2), ("sm_89", f16)], ids=str
)
def test_on_the_tensor_cores_of_planes(arch, right):
    client = rewriting_client(ptx_target(arch))
    assert "tensor cores of planes" in check(client, (f8e4m3, right), (32, 16), 64, k=192)


def test_the_instruction_of_sm_89():
    values = {"a.dtype": f8e4m3, "b.dtype": f8e5m2, "a.ndim": 2, "b.ndim": 2, "out.shape": (32, 16)}
    text = product.compile("ptx", values | {"step": 64, "how": "plain"}, arch="sm_89").text
    assert "m16n8k32.row.col.f32.e4m3.e5m2.f32" in text
    assemble_ptx(text.encode())


def test_on_every_client(client):
    check(client, (f8e4m3, f8e5m2), (16, 8), 32, k=144)
