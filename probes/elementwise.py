"""Multiplies two arrays, on the default client or on CUBEPY_DEVICE. Exits with 1 if it is wrong."""

import sys

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, Comptime, F, cube


@cube(launch_unchecked=True)
def dsl_mul(x: Array[F], w: Array[F], out: Array[F], n: Comptime[int]):
    if ABSOLUTE_POS < n:
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS] * w[ABSOLUTE_POS]


def main() -> int:
    client = cubepy.client()
    print(f"[probe] on {client.name} ({client.properties.name})")

    n = 256
    data = np.arange(n, dtype=np.float32)
    x, out = client.array(data), client.zeros(n, np.float32)
    dsl_mul.launch_unchecked(client, 4, 64, x, x, out, n)
    squares = out.numpy()
    print(f"[probe] dsl_mul out[255]={squares[255]:g} (expect {255 * 255})")

    n = 100_003
    a, b = np.random.default_rng(0).standard_normal((2, n), np.float32)
    out = client.zeros(n, np.float32)
    dsl_mul.launch_unchecked(client, -(-n // 64), 64, client.array(a), client.array(b), out, n)
    agrees = np.array_equal(out.numpy(), a * b)
    print(f"[probe] dsl_mul on {n} random items: {'equal to' if agrees else 'DIFFERS from'} NumPy")
    return 0 if agrees and np.array_equal(squares, data * data) else 1


if __name__ == "__main__":
    sys.exit(main())
