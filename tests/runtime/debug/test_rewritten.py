"""The operations that only the optimiser makes."""

import numpy as np
import pytest

from cubepy import UNIT_POS, Array, cube, i32
from cubepy.codegen.interpreted import interpreted
from cubepy.codegen.targets import ptx_target
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import TRUE, Buffer, Function
from cubepy.runtime.debug.client import rewriting_client
from cubepy.runtime.debug.interpreter import Interpreter

pytestmark = pytest.mark.only("debug")


def staged_copy(client, skew=0, pending=0, barrier=True):
    """Each of two units fetches four items into shared memory, and stores the other's."""
    b, grid = Builder(), Grid((2, 1, 1))
    x, out = Buffer("x", "global", i32, argument=0), Buffer("out", "global", i32, argument=1)
    stage = Buffer("stage", "shared", i32, 8, alignment=16)
    out.written = stage.written = True
    own = b.op("mul", b.position(grid, "unit", None), 4)
    args = [own, TRUE, b.op("add", own, skew)]
    b.emit("copy_async", args, buffer=stage, source=x, type=i32, count=4)
    b.emit("commit_copies")
    b.emit("wait_copies", pending=pending)
    if barrier:
        b.emit("barrier", scope="cube")
    items = b.emit("load", [b.op("sub", 4, own), TRUE], [i32] * 4, buffer=stage, aligned=True)
    b.emit("store", [own, TRUE, *items], buffer=out, aligned=True)
    program = interpreted(Function("copy", b.region, grid, [x, out]), client._target, {})
    tensors = {x: client.arange(9), out: client.zeros(8, i32)}
    error = Interpreter(program, marks_returns=False).launch((1, 1, 1), tensors, {})
    return str(error) if error else tensors[out].numpy().tolist()


def test_wide_accesses_and_background_copies(client):
    assert staged_copy(client) == [4, 5, 6, 7, 0, 1, 2, 3]
    assert "not aligned to 16 bytes" in staged_copy(client, skew=1)
    assert "out of bounds" in staged_copy(client, skew=4)
    assert "uninitialised" in staged_copy(client, pending=1)
    assert "data race" in staged_copy(client, barrier=False)


def test_an_unchecked_launch_of_rewritten_code_cannot_leave_its_tensors(client):
    @cube(launch_unchecked=True)
    def kernel(out: Array[i32], start: int):
        out[start + UNIT_POS] = 1

    rewriting, out = rewriting_client(ptx_target("sm_90")), np.zeros(6, np.int32)
    for start in (-1, 1):
        with pytest.raises(IndexError, match="out of bounds"):
            kernel.launch_unchecked(rewriting, 1, 4, out[1:5], start)
    assert out.tolist() == [0, 1, 1, 1, 1, 0]
