"""`breakpoint()`: a real Python frame at the kernel's line, holding one unit's variables."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import keyword
import math
import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cubepy.errors import Location
from cubepy.ir.nodes import Op
from cubepy.runtime.debug.memory import Memory
from cubepy.runtime.debug.units import Batch, Numbers

# Debuggers stop at the next line that runs. The loop's jump makes that the kernel's own line.
_FRAME = """
def stop({names}):
    while True:
        if not __cubepy_once__(): break
        __cubepy_stop__()
"""


def stop(
    op: Op, args: Sequence[Numbers], unit: int, memory: Memory, namespace: dict[str, Any]
) -> None:
    """Calls `sys.breakpointhook`, as Python's own `breakpoint()` does."""
    assert op.location is not None
    unit_values = _Unit([_own(arg, unit) for arg in args], unit, memory)
    variables = {
        name: unit_values.build(plan)
        for name, plan in op.attrs["variables"].items()
        if name.isidentifier() and not keyword.iskeyword(name)
    }
    scope = _globals(op.location, namespace) | _positions(memory.batch, unit)
    scope |= {"__cubepy_once__": [False, True].pop, "__cubepy_stop__": builtins.breakpoint}
    tree = ast.parse(_FRAME.format(names=", ".join(variables)))
    for node in ast.walk(tree):
        if "lineno" in node._attributes:
            vars(node).update(lineno=op.location.line, end_lineno=op.location.line)
            vars(node).update(col_offset=op.location.start, end_col_offset=op.location.end)
    exec(compile(tree, op.location.file, "exec"), scope, made := dict[str, Any]())
    function, name = made["stop"], op.location.function
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    function(*variables.values())


def _own(value: Numbers, unit: int) -> Any:
    return value[unit] if value.ndim else value[()]


def _globals(location: Location, kernel_globals: dict[str, Any]) -> dict[str, Any]:
    modules = [getattr(module, "__dict__", {}) for module in sys.modules.copy().values()]
    found = (
        names for names in [kernel_globals, *modules] if names.get("__file__") == location.file
    )
    return next(found, kernel_globals)


def _positions(batch: Batch, unit: int) -> dict[str, int]:
    kinds = {
        "ABSOLUTE_POS": "absolute",
        "UNIT_POS": "unit",
        "CUBE_POS": "cube",
        "CUBE_COUNT": "count",
    }
    found: dict[str, Numbers] = {}
    for suffix, axis in {"": None, "_X": 0, "_Y": 1, "_Z": 2}.items():
        found |= {name + suffix: batch.position(kind, axis) for name, kind in kinds.items()}
        found["CUBE_DIM" + suffix] = np.int64(batch.cube_size if axis is None else batch.dim[axis])
    registers = {"PLANE_DIM": "plane_dim", "PLANE_POS": "plane", "UNIT_POS_PLANE": "lane"}
    found |= {name: batch.register(kind, None) for name, kind in registers.items()}
    return {name: int(_own(value, unit)) for name, value in found.items()}


class _Unit:
    """Makes Python values from the plans that the frontend attaches to a `breakpoint`."""

    def __init__(self, operands: list[Any], unit: int, memory: Memory) -> None:
        self.operands, self.unit, self.memory = operands, unit, memory

    def build(self, plan: Any) -> Any:
        tag, *parts = plan
        if tag == "comptime":
            return parts[0]
        if tag == "number":
            value = self.operands[parts[0]]
            return value.item() if parts[1] or value.dtype == bool else value
        if tag == "complex":
            return parts[0](*map(self.build, parts[1:]))
        if tag == "tuple":
            return tuple(map(self.build, parts))
        if tag == "view":
            return self._view(parts[0], parts[1], *map(self.build, parts[2:]))
        cls, fields = parts[0], [self.build(part) for part in parts[1:]]
        if tag == "array":
            return np.array(fields).reshape(parts[0])
        if not dataclasses.is_dataclass(cls):
            return getattr(cls, "_make", cls)(fields)
        record: Any = object.__new__(cast(type, cls))
        for field, value in zip(dataclasses.fields(cls), fields, strict=True):
            object.__setattr__(record, field.name, value)
        return record

    def _view(
        self, buffers: Any, item: Any, which: int, offset: int, shape: Any, strides: Any
    ) -> Any:
        """The memory itself, so that a change made in the debugger takes effect."""
        storage = self.memory.storage[buffers[which]]
        if not math.prod(shape):
            return np.empty(shape, item.dtype)
        size = storage.buffer.item.itemsize
        start = storage.origin + offset * size
        if storage.owner is not None:
            start += int(storage.owner[self.unit]) * storage.pitch
        view = np.ndarray(shape, item.dtype, storage.data, start, [s * size for s in strides])
        tensor = storage.tensor
        if storage.buffer.space == "constant" or (tensor is not None and tensor._layout.read_only):
            view.flags.writeable = False
        return view
