"""The IR as text. Equal functions print alike, whatever ids their values have."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from cubepy.ir.nodes import UNBOUNDED, Buffer, Const, Function, Op, Region, Undefined, Value
from cubepy.ir.types import BOOL


def print_function(function: Function) -> str:
    return _Printer(function).text()


class _Printer:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.values: dict[Value, str] = {}
        self.buffers: dict[Buffer, str] = {}
        self.lines: list[str] = []

    def text(self) -> str:
        function, grid = self.function, self.function.grid
        flags = {
            "large": not grid.small,
            "tiled": grid.tiled,
            "exact": grid.exact,
            "folded": grid.folded,
            f"covers={grid.covers}": grid.covers,
            f"cluster={grid.cluster}": grid.cluster != (1, 1, 1),
            f"cube_limit={grid.cube_limit}": grid.cube_limit,
            f"resident={grid.resident}": grid.resident,
            "reassociate": function.reassociate,
            "fast_math": function.fast_math,
        }
        facts = "".join(f" {name}" for name, present in flags.items() if present)
        params = self.define(function.body.params)
        self.lines.append(
            f"kernel {function.name}({params}) dim={grid.dim} rank={grid.rank}{facts}"
        )
        spaces = ("global", "shared", "local", "constant", "cluster")
        touched = [buffer for space in spaces for buffer in function.buffers_in(space)]
        for buffer in dict.fromkeys(function.buffers + touched):
            self.declare(buffer)
        self.region(function.body, 1)
        return "\n".join(self.lines) + "\n"

    def declare(self, buffer: Buffer) -> None:
        name = f"@{buffer.name}"
        if name in self.buffers.values():
            name += f".{len(self.buffers)}"
        self.buffers[buffer] = name
        flags = [flag for flag in ("written", "aliased", "invariant") if getattr(buffer, flag)]
        flags += ["large"] * (not buffer.small) + [f"align={buffer.alignment}"]
        if buffer.window_on:
            flags.append(f"on={self.buffers[buffer.window_on]}")
        if buffer.contents is not None:
            flags.append(f"sha256={hashlib.sha256(buffer.contents.tobytes()).hexdigest()[:32]}")
        size = "" if buffer.size is None else buffer.size
        self.lines.append(f"  {name}: {buffer.space} {buffer.item}[{size}] {' '.join(flags)}")

    def define(self, values: Sequence[Value]) -> str:
        for value in values:
            self.values[value] = f"%{len(self.values)}"
        return ", ".join(f"{self.values[value]}: {value.type}" for value in values)

    def use(self, value: Value) -> str:
        if value is UNBOUNDED:
            return "unbounded"
        if isinstance(value, Const):
            return str(value.value).lower() + ("" if value.type is BOOL else f":{value.type}")
        if isinstance(value, Undefined):
            return f"undefined:{value.type}"
        return self.values.get(value, "%?")

    def region(self, region: Region, depth: int) -> None:
        for op in region.ops:
            self.op(op, depth)
        if region.yields:
            self.lines.append("  " * depth + "yield " + ", ".join(map(self.use, region.yields)))

    def op(self, op: Op, depth: int) -> None:
        indent = "  " * depth
        words = [self.buffers[op.buffer]] if "buffer" in op.attrs else []
        words += map(self.use, op.args)
        for key, value in op.attrs.items():
            if key != "buffer":
                if isinstance(value, Function):
                    value = value.name
                shown = self.buffers[value] if isinstance(value, Buffer) else value
                words.append(f"{key}={shown!r}" if key == "code" else f"{key}={shown}")
        results = f"{self.define(op.results)} = " if op.results else ""
        line = f"{indent}{results}{op.name} {', '.join(words)}".rstrip()
        if not op.regions:
            self.lines.append(line)
            return
        first, *others = op.regions
        self.lines.append(line + (f" with {self.define(first.params)}:" if first.params else ":"))
        self.region(first, depth + 1)
        for region in others:
            if region.ops or region.yields:
                self.lines.append(indent + "else:")
                self.region(region, depth + 1)
