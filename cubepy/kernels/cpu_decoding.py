"""Attention for a few queries on the CPU, where tiles of queries would be mostly padding.

A cube is one plane of 16 SIMD lanes, and takes one query through its keys, 16 at a time. The lanes
lie along the width for the products, and along the keys for the softmax.
"""

from __future__ import annotations

import math
from typing import Any

from cubepy import (
    ABSOLUTE_POS,
    CUBE_POS_X,
    CUBE_POS_Y,
    CUBE_POS_Z,
    UNIT_POS,
    Comptime,
    F,
    Tensor,
    clamp,
    cube,
    exp,
    plane_broadcast,
    plane_max,
    plane_sum,
    select,
)
from cubepy.kernels.calls import is_cpu, working_type
from cubepy.kernels.lines import unchecked
from cubepy.kernels.plans import launch
from cubepy.kernels.visibility import Visibility, keys_seen, length_of, with_mask

_LANES = 16
_MOST_QUERIES = 8
_WIDEST = 256


@cube
def _in_lanes(row: Any, width: int, dtype: Any) -> list[Any]:
    """This lane's items of a row, padded with zeros."""
    return [
        row[n + UNIT_POS].astype(dtype)
        if n + _LANES <= width or n + UNIT_POS < width
        else dtype.type(0)
        for n in range(0, width, _LANES)
    ]


@cube
def _capacity(visible: Any, page: int) -> int:
    return page * (1 if visible.pages is None else visible.pages.shape[1])


@cube(launch=True)
def _check(k: Tensor[Any], visible: Visibility) -> None:
    """Reports wrong lengths and pages. Checks would take most of the main kernel's time."""
    item, page = ABSOLUTE_POS, k.shape[2]
    length = length_of(visible, item, _capacity(visible, page))
    if visible.pages is not None and length > 0:
        first = max(keys_seen(visible, 0, length)[0], 0) // page
        end = keys_seen(visible, visible.queries - 1, length)[1]
        for number in visible.pages[item, first : (max(end, 0) + page - 1) // page]:
            k[number]  # a fault here: `pages` names no page of the pool


@cube(launch_unchecked=True, fast_math=True)
def _attend_by_lanes(
    out: Tensor[Any],
    totals: Tensor[Any] | None,
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    visible: Visibility,
    scale: float,
    widths: Comptime[tuple[int, int]],
) -> None:
    (query, part), head, item = divmod(CUBE_POS_X, len(out)), CUBE_POS_Y, CUBE_POS_Z
    key_head, dtype, page = head // (q.shape[1] // k.shape[1]), working_type(q.dtype), k.shape[2]
    length = _capacity(visible, page)
    if visible.lengths is not None:
        length = min(int(visible.lengths[item]), length)
    start, end = keys_seen(visible, query, length)
    start = max(start, 0)
    share = (max(end - start, 0) + len(out) - 1) // len(out)
    key, end = start + part * share, min(start + (part + 1) * share, end)
    own = _in_lanes(q[item, head, query], widths[0], dtype)
    peak, total = dtype.type(-math.inf), dtype.type(0)
    acc = [dtype.type(0) for _ in range(0, widths[1], _LANES)]
    while key < end:
        source, first = item, key
        if visible.pages is not None:
            source, first = clamp(int(visible.pages[item, key // page]), 0, len(k) - 1), key % page
        count, score = min(end - key, page - first, _LANES), dtype.type(0)
        for n in range(count):
            row = _in_lanes(k[source, key_head, first + n], widths[0], dtype)
            product = plane_sum(sum((a * b for a, b in zip(own, row, strict=True)), dtype.type(0)))
            score = select(UNIT_POS == n, product * scale, score)
        if visible.mask is not None:
            score = with_mask(
                score, visible.mask[item, head, query, key + min(UNIT_POS, count - 1)]
            )
        score = select(UNIT_POS < count, score, -math.inf)
        higher = max(peak, plane_max(score))
        shift = 0 if higher == -math.inf else higher
        weight, rescale = exp(score - shift), exp(peak - shift)
        peak, total, acc = higher, total * rescale + weight, [x * rescale for x in acc]
        for n in range(count):
            row = _in_lanes(v[source, key_head, first + n], widths[1], dtype)
            acc = [x + plane_broadcast(weight, n) * y for x, y in zip(acc, row, strict=True)]
        key += count
    total = plane_sum(total)
    for n, x in enumerate(acc):
        if (at := n * _LANES + UNIT_POS) < widths[1]:
            out[part, item, head, query, at] = 0 if total == 0 else x / total
    if totals is not None and UNIT_POS == 0:
        totals[:, part, item, head, query] = peak, total


def check_lengths_and_pages(k: Tensor[Any], visible: Visibility, batch: int) -> None:
    if visible.lengths is not None or visible.pages is not None:
        launch(_check.forall(batch), k, visible)


def suits_lanes(q: Tensor[Any], v: Tensor[Any]) -> bool:
    is_narrow = max(q.shape[3], v.shape[3]) <= _WIDEST
    return is_cpu(q.client) and q.shape[2] <= _MOST_QUERIES and is_narrow


def attend_by_lanes(
    out: Tensor[Any],
    totals: Tensor[Any] | None,
    q: Tensor[Any],
    k: Tensor[Any],
    v: Tensor[Any],
    visible: Visibility,
    scale: float,
) -> None:
    """`out` and `totals` have an axis for the parts of the keys, as in `masked_attention`."""
    parts, batch, heads, queries, _ = out.shape
    check_lengths_and_pages(k, visible, batch)
    start = unchecked(_attend_by_lanes, (queries * parts, heads, batch), _LANES)
    launch(start, out, totals, q, k, v, visible, scale, (q.shape[3], v.shape[3]))
