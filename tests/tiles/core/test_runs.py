"""A unit moves runs of neighbours in one access, whatever the length of the rows."""

import numpy as np
import pytest

from cubepy import N, Tensor, tile


@tile.kernel
def copy_and_pad(copy: tile.Partition[N], padded: Tensor[N], x: Tensor[N]):
    values = tile.load_like(x, copy, padding=99)
    copy.store(values)
    tile.store(padded, (tile.index(0), tile.index(1)), values)


@pytest.mark.parametrize(
    ("dtype", "cut"), [("f4", (2, 1024)), ("u1", (4, 64)), ("f2", (1, 1280))], ids=str
)
def test_rows_may_end_anywhere_in_a_run(client, dtype, cut):
    data = np.random.default_rng(0).integers(1, 99, (3, 2048)).astype(dtype)
    x = client.array(data)
    for width in (1, 2, 3, 4, 15, 17, 514, 1023, 1025, 1543):
        copy, padded = client.zeros((4, 2048), dtype), client.zeros((4, 2048), dtype)
        copy_and_pad(copy[:3, :width].partition(cut), padded, x[:, :width])
        expected = np.zeros((4, 2048), dtype)
        expected[:3, :width] = data[:, :width]
        np.testing.assert_array_equal(copy.numpy(), expected)
        expected[: -(-3 // cut[0]) * cut[0], : -(-width // cut[1]) * cut[1]] = 99
        expected[:3, :width] = data[:, :width]
        np.testing.assert_array_equal(padded.numpy(), expected)
