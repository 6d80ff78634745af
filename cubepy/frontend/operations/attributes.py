"""Attributes, read and assigned, and the lookup of members in a user's class."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any

from cubepy.frontend.core import hints, host_structs
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import (
    Method,
    Tile,
    View,
    class_of,
    describe,
    is_comptime,
)
from cubepy.frontend.operations import (
    calls,
    decorators,
)
from cubepy.lang.function import CubeFunction
from cubepy.lang.structs import struct_info


def capture(ctx: Context, value: Any) -> Any:
    """A Python object as a kernel sees it: positions and type variables have values here."""
    return handlers_of(value).capture(ctx, value)


def _mangled(ctx: Context, name: str) -> str:
    """Inside a class, Python spells `__x` as `_Class__x`."""
    if not name.startswith("__") or name.endswith("__"):
        return name
    scopes = ctx.frame.function.__code__.co_qualname.split(".")
    classes = [a for a, b in itertools.pairwise(scopes) if "<locals>" not in (a, b)]
    return f"_{classes[-1].lstrip('_')}{name}" if classes else name


def attribute(ctx: Context, holder: Any, name: str) -> Any:
    name, own = _mangled(ctx, name), handlers_of(holder)
    if (found := own.attribute(ctx, holder, name)) is NotImplemented:
        hint = own.attribute_hint(name) or hints.for_axes(holder, ctx.b.location)
        raise ctx.error(f"{describe(holder)} has no attribute `{name}` in a kernel", hint)
    return found


def class_member(ctx: Context, receiver: Any, name: str, after: type | None = None) -> Any:
    """What an instance gets from its class, or from the bases that follow `after`."""
    cls = receiver if isinstance(receiver, type) else class_of(receiver)
    bases = cls.__mro__[cls.__mro__.index(after) + 1 if after else 0 :]
    if (owner := next((base for base in bases if name in vars(base)), None)) is None:
        return NotImplemented
    member = vars(owner)[name]
    ctx.guards.read_member(owner if after else cls, name)
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    method: Any = calls.method_of(cls, function) or decorators.own_method(cls, function)
    if method is None and not (struct_info(cls) or issubclass(cls, tuple)):
        if member is object.__init__:
            return Method(lambda ctx, receiver: None, receiver, built_in=True, name=name)
        method = decorators.plain_function(function)
    if method is None:
        if isinstance(member, cached_property) or (issubclass(cls, tuple) and callable(function)):
            return NotImplemented
        return capture(ctx, host_structs.attribute(ctx, owner if after else cls, name))
    if isinstance(member, property):
        return calls.call(ctx, method, [receiver], {})
    if isinstance(member, staticmethod):
        return method
    return Method(method, cls if isinstance(member, classmethod) else receiver)


def set_attribute(ctx: Context, holder: Any, name: str, value: Any) -> None:
    name = _mangled(ctx, name)
    if handlers_of(holder).set_attribute(ctx, holder, name, value):
        return
    member = ctx.guards.read_member(cls := class_of(holder), name)
    setter: Any = calls.method_of(cls, fset := getattr(member, "fset", None))
    if not (setter := setter or (not is_comptime(holder) and decorators.plain_function(fset))):
        hint = "a kernel cannot change comptime objects" if is_comptime(holder) else ""
        raise ctx.error(f"cannot assign to the attribute `{name}` of {describe(holder)}", hint)
    calls.call(ctx, setter, [holder, value], {})


def special_method(ctx: Context, value: Any, name: str) -> Any:
    """The bound `__name__` that the user's class defines, or None."""
    cls = class_of(value)
    if struct_info(cls) and calls.method_named(ctx, cls, f"__{name}__"):
        return attribute(ctx, value, f"__{name}__")
    if isinstance(value, tuple):
        method = decorators.own_method(cls, ctx.guards.read_member(cls, f"__{name}__"))
        return method and Method(method, value)
    if cls in ctx.instance_fields or (is_comptime(value) and ctx.guards.is_users(cls)):
        member = ctx.guards.read_member(cls, f"__{name}__")
        if isinstance(member, CubeFunction) or decorators.plain_function(member):
            return Method(member, value)
    return None


def last_axes_swapped(ctx: Context, holder: View | Tile) -> Any:
    """`.mT`"""
    if (rank := len(holder.shape)) < 2:
        raise ctx.error(f"`mT` needs two axes or more, unlike {describe(holder)}")
    return calls.call(ctx, attribute(ctx, holder, "transpose"), [(*range(rank - 2), -1, -2)], {})
