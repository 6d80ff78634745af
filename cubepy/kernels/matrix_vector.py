"""Matrices times vectors, at the speed of reading the matrices once."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeVar

import numpy as np

from cubepy import (
    CUBE_COUNT_X,
    CUBE_DIM_X,
    CUBE_DIM_Y,
    CUBE_POS,
    CUBE_POS_X,
    CUBE_POS_Y,
    UNIT_POS,
    UNIT_POS_X,
    UNIT_POS_Y,
    Array,
    Client,
    Comptime,
    Tensor,
    cube,
    dot,
    f32,
    plane_sum,
    select,
    sync_plane,
    tile,
)
from cubepy.kernels.calls import Call, DType, is_cpu, reshaped, view, working_type
from cubepy.kernels.epilogues import (
    NOTHING,
    Epilogue,
    finish,
    finished_item,
    finished_tile,
    item_finisher,
)
from cubepy.kernels.lines import (
    LinePlan,
    Shape,
    along_lines,
    instance_index,
    launcher,
    merged,
    next_power_of_four,
    partly_reduced,
    plan_lines,
    tile_for_lines,
    tile_items,
    tiles_of_part,
    unchecked,
    with_length,
)
from cubepy.kernels.plans import assign, launch, library_function, scratch
from cubepy.kernels.reductions import reduce_lines
from cubepy.kernels.tilings import processors_of
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div, round_up

A = TypeVar("A")
X = TypeVar("X")
R = TypeVar("R")

_LANES = 16
_STREAMS = 4
_PLANE = 32
_MOST_PLANES = 64  # that a processor holds
_MOST_IN_PLANES = 2048  # bytes of a row, or of the vector
_INSTANCES = 4  # for each processor; with fewer, tiles take fewer rows
_FLATTEST = 2048  # items in such a tile
_LONGEST_IN_LANES = 4096  # bounds the rounding error of a lane's running sum


@tile.kernel
def _multiply(
    out: Tensor[R],
    a: Tensor[A],
    x: Tensor[X],
    epilogue: Epilogue,
    dtype: Comptime[DType],
    tile_shape: Comptime[Shape],
    trips: int,
) -> None:
    """For each item of a batch: the lines of `a`, each times `x`."""
    batch = tile.index(1)
    lines, factors = a[batch], x[batch]
    outer, part, *inner = instance_index(lines, tile_shape, out.shape[2])
    sums = partly_reduced(tile.zeros(tile_shape, dtype), tile.sum, a)
    for along in tiles_of_part(lines, tile_shape, part, trips):
        weights = along_lines(tile.load(factors, along, tile_shape[1]), lines.ndim).astype(dtype)
        products = tile.load(lines, (outer, along, *inner), tile_shape).astype(dtype) * weights
        sums += partly_reduced(products, tile.sum, a)
    totals = tile.sum(sums, 1, keepdims=True)
    if inner:
        flat = totals.reshape(tile_shape[0], tile_shape[2])  # an index would use shared memory
        totals = finished_tile(flat, epilogue, 0, inner[0]).reshape(totals.shape)
    else:
        totals = finished_tile(totals.T, epilogue, 0, outer).T
    tile.store(out[batch], (outer, part, *inner), totals.astype(out.dtype))


@cube(launch_unchecked=True)
def _multiply_in_lanes(
    out: Tensor[R], a: Tensor[A], x: Tensor[X], epilogue: Epilogue, dtype: Comptime[DType]
) -> None:
    """For the CPU: a cube is one plane, whose lanes lie along a few rows.

    Those are far apart, so that each continues a long stream that the processor prefetches.
    """
    matrix, factors, length = a[CUBE_POS_Y], x[CUBE_POS_Y], a.shape[2]
    rows = [CUBE_POS_X + n * CUBE_COUNT_X for n in range(_STREAMS)]

    def added(sums: list[Any], at: int) -> list[Any]:
        terms = [matrix[min(row, len(matrix) - 1), at].astype(dtype) for row in rows]
        return [
            total + term * factors[at].astype(dtype)
            for total, term in zip(sums, terms, strict=True)
        ]

    sums = [dtype.type(0) for _ in rows]
    for n in range(length // _LANES):
        sums = added(sums, n * _LANES + UNIT_POS)
    if (last := length // _LANES * _LANES + UNIT_POS) < length:
        sums = added(sums, last)
    for row, total in zip(rows, [plane_sum(share) for share in sums], strict=True):
        if UNIT_POS == 0 and row < len(matrix):
            out[CUBE_POS_Y, row] = finished_item(total, epilogue, 0, row).astype(out.dtype)


@cube(launch_unchecked=True)
def _multiply_in_planes(
    out: Array[R], a: Tensor[A], x: Array[X], epilogue: Epilogue, sizes: Comptime[Shape]
) -> None:
    """For small matrices, whose time goes in waiting: a plane loads a whole row at once."""
    (width, rounds), row = sizes, CUBE_POS * CUBE_DIM_Y + UNIT_POS_Y
    is_writer, count = UNIT_POS_X == 0 and row < len(a), len(x) // width
    places, line = [n * CUBE_DIM_X + UNIT_POS_X for n in range(rounds)], a[min(row, len(a) - 1)]
    pairs = [[t.vectorized(width)[min(at, count - 1)] for t in (line, x)] for at in places]
    finished = item_finisher(epilogue, 0, row, is_writer)
    sync_plane()  # with the branch, it makes the driver start all the loads before it uses any
    if row < len(a):
        products = [dot(left.astype(f32), right.astype(f32)) for left, right in pairs]
        products[-1] = select(places[-1] < count, products[-1], 0)
        total = plane_sum(sum(products))
        if is_writer:
            out[row] = finished(total).astype(out.dtype)


def _suits_planes(a: Tensor[Any], x: Tensor[Any], working: DType) -> bool:
    (batches, m, k), device = a.shape, a.client.properties
    is_dense = batches == a.strides[2] == x.strides[1] == 1 and k * a.dtype.itemsize % 16 == 0
    is_small = m <= _MOST_PLANES * processors_of(a.client) and k > 128
    has_planes = device.is_gpu and device.plane_size == _PLANE
    fits = k * max(a.dtype.itemsize, x.dtype.itemsize) <= _MOST_IN_PLANES
    return is_dense and is_small and fits and has_planes and working == np.float32


@functools.lru_cache(1024)
def _plan(client: Client, batches: int, lines: Shape, dtype: DType) -> LinePlan:
    tile_shape = tile_for_lines(lines, tile_items(client) * (2 if dtype.itemsize == 2 else 1))
    is_few = batches * ceil_div(lines[0], tile_shape[0]) < _INSTANCES * processors_of(client)
    if is_few and len(lines) == 2 and lines[1] > 128 and not is_cpu(client):
        # The time goes in waiting for memory, so all the loads should start at once.
        width = max(min(next_power_of_four(lines[1]), tile_items(client)), tile_shape[1])
        tile_shape = max(_FLATTEST // width, 1), width
    rows = round_up(lines[0], tile_shape[0])
    plan = plan_lines(client, (batches * rows, *lines[1:]), tile_shape)
    return plan._replace(instances=plan.instances // batches)


def _batched(x: Tensor[Any], batch: Shape, own: int) -> Tensor[Any]:
    """`x` with all but its last `own` axes broadcast to `batch`, and flattened into one."""
    shape = x.shape[-own:]
    if not batch:
        return view(x, (1, *shape), (0, *x.strides[-own:]))
    given = [step * (n > 1) for n, step in zip(x.shape[:-own], x.strides, strict=False)]
    steps = (*[0] * (len(batch) - len(given)), *given)
    axes = merged(zip(batch, steps, strict=True)) or [(1, 0)]
    if len(axes) == 1:
        return view(x, (axes[0][0], *shape), (axes[0][1], *x.strides[-own:]))
    whole = view(x, (*batch, *shape), (*steps, *x.strides[-own:]))
    return reshaped(contiguous(whole), (math.prod(batch), *shape))


def multiply_vectors(
    out: Tensor[Any], a: Tensor[Any], x: Tensor[Any], dtype: DType, epilogue: Epilogue = NOTHING
) -> None:
    """`out` is contiguous, and the factors' type is `dtype`. An epilogue takes `out` as one row."""
    client, batch, working = out.client, out.shape[:-1], working_type(dtype)
    a, x = _batched(a, batch, 2), _batched(x, batch, 1)
    (batches, m, k), (batch_step, row_step, step) = a.shape, a.strides
    if is_cpu(client) and step == 1 and m >= _STREAMS and _LANES <= k <= _LONGEST_IN_LANES:
        start = unchecked(_multiply_in_lanes, (ceil_div(m, _STREAMS), batches), _LANES)
        return launch(start, reshaped(out, (batches, m)), a, x, epilogue, working)
    if _suits_planes(a, x, working):
        width = 16 // a.dtype.itemsize
        start = unchecked(_multiply_in_planes, ceil_div(m, 4), (_PLANE, 4))
        sizes = width, ceil_div(k, width * _PLANE)
        return launch(start, reshaped(out, (m,)), a[0], x[0], epilogue, sizes)
    if m > 1 and 0 < abs(row_step) < abs(step):
        a = view(a, (batches, 1, k, m), (batch_step, 0, step, row_step))
    tile_shape, trips, parts, instances = _plan(client, batches, a.shape[1:], dtype)
    shape, start = (
        (batches, *with_length(a.shape[1:], parts)),
        launcher(_multiply, (instances, batches)),
    )
    if parts == 1:
        return launch(start, reshaped(out, shape), a, x, epilogue, working, tile_shape, trips)
    sums = scratch(client, shape, working)
    launch(start, sums, a, x, NOTHING, working, tile_shape, trips)
    if epilogue is NOTHING:
        reduce_lines(out, reshaped(sums, (batches * shape[1], *shape[2:])), "sum")
    else:
        by_parts = view(sums, (parts, 1, m), (m, 0, 1) if sums.ndim == 4 else (1, 0, parts))
        finish(reshaped(out, (1, m)), by_parts, epilogue)


def _result_form(call: Call, a: Tensor[Any], x: Tensor[Any]) -> tuple[Shape, DType]:
    call.require("a", a.dtype)
    call.require("x", x.dtype)
    if a.ndim < 2 or x.ndim < 1 or a.shape[-1] != x.shape[-1]:
        raise call.refuse(
            f"a and x must have the shapes (..., m, k) and (..., k), not {a.shape} and {x.shape}"
        )
    try:
        batch = a.shape[:-2] if x.ndim == 1 else np.broadcast_shapes(a.shape[:-2], x.shape[:-1])
    except ValueError:
        raise call.refuse(f"the leading axes of {a.shape} and {x.shape} do not broadcast") from None
    return batch, call.common_type(a.dtype, x.dtype)


@library_function
def matvec(a: Any, x: Any, *, out: Any = None) -> Tensor[Any]:
    """`a @ x` for matrices (..., m, k) and vectors (..., k), whose leading axes broadcast."""
    call = Call("matvec", out, a=a, x=x)
    a, x = call.inputs
    batch, dtype = _result_form(call, a, x)
    result = call.result((*batch, a.shape[-2]), dtype)
    if result.size and x.size:
        multiply_vectors(result, a, x, dtype)
    else:
        assign(result, False)
    return call.finish()
