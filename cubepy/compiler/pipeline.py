"""The list of passes between the frontend and a back end. A warm cache never imports it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import TYPE_CHECKING

from cubepy.codegen import interpreted
from cubepy.codegen.abi import Program, plan_launch
from cubepy.codegen.targets import backend_for
from cubepy.frontend.lower import lower_routine
from cubepy.ir.facts import THREADS, Argument, float_type, leaves
from cubepy.ir.nodes import Function, Op, const
from cubepy.ir.notes import Note
from cubepy.ir.ops import is_pure
from cubepy.ir.reports import Reports
from cubepy.ir.schedules import AS_WRITTEN, Choice, Schedule, Sizes
from cubepy.ir.target import Target
from cubepy.ir.types import DType, f32
from cubepy.ir.verifier import verify
from cubepy.lowering.legalize import legalize
from cubepy.lowering.pipeline import lower_for_target
from cubepy.lowering.workarounds.rereads import mark_rereads
from cubepy.schedule.cpu.scheduler import CpuScheduler
from cubepy.schedule.scheduler import Scheduler
from cubepy.stdlib import find_routine
from cubepy.tiles.matmul.fusion import fuse_products
from cubepy.tiles.pipeline import lower_tiles
from cubepy.tiles.summary import summarise
from cubepy.transforms.dead_code import remove_dead_code, simplify
from cubepy.transforms.fuse import fuse_multiply_add
from cubepy.transforms.merge_accesses import merge_accesses
from cubepy.transforms.narrow import narrow_integers
from cubepy.transforms.positions import guard_extent
from cubepy.transforms.refine import refine
from cubepy.transforms.scalars import place_scalar_arithmetic

if TYPE_CHECKING:
    from cubepy.compiler import Request

SCHEDULER_FAILED = "the scheduler failed on this kernel"


def tidied(function: Function, request: Request) -> Function:
    """The frontend's IR, still in the shape written."""
    needs_guard = function.grid.exact and not (request.derived and request.derived.is_guarded)
    function = simplify(guard_extent(function) if needs_guard else function)
    if float_type(leaves(request.arguments)) is f32:
        function = place_scalar_arithmetic(function, request.target)
    verify(function)
    return function


class Passes:
    """For one request. What does not depend on the schedule is done once."""

    def __init__(self, function: Function, request: Request) -> None:
        """Takes what `tidied` gives."""
        self.function, self.request, self.target = function, request, request.target
        if self.target.has("skips_large_cubes"):  # the passes choose only cubes that surely run
            self.target = dataclasses.replace(self.target, max_units=THREADS)
        if self.target.has("coherent"):
            mark_rereads(function, self.target)

    @functools.cached_property
    def _fused(self) -> Function:
        function = fuse_products(self.function) if self.function.grid.tiled else self.function
        if self.target.has("fma") or self.target.has("export"):
            function = fuse_multiply_add(function)
        return function

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        kind = CpuScheduler if self.target.has("simd") else Scheduler
        return kind(refine(self._fused), self.request.arguments, self.target)

    def choose(self, sizes: Sizes) -> Choice:
        try:
            return self.scheduler.choose(sizes, self.request.options.schedule)
        except Exception as error:
            return Choice(AS_WRITTEN, (self._scheduler_failed(error),))

    def _scheduled(self, schedule: Schedule, notes: list[Note]) -> Function:
        found: list[Note] = []
        try:
            verify(function := self.scheduler.apply(schedule, found))
        except Exception as error:
            found = [self._scheduler_failed(error)]
            function = self.scheduler.apply(AS_WRITTEN, found)
        notes += found
        return function

    def _scheduler_failed(self, error: Exception) -> Note:
        """A schedule only makes a kernel faster, so the kernel can still run without one."""
        headline = str(error).partition("\n")[0]
        reason = f"{SCHEDULER_FAILED}, so it runs as written: {type(error).__name__}: {headline}"
        location = self.request.kernel._location
        message = f"{self.function.name}: {reason}. This is a bug in cubepy: please report it"
        warnings.warn_explicit(message, RuntimeWarning, location.file, location.line)
        return Note("schedule", False, reason)

    def rewritten(self, choice: Choice | None, notes: list[Note]) -> Function:
        function, target = self._fused, self.target
        if function.grid.covers:  # it is derived from a tile kernel, and already made of units
            return refine(function) if target.has("simd") else merge_accesses(refine(function))
        if function.grid.tiled:
            lowered = refine(lower_tiles(function, target, notes))
            lowered = lowered if target.has("simd") else merge_accesses(lowered)
            notes += summarise(function, lowered, target)
            return lowered
        if not self.request.options.optimize:
            return refine(function)
        if choice is None:
            choice = self.choose({})
            notes += choice.notes
        return self._scheduled(choice.schedule, notes)

    def for_debugger(self, notes: list[Note]) -> Function:
        """In the shape written."""
        function = self.function
        if function.grid.tiled and not function.grid.covers:
            verify(function := lower_tiles(fuse_products(function), self.target, notes))
        return with_library(function, self.target)

    def build(self, choice: Choice | None, notes: list[Note]) -> tuple[Program, Function]:
        """The program, and the IR that the back end made it from."""
        target = self.target
        # Another host passes every scalar that the kernel declares, whether or not it is read.
        declared = self.function.scalars if target.has("export") else []
        function, reports = lowered_for(
            self.rewritten(choice, notes), target, self.request.arguments, self.request.checked
        )
        if not target.has("pointers") and not any(op.name == "param" for op in function.walk()):
            declared = []
        plan = plan_launch(function, target, reports, declared)
        return backend_for(target).emit(function, plan, target), function


def lowered_for(
    function: Function, target: Target, arguments: tuple[Argument, ...], checked: bool
) -> tuple[Function, Reports]:
    """`lower_for_target`, with the routines of `stdlib`."""
    legalized = functools.partial(with_library, target=target)
    library = functools.partial(_routine, target=target, fast=False)
    function, reports = lower_for_target(function, target, arguments, checked, legalized, library)
    verify(function)
    return function, reports


def with_library(function: Function, target: Target) -> Function:
    """Inlines `stdlib` for whatever the back end does not spell."""

    def library(op: Op) -> Function | None:
        if not is_pure(op):
            return None
        types = tuple(arg.type for arg in op.args)
        name = "reciprocal" if op.name == "div" and op.args[0] is const(types[0], 1) else op.name
        return _routine(name, types, op.result.type, target, function.fast_math)

    is_legal = interpreted.is_legal if target.backend == "debug" else backend_for(target).is_legal
    return legalize(function, functools.partial(is_legal, target), library)


@functools.cache
def _routine(
    name: str, types: tuple[DType, ...], result: DType, target: Target, fast: bool
) -> Function | None:
    if (routine := find_routine(name, types[-1])) is None:
        return None
    function = lower_routine(routine, types, T=types[-1], R=result, target=target, fast=fast)
    function.fast_math = fast
    return with_library(narrow_integers(refine(remove_dead_code(function))), target)
