"""How often each byte occurs. Each cube counts in shared memory, then adds to the totals."""

import numpy as np

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    CUBE_COUNT,
    CUBE_DIM,
    UNIT_POS,
    Array,
    atomic_add,
    cube,
    shared,
    sync_cube,
    u8,
    u32,
)

BINS = 256


@cube(launch=True)
def histogram(data: Array[u8], counts: Array[u32]) -> None:
    own = shared(u32, BINS)
    for b in range(UNIT_POS, BINS, CUBE_DIM):
        own[b] = 0
    sync_cube()
    for i in range(ABSOLUTE_POS, len(data), CUBE_COUNT * CUBE_DIM):
        atomic_add(own, data[i], 1)
    sync_cube()
    for b in range(UNIT_POS, BINS, CUBE_DIM):
        if own[b]:
            atomic_add(counts, b, own[b])


def main(client: cubepy.Client, n: int = 1_000_000) -> None:
    data = np.random.default_rng(0).binomial(255, 0.3, n).astype(np.uint8)
    counts = client.zeros(BINS, np.uint32)
    histogram[-(-n // 4096), 128](client.array(data), counts)
    np.testing.assert_array_equal(counts.numpy(), np.bincount(data, minlength=BINS))
    print(f"the commonest of {n} bytes is {counts.numpy().argmax()}")


if __name__ == "__main__":
    main(cubepy.client())
