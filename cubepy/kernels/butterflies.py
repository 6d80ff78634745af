"""Fourier transforms of a few values in registers, with every twiddle factor a constant."""

from __future__ import annotations

import cmath
import math
from typing import Any

from cubepy import cube, unroll


def least_factor(n: int) -> int:
    return next((p for p in range(2, math.isqrt(n) + 1) if n % p == 0), n)


@cube
def scaled(z: Any, real: Any, imag: Any) -> Any:
    """Each part times its own factor. `z * 2.0` would be a whole complex product."""
    return complex(z.real * real, z.imag * imag)


@cube
def _rotated(z: Any, k: int, n: int) -> Any:
    """`z * exp(-2j * pi * k / n)`, for a comptime `k` below `n`."""
    if k == 0:
        return z
    if 4 * k >= n:
        return _rotated(complex(z.imag, -z.real), 4 * k - n, 4 * n)
    if 8 * k == n:
        return scaled(complex(z.real + z.imag, z.imag - z.real), 0.5**0.5, 0.5**0.5)
    return z * cmath.exp(-2j * math.pi * k / n)


@cube
def _of_odd_length(values: list[Any]) -> list[Any]:
    """Items at opposite places share their cosines and sines, which halves the products."""
    n, half = len(values), range(1, len(values) // 2 + 1)
    sums = [values[t] + values[n - t] for t in half]
    differences = [values[t] - values[n - t] for t in half]
    found = [sum(sums, values[0])] * n
    for k in unroll(half):
        even, odd = values[0], []
        for t in unroll(half):
            turn = cmath.exp(2j * math.pi * (k * t % n) / n)
            even = even + scaled(sums[t - 1], turn.real, turn.real)
            odd.append(scaled(differences[t - 1], turn.imag, turn.imag))
        turned = _rotated(sum(odd[1:], odd[0]), 1, 4)
        found[k], found[n - k] = even + turned, even - turned
    return found


@cube
def transformed(values: list[Any]) -> list[Any]:
    """The forward transform, by Cooley and Tukey's method."""
    n = len(values)
    if n == 2:
        return [values[0] + values[1], values[0] - values[1]]
    if least_factor(n) == n:
        return _of_odd_length(values)
    radix = 4 if n % 4 == 0 and n > 4 else least_factor(n)
    parts = [transformed(values[t::radix]) for t in range(radix)]
    columns = [
        transformed([_rotated(parts[t][k], t * k, n) for t in range(radix)])
        for k in range(n // radix)
    ]
    return [column[u] for u in range(radix) for column in columns]
