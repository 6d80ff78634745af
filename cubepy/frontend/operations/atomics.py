"""One atomic on one number in memory, for the atomics of units and those of tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Complex, Scalar
from cubepy.frontend.operations import memory
from cubepy.ir.nodes import Buffer, Value
from cubepy.ir.types import BOOL, DType

# Those that take one operand. `load` takes none, and `cas` two.
UPDATES = ("add", "sub", "min", "max", "fmin", "fmax", "and", "or", "xor", "swap", "store")


def check_type(ctx: Context, name: str, dtype: DType) -> None:
    if dtype is BOOL:
        raise ctx.error(f"atomic_{name}() needs an array of numbers, not of bools")
    if dtype.is_float and name in ("and", "or", "xor"):
        raise ctx.error(f"atomic_{name}() needs integers, not {dtype}")
    if dtype.is_complex and name not in ("add", "sub"):
        raise ctx.error(
            f"atomic_{name}() needs real numbers, not {dtype}",
            "a complex number is updated a part at a time, which suits only sums",
        )


def emit(
    ctx: Context,
    name: str,
    place: memory.Place,
    dtype: DType,
    byte: int,
    given: Sequence[Any],
    **attrs: Any,
) -> Scalar:
    """The atomic `name` on the number at `byte` within an item. It gives the old number."""
    values = [numbers.as_stored(ctx, value, dtype, f"an array of {dtype}") for value in given]
    if dtype.is_complex:
        parts = zip((byte, byte + dtype.part.itemsize), values[0].parts, strict=True)
        return Complex(*(emit(ctx, name, place, dtype.part, at, [x], **attrs) for at, x in parts))
    operands = [ctx.b.op("neg", x.value) if name == "sub" else x.value for x in values]
    kind = {"sub": "add", "store": "swap"}.get(name, name)
    if dtype.is_integer:
        kind = kind.removeprefix("f")

    def access(buffer: Buffer) -> list[Value]:
        args = [memory.scalar_index(ctx, buffer, place, byte, dtype), place.mask, *operands]
        written = memory.writable(ctx, buffer)
        return ctx.b.emit("atomic", args, [dtype], buffer=written, kind=kind, **attrs)

    return Scalar(memory.on_buffer(ctx, place.view, access)[0])
