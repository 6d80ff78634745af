"""Lowers branches, and turns early exits into structured control flow.

`ctx.paths` holds one path for each way of reaching the current point. "next" runs the following
statement. `break`, `continue` and `return` emit nothing: they only rename that path. After a
branch each path has a flag and its own variables, and later statements run under the flag of
"next". So `if i >= n: return` gives the same IR as `if i < n:` around the rest.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from typing import Any

from cubepy.errors import CompileError, Location
from cubepy.frontend.core import aliases, flattening, numbers, variants
from cubepy.frontend.core.context import (
    Binding,
    Context,
    Environment,
    Key,
    Path,
    Paths,
    bound_since,
    put,
)
from cubepy.frontend.core.flattening import PathView, Structure
from cubepy.frontend.core.handlers import Handlers, handlers_of
from cubepy.frontend.core.values import (
    NOTHING,
    ArrayValue,
    Closure,
    Generator,
    Record,
    Unreadable,
    Variant,
    View,
    class_of,
    describe,
)
from cubepy.ir.nodes import FALSE, TRUE, Const, Region, Value, clock, undefined
from cubepy.lang.types import Vector

Step = Callable[[], Any]

# Early exits nest the rest of a block this deep, so that it can assume their conditions.
# Any further ones make `if`s that follow one another.
_NESTED_GUARDS = 8


def sequence(ctx: Context, steps: Iterable[Step]) -> None:
    """Runs steps in order, each only for the units that have not left."""
    _sequence(ctx, deque(steps), 0)


def _sequence(ctx: Context, steps: deque[Step], depth: int) -> None:
    while steps and "next" in ctx.paths:
        if len(ctx.paths) == 1:
            steps.popleft()()
        elif depth < _NESTED_GUARDS:
            _guard(ctx, lambda: _sequence(ctx, steps, depth + 1))
        else:
            return


def _guard(ctx: Context, step: Step) -> None:
    """Runs a step under the flag of "next", and keeps the other paths as they are."""
    left = {kind: path for kind, path in ctx.paths.items() if kind != "next"}

    def have_left() -> None:
        ctx.paths = left

    branch(ctx, ctx.paths["next"].flag, step, have_left)


def branch(ctx: Context, condition: Value, then: Step, otherwise: Step) -> None:
    """Runs `then` or `otherwise` on the path "next", and merges what comes out of them."""
    before, condition = ctx.env, ctx.b.known(condition)
    if isinstance(condition, Const):
        ctx.paths = {"next": Path(TRUE, before)}
        (then if condition.value else otherwise)()
        return
    arms: list[tuple[Region, Paths]] = []
    for step, truth in ((then, True), (otherwise, False)):
        region, state = Region(), vars(ctx).copy() if ctx.is_first_trip else None
        try:
            with ctx.nested(), ctx.b.inside(region):
                ctx.b.assume(condition, truth)
                ctx.paths = {"next": Path(TRUE, before.copy())}
                step()
        except CompileError as error:
            if state is None or numbers.narrow_type(error) or (arms and not arms[0][1]):
                raise
            # Only later trips may take this arm, when a variable is no longer None: see `loops`.
            vars(ctx).update(state, steps=ctx.steps, paths={})
            ctx.deferred_errors += (error,)
        arms.append((region, ctx.paths))
    ctx.paths = _merge(ctx, condition, arms)


def choose(ctx: Context, condition: Value, then: Step, otherwise: Step) -> Any:
    """The value of one of two expressions, of which only one is evaluated."""
    key = (object(), "")
    branch(ctx, condition, lambda: ctx.bind(key, then()), lambda: ctx.bind(key, otherwise()))
    return readable(ctx, ctx.env.pop(key).value, "this expression")


def only_if(ctx: Context, condition: Value, step: Step) -> Any:
    """Evaluates an expression only where the condition holds. Elsewhere its value is undefined."""
    key, skipped = (object(), ""), f"skipped {clock()}"
    branch(ctx, condition, lambda: ctx.bind(key, step()), lambda: leave(ctx, skipped))
    if "next" not in ctx.paths:
        raise ctx.error("this sequence is always empty")
    ctx.paths = {"next": Path(TRUE, ctx.env)}
    return readable(ctx, ctx.env.pop(key).value, "this expression")


def readable(ctx: Context, value: Any, name: str) -> Any:
    """The value itself, unless it is `Unreadable`: that is an error, which calls it `name`."""
    if isinstance(value, Unreadable):
        ctx.placement.needed.update(value.sites)
        quoted = name if " " in name else f"`{name}`"
        raise ctx.error(value.message.replace("`{name}`", quoted), value.hint)
    return value


def leave(ctx: Context, kind: str) -> None:
    """Takes the current units out of "next", until `rejoin` is called with the same `kind`."""
    ctx.paths = {kind: ctx.paths["next"]}


def rejoin(ctx: Context, kind: str) -> None:
    """The units that left by `kind` go on with the next statement, beside those that stayed."""
    if (left := ctx.paths.pop(kind, None)) is None:
        return
    if stayed := ctx.paths.get("next"):
        flag = ctx.b.op("or", stayed.flag, left.flag)
        arms = [(Region(), {"next": Path(TRUE, path.env)}) for path in (stayed, left)]
        left = Path(flag, _merge(ctx, stayed.flag, arms)["next"].env)
    ctx.paths["next"] = left
    prune(ctx.paths)


def prune(paths: Paths) -> Paths:
    """Drops the paths that no unit takes. If only one is left, its flag becomes true."""
    for kind in [kind for kind, path in paths.items() if path.flag is FALSE]:
        if len(paths) > 1:
            del paths[kind]
    if len(paths) == 1:
        next(iter(paths.values())).flag = TRUE
    return paths


def lookup(env: Environment, key: Key) -> Binding | None:
    """A variable's binding, or a field's, which has its first value until it is assigned."""
    if (binding := env.get(key)) is None and isinstance(record := key[0], Record):
        return Binding(record.initial[key[1]], None, 0)
    return binding


def outlives(key: Key, opened: int) -> bool:
    """False for a field of a record made in the region: it leaves as part of the record."""
    return not (isinstance(record := key[0], Record) and record.created > opened)


class LiveOut:
    """The variables of one path that are live out of a region, and so become its results."""

    def __init__(self, side: PathView) -> None:
        self.ctx, self.env, self.opened = side.ctx, side.env, side.opened
        self.structures: dict[Key, tuple[Structure, Location | None]] = {}
        self._arrays = aliases.Merge(side.ctx)

    @classmethod
    def of(cls, side: PathView) -> LiveOut:
        """All the variables that were assigned in the region."""
        live = cls(side)
        for key in bound_since(side.env, side.opened):
            if outlives(key, side.opened):
                value, location, _ = side.env[key]
                live.structures[key] = (side.structure(value), location)
        return live

    def leaves(self, side: PathView | None) -> list[Value]:
        """The IR values that one path yields. With no path they are undefined, and never read."""
        found: list[Value] = []
        for key, (structure, _) in self.structures.items():
            if (
                side
                and not isinstance(structure, flattening.Static)
                and (binding := lookup(side.env, key))
            ):
                side.ctx.b.location = binding.location or side.ctx.b.location
                found += side.leaves(binding.value, structure)
            else:
                found += map(undefined, flattening.leaf_types(structure))
        if side:
            self._note_path(side.env)
        return found

    def _note_path(self, env: Environment) -> None:
        for key in self.structures:
            if binding := env.get(key):
                self.ctx.changes.note_flow(binding.made, (self, key))
        for _, value in self._parts_in(env):  # a new record takes over what it holds
            for index in range(len(value.initial)) if isinstance(value, Record) else ():
                self.ctx.changes.note_read((value, index), env.get((value, index)))
        self._arrays.add_path(env, self._arrays_in(env))

    def gains_aliases(self, end: Environment) -> bool:
        """For a loop's variables: whether a trip gives the next one new names for an array."""
        return self._arrays.end_trip(self.env, self._arrays_in(end))

    def _parts_in(self, env: Environment) -> Iterator[tuple[Hashable, Any]]:
        """Each aggregate that will be rebuilt, with a key for the place that holds it."""
        pending: list[tuple[Hashable, Any, Structure]] = [
            (key, binding.value, structure)
            for key, (structure, _) in self.structures.items()
            if isinstance(structure, flattening.Aggregate) and (binding := lookup(env, key))
        ]
        for slot, value, structure in pending:
            if isinstance(structure, flattening.Aggregate):
                if structure.tag[0] is not Variant:
                    yield slot, value
                if structure.tag[0] is Variant:
                    options = variants.aligned(self.ctx, value, structure.tag[1])
                    pairs = enumerate(zip(options, structure.parts, strict=True))
                    pending += [((slot, n), *pair) for n, pair in pairs if pair[0] is not NOTHING]
                elif isinstance(value, tuple | Record) and not aliases.is_array(value):
                    parts = value if isinstance(value, tuple) else self.ctx.fields(value, env)
                    pairs = enumerate(zip(parts, structure.parts, strict=True))
                    pending += [((slot, n), *pair) for n, pair in pairs]

    def handlers(self) -> list[Handlers]:
        """Those of each aggregate that leaves the region."""
        return [handlers_of(value) for _, value in self._parts_in(self.env)]

    def _arrays_in(self, env: Environment) -> aliases.Slots:
        return {slot: value for slot, value in self._parts_in(env) if aliases.is_array(value)}

    def bind_results(self, results: Iterator[Value], env: Environment | None = None) -> Environment:
        """Rebuilds the variables from the region's results, on top of `env` or the earlier ones."""
        if env is None:
            env = self.env.copy()
            for key in bound_since(env, self.opened):
                del env[key]
        made: dict[Hashable, Record] = {}
        for key, (structure, location) in self.structures.items():
            put(env, key, flattening.rebuild(self.ctx, structure, results, made), location)
            self.ctx.changes.note_flow((self, key), env[key].made)
        if self._arrays.has_paths:
            self._arrays.finish(self._arrays_in(env))
        else:
            self._arrays.start_trip(self.env, self._arrays_in(self.env), self._arrays_in(env))
        return env


def _merge(ctx: Context, condition: Value, arms: list[tuple[Region, Paths]]) -> Paths:
    """Emits the `if` for two lowered arms, and returns the paths that come out of it."""
    opened = arms[0][0].opened
    live_outs: dict[str, LiveOut] = {}
    for kind in dict.fromkeys(kind for _, paths in arms for kind in paths):
        sides = [
            PathView(ctx, paths[kind].env, opened) if kind in paths else None for _, paths in arms
        ]
        present = [side for side in sides if side]
        live = live_outs[kind] = _both(*present) if all(sides) else LiveOut.of(*present)
        for (region, paths), side in zip(arms, sides, strict=True):
            with ctx.b.inside(region):
                flag = FALSE if side is None else TRUE if len(paths) == 1 else paths[kind].flag
                region.yields += [flag, *live.leaves(side)]
    chosen = [c for kind, c in live_outs.items() if all(kind in paths for _, paths in arms)]
    for own in dict.fromkeys(own for live in chosen for own in live.handlers()):
        own.check_merge(ctx, condition)
    results = iter(ctx.b.finish_if(condition, arms[0][0], arms[1][0]))
    return prune(
        {kind: Path(next(results), c.bind_results(results)) for kind, c in live_outs.items()}
    )


def _since_parting(one: PathView, other: PathView) -> list[Key]:
    """What one path has bound since the last binding that it shares with the other."""
    own = itertools.takewhile(lambda key: one.env[key] is not other.env.get(key), reversed(one.env))
    return [*own][::-1]


def _both(left: PathView, right: PathView) -> LiveOut:
    """The variables to merge, for a path that comes out of both arms."""
    live = LiveOut(left)
    for key in dict.fromkeys(_since_parting(left, right) + _since_parting(right, left)):
        if not outlives(key, left.opened):
            continue
        a, b = lookup(left.env, key), lookup(right.env, key)
        structure = None
        if a and b:
            structure = flattening.join(
                left.structure(a.value), right.structure(b.value), left, right
            )
        location = max(filter(None, (a, b)), key=lambda binding: binding.made).location
        live.structures[key] = (structure or flattening.static(conflict(left.ctx, a, b)), location)
    return live


def skippable(ctx: Context, before: Binding | None, inside: Binding) -> Unreadable:
    """Why a variable that only a loop sets cannot be read after it."""
    is_unset = before and isinstance(before.value, Unreadable)
    return conflict(ctx, inside, before if is_unset else None)


def conflict(ctx: Context, a: Binding | None, b: Binding | None) -> Unreadable:
    """Why a variable cannot be read where two paths meet."""
    for binding in (a, b):
        if binding and isinstance(binding.value, Unreadable):
            return binding.value
    if a is None or b is None:
        binding = a or b
        assert binding is not None
        return Unreadable(
            f"`{{name}}` is not set on every path: it is assigned at {binding.location}, "
            f"which the branch or loop at {ctx.b.location} can skip",
            "give it a value before that",
            is_unset=True,
        )
    hint = "cast both to one type, or use two names"
    arrays = [x.value for x in (a, b) if isinstance(x.value, ArrayValue)]
    sites = tuple(array.site for array in arrays if array.site)
    classes = {class_of(a.value), class_of(b.value)}
    has_number = any(numbers.as_number(x.value) is not None for x in (a, b))
    if isinstance(a.value, Enum | str) or isinstance(b.value, Enum | str):
        hint = "a string or an enum's member can alternate only with others, or with None"
    elif has_number and Vector in classes:
        hint = "make both vectors, as in total = np.zeros(3)"
    elif sites or (has_number and View in classes):
        hint = (
            "change one array in place, as in total += row or p[:] = r + p, "
            "or reduce with .sum(axis=0)"
        )
    elif classes == {View, Vector}:
        hint = "make both vectors, as in Vector[f32, 3](t[i]), or assign in place, as in p[:] = v"
    elif isinstance(a.value, Generator):
        hint = "choose inside one generator, with a `yield from` in each branch"
    elif isinstance(a.value, Closure) or callable(a.value):
        hint = "call each one in its own branch, or pick it from a tuple, as in (f, g)[i](x)"

    def shown(value: Any) -> str:
        return repr(value) if isinstance(value, Enum | str) else describe(value)

    first, second = (f"{shown(x.value)} at {x.location or ctx.b.location}" for x in (a, b))
    return Unreadable(
        f"`{{name}}` has no single type or comptime value: it is {first}, and {second}",
        hint,
        sites=sites,
    )
