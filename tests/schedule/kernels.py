"""Kernels that several of the scheduler's tests use."""

from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Tensor, cube


@cube(launch=True)
def product(a: Tensor, b: Tensor, out: Tensor):
    i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, out.dtype(0)
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    out[i, j] = total
