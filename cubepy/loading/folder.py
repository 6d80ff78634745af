"""`cubepy.load`: reads an export's folder, and groups its modules into kernels."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cubepy.codegen.literals import canonical
from cubepy.errors import ArgumentTypeError, FormatError, LaunchError
from cubepy.loading import journal
from cubepy.loading.kernels import LoadedKernel, LoadedTileKernel
from cubepy.loading.module import Module, read_manifest


class NoSuchKernel(LaunchError, KeyError, AttributeError):
    __str__ = LaunchError.__str__


class Export:
    """What `cubepy.load` gives. Its kernels are attributes and items; iterating gives the names."""

    def __init__(self, folder: Path, kernels: dict[str, LoadedKernel | LoadedTileKernel]) -> None:
        vars(self).update(kernels)
        self.__folder, self.__kernels = folder, kernels

    def __getitem__(self, name: str) -> Any:
        if name not in self.__kernels:
            known = ", ".join(self.__kernels)
            raise NoSuchKernel(f"{self.__folder} has no kernel {name!r}; it has: {known}")
        return self.__kernels[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__kernels)

    def __len__(self) -> int:
        return len(self.__kernels)

    def __repr__(self) -> str:
        return "\n  ".join([f"export in {self.__folder}:", *map(repr, self.__kernels.values())])


def load(folder: str | os.PathLike[str]) -> Export:
    """The kernels that `cubepy export` wrote there. They are code, and trusted as such."""
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentTypeError(f"load() takes the path of a folder, not {type(folder).__name__}")
    if not (root := Path(folder)).is_dir():
        raise FormatError(
            f"{root} is not a folder: load() takes the one that `cubepy export` wrote"
        )
    by_name: dict[str, list[Module]] = {}
    for module in _modules_in(root):
        by_name.setdefault(module.name, []).append(module)
    if not by_name:
        raise FormatError(f"{root} holds no manifest: write one with `cubepy export FILE -o DIR`")
    return Export(root, {name: _kernel(modules) for name, modules in by_name.items()})


def _modules_in(folder: Path) -> list[Module]:
    try:
        with journal.locked(folder, to_write=False):
            files = journal.current_files(folder)
            return [
                Module(files[name], manifest, files)
                for name in sorted(files)
                if name.endswith(".json") and (manifest := read_manifest(name, files))
            ]
    except OSError as error:
        raise FormatError(f"cannot read {folder}: {error.strerror}") from None


def _kernel(modules: list[Module]) -> LoadedKernel | LoadedTileKernel:
    """Refuses modules that cannot come from one kernel, or that differ but serve one launch."""
    first, seen = modules[0], dict[str, Module]()
    for module in modules:
        manifest = module.manifest
        keys = ("target", "arch", "features", "signature", "comptime", "written_dim", "forall")
        use = canonical([manifest.get(key) for key in (*keys, "checked", "assumes")])
        twin = seen.setdefault(use, module)
        unlike = not _are_alike(module, first)
        if unlike or twin.manifest["program"] != manifest["program"]:
            raise FormatError(
                f"{(first if unlike else twin).path} and {module.path.name} are different kernels "
                f"named {module.name}: remove one, or export them again"
            )
    return (LoadedTileKernel if first.manifest["tiled"] else LoadedKernel)(modules)


def _are_alike(a: Module, b: Module) -> bool:
    """Whether they can be specialisations of one kernel. An optional parameter may be None."""
    names = [(m.manifest["tiled"], [leaf["name"] for leaf in m.leaves]) for m in (a, b)]
    nones = [name for m in (a, b) for name, v in m.manifest["comptime"].items() if v is None]
    return names[0] == names[1] and all(
        x["kind"] == y["kind"] or x["name"] in nones
        for x, y in zip(a.leaves, b.leaves, strict=True)
    )
