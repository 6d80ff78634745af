"""Picks, among a kernel's exported modules, the one whose assumptions a launch meets."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.codegen.literals import as_json, canonical
from cubepy.codegen.manifest import item_form
from cubepy.errors import ArgumentTypeError, ArgumentValueError, CubeError, FeatureNotSupported
from cubepy.ir.types import NUMBER_TYPES
from cubepy.launch.geometry import as_option
from cubepy.launch.launcher import Launcher
from cubepy.loading.module import Module
from cubepy.runtime.client import Client
from cubepy.runtime.tensor import Layout


@dataclasses.dataclass(frozen=True)
class Omitted:
    """Stands for a comptime argument that a call leaves out."""

    default: str | None  # as JSON, if the kernel declares one


class Match:
    """One launch. Each test returns why a module cannot serve it, or "" if it can."""

    def __init__(
        self, client: Client, launcher: Launcher, values: Sequence[Any], overlapping: int
    ) -> None:
        self.client, self.launcher, self.values = client, launcher, values
        self.overlapping = overlapping  # a bit for each argument that overlaps another

    def best(self, name: str, modules: Sequence[Module]) -> Module:
        tests: list[tuple[Callable[[Module], str], Callable[[str], CubeError]]] = [
            (self._device, lambda message: FeatureNotSupported(message, "export")),
            (self._types, ArgumentTypeError),
            (self._comptime, ArgumentValueError),
            (self._geometry, ArgumentValueError),
            (self._checks, ArgumentValueError),
            (self._assumptions, ArgumentValueError),
        ]
        for test, error in tests:
            reasons = [test(module) for module in modules]
            if all(reasons):
                raise error(self._refusal(name, test, modules, reasons))
            modules = [module for module, why in zip(modules, reasons, strict=True) if not why]
        for key in modules[0].manifest["comptime"]:
            if len({canonical(module.manifest["comptime"][key]) for module in modules}) > 1:
                raise ArgumentTypeError(
                    f"{name} has exports for several values of `{key}`: pass one"
                )
        return max(modules, key=self._preference)

    def _refusal(self, name: str, test: Any, modules: Sequence[Module], reasons: list[str]) -> str:
        if test == self._device:
            own = [m.manifest["target"] == self.client._target.backend for m in modules]
            why = reasons[own.index(True) if any(own) else 0]
            return f"the export of {name} cannot run on {self.client.name}: {why}"
        if test in (self._types, self._comptime):
            return not_exported(name, reasons[0], modules)
        # The module with no rewrites assumes the least, so its reason is the one to act on.
        plainest = min(range(len(modules)), key=lambda n: self._preference(modules[n]))
        return f"cannot launch the export of {name}: {reasons[plainest]}"

    def _preference(self, module: Module) -> tuple[Any, ...]:
        """A sort key for the modules that can serve the launch. The greatest is used."""
        manifest, pairs = module.manifest, zip(module.leaves, self.values, strict=True)
        scalars = [(NUMBER_TYPES[leaf["type"]], v) for leaf, v in pairs if leaf["kind"] == "scalar"]
        return (
            sum(dtype.dtype == getattr(value, "dtype", None) for dtype, value in scalars),
            sum(dtype.is_float == isinstance(value, float) for dtype, value in scalars),
            not module.may_be_cut_short(self.client),
            manifest["checked"] == self.launcher._checked,
            -len(module.lacking(self.client._target)),
            not manifest["assumes"]["written_tensors_may_overlap"],
            module.generation,
            not manifest["forall"],
        )

    def _device(self, module: Module) -> str:
        return module.why_not_on(self.client)

    def _types(self, module: Module) -> str:
        for leaf, value in zip(module.leaves, self.values, strict=True):
            if leaf["kind"] in ("array", "tensor"):
                if item_form(value.dtype) != leaf["type"]:
                    return f"`{leaf['name']}` with items of {_item(item_form(value.dtype))}"
                if "ndim" in leaf and value.ndim != leaf["ndim"]:
                    return f"`{leaf['name']}` with {value.ndim} axes"
            elif leaf["kind"] == "scalar" and isinstance(value, float | np.floating):
                if NUMBER_TYPES[leaf["type"]].kind not in "fc":
                    return f"a float as `{leaf['name']}`"
            elif leaf["kind"] == "scalar" and isinstance(value, complex | np.complexfloating):
                if not NUMBER_TYPES[leaf["type"]].is_complex:
                    return f"a complex number as `{leaf['name']}`"
        return ""

    def _comptime(self, module: Module) -> str:
        for leaf, value in zip(module.leaves, self.values, strict=True):
            if leaf["kind"] == "comptime":
                given = value.default if isinstance(value, Omitted) else _text(leaf["name"], value)
                if given not in (None, canonical(module.manifest["comptime"][leaf["name"]])):
                    return f"{leaf['name']}={given}"
        return ""

    def _geometry(self, module: Module) -> str:
        geometry, manifest = self.launcher._geometry, module.manifest
        if geometry.dim == module.dim and (manifest["forall"] or not geometry.exact):
            return ""
        dim = f"--cube-dim {as_option(geometry.dim)}"
        if geometry.exact:
            return f"for a launch of an exact number of units, export it with --forall {dim}"
        return f"its dim is {module.dim}, not {geometry.dim}: export it with {dim}"

    def _checks(self, module: Module) -> str:
        if self.launcher._checked and not module.manifest["checked"]:
            return "it has no checks: use launch_unchecked, or export it with --checked"
        return ""

    def _assumptions(self, module: Module) -> str:
        assumes, attributes = module.manifest["assumes"], self.launcher._attributes
        count, dim = self.launcher._count, self.launcher._geometry.dim
        if math.prod(count) * math.prod(dim) > assumes["max_units"]:
            return f"the launch is over its limit of {assumes['max_units']} units"
        if max(count[assumes["count_axes"] :], default=1) > 1:
            return f"its count has at most {assumes['count_axes']} axes, unlike {count}"
        if attributes.cluster or (attributes.dynamic_shared and module.manifest["target"] != "ptx"):
            return "cluster_dim, and dynamic_shared outside CUDA, need the kernel's source"
        if attributes.fixes_shape and module.plan.grid.covers:
            return "its cubes were rewritten, so launch attributes cannot be about them"
        written = {binding.name for binding in module.plan.bindings if binding.writes}
        for n, (leaf, value) in enumerate(zip(module.leaves, self.values, strict=True)):
            if leaf["kind"] in ("array", "tensor"):
                overlaps = bool(self.overlapping >> n & 1) and leaf["name"] in written
                if why := _broken_assumption(leaf, value, assumes, overlaps):
                    return f"`{leaf['name']}` {why}"
        return ""


def not_exported(name: str, asked: str, modules: Sequence[Module]) -> str:
    forms = dict.fromkeys(map(describe, modules))
    return f"{name} was not exported for {asked}, but for:\n  " + "\n  ".join(forms)


def _text(name: str, value: Any) -> str:
    """A comptime argument as a manifest would have it."""
    lost: list[Any] = []
    text = canonical(as_json(value, lost))
    if lost:
        raise ArgumentValueError(
            f"an export cannot tell whether {lost[0]!r} is what `{name}` was compiled with: "
            f"leave it out, or pass {text}"
        )
    return text


def _broken_assumption(
    leaf: dict[str, Any], tensor: Any, assumes: dict[str, Any], overlaps: bool
) -> str:
    layout, flat = tensor._layout, leaf["kind"] == "array"
    if "vector" in leaf and not (flat or layout.unit_stride):
        return "holds vectors, so its last axis must be contiguous"
    if (transposed := "transposed" in leaf) and not layout.by_columns:
        return "must be transposed"
    if (flat or assumes["contiguous"]) and not (layout.contiguous or transposed):
        return "must be contiguous"
    if not layout.small:
        return f"is over its limit of {assumes['max_items']} items"
    if layout.addressed:
        return "is larger than the device can bind, and an export takes no addresses"
    if layout.offset:
        return "is a view that starts where wgpu cannot bind it: pass a copy"
    if assumes["alignment"] and not (
        layout.aligned and (flat or _has_whole_lines(layout, transposed))
    ):
        return f"and its rows must be aligned to {assumes['alignment']} bytes"
    if overlaps and not assumes["written_tensors_may_overlap"]:
        return "is written, and must not overlap another argument"
    return ""


def _has_whole_lines(layout: Layout, transposed: bool) -> bool:
    ends_well = layout.ndim < 2 or (layout.whole_pieces and layout.by_columns == transposed)
    starts_well = transposed or (layout.rows_aligned and layout.unit_stride)
    return starts_well and ends_well and layout.forward


def _item(form: Any) -> str:
    if isinstance(form, str):
        return form
    if columns := form.get("columns"):
        return f"Matrix[{_item(form['type'])}, {form['length'] // columns}, {columns}]"
    if "length" in form:
        return f"Vector[{_item(form['type'])}, {form['length']}]"
    return "{" + ", ".join(f"{f['name']}: {_item(f['type'])}" for f in form["fields"]) + "}"


def describe(module: Module) -> str:
    """As in `scale(x: Array[f32], by: f32, n=256)`."""
    parts = []
    for leaf in module.leaves:
        name, kind = leaf["name"], leaf["kind"]
        if kind == "comptime":
            parts.append(f"{name}={canonical(module.manifest['comptime'][name])}")
        elif kind == "scalar":
            parts.append(f"{name}: {leaf['type']}")
        else:
            item = leaf | {"length": leaf["vector"]} if "vector" in leaf else None
            axes = f" {leaf['ndim']}-D" if "ndim" in leaf else ""
            parts.append(f"{name}: {kind.title()}[{_item(item or leaf['type'])}]{axes}")
    return f"{module.name}({', '.join(parts)})"
