"""A few rows of activations times quantised weights, at the speed of reading the weights.

On a GPU, making a float of each weight would take as long as reading it. So a unit turns its 32
activations into integers, once, and multiplies their bytes with the codes of many rows of weights,
four products in an instruction.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cubepy import (
    CUBE_DIM,
    CUBE_DIM_X,
    CUBE_DIM_Y,
    CUBE_POS,
    UNIT_POS,
    UNIT_POS_X,
    UNIT_POS_Y,
    Array,
    Comptime,
    I,
    Tensor,
    Vector,
    bitcast,
    cube,
    dot,
    f32,
    i8,
    i32,
    plane_sum,
    select,
    shared,
    sync_cube,
    sync_plane,
    u8,
    u32,
    unroll,
)
from cubepy.kernels.block_formats import FORMATS, PIECE, RUN
from cubepy.kernels.block_reading import (
    chunk_for,
    counted,
    decoded,
    level_of_byte,
    loaded,
    scales_at,
    weight_of,
)
from cubepy.kernels.calls import is_cpu, runs_shaders, working_type
from cubepy.kernels.epilogues import Epilogue, finished_item
from cubepy.kernels.lines import unchecked
from cubepy.kernels.overlapping import overlapping, take_turn
from cubepy.kernels.plans import launch
from cubepy.kernels.tilings import processors_of
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div, round_up

_CHUNK = 2  # words in a load, for blocks that are not aligned
_ADDERS = 8  # units that add up the shares of one result
_SMALLEST = 2.0**-96  # below this, the power of two that makes integers would overflow


class _Shape(NamedTuple):
    units: int  # in a cube, at most
    resident: int  # cubes on a processor, for which the kernel's registers leave room
    ahead: int  # rows whose loads a unit has in flight
    most_rows: int  # for a unit, which keeps a sum for each in shared memory


_FOR_FOUR_BITS, _FOR_MORE_BITS = _Shape(256, 2, 4, 28), _Shape(128, 5, 2, 22)


class _Integers(NamedTuple):
    """A piece's activations, as multiples of `unit`."""

    are_good: Any  # false if the activations are not finite, or all tiny
    unit: Any
    digits: Any  # for each side and each byte of a multiple, from the lowest: four in a word
    sums: Any  # of each side's multiples


@cube
def _as_integers(given: Any) -> _Integers:
    """The multiples have 3 bytes, or 4 for `f32`. The largest fills all but the top two bits."""
    size, sides = min(given[0].dtype.itemsize + 1, 4), [side.astype(f32) for side in given]
    largest = max(abs(side).max() for side in sides)
    are_good = (largest == 0) | (largest >= _SMALLEST) & (largest < math.inf)
    exponent = (bitcast(u32, max(largest, f32(_SMALLEST))) >> 23) - (8 * size - 3)
    unit, inverse = bitcast(f32, exponent << 23), bitcast(f32, 254 - exponent << 23)
    scaled = [side * inverse for side in sides]
    digits = [
        [bitcast(Vector[u32, 4], (side.astype(i32) >> 8 * n).astype(u8)) for n in range(size)]
        for side in scaled
    ]
    return _Integers(are_good, unit, digits, [side.sum() for side in scaled])


@cube
def _dot(codes: Any, digits: Any) -> Any:
    """The sum of the products of a run's codes and multiples."""
    left = bitcast(Vector[u8, RUN], Vector[u32, 4](*codes)).astype(i32)
    parts = [
        dot(left, bitcast(Vector[u8 if n + 1 < len(digits) else i8, RUN], words).astype(i32))
        for n, words in enumerate(digits)
    ]
    low, high = (parts[n] + (parts[n + 1] << 8) if parts[n + 1 :] else parts[n] for n in (0, 2))
    return f32(low) + 65536 * f32(high)


@cube
def _product(format: Any, runs: Any, x: _Integers) -> Any:
    total = f32(0)
    for (scale, minimum, codes), digits, whole in zip(runs, x.digits, x.sums, strict=True):
        if minimum is None:
            total += scale * (_dot(codes, digits) - format.zero * whole)
        else:
            total += scale * _dot(codes, digits) - minimum * whole
    return total


@cube
def _product_in_floats(format: Any, words: Any, start: Any, piece: Any, x: Any) -> Any:
    """Of a piece and its block's activations. It is slow, but takes infinite and tiny ones."""
    total = f32(0)
    for side in unroll(range(2)):
        run, scales = format.run(piece, side), scales_at(format, words, start, piece, side)
        n = 0
        while n < RUN:
            weight = weight_of(level_of_byte(format, words, start, run, n), *scales)
            total, n = total + weight * f32(x[run.column + n]), n + 1
    return total


@cube
def _added_up(shares: Any, count: Any) -> Any:
    """Yields the numbers of the first `count` rows of `shares`, with their sums, to some units."""
    partial = shared(f32, (len(shares), _ADDERS + 1))
    sync_cube()
    for task in range(UNIT_POS, count * _ADDERS, CUBE_DIM):
        row, n = divmod(task, _ADDERS)
        partial[row, n] = sum(shares[row, n + k] for k in unroll(range(0, CUBE_DIM_X, _ADDERS)))
    sync_cube()
    for row in range(UNIT_POS, count, CUBE_DIM):
        yield row, sum(partial[row, n] for n in unroll(range(_ADDERS)))


@cube(launch_unchecked=True)
def _by_pieces(
    out: Tensor[Any],
    x: Array[Any],
    words: Array[Any],
    epilogue: Epilogue,
    blocks: I,
    rows: i32,
    name: Comptime[str],
    sizes: Comptime[tuple[int, int, int]],
) -> None:
    """The units along X share `rows` rows of weights, and each takes the same piece of all.

    A cube takes one row of `x`. Without `sync_plane`, the driver would put the loads off.
    """
    take_turn()
    format, (most_rows, ahead, chunk) = FORMATS[name], sizes
    each, stride = format.items // PIECE, blocks * format.size
    (own_block, piece), (part, m) = divmod(i32(UNIT_POS_X), each), divmod(I(CUBE_POS), I(len(out)))
    first = (part * CUBE_DIM_Y + I(UNIT_POS_Y)) * rows
    last = min(first + rows, I(out.shape[1])) - 1
    # Through shared memory, since a plane may have any width. The padding avoids bank conflicts.
    shares = shared(f32, (most_rows * CUBE_DIM_Y, CUBE_DIM_X + _ADDERS))
    own = shares.reshape(most_rows, CUBE_DIM_Y, -1)[:, UNIT_POS_Y, UNIT_POS_X]
    for n in unroll(range(most_rows)):
        own[n] = 0
    for stretch in range(0, blocks, CUBE_DIM_X // each):
        number, is_real = min(I(stretch) + own_block, blocks - 1), I(stretch) + own_block < blocks
        start, end = [(row * blocks + number) * format.size for row in (first, last)]
        waiting = [
            loaded(format, words, min(start + n * stride, end), piece, chunk) for n in range(ahead)
        ]
        sync_plane()
        first_run = (m * blocks + number) * 2 * each
        places = [first_run + (format.run(piece, side).column >> 4) for side in range(2)]
        integers = _as_integers([x.vectorized(RUN)[at] for at in places])
        sync_plane()
        for trip in range(max(rows // ahead, 1)):
            for n in unroll(range(ahead)):
                row = i32(trip) * ahead + n
                runs = [decoded(format, words, waiting[n], piece, side) for side in range(2)]
                later = min(start + (row + ahead) * stride, end)
                waiting[n] = loaded(format, words, later, piece, chunk)
                sync_plane()
                product = integers.unit * _product(format, runs, integers)
                own[row] += select(is_real & integers.are_good, product, 0)
        for n in range(rows if is_real and not integers.are_good else 0):
            at = min(start + I(n) * stride, end)
            own[n] += _product_in_floats(format, words, at, piece, x[first_run * RUN :])
    for n, total in _added_up(shares, rows * CUBE_DIM_Y):
        row, group = divmod(n, CUBE_DIM_Y)
        if (column := (part * CUBE_DIM_Y + group) * rows + row) < out.shape[1]:
            out[m, column] = finished_item(total, epilogue, m, column)


@cube(launch_unchecked=True)
def _by_runs(
    out: Tensor[Any],
    x: Array[Any],
    data: Array[u8],
    epilogue: Epilogue,
    blocks: int,
    name: Comptime[str],
    inputs: Comptime[int],
) -> None:
    """For the CPU: a cube of one plane takes a row, and its 16 lanes the weights of a run."""
    format, dtype = FORMATS[name], working_type(x.dtype)
    each = format.items // PIECE
    sums = [dtype.type(0) for _ in range(inputs)]
    for number in range(blocks):
        start = (CUBE_POS * blocks + number) * format.size
        for piece in unroll(range(each)):
            runs = [format.run(piece, side) for side in range(2)]
            scales = [scales_at(format, data, start, piece, side) for side in range(2)]
            levels = [level_of_byte(format, data, start, run, UNIT_POS) for run in runs]
            for m in unroll(range(inputs)):
                at = (m * blocks + number) * format.items + UNIT_POS
                xs = [x[at + run.column].astype(dtype) for run in runs]
                if each == 1:  # both runs have one scale
                    sums[m] += scales[0][0] * (levels[0] * xs[0] + levels[1] * xs[1])
                else:
                    weights = [weight_of(levels[side], *scales[side]) for side in range(2)]
                    sums[m] += weights[0] * xs[0] + weights[1] * xs[1]
    for m in unroll(range(inputs)):
        total = plane_sum(sums[m])
        if UNIT_POS == 0:
            out[m, CUBE_POS] = finished_item(total, epilogue, m, CUBE_POS)


def multiply_few_rows(
    out: Tensor[Any], x: Tensor[Any], words: Tensor[Any], name: str, epilogue: Epilogue
) -> None:
    """On a GPU, `x` has at most 32 bits."""
    client, (inputs, outputs) = x.client, out.shape
    arguments, blocks = (out, contiguous(x), words, epilogue), x.shape[1] // FORMATS[name].items
    if is_cpu(client):
        return launch(unchecked(_by_runs, outputs, RUN), *arguments, blocks, name, inputs)
    pieces, is_light = x.shape[1] // PIECE, 8 * FORMATS[name].size < 5 * FORMATS[name].items
    shape = _FOR_FOUR_BITS if is_light or runs_shaders(client) else _FOR_MORE_BITS
    across = round_up(ceil_div(pieces, ceil_div(pieces, shape.units)), 32)
    groups = shape.units // across
    room = client.properties.max_shared_bytes // (4 * groups * (across + 2 * _ADDERS + 1))
    most_rows = min(room // shape.ahead * shape.ahead, shape.most_rows)
    # As few waves of cubes as can be, all of them full.
    at_once = max(processors_of(client) * shape.resident // inputs, 1) * groups
    waves = ceil_div(outputs, at_once * most_rows)
    rows = round_up(ceil_div(outputs, at_once * waves), shape.ahead)
    cubes = inputs * ceil_div(outputs, groups * rows)
    start = overlapping(client, _by_pieces, cubes, (across, groups))
    sizes = most_rows, shape.ahead, chunk_for(words, _CHUNK)
    return launch(start, *arguments, counted(blocks, words, x), rows, name, sizes)
