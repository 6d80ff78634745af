"""`sort` and `argsort`: stable radix sorts, a byte at a time from the least significant.

A pass counts the digits in each block of a row, scans the counts, and scatters the items. On a GPU
a cube takes a block, and `ranking` ranks its items; a row of one block is sorted entirely in shared
memory. On the CPU one unit takes a block. In the shortest rows there are no passes: each item finds
its place by counting the items that sort before it.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    CUBE_DIM,
    CUBE_POS,
    UNIT_POS,
    Client,
    Comptime,
    Tensor,
    atomic_add,
    bitcast,
    cube,
    i32,
    local,
    select,
    shared,
    sync_cube,
    u32,
    u64,
    unroll,
)
from cubepy.kernels.calls import Call, DType, is_cpu, reshaped
from cubepy.kernels.lines import unchecked
from cubepy.kernels.plans import launch, library_function, scratch
from cubepy.kernels.ranking import (
    DIGITS,
    Grouping,
    group_and_lane,
    grouping_of,
    ranks,
    shared_bytes,
)
from cubepy.kernels.scans import scan_lines
from cubepy.kernels.transposition import as_lines, contiguous, copy, permuted
from cubepy.support.arithmetic import ceil_div

T = TypeVar("T")
P = TypeVar("P")
Q = TypeVar("Q")

_Sizes = tuple[Grouping, int, int]

_GROUPS = 8  # in a cube
_SHORT = 64  # items in a row
_BLOCK_OF_A_UNIT = 4096
_UNITS_IN_A_CUBE = 16  # where each unit takes a block: few, so that there are cubes for all cores
_LONGEST = 2**32 - 2**16


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _bits_of_infinity(dtype: DType) -> int:
    return int(np.array(np.inf, dtype).view(_unsigned(dtype)))


@cube
def key_of(value: Any) -> Any:
    """An unsigned number with NumPy's order: the zeros are equal, and NaNs equal and last."""
    dtype = value.dtype
    wide, sign = u64 if dtype.itemsize == 8 else u32, 1 << 8 * dtype.itemsize - 1
    if dtype.kind in "bu":
        return wide(value)
    bits = wide(bitcast(_unsigned(dtype), value))
    if dtype.kind == "i":
        return bits ^ sign
    size = np.minimum(bits & sign - 1, _bits_of_infinity(dtype) + 1)
    return np.where((bits >= sign) & (size <= _bits_of_infinity(dtype)), sign - size, sign + size)


@cube
def _digit(value: Any, which: tuple[int, bool]) -> Any:
    """`which` is the number of the key's byte, and whether the order is descending."""
    byte, descending = which
    digit = i32(key_of(value) >> u32(8 * byte & 8 * value.dtype.itemsize - 1) & DIGITS - 1)
    return DIGITS - 1 - digit if descending else digit


@cube(launch_unchecked=True)
def _sort_short_rows(
    out: Tensor[P], x: Tensor[T], gives_places: Comptime[bool], descending: Comptime[bool]
) -> None:
    row, own = divmod(ABSOLUTE_POS, x.shape[1])
    key, rank = key_of(x[row, own]), 0
    for other in range(x.shape[1]):
        theirs = key_of(x[row, other])
        rank += (theirs > key if descending else theirs < key) | (theirs == key) & (other < own)
    out[row, rank] = own if gives_places else x[row, own]


@cube(launch_unchecked=True, optimize=False)
def _count_by_units(
    counts: Tensor[u32], x: Tensor[T], byte: int, descending: Comptime[bool]
) -> None:
    row, block = divmod(ABSOLUTE_POS, counts.shape[2])
    if row >= len(x):
        return
    seen = local(u32, DIGITS)
    seen[:] = 0
    for value in x[row, block * _BLOCK_OF_A_UNIT :][:_BLOCK_OF_A_UNIT]:
        seen[_digit(value, (byte, descending))] += 1
    for digit in range(DIGITS):
        counts[row, digit, block] = seen[digit]


@cube(launch_unchecked=True, optimize=False)
def _move_by_units(
    out: Tensor[T] | None,
    out_places: Tensor[Q] | None,
    x: Tensor[T],
    places: Tensor[P] | None,
    ends: Tensor[u32],
    byte: int,
    descending: Comptime[bool],
) -> None:
    """`places` has where each item of `x` was at first, or is None in the first pass."""
    row, block = divmod(ABSOLUTE_POS, ends.shape[2])
    if row >= len(x):
        return
    end, first = local(u32, DIGITS), block * _BLOCK_OF_A_UNIT
    for digit in range(DIGITS):
        end[digit] = ends[row, digit, block]
    for at in reversed(range(first, min(first + _BLOCK_OF_A_UNIT, x.shape[1]))):
        digit = _digit(x[row, at], (byte, descending))
        end[digit] -= 1
        if out is not None:
            out[row, end[digit]] = x[row, at]
        if out_places is not None:
            out_places[row, end[digit]] = at if places is None else places[row, at]


@cube
def _offsets(grouping: Any, each: int) -> list[int]:
    """This unit's offsets in the block. A group's are contiguous, which keeps the sort stable."""
    group, lane = group_and_lane(grouping)
    return [(group * each + n) * grouping.lanes + lane for n in range(each)]


@cube
def _load_block(row: Any, first: int, offsets: list[int]) -> list[Any]:
    """Past the end of the row it repeats the last item."""
    if first + CUBE_DIM * len(offsets) <= len(row):
        return [row[first + offset] for offset in offsets]
    return [row[min(first + offset, len(row) - 1)] for offset in offsets]


@cube
def _digits(items: list[Any], offsets: list[int], count: int, which: Any) -> list[Any]:
    """Items past the end of the row get the greatest digit, so that they sort last."""
    pairs = zip(items, offsets, strict=True)
    return [select(offset < count, _digit(item, which), DIGITS - 1) for item, offset in pairs]


@cube(launch_unchecked=True)
def _sort_in_cubes(
    out: Tensor[P],
    x: Tensor[T],
    gives_places: Comptime[bool],
    descending: Comptime[bool],
    grouping: Comptime[Grouping],
    each: Comptime[int],
) -> None:
    counts = shared(i32, (CUBE_DIM // grouping.lanes, DIGITS))
    staged, staged_places = shared(x.dtype, CUBE_DIM * each), shared(i32, CUBE_DIM * each)
    offsets, length = _offsets(grouping, each), x.shape[1]
    items, places = _load_block(x[CUBE_POS], 0, offsets), [i32(offset) for offset in offsets]
    for byte in range(x.dtype.itemsize):
        ranked = ranks(_digits(items, offsets, length, (byte, descending)), counts, grouping)
        for rank, item, place in zip(ranked, items, places, strict=True):
            staged[rank] = item
            if gives_places:
                staged_places[rank] = place
        sync_cube()
        items = [staged[offset] for offset in offsets]
        if gives_places:
            places = [staged_places[offset] for offset in offsets]
    for offset, value in zip(offsets, places if gives_places else items, strict=True):
        if offset < length:
            out[CUBE_POS, offset] = value


@cube(launch_unchecked=True)
def _count_by_cubes(
    counts: Tensor[u32], x: Tensor[T], each: Comptime[int], byte: int, descending: Comptime[bool]
) -> None:
    row, block = divmod(CUBE_POS, counts.shape[2])
    seen, first = shared(u32, DIGITS), block * CUBE_DIM * each
    offsets = [n * CUBE_DIM + UNIT_POS for n in range(each)]
    items = _load_block(x[row], first, offsets)
    for digit in range(UNIT_POS, DIGITS, CUBE_DIM):
        seen[digit] = 0
    sync_cube()
    for item, offset in zip(items, offsets, strict=True):
        if offset < x.shape[1] - first:
            atomic_add(seen, _digit(item, (byte, descending)), 1)
    sync_cube()
    for digit in range(UNIT_POS, DIGITS, CUBE_DIM):
        counts[row, digit, block] = seen[digit]


@cube(launch_unchecked=True)
def _move_by_cubes(
    out: Tensor[T] | None,
    out_places: Tensor[Q] | None,
    x: Tensor[T],
    places: Tensor[P] | None,
    ends: Tensor[u32],
    grouping: Comptime[Grouping],
    each: Comptime[int],
    byte: int,
    descending: Comptime[bool],
) -> None:
    size = CUBE_DIM * each
    counts = shared(i32, (CUBE_DIM // grouping.lanes, DIGITS))
    staged, staged_places, shifts = shared(x.dtype, size), shared(u32, size), shared(u32, DIGITS)
    row, block = divmod(CUBE_POS, ends.shape[2])
    first, offsets = block * size, _offsets(grouping, each)
    count, items = min(x.shape[1] - first, size), _load_block(x[row], first, offsets)
    own_digits = [n + UNIT_POS for n in range(0, DIGITS, CUBE_DIM)]
    own_ends = [ends[row, digit, block] for digit in own_digits]
    ranked = ranks(_digits(items, offsets, count, (byte, descending)), counts, grouping)
    for rank, item in zip(ranked, items, strict=True):
        staged[rank] = item
    if out_places is not None:
        if places is None:
            came_from = [first + offset for offset in offsets]
        else:
            came_from = _load_block(places[row], first, offsets)
        for rank, place in zip(ranked, came_from, strict=True):
            staged_places[rank] = place
    for digit, end in zip(own_digits, own_ends, strict=True):
        shifts[digit] = end - u32(counts[0, digit + 1] if digit + 1 < DIGITS else count)
    sync_cube()
    # Neighbours in the sorted block mostly go to neighbouring addresses.
    for n in unroll(range(each)):
        offset = n * CUBE_DIM + UNIT_POS
        target = shifts[_digit(staged[offset], (byte, descending))] + u32(offset)
        if offset < count:
            if out is not None:
                out[row, target] = staged[offset]
            if out_places is not None:
                out_places[row, target] = staged_places[offset]


@functools.lru_cache(256)
def _cube_sizes(client: Client, itemsize: int) -> _Sizes | None:
    """The groups, the units in a cube and the items for a unit; or None if a unit takes a block."""
    if is_cpu(client):
        return None
    grouping, most = grouping_of(client), client.properties.max_shared_bytes
    units = min(grouping.lanes * _GROUPS, DIGITS, client.properties.max_units)
    while shared_bytes(grouping, units) > most // 2:
        units //= 2
    room = most - shared_bytes(grouping, units) - 4 * DIGITS
    fitting = [n for n in (16, 8, 4, 2, 1) if units * n * (max(itemsize, 4) + 4) <= room]
    return grouping, units, fitting[0]


def _sort_rows(out: Tensor[Any], x: Tensor[Any], gives_places: bool, descending: bool) -> None:
    client, (rows, length) = x.client, x.shape
    sizes = _cube_sizes(client, x.dtype.itemsize)
    if length <= (_SHORT if sizes else DIGITS):
        launch(_sort_short_rows.forall(x.size, checked=False), out, x, gives_places, descending)
    elif sizes and length <= sizes[1] * sizes[2]:
        grouping, units, each = sizes
        while each > 4 and length <= units * each // 2:
            each //= 2
        while units > grouping.lanes and length <= units * each // 2:
            units //= 2
        launch(
            unchecked(_sort_in_cubes, rows, units), out, x, gives_places, descending, grouping, each
        )
    else:
        _sort_in_passes(out, x, gives_places, descending, sizes)


def _sort_in_passes(
    out: Tensor[Any],
    x: Tensor[Any],
    gives_places: bool,
    descending: bool,
    sizes: _Sizes | None,
) -> None:
    client, (rows, length), passes = x.client, x.shape, x.dtype.itemsize
    blocks = ceil_div(length, sizes[1] * sizes[2] if sizes else _BLOCK_OF_A_UNIT)
    counts = scratch(client, (rows, DIGITS, blocks), u32)
    in_order = reshaped(counts, (rows, DIGITS * blocks))
    if sizes:
        grouping, units, each = sizes
        kernels, grid = (_count_by_cubes, _move_by_cubes), (rows * blocks, units)
        count_options, move_options = [each], [grouping, each]
    else:
        kernels = _count_by_units, _move_by_units
        grid = ceil_div(rows * blocks, _UNITS_IN_A_CUBE), _UNITS_IN_A_CUBE
        count_options, move_options = [], []
    count, move = (unchecked(kernel, *grid) for kernel in kernels)
    places: Any = None
    for byte in range(passes):
        if byte == passes - 1:
            moved, moved_places = (None, out) if gives_places else (out, None)
        else:  # the memory pool reuses the tensors of two passes ago
            moved = scratch(client, x.shape, x.dtype)
            moved_places = scratch(client, x.shape, u32) if gives_places else None
        launch(count, counts, x, *count_options, byte, descending)
        scan_lines(in_order, in_order)
        launch(move, moved, moved_places, x, places, counts, *move_options, byte, descending)
        x, places = x if moved is None else moved, moved_places


def _run(call: Call, axis: Any, descending: Any, gives_places: bool) -> Tensor[Any]:
    descending = call.flag("descending", descending)
    (x,) = call.inputs
    call.require("x", x.dtype)
    if axis is None or (gives_places and not x.ndim):
        x = reshaped(contiguous(x), (x.size,))
    axis = call.axis(0 if axis is None else axis, x.ndim)
    if x.shape[axis] > _LONGEST:
        raise call.refuse(f"an axis of {x.shape[axis]:,} items is past the limit of {_LONGEST:,}")
    result = call.result(x.shape, np.dtype(np.int64) if gives_places else x.dtype)
    if x.size:
        order = (*range(axis), *range(axis + 1, x.ndim), axis)
        rows, wanted = as_lines(permuted(x, order), x.ndim - 1), permuted(result, order)
        is_in_rows = x.size == x.shape[axis] or result.strides[axis] == 1
        found = result if is_in_rows else scratch(call.client, wanted.shape, result.dtype)
        _sort_rows(reshaped(found, rows.shape), rows, gives_places, descending)
        if not is_in_rows:
            copy(result, permuted(found, (*range(axis), x.ndim - 1, *range(axis, x.ndim - 1))))
    return call.finish()


@library_function
def sort(
    x: Any, axis: int | None = -1, *, descending: bool = False, out: Any = None
) -> Tensor[Any]:
    """The items in order along an axis, or of `x` seen flat. Stable, with NaN as the greatest."""
    return _run(Call("sort", out, x=x), axis, descending, gives_places=False)


@library_function
def argsort(
    x: Any, axis: int | None = -1, *, descending: bool = False, out: Any = None
) -> Tensor[Any]:
    """The places that `sort` takes its items from. Equal items keep their order."""
    return _run(Call("argsort", out, x=x), axis, descending, gives_places=True)
