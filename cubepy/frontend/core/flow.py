"""Branches, and the removal of early exits.

`break`, `continue` and `return` only move the current path under another name. Where paths part,
each gets a flag and its own variables, and the statements that follow run under the flag of
"next". So `if i >= n: return` ends as the same IR as `if i < n:` around the rest.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from typing import Any

from cubepy.errors import Location
from cubepy.frontend.core import aliases, flattening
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
from cubepy.frontend.core.flattening import Shape, Side
from cubepy.frontend.core.values import Closure, Matrix, Record, Unset, describe
from cubepy.frontend.objects import plane_matrices
from cubepy.ir.nodes import FALSE, TRUE, Const, Region, Value, clock, undefined

Step = Callable[[], Any]

# Guards nest this deep, which keeps their facts; later ones follow one another.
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
    arms = []
    for step, truth in ((then, True), (otherwise, False)):
        with ctx.nested(), ctx.b.inside(Region()) as region:
            ctx.b.assume(condition, truth)
            ctx.paths = {"next": Path(TRUE, before.copy())}
            step()
        arms.append((region, ctx.paths))
    ctx.paths = _merge(ctx, condition, arms)


def choose(ctx: Context, condition: Value, then: Step, otherwise: Step) -> Any:
    """The value of one of two expressions, of which only one is evaluated."""
    key = (object(), "")
    branch(ctx, condition, lambda: ctx.bind(key, then()), lambda: ctx.bind(key, otherwise()))
    return readable(ctx, ctx.env.pop(key).value, "this expression")


def only_if(ctx: Context, condition: Value, step: Step) -> Any:
    """The value of an expression that is evaluated under a condition. Otherwise it is anything."""
    key, skipped = (object(), ""), f"skipped {clock()}"
    branch(ctx, condition, lambda: ctx.bind(key, step()), lambda: leave(ctx, skipped))
    if "next" not in ctx.paths:
        raise ctx.error("this sequence is always empty")
    ctx.paths = {"next": Path(TRUE, ctx.env)}
    return readable(ctx, ctx.env.pop(key).value, "this expression")


def readable(ctx: Context, value: Any, name: str) -> Any:
    if isinstance(value, Unset):
        quoted = name if " " in name else f"`{name}`"
        raise ctx.error(value.message.replace("`{name}`", quoted), value.hint)
    return value


def leave(ctx: Context, kind: str) -> None:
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
    settle(ctx.paths)


def settle(paths: Paths) -> Paths:
    """A unit is on exactly one path, so a lone path's flag is true."""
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
    """False for the fields of a record made in the region, which leave with their record."""
    return not (isinstance(record := key[0], Record) and record.born > opened)


class Crossing:
    """The variables of one path that leave a region as its results."""

    def __init__(self, side: Side) -> None:
        self.ctx, self.env, self.opened = side.ctx, side.env, side.opened
        self.shapes: dict[Key, tuple[Shape, Location | None]] = {}
        self._arrays = aliases.Merge(side.ctx)

    @classmethod
    def of(cls, side: Side) -> Crossing:
        """Whatever was assigned in the region."""
        crossing = cls(side)
        for key in bound_since(side.env, side.opened):
            if outlives(key, side.opened):
                value, location, _ = side.env[key]
                crossing.shapes[key] = (side.shape(value), location)
        return crossing

    def leaves(self, side: Side | None) -> list[Value]:
        """What one path hands over; with no path, values that nobody will read."""
        found: list[Value] = []
        for key, (shape, _) in self.shapes.items():
            if (
                side
                and not isinstance(shape, flattening.Fixed)
                and (binding := lookup(side.env, key))
            ):
                side.ctx.b.location = binding.location or side.ctx.b.location
                found += side.leaves(binding.value, shape)
            else:
                found += map(undefined, flattening.leaf_types(shape))
        if side:
            self._note_path(side.env)
        return found

    def _note_path(self, env: Environment) -> None:
        for key in self.shapes:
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
        """Each tuple, record, tile or the like that is made again, and where it is held."""
        pending: list[tuple[Hashable, Any, Shape]] = [
            (key, binding.value, shape)
            for key, (shape, _) in self.shapes.items()
            if isinstance(shape, flattening.Group) and (binding := lookup(env, key))
        ]
        for slot, value, shape in pending:
            if isinstance(shape, flattening.Group):
                yield slot, value
                if isinstance(value, tuple | Record) and not aliases.is_array(value):
                    parts = value if isinstance(value, tuple) else self.ctx.fields(value, env)
                    pairs = enumerate(zip(parts, shape.parts, strict=True))
                    pending += [((slot, n), *pair) for n, pair in pairs]

    def has_matrix(self) -> bool:
        return any(isinstance(value, Matrix) for _, value in self._parts_in(self.env))

    def _arrays_in(self, env: Environment) -> aliases.Slots:
        return {slot: value for slot, value in self._parts_in(env) if aliases.is_array(value)}

    def arrive(self, results: Iterator[Value], env: Environment | None = None) -> Environment:
        """The variables outside the region: these, added to `env` or to those from before it."""
        if env is None:
            env = self.env.copy()
            for key in bound_since(env, self.opened):
                del env[key]
        made: dict[Hashable, Record] = {}
        for key, (shape, location) in self.shapes.items():
            put(env, key, flattening.rebuild(self.ctx, shape, results, made), location)
            self.ctx.changes.note_flow((self, key), env[key].made)
        if self._arrays.has_paths:
            self._arrays.finish(self._arrays_in(env))
        else:
            self._arrays.start_trip(self.env, self._arrays_in(self.env), self._arrays_in(env))
        return env


def _merge(ctx: Context, condition: Value, arms: list[tuple[Region, Paths]]) -> Paths:
    opened = arms[0][0].opened
    crossings: dict[str, Crossing] = {}
    for kind in dict.fromkeys(kind for _, paths in arms for kind in paths):
        sides = [Side(ctx, paths[kind].env, opened) if kind in paths else None for _, paths in arms]
        present = [side for side in sides if side]
        crossing = crossings[kind] = _both(*present) if all(sides) else Crossing.of(*present)
        for (region, paths), side in zip(arms, sides, strict=True):
            with ctx.b.inside(region):
                flag = FALSE if side is None else TRUE if len(paths) == 1 else paths[kind].flag
                region.yields += [flag, *crossing.leaves(side)]
    chosen = [c for kind, c in crossings.items() if all(kind in paths for _, paths in arms)]
    if any(crossing.has_matrix() for crossing in chosen):
        plane_matrices.require_same_choice(ctx, condition)
    results = iter(ctx.b.finish_if(condition, arms[0][0], arms[1][0]))
    return settle({kind: Path(next(results), c.arrive(results)) for kind, c in crossings.items()})


def _since_parting(one: Side, other: Side) -> list[Key]:
    """What one path has bound since the last binding that it shares with the other."""
    own = itertools.takewhile(lambda key: one.env[key] is not other.env.get(key), reversed(one.env))
    return [*own][::-1]


def _both(left: Side, right: Side) -> Crossing:
    crossing = Crossing(left)
    for key in dict.fromkeys(_since_parting(left, right) + _since_parting(right, left)):
        if not outlives(key, left.opened):
            continue
        a, b = lookup(left.env, key), lookup(right.env, key)
        shape = None
        if a and b:
            shape = flattening.join(left.shape(a.value), right.shape(b.value), left, right)
        location = max(filter(None, (a, b)), key=lambda binding: binding.made).location
        crossing.shapes[key] = (shape or flattening.fixed(conflict(left.ctx, a, b)), location)
    return crossing


def skippable(ctx: Context, before: Binding | None, inside: Binding) -> Unset:
    """Why a variable that only a loop sets cannot be read after it."""
    is_unset = before and isinstance(before.value, Unset)
    return conflict(ctx, inside, before if is_unset else None)


def conflict(ctx: Context, a: Binding | None, b: Binding | None) -> Unset:
    """Why a variable cannot be read where two paths meet."""
    for binding in (a, b):
        if binding and isinstance(binding.value, Unset):
            return binding.value
    if a is None or b is None:
        binding = a or b
        assert binding is not None
        return Unset(
            f"`{{name}}` is not set on every path: it is assigned at {binding.location}, "
            f"which the branch or loop at {ctx.b.location} can skip",
            "give it a value before that",
        )
    hint = "cast both to one type, or use two names"
    if a.value is None or b.value is None:
        hint = "give it a number on every path; a function that ends with no `return` gives None"
    elif isinstance(a.value, Enum | str):
        hint = "at run time, only numbers can vary: use an IntEnum"
    elif isinstance(a.value, Closure) or callable(a.value):
        hint = "call each one in its own branch, or pick it from a tuple, as in (f, g)[i](x)"

    def shown(value: Any) -> str:
        return repr(value) if isinstance(value, Enum | str) else describe(value)

    first, second = (f"{shown(x.value)} at {x.location or ctx.b.location}" for x in (a, b))
    return Unset(
        f"`{{name}}` has no single type or comptime value: it is {first}, and {second}",
        hint,
    )
