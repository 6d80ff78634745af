"""Instances of plain classes and dataclasses that a kernel makes. Each is a `Record`.

Unlike a struct's, its fields have no declared types.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import inspect
from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.plain_classes import declared_fields, field_names
from cubepy.frontend.core.values import NOT_SET, Iteration, Record, class_of, describe, is_comptime
from cubepy.frontend.objects import sequences
from cubepy.frontend.operations import (
    attributes,
    calls,
    decorators,
    formatting,
    inlining,
    iteration,
    records,
)
from cubepy.ir.nodes import TRUE, Value
from cubepy.lang.function import CubeFunction


def construct(ctx: Context, cls: Any, args: list[Any], kwargs: dict[str, Any]) -> Record:
    if inspect.isabstract(cls):
        raise ctx.error(f"{cls.__name__} is abstract, so it has no instances")
    names, init = field_names(ctx, cls), ctx.guards.read_member(cls, "__init__")
    defaults = {name: ctx.guards.read_member(cls, name) for name in names if hasattr(cls, name)}
    values = {name: x for name, x in defaults.items() if not hasattr(type(x), "__get__")}
    if isinstance(init, CubeFunction) or decorators.plain_function(init):
        record = Record(cls, tuple(values.get(name, NOT_SET) for name in names))
        calls.call(ctx, init, [record, *args], kwargs)
        return record
    signature = inlining.signature_of(cls) if declared_fields(cls) else inspect.Signature()
    given = inlining.bind(ctx, cls.__name__, signature, args, kwargs)
    for field in declared_fields(cls):
        name, factory = field.name, field.default_factory
        is_given = name in given and given[name] is not signature.parameters[name].default
        if callable(factory) and not is_given:
            values[name] = calls.call(ctx, factory, [], {})
        elif name in given or field.default is not dataclasses.MISSING:
            values[name] = given.get(name, field.default)
        given.pop(name, None)
    record = Record(cls, tuple(values.get(name, NOT_SET) for name in names))
    if declared_fields(cls) and (finish := attributes.special_method(ctx, record, "post_init")):
        calls.call(ctx, finish, [*given.values()], {})
    return record


def _special(ctx: Context, instance: Record, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if (method := attributes.special_method(ctx, instance, name)) is None:
        raise ctx.error(f"{describe(instance)} has no `__{name}__`")
    return calls.call(ctx, method, list(args), kwargs)


def _copy(ctx: Context, instance: Record, /) -> Any:
    if attributes.special_method(ctx, instance, "copy"):
        return _special(ctx, instance, "copy")
    return Record(instance.cls, tuple(ctx.fields(instance)))


@handles(Record, of=object)
class InstanceHandlers(Handlers):
    functions = {copy.copy: _copy, type: records.type_of}
    print_hint = "print its attributes one by one"

    def attribute(self, ctx: Context, instance: Record, name: str) -> Any:
        if name in (names := ctx.instance_fields[instance.cls]):
            return records.field(ctx, instance, names.index(name), name)
        if name == "__class__":
            return instance.cls
        found = attributes.class_member(ctx, instance, name)
        if found is NotImplemented and is_comptime(known := ctx.as_python(instance)):
            return attributes.attribute(ctx, known, name)
        return found

    def set_attribute(self, ctx: Context, instance: Record, name: str, new: Any) -> bool:
        if name not in (names := ctx.instance_fields[instance.cls]):
            return False
        if declared_fields(instance.cls) and instance.cls.__dataclass_params__.frozen:
            raise ctx.error(f"cannot assign to `{name}`: {describe(instance)} is frozen")
        records.set_field(ctx, instance, names.index(name), new)
        return True

    def item(self, ctx: Context, instance: Record, key: Any) -> Any:
        return _special(ctx, instance, "getitem", key)

    def set_item(self, ctx: Context, instance: Record, key: Any, new: Any) -> None:
        _special(ctx, instance, "setitem", key, new)

    def length(self, ctx: Context, instance: Record) -> Any:
        return _special(ctx, instance, "len")

    def iterate(self, ctx: Context, instance: Record) -> Iteration:
        if is_comptime(known := ctx.as_python(instance)):
            return iteration.iterate(ctx, known)
        raise ctx.error(f"cannot loop over {describe(instance)}", "make `__iter__` a generator")

    def call(self, ctx: Context, instance: Record, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return _special(ctx, instance, "call", *args, **kwargs)

    def compare(self, ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
        """What `dataclass` generates. One of the two may be a comptime instance."""
        cls = class_of(a)
        if isinstance(op, ast.NotEq) or cls is not class_of(b) or not declared_fields(cls):
            return NotImplemented
        options = cls.__dataclass_params__
        if not (options.eq if isinstance(op, ast.Eq) else options.order):
            return NotImplemented
        names = [field.name for field in declared_fields(cls) if field.compare]
        x, y = ([attributes.attribute(ctx, one, name) for name in names] for one in (a, b))
        return sequences.compare(ctx, op, x, y)

    def truth(self, ctx: Context, instance: Record) -> Value:
        return TRUE

    def format(self, ctx: Context, instance: Record, spec: str, conversion: str) -> list[Any]:
        if is_comptime(known := ctx.as_python(instance)):
            return formatting.formatted(ctx, known, spec, conversion)
        for name in ("repr",) if conversion in ("r", "a") else ("str", "repr"):
            if not spec and attributes.special_method(ctx, instance, name):
                return formatting.formatted(ctx, _special(ctx, instance, name))
        if spec or not declared_fields(instance.cls):
            return super().format(ctx, instance, spec, conversion)
        names = [field.name for field in declared_fields(instance.cls) if field.repr]
        fields = [attributes.attribute(ctx, instance, name) for name in names]
        return formatting.listed(ctx, f"{instance.cls.__qualname__}(", fields, ")", names)
