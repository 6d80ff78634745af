"""Integer arithmetic on sizes and counts, at compile time and on the host."""


def ceil_div(size: int, part: int) -> int:
    """`size / part`, rounded up: how many parts it takes to cover `size`."""
    return -(-size // part)


def round_up(size: int, step: int) -> int:
    """The least multiple of `step` that is at least `size`."""
    return ceil_div(size, step) * step


def is_power_of_two(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


def floor_log2(n: int) -> int:
    """The exponent of the greatest power of two that is at most `n`, which is positive."""
    return n.bit_length() - 1


def ceil_log2(n: int) -> int:
    """The number of bits that it takes to number `n` things. It is 0 for one thing, or none."""
    return max(n - 1, 0).bit_length()


def next_power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << ceil_log2(n)


def previous_power_of_two(n: int) -> int:
    """The greatest power of two that is at most `n`, which is positive."""
    return 1 << floor_log2(n)
