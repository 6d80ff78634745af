"""The sum of an array: a tree in shared memory for each cube, then one atomic add."""

import numpy as np

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    CUBE_COUNT,
    CUBE_DIM,
    UNIT_POS,
    Array,
    F,
    atomic_add,
    cube,
    shared,
    sync_cube,
)


@cube(launch=True)
def block_sum(x: Array[F], total: Array[F]) -> None:
    """Adds the items of `x` to `total[0]`. CUBE_DIM must be a power of two."""
    own = F(0.0)
    for i in range(ABSOLUTE_POS, len(x), CUBE_COUNT * CUBE_DIM):
        own += x[i]
    partial = shared(F, CUBE_DIM)
    partial[UNIT_POS] = own
    sync_cube()

    stride = CUBE_DIM // 2
    while stride > 0:
        if UNIT_POS < stride:
            partial[UNIT_POS] += partial[UNIT_POS + stride]
        sync_cube()
        stride //= 2
    if UNIT_POS == 0:
        atomic_add(total, 0, partial[0])


def main(client: cubepy.Client, n: int = 1_000_000) -> None:
    data = np.random.default_rng(0).random(n, np.float32)
    total = client.zeros(1, np.float32)
    block_sum[-(-n // 4096), 256](client.array(data), total)
    np.testing.assert_allclose(total.numpy()[0], data.sum(dtype=np.float64), rtol=1e-5)
    print(f"{n} numbers add up to {total.numpy()[0]}")


if __name__ == "__main__":
    main(cubepy.client())
