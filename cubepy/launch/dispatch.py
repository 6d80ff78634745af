"""Finds or compiles the code for a launch's arguments, and runs it.

The path of a warm launch is generated for each kernel, so that it has no loops: read ready fields,
look up one key, test the guards, call the client.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubepy.codegen.abi import LaunchPlan
from cubepy.compiler import Compiled, Options, Request, compile_kernel
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.frontend.guards import Guards, fingerprint
from cubepy.ir.facts import Grid, Triple
from cubepy.lang.function import CubeFunction
from cubepy.lang.types import VectorOf
from cubepy.launch import foreign
from cubepy.launch.attributes import check_support
from cubepy.launch.binding import binder
from cubepy.launch.launcher import Launcher, launcher_class
from cubepy.launch.parameters import Parameter, describe_arguments, parameters_of
from cubepy.launch.runner import Run, runner
from cubepy.passes.notes import Explanation
from cubepy.runtime import watching
from cubepy.runtime.attributes import PLAIN
from cubepy.runtime.backend import LaunchCode
from cubepy.runtime.client import Client
from cubepy.runtime.host_arrays import HostArrays
from cubepy.runtime.locks import new_lock
from cubepy.runtime.tensor import Partition, Tensor

_RECOMPILES_BEFORE_WARNING = 32
_KEPT_FOR_EACH_KEY = 16
_KEPT_READY = 4096
_PAIRWISE_TENSORS = 6


class Specialisation(NamedTuple):
    is_current: Callable[[], bool]
    run: Run
    written: frozenset[int]  # leaves
    guards: Guards
    code: LaunchCode
    dim: Triple  # as the launch wrote it
    plan: LaunchPlan


class Dispatcher:
    def __init__(self, kernel: CubeFunction, options: Options) -> None:
        self.kernel, self.options, self.name = kernel, options, kernel.__name__
        self.parameters = parameters_of(kernel)
        self.leaves = [leaf for parameter in self.parameters for leaf in parameter.leaves()]
        self._tensors = [n for n, leaf in enumerate(self.leaves) if leaf.is_tensor]
        self._latest: dict[Hashable, Specialisation] = {}
        self._all: dict[Hashable, list[Specialisation]] = {}
        self._compilations = 0
        self.last_request: Request | None = None
        self._lock = new_lock()
        self._signature = [*inspect.signature(kernel._function).parameters.values()]
        self.bind = binder(self.name, self._signature)
        scope: dict[str, Any] = {
            "_c_Tensor": Tensor,
            "_c_latest": self._latest,
            "_c_self": self,
            "_c_key": comptime_key,
            "_c_overlaps": _overlaps,
            "_c_int": int,
            "_c_foreign": foreign.launch,
        }
        exec(compile(self._source(), f"<launch of {kernel.__name__}>", "exec"), scope)
        self.launcher_class = launcher_class(scope["launch"])
        self._find = scope["find"]
        self._arguments = scope["_c_arguments"] = foreign.Arguments(
            self._tensors, lambda n: self._where(self.leaves[n]), scope["launch_leaves"]
        )

    def _source(self) -> str:
        """Parameter names are identifiers, and nothing else of the user's gets into the text."""
        values = [f"_c_{n}" for n in range(len(self.leaves))]
        listed = "".join(f"{value}, " for value in values)
        key = ["_c_launcher._key"]
        for value, leaf in zip(values, self.leaves, strict=True):
            if leaf.is_tensor:
                key.append(f"{value}._key")
            elif leaf.is_comptime:
                key.append(
                    f"{value} if {value}.__class__ is _c_int else _c_key({value}, {leaf.name!r})"
                )
            elif isinstance(leaf.declared.type, TypeVar):
                key.append(f"{value}.__class__")
        pairs = itertools.combinations(self._tensors, 2)
        tests = [f"_c_low{a} < _c_high{b} and _c_low{b} < _c_high{a}" for a, b in pairs]
        overlap = (
            (" or ".join(tests) or "False") if len(self._tensors) <= _PAIRWISE_TENSORS else "True"
        )
        key.append(f"_c_overlaps(({listed}), {self._tensors}) if {overlap} else 0")
        run = [
            *(f"_c_low{n}, _c_high{n} = _c_{n}._reach" for n in self._tensors),
            f"_c_found = _c_latest.get(_c_facts := ({', '.join(key)}))",
            "if _c_found is None or not _c_found[0]():",
            f"    _c_found = _c_self.specialise(_c_launcher, _c_facts, ({listed}))",
            f"_c_found[1](_c_launcher, {listed})",
        ]
        lent = " or ".join(f"_c_{n}.__class__ is not _c_Tensor" for n in self._tensors) or "False"
        by_position = all(p.kind is not p.KEYWORD_ONLY for p in self._signature)
        has_fields = any(parameter.fields for parameter in self.parameters)
        first = [
            f"if kwargs or len(args) != {len(self._signature) if by_position else -1}:",
            "    args = _c_self.bind(args, kwargs)",
            f"({listed}) = {'_c_self.flatten(args)' if has_fields else 'args'}",
            f"if {lent}:",
            f"    return _c_foreign(_c_arguments, _c_launcher, [{listed}])",
        ]
        functions = {
            f"find(_c_launcher, {listed})": [*run[:-1], "return _c_found"],
            "launch(_c_launcher, /, *args, **kwargs)": first + run,
            f"launch_leaves(_c_launcher, {listed})": [*run, "return _c_found"],
        }
        return "\n".join(
            f"def {head}:\n    " + "\n    ".join(body) for head, body in functions.items()
        )

    def flatten(
        self, values: Sequence[Any], parameters: Sequence[Parameter] | None = None
    ) -> list[Any]:
        found = []
        for parameter, value in zip(parameters or self.parameters, values, strict=True):
            declared, where = parameter.declared.type, self._where(parameter)
            if parameter.declared.role == "partition":
                if not isinstance(value, Partition):
                    raise ArgumentTypeError(
                        f"{where} must be a tensor.partition(shape), not {type(value).__name__}"
                    )
                found += [value.tensor, value.shape]
            elif not parameter.fields:
                found.append(value)
            elif isinstance(declared, VectorOf):
                if np.shape(value) != (declared.length,):
                    raise ArgumentTypeError(
                        f"{where} must be a sequence of {declared.length} numbers"
                    )
                found += list(value)
            elif not isinstance(value, declared):
                raise ArgumentTypeError(
                    f"the class of {where} has been defined again since the kernel was: "
                    "define the kernel again too"
                    if type(value).__name__ == declared.__name__
                    else f"{where} must be a {declared.__name__}, not {type(value).__name__}"
                )
            else:
                fields = [
                    getattr(value, field.name.rpartition(".")[2]) for field in parameter.fields
                ]
                found += self.flatten(fields, parameter.fields)
        return found

    def prepare(self, launcher: Launcher, leaves: Sequence[Any]) -> Specialisation:
        """Compiles for leaves whose arrays are all cubepy's tensors. Nothing runs."""
        found: Specialisation = self._find(launcher, *leaves)
        return found

    def _where(self, parameter: Parameter) -> str:
        return f"`{parameter.name}` of {self.kernel.__name__}"

    def explain(
        self, launcher: Launcher, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Explanation:
        values, on_host, _ = foreign.sort_out(
            self._arguments, self.flatten(self.bind(args, kwargs))
        )
        lent = HostArrays(foreign.client_for(self._arguments, launcher, values), on_host)
        values = [lent.tensors.get(n, value) for n, value in enumerate(values)]
        return Explanation(self.name, _compiled(launcher, self.request(launcher, values)[1]).notes)

    def request(self, launcher: Launcher, values: Sequence[Any]) -> tuple[Client, Request]:
        client = foreign.client_for(self._arguments, launcher, values)
        grid = _grid(launcher, client)
        aliased = _overlaps(values, self._tensors)
        arguments, bound = describe_arguments(self.name, self.parameters, values, aliased)
        return client, Request(
            self.kernel, self.options, arguments, bound, grid, client._target, launcher._checked
        )

    def specialise(
        self, launcher: Launcher, key: tuple[Hashable, ...], values: Sequence[Any]
    ) -> Specialisation:
        client, attributes = (
            foreign.client_for(self._arguments, launcher, values),
            launcher._attributes,
        )
        client._require_alive()
        form = (_grid(launcher, client), attributes is PLAIN, attributes.fixes_shape)
        with self._lock:
            known = self._all.setdefault((client, form, launcher._checked, key[1:]), [])
            found = next((candidate for candidate in known if candidate.is_current()), None)
            if found is None:
                with watching.preparing("compile", self.name, client):
                    found = self._compile(launcher, values)
                earlier = known[:]
                known[:] = [found, *known[: _KEPT_FOR_EACH_KEY - 1]]
                self._warn_if_churning(earlier[0].guards.changed() if earlier else None)
            if "cooperative" in found.plan.needs and not attributes.cooperative:
                raise ArgumentValueError(
                    f"{self.name} calls sync_grid(), which needs all its cubes resident at once: "
                    "launch it with configure(count, dim, cooperative=True)"
                )
            if found.code.admit and attributes is not PLAIN:
                found.code.admit(launcher._count, attributes)
            if len(self._latest) >= _KEPT_READY:
                self._latest.clear()
            # With no client named and no tensor, the launch follows a default that may change.
            if launcher._client or self._tensors:
                self._latest[key] = found
        return found

    def specialisations(self) -> list[Specialisation]:
        """Those that are kept, roughly from the oldest on."""
        with self._lock:
            return [found for known in self._all.values() for found in known[::-1]]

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
        compiled, self.last_request = _compiled(launcher, request), request
        plan = compiled.program.plan
        leaf_at = [n for n, leaf in enumerate(self.leaves) if not leaf.is_comptime]
        written = frozenset(
            leaf_at[b.position] for b in plan.bindings if b.writes and b.position is not None
        )
        for n in sorted(written):
            if why := values[n]._layout.read_only:
                raise ArgumentValueError(
                    f"the kernel writes {self._where(self.leaves[n])}, which is {why}"
                )
        special = launcher._attributes is not PLAIN
        run, code = runner(client, request, compiled.program, self.leaves, special)
        guards = compiled.guards
        return Specialisation(guards.checker(), run, written, guards, code, request.grid.dim, plan)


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


def _compiled(launcher: Launcher, request: Request) -> Compiled:
    """A launch whose attributes are about its cubes must get them as written."""
    compiled = compile_kernel(request)
    if launcher._attributes.fixes_shape and compiled.program.plan.grid != request.grid:
        options = dataclasses.replace(request.options, optimize=False, print_ir=False)
        return compile_kernel(dataclasses.replace(request, options=options))
    return compiled


def comptime_key(value: Any, name: str) -> Hashable:
    try:
        if isinstance(value, Tensor):
            raise TypeError
        if not isinstance(value, np.ndarray):
            hash(value)
    except TypeError:
        raise ArgumentTypeError(
            f"the comptime `{name}` must be a hashable value, not {type(value).__name__}"
        ) from None
    return fingerprint(value)


def _overlaps(values: Sequence[Any], tensors: Sequence[int]) -> int:
    """A bit for each tensor that overlaps another."""
    found, reach, furthest = 0, 0, 0
    for (low, high), n in sorted((values[n]._reach, n) for n in tensors):
        if low < reach and low < high:
            found |= 1 << n | 1 << furthest
        if high > reach:
            reach, furthest = high, n
    return found
