import dataclasses

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, Tensor, cube, f32
from tests.platforms import open_as, watch_modules


@pytest.mark.only("wgpu")
def test_short_loops_are_unrolled_for_naga(client, monkeypatch):
    @cube(launch_unchecked=True, optimize=False)
    def least(x: Tensor[f32], out: Array[f32]):
        best = np.inf
        for i in range(x.shape[1] // 12):
            for j in range(12):
                best = min(best, x[ABSOLUTE_POS, 12 * i + j] + j)
        out[ABSOLUTE_POS] = best

    device, modules = open_as("unknown planes"), watch_modules(monkeypatch)
    features = device._target.features | {"tunes_loops"}
    device._target = dataclasses.replace(device._target, features=features)
    x, out = np.random.default_rng(0).integers(-99, 99, (64, 36)).astype("f4"), np.zeros(64, "f4")
    x[1, 17] = np.nan
    least.launch_unchecked(device, 1, 64, x, out)
    np.testing.assert_array_equal(out, (x + np.arange(36) % 12).min(1))
    assert modules[-1].count("FMin") == 12
