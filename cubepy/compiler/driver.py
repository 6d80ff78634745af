"""Compiles a request: the frontend, then the disk cache or else the passes and a back end.

Each of these is imported when it is first needed, so that a warm cache loads the frontend alone.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cubepy import cache
from cubepy.analysis.launch_numbers import numbers_that_matter
from cubepy.codegen.abi import Program
from cubepy.compiler import Compiled, Request
from cubepy.ir.facts import TensorArgument, leaves
from cubepy.ir.schedules import Choice, Sizes
from cubepy.ir.updates import Decisions, Premise
from cubepy.ir.verifier import verify
from cubepy.support.locks import new_lock_against_fork
from cubepy.support.untraced import untraced

if TYPE_CHECKING:
    from cubepy.autodiff.adjoint import Differentiable
    from cubepy.compiler.pipeline import Passes
    from cubepy.frontend.core.guards import Guards
    from cubepy.ir.nodes import Function
    from cubepy.ir.notes import Note

_STACK_FRAMES = 12_000  # enough for the frontend's limits on nesting and calls together
_lock = new_lock_against_fork()


@contextmanager
def _compiling() -> Iterator[None]:
    """One thread at a time: LLVM's context is shared, and so is the recursion limit."""
    with _lock:
        limit, collects = sys.getrecursionlimit(), gc.isenabled()
        gc.disable()  # it would walk the growing IR again and again, and find little
        sys.setrecursionlimit(limit + _STACK_FRAMES)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            if collects:
                gc.enable()


def _from_frontend(
    request: Request, decisions: Decisions | None, derivative_order: int = 0
) -> tuple[Function, Guards]:
    """With no `decisions` to add to, every update stays a plain load and store."""
    from cubepy.frontend.core.guards import Guards
    from cubepy.frontend.lower import lower_kernel
    from cubepy.transforms.updates import leave_updates_plain, settle_updates

    if derived := request.derived:
        assert request.holds and decisions
        facts = leaves(request.arguments), request.target, request.holds, decisions
        return derived.specialised(request.grid, *facts), Guards()

    def ask(premise: Premise) -> bool | None:
        """An export has no launch to ask. It assumes that tensors are apart, and says so."""
        answer = request.holds(premise) if request.holds else premise[0] == "apart" or None
        if decisions and answer is not None:
            decisions.premises[premise] = answer
        return answer

    function, guards = lower_kernel(
        request.kernel,
        request.arguments,
        request.bound,
        request.grid,
        request.target,
        request.checked,
        ask,
        derivative_order,
    )
    function.fast_math = request.options.fast_math
    function.reassociate = request.options.reassociate or request.options.fast_math
    if decisions is None:
        leave_updates_plain(function)
    else:
        tensors = [x for x in leaves(request.arguments) if isinstance(x, TensorArgument)]
        settle_updates(function, tensors, request.target, request.holds, decisions)
    if any(op.name == "derivative" for op in function.walk()):
        from cubepy.autodiff.marks import expand_derivatives, strip_marks

        function = expand_derivatives(function)
        function = function if derivative_order else strip_marks(function)
    return function, guards


def _tidied(function: Function, request: Request) -> Function:
    from cubepy.compiler.pipeline import tidied
    from cubepy.ir.printer import print_function

    function = tidied(function, request)
    if request.options.print_ir:
        print(print_function(function), end="")
    return function


def lower(request: Request, plain_updates: bool = False) -> tuple[Function, Guards]:
    """The kernel's IR, in the shape written and for any back end."""
    with _compiling():
        function, guards = _from_frontend(request, None if plain_updates else Decisions([], {}))
        return _tidied(function, request), guards


@untraced
def differentiable(request: Request) -> tuple[Differentiable, Guards]:
    """The kernel in the form from which its adjoints are derived."""
    from cubepy.autodiff.adjoint import Differentiable
    from cubepy.autodiff.marks import expand_derivatives

    request = _for_back_end(request)
    checked = request.checked or request.target.backend == "debug"
    with _compiling():
        checked_request = dataclasses.replace(request, checked=checked)
        function, guards = _from_frontend(checked_request, Decisions([], {}), derivative_order=1)
        function = expand_derivatives(function)  # those within rules
        return Differentiable(
            function, leaves(request.arguments), request.target, _compiling
        ), guards


def _for_back_end(request: Request) -> Request:
    """The interpreter may be asked to run another back end's rewrites."""
    target = request.target
    if target.backend == "debug" and target.arch:
        backend, _, arch = target.arch.partition(" ")
        target = dataclasses.replace(target, backend=backend, arch=arch)
    return dataclasses.replace(request, target=target)


def optimized(request: Request) -> Function:
    """The kernel's IR after the rewrites, before it is lowered for a back end."""
    with _compiling():
        passes = Compilation(request).passes
        as_tiles = passes.function.grid.tiled and not request.options.optimize
        return passes.function if as_tiles else passes.rewritten(None, [])


def compile_kernel(request: Request) -> Compiled:
    compilation = Compilation(request)
    return compilation.compile(compilation.choose(dict(request.sizes)) if request.sizes else None)


class Compilation:
    """A request that has been through the frontend. It can be finished for several sizes."""

    @untraced
    def __init__(self, request: Request) -> None:
        self.is_interpreted = request.target.backend == "debug"
        self.request = request = _for_back_end(request)
        target = request.target
        self._as_written = target.backend == "debug"
        with _compiling():
            checked = dataclasses.replace(request, checked=request.checked or self._as_written)
            self._decisions = Decisions([], {})
            self._function, self.guards = _from_frontend(checked, self._decisions)
            schedules = request.options.optimize and not self._as_written
            # The numbers of a launch that its schedule depends on.
            self.numbers = numbers_that_matter(self._function) if schedules else ()
            skips_cache = self.is_interpreted or target.has("export") or request.options.print_ir
            self._key = "" if skips_cache or not cache._is_on() else self._digest()

    def _digest(self) -> str:
        """The IR already holds all that helpers, globals and comptime values contribute."""
        from cubepy.ir.digest import digest

        request = self.request
        facts = leaves(request.arguments), request.options, request.target, request.checked
        return digest(self._function, *facts)

    @functools.cached_property
    def passes(self) -> Passes:
        from cubepy.codegen.interpreted import drop_optional_checks
        from cubepy.compiler.pipeline import Passes

        if self._as_written and not self.request.checked:
            drop_optional_checks(self._function)
        return Passes(_tidied(self._function, self.request), self.request)

    @untraced
    def choose(self, sizes: Sizes) -> Choice:
        from cubepy.codegen import stored

        key = f"schedule {self._key} {[*sizes.values()]}"
        if self._key and (data := cache._get(key)):
            return stored.decode_choice(data)
        with _compiling():
            choice = self.passes.choose(sizes)
        if self._key:
            cache._put(key, stored.encode_choice(choice))
        return choice

    @untraced
    def compile(self, choice: Choice | None = None) -> Compiled:
        """With no choice, the schedule is one for a large launch of unknown sizes."""
        if self.is_interpreted:
            compiled = self._for_interpreter(choice)
        else:
            compiled = self._through_cache(choice) if self._key else self._built(choice)
        notes = [*self._decisions.notes, *(choice.notes if choice else ()), *compiled.notes]
        return compiled._replace(notes=notes, premises=self._decisions.premises)

    def _built(self, choice: Choice | None) -> Compiled:
        notes: list[Note] = []
        with _compiling():
            program, final = self.passes.build(choice, notes)
        return Compiled(program, self.guards, notes, lambda: final)

    def _through_cache(self, choice: Choice | None) -> Compiled:
        from cubepy.codegen import stored

        if data := cache._get(key := f"kernel {self._key} {choice and choice.schedule}"):
            plan, notes, binary = stored.decode(data)
            again = functools.cache(lambda: self._built(choice))
            program = Program(plan, binary, lambda: again().program.describe())
            return Compiled(program, self.guards, notes, lambda: again().function)
        compiled = self._built(choice)
        program = compiled.program
        cache._put(key, stored.encode(program.plan, compiled.notes, program.binary))
        return compiled

    def _for_interpreter(self, choice: Choice | None) -> Compiled:
        from cubepy.codegen.interpreted import interpreted

        notes: list[Note] = []
        with _compiling():
            passes = self.passes
            function = (
                passes.for_debugger(notes) if self._as_written else passes.rewritten(choice, notes)
            )
            verify(function)
            scope = self.request.kernel._function.__globals__
            program = interpreted(function, self.request.target, scope)
        return Compiled(program, self.guards, notes, lambda: function)
