"""An exported kernel. Its parameters come from the manifests, and it launches like any other."""

from __future__ import annotations

import copy
import inspect
import operator
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.literals import canonical
from cubepy.codegen.manifest import Json
from cubepy.errors import ArgumentValueError, LaunchError
from cubepy.frontend.core.guards import Guards
from cubepy.ir.types import NUMBER_TYPES
from cubepy.kernel import Kernel
from cubepy.lang.annotations import Declared
from cubepy.lang.types import VectorOf
from cubepy.launch.geometry import Geometry
from cubepy.launch.launchable import Launchable, Size
from cubepy.launch.launcher import Launcher
from cubepy.launch.lookup import Lookup, Specialisation, overlaps
from cubepy.launch.parameters import Parameter
from cubepy.launch.premises import are_disjoint
from cubepy.launch.runner import Run, runner
from cubepy.loading.matching import Match, Omitted, describe, not_exported
from cubepy.loading.module import Module
from cubepy.runtime import watching
from cubepy.runtime.attributes import PLAIN
from cubepy.runtime.client import Client
from cubepy.tile_kernel import TileLaunchable

_ANY_NUMBER = TypeVar("_ANY_NUMBER")  # the class of such an argument helps to pick the module


def _parameter(entry: Json) -> Parameter:
    kind, fields = entry["kind"], tuple(map(_parameter, entry.get("fields", ())))
    length = len(fields) if kind == "vector" else entry.get("vector")
    columns = operator.index(entry.get("columns", 0))
    spelling = VectorOf(None, operator.index(length), columns) if length else None
    role = "value" if kind in ("scalar", "struct", "vector") else kind
    declared = Declared(role, _ANY_NUMBER if kind == "scalar" else spelling, "optional" in entry)
    return Parameter(entry["name"], declared, fields)


def _merged_signature(signatures: Sequence[list[Json]]) -> list[Json]:
    """One signature for all the modules. A parameter that only some of them take is optional."""
    merged = []
    for entries in zip(*signatures, strict=True):
        entry = next((each for each in entries if each["kind"] != "comptime"), entries[0])
        if "fields" in entry:
            entry = entry | {"fields": _merged_signature([each["fields"] for each in entries])}
        elif absent := [each for each in entries if each["kind"] != entry["kind"]]:
            entry = absent[0] | entry | {"optional": True}
        merged.append(entry)
    return merged


def _has_default(entry: Json) -> bool:
    return all(map(_has_default, entry["fields"])) if "fields" in entry else "default" in entry


def _default(entry: Json) -> Any:
    empty = inspect.Parameter.empty
    if entry["kind"] == "comptime":
        return Omitted(canonical(entry["default"]) if "default" in entry else None)
    if (fields := entry.get("fields")) and fields[0]["name"].endswith("]"):  # a vector or tuple
        return tuple(map(_default, fields)) if all(map(_has_default, fields)) else empty
    default = entry.get("default", empty)
    if not isinstance(default, str):
        return default
    # JSON has no complex number, infinity or NaN, so these are the number's `repr`.
    return complex(default[max(default.find("("), 0) :]) if "j" in default else float(default)


def _signature(entries: list[Json]) -> list[inspect.Parameter]:
    """Comptime parameters get a default too, unless a required positional parameter follows."""
    found: list[inspect.Parameter] = []
    kinds, may_omit = inspect.Parameter, True
    for entry in entries[::-1]:
        default = _default(entry)
        if entry.get("keyword_only"):
            found.append(kinds(entry["name"], kinds.KEYWORD_ONLY, default=default))
            continue
        may_omit &= default is not kinds.empty
        default = default if may_omit else kinds.empty
        found.append(kinds(entry["name"], kinds.POSITIONAL_OR_KEYWORD, default=default))
    return found[::-1]


class _Modules(Lookup):
    """Finds the code for a launch among modules, where a kernel with source would compile it."""

    def __init__(self, modules: Sequence[Module]) -> None:
        entries = _merged_signature([module.manifest["signature"] for module in modules])
        super().__init__(modules[0].name, list(map(_parameter, entries)), _signature(entries))
        self.modules = modules
        self._loaded: dict[Hashable, Specialisation] = {}
        self._variants: dict[tuple[bool, ...], _Modules] = {}

    def variant(self, leaves: Sequence[Any]) -> Lookup:
        if (absent := tuple([leaves[n] is None for n in self._optional])) not in self._variants:
            self._variants[absent] = _Modules(self._taking(leaves))
        return self._variants[absent]

    def _taking(self, leaves: Sequence[Any]) -> list[Module]:
        """The modules that were exported without exactly those optional arguments that are None."""
        absent = {n: leaves[n] is None for n in self._optional}
        found = [
            module
            for module in self.modules
            if all((module.leaves[n]["kind"] == "comptime") == no for n, no in absent.items())
        ]
        if not found:
            asked = [f"`{self.leaves[n].name}` {'None' if absent[n] else 'given'}" for n in absent]
            raise ArgumentValueError(not_exported(self.name, " and ".join(asked), self.modules))
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return _Modules, (self.modules,)

    def explain(self, launcher: Launcher, args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
        raise LaunchError(f"{self.name} is compiled already: explain the kernel in its source")

    def _code_for(
        self, client: Client, launcher: Launcher, key: Hashable, values: Sequence[Any]
    ) -> Specialisation:
        overlapping = overlaps(values, self._tensors)
        module = Match(client, launcher, values, overlapping).best(self.name, self._taking(values))
        written = self._written(module.plan, values)
        at = [n for n, leaf in enumerate(self.leaves) if not leaf.is_comptime]
        shared = [position for position, n in enumerate(at) if overlapping >> n & 1]
        shared *= any(overlapping >> n & 1 for n in written)
        special = launcher._attributes is not PLAIN
        if (found := self._loaded.get(form := (module, client, special, *shared))) is None:
            _warn_of_long_loops(module, client)
            program, leaves = module.program(client, shared), [module.leaves[n] for n in at]
            scalars = {
                n: NUMBER_TYPES[e["type"]] for n, e in enumerate(leaves) if e["kind"] == "scalar"
            }
            with watching.preparing("load", self.name, client):
                run, code = runner(client, program, self.leaves, scalars, special)
            found = Specialisation(
                lambda: True, run, written, Guards(), code, module.dim, program.plan
            )
            self._loaded[form] = found
        places = {leaf["name"]: n for n, leaf in enumerate(module.leaves)}
        for names in module.manifest.get("disjoint", ()):
            group = [places[name] for name in names]
            if len(group) == 1:
                may_repeat = not values[group[0]]._layout.contiguous
            else:
                may_repeat = all(overlapping >> n & 1 for n in group)
            if may_repeat:
                found = found._replace(run=_if_disjoint(found.run, self.name, names, group))
        # The launcher's key only says that the count may be over the limit, so check each launch.
        may_be_over = launcher._geometry.grid(client._target, client.name).folded
        if may_be_over and not found.plan.grid.folded:
            return found._replace(run=_within_limits(found.run, found.plan))
        return found


def _if_disjoint(run: Run, kernel: str, names: Sequence[str], leaves: Sequence[int]) -> Run:
    def checked(launcher: Launcher, *values: Any) -> None:
        if not are_disjoint(*(values[n] for n in leaves)):
            what = "` and `".join(names)
            raise ArgumentValueError(
                f"the export of {kernel} updates `{what}` with no atomics, so no two of the items "
                "may overlap: pass a copy, or launch the kernel from its source"
            )
        run(launcher, *values)

    return checked


def _within_limits(run: Run, plan: LaunchPlan) -> Run:
    def limited(launcher: Launcher, *values: Any) -> None:
        cubes = plan.cubes(launcher._count, launcher._extent)
        if any(map(operator.gt, cubes, plan.max_count)):
            raise ArgumentValueError(
                f"the export of {plan.kernel} would need {cubes} cubes, which is over the device's "
                f"limit of {plan.max_count}: export it with a larger --cube-dim"
            )
        run(launcher, *values)

    return limited


def _warn_of_long_loops(module: Module, client: Client) -> None:
    if module.may_be_cut_short(client):
        message = (
            f"{client.properties.name} silently ends loops after {client._target.loop_limit} trips "
            f"in all for each unit, and this export of {module.name} cannot detect that: "
            "export it again, with checks"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class LoadedKernel(Launchable):
    """A `@cube` kernel of an export. A comptime argument with one exported value is optional."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self.__name__, self._allows_unchecked, self._launchers = modules[0].name, True, {}
        self._modules = _Modules(modules)

    @property
    def _dispatcher(self) -> _Modules:
        return self._modules

    def _covering(self, extent: Size) -> Geometry:
        """The geometry of `forall`, with a cube dim that was exported."""
        usual = super()._covering(extent)
        dims = [module.dim for module in self._modules.modules if module.manifest["forall"]]
        return usual if not dims or usual.dim in dims else Geometry.of_units(extent, dims[0])

    @property
    def manifests(self) -> list[Json]:
        return [copy.deepcopy(module.manifest) for module in self._modules.modules]

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedKernel, (self._modules.modules,)

    def __repr__(self) -> str:
        return f"<exported {'; '.join(dict.fromkeys(map(describe, self._modules.modules)))}>"


class LoadedTileKernel(TileLaunchable):
    """A tile kernel of an export. Call it with partitions, or give it a grid first."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self._instances = LoadedKernel(modules)
        super().__init__(cast(Kernel, self._instances), None, None, None, True)

    @property
    def manifests(self) -> list[Json]:
        return self._instances.manifests

    def __repr__(self) -> str:
        return repr(self._instances)
