"""A matrix times a vector, on the default client or CUBEPY_DEVICE. Exits with 1 if it is wrong."""

import sys

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, Comptime, F, cube


@cube(launch_unchecked=True)
def dsl_matvec(w: Array[F], x: Array[F], out: Array[F], k: Comptime[int], rows: Comptime[int]):
    row = ABSOLUTE_POS
    if row < rows:
        acc = 0.0
        for i in range(k):
            acc += w[row * k + i] * x[i]
        out[row] = acc


def main() -> int:
    client = cubepy.client()
    print(f"[probe] on {client.name} ({client.properties.name})")

    rows, k = 64, 32
    w, x, out = client.ones(rows * k), client.full(k, 2), client.zeros(rows)
    dsl_matvec.launch_unchecked(client, 1, 64, w, x, out, k, rows)
    sums = out.numpy()
    print(f"[probe] dsl_matvec out[0]={sums[0]:g} (expect 64)")

    rows, k = 1001, 257
    rng = np.random.default_rng(0)
    matrix, vector = rng.standard_normal((rows, k), np.float32), rng.standard_normal(k, np.float32)
    w, x, out = client.array(matrix), client.array(vector), client.zeros(rows)
    dsl_matvec.launch_unchecked(client, -(-rows // 64), 64, w, x, out, k, rows)
    agrees = np.allclose(out.numpy(), matrix.astype(np.float64) @ vector, rtol=1e-4, atol=1e-4)
    print(
        f"[probe] dsl_matvec on random {rows}x{k}: {'close to' if agrees else 'DIFFERS from'} NumPy"
    )
    return 0 if agrees and (sums == 64).all() else 1


if __name__ == "__main__":
    sys.exit(main())
