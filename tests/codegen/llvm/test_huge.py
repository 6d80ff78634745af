import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, cube, i32, unroll
from cubepy.codegen.llvm import toolchain
from tests.tools import run


@pytest.mark.only("cuda", "cpu")
def test_a_kernel_too_large_for_llvms_optimiser_is_still_right(client, monkeypatch):
    monkeypatch.setattr(toolchain, "_FULLY_OPTIMIZED_LINES", 500)
    monkeypatch.setenv("CUBEPY_CACHE", "0")
    verdicts, is_huge = [], toolchain.is_huge
    monkeypatch.setattr(toolchain, "is_huge", lambda t: verdicts.append(is_huge(t)) or verdicts[-1])
    chosen, pipeline = [], toolchain._pipeline
    monkeypatch.setattr(
        toolchain, "_pipeline", lambda names: chosen.append(names) or pipeline(names)
    )

    @cube(launch=True, optimize=False)
    def kernel(x: Array[i32], out: Array[i32]):
        total = i32(0)
        for n in unroll(range(60)):
            if x[ABSOLUTE_POS + n] > 2:
                total = total * 3 + x[n]
        out[ABSOLUTE_POS] = total

    x = np.random.default_rng(0).integers(0, 6, 520, np.int32)
    right = np.zeros(20, np.int32)
    for n in range(60):
        right = np.where(x[n : n + 20] > 2, right * 3 + x[n], right)
    assert np.array_equal(run(client, kernel, x, np.zeros(20, np.int32), dim=20)[1], right)
    assert any(verdicts) and toolchain._LINEAR_PASSES in chosen
