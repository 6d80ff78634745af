"""Chooses the type of an accumulator: a variable that starts as a literal and is then added to.

    total = 0
    total += x[0]       ->      total = int(0) + x[0]       if x holds u8
                                total = f32(0) + x[0]       if x holds f16

A literal normally takes the type of the other operand, so this sum would wrap, or stop growing.
Which variables accumulate is known only after the statement has been lowered. So when a statement
makes one narrow, the lowering rolls back to a checkpoint and tries again from a wider start.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from cubepy.errors import CompileError
from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.checkpoints import Checkpoint
from cubepy.frontend.core.context import Context, Environment, Key, bound_since
from cubepy.frontend.core.values import (
    INT,
    Kind,
    Record,
    Scalar,
    Tile,
    is_plain_tuple,
    literal,
    make_tuple,
)
from cubepy.ir.nodes import Const, Value, merged_values
from cubepy.ir.types import BOOL, f32
from cubepy.lang.types import Vector

Assignment = TypeVar("Assignment", ast.Assign, ast.AugAssign, ast.NamedExpr)
Place = tuple[Key, tuple[int, ...]]  # a variable or field, and the indexes of a number within it
# The result of these is one of their operands, so it needs no more bits than that has.
_SELECTIONS = frozenset(
    ["select", "min", "max", "fmin", "fmax", "cast", "neg", "abs", "tile_relabel", "tile_take"]
)


def watched(
    lower: Callable[[Context, Assignment], None],
) -> Callable[[Context, Assignment], None]:
    """Wraps the lowering of a kind of assignment, which may accumulate."""

    def lower_watched(ctx: Context, node: Assignment) -> None:
        keys = [(ctx.frame.scope_of(name), name) for name in _updated_names(node)]
        run(ctx, keys, functools.partial(lower, ctx, node))

    return lower_watched


@functools.lru_cache(maxsize=4096)
def _updated_names(node: ast.Assign | ast.AugAssign | ast.NamedExpr) -> tuple[str, ...]:
    """The variables that it both reads and changes, in whole or in part."""
    targets: list[ast.expr] = [*node.targets] if isinstance(node, ast.Assign) else [node.target]
    changed = []
    for target in targets:
        if isinstance(target, ast.Name):
            changed.append(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
        elif isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
            targets.append(target.value)
    if isinstance(node, ast.AugAssign):
        return tuple(changed)
    read = {inner.id for inner in ast.walk(node.value) if isinstance(inner, ast.Name)}
    return tuple(name for name in changed if name in read)


def run(ctx: Context, keys: Sequence[Key], step: Callable[[], Any]) -> None:
    """Runs `step`, an assignment or one trip of a loop, and widens accumulators among `keys`."""
    if not any(_may_start(ctx.env[key].value) for key in keys if key in ctx.env):
        step()
        return
    before = Checkpoint(ctx)
    try:
        step()
        narrowed = _narrowed(ctx, before)
    except CompileError as error:
        narrowed = _narrowed_if_typed(ctx, before, keys, step, error)
    while narrowed:
        before.restore()
        starts = {place: _retype(ctx, place, kind) for place, kind in narrowed.items()}
        step()
        if not (
            unchanged := [place for place in starts if not _accumulates(ctx, place, starts[place])]
        ):
            return
        if not (narrowed := {p: kind for p, kind in narrowed.items() if p not in unchanged}):
            before.restore()
            step()


def _may_start(value: Any) -> bool:
    """Whether it is, or may contain, a Python number that an accumulator starts from."""
    if isinstance(value, Tile):
        value = value.element
    return isinstance(value, Record | tuple) or _is_python_number(value)


def _is_python_number(value: Any) -> bool:
    if isinstance(value, Scalar):
        return value.weak and not value.kind.type.is_complex
    return type(literal(value)) in (int, float)


def _parts(ctx: Context, value: Any, env: Environment) -> list[Any] | None:
    if isinstance(value, Record):
        return ctx.fields(value, env)
    return list(value) if is_plain_tuple(value) else None


def _narrowed(ctx: Context, before: Checkpoint) -> dict[Place, Kind]:
    """The Python numbers that have become narrow ones, with the kinds that they should have."""
    found: dict[Place, Kind] = {}

    def compare(place: Place, old: Any, new: Any, env: Environment) -> None:
        if old is new:
            return
        olds, news = _parts(ctx, old, before.env), _parts(ctx, new, env)
        if olds is not None and news is not None and len(olds) == len(news):
            for n, pair in enumerate(zip(olds, news, strict=True)):
                compare((place[0], (*place[1], n)), *pair, env)
            return
        old, new = (x.element if isinstance(x, Tile) else x for x in (old, new))
        if isinstance(new, Record) and new.cls is Vector and news:  # as in `sum(vectors)`
            new = news[0]
        if _is_python_number(old) and (kind := _wider_kind(ctx, old, new)):
            found[place] = kind

    for path in ctx.paths.values():
        for key in bound_since(path.env, before.time):
            if flow.outlives(key, before.time) and _existed(key, before):
                if old := flow.lookup(before.env, key):
                    compare((key, ()), old.value, path.env[key].value, path.env)
    return found


def _existed(key: Key, before: Checkpoint) -> bool:
    """False for an item of a list that has changed its length or order since."""
    return key[0] not in before.lists or before.lists[key[0]] is key[0].initial


def _wider_kind(ctx: Context, old: Any, new: Any) -> Kind | None:
    """The wider kind to start from, if a Python number `old` has become the narrow `new`."""
    if not isinstance(new := numbers.as_number(new), Scalar) or new.kind.type is BOOL:
        return None
    if numbers.is_half(new.kind):
        is_variable = isinstance(old, Scalar) and not isinstance(old.value, Const)
        return Kind(f32) if not is_variable or _is_computed_from(new.value, old.value) else None
    is_narrow = new.kind != INT and numbers.join(INT, new.kind) == INT
    return INT if is_narrow and type(literal(old)) is int else None


def _narrowed_if_typed(
    ctx: Context,
    before: Checkpoint,
    keys: Sequence[Key],
    step: Callable[[], Any],
    error: CompileError,
) -> dict[Place, Kind]:
    """As `_narrowed`, for a step that failed because a literal did not fit a narrow type.

    `h = h * 33 + byte` does so for `h = 5381`. If widening does not help, this raises `error`.
    """
    if (dtype := numbers.narrow_type(error)) is None or dtype.bits > 32:
        raise error
    before.restore()
    kind, types = (Kind(f32), (int, float)) if dtype.is_float else (INT, (int,))

    def literals(place: Place, value: Any) -> Iterator[Place]:
        if type(literal(value)) in types:
            yield place
        for n, part in enumerate(_parts(ctx, value, ctx.env) or ()):
            yield from literals((place[0], (*place[1], n)), part)

    places = [p for key in keys if key in ctx.env for p in literals((key, ()), ctx.env[key].value)]
    if not places:
        raise error
    try:
        starts = {place: _retype(ctx, place, kind) for place in places}
        step()
    except CompileError:
        raise error from None
    if found := {p: kind for p, start in starts.items() if _accumulates(ctx, p, start)}:
        return found
    raise error


def _retype(ctx: Context, place: Place, kind: Kind) -> Scalar:
    """Gives a Python number this kind, by a cast that is never folded, so that its uses show."""
    key, indexes = place
    binding, made = flow.lookup(ctx.env, key), []
    assert binding

    def retyped(value: Any, indexes: tuple[int, ...]) -> Any:
        if isinstance(value, Record):
            field = retyped(ctx.fields(value, ctx.env)[indexes[0]], indexes[1:])
            ctx.rebind((value, indexes[0]), field, binding.location)
            return value
        if indexes:
            parts = [retyped(x, indexes[1:]) if n == indexes[0] else x for n, x in enumerate(value)]
            return make_tuple(type(value), parts)
        if isinstance(value, Tile):
            return ctx.aliases.view(Tile(value.shape, retyped(value.element, ())), value)
        start = numbers.convert(ctx, numbers.number(ctx, value), kind.type)
        made.append(Scalar(ctx.b.emit("cast", [start], [kind.type])[0], kind.weak))
        return made[0]

    if (value := retyped(binding.value, indexes)) is not binding.value:
        ctx.rebind(key, value, binding.location)
    return made[0]


def _accumulates(ctx: Context, place: Place, start: Scalar) -> bool:
    """Whether the number now at `place` was computed from `start`."""
    for path in ctx.paths.values():
        binding = flow.lookup(path.env, place[0])
        value = binding and binding.value
        for n in place[1]:
            parts = _parts(ctx, value, path.env) or ()
            value = parts[n] if n < len(parts) else None
        for end in _parts(ctx, value, path.env) or [value]:
            end = end.element if isinstance(end, Tile) else end
            if isinstance(end, Scalar) and end is not start:
                if any(_is_computed_from(part.value, start.value) for part in end.parts):
                    return True
    return False


def _is_computed_from(end: Value, start: Value) -> bool:
    """Whether `end` depends on `start`. For floats that takes arithmetic, not only selection."""
    sources: dict[Value, tuple[Value, Value]] = {}
    pending = [(end, start.type.is_integer)]
    seen = set(pending)
    for value, computed in pending:
        if value is start and computed:
            return True
        if value.id <= start.id or value.type is BOOL:
            continue
        op = value.op
        if op and op.regions and value not in sources:
            sources.update(merged_values(op))
        inputs = sources.get(value) or (op.args if op and op.name != "load" else ())
        computed |= value not in sources and op is not None and op.name not in _SELECTIONS
        fresh = {(x, computed) for x in inputs} - seen
        seen |= fresh
        pending += fresh
    return False
