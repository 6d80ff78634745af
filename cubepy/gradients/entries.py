"""What a tape keeps of each step, and how it runs that step backwards.

A gradient takes two passes. `trace` goes forwards, and finds what depends on the sources at each
moment. The backward pass then visits only the entries that this found.

An entry says what happened, and its *data* are the values that were saved for it. They are apart
because a checkpoint keeps the first, and makes the second again.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from cubepy.errors import GradientError, Location
from cubepy.gradients import arithmetic
from cubepy.gradients.arithmetic import Field, fields_of
from cubepy.gradients.callers import Caller, location_of
from cubepy.gradients.shadows import Shadows
from cubepy.gradients.storages import Key, Place
from cubepy.runtime.tensor import Tensor

Backward = Callable[[Shadows, Any], None]  # takes the entry's data too


class Entry(abc.ABC):
    reads: Sequence[Place] = ()
    writes: Sequence[Place] = ()
    caller: Caller | None = None

    @property
    def location(self) -> Location | None:
        return location_of(self.caller)

    @abc.abstractmethod
    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        """Updates what depends on the sources. It returns None if the entry has no part in that."""

    def steps(self) -> Iterable[Entry]:
        """Itself, or those that it is made of."""
        return [self]

    def signature(self) -> Hashable:
        """What must be the same when a checkpoint's function runs again."""
        return type(self), tuple(place[3:6] for place in (*self.reads, *self.writes))


def keys_of(places: Iterable[Place]) -> set[Key]:
    return {key for place in places for key in place.keys}


def trace_all(
    entries: Sequence[Entry], varied: set[Key], sources: set[Key]
) -> list[tuple[int, Backward]]:
    """The backward steps, from the last, each with the number of its entry."""
    found = []
    for number, entry in enumerate(entries):
        for place in (*entry.reads, *entry.writes):
            if len(place.storage.root.types) > 1:
                for each in _reinterpretations(entry, varied):
                    found.append((number, each.trace(varied, sources)))
                break
        if backward := entry.trace(varied, sources):
            found.append((number, backward))
    return found[::-1]


class Obstacle(Entry):
    """Something with no derivative. It is an error only if a gradient would flow through it."""

    def __init__(
        self, reads: Sequence[Place], writes: Sequence[Place], reason: str, hint: str = ""
    ) -> None:
        self.reads, self.writes, self.reason, self.hint = reads, writes, reason, hint

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        if varied.isdisjoint(keys_of([*self.reads, *self.writes])):
            return None
        is_read = not varied.isdisjoint(keys_of(self.reads))
        affected = [(x, key) for x in self.writes for key in x.keys if is_read or key in varied]
        varied.update(key for _, key in affected)
        return refusing(affected, GradientError(self.reason, self.location, self.hint))


def refusing(affected: Sequence[tuple[Place, Key]], error: GradientError) -> Backward:
    def backward(shadows: Shadows, _: Any) -> None:
        if any(shadows.depends_on(place, key) for place, key in affected):
            raise error

    return backward


class _Reinterpretation(Entry):
    """A step uses memory as one type, which holds varied numbers of another."""

    def __init__(self, place: Place, other: Key, is_written: bool, by: Entry) -> None:
        self.affected = [(place, other)] if is_written else [(place, key) for key in place.keys]
        reason = (
            f"this uses {other.type} that needs a gradient as {place.dtype}, and bits have none"
        )
        self.error = GradientError(reason, by.location, "convert the items instead of viewing them")

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward:
        varied.update(key for _, key in self.affected)
        return refusing(self.affected, self.error)


def _reinterpretations(entry: Entry, varied: set[Key]) -> list[_Reinterpretation]:
    found = []
    for places, is_written in ((entry.writes, True), (entry.reads, False)):
        for place in places:
            if len((storage := place.storage.root).types) == 1:
                continue
            own = {key.type for key in place.keys}
            for dtype in storage.types - own:
                if place.key(dtype) in varied and not storage.field_types >= {dtype, *own}:
                    found.append(_Reinterpretation(place, place.key(dtype), is_written, entry))
    return found


class Assignment(Entry):
    """A copy or a fill. With no source, the items are constants."""

    def __init__(self, destination: Place, source: Place | None, is_new: bool) -> None:
        """If the destination `is_new`, this gives it its first contents."""
        self.destination, self.source, self.is_new = destination, source, is_new
        self.reads, self.writes = [source] if source else [], [destination]

    def _pairs(self) -> list[tuple[Field, Field | None]]:
        """Each field of the destination, with the one that its gradient goes to."""
        assert self.destination.dtype is not None
        own = fields_of(self.destination.dtype)
        given = fields_of(self.source.dtype) if self.source and self.source.dtype else ()
        if len(given) != len(own):
            return [(field, None) for field in own]
        pairs = zip(own, given, strict=True)
        return [(x, y if x.type.is_float or not y.type.is_float else None) for x, y in pairs]

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        destination, source = self.destination, self.source
        before = destination.keys & varied
        moved = [(x, y) for x, y in self._pairs() if source and y and source.key(y.type) in varied]
        if not (before or moved):
            return None
        # A source that is made within the block is differentiated by its first contents.
        kept = before & sources if self.is_new else set()
        is_whole = destination.fills_storage
        varied -= before - kept if is_whole else set()
        varied.update(destination.key(field.type) for field, _ in moved)

        def backward(shadows: Shadows, _: Any) -> None:
            terms, useful = [], set()
            for field, to in moved:
                assert source and to
                if (key := destination.key(field.type)) in shadows.useful:
                    if field.type.is_float and not to.type.is_float:
                        reason = "a float that passes through its bits has no derivative"
                        raise GradientError(reason, self.location)
                    useful.add(source.key(to.type))
                if shadows.has(key):
                    term = shadows.field(destination, field, writes=False)
                    is_apart = (is_whole or key not in before) and key != source.key(to.type)
                    terms.append((field, to, term if is_apart else term.client.array(term)))
            for field, _ in self._pairs():
                if (key := destination.key(field.type)) in kept:
                    continue
                if is_whole or key not in before:
                    shadows.drop(key)
                elif shadows.has(key):
                    shadows.field(destination, field).copy_from(0)
            shadows.useful |= useful
            for field, to, term in terms:
                assert source
                if (source.shape, to.shape) == (destination.shape, field.shape):
                    shadows.add(source, to, term.to(source.client))
                    continue
                total = shadows.field(source, to)
                if len(field.shape) != len(to.shape):  # between real and complex numbers
                    total, term = (total, term[..., 0]) if field.shape else (total[..., 0], term)
                arithmetic.add(_broadcast(total, term.shape), term.to(total.client))

        return backward


def _broadcast(tensor: Tensor[Any], shape: tuple[int, ...]) -> Tensor[Any]:
    while tensor.ndim > len(shape):
        tensor = tensor[0, ...]
    return tensor._view(shape, np.broadcast_to(tensor._dummy(), shape).strides)
