"""The JSON that tells another host how to launch an exported kernel.

`manifest.schema.json` describes it, and `loading/module.py` reads it back.
"""

from __future__ import annotations

import hashlib
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cubepy.codegen.abi import Binding, LaunchPlan, Program, layout
from cubepy.codegen.literals import as_json, canonical
from cubepy.errors import Location
from cubepy.ir.facts import (
    SMALL_GRID,
    SMALL_TENSOR,
    WIDE_ACCESS,
    Argument,
    ComptimeArgument,
    Grid,
    ScalarArgument,
    Slot,
    StructArgument,
    TensorArgument,
    leaves,
)
from cubepy.ir.folding import integer
from cubepy.ir.nodes import UNBOUNDED, Function, Region
from cubepy.ir.reports import STATUS_WORDS, Print, StatusWord
from cubepy.ir.target import Target
from cubepy.ir.types import f64, scalar_type
from cubepy.ir.updates import Premise
from cubepy.lang.types import Tiled, Vector

FORMAT_VERSION = 1
SUFFIXES = {"spirv": ".spv", "wgsl": ".wgsl", "ptx": ".ptx", "cpu": ".o"}
Json = dict[str, Any]


def manifest(
    name: str,
    program: Program,
    final: Function,
    target: Target,
    arguments: tuple[Argument, ...],
    written: Grid,
    declared: Mapping[str, Json],
    premises: Iterable[Premise] = (),
) -> Json:
    """The manifest of a program. `written` is the user's grid; a rewrite may have chosen another.

    `final` is the IR that the back end was given. `declared` has further keys for the signature's
    entries, by their names.
    """
    plan, run_time = program.plan, leaves(arguments)
    # A `float` is an f64 if the kernel uses all of its bits.
    wide = {
        slot.position
        for slot in plan.slots
        if slot.type is f64 and slot.kind not in ("real", "imag")
    }
    result: Json = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "kernel": plan.kernel,
        "target": target.backend,
        "entry_point": {"spirv": "main", "wgsl": "main", "cpu": "run"}.get(
            target.backend, plan.entry
        ),
        **_requirements(program, target),
        "signature": [_parameter(argument, declared, wide) for argument in arguments],
        "comptime": _comptime(arguments),
        "tiled": final.grid.tiled,
        "forall": written.exact,
        "cube_dim": list(plan.grid.dim),
        "written_dim": list(written.dim),
        "units_per_cube": list(plan.grid.covers or plan.grid.dim),
        "count": "as written" if plan.grid.covers is None else "ceil(extent / units_per_cube)",
        "cube_limit": plan.grid.cube_limit,
        "flat": plan.grid.flat,
        "folded": plan.grid.folded,
        "shared_bytes": plan.shared_bytes,
        "dynamic_shared_bytes": plan.dynamic_bytes,
        "needs": sorted(plan.needs),
        "cost": plan.cost,
        "most_trips": _most_trips(final.body),
    }
    if target.backend == "spirv" and target.has("assumes_no_nan"):
        result["portable"] = True
    if not target.has("pointers"):
        buffers = [_passed(binding, run_time) for binding in plan.bindings]
        if plan.slots:
            offsets = layout(plan.slots)[1]
            fields = [
                _passed(slot, run_time) | {"offset": at}
                for slot, at in zip(plan.slots, offsets, strict=True)
            ]
            scalars = {"kind": "scalars", "access": "read", "fields": fields}
            buffers.insert(sum(isinstance(a, TensorArgument) for a in run_time), scalars)
        result["bindings"] = [{"set": 0, "binding": n} | entry for n, entry in enumerate(buffers)]
    else:
        result["parameters"] = [_passed(parameter, run_time) for parameter in plan.parameters]
        result["parameters"] += [
            {
                "kind": "tensor_map",
                "name": run_time[described.position].name,
                "type": described.type.name,
                "axes": list(described.axes),
                "box": list(described.box),
            }
            for described in plan.tensor_maps
        ]
    result |= _reports(plan)
    tensors = [a for a in run_time if isinstance(a, TensorArgument)]
    aligned = any(a.facts.aligned for a in tensors)
    result["assumes"] = {
        "max_units": SMALL_GRID,
        "max_items": SMALL_TENSOR,
        "count_axes": plan.grid.rank,
        "alignment": WIDE_ACCESS if aligned else None,
        "size_multiple": 1 if target.has("pointers") else WIDE_ACCESS if aligned else 4,
        "contiguous": any(a.facts.contiguous and not a.flat for a in tensors),
        "written_tensors_may_overlap": any(a.aliased for a in tensors),
    }
    groups = (premise[1:] for premise in premises if premise[0] in ("distinct", "apart"))
    if disjoint := [[run_time[position].name for position in group] for group in groups]:
        result["disjoint"] = disjoint
    return result | {"checksum": checksum(result, program.binary)}


def checksum(description: Json, binary: bytes) -> str:
    """Neither the layout of the JSON nor the line ends of text count, since tools change both."""
    fields = {key: value for key, value in description.items() if key != "checksum"}
    code = binary.replace(b"\r\n", b"\n") if description["target"] in ("ptx", "wgsl") else binary
    return hashlib.sha256(canonical(fields).encode() + code).hexdigest()


def this_platform() -> str:
    return f"{sys.platform} {platform.machine()}"


def _requirements(program: Program, target: Target) -> Json:
    if target.backend == "spirv":
        from cubepy.codegen.spirv.binary import features_used

        return {"features": features_used(program.binary)}
    if target.backend == "wgsl":
        return {"features": ["subgroups"] * (b"\nenable subgroups;" in program.binary)}
    if target.backend == "cpu":
        return {"arch": this_platform(), "features": target.arch.split()}
    named = re.search(rb"^\.target (\w+)", program.binary, re.MULTILINE)
    assert named
    return {"arch": named[1].decode(), "features": []}


def item_form(dtype: np.dtype[Any]) -> Any:
    """A type's name, or the layout of a struct or of a vector or matrix within one."""
    if dtype.subdtype:
        element, shape = dtype.subdtype
        columns = {"columns": shape[-1]} if len(shape) > 1 else {}
        return {"type": item_form(element), "length": dtype.itemsize // element.itemsize} | columns
    if dtype.fields is None:
        return str(scalar_type(dtype) or dtype)
    fields = [
        {"name": name, "type": item_form(field[0]), "offset": field[1]}
        for name, field in dtype.fields.items()
    ]
    return {"bytes": dtype.itemsize, "fields": fields}


def _parameter(argument: Argument, declared: Mapping[str, Json], wide: set[int]) -> Json:
    entry: Json = {"name": argument.name, "kind": None} | declared.get(argument.name, {})
    if isinstance(argument, ComptimeArgument):
        return entry | {"kind": "comptime"}
    if isinstance(argument, ScalarArgument):
        dtype = f64 if argument.position in wide else argument.type
        return entry | {"kind": "scalar", "type": dtype.name}
    if isinstance(argument, StructArgument):
        kinds: dict[type, str] = {Tiled: "partition", Vector: "vector"}
        fields = [_parameter(field, declared, wide) for field in argument.fields]
        return entry | {"kind": kinds.get(argument.cls, "struct"), "fields": fields}
    entry["kind"] = "array" if argument.flat else "tensor"
    entry["type"] = item_form(argument.facts.item.dtype)
    entry |= {"transposed": True} if argument.facts.by_columns else {}
    return entry | ({} if argument.flat else {"ndim": argument.facts.ndim})


def _comptime(arguments: tuple[Argument, ...]) -> Json:
    found: Json = {}
    for argument in arguments:
        if isinstance(argument, StructArgument):
            found |= _comptime(argument.fields)
        elif isinstance(argument, ComptimeArgument):
            found[argument.name] = as_json(argument.value)
    return found


def _passed(parameter: Binding | Slot, run_time: list[TensorArgument | ScalarArgument]) -> Json:
    if isinstance(parameter, Slot):
        entry: Json = {"kind": parameter.kind, "type": parameter.type.name}
        if parameter.position >= 0:
            entry["name"] = run_time[parameter.position].name
        is_whole = parameter.kind in ("scalar", "real", "imag", "length")
        return entry | ({} if is_whole else {"axis": parameter.axis})
    access = "read_write" if parameter.writable else "read"
    if parameter.position is None:
        return {"kind": parameter.name, "access": access, "bytes": 4 * parameter.words}
    argument = run_time[parameter.position]
    assert isinstance(argument, TensorArgument)
    entry = {"kind": "array" if argument.flat else "tensor", "name": argument.name}
    entry |= {"type": str(argument.facts.item), "access": access, "reads": parameter.reads}
    entry |= {"coherent": True} if parameter.coherent else {}
    return entry | ({} if argument.flat else {"ndim": argument.facts.ndim})


def _reports(plan: LaunchPlan) -> Json:
    checked = any(b.position is None and b.name == "status" for b in plan.bindings)
    result: Json = {"program": plan.number, "checked": checked}
    if checked:
        words = (StatusWord.FAULT, StatusWord.PROGRAM, StatusWord.FIRST, StatusWord.SECOND)
        result["status"] = {
            "bytes": 4 * STATUS_WORDS,
            "offsets": {word.name.lower(): 4 * word for word in words},
            "faults": [
                {
                    "fault": n,
                    "kind": fault.kind,
                    "message": fault.message,
                    "where": str(fault.location or ""),
                    "calls": _calls(fault.location),
                }
                | ({"exception": fault.exception} if fault.exception else {})
                for n, fault in enumerate(plan.faults, 1)
            ],
        }
    return result | {"prints": list(map(_print, plan.prints))}


def _calls(location: Location | None) -> list[Json]:
    """The place itself, then each call that led to it."""
    names = ("file", "line", "function", "text", "start", "end")
    chain = location.chain() if location else ()
    return [{name: getattr(place, name) for name in names} for place in chain]


def _print(site: Print) -> Json:
    parts = [part if isinstance(part, str) else part._asdict() for part in site.parts]
    return {"parts": parts, "types": [dtype.name for dtype in site.types]}


def _most_trips(region: Region) -> int | None:
    """Of all loops together, for one unit. None if only the launch knows."""
    total = 0
    for op in region.ops:
        inside = [_most_trips(inner) for inner in op.regions]
        loops = op.name == "loop"
        trips = None if loops and op.args[0] is UNBOUNDED else integer(op.args[0]) if loops else 1
        if trips is None or None in inside:
            return None
        total += max(trips, 0) * (sum(filter(None, inside)) + loops)
    return total if total < 1 << 53 else None
