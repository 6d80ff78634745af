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
    fma,
    i8,
    i32,
    plane_shuffle_xor,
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
    takes_many_registers,
    weight_of,
)
from cubepy.kernels.calls import is_cpu, working_type
from cubepy.kernels.epilogues import Epilogue, finished_item
from cubepy.kernels.lines import unchecked
from cubepy.kernels.overlapping import overlapping, take_turn
from cubepy.kernels.plans import launch
from cubepy.kernels.tilings import processors_of
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div, round_up

_CHUNK = 2  # words in a load, for blocks that are not aligned
# In a cube, at most. A compiler must fit a cube's registers into a processor, but NVIDIA's for
# Vulkan gives a smaller cube so many that only one fits all the same.
_UNITS = 512
_MOST_ROWS = 32  # for a unit
_ADDERS = 8  # units that add up the shares of one result
_SMALLEST = 2.0**-96  # below this, the power of two that makes integers would overflow
_ROUNDER = 1.5 * 2**23  # a float near this is a whole number, which its low bits hold


class _Side(NamedTuple):
    """A run's activations, as integers."""

    groups: Any  # of adjacent bytes, from the lowest: each is 16 items in four words, and a type
    offsets: Any  # for each group, what the format's zero adds to a sum of products
    total: Any  # of the integers, as a float


class _Integers(NamedTuple):
    """A piece's activations, as multiples of `unit`."""

    are_good: Any  # false if the activations are not finite, or all tiny
    unit: Any
    sides: Any


@cube
def _dot(codes: Any, digits: Any, offset: Any) -> Any:
    """`offset` plus the products of 16 codes and integers, by Horner's rule. It may wrap around."""
    (words, dtype), *higher = digits
    total = (_dot(codes, higher, 0) << 8 if higher else 0) + offset
    return total + dot(codes, bitcast(Vector[dtype, RUN], words).astype(i32))


@cube
def _as_float(groups: Any) -> Any:
    return f32(groups[0]) if len(groups) == 1 else f32(groups[0]) + 65536 * f32(groups[1])


@cube
def _as_side(format: Any, integers: Any, size: int) -> _Side:
    """A group has as many digits as let its sum of products fit in 32 bits."""
    digits = [
        (bitcast(Vector[u32, 4], (integers >> 8 * n).astype(u8)), u8 if n + 1 < size else i8)
        for n in range(size)
    ]
    if size == 3 and format.size < format.items:  # codes of under 8 bits
        groups, sums = [digits], [integers.sum()]
    else:
        groups, sums = [digits[:2], digits[2:]], [(integers & 0xFFFF).sum(), (integers >> 16).sum()]
    return _Side(groups, [-format.zero * i32(x) for x in sums], _as_float(sums))


@cube
def _rounded(x: Any, size: int) -> Any:
    """The nearest integers, of up to 22 bits, or 30 if `size` is 4. A conversion is slower."""

    def in_steps(x: Any, step: int) -> Any:
        near = x + step * _ROUNDER
        steps = bitcast(Vector[i32, RUN], near) - bitcast(i32, f32(step * _ROUNDER))
        return steps, x - (near - step * _ROUNDER)

    if size == 3:
        return in_steps(x, 1)[0]
    high, rest = in_steps(x, 256)
    return 256 * high + in_steps(rest, 1)[0]


@cube
def _as_integers(format: Any, given: Any) -> _Integers:
    """The multiples have 3 bytes, or 4 for `f32`. The largest fills all but the top two bits."""
    size, sides = min(given[0].dtype.itemsize + 1, 4), [side.astype(f32) for side in given]
    largest = max(abs(side).max() for side in sides)
    are_good = (largest == 0) | (largest >= _SMALLEST) & (largest < math.inf)
    exponent = (bitcast(u32, max(largest, f32(_SMALLEST))) >> 23) - (8 * size - 3)
    unit, inverse = bitcast(f32, exponent << 23), bitcast(f32, 254 - exponent << 23)
    integers = [_as_side(format, _rounded(side * inverse, size), size) for side in sides]
    return _Integers(are_good, unit, integers)


@cube
def _product(runs: Any, x: _Integers) -> Any:
    """In multiples of the unit."""
    terms = []
    for (scale, minimum, words), side in zip(runs, x.sides, strict=True):
        codes = bitcast(Vector[u8, RUN], Vector[u32, 4](*words)).astype(i32)
        sums = [_dot(codes, *pair) for pair in zip(side.groups, side.offsets, strict=True)]
        terms.append((scale, _as_float(sums)))
        if minimum is not None:
            terms.append((minimum, -side.total))
    total = terms[0][0] * terms[0][1]
    for a, b in terms[1:]:
        total = fma(a, b, total)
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
def _added_up(shares: Any) -> Any:
    """Yields the numbers of the rows of `shares`, with their sums, to some units."""
    partial = shared(f32, (len(shares), _ADDERS + 1))
    sync_cube()
    for task in range(UNIT_POS, len(shares) * _ADDERS, CUBE_DIM):
        row, n = divmod(task, _ADDERS)
        partial[row, n] = sum(
            shares[row, n + k] for k in unroll(range(0, CUBE_DIM_X // 2, _ADDERS))
        )
    sync_cube()
    for row in range(UNIT_POS, len(shares), CUBE_DIM):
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
    # Through shared memory, since a plane may have any width. Two neighbours have one sum for each
    # row, and each keeps it for every other row. The padding avoids bank conflicts.
    shares = shared(f32, (most_rows * CUBE_DIM_Y, CUBE_DIM_X // 2 + _ADDERS))
    pair, parity = divmod(i32(UNIT_POS_X), 2)
    own = shares.reshape(CUBE_DIM_Y, most_rows, -1)[UNIT_POS_Y, :, pair]
    for n in unroll(range(0, most_rows, 2)):
        own[n + parity] = 0
    for stretch in range(0, blocks, CUBE_DIM_X // each):
        number, is_real = min(I(stretch) + own_block, blocks - 1), I(stretch) + own_block < blocks
        start, end = [(row * blocks + number) * format.size for row in (first, last)]
        waiting = tuple(
            loaded(format, words, min(start + n * stride, end), piece, chunk) for n in range(ahead)
        )
        sync_plane()
        first_run = (m * blocks + number) * 2 * each
        places = [first_run + (format.run(piece, side).column >> 4) for side in range(2)]
        integers = _as_integers(format, [x.vectorized(RUN)[at] for at in places])
        unit = select(is_real & integers.are_good, integers.unit, 0)
        sync_plane()
        for trip in range(max(rows // ahead, 1)):
            products, coming = [], []
            for n in unroll(range(ahead)):
                row = i32(trip) * ahead + n
                runs = [decoded(format, words, waiting[n], piece, side) for side in range(2)]
                later = min(start + (row + ahead) * stride, end)
                coming.append(loaded(format, words, later, piece, chunk))
                sync_plane()
                products.append(_product(runs, integers))
                if n % 2:
                    kept, given = [select(parity == k, *products[-2:]) for k in range(2)]
                    own[row - 1 + parity] += fma(unit, kept, plane_shuffle_xor(unit * given, 1))
            waiting = tuple(coming)
        for turn in range(2):  # here a unit adds to every row, so neighbours take turns
            sync_plane()
            for n in range(rows if is_real and not integers.are_good and turn == parity else 0):
                at = min(start + I(n) * stride, end)
                own[n] += _product_in_floats(format, words, at, piece, x[first_run * RUN :])
    for n, total in _added_up(shares):
        group, row = divmod(n, most_rows)
        if row < rows and (column := (part * CUBE_DIM_Y + group) * rows + row) < out.shape[1]:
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
    ahead = 2 if takes_many_registers(FORMATS[name]) else 4  # rows whose loads are in flight
    pieces, units = x.shape[1] // PIECE, min(_UNITS, client.properties.max_units)
    across = round_up(ceil_div(pieces, ceil_div(pieces, units)), 32)
    groups, processors = units // across, max(processors_of(client) // inputs, 1)
    while groups > 1 and 2 * outputs <= processors * groups * ahead:
        groups //= 2
    room = client.properties.max_shared_bytes - 8 * units  # some may go to imitate planes
    room //= 4 * groups * (across // 2 + 2 * _ADDERS + 1)
    most_rows = min(room, _MOST_ROWS) // ahead * ahead
    # A processor runs one cube at a time. As few waves of them as can be, all of them full.
    waves = ceil_div(outputs, processors * groups * most_rows)
    rows = round_up(ceil_div(outputs, processors * groups * waves), ahead)
    cubes = inputs * ceil_div(outputs, groups * rows)
    start = overlapping(client, _by_pieces, cubes, (across, groups))
    sizes = most_rows, ahead, chunk_for(words, _CHUNK)
    return launch(start, *arguments, counted(blocks, words, x), rows, name, sizes)
