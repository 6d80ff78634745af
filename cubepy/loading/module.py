"""One exported binary with its manifest: which devices can run it, and its plan for each."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from cubepy.codegen.abi import Binding, LaunchPlan, Program
from cubepy.codegen.manifest import FORMAT_VERSION, SUFFIXES, Json, checksum, this_platform
from cubepy.errors import FormatError, Location
from cubepy.ir.facts import Grid, Slot, Triple
from cubepy.ir.reports import Fault, Field, Print
from cubepy.ir.target import generation
from cubepy.ir.types import TYPES
from cubepy.ir.warpgroups import TensorMap
from cubepy.runtime.client import Client

_MOST_BYTES = 256 << 20


def _contents(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise FormatError(f"{path} is over the limit of {_MOST_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None


def read_manifest(path: Path) -> Json | None:
    """None for a JSON file of another kind."""
    if path.name.startswith("._"):  # macOS puts one beside each file that it archives
        return None
    has_code = any(path.with_suffix(suffix).exists() for suffix in SUFFIXES.values())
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
    """The leaves of a signature."""
    for entry in entries:
        yield from flat(entry["fields"]) if "fields" in entry else [entry]


def _triple(sizes: list[int]) -> Triple:
    x, y, z = map(operator.index, sizes)
    return x, y, z


class Module:
    def __init__(self, path: Path, manifest: Json) -> None:
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            is_newer = isinstance(version, int) and version > FORMAT_VERSION
            raise FormatError(
                f"{path} has format version {version!r}, but this cubepy reads version "
                f"{FORMAT_VERSION}: {'upgrade cubepy, or ' * is_newer}export it again"
            )
        self.path, self.manifest = path, manifest
        try:
            code = path.with_suffix(SUFFIXES[manifest["target"]])
            self.binary = _contents(code)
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

    def _plan(self) -> LaunchPlan:
        """Numbers are checked as such, since some become part of a generated function."""
        manifest, bindings, slots, maps = self.manifest, [], [], []
        run_time = [leaf["name"] for leaf in self.leaves if leaf["kind"] != "comptime"]
        for entry in flat(manifest["bindings" if manifest["target"] == "spirv" else "parameters"]):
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
        """Of two that a device can run, the one with more is likely the faster."""
        if self.manifest["target"] == "ptx":
            return generation(self.manifest["arch"])
        return len(self.manifest["features"])

    def why_not_on(self, client: Client) -> str:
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
        has = target.arch.split() if target.backend == "cpu" else target.features
        if lacking := [feature for feature in manifest["features"] if feature not in has]:
            return f"it needs {', '.join(lacking[:6])}, which the device lacks"
        if self.plan.shared_bytes > (most := target.shared_bytes + target.more_shared):
            return f"it needs {self.plan.shared_bytes} bytes of shared memory; the limit is {most}"
        dim = self.plan.grid.dim
        if self.plan.grid.units > target.max_units or any(map(operator.gt, dim, target.max_dim)):
            return f"its cubes of {dim} are over the device's limit"
        return ""

    def program(self, client: Client, shared: Collection[int]) -> Program:
        """The tensors at the positions `shared` lie in memory that the kernel writes."""
        binary, bindings = self.binary, list(self.plan.bindings)
        if client._target.has("host_memory"):  # the host then sees a fault without asking
            bindings = [
                b._replace(name="report") if (b.name, b.position) == ("status", None) else b
                for b in bindings
            ]
        if self.manifest["target"] == "spirv":  # wgpu binds a buffer in one way only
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
    return Fault(entry["kind"], entry["message"], location)


def _print(entry: Json) -> Print:
    parts: list[Any] = [p if isinstance(p, str) else Field(**p) for p in entry["parts"]]
    return Print(tuple(parts), tuple(TYPES[name] for name in entry["types"]))
