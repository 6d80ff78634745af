"""Reads tensors of three kinds with one wait, and times that. Exits with 1 if one is wrong."""

import sys
import timeit

import numpy as np

import cubepy


def main() -> int:
    client = cubepy.client()
    print(f"[probe] on {client.name} ({client.properties.name})")

    floats = np.linspace(0, 1, 6, dtype=np.float32).reshape(2, 3)
    integers, bools = np.arange(-2, 3, dtype=np.int32), np.array([True, False, True])
    transaction = cubepy.Transaction()
    transaction.register(client.array(floats).T).register(client.array(integers))
    transaction.register(client.array(bools))
    right = True
    for found, expected in zip(transaction.execute(), (floats.T, integers, bools), strict=True):
        same = found.dtype == expected.dtype and np.array_equal(found, expected)
        print(f"[probe] {found.dtype} {found.shape}: {'as NumPy' if same else 'WRONG'}")
        right &= same

    tensors = [client.full(16, n) for n in range(100)]
    right &= all((array == n).all() for n, array in enumerate(client.read(*tensors)))
    together = min(timeit.repeat(lambda: client.read(*tensors), number=1, repeat=10))
    apart = min(timeit.repeat(lambda: [t.numpy() for t in tensors], number=1, repeat=5))
    print(
        f"[probe] 100 small tensors: {together * 1e6:.0f} us at once, {apart * 1e6:.0f} us one by "
        f"one, {apart / together:.1f} times as fast"
    )
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
