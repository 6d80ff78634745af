"""What a tape needs of one compiled kernel: what depends on what, what to save, and adjoints."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

from cubepy.analysis.uses import count_uses
from cubepy.autodiff.activity import Cell, Flow, Node
from cubepy.autodiff.derived import Derived, Extra, Leaves, Part
from cubepy.autodiff.liveness import prune
from cubepy.autodiff.logs import LOG, Layout, LogReader, LogWriter
from cubepy.autodiff.marks import strip_marks
from cubepy.autodiff.preparation import prepared, sums_as_atomics
from cubepy.autodiff.reverse import Reverse
from cubepy.autodiff.shadows import clear, shadow_of
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.target import Target

Parts = frozenset[Part]
_LOG = Extra("log"), Extra("reached")


class _Draft(NamedTuple):
    function: Function
    extras: tuple[Extra, ...]


class Differentiable:
    """It saves enough for any gradient, since a tape learns only later which are wanted."""

    def __init__(
        self,
        function: Function,
        arguments: Leaves,
        target: Target,
        compiling: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Whatever it derives later, it derives inside `compiling()`."""
        self.arguments, self._compiling = arguments, compiling
        self._written, self._is_guarded = prepared(function, target)
        self._summed = self._function = sums_as_atomics(self._written)
        self._flow = Flow(self._function)
        self.reads, self.writes = _parts(self._flow.reads), _parts(self._flow.writes)
        self.varied, self.useful = functools.cache(self._varied), functools.cache(self._useful)
        self.adjoint = functools.cache(self._adjoint)
        uses, ops = count_uses(self._function), self._function.walk()
        self.racing_atomic = next((x for x in ops if x.name == "atomic" and _races(x, uses)), None)
        self.layout: Layout | None = None
        survey = self._survey()
        sites: set[int] = set()
        while found := {op.attrs["site"] for op in survey.function.walk() if op.name == "unlogged"}:
            assert sites.isdisjoint(found)
            sites |= found
            self.layout = Layout(self._summed, sites, len(arguments))
            self.layout.log.invariant = True
            self._function = LogReader(self._summed, self.layout).run()
            self._flow = Flow(self._function)
            survey = self._survey()
        bound = {buffer.argument or 0 for buffer in survey.function.buffers_in("global")}
        # The tensors that an adjoint may read: as they were before the launch, and after it.
        self.saved = sorted(position for position in bound if position < len(arguments))
        self.finals = [x.part.position for x in survey.extras if x.role == "final" and x.part]

    @functools.cached_property
    def logging(self) -> Derived:
        """The kernel to launch in the place of the original, if there is a `layout`."""
        assert self.layout
        layout = Layout(self._written, self.layout.sites, len(self.arguments))
        with self._compiling():
            function = strip_marks(LogWriter(self._written, layout).run())
        return Derived(function, self.arguments, _LOG, self._is_guarded)

    def _cells(self, parts: Parts) -> list[Cell]:
        cells = dict.fromkeys([*self._flow.reads, *self._flow.writes])
        return [cell for cell in cells if not parts.isdisjoint(_parts([cell]))]

    def _varied(self, sources: Parts) -> Parts:
        """What the launch writes that depends on these."""
        return _parts(self._flow.varied(self._cells(sources))) & self.writes

    def _useful(self, targets: Parts) -> Parts:
        """What these depend on."""
        return _parts(self._flow.useful(self._cells(targets)))

    def _survey(self) -> _Draft:
        flow, cells = self._flow, self._cells(self.reads | self.writes)
        floats = [cell for cell in cells if cell.type.is_float]
        active = flow.varied(floats) & flow.useful(x for x in floats if x in flow.writes)
        return self._draft({node for node in active if node.type.is_float})

    def _adjoint(self, sources: Parts, targets: Parts) -> Derived:
        """Raises `GradientError` if a gradient would flow through what has no derivative."""
        with self._compiling():
            draft = self._draft(self._flow.active(self._cells(sources), self._cells(targets)))
            function = strip_marks(draft.function)
        name = f"{function.name}_adjoint"
        function = dataclasses.replace(function, name=name, reassociate=True)
        return Derived(function, self.arguments, draft.extras, self._is_guarded)

    def _draft(self, active: set[Node]) -> _Draft:
        function, flow, extras = self._function, self._flow, list(_LOG if self.layout else ())
        cells = [x for x in dict.fromkeys([*flow.reads, *flow.writes]) if x in active]
        shadows = {cell: shadow_of(cell) for cell in cells if cell.type.is_float}
        finals = {}
        for cell, shadow in shadows.items():
            for part in _parts([cell]):
                shadow.argument = len(self.arguments) + len(extras)
                extras.append(Extra("shadow", part))
                if any(op.attrs.get("kind") in ("min", "max") for op in flow.writes.get(cell, ())):
                    position = len(self.arguments) + len(extras)
                    finals[cell] = dataclasses.replace(cell.buffer, argument=position)
                    extras.append(Extra("final", part))
        b = Builder()
        clear(b, function.grid, shadows.values())
        Reverse(function, b, active, shadows, finals).region(function.body, [], [])
        return _Draft(prune(dataclasses.replace(function, body=b.region)), tuple(extras))


def _races(atomic: Op, uses: Container[Value]) -> bool:
    """Whether a second launch from the same tensors may do something else."""
    return atomic.buffer.space != "local" and atomic.result in uses


def _parts(nodes: Iterable[Node]) -> Parts:
    """Of the kernel's own tensors."""
    cells = (node for node in nodes if isinstance(node, Cell) and node.buffer.name != LOG)
    return frozenset(
        Part(x.buffer.argument, x.type) for x in cells if x.buffer.argument is not None
    )
