"""Gathers and scatters of rows move several elements at a time, and keep their masks."""

import numpy as np
import pytest

from cubepy import Tensor, f32, i32, tile


@tile.kernel
def move_rows(out: Tensor[f32], x: Tensor[f32], sources: Tensor[i32], targets: Tensor[i32]):
    columns = tile.arange(64)
    rows = tile.gather(x, (tile.load(sources, 0, 16)[:, None], columns), padding=-1)
    tile.scatter(out, (tile.load(targets, 0, 16)[:, None], columns), rows)


@pytest.mark.parametrize("width", [64, 38])
def test_rows_and_columns_outside_the_tensors_are_padded_or_dropped(gpu, width):
    x = np.arange(9 * 64, dtype=np.float32).reshape(9, 64)
    sources, targets = np.arange(16, dtype=np.int32) * 5 % 11 - 1, np.arange(14, -2, -1, np.int32)
    out, expected = gpu.zeros((14, 64)), np.zeros((14, 64))
    move_rows[1](
        out[:, :width], gpu.array(x)[:, : width - 1], gpu.array(sources), gpu.array(targets)
    )
    for source, target in zip(sources, targets, strict=True):
        if 0 <= target < 14:
            expected[target, :width] = -1
            expected[target, : width - 1] = x[source, : width - 1] if 0 <= source < 9 else -1
    np.testing.assert_array_equal(out.numpy(), expected)


def test_the_accesses_are_wide(interpreter):
    x, places = interpreter.zeros((16, 64)), interpreter.zeros(16, i32)
    said = str(move_rows[1].explain(interpreter.zeros((16, 64)), x, places, places))
    assert "`x` moves 16 bytes" in said and "`out` moves 16 bytes" in said
