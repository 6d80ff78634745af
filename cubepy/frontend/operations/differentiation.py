"""Marks for differentiation: calls of functions that have a rule, and code that is set apart.

Inlining erases a helper, so a call of one that has a hand-written rule is bracketed:

    a = rule_input x
    y = ...                     the helper's body, which no gradient enters
    r = custom_rule y, x, rule=...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context, bound_since
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import (
    Complex,
    Record,
    RunTime,
    Scalar,
    describe,
    is_plain_tuple,
    make_tuple,
)
from cubepy.frontend.operations import records
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Function, Region, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import DType, f32
from cubepy.lang.function import CubeFunction


def parts_of(ctx: Context, value: Any) -> Sequence[Any] | None:
    """What a vector, struct, tuple or the like consists of."""
    if isinstance(value, Complex):
        return value.parts
    if isinstance(value, Record):
        return records.fields(ctx, value)
    if is_plain_tuple(value):
        return list(value)
    flat = isinstance(value, RunTime) and handlers_of(value).flatten(value)
    return flat[1] if flat else None


def map_leaves(ctx: Context, function: Callable[[Any], Any], value: Any) -> Any:
    """A value of the same form, with `function` applied to all that has no parts."""
    if (parts := parts_of(ctx, value)) is None:
        return function(value)
    mapped = tuple(map_leaves(ctx, function, part) for part in parts)
    if isinstance(value, Complex):
        return Complex(*mapped)
    if isinstance(value, Record):
        return Record(value.cls, mapped, shape=value.shape, is_own=value.is_own)
    if isinstance(value, tuple):
        return make_tuple(type(value), mapped)
    flat = handlers_of(value).flatten(value)
    assert flat
    return handlers_of(value).unflatten(flat[0], mapped)


def is_float(value: Any) -> bool:
    return isinstance(value, Scalar) and value.kind.type.is_float


def with_run_time_floats(ctx: Context, value: Any) -> Any:
    def convert(leaf: Any) -> Any:
        number = numbers.as_number(leaf)
        if number is None or numbers.kind_of(ctx, number).type.kind not in "fc":
            return leaf
        return numbers.as_scalar(ctx, number)

    return map_leaves(ctx, convert, value)


def floats_in(ctx: Context, value: Any) -> list[Value]:
    if (parts := parts_of(ctx, value)) is None:
        return [value.value] if is_float(value) else []
    return [found for part in parts for found in floats_in(ctx, part)]


def with_floats(ctx: Context, value: Any, floats: Sequence[Value]) -> Any:
    """The inverse of `floats_in`."""
    given = iter(floats)
    return map_leaves(ctx, lambda x: Scalar(next(given), x.weak) if is_float(x) else x, value)


def marked(ctx: Context, name: str, number: Scalar) -> Scalar:
    """The number through a mark, with the more exact forms of it that `precision` keeps."""
    factors = (marked(ctx, name, x) if isinstance(x, Scalar) else x for x in number.factors)
    wide = number.wide and ctx.b.op(name, number.wide)
    return Scalar(ctx.b.op(name, number.value), number.weak, wide=wide, factors=(*factors,))


def set_apart(
    ctx: Context, name: str, types: Sequence[DType], lower: Callable[[list[Value]], list[Value]]
) -> tuple[Function, list[Value]]:
    """Lowers code into a function of its own. The values that it captures follow its parameters."""
    with ctx.nested(), ctx.b.inside(Region(types)) as region:
        region.yields = lower(region.params)
    if any(flow.outlives(key, region.opened) for key in bound_since(ctx.env, region.opened)):
        raise ctx.error(f"{name} may not change a variable outside itself")
    regions = Function(name, region).regions()
    used = [x for op in region.walk() for x in op.args] + [x for r in regions for x in r.yields]
    captured = [x for x in dict.fromkeys(used) if 0 < x.id < region.opened]
    b = Builder(Region([*types, *(x.type for x in captured)]))
    copier = Rewriter(Function(name, region), b)
    copier.values.update(zip(captured, b.region.params[len(types) :], strict=True))
    b.region.yields = copier.region(region, b.region.params[: len(types)])
    return Function(name, b.region), captured


def call_with_rule(
    ctx: Context,
    helper: CubeFunction,
    values: dict[str, Any],
    body: Callable[[dict[str, Any]], Any],
    rule: Callable[[Any, dict[str, Any]], Any],
) -> Any:
    """`body(values)`, whose derivative is `rule(cotangent, values)`.

    The rule of a decomposition, which has `_values_at`, gets `(cotangent, result)` instead.
    """
    name, values_at = helper.__name__, helper._values_at

    def copied(leaf: Any) -> Any:
        return marked(ctx, "rule_input", leaf) if is_float(leaf) else leaf

    inputs = floats_in(ctx, tuple(values.values()))
    before = {key: map_leaves(ctx, lambda leaf: leaf, x) for key, x in values.items()}
    own = {key: map_leaves(ctx, copied, x) for key, x in values.items()}
    given = floats_in(ctx, tuple(own.values()))
    result = with_run_time_floats(ctx, body(own))
    if floats_in(ctx, tuple(own.values())) != given:
        raise ctx.error(f"{name}() has a rule, so it may not change its arguments")
    if not (outputs := floats_in(ctx, result)):
        return result

    def lower_rule(params: list[Value]) -> list[Value]:
        form = result if values_at is None else (result, result)
        found = rule(with_floats(ctx, form, params), before)
        arguments = tuple(before.values())
        is_bare = len(arguments) == 1 and not (isinstance(found, tuple) and len(found) == 1)
        found = (found,) if is_bare else found
        if not isinstance(found, tuple) or len(found) != len(arguments):
            raise ctx.error(
                f"the rule of {name}() must return a cotangent for each of its {len(arguments)} "
                f"arguments, not {describe(found)}",
                "give None for one that needs none",
            )
        return _cotangents(ctx, name, arguments, found)

    types = [x.type if x.type.bits >= 32 else f32 for x in outputs]
    types += [x.type for x in (inputs if values_at is None else outputs + inputs)]
    earlier = set(ctx.allocations)
    ctx.derivative_order -= 1
    function, captured = set_apart(ctx, name, types, lower_rule)
    ctx.derivative_order += 1
    attrs = {"rule": function, "inputs": len(inputs), "own": frozenset(ctx.allocations) - earlier}
    attrs["is_built_in"] = str(helper.__module__).startswith("cubepy.frontend.")
    if values_at is not None:
        first, last = (len(floats_in(ctx, result[:n])) for n in (values_at, values_at + 1))
        attrs |= {"tag": object(), "values": range(first, last)}
    operands = [*outputs, *inputs, *captured]
    results = ctx.b.emit("custom_rule", operands, [x.type for x in outputs], **attrs)
    return with_floats(ctx, result, results)


def _cotangents(ctx: Context, name: str, argument: Any, given: Any) -> list[Value]:
    """What a rule has returned for each float of an argument."""
    floats = floats_in(ctx, argument)
    types = [x.type if x.type.bits >= 32 else f32 for x in floats]
    if given is None or not floats or (isinstance(given, int | float) and given == 0):
        return [const(dtype, 0) for dtype in types]
    if isinstance(argument, Complex) and numbers.as_number(given) is not None:
        given = numbers.as_kind(ctx, given, argument.kind)
    parts, others = parts_of(ctx, argument), parts_of(ctx, given)
    if parts is None and others is None and numbers.as_number(given) is not None:
        return [numbers.convert(ctx, numbers.number(ctx, given), types[0])]
    shapes = {x.shape for x in (argument, given) if isinstance(x, Record)}
    if parts is None or others is None or len(parts) != len(others) or len(shapes) > 1:
        raise ctx.error(
            f"the rule of {name}() gives {describe(given)} as the cotangent of {describe(argument)}"
        )
    return [x for pair in zip(parts, others, strict=True) for x in _cotangents(ctx, name, *pair)]
