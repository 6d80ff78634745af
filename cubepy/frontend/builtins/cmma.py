"""`cubepy.cmma`: loads, stores and products of a plane's matrices."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from cubepy.frontend.builtins import cmma_vulkan
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, Scalar, View, describe
from cubepy.frontend.objects import plane_matrices
from cubepy.frontend.objects.plane_matrices import PlaneMatrix
from cubepy.frontend.operations import elementwise, iteration, memory, records
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, LANES, ROWS, Instruction, plane_instruction, set_bits
from cubepy.ir.nodes import Buffer, Value, const
from cubepy.ir.tiles import Bit, Shape, bits_of
from cubepy.ir.types import DType, i64, u32
from cubepy.lang import matrices as lang

_SIZES = (8, 16, 32)


def _shape(ctx: Context, shape: Any) -> Shape:
    what = "the shape of a matrix"
    if isinstance(shape, PlaneMatrix):
        raise ctx.error("a matrix cannot be changed", "make a new one: cmma.fill(m.shape, value)")
    known = ctx.comptime(shape, what)
    pair = known if isinstance(known, tuple | list) and len(known) == 2 else ()
    sizes = tuple(ctx.comptime_int(size, what) for size in pair)
    if not sizes or not set(sizes) <= set(_SIZES):
        raise ctx.error(f"{what} must be two sizes, each 8, 16 or 32, not {known!r}")
    return sizes


def _matrix(ctx: Context, value: Any, what: str) -> PlaneMatrix:
    if not isinstance(value, PlaneMatrix):
        raise ctx.error(
            f"{what} must be a matrix, not {describe(value)}",
            "make one with cmma.load(...) or cmma.fill(...)",
        )
    return value


@builtin(lang.fill, always=True)
def _fill(ctx: Context, shape: Any, value: Any, dtype: Any = None) -> PlaneMatrix:
    shape, number = _shape(ctx, shape), numbers.number(ctx, value)
    plane_matrices.require_plane(ctx)
    plane_matrices.require_agreement(ctx, [number], "the value of a matrix")
    element = numbers.as_scalar(
        ctx, number if dtype is None else elementwise.astype(ctx, number, dtype)
    )
    count = sum(len(fragment.elements()) for fragment in plane_matrices.fragments(ctx, shape))
    return PlaneMatrix(shape, (element,) * count)


@builtin(lang.from_units, always=True)
def _from_units(ctx: Context, rows: Any) -> PlaneMatrix:
    table = [
        [numbers.number(ctx, x) for x in iteration.items_of(ctx, row, "a row of a matrix")]
        for row in iteration.items_of(ctx, rows, "the rows of a matrix")
    ]
    lengths = [len(row) for row in table]
    shape = 8 * len(table), 4 * max(lengths, default=0)
    if len(set(lengths)) != 1 or not set(shape) <= set(_SIZES):
        raise ctx.error(
            f"each unit must give 1, 2 or 4 rows, all of 2, 4 or 8 numbers, not rows of {lengths}"
        )
    plane_matrices.require_plane(ctx)
    if plane_matrices.lanes_used(ctx) != LANES:
        raise ctx.error(
            f"cmma.from_units needs planes of {LANES} units, which this device does not promise",
            "store the numbers in a shared array, and use cmma.load",
        )
    kind = numbers.promote(ctx, [x for row in table for x in row])
    fragment, values = plane_matrices.as_operand(shape, COLUMNS), []
    for ones in fragment.elements():
        row, column = (sum(1 << n for a, n in ones if a == axis) for axis in (ROWS, COLUMNS))
        values.append(numbers.as_kind(ctx, table[row // 8][column // 4 + column % 2], kind).value)
    return plane_matrices.from_copies(ctx, shape, [(fragment, values)], kind.weak)


class _Window(NamedTuple):
    """Where a matrix lies in a view."""

    view: View
    dtype: DType
    first: Value
    strides: dict[int, Value]  # by axis
    mask: Value


def _window(
    ctx: Context, view: Any, index: Any, shape: Shape, stride: Any, column_major: Any
) -> _Window:
    if not isinstance(view, View) or not isinstance(view.item, DType):
        raise ctx.error(f"expected an array of numbers, found {describe(view)}")
    by_columns = ctx.comptime(column_major, "`column_major`")
    if len(view.shape) not in (1, 2):
        raise ctx.error(f"a matrix cannot lie in {describe(view)}", "index its first axes away")
    if any(buffer.space == "local" for buffer in view.buffers):
        raise ctx.error(
            "a matrix cannot lie in a local array, which only one unit sees", "use shared(...)"
        )
    index = memory.per_axis(ctx, view, records.as_tuple(ctx, index))
    compute, masks = functools.partial(numbers.compute, ctx), [plane_matrices.require_plane(ctx)]

    def checked(key: Any, axis: int) -> Integer:
        what = f"axis {axis} of `{view.name}`" if view.shape[1:] else f"`{view.name}`"
        found, mask = memory.checked_index(ctx, key, view.shape[axis], what)
        masks.append(mask)
        return found

    def reach(start: Integer, step: Integer, axis: int) -> None:
        checked(Scalar(numbers.index_value(ctx, compute("add", start, step)), True), axis)

    starts = [checked(key, axis) for axis, key in enumerate(index)]
    if len(view.shape) == 2:
        if stride is not None or by_columns:
            raise ctx.error(
                "`stride` and `column_major` are for flat arrays", f"transpose with {view.name}.T"
            )
        strides = list(view.strides)
        for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
            reach(start, size - 1, axis)
    elif stride is None:
        raise ctx.error("a matrix in a flat array needs `stride=`, the distance between its rows")
    else:
        apart, (lines, length) = (
            numbers.integer(ctx, stride, "`stride`"),
            shape[:: 1 - 2 * bool(by_columns)],
        )
        last = compute("mul", apart, lines - 1)
        for step in (length - 1, apart, last, compute("add", last, length - 1)):
            reach(starts[0], step, 0)
        strides = [compute("mul", apart, view.strides[0]), view.strides[0]]
        strides = strides[::-1] if by_columns else strides
    first = view.offset
    for start, step in zip(starts, view.strides, strict=True):
        first = compute("add", first, compute("mul", start, step))
    masks.append(plane_matrices.require_agreement(ctx, [first, *strides], "the place of a matrix"))
    first_value, *steps = (numbers.index_value(ctx, x) for x in (first, *strides))
    by_axis = dict(zip((ROWS, COLUMNS), steps, strict=True))
    return _Window(view, view.item, first_value, by_axis, ctx.b.all(masks))


def _places(
    ctx: Context, window: _Window, lanes: Sequence[Bit | None], elements: Sequence[Collection[Bit]]
) -> list[Value]:
    b, own, places = ctx.b, window.first, []
    for axis, stride in window.strides.items():
        along = plane_matrices.lane_part(ctx, lanes, {(axis, n): 1 << n for n in range(5)})
        own = b.op("add", own, b.op("mul", b.cast(along, i64), stride))
    for ones in elements:
        place = own
        for axis, stride in window.strides.items():
            along_axis = sum(1 << n for which, n in ones if which == axis)
            place = b.op("add", place, b.op("mul", stride, along_axis))
        places.append(place)
    return places


def _read(ctx: Context, window: _Window, fragment: Layout, buffer: Buffer) -> list[Value]:
    b, dtype = ctx.b, window.dtype

    def one_by_one() -> list[Value]:
        places = _places(ctx, window, fragment.lanes, fragment.elements())
        zeros = [const(dtype, 0)] * len(places)
        return b.if_(window.mask, lambda: [b.load(buffer, dtype, at) for at in places], zeros.copy)

    dense = [axis for axis, stride in window.strides.items() if integer(stride) == 1]
    if not (ctx.target.has("mma") and buffer.space == "shared" and dtype.bits == 16 and dense):
        return one_by_one()
    across, (paired, *words) = ROWS + COLUMNS - dense[0], fragment.registers
    together, apart = words[:2], tuple(words[2:])

    def whole_rows() -> list[Value]:
        lanes = [*((across, n) for n in range(3)), *together]
        types, transposed = [u32] * (1 << len(together)), paired[0] == across
        return [
            word
            for row in _places(ctx, window, lanes, Layout(apart, ()).elements())
            for word in b.emit(
                "load_matrices", [row], types, buffer=buffer, type=dtype, transposed=transposed
            )
        ]

    rest = b.op("and", b.op("or", window.first, window.strides[across]), WIDE_ACCESS // 2 - 1)
    aligned = b.op("and", window.mask, b.op("eq", rest, 0))
    return b.items(b.if_(aligned, whole_rows, lambda: b.words(one_by_one())), dtype)


@builtin(lang.load, always=True)
def _load(
    ctx: Context,
    source: Any,
    index: Any,
    shape: Any,
    *,
    stride: Any = None,
    column_major: Any = False,
) -> PlaneMatrix:
    shape = _shape(ctx, shape)
    window, given = _window(ctx, source, index, shape, stride, column_major), []
    for fragment in plane_matrices.fragments(ctx, shape):
        read = functools.partial(_read, ctx, window, fragment)
        given.append((fragment, memory.on_buffer(ctx, window.view, read)))
    return plane_matrices.from_copies(ctx, shape, given, ctx.weak_tables.issuperset(source.buffers))


@builtin(lang.store, always=True)
def _store(
    ctx: Context,
    target: Any,
    index: Any,
    matrix: Any,
    *,
    stride: Any = None,
    column_major: Any = False,
) -> None:
    b, matrix = ctx.b, _matrix(ctx, matrix, "what is stored")
    window = _window(ctx, target, index, matrix.shape, stride, column_major)
    fragment, place = plane_matrices.fragments(ctx, matrix.shape)[0], f"an array of {window.dtype}"
    elements = fragment.elements()
    values = [numbers.stored(ctx, x, window.dtype, place) for x in matrix.elements[: len(elements)]]

    def write(buffer: Buffer) -> list[Value]:
        for at, value in zip(_places(ctx, window, fragment.lanes, elements), values, strict=True):
            b.store(memory.writable(ctx, buffer), at, value)
        return []

    mask = window.mask
    if ctx.target.plane != plane_matrices.lanes_used(ctx):
        mask = b.op(
            "and", mask, b.op("lt", b.op("register", kind="lane"), plane_matrices.lanes_used(ctx))
        )
    b.if_(mask, lambda: memory.on_buffer(ctx, window.view, write))


@builtin(lang.mma, always=True)
def _mma(ctx: Context, a: Any, b: Any, acc: Any, *, tf32: Any = False) -> PlaneMatrix:
    left, right, start = (_matrix(ctx, x, f"`{n}`") for x, n in ((a, "a"), (b, "b"), (acc, "acc")))
    if left.shape[1] != right.shape[0]:
        raise ctx.error(f"matrices of shapes {left.shape} and {right.shape} cannot be multiplied")
    if start.shape != (shape := (left.shape[0], right.shape[1])):
        raise ctx.error(f"the product has shape {shape}, but `acc` has shape {start.shape}")
    kind, dtype = numbers.sum_of_products(
        ctx, left.elements[0], right.elements[0], start.elements[0], "matrix"
    )
    whole, (fragment, sums) = (
        plane_matrices.require_plane(ctx),
        plane_matrices.copies(ctx, start)[0],
    )
    sums = [ctx.b.cast(value, dtype) for value in sums]
    first, second = (x.elements[0].value.type for x in (left, right))
    how = plane_instruction(ctx.target, first, second, bool(ctx.comptime(tf32, "`tf32`")))
    if how and how.result_type is dtype:
        on_cores = functools.partial(_on_tensor_cores, ctx, how, left, right, fragment, sums)
        found = ctx.b.if_(whole, on_cores, sums.copy)
    elif product := cmma_vulkan.suited_product(ctx, left, right, dtype):
        on_cores = functools.partial(
            cmma_vulkan.multiply, ctx, product, left, right, fragment, sums
        )
        found = ctx.b.if_(whole, on_cores, sums.copy)
    else:
        found = _by_shuffles(ctx, left, right, fragment, sums)
    rounded = [numbers.as_kind(ctx, Scalar(value), kind).value for value in found]
    return plane_matrices.from_copies(ctx, shape, [(fragment, rounded)], kind.weak)


def _by_shuffles(
    ctx: Context, left: PlaneMatrix, right: PlaneMatrix, fragment: Layout, sums: Sequence[Value]
) -> list[Value]:
    b, dtype, readers, found = ctx.b, sums[0].type, [], list(sums)
    for matrix, kept in ((left, ROWS), (right, COLUMNS)):
        held, values = plane_matrices.copies(ctx, matrix)[0]
        lanes = [bit if bit[0] == kept else None for bit in fragment.lanes]
        readers.append(plane_matrices.reader(ctx, held, [b.cast(x, dtype) for x in values], lanes))
    for step, (r, ones) in itertools.product(range(left.shape[1]), enumerate(fragment.elements())):
        x = readers[0]([*(bit for bit in ones if bit[0] == ROWS), *set_bits(COLUMNS, step)])
        y = readers[1]([*(bit for bit in ones if bit[0] == COLUMNS), *set_bits(ROWS, step)])
        if dtype.is_float:
            found[r] = b.op("fma", x, y, found[r])
        else:
            found[r] = b.op("add", b.op("mul", x, y), found[r])
    return found


def _on_tensor_cores(
    ctx: Context,
    how: Instruction,
    left: PlaneMatrix,
    right: PlaneMatrix,
    fragment: Layout,
    sums: Sequence[Value],
) -> list[Value]:
    """Multiplies by `mma` instructions. A matrix that is smaller than one is padded with zeros."""
    b, found = ctx.b, dict(zip(fragment.elements(), sums, strict=True))

    def words(side: int, corner: Collection[Bit]) -> list[Value]:
        matrix, summed = (left, right)[side], (COLUMNS, ROWS)[side]
        (held, values), bits = plane_matrices.copies(ctx, matrix)[side], set(bits_of(matrix.shape))
        items = []
        for ones in (how.left, how.right)[side].elements():
            place = {*corner, *((a, how.chained_order[n] if a == summed else n) for a, n in ones)}
            items.append(
                values[held.register(place)] if place <= bits else const(values[0].type, 0)
            )
        return b.words(items)

    for step, row, column in itertools.product(
        range(0, left.shape[1], how.depth), range(0, left.shape[0], 16), range(0, right.shape[1], 8)
    ):
        rows, columns = set_bits(ROWS, row), set_bits(COLUMNS, column)
        places = [ones | {*rows, *columns} for ones in how.result.elements()]
        operands = words(0, rows + set_bits(COLUMNS, step)) + words(
            1, set_bits(ROWS, step) + columns
        )
        results = how.emit(b, operands, [found.get(at, const(how.result_type, 0)) for at in places])
        found.update(zip(places, results, strict=True))
    return [found[ones] for ones in fragment.elements()]
