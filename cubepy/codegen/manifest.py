"""The JSON that tells another host how to launch an exported kernel."""

from __future__ import annotations

from typing import Any

from cubepy.codegen.abi import Binding, LaunchPlan, layout
from cubepy.ir.facts import (
    SMALL_GRID,
    SMALL_TENSOR,
    WIDE_ACCESS,
    Argument,
    ComptimeArgument,
    Slot,
    StructArgument,
    TensorArgument,
    leaves,
)
from cubepy.ir.reports import STATUS_WORDS, StatusWord
from cubepy.ir.target import Target

FORMAT_VERSION = 1


def manifest(
    plan: LaunchPlan, target: Target, arguments: tuple[Argument, ...], dim: tuple[int, ...]
) -> dict[str, Any]:
    """`dim` is the one that the user wrote; a rewrite may have chosen another."""
    run_time = leaves(arguments)

    def describe(parameter: Binding | Slot) -> dict[str, Any]:
        if isinstance(parameter, Slot):
            entry: dict[str, Any] = {"kind": parameter.kind, "type": parameter.type.name}
            if parameter.position >= 0:
                entry["name"] = run_time[parameter.position].name
            return entry | (
                {} if parameter.kind in ("scalar", "length") else {"axis": parameter.axis}
            )
        access = "read_write" if parameter.writable else "read"
        if parameter.position is None:
            return {"kind": parameter.name, "access": access}
        argument = run_time[parameter.position]
        assert isinstance(argument, TensorArgument)
        entry = {"kind": "array" if argument.flat else "tensor", "name": argument.name}
        return (
            entry
            | {"type": str(argument.facts.item), "access": access}
            | ({} if argument.flat else {"ndim": argument.facts.ndim})
        )

    result: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "kernel": plan.kernel,
        "target": target.backend,
        "entry_point": {"spirv": "main", "cpu": "run"}.get(target.backend, plan.entry),
        "comptime": _comptime(arguments),
        "cube_dim": list(plan.grid.dim),
        "written_dim": list(dim),
        "units_per_cube": list(plan.grid.covers or plan.grid.dim),
        "count": "as written" if plan.grid.covers is None else "ceil(extent / units_per_cube)",
        "cube_limit": plan.grid.cube_limit,
        "folded": plan.grid.folded,
        "shared_bytes": plan.shared_bytes,
    }
    if target.backend == "spirv":
        buffers = [describe(binding) for binding in plan.bindings]
        if plan.slots:
            fields = [
                describe(s) | {"offset": at}
                for s, at in zip(plan.slots, layout(plan.slots)[1], strict=True)
            ]
            scalars = {"kind": "scalars", "access": "read", "fields": fields}
            buffers.insert(sum(isinstance(a, TensorArgument) for a in run_time), scalars)
        result["bindings"] = [{"set": 0, "binding": n} | entry for n, entry in enumerate(buffers)]
    else:
        result["arch"] = target.arch
        result["parameters"] = [describe(parameter) for parameter in plan.parameters]
    result["checked"] = any(b.position is None and b.name == "status" for b in plan.bindings)
    if result["checked"]:
        result["status"] = {
            "bytes": 4 * STATUS_WORDS,
            "offsets": {
                w.name.lower(): 4 * w
                for w in (StatusWord.FAULT, StatusWord.FIRST, StatusWord.SECOND)
            },
            "faults": [
                {"fault": n, "kind": f.kind, "message": f.message, "where": str(f.location)}
                for n, f in enumerate(plan.faults, 1)
            ],
        }
    tensors = [a for a in run_time if isinstance(a, TensorArgument)]
    aligned = any(a.facts.aligned for a in tensors)
    result["assumes"] = {
        "max_units": SMALL_GRID,
        "max_items": SMALL_TENSOR,
        "count_axes": plan.grid.rank,
        "alignment": WIDE_ACCESS if aligned else None,
        "size_multiple": (WIDE_ACCESS if aligned else 4) if target.backend == "spirv" else 1,
        "contiguous": any(a.facts.contiguous for a in tensors),
        "written_tensors_may_overlap": any(a.aliased for a in tensors),
    }
    return result


def _comptime(arguments: tuple[Argument, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for argument in arguments:
        if isinstance(argument, StructArgument):
            found |= _comptime(argument.fields)
        elif isinstance(argument, ComptimeArgument):
            found[argument.name] = _plain(argument.value)
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    finite = isinstance(value, float) and value - value == 0
    return (
        value
        if finite or isinstance(value, int | str | None)
        else str(getattr(value, "__name__", value))
    )
