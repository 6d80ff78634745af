"""Lowers loops, unrolled or at run time.

The types of the variables that a run-time loop carries are a fixed point. The body is lowered with
the types that they have on entry, and again with wider ones until a trip gives back what it took.
A variable that starts as None has no type yet, and an attribute that starts as 0 is still comptime.
So an error in a branch, which perhaps only later trips take, waits for the last attempt.
"""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from cubepy.frontend.core import accumulators, aliases, flattening, flow, limits, numbers
from cubepy.frontend.core.checkpoints import Checkpoint
from cubepy.frontend.core.context import (
    Context,
    Environment,
    Frame,
    Key,
    Path,
    Paths,
    bound_since,
)
from cubepy.frontend.core.flattening import Aggregate, PathView, Static, Structure
from cubepy.frontend.core.flow import LiveOut, Step
from cubepy.frontend.core.values import (
    UNSET,
    Closure,
    Consumer,
    Generator,
    Iteration,
    Kind,
    Record,
    Scalar,
    Unreadable,
)
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Op, Region, Value, clock
from cubepy.lang.types import Vector

_MOST_ATTEMPTS = 100
_SAMPLED_SIZE = 20_000
# A loop that can be `rolled` is, if it has more trips than this, and would unroll to this size.
_FEW_TRIPS, _LARGE_SIZE = 4, 2_000
_INDEX_ARITHMETIC = frozenset(["add", "sub", "mul", "lt", "le", "and", "cast"])
_REUSED = Unreadable(
    "`{name}` may be an array that an earlier trip of a loop made, but each trip reuses its memory",
    "make the arrays before the loop; two of them can swap",
)


def for_each(
    ctx: Context,
    node: ast.AST | None,
    items: Iteration | Generator,
    keys: list[Key],
    body: Callable[[Any], None],
) -> None:
    """Runs `body` on each item. It assigns `keys`, and may leave by "break" or "continue"."""
    if isinstance(items, Generator):

        def take(item: Any) -> None:
            accumulators.run(ctx, keys, functools.partial(body, item))
            flow.rejoin(ctx, "continue")

        items.run(Consumer(take, keys, items.unrolled))
        return
    if not items.unrolled:
        count = numbers.index_value(ctx, items.count)
        if (trips := integer(count)) is None or trips > 0:
            loop(ctx, node, count, keys, lambda trip: body(items.item(Scalar(trip, True))))
        return
    total = items.max_count
    if total is None:
        total = ctx.comptime_int(items.count, "the length of an unrolled loop")
    rolled = items.rolled if total > _FEW_TRIPS else None
    if ctx.unroll_factor * total > limits.UNROLLED_COPIES:
        if rolled:
            for_each(ctx, node, rolled(), keys, body)
            return
        raise ctx.error(
            f"unrolling makes {ctx.unroll_factor * total} copies of this loop's body, "
            f"past the limit of {limits.UNROLLED_COPIES}",
            "loop over a range at run time",
        )
    start, location = ctx.size, ctx.b.location

    def on_item(trip: int) -> None:
        accumulators.run(ctx, keys, functools.partial(body, items.item(trip)))

    def copy(trip: int) -> None:
        ctx.b.location = location
        # Extrapolate from the copies so far, to refuse a huge loop early.
        spent = ctx.size - start
        if trip > 1 and spent > _SAMPLED_SIZE and start + spent // trip * total > ctx.size_limit:
            raise ctx.too_large()
        if isinstance(items.count, int):
            on_item(trip)
        else:
            within = ctx.b.op("lt", trip, items.count.value)
            flow.branch(ctx, within, lambda: on_item(trip), list)
        flow.rejoin(ctx, "continue")

    before = Checkpoint(ctx) if rolled else None
    outer, ctx.unroll_factor = ctx.unroll_factor, ctx.unroll_factor * max(total, 1)
    steps = [functools.partial(copy, trip) for trip in range(total)]
    if before and rolled:
        steps.pop(0)()
        large = _LARGE_SIZE // 2 if items.rolls_for_indexes else _LARGE_SIZE
        if (ctx.size - start) * total > large and _may_roll(ctx, before, keys):
            before.restore()
            roll = functools.partial(for_each, ctx, node, rolled(), keys, body)
            if items.rolls_for_indexes:
                roll = functools.partial(_only_for_indexes, ctx, roll)
            if before.attempt(roll, False) is None:
                return  # else the body needs comptime items
            start, ctx.unroll_factor = ctx.size, outer * total
            steps.insert(0, functools.partial(copy, 0))
    flow.sequence(ctx, steps)
    ctx.unroll_factor = outer


def _may_roll(ctx: Context, before: Checkpoint, keys: list[Key]) -> bool:
    """Whether the trip since `before` would mean the same in a run-time loop.

    Only a comptime index counts from the end, and a comptime counter may size an array later.
    """
    pairs = [(before.env.get(key), p.env.get(key)) for p in ctx.paths.values() for key in keys]
    counts = any(
        type(old.value) is type(new.value) is int and old.value != new.value
        for old, new in pairs
        if old and new
    )
    return before.can_restore and ctx.from_end == before.attributes["from_end"] and not counts


def _only_for_indexes(ctx: Context, roll: Step) -> None:
    """Lowers a loop, and raises unless comptime trips would have made no difference to it."""
    placement, start = ctx.placement, len(ctx.b.region.ops)
    needed, preferred = placement.needed.copy(), placement.preferred.copy()
    try:
        roll()
        is_placed_alike = (needed, preferred) == (placement.needed, placement.preferred)
        if not (is_placed_alike and _trips_only_index(ctx.b.region.ops[start:])):
            raise ctx.error("this loop needs comptime items")
    finally:
        placement.needed, placement.preferred = needed, preferred


def _trips_only_index(ops: list[Op]) -> bool:
    """Whether the loops load from tensors, and use their trips' numbers for nothing else.

    Python computes with comptime numbers more exactly, and a negative one counts from the end.
    """
    from_trips: set[Value] = set()  # and from constants alone
    loads = False
    for op in (inner for outer in ops for inner in outer.walk()):
        if op.name == "loop" and not op.args[0].id:
            from_trips.add(op.regions[0].params[0])
        loads |= (is_load := op.name == "load" and op.buffer.space == "global")
        if from_trips.isdisjoint(op.args) or is_load or op.name == "check":
            continue
        if op.name not in _INDEX_ARITHMETIC or op.result.type.is_float:
            return False
        if all(x in from_trips or not x.id for x in op.args):
            if op.name == "sub" or any((integer(x) or 0) < 0 for x in op.args):
                return False
            from_trips.add(op.result)
    return loads


def fold(
    ctx: Context, items: Iteration | Generator, start: Any, combine: Callable[[Any, Any], Any]
) -> Any:
    """`functools.reduce`, as a loop in the kernel."""
    key = (object(), "the result")
    ctx.bind(key, start)

    def step(item: Any) -> None:
        ctx.bind(key, combine(flow.readable(ctx, ctx.env[key].value, key[1]), item))

    for_each(ctx, None, items, [], lambda item: accumulators.run(ctx, [key], lambda: step(item)))
    return flow.readable(ctx, ctx.env.pop(key).value, key[1])


def search(ctx: Context, items: Iteration | Generator, test: Callable[[Any], Value]) -> Any:
    """Whether an item passes the test. The first that does ends the loop."""
    key, found = (object(), "the result"), f"found {clock()}"
    ctx.bind(key, False)

    def stop() -> None:
        ctx.bind(key, True)
        flow.leave(ctx, found)

    for_each(ctx, None, items, [], lambda item: flow.branch(ctx, test(item), stop, list))
    flow.rejoin(ctx, found)
    return ctx.env.pop(key).value


def finish(ctx: Context, otherwise: list[Step]) -> None:
    """Runs a loop's `else`, then takes back the units that broke out."""
    flow.rejoin(ctx, "done")
    if "break" in ctx.paths:  # a `break` in the `else` belongs to the loop around this one
        ctx.paths[own := f"break {clock()}"] = ctx.paths.pop("break")
        flow.sequence(ctx, otherwise)
        flow.rejoin(ctx, own)
    else:
        flow.sequence(ctx, otherwise)


def loop(
    ctx: Context,
    node: ast.AST | None,
    count: Value,
    keys: list[Key],
    body: Callable[[Value], None],
) -> None:
    """Emits a run-time loop of `count` trips. `keys` are the variables that `body` may assign."""
    entry = PathView(ctx, ctx.env, clock())
    memo = (node, ctx.frame.caller, _signature(entry, node))
    carried = LiveOut(entry)
    earlier = ctx.loop_structures.get(memo, {}) if node else {}
    named = {_variable(key): found for key, found in earlier.items() if isinstance(key[0], Frame)}
    for key in keys:
        if (binding := entry.env.get(key)) and not isinstance(binding.value, Unreadable):
            if node and _changes_in_place(binding.value) and key[1] not in _rebound_names(node):
                continue
            structure = _without_origins(
                flattening.carried(ctx, entry.replaceable(entry.structure(binding.value)))
            )
            carried.structures[key] = (
                _as_before(structure, named.get(_variable(key))),
                binding.location,
            )
    for (
        key,
        structure,
    ) in earlier.items():  # the fields that it changed, of records that still exist
        if (
            isinstance(key[0], Record)
            and isinstance(structure, Kind)
            and key[1] < len(key[0].initial)
        ):
            if (binding := flow.lookup(entry.env, key)) and entry.reference_count(key[0]):
                if flattening.carried(ctx, entry.structure(binding.value)) == structure:
                    carried.structures[key] = (structure, binding.location)
    ctx.loop_depth += 1
    in_first_trip, errors = ctx.is_first_trip, ctx.deferred_errors
    for _ in range(_MOST_ATTEMPTS):
        ctx.is_first_trip, ctx.deferred_errors = in_first_trip or _may_gain_types(carried), errors
        made, choices = ctx.b.made, ctx.may_alias.known_before(entry.opened)
        types = [
            t
            for structure, _ in carried.structures.values()
            for t in flattening.leaf_types(structure)
        ]
        with ctx.nested(), ctx.b.loop_body(count, types) as region:
            start = carried.bind_results(iter(region.params[1:]))
            ctx.paths = {"next": Path(TRUE, start.copy())}
            accumulators.run(ctx, keys, functools.partial(body, region.params[0]))
            flow.rejoin(ctx, "continue")
        if "next" not in ctx.paths:
            break
        widened = _widen(carried, entry, start, ctx.env) | carried.gains_aliases(ctx.env)
        # An earlier statement may have changed a record that only now turns out to be aliased.
        if not widened and choices == ctx.may_alias.known_before(entry.opened):
            break
        ctx.b.made = made
    else:
        raise ctx.error("the types of this loop's variables never settle")
    ctx.loop_depth -= 1
    ctx.is_first_trip = in_first_trip
    if ctx.deferred_errors and not in_first_trip:
        raise ctx.deferred_errors[0]
    ctx.loop_structures[memo] = {
        key: structure for key, (structure, _) in carried.structures.items()
    }
    ctx.paths = _close(ctx, count, region, carried, entry)


def _changes_in_place(value: Any) -> bool:
    """Whether `+=` leaves a variable with this very object, so that only its fields are carried."""
    return isinstance(value, Record) and (value.is_own or value.part is not None)


@functools.lru_cache(maxsize=1024)
def _rebound_names(node: ast.AST) -> frozenset[str]:
    """Those that it assigns, other than by `+=` and the like."""
    updated = {inner.target for inner in ast.walk(node) if isinstance(inner, ast.AugAssign)}
    names = (x for x in ast.walk(node) if isinstance(x, ast.Name) and x not in updated)
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))


def _may_gain_types(carried: LiveOut) -> bool:
    """Whether a variable is None or unset so far, or an instance may have comptime attributes."""
    statics = [s.value for s, _ in carried.structures.values() if isinstance(s, Static)]
    if any(value is None or value is UNSET for value in statics):
        return True
    ctx = carried.ctx
    held = aliases.held_values(ctx, carried.env) if ctx.instance_fields else ()
    return any(isinstance(x, Record) and x.cls in ctx.instance_fields for x in held)


def _widen(carried: LiveOut, entry: PathView, start: Environment, end_env: Environment) -> bool:
    """Widens the carried structures to hold what a trip yields. Returns whether any changed."""
    end, changed = PathView(entry.ctx, end_env, entry.opened), False
    for key in dict.fromkeys([*carried.structures, *bound_since(end_env, entry.opened)]):
        first, last = flow.lookup(entry.env, key), flow.lookup(end_env, key)
        is_same = start.get(key) is last and not (last and isinstance(last.value, Record))
        if is_same or not flow.outlives(key, entry.opened):
            continue
        if first is None or isinstance(first.value, Unreadable):
            continue
        known = key in carried.structures
        assumed = carried.structures[key][0] if known else entry.structure(first.value)
        if isinstance(assumed, Static) and isinstance(assumed.value, Unreadable):
            continue
        start_structure = assumed
        if (
            last
            and numbers.as_number(first.value) is not None
            and not isinstance(assumed, Aggregate)
        ):
            if isinstance(last.value, Record) and last.value.cls is Vector:  # as in `sum(vectors)`
                tag = (Record, Vector, len(last.value.initial), last.value.shape)
                start_structure = Aggregate(tag, (assumed,) * tag[2], is_own=last.value.is_own)
        joined = last and flattening.join(start_structure, end.structure(last.value), entry, end)
        joined = joined and flattening.without_wide(joined)
        if joined and _is_made_afresh(entry, joined):
            joined = flattening.static(_REUSED)
        if joined != assumed or not known:
            structure = (
                _without_origins(joined)
                if joined
                else flattening.static(flow.conflict(entry.ctx, first, last))
            )
            carried.structures[key], changed = (structure, first.location), True
    return changed


def _is_made_afresh(entry: PathView, structure: Structure) -> bool:
    """Whether it has a view of memory that the loop's own body allocates."""
    if not isinstance(structure, Aggregate):
        return False
    allocations = filter(None, map(entry.ctx.allocations.get, structure.buffers))
    fresh = any(allocation.time > entry.opened for allocation in allocations)
    return fresh or any(_is_made_afresh(entry, part) for part in structure.parts)


def _without_origins(structure: Structure) -> Structure:
    if not isinstance(structure, Aggregate):
        return structure
    return replace(structure, parts=tuple(map(_without_origins, structure.parts)), origins=())


def _close(ctx: Context, count: Value, region: Region, carried: LiveOut, entry: PathView) -> Paths:
    """Emits the loop operation, and returns the paths that come out of it."""
    exits = dict(ctx.paths)
    onward = exits.pop("next", None)
    if count is UNBOUNDED and not exits:
        raise ctx.error("this loop never ends", "leave it with `break` or `return`")
    end = PathView(ctx, onward.env, entry.opened) if onward else None
    fresh = LiveOut.of(end) if end else LiveOut(entry)
    for key in list(fresh.structures):
        if key in carried.structures or isinstance(key[0], Record):
            del fresh.structures[key]
        elif integer(count) is None and end:  # there may be no trips
            unset = flow.skippable(ctx, entry.env.get(key), end.env[key])
            fresh.structures[key] = (flattening.static(unset), fresh.structures[key][1])
    sides = {kind: PathView(ctx, path.env, entry.opened) for kind, path in exits.items()}
    leaving = {kind: LiveOut.of(side) for kind, side in sides.items()}

    location = ctx.b.location
    initial = carried.leaves(entry) + fresh.leaves(None)
    with ctx.b.inside(region):
        region.yields = [onward.flag if onward else FALSE, *carried.leaves(end), *fresh.leaves(end)]
        for kind, live in leaving.items():
            initial += [FALSE, *live.leaves(None)]
            region.yields += [exits[kind].flag, *live.leaves(sides[kind])]
    ctx.b.location = location
    region.params += [Value(value.type) for value in initial[len(region.params) - 1 :]]
    results = iter(ctx.b.finish_loop(count, initial, region))

    ended = fresh.bind_results(results, carried.bind_results(results))
    paths = {kind: Path(next(results), c.bind_results(results)) for kind, c in leaving.items()}
    if count is not UNBOUNDED and (onward or integer(count) is None):
        paths["next"] = Path(ctx.b.all([ctx.b.op("not", p.flag) for p in paths.values()]), ended)
    return flow.prune(paths)


# An outer loop that is lowered again meets its inner loops again. Starting those from the types
# that they reached before, with the same types around them, keeps nesting from being exponential.


def _variable(key: Key) -> Hashable:
    """What identifies a variable when its function is inlined again, in a new frame."""
    return (key[0].name, key[0].caller, key[1]) if isinstance(key[0], Frame) else key


def _signature(entry: PathView, node: ast.AST | None) -> Hashable:
    found: list[Hashable] = []
    if entry.ctx.frame.consumer:  # the loop's body takes in code that may name any variable
        for key, (value, _, _) in entry.env.items():
            if not isinstance(key[0], Record):
                found.append((key[1], _types_only(entry, entry.structure(value))))
        found = [frozenset(Counter(found).items())]
    for name in _names_in(node) if node else ():
        binding = entry.env.get((entry.ctx.frame.scope_of(name), name))
        found.append(binding and _types_only(entry, entry.structure(binding.value)))
    return (*found, *entry.ctx.frame.bound.items())


@functools.lru_cache(maxsize=1024)
def _names_in(node: ast.AST) -> tuple[str, ...]:
    return tuple({inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)})


def _types_only(side: PathView, structure: Structure) -> Hashable:
    if isinstance(structure, Static) and isinstance(structure.value, Record):
        structure = side.expanded(structure.value)
    if isinstance(structure, Aggregate):
        return structure.tag, *(_types_only(side, part) for part in structure.parts)
    if isinstance(structure, Static) and isinstance(
        structure.value, Unreadable | Closure | Generator
    ):
        return type(structure.value).__name__
    return flattening.without_wide(structure)


def _as_before(structure: Structure, earlier: Structure | None) -> Structure:
    """The structure, with the number types that an earlier lowering of this loop settled on."""
    if (
        isinstance(structure, Aggregate)
        and isinstance(earlier, Aggregate)
        and structure.tag == earlier.tag
    ):
        return replace(
            structure, parts=tuple(map(_as_before, structure.parts, earlier.parts)), origins=()
        )
    return (
        earlier if isinstance(earlier, Kind) and not isinstance(structure, Aggregate) else structure
    )
