"""Assignments whose two sides overlap. `long` and `wide` are too large for a unit to copy."""

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, CompileError, Tensor, cube, f32, i32
from tests.frontend.array_expressions.against_numpy import agrees, launched, whole_numbers

CASES = [
    "a[0] = a[1]; a[i] += a[j]; a[0, 2:5] = a[0, 1:4]; a[:, i] = a[:, j]",
    "a[[0, 1]] = a[[1, 0]]; wide[[i, j]] = wide[[j, i]]; wide[:, [0, 1]] = wide[:, [1, 0]] * 2",
    "best = np.zeros(40, f32); best[:] = long[:40]; best[j + 1:] = best[j:-1]; long[:40] = best",
    "long[1:] = long[:-1]",
    "long[:-j] = long[j:] * 2 + long[:-j]",
    "long[n[0] % 5:][:1090] += long[n[1] % 5:][:1090]",
    "long[::-1][j:] = long[::-1][:-j]",
    "long[:550] = long[::2]; long[::2] = 1 * long[:550]",
    "long[:] = long[::-1]",
    "long[1:] += long[:-1][::-1]",
    "long[i:1050] = long[1050 + j:i + j:-1]",
    "p, q = col[4], 1090 + col[0]; long[p:q] = long[q - 1:p - 1:-1]; long[p:] = long[:0:-col[4]]",
    "wide[1:, :-1] = wide[:-1, 1:]",
    "wide.T[1:] -= wide.T[:-1]",
    "wide[:] = wide[::-1, ::-1]; wide[:] = wide[:, ::-1]; wide[1:] = wide[:-1, ::-1]",
    "wide[:, 1:] += wide[:, 1:].T",
    "wide -= wide[0]; wide[:] = wide[-1] + wide",
    "wide[j:, j:] -= np.outer(wide[j:, i], wide[i, j:])",
    "a -= a.max(axis=1, keepdims=True); b -= b.max(axis=0)",
    "x[1:-1] = x[:-2] + x[2:]; sq[:] = sq @ sq; sq[i] += sq[:, j]; y[1:] = y[col]",
    "col[col] = col[::-1]; x[x[::-1] > 0] = -1; a -= a[2]",
    "p, q = a[0], b[0]\nfor _ in range(j):\n    q[1:-1] = p[:-2] + p[2:]\n    p, q = q, p",
    "a[[0, 1]] += x; a[[i, j, 1], 2:] *= b[:3, 2:]; x[col] += y[:6]",
    "b[[0, -1, 4], [2, 1, 1]] -= y[:3]; n[[j, i, 3]] ^= n[:3]",
    "wide[[i, j]] += wide[[j, i]]; col[col] += col; x[col[:4].reshape(2, 2) // 2] -= x[:2]",
    "np.add.at(x, col, y[:6]); np.subtract.at(a, (col, j), 2); np.add.at(y, col, y[1:])",
    "np.add.at(b, long.astype(i32) % 5, x); np.add.at(x, i, 1); x[col] += 1",
    "wide[np.ix_(col[:4], [j, 7])] += sq[:, :2]",
    "m = np.eye(4); m[np.ix_([i, j], range(0, 4, 2))] = 5; sq += m",
    "out[:] = np.subtract.outer(x, y); cube3[:] = np.maximum.outer([i, j, 2], a)",
    "small.view(u16)[0, 1:] = small[0, :3]",
]


@pytest.mark.parametrize("body", CASES)
def test_it_gives_numpys_result(body):
    agrees("debug", body)


@pytest.mark.without("debug")
def test_a_share_of_them_when_compiled(client):
    for n, body in enumerate(CASES[len(client.name) :: 7]):
        agrees(client, body, checked=n % 2 == 0)


@pytest.mark.large
@pytest.mark.without("debug")
@pytest.mark.parametrize("body", CASES)
def test_all_of_them_when_compiled(client, body):
    agrees(client, body)


def test_units_that_update_the_same_rows_lose_nothing(client):
    @cube(launch=True)
    def assemble(corners: Tensor[i32], pushes: Tensor[f32], forces: Tensor[f32]):
        forces[corners[ABSOLUTE_POS]] += pushes[ABSOLUTE_POS]

    corners, pushes = whole_numbers(200, 3, dtype=np.int32) % 5, whole_numbers(200, 3, 2)
    found, right = np.zeros((2, 5, 2), np.float32)
    assemble.forall(200, client=client)(corners, pushes, found)
    for own, push in zip(corners, pushes, strict=True):
        right[own] += push
    np.testing.assert_array_equal(found, right)


@pytest.mark.parametrize("changed", ["target", "indexes", "neither"])
def test_an_update_whose_right_side_writes(changed):
    def bump(array):
        array[1] += 1
        return 2

    def update(x: Tensor[i32], at: Tensor[i32], other: Tensor[i32]):
        x[at] += bump(x if changed == "target" else at if changed == "indexes" else other)

    found, right = ([np.arange(8, dtype="i4"), np.int32([1, 3, 1]), np.int32([5, 6])] for _ in "ab")
    launcher = cube(launch=True)(update).forall(1, client="debug")
    if changed != "neither":
        with pytest.raises(CompileError, match="changes its target or its indexes"):
            launcher(*found)
        return
    launcher(*found)
    update(*right)
    assert [x.tolist() for x in found] == [x.tolist() for x in right]


@pytest.mark.without("debug")
def test_arguments_that_are_the_same_memory(client):
    @cube(launch=True)
    def doubled(x: Tensor[f32], out: Tensor[f32]):
        out[ABSOLUTE_POS] = 2 * x[ABSOLUTE_POS]

    every = np.s_[:]
    for read, written in [
        (every, every),
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[::-1], every),
        (np.s_[::2], np.s_[1::2]),
    ][:: 1 if client.name.startswith("cpu") else 2]:
        t = client.array(data := whole_numbers(2, 1100))
        doubled.forall(2)(t[:, read], t[:, written])
        data[:, written] = 2 * data[:, read]
        np.testing.assert_array_equal(t.numpy(), data)


def test_any_other_overlap_of_a_large_size_is_refused_even_unchecked():
    with pytest.raises(CompileError, match="overlaps `long`"):
        launched("cpu", "long[1:-1] = long[:-2] + long[2:]", checked=False)
    body = "long[n[0]:][:1090] = long[n[1]:][:1090] + long[n[2]:][:1090]"
    agrees("cpu", body, checked=False, n=np.array([0, 1, 2], np.int32))
    with pytest.raises(ValueError, match="overlaps `long`"):
        launched("cpu", body, checked=False, n=np.array([1, 0, 2], np.int32))
