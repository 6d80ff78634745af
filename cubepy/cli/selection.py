"""Finds the kernels of a file that a command asks for, and the values to compile them with."""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cubepy.cli.scripts import import_file, output_on_stderr, run_script
from cubepy.compiler import Request
from cubepy.errors import ArgumentValueError, CompileError, CubeError
from cubepy.frontend.core.guards import fingerprint
from cubepy.ir.target import Target
from cubepy.ir.types import TYPES
from cubepy.kernel import Kernel
from cubepy.lang.function import CubeFunction
from cubepy.launch import export
from cubepy.launch.geometry import Geometry, as_triple
from cubepy.runtime import watching
from cubepy.tile_kernel import TileKernel
from cubepy.tuning.decorator import TunedKernel


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the command line asks for."""

    file: Path
    kernel: str | None
    definitions: Sequence[dict[str, str]]  # one for each specialisation
    cube_dims: Sequence[tuple[int, ...]]
    forall: bool = False
    launched: bool = False


class Specialisation(NamedTuple):
    """A kernel with all that it takes to compile it, except a target."""

    name: str  # no other kernel of the file has it
    kernel: Kernel
    values: dict[str, Any]
    dim: tuple[int, ...]
    forall: bool  # it was asked for, or launched, with an exact number of units

    def request(self, target: Target, checked: bool | None, rewrite: bool) -> Request:
        kernel = self.kernel
        checked = not kernel._allows_unchecked if checked is None else checked
        options = dataclasses.replace(kernel._options, print_ir=False)
        return export.export_request(
            kernel, options, target, self.values, self.dim, checked, rewrite, self.forall
        )


class Launches(watching.Watcher):
    """Records what a file's launches compile. A tuned kernel's trials are left out."""

    def __init__(self) -> None:
        self._found: dict[int, Request] = {}

    def asked(self, launched: watching.Launched) -> None:
        if isinstance(request := launched.origin, Request):
            if not request.kernel.__module__.startswith("cubepy."):
                self._found[id(request)] = request

    @classmethod
    def of_script(cls, file: Path) -> list[Request]:
        with output_on_stderr(), watching.watch(launches := cls()):
            try:
                run_script(file)
            except SystemExit as stop:
                if stop.code:
                    print(f"{file} exited with {stop.code}", file=sys.stderr)
        return [*launches._found.values()]

    @classmethod
    def of_import(cls, file: Path) -> tuple[ModuleType, list[Request]]:
        with output_on_stderr(), watching.watch(launches := cls()):
            try:
                return import_file(file), [*launches._found.values()]
            except SystemExit:
                raise CubeError(
                    f'{file} exits when it is imported: put that under `if __name__ == "__main__":`'
                ) from None


def specialisations(selection: Selection, as_launched: bool) -> list[Specialisation]:
    """With `as_launched`, a kernel that the file launches by `forall` is compiled for that."""
    source, found = _File(selection), dict[Any, Specialisation]()
    for definitions in selection.definitions:
        for one in source.specialised(definitions):
            forall = selection.forall or (as_launched and one.forall)
            dims = selection.cube_dims if not one.kernel._is_tiled else ()
            for dim in dims or [one.dim]:
                key = one.name, fingerprint(sorted(one.values.items())), as_triple(dim, "dim", 1)
                found.setdefault((*key, forall), one._replace(dim=dim, forall=forall))
    if not found:
        known = ", ".join(source.names[kernel] for kernel in source.own)
        what = f"no kernel named `{selection.kernel}`" if selection.kernel else "no kernel"
        hint = "a kernel is decorated with @cube(launch=True)"
        hint = f"its kernels are: {known}" if known else hint
        raise CompileError(f"{selection.file} has {what}", hint=hint)
    return list(found.values())


def numbered(found: Sequence[Specialisation]) -> Iterator[tuple[str, Specialisation]]:
    """Each specialisation with the stem of its files: NAME, then NAME-2, NAME-3 and so on."""
    seen = Counter[str]()
    for one in found:
        stem = re.sub(r"\W", "_", one.name)
        seen[stem.casefold()] += 1
        yield stem if (n := seen[stem.casefold()]) == 1 else f"{stem}-{n}", one


def _unwrapped(value: Any) -> Any:
    """The `Kernel` inside a tuned kernel or a tile kernel."""
    value = value.__wrapped__ if isinstance(value, TunedKernel) else value
    return value._kernel if isinstance(value, TileKernel) else value


class _File:
    """The user's file, imported. It is also run as a script if a kernel lacks values."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.module, self._on_import = Launches.of_import(selection.file)
        bound = {
            k: v
            for k, value in vars(self.module).items()
            if isinstance(v := _unwrapped(value), Kernel)
        }
        self.names: dict[CubeFunction, str] = {}
        for name, kernel in bound.items():
            self.names.setdefault(kernel, name)
        every = list(dict.fromkeys(bound.values()))
        self.own = [kernel for kernel in every if kernel.__module__ == self.module.__name__]
        if (wanted := selection.kernel) is None:
            self.kernels = self.own or every
        else:
            named = [kernel for kernel in every if kernel.__name__ == wanted]
            self.kernels = [bound[wanted]] if wanted in bound else named

    @functools.cached_property
    def _as_script(self) -> list[Request]:
        return Launches.of_script(self.selection.file)

    def specialised(self, definitions: dict[str, str]) -> list[Specialisation]:
        given = {name: self._value(name, text) for name, text in definitions.items()}
        dim = Geometry.of_units(1).dim if self.selection.forall else (64,)
        found, lacking = [], []
        for kernel in self.kernels:
            values = {name: given[name] for name in export.value_names(kernel) if name in given}
            if self.selection.launched or export.missing_values(kernel, values):
                lacking.append(kernel)
            else:
                found.append(Specialisation(self.names[kernel], kernel, values, dim, False))
        if self.kernels:
            _refuse_unknown(given, self.kernels)
        return found + self._as_launched(given, lacking) if lacking or not self.kernels else found

    def _as_launched(self, given: dict[str, Any], lacking: list[Kernel]) -> list[Specialisation]:
        """Takes the values that the command line lacks from the file's own launches."""
        imported = any(_same(k, request.kernel) for k in lacking for request in self._on_import)
        found = []
        for request in self._on_import if imported else self._as_script:
            kernel, values, grid = request.kernel, export.values_of(request), request.grid
            assert isinstance(kernel, Kernel)
            unbound = not self.kernels or self.selection.launched
            if any(_same(kernel, other) for other in lacking) or (
                unbound and self.selection.kernel in (None, kernel.__name__)
            ):
                values |= {name: given[name] for name in values.keys() & given.keys()}
                found.append(
                    Specialisation(self._name(kernel), kernel, values, grid.dim, grid.exact)
                )
        for kernel in lacking:
            if not any(_same(kernel, launch.kernel) for launch in found):
                error = self._not_launched(kernel, given)
                if not found:
                    raise error
                print(f"left out: {error}", file=sys.stderr)
        if not self.kernels and found:
            _refuse_unknown(given, [launch.kernel for launch in found])
        return found

    def _name(self, kernel: Kernel) -> str:
        """A name that no other kernel has. The closures of one factory get numbers."""
        if kernel not in self.names:
            twins = [known for known in self.names if _same(known, kernel)]
            taken = set(self.names.values())
            numbered = (f"{kernel.__name__}_{n}" for n in range(2, len(taken) + 3))
            free = next(name for name in (kernel.__name__, *numbered) if name not in taken)
            is_made = "<locals>" in kernel.__qualname__
            self.names[kernel] = self.names[twins[0]] if twins and not is_made else free
        return self.names[kernel]

    def _not_launched(self, kernel: Kernel, given: dict[str, Any]) -> CompileError:
        if not (missing := export.missing_values(kernel, given)):
            return CompileError(f"the file does not launch {kernel.__name__}", kernel._location)
        return CompileError(
            f"{kernel.__name__} needs {', '.join(f'`{name}`' for name in missing)}, "
            "and the file does not launch it",
            kernel._location,
            "add " + " ".join(f"-D {name}=VALUE" for name in missing),
        )

    def _value(self, name: str, text: str) -> Any:
        """A Python expression, which may use the file's names and the types; else a bare word."""
        try:
            return eval(text, {"np": np, "true": True, "false": False} | TYPES | vars(self.module))
        except Exception as error:
            if isinstance(error, NameError) and text.isidentifier():
                return text
            raise ArgumentValueError(f"-D {name}={text}: {type(error).__name__}: {error}") from None


def _refuse_unknown(given: dict[str, Any], kernels: Sequence[Kernel]) -> None:
    known = list(dict.fromkeys(name for kernel in kernels for name in export.value_names(kernel)))
    if unknown := [name for name in given if name not in known]:
        raise ArgumentValueError(
            f"-D {unknown[0]}: no kernel has such a value; they have: {', '.join(known) or 'none'}"
        )


def _same(a: CubeFunction, b: CubeFunction) -> bool:
    """Whether they have one definition. Running an imported file makes new kernel objects."""
    return a.__qualname__ == b.__qualname__ and a._location.line == b._location.line
