"""Activations times quantised weights.

One row of activations goes to `quantized_vectors`. For more, the weights are unpacked in registers
and go straight to the tensor cores: by a plane's instructions for some dozens of rows, and by
Hopper's for hundreds. For the rest, unpacking them into memory first costs little.
"""

from __future__ import annotations

import contextlib
from typing import Any

from cubepy import (
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    CUBE_DIM,
    CUBE_POS,
    UNIT_POS,
    Array,
    CompileError,
    Comptime,
    F,
    I,
    Tensor,
    cmma,
    cube,
    f32,
    i32,
    select,
    shared,
    sync_cube,
    sync_plane,
    tile,
    u32,
    unroll,
)
from cubepy.kernels import tilings
from cubepy.kernels.block_formats import FORMATS, PIECE, RUN
from cubepy.kernels.block_reading import (
    chunk_for,
    counted,
    decoded,
    gathered,
    loaded,
    readable,
    weights_of,
)
from cubepy.kernels.calls import is_cpu, reshaped
from cubepy.kernels.epilogues import Epilogue, finished_item, finished_tile
from cubepy.kernels.matmul import multiply_matrices
from cubepy.kernels.overlapping import overlapping, take_turn
from cubepy.kernels.plans import launch, scratch
from cubepy.kernels.quantization import dequantize_into
from cubepy.kernels.quantized_vectors import multiply_few_rows
from cubepy.kernels.transposition import contiguous
from cubepy.kernels.warpgroup_tilings import has_warpgroups
from cubepy.support.arithmetic import ceil_div, round_up

_FEW_ROWS = {True: 4, False: 8}  # without tensor cores, on the CPU and elsewhere
_MOST_FOR_PLANES, _MOST_FOR_WARPGROUPS = 48, 1024  # rows
_LANES, _PLANES = 32, 8  # in `_on_planes`
_SIDE = 16  # of a plane's matrix
_TALLEST = 7  # matrices of sums for a plane
_STEP = 4 * PIECE
_TILE_ROWS = 128  # of weights, in `_on_warpgroups`
_UNPACKED_BYTES = {True: 4 << 20, False: 120 << 20}  # at a time, on the CPU and elsewhere


@cube(launch_unchecked=True)
def _on_planes(
    out: Tensor[Any],
    x: Array[F],
    words: Array[Any],
    epilogue: Epilogue,
    blocks: I,
    name: Comptime[str],
    sizes: Comptime[tuple[int, int, int]],
) -> None:
    """A cube takes `inputs` rows of `x` and `height` times 16 of weights. Its planes share them.

    In a step, a unit takes one piece of every eighth row, and a plane four adjacent pieces.
    Without `sync_plane`, the driver would put the loads off.
    """
    take_turn()
    format, (inputs, height, chunk) = FORMATS[name], sizes
    ahead = 1 if height % 2 else 2  # matrices whose loads are in flight
    each, rows, planes = format.items // PIECE, height * _SIDE, CUBE_DIM // _LANES
    (plane, lane), step = divmod(i32(UNIT_POS), _LANES), 4 * planes // each
    (own_block, piece), own_row = divmod(4 * plane + lane % 4, each), lane // 4
    part, group = divmod(I(CUBE_POS), I((len(out) + inputs - 1) // inputs))

    def load(number: Any, n: int) -> list[Any]:
        own = [min(part * rows + _SIDE * n + k + own_row, I(out.shape[1] - 1)) for k in (0, 8)]
        starts = [(row * blocks + min(number, blocks - 1)) * format.size for row in own]
        return [loaded(format, words, start, piece, chunk) for start in starts]

    def activations(number: Any, side: int) -> list[Any]:
        own = [min(group * inputs + m + own_row, I(len(out) - 1)) for m in range(0, inputs, 8)]
        run = format.run(piece, side).column >> 4
        places = [(m * blocks + min(number, blocks - 1)) * 2 * each + run for m in own]
        found = [select(each > 1 or number < blocks, x.vectorized(RUN)[at], F(0)) for at in places]
        quarters = [[[row[k + j] for j in range(4)] for row in found] for k in range(0, RUN, 4)]
        return [cmma.from_units(rows).T for rows in quarters]

    sums = [cmma.fill((_SIDE, inputs), 0.0, f32) for _ in range(height)]
    waiting = [load(I(own_block), n) for n in range(ahead)]
    for trip in range((blocks - 4 * plane // each + step - 1) // step):
        number = I(trip) * step + own_block
        xs = [activations(number, side) for side in range(2)]
        sync_plane()
        for n in unroll(range(height)):
            runs = [
                [decoded(format, words, w, piece, s) for w in waiting[n % ahead]] for s in range(2)
            ]
            waiting[n % ahead] = load(number + (n + ahead) // height * step, (n + ahead) % height)
            sync_plane()
            for side in unroll(range(2)):
                weights = [weights_of(format, *run) for run in runs[side]]
                for k, right in enumerate(xs[side]):
                    left = cmma.from_units([[F(w) for w in row[4 * k :][:4]] for row in weights])
                    sums[n] = cmma.mma(left, right, sums[n])

    shares = shared(f32, (planes, inputs, 2 * _SIDE + 4))  # the padding avoids bank conflicts
    for first in unroll(range(0, height, 2)):
        for n, share in enumerate(sums[first : first + 2]):
            cmma.store(shares[plane].T, (n * _SIDE, 0), share)
        sync_cube()
        for task in range(UNIT_POS, inputs * 2 * _SIDE, CUBE_DIM):
            m, n = divmod(task, 2 * _SIDE)
            row, column = group * inputs + m, part * rows + first * _SIDE + n
            if row < len(out) and column < min(out.shape[1], (part + 1) * rows):
                total = sum(shares[k, m, n] for k in unroll(range(planes)))
                out[row, column] = finished_item(total, epilogue, row, column)
        sync_cube()


def _with_planes(
    out: Tensor[Any], x: Tensor[Any], words: Tensor[Any], name: str, epilogue: Epilogue
) -> None:
    """A cube's registers fill a processor, so the cubes come in as few full waves as can be."""
    (rows, outputs), processors = out.shape, tilings.processors_of(x.client)
    inputs = 8 if rows <= 8 else _SIDE
    groups, matrices = ceil_div(rows, inputs), ceil_div(outputs, _SIDE)
    waves = ceil_div(groups * matrices, processors * _TALLEST)
    height = min(ceil_div(groups * matrices, processors * waves), matrices)
    start = overlapping(x.client, _on_planes, groups * ceil_div(matrices, height), _PLANES * _LANES)
    blocks = counted(x.shape[1] // FORMATS[name].items, words, x)
    sizes = inputs, height, chunk_for(words, 4)
    launch(start, out, contiguous(x), words, epilogue, blocks, name, sizes)


@cube(launch=True)
def _reorder(out: Tensor[F], x: Tensor[F], name: Comptime[str]) -> None:
    """Puts a pair of columns where `_on_warpgroups` has their weights. It pads rows with zeros."""
    format, row = FORMATS[name], ABSOLUTE_POS_Y
    step, within = divmod(ABSOLUTE_POS_X, _STEP // 2)
    side, pair, own = within // 32, within // 4 % 8, within % 4
    number, piece = divmod(4 * step + own, format.items // PIECE)
    column = format.run(piece, 1).column if side else format.run(piece, 0).column
    first = number * format.items + column + 2 * pair
    for n in unroll(range(2)):
        out[row, 2 * ABSOLUTE_POS_X + n] = x[row, first + n] if first < x.shape[1] else 0


@tile.kernel(launch_unchecked=True)
def _on_warpgroups(
    out: Tensor[Any],
    x: Tensor[F],
    words: Array[u32],
    epilogue: Epilogue,
    blocks: I,
    name: Comptime[str],
    inputs: Comptime[int],
) -> None:
    """In a step it unpacks four pieces of each row. `x` is from `_reorder`.

    The columns are in an order that leaves all of a piece's weights with one unit.
    """
    format, rows = FORMATS[name], _TILE_ROWS
    shape = rows, 4, 2, 4, 2  # rows, a run's words, their pairs, the pieces, a pair's weights
    row, word, pair, own, item = [
        tile.arange(n, I).reshape([n if k == axis else 1 for k in range(5)])
        for axis, n in enumerate(shape)
    ]
    row = tile.minimum(I(tile.index(1)) * rows + row, I(out.shape[1] - 1))

    def place(step: Any) -> tuple[Any, Any]:
        number, piece = divmod(4 * I(step) + own, format.items // PIECE)
        return (row * blocks + tile.minimum(number, blocks - 1)) * format.size, piece

    sums, waiting = tile.zeros((rows, inputs), f32), gathered(format, words, *place(0), word)
    for step in range(tile.num_tiles(x, 1, _STEP)):
        runs = [decoded(format, words, waiting, place(step)[1], side) for side in range(2)]
        waiting = gathered(format, words, *place(step + 1), word)
        for side in unroll(range(2)):
            (weights,) = weights_of(format, *runs[side], [u32(2 * pair + item)])
            left = weights.astype(F).reshape(rows, _STEP // 2)
            right = tile.load(x, (tile.index(0), 2 * step + side), (inputs, _STEP // 2))
            sums = tile.mma(left, right.T, sums)
    index = tile.index(0), tile.index(1)
    tile.store(out, index, finished_tile(sums.T, epilogue, *index).astype(out.dtype))


def _with_warpgroups(
    out: Tensor[Any], x: Tensor[Any], words: Tensor[Any], name: str, epilogue: Epilogue, inputs: int
) -> None:
    rows, outputs = out.shape
    reordered = scratch(x.client, (rows, round_up(x.shape[1], _STEP)), x.dtype)
    launch(_reorder.forall((reordered.shape[1] // 2, rows)), reordered, x, name)
    tiles = ceil_div(rows, inputs), ceil_div(outputs, _TILE_ROWS)
    blocks = counted(x.shape[1] // FORMATS[name].items, words, x)
    start = _on_warpgroups.configure(tiles, checked=False)
    launch(start, out, reordered, words, epilogue, blocks, name, inputs)


def _rows_for_warpgroups(out: Tensor[Any], x: Tensor[Any]) -> int:
    """The rows of `x` in a tile, or 0 if tiles would not do, or leave half the device idle."""
    rows, outputs = out.shape
    if rows <= _MOST_FOR_WARPGROUPS and has_warpgroups(x.client, x.dtype, False):
        for inputs in (256, 128) if rows > 128 else (128,):
            tiles = ceil_div(rows, inputs) * ceil_div(outputs, _TILE_ROWS)
            if 2 * tiles >= tilings.processors_of(x.client):
                return inputs
    return 0


def _suits_tensor_cores(out: Tensor[Any], x: Tensor[Any], words: Tensor[Any]) -> bool:
    return (
        (x.client.properties.plane_size, x.dtype.itemsize, words.dtype.itemsize) == (_LANES, 2, 4)
        and tilings.on_tensor_cores(x.client, x.dtype, False)
        and x.client.properties.max_shared_bytes >= 32 << 10
        and x.shape[1] <= tilings.longest_sum(out.dtype)
    )


def multiply_quantized(
    out: Tensor[Any], x: Tensor[Any], data: Tensor[Any], name: str, epilogue: Epilogue
) -> None:
    """`x @ w.T` and the epilogue, for matrices that are not empty."""
    client, (inputs, outputs), length = x.client, out.shape, x.shape[1]
    words = readable(data := contiguous(data))
    if inputs > 1 and _suits_tensor_cores(out, x, words):
        # An activation that branches cannot take a tile, and a long one may not fit these kernels.
        with contextlib.suppress(*[CompileError] * (epilogue.activation is not None)):
            if inputs > _MOST_FOR_PLANES and (rows := _rows_for_warpgroups(out, x)):
                return _with_warpgroups(out, x, words, name, epilogue, rows)
            if inputs <= 2 * _MOST_FOR_PLANES:
                return _with_planes(out, x, words, name, epilogue)
    if inputs <= _FEW_ROWS[is_cpu(client)] and (is_cpu(client) or x.dtype.itemsize <= 4):
        return multiply_few_rows(out, x, words, name, epilogue)
    data = reshaped(data, (outputs, data.size // outputs))
    most = max(_UNPACKED_BYTES[is_cpu(client)] // (256 * length * x.dtype.itemsize), 1) * 256
    weights = scratch(client, (min(most, outputs), length), x.dtype)
    for first in range(0, outputs, most):
        part, some = slice(first, first + most), weights[: outputs - first]
        dequantize_into(some, data[part], name)
        multiply_matrices(out[:, part], x, some.T, x.dtype, epilogue.of_columns(part))
