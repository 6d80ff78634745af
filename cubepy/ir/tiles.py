"""How the IR represents tiles.

A tile kernel describes one program instance. Its values have scalar types, and a value is a tile
if it depends on a tile operation: every other operation then applies to each element, with NumPy's
broadcasting. Axes count from the end, as -1, -2..., and each is padded to a power of two, so that
an element's coordinates are a set of bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from cubepy.support.arithmetic import ceil_log2, is_power_of_two

Shape = tuple[int, ...]
Bit = tuple[int, int]  # an axis, and a bit of the coordinate along it


def bits_of(shape: Shape) -> list[Bit]:
    """The coordinate bits of a shape, from the least significant in row-major order."""
    axes = range(-1, -len(shape) - 1, -1)
    return [(axis, bit) for axis in axes for bit in range(ceil_log2(shape[axis]))]


def in_order(bits: Iterable[Bit]) -> list[Bit]:
    return sorted(bits, key=lambda bit: (-bit[0], bit[1]))


def is_padded(size: int) -> bool:
    """Whether an axis of this size has elements added, to make it a power of two."""
    return not is_power_of_two(size)


def doubling_runs(weights: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first index and the length of each run of weights that double, such as 4, 8, 16.

    A sum of weights over a number's set bits takes just one multiplication for each such run.
    """
    first = 0
    for n in range(1, len(weights) + 1):
        if n == len(weights) or weights[n] != 2 * weights[n - 1]:
            if weights[first]:
                yield first, n - first
            first = n
