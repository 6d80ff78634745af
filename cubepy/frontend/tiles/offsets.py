"""Checks for an offset in items that was given where an index in tiles belongs.

    tile.store(out, tile.index(0) * 8, tile.ones(8))

What lies outside a tensor is dropped or padded, so that would lose most of the work in silence.
A tile that lies wholly outside is a fault, if its index is a multiple of its size by construction.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable

from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Region, Undefined, Value, merged_values
from cubepy.ir.reports import Fault

_ACCESSES = ("tile_load", "tile_store")
_PRESERVING = ("add", "sub", "neg", "min", "max", "mod", "cast")


def check_offsets(function: Function) -> None:
    factors = _factors(function)
    # An unrolled loop over tiles has some copies whose constant index happens to be a multiple.
    counts_items: dict[Hashable, bool] = defaultdict(lambda: True)
    for op in function.walk():
        for axis, size in enumerate(op.attrs["shape"]) if op.name in _ACCESSES else ():
            index = op.args[2 + 3 * axis]
            counts_items[op.location, axis] &= size > 1 and _factor(factors, index) % size == 0
    for region in function.regions():
        b = Builder(Region())
        for op in region.ops:
            for axis in range(len(op.attrs["shape"])) if op.name in _ACCESSES else ():
                if counts_items[op.location, axis] and integer(op.args[2 + 3 * axis]) != 0:
                    _check(b, op, axis)
            b.region.ops.append(op)
        region.ops = b.region.ops


def _check(b: Builder, op: Op, axis: int) -> None:
    b.location, shape = op.location, op.attrs["shape"]
    index, length = op.args[2 + 3 * axis : 4 + 3 * axis]
    count = b.op("floordiv", b.op("add", length, shape[axis] - 1), shape[axis])
    holds = b.op("or", b.op("lt", index, count), b.op("eq", index, 0))
    if op.name == "tile_load" or integer(index) is not None:
        # As an offset it would be outside too, so padding or dropping is meant either way.
        holds = b.op("or", holds, b.op("le", length, index))
    else:
        holds = b.op("and", holds, b.op("le", 0, index))
    what = f"axis {axis} of `{op.buffer.name}`" if len(shape) > 1 else f"`{op.buffer.name}`"
    what += f" (the index counts tiles of {shape[axis]}, not items)"
    if holds is not TRUE:
        b.emit("check", [holds, index, count], fault=Fault("index", what, op.location))


def _factor(factors: dict[Value, int], value: Value) -> int:
    if (constant := integer(value)) is not None:
        return abs(constant)
    return 0 if isinstance(value, Undefined) else factors.get(value, 1)


def _factors(function: Function) -> dict[Value, int]:
    """A known divisor of each integer, as a fixed point. All start at 0, which anything divides."""
    ops = list(function.walk())
    factors = {value: 0 for op in ops for value, _ in merged_values(op)}
    factors |= {op.result: 0 for op in ops if op.name in (*_PRESERVING, "mul", "shl", "select")}
    before = None
    while factors != before:
        before = factors.copy()
        for op in ops:
            for value, sources in merged_values(op):
                factors[value] = math.gcd(factors[value], *(_factor(factors, x) for x in sources))
            if not op.regions and op.results and op.result in factors:
                factors[op.result] = math.gcd(factors[op.result], _of_result(factors, op))
    return factors


def _of_result(factors: dict[Value, int], op: Op) -> int:
    if not op.result.type.is_integer:
        return 1
    given = [_factor(factors, x) for x in op.args[op.name == "select" :]]
    if op.name == "shl":
        count = integer(op.args[1])
        given[1] = 1 << count if count is not None and 0 <= count < 64 else 1
    found = math.prod(given) if op.name in ("mul", "shl") else math.gcd(*given)
    return found if found < 1 << 63 else 1
