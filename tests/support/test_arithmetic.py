import math
from fractions import Fraction

from cubepy.support import arithmetic

POWERS = [2**n for n in range(72)]
SIZES = sorted({*range(1, 70), *(p + d for p in POWERS[2:-1] for d in (-1, 0, 1))})


def test_division_rounds_up_exactly_at_any_size():
    for size in [0, -7, *SIZES]:
        for part in (1, 3, 16, 2**40 + 1):
            parts = math.ceil(Fraction(size, part))
            assert arithmetic.ceil_div(size, part) == parts
            assert arithmetic.round_up(size, part) == parts * part


def test_powers_of_two_are_the_nearest_on_each_side():
    for n in SIZES:
        below, above = max(p for p in POWERS if p <= n), min(p for p in POWERS if p >= n)
        assert arithmetic.previous_power_of_two(n) == 2 ** arithmetic.floor_log2(n) == below
        assert arithmetic.next_power_of_two(n) == 2 ** arithmetic.ceil_log2(n) == above
        assert arithmetic.is_power_of_two(n) == (n in POWERS)


def test_zero_is_no_power_of_two_and_rounds_up_to_one():
    assert not arithmetic.is_power_of_two(0) and not arithmetic.is_power_of_two(-2)
    assert arithmetic.next_power_of_two(0) == 1
