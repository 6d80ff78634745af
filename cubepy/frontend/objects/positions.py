"""`ABSOLUTE_POS`, `CUBE_DIM` and the like, which become numbers where a kernel reads them."""

from __future__ import annotations

import math
from typing import Any

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handles
from cubepy.frontend.core.values import Integer, Scalar
from cubepy.frontend.objects.comptime import ComptimeHandlers
from cubepy.lang.cuda import ClusterPosition
from cubepy.lang.positions import Position


@handles(Position)
class PositionHandlers(ComptimeHandlers):
    def capture(self, ctx: Context, position: Position) -> Any:
        if ctx.partitions is not None:
            raise ctx.error(f"a tile kernel has no units, so no {position}", "use tile.index(axis)")
        if isinstance(position, ClusterPosition):
            return _cluster_position(ctx, position.name)
        if position.kind == "dim":
            return ctx.grid.units if position.axis is None else ctx.grid.dim[position.axis]
        if position.kind in ("plane_dim", "plane", "lane"):
            register = Scalar(ctx.b.op("register", kind=position.kind))
            return numbers.integer(ctx, register, position.name)
        return Scalar(ctx.b.position(ctx.grid, position.kind, position.axis), True)


def _cluster_position(ctx: Context, name: str) -> Integer:
    b, cluster = ctx.b, ctx.grid.cluster
    if name == "CLUSTER_DIM":
        return math.prod(cluster)
    result: Integer = 0
    for axis in (2, 1, 0):
        cube, count = (Scalar(b.position(ctx.grid, kind, axis), True) for kind in ("cube", "count"))
        along: Integer = Scalar(b.op("mod", cube.value, cluster[axis]), True)
        size: Integer = cluster[axis]
        if name == "CLUSTER_POS":
            along, size = (
                numbers.compute(ctx, "floordiv", x, cluster[axis]) for x in (cube, count)
            )
        result = numbers.compute(ctx, "add", numbers.compute(ctx, "mul", result, size), along)
    return result
