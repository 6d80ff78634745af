"""A kernel as a loop nest: a box of units, and the code of one of them in normal form."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from cubepy.analysis.dependence import Dependence
from cubepy.ir.expressions import Expression
from cubepy.ir.facts import Argument, Slot
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.notes import Declined
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.schedules import Size
from cubepy.ir.types import i32, i64
from cubepy.schedule.nests.borders import Borders, expose_clamps
from cubepy.schedule.nests.domain import Domain, find_domain
from cubepy.schedule.nests.normal_form import diagonal_guard, normalise
from cubepy.schedule.nests.speculation import speculate_loads
from cubepy.schedule.nests.split import split_axes
from cubepy.schedule.nests.units import check_units_can_be_jammed
from cubepy.transforms.clipped_loops import unclip_loops
from cubepy.transforms.counted_loops import count_loops
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import used_axes
from cubepy.transforms.refine import refine
from cubepy.transforms.slice_bounds import unclamp_slices
from cubepy.transforms.versioning import Guess, Precondition

Assumed = tuple[tuple[Slot, Size], ...]


class Version:
    """A unit's code, for the cubes that pass the `precondition`."""

    def __init__(self, function: Function, precondition: Precondition, nest: Nest) -> None:
        self.precondition, self.guarded = precondition, precondition.cleaned(function)
        # The axes along which the cubes at either end fail the test.
        self.borders = (
            Dependence(function).axes(*precondition.guesses) if precondition.guesses else 0
        )
        self.guard = diagonal_guard(self.guarded)
        self.function = normalise(self.guarded, nest.compact, nest.byte_dots)


class Nest:
    """A domain of units, and the two versions of one unit's code: `masked` and `interior`."""

    compact = byte_dots = False  # see `normalise`

    def __init__(
        self, units: Function, domain: Domain, inside: Function, arguments: tuple[Argument, ...]
    ) -> None:
        """`units` is the kernel as `independent_units` gives it, and `inside` less its guards."""
        self.units, self.domain, self.arguments = units, domain, arguments
        self._inside = inside

    @classmethod
    def of(cls, units: Function, assumed: Assumed, arguments: tuple[Argument, ...]) -> Nest:
        check_units_can_be_jammed(units)
        known = dict(assumed)
        if known:
            units = refine(_Specialiser(units, known).run())
        dtype, axes = i32 if units.grid.small else i64, range(used_axes(units.grid)[-1] + 1)
        extents = [_as_known(Slot("extent", dtype, axis=axis), known) for axis in axes]
        domain, inside = find_domain(units, extents)
        if not any(op.name in ("position", "atomic", "loop") for op in inside.walk()):
            raise Declined("every unit that does anything does the same")
        return cls(units, domain, inside, arguments)

    def split(self) -> Nest | None:
        """The same, with an axis for each part of the positions that the kernel takes apart."""
        found = split_axes(self.domain, self._inside)
        return found and type(self)(self.units, found[0], refine(found[1]), self.arguments)

    @functools.cached_property
    def _counted_and_masked(self) -> tuple[Function, Version]:
        """Loops stay as written if to count them would take assumptions that cannot be tested."""

        def masked(function: Function) -> tuple[Function, Version]:
            speculated = speculate_loads(function, self.arguments)
            return function, Version(speculated, self._precondition(speculated), self)

        if _has_loops(self._inside):
            with contextlib.suppress(Declined):
                return masked(count_loops(unclip_loops(unclamp_slices(self._inside))))
        return masked(self._inside)

    @property
    def _counted(self) -> Function:
        return self._counted_and_masked[0]

    @property
    def masked(self) -> Version:
        """For any cube: only checks are tested ahead."""
        return self._counted_and_masked[1]

    @functools.cached_property
    def interior(self) -> Version:
        """For cubes away from the borders, in which guards pass and clamps do nothing."""
        function = expose_clamps(self._counted)
        borders = Borders(function)
        if not any(
            borders.guess(op) is not None for op in function.walk() if op.name in ("if", "select")
        ):
            return self.masked
        precondition = self._precondition(function, guess=borders.guess)
        return Version(function, precondition, self) if precondition.guesses else self.masked

    def _precondition(self, function: Function, guess: Guess = lambda op: None) -> Precondition:
        axes = range(len(self.domain.axes))
        return Precondition(function.grid, function.body.ops, axes, guess, even_loops=True)


class ByteDotNest(Nest):
    byte_dots = True


def _has_loops(function: Function) -> bool:
    return any(op.name == "loop" for op in function.walk())


def _as_known(slot: Slot, known: dict[Slot, Size]) -> Expression:
    if (size := known.get(slot.number)) is None:
        return slot
    if size.least == size.most:
        return size.least
    return slot._replace(multiple=max(slot.multiple, size.multiple))


class _Specialiser(Rewriter):
    """Compiles for what is known of a launch's number: its value, a factor, or its range."""

    def __init__(self, function: Function, known: dict[Slot, Size]) -> None:
        super().__init__(function)
        self.known = known

    def run(self) -> Function:
        return remove_dead_code(super().run())

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "param" or op.attrs["slot"].number not in self.known:
            return self.copy(op)
        b, slot, dtype = self.b, op.attrs["slot"], op.result.type
        found = _as_known(slot, self.known)
        if not isinstance(found, Slot):
            return [const(dtype, found)]
        if slot.kind != "scalar":
            return [b.param(found)]
        # It changes nothing, but shows the range.
        return [b.cast(b.op("max", b.cast(b.param(found), i32), 0), dtype)]
