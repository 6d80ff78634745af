"""Habits from other libraries either work, or get a message that gives cubepy's spelling."""

import datetime
import random

import numpy as np
import pytest

import cubepy
from cubepy import Array, CompileError, Vector, cube, f32, tile
from tests.frontend.tools import define, lowered
from tests.tools import run

TABLE = np.arange(30, dtype=np.float32).reshape(10, 3) ** 2


def kernel_of(body, parameters="x: Array[f32]", decorator="cube(launch=True)"):
    source = f"@{decorator}\ndef kernel({parameters}):\n    {body}\n"
    return define(source, random=random, datetime=datetime, TABLE=TABLE, ROW=TABLE[:, 1])["kernel"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("i, j = ABSOLUTE_POS", "ABSOLUTE_POS_X and ABSOLUTE_POS_Y"),
        ("i, j = CUBE_DIM", "CUBE_DIM_X and CUBE_DIM_Y"),
        ("i = UNIT_POS[0]", "UNIT_POS_X"),
        ("i = CUBE_POS.x", "CUBE_POS_X"),
        ("i = CUBE_DIM.x", "CUBE_DIM_X"),
        ("x[0] = random.random()", "kernels.random_uniform_at"),
        ("x[0] = random.uniform(0, x[1])", "kernels.random_uniform_at"),
        ("x[0] = np.random.randn()", "kernels.random_normal_at"),
        ("x[0] = datetime.datetime.now().second", "pass its result as an argument"),
        ("x[0] = x[0].to(f16)", "x.astype(dtype)"),
        ("x[0] = x[0].exp()", "write exp(x"),
        ("x[0] = vector(x[0], x[1]).norm()", "length(v)"),
        ("x[0] = x.size(0)", "x.shape[axis]"),
        ("x[0] = x.shape(0)", "x.shape[axis]"),
        ("x[0] = x.strides(0)", "x.strides[axis]"),
        ("x[0] = x.norm()", "np.linalg.norm(x)"),
        ("x[0] = x.max(dim=0)", "max(): got an unexpected keyword argument 'dim'"),
        ("x[0] = bitcast(u8, x[0])", "Vector[u8, 4]"),
        ("x[0] = bitcast(f64, x[0])", "a type of 32 bits"),
    ],
)
def test_a_hint_in_a_kernel(body, words):
    with pytest.raises(CompileError) as caught:
        lowered(kernel_of(body))
    assert words in caught.value.message + caught.value.hint


@pytest.mark.parametrize(
    ("expression", "message", "hint"),
    [
        ("v.max(dim=1)", "max(): ", "axis="),
        ("v.argmin(dim=1)", "argmin(): ", "axis="),
        ("v.mean(dim=1)", "mean(): ", "axis="),
        ("tile.sum(v, 1, keepdim=True)", "sum(): ", "keepdims="),
        ("v.to(f16)", "`to`", "astype"),
        ("v.half()", "`half`", "astype(f16)"),
        ("v.norm()", "`norm`", "sqrt((x * x).sum(axis))"),
        ("tile.load(x, 0, 4, mask=v > 0)", "load(): ", "tile.gather"),
        ("tile.load(x, 0, 4, other=0)", "load(): ", "padding="),
        ("tile.store(x, 0, v, mask=v > 0)", "store(): ", "tile.scatter"),
    ],
)
def test_a_hint_in_a_tile_kernel(expression, message, hint):
    kernel = kernel_of(f"v = tile.ones((4, 4)); {expression}", decorator="tile.kernel")
    with pytest.raises(CompileError) as caught:
        lowered(kernel._kernel)
    assert message in caught.value.message and hint in caught.value.hint


def test_the_options_of_tritons_launches():
    kernel, x = kernel_of("pass", decorator="tile.kernel"), np.zeros(4, np.float32)
    for attempt in (
        lambda: kernel[1](x, num_warps=4),
        lambda: kernel.configure(1, num_warps=4),
        lambda: tile.kernel(num_warps=4),
        lambda: kernel_of("pass")[1, 1](x, num_warps=4),
    ):
        with pytest.raises(TypeError, match=r"num_warps.*leave it out"):
            attempt()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_another_librarys_array_for_a_partition(library):
    kernel = kernel_of("z.store(1)", "z: tile.Partition[f32]", "tile.kernel")
    module = pytest.importorskip(library)
    x = module.zeros(8, dtype=module.float32)
    for launch in (kernel, kernel[2]):
        with pytest.raises(TypeError, match=r"from_dlpack\(x\).partition\(shape\)"):
            launch(x)
    kernel(cut := cubepy.from_dlpack(x).partition(4))
    assert cut.tensor.tolist() == [1] * 8


def test_an_array_of_other_vectors_is_refused(client):
    @cube(launch=True)
    def kernel(x: Array[Vector[f32, 3]]):
        x[1] = 1

    for shape in [(6, 4), (3, 2), (3, 2, 4)]:
        with pytest.raises(ValueError, match=r"vectors of 3.*reshape\(-1\)"):
            run(client, kernel, np.zeros(shape, np.float32))
    for shape in [(24,), (4, 6), (8, 3), (3, 8), (6, 1)]:
        (x,) = run(client, kernel, np.zeros(shape, np.float32))
        assert np.flatnonzero(x).tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("given", "count", "made", "to"),
    [
        ("u8", 2, "f16", "f16"),
        ("i8", 4, "i32", "i32"),
        ("f32", 2, "i64", "i64"),
        ("u32", 1, "i8", "Vector[i8, 4]"),
        ("f16", 4, "u32", "Vector[u32, 2]"),
        ("i32", 2, "i16", "Vector[i16, 4]"),
        ("i32", 2, "f32", "f32"),
    ],
)
def test_bitcast_between_numbers_and_vectors(client, given, count, made, to):
    x = np.array([0xC1, 0x3C, 0x85, 0xB9, 0x11, 0x42, 0xF3, 0xC4], np.uint8)
    x = x.view(getattr(cubepy, given).dtype)[:count]
    right = x.view(getattr(cubepy, made).dtype)
    value = f"Vector[{given}, {count}](x)" if count > 1 else "x[0]"
    kernel = kernel_of(f"out[:] = bitcast({to}, {value})", f"x: Array[{given}], out: Array[{made}]")
    np.testing.assert_array_equal(run(client, kernel, x, np.zeros_like(right))[1], right)


@pytest.mark.parametrize(
    "expression",
    ["ROW[t]", "TABLE[t, -1]", "TABLE[t, t % 3]", "TABLE[t].sum(1)", "TABLE[2][t % 3]"],
)
def test_a_tile_indexes_a_table(client, expression):
    body = f"t = tile.load(x, 0, 6); tile.store(out, 0, {expression})"
    launch = kernel_of(body, "x: Array[i32], out: Array[f32]", "tile.kernel").configure(
        1, client=client
    )
    t, out = np.array([9, 0, 4, 4, 7, 2], np.int32), np.zeros(6, np.float32)
    launch(t, out)
    np.testing.assert_array_equal(
        out, eval(expression, {"t": t, "TABLE": TABLE, "ROW": TABLE[:, 1]})
    )
    for wrong in (10, -1) if expression == "ROW[t]" else ():
        t[3] = wrong
        with pytest.raises(IndexError, match=f"index {wrong} is out of bounds for `ROW`"):
            launch(t, out)
