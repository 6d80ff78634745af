"""The handlers of a `Variant`: each operation goes to whichever option it is."""

from __future__ import annotations

import ast
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from cubepy.frontend.core import variants
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import FString, Iteration, Variant
from cubepy.frontend.operations import (
    attributes,
    calls,
    choices,
    declared_types,
    formatting,
    iteration,
    operators,
    subscripts,
)
from cubepy.ir.nodes import Value
from cubepy.lang.annotations import Declared


def compare(ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
    """Any comparison with a variant on either side, `is` and `in` included."""
    opposite = {ast.IsNot: ast.Is, ast.NotIn: ast.In}.get(type(op))
    if isinstance(op, ast.NotEq) and not any(map(_has_own_inequality, (a, b))):
        opposite = ast.Eq
    if opposite:
        truth = operators.truth(ctx, compare(ctx, opposite(), a, b))
        return choices.as_bool(ctx.b.op("not", truth))
    if not isinstance(op, ast.Is | ast.Eq | ast.NotEq | ast.In):
        return choices.each_combination(ctx, (a, b), lambda x: operators.compare(ctx, op, *x))
    b = variants.present(ctx, b) if isinstance(op, ast.In) else b

    def test(x: Any, y: Any) -> Value:
        is_alike = variants.key_of(ctx, x) == variants.key_of(ctx, y)
        if isinstance(op, ast.Is) and not is_alike:
            return operators.truth(ctx, False)
        return operators.truth(ctx, operators.compare(ctx, op, x, y))

    truth = choices.holds(ctx, a, lambda x: choices.holds(ctx, b, functools.partial(test, x)))
    return choices.as_bool(truth)


def _has_own_inequality(value: Any) -> bool:
    options = value.options if isinstance(value, Variant) else (value,)
    return any(hasattr(getattr(x, "cls", type(x)).__ne__, "__code__") for x in options)


@handles(Variant)
class VariantHandlers(Handlers):
    priority = 1000

    def attribute(self, ctx: Context, variant: Variant, name: str) -> Any:
        holder = variants.present(ctx, variant, AttributeError)
        return choices.each(ctx, holder, lambda one: attributes.attribute(ctx, one, name))

    def item(self, ctx: Context, variant: Variant, key: Any) -> Any:
        return choices.each_present(ctx, variant, lambda one: subscripts.item(ctx, one, key))

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        return choices.each_combination(
            ctx, (a, b), lambda pair: operators.binary(ctx, op, pair[0], pair[1], in_place)
        )

    def compare(self, ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
        return compare(ctx, op, a, b)

    def unary(self, ctx: Context, op: ast.unaryop, variant: Variant) -> Any:
        return choices.each_present(ctx, variant, lambda one: operators.unary(ctx, op, one))

    def truth(self, ctx: Context, variant: Variant) -> Value:
        return choices.holds(ctx, variant, functools.partial(operators.truth, ctx))

    def iterate(self, ctx: Context, variant: Variant) -> Iteration:
        if isinstance(one := variants.present(ctx, variant), Variant):
            raise ctx.error(f"cannot loop over {one.describe()}", "test which it is first")
        return iteration.iterate(ctx, one)

    def call(self, ctx: Context, variant: Variant, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return choices.each_present(ctx, variant, lambda one: calls.call(ctx, one, args, kwargs))

    def format(self, ctx: Context, variant: Variant, spec: str, conversion: str) -> list[Any]:
        shown = variants.present(ctx, variant) if spec else variant
        if not isinstance(shown, Variant):
            return formatting.formatted(ctx, shown, spec, conversion)
        texts = [FString(formatting.formatted(ctx, x, spec, conversion)) for x in shown.options]
        return [Variant(shown.keys, shown.flags, tuple(texts))]

    def conform(
        self, ctx: Context, variant: Variant, declared: Declared, bound: dict[Any, Any], what: str
    ) -> Any:
        value = variant if declared.optional else variants.present(ctx, variant)
        if not isinstance(value, Variant):
            return declared_types.conform(ctx, value, declared, bound, what)
        options = [declared_types.conform(ctx, x, declared, bound, what) for x in value.options]
        return Variant(value.keys, value.flags, tuple(options))

    def flatten(self, variant: Variant) -> tuple[Hashable, Sequence[Any]]:
        return variant.keys, (*variant.flags, *variant.options)

    def unflatten(self, keys: Any, parts: tuple[Any, ...]) -> Variant:
        return Variant(keys, parts[: len(keys)], parts[len(keys) :])
