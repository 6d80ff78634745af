"""The access table: what a nest's code computes and moves, loop by loop, for the cost model."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import AXES, LOADED, LOOPED, MUTABLE, Dependence, ends_early
from cubepy.analysis.expressions import interval
from cubepy.analysis.strides import SCATTERED, TYPICAL, SizedRanges, Strides
from cubepy.analysis.uses import depending_on, operands_within
from cubepy.analysis.work import own_work
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import UNBOUNDED, Buffer, Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.schedules import Sizes
from cubepy.ir.types import f64, i32, i64
from cubepy.schedule.nests.domain import Domain
from cubepy.transforms.unrolling import can_unroll

_WHILE_TRIPS, _RAGGED_TRIPS = 32, 32  # where nothing else says
_SLOW = {"div": 10, "sqrt": 8, "rsqrt": 4, "floordiv": 20, "mod": 20, "exp": 10, "exp2": 6}
_FREE = ("param", "position", "bitcast", "neg", "abs", "not", "barrier", "opaque")
_LINEAR = ("add", "sub", "mul", "cast", "shl")


@dataclass(eq=False)
class Access:
    """Loads, stores or atomics of one buffer, whose indexes differ by constants."""

    op: Op  # the first of them
    buffer: Buffer
    items: int  # that the buffer has, at most
    size: int  # of an item, in bytes
    strides: dict[int, float]  # in items, by variable
    exact: dict[int, int]  # those that are constants, whatever the sizes
    multiple: int  # a power of two that divides the rest of the index, and the alignment
    offsets: list[tuple[float, int]]  # of each: the part that sizes decide, and the constant
    axes: int  # a thread repeats it along these
    masked: int  # the variables that its mask depends on
    hops: int  # the loads that must arrive one after another, this one included
    share: float  # of the units that reach it
    halo: dict[int, float] = dataclasses.field(default_factory=dict)  # by variable; 0 is the rest
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # for `traffic`

    @functools.cached_property
    def is_scattered(self) -> bool:
        return any(abs(stride) >= SCATTERED / 1e3 for stride in self.strides.values())


@dataclass(eq=False)
class Work:
    """What one unit computes and moves in a run of operations, such as a loop's body."""

    instructions: Counter[int] = dataclasses.field(default_factory=Counter)  # by axes
    accesses: list[Access] = dataclasses.field(default_factory=list)
    loops: list[Loop] = dataclasses.field(default_factory=list)
    operations: int = 0  # that the compiler must handle for it
    # The same by axes, which include `MUTABLE` if they depend on what the kernel may write.
    copied: Counter[int] = dataclasses.field(default_factory=Counter)

    def all_accesses(self, times: float = 1) -> Iterator[tuple[Access, float]]:
        """Those of its loops too, each with how often a unit makes it."""
        yield from ((access, times) for access in self.accesses)
        for loop in self.loops:
            yield from loop.body.all_accesses(times * loop.trips)


@dataclass(eq=False)
class Loop:
    op: Op
    bit: int  # its variable
    trips: float  # on average
    most: int | None  # that any unit makes, if that is known
    multiple: int  # of the count
    axes: int  # along which units disagree on it, or on the branches and loops around it
    together: bool  # all units reach it alike, whatever their counts
    by_data: bool  # data decide how many trips a unit makes
    share: float
    live: Counter[int]  # words that stay in registers throughout, by axes
    recurrence: int  # operations from one trip's carried values to the next's
    body: Work

    @functools.cached_property
    def is_unrolled(self) -> bool:
        return can_unroll(self.op)

    @functools.cached_property
    def number(self) -> int:
        number: int = self.op.attrs["number"]
        return number


class Table:
    """The access table of one version of a nest. `body` is its root.

    By axis, `extents` is the units that are launched, and `active` those below the domain's upper
    end.
    """

    def __init__(self, function: Function, domain: Domain, sizes: Sizes) -> None:
        self.function, self.sizes, grid = function, sizes, function.grid
        self.dependence = Dependence(function)
        typical = (1 << 24, TYPICAL, 256)[min(len(domain.axes), 3) - 1]
        self.bounds = [interval(axis.extent, grid, sizes)[1] for axis in domain.axes]
        self.extents = [max(n, 1) if n < 1 << 30 or sizes else typical for n in self.bounds]
        tops = [max(interval(axis.high, grid, sizes)[1], 1) for axis in domain.axes]
        self.active = list(map(min, tops, self.extents))
        self._affine = Affine(32)
        self.edge_multiples = [axis.multiple or 1 for axis in domain.axes]
        self._ranges = SizedRanges(function, sizes, self.bounds)
        self._strides = Strides(function, self.dependence, self._ranges)
        self._hops: dict[Value, int] = {}
        self._computed = _computed(function)
        self._loops: list[Loop] = []
        for op in function.walk():
            hops = max((self._hops.get(arg, 0) for arg in op.args), default=0)
            self._hops.update(dict.fromkeys(op.results, hops + (op.name == "load")))
            if op.name == "loop":  # what came before it has arrived
                self._hops.update(dict.fromkeys(set(self._hops) & set(operands_within(op)), 0))
        self.loops: dict[int, Loop] = {}
        self.body = self.work(function.body.ops)

    def items(self, buffer: Buffer) -> int:
        """How many the buffer has, at most."""
        length = Slot("length", i32 if buffer.small else i64, buffer.argument or 0)
        size = self.sizes.get(length) if buffer.argument is not None else None
        return buffer.size or (max(size.most, 1) if size else 1 << 40)

    def work(self, ops: Sequence[Op], within: Loop | None = None) -> Work:
        found, groups = Work(), dict[Hashable, Access]()
        if within:
            self._loops.append(within)
        self._add(
            found, groups, ops, within.axes if within else 0, 1.0, not within or within.together
        )
        if within:
            self._loops.pop()
        found.accesses = [*groups.values()]
        for access in found.accesses:
            access.halo = _halo(access)
        return found

    def _add(
        self,
        work: Work,
        groups: dict[Hashable, Access],
        ops: Sequence[Op],
        axes: int,
        share: float,
        together: bool,
    ) -> None:
        for op in ops:
            depends = self.dependence.of_op(op)
            own = axes | depends & AXES
            work.operations += 1
            if "buffer" in op.attrs or not op.results or op.result in self._computed:
                work.copied[own | depends & MUTABLE] += 1
            if op.name == "if":
                work.instructions[own] += 2
                # Planes take both arms of a branch that data decide.
                part = (
                    share if depends & LOADED or not all(r.ops for r in op.regions) else share / 2
                )
                for arm in op.regions:
                    self._add(work, groups, arm.ops, own, part, together and not depends)
            elif op.name == "loop":
                work.loops.append(self._loop(op, own, share, together))
            elif "buffer" in op.attrs:
                self._access(op, groups, own, share)
            elif not op.results or op.result in self._computed:
                work.instructions[own] += _cost(op) * share  # type: ignore[assignment]

    def _loop(self, op: Op, axes: int, share: float, together: bool) -> Loop:
        (body,), count, dependence = op.regions, op.args[0], self.dependence
        most: int | None = self._ranges.of(count)[1]
        unmasked = choice.args[1] if (choice := count.made_by("select")) else count
        by_data = count is UNBOUNDED or bool(dependence.of(unmasked) & (LOADED | LOOPED))
        if by_data or (most or 0) >= 1 << 30:
            most = None
        usual = _WHILE_TRIPS if count is UNBOUNDED else _RAGGED_TRIPS if by_data else most
        trips: float = TYPICAL if usual is None else max(usual, 1)
        if dependence.variables(count) and not by_data:
            trips /= 2  # a triangle
        used = {x for x in operands_within(op) if x.type.is_float and 0 < x.id < body.opened}
        live: Counter[int] = Counter()
        for value in (*body.params[1:], *used.difference(op.args)):
            live[dependence.axes(value)] += max(value.type.itemsize // 4, 1)
        loop = Loop(
            op, dependence.trip[op], trips, most, self._affine.multiple(count), axes, together,
            by_data, share, live, _recurrence(op), Work(),
        )  # fmt: skip
        if by_data and count is not UNBOUNDED:
            loop.trips = self._ragged_trips(loop)
        self.loops[loop.number] = loop
        inner_together = together and not dependence.of_op(op) and not ends_early(op)
        self._loops.append(loop)
        groups: dict[Hashable, Access] = {}
        self._add(loop.body, groups, body.ops, axes, 1.0, inner_together)
        self._loops.pop()
        loop.body.accesses = [*groups.values()]
        for access in loop.body.accesses:
            access.halo = _halo(access)
        return loop

    def _ragged_trips(self, loop: Loop) -> float:
        """Ragged rows are taken to share out the tensor that they walk."""
        units = math.prod(n for a, n in enumerate(self.active) if loop.axes >> a & 1)
        walked = [
            self.items(op.buffer) / abs(stride)
            for op in loop.op.walk()
            if "buffer" in op.attrs and self.items(op.buffer) < 1 << 40
            if 0 < abs(stride := self._strides.of(op.args[0]).strides.get(loop.bit, 0)) < SCATTERED
        ]
        return max(min(walked) / units, 1) if walked else _RAGGED_TRIPS

    def _access(self, op: Op, groups: dict[Hashable, Access], axes: int, share: float) -> None:
        linear, form, size = (
            self._strides.of(op.args[0]),
            self._affine.of(op.args[0]),
            op.moved[0].type.itemsize,
        )
        strides = {variable: stride for variable, stride in linear.strides.items() if stride}
        exact, rest = {}, []
        for term, factor in form.terms:
            own = self._strides.of(term)
            if (
                own.constant == 0
                and [*own.strides.values()] == [1]
                and not (term.op and term.op.args)
            ):
                exact[next(iter(own.strides))] = factor
            else:
                rest.append((term, factor))
        for loop in self._loops:  # ragged rows lie one after another
            if loop.by_data and 0 < abs(step := strides.get(loop.bit, 0)) < SCATTERED:
                far = [v for v, stride in strides.items() if v & loop.axes and stride >= SCATTERED]
                strides.update(dict.fromkeys(far, loop.trips * step))
        multiple = min(self._affine.multiple_of(rest), max(op.buffer.alignment // size, 1))
        key = op.name, op.buffer, size, axes, tuple(sorted(strides.items()))
        masked = self.dependence.variables(op.args[1])
        offset = linear.constant - form.constant, form.constant
        if (access := groups.get(key)) is None:
            hops = self._hops[op.result] if op.name == "load" else 0
            items = self.items(op.buffer)
            access = groups[key] = Access(
                op, op.buffer, items, size, strides, exact, multiple, [], axes, 0, hops, share
            )
        if offset not in access.offsets or not op.is_steady_load:
            access.offsets.append(offset)
        access.multiple, access.masked = min(access.multiple, multiple), access.masked | masked
        if self.dependence.of(op.args[0]) & MUTABLE:
            access.hops = max(access.hops, 1)


def _computed(function: Function) -> set[Value]:
    """All values but the sums that only make addresses, which loads and stores mostly absorb."""
    found: set[Value] = set()
    for op in reversed(list(function.walk())):
        for region in op.regions:
            found.update(region.yields)
        linear = op.name in _LINEAR and op.result.type.is_integer
        if not linear or op.result in found:
            found.update(op.args["buffer" in op.attrs :], op.results)
    for region in function.regions():
        found.update(region.yields)
    return found


def _cost(op: Op) -> float:
    if op.name in _FREE:
        return 0
    types = [value.type for value in (*op.args, *op.results)]
    cost = _SLOW.get(op.name) or own_work(op)
    if op.name in ("floordiv", "mod") and not op.args[1].id:
        cost = 4
    return cost * (4 if cost > 1 else 2) if f64 in types else 0.5 if op.name == "select" else cost


def _recurrence(loop: Op) -> int:
    (body,) = loop.regions
    carried = depending_on(body.walk(), body.params[1:])
    depth: dict[Value, float] = defaultdict(float)
    for op in body.walk():
        if not carried.isdisjoint(op.results):
            own = _cost(op) if is_pure(op) else 8
            depth.update(dict.fromkeys(op.results, own + max(depth[x] for x in op.args)))
    return round(max(depth[value] for value in body.yields))


def _halo(access: Access) -> dict[int, float]:
    """How far the accesses reach beyond one another, in steps of each variable."""
    places = [far + near for far, near in access.offsets]
    places, halo = [place - places[0] for place in places], {}
    for variable, stride in sorted(access.strides.items(), key=lambda item: -abs(item[1])):
        whole = len(places) * abs(stride) > 1 and min(places) >= 0 and max(places) < abs(stride)
        steps = [0 if whole else round(place / stride) for place in places]
        places = [place - step * stride for place, step in zip(places, steps, strict=True)]
        halo[variable] = max(steps) - min(steps)
    return halo | {0: max(places) - min(places)}
