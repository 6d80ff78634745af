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
from cubepy.codegen.abi import Program
from cubepy.compiler import Compiled, Request
from cubepy.ir.facts import TensorArgument, leaves
from cubepy.ir.updates import Decisions
from cubepy.support.locks import new_lock_against_fork
from cubepy.support.untraced import untraced

if TYPE_CHECKING:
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


def _from_frontend(request: Request, decisions: Decisions | None) -> tuple[Function, Guards]:
    """With no `decisions` to add to, every update stays a plain load and store."""
    from cubepy.frontend.lower import lower_kernel
    from cubepy.transforms.updates import leave_updates_plain, settle_updates

    function, guards = lower_kernel(
        request.kernel,
        request.arguments,
        request.bound,
        request.grid,
        request.target,
        request.checked,
    )
    function.fast_math = request.options.fast_math
    function.reassociate = request.options.reassociate or request.options.fast_math
    if decisions is None:
        leave_updates_plain(function)
    else:
        tensors = [x for x in leaves(request.arguments) if isinstance(x, TensorArgument)]
        settle_updates(function, tensors, request.target, request.holds, decisions)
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


def optimized(request: Request) -> Function:
    """The kernel's IR after the rewrites, before it is lowered for a back end."""
    from cubepy.compiler.pipeline import rewritten

    with _compiling():
        function = lower(request)[0]
        as_tiles = function.grid.tiled and not request.options.optimize
        return function if as_tiles else rewritten(function, request, [])


@untraced
def compile_kernel(request: Request) -> Compiled:
    compiled = _compiled(request, decisions := Decisions([], {}))
    return compiled._replace(notes=decisions.notes + compiled.notes, premises=decisions.premises)


def _compiled(request: Request, decisions: Decisions) -> Compiled:
    with _compiling():
        if request.target.backend == "debug":
            return _for_interpreter(request, decisions)
        function, guards = _from_frontend(request, decisions)
        if request.target.has("export") or request.options.print_ir or not cache._is_on():
            return _built(function, guards, request)
        return _through_cache(function, guards, request)


def _built(function: Function, guards: Guards, request: Request) -> Compiled:
    from cubepy.compiler.pipeline import build

    notes: list[Note] = []
    with _compiling():
        program, final = build(_tidied(function, request), request, notes)
    return Compiled(program, guards, notes, lambda: final)


def _through_cache(function: Function, guards: Guards, request: Request) -> Compiled:
    """The IR already holds all that helpers, globals and comptime values contribute."""
    from cubepy.codegen import stored
    from cubepy.ir.digest import digest

    facts = leaves(request.arguments), request.options, request.target, request.checked
    if data := cache._get(key := f"kernel {digest(function, *facts, request.variant)}"):
        plan, notes, binary = stored.decode(data)
        again = functools.cache(lambda: _built(function, guards, request))
        program = Program(plan, binary, lambda: again().program.describe())
        return Compiled(program, guards, notes, lambda: again().function)
    compiled = _built(function, guards, request)
    cache._put(key, stored.encode(compiled.program.plan, compiled.notes, compiled.program.binary))
    return compiled


def _for_interpreter(request: Request, decisions: Decisions) -> Compiled:
    """Checked and as written, unless the target's `arch` names a back end whose rewrites to run."""
    from cubepy.codegen.interpreted import drop_optional_checks, interpreted
    from cubepy.compiler.pipeline import rewritten, with_library
    from cubepy.ir.verifier import verify
    from cubepy.tiles.matmul.fusion import fuse_products
    from cubepy.tiles.pipeline import lower_tiles

    target = request.target
    notes: list[Note] = []
    if target.arch:
        backend, _, arch = target.arch.partition(" ")
        target = dataclasses.replace(target, backend=backend, arch=arch)
        request = dataclasses.replace(request, target=target)
        function, guards = _from_frontend(request, decisions)
        verify(function := rewritten(_tidied(function, request), request, notes))
    else:
        function, guards = _from_frontend(dataclasses.replace(request, checked=True), decisions)
        if not request.checked:
            drop_optional_checks(function)
        function = _tidied(function, request)
        if function.grid.tiled:
            verify(function := lower_tiles(fuse_products(function), target, notes))
        function = with_library(function, target)
    program = interpreted(function, target, request.kernel._function.__globals__)
    return Compiled(program, guards, notes, lambda: function)
