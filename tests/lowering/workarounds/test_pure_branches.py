import dataclasses
import math

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, cube, f32, i32
from cubepy.codegen.spirv import emitter
from tests.platforms import open_as
from tests.tools import run


@pytest.mark.only("wgpu")
def test_only_branches_with_effects_remain(client, monkeypatch):
    @cube(launch=True)
    def branching(x: Array[f32], n: Array[i32]):
        v, k = x[ABSOLUTE_POS], n[ABSOLUTE_POS]
        if k != 0:
            v = math.sqrt(v) if v > 1 else v / f32(k)
        if k < 0:
            n[ABSOLUTE_POS] = 7
        x[ABSOLUTE_POS] = v

    device, emitted, emit = open_as("unknown planes"), [], emitter.emit
    monkeypatch.setattr(emitter, "emit", lambda *args: emitted.append(args[0]) or emit(*args))
    features = device._target.features - {"exact_division"} | {"avoids_branches"}
    device._target = dataclasses.replace(device._target, features=features)
    x, n = np.float32([9, 9, 2.0**-140, 3e38, -5, np.nan]), np.int32([0, 1, 4, -1, -10, 3])
    values, counts = run(device, branching, x, n, dim=6)
    np.testing.assert_array_equal(values, [9, 3, 2.0**-142, np.sqrt(x[3]), 0.5, np.nan])
    assert counts.tolist() == [0, 1, 4, 7, 7, 3]
    branches = [op for op in emitted[-1].walk() if op.name == "if"]
    assert branches and all(any("buffer" in op.attrs for op in x.walk()) for x in branches)
