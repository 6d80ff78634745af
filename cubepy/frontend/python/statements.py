"""Statements: assignments, branches, loops, `yield` and `return`."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from cubepy.frontend.core import accumulators, aliases, flow, loops, variants
from cubepy.frontend.core.context import Context, Key, bound_since, lowers
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.lost_changes import Change, Statement
from cubepy.frontend.core.values import (
    UNSET,
    Closure,
    Generator,
    Iteration,
    Method,
    Scalar,
    Unreadable,
    View,
    literal,
)
from cubepy.frontend.objects.plane_matrices import PlaneMatrix
from cubepy.frontend.operations import (
    attributes,
    declared_types,
    inlining,
    iteration,
    operators,
    own_arrays,
    records,
    subscripts,
    write_through,
)
from cubepy.frontend.python import dynamic_refs, names, updates
from cubepy.frontend.python.comprehensions import consumed
from cubepy.frontend.python.conditions import branch_on
from cubepy.frontend.python.expressions import closure, lower_call
from cubepy.frontend.syntax import assigned_names, yields
from cubepy.ir.nodes import UNBOUNDED, Buffer, Op, Value, clock
from cubepy.ir.ops import Effect, effects
from cubepy.lang.annotations import declared as read_annotation

Simple = TypeVar("Simple", bound=ast.stmt)


def _steps(ctx: Context, statements: list[ast.stmt]) -> list[flow.Step]:
    return [functools.partial(ctx.lower, statement) for statement in statements]


def _block(ctx: Context, statements: list[ast.stmt]) -> flow.Step:
    return lambda: flow.sequence(ctx, _steps(ctx, statements))


def _may_change(lower: Callable[[Context, Simple], None]) -> Callable[[Context, Simple], None]:
    """Wraps the lowering of a statement, to tell `lost_changes` what it reads and changes."""

    def noted(ctx: Context, node: Simple) -> None:
        frame, changes = ctx.frame, ctx.changes
        if frame.function is not changes.kernel or frame.enclosing or changes.statement:
            return lower(ctx, node)
        statement = changes.statement = Statement(node, ctx.b.location)
        region, first, began = ctx.b.region, len(ctx.b.region.ops), clock()
        try:
            lower(ctx, node)
        finally:
            changes.statement = None
        has_effect = bool(statement.changes) and any(map(_has_effect, region.ops[first:]))
        if has_effect and isinstance(node, ast.Expr):
            statement.changes.clear()
        return changes.add(statement, has_effect or _assigns_more(ctx, statement, began))

    return noted


def _assigns_more(ctx: Context, statement: Statement, began: int) -> bool:
    changed = {change.key for change in statement.changes}
    return any(
        key not in changed and flow.outlives(key, began)
        for key in (bound_since(ctx.env, began) if changed else ())
        if not isinstance(ctx.env[key].value, Unreadable)
    )


def _has_effect(op: Op) -> bool:
    return bool(effects(op) & Effect.WRITES) or any(x.name == "print" for x in op.walk())


@lowers(ast.Nonlocal)
def _nonlocal(ctx: Context, node: ast.Nonlocal) -> None:
    if not ctx.frame.locals.isdisjoint(node.names):
        raise ctx.error("in a kernel, `nonlocal` cannot stand inside a branch or loop")


@lowers(ast.Pass)
def _nothing(ctx: Context, node: ast.stmt) -> None:
    pass


@lowers(ast.Expr)
@_may_change
def _expression(ctx: Context, node: ast.Expr) -> None:
    def discard(value: Any) -> None:
        if isinstance(value, PlaneMatrix):
            raise ctx.error(
                "this makes a new matrix, which is then lost",
                "assign it: acc = cmma.mma(a, b, acc)",
            )
        if isinstance(value, Generator):
            raise ctx.error(
                "this makes a generator and never walks it, so none of its code runs",
                "write `yield from` before it, or loop over it",
            )

    if isinstance(node.value, ast.Yield | ast.YieldFrom):
        _yield(ctx, node.value)
        return
    if isinstance(node.value, ast.Call):
        ctx.steps += 1
        lower_call(ctx, node.value, discard)
        return
    value = ctx.lower(node.value)
    if isinstance(node.value, ast.Name | ast.Attribute):
        if isinstance(value, Closure | Method) or callable(value):
            name = ast.unparse(node.value)
            raise ctx.error(f"`{name}` is not called, so this does nothing", f"write {name}()")
    discard(value)


def _yield(ctx: Context, node: ast.Yield | ast.YieldFrom) -> None:
    consumer, value = ctx.frame.consumer, ctx.lower(node.value) if node.value else None
    if consumer is None:
        raise ctx.error("a kernel cannot be a generator", "store the items in an array")
    if isinstance(node, ast.Yield):
        consumer.take(value)
    else:
        items = _for_consumer(ctx, iteration.walk(ctx, value))
        loops.for_each(ctx, node, items, consumer.keys, consumer.take)


@lowers(ast.Assign)
@_may_change
@accumulators.watched
def _assign(ctx: Context, node: ast.Assign) -> None:
    for target in node.targets:
        write_through.before_assignment(ctx, target)
    unpacked = len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List)
    value = consumed(ctx, node.value) if unpacked else ctx.lower(node.value)
    for target in node.targets:
        names.assign(ctx, target, value)


@lowers(ast.AnnAssign)
@_may_change
def _annotated(ctx: Context, node: ast.AnnAssign) -> None:
    if node.value is None:
        return
    write_through.before_assignment(ctx, node.target)
    value, frame = ctx.lower(node.value), ctx.frame
    if frame.is_plain:
        names.assign(ctx, node.target, value)
        return
    annotation = ctx.comptime(ctx.lower(node.annotation), "an annotation")
    wanted = ctx.python(read_annotation, annotation, frame.function.__globals__, frame.type_names)
    what = f"`{ast.unparse(node.target)}`"
    conformed = declared_types.conform(ctx, value, wanted, dict(frame.bound), what)
    names.assign(ctx, node.target, ctx.aliases.view(conformed, value))


class _RightSide:
    """Lowers the `f(x)` of `x[indexes] += f(x)`, and notes the buffers that it writes.

    Python reads the target before the call, and a handler's `update_item` reads it after. The two
    agree only if the call changes neither the target nor the indexes.
    """

    def __init__(self, ctx: Context, node: ast.expr) -> None:
        self.ctx, self.node, self.written = ctx, node, set[Buffer]()

    def __call__(self) -> Any:
        region = self.ctx.b.region
        first, value = len(region.ops), self.ctx.lower(self.node)
        ops = (inner for op in region.ops[first:] for inner in op.walk())
        self.written = {op.buffer for op in ops if op.name in ("store", "atomic")}
        return value

    def check_order(self, holder: Any, key: Any) -> None:
        parts = [getattr(holder, "view", holder), *(key if isinstance(key, tuple) else [key])]
        read = [buffer for part in parts if isinstance(part, View) for buffer in part.buffers]
        if any(a.may_overlap(b) for a in self.written for b in read):
            raise self.ctx.error(
                "the right side of this update changes its target or its indexes",
                "assign the right side to a variable first",
            )


@lowers(ast.AugAssign)
@_may_change
@accumulators.watched
def _augmented(ctx: Context, node: ast.AugAssign) -> None:
    def update(old: Any, operand: Any, holder: Any, put: Callable[[Any, Any], None]) -> None:
        old, operand = variants.present(ctx, old), variants.present(ctx, operand)
        if isinstance(old, View) and isinstance(node.op, ast.MatMult):
            subscripts.set_item(ctx, old, ..., operators.binary(ctx, node.op, old, operand))
            return
        if handlers_of(old).update(ctx, old, operand, update_along):
            return
        if records.is_vector(old) and not records.is_vector(holder):
            write_through.before_update(ctx, old)
        if own_arrays.is_own(holder) and literal(old) is not None and isinstance(operand, Scalar):
            old = own_arrays.widened(ctx, old)
        marker = updates.Marker(ctx, node.op, old, operand)
        new = operators.binary(ctx, node.op, old, operand, in_place=True)
        began = clock()
        dynamic_refs.apply(ctx, holder, lambda one: put(one, new))
        marker.mark(new)
        if not aliases.is_array(old) or new is old or records.is_vector(holder):
            return
        for key in bound_since(ctx.env, began) if records.is_vector(old) else ():
            if ctx.env[key].value is new and not ctx.changes.is_from_outside(key[0]):
                ctx.changes.note_derived(ctx.env[key], old)
                ctx.note_change(Change(key, ctx.env[key].made, is_update=True))
        aliases.after_update(ctx, old)

    def update_item(old: Any, operand: Any, holder: Any, key: Any) -> None:
        update(old, operand, holder, lambda one, new: subscripts.set_item(ctx, one, key, new))

    def update_along(ctx: Context, holder: Any, key: Any, operand: Any) -> None:
        update_item(subscripts.item(ctx, holder, key), operand, holder, key)

    def refreshed(node: ast.expr) -> Any:
        holder = dynamic_refs.lower(ctx, node)
        for one in holder.leaves() if isinstance(holder, dynamic_refs.DynamicRef) else [holder]:
            write_through.refresh(ctx, one)
        return holder

    target = node.target
    if isinstance(target, ast.Subscript):
        holder = refreshed(target.value)
        key = dynamic_refs.lower_key(ctx, target.slice, holder)
        if slot := dynamic_refs.slots(ctx, holder, key):
            operand = ctx.lower(node.value)
            dynamic_refs.apply(
                ctx, slot, lambda s: update_item(s.item, operand, s.sequence, s.position)
            )
            return
        right_side = _RightSide(ctx, node.value)
        if handlers_of(holder).update_item(ctx, holder, key, right_side, update_along):
            right_side.check_order(holder, key)
            return
        with ctx.at(target):
            old = dynamic_refs.apply(ctx, holder, lambda one: subscripts.item(ctx, one, key))
        update_item(old, ctx.lower(node.value), holder, key)
    elif isinstance(target, ast.Attribute):
        holder, name = refreshed(target.value), target.attr
        old = dynamic_refs.apply(ctx, holder, lambda one: attributes.attribute(ctx, one, name))
        operand = ctx.lower(node.value)
        update(old, operand, holder, lambda one, new: attributes.set_attribute(ctx, one, name, new))
    else:
        update(
            ctx.lower(target), ctx.lower(node.value), target, functools.partial(names.assign, ctx)
        )


@lowers(ast.Delete)
def _delete(ctx: Context, node: ast.Delete) -> None:
    for target in node.targets:
        if not isinstance(target, ast.Name):
            raise ctx.error("only a name can be deleted in a kernel")
        ctx.lower(target)
        gone = Unreadable(f"`{{name}}` was deleted at {ctx.b.location}")
        ctx.bind(names.key_of(ctx, target.id), gone)


@lowers(ast.FunctionDef)
def _define(ctx: Context, node: ast.FunctionDef) -> None:
    if node.decorator_list:
        raise ctx.error("a function inside a kernel cannot have decorators", "it needs no @cube")
    ctx.bind(names.key_of(ctx, node.name), closure(ctx, node))


@lowers(ast.Return)
def _return(ctx: Context, node: ast.Return) -> None:
    inlining.return_value(ctx, ctx.lower(node.value) if node.value else None)


@lowers(ast.Break, ast.Continue)
def _jump(ctx: Context, node: ast.Break | ast.Continue) -> None:
    flow.leave(ctx, type(node).__name__.lower())


@lowers(ast.If)
def _if(ctx: Context, node: ast.If) -> None:
    branch_on(ctx, node.test, _block(ctx, node.body), _block(ctx, node.orelse))


def _loop_keys(ctx: Context, node: ast.While | ast.For, head: ast.expr) -> list[Key]:
    """The variables that a trip may assign. One that yields runs the consumer's code too."""
    keys = [names.key_of(ctx, name) for name in assigned_names([head, *node.body])]
    return keys + ctx.frame.consumer.keys if ctx.frame.consumer and yields(node) else keys


def _for_consumer(ctx: Context, items: Iteration | Generator) -> Iteration | Generator:
    """What a generator's own loop walks: unrolled, if the consumer asks and the length allows."""
    can_unroll = isinstance(items, Generator) or isinstance(items.count, int)
    asks = ctx.frame.consumer and ctx.frame.consumer.unrolled
    return iteration.unrolled(items) if asks and can_unroll else items


@lowers(ast.While)
def _while(ctx: Context, node: ast.While) -> None:
    def trip(_: Value) -> None:
        branch_on(ctx, node.test, _block(ctx, node.body), lambda: flow.leave(ctx, "done"))

    loops.loop(ctx, node, UNBOUNDED, _loop_keys(ctx, node, node.test), trip)
    loops.finish(ctx, _steps(ctx, node.orelse))


@lowers(ast.For)
def _for(ctx: Context, node: ast.For) -> None:
    ctx.iterated_lists = []
    with ctx.at(node.iter):
        items = iteration.walk(ctx, ctx.lower(node.iter))
    if ctx.frame.consumer and yields(node):
        items = _for_consumer(ctx, items)
    lists = list(ctx.iterated_lists)
    if isinstance(node.target, ast.Name) and isinstance(items, Iteration) and items.if_empty:
        earlier = ctx.env.get(names.key_of(ctx, node.target.id))
        if earlier is None or earlier.value is UNSET or isinstance(earlier.value, Unreadable):
            names.assign(ctx, node.target, items.if_empty())

    def body(item: Any) -> None:
        names.assign(ctx, node.target, item)
        _block(ctx, node.body)()

    loops.for_each(ctx, node, items, _loop_keys(ctx, node, node.target), body)
    if any(len(walked.initial) != length for walked, length in lists):
        raise iteration.resized(ctx)
    loops.finish(ctx, _steps(ctx, node.orelse))
