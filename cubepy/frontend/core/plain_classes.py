"""The user's classes that have no `@struct`: which a kernel can hold, and what their fields are."""

from __future__ import annotations

import dataclasses
import dis
import inspect
from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import NOT_SET
from cubepy.lang.source import nested_code


def is_plain_class(ctx: Context, cls: Any) -> bool:
    """Whether it is the user's class, and its instances are no more than their attributes."""
    if not isinstance(cls, type) or not ctx.guards.is_users(cls):
        return False
    bases = [base for base in cls.__mro__[:-1] if base.__module__ not in ("abc", "typing")]
    hooks = ("__new__", "__getattr__", "__getattribute__", "__del__", "__cubepy_struct__")
    has_hook = any(name in vars(base) for base in bases for name in hooks)
    is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    has_hook |= any("__setattr__" in vars(base) for base in bases) and not is_frozen
    return all(map(ctx.guards.is_users, bases)) and not has_hook and not issubclass(cls, type)


def field_names(ctx: Context, cls: type) -> tuple[str, ...]:
    """A dataclass's fields, and each attribute that a method assigns."""
    if cls not in ctx.instance_fields:
        ctx.instance_fields[cls] = _field_names(cls)
    return ctx.instance_fields[cls]


def _field_names(cls: type) -> tuple[str, ...]:
    names = [field.name for field in declared_fields(cls)]
    for member in (member for base in cls.__mro__[:-1] for member in vars(base).values()):
        function = getattr(member, "fset", None) or getattr(member, "_function", member)
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        for code in nested_code(function.__code__) if function else ():
            names += [s.argval for s in dis.get_instructions(code) if s.opname == "STORE_ATTR"]
    is_property = [isinstance(inspect.getattr_static(cls, n, None), property) for n in names]
    return tuple(dict.fromkeys(n for n, skip in zip(names, is_property, strict=True) if not skip))


def declared_fields(cls: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()


def has_fields(ctx: Context, value: Any) -> bool:
    """Whether it is a comptime instance that a `Record` can stand for, where paths merge."""
    if not is_plain_class(ctx, type(value)):
        return False
    return set(getattr(value, "__dict__", ())) <= set(field_names(ctx, type(value)))


def fields(ctx: Context, instance: Any) -> list[Any]:
    return [
        ctx.guards.read_attribute(instance, name) if hasattr(instance, name) else NOT_SET
        for name in field_names(ctx, type(instance))
    ]
