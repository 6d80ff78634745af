"""What a tape needs of one compiled kernel: what depends on what, what to save, and adjoints."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

from cubepy.analysis.uses import count_uses
from cubepy.autodiff.accesses import Access, Accesses, ByNumbers, Numbers, footprint
from cubepy.autodiff.activity import Cell, Flow, Node
from cubepy.autodiff.derived import Derived, Extra, Leaves, Part
from cubepy.autodiff.fusion import fuse_loops
from cubepy.autodiff.limits import expand_limits
from cubepy.autodiff.liveness import prune
from cubepy.autodiff.logs import LOG, Layout, LogReader, LogWriter
from cubepy.autodiff.marks import strip_marks
from cubepy.autodiff.plans import Plan, Planner
from cubepy.autodiff.preparation import prepared, sums_as_atomics
from cubepy.autodiff.reverse import Reverse
from cubepy.autodiff.shadows import clear, shadow_of
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Buffer, Function
from cubepy.ir.ops import Effect, effects
from cubepy.ir.target import Target

Parts = frozenset[Part]
_NONE = Parts()
_LOG = Extra("log"), Extra("reached")
_KEPT_QUESTIONS = 256


class Question(NamedTuple):
    """All that the adjoint of one launch depends on, besides its numbers."""

    sources: Parts  # what is varied once the launch has run
    targets: Parts  # what the launch writes that is useful
    stale: Parts  # what was varied before, so that an overwritten item's cotangent must be zeroed
    sizes: tuple[tuple[Part, int], ...]  # of the parts that fill a storage, and share it with none
    new: Parts  # those whose shadows are still zero
    distinct: frozenset[int]  # the positions of the tensors that do not repeat their items


class Answer(NamedTuple):
    plan: Plan
    erased: Parts  # all their items were overwritten, so their shadows are to be dropped


class _Draft(NamedTuple):
    function: Function
    extras: tuple[Extra, ...]
    shadows: dict[Cell, Buffer]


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
        self._function = summed = sums_as_atomics(self._written)
        self._flow = Flow(summed)
        self.reads, self.writes = _parts(self._flow.reads), _parts(self._flow.writes)
        # After this, a second launch from the same tensors may do something else.
        uses, atomics = count_uses(summed), (op for op in summed.walk() if op.name == "atomic")
        races = (op for op in atomics if op.buffer.space != "local" and op.result in uses)
        self.racing_atomic = next(races, None)
        self.layout: Layout | None = None
        survey, sites = self._survey(), set[int]()
        while found := {op.attrs["site"] for op in survey.function.walk() if op.name == "unlogged"}:
            assert sites.isdisjoint(found)
            sites |= found
            self.layout = Layout(summed, sites, len(arguments))
            self.layout.log.invariant = True
            self._function = LogReader(summed, self.layout).run()
            self._flow = Flow(self._function)
            survey = self._survey()
        bound = {buffer.argument or 0 for buffer in survey.function.buffers_in("global")}
        # The tensors that an adjoint may read: as they were before the launch, and after it.
        self.saved = sorted(position for position in bound if position < len(arguments))
        self.finals = [x.part.position for x in survey.extras if x.role == "final" and x.part]
        self.varied, self.useful = functools.cache(self._varied), functools.cache(self._useful)
        self._answers = functools.lru_cache(_KEPT_QUESTIONS)(
            lambda question: ByNumbers(functools.partial(self._answer, question))
        )
        self._planners = functools.cache(self._planner)

    @functools.cached_property
    def logging(self) -> Derived:
        """The kernel to launch in the place of the original, if there is a `layout`."""
        assert self.layout
        layout = Layout(self._written, self.layout.sites, len(self.arguments))
        with self._compiling():
            function = strip_marks(LogWriter(self._written, layout).run())
        return Derived(function, self.arguments, _LOG, self._is_guarded)

    def adjoint(self, question: Question) -> ByNumbers[Answer]:
        """That raises `GradientError` if a gradient would flow through what has no derivative."""
        return self._answers(question)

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
        return self._draft({node for node in active if node.type.is_float}, _NONE, _NONE)

    @functools.cached_property
    def _stores(self) -> dict[Part, list[Access] | None]:
        """Of the tensors that the kernel only stores to."""
        accesses, flow = Accesses(self._function), self._flow
        found: dict[Part, list[Access] | None] = {}
        for cell, ops in flow.writes.items() if not self._is_guarded else ():
            is_alone = cell not in flow.reads and not cell.buffer.aliased
            if is_alone and all(op.name == "store" for op in ops):
                found.update(dict.fromkeys(_parts([cell]), accesses.of(cell.buffer)))
        return found

    def _answer(self, question: Question, number: Numbers) -> Answer:
        sizes = dict(question.sizes)
        with self._compiling():
            stores = {x: footprint(self._stores.get(x), number) for x in question.targets}
            once = Parts(part for part, found in stores.items() if found.is_injective)
            erased = Parts(part for part in once if stores[part].covered == sizes.get(part))
            cleared = once & question.stale - erased
            planner = self._planners(question.sources, question.targets, once, cleared)
            new = {part: size for part, size in sizes.items() if part in question.new}
            return Answer(planner.plan(number, new, question.distinct), erased)

    def _planner(self, sources: Parts, targets: Parts, once: Parts, cleared: Parts) -> Planner:
        active = self._flow.active(self._cells(sources), self._cells(targets))
        function, extras, shadows = self._draft(active, once, cleared)
        changed = {op.buffer for op in function.walk() if op.name == "atomic"}
        summed = {}
        for cell, shadow in shadows.items():
            for part in _parts([cell]):
                # Zeroing an item that has been read is no change to what any unit reads.
                shadow.invariant = shadow not in changed and not cell.buffer.aliased
                if shadow in changed and cell.buffer.invariant:
                    summed[shadow] = part
        if self._is_guarded or any(effects(op) & Effect.CONVERGENT for op in function.body.ops):
            summed = {}
        else:
            tensors = {x: self.arguments[part.position] for x, part in summed.items()}
            function = fuse_loops(function, tensors, function.reassociate)
        function = dataclasses.replace(function, name=f"{function.name}_adjoint", reassociate=True)
        return Planner(Derived(function, self.arguments, extras, self._is_guarded), summed)

    def _draft(self, active: set[Node], once: Parts, cleared: Parts) -> _Draft:
        function, flow, extras = self._function, self._flow, list(_LOG if self.layout else ())
        cells = [x for x in dict.fromkeys([*flow.reads, *flow.writes]) if x in active]
        shadows = {cell: shadow_of(cell) for cell in cells if cell.type.is_float}
        finals = {}
        for cell, shadow in shadows.items():
            for part in _parts([cell]):
                shadow.argument, shadow.small = len(self.arguments) + len(extras), cell.buffer.small
                extras.append(Extra("shadow", part))
                if any(op.attrs.get("kind") in ("min", "max") for op in flow.writes.get(cell, ())):
                    position = len(self.arguments) + len(extras)
                    finals[cell] = dataclasses.replace(cell.buffer, argument=position)
                    extras.append(Extra("final", part))
        b = Builder()
        clear(b, function.grid, shadows.values())
        written_once = {cell: bool(_parts([cell]) & cleared) for cell in self._cells(once)}
        Reverse(function, b, active, shadows, finals, written_once).region(function.body, [], [])
        adjoint = prune(dataclasses.replace(function, body=b.region))
        return _Draft(prune(expand_limits(adjoint)), tuple(extras), shadows)


def _parts(nodes: Iterable[Node]) -> Parts:
    """Of the kernel's own tensors."""
    cells = (node for node in nodes if isinstance(node, Cell) and node.buffer.name != LOG)
    return Parts(Part(x.buffer.argument, x.type) for x in cells if x.buffer.argument is not None)
