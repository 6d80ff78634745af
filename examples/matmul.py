"""A matrix product. Each cube computes one square of it, from tiles kept in shared memory."""

import numpy as np

import cubepy
from cubepy import (
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    UNIT_POS_X,
    UNIT_POS_Y,
    F,
    Tensor,
    cube,
    shared,
    sync_cube,
    unroll,
)

TILE = 16


@cube
def item_or_zero(matrix: Tensor[F], row: int, column: int) -> F:
    rows, columns = matrix.shape
    return matrix[row, column] if row < rows and column < columns else F(0.0)


@cube(launch=True)
def matmul(a: Tensor[F], b: Tensor[F], out: Tensor[F]) -> None:
    a_tile, b_tile = shared(F, (TILE, TILE)), shared(F, (TILE, TILE))
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    y, x = UNIT_POS_Y, UNIT_POS_X
    total = F(0.0)
    for start in range(0, a.shape[1], TILE):
        a_tile[y, x] = item_or_zero(a, row, start + x)
        b_tile[y, x] = item_or_zero(b, start + y, column)
        sync_cube()
        for k in unroll(range(TILE)):
            total += a_tile[y, k] * b_tile[k, x]
        sync_cube()
    if row < out.shape[0] and column < out.shape[1]:
        out[row, column] = total


def main(client: cubepy.Client, n: int = 500) -> None:
    random = np.random.default_rng(0)
    a, b = random.random((n, n + 3), np.float32), random.random((n + 7, n + 3), np.float32)
    out = client.empty((n, n + 7), np.float32)
    count = (-(-(n + 7) // TILE), -(-n // TILE))
    matmul[count, (TILE, TILE)](client.array(a), client.array(b).T, out)  # any strides will do
    np.testing.assert_allclose(out.numpy(), a.astype(np.float64) @ b.T, rtol=1e-5)
    print(f"multiplied {a.shape} by {b.T.shape}")


if __name__ == "__main__":
    main(cubepy.client())
