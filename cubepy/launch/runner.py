"""Generates the function that starts one compiled program, with no loops left in it.

def run(launcher, v0, v1):
    if not (v1.__class__ is int and ...): v1 = as_scalar(v1, ...)
    queue = current()
    with queue.lock:
        if v0._memory.owner is queue.ready:     # nothing to order
            x, y, z = ...
            the client's own lines
            return
    queue.submit(partial(start, launcher, v0, v1), ...)
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cubepy.codegen.abi import LaunchPlan, Program
from cubepy.ir.expressions import evaluate, slots_in
from cubepy.ir.facts import Slot, Triple
from cubepy.ir.types import DType, f32, f64
from cubepy.lang.types import VectorOf
from cubepy.launch.binding import refuse_vectors, vector_check
from cubepy.launch.derived import Derived
from cubepy.launch.parameters import Parameter, as_scalar
from cubepy.launch.premises import Premises
from cubepy.runtime import recording, waiting, watching
from cubepy.runtime.backend import Call, LaunchCode
from cubepy.runtime.client import Client

_KEPT_COUNTS = 256

Run = Callable[..., None]  # takes the launcher and the leaves


class Diversion(NamedTuple):
    """From these numbers of a launch, `choose` may give another program to run."""

    numbers: Sequence[Slot]
    choose: Callable[..., Run | None]


def runner(
    client: Client,
    program: Program,
    parameters: Sequence[Parameter],
    scalars: Mapping[int, DType],
    has_attributes: bool,
    origin: object = None,
    diversion: Diversion | None = None,
    premises: Premises | None = None,
    lent: Sequence[int] = (),
) -> tuple[Run, LaunchCode]:
    """`scalars` are by position. Watchers are told of `origin`, which the program was made from.

    The `lent` leaves are views of torch's tensors, which may come to need a gradient.
    """
    plan = program.plan
    at = [f"v{n}" for n, leaf in enumerate(parameters) if not leaf.is_comptime]
    number = client._register(plan)
    bound = [binding for binding in plan.bindings if binding.position is not None]
    tensors = [at[binding.position or 0] for binding in bound]
    derived = Derived(plan.slots, at)
    numbers = [derived.variables.get(slot) or _passed(slot, at, number) for slot in plan.slots]
    code = client._launch_code(program, Call(tensors, numbers, has_attributes))
    names: dict[str, Any] = {"plan": plan, "offset_of": client._offset, "origin": origin}
    again = ", ".join(["launcher", *(f"v{n}" for n in range(len(parameters)))])
    checks = [f"if recording.notice(v{n}): return run({again})" for n in lent]
    for position, v in enumerate(at):
        leaf = parameters[int(v[1:])]
        names[f"where_{v}"] = f"`{leaf.name}` of {plan.kernel}"
        if position in scalars:
            checks.append(scalar_check(v, _type_read(plan, position, scalars[position]), names))
        elif isinstance(vector := leaf.declared.type, VectorOf) and type(vector.length) is int:
            wrong = vector_check(v, vector.shape, is_flat := leaf.declared.role == "array")
            checks.append(f"if {wrong}: refuse({v}.shape, {vector.shape}, {is_flat}, where_{v})")
            names["refuse"] = refuse_vectors
    if premises:
        checks.append(premises.line(at, lambda slot: _passed(slot, at, number), again, names))
    if diversion:
        names["divert"] = diversion.choose
        asked = ", ".join(_passed(slot, at, number) for slot in diversion.numbers)
        checks.append(f"if other := divert({asked}): return other({again})")
    written = [v for v, binding in zip(tensors, bound, strict=True) if binding.writes]
    read = [v for v, binding in zip(tensors, bound, strict=True) if binding.reads]
    lines = [*derived.lines(), *_counting(plan, at, names), *code.lines]
    whole = code._replace(lines=lines, names=names | derived.names | code.names)
    uses = Uses(tensors, read, written, at)
    return ordered(client, plan.kernel, len(parameters), checks, uses, whole), code


def _type_read(plan: LaunchPlan, position: int, dtype: DType) -> DType:
    """The type that an argument must fit: a `float` that is read only as an f64 may be any."""
    read = {slot.type for slot in plan.slots if slot.position == position}
    steps = (step for slot in plan.slots for step in slot.formula)
    read |= {step[1] for step in steps if step[0] == "argument" and step[2] == position}
    return f64 if read == {f64} and not dtype.is_complex else dtype


def scalar_check(v: str, dtype: DType, names: dict[str, Any]) -> str:
    """`names` must have `where_{v}`."""
    names.update({f"type_{v}": dtype, "as_scalar": as_scalar})
    if dtype.is_complex:
        within = f"-3.4e38 < {v}.real < 3.4e38 and -3.4e38 < {v}.imag < 3.4e38"
        ready = f"{v}.__class__ is complex and {within}"
    elif dtype.is_float:
        within = {f64: "True", f32: f"-3.4e38 < {v} < 3.4e38"}.get(dtype, "False")
        ready = f"{v}.__class__ is float and {within}"
    else:
        ready = f"{v}.__class__ is int and {dtype.min} <= {v} <= {dtype.max}"
    return f"if not ({ready}): {v} = as_scalar({v}, type_{v}, where_{v})"


def _passed(slot: Slot, at: Sequence[str], program: int) -> str:
    v = at[slot.position] if slot.position >= 0 else ""
    if slot.kind == "gap":
        return f"({at[slot.axis]}._address - {v}._address)"
    return {
        "scalar": v,
        "real": f"{v}.real",
        "imag": f"{v}.imag",
        "length": f"{v}.size",
        "shape": f"{v}._shape[{slot.axis}]",
        "stride": f"{v}._strides[{slot.axis}]",
        "offset": f"offset_of({v})",
        "address": f"{v}._address",
        "count": f"launcher._count[{slot.axis}]",
        "extent": f"launcher._extent[{slot.axis}]",
        "cubes": f"planned[{slot.axis}]",
        "program": str(program),
    }[slot.kind]


def _counting(plan: LaunchPlan, at: Sequence[str], names: dict[str, Any]) -> list[str]:
    """Sets `x, y, z`. A launcher keeps the answer for the plan that it last ran."""
    if counts := plan.grid.cubes:
        slots = [*dict.fromkeys(slot for count in counts for slot in slots_in(count))]

        @functools.lru_cache(_KEPT_COUNTS)
        def count_cubes(*numbers: int) -> tuple[Triple, int, int, int]:
            known = dict(zip(slots, numbers, strict=True)).__getitem__
            x, y, z = (evaluate(count, known) for count in counts)
            return (x, y, z), *plan.dispatch((x, y, z))

        names["count_cubes"] = count_cubes
        return [f"planned, x, y, z = count_cubes({', '.join(_passed(x, at, 0) for x in slots)})"]
    if plan.grid.covers is None and not plan.grid.folded:
        return ["x, y, z = planned = launcher._count"]
    return [
        "whose, planned, x, y, z = launcher._planned",
        "if whose is not plan:",
        "    x, y, z = plan.dispatch(planned := plan.cubes(launcher._count, launcher._extent))",
        "    launcher._planned = plan, planned, x, y, z",
    ]


class Uses(NamedTuple):
    """The names of a launch's tensors."""

    all: Sequence[str]
    read: Sequence[str]
    written: Sequence[str]
    arguments: Sequence[str] = ()  # and of its numbers too, in order


def ordered(
    client: Client, name: str, values: int, checks: list[str], uses: Uses, code: LaunchCode
) -> Run:
    """Wraps a client's lines in all that orders them. Its arguments are `v0`, `v1` and so on."""
    head = ", ".join(["launcher", *(f"v{n}" for n in range(values))])
    owned = [f"{v}._memory.{'owner' if v in uses.written else 'reader'} is epoch" for v in uses.all]
    reads = "".join(f"{v}._memory, " for v in uses.all if v not in uses.written)
    writes = "".join(f"{v}._memory, " for v in uses.written)
    moved = ", ".join(f"({''.join(f'{v}, ' for v in names)})" for names in uses[1:3])
    arguments = "".join(f"{v}, " for v in uses.arguments)
    first = [
        *(f"    {line}" for line in checks),
        "    queue = current()",
        "    if launcher._is_unusual:",
        "        if 0 in launcher._count: return",
        "        if launcher._queue not in (None, queue) and not queue.recording:",
        f"            return launcher._queue.run(partial(run, {head}))",
        f"    if queue.report[{waiting.FAULT}]: raise_known_fault(queue)",
    ]
    lines = [
        f"def start({head}):",
        "    queue = current()",
        *(f"    {line}" for line in code.lines),
        f"def run({head}):",
        *first,
        "    with queue.lock:",
        "        epoch = queue.ready",
        f"        if {' and '.join(owned) or 'epoch is queue.epoch'}:",
        *(f"            if {v}._memory.on_write: {v}._memory.on_write()" for v in uses.written),
        *(f"            {line}" for line in code.lines),
        "            return",
        f"    queue.submit(partial(start, {head}), ({reads}), ({writes}))",
        f"def run_watched({head}):",
        *first,
        "    if recording.recorders and recording.is_listening():",
        f"        facts = kernel_name, origin, launcher, ({arguments}), {moved}",
        f"        return recording.submit(recording.Launch(*facts, partial(run, {head})))",
        f"    if not watching.observers: return run_plainly({head})",
        f"    launched = watching.Launched(kernel_name, launcher._count, {moved}, origin)",
        f"    work = watching.watched(queue, launched, partial(start, {head}))",
        f"    queue.submit(work, ({reads}), ({writes}))",
    ]
    scope: dict[str, Any] = {
        "origin": None,
        **code.names,
        "current": client._current.get,
        "partial": functools.partial,
        "raise_known_fault": waiting.raise_known_fault,
        "recording": recording,
        "watching": watching,
        "kernel_name": name,
    }
    exec(compile("\n".join(lines), f"<launch of {name}>", "exec"), scope)
    run: Run = scope["run"]
    scope["run_plainly"] = types.FunctionType(scope["run"].__code__, scope)
    watching.pair(run, scope["run_watched"])
    return run
