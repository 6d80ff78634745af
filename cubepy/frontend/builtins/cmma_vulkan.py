"""`cmma.mma` on Vulkan's cooperative matrices."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from cubepy.frontend.core.context import Context
from cubepy.frontend.objects import plane_matrices
from cubepy.frontend.objects.plane_matrices import PlaneMatrix
from cubepy.ir.cooperative import LEFT, RESULT, RIGHT, CooperativeProduct, product_for
from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, ROWS, set_bits
from cubepy.ir.nodes import Value, const
from cubepy.ir.tiles import Bit, bits_of
from cubepy.ir.types import DType


def suited_product(
    ctx: Context, left: PlaneMatrix, right: PlaneMatrix, total: DType
) -> CooperativeProduct | None:
    """The device's product for these types, if each lane has a share of all three matrices."""
    types = (x.elements[0].value.type for x in (left, right))
    if not (how := product_for(ctx.target.matrices, next(types), next(types), total)):
        return None
    shapes = left.shape, right.shape, (left.shape[0], right.shape[1])
    pairs = zip(how.layouts, shapes, strict=True)
    return how if all({*layout.lanes} <= {*bits_of(shape)} for layout, shape in pairs) else None


def multiply(
    ctx: Context,
    how: CooperativeProduct,
    left: PlaneMatrix,
    right: PlaneMatrix,
    fragment: Layout,
    sums: Sequence[Value],
) -> list[Value]:
    """`sums` and the result are in `fragment`. A matrix that is too small is padded with zeros."""
    b, result = ctx.b, how.layouts[RESULT]

    def words(role: int, corner: Collection[Bit]) -> list[Value]:
        matrix, wanted = (left, right)[role], how.layouts[role]
        copies, bits = plane_matrices.copies(ctx, matrix), set(bits_of(matrix.shape))
        held, values = next((copy for copy in copies if copy[0].lanes == wanted.lanes), copies[0])
        read = plane_matrices.reader(ctx, held, values, wanted.lanes)
        places = [ones.union(corner) for ones in wanted.elements()]
        return b.words([read(at) if at <= bits else const(how.dtype, 0) for at in places])

    held = Layout(tuple(bit for bit in fragment.bits if bit not in result.lanes), result.lanes)
    read = plane_matrices.reader(ctx, fragment, sums, held.lanes)
    found = {ones: read(ones) for ones in held.elements()}
    for step, row, column in itertools.product(
        range(0, left.shape[1], how.depth),
        range(0, left.shape[0], how.rows),
        range(0, right.shape[1], how.columns),
    ):
        rows, columns = set_bits(ROWS, row), set_bits(COLUMNS, column)
        places = [ones.union(rows, columns) for ones in result.elements()]
        operands = words(LEFT, rows + set_bits(COLUMNS, step))
        operands += words(RIGHT, set_bits(ROWS, step) + columns)
        operands += [found.get(place, const(how.result_type, 0)) for place in places]
        results = b.emit("mma", operands, [how.result_type] * len(places), instruction=how)
        found.update(zip(places, results, strict=True))
    read = plane_matrices.reader(ctx, held, [found[x] for x in held.elements()], fragment.lanes)
    return [*map(read, fragment.elements())]
