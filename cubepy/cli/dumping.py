"""The dump commands and `explain`: a file's kernels as text, or as files with manifests."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cubepy.cli.saving import save_dump
from cubepy.cli.selection import Launches, Selection, numbered, specialisations
from cubepy.codegen.manifest import SUFFIXES
from cubepy.compiler import driver
from cubepy.errors import ArgumentValueError, CubeError
from cubepy.ir.notes import Explanation
from cubepy.ir.printer import print_function
from cubepy.launch import export

_SUFFIXES = SUFFIXES | {"ir": ".ir"}
_COMMENTS = {"spirv": ";", "wgsl": "//", "ptx": "//", "ir": "#"}


class Dump(NamedTuple):
    name: str
    compiled: export.CompiledKernel


def dump(
    form: str, selection: Selection, checked: bool | None, rewrite: bool, arch: str | None = None
) -> list[Dump]:
    target, dumps = export.export_target("ptx" if form == "ir" else form, arch), []
    for name, one in numbered(specialisations(selection, as_launched=selection.launched)):
        request = one.request(target, checked, rewrite)
        if form == "ir":
            text = print_function(driver.optimized(request))
            dumps.append(Dump(name, export.CompiledKernel(text, text.encode(), {})))
        else:
            dumps.append(Dump(name, export.export(request, one.name)))
    return dumps


def explain_launches(file: Path, name: str | None) -> list[str]:
    """Runs the file, and says which rewrites each of its launches got."""
    texts = []
    for request in Launches.of_script(file):
        if name in (None, request.kernel.__name__):
            facts = [] if request.kernel._is_tiled else [f"dim {request.grid.dim}"]
            facts += [f"{key}={value}" for key, value in export.values_of(request).items()]
            title = f"{request.kernel.__name__} ({', '.join(facts)})"
            texts.append(str(Explanation(title, driver.compile_kernel(request).notes)))
    if not texts:
        raise CubeError(f"{file} launches no kernel" + f" named `{name}`" * bool(name))
    return list(dict.fromkeys(texts))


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


def write_dumps(form: str, dumps: Sequence[Dump], output: str) -> list[Path]:
    """To a file, which takes the first specialisation of one kernel, or to a folder."""
    path = Path(output)
    if path.exists() and not (path.is_dir() or path.is_file()):
        raise ArgumentValueError(f"{output} is not a file or a folder: leave out -o to print")
    if path.is_dir() or output.endswith(("/", os.sep)) or not path.suffix:
        modules = {name + _SUFFIXES[form]: compiled for name, compiled in dumps}
        return save_dump(path, modules, spares_exports=True)
    if len(names := dict.fromkeys(name.partition("-")[0] for name, _ in dumps)) > 1:
        raise ArgumentValueError(
            f"{output} can hold one kernel: name one of {', '.join(names)}, or give a folder"
        )
    if path.suffix.lower() in {".json", ".py", *SUFFIXES.values()} - {_SUFFIXES[form]}:
        raise ArgumentValueError(f"{output} is not a name for this: end it with {_SUFFIXES[form]}")
    return save_dump(path.parent, {path.name: _firsts(dumps)[0].compiled}, spares_exports=False)
