"""The variables in which one kernel's integers are expressed: positions, arguments and the rest."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from cubepy.analysis.intervals import Interval, unwrapped, whole
from cubepy.analysis.races.inequalities import Polynomial, Variable
from cubepy.analysis.ranges import Ranges
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.types import i64
from cubepy.ir.updates import Quantity
from cubepy.support.arithmetic import ceil_div

# A rank is an age, then a serial number. The host's numbers are the oldest, then the positions, and
# then the values in the order of the program, each followed by the functions of it.
_SERIAL_BITS = 24
_AGE_OF_NUMBERS, _AGE_OF_POSITIONS, _AGE_OF_VALUES = range(3)
ZERO, ONE = Polynomial(), Polynomial.of(1)


class Step(NamedTuple):
    """One step on the way from a function's body to an operation."""

    region: Region
    place: int  # of the next operation on the way, among the region's

    @property
    def op(self) -> Op:
        return self.region.ops[self.place]


Path = tuple[Step, ...]


def paths(region: Region, outer: Path = ()) -> Iterable[Path]:
    """To every operation that has a buffer."""
    for place, op in enumerate(region.ops):
        if "buffer" in op.attrs:
            yield (*outer, Step(region, place))
        for inner in op.regions:
            yield from paths(inner, (*outer, Step(region, place)))


def expression(polynomial: Polynomial) -> Quantity:
    """For the host, which must know all its variables."""
    terms = []
    for monomial, coefficient in sorted(polynomial.terms.items()):
        factors = [variable.expression for variable in monomial]
        factors += [coefficient] * (coefficient != 1 or not monomial)
        terms.append(functools.reduce(lambda a, b: ("mul", a, b), factors))
    return functools.reduce(lambda a, b: ("add", a, b), terms) if terms else 0


class Symbols:
    """Equal keys give one variable, so that two accesses can be compared."""

    def __init__(self, function: Function, plane: int | None) -> None:
        self.function, self.grid, self.plane = function, function.grid, plane
        self.facts: list[Polynomial] = []  # about positions; each is at least 0
        self.definitions: list[Polynomial] = []  # each is 0
        self.scopes: dict[Variable, str] = {}  # a position is the same throughout a unit or a cube
        self.values: dict[Variable, Value] = {}  # for each variable that stands for one
        self.operands: dict[Variable, set[Variable]] = {}  # for each that is a function of others
        self._variables: dict[Hashable, Variable] = {}
        self._twins: dict[Variable, Variable] = {}
        self._serials = itertools.count(2, 2)  # the odd ones are for twins
        self.positions: dict[tuple[str, int | None], Polynomial] = {}
        for axis in range(3):
            self._define_axis(axis)
        self._define_linear_positions()

    @functools.cached_property
    def _ranges(self) -> Ranges:
        return Ranges(self.function)

    def _new(self, age: int, bounds: Interval, known: Quantity = None) -> Variable:
        return Variable(age << _SERIAL_BITS | next(self._serials), bounds, known)

    def number(self, slot: Slot, bounds: Interval) -> Polynomial:
        slot = Slot(slot.kind, i64, slot.position, slot.axis)
        if slot not in self._variables:
            self._variables[slot] = self._new(_AGE_OF_NUMBERS, bounds, slot)
        return Polynomial.of(self._variables[slot])

    def parameter(self, op: Op) -> Polynomial:
        return self.number(op.attrs["slot"], unwrapped(op, (), self.grid) or whole(op.result.type))

    def unknown(self, value: Value, bounds: Interval | None = None) -> Polynomial:
        """A variable for a value, of which nothing is known but its range."""
        if (variable := self._variables.get(value)) is None:
            is_loaded = value.made_by("load") is not None  # which spares the range analysis
            bounds = bounds or (whole(value.type) if is_loaded else self._ranges.of(value))
            variable = self._variables[value] = self._new(_AGE_OF_VALUES + value.id, bounds)
            self.values[variable] = value
        return Polynomial.of(variable)

    def applied(self, name: str, bounds: Interval, *operands: Polynomial) -> Polynomial:
        """A variable for a function of the operands. The bounds must follow from theirs."""
        if (variable := self._variables.get(key := (name, *operands))) is None:
            inputs = {x for operand in operands for x in operand.variables}
            is_known = all(operand.is_known_to_host for operand in operands)
            known = (name, *map(expression, operands)) if is_known else None
            age = _AGE_OF_NUMBERS if is_known else max(max(inputs) >> _SERIAL_BITS, _AGE_OF_VALUES)
            variable = self._variables[key] = self._new(age, bounds, known)
            self.operands[variable] = inputs
        return Polynomial.of(variable)

    def twin(self, variable: Variable) -> Variable:
        """The same variable in a second unit."""
        return self._twins.setdefault(variable, Variable(variable + 1, variable.bounds))

    def _position(self, scope: str, size: int) -> Polynomial:
        if size == 1:
            return ZERO
        self.scopes[variable := self._new(_AGE_OF_POSITIONS, (0, size - 1))] = scope
        return Polynomial.of(variable)

    def choice(self, options: int) -> Polynomial:
        """A new variable below `options`, which each execution chooses for itself."""
        return self._position("unit", options)

    def _define_axis(self, axis: int) -> None:
        grid, dim = self.grid, self.grid.dim[axis]
        cubes = grid.most_cubes if axis < grid.rank else 1
        count = self.number(Slot("count", i64, axis=axis), (1, cubes)) if cubes > 1 else ONE
        cube, unit = self._position("cube", cubes), self._position("unit", dim)
        absolute, extent = cube * dim + unit, count * dim
        if cube and unit:
            absolute = self._position("unit", cubes * dim)
            self.definitions.append(absolute - cube * dim - unit)
        if grid.exact and unit:
            extent = self.number(Slot("extent", i64, axis=axis), (1, cubes * dim))
            self.facts.append(count * dim - extent)
        self.facts += [count - 1 - cube, extent - 1 - absolute]
        found = {"count": count, "cube": cube, "unit": unit, "absolute": absolute, "extent": extent}
        self.positions.update({(kind, axis): value for kind, value in found.items()})

    def _along(self, kind: str) -> list[Polynomial]:
        return [self.positions[kind, axis] for axis in range(3)]

    def _define_linear_positions(self) -> None:
        grid = self.grid
        count = self.positions["count", None] = math.prod(self._along("count"), start=ONE)
        for kind, sizes, most in (
            ("cube", self._along("count"), grid.most_cubes),
            ("unit", [*map(Polynomial.of, grid.dim)], grid.units),
            ("absolute", self._along("extent"), grid.most_units),
        ):
            x, y, z = self._along(kind)
            linear = (z * sizes[1] + y) * sizes[0] + x
            if y or z:
                position = self._position("cube" if kind == "cube" else "unit", most)
                self.definitions.append(position - linear)
                self.facts.append(math.prod(sizes, start=ONE) - 1 - position)
                self.facts += [count * grid.units - 1 - position] * (kind == "absolute")
                linear = position
            self.positions[kind, None] = linear

    def position(self, op: Op) -> Polynomial:
        kind = op.attrs["kind"]
        if kind == "plane_dim":
            return Polynomial.of(self.plane) if self.plane else self.unknown(op.result)
        if kind in ("lane", "plane") and (kind, None) not in self.positions:
            self._define_planes()
        return self.positions[kind, op.attrs.get("axis")]

    def _define_planes(self) -> None:
        units, width = self.grid.units, self.plane
        # Where the driver chooses the width, it also chooses which units make up a plane.
        lane = self._position("unit", min(units, width or units))
        plane = self._position("unit", ceil_div(units, width or 1))
        self.positions.update({("lane", None): lane, ("plane", None): plane})
        if width:
            self.definitions.append(self.positions["unit", None] - plane * width - lane)

    def with_absolute_positions(self, polynomial: Polynomial) -> Polynomial:
        """`CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X` as one variable, which guards then bound."""
        for axis, dim in enumerate(self.grid.dim):
            cube, unit = self.positions["cube", axis], self.positions["unit", axis]
            if cube and unit and cube.variables | unit.variables <= polynomial.variables:
                factor = polynomial.coefficient(*unit.variables)
                if polynomial.coefficient(*cube.variables) == factor * dim:
                    polynomial += factor * (self.positions["absolute", axis] - cube * dim - unit)
        return polynomial
