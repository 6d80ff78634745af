"""The dump commands and `explain`: a file's kernels as text, or as files with manifests."""

from __future__ import annotations

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cubepy.cli.selection import Launches, Selection, Specialisation, specialisations
from cubepy.codegen.manifest import SUFFIXES
from cubepy.compiler import driver
from cubepy.errors import ArgumentValueError, CubeError
from cubepy.ir.notes import Explanation
from cubepy.ir.printer import print_function
from cubepy.launch import export

_SUFFIXES = SUFFIXES | {"ir": ".ir"}
_COMMENTS = {"spirv": ";", "ptx": "//", "ir": "#"}


class Dump(NamedTuple):
    name: str
    compiled: export.CompiledKernel


def numbered(found: Sequence[Specialisation]) -> Iterator[tuple[str, Specialisation]]:
    """With names for their files: NAME, then NAME-2..."""
    seen = Counter[str]()
    for one in found:
        stem = re.sub(r"\W", "_", one.name)
        seen[stem.casefold()] += 1
        yield stem if (n := seen[stem.casefold()]) == 1 else f"{stem}-{n}", one


def dump(
    form: str, selection: Selection, checked: bool | None, rewrite: bool, arch: str | None = None
) -> list[Dump]:
    target, dumps = export.export_target("spirv" if form == "spirv" else "ptx", arch), []
    for name, one in numbered(specialisations(selection, as_launched=selection.launched)):
        request = one.request(target, checked, rewrite)
        if form == "ir":
            text = print_function(driver.optimized(request))
            dumps.append(Dump(name, export.CompiledKernel(text, text.encode(), {})))
        else:
            dumps.append(Dump(name, export.export(request, one.name)))
    return dumps


def explain(file: Path, name: str | None) -> list[str]:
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


def write(form: str, dumps: Sequence[Dump], output: str) -> list[Path]:
    """To a file, which takes the first specialisation of one kernel, or to a folder."""
    path = Path(output)
    if path.exists() and not (path.is_dir() or path.is_file()):
        raise ArgumentValueError(f"{output} is not a file or a folder: leave out -o to print")
    if path.is_dir() or output.endswith(("/", os.sep)) or not path.suffix:
        targets = [(path / (name + _SUFFIXES[form]), compiled) for name, compiled in dumps]
    elif len(names := dict.fromkeys(name.partition("-")[0] for name, _ in dumps)) > 1:
        raise ArgumentValueError(
            f"{output} can hold one kernel: name one of {', '.join(names)}, or give a folder"
        )
    elif path.suffix.lower() in {".json", ".py", *SUFFIXES.values()} - {_SUFFIXES[form]}:
        raise ArgumentValueError(f"{output} is not a name for this: end it with {_SUFFIXES[form]}")
    else:
        targets = [(path, _firsts(dumps)[0].compiled)]
    return save(dict(targets))


def save(files: Mapping[Path, export.CompiledKernel]) -> list[Path]:
    """Each one's code, and beside it the manifest."""
    for file in (file for file, compiled in files.items() if compiled.manifest):
        if _is_other_json(beside := file.with_suffix(".json")):
            raise ArgumentValueError(
                f"the manifest of {file.name} would replace {beside}, which is not a manifest: "
                "remove it, or write somewhere else"
            )
    return [path for file, compiled in files.items() for path in _saved(file, compiled)]


def _is_other_json(path: Path) -> bool:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return bool(found) and not (isinstance(found, dict) and "format_version" in found)


def _saved(file: Path, compiled: export.CompiledKernel) -> list[Path]:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(compiled.binary)
    if not compiled.manifest:
        return [file]
    file.with_suffix(".json").write_text(json.dumps(compiled.manifest, indent=2) + "\n", "ascii")
    return [file, file.with_suffix(".json")]
