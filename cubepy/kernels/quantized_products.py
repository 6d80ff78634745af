"""Activations times quantised weights.

With a few rows of activations, the time goes in reading the weights, so they are unpacked in
registers: by one kernel on a GPU, and by another on the CPU. With up to 64 rows they are unpacked
into shared memory, for tensor cores. With more, unpacking them into global memory first costs
little.
"""

from __future__ import annotations

from typing import Any

from cubepy import (
    CUBE_DIM,
    CUBE_DIM_X,
    CUBE_DIM_Y,
    CUBE_POS,
    CUBE_POS_X,
    CUBE_POS_Y,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_X,
    UNIT_POS_Y,
    Array,
    Comptime,
    F,
    Tensor,
    Vector,
    cmma,
    cube,
    f32,
    fma,
    i32,
    plane_sum,
    select,
    shared,
    sync_cube,
    u8,
    unroll,
)
from cubepy.kernels import tilings
from cubepy.kernels.block_formats import FORMATS, PIECE, RUN
from cubepy.kernels.calls import is_cpu, reshaped, working_type
from cubepy.kernels.epilogues import Epilogue, finish, finished_item
from cubepy.kernels.lines import rounded_up, unchecked
from cubepy.kernels.matmul import multiply_matrices
from cubepy.kernels.plans import launch, scratch
from cubepy.kernels.quantization import (
    block_at,
    codes_of_run,
    dequantize_into,
    level_of_byte,
    readable,
    weight_of,
)
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div

_FEW_ROWS = 4
_MOST_FUSED_ROWS = 64
_UNITS_FOR_A_ROW = 32
_ROWS_FOR_A_UNIT = 4  # of weights, which share its loads of `x`
_TILE = 64, 4  # rows of weights, and pieces of each, for tensor cores
_LANES = 32  # in a plane, for that kernel
_CUBES_FOR_A_PROCESSOR = 8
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
                block = block_at(format, words, start)
                scale, minimum = format.scales(block, piece, side)
                codes = codes_of_run(format, words, start, run, 0, RUN)
                for m in unroll(range(inputs)):
                    total = sum(code * xs[m][i] for i, code in enumerate(codes))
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
        block = block_at(format, data, start)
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
def _on_tensor_cores(
    sums: Tensor[f32],
    x: Array[F],
    words: Array[Any],
    name: Comptime[str],
    inputs: Comptime[int],
    pieces: int,
    last_row: int,
) -> None:
    """A cube unpacks a tile of weights into shared memory, and each plane takes 16 of its rows.

    `sums` has a first axis for parts of the rows' length, and is padded to whole tiles.
    """
    format, (rows, step), part = FORMATS[name], _TILE, CUBE_POS_Y
    each, width, steps = format.items // PIECE, step * PIECE, (pieces + step - 1) // step
    # The rows are an odd multiple of 16 bytes apart, which avoids bank conflicts.
    weights, factors = shared(F, (rows, width + 8)), shared(F, (inputs, width + 8))
    share, side_of_x = (steps + len(sums) - 1) // len(sums), min(inputs, 16)
    accs = [cmma.fill((16, side_of_x), 0.0, f32) for _ in range(inputs // side_of_x)]
    own_rows = [n + UNIT_POS // step for n in range(0, rows, CUBE_DIM // step)]
    own_eights = [divmod(n + UNIT_POS, width // 8) for n in range(0, inputs * width // 8, CUBE_DIM)]
    for n in range(part * share, min((part + 1) * share, steps)):
        # Past the end of a row, the last piece is read again, and `x` is taken as 0.
        number, piece = divmod(min(n * step + UNIT_POS % step, pieces - 1), each)
        eights = []
        for m, at in own_eights:
            at += n * (width // 8)
            eight = x.vectorized(8)[min(m * pieces * 4 + at, len(x) // 8 - 1)]
            eights.append(select(at < pieces * 4, eight, F(0)))
        for row in own_rows:
            start = (
                min(CUBE_POS_X * rows + row, last_row) * (pieces // each) + number
            ) * format.size
            for side in unroll(range(2)):
                run = format.run(i32(piece), side)
                scale, minimum = format.scales(block_at(format, words, start), i32(piece), side)
                offset = scale * format.zero if minimum is None else minimum
                codes = codes_of_run(format, words, start, run, 0, RUN)
                first = (UNIT_POS % step // each * format.items + run.column) % width // 8
                for half in unroll(range(2)):
                    unpacked = [F(fma(scale, code, -offset)) for code in codes[8 * half :][:8]]
                    weights[row].vectorized(8)[first + half] = Vector[F, 8](*unpacked)
        for (m, at), eight in zip(own_eights, eights, strict=True):
            factors[m].vectorized(8)[at] = eight
        sync_cube()
        for k in unroll(range(0, width, 16)):
            left = cmma.load(weights, (16 * PLANE_POS, k), (16, 16))
            rights = [
                cmma.load(factors.T, (k, m), (16, side_of_x)) for m in range(0, inputs, side_of_x)
            ]
            accs = [cmma.mma(left, right, acc) for right, acc in zip(rights, accs, strict=True)]
        sync_cube()
    for m, acc in enumerate(accs):
        cmma.store(sums[part].T, (CUBE_POS_X * rows + 16 * PLANE_POS, m * side_of_x), acc)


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
    parts = min(
        max(_CUBES_FOR_A_PROCESSOR * tilings.processors_of(client) // tiles, 1), ceil_div(steps, 4)
    )
    padded = max(rounded_up(inputs), 8)
    sums = scratch(client, (parts, padded, tiles * _TILE[0]), f32)
    start = unchecked(_on_tensor_cores, (tiles, parts), _TILE[0] // 16 * _LANES)
    launch(start, sums, contiguous(x), readable(data), name, padded, pieces, outputs - 1)
    finish(out, sums, epilogue)


def _has_tensor_cores(x: Tensor[Any]) -> bool:
    limits = x.client.properties
    has_room = limits.plane_size == _LANES and limits.max_shared_bytes >= 40 << 10
    return has_room and x.dtype.itemsize == 2 and tilings.on_tensor_cores(x.client, x.dtype, False)


def multiply_quantized(
    out: Tensor[Any], x: Tensor[Any], data: Tensor[Any], name: str, epilogue: Epilogue
) -> None:
    """`x @ w.T` and the epilogue, for matrices that are not empty."""
    client, (inputs, outputs), length = x.client, out.shape, x.shape[1]
    if inputs <= _FEW_ROWS:
        return _with_few_rows(out, x, data, name, epilogue)
    if inputs <= _MOST_FUSED_ROWS and _has_tensor_cores(x):
        return _fused(out, x, data, name, epilogue)
    data = reshaped(contiguous(data), (outputs, data.size // outputs))
    most = max(_UNPACKED_BYTES[is_cpu(client)] // (256 * length * x.dtype.itemsize), 1) * 256
    weights = scratch(client, (min(most, outputs), length), x.dtype)
    for first in range(0, outputs, most):
        part, some = slice(first, first + most), weights[: outputs - first]
        dequantize_into(some, data[part], name)
        multiply_matrices(out[:, part], x, some.T, x.dtype, epilogue.of_columns(part))
