"""Finds a file's kernels and their comptime values, compiles them, and writes the results."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cubepy import compiler, scripts
from cubepy.errors import ArgumentValueError, CompileError, CubeError
from cubepy.frontend.guards import fingerprint
from cubepy.ir.printer import print_function
from cubepy.ir.types import TYPES
from cubepy.kernel import Kernel
from cubepy.lang.function import CubeFunction
from cubepy.launch import export
from cubepy.launch.dispatch import Dispatcher
from cubepy.passes.notes import Explanation
from cubepy.tile_kernel import TileKernel

_SUFFIXES = {"spirv": ".spv", "ptx": ".ptx", "ir": ".ir"}
_COMMENTS = {"spirv": ";", "ptx": "//", "ir": "#"}


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the command line asks for."""

    file: Path
    kernel: str | None
    definitions: dict[str, str]
    cube_dim: tuple[int, ...] | None
    checked: bool | None
    rewrite: bool
    arch: str | None = None


class Specialisation(NamedTuple):
    kernel: Kernel
    values: dict[str, Any]
    dim: tuple[int, ...]


class Dump(NamedTuple):
    name: str  # NAME, then NAME-2...
    compiled: export.CompiledKernel


def dump(form: str, selection: Selection) -> list[Dump]:
    target = export.export_target("spirv" if form == "spirv" else "ptx", selection.arch)
    dumps, seen = [], Counter[str]()
    for kernel, values, dim in specialisations(selection):
        checked = not kernel._allows_unchecked if selection.checked is None else selection.checked
        options = dataclasses.replace(kernel._options, print_ir=False)
        request = export.export_request(
            kernel, options, target, values, dim, checked, selection.rewrite
        )
        if form == "ir":
            text = print_function(compiler.optimized(request))
            compiled = export.CompiledKernel(text, text.encode(), {})
        else:
            compiled = export.export(request)
        seen[name := kernel.__name__] += 1
        dumps.append(Dump(name if seen[name] == 1 else f"{name}-{seen[name]}", compiled))
    return dumps


def explain(file: Path, name: str | None) -> list[str]:
    with _output_on_stderr(), _launches() as launched:
        _ran(file)
    texts = []
    for request in launched:
        if name in (None, request.kernel.__name__):
            values = "".join(f", {k}={v}" for k, v in export.values_of(request).items())
            title = f"{request.kernel.__name__} (dim {request.grid.dim}{values})"
            texts.append(str(Explanation(title, compiler.compile_kernel(request).notes)))
    if not texts:
        raise CubeError(f"{file} launches no kernel" + f" named `{name}`" * bool(name))
    return list(dict.fromkeys(texts))


def specialisations(selection: Selection) -> list[Specialisation]:
    with _output_on_stderr(), _launches() as launched:
        module = _imported(selection.file)
    names = {k: v._kernel if isinstance(v, TileKernel) else v for k, v in vars(module).items()}
    kernels = list(dict.fromkeys(value for value in names.values() if isinstance(value, Kernel)))
    own = [kernel for kernel in kernels if kernel.__module__ == module.__name__]
    if selection.kernel:
        named = names.get(selection.kernel)
        kernels = (
            [named]
            if isinstance(named, Kernel)
            else [k for k in kernels if k.__name__ == selection.kernel]
        )
    else:
        kernels = own or kernels
    given = {name: _value(name, text, module) for name, text in selection.definitions.items()}
    found, lacking = [], []
    for kernel in kernels:
        values = {name: given[name] for name in export.value_names(kernel) if name in given}
        if export.missing_values(kernel, values):
            lacking.append(kernel)
        else:
            found.append(Specialisation(kernel, values, selection.cube_dim or (64,)))
    if kernels:
        _refuse_unknown(given, kernels)
    if lacking or not kernels:
        if not any(_same(kernel, launch.kernel) for kernel in lacking for launch in launched):
            with _output_on_stderr(), _launches() as launched:
                _ran(selection.file)
        found += _as_launched(selection, given, launched, kernels, lacking)
    if not found:
        known = ", ".join(kernel.__name__ for kernel in own)
        what = f"no kernel named `{selection.kernel}`" if selection.kernel else "no kernel"
        hint = (
            f"its kernels are: {known}"
            if known
            else "a kernel is decorated with @cube(launch=True)"
        )
        raise CompileError(f"{selection.file} has {what}", hint=hint)
    return found


def _as_launched(
    selection: Selection,
    given: dict[str, Any],
    launched: list[compiler.Request],
    kernels: list[Kernel],
    lacking: list[Kernel],
) -> list[Specialisation]:
    found: dict[Any, Specialisation] = {}
    for request in launched:
        kernel, values, dim = (
            request.kernel,
            export.values_of(request),
            selection.cube_dim or request.grid.dim,
        )
        assert isinstance(kernel, Kernel)
        wanted = (
            any(_same(kernel, other) for other in lacking)
            if kernels
            else selection.kernel in (None, kernel.__name__)
        )
        if wanted:
            values |= {name: given[name] for name in values.keys() & given.keys()}
            found.setdefault(
                (kernel, fingerprint(values), dim), Specialisation(kernel, values, dim)
            )
    for kernel in lacking:
        if not any(_same(kernel, launch.kernel) for launch in found.values()):
            missing = export.missing_values(kernel, given)
            error = CompileError(
                f"{kernel.__name__} needs {', '.join(f'`{name}`' for name in missing)}, "
                "and the file does not launch it",
                kernel._location,
                "add " + " ".join(f"-D {name}=VALUE" for name in missing),
            )
            if not found:
                raise error
            print(f"left out: {error}", file=sys.stderr)
    if not kernels and found:
        _refuse_unknown(given, [launch.kernel for launch in found.values()])
    return list(found.values())


def _refuse_unknown(given: dict[str, Any], kernels: Sequence[Kernel]) -> None:
    known = list(dict.fromkeys(name for kernel in kernels for name in export.value_names(kernel)))
    if unknown := [name for name in given if name not in known]:
        raise ArgumentValueError(
            f"-D {unknown[0]}: no kernel has such a value; they have: {', '.join(known) or 'none'}"
        )


def _same(a: CubeFunction, b: CubeFunction) -> bool:
    """Running a file as a script defines its kernels again."""
    return a.__qualname__ == b.__qualname__ and a._location.line == b._location.line


def _value(name: str, text: str, module: ModuleType) -> Any:
    """A Python expression, which may use the file's names and the types; else a bare word."""
    try:
        return eval(text, {"np": np, "true": True, "false": False} | TYPES | vars(module))
    except Exception as error:
        if isinstance(error, NameError) and text.isidentifier():
            return text
        raise ArgumentValueError(f"-D {name}={text}: {type(error).__name__}: {error}") from None


def _imported(file: Path) -> ModuleType:
    try:
        return scripts.import_file(file)
    except SystemExit:
        raise CubeError(
            f'{file} exits when it is imported: put that under `if __name__ == "__main__":`'
        ) from None


def _ran(file: Path) -> None:
    try:
        scripts.run_script(file)
    except SystemExit as stop:
        if stop.code:
            print(f"{file} exited with {stop.code}", file=sys.stderr)


@contextlib.contextmanager
def _launches() -> Iterator[list[compiler.Request]]:
    launched: list[compiler.Request] = []
    plain = Dispatcher.request

    def recording(self: Dispatcher, *args: Any) -> Any:
        client, request = plain(self, *args)
        if not request.kernel.__module__.startswith("cubepy."):
            launched.append(request)
        return client, request

    Dispatcher.request = recording  # type: ignore[method-assign, assignment]
    try:
        yield launched
    finally:
        Dispatcher.request = plain  # type: ignore[method-assign]


@contextlib.contextmanager
def _output_on_stderr() -> Iterator[None]:
    """At the level of file descriptors too, for child processes and C code."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _firsts(dumps: Sequence[Dump]) -> list[Dump]:
    """Each kernel's first specialisation."""
    firsts = [dump for dump in dumps if "-" not in dump.name]
    if left_out := [dump.name for dump in dumps if "-" in dump.name]:
        print(
            f"left out {', '.join(left_out)}: -o DIR writes every specialisation", file=sys.stderr
        )
    return firsts


def as_text(form: str, dumps: Sequence[Dump]) -> str:
    dumps = _firsts(dumps)
    if len(dumps) == 1:
        return dumps[0].compiled.text
    return "\n".join(f"{_COMMENTS[form]} {name}\n{compiled.text}" for name, compiled in dumps)


def write(form: str, dumps: Sequence[Dump], output: str) -> list[Path]:
    """To a file, which takes the first specialisation of one kernel, or to a folder."""
    path = Path(output)
    if path.is_dir() or output.endswith(("/", os.sep)) or not path.suffix:
        targets = [(path / (name + _SUFFIXES[form]), compiled) for name, compiled in dumps]
    elif len(names := dict.fromkeys(name.partition("-")[0] for name, _ in dumps)) > 1:
        raise ArgumentValueError(
            f"{output} can hold one kernel: name one of {', '.join(names)}, or give a folder"
        )
    elif path.suffix in (".json", ".py"):
        raise ArgumentValueError(f"{output} is not a name for code: end it with {_SUFFIXES[form]}")
    else:
        targets = [(path, _firsts(dumps)[0].compiled)]
    written = []
    for file, compiled in targets:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(compiled.binary)
        written.append(file)
        if compiled.manifest:
            written.append(file.with_suffix(".json"))
            written[-1].write_text(json.dumps(compiled.manifest, indent=2) + "\n", "ascii")
    return written
