"""How a host calls compiled code: what to bind, what to pass and how many cubes to start."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cubepy.analysis.work import work
from cubepy.ir.facts import WIDE_ACCESS, Grid, Slot, Triple
from cubepy.ir.nodes import Buffer, Function
from cubepy.ir.reports import Fault, Print, Reports
from cubepy.ir.target import Target
from cubepy.ir.warpgroups import TensorMap
from cubepy.support.arithmetic import ceil_div, round_up

_KIND_ORDER = (
    "scalar",
    "real",
    "imag",
    "derived",
    "length",
    "shape",
    "stride",
    "offset",
    "address",
    "gap",
    "count",
    "extent",
    "cubes",
    "program",
)
_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}


class Binding(NamedTuple):
    """A buffer: the tensor at `position` among the flattened arguments, or cubepy's own by name.

    Its own are u32s that start as zeros: `status` and `report` (see `StatusWord`), `log` (see
    `decode_log`), `locks` (for atomics; all launches can share it), `arrivals` (for `sync_grid`)
    and `totals` (for cubes that share a loop). One launch at a time may use the last two.
    """

    name: str
    position: int | None
    writes: bool  # the kernel writes it
    writable: bool  # it is bound for writing, as all that overlap a written buffer must be
    words: int = 0  # the size of one of cubepy's own
    reads: bool = True  # the kernel reads it
    coherent: bool = False  # the module says that it changes between reads


@dataclass(frozen=True)
class LaunchPlan:
    kernel: str
    grid: Grid
    bindings: tuple[Binding, ...]
    slots: tuple[Slot, ...]
    faults: tuple[Fault, ...]
    prints: tuple[Print, ...]
    max_count: Triple
    shared_bytes: int
    cost: int  # a guess at the operations that one cube executes
    pushes_slots: bool  # they are push constants, and not a buffer
    needs: frozenset[str] = frozenset()  # of the launch: cooperative, cluster, dynamic_shared
    dynamic_bytes: int = 0  # of `shared_bytes`, those that the launch must ask for
    tensor_maps: tuple[TensorMap, ...] = ()  # parameters after all the others
    number: int = 0  # by which an export names itself in a fault or a print

    @property
    def entry(self) -> str:
        return ascii_name(self.kernel)

    @cached_property
    def parameters(self) -> tuple[Binding | Slot, ...]:
        """Tensors, then numbers, then cubepy's own buffers."""
        tensors = [binding for binding in self.bindings if binding.position is not None]
        return (*tensors, *self.slots, *self.bindings[len(tensors) :])

    def cubes(self, count: Triple, extent: Triple) -> Triple:
        """The cubes that must run, for the user's count and the units that it amounts to."""
        if (covers := self.grid.covers) is None:
            return count
        if self.grid.flat:
            extent = extent[0] * extent[1] * extent[2], 1, 1
        x, limit = ceil_div(extent[0], covers[0]), self.grid.cube_limit
        return min(x, limit or x), ceil_div(extent[1], covers[1]), ceil_div(extent[2], covers[2])

    def dispatch(self, cubes: Triple) -> Triple:
        """The count to give the device."""
        if not self.grid.folded:
            return cubes
        total = cubes[0] * cubes[1] * cubes[2]
        z = ceil_div(total, self.max_count[0] * self.max_count[1])
        y = ceil_div(total, self.max_count[0] * z)
        return ceil_div(total, y * z), y, z


@dataclass(frozen=True)
class Program:
    """Compiled code: SPIR-V words, PTX, or an object file for the CPU."""

    plan: LaunchPlan
    binary: bytes
    describe: Callable[[], str]  # the same as text


def plan_launch(
    function: Function, target: Target, reports: Reports, declared: Sequence[Slot] = ()
) -> LaunchPlan:
    """`declared` are slots that have a place whether or not the kernel reads them."""
    used = [op.attrs["slot"] for op in function.walk() if op.name == "param"]
    used += [buffer.address for buffer in function.buffers if buffer.addressed]
    maps = tuple(dict.fromkeys(op.attrs["map"] for op in function.walk() if "map" in op.attrs))
    used += [slot for described in maps if described.view for slot in described.view.slots]
    slots = sorted(
        {*used, *declared},
        key=lambda s: (
            s.kind not in ("scalar", "real", "imag"),
            s.position < 0,
            s.position,
            _KIND_ORDER.index(s.kind),
            s.axis,
            s.type.bits,
            repr(s.formula),
        ),
    )
    overlapped = not target.has("export") and any(b.aliased and b.written for b in function.buffers)
    read = _read_buffers(function)
    bindings = [
        Binding(
            b.name,
            b.argument,
            b.written,
            b.written or (b.aliased and overlapped),
            b.size or 0,
            b in read,
            b.reread,
        )
        for b in function.buffers
    ]
    shared = function.bytes_in("shared")
    return LaunchPlan(
        function.name,
        function.grid,
        tuple(bindings),
        tuple(slots),
        reports.faults,
        reports.prints,
        target.max_count,
        shared,
        work(function.body) * function.grid.units,
        target.has("push_constants") and struct.calcsize(layout(slots)[0]) <= target.pushed_bytes,
        _needs(function),
        _dynamic_bytes(function, target),
        maps,
        number=reports.number,
    )


def shared_places(function: Function) -> tuple[dict[Buffer, int], int]:
    """Where each shared buffer starts if all are in one block, and the size of that."""
    places, size = {}, 0
    for buffer in sorted(function.buffers_in("shared"), key=lambda buffer: -buffer.alignment):
        places[buffer] = size = round_up(size, max(buffer.alignment, WIDE_ACCESS))
        size += buffer.bytes
    return places, size


def _read_buffers(function: Function) -> set[Buffer]:
    """Those that anything but a store names."""
    attrs = (
        op.attrs.values() for op in function.walk() if op.attrs and not op.name.startswith("store")
    )
    return {value for values in attrs for value in values if isinstance(value, Buffer)}


def _dynamic_bytes(function: Function, target: Target) -> int:
    """All the shared memory if, with the driver's own gaps, it could pass the usual limit."""
    places, size = shared_places(function)
    gaps = sum(buffer.alignment for buffer in places if buffer.alignment > WIDE_ACCESS)
    return size if target.more_shared and size + gaps > target.shared_bytes else 0


def _needs(function: Function) -> frozenset[str]:
    needs = {
        "cooperative": any(b.name == "arrivals" and b.argument is None for b in function.buffers),
        "cluster": function.grid.cluster != (1, 1, 1),
        "dynamic_shared": any(b.size is None for b in function.buffers_in("shared")),
    }
    return frozenset(name for name, needed in needs.items() if needed)


def layout(parameters: Sequence[Binding | Slot]) -> tuple[str, list[int]]:
    """A `struct` format for these in a row, each aligned to its size, and their offsets."""
    text, offsets = "<", []
    for parameter in parameters:
        code = _FORMATS[parameter.type.name] if isinstance(parameter, Slot) else "Q"
        text += "x" * (-struct.calcsize(text) % struct.calcsize("<" + code))
        offsets.append(struct.calcsize(text))
        text += code
    return text, offsets


def ascii_name(name: str) -> str:
    """A name that PTX accepts: other characters become `_u` and their code in hexadecimal."""
    escaped = re.sub(r"[^A-Za-z0-9_]|^[0-9]", lambda m: f"_u{ord(m[0]):04x}", name)
    return escaped + "_kernel" * (escaped in ("_", "", "WARP_SZ", "function_name", "inlined_at"))
