"""Values whose kind only run time knows: None or a number, an enum's member, one of two structs.

    found = None
    if x[i] > 0:            ->      Variant(flags=(not c, c), options=(None, x[i]))
        found = x[i]

A `Variant` is a tagged union with a flag for each option. `is None`, `==` and `isinstance` give
those flags, so under such a test the builder knows them, and the variant is narrowed to the options
that remain. Any other use faults if it is None, and gets a branch for each of the other options.
"""

from __future__ import annotations

from collections.abc import Hashable
from enum import Enum
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from cubepy.frontend.core import plain_classes
from cubepy.frontend.core.context import Context, Frame
from cubepy.frontend.core.values import (
    NOTHING,
    UNSET,
    Closure,
    Record,
    Scalar,
    Variant,
    is_named_tuple,
    literal,
)
from cubepy.ir.nodes import FALSE, TRUE, Value
from cubepy.lang.function import CubeFunction
from cubepy.lang.structs import struct_info

# The keys of options. Beside None and UNSET, a variant has either one ORDINARY option, or any
# number of the others: strings, functions, members of enums, and instances of the user's classes.
ABSENT = (("is", UNSET), ("is", None))
ORDINARY = "ordinary"
_ALL_NAMES, _FEW_STARTS = "*", 8
_BY_IDENTITY = (Enum, str, FunctionType, BuiltinFunctionType, CubeFunction, Closure, np.ufunc)


class MayBeUnset(Exception):
    """Starts the lowering again, this time with a flag that says whether the variable is set.

    Giving every variable such a flag would slow the compiler, and few are ever read so.
    """

    def __init__(self, variable: Hashable) -> None:
        self.variable = variable


def has_flag(ctx: Context, frame: Frame, name: str) -> bool:
    """Whether this lowering tracks if the variable is set."""
    return not ctx.maybe_unset.isdisjoint(map(frame.variable, (name, _ALL_NAMES)))


def needs_flag(ctx: Context, frame: Frame, name: str) -> MayBeUnset:
    """After a few new starts, all of a function's variables get flags, which bounds the time."""
    return MayBeUnset(frame.variable(name if len(ctx.maybe_unset) < _FEW_STARTS else _ALL_NAMES))


def key_of(ctx: Context, value: Any) -> Hashable:
    """Values with one key can share an option."""
    if (
        value is None
        or value is UNSET
        or (isinstance(value, _BY_IDENTITY) and literal(value) is None)
    ):
        return "is", value
    return key_of_class(ctx, value.cls if isinstance(value, Record) else type(value))


def key_of_class(ctx: Context, cls: type) -> Hashable:
    is_own = struct_info(cls) or is_named_tuple(cls) or plain_classes.is_plain_class(ctx, cls)
    return cls if is_own else ORDINARY


def restricted(variant: Variant, kept: list[int]) -> Any:
    """The variant with only these options, or the option itself if there is one."""
    if len(kept) == 1:
        return variant.options[kept[0]]
    columns = variant.keys, variant.flags, variant.options
    return Variant(*(tuple(column[n] for n in kept) for column in columns))  # type: ignore[arg-type]


def narrowed(ctx: Context, value: Any) -> Any:
    """The value, without the options that the enclosing conditions rule out."""
    if not isinstance(value, Variant):
        return value
    flags = [ctx.b.known(flag.value) for flag in value.flags]
    kept = [n for n, flag in enumerate(flags) if flag is TRUE][:1]
    kept = kept or [n for n, flag in enumerate(flags) if not _is_ruled_out(ctx, flag)]
    return restricted(value, kept) if 0 < len(kept) < len(flags) else value


def _is_ruled_out(ctx: Context, flag: Value) -> bool:
    return flag is FALSE or any(ctx.b.known(x) is TRUE for x in ctx.ruled_out_by.get(flag, ()))


def without(ctx: Context, value: Any, absent: Any, exception: type[Exception], message: str) -> Any:
    """The value without its option `absent`, for which a checked launch raises the exception."""
    if not isinstance(value := narrowed(ctx, value), Variant):
        return value
    kept = [n for n, option in enumerate(value.options) if option is not absent]
    for n in set(range(len(value.options))).difference(kept):
        ctx.raise_unless(ctx.b.op("not", value.flags[n].value), exception, message)
    return restricted(value, kept)


def present(ctx: Context, value: Any, exception: type[Exception] = TypeError) -> Any:
    """The value, for a use that Python refuses None with this exception."""
    if not isinstance(value, Variant):
        return 0 if value is NOTHING else value  # a unit that has raised may use any number
    return without(ctx, value, None, exception, f"this value is None, but must be {_rest(value)}")


def _rest(variant: Variant) -> str:
    return variant.describe().removeprefix("None or ")


def aligned(ctx: Context, value: Any, keys: tuple[Hashable, ...]) -> list[Any]:
    """A flag for each key, then an option for each. NOTHING stands for those it lacks."""
    flags: tuple[Scalar | bool, ...] = (True,)
    options: tuple[Any, ...] = (value,)
    if isinstance(value, Variant):
        flags, options = value.flags, value.options
    own = {key_of(ctx, x): (flag, x) for flag, x in zip(flags, options, strict=True)}
    return [own.get(key, (False, NOTHING))[side] for side in (0, 1) for key in keys]
