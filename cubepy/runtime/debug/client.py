"""The `debug` client. Its tensors are in host memory, and its kernels run in the interpreter."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from cubepy.codegen.abi import Program
from cubepy.codegen.interpreted import InterpretedProgram
from cubepy.errors import OutOfMemoryError
from cubepy.ir.facts import Triple
from cubepy.ir.target import Target
from cubepy.runtime.backend import Call, Launch, LaunchCode
from cubepy.runtime.client import Client
from cubepy.runtime.cpu.client import CpuClient
from cubepy.runtime.debug.interpreter import Interpreter
from cubepy.runtime.debug.units import PLANE
from cubepy.runtime.waiting import hold_fault

_FEATURES = frozenset(
    ["f64", "i64", "planes", "atomic_cas", "atomic_f32", "atomic_i64", "strict_floats", "pointers"]
)
_TARGET = Target(
    "debug", features=_FEATURES | {"debugger", "fence"}, plane=PLANE, shared_bytes=256 * 1024
)


def device_count() -> int:
    return 1


def open_device(index: int) -> Client:
    return DebugClient("debug:0", _TARGET)


@functools.cache
def rewriting_client(target: Target) -> Client:
    """For testing the optimiser: it interprets what the rewrites make of a kernel for `target`.

    Launches are checked or not as they ask, but an access outside a tensor is always reported.
    """
    assert target.plane in (None, PLANE)
    interpreted = dataclasses.replace(
        target, backend="debug", arch=f"{target.backend} {target.arch}"
    )
    return DebugClient(f"debug:{target.backend}", interpreted)


class DebugClient(CpuClient):
    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, target)
        self.properties = dataclasses.replace(self.properties, name="interpreter")

    def _launch_code(self, program: Program, call: Call) -> LaunchCode:
        own = [f"queue.buffers[{x.name!r}]" for x in program.plan.bindings[len(call.tensors) :]]
        return super()._launch_code(program, call._replace(tensors=[*call.tensors, *own]))

    def _load(self, program: Program) -> Launch:
        assert isinstance(program, InterpretedProgram)
        interpreter = Interpreter(program, marks_returns=not self._target.arch)
        buffers, slots = program.function.buffers, program.plan.slots

        def launch(count: Triple, *values: Any) -> None:
            tensors = dict(zip(buffers, values, strict=False))
            numbers = dict(zip(slots, values[len(buffers) :], strict=True))
            try:
                fault = interpreter.launch(count, tensors, numbers)
            except MemoryError:
                fault = OutOfMemoryError(
                    f"{self.name} has no room to watch this launch for races: try smaller tensors"
                )
            if fault:
                hold_fault(self._current.get(), fault)

        return launch
