"""`matmul`: one tile kernel, and the plan of how to launch it.

The plan folds the leading axes into as few as it can, picks the tile, and may split the summed axis
among instances (split-K). On Hopper it may first copy a factor, so that TMA can load it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cubepy import (
    Client,
    Comptime,
    Tensor,
    cube,
    release_next_kernel,
    tile,
    unroll,
    wait_for_previous_kernel,
)
from cubepy.errors import ArgumentTypeError, CompileError
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.kernels.calls import (
    BYTE_FLOATS,
    FACTORS,
    FLOAT_FACTORS,
    FLOATS,
    Call,
    DType,
    is_aligned,
    is_contiguous,
    name_of,
    reshaped,
    view,
    working_type,
)
from cubepy.kernels.epilogues import NOTHING, Epilogue, finish, finished_tile
from cubepy.kernels.lines import Shape, launcher
from cubepy.kernels.matrix_vector import multiply_vectors
from cubepy.kernels.plans import assign, launch, library_function, scratch
from cubepy.kernels.reductions import reduce_lines
from cubepy.kernels.tilings import processors_of
from cubepy.kernels.warpgroup_tilings import has_warpgroups, suits_tma
from cubepy.support.arithmetic import ceil_div, round_up

Form = tuple[Shape, Shape]  # a view's shape and strides
Factor = tuple[Shape, Shape, DType, bool]  # with its type, and whether its address is aligned

_LEAST_PART = 4096  # the shortest part of the summed axis that is worth an instance
_WORTH_A_COPY = 128, 1 << 27  # the least uses of each item, and multiplications in all
_WORTH_ALIGNING = 2048  # uses of each item, to copy a factor whose rows straddle sectors
_LINE_BYTES = 128
_FEW_ROWS = 32
_COPY_TILE = 64, 64


@tile.kernel(launch_unchecked=True)
def _matmul(
    c: Tensor[Any],
    a: Tensor[Any],
    b: Tensor[Any],
    epilogue: Epilogue,
    steps: int,
    how: Comptime[tuple[int, int, int, str, bool, bool, bool]],
) -> None:
    """With split-K, `c` has an extra first axis, for the parts. Each takes `steps` steps.

    With `transposes` it computes the transpose, `b.T @ a.T`, and transposes that back. With
    `follows_copy` it starts while a factor is still being copied, and waits before it loads.
    """
    rows, columns, step, dtype, tf32, transposes, follows_copy = how
    if follows_copy:
        wait_for_previous_kernel()
    j, i, place = tile.index(0), tile.index(1), _unravel(c.shape[:-2], tile.index(2))
    batch, ones = place[c.ndim - a.ndim :], (1,) * (a.ndim - 2)
    first = place[0] * steps if c.ndim > a.ndim else 0
    acc = tile.zeros(
        (columns, rows) if transposes else (rows, columns), working_type(np.dtype(dtype))
    )
    for k in range(steps):
        left = tile.load(a, (*batch, i, first + k), (*ones, rows, step)).reshape(rows, step)
        right = tile.load(b, (*batch, first + k, j), (*ones, step, columns)).reshape(step, columns)
        left, right = (right.T, left.T) if transposes else (left, right)
        acc = tile.mma(*as_factors(left, right, np.dtype(dtype)), acc, tf32=tf32)
    acc = finished_tile(acc.T if transposes else acc, epilogue, i, j)
    tile.store(c, (*place, i, j), acc.astype(c.dtype))


@tile.kernel(launch_unchecked=True)
def _copy(out: Tensor[Any], x: Tensor[Any]) -> None:
    release_next_kernel()
    place = (*_unravel(x.shape[:-2], tile.index(2)), tile.index(1), tile.index(0))
    tile.store(out, place, tile.load(x, place, (1,) * (x.ndim - 2) + _COPY_TILE))


@cube
def as_factors(left: Any, right: Any, dtype: DType) -> tuple[Any, Any]:
    """Both in that type, unless both are 8-bit floats, which tensor cores take in any mix."""
    if left.dtype in BYTE_FLOATS and right.dtype in BYTE_FLOATS and dtype.itemsize < 8:
        return left, right
    return left.astype(dtype), right.astype(dtype)


@cube
def _unravel(shape: Any, number: int) -> Any:
    """As `np.unravel_index`."""
    place = tuple[int, ...]()
    for length in unroll(shape[:0:-1]):
        number, along = divmod(number, length)
        place = (along, *place)
    return (number, *place)[: len(shape)]


def _transposed(x: Tensor[Any]) -> Tensor[Any]:
    return view(x, *((*s[:-2], s[-1], s[-2]) for s in (x.shape, x.strides)))


def _copy_for_tma(x: Tensor[Any], summed: int) -> Tensor[Any]:
    """A copy with aligned rows or columns, which TMA can load.

    A 16-bit matrix keeps its order, and others get the summed axis last. Broadcast axes stay so.
    """
    size, by_columns = x.dtype.itemsize, abs(x.strides[-2]) < abs(x.strides[-1])
    if transposes := by_columns if size == 2 else summed == -2:
        x = _transposed(x)
    *batch, rows, length = x.shape
    own = [n if step else 1 for n, step in zip(batch, x.strides, strict=False)]
    padded = scratch(x.client, (*own, rows, round_up(length, _LINE_BYTES // size)), x.dtype)
    shape, grid = (
        (*own, rows, length),
        (ceil_div(length, _COPY_TILE[1]), ceil_div(rows, _COPY_TILE[0])),
    )
    start = launcher(_copy, (*grid, math.prod(own)))
    launch(start, view(padded, shape, padded.strides), view(x, shape, x.strides))
    steps = [step * (n > 1) for n, step in zip(own, padded.strides, strict=False)]
    copy = view(padded, x.shape, (*steps, *padded.strides[-2:]))
    return _transposed(copy) if transposes else copy


def _forms(a: Form, b: Form) -> tuple[Shape, Form, Form, Form]:
    """The result's shape; then it and the factors as batches of matrices, with the fewest axes."""
    batch = np.broadcast_shapes(a[0][:-2], b[0][:-2])
    shape = (*batch, *a[0][-2:-1], *b[0][1:][-1:])
    (m, k), (row_step, a_step) = (1, *a[0])[-2:], (0, *a[1])[-2:]
    (_, n), (b_step, column_step) = (*b[0][-2:], 1)[:2], (*b[1][-2:], 0)[:2]
    axes: list[tuple[int, int, int]] = []  # from the last: a length, and each factor's stride
    for axis in range(-1, -len(batch) - 1, -1):
        length = batch[axis]
        left, right = (t[axis - 2] if s[: axis - 1][-1:] > (1,) else 0 for s, t in (a, b))
        if length == 1:
            continue
        if not axes and right == 0 and (m == 1 or left == m * row_step):
            m, row_step = m * length, left if m == 1 else row_step
        elif axes and (left, right) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * length, *axes[-1][1:])
        else:
            axes.append((length, left, right))
    lengths, lefts, rights = zip(*axes[::-1], strict=True) if axes else ((), (), ())
    dense = (*lengths, m, n)
    return (
        shape,
        (dense, tuple(math.prod(dense[axis + 1 :]) for axis in range(len(dense)))),
        ((*lengths, m, k), (*lefts, row_step, a_step)),
        ((*lengths, k, n), (*rights, b_step, column_step)),
    )


class _Plan(NamedTuple):
    """All that follows from the factors' shapes, strides and types."""

    shape: Shape
    dtype: DType  # of the factors
    forms: list[Form]
    copies: list[bool]  # for each factor: whether to copy it first, for TMA
    start: Any  # the launcher, or None to use `matvec`
    parts: int  # of the summed axis
    steps: int
    how: tuple[Any, ...]  # the comptime argument of `_matmul`


@functools.lru_cache(1024)
def _plan(client: Client, tf32: bool, dtype: DType, result: DType, a: Factor, b: Factor) -> _Plan:
    (a_type, a_is_aligned), (b_type, b_is_aligned) = a[2:], b[2:]
    shape, *forms = _forms(a[:2], b[:2])
    (*lengths, m, n), k, copies = forms[0][0], forms[1][0][-1], [False, False]
    batch = math.prod(lengths)
    are_bytes = a_type in BYTE_FLOATS and b_type in BYTE_FLOATS and dtype.itemsize < 8
    dtype = a_type if are_bytes else dtype
    if uses_tma := (are_bytes or a_type == b_type) and has_warpgroups(client, dtype, tf32):
        ready = [
            a_is_aligned and suits_tma(forms[1][1], dtype.itemsize, -1),
            b_is_aligned and suits_tma(forms[2][1], dtype.itemsize, -2),
        ]
        uses = [n, m] if batch * m * n * k >= _WORTH_A_COPY[1] else [0, 0]
        lacking = [not is_ready for is_ready in ready]
        if uses_tma := all(uses[side] >= _WORTH_A_COPY[0] for side in (0, 1) if lacking[side]):
            copies = lacking
    fills_device = uses_tma and batch * max(m, n) > _FEW_ROWS * processors_of(client)
    if not batch * m * n * k or (min(m, n) == 1 and not (fills_device and max(m, n) > _FEW_ROWS)):
        return _Plan(shape, dtype, forms, copies, None, 1, 0, ())
    converts = a_type == dtype != b_type and dtype.itemsize == 2 and has_warpgroups(client, dtype)
    converts = converts and a_is_aligned and suits_tma(forms[1][1], 2, -1)
    # A warpgroup's product has 64 rows at least, but may have few columns.
    transposes = uses_tma and m <= _FEW_ROWS < n
    if uses_tma:
        sides = (*lengths, n, m) if transposes else (*lengths, m, n)
        straddle = [max(forms[1 + side][1][-2:]) * dtype.itemsize % 32 > 0 for side in (0, 1)]
        for side in (0, 1):
            copies[side] |= straddle[side] and uses[side] >= _WORTH_ALIGNING
        slow = [straddle[side] and not copies[side] for side in ((1, 0) if transposes else (0, 1))]
        tiling, parts = warpgroup_tilings.matmul_tiling(
            client, dtype, sides, k, True, (slow[0], slow[1])
        )
        rows, columns, step = tiling
        rows, columns = (columns, rows) if transposes else (rows, columns)
    elif converts and m > _FEW_ROWS:
        (rows, columns, step), parts = warpgroup_tilings.converting_tiling(client, forms[0][0], k)
    else:
        rows, columns, step = tilings.matmul_tiling(client, dtype, batch, m, n, k, tf32)
        idle = processors_of(client) // (batch * ceil_div(m, rows) * ceil_div(n, columns))
        parts = max(min(idle, k // _LEAST_PART), 1)
    parts = max(parts, ceil_div(k, min(map(tilings.longest_sum, (dtype, result)))))
    start = _matmul.configure(
        (ceil_div(n, columns), ceil_div(m, rows), batch * parts),
        checked=False,
        programmatic_serialization=any(copies),
    )
    how = rows, columns, step, dtype.name, tf32, transposes, any(copies)
    return _Plan(shape, dtype, forms, copies, start, parts, ceil_div(k, step * parts), how)


def _plan_for(a: Tensor[Any], b: Tensor[Any], factors: DType, result: DType, tf32: bool) -> _Plan:
    left, right = ((x.shape, x.strides, x.dtype, is_aligned(x)) for x in (a, b))
    return _plan(a.client, tf32, factors, result, left, right)


def _launch(
    plan: _Plan, c: Tensor[Any], a: Tensor[Any], b: Tensor[Any], epilogue: Epilogue
) -> None:
    a = _copy_for_tma(a, -1) if plan.copies[0] else a
    b = _copy_for_tma(b, -2) if plan.copies[1] else b
    launch(plan.start, c, a, b, epilogue, plan.steps, plan.how)


def _multiply(plan: _Plan, c: Tensor[Any], a: Tensor[Any], b: Tensor[Any]) -> None:
    if not (c.size and a.size):
        assign(c, False)
    elif plan.start is None and c.shape[-1] == 1:
        multiply_vectors(c[..., 0], a, b[..., 0], plan.dtype)
    elif plan.start is None:
        multiply_vectors(c[..., 0, :], _transposed(b), a[..., 0, :], plan.dtype)
    elif plan.parts == 1:
        _launch(plan, c, a, b, NOTHING)
    else:
        sums = scratch(c.client, (plan.parts, *c.shape), working_type(plan.dtype))
        _launch(plan, sums, a, b, NOTHING)
        reduce_lines(c, reshaped(sums, (1, plan.parts, c.size)), "sum")


def multiply_matrices(
    c: Tensor[Any], a: Tensor[Any], b: Tensor[Any], factors: DType, epilogue: Epilogue
) -> None:
    """`a @ b` and then the epilogue, for single matrices. `c` may have any strides."""
    plan = _plan_for(a, b, factors, c.dtype, tf32=False)
    # An activation that uses what tile kernels lack, such as a local array, gets its own launch.
    with contextlib.suppress(*[CompileError] * (epilogue.activation is not None)):
        if plan.start is not None and plan.parts == 1:
            return _launch(plan, c, a, b, epilogue)
        if plan.start is None and a.size and len(c) == 1 and is_contiguous(c):
            return multiply_vectors(c[0], b.T, a[0], factors, epilogue)
    sums = scratch(c.client, (plan.parts, *c.shape), working_type(factors))
    if plan.parts > 1:
        _launch(plan, sums, a, b, NOTHING)
    else:
        _multiply(plan, sums[0], a, b)
    finish(c, sums, epilogue)


def product_types(call: Call, names: tuple[str, str], dtype: Any) -> tuple[DType, DType]:
    """The type in which to multiply the call's first two inputs, and that of the result."""
    for name, x in zip(names, call.inputs, strict=False):
        call.require(name, x.dtype, FACTORS)
    factors = call.common_type(call.inputs[0].dtype, call.inputs[1].dtype)
    if dtype is None or (dtype := call.dtype(dtype, FACTORS)) == factors:
        return factors, factors
    if dtype.kind == "b" or (factors in FLOAT_FACTORS and dtype not in FLOAT_FACTORS):
        why = f"a product of {name_of(factors)} cannot have the type {name_of(dtype)}"
        raise call.refuse(why, ArgumentTypeError)
    usual, asked = working_type(factors), working_type(dtype)
    is_enough = (usual in FLOATS) == (asked in FLOATS) and usual.itemsize >= asked.itemsize
    return factors if is_enough else asked, dtype


@library_function
def matmul(
    a: Any, b: Any, *, dtype: Any = None, tf32: bool = False, out: Any = None
) -> Tensor[Any]:
    """`a @ b`, as in NumPy. Narrow factors are summed in 32 bits, which `dtype` can keep.

    With `tf32`, a GPU may cut f32 factors to 10 bits of fraction, to use its tensor cores.
    """
    call = Call("matmul", out, a=a, b=b)
    (a, b), (factors, dtype) = call.inputs, product_types(call, ("a", "b"), dtype)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise call.refuse(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    for x, y in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False):
        if 1 not in (x, y) and x != y:
            raise call.refuse(f"the leading axes of {a.shape} and {b.shape} do not broadcast")
    plan = _plan_for(a, b, factors, dtype, call.flag("tf32", tf32))
    result, forms = call.result(plan.shape, dtype), plan.forms
    _multiply(plan, view(result, *forms[0]), view(a, *forms[1]), view(b, *forms[2]))
    return call.finish()
