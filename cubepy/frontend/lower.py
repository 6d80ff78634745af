"""The frontend's entry points. They lower a kernel, or a routine of the standard library."""

from __future__ import annotations

import inspect
import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from cubepy.errors import CompileError, CubeError
from cubepy.frontend import builtins, objects, python, tiles  # noqa: F401  (they register handlers)
from cubepy.frontend.array_expressions import loaded_numbers, staleness
from cubepy.frontend.core import limits, numbers, placement
from cubepy.frontend.core.array_state import AskLaunch
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.guards import Guards
from cubepy.frontend.core.values import (
    Complex,
    Integer,
    Partition,
    Record,
    Scalar,
    View,
    make_tuple,
)
from cubepy.frontend.core.variants import MayBeUnset
from cubepy.frontend.operations import decorators, inlining, memory
from cubepy.frontend.syntax import FunctionNode
from cubepy.frontend.tiles import offsets, shaping
from cubepy.ir.builder import Builder
from cubepy.ir.facts import (
    WIDE_ACCESS,
    Argument,
    ComptimeArgument,
    Grid,
    ScalarArgument,
    Slot,
    StructArgument,
    TensorArgument,
    float_type,
    leaves,
)
from cubepy.ir.nodes import Buffer, Function, Region
from cubepy.ir.ops import needs_planes
from cubepy.ir.target import Target
from cubepy.ir.types import DType, VectorType, carrier, f32, f64, i32, i64
from cubepy.lang.annotations import Declared, declared_parameters
from cubepy.lang.function import CubeFunction
from cubepy.lang.structs import parts_of
from cubepy.lang.types import Tiled, Vector, VectorOf
from cubepy.support.arithmetic import round_up

INTERNAL = "internal error while compiling this line"
_ANY = Declared("any")


def lower_kernel(
    kernel: CubeFunction,
    arguments: tuple[Argument, ...],
    bound: dict[Any, Any],
    grid: Grid,
    target: Target,
    checked: bool,
    ask: AskLaunch,
    derivative_order: int = 0,
) -> tuple[Function, Guards]:
    """Returns the IR, and the guards on the Python values that it was compiled for.

    `bound` has the types that the arguments bind to type variables.
    """
    grid = replace(grid, tiled=kernel._is_tiled)
    maybe_unset: set[Hashable] = set()

    def attempt(placed: placement.Placement) -> tuple[Function, Guards]:
        while True:
            ctx = Context(Builder(), grid, target, float_type(leaves(arguments)), checked)
            ctx.placement, ctx.arrays.ask, ctx.maybe_unset = placed, ask, frozenset(maybe_unset)
            ctx.derivative_order = derivative_order
            try:
                return _lower(ctx, kernel, arguments, bound)
            except MayBeUnset as found:
                maybe_unset.add(found.variable)

    return placement.settle(attempt)


def _lower(
    ctx: Context, kernel: CubeFunction, arguments: tuple[Argument, ...], bound: dict[Any, Any]
) -> tuple[Function, Guards]:
    grid, target, checked = ctx.grid, ctx.target, ctx.checked
    frame, node = inlining.frame_for(ctx, kernel)
    frame.bound = bound
    ctx.frame = frame
    ctx.partitions = [] if grid.tiled else None
    buffers: list[Buffer] = []
    with ctx.at(node):
        declared = declared_parameters(kernel)
        values = {a.name: _argument(ctx, a, declared.get(a.name, _ANY), buffers) for a in arguments}
    try:
        _inline_kernel(ctx, kernel, node, values)
        staleness.refuse_stale(ctx)
        loaded_numbers.refuse_overwritten(ctx, buffers)
    except RecursionError:
        raise ctx.error("this code is nested too deeply to compile") from None
    except CompileError as error:
        error.location = error.location or ctx.b.location
        raise
    except (CubeError, MayBeUnset):
        raise
    except Exception as error:
        raise ctx.error(
            f"{INTERNAL}: {error!r}", "this is a bug in cubepy: please report it"
        ) from error
    scalars = [
        slot for a in leaves(arguments) if isinstance(a, ScalarArgument) for slot in _slots(a)
    ]
    function = Function(kernel.__name__, ctx.b.region, grid, buffers, scalars)
    ctx.placement.note_writes(write.buffer for write in ctx.writes)
    overwritten = any(buffer.aliased and buffer.written for buffer in buffers)
    for buffer in buffers:
        buffer.invariant = not buffer.written and not (buffer.aliased and overwritten)
    if grid.tiled:
        _refuse_units(function)
    if grid.tiled and checked:
        offsets.check_offsets(function)
    _check_memory(ctx, function, "shared", target.shared_bytes)
    _check_memory(ctx, function, "local", limits.LOCAL_BYTES)
    return function, ctx.guards


def _inline_kernel(
    ctx: Context, kernel: CubeFunction, node: FunctionNode, values: dict[str, Any]
) -> None:
    """If decorators wrap the kernel, the outermost wrapper is what the launch runs."""
    ctx.changes.enter(kernel._function, values.values())
    with ctx.at(node):
        outermost = decorators.compiled_form(ctx, kernel) or kernel
    if outermost._function is not kernel._function:
        given = inspect.BoundArguments(inspect.signature(kernel._function), OrderedDict(values))
        bound = ctx.frame.bound
        with ctx.at(node):
            values = inlining.bind_arguments(ctx, outermost, list(given.args), given.kwargs)
            ctx.frame, node = inlining.frame_for(ctx, outermost)
        ctx.frame.bound = bound
    ctx.frame.is_kernel = True
    inlining.inline(ctx, ctx.frame, node, values)
    ctx.changes.refuse_unread()


def lower_routine(routine: CubeFunction, types: Sequence[DType], **comptime: Any) -> Function:
    """Lowers a function of numbers to a body that has parameters and yields the result."""
    ctx = Context(Builder(Region(types)), Grid(), comptime["target"], f32, checked=False)
    frame, node = inlining.frame_for(ctx, routine)
    ctx.frame = frame
    names = [arg.arg for arg in node.args.args]
    values: dict[str, Any] = dict(zip(names, map(Scalar, ctx.b.region.params), strict=False))
    values |= {name: value for name, value in comptime.items() if name in frame.locals}
    result = inlining.inline(ctx, frame, node, values)
    ctx.b.region.yields = [numbers.as_scalar(ctx, result).value]
    return Function(routine.__name__, ctx.b.region)


def _argument(ctx: Context, argument: Argument, declared: Declared, buffers: list[Buffer]) -> Any:
    """The value that a parameter has on entry. It appends each tensor's buffer to `buffers`."""
    if isinstance(argument, ComptimeArgument):
        return argument.value
    if isinstance(argument, StructArgument) and argument.cls is Tiled:
        view, shape = (_argument(ctx, field, _ANY, buffers) for field in argument.fields)
        shaping.require_tile_kernel(ctx)
        assert ctx.partitions is not None
        ctx.partitions.append(Partition(view, shaping.as_shape(ctx, shape)))
        return ctx.partitions[-1]
    if isinstance(argument, StructArgument):
        pairs = zip(argument.fields, parts_of(declared).values(), strict=True)
        parts = tuple(_argument(ctx, *pair, buffers) for pair in pairs)
        if argument.cls is Vector and declared.type.columns:
            elements = tuple(x for row in parts for x in row.initial)
            return Record(Vector, elements, shape=declared.type.shape)
        make = make_tuple if issubclass(argument.cls, tuple) else Record
        return make(argument.cls, parts)
    if isinstance(argument, ScalarArgument):
        return _scalar(ctx, argument)
    facts = argument.facts
    element = facts.item if isinstance(facts.item, DType) else None
    buffer = Buffer(argument.name, "global", facts.item, argument=argument.position)
    buffer.alignment = WIDE_ACCESS if facts.aligned else element.part.itemsize if element else 1
    buffer.small, buffer.aliased = facts.small, argument.aliased
    lines_aligned = facts.by_columns or (facts.unit_stride and facts.rows_aligned)
    buffer.mappable_axes = facts.ndim * (
        lines_aligned & facts.aligned & facts.forward & facts.small
    )
    buffer.whole_pieces, buffer.forward = facts.whole_pieces, facts.forward
    buffers.append(buffer)
    view = ctx.arrays.arguments[buffer] = _tensor(ctx, argument, buffer)
    if declared.role == "value":
        return loaded_numbers.load(ctx, view, declared)
    if isinstance(declared.type, VectorOf) and element:
        return _of_vectors(ctx, view, declared.type, argument.flat)
    return view


def _of_vectors(ctx: Context, view: View, spelling: VectorOf, flat: bool) -> View:
    """Regroups a tensor of numbers: all of it if it is flat, or else its last axis or two."""
    assert isinstance(view.item, DType)
    item, length = VectorType(view.item, spelling.length, spelling.columns), spelling.length
    most = limits.ARRAY_ELEMENTS if spelling.columns else limits.VECTOR_LENGTH
    if length > most:
        what = "matrix" if spelling.columns else "vector"
        raise ctx.error(f"a {what} has 1 to {most} elements, not {length}")
    sizes, rank = [numbers.index_value(ctx, size) for size in view.shape], len(item.shape)
    if flat:
        fits = ctx.b.op("eq", ctx.b.op("mod", sizes[0], length), 0)
        ctx.check(fits, "value", f"the size of `{view.name}` is not a multiple of {length}")
        count = numbers.compute(ctx, "floordiv", view.shape[0], length)
        return replace(view, item=item, shape=(count,), strides=(length,))
    if len(sizes) < rank or ctx.as_python(view.strides[-1]) != 1:
        raise ctx.error(
            f"`{view.name}` needs {rank} axes for {item}, of which the last is contiguous"
        )
    fits = ctx.b.op("eq", sizes[-1], item.shape[-1])
    ctx.check(fits, "value", f"the last axis of `{view.name}` is not {item.shape[-1]} long")
    if spelling.columns and item.shape[0] > 1:
        step = numbers.index_value(ctx, view.strides[-2])
        fits = ctx.b.all(
            [ctx.b.op("eq", *x) for x in zip((sizes[-2], step), item.shape, strict=True)]
        )
        ctx.check(fits, "value", f"the last two axes of `{view.name}` are not a contiguous {item}")
    return replace(view, item=item, shape=view.shape[:-rank], strides=view.strides[:-rank])


def _slots(argument: ScalarArgument) -> list[Slot]:
    kinds = ("real", "imag") if argument.type.is_complex else ("scalar",)
    return [Slot(kind, carrier(argument.type.part), argument.position) for kind in kinds]


def _scalar(ctx: Context, argument: ScalarArgument) -> Scalar:
    if argument.type.is_complex:
        return Complex(*(Scalar(ctx.b.param(slot), argument.weak) for slot in _slots(argument)))
    (slot,) = _slots(argument)
    value = ctx.b.cast(ctx.b.param(slot), argument.type)
    if argument.weak and argument.type is f32:
        return Scalar(value, True, wide=ctx.b.param(slot._replace(type=f64)))
    return Scalar(value, argument.weak)


def _tensor(ctx: Context, argument: TensorArgument, buffer: Buffer) -> View:
    """A view whose sizes and strides are launch parameters, with what is known of their factors."""
    facts = argument.facts

    def size(kind: str, axis: int = 0, multiple: int = 1) -> Integer:
        slot = Slot(kind, i32 if facts.small else i64, argument.position, axis, multiple)
        return Scalar(ctx.b.cast(ctx.b.param(slot), i64), True)

    if argument.flat:
        return memory.whole(ctx, buffer, [size("length")])
    wide, last = WIDE_ACCESS // math.gcd(WIDE_ACCESS, facts.item.itemsize), facts.ndim - 1
    unit = last - 1 if facts.by_columns else last if facts.unit_stride else None
    whole = unit if facts.whole_pieces else None
    shape = [size("shape", axis, wide if axis == whole else 1) for axis in range(facts.ndim)]
    view = memory.whole(ctx, buffer, shape)
    aligned = range(facts.ndim if facts.by_columns else last if facts.rows_aligned else 0)
    view.strides = tuple(
        1 if axis == unit else size("stride", axis, wide if axis in aligned else 1)
        for axis in range(facts.ndim)
    )
    return view


def _refuse_units(function: Function) -> None:
    for op in function.walk():
        own_memory = "buffer" in op.attrs and op.buffer.space in ("shared", "local")
        if op.name == "loop" and any("orders_launches" in inner.attrs for inner in op.walk()):
            raise CompileError(
                "a tile kernel may make a loop's loads early, so it cannot order launches there",
                op.location,
                "call wait_for_previous_kernel() and release_next_kernel() outside the loop",
            )
        is_of_units = op.name in ("barrier", "inline_ptx") and "orders_launches" not in op.attrs
        if own_memory or needs_planes(op) or is_of_units:
            raise CompileError(
                "a tile kernel has no units, so no planes, barriers, or shared or local memory",
                op.location,
                "use tile operations, or write a @cube kernel",
            )


def _check_memory(ctx: Context, function: Function, space: str, limit: int) -> None:
    total = 0
    for buffer in function.buffers_in(space):
        total += round_up(buffer.bytes, WIDE_ACCESS)
        if total > limit:
            raise CompileError(
                f"the kernel needs {total} bytes of {space} memory, past the limit of {limit}",
                ctx.allocations[buffer].location,
            )
