"""`csr_matvec`: a sparse matrix times a vector.

On the CPU a unit takes a row. On a GPU that would leave a long row to one thread, so the work is
cut as in Merrill and Garland's merge-based method. Think of the stored items in order, with a mark
after each row: every cube takes an equal stretch of that sequence, however the rows' lengths vary.
A row that crosses stretches is added up by a last launch, so there are no atomics.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    CUBE_DIM,
    CUBE_POS,
    UNIT_POS,
    Array,
    Comptime,
    Tensor,
    atomic_store,
    cube,
    i32,
    shared,
    sync_cube,
    tile,
    u64,
    unroll,
)
from cubepy.kernels.calls import INTEGERS, Call, is_cpu, working_type
from cubepy.kernels.lines import launcher
from cubepy.kernels.plans import launch, library_function, scratch, zeroed
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div

_Matrix = tuple[Array[Any], Array[Any], Array[Any]]  # indptr, indices and data

_UNITS = 128
_EACH = 8  # products for a unit
_STRETCH = _UNITS * _EACH
_CARRIES = 128  # that are added at a time


@cube
def _items_of(indptr: Array[Any], row: int, count: int) -> tuple[int, int]:
    start, end = int(indptr[row]), int(indptr[row + 1])
    assert 0 <= start <= end <= count, f"csr_matvec: indptr falls or leaves data at row {row}"
    return start, end


@cube
def _product(matrix: Any, x: Array[Any], at: int, dtype: Any) -> Any:
    _, indices, data = matrix
    return data[at].astype(dtype) * x[indices[at]].astype(dtype)


@cube(launch_unchecked=True)
def _by_rows(out: Array[Any], is_malformed: Array[i32], matrix: _Matrix, x: Array[Any]) -> None:
    """It skips whatever is out of bounds, and leaves a flag. That is quicker than checks."""
    (indptr, indices, data), dtype = matrix, working_type(out.dtype)
    start, end, total = int(indptr[ABSOLUTE_POS]), int(indptr[ABSOLUTE_POS + 1]), dtype.type(0)
    is_valid = 0 <= start <= end <= len(data)
    for at in range(start, end if is_valid else start):
        if u64(int(indices[at])) >= u64(len(x)):
            is_valid = False
            break
        total += _product(matrix, x, at, dtype)
    if not is_valid:
        atomic_store(is_malformed, 0, 1)
    out[ABSOLUTE_POS] = total.astype(out.dtype)


@cube(launch=True)
def _report(is_malformed: Array[i32], matrix: _Matrix, x: Array[Any]) -> None:
    """Goes through a malformed matrix again, with checks."""
    indptr, indices, data = matrix
    for row in range(len(indptr) - 1 if is_malformed[0] else 0):
        for at in range(*_items_of(indptr, row, len(data))):
            x[indices[at]]


@cube(launch=True)
def _find_first_rows(first_rows: Array[Any], indptr: Array[Any]) -> None:
    """How many rows end before each stretch. The mark of row `r` is at `indptr[r + 1] + r`."""
    low, high = 0, len(indptr) - 1
    while low < high:
        middle = (low + high) // 2
        is_before = int(indptr[middle + 1]) + middle < ABSOLUTE_POS * _STRETCH
        low, high = (middle + 1, high) if is_before else (low, middle)
    # Whatever `indptr` holds, every row must fall to some cube, which checks it.
    is_last = ABSOLUTE_POS == len(first_rows) - 1
    first_rows[ABSOLUTE_POS] = len(indptr) - 1 if is_last else low if ABSOLUTE_POS else 0


@cube
def _spread(n: Any) -> Any:
    """A gap after every 32 items keeps rows of 8, 16 or 32 items out of each other's banks."""
    return n + (n >> 5)


@cube
def _sum_between(products: Any, groups: Any, start: Any, end: Any) -> Any:
    """A long run takes the sums of whole groups of products, as far as it can."""
    total = products.dtype(0)
    if end - start >= 4 * _EACH:
        first, last = (start + _EACH - 1) // _EACH, end // _EACH
        for n in range(start, first * _EACH):
            total += products[_spread(n)]
        for n in range(first, last):
            total += groups[n]
        start = last * _EACH
    for n in range(start, end):
        total += products[_spread(n)]
    return total


@cube(launch=True)
def _by_stretches(
    out: Array[Any],
    heads: Array[Any],
    tails: Array[Any],
    matrix: _Matrix,
    x: Array[Any],
    first_rows: Array[Any],
) -> None:
    """Its share of its first row goes to `heads`, and of a row that goes on past it to `tails`."""
    indptr, dtype, count = matrix[0], heads.dtype, len(matrix[2])
    products, groups = shared(dtype, _spread(_STRETCH)), shared(dtype, _UNITS)
    first_row, last_row = first_rows[CUBE_POS], first_rows[CUBE_POS + 1]
    base = CUBE_POS * _STRETCH - first_row

    def within(at: int) -> Any:
        return i32(min(max(at - base, 0), _STRETCH))

    low = within(max(int(indptr[0]), 0))
    high = within(min((CUBE_POS + 1) * _STRETCH - last_row, int(indptr[-1]), count))
    if low < high:
        # Units past the ends repeat an item, so that no branch keeps the loads from overlapping.
        places = [i32(n * CUBE_DIM + UNIT_POS) for n in range(_EACH)]
        found = [_product(matrix, x, base + min(max(n, low), high - 1), dtype) for n in places]
        for n, product in zip(places, found, strict=True):
            products[_spread(n)] = product
    sync_cube()
    if low < high:
        total = dtype(0)
        for n in unroll(range(_EACH)):
            total += products[_spread(UNIT_POS * _EACH + n)]
        groups[UNIT_POS] = total
    sync_cube()
    for row in range(first_row + UNIT_POS, last_row + 1, CUBE_DIM):
        start, end = count, count
        if row < len(out):
            start, end = _items_of(indptr, row, count)
        total = _sum_between(products, groups, max(within(start), low), min(within(end), high))
        if row == last_row:
            tails[CUBE_POS] = total
        elif row == first_row:
            heads[CUBE_POS] = total
        else:
            out[row] = total.astype(out.dtype)


@tile.kernel
def _finish_first_rows(
    out: Tensor[Any],
    heads: Tensor[Any],
    tails: Tensor[Any],
    indptr: Tensor[Any],
    first_rows: Tensor[Any],
    width: Comptime[int],
) -> None:
    stretch = tile.index(0)
    if (row := first_rows[stretch]) < first_rows[stretch + 1]:
        sums = tile.zeros(width, heads.dtype)
        for first in range(max(int(indptr[row]) + row, 0) // _STRETCH, stretch, width):
            earlier = first + tile.arange(width)
            sums += tile.gather(tails, earlier, mask=earlier < stretch)
        out[row] = (sums.sum() + heads[stretch]).astype(out.dtype)


@library_function
def csr_matvec(indptr: Any, indices: Any, data: Any, x: Any, *, out: Any = None) -> Tensor[Any]:
    """A matrix in compressed sparse row form, as SciPy's `csr_array` holds it, times `x`.

    Row `r` has the items `data[indptr[r]:indptr[r + 1]]`, in the columns that `indices` gives.
    """
    call = Call("csr_matvec", out, indptr=indptr, indices=indices, data=data, x=x)
    indptr, indices, data, x = call.inputs
    for name, given in zip(("indptr", "indices", "data", "x"), call.inputs, strict=True):
        if given.ndim != 1:
            raise call.refuse(f"{name} must have one axis, not the shape {given.shape}")
        call.require(name, given.dtype, *[INTEGERS] * name.startswith("ind"))
    if not indptr.size:
        raise call.refuse("indptr must have one item more than the matrix has rows")
    if indices.size != data.size:
        raise call.refuse(f"indices has {indices.size} items, but data has {data.size}")
    client, rows = call.client, indptr.size - 1
    result = call.result((rows,), call.common_type(data.dtype, x.dtype))
    matrix, x = (*map(contiguous, (indptr, indices, data)),), contiguous(x)
    if is_cpu(client) or not (data.size and rows):
        is_malformed = zeroed(client, 1, i32)
        launch(_by_rows.forall(rows, checked=False), result, is_malformed, matrix, x)
        launch(_report.forall(1), is_malformed, matrix, x)
        return call.finish()
    stretches = ceil_div(rows + data.size, _STRETCH)
    first_rows = scratch(client, stretches + 1, np.int64)
    heads, tails = (scratch(client, stretches, working_type(result.dtype)) for _ in range(2))
    launch(_find_first_rows.forall(stretches + 1), first_rows, matrix[0])
    launch(_by_stretches[stretches, _UNITS], result, heads, tails, matrix, x, first_rows)
    finish = launcher(_finish_first_rows, stretches)
    launch(finish, result, heads, tails, matrix[0], first_rows, _CARRIES)
    return call.finish()
