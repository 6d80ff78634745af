"""8-bit floats, against ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    Array,
    F,
    Matrix,
    Tensor,
    Vector,
    atomic_add,
    atomic_max,
    cube,
    f8e4m3,
    f8e5m2,
    f16,
    f32,
    i32,
    plane_shuffle_xor,
    struct,
)
from tests.frontend.tools import define, lowered
from tests.tools import assemble_ptx, run

BOTH = pytest.mark.parametrize("fp8", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])


def convert(x: Array, out: Array):
    out[ABSOLUTE_POS] = out.dtype(x[ABSOLUTE_POS])


def converted(client, x, dtype):
    out = np.zeros(len(x), dtype)
    cube(convert, launch=True).forall(len(x), client=client)(x, out)
    return out


def every(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def near_ties(dtype):
    """Each number of 5 significant bits, with its neighbours in `dtype`."""
    with np.errstate(invalid="ignore"):
        exact = (np.arange(1 << 13, dtype="u4") << 19).view("f4").astype(dtype)
        return np.concatenate([exact, *(np.nextafter(exact, way) for way in (np.inf, -np.inf))])


@BOTH
def test_rounding_gives_the_bits_that_ml_dtypes_does(client, fp8):
    for x in (near_ties("f4"), every(np.float16), every(np.int16)):
        with np.errstate(all="ignore"):
            right = x.astype(fp8)
        found = converted(client, x, fp8)
        if x.dtype == np.float16:  # a device need not keep the sign of a NaN that it widens
            found, right = (y.astype("f4") for y in (found, right))
        else:
            found, right = found.view("u1"), right.view("u1")
        np.testing.assert_array_equal(found, right)


@BOTH
def test_an_f64_is_rounded_once(client, fp8):
    finite = np.sort([x for x in every(fp8).astype("f8") if math.isfinite(x) and x > 0])
    ties = (finite[:-1] + finite[1:]) / 2
    x = np.concatenate([ties * (1 - 1e-12), ties * (1 + 1e-12)])
    np.testing.assert_array_equal(
        converted(client, x, fp8).astype("f8"), [*finite[:-1], *finite[1:]]
    )


@BOTH
def test_every_value_is_widened_exactly(client, fp8):
    x = every(fp8)
    for dtype in ("f4", "f2", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
        with np.errstate(all="ignore"):
            found, right = (
                converted(client, x, dtype).astype("f4"),
                x.astype("f4").astype(dtype).astype("f4"),
            )
        np.testing.assert_array_equal(found, right)
        assert (np.signbit(found) == np.signbit(right))[right == 0].all()


@BOTH
def test_arithmetic_is_in_f32(client, fp8):
    @cube(launch=True)
    def kernel(x: Array[F], scale: F, out: Array[Vector[f32, 6]], narrow: Array[F]):
        i = ABSOLUTE_POS
        a, b = x[i], plane_shuffle_xor(x[i], 1)
        total = F(0)
        for j in range(i % 4):
            total += x[j] * scale
        out[i] = a * b, a * 1000, math.exp(-abs(a)), np.where(a < b, a, -np.inf), total, max(a, 0.1)
        narrow[i] = a / 3 + b if i % 2 else a
        assert (a + b).dtype == (a * f16(1)).dtype == (-a).dtype == f32

    x = np.random.default_rng(0).normal(0, 30, 64).astype(fp8)
    _, out, narrow = run(client, kernel, x, 1.5, np.zeros((64, 6), "f4"), x, dim=64)
    a, i = x.astype("f4"), np.arange(64)
    b, totals = a[i ^ 1], np.cumsum([0, *a[:3] * 1.5])[i % 4]
    right = (
        a * b,
        a * 1000,
        np.exp(-abs(a)),
        np.where(a < b, a, -np.inf),
        totals,
        np.maximum(a, 0.1),
    )
    np.testing.assert_allclose(out.T, right, 1e-6, 1e-30)
    assert list(narrow) == list(np.where(i % 2, a / 3 + b, a).astype(fp8))


@pytest.mark.only("debug")
def test_reductions_and_helpers_keep_f32(client):
    @cube
    def added(item: F, total: F):
        return total + item

    @cube(launch=True)
    def kernel(x: Tensor[f8e4m3], out: Array[f32]):
        m = Matrix[f8e4m3, 2, 2](x)
        out[:4] = x.sum(), x[0].prod(), x.mean(), x[0] @ x[1]
        out[4:] = m.sum(0)[0], np.trace(m), np.linalg.det(m), added(x[0, 0], f32(0.01))

    x = np.array([[448, 3], [1.125, 9]], np.float32)
    right = x.sum(), x[0].prod(), x.mean(), x[0] @ x[1], 449.125, 457, np.linalg.det(x), 448.01
    out = run(client, kernel, x.astype(f8e4m3), np.zeros(8, np.float32))[1]
    np.testing.assert_allclose(out, right, 1e-6)


@struct
class Block:
    scale: f8e5m2
    weights: Vector[f8e4m3, 3]


def test_fields_tables_and_atomics(client):
    table = np.array([0.5, -448, 3], ml_dtypes.float8_e4m3fn)

    @cube(launch=True)
    def kernel(blocks: Array[Block], counts: Array[f8e4m3], out: Array[f32]):
        i = ABSOLUTE_POS
        out[i] = (blocks[i].weights * blocks[i].scale).sum() + table[i % 3] + i32(blocks[i].scale)
        counts[0] += 1
        atomic_add(counts, 1, 0.5)
        atomic_max(counts, 2, i)

    blocks = np.zeros(8, Block)
    blocks["scale"], blocks["weights"] = np.arange(8), [448, 448, 1]
    _, counts, out = run(client, kernel, blocks, np.zeros(4, f8e4m3), np.zeros(8, "f4"), dim=8)
    assert list(counts) == [8, 4, 7, 0]
    assert list(out) == [898 * i + float(table[i % 3]) for i in range(8)]


@pytest.mark.parametrize("value", ["500", "-math.inf", "f8e4m3(1e3)"])
def test_a_literal_must_fit(value):
    source = f"@cube(launch=True)\ndef kernel(x: Array[f8e4m3]):\n    x[0] = {value}"
    with pytest.raises(cubepy.CompileError, match="does not fit in f8e4m3"):
        lowered(define(source)["kernel"])


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
def test_cuda_converts_with_its_instructions(arch):
    @cube(launch=True)
    def kernel(x: Array[f8e4m3], y: Array[f8e5m2]):
        x[0], y[0] = y[1], x[1]

    text = kernel.compile("ptx", arch=arch).text
    assemble_ptx(text.encode())
    for name in ("satfinite.e4m3x2", "satfinite.e5m2x2", "f16x2.e4m3x2"):
        assert (name in text) == (arch != "sm_80")


@pytest.mark.only("cpu", "cuda")
@BOTH
def test_torch_and_dlpack(client, fp8):
    torch = pytest.importorskip("torch")
    dtype, device = getattr(torch, np.dtype(fp8).name), client.name.partition(":")[0]
    x = torch.linspace(-400, 400, 99, device=device)
    out = torch.empty(99, dtype=dtype, device=device)
    cube(convert, launch=True).forall(99)(x, out)
    assert torch.equal(out.float(), x.to(dtype).float())
    tensor = cubepy.from_dlpack(out)
    assert tensor.dtype == fp8 and torch.from_dlpack(tensor).dtype == dtype
