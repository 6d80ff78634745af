"""`csr_matvec`: a sparse matrix times a vector.

On the CPU a row is one unit's. On a GPU that would leave a long row to one thread, so the work is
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
    I,
    Tensor,
    atomic_max,
    atomic_store,
    clamp,
    cube,
    i32,
    i64,
    shared,
    sync_cube,
    u32,
    u64,
    unroll,
)
from cubepy.kernels.calls import INTEGERS, Call, is_cpu, working_type
from cubepy.kernels.lines import unchecked
from cubepy.kernels.overlapping import overlapping, take_turn
from cubepy.kernels.plans import launch, library_function, scratch, zeroed
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div

_Matrix = tuple[Array[Any], Array[Any], Array[Any]]  # indptr, indices and data

_UNITS = 256  # a long stretch reuses more of `x` from the cache, but leaves room for fewer cubes
_EACH = 12  # products for a unit
_PLACES = _UNITS * _EACH
_LINE = 32  # items; a cube's loads start at a multiple, so that each touches few cache lines
_STRETCH = _PLACES - _LINE
_PROBES = 7  # that a search makes at once, since its time goes in waiting for them
_SEARCHES = 32  # in a cube: few, so that they spread over the device
_ROWS = 64  # for a cube on the CPU
_FINISHED = 128  # stretches whose first rows a cube adds up


@cube
def _items_of(indptr: Array[Any], row: int, count: int) -> tuple[int, int]:
    start, end = int(indptr[row]), int(indptr[row + 1])
    assert 0 <= start <= end <= count, f"csr_matvec: indptr falls or leaves data at row {row}"
    return start, end


@cube
def _product(matrix: Any, x: Array[Any], at: int, dtype: Any) -> Any:
    _, indices, data = matrix
    return data[at].astype(dtype) * x[indices[at]].astype(dtype)


@cube(launch_unchecked=True, optimize=False)
def _by_rows(out: Array[Any], is_malformed: Array[i32], matrix: _Matrix, x: Array[Any]) -> None:
    """A cube of one unit takes some rows: a CPU's gathers are no quicker than its plain loads.

    It stops at whatever is out of bounds, and leaves a flag. That is quicker than checks.
    """
    (indptr, indices, data), dtype = matrix, working_type(out.dtype)

    def fits(at: int) -> bool:
        return u64(int(indices[at])) < u64(len(x))

    for row in range(CUBE_POS * _ROWS, min((CUBE_POS + 1) * _ROWS, len(out))):
        at, end, total = int(indptr[row]), int(indptr[row + 1]), dtype.type(0)
        if is_valid := 0 <= at <= end <= len(data):
            # Four at a time, so that a long row does not wait for each addition.
            while at + 4 <= end and fits(at) and fits(at + 1) and fits(at + 2) and fits(at + 3):
                a, b, c, d = [_product(matrix, x, at + n, dtype) for n in range(4)]
                total, at = total + ((a + b) + (c + d)), at + 4
            while at < end and fits(at):
                total, at = total + _product(matrix, x, at, dtype), at + 1
        if not is_valid or at < end:
            atomic_store(is_malformed, 0, 1)
        out[row] = total.astype(out.dtype)


@cube(launch=True)
def _report(is_malformed: Array[i32], matrix: _Matrix, x: Array[Any]) -> None:
    """Goes through a malformed matrix again, with checks."""
    indptr, indices, data = matrix
    for row in range(len(indptr) - 1 if is_malformed[0] else 0):
        for at in range(*_items_of(indptr, row, len(data))):
            x[indices[at]]


@cube(launch_unchecked=True, optimize=False)
def _find_first_rows(first_rows: Array[I], malformed: Array[i32], indptr: Array[Any]) -> None:
    """How many rows end before each stretch. The mark of row `r` is at `indptr[r + 1] + r`."""
    take_turn()
    if ABSOLUTE_POS >= len(first_rows):
        return
    low, high = 0, len(indptr) - 1
    while low < high:
        step = (high - low) // (_PROBES + 1) + 1
        rows = [min(low + n * step, high) - 1 for n in range(1, _PROBES + 1)]
        before = sum(int(indptr[row + 1]) < ABSOLUTE_POS * _STRETCH - row for row in rows)
        low, high = min(low + before * step, high), min(low + (before + 1) * step - 1, high)
    # Whatever `indptr` holds, every row must fall to some cube, which checks it.
    is_last = ABSOLUTE_POS == len(first_rows) - 1
    first_rows[ABSOLUTE_POS] = len(indptr) - 1 if is_last else low if ABSOLUTE_POS else 0
    if is_last:
        malformed[0] = -1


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


@cube
def _stretch(matrix: Any, first_rows: Any, number: int) -> tuple[Any, ...]:
    """Its first and last row, an item at or just before its first, and its run from there."""
    indptr, count, index = matrix[0], len(matrix[2]), first_rows.dtype
    first_row, last_row = first_rows[number], first_rows[number + 1]
    base = index(number * _STRETCH) - first_row
    start, end = (index(clamp(int(indptr[at]), 0, count)) for at in (0, -1))
    start, end = max(start, base), min(end, base + _STRETCH + first_row - last_row)
    base &= -_LINE
    return first_row, last_row, base, _within(start - base), _within(end - base)


@cube
def _within(offset: Any) -> Any:
    return i32(clamp(offset, 0, _PLACES))


@cube(launch_unchecked=True)
def _by_stretches(
    out: Array[Any],
    heads: Array[Any],
    tails: Array[Any],
    malformed: Array[i32],
    matrix: _Matrix,
    x: Array[Any],
    first_rows: Array[I],
) -> None:
    """Its share of its first row goes to `heads`, and of a row that goes on past it to `tails`.

    It skips whatever is out of bounds, and leaves its number in `malformed`.
    """
    take_turn()
    (indptr, indices, data), dtype, unit = matrix, heads.dtype, i32(UNIT_POS)
    products, groups = shared(dtype, _spread(_PLACES)), shared(dtype, _UNITS)
    first_row, last_row, base, low, high = _stretch(matrix, first_rows, CUBE_POS)
    is_valid, unsigned = True, u32 if indices.dtype.itemsize <= 4 else u64
    row = first_row + unit
    bounds = [indptr[min(n, last_row + 1, len(out))] for n in (row, row + 1)]
    if low < high:
        # Units past the ends repeat an item, so that no branch keeps the loads from overlapping.
        places = [base + clamp(n * _UNITS + unit, low, high - 1) for n in range(_EACH)]
        columns = [unsigned(indices[at]) for at in places]
        last = unsigned(min(len(x) - 1, min(np.iinfo(indices.dtype).max, 2**62)))
        for n, (at, column) in enumerate(zip(places, columns, strict=True)):
            product = data[at].astype(dtype) * x[min(column, last)].astype(dtype)
            products[_spread(unit) + _spread(n * _UNITS)] = product
        is_valid = max(columns) <= last
    sync_cube()
    if low < high:
        groups[unit] = sum(products[_spread(unit * _EACH + n)] for n in unroll(range(_EACH)))
    sync_cube()
    while row <= last_row:
        (start, end), total = map(int, bounds), dtype(0)
        bounds = [indptr[min(n + _UNITS, last_row + 1, len(out))] for n in (row, row + 1)]
        if 0 <= start <= end <= len(data):
            ends = max(_within(I(start) - base), low), min(_within(I(end) - base), high)
            total = _sum_between(products, groups, *ends)
        else:
            is_valid = False
        if row == last_row:
            tails[CUBE_POS] = total
        elif row == first_row:
            heads[CUBE_POS] = total
        else:
            out[row] = total.astype(out.dtype)
        row += _UNITS
    if not is_valid:
        atomic_max(malformed, 0, i32(CUBE_POS))


@cube(launch=True, optimize=False)
def _finish_first_rows(
    out: Array[Any],
    heads: Array[Any],
    tails: Array[Any],
    malformed: Array[i32],
    matrix: _Matrix,
    x: Array[Any],
    first_rows: Array[I],
) -> None:
    """A unit adds up the shares of a stretch's first row, if that row ends in the stretch.

    Only one of a cube's rows can start before its stretches, and all its units help with that one.
    A stretch that is malformed is also gone through again, with checks.
    """
    take_turn()
    (indptr, indices, data), dtype = matrix, heads.dtype
    stretch, start = min(ABSOLUTE_POS, len(heads) - 1), CUBE_POS * CUBE_DIM
    row, own, earlier = int(first_rows[stretch]), shared(dtype, CUBE_DIM), shared(dtype, CUBE_DIM)

    def first_stretch(row: int) -> int:
        return max(int(indptr[row]) + row, 0) // _STRETCH

    ends_here = stretch == ABSOLUTE_POS and row < first_rows[stretch + 1]
    first, total = first_stretch(row), heads[stretch] if ends_here else dtype(0)
    own[UNIT_POS] = tails[stretch]
    is_carried = first_rows[start] < first_rows[min(start + CUBE_DIM, len(heads))]
    origin, share = first_stretch(int(first_rows[start])) if is_carried else start, dtype(0)
    for n in range(origin + UNIT_POS, start, CUBE_DIM):
        share += tails[n]
    earlier[UNIT_POS] = share
    sync_cube()
    if ends_here:
        for n in range(min(start - first, CUBE_DIM)):
            total += earlier[n]
        for n in range(max(first, start), stretch):
            total += own[n - start]
        out[row] = total.astype(out.dtype)
    if ABSOLUTE_POS == malformed[0]:
        first_row, last_row, base, low, high = _stretch(matrix, first_rows, stretch)
        for some_row in range(first_row, min(last_row + 1, len(out))):
            _items_of(indptr, some_row, len(data))
        for at in range(base + low, base + high):
            x[indices[at]]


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
    if not indices.size:  # an empty list becomes an array of floats
        indices = scratch(call.client, 0, i32)
    call.require("indptr", indptr.dtype, INTEGERS)
    call.require("indices", indices.dtype, INTEGERS)
    call.require("data", data.dtype)
    call.require("x", x.dtype)
    if not indptr.size:
        raise call.refuse("indptr must have one item more than the matrix has rows")
    if indices.size != data.size:
        raise call.refuse(f"indices has {indices.size} items, but data has {data.size}")
    client, rows = call.client, indptr.size - 1
    result = call.result((rows,), call.common_type(data.dtype, x.dtype))
    matrix, x = (*map(contiguous, (indptr, indices, data)),), contiguous(x)
    staged = (_PLACES + _PLACES // 32 + _UNITS) * working_type(result.dtype).itemsize
    has_room = staged <= client.properties.max_shared_bytes
    if is_cpu(client) or not (data.size and rows and x.size and has_room):
        is_malformed = zeroed(client, 1, i32)
        launch(unchecked(_by_rows, ceil_div(rows, _ROWS), 1), result, is_malformed, matrix, x)
        launch(_report.forall(1), is_malformed, matrix, x)
        return call.finish()
    stretches = ceil_div(rows + data.size, _STRETCH)
    first_rows = scratch(client, stretches + 1, i32 if stretches * _STRETCH < 2**30 else i64)
    malformed = scratch(client, 1, i32)
    heads, tails = (scratch(client, stretches, working_type(result.dtype)) for _ in range(2))
    search = overlapping(client, _find_first_rows, ceil_div(stretches + 1, _SEARCHES), _SEARCHES)
    launch(search, first_rows, malformed, matrix[0])
    for start in (
        overlapping(client, _by_stretches, stretches, _UNITS),
        overlapping(
            client, _finish_first_rows, ceil_div(stretches, _FINISHED), _FINISHED, checked=True
        ),
    ):
        launch(start, result, heads, tails, malformed, matrix, x, first_rows)
    return call.finish()
