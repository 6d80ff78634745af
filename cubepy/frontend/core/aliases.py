"""Tracks which vectors, tiles and matrices would share memory if they were NumPy arrays.

    u = t
    t += 1      # NumPy would change `u` too

Here they are values: `t += 1` makes a new one, and a branch or loop yields a copy. So that no
result differs from NumPy's, reading `u`, or any view of `t`, after that line is a compile error.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cubepy.frontend.core.values import (
    ArrayValue,
    Method,
    Record,
    RunTimeDict,
    Unreadable,
    Variant,
    contained_values,
    make_tuple,
)
from cubepy.lang.types import Vector

if TYPE_CHECKING:
    from cubepy.frontend.core.context import Context, Environment

Array = ArrayValue | Record
View = TypeVar("View")

_HINT = "write `a = a + b` there to make a new one, or copy it first with `.copy()`"


class Extent(NamedTuple):
    """Some of the memory that NumPy would have allocated for `root`."""

    root: object
    sliced: Array | None = None  # the array whose axes `ranges` are of
    ranges: tuple[Sequence[int], ...] = ()
    merge: Hashable = None  # it holds only on one of the paths that meet there
    path: int = 0

    def overlaps(self, other: Extent) -> bool:
        if self.root is not other.root or (self.merge is other.merge and self.path != other.path):
            return False
        if self.sliced is None or self.sliced is not other.sliced:
            return True
        return not any(set(a).isdisjoint(b) for a, b in zip(self.ranges, other.ranges, strict=True))


def is_array(value: Any) -> bool:
    return isinstance(value, ArrayValue) or (isinstance(value, Record) and value.cls is Vector)


def _overlap(some: Iterable[Extent], others: Iterable[Extent]) -> bool:
    return any(a.overlaps(b) for a, b in itertools.product(some, others))


def _noun(array: Array) -> str:
    if isinstance(array, Record):
        return "vector" if len(array.shape) == 1 else "matrix"
    return array.noun


class Aliases:
    """For each array, the memory that it would share with others."""

    def __init__(self) -> None:
        self._borrowed: dict[Array, frozenset[Extent]] = {}
        # Until there are both, a change to one vector cannot leave another out of date.
        self.has_parts = self.has_copies = False

    def extents(self, array: Array) -> frozenset[Extent]:
        """All that the array may overlap: its own memory, and what it is a view of."""
        return self._borrowed.get(array, frozenset()) | {Extent(array)}

    def slice_of(self, array: Array, ranges: Sequence[Sequence[int]]) -> list[Extent]:
        return [
            extent if extent.sliced else extent._replace(sliced=array, ranges=tuple(ranges))
            for extent in self.extents(array)
        ]

    def share(self, array: Array, extents: Iterable[Extent]) -> None:
        self._borrowed[array] = self._borrowed.get(array, frozenset()).union(extents)
        self.has_copies |= isinstance(array, Record) and bool(self._borrowed[array])

    def note_part(self, view: Record, root: Record, places: Sequence[int]) -> None:
        """Notes a view of a vector or matrix, which has the very elements of its root."""
        self._borrowed[view], self.has_parts = frozenset(self.slice_of(root, [(*places,)])), True

    def view(self, view: View, base: Any, ranges: Sequence[range] | None = None) -> View:
        """Notes that NumPy would make `view` a view of `base`, or of these indexes of it."""
        made: Any = view
        if made is not base and is_array(made) and is_array(base):
            self.share(made, self.extents(base) if ranges is None else self.slice_of(base, ranges))
        return view


def _held(ctx: Context, env: Environment) -> Counter[Array]:
    """How many variables, fields and items hold each array."""
    return Counter(filter(is_array, held_values(ctx, env)))


def held_values(ctx: Context, env: Environment) -> list[Any]:
    """The value of each variable, and of each field and item in one."""
    seen: set[Record] = set()
    pending = [binding.value for key, binding in env.items() if not isinstance(key[0], Record)]
    for value in pending:
        if isinstance(value, Record) and value.cls is not Vector and value not in seen:
            seen.add(value)
            pending += ctx.fields(value, env)
        else:
            pending += contained_values(value)
    return pending


def after_update(ctx: Context, old: Array) -> None:
    """After `a += b`, whatever NumPy would have changed with it cannot be read."""
    extents = ctx.aliases.extents(old)
    held = _held(ctx, ctx.env)
    stale = {array for array in held if _overlap(ctx.aliases.extents(array), extents)}
    message = f"this {_noun(old)} had another name when it was updated in place at {ctx.b.location}"
    _invalidate(ctx, stale, Unreadable(message, _HINT))


def after_assignment(ctx: Context, root: Record, places: Sequence[int]) -> None:
    """After `v[places] = x`, a copy that stands for a view of those elements cannot be read."""
    if not (ctx.aliases.has_parts and ctx.aliases.has_copies):
        return
    written = ctx.aliases.slice_of(root, [places])
    stale = {
        other
        for other in _held(ctx, ctx.env)
        if getattr(other, "root", other) is not root
        if _overlap(ctx.aliases.extents(other), written)
    }
    unreadable = Unreadable(
        f"this vector may share elements with one that was changed at {ctx.b.location}, "
        "since a slice is a view in NumPy",
        "copy the slice, as in v[:2].copy()",
    )
    _invalidate(ctx, stale, unreadable)


def _invalidate(ctx: Context, stale: set[Array], unreadable: Unreadable) -> None:
    """Makes these arrays unreadable, in every variable and container that holds one."""
    seen: set[Record] = set()

    def without(value: Any) -> Any:
        if isinstance(value, ArrayValue):
            return unreadable if value in stale else value
        if isinstance(value, Record) and value not in seen:
            seen.add(value)
            for index, old in enumerate(ctx.fields(value, ctx.env)):
                if (new := unreadable if value in stale else without(old)) is not old:
                    ctx.bind(value.key(index), new)
        elif isinstance(value, Variant):
            is_stale = any([without(option) is not option for option in value.options])
            return unreadable if is_stale else value
        elif isinstance(value, Method):
            return value if without(value.receiver) is value.receiver else unreadable
        elif isinstance(value, tuple | RunTimeDict):
            given = value if isinstance(value, tuple) else value.items.values()
            items = list(map(without, given))
            if any(new is not old for new, old in zip(items, given, strict=True)):
                if isinstance(value, tuple):
                    return make_tuple(type(value), items)
                return RunTimeDict(dict(zip(value.items, items, strict=True)))
        return value

    for key, binding in list(ctx.env.items()) if stale else ():
        if not isinstance(key[0], Record) and (new := without(binding.value)) is not binding.value:
            ctx.bind(key, new)


Slots = dict[Hashable, Array]


class Merge:
    """Where paths merge, arrays are rebuilt as new objects. These inherit the old ones' aliases."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._paths: list[dict[Hashable, list[Extent]]] = []
        self._trip: Slots = {}
        self._left: dict[Hashable, set[Extent]] = defaultdict(set)

    def add_path(self, env: Environment, slots: Slots) -> None:
        self._paths.append(self._shared(env, slots))

    @property
    def has_paths(self) -> bool:
        return bool(self._paths)

    def finish(self, slots: Slots) -> None:
        for slot, array in slots.items():
            for path in self._paths:
                self.ctx.aliases.share(array, path.get(slot, ()))

    def start_trip(self, env: Environment, before: Slots, slots: Slots) -> None:
        """A loop's variables share what they did before it, and what earlier trips left them."""
        shared, self._trip = self._shared(env, before), slots
        for slot, array in slots.items():
            self.ctx.aliases.share(array, [*shared.get(slot, ()), *self._left[slot]])

    def end_trip(self, entry: Environment, slots: Slots) -> bool:
        """Whether the trip ends with more aliases than it began with, and must be lowered again."""
        extents = self.ctx.aliases.extents
        ends = {slot: extents(array) for slot, array in slots.items() if slot in self._trip}
        older = {x.root for array in _held(self.ctx, entry) for x in extents(array)} if ends else ()
        found = []
        for slot, own in ends.items():
            known = {extent.root for extent in extents(self._trip[slot])}
            found += [(slot, x.root) for x in own if x.root in older and x.root not in known]
        for a, b in itertools.combinations(ends, 2):
            if _overlap(ends[a], ends[b]) and not _overlap(
                *(extents(self._trip[x]) for x in (a, b))
            ):
                found += [(a, both := object()), (b, both)]
        for slot, root in found:
            self._left[slot].add(Extent(root))
        return bool(found)

    def _shared(self, env: Environment, slots: Slots) -> dict[Hashable, list[Extent]]:
        """What each slot shares with another name. Keeping more would make the sets grow."""
        if not slots:
            return {}
        aliases, holders = self.ctx.aliases, Counter[object]()
        for array, count in _held(self.ctx, env).items():
            holders.update(dict.fromkeys({x.root for x in aliases.extents(array)}, count))

        def kept(array: Array) -> Iterator[Extent]:
            for extent in aliases.extents(array):
                if holders[extent.root] > 1:
                    yield extent._replace(merge=self, path=len(self._paths))

        return {slot: list(kept(array)) for slot, array in slots.items()}
