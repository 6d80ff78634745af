"""Finds an order for an assignment in which no item is overwritten before it is read.

NumPy computes the whole right side first. A loop gives the same result if one of these holds:

    apart       the reads miss the target, or each is of the very item that is then stored
    in order    they all lie ahead of the item that is stored, or all behind: `x[1:] = x[:-1]`
    in pairs    two items read each other, and are stored together: `x[:] = x[::-1]`, `t += t.T`

Each is a condition on addresses, in bytes. The launch usually decides it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cubepy.frontend.array_expressions import sizes
from cubepy.frontend.array_expressions.expression import Axes, Expression, Index, parts_of, straight
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, Scalar, View
from cubepy.frontend.operations import memory
from cubepy.ir.facts import Slot
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, Buffer, Value
from cubepy.ir.types import i64

# For each axis of a read: the target's axis that it follows, and whether it does so backwards.
Mirror = tuple[tuple[int, bool], ...]


class _Access(NamedTuple):
    """The bytes touched at an index: from `start + strides @ index + low`, to before `+ high`."""

    start: Integer
    strides: tuple[Integer, ...]
    low: Integer
    high: Integer
    free: tuple[tuple[Integer, Integer], ...]  # the size and stride of each axis that is in those
    elsewhere: Value = FALSE  # it is in another buffer than the target


class InOrder(NamedTuple):
    condition: Value
    order: list[int]  # of the loops, outermost first
    forward: list[Value]  # for each axis


class InPairs(NamedTuple):
    condition: Value
    partner: Callable[[Index], Index]  # which may be out of bounds


class Plan(NamedTuple):
    apart: Value
    in_order: InOrder | None = None
    in_pairs: InPairs | None = None


def may_share(ctx: Context, a: Buffer, b: Buffer) -> bool:
    """Whether two buffers have an item in common in this launch."""
    if a is b or not a.may_overlap(b):
        return a is b
    if a.argument is None or b.argument is None:  # a cluster's window on shared memory
        return a.argument == b.argument
    return not ctx.arrays.ask(("apart", *sorted((a.argument, b.argument))))


class _Geometry:
    """The arithmetic for one assignment. `shape` is that of its loops."""

    def __init__(self, ctx: Context, target: View, shape: Sequence[Integer]) -> None:
        self.ctx, self.target, self.shape = ctx, target, shape
        self.op = functools.partial(sizes.op, ctx)
        self.compute = functools.partial(sizes.compute, ctx)
        self.minus = functools.partial(sizes.difference, ctx)
        self.bounds = [n if (x := sizes.upper_bound(ctx, n)) is None else x for n in shape]
        self.stored = self.access(target, straight(len(shape)))

    def holds(self, name: str, a: Integer, b: Integer) -> Value:
        return sizes.decided(self.ctx, self.op(name, self.minus(a, b), 0))

    def access(self, view: View, axes: Axes) -> _Access:
        ctx, unit = self.ctx, memory.unit_of(self.ctx, view)
        start, free = self.op("mul", sizes.usual(ctx, view.offset), unit), []
        steps: list[Integer] = [0] * len(self.shape)
        for size, stride, axis in zip(view.shape, view.strides, axes, strict=True):
            pitch = self.compute("mul", stride, unit)
            if axis is None:
                free.append((sizes.usual(ctx, size), pitch))
                continue
            start = self.op("add", start, self.op("mul", sizes.usual(ctx, axis.start), pitch))
            if axis.along is not None and self.shape[axis.along] != 1:
                step = self.op("mul", sizes.usual(ctx, axis.step), pitch)
                steps[axis.along] = self.compute("add", steps[axis.along], step)
        rebased = self._rebased(view)
        first, *steps = (rebased(x) for x in (sizes.as_integer(start), *steps))
        free = [(size, rebased(pitch)) for size, pitch in free]
        first, elsewhere = self._placed(view, first)
        low, high = self.span(free)
        high = self.compute("add", high, view.item.itemsize)
        return _Access(first, (*steps,), low, high, (*free,), elsewhere)

    def _is_twin(self, view: View) -> bool:
        """Whether it is a view of another argument, which is the same tensor as the target's."""
        a, b = view.buffers[0], self.target.buffers[0]
        if (
            len(view.buffers + self.target.buffers) > 2
            or a is b
            or a.item != b.item
            or a.space != "global"
        ):
            return False
        return bool(self.ctx.arrays.ask(("same", *sorted((a.argument or 0, b.argument or 0)))))

    def _rebased(self, view: View) -> Callable[[Integer], Integer]:
        """Spells a twin's sizes and strides as the target's, so that they cancel."""
        ctx, theirs, own = self.ctx, view.buffers[0].argument, self.target.buffers[0].argument
        is_twin = self._is_twin(view)

        def renamed(value: Value) -> Value | None:
            if (slot := _slot_of(value)) is None or slot.position != theirs:
                return None
            return ctx.b.cast(ctx.b.param(slot._replace(position=own or 0)), i64)

        def rebased(size: Integer) -> Integer:
            if is_twin and isinstance(size, Scalar):
                size = sizes.as_integer(sizes.substituted(ctx, size.value, renamed))
            return sizes.simplified(ctx, size)

        return rebased

    def _placed(self, view: View, start: Integer) -> tuple[Integer, Value]:
        """The start, counted from the target's buffer, and whether the two are unrelated."""
        ctx, target = self.ctx, self.target
        if view is target or self._is_twin(view):
            return start, FALSE
        related: Value = FALSE
        for own, other in itertools.product(target.buffers, view.buffers):
            if may_share(ctx, own, other):
                pairs = (target, own), (view, other)
                both = ctx.b.all([self.op("eq", x.which, ctx.number(b)) for x, b in pairs])
                related = ctx.b.op("or", related, both)
                if own is not other:
                    gap = ctx.b.param(Slot("gap", i64, own.argument or 0, other.argument or 0))
                    start = self.compute("add", start, self.op("select", both, gap, 0))
        return start, ctx.b.op("not", related)

    def span(self, axes: Sequence[tuple[Integer, Integer]]) -> tuple[Integer, Integer]:
        """The least and greatest of `strides @ index`, for these sizes and strides."""
        low: Integer = 0
        high: Integer = 0
        for size, stride in axes:
            if stride != 0 and size != 1:
                reach = self.op("mul", self.op("sub", size, 1), stride)
                rises = sizes.holds(self.ctx, "le", 0, stride)
                low = self.compute("add", low, self.op("select", rises, 0, reach))
                high = self.compute("add", high, self.op("select", rises, reach, 0))
        return low, high

    def has_same_strides(self, read: _Access) -> bool:
        pairs = zip(read.strides, self.stored.strides, strict=True)
        return not read.free and all(self.holds("eq", a, b) is TRUE for a, b in pairs)

    def is_harmless(self, read: _Access) -> bool:
        """Whether it is of the item that is then stored, or else of another row of the tensor."""
        if (
            not self.has_same_strides(read)
            or self.holds("le", read.high, self.stored.high) is FALSE
        ):
            return False
        terms = sizes.terms_of(self.ctx, self.minus(read.start, self.stored.start))
        pitches: dict[tuple[Value, ...], int] = {}
        for factors, n in terms.items():
            fixed = tuple(x for x in factors if (slot := _slot_of(x)) and slot.kind != "scalar")
            pitches[fixed] = math.gcd(pitches.get(fixed, 0), n)
        low, high = self.span([*zip(self.bounds, self.stored.strides, strict=True)])
        width = self.compute("add", self.minus(high, low), self.stored.high)
        steps = [sizes.from_terms(self.ctx, {fixed: n}) for fixed, n in pitches.items()]

        def separates(step: Integer) -> bool:
            tests = [self.op("eq", self.op("mod", x, step), 0) for x in steps if x is not step]
            tests.append(self.op("le", width, self.op("abs", step)))
            return sizes.decided(self.ctx, self.ctx.b.all(tests)) is TRUE

        return not steps or any(map(separates, steps))

    def _interval(self, access: _Access, without: Integer | None) -> tuple[Integer, Integer]:
        """All the bytes that it touches, leaving out the axes whose stride is `without`."""
        axes = [*zip(self.shape, access.strides, strict=True), *access.free]
        low, high = self.span(
            [x for x in axes if without is None or self.minus(x[1], without) != 0]
        )
        size = self.minus(access.high, self.span(access.free)[1])
        last = self.compute("add", self.op("add", access.start, high), size)
        return self.compute("add", access.start, low), last

    def apart(self, read: _Access) -> Value:
        """They miss each other as intervals, or as columns: modulo one of the target's strides."""
        (a, a_end), (b, b_end) = (self._interval(x, None) for x in (self.stored, read))
        tests = [read.elsewhere, self.holds("le", a_end, b), self.holds("le", b_end, a)]
        for stride in self.stored.strides:
            if stride == 0 or sizes.any_of(self.ctx, tests) is TRUE:
                continue
            (a, a_end), (b, b_end) = (self._interval(x, stride) for x in (self.stored, read))
            period = self.op("max", self.op("abs", stride), 1)
            first = self.compute("mod", self.minus(b, a), period)
            last = self.compute("add", first, self.minus(b_end, b))
            fits = self.op("le", self.minus(a_end, a), first), self.op("le", last, period)
            tests.append(sizes.decided(self.ctx, self.ctx.b.all(fits)))
        return sizes.any_of(self.ctx, tests)

    def ahead_and_behind(self, read: _Access) -> tuple[Value, Value]:
        """Whether it never starts before the item that is stored, and never ends after it."""
        drifts = map(self.minus, read.strides, self.stored.strides)
        low, high = self.span([*zip(self.shape, drifts, strict=True)])
        first, last = (
            self.compute("add", self.op("add", read.start, drift), edge)
            for drift, edge in ((low, read.low), (high, read.high))
        )
        end = self.compute("add", self.stored.start, self.stored.high)
        return self.holds("le", self.stored.start, first), self.holds("le", last, end)

    def by_address(self) -> tuple[list[int], Value]:
        """An order of the axes, and whether loops in that order move through memory one way."""
        pitches = [self.compute("abs", stride) for stride in self.stored.strides]

        def compare(a: int, b: int) -> int:
            if 1 in (self.shape[a], self.shape[b]):
                return (self.shape[b] == 1) - (self.shape[a] == 1)
            is_less = self.holds("lt", pitches[a], pitches[b])
            return 1 if is_less is TRUE else -1 if is_less is FALSE else a - b

        order = sorted(range(len(self.shape)), key=functools.cmp_to_key(compare))

        def nested(lengths: Sequence[Integer]) -> Value:
            tests, reach = [], self.stored.high
            for axis in order[::-1]:
                if axis != order[-1]:
                    is_flat = sizes.holds(self.ctx, "le", lengths[axis], 1)
                    tests.append(self.op("or", is_flat, self.holds("le", reach, pitches[axis])))
                step = self.op("mul", self.op("sub", lengths[axis], 1), pitches[axis])
                reach = self.compute("add", reach, step)
            return self.ctx.b.all(tests)

        return order, TRUE if nested(self.bounds) is TRUE else nested(self.shape)

    def _follows(self, stride: Integer, axis: int, backwards: bool) -> Value:
        return self.holds(
            "eq", stride, self.compute("mul", self.stored.strides[axis], 1 - 2 * backwards)
        )

    def mirror(self, read: _Access) -> Mirror | None:
        """How it would follow the target, if none of its axes turned out to be broadcast."""
        axes, found = range(len(self.shape)), list[tuple[int, bool]]()
        for axis, stride in enumerate(read.strides):
            usual = sizes.substituted(self.ctx, numbers.index_value(self.ctx, stride), _unstretched)
            options = itertools.product(sorted(axes, key=axis.__ne__), (False, True))
            found += [x for x in options if self._follows(sizes.as_integer(usual), *x) is TRUE][:1]
        if len(axes) == 1 and not found and self._follows(read.strides[0], 0, True).id:
            found = [(0, True)]  # its step is known only at run time
        if len(found) < len(axes) or read.free or self.minus(read.high, self.stored.high) != 0:
            return None
        is_own_inverse = all(found[other] == (n, back) for n, (other, back) in enumerate(found))
        return (*found,) if is_own_inverse and found != [(n, False) for n in axes] else None

    def in_pairs(self, reads: Sequence[_Access], apart: Sequence[Value]) -> InPairs | None:
        mirrors = [self.mirror(read) for read in reads]
        if (mirror := next(filter(None, mirrors), None)) is None:
            return None
        first = reads[mirrors.index(mirror)]
        shift, own = self.minus(first.start, self.stored.start), self.stored.strides
        ends = [self.compute("sub", size, 1) for size in self.shape]
        tests = [self.holds("eq", self.shape[a], self.shape[b]) for a, (b, _) in enumerate(mirror)]
        whole: Integer = 0
        for axis, (other, backwards) in enumerate(mirror):
            whole = self.compute(
                "add", whole, self.op("mul", ends[axis], own[other] if backwards else 0)
            )
        if (is_exact := self.holds("eq", shift, whole)) is not TRUE and len(own) == 1:
            # A row may be mirrored about any point. With a remainder, the items interleave.
            ends = [self.compute("floordiv", shift, own[0])]
            is_exact = sizes.decided(
                self.ctx, self.op("eq", self.op("mod", shift, self.stored.high), 0)
            )
        for read, is_apart, other_mirror in zip(reads, apart, mirrors, strict=True):
            same = self.holds("eq", read.start, first.start) if other_mirror == mirror else FALSE
            steps = [self._follows(x, *way) for x, way in zip(read.strides, mirror, strict=True)]
            tests.append(self.op("or", self.ctx.b.all([same, *steps]), is_apart))

        def partner(index: Index) -> Index:
            return tuple(
                self.compute("sub", ends[other], index[other]) if backwards else index[other]
                for other, backwards in mirror
            )

        return InPairs(self.ctx.b.all([is_exact, *tests]), partner)


def _unstretched(value: Value) -> Value | None:
    """1 for the step along an axis that is broadcast only if its size is 1."""
    step = value.made_by("select")
    return step.args[2] if step and [*map(integer, step.args[1:])] == [0, 1] else None


def _slot_of(value: Value) -> Slot | None:
    param = (cast.args[0] if (cast := value.made_by("cast")) else value).made_by("param")
    return param.attrs["slot"] if param else None


def plan(ctx: Context, target: View, source: Expression) -> Plan:
    """For `target[...] = source`, where the source has been broadcast to the target's shape."""
    shared = [
        (part.view, axes)
        for part, axes in parts_of(ctx, source)
        if part.view
        if any(may_share(ctx, *x) for x in itertools.product(part.view.buffers, target.buffers))
    ]
    if not shared:
        return Plan(TRUE)
    buffers = [*target.buffers, *(buffer for view, _ in shared for buffer in view.buffers)]
    if any(buffer.space == "cluster" for buffer in buffers):
        return Plan(FALSE)
    shape = [sizes.usual(ctx, size) for size in source.shape]
    geometry = _Geometry(ctx, target, shape)
    accesses = (geometry.access(view, axes) for view, axes in shared)
    found = [(x, geometry.apart(x)) for x in accesses if not geometry.is_harmless(x)]
    reads, apart = [x for x, y in found if y is not TRUE], [y for _, y in found if y is not TRUE]
    if not reads:
        return Plan(TRUE)
    sides = [geometry.ahead_and_behind(read) for read in reads]
    rises, falls = (
        ctx.b.all([ctx.b.op("or", x, side[n]) for x, side in zip(apart, sides, strict=True)])
        for n in (0, 1)
    )
    first = reads[0]
    is_shift = all(
        geometry.has_same_strides(x) and geometry.minus(x.start, first.start) == 0 for x in reads
    ) and all(geometry.minus(x.high, geometry.stored.high) == 0 for x in reads)
    if is_shift:
        rises = sides[0][0]
    order, is_nested = geometry.by_address()
    one_way = ctx.b.op("and", is_nested, TRUE if is_shift else ctx.b.op("or", rises, falls))
    upward = [sizes.holds(ctx, "le", 0, stride) for stride in geometry.stored.strides]
    forward = [ctx.b.op("select", up, rises, ctx.b.op("not", rises)) for up in upward]
    is_empty = sizes.any_of(ctx, (sizes.op(ctx, "le", size, 0) for size in shape))
    is_single = sizes.op(ctx, "eq", numbers.product(ctx, shape), 1)
    trivial = (
        sizes.decided(ctx, ctx.b.op("or", is_empty, is_single)) if one_way is not TRUE else FALSE
    )
    return Plan(
        ctx.b.op("or", trivial, ctx.b.all(apart)),
        InOrder(one_way, order, forward),
        None if one_way is TRUE else geometry.in_pairs(reads, apart),
    )
