import numpy as np

from cubepy import ABSOLUTE_POS, Tensor, cube, i32, local
from tests.tools import run


def test_a_store_keeps_an_index_that_the_loop_has_already_moved_on(client):
    @cube(launch=True)
    def insertion_sort(x: Tensor[i32]):
        i, row = ABSOLUTE_POS, local(i32, 5)
        for j in range(5):
            row[j] = x[i, j]
        for j in range(1, 5):
            k = j
            while k > 0 and row[k - 1] > row[k]:
                row[k - 1], row[k] = row[k], row[k - 1]
                k -= 1
        for j in range(5):
            x[i, j] = row[j]

    x = np.random.default_rng(0).integers(0, 99, (16, 5), np.int32)
    np.testing.assert_array_equal(run(client, insertion_sort, x, dim=16)[0], np.sort(x))
