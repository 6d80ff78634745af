"""An array that is not in memory: a shape, and a way to compute the item at an index.

Each expression links to those that it reads, with the map from its own index to theirs. So one can
ask which memory a whole tree reads, and which parts of it stay the same along an axis.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from cubepy.frontend.array_expressions import sizes
from cubepy.frontend.core import numbers
from cubepy.frontend.core.array_state import Slice
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import ArrayValue, Integer, Kind, Scalar, View, describe
from cubepy.ir.nodes import FALSE, TRUE, Op, Region, Value, const
from cubepy.ir.types import i32

Index = tuple[Integer, ...]
Shape = tuple[Integer, ...]


class Axis(NamedTuple):
    """An operand's index along one of its axes: `start + step * index[along]`, or just `start`."""

    along: int | None
    start: Integer = 0
    step: Integer = 1


# None stands for an axis that is reduced or gathered from, and so may be read anywhere.
Axes = tuple[Axis | None, ...]


class Link(NamedTuple):
    source: Expression
    axes: Axes


@dataclass(eq=False)
class Expression(ArrayValue):
    """Make one with `make`. Its sizes hold where `mask` does; elsewhere the unit has faulted."""

    shape: Shape
    # Emits the item at an index that is in bounds, with loads that the given mask guards.
    compute: Callable[[Index, Value], Any]
    sample: Any  # an item from code that never runs, which shows the type
    links: tuple[Link, ...]
    mask: Value
    windows: tuple[Slice, ...]  # whose clamps its sizes, or its operands', depend on
    made: Op  # marks the place in the IR at which NumPy would have computed it
    view: View | None = None  # that it loads from
    has_loop: bool = False  # an item takes a loop of its own
    unrolls: tuple[int, ...] = ()  # the axes along which only a comptime index is cheap
    is_part: bool = field(default=False, init=False)  # NumPy would make it a view of another

    noun = "array expression"

    def describe(self) -> str:
        rank = "an" if len(self.shape) == 1 else f"a {len(self.shape)}-D"
        return f"{rank} array expression of {describe(self.sample)}"

    @functools.cached_property
    def contains_loop(self) -> bool:
        return self.has_loop or any(link.source.contains_loop for link in self.links)


def marker(ctx: Context) -> Op:
    """An operation that nothing uses, by which `staleness` finds this place in the IR."""
    (value,) = ctx.b.emit("cast", [const(i32, 0)], [i32])
    ctx.b.remember(("in scope", value), value)
    assert value.op
    return value.op


@contextmanager
def without_warnings(ctx: Context) -> Iterator[None]:
    """NumPy warns of an overflow in a number, but not in an array, and so does `debug`."""
    debug, ctx.debug = ctx.debug, False
    try:
        yield
    finally:
        ctx.debug = debug


def make(
    ctx: Context,
    shape: Sequence[Integer],
    compute: Callable[[Index, Value], Any],
    sample: Any,
    links: Sequence[Link] = (),
    mask: Value = TRUE,
    **fields: Any,
) -> Expression:
    location = ctx.b.location

    def at_its_line(index: Index, mask: Value) -> Any:
        outer, ctx.b.location = ctx.b.location, location
        with without_warnings(ctx):
            item = compute(index, mask)
        ctx.b.location = outer
        return item

    sources = [link.source for link in links]
    mask = ctx.b.all([*dict.fromkeys([*(source.mask for source in sources), mask])])
    windows = [cut for source in sources for cut in source.windows]
    windows += sizes.windows_in(ctx, shape)
    unique = (*{id(cut): cut for cut in windows}.values(),)
    return Expression(
        (*shape,), at_its_line, sample, (*links,), mask, unique, marker(ctx), **fields
    )


def in_scratch(ctx: Context, step: Callable[[], Any]) -> tuple[Any, Region]:
    """Lowers something into a region that is thrown away, to learn its type or its errors."""
    with ctx.b.inside(Region()) as region:
        return step(), region


def kind_of(ctx: Context, array: Expression) -> Kind:
    if (number := numbers.as_number(array.sample)) is None:
        raise ctx.error(f"expected an array of numbers, found one of {describe(array.sample)}")
    return numbers.kind_of(ctx, number)


def _key(size: Integer) -> Hashable:
    return size.value if isinstance(size, Scalar) else size


def item_at(ctx: Context, array: Expression, index: Index, mask: Value) -> Any:
    """One item. It is computed once, however many parts of a tree ask for it."""
    key = ("item", array, *map(_key, index))
    if (found := ctx.b.recalled(key)) is None:
        ctx.steps += 1
        if ctx.size > ctx.size_limit:
            raise ctx.too_large()
        found = array.compute(index, mask)
        ctx.b.remember(key, cast(Value, found))
    return found


def position(ctx: Context, axis: Axis, index: Sequence[Integer | None]) -> Integer | None:
    """The operand's index along this axis, or None if that needs an index that is not given."""
    start = sizes.usual(ctx, axis.start)
    if axis.along is None:
        return start
    if (at := index[axis.along]) is None:
        return None
    return sizes.compute(ctx, "add", start, sizes.op(ctx, "mul", at, sizes.usual(ctx, axis.step)))


def follow(ctx: Context, link: Link, index: Index, mask: Value) -> Any:
    """The operand's item for this index. The link has no axis that may be read anywhere."""
    at = tuple(axis and position(ctx, axis, index) for axis in link.axes)
    return item_at(ctx, link.source, cast(Index, at), mask)


def straight(rank: int, first: int = 0) -> Axes:
    return tuple(Axis(first + n) for n in range(rank))


def rearranged(
    ctx: Context, array: Expression, shape: Sequence[Integer], axes: Axes, mask: Value = TRUE
) -> Expression:
    """The same items under other indexes, as after a slice, a transposition or a broadcast."""
    link = Link(array, axes)
    return make(ctx, shape, functools.partial(follow, ctx, link), array.sample, [link], mask)


def transposed(ctx: Context, array: Expression, order: Sequence[int]) -> Expression:
    axes = tuple(Axis(order.index(n)) for n in range(len(order)))
    return rearranged(ctx, array, [array.shape[n] for n in order], axes)


def _through(ctx: Context, inner: Axis | None, outer: Axes) -> Axis | None:
    if inner is None or inner.along is None:
        return inner
    if (axis := outer[inner.along]) is None:
        return None
    start = sizes.compute(ctx, "add", inner.start, sizes.op(ctx, "mul", inner.step, axis.start))
    return Axis(axis.along, start, sizes.compute(ctx, "mul", inner.step, axis.step))


def parts_of(ctx: Context, array: Expression) -> Iterator[Link]:
    """Each expression in the tree, with the map from the root's index to its own."""
    pending, seen = [Link(array, straight(len(array.shape)))], set()
    for part, axes in pending:
        key = (part, *(axis and (axis.along, _key(axis.start), _key(axis.step)) for axis in axes))
        if key not in seen:
            seen.add(key)
            ctx.steps += 1
            if ctx.size > ctx.size_limit:
                raise ctx.too_large()
            yield Link(part, axes)
            for source, own in part.links:
                pending.append(Link(source, tuple(_through(ctx, axis, axes) for axis in own)))


# Broadcasting


def require(ctx: Context, fits: Value, windows: Sequence[Slice], message: str) -> Value:
    """Faults unless sizes fit, and returns the mask. Sizes that are comptime are tested now."""
    if fits is FALSE:
        raise ctx.error(message)
    fits = sizes.decided(ctx, fits)
    if fits.id and windows:  # the same, in a form that the scheduler can test for many units
        usually = sizes.usual_value(ctx, fits, windows)
        fits = ctx.b.op("or", ctx.b.op("and", sizes.all_inside(ctx, windows), usually), fits)
    return ctx.check(fits, "value", message)


def shown(shape: Shape) -> str:
    """For a message. A size that only run time knows is `?`."""
    texts = [str(n) if isinstance(n, int) else "?" for n in shape]
    return f"({', '.join(texts)}{',' * (len(shape) == 1)})"


def _common_size(ctx: Context, a: Integer, b: Integer) -> Integer:
    """What two sizes broadcast to, if they do."""
    if isinstance(a, int) != isinstance(b, int):
        a, b = (a, b) if isinstance(a, int) else (b, a)
    if isinstance(a, int):
        return b if a == 1 else a
    if sizes.are_equal(ctx, a, b) is TRUE:
        return a
    return sizes.compute(ctx, "select", sizes.holds(ctx, "eq", a, 1), b, a)


def common_shape(ctx: Context, shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = [[shape[axis] for shape in shapes if len(shape) >= -axis] for axis in range(-rank, 0)]
    return tuple(functools.reduce(functools.partial(_common_size, ctx), x) for x in columns)


def stretched(
    ctx: Context, array: Expression, shape: Shape, message: str, windows: Sequence[Slice] = ()
) -> tuple[Link, Value]:
    """Broadcasts to a shape of at least its rank. Returns the link, and the mask for using it."""
    axes, tests = list[Axis | None](), []
    for along, size in enumerate(array.shape, len(shape) - len(array.shape)):
        is_known = isinstance(size, int) and (size == 1 or isinstance(shape[along], int))
        if is_known and size not in (1, shape[along]):
            raise ctx.error(message)
        if size != 1 and (same := sizes.are_equal(ctx, size, shape[along])) is TRUE:
            axes.append(Axis(along))
        elif (repeats := sizes.holds(ctx, "eq", size, 1)) is TRUE:
            axes.append(Axis(None))
        else:
            tests.append(ctx.b.op("or", same, repeats))
            axes.append(Axis(along, 0, sizes.compute(ctx, "select", repeats, 0, 1)))
    if (fits := ctx.b.all(tests)) is FALSE:  # only in this launch, which may never come here
        return Link(array, (*axes,)), ctx.check(fits, "value", message)
    return Link(array, (*axes,)), require(ctx, fits, [*array.windows, *windows], message)


def broadcast(ctx: Context, arrays: Sequence[Expression]) -> tuple[Shape, list[Link], Value]:
    shape = common_shape(ctx, [array.shape for array in arrays])
    shapes = " and ".join(shown(array.shape) for array in arrays)
    message = f"operands could not be broadcast together with shapes {shapes}"
    windows = [cut for array in arrays for cut in array.windows]
    found = [stretched(ctx, array, shape, message, windows) for array in arrays]
    return shape, [link for link, _ in found], ctx.b.all([mask for _, mask in found])


def require_same(ctx: Context, a: Integer, b: Integer, windows: Sequence[Slice], why: str) -> Value:
    """As `require`, for two sizes that must be equal."""
    if isinstance(a, int) and isinstance(b, int):
        return require(ctx, TRUE if a == b else FALSE, (), why)
    if (same := sizes.are_equal(ctx, a, b)) is FALSE:
        return ctx.check(same, "value", why)
    return require(ctx, same, windows, why)
