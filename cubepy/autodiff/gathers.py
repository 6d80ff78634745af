"""Transposes an adjoint's scatter into a gather, which needs no atomics.

    for each unit (i, j):                           for each item (i, k) of d_a:
        for k:                              ->          for j:
            atomic add @d_a, (i, k), term                   total += term
                                                        d_a[i, k] += total

Each coordinate of the item is an equation in the access's variables. Those that it determines are
solved for, and the rest become loops. The terms are then recomputed from the original code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from cubepy.analysis.expressions import build, expression_of
from cubepy.analysis.polynomials import Polynomial
from cubepy.autodiff.accesses import Access, Box, NotLinear, Numbers, as_expression
from cubepy.autodiff.replay import Replay
from cubepy.autodiff.rules import total
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import Expression, evaluate, term
from cubepy.ir.facts import Slot, TensorArgument
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Region, Value, const, undefined
from cubepy.ir.types import DType, i32, i64
from cubepy.transforms.positions import logical_position

Values = list[Value]
# Loads a value for the unit at some position, if the main kernel has saved it.
Saved = Callable[[Builder, Value, Callable[[int], Value]], Value | None]
_MOST_COMPONENTS = 16  # that one unit adds up
_MOST_WASTE = 8  # how many times more trips than the scatter a gather may make


class Step(NamedTuple):
    """How to solve one axis: some variables are looped over, and the rest are its digits."""

    axis: int
    looped: tuple[Value, ...]
    digits: tuple[
        tuple[Value, bool], ...
    ]  # from the most significant; whether its step is negative
    is_total: bool  # every coordinate has a solution


Steps = tuple[Step, ...]


class Scatter:
    """All the sums into one tensor's shadow.

    Sums at `3 * j`, `3 * j + 1` and `3 * j + 2` are *components* of one item, and share a unit.
    """

    def __init__(self, accesses: list[Access], tensor: TensorArgument, axes: Sequence[Value]):
        """Raises `NotLinear` if an index cannot be taken apart by axis."""
        self.accesses, self.tensor, self._positions = accesses, tensor, axes
        facts, position = tensor.facts, tensor.position
        if not (isinstance(facts.item, DType) and facts.item.is_float and facts.ndim):
            raise NotLinear
        last = facts.ndim - 1
        self._unit = last - 1 if facts.by_columns else last if facts.unit_stride else None
        kind = "length" if tensor.flat else "shape"
        self.shape: list[Expression] = [Slot(kind, i32, position, n) for n in range(facts.ndim)]
        self.coordinates = list(map(self._by_axis, accesses))
        self.width = self._width()
        self.components = [each[-1].get((), 0) % self.width for each in self.coordinates]
        for each, component in zip(self.coordinates, self.components, strict=True):
            shifted = each[-1] | {(): each[-1].get((), 0) - component}
            each[-1] = {m: c // self.width for m, c in shifted.items() if c}
        self.shape[-1] = term("floordiv", self.shape[-1], self.width)

    def _by_axis(self, access: Access) -> list[Polynomial]:
        found: list[Polynomial] = [{} for _ in self.shape]
        for monomial, coefficient in access.place.items():
            strides = [x for x in monomial if self._axis_of(x) is not None]
            axis = self._axis_of(strides[0]) if strides else self._unit
            if len(strides) > 1 or axis is None:
                raise NotLinear
            found[axis][tuple(x for x in monomial if x not in strides)] = coefficient
        return found

    def _axis_of(self, atom: Value) -> int | None:
        slot = op.attrs["slot"] if (op := atom.made_by("param")) else None
        is_stride = slot and (slot.kind, slot.position) == ("stride", self.tensor.position)
        return slot.axis if slot and is_stride else None

    def _width(self) -> int:
        offsets = {each[-1].get((), 0) for each in self.coordinates}
        factors = [c for each in self.coordinates for m, c in each[-1].items() if m]
        width = math.gcd(*factors) or max(offsets) + 1
        is_full = 0 < width <= _MOST_COMPONENTS and len({x % width for x in offsets}) == width
        return width if is_full else 1

    def plan(self, numbers: Numbers) -> tuple[Steps, ...] | None:
        """The steps for each access, or None if the scatter should stay as it is."""
        shape = [evaluate(size, numbers) for size in self.shape]
        kind = "length" if self.tensor.flat else "shape"
        if numbers(Slot(kind, i32, self.tensor.position, len(shape) - 1)) % self.width:
            return None
        try:
            boxes = [
                [Box.of(access, numbers, coordinate) for coordinate in each]
                for access, each in zip(self.accesses, self.coordinates, strict=True)
            ]
        except NotLinear:
            return None
        if not any(step for each in boxes for box in each for step in box.steps.values()):
            return None  # the scheduler turns sums into a few items into reductions
        plans = tuple(_steps(each, shape) for each in boxes)
        before = after = 0
        for steps, (box, *_) in zip(plans, boxes, strict=True):
            solved = {variable for step in steps for variable, _ in step.digits}
            before += math.prod(box.sizes[x] for x in box.steps)
            after += math.prod([*shape, *(box.sizes[x] for x in box.steps if x not in solved)])
        return plans if after <= _MOST_WASTE * before and self._is_shared(plans, boxes) else None

    def _is_shared(self, plans: Sequence[Sequence[Step]], boxes: list[list[Box]]) -> bool:
        """Whether two units may add to one item. This only decides if a gather is worth making."""
        places = set[Hashable]()
        for access, steps, each in zip(self.accesses, plans, boxes, strict=True):
            of_units = [x for x in self._positions if x in access.ranges]
            for variable in of_units:
                of_units += access.splits.get(variable, ())[:2]
            own = [x for x in of_units if x not in access.splits and each[0].sizes[x] > 1]
            axes = {x: step for step in steps for x, _ in step.digits}
            if any(x not in axes or axes[x].looped for x in own):
                return True
            places.add(tuple((axes[x].axis, each[axes[x].axis].offset, x) for x in own))
        return len(places) > 1

    def extent(self, numbers: Numbers) -> tuple[int, ...]:
        """Of the gather's launch."""
        *outer, y, x = 1, 1, *(evaluate(size, numbers) for size in self.shape)
        return x, y, math.prod(outer)


def _steps(boxes: list[Box], shape: list[int]) -> Steps:
    known: set[Value] = set()
    remaining, found = dict(enumerate(boxes)), []

    def unknown(axis: int) -> list[Value]:
        return [x for x, step in boxes[axis].steps.items() if step and x not in known]

    while remaining:
        box = remaining.pop(axis := min(remaining, key=lambda n: len(unknown(n))))
        digits, looped = sorted(unknown(axis), key=lambda x: (abs(box.steps[x]), box.sizes[x])), []
        known.update(digits)
        while not _is_positional(box, digits):
            looped.append(min(digits, key=box.sizes.__getitem__))
            digits.remove(looped[-1])
        signed = tuple((x, box.steps[x] < 0) for x in digits[::-1])
        found.append(Step(axis, (*looped,), signed, _covered(box, digits) >= shape[axis]))
    return tuple(found)


def _covered(box: Box, digits: list[Value]) -> int:
    """How many coordinates from 0 on these digits alone reach, with no gap."""
    reach, others = 1, (step for x, step in box.steps.items() if x not in digits)
    for variable in digits:
        if box.steps[variable] != reach:
            return 0
        reach *= box.sizes[variable]
    return 0 if box.offset or any(others) else reach


def _is_positional(box: Box, digits: list[Value]) -> bool:
    """Whether each step is greater than all that the smaller ones can add up to."""
    reach = 0
    for variable in digits:
        if abs(box.steps[variable]) <= reach:
            return False
        reach += abs(box.steps[variable]) * (box.sizes[variable] - 1)
    return True


class Transposed(NamedTuple):
    scatter: Scatter
    plans: tuple[Steps, ...]  # for each of its accesses
    is_first: bool  # it overwrites the shadow


def gather(
    function: Function, targets: Sequence[Transposed], positions: Sequence[Value], saved: Saved
) -> Region:
    """The body of a gather for some shadows of one shape, which share their loops if they can.

    Its own positions are of the kind `item`, until it is specialised.
    """
    b, shape = Builder(), targets[0].scatter.shape
    x, y, rest = (b.op("position", kind="item", axis=axis) for axis in range(3))
    item = [x, y]
    for size in shape[1:-2][::-1]:
        item.append(b.op("mod", rest, build(b, size)))
        rest = b.op("floordiv", rest, build(b, size))
    item = [*item, rest][: len(shape)][::-1]
    totals: Values = []
    groups: dict[tuple[Any, ...], _Terms] = {}
    for scatter, plans, _ in targets:
        each = zip(scatter.accesses, scatter.coordinates, scatter.components, plans, strict=True)
        for access, coordinates, component, steps in each:
            equations = tuple(frozenset(coordinate.items()) for coordinate in coordinates)
            key = access.path, equations, tuple(access.splits.items()), steps
            if key not in groups:
                groups[key] = _Terms(b, function, access, coordinates, positions, item, saved)
            groups[key].sums.append((access.op, len(totals) + component))
        totals += [const(scatter.accesses[0].op.result.type, 0)] * scatter.width
    for (*_, steps), terms in groups.items():
        b.location = terms.access.op.location
        totals = terms.solve(steps, totals)
    for scatter, _, is_first in targets:
        own, totals = totals[: scatter.width], totals[scatter.width :]
        _store(b, scatter, scatter.accesses[0].op.buffer, item, own, is_first)
    return b.region


def _store(
    b: Builder, scatter: Scatter, shadow: Buffer, item: Values, totals: Values, is_first: bool
) -> None:
    tensor, indexes = scatter.tensor, []
    for component in range(scatter.width):
        index: Value = const(i64, 0)
        last = b.op("add", b.op("mul", item[-1], scatter.width), component)
        for axis, coordinate in enumerate([*item[:-1], last]):
            is_unit = tensor.flat or axis == scatter._unit
            stride = 1 if is_unit else _stride(scatter, axis)
            index = b.op("add", index, b.op("mul", coordinate, build(b, stride)))
        indexes.append(index)
    if not is_first:
        olds = [b.load(shadow, totals[0].type, index) for index in indexes]
        totals = [b.op("add", *pair) for pair in zip(olds, totals, strict=True)]
    for index, value in zip(indexes, totals, strict=True):
        b.store(shadow, index, value)


def _stride(scatter: Scatter, axis: int) -> Slot:
    """As the original kernel has it, with what is known of its factors."""
    atoms = (x for access in scatter.accesses for monomial in access.place for x in monomial)
    known = (x.op.attrs["slot"] for x in atoms if x.op and scatter._axis_of(x) == axis)
    return next(known, Slot("stride", i32, scatter.tensor.position, axis))


class _Terms(Replay):
    """Adds up the terms that some accesses of one region give to one item."""

    def __init__(
        self,
        b: Builder,
        function: Function,
        access: Access,
        coordinates: list[Polynomial],
        positions: Sequence[Value],
        item: Values,
        saved: Saved,
    ) -> None:
        super().__init__(function, b)
        self.access, self.coordinates = access, coordinates
        self.sums: list[tuple[Op, int]] = []  # each with the number of its total
        self.positions, self.item, self.saved = positions, item, saved
        self.known: dict[Value, Value] = {}

    def _number(self, variable: Value | None, coordinate: Polynomial) -> Value:
        return build(self.b, as_expression(self.access.coefficient(variable, coordinate)))

    def _size(self, variable: Value) -> Value:
        return build(self.b, self.access.ranges[variable])

    def _looping(
        self, variables: Sequence[Value], totals: Values, inside: Callable[[Values], Values]
    ) -> Values:
        if not variables:
            return inside(totals)

        def trip(number: Value, carried: Values) -> Values:
            self.known[variables[0]] = number
            return [TRUE, *self._looping(variables[1:], carried, inside)]

        return self.b.loop(self._size(variables[0]), totals, trip)

    def solve(self, steps: Sequence[Step], totals: Values) -> Values:
        if steps:
            return self._looping(steps[0].looped, totals, functools.partial(self._axis, steps))
        free = [x for x in self.access.variables[::-1] if x not in self.known]
        return self._looping(free, totals, self._whole_variables)

    def _axis(self, steps: Sequence[Step], totals: Values) -> Values:
        b, (axis, _, digits, is_total) = self.b, steps[0]
        coordinate, conditions = self.coordinates[axis], []
        rest = b.op("sub", self.item[axis], self._number(None, coordinate))
        for variable, value in self.known.items():
            rest = b.op("sub", rest, b.op("mul", value, self._number(variable, coordinate)))
        for variable, is_negative in digits:  # such a one is counted from its end
            if is_negative:
                last = b.op("sub", self._size(variable), 1)
                rest = b.op("sub", rest, b.op("mul", last, self._number(variable, coordinate)))
        conditions.append(b.op("le", 0, rest))
        for variable, is_negative in digits:
            step, size = self._number(variable, coordinate), self._size(variable)
            step = b.op("neg", step) if is_negative else step
            digit, rest = b.op("floordiv", rest, step), b.op("mod", rest, step)
            conditions.append(b.op("lt", digit, size))
            self.known[variable] = (
                b.op("sub", b.op("sub", size, 1), digit) if is_negative else digit
            )
        conditions = [] if is_total else [*conditions, b.op("eq", rest, 0)]
        return b.if_(b.all(conditions), lambda: self.solve(steps[1:], totals), lambda: totals)

    def _whole_variables(self, totals: Values) -> Values:
        b, conditions = self.b, []
        for variable in reversed(self.access.ranges):
            if split := self.access.splits.get(variable):
                divisor = build(b, expression_of(split.divisor) or 0)
                before = b.op("mul", self.known[split.quotient], divisor)
                self.known[variable] = b.op("add", before, self.known[split.remainder])
                conditions.append(b.op("lt", self.known[variable], self._size(variable)))
        return b.if_(b.all(conditions), lambda: self._along_path(0, totals), lambda: totals)

    def _along_path(self, depth: int, totals: Values) -> Values:
        b, path = self.b, self.access.path
        ops = path[depth - 1][1].ops if depth else self.function.body.ops
        if depth == len(path):
            self.ops(ops)
            totals = list(totals)
            for op, component in self.sums:
                totals[component] = total(b, totals[component], self.get(op.args[2]))
            return totals
        op, region = path[depth]
        self.ops(ops[: ops.index(op)])
        if op.name == "if":
            condition = self.get(op.args[0])
            condition = condition if region is op.regions[0] else b.op("not", condition)
            return b.if_(condition, lambda: self._along_path(depth + 1, totals), lambda: totals)
        trip, *carried = region.params
        self.values[trip] = b.cast(self.known[trip], trip.type)
        self.values.update({x: undefined(x.type) for x in carried})
        return self._along_path(depth + 1, totals)

    def visit(self, op: Op) -> Sequence[Value]:
        parts: Mapping[Value, Value] = self.access.parts
        if len(op.results) == 1 and op.result in parts:
            return [self.b.cast(self.known[parts[op.result]], op.result.type)]
        absolute = [self.known.get(x) or const(i64, 0) for x in self.positions]
        if op.name == "position":
            return [logical_position(self.b, self.function.grid, op, absolute)]
        pairs = zip(op.results, super().visit(op), strict=True)
        return [self.saved(self.b, old, absolute.__getitem__) or new for old, new in pairs]
