"""Plain versions of some of the library's functions, which `gradients` has a tape differentiate.

Each takes the arguments of a call that has succeeded, so it checks nothing.
"""

from __future__ import annotations

import functools
import math
from typing import Any, TypeVar

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Comptime,
    F,
    Tensor,
    cube,
    kernels,
    stop_gradient,
)
from cubepy.kernels.calls import stretched, working_type

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


def widened(x: Tensor[Any], copy: bool = False) -> Tensor[Any]:
    """In floats of 32 bits or more."""
    dtype = x.dtype if x.dtype.kind == "f" and x.dtype.itemsize >= 4 else np.dtype(np.float32)
    if x.dtype != dtype:
        return x.astype(dtype)
    return x.client.array(x) if copy else x


@cube(launch=True, reassociate=True)
def _normalise(
    out: Tensor[F],
    x: Tensor[A],
    weight: Tensor[B] | None,
    bias: Tensor[C] | None,
    eps: float,
    subtracts_mean: Comptime[bool],
) -> None:
    """Each row is shifted and scaled by constants first, for the reasons that `moments` gives."""
    row, length, largest = ABSOLUTE_POS, x.shape[1], F(math.sqrt(eps)) / 2
    origin = stop_gradient(F(x[row, 0])) / 2 if subtracts_mean and length else F(0)
    for j in range(length):
        largest = max(largest, abs(stop_gradient(F(x[row, j])) / 2 - origin))
    factor, mean, squares = 1 / largest, F(0), F(0)

    def item(j: int) -> Any:
        return (F(x[row, j]) / 2 - origin) * factor

    if subtracts_mean:
        for j in range(length):
            mean += item(j)
        mean /= length
    for j in range(length):
        squares += (item(j) - mean) ** 2
    scale = 1 / math.sqrt(squares / length + (F(math.sqrt(eps)) / 2 * factor) ** 2)
    for j in range(length):
        value = (item(j) - mean) * scale
        value = value if weight is None else value * F(weight[j])
        out[row, j] = value if bias is None else value + F(bias[j])


def _norm(subtracts_mean: bool, x: Any, weight: Any, eps: float, bias: Any = None, **_: Any) -> Any:
    out, shape = x.client.empty(x.shape, working_type(x.dtype)), (-1, x.shape[-1])
    rows = out.reshape(shape), x.reshape(shape)
    _normalise.forall(len(rows[0]))(*rows, weight, bias, float(eps), subtracts_mean)
    return out


layer_norm, rms_norm = functools.partial(_norm, True), functools.partial(_norm, False)


@cube(launch=True, reassociate=True)
def _sparse_rows(
    out: Tensor[F], indptr: Tensor[A], indices: Tensor[B], data: Tensor[C], x: Tensor[D]
) -> None:
    total = F(0)
    for n in range(indptr[ABSOLUTE_POS], indptr[ABSOLUTE_POS + 1]):
        total += F(data[n]) * F(x[int(indices[n])])
    out[ABSOLUTE_POS] = total


def csr_matvec(indptr: Any, indices: Any, data: Any, x: Any, result: Any, **_: Any) -> Any:
    out = x.client.empty(result.shape, working_type(result.dtype))
    _sparse_rows.forall(len(out))(out, indptr, indices, data, x)
    return out


def grouped_matmul(x: Any, w: Any, offsets: Any, result: Any, **_: Any) -> Any:
    out = x.client.zeros(result.shape, working_type(result.dtype))
    _grouped.forall(out.shape[::-1])(out, x, w, offsets, int(len(offsets) == len(w)))
    return out


@cube(launch=True, reassociate=True)
def _grouped(out: Tensor[F], x: Tensor[A], w: Tensor[B], offsets: Tensor[C], omitted: int) -> None:
    row, column, starts = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, omitted
    for offset in offsets:
        starts += offset <= row
    if 0 < starts <= len(w):
        total = F(0)
        for k in range(x.shape[1]):
            total += F(x[row, k]) * F(w[starts - 1, k, column])
        out[row, column] = total


@cube(launch=True)
def _own_keys(
    out: Tensor[F], source: Tensor[A], lengths: Tensor[B] | None, pages: Tensor[C] | None
) -> None:
    """Each item's keys or values in a row, with zeros beyond its length."""
    (item, head), key, j = divmod(ABSOLUTE_POS_Z, out.shape[1]), ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    if lengths is not None and key >= lengths[item]:
        out[item, head, key, j] = 0
    elif pages is None:
        out[item, head, key, j] = source[item, head, key, j]
    else:
        page, within = divmod(key, source.shape[2])
        out[item, head, key, j] = source[int(pages[item, page]), head, within, j]


@cube(launch=True, reassociate=True)
def _weights(
    out: Tensor[F],
    scores: Tensor[F],
    mask: Tensor[A] | None,
    lengths: Tensor[B] | None,
    scale: float,
    causal: Comptime[object],
    window: int,
) -> None:
    item, head, query = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    keys = scores.shape[3]
    end = keys if lengths is None else min(int(lengths[item]), keys)
    own = query + end - scores.shape[2] if causal == "end" else query if causal else end - 1

    def score(key: int) -> Any:
        value = scores[item, head, query, key] * F(scale)
        is_seen = key < end and own - window < key <= own
        if mask is not None and mask.dtype == np.bool:
            is_seen = is_seen and mask[item, head, query, key]
        elif mask is not None:
            value += F(mask[item, head, query, key])
        return value if is_seen else F(-math.inf)

    top, total = F(-math.inf), F(0)
    for key in range(keys):
        top = max(top, score(key))
    top = stop_gradient(top)
    for key in range(keys):
        total += math.exp(score(key) - top) if top > -math.inf else 0
    for key in range(keys):
        out[item, head, query, key] = math.exp(score(key) - top) / total if total > 0 else 0


def attention(q: Any, k: Any, v: Any, mask: Any, lengths: Any, pages: Any, **given: Any) -> Any:
    q, (items, heads, queries, width), shared_heads = widened(q), q.shape, k.shape[1]
    keys = k.shape[2] * (1 if pages is None else pages.shape[1])
    own = [q.client.empty((items, shared_heads, keys, x.shape[3]), q.dtype) for x in (k, v)]
    for out, source in zip(own, (k, v), strict=True):
        _own_keys.forall((out.shape[3], keys, items * shared_heads))(out, source, lengths, pages)
    grouped = items, shared_heads, heads // shared_heads * queries
    scores = kernels.matmul(q.reshape(*grouped, width), own[0].mT).reshape(
        items, heads, queries, keys
    )
    if mask is not None:
        mask = stretched(mask, scores.shape)
    scale = 1 / math.sqrt(width or 1) if given["scale"] is None else float(given["scale"])
    options = scale, given["causal"], min(int(given["window"] or keys + queries), keys + queries)
    weights = q.client.empty(scores.shape, q.dtype)
    _weights.forall((queries, heads, items))(weights, scores, mask, lengths, *options)
    return kernels.matmul(weights.reshape(*grouped, keys), own[1]).reshape(given["result"].shape)
