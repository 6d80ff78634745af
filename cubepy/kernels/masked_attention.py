"""Attention in general: masks, windows, lengths and pages, and few queries with many keys.

Where the queries would not fill the device, the keys are split among instances, as in
Flash-Decoding, and a second launch combines their results. Query heads that share a head of keys
are then taken as more rows of one head, so that the keys are read once.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cubepy import Comptime, F, Tensor, cube, exp, tile
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.kernels.calls import is_cpu, reshaped, runs_shaders, view, working_type
from cubepy.kernels.cpu_decoding import attend_by_lanes, suits_lanes
from cubepy.kernels.dense_attention import tile_widths, uses_tma, value_pieces
from cubepy.kernels.lines import launcher, merged, next_power_of_four
from cubepy.kernels.plans import launch, scratch
from cubepy.kernels.transposition import contiguous
from cubepy.kernels.visibility import Visibility, keys_seen, length_of, with_mask
from cubepy.support.arithmetic import ceil_div, next_power_of_two

_FEW_QUERIES = 32
_FEWEST_KEYS = 128  # that are worth an instance of their own
_INSTANCES_FOR_A_PROCESSOR = 4  # half as many if each takes several heads
_KEYS_IN_A_TILE = 64
_PAGES_AT_A_TIME = 256
_QUICK_PARTS = 64  # more take longer to combine
_PARTS_AT_A_TIME = 4, 16, 64, 256
_COMBINED_ITEMS = 4096


class _Sizes(NamedTuple):
    rows: int  # queries for an instance
    step: int  # keys at a time
    width: int
    value_width: int
    in_pieces: bool  # a query is wider than `width`
    page: int  # its length, or 0 if there are none or they are gathered
    gathered_page: int  # the length of pages that are too short to take one at a time, or 0
    is_folded: bool  # the rows are the queries of several heads
    mask_rows: int  # 1 if all queries have the same mask
    heads: int  # for an instance; more than 1 only if each has a head of keys to itself


@cube
def _block_of(key: int, sizes: _Sizes) -> int:
    """Each page starts a new block."""
    if not sizes.page:
        return key // sizes.step
    page, within = divmod(key, sizes.page)
    return page * ceil_div(sizes.page, sizes.step) + within // sizes.step


@cube
def _check_pages(pool: Any, pages: Any) -> None:
    """Faults if one is not in the pool. A gather would take it for zeros."""
    for n in range(tile.num_tiles(pages, 0, _PAGES_AT_A_TIME)):
        some = tile.load(pages, n, _PAGES_AT_A_TIME)
        _ = pool[int(some.min())], pool[int(some.max())]  # a fault here: `pages` is wrong


@cube
def _gathered(pool: Any, place: Any, is_read: Any, width: int) -> Any:
    return tile.gather(pool, (*place, tile.arange(width)), mask=is_read)[None]


@cube
def _product(left: Any, right: Any, acc: Any) -> Any:
    """`acc + left @ right`. For one row, a sum of products saves staging `right`."""
    if left.shape[1] > 1:
        return tile.mma(left, right, acc)
    return acc + (left.astype(acc.dtype).mT * right.astype(acc.dtype)).sum(axis=1, keepdims=True)


@tile.kernel(fast_math=True)
def _attend(
    out: Tensor[Any],
    totals: Tensor[Any] | None,
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    visible: Visibility,
    scale: float,
    sizes: Comptime[_Sizes],
) -> None:
    """An instance takes a block of queries through one part of their keys.

    `out` is (parts, batch, heads, queries, width). With several parts, `totals[0]` gets each
    query's greatest score in each part, and `totals[1]` its sum of weights, to combine them by.
    """
    dtype, parts = working_type(q.dtype), len(out)
    (rows, step, width, value_width), heads = sizes[:4], sizes.heads
    row, part = divmod(tile.count(0) - 1 - tile.index(0), parts)
    item, head = tile.index(2), tile.index(1)
    key_head = head // (q.shape[1] // k.shape[1])
    pages: Any = visible.pages
    capacity = k.shape[2] if pages is None else pages.shape[1] * k.shape[2]
    length = length_of(visible, item, capacity)
    query = row * rows + tile.arange(rows)[:, None]
    first_query, last_query = row * rows, min((row + 1) * rows, visible.queries) - 1
    if sizes.is_folded:
        query, first_query, last_query = query % visible.queries, 0, visible.queries - 1
    # Each query sees the keys from `low` to `high`; together they see from `start` to `end`.
    low, high = keys_seen(visible, query, length)
    start = max(keys_seen(visible, first_query, length)[0], 0)
    end = keys_seen(visible, last_query, length)[1]
    seen_by_all = keys_seen(visible, first_query, length)[1]
    always_hides = rows <= _FEW_QUERIES or visible.window is not None or sizes.page % step > 0
    first = _block_of(start, sizes)
    count = _block_of(end - 1, sizes) + 1 - first if start < end else 0
    share, short_page = (count + parts - 1) // parts, sizes.gathered_page
    if short_page and count:
        _check_pages(k, pages[item, start // short_page : (end + short_page - 1) // short_page])

    queries = tile.load(q[item], (head, row, 0), (heads, rows, width))
    peak, total = tile.full((heads, rows, 1), -math.inf, dtype), tile.zeros((heads, rows, 1), dtype)
    acc = tile.zeros((heads, rows, value_width), dtype)
    for block in range(first + part * share, first + min((part + 1) * share, count)):
        # The block is number `within` of `k[source]`, whose first key is the item's key `base`.
        source, base, within = item, 0, block
        if sizes.page:
            page, within = divmod(block, ceil_div(sizes.page, step))
            source, base = int(pages[item, page]), page * sizes.page
        if short_page:
            at = block * step + tile.arange(step)[:, None]
            place = tile.gather(pages[item], at // short_page), key_head, at % short_page
            is_read = (start <= at) & (at < end)
            some_keys = _gathered(k, place, is_read, width)
        else:
            keys, values = k[source], v[source]  # a fault here: `pages` names no page of the pool
            if visible.lengths is not None:  # a weight of 0 would not hide a NaN
                values = values[:, : length - base]
            some_keys = tile.load(keys, (key_head, within, 0), (heads, step, width))
        scores = _product(queries, some_keys.mT, tile.zeros((heads, rows, step), dtype))
        if sizes.in_pieces:
            for piece in range(1, tile.num_tiles(q, 3, width)):
                more = tile.load(q[item], (head, row, piece), queries.shape)
                more_keys = tile.load(keys, (key_head, within, piece), some_keys.shape)
                scores = _product(more, more_keys.mT, scores)
        scores *= scale
        if visible.mask is not None:
            mask = visible.mask[item, :, :, base:]
            index = (head, row if sizes.mask_rows > 1 else 0, within)
            scores = with_mask(scores, tile.load(mask, index, (heads, sizes.mask_rows, step)))
        if always_hides or base + (within + 1) * step > seen_by_all:
            key = within * step + tile.arange(step)
            is_seen = key < high - base
            if visible.window is not None:
                is_seen = is_seen & (key >= low - base)
            if sizes.page % step:
                is_seen = is_seen & (key < sizes.page)
            scores = tile.where(is_seen, scores, -math.inf)
        higher = tile.maximum(peak, scores.max(axis=2, keepdims=True))
        shift = tile.where(higher == -math.inf, 0, higher)
        weights, rescale = exp(scores - shift), exp(peak - shift)
        peak, total = higher, total * rescale + weights.sum(axis=2, keepdims=True)
        if short_page:
            some_values = _gathered(v, place, is_read, value_width)
        else:
            some_values = tile.load(values, (key_head, within, 0), (heads, step, value_width))
        acc = _product(weights.astype(F), some_values, acc * rescale)
    acc = tile.where(total == 0, 0, acc * (1 / total))
    tile.store(out[part, item], (head, row, 0), acc.astype(out.dtype))
    if totals is not None:
        tile.store(totals[0, part, item], (head, row), peak.reshape(heads, rows))
        tile.store(totals[1, part, item], (head, row), total.reshape(heads, rows))


@tile.kernel
def _combine(
    out: Tensor[Any], parts: Tensor[Any], totals: Tensor[Any], shape: Comptime[tuple[int, int]]
) -> None:
    """An instance for each query and piece of its result."""
    query, piece, count = tile.index(0), tile.index(1), tile.num_tiles(parts, 0, shape[0])
    peaks, sums = totals[0, :, query], totals[1, :, query]
    peak, whole = parts.dtype.type(-math.inf), parts.dtype.type(0)
    acc = tile.zeros(shape, parts.dtype)
    for n in range(count):
        own, weights = tile.load(peaks, n, shape[0], -math.inf), tile.load(sums, n, shape[0])
        results = tile.load(parts[:, query], (n, piece), shape)
        higher = max(peak, own.max())
        shift = 0 if higher == -math.inf else higher
        weights, rescale = weights * exp(own - shift), exp(peak - shift)
        peak, whole = higher, whole * rescale + weights.sum()
        acc = acc * rescale + weights[:, None] * results
    tile.store(
        out[query], piece, (acc.sum(axis=0) * (0 if whole == 0 else 1 / whole)).astype(out.dtype)
    )


def has_few_queries(q: Tensor[Any]) -> bool:
    return q.shape[2] <= _FEW_QUERIES


def _folded(x: Tensor[Any], group: int) -> Tensor[Any] | None:
    """A view in which each group of heads is one head with more rows, if the strides allow one."""
    (batch, heads, length, width), steps = x.shape, x.strides
    rows = merged([(group, steps[1]), (length, steps[2])]) or [(1, 0)]
    if len(rows) > 1:
        return None
    shape = batch, heads // group, group * length, width
    return view(x, shape, (steps[0], steps[1] * group, rows[0][1], steps[3]))


def _tiling(
    q: Tensor[Any], k: Tensor[Any], v: Tensor[Any], visible: Visibility
) -> tuple[int, int, list[int], bool]:
    """The rows, the step, the two widths, and whether a step gathers several pages."""
    client, (batch, heads, length, width) = q.client, q.shape
    widths = tile_widths(q, v, with_tma := length > _FEW_QUERIES and uses_tma(q, k, v))
    gathers = False
    if with_tma:
        rows, step = warpgroup_tilings.attention_tiling(client, batch * heads, length, max(widths))
        gathers = visible.pages is not None and k.shape[2] < step and width <= widths[0]
    else:
        rows, step = tilings.attention_tiling(client, q.dtype, max(widths))
        fewest = 16 if tilings.on_tensor_cores(client, q.dtype, False) else 1
        rows = min(rows, max(next_power_of_four(length), fewest))
    if visible.pages is not None and not gathers:
        step = min(step, max(next_power_of_two(k.shape[2]), 16))
    return rows, step, widths, gathers


def _parts(q: Tensor[Any], instances: int, keys: int, together: int) -> int:
    """How many instances are to share a query's keys."""
    client = q.client
    wanted = tilings.processors_of(client) * (1 if is_cpu(client) else _INSTANCES_FOR_A_PROCESSOR)
    parts = max(min(wanted // min(together, 2) // instances, keys // _FEWEST_KEYS), 1)
    if not has_few_queries(q) and instances >= tilings.processors_of(client):
        parts = 1
    if tilings.on_tensor_cores(client, q.dtype, False):
        return parts if parts < _QUICK_PARTS else parts // 32 * 32
    return max(parts, ceil_div(keys, tilings.longest_sum(q.dtype)))


def _combine_parts(out: Tensor[Any], parts: Tensor[Any], totals: Tensor[Any]) -> None:
    count, queries, width = len(parts), math.prod(parts.shape[1:4]), parts.shape[4]
    at_a_time = next((n for n in _PARTS_AT_A_TIME if n >= count), _PARTS_AT_A_TIME[-1])
    tile_shape = at_a_time, min(next_power_of_two(width), 128, _COMBINED_ITEMS // at_a_time)
    launch(
        launcher(_combine, (queries, ceil_div(width, tile_shape[1]))),
        reshaped(out, (queries, width)),
        reshaped(parts, (count, queries, width)),
        reshaped(totals, (2, count, queries)),
        tile_shape,
    )


def attend(
    out: Tensor[Any],
    q: Tensor[Any],
    k: Tensor[Any],
    v: Tensor[Any],
    scale: float,
    visible: Visibility,
) -> None:
    client, group, mask = q.client, q.shape[1] // k.shape[1], visible.mask
    by_lanes = suits_lanes(q, v)
    may_fold = group > 1 and has_few_queries(q) and not by_lanes
    is_folded = may_fold and (mask is None or _folded(mask, group) is not None)
    if is_folded:
        folded = _folded(q, group)
        q = _folded(contiguous(q), group) if folded is None else folded  # type: ignore[assignment]
        mask = None if mask is None else _folded(mask, group)
    batch, heads, queries, width = q.shape
    rows, step, widths, gathers = _tiling(q, k, v, visible)
    page = 0 if visible.pages is None else k.shape[2]
    keys = k.shape[2] if visible.pages is None else page * visible.pages.shape[1]
    keys = keys if visible.window is None else min(keys, visible.window + rows)

    # Short pages make small tiles, so an instance takes those of several heads together.
    may_join = heads == k.shape[1] and rows == 16 and not (by_lanes or runs_shaders(client))
    together = math.gcd(heads, max(_KEYS_IN_A_TILE // step, 1)) if may_join and page else 1
    instances = batch * heads * ceil_div(queries, 1 if by_lanes else rows)
    while together > 2 and _parts(q, instances // together, keys, together) > _QUICK_PARTS:
        together //= 2
    parts = _parts(q, instances // together, keys, together)

    shape, dtype = (parts, batch, heads, queries, v.shape[3]), working_type(q.dtype)
    found = scratch(client, shape, dtype) if parts > 1 else reshaped(out, shape)
    totals = scratch(client, (2, *shape[:4]), dtype) if parts > 1 else None
    if by_lanes:
        attend_by_lanes(found, totals, q, k, v, visible, scale)
    else:
        sizes = _Sizes(
            rows,
            step,
            width=widths[0],
            value_width=widths[1],
            in_pieces=width > widths[0],
            page=0 if gathers else page,
            gathered_page=page if gathers else 0,
            is_folded=is_folded,
            mask_rows=rows if mask is not None and mask.strides[2] else 1,
            heads=together,
        )
        start = launcher(_attend, (ceil_div(queries, rows) * parts, heads // together, batch))
        for piece, values in value_pieces(found, v, sizes.value_width):
            launch(start, piece, totals, q, k, values, visible._replace(mask=mask), scale, sizes)
    if totals is not None:
        _combine_parts(out, found, totals)
