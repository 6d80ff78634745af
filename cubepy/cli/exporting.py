"""`cubepy export`: every module that `cubepy.load` needs for a file's kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cubepy.cli.saving import save_export
from cubepy.cli.selection import Selection, Specialisation, numbered, specialisations
from cubepy.codegen.literals import as_json
from cubepy.codegen.manifest import SUFFIXES
from cubepy.codegen.targets import DEFAULT_ARCH, LAVAPIPE_LOOP_LIMIT, X86_LEVELS, cpu_target
from cubepy.errors import ArgumentValueError, CompileError, FeatureNotSupported
from cubepy.frontend.core.guards import fingerprint
from cubepy.launch.export import CompiledKernel, cpu_archs, export, export_target
from cubepy.launch.geometry import as_option

_LOADABLE = ("spirv", "ptx", "cpu")  # by `cubepy.load`


class _Platform(NamedTuple):
    target: str
    arch: str | None
    is_asked_for: bool  # so a kernel that cannot be compiled for it is an error


class _Form(NamedTuple):
    """A specialisation for one kind of launch. `checked` is None for both with and without."""

    stem: str
    one: Specialisation
    checked: bool | None


def _platforms(targets: Sequence[str], archs: Sequence[str]) -> list[_Platform]:
    named = {
        "ptx": [arch for arch in archs if arch.startswith("sm_")],
        "cpu": [arch for arch in archs if not arch.startswith("sm_")],
    }
    if unused := [arch for target in named.keys() - (targets or named) for arch in named[target]]:
        raise ArgumentValueError(f"--arch {unused[0]} is for a target that --target leaves out")
    found = []
    for target in dict.fromkeys(targets or _LOADABLE):
        if chosen := named.get(target):
            found += [_Platform(target, arch, True) for arch in dict.fromkeys(chosen)]
        else:
            found.append(_Platform(target, _default_arch(target), bool(targets)))
    for platform in found:
        export_target(*platform[:2])  # a wrong one is refused before the file is run
    return found


def _default_arch(target: str) -> str | None:
    if target != "cpu":
        return DEFAULT_ARCH if target == "ptx" else None
    own = set(cpu_target().arch.split())
    return [arch for arch in cpu_archs() if X86_LEVELS.get(arch, own) <= own][-1]


def _compiled(
    one: Specialisation, platform: _Platform, checked: bool, rewrite: bool
) -> CompiledKernel:
    target = export_target(*platform[:2])
    if checked and platform.target == "spirv":
        # The module may be loaded on a driver that ends long loops silently. With this limit, a
        # kernel that has such loops ends with a few instructions that turn that into a fault.
        target = dataclasses.replace(target, loop_limit=LAVAPIPE_LOOP_LIMIT)
    compiled = export(one.request(target, checked, rewrite), one.name)
    if "atomic_cas" not in compiled.manifest["features"]:
        return compiled
    try:  # wgpu cannot run a compare-and-swap, so it is kept only where the kernel wrote one
        plainer = dataclasses.replace(target, features=target.features - {"atomic_cas"})
        return export(one.request(plainer, checked, rewrite), one.name)
    except FeatureNotSupported:
        return compiled


def _modules(
    form: _Form, platform: _Platform, rewrite: bool
) -> Iterator[tuple[str, CompiledKernel]]:
    """Each module with its file's name. The shortest name is for the kernel as written."""
    stem, one, checked = form
    usual = not one.kernel._allows_unchecked
    checks = dict.fromkeys([usual, True]) if checked is None else [checked]
    for is_checked, is_rewritten in itertools.product(checks, dict.fromkeys([False, rewrite])):
        parts = [stem, "rewritten" * is_rewritten, "checked" * (is_checked and len(checks) > 1)]
        for arch, compiled in _by_arch(one, platform, is_checked, is_rewritten).items():
            yield ".".join(filter(None, [*parts, arch])) + SUFFIXES[platform.target], compiled


def _by_arch(
    one: Specialisation, platform: _Platform, checked: bool, rewrite: bool
) -> dict[str | None, CompiledKernel]:
    """WGSL that emulates planes gets a second module, which uses the device's own."""
    found = {platform.arch: _compiled(one, platform, checked, rewrite)}
    if platform.target == "wgsl" and found[None].manifest["shared_bytes"]:
        with contextlib.suppress(FeatureNotSupported):  # WGSL has no barrier for a subgroup
            faster = _compiled(one, platform._replace(arch="subgroups"), checked, rewrite)
            found |= {"subgroups": faster} if faster.manifest["features"] else {}
    return found


def _with_forall(
    found: Sequence[Specialisation], checked: bool | None, rewrite: bool
) -> Iterator[tuple[str, Specialisation, list[_Form]]]:
    """Each specialisation with its forms: itself, and one for `forall` if there is none yet."""
    served = {(one.name, fingerprint(one.values)) for one in found if one.forall}
    for stem, one in numbered(found):
        forms = [_Form(stem, one, checked)]
        key = one.name, fingerprint(one.values)
        if rewrite and not one.kernel._is_tiled and key not in served:
            served.add(key)
            forms.append(_Form(f"{stem}.forall", one._replace(forall=True), checked is not False))
        yield stem, one, forms


def export_file(
    selection: Selection,
    folder: Path,
    targets: Sequence[str],
    archs: Sequence[str],
    checked: bool | None,
    rewrite: bool,
) -> Iterator[str]:
    """Yields lines of progress. Nothing is written until all have compiled."""
    platforms, files = _platforms(targets, archs), dict[str, CompiledKernel]()
    found = specialisations(selection, as_launched=True)
    for stem, one, forms in _with_forall(found, checked, rewrite):
        failures: dict[_Platform, Exception] = {}
        for platform in platforms:
            try:
                files |= dict(pair for form in forms for pair in _modules(form, platform, rewrite))
            except (CompileError, FeatureNotSupported) as error:
                failures[platform] = error
                if platform.is_asked_for or len(failures) == len(platforms):
                    raise
        for platform, failure in failures.items():
            print(f"left out {stem} for {platform.target}: {failure}", file=sys.stderr)
        values = "".join(f"{name}={as_json(value)}, " for name, value in one.values.items())
        dim = as_option(one.dim)
        size = "tiles" if one.kernel._is_tiled else "forall " * one.forall + f"dim {dim}"
        built = ", ".join(p.arch or p.target for p in platforms if p not in failures)
        yield f"{stem}: {values}{size}; for {built}"
    written, removed = save_export(folder, files)
    earlier = f", and removed {len(removed)} of the same kernels' earlier export" * bool(removed)
    yield f"wrote {len(written)} files to {folder}{earlier}"
