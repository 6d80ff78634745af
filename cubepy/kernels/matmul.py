"""The matrix product."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cubepy import Client, Comptime, Tensor, cube, tile, unroll
from cubepy.errors import ArgumentTypeError
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.kernels.calls import Call, DType, name_of, view, working_type
from cubepy.kernels.lines import Shape, launcher
from cubepy.kernels.matrix_vector import matvec
from cubepy.kernels.reductions import adding, reduce_lines
from cubepy.kernels.tilings import Tiling, processors_of
from cubepy.kernels.warpgroup_tilings import can_stream, has_warpgroups

Form = tuple[Shape, Shape]  # a view's shape and strides

_LEAST_PART = 4096  # of the summed axis, for an instance
_WORTH_A_COPY = 128, 1 << 27  # uses of each item, and multiplications in all
_LINE_BYTES = 128
_FEW_ROWS = 32
_COPIED = 64, 64


@tile.kernel(launch_unchecked=True)
def _matmul(
    c: Tensor[Any],
    a: Tensor[Any],
    b: Tensor[Any],
    steps: int,
    tiling: Comptime[Tiling],
    types: Comptime[tuple[DType, DType]],
    tf32: Comptime[bool],
) -> None:
    """If `c` has one more axis, each item of that takes the next so many steps of the sum."""
    (rows, columns, step), (factor_type, sum_type) = tiling, types
    j, i, place = tile.index(0), tile.index(1), _place_in(c.shape[:-2], tile.index(2))
    batch, ones = place[c.ndim - a.ndim :], (1,) * (a.ndim - 2)
    first = place[0] * steps if c.ndim > a.ndim else 0
    acc = tile.zeros((rows, columns), sum_type)
    for k in range(steps):
        left = tile.load(a, (*batch, i, first + k), (*ones, rows, step)).astype(factor_type)
        right = tile.load(b, (*batch, first + k, j), (*ones, step, columns)).astype(factor_type)
        acc = tile.mma(left.reshape(rows, step), right.reshape(step, columns), acc, tf32=tf32)
    tile.store(c, (*place, i, j), acc.astype(c.dtype))


@tile.kernel(launch_unchecked=True)
def _copy(out: Tensor[Any], x: Tensor[Any]) -> None:
    place = (*_place_in(x.shape[:-2], tile.index(2)), tile.index(1), tile.index(0))
    tile.store(out, place, tile.load(x, place, (1,) * (x.ndim - 2) + _COPIED))


@cube
def _place_in(shape: Any, number: int) -> Any:
    place = tuple[int, ...]()
    for length in unroll(shape[:0:-1]):
        number, along = divmod(number, length)
        place = (along, *place)
    return (number, *place)[: len(shape)]


def _swapped(x: Tensor[Any]) -> Tensor[Any]:
    return view(x, *((*s[:-2], s[-1], s[-2]) for s in (x.shape, x.strides)))


def _streamable_copy(x: Tensor[Any], summed: int) -> Tensor[Any]:
    """With aligned lines. It keeps its order if that will do, and what is broadcast stays so."""
    size, by_columns = x.dtype.itemsize, abs(x.strides[-2]) < abs(x.strides[-1])
    if flips := by_columns if size == 2 else summed == -2:
        x = _swapped(x)
    *batch, rows, length = x.shape
    own = [n if step else 1 for n, step in zip(batch, x.strides, strict=False)]
    room = x.client.empty((*own, rows, length + -length % (_LINE_BYTES // size)), x.dtype)
    shape, grid = (*own, rows, length), (-(-length // _COPIED[1]), -(-rows // _COPIED[0]))
    start = launcher(_copy, (*grid, math.prod(own)))
    start(view(room, shape, room.strides), view(x, shape, x.strides))
    steps = [step * (n > 1) for n, step in zip(own, room.strides, strict=False)]
    copy = view(room, x.shape, (*steps, *room.strides[-2:]))
    return _swapped(copy) if flips else copy


@functools.lru_cache(1024)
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


class _Launch(NamedTuple):
    start: Any
    parts: int  # of the summed axis
    arguments: tuple[Any, ...]


@functools.lru_cache(1024)
def _launch(client: Client, dtype: DType, shape: Shape, k: int, tf32: bool, fed: bool) -> _Launch:
    *lengths, m, n = shape
    batch = math.prod(lengths)
    if fed:
        tiling = warpgroup_tilings.matmul_tiling(client, dtype, batch, m, n)
    else:
        tiling = tilings.matmul_tiling(client, dtype, batch, m, n, k, tf32)
    across, down, steps = -(-n // tiling[1]), -(-m // tiling[0]), -(-k // tiling[2])
    idle = processors_of(client) // (batch * across * down)
    parts = max(min(idle, k // _LEAST_PART), 1) if idle > 2 else 1
    start = _matmul.configure((across, down, batch * parts), checked=False)
    return _Launch(start, parts, (-(-steps // parts), tiling, (dtype, working_type(dtype)), tf32))


def _multiply(c: Tensor[Any], a: Tensor[Any], b: Tensor[Any], tf32: bool) -> None:
    client, k, result = c.client, a.shape[-1], c
    if fed := a.dtype == b.dtype and has_warpgroups(client, c.dtype, tf32):
        (m, n), is_large = c.shape[-2:], c.size * k >= _WORTH_A_COPY[1]
        ready = [can_stream(a, -1), can_stream(b, -2)]
        worth = [is_large and uses >= _WORTH_A_COPY[0] for uses in (n, m)]
        if fed := (ready[0] or worth[0]) and (ready[1] or worth[1]):
            a = a if ready[0] else _streamable_copy(a, -1)
            b = b if ready[1] else _streamable_copy(b, -2)
    # A warpgroup's product has 64 rows at least, but may have few columns.
    flips = fed and c.shape[-2] <= _FEW_ROWS < c.shape[-1]
    if flips:
        a, b, c = _swapped(b), _swapped(a), _swapped(c)
    start, parts, arguments = _launch(client, c.dtype, c.shape, k, tf32, fed)
    if parts == 1:
        start(c, a, b, *arguments)
        return
    how = adding(c.dtype)
    sums = client.empty((parts, *result.shape), how.dtype)
    start(_swapped(sums) if flips else sums, a, b, *arguments)
    reduce_lines(result, sums.reshape(1, parts, c.size), how)


def matmul(a: Any, b: Any, *, tf32: bool = False, out: Any = None) -> Tensor[Any]:
    """`a @ b`, as in NumPy. Products of 16-bit floats are summed in f32.

    With `tf32`, a GPU may cut f32 factors to 10 bits of fraction, to use its tensor cores.
    """
    call = Call("matmul", out, a=a, b=b)
    a, b = call.inputs
    call.require("a", a.dtype)
    call.require("b", b.dtype)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise call.refuse(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    try:
        shape, *forms = _forms((a.shape, a.strides), (b.shape, b.strides))
    except ValueError:
        raise call.refuse(f"the leading axes of {a.shape} and {b.shape} do not broadcast") from None
    try:
        result = call.result(shape, np.promote_types(a.dtype, b.dtype))
    except np.exceptions.DTypePromotionError:
        why = f"{name_of(a.dtype)} and {name_of(b.dtype)} have no common type"
        raise call.refuse(why, ArgumentTypeError) from None
    if not (result.size and a.size):
        result.copy_from(False)
        return call.finish()
    c, a, b = view(result, *forms[0]), view(a, *forms[1]), view(b, *forms[2])
    if c.shape[-1] == 1:
        matvec(a, b[..., 0], out=c[..., 0])
    elif c.shape[-2] == 1:
        matvec(_swapped(b), a[..., 0, :], out=c[..., 0, :])
    else:
        _multiply(c, a, b, bool(tf32))
    return call.finish()
