"""Activations times quantised weights.

With a few rows of activations, the time goes in reading the weights, so they are unpacked in
registers: by one kernel on a GPU, and by another on the CPU. With up to 64 rows they are unpacked
into the factors of tensor cores. With more, unpacking them into memory first costs little.
"""

from __future__ import annotations

from typing import Any

from cubepy import (
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    CUBE_DIM_X,
    CUBE_DIM_Y,
    CUBE_POS,
    UNIT_POS,
    UNIT_POS_X,
    UNIT_POS_Y,
    Array,
    Comptime,
    F,
    Tensor,
    cube,
    f32,
    i32,
    plane_sum,
    shared,
    sync_cube,
    tile,
    u8,
    unroll,
)
from cubepy.kernels import tilings
from cubepy.kernels.block_formats import FORMATS, PIECE, RUN, bytes_of, codes_of
from cubepy.kernels.calls import is_cpu, reshaped, runs_shaders, working_type
from cubepy.kernels.epilogues import Epilogue, finish, finished_item
from cubepy.kernels.lines import rounded_up, unchecked
from cubepy.kernels.matmul import multiply_matrices
from cubepy.kernels.plans import launch, scratch
from cubepy.kernels.quantization import (
    block_at,
    dequantize_into,
    level_of_byte,
    read,
    readable,
    run_of_words,
    weight_of,
)
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div

_FEW_ROWS = 4
_MOST_FUSED_ROWS = 64
_UNITS_FOR_A_ROW = 32
_ROWS_FOR_A_UNIT = 4  # of weights, which share its loads of `x`
_TILE = 64, 8  # rows of weights, and pieces of each, for tensor cores
_UNPACKED_BYTES = {True: 4 << 20, False: 120 << 20}  # at a time, on the CPU and elsewhere


@cube(launch_unchecked=True)
def _by_pieces(
    out: Tensor[Any],
    x: Array[Any],
    words: Array[Any],
    epilogue: Epilogue,
    name: Comptime[str],
    inputs: Comptime[int],
    rows: Comptime[int],
    pieces: int,
) -> None:
    """The units along X share `rows` rows of weights, and each takes a piece of all at a time."""
    format, dtype = FORMATS[name], working_type(x.dtype)
    each = format.items // PIECE
    first = (CUBE_POS * CUBE_DIM_Y + UNIT_POS_Y) * rows
    starts = [
        min(first + n, out.shape[1] - 1) * (pieces // each * format.size) for n in range(rows)
    ]
    sums, piece = [dtype.type(0) for _ in range(inputs * rows)], i32(UNIT_POS_X % each)
    for number in range(UNIT_POS_X // each, pieces // each, CUBE_DIM_X // each):
        for side in unroll(range(2)):
            run = format.run(piece, side)
            at = number * (format.items // RUN) + (run.column >> 4)
            xs = [x.vectorized(RUN)[2 * m * pieces + at].astype(dtype) for m in range(inputs)]
            for n in unroll(range(rows)):
                start = starts[n] + number * format.size
                block = block_at(format, lambda n: words[n], words.dtype.itemsize, start)
                scale, minimum = format.scales(block, piece, side)
                codes = run_of_words(format, words, start, run)
                for m in unroll(range(inputs)):
                    total = sum(code * (power * xs[m][i]) for i, (code, power) in enumerate(codes))
                    if minimum is None:
                        sums[m * rows + n] += scale * (total - format.zero * xs[m].sum())
                    else:
                        sums[m * rows + n] += scale * total - minimum * xs[m].sum()
    # Through shared memory, since a plane may have any width. The odd length avoids bank conflicts.
    shares = shared(dtype, (CUBE_DIM_Y, len(sums), CUBE_DIM_X + 1))
    for n, share in enumerate(sums):
        shares[UNIT_POS_Y, n, UNIT_POS_X] = share
    sync_cube()
    m, column = UNIT_POS_X // rows, first + UNIT_POS_X % rows
    if m < inputs and column < out.shape[1]:
        total = sum(shares[UNIT_POS_Y, UNIT_POS_X, n] for n in unroll(range(CUBE_DIM_X)))
        out[m, column] = finished_item(total, epilogue, m, column)


@cube(launch_unchecked=True)
def _by_runs(
    out: Tensor[Any],
    x: Array[Any],
    data: Array[u8],
    epilogue: Epilogue,
    name: Comptime[str],
    inputs: Comptime[int],
    pieces: int,
) -> None:
    """For the CPU: a cube of one plane takes a row, and its 16 lanes the weights of a run."""
    format, dtype = FORMATS[name], working_type(x.dtype)
    each = format.items // PIECE
    sums = [dtype.type(0) for _ in range(inputs)]
    for number in range(pieces // each):
        start = (CUBE_POS * (pieces // each) + number) * format.size
        block = block_at(format, lambda n: data[n], 1, start)
        for piece in unroll(range(each)):
            runs = [format.run(piece, side) for side in range(2)]
            scales = [format.scales(block, piece, side) for side in range(2)]
            levels = [level_of_byte(format, data, start, run, UNIT_POS) for run in runs]
            for m in unroll(range(inputs)):
                at = m * pieces * PIECE + number * format.items + UNIT_POS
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


@cube(launch_unchecked=True)
def _reorder(out: Tensor[F], x: Tensor[F], name: Comptime[str]) -> None:
    """Puts the columns of `x` in the order in which `_on_tensor_cores` unpacks the weights."""
    format, row = FORMATS[name], ABSOLUTE_POS_Y
    step, rest = divmod(ABSOLUTE_POS_X, PIECE * _TILE[1])
    (side, byte), (within, word) = (
        divmod(rest // (4 * _TILE[1]), 4),
        divmod(rest % (4 * _TILE[1]), 4),
    )
    number, piece = divmod(step * _TILE[1] + within, format.items // PIECE)
    first = format.run(piece, 1).column if side else format.run(piece, 0).column
    column = number * format.items + first + 4 * word + byte
    out[row, ABSOLUTE_POS_X] = x[row, column] if column < x.shape[1] else 0


@tile.kernel(launch_unchecked=True)
def _on_tensor_cores(
    sums: Tensor[f32],
    x: Tensor[F],
    words: Tensor[Any],
    name: Comptime[str],
    inputs: Comptime[int],
    pieces: int,
) -> None:
    """The weights are the left factor, which may come from registers. `sums` has an axis of parts.

    A tile holds words of codes, and each of a word's eight weights goes to a product of its own.
    """
    format, (rows, step), part = FORMATS[name], _TILE, tile.index(1)
    each, width = format.items // PIECE, words.dtype.itemsize
    row = tile.minimum(tile.index(0) * rows + tile.arange(rows)[:, None], sums.shape[2] - 1)
    within, word = tile.arange(4 * step, i32)[None] >> 2, tile.arange(4 * step, i32)[None] & 3
    piece, steps = within & each - 1, (pieces + step - 1) // step
    share = (steps + len(sums) - 1) // len(sums)
    acc = tile.zeros((rows, inputs), f32)

    def load(at: Any) -> Any:
        return tile.gather(words, at)

    for n in range(part * share, min((part + 1) * share, steps)):
        # Past the end of a row it repeats the last block, where `x` is 0.
        number = tile.minimum(n * (step // each) + within // each, pieces // each - 1)
        start = (row * (pieces // each) + number) * format.size
        for side in unroll(range(2)):
            run = format.run(piece, side)
            scale, minimum = format.scales(block_at(format, load, width, start), piece, side)
            alignment = min(format.size & -format.size, 4)
            fields = [
                read(load, width, start + at + 4 * word, 4, alignment) for at, _, _ in run.fields
            ]
            offset = scale * format.zero if minimum is None else minimum
            for byte, (code, power) in enumerate(
                bytes_of(codes_of(format, run, fields, 0x01010101))
            ):
                factors = tile.load(x, (0, 8 * n + 4 * side + byte), (inputs, 4 * step))
                acc = tile.mma((code * (scale * power) - offset).astype(F), factors.T, acc)
    tile.store(sums[part], (0, tile.index(0)), acc.T)


def _with_few_rows(
    out: Tensor[Any], x: Tensor[Any], data: Tensor[Any], name: str, epilogue: Epilogue
) -> None:
    (inputs, outputs), pieces = out.shape, x.shape[1] // PIECE
    arguments = out, contiguous(x), readable(data), epilogue, name, inputs
    if is_cpu(x.client):
        return launch(unchecked(_by_runs, outputs, RUN), *arguments, pieces)
    rows = max(_ROWS_FOR_A_UNIT // inputs, 2)
    start = unchecked(_by_pieces, ceil_div(outputs, 2 * rows), (_UNITS_FOR_A_ROW, 2))
    return launch(start, *arguments, rows, pieces)


def _fused(
    out: Tensor[Any], x: Tensor[Any], data: Tensor[Any], name: str, epilogue: Epilogue
) -> None:
    client, (inputs, outputs), pieces = x.client, out.shape, x.shape[1] // PIECE
    steps, tiles = ceil_div(pieces, _TILE[1]), ceil_div(outputs, _TILE[0])
    reordered = scratch(client, (inputs, steps * _TILE[1] * PIECE), x.dtype)
    launch(_reorder.forall(reordered.shape[::-1], checked=False), reordered, x, name)
    parts = min(max(8 * tilings.processors_of(client) // tiles, 1), ceil_div(steps, 4))
    sums = scratch(client, (parts, inputs, outputs), f32)
    start = _on_tensor_cores.configure((tiles, parts), checked=False)
    launch(start, sums, reordered, readable(data), name, max(rounded_up(inputs), 16), pieces)
    finish(out, sums, epilogue)


def multiply_quantized(
    out: Tensor[Any], x: Tensor[Any], data: Tensor[Any], name: str, epilogue: Epilogue
) -> None:
    """`x @ w.T` and the epilogue, for matrices that are not empty."""
    client, (inputs, outputs), length = x.client, out.shape, x.shape[1]
    if inputs <= _FEW_ROWS:
        return _with_few_rows(out, x, data, name, epilogue)
    if (
        inputs <= _MOST_FUSED_ROWS
        and x.dtype.itemsize == 2
        and not runs_shaders(client)
        and tilings.on_tensor_cores(client, x.dtype, False)
    ):
        return _fused(out, x, data, name, epilogue)
    data = reshaped(contiguous(data), (outputs, data.size // outputs))
    most = max(_UNPACKED_BYTES[is_cpu(client)] // (256 * length * x.dtype.itemsize), 1) * 256
    weights = scratch(client, (min(most, outputs), length), x.dtype)
    for first in range(0, outputs, most):
        part, some = slice(first, first + most), weights[: outputs - first]
        dequantize_into(some, data[part], name)
        multiply_matrices(out[:, part], x, some.T, x.dtype, epilogue.of_columns(part))
