"""A running total of any length: each cube scans a block, then the sums of blocks are scanned."""

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, CUBE_POS, UNIT_POS, Array, N, Tensor, cube, shared, sync_cube

BLOCK = 128


@cube(launch=True)
def scan_blocks(x: Array[N], sums: Array[N]) -> None:
    running = shared(N, BLOCK)
    value = x[ABSOLUTE_POS] if ABSOLUTE_POS < len(x) else N(0)
    reach = 1
    while reach < BLOCK:
        running[UNIT_POS] = value
        sync_cube()
        if UNIT_POS >= reach:
            value += running[UNIT_POS - reach]
        sync_cube()
        reach *= 2
    if ABSOLUTE_POS < len(x):
        x[ABSOLUTE_POS] = value
    if UNIT_POS == BLOCK - 1:
        sums[CUBE_POS] = value


@cube(launch=True)
def add_earlier_blocks(x: Array[N], sums: Array[N]) -> None:
    if ABSOLUTE_POS >= BLOCK:
        x[ABSOLUTE_POS] += sums[ABSOLUTE_POS // BLOCK - 1]


def prefix_sum(x: Tensor[N]) -> None:
    """Replaces each item with the sum of the items up to and including it."""
    blocks = -(-x.size // BLOCK)
    sums = x.client.empty(blocks, x.dtype)
    scan_blocks[blocks, BLOCK](x, sums)
    if blocks > 1:
        prefix_sum(sums)
        add_earlier_blocks.forall(x.size)(x, sums)


def main(client: cubepy.Client, n: int = 1_000_000) -> None:
    data = np.random.default_rng(0).integers(-99, 100, n, np.int32)
    x = client.array(data)
    prefix_sum(x)
    np.testing.assert_array_equal(x.numpy(), np.cumsum(data))
    print(f"the running total of {n} numbers ends with {x.numpy()[-3:]}")


if __name__ == "__main__":
    main(cubepy.client())
