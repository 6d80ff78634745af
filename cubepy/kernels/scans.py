"""`cumsum`.

An instance loops along its lines, and carries their sums from tile to tile. Where lines are too few
to fill the device they are split into parts, and each part needs the sum of all before it. An extra
pass finds those sums. If cubes may wait for one another, `_scan_in_one_pass` reads rows only once:
each cube publishes the sum of its block and looks back at the others', as in a decoupled look-back.
"""

from __future__ import annotations

import operator
from typing import Any, TypeVar

from cubepy import (
    CUBE_DIM,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_PLANE,
    Array,
    Client,
    Comptime,
    Tensor,
    atomic_add,
    atomic_load,
    atomic_store,
    bitcast,
    cube,
    plane_broadcast,
    plane_exclusive_sum,
    plane_sum,
    select,
    shared,
    sync_cube,
    tile,
    u32,
    u64,
    unroll,
)
from cubepy.kernels.calls import Call, DType, is_cpu, reshaped, runs_shaders, working_type
from cubepy.kernels.lines import (
    Shape,
    instance_index,
    launcher,
    plan_lines,
    tiles_of_part,
    unchecked,
    with_length,
)
from cubepy.kernels.plans import launch, library_function, zeroed
from cubepy.kernels.reductions import reduce_parts, terms_of_sum
from cubepy.kernels.transposition import as_lines, contiguous
from cubepy.support.arithmetic import ceil_div

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S")

_PLANES = 8
_BYTES_OF_A_UNIT = 128
_READY = 1 << 32  # a flag stored with each 32 bits of a sum, so that one atomic load gives both


@tile.kernel
def _scan(
    out: Tensor[R],
    x: Tensor[T],
    earlier: Tensor[S] | None,
    tile_shape: Comptime[Shape],
    trips: int,
) -> None:
    """If the lines are split into parts, `earlier` has the sum up to the end of each."""
    outer, part, *inner = instance_index(x, tile_shape, 1 if earlier is None else earlier.shape[1])
    dtype, one_each = working_type(out.dtype), with_length(tile_shape, 1)
    carry = tile.zeros(one_each, dtype)
    if earlier is not None:
        carry = tile.load(earlier, (outer, part - 1, *inner), one_each)
    for along in tiles_of_part(x, tile_shape, part, trips):
        values = tile.load(x, (outer, along, *inner), tile_shape).astype(dtype)
        sums = carry + tile.scan(values, 1, operator.add, 0)
        tile.store(out, (outer, along, *inner), sums.astype(out.dtype))
        carry += tile.sum(values, 1, keepdims=True).astype(dtype)


@cube
def _publish(published: Any, node: int, value: Any) -> None:
    """Word 0 of `published` counts the blocks that have started. The tree's nodes follow it."""
    words = value.dtype.itemsize // 4
    bits = u64(bitcast(u64 if words == 2 else u32, value))
    for n in unroll(range(words)):
        atomic_store(published, 1 + node * words + n, bits >> 32 * n & _READY - 1 | _READY)


@cube
def _poll(published: Any, node: int, wanted: bool, dtype: Any) -> tuple[Any, bool]:
    """A node's sum, and whether it is there yet. One that is not wanted is 0."""
    words = dtype.itemsize // 4
    bits, ready = u64(0), True
    if wanted:
        for n in unroll(range(words)):
            word = atomic_load(published, 1 + node * words + n)
            bits, ready = bits | (word & _READY - 1) << 32 * n, ready & (word >= _READY)
    return bitcast(dtype, bits if words == 2 else u32(bits)), ready


@cube
def _sum_of_earlier_blocks(
    published: Any, first: int, block: int, blocks: int, total: Any, lanes: int, levels: int
) -> Any:
    """One plane calls this. It also publishes `total`, the sum of its own block.

    The published sums form a tree, in which a node has as many children as a plane has lanes. The
    last child publishes its parent. At each level, the lanes read the earlier siblings of this
    block's ancestor. So the order of the additions never depends on timing, and a chain of waiting
    cubes is no longer than the tree is deep.
    """
    lane, dtype = UNIT_POS_PLANE, total.dtype
    nodes, places = [], []
    for level in unroll(range(levels)):
        nodes.append(first + block // lanes**level)
        places.append(block // lanes**level % lanes)
        first += (blocks - 1) // lanes**level + 1
    if lane == 0:
        _publish(published, nodes[0], total)
    polls = [
        _poll(published, nodes[n] - places[n] + lane, lane < places[n], dtype)
        for n in range(levels)
    ]
    before, is_last = dtype(0), True
    for level in unroll(range(levels)):
        value, ready = polls[level]
        while not ready:
            value, ready = _poll(published, nodes[level] - places[level] + lane, True, dtype)
        before += plane_sum(value)
        is_last &= places[level] == lanes - 1
        if level + 1 < levels and is_last and lane == 0:
            _publish(published, nodes[level + 1], before + total)
    return before


@cube(launch_unchecked=True)
def _scan_in_one_pass(
    out: Tensor[R],
    x: Tensor[T],
    published: Array[u64],
    lanes: Comptime[int],
    rounds: Comptime[int],
    run: Comptime[int],
    levels: Comptime[int],
    nodes: int,
) -> None:
    """One cube for each block of a row. In each round, a unit takes `run` adjacent items."""
    dtype: Any = working_type(out.dtype)
    planes = CUBE_DIM // lanes
    ticket, of_planes, of_blocks = shared(u32, 1), shared(dtype, planes), shared(dtype, 1)
    # Blocks are taken in order, so a cube waits only for those that are running.
    if UNIT_POS == 0:
        ticket[0] = atomic_add(published, 0, 1)
    sync_cube()
    size, length = CUBE_DIM * rounds * run, x.shape[1]
    blocks = (length + size - 1) // size
    row, block = divmod(int(ticket[0]), blocks)
    start = block * size + (PLANE_POS * lanes * rounds + UNIT_POS_PLANE) * run
    places = [start + r * lanes * run + n for r in range(rounds) for n in range(run)]
    is_whole = (block + 1) * size <= length
    if is_whole:
        sums = [x[row, at].astype(dtype) for at in places]
    else:  # items past the end affect only sums that are not stored
        sums = [x[row, min(at, length - 1)].astype(dtype) for at in places]

    total = dtype.type(0)
    for first in unroll(range(0, len(sums), run)):
        for n in unroll(range(first + 1, first + run)):
            sums[n] += sums[n - 1]
        lower_lanes = total + plane_exclusive_sum(sums[first + run - 1])
        for n in unroll(range(first, first + run)):
            sums[n] += lower_lanes
        total = plane_broadcast(sums[first + run - 1], lanes - 1)
    if UNIT_POS_PLANE == 0:
        of_planes[PLANE_POS] = total
    sync_cube()
    before = total = dtype.type(0)
    for plane in unroll(range(planes)):
        before = select(plane == PLANE_POS, total, before)
        total += of_planes[plane]
    if PLANE_POS == 0:
        earlier = _sum_of_earlier_blocks(
            published, row * nodes, block, blocks, total, lanes, levels
        )
        if UNIT_POS_PLANE == 0:
            of_blocks[0] = earlier
    sync_cube()
    before += of_blocks[0]

    if is_whole:
        for at, value in zip(places, sums, strict=True):
            out[row, at] = (before + value).astype(out.dtype)
    else:
        for at, value in zip(places, sums, strict=True):
            if at < length:
                out[row, at] = (before + value).astype(out.dtype)


def _cubes_can_wait(client: Client) -> bool:
    """Vulkan does not promise that a running cube goes on while another one spins."""
    return not runs_shaders(client)


def _in_one_pass(out: Tensor[Any], rows: Tensor[Any], dtype: DType) -> None:
    client, (count, length) = rows.client, rows.shape
    lanes = client.properties.plane_size or 1
    run = 1 if is_cpu(client) else 16 // out.dtype.itemsize
    units, rounds = lanes * _PLANES, _BYTES_OF_A_UNIT // dtype.itemsize // run
    widths = [ceil_div(length, units * rounds * run)]
    while widths[-1] > lanes or len(widths) < 2:
        widths.append(ceil_div(widths[-1], lanes))
    published = zeroed(client, 1 + count * sum(widths) * dtype.itemsize // 4, u64)
    launch(
        unchecked(_scan_in_one_pass, count * widths[0], units),
        out,
        rows,
        published,
        lanes,
        rounds,
        run,
        len(widths),
        sum(widths),
    )


def scan_lines(out: Tensor[Any], lines: Tensor[Any]) -> None:
    """Running sums in the type of `out`, which has the shape of `lines`, and may be it."""
    plan, earlier = plan_lines(lines.client, lines.shape), None
    if plan.parts > 1:
        if lines.ndim == 2 and _cubes_can_wait(lines.client):
            return _in_one_pass(out, lines, working_type(out.dtype))
        earlier = reduce_parts(lines, "sum", out.dtype, plan)
        scan_lines(earlier, earlier)
    launch(launcher(_scan, plan.instances), out, lines, earlier, plan.tile_shape, plan.trips)


@library_function
def cumsum(x: Any, axis: int | None = None, *, dtype: Any = None, out: Any = None) -> Tensor[Any]:
    """Running sums along an axis, or of `x` seen flat. With no `dtype`, integers give 64 bits."""
    call = Call("cumsum", out, x=x)
    x, dtype = terms_of_sum(call, dtype)
    if axis is None or not x.ndim:
        x = reshaped(contiguous(x), (x.size,))
    axis = call.axis(0 if axis is None else axis, x.ndim)
    result = call.result(x.shape, dtype, in_place=True)
    if x.size:
        lines = as_lines(x, axis)
        scan_lines(reshaped(result, lines.shape), lines)
    return call.finish()
