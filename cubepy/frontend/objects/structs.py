"""Instances of `@struct` classes: making one, its fields, and its class's methods."""

from __future__ import annotations

import ast
import copy
import dataclasses
from typing import Any

from cubepy.frontend.core import host_structs
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import Record, Super, Unreadable, class_of, describe
from cubepy.frontend.objects import sequences
from cubepy.frontend.operations import (
    attributes,
    calls,
    declared_types,
    formatting,
    inlining,
    records,
    write_through,
)
from cubepy.ir.nodes import TRUE, Value
from cubepy.lang.function import CubeFunction
from cubepy.lang.structs import StructInfo, struct_info


def construct(
    ctx: Context, info: StructInfo, bound: dict[Any, Any], args: list[Any], kwargs: dict[str, Any]
) -> Record:
    cls, fields = info.cls, ctx.python(lambda: info.fields)
    for hook in ("__new__", "__setattr__", "__getattribute__"):
        if calls.method_of(cls, getattr(cls, hook)):
            raise ctx.error(f"a kernel cannot make a {cls.__name__}, which has its own {hook}")
    own_init = calls.method_named(ctx, cls, "__init__")
    given = (
        {}
        if own_init
        else inlining.bind(ctx, cls.__name__, inlining.signature_of(cls), args, kwargs)
    )
    values, parameters = {}, inlining.signature_of(cls).parameters
    for field in dataclasses.fields(cls):
        name, factory = field.name, field.default_factory
        if name in given and given[name] is not parameters[name].default:
            values[name] = given[name]
        elif callable(factory) and not own_init:
            values[name] = calls.call(ctx, factory, [], {})
        elif field.default is not dataclasses.MISSING:
            values[name] = field.default
    values = declared_types.conform_as_aliases(ctx, values, fields, bound)
    unset = Unreadable(f"`{{name}}` is not set by the code that makes this {cls.__name__}")
    record = Record(cls, tuple(values.get(name, unset) for name in fields))
    if own_init:
        calls.call(ctx, own_init, [record, *args], kwargs)
    elif finish := _post_init(ctx, cls):
        init_only = [value for name, value in given.items() if name not in fields]
        calls.call(ctx, finish, [record, *init_only], {})
    return record


def _post_init(ctx: Context, cls: type) -> CubeFunction | None:
    """The `__post_init__` to call. A dataclass that had none when it was made never calls one."""
    return calls.method_named(ctx, cls, "__post_init__") if hasattr(cls, "__post_init__") else None


def _compared_fields(ctx: Context, struct: Any) -> list[Any]:
    read = records.fields if isinstance(struct, Record) else host_structs.typed_fields
    pairs = zip(read(ctx, struct), dataclasses.fields(class_of(struct)), strict=True)
    return [value for value, field in pairs if field.compare]


def _call_special(ctx: Context, struct: Record, name: str, *args: Any) -> Any:
    return calls.call(ctx, attributes.attribute(ctx, struct, name), list(args), {})


@handles(Record)
class StructHandlers(Handlers):
    functions = {copy.copy: records.copy, type: records.type_of}
    print_hint = "print its items one by one"

    def attribute(self, ctx: Context, struct: Record, name: str) -> Any:
        if (index := records.field_index(struct, name)) is not None:
            return records.field(ctx, struct, index, name)
        kernel = ctx.changes.kernel
        if struct.source and kernel and ctx.guards.is_redefined(kernel.__globals__, struct.cls):
            raise ctx.error(
                f"{describe(struct)} has been defined again since the kernel was, "
                f"so this would be the old `{name}`",
                "define the kernel again too",
            )
        return attributes.class_member(ctx, struct, name)

    def set_attribute(self, ctx: Context, struct: Record, name: str, new: Any) -> bool:
        info, index = struct_info(struct.cls), records.field_index(struct, name)
        if info is None or index is None:
            return False
        if struct.cls.__dataclass_params__.frozen:
            raise ctx.error(f"cannot assign to `{name}`: {describe(struct)} is frozen")
        if calls.method_of(struct.cls, struct.cls.__setattr__):
            raise ctx.error(
                f"cannot assign to `{name}`: {describe(struct)} has its own __setattr__"
            )
        bound = dict(ctx.frame.bound)
        typed = declared_types.conform(ctx, new, info.fields[name], bound, f"`{name}`")
        write_through.assign_field(ctx, struct, index, ctx.aliases.view(typed, new))
        return True

    def item(self, ctx: Context, struct: Record, key: Any) -> Any:
        if isinstance(key, str) and not hasattr(struct.cls, "__getitem__"):  # as in NumPy
            return attributes.attribute(ctx, struct, key)
        return _call_special(ctx, struct, "__getitem__", key)

    def set_item(self, ctx: Context, struct: Record, key: Any, new: Any) -> None:
        if isinstance(key, str) and not hasattr(struct.cls, "__setitem__"):
            attributes.set_attribute(ctx, struct, key, new)
        else:
            _call_special(ctx, struct, "__setitem__", key, new)

    def length(self, ctx: Context, struct: Record) -> Any:
        return _call_special(ctx, struct, "__len__")

    def call(self, ctx: Context, struct: Record, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if method := calls.call_method_of(ctx, struct.cls):
            return calls.call(ctx, method, [struct, *args], kwargs)
        return super().call(ctx, struct, args, kwargs)

    def compare(self, ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
        """What `dataclass` generates. One of the two may be a comptime struct."""
        if isinstance(op, ast.NotEq) or class_of(a) is not class_of(b):
            return NotImplemented
        options = class_of(a).__dataclass_params__
        if not (options.eq if isinstance(op, ast.Eq) else options.order):
            return NotImplemented
        return sequences.compare(ctx, op, _compared_fields(ctx, a), _compared_fields(ctx, b))

    def truth(self, ctx: Context, struct: Record) -> Value:
        return TRUE

    def format(self, ctx: Context, struct: Record, spec: str, conversion: str) -> list[Any]:
        if spec or not (info := struct_info(struct.cls)):
            return super().format(ctx, struct, spec, conversion)
        fields = records.fields(ctx, struct)
        return formatting.listed(ctx, f"{struct.cls.__name__}(", fields, ")", info.fields)


@handles(Super)
class SuperHandlers(Handlers):
    def attribute(self, ctx: Context, proxy: Super, name: str) -> Any:
        return attributes.class_member(ctx, proxy.receiver, name, after=proxy.cls)
