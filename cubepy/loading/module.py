"""A module: one exported binary and its manifest. Says which devices can run it."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from cubepy.codegen.abi import Binding, LaunchPlan, Program
from cubepy.codegen.manifest import FORMAT_VERSION, SUFFIXES, Json, checksum, this_platform
from cubepy.errors import FormatError, Location
from cubepy.ir.facts import THREADS, Grid, Slot, Triple
from cubepy.ir.reports import Fault, Field, Print
from cubepy.ir.target import Target, generation
from cubepy.ir.types import TYPES
from cubepy.ir.warpgroups import TensorMap
from cubepy.runtime.client import Client

_MOST_BYTES = 256 << 20
# What a SPIR-V module can be migrated to do without.
_EMULATED = ("i64", "f64", "planes", "atomic_f32", "atomic_i64", "coherent")


def _contents(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise FormatError(f"{path} is over the limit of {_MOST_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error


def code_beside(name: str, files: Mapping[str, Path]) -> list[Path]:
    """The binaries that a manifest of this name may describe. `files` are its folder's, by name."""
    names = [name.removesuffix(".json") + suffix for suffix in SUFFIXES.values()]
    return [files[code] for code in names if code in files]


def read_manifest(name: str, files: Mapping[str, Path]) -> Json | None:
    """The manifest in that file, or None if it is some other JSON file."""
    if name.startswith("._"):  # macOS puts one beside each file that it archives
        return None
    path, has_code = files[name], bool(code_beside(name, files))
    try:
        found = json.loads(_contents(path))
    except FormatError:
        if has_code:
            raise
        return None
    except (ValueError, RecursionError) as error:
        found, problem = None, f"it is not JSON ({error})"
    else:
        problem = "it has no format_version"
    if isinstance(found, dict) and "format_version" in found and (has_code or "kernel" in found):
        return found
    if has_code:
        raise FormatError(f"the manifest {path} is damaged: {problem}; export it again")
    return None


def flat(entries: list[Json]) -> Iterator[Json]:
    """A signature's entries, with each struct or vector replaced by its fields."""
    for entry in entries:
        yield from flat(entry["fields"]) if "fields" in entry else [entry]


def _triple(sizes: list[int]) -> Triple:
    x, y, z = map(operator.index, sizes)
    return x, y, z


class Module:
    """It holds the binary, so it needs its files no longer, and can be pickled."""

    def __init__(self, path: Path, manifest: Json, files: Mapping[str, Path]) -> None:
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            is_newer = isinstance(version, int) and version > FORMAT_VERSION
            raise FormatError(
                f"{path} has format version {version!r}, but this cubepy reads version "
                f"{FORMAT_VERSION}: {'upgrade cubepy, or ' * is_newer}export it again"
            )
        self.path, self.manifest = path, manifest
        try:
            code = path.with_suffix(SUFFIXES[manifest["target"]])
            self.binary = _contents(files.get(code.name, code))
            if manifest["checksum"] != checksum(manifest, self.binary):
                raise FormatError(
                    f"{code} or its manifest is damaged or edited, or they come from different "
                    "exports: their checksum is wrong; export it again"
                )
            self.name, self.dim = str(manifest["name"]), _triple(manifest["written_dim"])
            self.leaves = list(flat(manifest["signature"]))
            self.plan = self._plan()
        except FormatError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(
                f"the manifest {path} is damaged ({type(error).__name__}: {error}): export it again"
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "plan"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The manifest's format is stable, unlike `LaunchPlan`, so the plan is made again."""
        vars(self).update(state)
        self.plan = self._plan()

    def _plan(self) -> LaunchPlan:
        """`operator.index` guards the numbers that are written into the launcher's Python code."""
        manifest, bindings, slots, maps = self.manifest, [], [], []
        run_time = [leaf["name"] for leaf in self.leaves if leaf["kind"] != "comptime"]
        for entry in flat(manifest["bindings" if "bindings" in manifest else "parameters"]):
            position = run_time.index(entry["name"]) if "name" in entry else None
            if entry["kind"] == "tensor_map":
                assert position is not None
                shape = tuple(entry["axes"]), (entry["box"][0], entry["box"][1])
                maps.append(TensorMap(position, TYPES[entry["type"]], *shape))
                continue
            if "access" not in entry:
                at, axis = (
                    -1 if position is None else position,
                    operator.index(entry.get("axis", 0)),
                )
                slots.append(Slot(entry["kind"], TYPES[entry["type"]], at, axis))
                continue
            writes, words = entry["access"] == "read_write", entry.get("bytes", 0) // 4
            name, reads = str(entry.get("name", entry["kind"])), entry.get("reads", True)
            bindings.append(Binding(name, position, writes, writes, words, reads))
        grid = Grid(
            _triple(manifest["cube_dim"]),
            manifest["assumes"]["count_axes"],
            folded=manifest["folded"],
            covers=None
            if manifest["count"] == "as written"
            else _triple(manifest["units_per_cube"]),
            cube_limit=manifest["cube_limit"],
            flat=manifest["flat"],
        )
        return LaunchPlan(
            kernel=manifest["kernel"],
            grid=grid,
            bindings=tuple(bindings),
            slots=tuple(slots),
            faults=tuple(map(_fault, manifest["status"]["faults"] if manifest["checked"] else ())),
            prints=tuple(map(_print, manifest["prints"])),
            max_count=(1, 1, 1),
            shared_bytes=manifest["shared_bytes"],
            cost=operator.index(manifest["cost"]),
            pushes_slots=False,
            needs=frozenset(manifest["needs"]),
            dynamic_bytes=operator.index(manifest["dynamic_shared_bytes"]),
            tensor_maps=tuple(maps),
            number=operator.index(manifest["program"]),
        )

    @property
    def generation(self) -> int:
        """Of two modules that a device can run, the one with the higher number is likely faster."""
        if self.manifest["target"] == "ptx":
            return generation(self.manifest["arch"])
        return len(self.manifest["features"])

    def may_be_cut_short(self, client: Client) -> bool:
        """Whether the client's driver may end its loops early, with nothing to notice that."""
        limit, trips = client._target.loop_limit, self.manifest["most_trips"]
        has_check = any(fault.kind == "device" for fault in self.plan.faults)
        return bool(limit and (trips is None or 2 * trips > limit)) and not has_check

    def why_not_on(self, client: Client) -> str:
        """Why the client cannot run it, or "" if it can."""
        target, manifest = client._target, self.manifest
        if target.backend not in SUFFIXES:
            return "it interprets a kernel's source, which an export lacks"
        if manifest["target"] != target.backend:
            return f"export it with --target {target.backend}"
        if target.backend == "ptx":
            own, arch = generation(target.arch), manifest["arch"]
            if self.generation > own or (not arch[-1].isdigit() and self.generation != own):
                return f"its PTX is for {arch}: export it with --arch sm_{own}"
        if target.backend == "cpu" and manifest["arch"] != this_platform():
            return f"its code is for {manifest['arch']}: export it on {this_platform()}"
        if lacking := [x for x in self.lacking(target) if x not in _EMULATED]:
            return f"it needs {', '.join(lacking[:6])}, which the device lacks"
        if self.plan.shared_bytes > (most := target.shared_bytes + target.more_shared):
            return f"it needs {self.plan.shared_bytes} bytes of shared memory; the limit is {most}"
        dim = self.plan.grid.dim
        if self.plan.grid.units > target.max_units or any(map(operator.gt, dim, target.max_dim)):
            return f"its cubes of {dim} are over the device's limit"
        return ""

    def lacking(self, target: Target) -> list[str]:
        """The features that it needs and the target does not have."""
        has = target.arch.split() if target.backend == "cpu" else target.features
        return [feature for feature in self.manifest["features"] if feature not in has]

    def _needs_migration(self, target: Target) -> bool:
        is_unsafe = target.has("assumes_no_nan") and "portable" not in self.manifest
        needs_trial = target.has("skips_large_cubes") and self.plan.grid.units > THREADS
        return target.backend == "spirv" and (is_unsafe or needs_trial or any(self.lacking(target)))

    def program(self, client: Client, shared: Collection[int]) -> Program:
        """`shared` has the positions of tensors that overlap a written one."""
        if self._needs_migration(client._target):
            from cubepy.compiler.migration import migrate  # it loads the compiler

            return migrate(Program(self.plan, self.binary, str), client._target, shared)
        binary, bindings = self.binary, list(self.plan.bindings)
        if client._target.has("host_memory"):  # the host then sees a fault without asking
            bindings = [
                b._replace(name="report") if (b.name, b.position) == ("status", None) else b
                for b in bindings
            ]
        if client._target.has("naga"):  # wgpu binds a buffer in one way only
            from cubepy.codegen.spirv.binary import for_wgpu

            numbers = [n for n, b in enumerate(bindings) if b.position in shared]
            binary = for_wgpu(binary, numbers)
            bindings = [b._replace(writable=b.writable or b.position in shared) for b in bindings]
        limits = client._target.max_count
        plan = dataclasses.replace(self.plan, bindings=tuple(bindings), max_count=limits)
        return Program(plan, binary, str)


def _fault(entry: Json) -> Fault:
    location = None
    for place in entry["calls"][::-1]:
        location = Location(**place, caller=location)
    return Fault(entry["kind"], entry["message"], location, None, entry.get("exception", ""))


def _print(entry: Json) -> Print:
    parts: list[Any] = [p if isinstance(p, str) else Field(**p) for p in entry["parts"]]
    return Print(tuple(parts), tuple(TYPES[name] for name in entry["types"]))
