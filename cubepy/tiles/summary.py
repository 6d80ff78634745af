"""What `explain` says of any tile kernel, read from its IR before and after it is lowered."""

from __future__ import annotations

from collections.abc import Iterator

from cubepy.ir.nodes import Function
from cubepy.ir.notes import Note
from cubepy.ir.target import Target


def summarise(tiled: Function, lowered: Function, target: Target) -> Iterator[Note]:
    grid, ops = lowered.grid, list(lowered.walk())
    instances = grid.covers[0] if grid.covers else 1
    shared = lowered.bytes_in("shared")
    cube = f"a cube of {grid.units} units runs {instances} instance{'s' * (instances > 1)}"
    yield Note(
        "tiles to units", True, cube + f", with {shared} bytes of shared memory" * bool(shared)
    )
    if target.has("simd") or target.has("debugger"):
        return
    for buffer in lowered.buffers:
        own = [op for op in ops if op.name in ("load", "store") and op.buffer is buffer]
        wide = [op for op in own if len(op.moved) > 1]
        if wide:
            most = max(len(op.moved) * op.moved[0].type.itemsize for op in wide)
            yield Note("wide accesses", True, f"`{buffer.name}` moves {most} bytes at a time")
        elif own:
            why = "its tiles are small, or its rows are strided or not aligned to 16 bytes"
            yield Note("wide accesses", False, f"`{buffer.name}`: {why}", own[0].location)
    on_cores = {op.location for op in ops if op.name in ("mma", "wgmma")}
    for product in (op for op in tiled.walk() if op.name == "tile_mma"):
        fired, types = product.location in on_cores, [arg.type for arg in product.args[:2]]
        why = f"{types[0]} by {types[1]} " + ("runs on them" if fired else "runs in registers")
        why += "; this device has none" * (not target.has_tensor_cores)
        yield Note("tensor cores", fired, why, product.location)
