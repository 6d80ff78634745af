"""Arithmetic, reductions and products of views, with NumPy as the oracle."""

import re

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, CompileError, Matrix, Tensor, Vector, cube, f32, i32, struct
from cubepy.compiler import driver
from tests.frontend.array_expressions.against_numpy import agrees, launched, whole_numbers
from tests.frontend.tools import define

ARITHMETIC = [
    "out[0] = x * y - 2 / (abs(y) + 1)",
    "out[:5] = np.where(a > b, a, np.maximum(b, 0)) + x",
    "out[:] = x[:, None] * y + x[:1] + y[j:j + 1]",
    "out[:5] = (cube3[0] + cube3[i:j, ::-1][1]) ** 2",
    "out[0] = (n // 2 + (n & 3) - (n > 0)).astype(f32)",
    "out[0, :3] = x[:3] + np.array([1, 2, 3]) + (4, 5, 6) + [i, j, 0.5]",
    "out[:5, :2] = a[:, :2] * np.array([i, j])",
    "out[:, :5] = (a + b).T; out[6] = (a - b)[i] + (a - b)[-1, ::-1]; out[0, 0] = (x + y)[j]",
    "out[0, :3] = x[::j] + y[::-j]; out[1, :4] = x[::i - j]",
    "out[0] = np.clip(x, -2, y).round(); out[1, 1:] = np.diff(x); out[2] = np.arange(len(x)) * j",
    "out[0] = np.flip(x) + np.ones_like(y); out[1, :4] = np.diagonal(sq) + sq.trace()",
    "out[:5] = np.broadcast_to(x, (5, 7)) + np.expand_dims(a[:, 0], 1); out[6] = a[:1].squeeze(0)",
    "for k, v in enumerate(x * y):\n    out[0, k] = v\np, q = x[:2] + 1\nout[1, 0] = p * q",
    "out[:2] = (x, y * 2); out[2] = range(7); out[3] = a[None, None, 2]",
    "out[0, 0] = (y[2] in x * 2) + 2 * (y[2] in y)",
    "np.add(x, y, out=out[0]); np.copyto(out[1], x); out[2], out[3] = np.modf(x / 4)",
    "out[0] = np.roll(x, j - 5) + np.concatenate([x[j:], n[:j]]); out[:, 5:] = np.stack([x, y], 1)",
    "v = np.zeros(3, f32); v[:] = x[j:j + i]; out[0, :3] = v; out[1, :6] = v[col % 3] + x.item(j)",
    "out[0, :3] = np.cross(a[0, :3], a[1, :3]); out[1, :3] = sorted(x[j:j + 3])",
]
REDUCTIONS = [
    "out[0, 0] = (x > 0).sum(); out[0, 1] = a[i:i + 3, j:j + 3].sum(); x[2] = a[j:j + 3].sum()",
    "out[0] = (a.min(), a.max(), a.argmin(), a.argmax(), a.mean(), a.std(), np.ptp(a))",
    "out[0] = a.sum(0); out[1, :5] = a.max(axis=-1); out[2] = cube3.mean(axis=(0, 1))",
    "out[0] = a.argmin(0); out[1] = np.var(a, axis=0, ddof=1); out[2] = np.count_nonzero(a, 0)",
    "out[:5] = (a - a.mean(axis=0)) / (1 + a.std(axis=1, keepdims=True))",
    "out[0] = (a > 5).any(0); out[1] = np.all(a > -8, axis=0); out[2, 0] = np.allclose(x, x + 0)",
    "out[0, :4] = small.sum(1); out[1, 0] = small.mean(); out[1, 1] = small.sum(dtype=u8)",
    "out[0, :3] = half.sum(), (half * half).max(), half[:3].prod(); out[1, 0] = n.prod()",
    "out[0, :3] = x.sum(where=y > 0), x.max(initial=50), a.mean(where=x > 0)",
    "out[0, :2] = x[:0].sum(), x[:0].max(initial=-1); x[2] = x[4] = np.nan; out[1, 0] = x.argmax()",
    "norm = np.linalg.norm; out[0, :4] = norm(a[i] - b[j]), norm(a), norm(x, 1), norm(n, np.inf)",
    "norm = np.linalg.norm; out[0] = norm(a, axis=0); y[:3] = norm(a, 1), norm(x, 3), norm(x, 0)",
    "out[0] = x.cumsum(); out[1:6] = np.cumsum(a, axis=0); out[6, :6] = n[:6].cumprod()",
    "out[0, :4] = x[x > 0].mean(), a[a < b].max(), len(x[y > 0]), np.sum(a[b[:, 0] > 0])",
    "x[j] = np.nan; out[0, :3] = np.nansum(x), np.nanmax(x), np.nanmin(x[j:])",
    "out[0] = np.average(a, 0, abs(y[:5]) + 1); x[0] = np.array_equal(x, x + 0)",
    "m = np.array([[i, 2], [j, -4]]); out[0, :2] = m.sum(0); out[1, :2] = m.argmax(1) + m.std()",
]
PRODUCTS = [
    "out[0, 0] = x[col[i:j]] @ y[i:j]; out[0, 1] = (x[col[i:]] * y[:5]).sum()",
    "out[:5, :5] = a @ b.T; out[5, :5] = a @ x; out[6] = a[:, 0] @ (b + 1)",
    "out[:3, :5] = cube3 @ x; out[4] = np.dot(a.T, b @ y); out[5, 0] = np.vdot(a, b)",
    "sq @= sq.T",
    "out[:] = np.outer(x, y); out[0, :2] = np.array([[1, 2, 3], [4, i, 6]]) @ x[:3]",
]
INDEXING = [
    "out[:6] = a[col]; out[6, :6] = a[col, col]; out[0, :2] = a[[0, -1], j]",
    "out[:6, :3] = cube3[:, col, i].T; out[:2, :5] = cube3[[0, 2], :, [1, 3]]",
    "out[0, col] = x[1:]; out[1:3, [0, -1]] = 5; out[6, :6] = (x + y)[col] + np.take(x, col)",
    "x[x < 0] = 0; a[a > b] += 1; b[a[:, 0] > 0] = -1",
    "out[0] = a.ravel()[5:12]; out[1] = a.T.ravel()[:7]; out[2] = a[:, 1:].reshape(3, -1)[1, :7]",
    "a.flat[j] = 50; a.T.flat[8] = 60; a[:, 1:].flat[j + 4] += 1; out[0, 0] = sum(a.T.flat)",
    "a.reshape(7, 5)[i] = 0; b.ravel()[::2] = 1; c = a.flatten(); c[0] = 9; out[0] = c[:7]",
]
NAMED = [
    "d = a[0] - a[1]; a[0, 2] = 100; out[0] = d",
    "d = a[i] - a[j]; a[i] += d; a[j] -= d",
    "kept = a[0].copy(); a[0] = a[1]; a[1] = kept",
    "a[0], a[1] = a[1].copy(), a[0].copy()",
    "d = x * 2\nfor k in range(j):\n    out[k] = d\n    x[k] += 1",
    "d = x + y; e = d; d += 1; d[i] = 0; d[2:][1:] *= 2; out[0] = e",
    "total = np.zeros_like(x)\nfor row in a:\n    total += row\nout[0] = total",
    "d = x * 2\nif i > 0:\n    d = y * 3\nout[0] = d + (x + 1 if j > 5 else y)",
    "c = np.clip(x, None, None); c[0] = 50; same = np.asarray(x); same[1] = 50; out[0] = c",
    "e = np.exp(x - x.max()); x[:] = e / e.sum()",
    "d = long + 1; d *= 2; out[0, 0] = d.sum(); long[0] = 3",
    "d = long * 2\nif i > 5:\n    long[0] = 1\nelse:\n    out[0, 0] = d.sum()",
]
CASES = ARITHMETIC + REDUCTIONS + PRODUCTS + INDEXING + NAMED


@pytest.mark.parametrize("body", CASES)
def test_it_gives_numpys_result(body):
    agrees("debug", body)


@pytest.mark.without("debug")
def test_a_share_of_them_when_compiled(client):
    for n, body in enumerate(CASES[len(client.name) :: 14]):
        agrees(client, body, checked=n % 2 == 0)


@pytest.mark.large
@pytest.mark.without("debug")
@pytest.mark.parametrize("body", CASES)
def test_all_of_them_when_compiled(client, body):
    agrees(client, body)


@pytest.mark.without("cpu")
def test_each_launch_broadcasts_by_its_own_shapes(client):
    @cube(launch=True)
    def add(a: Tensor[f32], b: Tensor[f32], out: Tensor[f32]):
        out[ABSOLUTE_POS] = a[ABSOLUTE_POS] + b[ABSOLUTE_POS]

    for widths in [(5, 5), (1, 5), (5, 1), (5, 5)]:
        (a, b), out = (whole_numbers(3, n) for n in widths), np.zeros((3, 5), np.float32)
        add.forall(3, client=client)(a, b, out)
        np.testing.assert_array_equal(out, a + b)
    with pytest.raises(ValueError, match=r"could not be broadcast(.|\n)*a\[ABSOLUTE_POS\] \+ b"):
        add.forall(3, client=client)(a, whole_numbers(3, 4), out)
    with pytest.raises(IndexError, match="index 3"):
        add.forall(4, client=client)(a, b, out)


@pytest.mark.without("cpu")
def test_windows_are_clamped_at_the_edges_as_in_numpy(client):
    @cube(launch=True)
    def sums(image: Tensor[f32], w: Tensor[f32], out: Tensor[f32], size: int):
        i, j = cubepy.ABSOLUTE_POS_Y, cubepy.ABSOLUTE_POS_X
        out[0, i, j] = image[i - 1 : i + 2, j : j + size].sum()
        if i + 3 <= len(image) and j + size <= image.shape[1]:
            out[1, i, j] = (image[i : i + 3, j : j + size] * w).sum()

    image, w, out = whole_numbers(9, 70), whole_numbers(3, 2), np.zeros((2, 9, 70), np.float32)
    sums.forall((70, 9), client=client)(image, w, out, 2)
    for i, j in np.ndindex(image.shape):
        assert out[0, i, j] == image[i - 1 : i + 2, j : j + 2].sum()
        assert i > 6 or j > 68 or out[1, i, j] == (image[i : i + 3, j : j + 2] * w).sum()


def test_units_that_add_rows_to_one_row_lose_nothing(client):
    @cube(launch=True)
    def totals(x: Tensor[f32], group: Array[i32], out: Tensor[f32]):
        out[group[ABSOLUTE_POS]] += 2 * x[ABSOLUTE_POS] + 1

    x, group = whole_numbers(300, 5), np.arange(300, dtype=np.int32) % 3
    totals.forall(300, client=client)(x, group, out := np.zeros((3, 5), np.float32))
    np.testing.assert_array_equal(out, (2 * x + 1).reshape(100, 3, 5).sum(axis=0))


def test_an_expression_is_not_read_after_a_barrier(client):
    @cube(launch=True)
    def rotate(x: Array[f32]):
        me, s = cubepy.UNIT_POS, cubepy.shared(f32, 20)
        s[me] = x[me]
        cubepy.sync_cube()
        doubled = s * 2
        cubepy.sync_cube()
        s[me] = doubled[(me + 1) % 20]
        x[me] = s[me]

    x = whole_numbers(20)
    rotate.launch(client, 1, 20, found := x.copy())
    np.testing.assert_array_equal(found, 2 * np.roll(x, -1))


def test_items_that_are_vectors_matrices_and_structs():
    @struct
    class Body:
        mass: f32
        at: Vector[f32, 3]

    @cube(launch=True)
    def kernel(
        v: Array[Vector[f32, 3]], m: Tensor[Matrix[f32, 2, 3]], bodies: Array[Body], t: Tensor
    ):
        v[0] = v[1:].sum(axis=0)
        v[1:] -= v[0] * t[0, 0]
        v[2] = t[1] * 2
        m[:] = m[::-1] + v[1]
        bodies[1:] = bodies[:-1]
        bodies["at"] += bodies["mass"][:, None] * t[1]

    v, m, t = whole_numbers(4, 3), whole_numbers(3, 2, 3), whole_numbers(2, 3)
    bodies = whole_numbers(5, 4).view(Body)[:, 0]
    found = [x.copy() for x in (v, m, bodies, t)]
    kernel.forall(1, client="debug")(*found)
    kernel._function(v, m, bodies, t)
    for one, expected in zip(found, (v, m, bodies, t), strict=True):
        np.testing.assert_array_equal(one, expected)


def test_complex_views():
    z = (whole_numbers(3, 4) + 1j * whole_numbers(3, 4)).astype(np.complex64)
    body = "z[0] = z[1].conj() * z[2]; z[1].imag[:] = abs(z[2]); z[2, 0] = np.vdot(z[0], z[1])"
    agrees("debug", body + "; z[2, 1:] = z.mean(), z[0].var(), np.linalg.norm(z[0])", z=z)


def test_the_same_bytes_as_another_type(client):
    agrees(
        client,
        """
        words = small.view(u32)
        words[i] += words[j] >> 3
        n[:2] = small[2].view(i16)[1:3]
        x.view(i32)[j] ^= 1 << 22
        y.view(u8)[4 * i + 3] = x.view(u16)[3] >> 8
        small.view(f32)[3, 1] = 1.5
        y[0] = half.view(u16)[i] + small[0, 4:].view(u32)[0] % 9
        """,
    )


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("out[0] = x + y[1:]", ValueError, "could not be broadcast"),
        ("out[0] = x[i:j]", ValueError, "differ in length"),
        ("out[0, 0] = x @ y[:1]", ValueError, "product differ in length"),
        ("out[0, 0] = x[j:i].max()", ValueError, "empty"),
        ("out[0, :6] = x[col * 2]", IndexError, "index 8"),
        ("out[0, 0] = (x + y)[j * j]", IndexError, "index 9"),
        ("out[0, 0] = x[::i - 1][0]", ValueError, "step of a slice cannot be zero"),
        ("out[0, 0] = small[0, i:5].view(u32)[0]", ValueError, "multiples of 4 bytes"),
        ("out[0, 0] = a.T.view(u8)[0, 0]", ValueError, "not contiguous"),
        ("out[0, :3] = x[:3] + local(f32, 4)", CompileError, r"shapes \(3,\) and \(4,\)"),
        ("out[0, 0] = (x[x > 0] * 2).sum()", CompileError, "np.where"),
        ("out[0, 0] = x[x > 99].max()", ValueError, "empty"),
        ("out[0] = sum(a)", CompileError, r"sum\(axis=0\)"),
        ("x[long.astype(i32) % 7] += 1", CompileError, "only once"),
        ("np.maximum.at(x, col, 1)", CompileError, "only np.add.at"),
        ("np.add.at(np.zeros(7), col, 1)", CompileError, "needs a tensor"),
        ("out[np.ix_(x > 0, col)] = 1", CompileError, "rows of integers"),
        ("n[:] = x / 2", CompileError, "cannot store f32"),
        ("out[0, 0] = 1 if x > 0 else 2", CompileError, "neither true nor false"),
        ("out[0, 0] = a.sum(axis=2)", CompileError, "no axis 2"),
        ("out[0] = plane_sum(x)", CompileError, "whole array"),
        ("d = long + 1; long[0] = 2; x[0] = d[0]", CompileError, "`long`, which is written"),
        ("d = long + 1; d[0] = 2", CompileError, "cannot be changed"),
        ("d = long + 1; e = d; d += 1; x[0] = e[0]", CompileError, "another name"),
        ("d = a.T.reshape(-1); d += 1", CompileError, "cannot be changed"),
    ],
)
def test_a_mistake_is_named_at_its_line(body, error, message):
    with pytest.raises(error, match=message) as caught:
        launched("debug", body)
    assert "<kernel" in str(caught.value) and body.split("; ")[-1] in str(caught.value)


@pytest.mark.parametrize(
    ("expression", "loop"),
    [
        (
            "out[i, 0] = np.linalg.norm(a[i] - b[0])",
            "total = f32(0)\nfor k in range(a.shape[1]):\n    d = a[i, k] - b[0, k]\n"
            "    total += d * d\nout[i, 0] = math.sqrt(total)",
        ),
        (
            "out[i] = a[i] * b[i] + 1",
            "for k in range(out.shape[1]):\n    out[i, k] = a[i, k] * b[i, k] + 1",
        ),
        ("out[i] += a[i]", "for k in range(out.shape[1]):\n    out[i, k] += a[i, k]"),
        ("out[i] = out[0]", "for k in range(out.shape[1]):\n    out[i, k] = out[0, k]"),
    ],
)
def test_it_has_the_operations_of_the_loop_written_out(expression, loop):
    def operations(body):
        head = "@cube(launch_unchecked=True)\ndef kernel(a: Tensor, b: Tensor, out: Tensor):\n"
        kernel = define(head + re.sub("(?m)^", "    ", "i = ABSOLUTE_POS\n" + body))["kernel"]
        tensors = [cubepy.client("cpu").zeros((4, 5)) for _ in range(3)]
        _, request = kernel._dispatcher.request(kernel.forall(4, checked=False), tensors)
        return sorted(op.name for op in driver.lower(request)[0].walk())

    assert operations(expression) == operations(loop)


def test_units_share_words_that_they_see_as_other_types(client):
    @cube(launch=True)
    def count(words: Array[f32], source: Array[cubepy.u8]):
        words.view(cubepy.u8)[ABSOLUTE_POS + 8] = source.view(cubepy.u16)[ABSOLUTE_POS] >> 8
        words.view(i32)[0] += 1
        words[1] += 0.5

    @cubepy.tile.kernel
    def halves(out: cubepy.tile.Partition[cubepy.u16], source: Tensor[cubepy.u8]):
        out.store(cubepy.tile.load(source.view(cubepy.u16), cubepy.tile.index(0), 32))

    words, source = np.zeros(18, np.float32), np.arange(128, dtype=np.uint8)
    count.forall(64, client=client)(words, source)
    assert (words.view(np.int32)[0], words[1]) == (64, 32)
    np.testing.assert_array_equal(words.view(np.uint8)[8:], source[1::2])
    halves((out := client.zeros(64, cubepy.u16)).partition(32), client.array(source))
    np.testing.assert_array_equal(out.numpy(), source.view(np.uint16))
