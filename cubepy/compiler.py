"""The way of a kernel: the frontend, the list of passes, and a back end."""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cubepy.codegen.abi import Program, plan_launch
from cubepy.codegen.interpreted import interpreted
from cubepy.codegen.targets import backend_for
from cubepy.frontend.guards import Guards
from cubepy.frontend.lower import lower_kernel, lower_routine
from cubepy.ir.facts import Argument, Grid
from cubepy.ir.nodes import Function, Op
from cubepy.ir.ops import is_pure
from cubepy.ir.printer import print_function
from cubepy.ir.target import Target
from cubepy.ir.types import DType
from cubepy.ir.verifier import verify
from cubepy.lang.function import CubeFunction
from cubepy.passes.dead_code import simplify
from cubepy.passes.fuse import fuse_multiply_add
from cubepy.passes.legalize import legalize
from cubepy.passes.logical import guard_extent
from cubepy.passes.lowering import lower_for_target
from cubepy.passes.narrow import narrow_integers
from cubepy.passes.notes import Note
from cubepy.passes.optimize import optimize
from cubepy.passes.refine import refine
from cubepy.stdlib import find_routine

_STACK_FRAMES = 12_000  # enough for the frontend's limits on nesting and calls together
_lock = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `@cube`."""

    print_ir: bool = False
    optimize: bool = True
    reassociate: bool = False
    fast_math: bool = False


@dataclasses.dataclass(frozen=True)
class Request:
    """All that a compilation depends on, but for the globals that the kernel reads."""

    kernel: CubeFunction
    options: Options
    arguments: tuple[Argument, ...]
    bound: dict[Any, Any]  # type variables
    grid: Grid
    target: Target
    checked: bool


class Compiled(NamedTuple):
    program: Program
    guards: Guards
    function: Function  # as the back end got it
    notes: list[Note]  # which rewrites fired, and why the others did not


@contextmanager
def _compiling() -> Iterator[None]:
    """One thread at a time: LLVM's context is shared, and so is the recursion limit."""
    with _lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _STACK_FRAMES)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


def lower(request: Request) -> tuple[Function, Guards]:
    """The kernel's IR, in the shape written and for any back end."""
    options = request.options
    with _compiling():
        function, guards = lower_kernel(
            request.kernel,
            request.arguments,
            request.bound,
            request.grid,
            request.target,
            request.checked,
        )
        function.fast_math = options.fast_math
        function.reassociate = options.reassociate or options.fast_math
        function = simplify(guard_extent(function) if request.grid.exact else function)
        verify(function)
        if options.print_ir:
            print(print_function(function), end="")
    return function, guards


def optimized(request: Request) -> Function:
    """The kernel's IR after the rewrites, before it is lowered for a back end."""
    function, _ = lower(request)
    with _compiling():
        return _optimized(function, request, [])


def _for_interpreter(request: Request) -> Compiled:
    """Checked and as written, unless the target's `arch` names a back end whose rewrites to run."""
    target = request.target
    notes: list[Note] = []
    if target.arch:
        backend, _, arch = target.arch.partition(" ")
        target = dataclasses.replace(target, backend=backend, arch=arch)
        request = dataclasses.replace(request, target=target)
        function, guards = lower(request)
        with _compiling():
            verify(function := _optimized(function, request, notes))
    else:
        function, guards = lower(dataclasses.replace(request, checked=True))
    program = interpreted(function, target, request.kernel._function.__globals__)
    return Compiled(program, guards, function, notes)


def compile_kernel(request: Request) -> Compiled:
    if request.target.backend == "debug":
        return _for_interpreter(request)
    function, guards = lower(request)
    target = request.target
    # Another host passes every scalar that the kernel declares, whether or not it is read.
    declared = function.scalars if target.has("export") else []
    with _compiling():
        notes: list[Note] = []
        function, reports = lower_for_target(
            _optimized(function, request, notes),
            target,
            request.arguments,
            request.checked,
            functools.partial(_legal, target=target),
        )
        verify(function)
        if target.backend == "spirv" and not any(op.name == "param" for op in function.walk()):
            declared = []
        plan = plan_launch(function, target, reports, declared)
        return Compiled(backend_for(target).emit(function, plan, target), guards, function, notes)


def _optimized(function: Function, request: Request, notes: list[Note]) -> Function:
    target = request.target
    if target.has("fma") or target.has("export"):
        function = fuse_multiply_add(function)
    function = refine(function)
    return optimize(function, target, notes) if request.options.optimize else function


def _legal(function: Function, target: Target) -> Function:
    def library(op: Op) -> Function | None:
        if not is_pure(op):
            return None
        types = tuple(arg.type for arg in op.args)
        return _routine(op.name, types, op.result.type, target, function.fast_math)

    return legalize(function, functools.partial(backend_for(target).spells, target), library)


@functools.cache
def _routine(
    name: str, types: tuple[DType, ...], result: DType, target: Target, fast: bool
) -> Function | None:
    if (routine := find_routine(name, types[-1])) is None:
        return None
    function = lower_routine(routine, types, T=types[-1], R=result, target=target, fast=fast)
    function.fast_math = fast
    return _legal(narrow_integers(refine(simplify(function))), target)
