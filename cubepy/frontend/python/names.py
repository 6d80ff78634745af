"""Python's scopes: reading and binding names, and assigning to any target."""

from __future__ import annotations

import ast
import builtins
import difflib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.frontend.core import flow, hints, numbers, variants
from cubepy.frontend.core.context import Context, Frame, Key, lowers
from cubepy.frontend.core.guards import MISSING
from cubepy.frontend.core.values import UNSET, Record, Unreadable, Variant, View, describe
from cubepy.frontend.operations import attributes, choices, iteration, own_arrays, subscripts
from cubepy.frontend.python import dynamic_refs


def key_of(ctx: Context, name: str) -> Key:
    if (frame := ctx.frame.scope_of(name)) is None:
        raise ctx.error(f"cannot assign to `{name}`, which belongs to code outside the kernel")
    return frame, name


@lowers(ast.Name)
def _name(ctx: Context, node: ast.Name) -> Any:
    name = node.id
    if frame := ctx.frame.scope_of(name):
        return _local(ctx, frame, name)
    function = ctx.frame.function
    if name in (free := function.__code__.co_freevars) and function.__closure__:
        value = ctx.python(ctx.guards.read_cell, function.__closure__[free.index(name)], name)
    elif (value := ctx.guards.read_global(function.__globals__, name)) is MISSING:
        value = ctx.frame.type_names.get(name, getattr(builtins, name, MISSING))
    if value is MISSING:
        known = [*ctx.frame.locals, *map(str, function.__globals__)]
        close = difflib.get_close_matches(name, known, 1)
        hint = hints.for_name(name) or (f"did you mean `{close[0]}`?" if close else "")
        raise ctx.error(f"`{name}` is not defined", hint)
    if isinstance(value, Iterator) and not ctx.in_comptime:
        raise ctx.error(f"`{name}` is an iterator, which compiling would use up", "make it a tuple")
    if isinstance(value, np.ndarray):
        ctx.table_names.setdefault(id(value), name)
    return attributes.capture(ctx, value)


def _local(ctx: Context, frame: Frame, name: str) -> Any:
    binding = ctx.read((frame, name))
    value, message = binding.value if binding else UNSET, f"`{name}` is read before it is assigned"
    may_be_set = value.is_unset if isinstance(value, Unreadable) else binding is None
    if may_be_set and not variants.has_flag(ctx, frame, name):
        raise variants.needs_flag(ctx, frame, name)
    if isinstance(value, Variant):
        value = variants.without(ctx, value, UNSET, UnboundLocalError, message)
    if value is UNSET:
        raise ctx.error(message, "give it a value first")
    return flow.readable(ctx, value, name)


def assign(ctx: Context, target: ast.expr, value: Any) -> None:
    if isinstance(target, ast.Name):
        value = own_arrays.named(ctx, value)
        if isinstance(value, View) and value.name in ("shared", "local", "table"):
            if len(value.buffers) == 1 and value.buffers[0].name == value.name:
                value.buffers[0].name = target.id
            value = replace(value, name=target.id)
        ctx.bind(key_of(ctx, target.id), value)
    elif isinstance(target, ast.Subscript):
        holder = dynamic_refs.lower(ctx, target.value)
        key = dynamic_refs.lower_key(ctx, target.slice, holder)
        if isinstance(holder, View):
            value = variants.present(ctx, value)
        with ctx.at(target):
            dynamic_refs.apply(ctx, holder, lambda one: subscripts.set_item(ctx, one, key, value))
    elif isinstance(target, ast.Attribute):
        holder = dynamic_refs.lower(ctx, target.value, AttributeError)
        dynamic_refs.apply(
            ctx, holder, lambda one: attributes.set_attribute(ctx, one, target.attr, value)
        )
    else:
        assert isinstance(target, ast.Tuple | ast.List)
        choices.each_present(ctx, value, lambda one: _unpack(ctx, target.elts, one))


def _unpack(ctx: Context, targets: list[ast.expr], value: Any) -> None:
    if numbers.as_number(value) is not None:
        hint = hints.for_axes(value, ctx.b.location)
        raise ctx.error(f"cannot unpack {describe(value)}, which is one number", hint)
    star = next((n for n, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    if star is None:
        items = iteration.unpacked(ctx, value, len(targets))
    else:
        items = iteration.items_of(ctx, value, describe(value))
    if star is not None and len(items) >= len(targets) - 1:
        end = len(items) - (len(targets) - 1 - star)
        items[star:end] = [Record(list, tuple(items[star:end]))]
    elif len(items) != len(targets):
        raise ctx.error(f"cannot unpack {len(items)} values into {len(targets)} names")
    for target, item in zip(targets, items, strict=True):
        assign(ctx, target.value if isinstance(target, ast.Starred) else target, item)
