"""Layouts, checked by listing the element or the address of every unit's every register."""

import itertools

import pytest

from cubepy.ir.layouts import Layout
from cubepy.ir.tiles import bits_of
from cubepy.ir.types import f32
from cubepy.mapping.blocking import Blocking, is_coalesced
from cubepy.mapping.shared_tiles import padded_layout, swizzled_layout


def set_bits(layout, unit, register):
    of_unit = {bit for n, bit in enumerate(layout.units) if bit and unit >> n & 1}
    return of_unit | layout.ones(register)


def elements(layout):
    """For each unit, the indexes of its elements in a tile of one axis."""
    return [
        [sum(1 << n for _, n in set_bits(layout, unit, r)) for r in range(layout.size)]
        for unit in range(1 << len(layout.units))
    ]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (16, [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 12, 13], [6, 7, 14, 15]]),
        (4, [[0], [1], [2], [3]]),
        (2, [[0], [1], [0], [1]]),
    ],
)
def test_neighbouring_units_take_neighbouring_runs(size, expected):
    layout = Blocking(unit_bits=2, vector_bits=1).layout(bits_of((size,)))
    assert elements(layout) == expected
    assert is_coalesced(layout)


def test_a_plane_that_holds_every_other_element_is_not_coalesced():
    first, *rest = bits_of((64,))
    assert not is_coalesced(Layout((), (*rest, first)))


@pytest.mark.parametrize("swizzle", [False, True])
def test_reading_down_a_column_of_shared_memory_spreads_over_the_banks(swizzle):
    order = bits_of((8, 32))
    reading = Layout(tuple(order[:2]), tuple(order[5:]))  # lane n reads 16 bytes of row n
    shared = (
        swizzled_layout(f32, order, reading) if swizzle else padded_layout(f32, order, [reading])
    )

    def address(bits):
        return sum(map(shared.weights.get, bits)) ^ sum(shared.swizzle.get(x, 0) for x in bits)

    read = [address(set_bits(reading, *pair)) for pair in itertools.product(range(8), range(4))]
    assert sorted(at % 32 for at in read) == list(range(32))
    everything = {address(bits) for bits in Layout(tuple(order), ()).elements()}
    assert len(everything) == 8 * 32 and max(everything) < shared.size
