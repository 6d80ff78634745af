"""A hash of a function, for the cache's keys. Unlike the printer, it leaves nothing out."""

from __future__ import annotations

import dataclasses
import hashlib
import struct
from typing import Any

import numpy as np

from cubepy.errors import Location
from cubepy.ir.nodes import UNBOUNDED, Buffer, Const, Function, Region, Undefined, Value
from cubepy.ir.types import DType, StructType


def digest(function: Function, *facts: Any) -> str:
    """A hash that is equal, in any process, just for functions and facts that compile alike."""
    writer = _Writer()
    writer.lines.append(writer.text((function, facts)))
    return hashlib.sha256("\n".join(writer.lines).encode(errors="surrogatepass")).hexdigest()


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}  # of values, buffers and locations

    def name(self, thing: Any, definition: str) -> str:
        name = self.names[thing] = f"%{len(self.names)}"
        self.lines.append(f"{name} = {definition}")
        return name

    def value(self, value: Value) -> str:
        if known := self.names.get(value):
            return known
        if isinstance(value, Const):
            number = "unbounded" if value is UNBOUNDED else self.text(value.value)
            return self.name(value, f"{value.type} {number}")
        return self.name(value, f"{value.type} {isinstance(value, Undefined)}")

    def region(self, region: Region) -> None:
        self.lines.append(f"{{ {list(map(self.value, region.params))}")
        for op in region.ops:
            values = [list(map(self.value, values)) for values in (op.results, op.args)]
            attrs = self.text(op.attrs) if op.attrs else ""
            self.lines.append(f"{op.name} {values} {attrs} {self.text(op.location)}")
            for inner in op.regions:
                self.region(inner)
        self.lines.append(f"}} {list(map(self.value, region.yields))}")

    def text(self, thing: Any) -> str:
        if thing is None or isinstance(thing, str | int | DType):
            return repr(thing)
        if isinstance(thing, Location):
            return self.names.get(thing) or self.name(thing, self.text(tuple(thing)))
        if isinstance(thing, Buffer):
            return self.names.get(thing) or self.name(thing, self.text(vars(thing)))
        if isinstance(thing, tuple | list):
            return f"({','.join(map(self.text, thing))})"
        if isinstance(thing, dict):
            return self.text(list(thing.items()))
        if isinstance(thing, frozenset | set):
            return repr(sorted(map(self.text, thing)))
        if isinstance(thing, float):  # its text would lose the sign of a NaN
            return struct.pack("d", thing).hex()
        if isinstance(thing, np.ndarray):
            return f"{thing.dtype} {thing.shape} {hashlib.sha256(thing.tobytes()).hexdigest()}"
        if isinstance(thing, Region):
            self.region(thing)
            return "region"
        if isinstance(thing, StructType):
            return self.text((thing.cls.__name__, thing.fields, str(thing.layout)))
        if dataclasses.is_dataclass(type(thing)):
            return self.text([getattr(thing, field.name) for field in dataclasses.fields(thing)])
        return repr(thing)
