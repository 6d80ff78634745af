"""The built-ins of CUDA's launch attributes, and inline PTX."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

from cubepy.errors import FeatureNotSupported
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Allocation, Context
from cubepy.frontend.core.values import Integer, Scalar, View, describe
from cubepy.frontend.operations import memory
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.facts import CLUSTER_WINDOW, WIDE_ACCESS
from cubepy.ir.nodes import Buffer, Value
from cubepy.ir.types import DType, i64, scalar_type, u32
from cubepy.lang import cuda, intrinsics
from cubepy.lang.annotations import item_type

_MOST_SHARED_BYTES = 1 << 20


def _require(ctx: Context, feature: str, api: str) -> None:
    if not ctx.target.has(feature):
        since = "sm_90" if feature == "clusters" else None
        where = ctx.b.location.traceback() if ctx.b.location else ""
        needs = f"CUDA on {since} or later" if since else "CUDA"
        raise FeatureNotSupported(f"{api}() needs {needs}\n{where}", api, since)


def _in_clusters(ctx: Context, api: str) -> bool:
    """False where a cluster is just its one cube."""
    if math.prod(ctx.grid.cluster) > 1:
        _require(ctx, "clusters", api)
    return math.prod(ctx.grid.cluster) > 1


@builtin(cuda.sync_cluster, always=True)
def _sync_cluster(ctx: Context) -> None:
    ctx.b.emit("barrier", scope="cluster" if _in_clusters(ctx, "sync_cluster") else "cube")


@builtin(cuda.cluster_shared, always=True)
def _cluster_shared(ctx: Context, array: Any, rank: Any) -> View:
    if not isinstance(array, View) or [buffer.space for buffer in array.buffers] != ["shared"]:
        raise ctx.error("cluster_shared() needs one array made by shared() or dynamic_shared()")
    cube, mask = memory.checked_index(ctx, rank, math.prod(ctx.grid.cluster), "the cluster's cubes")
    rows = Scalar(ctx.b.op("select", mask, numbers.index_value(ctx, array.shape[0]), 0), True)
    view: View = replace(array, shape=(ctx.as_python(rows), *array.shape[1:]))
    if not _in_clusters(ctx, "cluster_shared"):
        return view
    (own,) = array.buffers
    own.aliased = True
    remote = Buffer(own.name, "cluster", own.item, small=False, aliased=True, window_on=own)
    offset = numbers.compute(
        ctx, "add", array.offset, numbers.compute(ctx, "mul", cube, CLUSTER_WINDOW)
    )
    return replace(view, buffers=(remote,), which=ctx.number(remote), offset=offset)


@builtin(intrinsics.dynamic_shared, always=True)
def _dynamic_shared(ctx: Context, dtype: Any) -> View:
    item = ctx.python(item_type, dtype, ctx.frame.bound)
    if item is None:
        raise ctx.error(f"dynamic_shared() needs a type, such as f32, not {describe(dtype)}")
    at_launch = ctx.target.has("dynamic_shared")
    length: Integer = ctx.grid.dynamic_shared // item.itemsize
    # All calls give the same bytes; only with pointers can they be read as different types.
    key = ("dynamic_shared", item if at_launch else None)
    if key not in ctx.tables:
        size = None if at_launch else ctx.grid.dynamic_shared // item.itemsize
        ctx.tables[key] = Buffer(
            "shared", "shared", item, size, alignment=WIDE_ACCESS, aliased=at_launch
        )
        ctx.allocations[ctx.tables[key]] = Allocation(ctx.b.location, time=0)
    if ctx.tables[key].item != item:
        _require(ctx, "dynamic_shared", "a second type for dynamic_shared")
    if at_launch:
        (size_now,) = ctx.b.emit("inline_ptx", [], [u32], code="mov.u32 $0, %dynamic_smem_size;")
        size_now = ctx.b.cast(ctx.b.op("min", size_now, _MOST_SHARED_BYTES), i64)
        length = numbers.compute(ctx, "floordiv", Scalar(size_now, True), item.itemsize)
    return memory.whole(ctx, ctx.tables[key], [length])


@builtin(cuda.sync_grid, always=True)
def _sync_grid(ctx: Context) -> None:
    _require(ctx, "inline_ptx", "sync_grid")
    ctx.b.emit("barrier", scope="grid")


# Where kernels cannot overlap, there is nothing to wait for or to release.
@builtin(cuda.wait_for_previous_kernel, always=True)
def _wait(ctx: Context) -> None:
    if ctx.target.has("clusters"):
        ctx.b.emit("inline_ptx", code="griddepcontrol.wait;", orders_launches=True)


@builtin(cuda.release_next_kernel, always=True)
def _release(ctx: Context) -> None:
    if ctx.target.has("clusters"):
        ctx.b.emit("inline_ptx", code="griddepcontrol.launch_dependents;", orders_launches=True)


@builtin(cuda.inline_ptx, always=True)
def _inline_ptx(ctx: Context, code: Any, *operands: Any, returns: Any = None) -> Any:
    _require(ctx, "inline_ptx", "inline_ptx")
    if not isinstance(code, str) or not code.isascii() or "\0" in code:
        raise ctx.error("the code of inline_ptx() must be a comptime ASCII string")
    wanted = returns if isinstance(returns, tuple) else () if returns is None else (returns,)
    types = [_register_type(ctx, scalar_type(spelling), describe(spelling)) for spelling in wanted]
    args = [_operand(ctx, operand) for operand in operands]
    for number in re.findall(r"\$(\d+)", code):
        if int(number) >= len(types) + len(args):
            raise ctx.error(
                f"the code names ${number}, but has {len(types)} results and {len(args)} operands"
            )
    results = tuple(map(Scalar, ctx.b.emit("inline_ptx", args, types, code=code)))
    return results if isinstance(returns, tuple) else results[0] if results else None


def _register_type(ctx: Context, dtype: DType | None, found: str) -> DType:
    if dtype is None or dtype.bits == 8:
        raise ctx.error(
            f"PTX registers hold bools and numbers of 16, 32 or 64 bits, not {dtype or found}"
        )
    return dtype


def _operand(ctx: Context, operand: Any) -> Value:
    if not isinstance(operand, View):
        value = numbers.as_scalar(ctx, operand).value
        _register_type(ctx, value.type, "")
        return value
    offset = numbers.index_value(ctx, operand.offset)

    def address(buffer: Buffer) -> list[Value]:
        if buffer.space not in ("global", "shared"):
            raise ctx.error("inline_ptx() can take the address only of global or shared memory")
        return [ctx.b.op("address", offset, buffer=memory.writable(ctx, buffer))]

    return memory.on_buffer(ctx, operand, address)[0]
