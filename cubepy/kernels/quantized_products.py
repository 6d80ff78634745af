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
    Vector,
    bitcast,
    cmma,
    cube,
    dynamic_shared,
    f32,
    i32,
    select,
    sync_cube,
    sync_plane,
    tile,
    u32,
    unroll,
    wait_for_previous_kernel,
)
from cubepy.kernels import tilings
from cubepy.kernels.block_formats import FORMATS, PIECE, RUN
from cubepy.kernels.block_reading import (
    chunk_for,
    counted,
    decoded,
    loaded,
    readable,
    takes_many_registers,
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
_MOST_FOR_PLANES, _FEWEST_FOR_WARPGROUPS, _MOST_FOR_WARPGROUPS = 96, 33, 1024  # rows
_LANES = 32
_SIDE = 16  # of a plane's matrix
_TALLEST = 8  # matrices of weights for a cube
_PADDING = 8  # of a row of sums, which avoids bank conflicts
_HOPPER_SHARED_BYTES = 227 << 10
# By the rows of `x` in a cube. Hopper's registers limit them, and elsewhere shared memory does.
_PLANES_ON_HOPPER, _PLANES = {8: 16, 16: 16, 32: 12}, {8: 12, 16: 8}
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
    height: i32,
    name: Comptime[str],
    sizes: Comptime[tuple[int, int]],
) -> None:
    """A cube takes `inputs` rows of `x` and `height` times 16 of weights. Its planes share them.

    A plane keeps four adjacent pieces of `x` in registers while it goes down the weights, and its
    sums in shared memory. A unit takes one piece of every eighth row. Without `sync_plane`, the
    driver would put the loads off.
    """
    take_turn()
    format, (inputs, chunk) = FORMATS[name], sizes
    each, rows, planes = format.items // PIECE, height * _SIDE, CUBE_DIM // _LANES
    (plane, lane), step = divmod(i32(UNIT_POS), _LANES), 4 * planes // each
    (own_block, piece), own_row = divmod(4 * plane + lane % 4, each), lane // 4
    part, group = divmod(I(CUBE_POS), I((len(out) + inputs - 1) // inputs))

    def load(number: Any, n: Any) -> list[Any]:
        own = [min(part * rows + _SIDE * n + k + own_row, I(out.shape[1] - 1)) for k in (0, 8)]
        starts = [(row * blocks + min(number, blocks - 1)) * format.size for row in own]
        return [loaded(format, words, start, piece, chunk) for start in starts]

    def activations(number: Any, side: int) -> list[Any]:
        own = [min(group * inputs + m + own_row, I(len(out) - 1)) for m in range(0, inputs, 8)]
        run = format.run(piece, side).column >> 4
        places = [(m * blocks + min(number, blocks - 1)) * 2 * each + run for m in own]
        found = [x.vectorized(RUN)[at] for at in places]
        if each == 1:  # a plane's blocks may pass the row's end
            kept = [select(number < blocks, bitcast(Vector[u32, RUN // 2], v), 0) for v in found]
            found = [bitcast(Vector[F, RUN], pairs) for pairs in kept]
        quarters = [[[row[k + j] for j in range(4)] for row in found] for k in range(0, RUN, 4)]
        return [cmma.from_units(rows).T for rows in quarters]

    waiting = load(I(own_block), 0)
    pitch = planes * inputs + _PADDING
    shares = dynamic_shared(f32)[: rows * pitch].reshape(rows, pitch)
    for n in range(height):
        cmma.store(shares, (n * _SIDE, plane * inputs), cmma.fill((_SIDE, inputs), 0.0, f32))
    for trip in range((blocks - 4 * plane // each + step - 1) // step):
        number = I(trip) * step + own_block
        xs = [activations(number, side) for side in range(2)]
        for n in range(height):
            runs = [[decoded(format, words, w, piece, side) for w in waiting] for side in range(2)]
            is_last = n == height - 1
            waiting = load(select(is_last, number + step, number), select(is_last, 0, i32(n) + 1))
            sync_plane()
            sums = cmma.load(shares, (n * _SIDE, plane * inputs), (_SIDE, inputs))
            for side in unroll(range(2)):
                weights = [weights_of(format, *run) for run in runs[side]]
                for k, right in enumerate(xs[side]):
                    left = cmma.from_units([[F(w) for w in row[4 * k :][:4]] for row in weights])
                    sums = cmma.mma(left, right, sums)
            cmma.store(shares, (n * _SIDE, plane * inputs), sums)
    sync_cube()
    for task in range(UNIT_POS, rows * inputs, CUBE_DIM):
        n, m = divmod(i32(task), inputs)
        row, column = group * inputs + m, part * rows + n
        if row < len(out) and column < out.shape[1]:
            total = sum(shares[n, k * inputs + m] for k in unroll(range(planes)))
            out[row, column] = finished_item(total, epilogue, row, column)


def _chunk_for(words: Tensor[Any], name: str, most: int = 1) -> int:
    """Wider loads take more registers, so a format that is short of those gets `most` words."""
    return chunk_for(words, most if takes_many_registers(FORMATS[name]) else 4)


def _with_planes(
    out: Tensor[Any], x: Tensor[Any], words: Tensor[Any], name: str, epilogue: Epilogue
) -> None:
    """A cube's registers fill a processor, so the cubes come in as few full waves as can be."""
    client, (rows, outputs) = x.client, out.shape
    is_hopper = has_warpgroups(client, x.dtype)
    inputs = 8 if rows <= 8 else 32 if is_hopper and -rows % 32 < _SIDE else _SIDE
    planes = (_PLANES_ON_HOPPER if is_hopper else _PLANES)[inputs]
    matrix_bytes = 4 * _SIDE * (planes * inputs + _PADDING)
    room = _HOPPER_SHARED_BYTES if is_hopper else client.properties.max_shared_bytes
    groups, matrices = ceil_div(rows, inputs), ceil_div(outputs, _SIDE)
    processors = tilings.processors_of(client)
    waves = ceil_div(groups * matrices, processors * min(room // matrix_bytes, _TALLEST))
    height = min(ceil_div(groups * matrices, processors * waves), matrices)
    cubes, units = groups * ceil_div(matrices, height), planes * _LANES
    start = overlapping(client, _on_planes, cubes, units, dynamic_shared=height * matrix_bytes)
    blocks = counted(x.shape[1] // FORMATS[name].items, words, x)
    sizes = inputs, _chunk_for(words, name, 1 if is_hopper else 2)
    launch(start, out, contiguous(x), words, epilogue, blocks, height, name, sizes)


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
    chunk: Comptime[int],
) -> None:
    """In a step it unpacks four pieces of each row. `x` is from `_reorder`.

    The columns are in an order that leaves all of a piece's weights with one unit.
    """
    wait_for_previous_kernel()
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

    sums, waiting = tile.zeros((rows, inputs), f32), loaded(format, words, *place(0), chunk)
    for step in range(tile.num_tiles(x, 1, _STEP)):
        runs = [decoded(format, words, waiting, place(step)[1], side) for side in range(2)]
        waiting = loaded(format, words, *place(step + 1), chunk)
        for side in unroll(range(2)):
            scale, minimum, (a, b, c, d) = runs[side]
            codes = tile.where(word < 2, tile.where(word == 0, a, b), tile.where(word == 2, c, d))
            (weights,) = weights_of(format, scale, minimum, [codes], [u32(2 * pair + item)])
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
    start = _on_warpgroups.configure(tiles, checked=False, programmatic_serialization=True)
    launch(start, out, reordered, words, epilogue, blocks, name, inputs, _chunk_for(words, name))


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
        and x.client.properties.max_units >= 512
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
            if inputs >= _FEWEST_FOR_WARPGROUPS and (rows := _rows_for_warpgroups(out, x)):
                return _with_warpgroups(out, x, words, name, epilogue, rows)
            if inputs <= _MOST_FOR_PLANES:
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
