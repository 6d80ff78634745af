"""Compiles the code for a launch's arguments, the first time that they are seen."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Collection, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from cubepy.compiler import Compiled, Options, Request
from cubepy.compiler.driver import Compilation, compile_kernel
from cubepy.errors import ArgumentValueError
from cubepy.ir.facts import Grid, ScalarArgument, Slot, leaves
from cubepy.ir.notes import Explanation
from cubepy.ir.schedules import Choice, Sizes
from cubepy.lang.annotations import Declared
from cubepy.lang.function import CubeFunction
from cubepy.launch import foreign
from cubepy.launch.attributes import check_support
from cubepy.launch.launcher import Launcher
from cubepy.launch.lookup import Lookup, Specialisation, overlaps
from cubepy.launch.parameters import Parameter, as_scalar, describe_arguments, parameters_of
from cubepy.launch.premises import Answers, Premises
from cubepy.launch.runner import Run, runner
from cubepy.launch.sizes import diversion, sizes_of
from cubepy.runtime import watching
from cubepy.runtime.attributes import PLAIN
from cubepy.runtime.client import Client
from cubepy.runtime.interop.host_arrays import HostArrays
from cubepy.runtime.interop.importing import offers_memory
from cubepy.support.untraced import untraced

_RECOMPILES_BEFORE_WARNING = 32
_KEPT_FOR_EACH_KEY = 16


class Dispatcher(Lookup):
    def __init__(
        self,
        kernel: CubeFunction,
        options: Options,
        absent: Collection[str] = (),
        whole: Dispatcher | None = None,
        loaded: Collection[str] = (),
    ) -> None:
        """A variant of `whole` is for launches that give the leaves in `absent` None, and the
        numbers in `loaded` tensors with no axes.
        """
        parameters, signature = self._declared(kernel, absent)
        parameters = [_as_loaded(parameter, loaded) for parameter in parameters]
        super().__init__(kernel.__name__, parameters, signature)
        self.kernel, self.options = kernel, options
        self.last_request: Request | None = None
        self._all: dict[Hashable, list[Specialisation]] = {}
        self._compilations = 0
        self._whole = whole or self
        self._variants: dict[Hashable, Dispatcher] = {((), ()): self}

    def _declared(
        self, kernel: CubeFunction, absent: Collection[str]
    ) -> tuple[Sequence[Parameter], list[inspect.Parameter]]:
        signature = [*inspect.signature(kernel._function).parameters.values()]
        return parameters_of(kernel, absent), signature

    def variant(self, leaves: Sequence[Any]) -> Dispatcher:
        absent = tuple([self.leaves[n].name for n in self._optional if leaves[n] is None])
        loaded = tuple([self.leaves[n].name for n in self._numbers if _holds_a_number(leaves[n])])
        if (found := self._variants.get((absent, loaded))) is None:
            made = Dispatcher(self.kernel, self.options, absent, self, loaded)
            found = self._variants.setdefault((absent, loaded), made)
        return found

    def explain(
        self, launcher: Launcher, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Explanation:
        given = self.flatten(self.bind(args, kwargs))
        return self.variant(given)._explain(launcher, given)

    def _explain(self, launcher: Launcher, given: Sequence[Any]) -> Explanation:
        values, on_host, _ = foreign.import_arguments(self._arguments, given)
        lent = HostArrays(foreign.client_for(self._arguments, launcher, values), on_host)
        values = [lent.tensors.get(n, value) for n, value in enumerate(values)]
        compilation, _, choice = self._chosen(self.request(launcher, values)[1], launcher, values)
        return Explanation(self.name, _compiled(launcher, compilation, choice).notes)

    def _chosen(
        self, request: Request, launcher: Launcher, values: Sequence[Any]
    ) -> tuple[Compilation, Sizes, Choice | None]:
        """Attributes are admitted for one program, so the sizes of such a launch do not count."""
        compilation = Compilation(request)
        if not compilation.numbers or launcher._attributes is not PLAIN:
            return compilation, {}, None
        numbers = [self._number(slot, request, launcher, values) for slot in compilation.numbers]
        sizes = sizes_of(compilation.numbers, numbers)
        return compilation, sizes, compilation.choose(sizes)

    def _number(
        self, slot: Slot, request: Request, launcher: Launcher, values: Sequence[Any]
    ) -> int:
        if slot.position < 0:
            return (launcher._extent if slot.kind == "extent" else launcher._count)[slot.axis]
        given = [v for v, leaf in zip(values, self.leaves, strict=True) if not leaf.is_comptime]
        value, argument = given[slot.position], leaves(request.arguments)[slot.position]
        if isinstance(argument, ScalarArgument):
            return int(as_scalar(value, argument.type, f"`{argument.name}` of {self.name}"))
        if slot.kind == "length":
            return int(value.size)
        return int((value._shape if slot.kind == "shape" else value._strides)[slot.axis])

    def request(self, launcher: Launcher, values: Sequence[Any]) -> tuple[Client, Request]:
        client = foreign.client_for(self._arguments, launcher, values)
        grid = _grid(launcher, client)
        aliased = overlaps(values, self._tensors)
        arguments, bound = describe_arguments(self.name, self.parameters, values, aliased)
        given = [v for v, leaf in zip(values, self.leaves, strict=True) if not leaf.is_comptime]
        facts = arguments, bound, grid, client._target, launcher._checked
        holds = Answers(launcher._geometry, leaves(arguments), given)
        return client, Request(self.kernel, self.options, *facts, holds=holds)

    def _code_for(
        self, client: Client, launcher: Launcher, key: Hashable, values: Sequence[Any]
    ) -> Specialisation:
        attributes = launcher._attributes
        form = (_grid(launcher, client), attributes is PLAIN, attributes.fixes_shape)
        known = self._all.setdefault((client, form, launcher._checked, key), [])
        found = next((candidate for candidate in known if candidate.is_current()), None)
        if found is None:
            with watching.preparing("compile", self.name, client):
                found = self._compile(launcher, values)
            earlier = known[:]
            known[:] = [found, *known[: _KEPT_FOR_EACH_KEY - 1]]
            self._warn_if_churning(earlier[0].guards.changed() if earlier else None)
        return found

    def specialisations(self) -> list[Specialisation]:
        """Those that are kept, roughly from the oldest on."""
        kept: list[Specialisation] = []
        for variant in list(self._variants.values()):
            with variant._lock:
                kept += [found for known in variant._all.values() for found in known[::-1]]
        return kept

    def _warn_if_churning(self, changed: str | None) -> None:
        if watching.is_preparing():  # a search compiles every config
            return
        self._compilations += 1
        if self._compilations != _RECOMPILES_BEFORE_WARNING:
            return
        comptime = ", ".join(f"`{leaf.name}`" for leaf in self.leaves if leaf.is_comptime)
        cause = "its dim and the types and layouts of its arguments keep changing"
        if changed:
            cause = f"`{changed}`, which it reads at compile time, keeps changing"
            cause += "; pass it as an argument"
        elif comptime:
            cause = f"each new value of {comptime} compiles it again"
            cause += "; drop Comptime where it is not needed"
        location = self.kernel._location
        message = f"{self.name} has been compiled {self._compilations} times: {cause}"
        if not self.kernel.__module__.startswith("cubepy."):
            warnings.warn_explicit(message, RuntimeWarning, location.file, location.line)

    def _compile(self, launcher: Launcher, values: Sequence[Any]) -> Specialisation:
        client, request = self.request(launcher, values)
        compilation, sizes, choice = self._chosen(request, launcher, values)
        compiled = _compiled(launcher, compilation, choice)
        self._whole.last_request = request = dataclasses.replace(request, sizes=(*sizes.items(),))
        plan, guards = compiled.program.plan, compiled.guards
        written = self._written(plan, values)
        scalars = {
            a.position: a.type for a in leaves(request.arguments) if isinstance(a, ScalarArgument)
        }
        special = launcher._attributes is not PLAIN

        def run_of(other: Compiled, sizes: Sizes) -> Run:
            origin = dataclasses.replace(request, sizes=(*sizes.items(),))
            return runner(client, other.program, self.leaves, scalars, special, origin)[0]

        other = diversion(client, compilation, sizes, choice.schedule, run_of) if choice else None
        premises = (
            Premises(compiled.premises, self._fallback(client)) if compiled.premises else None
        )
        lent = [n for n in self._tensors if values[n]._memory.notice]
        run, code = runner(
            client, compiled.program, self.leaves, scalars, special, request, other, premises, lent
        )
        return Specialisation(guards.checker(), run, written, guards, code, request.grid.dim, plan)

    def _fallback(self, client: Client) -> Run:
        """For launches that a program's premises do not suit. The first compiles another."""
        found: list[Specialisation] = []

        @untraced
        def compile_for(launcher: Launcher, values: Sequence[Any]) -> None:
            with self._lock, watching.preparing("compile", self.name, client):
                found[:] = found or [self._compile(launcher, values)]

        def run(launcher: Launcher, *values: Any) -> None:
            if not found:
                compile_for(launcher, values)
            if launcher._attributes is not PLAIN and (admit := found[0].code.admit):
                admit(launcher._count, launcher._attributes)
            found[0].run(launcher, *values)

        return run


def _holds_a_number(x: Any) -> bool:
    """Whether it is a tensor with no axes. NumPy's are read on the host, as numbers are."""
    return getattr(x, "ndim", None) == 0 and not isinstance(x, np.ndarray) and offers_memory(x)


def _as_loaded(parameter: Parameter, loaded: Collection[str]) -> Parameter:
    """The parameter, with a tensor in place of each number that `loaded` names."""
    if parameter.name in loaded:
        spelling = parameter.declared.type
        return Parameter(
            parameter.name, Declared("tensor", spelling if isinstance(spelling, TypeVar) else None)
        )
    return parameter._replace(fields=tuple(_as_loaded(field, loaded) for field in parameter.fields))


def _grid(launcher: Launcher, client: Client) -> Grid:
    target, attributes, count = client._target, launcher._attributes, launcher._count
    grid = launcher._geometry.grid(target, client.name)
    check_support(client, attributes)
    if not attributes.fixes_shape:
        return grid
    folded = any(n > most for n, most in zip(count, target.max_count, strict=True))
    if folded and (attributes.cluster or attributes.raw):
        raise ArgumentValueError(
            f"count {count} is over the limit of {target.max_count} for a launch with "
            "cluster_dim or raw_attributes"
        )
    shared = 0 if target.has("dynamic_shared") else attributes.dynamic_shared
    cluster = attributes.cluster or (1, 1, 1)
    return dataclasses.replace(grid, folded=folded, cluster=cluster, dynamic_shared=shared)


def _compiled(launcher: Launcher, compilation: Compilation, choice: Choice | None) -> Compiled:
    """A launch whose attributes are about its cubes must get them as written."""
    compiled, request = compilation.compile(choice), compilation.request
    if launcher._attributes.fixes_shape and compiled.program.plan.grid != request.grid:
        options = dataclasses.replace(request.options, optimize=False, print_ir=False)
        return compile_kernel(dataclasses.replace(request, options=options))
    return compiled
