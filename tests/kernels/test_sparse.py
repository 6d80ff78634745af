"""`csr_matvec`, against a sum in f64."""

import numpy as np
import pytest

from cubepy import kernels
from tests.kernels.reference import assert_near, exact, exhaustive, numbers, usually_on


def check(client, lengths, dtype="f4", index_type="i4", unused=0):
    """`unused` items at each end of the data belong to no row, and have wrong columns."""
    indptr = (np.cumsum([0, *lengths]) + unused).astype(index_type)
    count, x = indptr[-1] + unused, numbers(37, dtype, 1)
    indices, data = (numbers(count, "u1") % 37).astype(index_type), numbers(count, dtype)
    terms = exact(data) * exact(x)[indices]
    indices[:unused] = indices[indptr[-1] :] = 99
    rows = np.split(terms, indptr)[1:-1]
    found = kernels.csr_matvec(*map(client.array, (indptr, indices, data, x)))
    expected = np.array([row.sum() for row in rows]).astype(terms.dtype)
    assert_near(found, expected, dtype, np.array([abs(row).sum() for row in rows]), 32)


@usually_on("cpu", "debug")
def test_rows_of_very_different_lengths(client):
    check(client, [0, 3, 2500, *[0] * 1100, 1, 40, *[7] * 200, 1021, 0])


@exhaustive
@pytest.mark.parametrize("lengths", [[], [0], [1], [1023], [1024], [1023, 1023, 0]], ids=str)
def test_rows_that_end_at_the_edge_of_a_cube(client, lengths):
    check(client, lengths)


@exhaustive
def test_rows_that_cross_many_cubes(client):
    check(client, [9000, 3, 800_000, *[5000] * 40, 2])


@exhaustive
@pytest.mark.parametrize(("dtype", "index_type"), [("f8", "i8"), ("f2", "u2"), ("i4", "u4")])
def test_types(client, dtype, index_type):
    check(client, [5, 0, 1500, 33], dtype, index_type)


@exhaustive
def test_indptr_may_leave_items_out_at_each_end(client):
    check(client, [5, 0, 900, 33], unused=1500)


@usually_on("cpu", "debug")
@pytest.mark.parametrize(
    ("indptr", "indices", "error", "message"),
    [
        ([0, 2, 1, 3], [0, 1, 2], AssertionError, "indptr falls or leaves data at row 1"),
        ([0, 1, 2, 4], [0, 1, 2], AssertionError, "at row 2"),
        ([-1, 1, 2, 3], [0, 1, 2], AssertionError, "at row 0"),
        ([0, 1, 2, 3], [0, 7, 2], IndexError, "7"),
        ([0, 1, 2, 3], [0, -1, 2], IndexError, "-1"),
    ],
)
def test_a_malformed_matrix_is_an_error(client, indptr, indices, error, message):
    matrix = client.array(indptr, "i4"), client.array(indices, "i4"), client.ones(3)
    with pytest.raises(error, match=message):
        kernels.csr_matvec(*matrix, client.ones(3)).numpy()
