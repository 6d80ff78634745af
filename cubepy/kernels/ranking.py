"""Ranks a cube's items by an 8-bit digit, which is the heart of each pass of a radix sort.

The cube's units work in groups of neighbours. A group finds which of its units hold the same digit,
and counts each digit as it goes; a scan of all the groups' counts then gives each item its place.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy import (
    CUBE_DIM,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_PLANE,
    Client,
    atomic_add,
    atomic_xor,
    count_ones,
    cube,
    i32,
    plane_ballot,
    plane_inclusive_sum,
    plane_shuffle,
    select,
    shared,
    sync_cube,
    trailing_zeros,
    u32,
    u64,
    unroll,
)

DIGITS = 256
_USUAL_LANES = 32


class Grouping(NamedTuple):
    """How a cube's units form groups."""

    lanes: int  # units in a group
    is_plane: bool  # the device's planes are known to have that size
    has_planes: bool


def grouping_of(client: Client) -> Grouping:
    size, has_planes = client.properties.plane_size, "planes" in client.properties.features
    if has_planes and size and size <= 64:
        return Grouping(size, True, True)
    return Grouping(_USUAL_LANES, False, has_planes)


def shared_bytes(grouping: Grouping, units: int) -> int:
    """What `ranks` and its table of counts take."""
    groups = units // grouping.lanes
    return 4 * (groups * (DIGITS + 1) + units * (not grouping.is_plane))


@cube
def group_and_lane(grouping: Any) -> tuple[Any, Any]:
    return (PLANE_POS, UNIT_POS_PLANE) if grouping.is_plane else divmod(UNIT_POS, grouping.lanes)


@cube
def _first_lane(grouping: Any) -> Any:
    """Of this unit's group, within its plane. A plane of 64 holds two groups of 32."""
    return 0 if grouping.is_plane else UNIT_POS_PLANE & PLANE_DIM - _USUAL_LANES


@cube
def _count_by_ballots(digits: list[Any], counts: Any, grouping: Any) -> list[Any]:
    """For each item, how many earlier items of its group have the same digit."""
    (group, lane), lanes, first = group_and_lane(grouping), grouping.lanes, _first_lane(grouping)
    mask = u64 if lanes > 32 else u32
    found, lower_lanes = [], (mask(1) << lane) - 1
    for digit in digits:
        same_digit = mask((1 << lanes) - 1)
        for bit in unroll(range(8)):
            is_set = digit & 1 << bit != 0
            votes = plane_ballot(is_set)
            own = mask(votes) if first == 0 else mask(votes >> 32)
            same_digit &= own ^ select(is_set, mask(0), ~mask(0))
        before = i32(0)
        if same_digit & lower_lanes == 0:
            before = atomic_add(counts, (group, digit), i32(count_ones(same_digit)))
        before = plane_shuffle(before, first + (i32(trailing_zeros(same_digit)) & lanes - 1))
        found.append(before + i32(count_ones(same_digit & lower_lanes)))
    return found


@cube
def _count_in_memory(digits: list[Any], counts: Any, words: Any) -> list[Any]:
    """The same with no plane operation, for groups of 32.

    A group has a word for each value of each half of a digit. A unit sets its bit in two of them,
    and the bits that are set in both are those of the units with its digit.
    """
    group, lane = divmod(UNIT_POS, _USUAL_LANES)
    own_bit, found = u32(1) << lane, []
    for digit in digits:
        low, high = group * 32 + (digit & 15), group * 32 + 16 + (digit >> 4)
        atomic_xor(words, low, own_bit)
        atomic_xor(words, high, own_bit)
        sync_cube()
        same_digit, before = words[low] & words[high], counts[group, digit]
        sync_cube()
        atomic_xor(words, low, own_bit)
        atomic_xor(words, high, own_bit)
        if same_digit & own_bit - 1 == 0:
            counts[group, digit] = before + i32(count_ones(same_digit))
        found.append(before + i32(count_ones(same_digit & own_bit - 1)))
    return found


@cube
def _scan_by_shuffles(total: Any, grouping: Any) -> Any:
    """The sum over this unit and the earlier ones of its group."""
    first, sums = _first_lane(grouping), plane_inclusive_sum(total)
    if not grouping.is_plane and PLANE_DIM > _USUAL_LANES:
        sums -= select(first == 0, 0, plane_shuffle(sums, _USUAL_LANES - 1))
    return sums


@cube
def _scan_in_memory(total: Any, words: Any) -> Any:
    lane = UNIT_POS % _USUAL_LANES
    words[UNIT_POS] = total
    sync_cube()
    for other in range(UNIT_POS - lane, UNIT_POS):
        total += i32(words[other])
    return total


@cube
def ranks(digits: list[Any], counts: Any, grouping: Any) -> list[Any]:
    """Each item's place in the block sorted by digit.

    `counts` is shared, with a row for each group. The first row ends with each digit's start.
    """
    (group, lane), lanes, groups = group_and_lane(grouping), grouping.lanes, counts.shape[0]
    of_groups, words = shared(i32, groups), shared(u32, CUBE_DIM)
    # Where only the driver knows the size of a plane, it folds this test when it compiles.
    in_planes = grouping.is_plane or (grouping.has_planes and PLANE_DIM in (32, 64))
    for n in unroll(range(DIGITS // lanes)):
        counts[group, n * lanes + lane] = 0
    if not in_planes:
        words[UNIT_POS] = 0
    sync_cube()
    if in_planes:
        in_group = _count_by_ballots(digits, counts, grouping)
    else:
        in_group = _count_in_memory(digits, counts, words)
    sync_cube()

    each = DIGITS // CUBE_DIM
    own = [(other, UNIT_POS * each + n) for n in range(each) for other in range(groups)]
    found = [counts[at] for at in own]
    total = i32(sum(found))
    up_to_here = _scan_by_shuffles(total, grouping) if in_planes else _scan_in_memory(total, words)
    if lane == lanes - 1:
        of_groups[group] = up_to_here
    sync_cube()
    start = up_to_here - total
    for other in unroll(range(groups - 1)):
        start += select(other < group, of_groups[other], 0)
    for at, count in zip(own, found, strict=True):
        counts[at] = start
        start += count
    sync_cube()
    return [rank + counts[group, digit] for rank, digit in zip(in_group, digits, strict=True)]
