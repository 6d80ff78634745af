"""Writes modules and their manifests into a folder, for the dumps and `export`.

It replaces only what cubepy wrote, and all the files change together or not at all.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from importlib import resources
from pathlib import Path

from cubepy.codegen.manifest import SUFFIXES
from cubepy.errors import ArgumentValueError, FormatError
from cubepy.launch.export import CompiledKernel
from cubepy.loading import journal
from cubepy.loading.module import code_beside, read_manifest

Modules = Mapping[str, CompiledKernel]  # by the name of the code's file
_ES_MODULE, _WGSL_INDEX = "cubepy.mjs", "wgsl-modules.json"


def save_export(folder: Path, modules: Modules) -> tuple[list[str], list[str]]:
    """The names of the files written, and of those removed.

    The same kernels' earlier modules go, or `cubepy.load` would launch them as today's source.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with journal.locked(folder, to_write=True):
        present = journal.current_files(folder)
        files = _contents(modules, present)
        removals = [name for name in _earlier_files(modules, present) if name not in files]
        files |= _for_browsers(present.keys() - set(removals) | files.keys(), present)
        journal.commit(folder, files, removals)
    return list(files), removals


def _for_browsers(names: Collection[str], present: Mapping[str, Path]) -> dict[str, bytes]:
    """The ES module and the list of WGSL modules, for a folder that will hold these files."""
    stems = {name.removesuffix(".wgsl") for name in names if name.endswith(".wgsl")}
    stems = {stem for stem in stems if f"{stem}.json" in names}
    if not stems and _WGSL_INDEX not in present:
        return {}
    script = resources.files("cubepy.codegen.wgsl").joinpath(_ES_MODULE).read_bytes()
    if _ES_MODULE in present and b"`cubepy export" not in present[_ES_MODULE].read_bytes()[:100]:
        raise ArgumentValueError(
            f"this would replace {present[_ES_MODULE]}, which cubepy did not write: "
            "remove it, or write somewhere else"
        )
    return {_ES_MODULE: script, _WGSL_INDEX: (json.dumps(sorted(stems), indent=2) + "\n").encode()}


def save_dump(folder: Path, modules: Modules, *, spares_exports: bool) -> list[Path]:
    """The files written. With `spares_exports`, it refuses to replace a part of an export."""
    folder.mkdir(parents=True, exist_ok=True)
    with journal.locked(folder, to_write=True):
        present = journal.current_files(folder)
        files = _contents(modules, present)
        # Beside `scale.spv`, an export has modules with names such as `scale.rewritten.spv`.
        prefixes = tuple(f"{Path(name).stem}." for name in modules if name in present)
        related = {name: path for name, path in present.items() if path.stem.startswith(prefixes)}
        if spares_exports and (left := _earlier_files(modules, related)):
            raise ArgumentValueError(
                f"this would replace a part of the export in {folder}, and leave {left[0]} "
                "as it was: use `cubepy export`, or write somewhere else"
            )
        journal.commit(folder, files)
    return [folder / name for name in files]


def _contents(modules: Modules, present: Mapping[str, Path]) -> dict[str, bytes]:
    files = {}
    for name, module in modules.items():
        files[name] = module.binary
        if module.manifest:
            if _is_other_json(beside := Path(name).with_suffix(".json").name, present):
                raise ArgumentValueError(
                    f"the manifest of {name} would replace {present[beside]}, which is not a "
                    "manifest: remove it, or write somewhere else"
                )
            files[beside] = (json.dumps(module.manifest, indent=2) + "\n").encode()
    return files


def _is_other_json(name: str, present: Mapping[str, Path]) -> bool:
    """Whether the file is somebody else's. A damaged manifest is known by the code beside it."""
    if name not in present or not (data := present[name].read_bytes()).strip():
        return False
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        return not code_beside(name, present)
    is_versioned = isinstance(found, dict) and "format_version" in found
    return not (is_versioned and ("kernel" in found or code_beside(name, present)))


def _earlier_files(modules: Modules, present: Mapping[str, Path]) -> list[str]:
    """The manifests and code that the folder already has for these kernels."""
    kernels = [module.manifest["name"] for module in modules.values() if module.manifest]
    found: list[str] = []
    for name in sorted(name for name in present if name.endswith(".json")):
        try:
            manifest = read_manifest(name, present)
        except FormatError as error:
            if isinstance(error.__cause__, OSError):  # it may be one of them, and load later
                raise
            continue
        if manifest and manifest.get("name") in kernels:
            suffix = SUFFIXES.get(str(manifest.get("target")))
            found += [name, *(p.name for p in code_beside(name, present) if p.suffix == suffix)]
    return found
